"""`partial_fit` learns as well from a stream whose first batch is not typical."""

import pickle

import numpy as np
import pandas as pd
import pytest

from tinygrad_ml.estimators import MLPClassifier, MLPRegressor
from tinygrad_ml.estimators._scaling import ColumnMoments

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(3000, 3))
TARGETS = X[:, 0] + X[:, 1]
LABELS = TARGETS > 0
SETTINGS = {"hidden_layer_sizes": (16,), "learning_rate_init": 0.02, "random_state": 0}


def fit_batches(model, x, y, **arguments):
    for start in range(0, len(x), 50):
        model.partial_fit(x[start : start + 50], y[start : start + 50], **arguments)
    return model


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
@pytest.mark.parametrize("column", [0, 2], ids=["signal", "noise"])
@pytest.mark.parametrize("first_factor", [1e-4, 0, np.nan])
def test_first_batch_with_little_or_no_spread(first_factor, column, unit):
    x = X * unit
    x[:50, column] *= first_factor
    model = fit_batches(MLPClassifier(**SETTINGS), x, LABELS, classes=[False, True])
    assert model.score(X * unit, LABELS) > 0.96


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("first_factor", [1e-4, 0])
def test_first_targets_with_little_or_no_spread(first_factor, loss):
    expected = 1e4 * (TARGETS + 7)
    y = np.concatenate([first_factor * expected[:50], expected[50:]])
    model = fit_batches(MLPRegressor(**SETTINGS, loss=loss), X, y)
    assert model.score(X, expected) > 0.9


def test_single_outlier_does_not_rescale_its_column():
    model = fit_batches(MLPClassifier(**SETTINGS), X, LABELS, classes=[False, True])
    model.partial_fit(np.vstack([X[:49], [1e4, 0, 0]]), [*LABELS[:49], True])
    assert model.score(X, LABELS) > 0.96


def test_categories_after_the_first_batch_are_learned():
    towns = np.concatenate([["Ulm"] * 50, np.resize(["Ulm", "Bonn", "Kiel", "Jena"], 2950)])
    frame, labels = pd.DataFrame({"town": towns, "n": X[:, 0]}), np.isin(towns, ["Ulm", "Kiel"])
    model = fit_batches(MLPClassifier(**SETTINGS), frame, labels, classes=[False, True])
    assert pickle.loads(pickle.dumps(model)).score(frame, labels) == 1
    assert model.coefs_[0].shape == (5, 16)


def test_prices_that_begin_as_one_category_raise():
    model = MLPRegressor(**SETTINGS).partial_fit([["$0"]] * 3, [1, 2, 3])
    with pytest.raises(ValueError, match="looks like numbers"):
        model.partial_fit([["$1"], ["$2"], ["$3"]], [1, 2, 3])


def test_failed_batch_keeps_scaling_and_categories():
    frame = pd.DataFrame({"town": ["Ulm", "Bonn"], "n": [1.0, 2.0]})
    model = MLPClassifier(**SETTINGS).partial_fit(frame, [0, 1], classes=[0, 1])
    expected = model.predict_proba(frame)
    with pytest.raises(ValueError, match=r"labels \[7\]"):
        model.partial_fit(frame.assign(town="Kiel", n=1e6), [7, 7])
    np.testing.assert_array_equal(model.predict_proba(frame), expected)


def test_merged_moments_equal_those_of_all_rows():
    weights = np.arange(3000) % 3.0
    x = np.where(X > 1, np.nan, X + 1e6)
    parts = (ColumnMoments.from_batch(x[rows], weights[rows]) for rows in np.s_[:70, 70:])
    moments, repeated = ColumnMoments.merge(*parts), x.repeat(weights.astype(int), axis=0)
    np.testing.assert_allclose(moments.mean, np.nanmean(repeated, axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, np.nanvar(repeated, axis=0))
