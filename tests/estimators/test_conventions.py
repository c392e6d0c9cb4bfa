"""The scikit-learn conventions that every classical classifier follows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tinygrad_ml.estimators import (
    DecisionTree,
    FisherDiscriminant,
    GaussianBayes,
    MeanSeparation,
    Perceptron,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ESTIMATORS = [
    GaussianBayes(),
    GaussianBayes("per-class"),
    MeanSeparation(),
    FisherDiscriminant(),
    Perceptron(max_iter=50, shuffle=True, random_state=0),
    DecisionTree(),
    DecisionTree("chi-squared"),
    DecisionTree("validation"),
]
FRAME, Y = load_iris(return_X_y=True, as_frame=True)
X, Y = FRAME.to_numpy(), Y.to_numpy()


@pytest.fixture(params=ESTIMATORS, ids=repr)
def model(request):
    return clone(request.param)


def test_scikit_learns_checks(model):
    check_estimator(model, on_skip=None)


def test_pipeline_search_and_pickle(model):
    grid = {"standardscaler__with_std": [False, True]}
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3).fit(FRAME, Y)
    assert search.best_score_ > 0.85
    assert (pickle.loads(pickle.dumps(search)).predict(FRAME) == search.predict(FRAME)).all()


def test_lists_strided_arrays_and_text_labels_give_equal_predictions(model):
    integers = np.rint(10 * X)
    expected = clone(model).fit(integers, Y).predict(integers)
    frame = pd.DataFrame(integers, index=np.arange(150)[::-1]).astype("Int64")
    for x in (
        integers.tolist(),
        integers.astype(np.uint8),
        integers.repeat(2, axis=1)[:, ::2],
        frame,
    ):
        assert (model.fit(x, Y).predict(x) == expected).all()
    text = np.array(["a", "b", "c"])
    for y in (text[Y].tolist(), pd.Series(text[Y]), pd.Categorical(text[Y])):
        assert (model.fit(integers, y).predict(integers) == text[expected]).all()
    assert (model.fit(integers, Y.astype(object)).predict(integers) == expected).all()


def test_columns_must_match_those_at_fit_time(model):
    model.fit(FRAME, Y)
    for other in (FRAME.iloc[:, ::-1], FRAME.iloc[:, :3], FRAME.rename(columns=str.upper)):
        with pytest.raises(ValueError, match="feature names should match"):
            model.predict(other)
    with pytest.raises(ValueError, match="3 features.*expecting 4"):
        model.fit(X, Y).predict(X[:, :3])


@pytest.mark.parametrize(
    "x, y, message",
    [
        (np.empty((0, 2)), [], "0 sample"),
        (pd.DataFrame({"a": []}), [], "0 sample"),
        ([[1], [2]], [0, 1, 1], "inconsistent numbers"),
        ([[1], [2]], ["a", np.nan], "missing .* row 1"),
        ([[1], [2]], pd.array([None, 1], dtype="Int64"), "missing .* row 0"),
        ([[1], [2]], [0.5, 1.5], "continuous"),
        ([[1], [2]], pd.Series(["a", 1]), "mixes text"),
        ([[1], [np.inf]], [0, 1], "infinity"),
    ],
)
def test_failed_fit_leaves_estimator_unchanged(model, x, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    before = model.fit(FRAME, Y).predict(FRAME)
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)
    assert (model.predict(FRAME) == before).all()


@pytest.mark.parametrize(
    ("cell", "message"), [(np.nan, "column 'b' holds NaN in row 1"), ("many", "text .*'many'")]
)
def test_linear_model_error_names_non_numeric_cell(cell, message):
    with pytest.raises(ValueError, match=f"{message}.*OneHotEncoder"):
        GaussianBayes().fit(pd.DataFrame({"a": [1, 2], "b": [3, cell]}), [0, 1])


def test_one_class(model):
    if isinstance(model, DecisionTree):
        assert model.fit(X, ["iris"] * 150).rules().startswith("always iris")
    else:
        with pytest.raises(ValueError, match="one class only, 'iris'"):
            model.fit(X, ["iris"] * 150)


def test_global_random_state_is_unchanged():
    np.random.seed(0)
    DecisionTree("validation", random_state=None).fit(X, Y)
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_training_error_is_biased_low(model):
    generator = np.random.default_rng(0)
    noise, labels = generator.normal(size=(1060, 20)), generator.integers(2, size=1060)
    model.fit(noise[:60], labels[:60])
    assert model.score(noise[:60], labels[:60]) > model.score(noise[60:], labels[60:])


@pytest.mark.parametrize(("dtype", "dtype_kind"), [("Int64", "i"), ("boolean", "b")])
def test_nullable_labels_keep_their_dtype(dtype, dtype_kind):
    predicted = GaussianBayes().fit(X, pd.Series(Y == 0).astype(dtype)).predict(X)
    assert predicted.dtype.kind == dtype_kind and (predicted == (Y == 0)).all()


def test_a_column_name_for_y_is_explained():
    with pytest.raises(ValueError, match=r"frame\['species'\]"):
        DecisionTree().fit(FRAME, "species")


def test_a_linear_model_explains_a_date():
    with pytest.raises(TypeError, match="finite numbers only.*Timestamp"):
        GaussianBayes().fit(FRAME.assign(day=pd.Timestamp("2020-01-01", tz="UTC")), Y)


@pytest.mark.parametrize("source", [np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("model", [DecisionTree("validation"), Perceptron(shuffle=True)], ids=repr)
def test_either_kind_of_generator_is_a_random_state(model, source):
    first, second = (clone(model).set_params(random_state=source(0)).fit(X, Y) for _ in range(2))
    np.testing.assert_array_equal(first.predict(X), second.predict(X))
