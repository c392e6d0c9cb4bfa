from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import load_iris, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from tinygrad_ml import fit, nn, optim, predict
from tinygrad_ml.engine import random
from tinygrad_ml.estimators import Perceptron

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
ignore_convergence_warning = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)


def fit_reference_perceptron(x, targets, rate, passes):
    w, b, mistakes = np.zeros(x.shape[1]), 0.0, []
    while len(mistakes) < passes and mistakes[-1:] != [0]:
        mistakes.append(0)
        for row, target in zip(x, targets, strict=True):
            if target * (w @ row + b) <= 0:
                w, b = w + rate * target * row, b + rate * target
                mistakes[-1] += 1
    return w, b, mistakes


@ignore_convergence_warning
@pytest.mark.parametrize("seed", range(6))
def test_matches_reference_perceptron(seed):
    generator = np.random.default_rng(seed)
    x = generator.integers(-3, 4, size=(30, 2))  # small integers often give z = 0 exactly
    y = np.where(x @ [2, -1] + 0.5 + seed % 2 * generator.normal(0, 3, 30) > 0, 1, -1)
    model = Perceptron(eta0=0.5, max_iter=40).fit(x, y)
    w, b, mistakes = fit_reference_perceptron(x, y, 0.5, 40)
    assert model.mistakes_.tolist() == mistakes and model.n_iter_ == len(mistakes)
    assert (model.coef_.tolist(), model.intercept_.tolist()) == ([w.tolist()], [b])
    assert model.converged_ is (mistakes[-1] == 0)


@pytest.mark.filterwarnings("error")
def test_nand():
    assert Perceptron().fit(CORNERS, [1, 1, 1, 0]).predict(CORNERS).tolist() == [1, 1, 1, 0]


def test_xor_stops_at_max_iter_with_warning():
    with pytest.warns(ConvergenceWarning, match="did not converge: pass 1000 still made 4"):
        model = Perceptron().fit(CORNERS, [0, 1, 1, 0])
    assert not model.converged_ and model.n_iter_ == 1000


@pytest.mark.parametrize(
    "data", [(CORNERS, [0, 1, 1, 0]), make_circles(100, noise=0.05, factor=0.5, random_state=0)]
)
def test_a_feature_map_separates_xor_and_rings(data):
    model = make_pipeline(PolynomialFeatures(2, include_bias=False), Perceptron()).fit(*data)
    assert model[-1].converged_ and model.score(*data) == 1


@ignore_convergence_warning
def test_three_classes_agree_with_scikit_learn():
    x, y = load_iris(return_X_y=True)
    x = np.rint(10 * x)
    ours = Perceptron(max_iter=20).fit(x, y)
    theirs = linear_model.Perceptron(max_iter=20, shuffle=False, tol=None).fit(x, y)
    assert (ours.coef_ == theirs.coef_).all() and (ours.intercept_ == theirs.intercept_).all()


@ignore_convergence_warning
def test_shuffling_follows_random_state_alone():
    x, y = load_iris(return_X_y=True)
    state = random.get_state()
    fits = [Perceptron(max_iter=5, shuffle=True, random_state=n).fit(x, y) for n in (0, 0, 1, None)]
    assert [(fit.coef_ == fits[0].coef_).all() for fit in fits[1:]] == [True, False, False]
    assert random.get_state() == state


@ignore_convergence_warning
@pytest.mark.parametrize("thread_count", [1, 4])
def test_fits_of_one_shape_share_no_state(thread_count):
    generator = np.random.default_rng(0)
    x, targets = generator.integers(-3, 4, size=(40, 2)), generator.choice([-1, 1], size=(8, 40))

    def fit_model(index):
        return Perceptron(eta0=1 + index, max_iter=300).fit(x, targets[index])

    with ThreadPoolExecutor(thread_count) as pool:
        models = list(pool.map(fit_model, range(8)))
    for index, model in enumerate(models):
        w, b, mistakes = fit_reference_perceptron(x, targets[index], 1 + index, 300)
        assert (model.coef_.tolist(), model.intercept_.tolist()) == ([w.tolist()], [b])
        assert model.mistakes_.tolist() == mistakes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_raises_and_does_not_affect_the_next_fit():
    with pytest.raises(FloatingPointError, match="Scale the columns"):
        Perceptron().fit(CORNERS * 1e308, [0, 1, 1, 0])
    assert Perceptron().fit(CORNERS, [1, 1, 1, 0]).mistakes_.tolist() == [2, 3, 3, 2, 2, 3, 2, 1, 0]


@ignore_convergence_warning
@pytest.mark.parametrize("column_count", [1, 4, 7])
def test_matches_sgd_on_perceptron_loss(column_count):
    generator = np.random.default_rng(column_count)
    x, y = generator.normal(size=(25, column_count)), generator.choice([-1, 1], 25)
    x.setflags(write=False)
    unit = nn.Perceptron(column_count, dtype=np.float64)
    for parameter in unit.parameters():
        nn.init.zeros_(parameter)
    optimizer = optim.SGD(unit.parameters(), lr=0.5)
    options = {"epochs": 3, "batch_size": 1, "shuffle": False, "jit": False}
    fit(unit, x, y, loss=nn.perceptron_loss, optimizer=optimizer, **options)
    model = Perceptron(eta0=0.5, max_iter=3).fit(x, y)
    assert model.decision_function(x) == pytest.approx(predict(unit, x).ravel())
