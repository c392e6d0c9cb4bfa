import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, mean_absolute_error
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import NearestCentroid

from tinygrad_ml import stats

GENERATOR = np.random.default_rng(0)
X = pd.DataFrame(GENERATOR.normal(size=(80, 2)), index=np.arange(100, 180))
Y, A, B = (X[0] + X[1] > 0), (X[0] > 0), (X[1] > 0)
GROUPS = pd.Series(np.arange(80) // 4, index=X.index)

CALLS = {
    "mcnemar": lambda reorder: stats.mcnemar(Y, A, reorder(B)),
    "score_interval": lambda reorder: stats.score_interval(
        accuracy_score, Y, reorder(A), n_resamples=100, random_state=0
    ),
    "compare_learners": lambda reorder: stats.compare_learners(
        GaussianNB(), NearestCentroid(), X, reorder(Y), random_state=0
    ),
    "cross_validation_interval": lambda reorder: stats.cross_validation_interval(
        GaussianNB(), X, Y, groups=reorder(GROUPS), random_state=0
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_shuffled_series_is_aligned_by_index(call):
    assert call(lambda series: series.sample(frac=1, random_state=0)) == call(lambda series: series)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_different_index_labels_raise(call):
    with pytest.raises(ValueError, match=r"different labels.*\.to_numpy\(\)"):
        call(lambda series: series.reset_index(drop=True))


@pytest.mark.parametrize(
    "first_index, second_index, message",
    [([2, 0, 1], None, "default index"), ([5, 5, 6], [5, 6, 5], "labels repeat")],
)
def test_ambiguous_alignment_raises(first_index, second_index, message):
    y, predicted = pd.Series([0, 1, 1], first_index), pd.Series([0, 1, 1], second_index)
    with pytest.raises(ValueError, match=message):
        stats.mcnemar(y, y, predicted)


def test_array_beside_differently_ordered_series_raises():
    with pytest.raises(ValueError, match="predicted_a has no index"):
        stats.mcnemar(Y, A.to_numpy(), B[::-1])


def test_frame_columns_are_aligned_by_name():
    assert stats.score_interval(mean_absolute_error, X, X[[1, 0]], n_resamples=100).estimate == 0
