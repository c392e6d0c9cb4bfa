import numpy as np
import pytest
from sklearn.datasets import load_iris

from tinygrad_ml.estimators import DecisionTree
from tinygrad_ml.estimators.tree.weighting import split_validation_rows, weigh_rows

PRUNING_METHODS = [None, "bound", "chi-squared", "validation"]


def make_noisy_table(seed, missing_fraction=0.0, row_count=150):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, 4))
    y = np.digitize(x.sum(axis=1) + generator.normal(size=row_count), [0, 1.5])
    x[:, 0] = np.floor(x[:, 0])
    x[generator.random(x.shape) < missing_fraction] = np.nan
    return x, y, generator.integers(4, size=row_count)


def split_rows(x, y, sample_weight=None):
    rows = weigh_rows(x.T, y, np.unique(y), sample_weight, None)
    return split_validation_rows(rows, 0.25, 0)


@pytest.mark.parametrize("pruning", PRUNING_METHODS)
@pytest.mark.parametrize("missing_fraction", [0, 0.4])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 0.5}])
@pytest.mark.parametrize("seed", range(3))
def test_integer_weights_equal_repeated_rows(pruning, missing_fraction, class_weight, seed):
    x, y, counts = make_noisy_table(seed, missing_fraction)
    model = DecisionTree(
        pruning, categorical_features=[0], class_weight=class_weight, min_samples_leaf=1 + seed
    )
    expected = model.fit(x.repeat(counts, axis=0), y.repeat(counts)).predict_proba(x)
    np.testing.assert_allclose(model.fit(x, y, counts).predict_proba(x), expected, atol=1e-9)


@pytest.mark.parametrize("pruning", PRUNING_METHODS)
@pytest.mark.parametrize("scale", [1e-300, 1 / 150, 1234.5, 1e300])
def test_scale_of_relative_weights_has_no_effect(pruning, scale):
    x, y, counts = make_noisy_table(0)
    weights = counts + np.pi / 10
    expected = DecisionTree(pruning).fit(x, y, weights).rules()
    assert DecisionTree(pruning).fit(x, y, weights * scale).rules() == expected
    uniform = np.full(len(y), scale)
    assert (
        DecisionTree(pruning).fit(x, y, uniform).rules() == DecisionTree(pruning).fit(x, y).rules()
    )


def test_unpruned_tree_fits_rows_with_small_weights():
    x, y, counts = make_noisy_table(0)
    assert DecisionTree(None).fit(x, y, counts + 0.01).score(x, y) == 1


def test_large_counts_with_missing_values_keep_their_total():
    x, y, counts = make_noisy_table(0, 0.3, row_count=40)
    tree = DecisionTree(max_depth=2).fit(x, y, counts * 10**9).tree_
    np.testing.assert_allclose(tree.counts[0], np.bincount(y, counts) * 1e9)


def test_class_weight_multiplies_sample_weight():
    x, y, counts = make_noisy_table(0)
    actual = DecisionTree(class_weight={1: 3}).fit(x, y, counts)
    assert actual.rules() == DecisionTree().fit(x, y, counts * np.where(y == 1, 3, 1)).rules()


def test_balanced_classes_have_equal_weight_and_the_same_total():
    model = DecisionTree(class_weight="balanced").fit([[0]] * 10, ["a"] * 9 + ["b"])
    np.testing.assert_allclose(model.tree_.counts, [[5, 5]])


@pytest.mark.parametrize("pruning", PRUNING_METHODS)
def test_class_with_zero_weight_has_zero_probability(pruning):
    x, y = load_iris(return_X_y=True)
    model = DecisionTree(pruning, class_weight="balanced").fit(x, y, y != 1)
    np.testing.assert_array_equal(model.predict_proba(x[y != 1]), np.eye(3)[y[y != 1]])


@pytest.mark.parametrize(
    "class_weight, sample_weight, message",
    [
        (None, [1, -1], "negative"),
        (None, [1, np.nan], "NaN"),
        (None, [1, np.inf], "inf"),
        (None, [0, 0], "zero"),
        (None, [1, 1, 1], "shape"),
        ("even", None, '"balanced"'),
        ({0: 2}, None, r"classes \['a', 'b'\]"),
        ({"a": -1}, None, "at least 0"),
        ({"a": np.nan}, None, "finite"),
        ({"a": 0}, [1, 0], "zero for every row"),
    ],
)
def test_invalid_weights_raise(class_weight, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        DecisionTree(class_weight=class_weight).fit([[0], [1]], ["a", "b"], sample_weight)


@pytest.mark.parametrize("uses_weights", [False, True])
def test_copies_stay_on_one_side_of_the_validation_split(uses_weights):
    x, y, _ = make_noisy_table(0, 0.1, row_count=60)
    arguments = (x, y, np.full(60, 6)) if uses_weights else (np.tile(x, (6, 1)), np.tile(y, 6))
    training, validation = split_rows(*arguments)
    assert not set(map(str, training.table.T)) & set(map(str, validation.table.T))
    assert validation.weights.sum() == pytest.approx(90, abs=12)


def test_validation_prunes_noise_in_repeated_rows():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(300, 3)).repeat(6, axis=0), generator.integers(2, size=300)
    assert DecisionTree("validation").fit(x, y.repeat(6)).score(x, y.repeat(6)) < 0.85


def test_validation_learns_every_pattern_of_a_few_binary_columns():
    x = np.random.default_rng(0).integers(2, size=(800, 4))
    assert DecisionTree("validation").fit(x, x.sum(axis=1) % 2).score(x, x.sum(axis=1) % 2) == 1
