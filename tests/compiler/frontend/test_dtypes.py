"""Compiled dtypes and integer results equal NumPy's, for every pair of dtypes."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg

DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "u4", "i8", "u8", "f4")]
BINARY_FUNCTIONS = [
    *(operator.add, operator.mul, operator.floordiv, operator.mod),
    *(operator.lt, operator.ge, operator.eq, operator.ne),
    lambda a, b: np.clip(a, 0, b),
]


def make_samples(dtype):
    if dtype.kind in "bf":
        return np.array([0, 1, -1.5, 7, 2.0**53, -3e9, 0], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 7, low, high, min(high, 2**53), min(high, 2**53 + 1), max(low, -3)], dtype)


@np.errstate(all="ignore")
def assert_matches_numpy(function, *args):
    for actual, expected in zip(tg.jit(function)(*args), function(*args), strict=True):
        assert actual.dtype == expected.dtype
        if expected.dtype.kind == "f":
            assert_allclose(actual, expected, rtol=1e-6)
        else:
            assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, DTYPES[2:])), ids=str)
def test_binary_operations(dtypes):
    a, b = map(make_samples, dtypes)
    assert_matches_numpy(lambda a, b: [f(a[:, None], b) for f in BINARY_FUNCTIONS], a, b)


@pytest.mark.parametrize("dtype", DTYPES[1:-1], ids=str)
def test_python_integers_beyond_the_range_of_the_dtype(dtype):
    def compare(a):
        bounds = (-(2**70), -1, 300, 2**63, 2**64)
        comparisons = [each for n in bounds for each in (a < n, a >= n, a == n, a != n)]
        return [*comparisons, np.clip(a, -200, 300)]

    assert_matches_numpy(compare, make_samples(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_squares_and_einsum_keep_numpys_dtype(dtype):
    assert_matches_numpy(
        lambda a: [a**2, np.power(a, 2), np.einsum("ij->i", a[None])], make_samples(dtype)
    )


def test_logaddexp_of_unsigned_integers_does_not_wrap_around():
    a = np.array([1, 5], np.uint32)
    assert_matches_numpy(lambda a: [np.logaddexp(a, a[::-1])], a)


def test_clipped_python_float_is_float64():
    assert_matches_numpy(lambda a: [np.clip(a, 0, 1) * np.ones(2, np.float32)], 0.1)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "i8", "u8"])
def test_out_of_range_cast_from_float(dtype):
    a = np.array([-1.5, 300.0, -3e9, 5e9, 1e19, 1e30, np.nan, np.inf, -np.inf])
    assert_matches_numpy(lambda a: [a.astype(dtype)], a)
