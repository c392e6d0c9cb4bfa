"""`fit`, `predict` and the estimators check a frame's column names alike."""

import copy
import pickle
import re
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

import tinygrad_ml as tg
from tinygrad_ml import estimators, nn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(40, 3))
Y = (X[:, 0] > 0).astype(int)
FRAMES = {
    "pandas": pd.DataFrame(X, columns=list("abc")),
    "polars": pl.DataFrame(X, schema=list("abc")),
    "default names": pd.DataFrame(X),
    "years": pd.DataFrame(X, columns=[2020, 2021, 2022]),
    "tuples": pd.DataFrame(X, columns=pd.MultiIndex.from_product([["a"], ["x", "y", "z"]])),
}


@pytest.fixture(params=FRAMES)
def frame(request):
    return FRAMES[request.param]


def reverse_columns(frame):
    return frame[list(frame.columns)[::-1]]


def fit_model(x, model=None, y=Y, **arguments):
    model = model or nn.MLP(3, [2])
    tg.fit(model, x, y, **{"loss": nn.cross_entropy, "epochs": 1, "jit": False} | arguments)
    return model


def test_predict_rejects_reordered_columns_and_prints_the_selection(frame):
    model = fit_model(frame)
    copies = (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for function in (model, model.forward, tg.jit(model), *copies):
        with pytest.raises(ValueError, match="another order") as error_info:
            tg.predict(function, reverse_columns(frame))
    selection = re.search(r"Pass (frame\[.*\]), or", str(error_info.value))[1]
    restored = eval(selection, {"frame": reverse_columns(frame)})
    np.testing.assert_array_equal(tg.predict(model, restored), tg.predict(model, X))
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_second_fit_and_validation_reject_reordered_columns(frame):
    model = fit_model(frame)
    fit_model(X, model)
    with pytest.raises(ValueError, match="but x has its columns in another order"):
        fit_model(reverse_columns(frame), model)
    with pytest.raises(ValueError, match="validation x has its columns in another order"):
        fit_model(frame, validation=(reverse_columns(frame), Y))
    with pytest.raises(ValueError, match="validation y has its columns in another order"):
        fit_model(
            X, nn.Linear(3, 3), frame, loss=nn.mse_loss, validation=(X, reverse_columns(frame))
        )


@pytest.mark.parametrize(
    "estimator",
    [
        *(estimators.GaussianBayes(), estimators.MeanSeparation(), estimators.FisherDiscriminant()),
        *(estimators.Perceptron(max_iter=1), estimators.DecisionTree()),
        estimators.MLPClassifier((), max_iter=1, solver="lbfgs"),
        estimators.MLPRegressor((), max_iter=1, solver="lbfgs", preprocess=False),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimators_reject_reordered_columns(estimator, frame):
    fitted = pickle.loads(pickle.dumps(clone(estimator).fit(frame, Y)))
    with pytest.raises(ValueError, match="another order"):
        fitted.predict(reverse_columns(frame))


def test_partial_fit_rejects_reordered_columns(frame):
    model = estimators.MLPRegressor(()).partial_fit(frame, Y)
    with pytest.raises(ValueError, match="another order"):
        model.partial_fit(reverse_columns(frame), Y)


def test_renamed_columns_are_listed():
    with pytest.raises(ValueError, match=r"unexpected columns \['B'\] and lacks \['b'\]"):
        tg.predict(fit_model(FRAMES["pandas"]), FRAMES["pandas"].rename(columns={"b": "B"}))


def test_unnamed_columns_and_other_libraries_match_by_position():
    model = fit_model(FRAMES["pandas"])
    for x in (FRAMES["polars"], FRAMES["default names"], X.tolist()):
        np.testing.assert_array_equal(tg.predict(model, x), tg.predict(model, X))


def test_another_method_may_take_other_columns():
    class Autoencoder(nn.Linear):
        def decode(self, codes):
            return 2 * codes

    model = fit_model(FRAMES["pandas"], Autoencoder(3, 2))
    np.testing.assert_array_equal(tg.predict(model.decode, FRAMES["years"]), 2 * X)


@pytest.mark.parametrize("x", [FRAMES["pandas"][["c", "a"]], X[:, :2]])
def test_replaced_first_layer_takes_new_columns(x):
    model = fit_model(FRAMES["pandas"])
    model[0] = nn.Linear(2, 2)
    assert tg.predict(fit_model(x, model), FRAMES["pandas"][["c", "a"]]).shape == (40, 2)


def test_failed_fit_records_no_columns():
    model = nn.MLP(3, [2])
    with pytest.raises((ValueError, IndexError), match="label"):
        fit_model(FRAMES["pandas"], model, Y + 5)
    assert tg.predict(model, reverse_columns(FRAMES["pandas"])).shape == (40, 2)


def test_polars_frame_of_mixed_dtypes_is_read_by_column():
    frame = pl.DataFrame({"a": [1], "b": [True], "c": [Decimal("2.5")]})
    assert tg.predict(lambda x: x, frame).tolist() == [[1, 1, 2.5]]
    with pytest.raises(TypeError, match="column 'day' of x must hold numbers"):
        tg.predict(lambda x: x, frame.with_columns(day=date(2021, 3, 12)))
