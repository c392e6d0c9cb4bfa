import numpy as np
import pytest
from scipy.stats import chi2_contingency

from tinygrad_ml.estimators import DecisionTree
from tinygrad_ml.estimators.tree.pruning import prune_by_validation
from tinygrad_ml.estimators.tree.weighting import WeightedRows


def make_rows(counts):
    """Return one categorical column and its labels, given each category's count of each class."""
    cell_indices = np.repeat(np.arange(np.size(counts)), np.ravel(counts))
    category, y = np.divmod(cell_indices, len(counts[0]))
    return [[f"category {code}"] for code in category], y


@pytest.mark.parametrize(
    "bound, children, mean, merged",
    [
        ("normal", [0.463, 0.738, 0.463], 0.502, 0.444),
        ("exact", [0.553, 0.866, 0.553], 0.598, 0.484),
    ],
)
def test_the_worked_example(bound, children, mean, merged):
    x, y = make_rows([[4, 2], [1, 1], [4, 2]])
    bounds = DecisionTree(None, bound=bound).fit(x, y).error_bounds_
    assert bounds == pytest.approx([merged, *children], abs=5e-4)
    assert np.average(bounds[1:], weights=[6, 2, 6]) == pytest.approx(mean, abs=5e-4)
    assert DecisionTree(bound=bound).fit(x, y).get_n_leaves() == 1


def test_normal_bound_is_zero_at_pure_leaves_and_default_is_exact():
    x, y = make_rows([[6, 0], [9, 0], [0, 1]])
    assert DecisionTree(bound="normal").fit(x, y).error_bounds_[1:].tolist() == [0, 0, 0]
    assert DecisionTree().fit(x, y).get_n_leaves() == 1


def test_higher_confidence_prunes_more():
    x, y = make_rows([[6, 3], [3, 5]])
    assert [DecisionTree(confidence=c).fit(x, y).get_n_leaves() for c in (0.75, 0.9999)] == [2, 1]


def test_chi_squared_agrees_with_scipy():
    counts = [[10, 4, 3], [3, 9, 4], [5, 5, 8]]
    p_value = chi2_contingency(counts).pvalue
    for significance, leaf_count in ((1.001 * p_value, 3), (0.999 * p_value, 1)):
        tree = DecisionTree("chi-squared", significance=significance).fit(*make_rows(counts))
        assert tree.get_n_leaves() == leaf_count


@pytest.mark.parametrize("held_out, leaf_count", [([0, 1, 1], 2), ([0, 1, 0], 1), ([0, 0, 0], 1)])
def test_validation_keeps_a_split_only_if_it_lowers_the_error(held_out, leaf_count):
    tree = DecisionTree(None).fit([[0], [0], [1]], [0, 0, 1]).tree_
    rows = WeightedRows(np.array([[0.0, 1.0, 1.0]]), np.array(held_out), np.ones(3), np.ones(3))
    pruned = prune_by_validation(tree, rows)
    assert (pruned.column < 0).sum() == leaf_count


@pytest.mark.parametrize("pruning", ["bound", "chi-squared", "validation"])
@pytest.mark.parametrize("categorical", [None, range(6)])
@pytest.mark.parametrize("seed", range(3))
def test_on_noisy_labels_pruning_gives_a_smaller_and_better_tree(pruning, categorical, seed):
    generator = np.random.default_rng(seed)
    x = generator.uniform(0, 4, size=(3000, 6))
    x = x.astype(int) if categorical else x
    y = ((x[:, 0] >= 1) & (x[:, 1] >= 2)) ^ (generator.random(3000) < 0.15)
    full, pruned = (
        DecisionTree(method, categorical_features=categorical).fit(x[:500], y[:500])
        for method in (None, pruning)
    )
    assert pruned.get_n_leaves() < full.get_n_leaves() / 2
    assert pruned.score(x[500:], y[500:]) > full.score(x[500:], y[500:]) + 0.04


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pruning": "cost"}, "'chi-squared'"),
        ({"confidence": 0.25}, "confidence=0.75 here"),
        ({"significance": 5}, "between 0 and 1"),
        ({"max_depth": 0}, "at least 1"),
        ({"min_samples_leaf": 0.1}, "an integer"),
        ({"categorical_features": ["colour"]}, "neither"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        DecisionTree(**options).fit([[0], [1]], [0, 1])
