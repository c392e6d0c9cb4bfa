"""Where the chain rule meets 0 * inf, a derivative that exists is correct or NaN."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

pytestmark = pytest.mark.filterwarnings("error")
CENTRE = np.array([0.5, -1.0, 2.0])
IDENTITY = np.eye(3)


@pytest.fixture(params=["eager", "compiled"])
def jit(request):
    return tg.jit if request.param == "compiled" else lambda f: f


def assert_correct_or_nan(actual, expected):
    assert_allclose(np.where(np.isnan(actual), expected, actual), expected, atol=1e-12)


def apply_to_norm(function):
    return lambda d: function(norm(d))


def compute_distances(points):
    differences = points[:, None] - points[None]
    return tg.sqrt((differences * differences).sum(-1))


# Functions of the offset from CENTRE, with their Hessians there.
SQUARED_ROOTS = {
    "power": (lambda d: norm(d) ** 2, 2 * IDENTITY),
    "gaussian": (lambda d: tg.exp(-(norm(d) ** 2) / 4), -0.5 * IDENTITY),
    "product": (apply_to_norm(lambda n: n * n), 2 * IDENTITY),
    "scaled product": (apply_to_norm(lambda n: tg.exp(-n * n / 4)), -0.5 * IDENTITY),
    "scaled root": (lambda d: tg.square(norm(d) / 2), 0.5 * IDENTITY),
    "axis": (lambda d: (norm(d * np.array([[1.0], [2.0]]), axis=1) ** 2).sum(), 10 * IDENTITY),
    "broadcast": (lambda d: ((norm(d, keepdims=True) / [1.0, 0.5]) ** 2).sum(), 10 * IDENTITY),
    "indexed": (lambda d: norm(tg.stack([d, d + 1]), axis=1)[0] ** 2, 2 * IDENTITY),
    "cube": (lambda d: norm(d) ** 3, 0 * IDENTITY),
    "std": (lambda d: d.std() ** 2, 2 / 3 * (IDENTITY - 1 / 3)),
    "hypot": (lambda d: tg.hypot(d[0], d[1]) ** 2, np.diag([2.0, 2.0, 0.0])),
    "abs": (lambda d: (abs(d) ** 2).sum(), 2 * IDENTITY),
    "3-norm of one element": (lambda d: (norm(d[None], 3, axis=0) ** 2).sum(), 2 * IDENTITY),
    "sqrt": (lambda d: tg.sqrt((d * d).sum()) ** 2, 2 * IDENTITY),
    "dot": (lambda d: ((d @ d) ** 0.5) ** 2, 2 * IDENTITY),
    "huber": (lambda d: nn.huber_loss(d, np.zeros(3), reduction="sum"), IDENTITY),
    "huber from abs": (
        lambda d: tg.where((size := abs(d)) < 1, 0.5 * size * size, size - 0.5).sum(),
        IDENTITY,
    ),
}


@pytest.mark.parametrize("name", SQUARED_ROOTS)
def test_squared_root_has_exact_gradient_and_hessian(jit, name):
    function, expected = SQUARED_ROOTS[name]

    def f(x):
        return function(x - CENTRE)

    gradient, hessian = jit(lambda x: (tg.grad(f)(x), tg.hessian(f)(x)))(CENTRE)
    assert_allclose(gradient, 0, atol=1e-15)
    assert_allclose(hessian, expected, atol=1e-14)


def test_squared_root_has_exact_fourth_derivative(jit):
    def f(x):
        return tg.exp(-(norm(x) ** 2))

    assert_allclose(jit(tg.grad(tg.grad(tg.grad(tg.grad(f)))))(0.0), 12)


SMOOTH_FUNCTIONS_OF_ROOTS = {
    "cos": (lambda d: tg.cos(norm(d)), -IDENTITY),
    "matern": (apply_to_norm(lambda n: (1 + n) * tg.exp(-n)), -IDENTITY),
    "two roots": (lambda d: norm(d) * norm(2 * d), 4 * IDENTITY),
    "square and cos": (apply_to_norm(lambda n: n * n + tg.cos(n)), IDENTITY),
    "cos of abs": (lambda d: tg.cos(abs(d)).sum(), -IDENTITY),
    "root of fourth power": (lambda d: tg.sqrt(d**4).sum(), 2 * IDENTITY),
    "after matmul": (lambda d: ((abs(d) @ IDENTITY) ** 2).sum(), 2 * IDENTITY),
}


@pytest.mark.parametrize("name", SMOOTH_FUNCTIONS_OF_ROOTS)
def test_hessian_is_correct_or_nan_and_gradient_is_zero(jit, name):
    f, expected = SMOOTH_FUNCTIONS_OF_ROOTS[name]
    gradient, hessian = jit(lambda x: (tg.grad(f)(x), tg.hessian(f)(x)))(np.zeros(3))
    assert_allclose(gradient, 0)
    assert_correct_or_nan(hessian, expected)


ONE_SIDED_DERIVATIVES = {
    "sqrt squared": (lambda x: tg.sqrt(x) ** 2, 0, 1),
    "cos of sqrt": (lambda x: tg.cos(tg.sqrt(x)), 0, -0.5),
    "two roots": (lambda x: tg.sqrt(x) * tg.sqrt(x), 0, 1),
    "nested roots": (lambda x: tg.sqrt(tg.sqrt(x)) ** 4, 0, 1),
    "cube root cubed": (lambda x: (x ** (1 / 3)) ** 3, 0, 1),
    "cube root of cube": (lambda x: (x**3) ** (1 / 3), 0, 1),
    "arccos squared": (lambda x: tg.arccos(x) ** 2, 1, -2),
    "cos of arccos": (lambda x: tg.cos(tg.arccos(x)), 1, 1),
    "cosh of arccosh": (lambda x: tg.cosh(tg.arccosh(x)), 1, 1),
    "tanh of arctanh": (lambda x: tg.tanh(tg.arctanh(x)), 1, 1),
    "exp of log": (lambda x: tg.exp(tg.log(x)), 0, 1),
    "reciprocal twice": (lambda x: 1 / (1 / x), 0, 1),
    "selected": (lambda x: tg.where(x < 1, tg.cos(tg.sqrt(x)), 0), 0, -0.5),
}


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("name", ONE_SIDED_DERIVATIVES)
def test_derivative_at_domain_boundary_is_correct_or_nan(jit, name, shape):
    f, point, expected = ONE_SIDED_DERIVATIVES[name]
    x = Value(np.full(shape, float(point)))

    def differentiate():
        y = f(x)
        (y.sum() if shape else y).backward()
        return tg.jvp(f, (x.data,), (np.ones(shape),))[1]

    tangent = jit(differentiate)()
    assert_correct_or_nan(x.grad, expected)
    assert_correct_or_nan(tangent, expected)


WEIGHTS = np.array([[1.0, 2.0], [3.0, 4.0]])
KEPT_ROW = np.array([[False], [True]])
# Functions of [[0, 0], [1, 4]] that ignore its first row, with the gradient of the second.
STRUCTURAL_ZEROS = {
    "where": (lambda x: tg.where(x > 0, tg.sqrt(x), 0), [0.5, 0.25]),
    "where of log": (lambda x: tg.where(x > 0, x * tg.log(x), 0), [1, 1 + np.log(4)]),
    "where of quotient": (lambda x: tg.where(x > 0, 1 / x, 0), [-1, -1 / 16]),
    "where after matmul": (lambda x: tg.where(KEPT_ROW, tg.sqrt(x) @ WEIGHTS, 0), [1.5, 1.75]),
    "where after einsum": (
        lambda x: tg.where(KEPT_ROW, tg.einsum("ij,jk->ik", tg.sqrt(x), WEIGHTS), 0),
        [1.5, 1.75],
    ),
    "slice": (lambda x: tg.sqrt(x)[1], [0.5, 0.25]),
    "gather": (lambda x: tg.sqrt(x)[[1, 1]], [1, 0.5]),
    "mask": (lambda x: tg.sqrt(x) * KEPT_ROW, [0.5, 0.25]),
    "clip": (lambda x: tg.sqrt(x).clip(0.1), [0.5, 0.25]),
    "relu": (lambda x: (tg.sqrt(x) - 0.5).relu(), [0.5, 0.25]),
    "max": (lambda x: tg.sqrt(x).max(0), [0.5, 0.25]),
    "smooth factor": (lambda x: x * tg.sqrt(x), [1.5, 3]),
}


@pytest.mark.parametrize("name", STRUCTURAL_ZEROS)
def test_structural_zero_cancels_infinite_slope(jit, name):
    f, expected = STRUCTURAL_ZEROS[name]
    gradient = jit(tg.grad(lambda x: f(x).sum()))(np.array([[0.0, 0.0], [1.0, 4.0]]))
    assert_allclose(gradient, [[0, 0], expected])


def test_discarded_branch_has_zero_hessian(jit):
    hessian = tg.hessian(lambda x: tg.where(x > 0, tg.sqrt(x), 0).sum() ** 2)
    assert_allclose(jit(hessian)(np.array([0.0, -1.0, 4.0])), 0, atol=1e-15)


def test_jacobian_is_zero_off_the_singular_entry(jit):
    assert_allclose(jit(tg.jacobian(tg.sqrt))(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


@pytest.mark.parametrize(
    "kernel", [lambda r: r, lambda r: tg.exp(-(r**2)), lambda r: (1 + r) * tg.exp(-r)]
)
def test_zero_diagonal_of_pairwise_distances_contributes_nothing(jit, kernel):
    points = np.random.default_rng(0).normal(size=(4, 2))
    rows, columns = np.nonzero(1 - np.eye(4))

    def sum_all(x):
        return kernel(compute_distances(x)).sum()

    def sum_off_diagonal(x):
        return kernel(norm(x[rows] - x[columns], axis=1)).sum()

    for transform in (tg.grad, tg.hessian):
        actual = jit(transform(sum_all))(points)
        assert_allclose(actual, transform(sum_off_diagonal)(points), atol=1e-12)


def test_overflow_in_a_saturated_sigmoid_gives_zero_slope(jit):
    assert jit(tg.grad(lambda x: 1 / (1 + tg.exp(-x))))(np.float32(-300)) == 0
