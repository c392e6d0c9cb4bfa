"""The NumPy implementations take other routes on large or strided arrays, with equal results."""

import numpy as np
import pytest
from scipy import special

from tinygrad_ml.engine.core import numpy_contraction, numpy_impls, numpy_reductions


def make_strided(rng, shape, dtype=np.float64):
    """Return small integers, so that sums are exact, in a random memory layout."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    array = rng.integers(-3, 4, [shape[axis] for axis in order]).astype(dtype)
    array = array.transpose(np.argsort(order))
    return np.flip(array) if rng.random() < 0.1 else array


@pytest.mark.parametrize("seed", range(6))
def test_contract_equals_einsum(seed, monkeypatch):
    for name, limit in [("_CHUNK_SIZE", 20), ("_MIN_LOOPED_SIZE", 4), ("_MIN_MATRIX_SIDE", 2)]:
        monkeypatch.setattr(numpy_contraction, name, limit)
    rng = np.random.default_rng(seed)
    for _ in range(300):
        sizes = {axis: rng.choice(5, p=[0.02, 0.18, 0.3, 0.3, 0.2]) for axis in "abcdef"}
        absent = {axis: rng.integers(4) for axis in "abcdef"[: rng.integers(7)]}
        a_axes, b_axes, out_axes = (
            "".join(rng.permutation([axis for axis in absent if absent[axis] != index]))
            for index in range(3)
        )
        dtype = rng.choice([np.float32, np.float64, np.int32])
        a, b = (make_strided(rng, [sizes[c] for c in axes], dtype) for axes in (a_axes, b_axes))
        actual = numpy_contraction.contract(a, b, a_axes, b_axes, out_axes)
        expected = np.einsum(f"{a_axes},{b_axes}->{out_axes}", a, b)
        np.testing.assert_array_equal(actual, expected, strict=True)
    numpy_contraction._plan.cache_clear()


@pytest.mark.parametrize("seed", range(4))
def test_reductions_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 9, 20], rng.integers(1, 5))
        x = make_strided(rng, shape, rng.choice([np.float32, np.float64, np.int8]))
        if x.dtype.kind == "f":
            x[tuple(rng.integers(shape))] = rng.choice([0, np.inf, np.nan])
        axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist())
        keepdims = bool(rng.integers(2))
        with np.errstate(invalid="ignore"):
            total = numpy_reductions.reduce_sum(x, axes, keepdims)
        largest = numpy_reductions.reduce(np.maximum, x, axes, keepdims)
        np.testing.assert_array_equal(total, x.sum(axes, keepdims=keepdims), strict=True)
        np.testing.assert_array_equal(largest, x.max(axes, keepdims=keepdims), strict=True)


@pytest.mark.filterwarnings("error")
def test_normal_cdf_of_a_large_float32_array():
    x = np.linspace(-16, 16, 80_000, dtype=np.float32).reshape(200, 400).T
    x[0, :4] = np.nan, np.inf, -np.inf, -0.0
    actual, expected = numpy_impls.normal_cdf(x), special.ndtr(x.astype(float))
    assert actual.dtype == np.float32 and np.isnan(actual[0, 0])
    assert actual[0, 1:4].tolist() == [1, 0, 0.5]
    # The tolerance is the effect of one rounding of x.
    tolerance = (5 + x[1:] ** 2) * 2.0**-24 * expected[1:] + 1e-44
    assert (abs(actual - expected)[1:] <= tolerance).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sigmoid_is_accurate_in_both_tails(dtype):
    x = np.append(np.linspace(-80, 800, 5000), [np.inf, -np.inf, np.nan]).astype(dtype)
    expected = special.expit(x.astype(float))
    np.testing.assert_allclose(numpy_impls.sigmoid(x), expected, 4 * np.finfo(dtype).eps)
