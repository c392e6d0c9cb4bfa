"""NumPy's less common reductions and cumulative functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    get_detached_array,
)
from tinygrad_ml.engine.ops.updates import convert_values


def _replace_nan(x: ArrayLike, replacement: float) -> Array:
    x = as_array(x)
    return p.where(ops.isnan(x), replacement, x) if x.dtype.kind == "f" else x


def _reduce_without_nan(
    reduction: Callable[..., Array], fill: float, a: ArrayLike, axis: Axis = None, **kwargs: Any
) -> Array:
    """Apply `max` or `min`, with NaN only where all the reduced elements are NaN."""
    result = reduction(_replace_nan(a, fill), axis, **kwargs)
    if result.dtype.kind != "f":
        return result
    return p.where(ops.all(ops.isnan(a), axis, **kwargs), math.nan, result)


def _compute_nanvar(
    a: ArrayLike, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    x = as_float_array(a)
    is_present = ~ops.isnan(x)
    has_freedom = ops.count_nonzero(is_present, axis, keepdims=keepdims) > ddof
    variance = ops.var(x, axis, ddof=ddof, keepdims=keepdims, where=is_present)
    return p.where(has_freedom, variance, math.nan)


def _accumulate(
    function: Callable[..., Array],
    identity: int,
    x: ArrayLike,
    *,
    axis: int | None = None,
    include_initial: bool = False,
) -> Array:
    x = ops.atleast_1d(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"axis is required for an array of shape {x.shape}")
    axis = normalize_axis_index(axis or 0, x.ndim)
    widths = [(int(include_initial and each == axis), 0) for each in range(x.ndim)]
    return ops.pad(function(x, axis), widths, constant_values=identity)


def _compute_flat_differences(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    steps = ops.diff(ops.ravel(ary))
    parts = [convert_values(part, steps) for part in (to_begin, steps, to_end) if part is not None]
    return ops.concatenate(parts, None)


def _compute_correlation(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True) -> Array:
    covariance = ops.cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = ops.sqrt(ops.diagonal(covariance))
    result = covariance / deviations[:, None] / deviations
    data = get_detached_array(result)
    return result + (ops.clip(data, -1.0, 1.0) - data)  # removes rounding errors, with slope 1


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "nanmax": partial(_reduce_without_nan, ops.max, -math.inf),
    "nanmin": partial(_reduce_without_nan, ops.min, math.inf),
    "nanprod": lambda a, *args, **kwargs: ops.prod(_replace_nan(a, 1.0), *args, **kwargs),
    "nancumsum": lambda a, axis=None: ops.cumsum(_replace_nan(a, 0.0), axis),
    "nancumprod": lambda a, axis=None: ops.cumprod(_replace_nan(a, 1.0), axis),
    "nanvar": _compute_nanvar,
    "nanstd": lambda *args, **kwargs: ops.sqrt(_compute_nanvar(*args, **kwargs)),
    "cumulative_sum": partial(_accumulate, ops.cumsum, 0),
    "cumulative_prod": partial(_accumulate, ops.cumprod, 1),
    "ediff1d": _compute_flat_differences,
    "corrcoef": _compute_correlation,
    "minmax": lambda *args, **kwargs: (ops.min(*args, **kwargs), ops.max(*args, **kwargs)),
}
