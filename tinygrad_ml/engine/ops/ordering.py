"""Extrema and sorting. Ties split the gradient evenly."""

import operator
from typing import Any, NamedTuple, cast, overload

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core import sort_primitives
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    count_elements,
    get_detached_array,
    normalize_axes,
    reject_torch_keywords,
    reshape_if_needed,
    resolve_axis,
)
from tinygrad_ml.engine.ops.creation import astype, full_like
from tinygrad_ml.engine.ops.indexing import take_along_axis
from tinygrad_ml.engine.ops.logic import isnan
from tinygrad_ml.engine.ops.reductions import (
    fill_excluded,
    get_reduced_shape,
    mean,
    merge_axes,
    sum,
)
from tinygrad_ml.engine.ops.signatures import T, unary_operation
from tinygrad_ml.engine.tape.metadata import composed


def _negate_order(x: Array) -> Array:
    """Reverse the order relation. Unlike -x, ~x also works for unsigned integers and booleans."""
    return -x if x.dtype.kind == "f" else p.invert(x)


@unary_operation
@reject_torch_keywords
def max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Return the maximum. Ties split the gradient evenly.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.
        initial: A further scalar to compare with, which makes an empty axis valid.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If a reduced axis is empty or out of range, or `where` lacks `initial`.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value([1, 5, 5])
    >>> x.max().backward()
    >>> x.grad
    array([0. , 0.5, 0.5])
    """
    x = as_array(x)
    axes = normalize_axes(x, axis)
    if initial is not None:
        initial = astype(initial, x.dtype)
        if not count_elements(x, axes):
            return full_like(sum(x, axes, keepdims=keepdims), initial, x.dtype)
        x = x if where is None else fill_excluded(x, where, initial)
        return p.maximum(p.reduce_max(x, axes, bool(keepdims)), initial)
    if where is not None:
        raise ValueError("where= needs initial=, the result where no element is included")
    if not count_elements(x, axes):
        raise ValueError(f"shape {x.shape} has no largest or smallest element along axis={axis}")
    return p.reduce_max(x, axes, bool(keepdims))


@unary_operation
@reject_torch_keywords
@composed
def min(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Return the minimum. Ties split the gradient evenly.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.
        initial: A further scalar to compare with, which makes an empty axis valid.
        where: A mask of the elements to include, broadcastable to `x`. None includes all.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If a reduced axis is empty or out of range, or `where` lacks `initial`.
    """
    x = as_array(x)
    bound = None if initial is None else _negate_order(astype(initial, x.dtype))
    return _negate_order(max(_negate_order(x), axis, keepdims=keepdims, initial=bound, where=where))


@reject_torch_keywords
def argmax(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> NDArray[np.int64]:
    """Return the index of the first maximum.

    Args:
        x: The operand, of any shape.
        axis: The axis to reduce. None gives an index into the flattened `x`.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        An integer NumPy array of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If a reduced axis is empty or out of range.

    >>> import tinygrad_ml as tg
    >>> tg.argmax(tg.Value([[1, 5, 5], [7, 0, 2]]), axis=1)
    array([1, 0])
    """
    data = get_detached_array(x)
    operand, reduced_axis = resolve_axis(data, axis)
    length = operand.shape[reduced_axis]
    is_maximum = (operand == max(operand, reduced_axis, keepdims=True)) | isnan(operand)
    distance_to_end = np.arange(length, 0, -1).reshape(-1, *[1] * (operand.ndim - 1 - reduced_axis))
    first_index = length - max(p.where(is_maximum, distance_to_end, 0), reduced_axis)
    return cast(
        Any,
        reshape_if_needed(
            first_index, get_reduced_shape(data, normalize_axes(data, axis), keepdims)
        ),
    )


@reject_torch_keywords
def argmin(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> NDArray[np.int64]:
    """Return the index of the first minimum.

    Args:
        x: The operand, of any shape.
        axis: The axis to reduce. None gives an index into the flattened `x`.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        An integer NumPy array of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If a reduced axis is empty or out of range.
    """
    return argmax(_negate_order(get_detached_array(x)), axis, keepdims=keepdims)


@unary_operation
@reject_torch_keywords
@composed
def sort(x: ArrayLike, axis: int | None = -1, *, descending: bool = False) -> Array:
    """Sort the elements. NaN comes last.

    Args:
        x: The operand, of any shape.
        axis: The axis to operate along. None flattens `x`.
        descending: Whether the largest element comes first.

    Returns:
        An array of the shape of `x`, or of shape (x.size,) if `axis` is None.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.sort(tg.Value([3, 1, 2])).data
    array([1., 2., 3.])
    """
    x, axis = resolve_axis(x, axis)
    if descending:
        return _negate_order(sort_primitives.sort(_negate_order(x), axis))
    return sort_primitives.sort(x, axis)


@reject_torch_keywords
def argsort(x: ArrayLike, axis: int | None = -1, *, descending: bool = False) -> NDArray[np.int64]:
    """Return the indices that sort `x`. The sort is stable.

    Args:
        x: The operand, of any shape.
        axis: The axis to operate along. None flattens `x`.
        descending: Whether the largest element comes first.

    Returns:
        An integer NumPy array of the shape of `x`, or of shape (x.size,) if `axis` is None.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.argsort(tg.Value([3, 1, 2]))
    array([1, 2, 0])
    """
    data, axis = resolve_axis(get_detached_array(x), axis)
    return sort_primitives.argsort(_negate_order(data) if descending else data, axis)


@unary_operation
@reject_torch_keywords
@composed
def median(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Return the middle element, or the mean of the two middle elements.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.median(tg.Value([9, 1, 2])).item()
    2.0
    """
    x = as_array(x)
    axes = normalize_axes(x, axis)
    ordered = sort_primitives.sort(merge_axes(x, axes), 0)
    count = len(ordered)
    middle = mean(ordered[(count - 1) // 2 : count // 2 + 1], 0)
    if count:
        middle = p.where(isnan(ordered[-1]), np.nan, middle)  # NaN is sorted last
    return reshape_if_needed(middle, get_reduced_shape(x, axes, keepdims))


class TopKResult[R](NamedTuple):
    """The selected elements, and their indices along the axis."""

    values: R
    indices: NDArray[np.int64]


@overload
def topk(
    x: T, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> TopKResult[T]: ...
@overload
def topk(
    x: ArrayLike, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> TopKResult[Any]: ...
@reject_torch_keywords
def topk(
    x: ArrayLike, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> TopKResult[Any]:
    """Return the `k` largest elements along an axis. The gradient goes to the selected indices.

    Args:
        x: The operand, with at least one axis. NaN counts as the largest number.
        k: The number of elements to select.
        axis: The axis to operate along.
        largest: If False, select the smallest elements.
        sorted: Ignored: the most extreme element is always first, and ties are in index order.

    Returns:
        The named tuple (values, indices), each of size `k` along `axis`.

    Raises:
        ValueError: If `k` is negative or exceeds the size of the axis.

    >>> import tinygrad_ml as tg
    >>> values, indices = tg.topk(tg.Value([1, 5, 3]), 2)
    >>> values.data, indices
    (array([5., 3.]), array([1, 2]))
    """
    x, axis = resolve_axis(x, axis)
    length, reverse = x.shape[axis], slice(None, None, -1)
    if not 0 <= operator.index(k) <= length:
        raise ValueError(f"k={k} must be between 0 and {length}, the size of axis {axis}")
    order: Any
    if largest:  # reversing twice keeps ties in index order
        ascending = argsort(p.slice_along(get_detached_array(x), axis, reverse), axis)
        order = length - 1 - p.slice_along(ascending, axis, reverse)
    else:
        order = argsort(x, axis)
    indices: Any = p.slice_along(order, axis, slice(k))
    return TopKResult(take_along_axis(x, indices, axis), indices)
