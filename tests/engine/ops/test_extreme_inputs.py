"""Results and gradients at NaN, at the limits of float32, in long sums and at singular matrices."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["eager", "compiled"])
def jit(request):
    return tg.jit if request.param == "compiled" else lambda f: f


def compute_value_and_gradient(jit, f, data):
    x = Value(data)

    def run():
        y = f(x)
        (y.sum() if y.shape else y).backward()
        return y

    return jit(run)().data, x.grad


PIECEWISE = {
    "relu": tg.relu,
    "abs": abs,
    "maximum": lambda x: tg.maximum(x, 0),
    "minimum": lambda x: tg.minimum(0, x),
    "clip": lambda x: tg.clip(x, -1, 1),
    "max": tg.max,
    "leaky_relu": nn.LeakyReLU(),
}


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("name", PIECEWISE)
def test_piecewise_derivative_at_nan_is_nan_unless_discarded(jit, name, shape):
    f, data = PIECEWISE[name], np.full(shape, math.nan)
    assert np.isnan(compute_value_and_gradient(jit, f, data)[1]).all()
    _, gradient = compute_value_and_gradient(jit, lambda x: tg.where(x > 0, f(x), 0), data)
    assert_array_equal(gradient, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainder_and_quotient_equal_numpys(jit, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(2, 500)) * 10 ** rng.uniform(-3, 18, (2, 500))).astype(dtype)
    a[:5], b[:5] = [1e9, 1, -1, 1, np.inf], [7, np.inf, np.inf, 0, 2]
    actual = jit(lambda a, b: divmod(Value(a), b))(a, b)
    with np.errstate(all="ignore"):
        assert_array_equal([result.data for result in actual], divmod(a, b))


MAGNITUDES = np.float32([3e-36, 3e-24, 1e-12, 0.3, 3e4, 1e12, 3e19, 2e30, 1e37])
HOMOGENEOUS = {
    "norm": (lambda x: np.linalg.norm(x, axis=1), 1),
    "frobenius": (lambda x: np.linalg.norm(x[:, None], "fro", (1, 2)), 1),
    "3-norm": (lambda x: np.linalg.norm(x, 3, axis=1), 1),
    "-2-norm": (lambda x: np.linalg.norm(x, -2, axis=1), 1),
    "hypot": (lambda x: np.hypot(x[:, 0], x[:, 1]), 1),
    "std": (lambda x: np.std(x, axis=1), 1),
    "arctan2": (lambda x: np.arctan2(x[:, 0], x[:, 1]), 0),
    "divide": (lambda x: x[:, 0] / x[:, 1], 0),
}


@pytest.mark.parametrize("dtype, exponent", [(np.float32, 1), (np.float64, 8)])
@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_homogeneous_function_scales_without_overflow(jit, name, dtype, exponent):
    f, degree = HOMOGENEOUS[name]
    point, scales = np.array([[3.0, 4.0]]), MAGNITUDES.astype(float)[:, None] ** exponent
    numerical = [(f(point + step) - f(point - step))[0] / 2e-6 for step in 1e-6 * np.eye(2)]
    value, gradient = compute_value_and_gradient(jit, f, (point * scales).astype(dtype))
    assert value.dtype == dtype
    assert_allclose(value, f(point) * scales[:, 0] ** degree, rtol=1e-5)
    assert_allclose(gradient, numerical * scales ** (degree - 1), rtol=1e-5)


@pytest.mark.parametrize(
    "f, derivative, data",
    [
        (np.arcsinh, lambda x: 1 / np.hypot(x, 1), [*MAGNITUDES, *-MAGNITUDES, 0, 3e38]),
        (np.arccosh, lambda x: 1 / np.sqrt(x * x - 1), [1.0001, *MAGNITUDES[4:], 3e38]),
        (np.arcsin, lambda x: 1 / np.sqrt(1 - x * x), [0.9999, -0.99999]),
        (np.arctan, lambda x: 1 / (1 + x * x), MAGNITUDES),
    ],
)
def test_float32_inverse_function_agrees_with_float64(jit, f, derivative, data):
    data = np.float32(data)
    value, gradient = compute_value_and_gradient(jit, f, data)
    assert_allclose(value, f(data.astype(float)), rtol=2e-6)
    assert_allclose(gradient, derivative(data.astype(float)), rtol=2e-6, atol=1e-38)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.mean(0),
        lambda x: x.T.mean(1),
        lambda x: x[:, :2].mean(),
        lambda x: x.cumsum(0)[-1] / len(x),
        lambda x: x.var(0) + 0.7,
        lambda x: tg.grad(lambda row: (row[np.zeros(len(x), int)] * x).sum())(x[:1]) / len(x),
        lambda x: tg.grad(lambda bias: ((x + bias) * x).sum())(x[0]) / len(x),
    ],
)
def test_long_float32_sum_stays_accurate(jit, f):
    x = Value(np.full((2_000_000, 3), 0.7, np.float32), requires_grad=False)
    assert_allclose(jit(f)(x).data, 0.7, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_products_cancel_exactly(jit, dtype):
    a = np.random.default_rng(0).normal(size=(40, 3)).astype(dtype)
    actual = jit(lambda a, b: (tg.sqrt(a * a - b * b), tg.cross(a, b)))(a, a.copy())
    assert_array_equal(actual, 0)


def expand_determinant(a):
    """Apply Leibniz's formula: a polynomial, so its derivatives have no singularity."""
    size = a.shape[-1]
    return sum(
        np.linalg.det(np.eye(size)[list(order)]) * a[..., range(size), order].prod(-1)
        for order in itertools.permutations(range(size))
    )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_determinant_has_derivatives_at_every_rank(size):
    rng = np.random.default_rng(size)
    factors = [rng.integers(-3, 4, (2, size, rank)) for rank in range(size + 1)]
    stack = np.array([left @ right.T for left, right in factors], float)
    directions = rng.normal(size=(2, *stack.shape))

    def differentiate(det):
        first = tg.grad(lambda a: det(a).sum())
        second = tg.grad(lambda a: (first(a) * directions[0]).sum())
        third = tg.grad(lambda a: (second(a) * directions[1]).sum())
        return first(stack), second(stack), third(stack)

    assert_allclose(differentiate(np.linalg.det), differentiate(expand_determinant), atol=1e-11)
