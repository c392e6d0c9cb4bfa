"""The special functions and NumPy's less common functions, in the tails, at 0 and at NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tinygrad_ml as tg
from tinygrad_ml import Value

EDGES = np.array([-np.inf, -2.5, -1.0, -0.0, 0.0, 0.5, 0.5 + 1e-12, 1.0, 3.0, np.inf, np.nan])
WITH_NAN = np.array([[1.0, np.nan, 3.0], [np.nan, np.nan, np.nan], [2.0, -1.0, 5.0]])


@np.errstate(all="ignore")
@pytest.mark.parametrize("f", [special.logit, np.sinc, np.cbrt, np.trunc, np.i0])
def test_unary_function_at_edge_values(f):
    x = EDGES[1:-2] if f is np.i0 else EDGES
    assert_allclose(f(Value(x)).data, f(x), 1e-14, 1e-16)


@np.errstate(all="ignore")
@pytest.mark.parametrize("f", [special.xlogy, np.fmax, np.fmin, np.fmod, np.heaviside])
def test_binary_function_at_edge_values(f):
    expected = f(EDGES[:, None], EDGES)
    assert_allclose(f(Value(EDGES[:, None]), EDGES).data, expected, 1e-14)
    assert_allclose(tg.jit(lambda a, b: f(a, b))(EDGES[:, None], EDGES), expected, 1e-14)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("f", [np.nanmax, np.nanmin, np.nanprod, np.nanvar, np.nanstd])
def test_nan_reduction_skips_nan(f):
    assert_allclose(f(Value(WITH_NAN), 1).data, f(WITH_NAN, 1))
    grad = tg.grad(lambda x: f(x, 1).sum())(WITH_NAN[::2])
    assert_allclose(grad[0], np.insert(tg.grad(f)(np.array([1.0, 3.0])), 1, 0.0))


def test_derivatives_in_the_tails_and_at_zero():
    assert tg.grad(special.log_ndtr)(-1e8) == pytest.approx(1e8, rel=1e-12)
    assert tg.grad(tg.grad(special.log_ndtr))(-100.0) == pytest.approx(-1 + 1e-4, rel=1e-6)
    assert tg.grad(tg.grad(special.log_ndtr))(50.0) == 0
    assert tg.grad(tg.grad(np.sinc))(0.0) == pytest.approx(-(np.pi**2) / 3)
    assert tg.grad(tg.grad(special.i0))(0.0) == 0.5
    assert tg.grad(lambda y: special.xlogy(0, y))(0.0) == 0
    assert tg.grad(np.cbrt)(0.0) == np.inf
    assert tg.grad(np.fmod)(0.0, 2.0) == 1
    assert_array_equal(tg.grad(np.fmax, (0, 1))(np.nan, 1.0), [0, 1])


def test_interp_and_quantile_at_sample_points():
    xp, fp, x = [0.0, 1.0, 1.0, 2.0], [1.0, 3.0, 5.0, 4.0], np.array([-1, 0, 1, 2, 3, np.nan])
    assert_array_equal(np.interp(Value(x), xp, fp, 7, 8).data, np.interp(x, xp, fp, 7, 8))
    fractions = [0, 0.3, 1]
    assert_allclose(
        np.quantile(Value(WITH_NAN), fractions, 1).data, np.quantile(WITH_NAN, fractions, 1)
    )


def test_cbrt_of_a_cube_is_exact_and_modf_splits_infinity():
    assert_array_equal(np.cbrt(Value(np.arange(-9.0, 99) ** 3)).data, np.arange(-9, 99))
    assert_array_equal(tg.stack(np.modf(Value(EDGES))).data, np.modf(EDGES))
