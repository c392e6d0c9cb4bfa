"""The ufuncs of scipy.special that have no `tg.` name, against SciPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value
from tinygrad_ml.engine.array.scipy_only import SCIPY_ONLY

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FAMILIES = "iv ive jv yv yn kv kve gammainc gammaincc chdtr chdtrc betainc stdtr hyp1f1 hyp2f1"
X, Y = np.array([0.02, 0.35, 0.8]), np.array([0.9, 0.2, 0.5])


def make_function(name):
    """Return the ufunc as a function of the vectors x and y, with fixed orders."""
    ufunc = getattr(special, name)
    if name in FAMILIES.split():
        return lambda x, y: ufunc(*(2, 1.5, 4.0)[: ufunc.nin - 1], x + 0.2 * y)
    return lambda x, y: ufunc(x + 0.2 * y) if ufunc.nin == 1 else ufunc(x, y)


@pytest.mark.parametrize("name", SCIPY_ONLY)
def test_results_and_two_derivatives(name):
    function = make_function(name)
    for dtype, tolerance in [(np.float64, 1e-11), (np.float32, 1e-5)]:
        x, y = Value(X, dtype=dtype), Value(Y, dtype=dtype)
        result = function(x, y)
        result.sum().backward()
        assert result.dtype == x.grad.dtype == dtype
        assert_allclose(result.data, function(X, Y), tolerance, tolerance / 10)
    assert_derivatives_match(lambda x, y: np.sum(np.sin(0.01 * function(x, y))) * 100, [X, Y], 1e-5)


def test_compiled_and_batched_results_and_gradients_match_eager():
    def evaluate(x, y):
        functions = map(make_function, SCIPY_ONLY)
        return [(f(x, y), tg.grad(lambda x, f=f: f(x, y).sum())(x)) for f in functions]

    expected = evaluate(X, Y)
    assert_allclose(tg.jit(evaluate)(X, Y), expected, 1e-9)
    assert_allclose(tg.vmap(evaluate)(X, Y), expected, 1e-9)


@pytest.mark.parametrize("name", [name for name in SCIPY_ONLY if name not in FAMILIES.split()])
def test_zeros_and_negative_arguments_match_scipy(name):
    ufunc, points = getattr(special, name), np.array([-2.3, -0.6, 0.0, 1e-9, 1.0, 2.0, 30.0])
    if name == "beta":
        points = points[points != 0]
    if name == "poch":
        points = np.array([-2.3, -0.6, 1.0, 2.0, 30.0])
    args = np.meshgrid(*[points] * ufunc.nin)
    assert_allclose(ufunc(*map(Value, args)).data, ufunc(*args), 1e-9, 1e-14)


def test_gamma_ratios_have_derivatives_at_their_zeros():
    assert_allclose(tg.grad(lambda x: special.rgamma(x))(-2.0), 2)
    assert_allclose(tg.grad(lambda n: special.binom(n, 2))(1.0), 0.5)  # of n (n - 1) / 2
    with pytest.raises(ValueError, match="pole of gamma"):
        special.poch(Value(-3.0), 1)


def test_boxcox_is_smooth_in_its_exponent_at_zero():
    slope = tg.grad(lambda power: special.boxcox(3.0, power))
    assert_allclose([slope(0.0), tg.grad(slope)(0.0)], [np.log(3) ** 2 / 2, np.log(3) ** 3 / 3])
