"""Sums and maxima. NumPy pays for each run of adjacent elements, so short runs are avoided."""

import math
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.types import Shape

# The rounding error of a running float32 total grows with its terms, to about 1e-5 at this count.
MAX_FLOAT32_TERM_COUNT = 1024
_MIN_BLAS_SIZE = 512
_MAX_TRANSPOSED_ROW_LENGTH = 16

get_filled_array = lru_cache(maxsize=64)(np.full)


def reduce(ufunc: np.ufunc, x: Any, axes: Shape, keepdims: bool) -> Any:
    length = x.shape[-1] if axes == (x.ndim - 1,) else 0
    if 0 < length <= _MAX_TRANSPOSED_ROW_LENGTH and x.size > length * max(length, 8):
        result = ufunc.reduce(x.reshape(-1, length).T.copy())
        return result.reshape(x.shape[:-1] + (1,) * keepdims)
    return ufunc.reduce(x, axes, keepdims=keepdims)


def reduce_sum(x: Any, axes: Shape, keepdims: bool) -> Any:
    if x.dtype.char not in "fd":
        return np.add.reduce(x, axes, keepdims=keepdims)
    if axes == (0,) and x.ndim == 2 and len(x) <= MAX_FLOAT32_TERM_COUNT:
        return get_filled_array((1, len(x)) if keepdims else len(x), 1, x.dtype).dot(x)
    if x.size < _MIN_BLAS_SIZE:
        return reduce(np.add, x, axes, keepdims)
    if x.flags.c_contiguous and (plan := _plan_products(x.shape, axes, keepdims)):
        for shape in plan[0]:
            ones = get_filled_array(shape[1], 1, x.dtype)
            x = x.reshape(shape).dot(ones) if len(shape) == 2 else ones @ x.reshape(shape)
        return x.reshape(plan[1])
    if x.dtype.char == "f" and _count_sequential_terms(x, axes) > MAX_FLOAT32_TERM_COUNT:
        return np.add.reduce(x, axes, np.float64, keepdims=keepdims).astype(x.dtype)
    return reduce(np.add, x, axes, keepdims)


@lru_cache(maxsize=1024)
def _plan_products(shape: Shape, axes: Shape, keepdims: bool) -> tuple[list[Shape], Shape] | None:
    """Plan a sum as products with vectors of ones, one for each group of adjacent axes.

    Return the shape for each product, whose axis 1 is summed, and the result's shape. Return None
    if NumPy's sum is as fast or more accurate.
    """
    product_shapes: list[Shape] = []
    inner_size = 1
    for is_summed, group in groupby(reversed(range(len(shape))), axes.__contains__):
        size = math.prod([shape[axis] for axis in group])
        if not is_summed:
            inner_size *= size
        elif size > MAX_FLOAT32_TERM_COUNT:
            return None
        else:
            product_shapes.append((-1, size) if inner_size == 1 else (-1, size, inner_size))
    kept = [
        1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes
    ]
    return (product_shapes, tuple(kept)) if product_shapes and inner_size > 1 else None


def _count_sequential_terms(x: Any, axes: Shape) -> int:
    """NumPy sums contiguous trailing axes pairwise, and all other axes one term after another."""
    outer_count = x.ndim
    while x.flags.c_contiguous and outer_count - 1 in axes:
        outer_count -= 1
    return math.prod([x.shape[axis] for axis in axes if axis < outer_count])
