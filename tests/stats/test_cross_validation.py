import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from tinygrad_ml import stats
from tinygrad_ml.stats.cross_validation import compute_fold_interval
from tinygrad_ml.stats.splitting import assign_folds

X, Y = load_wine(return_X_y=True)


def test_interval_is_wider_than_binomial_by_a_bounded_factor():
    estimator = GaussianNB()
    interval = stats.cross_validation_interval(estimator, X, Y, random_state=0)
    binomial = stats.error_interval(round(interval.estimate * len(Y)), len(Y))
    assert interval.estimate == pytest.approx(0.025, abs=0.01)
    assert 1 < (interval.high - interval.low) / (binomial.high - binomial.low) < 1.5
    assert "cross-validated error is" in str(interval)
    assert not hasattr(estimator, "classes_")


def test_containers_and_text_labels_give_the_same_interval():
    def compute_interval(x, y):
        tree = DecisionTreeClassifier(random_state=0)
        return stats.cross_validation_interval(tree, x, y, random_state=0)

    expected = compute_interval(X, Y)
    assert compute_interval(X.tolist(), Y.astype(str).tolist()) == expected
    assert compute_interval(pl.DataFrame(X), pl.DataFrame(Y)) == expected
    assert compute_interval(sparse.csr_array(X), Y[:, None]) == expected


def test_duplicate_documents_count_once():
    documents = [f"word{index}" for index in range(60)] * 6
    y = np.tile(np.random.default_rng(0).integers(2, size=60), 6)
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB())
    interval = stats.cross_validation_interval(pipeline, documents, y, random_state=0)
    assert interval.low < 0.5 < interval.high
    assert interval.high - interval.low > 0.24  # the binomial width for 60 rows
    assert "360 rows in 60 groups" in str(interval)


def test_groups_without_errors_count_once():
    groups = np.arange(300) // 10
    y = groups % 2
    x = 100 * y[:, None] + np.random.default_rng(0).normal(size=(300, 2))
    interval = stats.cross_validation_interval(GaussianNB(), x, y, groups=groups)
    assert (interval.estimate, interval.low) == (0, 0)
    assert interval.high > stats.error_interval(0, 30).high


def test_interval_covers_for_nearest_neighbour_on_random_labels():
    generator = np.random.default_rng(0)
    row_ids, covered_count = np.arange(100), 0
    for _ in range(400):
        x, y = generator.normal(size=100), generator.integers(2, size=100)
        folds = np.array([assign_folds(y, row_ids, 10, generator) for _ in range(3)])
        distances = np.where(folds[:, :, None] == folds[:, None], np.inf, abs(x[:, None] - x))
        interval = compute_fold_interval(y[distances.argmin(axis=2)] != y, folds, row_ids, 0.95)
        covered_count += interval.low <= 0.5 <= interval.high
    assert 0.935 <= covered_count / 400 <= 0.99


@pytest.mark.parametrize(
    "estimator, y, options, message",
    [
        (Ridge(), Y, {}, "must be a classifier"),
        (GaussianNB(), Y[1:], {}, "inconsistent numbers"),
        (GaussianNB(), [None, *Y[1:]], {}, "y is missing in row 0"),
        (KNeighborsClassifier(), np.eye(3)[Y], {}, "one class label per row"),
        (GaussianNB(), Y, {"groups": np.zeros(len(Y))}, "at least 2 independent groups"),
        (GaussianNB(), Y, {"confidence": 95}, "0.95"),
    ],
)
def test_invalid_input_raises(estimator, y, options, message):
    with pytest.raises(ValueError, match=message):
        stats.cross_validation_interval(estimator, X, y, **options)
