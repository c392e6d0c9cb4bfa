"""Reductions and cumulative operations along axes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis, Shape
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    as_mask,
    as_scalar_or_array,
    count_elements,
    get_detached_array,
    normalize_axes,
    reject_torch_keywords,
    reshape_if_needed,
    resolve_axis,
    transpose_if_needed,
)
from tinygrad_ml.engine.ops.creation import astype, copy
from tinygrad_ml.engine.ops.joining import concatenate
from tinygrad_ml.engine.ops.logic import count_nonzero, isfinite
from tinygrad_ml.engine.ops.shapes import broadcast_to
from tinygrad_ml.engine.ops.signatures import unary_operation
from tinygrad_ml.engine.tape.metadata import composed


def _cast_to_accumulator(x: ArrayLike, dtype: DTypeLike | None) -> Array:
    """Cast `x` to the dtype in which NumPy accumulates it: 64 bits for integers and booleans."""
    x = as_array(x)
    if dtype is None and x.dtype.kind == "f":
        return x
    accumulator_dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return astype(x, accumulator_dtype if dtype is None else dtype, copy=False)


def _cast_if_requested(x: ArrayLike, dtype: DTypeLike | None) -> Any:
    return x if dtype is None else astype(x, dtype, copy=False)


def fill_excluded(x: Array, where: ArrayLike, fill: Any) -> Array:
    """Replace the elements that the `where` argument of a reduction excludes."""
    return p.where(broadcast_to(as_mask(where), x.shape), x, fill)


def _count_included(x: Array, axes: Shape, where: ArrayLike | None, keepdims: bool) -> Any:
    if where is None:
        return float(count_elements(x, axes))
    mask = broadcast_to(as_mask(where), x.shape)
    return p.cast(count_nonzero(mask, axes, keepdims=keepdims), x.dtype)


def get_reduced_shape(x: Array, axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return p.get_keepdims_shape(x.shape, axes)
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def merge_axes(x: Array, axes: Shape) -> Array:
    """Merge `axes` of `x` into one leading axis."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (count_elements(x, axes), *get_reduced_shape(x, axes, False))
    return reshape_if_needed(transpose_if_needed(x, [*axes, *others]), shape)


@unary_operation
@reject_torch_keywords
def sum(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Return the sum.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The dtype to compute in. None infers it from `x`.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.sum(tg.Value([[1, 2], [3, 4]]), axis=0).data
    array([4., 6.])
    """
    x = _cast_to_accumulator(x, dtype)
    if where is not None:
        x = fill_excluded(x, where, 0)
    return _cast_if_requested(p.reduce_sum(x, normalize_axes(x, axis), bool(keepdims)), dtype)


@unary_operation
@reject_torch_keywords
@composed
def mean(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Return the arithmetic mean.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The dtype to compute in. None infers it from `x`.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.mean(tg.Value([1, 2, 6])).item()
    3.0
    """
    x = as_float_array(_cast_if_requested(x, dtype))
    axes = normalize_axes(x, axis)
    total = p.reduce_sum(x if where is None else fill_excluded(x, where, 0), axes, bool(keepdims))
    return _cast_if_requested(total / _count_included(x, axes, where, keepdims), dtype)


@unary_operation
@reject_torch_keywords
@composed
def average(
    x: ArrayLike, axis: Axis = None, weights: ArrayLike | None = None, *, keepdims: bool = False
) -> Array:
    """Return the weighted mean.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        weights: An array of the shape of `x`, a vector along `axis`, or None for equal weights.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If the shape of `weights` matches neither `x` nor `axis`.

    >>> import tinygrad_ml as tg
    >>> tg.average(tg.Value([1, 5]), weights=[3, 1]).item()
    2.0
    """
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, weights = as_array(x), as_array(weights)
    if weights.dtype.kind != "f" and x.dtype.kind != "f":
        x = as_float_array(x)  # or their product could overflow
    axes = normalize_axes(x, axis)
    if weights.shape != x.shape:
        if len(axes) != 1 or weights.shape != (x.shape[axes[0]],):
            raise ValueError(
                f"weights of shape {weights.shape} match neither the array's shape {x.shape} nor "
                f"axis={axis} of it"
            )
        weights = p.reshape(weights, weights.shape + (1,) * (x.ndim - 1 - axes[0]))
        weights = p.broadcast(weights, x.shape)
    return sum(x * weights, axes, keepdims=keepdims) / sum(weights, axes, keepdims=keepdims)


@unary_operation
@reject_torch_keywords
@composed
def var(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Return the variance.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The dtype to compute in. None infers it from `x`.
        ddof: The divisor is the element count minus `ddof`.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.var(tg.Value([1, 3]), ddof=1).item()
    2.0
    """
    x = _cast_if_requested(x, dtype)
    deviation, axes, degrees_of_freedom = _subtract_mean(x, axis, ddof, where, keepdims)
    return sum(deviation * deviation, axes, keepdims=keepdims) / degrees_of_freedom


def _subtract_mean(
    x: Array, axis: Axis, ddof: float, where: ArrayLike | None, keepdims: bool
) -> tuple[Array, Shape, Any]:
    """Return the deviations from the mean, the reduced axes and the degrees of freedom."""
    x = as_float_array(x)
    axes = normalize_axes(x, axis)
    deviation = x - mean(x, axes, keepdims=True, where=where)
    if where is not None:
        deviation = fill_excluded(deviation, where, 0)
    return deviation, axes, p.maximum(_count_included(x, axes, where, keepdims) - float(ddof), 0.0)


def compute_euclidean_norm(x: Array, axes: Shape, divisor: Any = None) -> Array:
    """Return sqrt(sum(x * x) / divisor) with keepdims, without overflow or underflow in x * x."""

    def compute_root(x: Array) -> Array:
        total = p.reduce_sum(x * x, axes, True)
        return p.sqrt(total if divisor is None else total / divisor)

    if not x.size:
        return compute_root(x)
    scale = p.choose_square_scale(p.reduce_max(abs(get_detached_array(x)), axes, True))
    return compute_root(x) if scale is None else compute_root(x / scale) * scale


@unary_operation
@reject_torch_keywords
@composed
def std(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Return the standard deviation. Its gradient is 0 where all the elements are equal.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The dtype to compute in. None infers it from `x`.
        ddof: The divisor is the element count minus `ddof`.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.std(tg.Value([1, 5])).item()
    2.0
    """
    x = _cast_if_requested(x, dtype)
    deviation, axes, degrees_of_freedom = _subtract_mean(x, axis, ddof, where, True)
    result = compute_euclidean_norm(deviation, axes, degrees_of_freedom)
    return reshape_if_needed(result, get_reduced_shape(deviation, axes, keepdims))


@unary_operation
@reject_torch_keywords
@composed
def prod(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Return the product. Its gradient needs no division, so it is exact at zeros.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The dtype to compute in. None infers it from `x`.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.grad(tg.prod)([2.0, 0.0, 3.0])
    [0.0, 6.0, 0.0]
    """
    x = _cast_to_accumulator(x, dtype)
    if where is not None:
        x = fill_excluded(x, where, 1)
    axes = normalize_axes(x, axis)
    factors = merge_axes(x, axes)
    if not len(factors):
        return sum(x, axes, dtype, keepdims=keepdims) + 1
    while (count := len(factors)) > 1:
        half = count // 2
        pairs = factors[:half] * factors[half : 2 * half]
        factors = p.join(pairs, factors[-1:], 0) if count % 2 else pairs
    return p.reshape(factors, get_reduced_shape(x, axes, keepdims))


@unary_operation
@reject_torch_keywords
def cumsum(x: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return the cumulative sum.

    Args:
        x: The operand, of any shape.
        axis: The axis to operate along. None flattens `x`.
        dtype: The dtype to compute in. None infers it from `x`.

    Returns:
        An array of the shape of `x`, or of shape (x.size,) if `axis` is None.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.cumsum(tg.Value([1, 2, 3])).data
    array([1., 3., 6.])
    """
    return _cast_if_requested(
        p.accumulate(*resolve_axis(_cast_to_accumulator(x, dtype), axis)), dtype
    )


@unary_operation
@reject_torch_keywords
@composed
def cumprod(x: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return the cumulative product.

    Args:
        x: The operand, of any shape.
        axis: The axis to operate along. None flattens `x`.
        dtype: The dtype to compute in. None infers it from `x`.

    Returns:
        An array of the shape of `x`, or of shape (x.size,) if `axis` is None.

    Raises:
        AxisError: If an axis is out of range.
    """
    x, axis = resolve_axis(copy(_cast_to_accumulator(x, dtype)), axis)
    return accumulate_by_doubling(operator.mul, x, axis)


def accumulate_by_doubling(combine: Callable[[Any, Any], Array], x: Array, axis: int) -> Array:
    """Return the running reduction by the associative `combine`, in log2(n) steps."""
    span = 1  # each element combines up to `span` operands
    while span < x.shape[axis]:
        head, tail = (
            p.slice_along(x, axis, slice(span)),
            p.slice_along(x, axis, slice(span, None)),
        )
        x = p.join(head, combine(tail, p.slice_along(x, axis, slice(-span))), axis)
        span *= 2
    return x


@unary_operation
@reject_torch_keywords
@composed
def diff(
    x: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """Return the differences of adjacent elements.

    Args:
        x: The operand, of any shape.
        n: The order of the difference.
        axis: The axis to operate along.
        prepend: Elements to put before `x` along `axis`, or one scalar for a whole slice.
        append: The same, after `x`.

    Returns:
        An array that is shorter than the joined operands by `n` along `axis`.

    Raises:
        ValueError: If `n` is negative.

    >>> import tinygrad_ml as tg
    >>> tg.diff(tg.Value([1, 4, 9])).data
    array([3., 5.])
    """
    if n < 0:
        raise ValueError(f"diff needs a non-negative n, but got {n}")
    x, axis = resolve_axis(x, axis)
    if n and (prepend is not None or append is not None):
        parts = [as_array(part) for part in (prepend, x, append) if part is not None]
        slice_shape = p.get_keepdims_shape(x.shape, (axis,))
        x = concatenate([a if a.ndim else p.broadcast(a, slice_shape) for a in parts], axis)
    difference = p.not_equal if x.dtype.kind == "b" else p.subtract
    for _ in range(n):
        x = difference(p.slice_along(x, axis, slice(1, None)), p.slice_along(x, axis, slice(-1)))
    return x


@unary_operation
@reject_torch_keywords
@composed
def logsumexp(
    x: ArrayLike, axis: Axis = None, *, b: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """Return log(sum(b * exp(x))), without overflow.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        b: Weights that broadcast with `x`, as in SciPy. None means 1.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> f"{tg.logsumexp(tg.Value([1000, 1000])):.3f}"
    '1000.693'
    """
    x = as_float_array(x)
    if b is not None:
        b = as_scalar_or_array(b)
        x = p.broadcast(x, np.broadcast_shapes(x.shape, np.shape(b)))
    axes = normalize_axes(x, axis)
    if not x.size:
        return p.log(sum(x, axes, keepdims=keepdims))
    data = get_detached_array(x)
    largest = p.reduce_max(data if b is None else p.where(b == 0, -np.inf, data), axes, True)
    shift = p.where(isfinite(largest), largest, 0.0)  # any constant gives the same result
    terms = p.exp(x - shift)
    total = sum(terms if b is None else p.chain(terms, b), axes, keepdims=keepdims)
    return p.log(total) + reshape_if_needed(shift, total.shape)


@unary_operation
@reject_torch_keywords
def log_softmax(x: ArrayLike, axis: Axis = -1) -> Array:
    """Return the logarithm of `softmax`, accurate even where that underflows to 0.

    Args:
        x: The logits, of any shape.
        axis: The axis or axes to normalise over.

    Returns:
        The log-probabilities, of the shape of `x`.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.log_softmax(tg.Value([0, 1000])).data
    array([-1000.,     0.])
    """
    x = as_float_array(x)
    axes = normalize_axes(x, axis)
    return p.log_softmax(x, axes) if x.size else copy(x)


@unary_operation
@reject_torch_keywords
@composed
def softmax(x: ArrayLike, axis: Axis = -1) -> Array:
    """Return exp(x), normalised to sum to 1, without overflow.

    Args:
        x: The logits, of any shape.
        axis: The axis or axes to normalise over.

    Returns:
        The probabilities, of the shape of `x`.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.softmax(tg.Value([1000, 1000])).data
    array([0.5, 0.5])
    """
    return p.exp(log_softmax(x, axis))
