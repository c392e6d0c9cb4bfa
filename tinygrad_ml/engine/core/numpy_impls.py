"""NumPy implementations of the primitives that are not a single NumPy function.

Each function is named after its primitive, which `primitives.py` describes.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
lazy from scipy.special import ndtr

from tinygrad_ml.engine.core.numpy_reductions import get_filled_array
from tinygrad_ml.engine.core.types import Shape

# ((a + 1) exp(a² / 2) Φ(-a) - 1/2) / t in t - 1/2, where t = a / (a + 4), until Φ(-a) underflows
NORMAL_TAIL_FLOAT32 = (
    -0.06339781, 0.011825039, 0.17309149, -0.1273463, -0.25713828,
    0.7027629, -0.8665021, 0.66204864, -0.27502668, -0.05589358,
)  # fmt: skip
_MIN_POLYNOMIAL_SIZE, _POLYNOMIAL_CHUNK_SIZE = 4096, 32_768
_SIGMOID_SATURATION = 40.0  # from here on the result rounds to 1


def chain(a: Any, b: Any) -> Any:
    product = np.multiply(a, b)
    if isinstance(b, float) and 0 < abs(b) < math.inf:
        return product
    return np.where((a == 0) | (b == 0), 0, product) if _has_nan(product) else product


def _has_nan(x: Any) -> bool:
    """Test in one BLAS pass: a sum of squares is NaN only if a term is NaN."""
    if not x.ndim:
        return math.isnan(x)
    flat = x.ravel("K")
    return math.isnan(flat.dot(flat))


def relu(x: Any) -> Any:
    if type(x) is not ndarray or x.size < 256 or x.dtype.kind != "f":
        return np.maximum(x, 0.0)
    zeros = np.zeros(x.shape, x.dtype)  # with a scalar 0, NumPy uses no SIMD instructions
    return np.maximum(x, zeros, out=zeros)


def step(x: Any) -> Any:
    x = np.asarray(x)
    result = np.greater(x, get_filled_array((), 0, x.dtype)).astype(x.dtype)
    return np.where(np.isnan(x), x, result) if _has_nan(x) else result


def sigmoid(x: Any) -> Any:
    power = np.exp(np.minimum(x, _SIGMOID_SATURATION))
    return power / (1.0 + power)


def normal_cdf(x: Any) -> Any:
    if type(x) is ndarray and not x.size and x.dtype.char in "fd":
        return x.copy()  # so that tracing, which infers the dtype, does not import SciPy
    if type(x) is not ndarray or x.size < _MIN_POLYNOMIAL_SIZE or x.dtype.char != "f":
        return ndtr(x)
    flags: Any = ["external_loop", "buffered"]  # chunks that stay in the cache
    with np.nditer([x, None], flags, buffersize=_POLYNOMIAL_CHUNK_SIZE) as chunks:
        for chunk, out in chunks:
            tail = _compute_normal_tail(np.abs(chunk).clip(0.0, 15.0))
            np.abs(np.subtract(chunk >= 0, tail, tail), out)
        return chunks.operands[1]


@np.errstate(under="ignore")
def _compute_normal_tail(a: Any) -> Any:
    """Return Φ(-a) in float32. SciPy is several times slower, because it is not vectorised."""
    t = a / (a + 4.0)
    centered, factor = t - 0.5, np.full_like(a, NORMAL_TAIL_FLOAT32[0])
    for coefficient in NORMAL_TAIL_FLOAT32[1:]:
        factor *= centered
        factor += coefficient
    factor *= t
    factor += 0.5
    factor /= a + 1.0
    factor *= np.exp(-0.5 * a * a)
    return factor


def broadcast(x: Any, shape: Shape) -> Any:
    out = np.empty(shape, np.asarray(x).dtype)  # faster than np.broadcast_to on small arrays
    out[...] = x
    return out


def unslice(x: Any, slices: tuple[slice, ...], shape: Shape) -> Any:
    out = np.zeros(shape, x.dtype)
    out[slices] = x
    return out


def scatter(x: Any, rows: Any, length: int) -> Any:
    out = np.zeros((length, *x.shape[np.ndim(rows) :]), x.dtype)
    np.add.at(out, rows, x)
    return out


def windows(x: Any, size: Shape, stride: Shape) -> Any:
    all_windows: Any = sliding_window_view(x, size, axis=tuple(range(-len(size), 0)))
    return all_windows[(..., *(slice(None, None, s) for s in stride), *[slice(None)] * len(size))]


def unwindows(x: Any, size: Shape, stride: Shape, shape: Shape) -> Any:
    out: Any = np.zeros(shape, x.dtype)
    counts = x.shape[len(shape) - len(size) : len(shape)]
    for offset in np.ndindex(size):
        slices = (slice(c, c + n * s, s) for c, n, s in zip(offset, counts, stride, strict=True))
        out[(..., *slices)] += x[(..., *offset)]
    return out


def check(x: Any, is_valid: Any, error_type: type[Exception], message: str) -> Any:
    if np.count_nonzero(is_valid) != np.asarray(is_valid).size:  # faster than np.all
        raise error_type(message.format(np.asarray(x)[np.logical_not(is_valid)].flat[0]))
    return x
