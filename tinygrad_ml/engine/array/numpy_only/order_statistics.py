"""Quantiles, selection, distinct values and histograms."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    get_concrete_data,
    get_detached_array,
    is_traced,
    normalize_axes,
    resolve_axis,
)
from tinygrad_ml.engine.ops.reductions import get_reduced_shape, merge_axes

_INT64 = np.dtype(np.int64)
# For each method, the weight of the upper neighbour, from the fractional index and the index.
_QUANTILE_WEIGHTS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda fraction, index: fraction,
    "lower": lambda fraction, index: 0.0 * fraction,
    "higher": lambda fraction, index: ops.ceil(fraction),
    "midpoint": lambda fraction, index: 0.5 * ops.ceil(fraction),
    "nearest": lambda fraction, index: ops.round(index + fraction) - index,
}


def _compute_quantile(
    skip_nan: bool,
    scale: float,
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """Return the quantiles `q / scale`."""
    x, levels = as_float_array(a), as_float_array(q)
    if method not in _QUANTILE_WEIGHTS:
        raise ValueError(f"method must be one of {[*_QUANTILE_WEIGHTS]} on Values, not {method!r}")
    message = f"q must be between 0 and {scale:g}, but got {{}}"
    p.check(get_detached_array(levels), (levels >= 0) & (levels <= scale), ValueError, message)
    axes = normalize_axes(x, axis)
    shape = levels.shape + get_reduced_shape(x, axes, keepdims)
    ordered = ops.sort(merge_axes(x, axes), 0)  # NaN is sorted last
    if not len(ordered):
        return ops.broadcast_to(ops.sum(x, axes, keepdims=keepdims) + math.nan, shape)
    count = ops.count_nonzero(~ops.isnan(ordered), 0) if skip_nan else len(ordered)
    last = ops.maximum(count - 1, 0)
    positions = ops.reshape(levels / scale, (levels.size,) + (1,) * (ordered.ndim - 1)) * last
    index = ops.floor(get_detached_array(positions))
    weights = ops.astype(_QUANTILE_WEIGHTS[method](positions - index, index), x.dtype)
    index = p.cast(index, _INT64)
    below, above = (
        ops.take_along_axis(ordered, i, 0) for i in (index, ops.minimum(index + 1, last))
    )
    result = p.chain(below, 1.0 - weights) + p.chain(above, weights)
    if not skip_nan:
        result = p.where(ops.isnan(ordered[-1]), math.nan, result)
    return ops.reshape(result, shape)


def _select_top_k(
    a: ArrayLike, k: int, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Array, Array]:
    if mode not in ("largest", "smallest"):
        raise ValueError(f'mode must be "largest" or "smallest", not {mode!r}')
    x, axis = resolve_axis(a, axis)
    if not 0 <= operator.index(k) <= x.shape[axis]:
        raise ValueError(f"k={k} must be between 0 and {x.shape[axis]}, the size of axis {axis}")
    order: Any = ops.argsort(x, axis, descending=mode == "largest")
    indices = p.slice_along(order, axis, slice(k))
    return ops.take_along_axis(x, indices, axis), indices


def _partition_by_sorting(
    sort: Callable[..., Any],
    a: ArrayLike,
    kth: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
) -> Any:
    """NumPy leaves the order within each part undefined, so a sorted array is a valid result."""
    x, axis = resolve_axis(a, axis)
    np.argpartition(np.zeros(x.shape[axis], bool), kth)  # raises if `kth` is invalid
    return sort(x, axis, descending=descending)


def _find_unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    data = get_concrete_data(ar, "np.unique")
    _, indices, inverse, counts = np.unique(data, True, True, True, axis, equal_nan=equal_nan)
    if axis is None:  # the rule of `sort` splits the gradient among equal elements
        values = ops.take(ops.sort(ar, None), np.cumsum(counts) - counts)
    else:
        values = ops.take(ar, indices, axis)
    is_requested = (return_index, return_inverse, return_counts)
    extras = [x for x, flag in zip((indices, inverse, counts), is_requested, strict=True) if flag]
    return (values, *extras) if extras else values


def _replace_unique_values(name: str, x: ArrayLike) -> Any:
    """Return the named tuple of `np.<name>`, with differentiable `values`."""
    result = getattr(np, name)(get_concrete_data(x, f"np.{name}"))
    distinct = _find_unique(x, equal_nan=False)
    ranks = np.argsort(np.argsort(result.values))  # NumPy's order is undefined
    return result._replace(values=ops.take(distinct, ranks))


def _sum_by_index(indices: Array, weights: ArrayLike | None, length: int) -> Array:
    """Return the total weight at each index below `length`. None counts the indices."""
    weights = np.ones(indices.shape, _INT64) if weights is None else as_array(weights)
    if weights.shape != indices.shape:
        raise ValueError(f"weights must have the shape {indices.shape}, but has {weights.shape}")
    return p.sum_into_rows(ops.ravel(weights), ops.ravel(indices), length)


def _count_bins(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    indices = get_detached_array(x)
    if indices.dtype.kind not in "biu" or indices.ndim != 1:
        raise TypeError(
            f"bincount needs a vector of integers, but got {indices.dtype} of shape {indices.shape}"
        )
    length = operator.index(minlength)
    if not (length and is_traced(indices)):
        data = get_concrete_data(indices, "np.bincount without minlength")
        length = max(length, int(data.max(initial=0)) + bool(data.size))
    indices = p.cast(indices, _INT64)
    message = f"bincount needs indices from 0 to {length - 1}, but got {{}}"
    indices = p.check(indices, (indices >= 0) & (indices < length), ValueError, message)
    return _sum_by_index(indices, None if weights is None else as_float_array(weights), length)


def _compute_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None
) -> Array:
    x = as_float_array(a)
    if isinstance(bins, str):
        data = get_concrete_data(x, f"a histogram with bins={bins!r}")
        bins = len(np.histogram_bin_edges(data, bins, range, weights)) - 1  # type: ignore[arg-type, type-var]
    if np.ndim(bins):
        edges = as_array(bins)
        data = get_detached_array(edges)
        if edges.ndim != 1:
            raise ValueError(f"bins must be a count or a vector, but has shape {edges.shape}")
        p.check(data[1:], data[1:] >= data[:-1], ValueError, "bins must increase, but falls to {}")
        return edges
    if operator.index(bins) < 1:
        raise ValueError(f"bins must be positive, but is {bins}")
    if range is None:
        range = (ops.min(x), ops.max(x)) if x.size else (0.0, 1.0)
    low, high = as_common_float_arrays(*range)
    width = get_detached_array(high - low)
    message = "the range of a histogram must be finite and increasing, but its width is {}"
    p.check(width, (width >= 0) & (width < math.inf), ValueError, message)
    low, high = p.where(width == 0, low - 0.5, low), p.where(width == 0, high + 0.5, high)
    return ops.astype(ops.linspace(low, high, bins + 1), x.dtype)


def _compute_histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    edges = _compute_bin_edges(a, bins, range, weights)
    data, boundaries = get_detached_array(a), get_detached_array(edges)
    # Index 0 is for the elements below the first edge, and the last for NaN and those above.
    indices = np.searchsorted(boundaries, data, "right")
    indices = p.where(data == boundaries[-1], len(edges) - 1, indices)  # the last bin is closed
    totals = _sum_by_index(indices, weights, len(edges) + 1)[1:-1]
    return totals / ops.diff(edges) / ops.sum(totals) if density else totals, edges


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantile": partial(_compute_quantile, False, 1.0),
    "percentile": partial(_compute_quantile, False, 100.0),
    "nanquantile": partial(_compute_quantile, True, 1.0),
    "nanpercentile": partial(_compute_quantile, True, 100.0),
    "nanmedian": lambda a, axis=None, *, keepdims=False: _compute_quantile(
        True, 1.0, a, 0.5, axis, keepdims=keepdims
    ),
    "top_k": _select_top_k,
    "partition": partial(_partition_by_sorting, ops.sort),
    "argpartition": partial(_partition_by_sorting, ops.argsort),
    "unique": _find_unique,
    "unique_values": partial(_find_unique, equal_nan=False),
    "unique_all": partial(_replace_unique_values, "unique_all"),
    "unique_counts": partial(_replace_unique_values, "unique_counts"),
    "unique_inverse": partial(_replace_unique_values, "unique_inverse"),
    "bincount": _count_bins,
    "histogram": _compute_histogram,
    "histogram_bin_edges": _compute_bin_edges,
}
