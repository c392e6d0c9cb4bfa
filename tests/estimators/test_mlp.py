import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from tinygrad_ml.compiler import pipeline
from tinygrad_ml.engine import random
from tinygrad_ml.estimators import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = load_iris(return_X_y=True)
FAST_PARAMETERS = {"hidden_layer_sizes": (8,), "learning_rate_init": 0.03, "random_state": 0}


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_scikit_learns_checks(estimator_class):
    check_estimator(estimator_class(**FAST_PARAMETERS, max_iter=30), on_skip=None)


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_scikit_learns_arguments_have_their_defaults(estimator_class):
    assert (
        getattr(neural_network, estimator_class.__name__)().get_params().items()
        <= estimator_class().get_params().items()
    )


def fit_both_implementations(estimator_class, y, **settings):
    """Return our estimator and scikit-learn's, trained from equal weights without shuffling."""
    settings = {"hidden_layer_sizes": (8,), "shuffle": False, "batch_size": 50} | settings
    frozen = {"solver": "sgd", "learning_rate_init": 1e-300, "max_iter": 1, "warm_start": True}
    ours = estimator_class(**settings | frozen, preprocess=False, random_state=0).fit(X, y)
    reference = getattr(neural_network, estimator_class.__name__)(**settings | frozen).fit(X, y)
    reference.coefs_ = [np.array(weights) for weights in ours.coefs_]
    reference.intercepts_ = [np.array(biases) for biases in ours.intercepts_]
    for model in (ours, reference):
        model.t_, model.loss_curve_, model.best_loss_ = 0, [], np.inf
        model.set_params(**{"solver": "adam", "learning_rate_init": 0.01, "max_iter": 8} | settings)
        model.fit(X, y)
    return ours, reference


@pytest.mark.parametrize(
    ("estimator_class", "y", "settings"),
    [
        (MLPClassifier, Y, {"alpha": 0.5, "epsilon": 1e-14}),
        (MLPClassifier, Y == 1, {"solver": "sgd", "activation": "tanh", "batch_size": 64}),
        (MLPClassifier, (X[:, :2] > [5.8, 3]).astype(int), {"solver": "sgd", "momentum": 0}),
        (
            MLPClassifier,
            Y,
            {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "max_iter": 99, "momentum": 0},
        ),
        (MLPRegressor, X[:, 0], {"activation": "logistic", "epsilon": 1e-14}),
        (MLPRegressor, Y, {"loss": "poisson", "solver": "sgd", "activation": "tanh"}),
        (MLPRegressor, Y, {"solver": "sgd", "learning_rate": "invscaling", "momentum": 0}),
    ],
)
def test_training_follows_scikit_learn_epoch_by_epoch(estimator_class, y, settings):
    ours, reference = fit_both_implementations(estimator_class, y, **settings)
    assert ours.loss_curve_ == pytest.approx(reference.loss_curve_, rel=1e-6)
    assert (ours.t_, ours.n_outputs_, ours.n_layers_) == (reference.t_, reference.n_outputs_, 3)
    assert ours.out_activation_ == reference.out_activation_
    method = "predict_proba" if estimator_class is MLPClassifier else "predict"
    assert getattr(ours, method)(X) == pytest.approx(getattr(reference, method)(X), abs=1e-6)


def test_coefs_are_in_original_units():
    x, y = X * [1, 1000, 1, 0] + 50, 1e6 * Y + 7
    model = MLPRegressor(**FAST_PARAMETERS, max_iter=30).fit(x, y)
    hidden = np.maximum(x @ model.coefs_[0] + model.intercepts_[0], 0)
    assert (hidden @ model.coefs_[1] + model.intercepts_[1])[:, 0] == pytest.approx(
        model.predict(x)
    )
    assert model.score(x, y) > 0.85


def make_raw_frame():
    size = np.where(np.arange(150) % 10 == 0, np.nan, 1e5 * X[:, 2])
    colour = np.where(np.arange(150) % 7 == 0, None, np.array(["red", "green", "blue"])[Y])
    columns = {"size": size, "colour": colour, "wide": X[:, 3] > 1, "unknown": np.nan}
    return pd.DataFrame(columns), pd.Series(np.array(["setosa", "versicolor", "virginica"])[Y])


def test_a_raw_frame_in_a_pipeline_a_search_and_a_pickle():
    frame, names = make_raw_frame()
    grid = {"mlpclassifier__alpha": [1e-4, 1e4]}
    search = GridSearchCV(make_pipeline(MLPClassifier(**FAST_PARAMETERS, max_iter=40)), grid, cv=3)
    model = pickle.loads(pickle.dumps(search.fit(frame, names)))
    assert model.best_params_ == {"mlpclassifier__alpha": 1e-4} and model.best_score_ > 0.95
    unseen = pd.DataFrame({"size": [1e5], "colour": ["pink"], "wide": [False], "unknown": [3.0]})
    assert model.predict(unseen).tolist() == ["setosa"]
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame.iloc[:, ::-1])


def test_dates_become_numbers():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=100)})
    model = MLPRegressor((), solver="lbfgs", random_state=0).fit(days[::2], np.arange(0, 100, 2))
    assert model.predict(days) == pytest.approx(np.arange(100), abs=0.1)


def test_folds_of_unequal_size_and_a_search_over_rates_compile_once(monkeypatch):
    compiled, schedule = [], pipeline.schedule_graph
    monkeypatch.setattr(
        pipeline, "schedule_graph", lambda *job: compiled.append(job) or schedule(*job)
    )
    x, y = np.tile(X, (6, 1))[:-2], np.tile(Y, 6)[:-2]  # folds train on 718 or 719 rows
    for rate in (0.01, 0.02):
        cross_val_score(MLPClassifier((7,), alpha=rate, learning_rate_init=rate, max_iter=2), x, y)
    assert len(compiled) == 1


@pytest.mark.parametrize("weights", [None, np.arange(403) % 3])
def test_padding_rows_have_zero_weight(weights):
    x, y = np.resize(X, (403, 4)), np.resize(Y, 403)
    model = MLPRegressor((), alpha=0, learning_rate_init=1e-300, max_iter=1, preprocess=False)
    errors = model.fit(x, y, weights).predict(x) - y
    assert model.loss_ == pytest.approx(np.average(errors**2, weights=weights) / 2, rel=1e-5)
    assert model.t_ == 403


def test_a_missing_target_is_named():
    with pytest.raises(ValueError, match="y is missing .* row 1"):
        MLPRegressor().fit([[1], [2]], [1.5, np.nan])


def test_one_hot_inputs_are_limited_for_identifier_column():
    frame = pd.DataFrame({"name": [f"person {n}" for n in range(3000)]})
    model = MLPClassifier(**FAST_PARAMETERS).partial_fit(frame, np.arange(3000) % 2, classes=[0, 1])
    assert model.coefs_[0].shape == (100, 8)


def test_text_labels_with_early_stopping_give_the_same_model():
    model = MLPClassifier(**FAST_PARAMETERS, early_stopping=True)
    numbers, text = clone(model).fit(X, Y), model.fit(X, np.array(["a", "b", "c"])[Y])
    assert (text.predict_proba(X) == numbers.predict_proba(X)).all()
    assert text.n_iter_ == len(text.validation_scores_) < 200
    best = int(np.argmax(text.validation_scores_))
    at_best = clone(model).set_params(max_iter=best + 1).fit(X, Y)
    assert (text.predict_proba(X) == at_best.predict_proba(X)).all()


def test_warm_start_in_new_process_matches_uninterrupted_run(tmp_path):
    model = MLPClassifier(
        **FAST_PARAMETERS, batch_size=50, dropout=0.2, max_iter=3, warm_start=True
    )
    (tmp_path / "model").write_bytes(pickle.dumps((model.fit(X, Y), X, Y)))
    code = (
        "import pickle, sys; model, x, y = pickle.load(open(sys.argv[1], 'rb'));"
        "sys.stdout.buffer.write(pickle.dumps(model.fit(x, y)))"
    )
    output = subprocess.check_output([sys.executable, "-Wignore", "-c", code, tmp_path / "model"])
    resumed, uninterrupted = pickle.loads(output), clone(model).set_params(max_iter=6).fit(X, Y)
    assert resumed.loss_curve_ == uninterrupted.loss_curve_
    assert (resumed.predict_proba(X) == uninterrupted.predict_proba(X)).all()


def test_partial_fit_learns_from_batches_that_lack_classes():
    model, order = MLPClassifier(**FAST_PARAMETERS), np.random.default_rng(0).permutation(150)
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, Y)
    model.partial_fit(X, Y, classes=[0, 1, 2])
    for rows in np.split(order, 50):
        model.partial_fit(X[rows], Y[rows])
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match=r"labels \[7\]"):
        model.partial_fit(X[:1], [7])
    assert model.score(X, Y) > 0.85 and (model.predict_proba(X) == before).all()


@pytest.mark.parametrize(
    ("weight", "expected_probability"), [(None, 0.1), ("balanced", 0.5), ({"rare": 27}, 0.75)]
)
def test_class_weight_sets_the_prior(weight, expected_probability):
    model = MLPClassifier((), solver="lbfgs", class_weight=weight, random_state=0)
    model.fit(np.zeros((100, 1)), ["common"] * 90 + ["rare"] * 10)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(expected_probability, abs=0.01)


def test_lbfgs_reaches_the_ridge_solution():
    model = MLPRegressor((), solver="lbfgs", alpha=3.0, preprocess=False, tol=1e-10).fit(X, Y)
    centred = X - X.mean(axis=0)
    ridge = np.linalg.solve(centred.T @ centred + 3.0 * np.eye(4), centred.T @ Y)
    assert model.coefs_[0][:, 0] == pytest.approx(ridge, abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_lbfgs_stops_once_separable_rows_are_learned():
    model = MLPClassifier((8,), solver="lbfgs", random_state=0).fit(X[:100], Y[:100])
    assert model.n_iter_ < 50 and model.loss_ < 1e-3


def test_global_random_state_is_unchanged():
    ours, numpy_state = random.get_state(), np.random.get_state()[1:3]
    model = MLPClassifier((8,), dropout=0.2, batch_size=50, max_iter=3)
    assert model.fit(X, Y).loss_ != model.fit(X, Y).loss_
    assert random.get_state() == ours
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


def test_convergence_warning_points_to_caller(recwarn):
    with pytest.warns(ConvergenceWarning, match="after 2 iterations") as caught:
        MLPClassifier(**FAST_PARAMETERS, max_iter=2).fit(X, Y)
    assert caught[0].filename == __file__
    assert MLPClassifier(**FAST_PARAMETERS, max_iter=5000).fit(X, Y).n_iter_ < 5000 and not recwarn


@pytest.mark.parametrize(
    ("settings", "x", "y", "message"),
    [
        ({}, X, 0 * Y, "one class only"),
        ({}, X[:0], Y[:0], "0 sample"),
        ({}, X + [0, np.inf, 0, 0], Y, "infinity"),
        ({"preprocess": False}, X * np.nan, Y, "NaN"),
        ({"activation": "gelu"}, X, Y, "activation must be one of"),
        ({"hidden_layer_sizes": (4, 0)}, X, Y, "hidden_layer_sizes must be"),
        ({"dropout": 1}, X, Y, "dropout must be"),
        ({"class_weight": {"typo": 2}}, X, Y, "class_weight must be keyed by"),
        ({"warm_start": True, "hidden_layer_sizes": (9,)}, X, Y, r"must be \(8,\)"),
        ({"warm_start": True, "dropout": 0.5}, X, Y, "dropout must be 0.0 to continue"),
        ({"warm_start": True, "solver": "sgd", "learning_rate_init": 1e30}, X, Y, "in epoch"),
    ],
)
def test_failed_fit_leaves_estimator_unchanged(settings, x, y, message):
    model = MLPClassifier(**FAST_PARAMETERS, max_iter=30).fit(X, Y)
    before = model.predict_proba(X)
    with pytest.raises((ValueError, FloatingPointError), match=message):
        model.set_params(**settings).fit(x, y)
    assert (model.predict_proba(X) == before).all() and len(model.loss_curve_) == 30


def test_early_stopping_does_not_validate_on_copies_of_training_rows():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(100, 30)), generator.integers(2, size=100)
    model = MLPClassifier(
        **FAST_PARAMETERS, early_stopping=True, validation_fraction=0.4, batch_size=50
    )
    assert model.fit(x.repeat(6, axis=0), y.repeat(6)).best_validation_score_ < 0.75


def test_early_stopping_trains_on_every_pattern_of_binary_columns():
    x = np.random.default_rng(0).integers(2, size=(600, 4))
    y = x.sum(axis=1) % 2
    model = MLPClassifier(learning_rate_init=0.03, early_stopping=True, random_state=0)
    assert model.fit(x, y).score(x, y) == 1
