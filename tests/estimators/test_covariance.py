"""Singular and badly scaled covariances give a sound model."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine

from tinygrad_ml.estimators import FisherDiscriminant, GaussianBayes

X, Y = load_wine(return_X_y=True)


@pytest.fixture(params=["shared", "per-class", "fisher"])
def model(request):
    return FisherDiscriminant() if request.param == "fisher" else GaussianBayes(request.param)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.column_stack([x, np.full(len(x), 0.1)]),
        lambda x: np.column_stack([x, x[:, 0], x[:, 1] - 2 * x[:, 2]]),
        lambda x: np.tile(x, 20),
        lambda x: x * np.logspace(-12, 12, 13),
        lambda x: x + 1e6,
    ],
    ids=["constant", "dependent", "wide", "units", "offset"],
)
def test_redundant_columns_do_not_change_scores(model, change):
    expected = model.fit(X[::2], Y[::2]).decision_function(X[1::2])
    scores = model.fit(change(X[::2]), Y[::2]).decision_function(change(X[1::2]))
    # Fisher's weights have length 1, so its scores agree only up to a factor.
    np.testing.assert_allclose(
        scores / scores.std(), expected / expected.std(), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("columns", [39, 40, 200, 2000])
def test_more_columns_than_rows(model, columns):
    y = np.arange(240) % 2
    x = np.random.default_rng(0).normal(size=(240, columns)) + 0.8 * y[:, None]
    assert model.fit(x[:40], y[:40]).score(x[40:], y[40:]) > 0.93


def test_zero_variance_direction_separates_classes(model):
    y = np.arange(400) % 2
    noise = np.random.default_rng(0).normal(size=(400, 10))
    for column in (0.1 * y, noise[:, 0] + 0.1 * y):
        x = np.column_stack([noise, column])
        assert model.fit(x[:200], y[:200]).score(x[200:], y[200:]) == 1


def test_columns_that_are_constant_in_some_classes(model):
    x, y = load_digits(return_X_y=True)
    assert model.fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.93


def test_one_row_per_class(model):
    assert model.fit([[0, 0], [4, 4]], [0, 1]).predict([[1, 1], [3, 3]]).tolist() == [0, 1]


def test_identical_rows(model):
    assert np.isfinite(
        model.fit(np.ones((5, 2)), [0, 0, 1, 1, 1]).decision_function([[1, 2]])
    ).all()


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_values_whose_squares_overflow_or_underflow_raise(model, unit):
    with pytest.raises(ValueError, match="column 1 .* Rescale"):
        model.fit(X[:, :2] * [1, unit], Y)
