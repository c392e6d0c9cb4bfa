import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy

from tinygrad_ml.estimators import DecisionTree


def compute_information(y, weight):
    return weight.sum() * entropy(np.bincount(y, weight))


def score_best_split(values, is_categorical, y, weight):
    """Return the gain after cost and the split information of a column's best split."""
    known = ~np.isnan(values)
    distinct = np.unique(values[known])
    candidates = [[values <= value, values > value] for value in distinct[:-1]]
    if is_categorical:
        candidates = [[values == value for value in distinct]]
    candidates = [
        branches
        for branches in candidates
        if sum(weight[branch].sum() > 0.999999 for branch in branches) >= 2
    ]
    if not candidates:
        return -np.inf, 1
    remaining = [
        sum(compute_information(y[b], weight[b]) for b in branches) for branches in candidates
    ]
    best = np.argmin(np.round(remaining, 7))
    sizes = [weight[branch].sum() for branch in [*candidates[best], ~known]]
    gain = compute_information(y[known], weight[known]) - remaining[best] - np.log(len(candidates))
    return gain, weight.sum() * entropy(sizes)


@pytest.mark.parametrize("seed", range(12))
def test_top_splits_match_reference_c45(seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(120, 4))
    score = x @ generator.uniform(0.5, 1, size=4) + generator.normal(size=120) / 2
    y = np.digitize(score, [-1, 0, 1][: 1 + seed % 3])
    x = np.column_stack([x[:, 0], x[:, 1].round(1), x[:, 2] > 0, np.digitize(x[:, 3], [-0.5, 0.5])])
    x[generator.random(x.shape) < 0.1 * (seed % 2)] = np.nan
    tree = DecisionTree(None, max_depth=2, categorical_features=[2, 3]).fit(x, y).tree_

    weights = {0: np.ones(120)}
    for node in range(len(tree)):
        weight = weights[node]
        np.testing.assert_allclose(tree.counts[node], np.bincount(y, weight))
        if not tree.get_children(node):
            continue
        at_node = weight > 0
        scores = [
            score_best_split(x[at_node, c], c >= 2, y[at_node], weight[at_node]) for c in range(4)
        ]
        gain, split_information = np.transpose(scores)
        assert tree.tentative[node] == (gain.max() <= 0)
        if gain.max() > 0:
            ratio = np.where(gain >= gain[gain > 0].mean(), gain / split_information, -1)
            assert tree.column[node] == ratio.argmax()
        values, threshold = x[:, tree.column[node]], tree.threshold[node]
        branches = values if np.isnan(threshold) else values > threshold
        for child in tree.get_children(node):
            in_child = (branches == tree.branch[child]) & ~np.isnan(values)
            fraction = weight[in_child].sum() / weight[~np.isnan(values)].sum()
            weights[child] = weight * (in_child + fraction * np.isnan(values))


@pytest.mark.parametrize("class_count", [2, 5, 300])
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_the_full_tree_fits_any_labels(class_count):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(1000, 40)), generator.integers(class_count, size=1000)
    assert DecisionTree(None).fit(x, y).score(x, y) == 1


@pytest.mark.parametrize("values", [(0, 1), ("no", "yes")])
def test_learns_xor(values):
    x = [[a, b] for a in values for b in values] * 5
    assert DecisionTree().fit(x, [0, 1, 1, 0] * 5).predict(x[:4]).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    "low, high", [(1, np.nextafter(1, 2)), (0, 5e-324), (-1.7e308, 1.7e308), (1e15, 1e15 + 1)]
)
def test_a_threshold_falls_between_any_two_numbers(low, high):
    assert DecisionTree(None).fit([[low], [high]], [0, 1]).predict([[low], [high]]).tolist() == [
        0,
        1,
    ]


def test_depth_grows_as_the_logarithm_of_the_rows():
    x, y = np.arange(4000)[:, None], np.arange(4000) // 4 % 2
    tree = DecisionTree(None).fit(x, y)
    assert tree.score(x, y) == 1
    assert tree.get_depth() < 60


def test_missing_values_lose_no_weight():
    generator = np.random.default_rng(0)
    x = generator.integers(6, size=(600, 6)).astype(float)
    x[generator.random(x.shape) < 0.4] = np.nan
    y = generator.integers(3, size=600)
    model = DecisionTree(None, categorical_features=[0, 1]).fit(x, y)
    leaves = model.tree_.counts[model.tree_.column < 0]
    np.testing.assert_allclose(leaves.sum(axis=0), np.bincount(y))
    np.testing.assert_allclose(model.predict_proba(x).sum(axis=1), 1)
    np.testing.assert_allclose(model.predict_proba([[np.nan] * 6])[0], np.bincount(y) / 600)


def test_identifier_column_is_not_selected():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"name": [f"row {i}" for i in range(200)], "size": generator.random(200)})
    y = (frame["size"] > 0.5) ^ (generator.random(200) < 0.25)
    tree = DecisionTree().fit(frame, y)
    assert tree.get_n_leaves() == 2 and "name" not in tree.rules()


def test_max_depth_and_min_samples_leaf():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(300, 3)), generator.integers(2, size=300)
    assert DecisionTree(None, max_depth=3).fit(x, y).get_depth() == 3
    assert DecisionTree(None, min_samples_leaf=7).fit(x, y).tree_.total_weight.min() == 7


def test_importances_are_fractions_of_the_gain():
    x = [[0, 7, 0], [0, 7, 1], [1, 7, 0], [1, 7, 1]]
    # The first column gains one bit on four rows, and the last one bit on two.
    tree = DecisionTree(None).fit(x, ["a", "a", "b", "c"])
    assert tree.feature_importances_ == pytest.approx([2 / 3, 0, 1 / 3])
    assert DecisionTree().fit(x, ["a"] * 4).feature_importances_.tolist() == [0, 0, 0]


@pytest.mark.parametrize("mode", [-1.0, 1.0, 9.0, np.nan])
@pytest.mark.parametrize("categorical_features", [None, [0]])
def test_most_frequent_value_is_split_like_any_other(mode, categorical_features):
    x = [[0.0]] * 4 + [[2.0]] * 4 + [[mode]] * 9
    y = [0] * 4 + [1] * 4 + [2] * 9
    model = DecisionTree(None, categorical_features=categorical_features).fit(x, y)
    leaf_counts = model.tree_.counts[model.tree_.column < 0].tolist()
    expected = [[0, 4, 4.5], [4, 0, 4.5]] if np.isnan(mode) else [[0, 0, 9], [0, 4, 0], [4, 0, 0]]
    assert sorted(leaf_counts) == expected
    assert np.isnan(mode) or model.predict(x).tolist() == y
