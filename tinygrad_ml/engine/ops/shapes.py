"""Operations that rearrange the elements of one operand."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis, Shape, ShapeLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    make_shape_placeholder,
    normalize_axes,
    reject_torch_keywords,
)
from tinygrad_ml.engine.ops.signatures import (
    unary_operation,
)
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.utils.keywords import reject_extra_arguments


@unary_operation
def reshape(x: ArrayLike, shape: ShapeLike, order: Literal["C", "F"] = "C") -> Array:
    """Return the elements of `x` in another shape.

    Args:
        x: The operand, of any shape.
        shape: The new shape. One size may be -1, which is inferred.
        order: "C" for row-major order, or "F" for column-major order.

    Returns:
        An array of shape `shape`.

    Raises:
        ValueError: If `shape` does not match the size of `x`, or `order` is unknown.

    >>> import tinygrad_ml as tg
    >>> tg.reshape(tg.Value([1, 2, 3, 4, 5, 6]), (2, -1)).shape
    (2, 3)
    """
    x = as_array(x)
    shape = make_shape_placeholder(x).reshape(shape).shape
    if order not in ("C", "F"):
        raise ValueError(f'order must be "C" or "F", not {order!r}: a Value has no memory layout')
    return p.reshape(x, shape) if order == "C" else transpose(p.reshape(transpose(x), shape[::-1]))


@unary_operation
@reject_torch_keywords
def ravel(x: ArrayLike, order: Literal["C", "F"] = "C") -> Array:
    """Flatten `x`.

    Args:
        x: The operand, of any shape.
        order: "C" for row-major order, or "F" for column-major order.

    Returns:
        A vector of shape (x.size,).

    Raises:
        ValueError: If `order` is unknown.

    >>> import tinygrad_ml as tg
    >>> tg.ravel(tg.Value([[1, 2], [3, 4]])).data
    array([1., 2., 3., 4.])
    """
    if isinstance(order, int):
        raise ValueError(
            f'order must be "C" or "F", not {order}. For PyTorch\'s x.flatten({order}) write '
            f"x.reshape(*x.shape[:{order}], -1)."
        )
    return reshape(x, -1, order)


@unary_operation
@reject_torch_keywords
def squeeze(x: ArrayLike, axis: Axis = None) -> Array:
    """Remove axes of size 1.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to remove. None removes all axes of size 1.

    Returns:
        An array of the shape of `x` without those axes.

    Raises:
        ValueError: If a given axis does not have size 1.

    >>> import tinygrad_ml as tg
    >>> tg.squeeze(tg.Value([[1], [2]])).shape
    (2,)
    """
    x = as_array(x)
    return p.reshape(x, make_shape_placeholder(x).squeeze(axis).shape)


@unary_operation
@reject_torch_keywords
def expand_dims(x: ArrayLike, axis: int | Shape | list[int]) -> Array:
    """Insert axes of size 1.

    Args:
        x: The operand, of any shape.
        axis: The index or indices of the new axes in the result.

    Returns:
        An array of the shape of `x` with the new axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.expand_dims(tg.Value([1, 2]), -1).shape
    (2, 1)
    """
    x = as_array(x)
    return p.reshape(x, np.expand_dims(make_shape_placeholder(x), axis).shape)


@unary_operation
def atleast_1d(x: ArrayLike) -> Array:
    """Reshape a scalar to a vector.

    Args:
        x: The operand, of any shape.

    Returns:
        An array of the shape of `x`, or of shape (1,).
    """
    x = as_array(x)
    return p.reshape(x, x.shape or (1,))


@unary_operation
def atleast_2d(x: ArrayLike) -> Array:
    """Reshape a scalar or a vector to a matrix with one row.

    Args:
        x: The operand, of any shape.

    Returns:
        An array of the shape of `x`, or of shape (1, x.size).
    """
    x = as_array(x)
    return p.reshape(x, (1,) * (2 - x.ndim) + x.shape)


@unary_operation
@reject_torch_keywords
@reject_extra_arguments(2, "one tuple of axes. To swap two, write tg.swapaxes(x, {1}, {2}).")
def transpose(x: ArrayLike, axes: Axis = None) -> Array:
    """Permute the axes.

    Args:
        x: The operand, of any shape.
        axes: A permutation of all axes. None reverses them.

    Returns:
        An array whose axis i is axis `axes[i]` of `x`.

    Raises:
        ValueError: If `axes` is not a permutation of all axes.

    >>> import tinygrad_ml as tg
    >>> tg.transpose(tg.Value([[1, 2, 3]])).shape
    (3, 1)
    """
    x = as_array(x)
    ndim = x.ndim
    order = range(ndim)[::-1] if axes is None else normalize_axis_tuple(axes, ndim)
    if len(order) != ndim:
        pair = tuple(axes) if isinstance(axes, tuple | list) and len(axes) == 2 else "(a, b)"
        raise ValueError(
            f"transpose needs the new order of all {ndim} axes, but got {axes}. "
            f"To exchange two axes, as PyTorch does, write x.swapaxes{pair}."
        )
    return p.transpose(x, tuple(order))


@unary_operation
@reject_torch_keywords
def swapaxes(x: ArrayLike, axis1: int, axis2: int) -> Array:
    """Exchange two axes.

    Args:
        x: The operand, of any shape.
        axis1: The first axis.
        axis2: The second axis.

    Returns:
        An array with the two axes exchanged.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.swapaxes(tg.Value([[[1, 2, 3]]]), 0, -1).shape
    (3, 1, 1)
    """
    x = as_array(x)
    order = list(range(x.ndim))
    first, second = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    order[first], order[second] = second, first
    return p.transpose(x, tuple(order))


@unary_operation
def moveaxis(x: ArrayLike, source: ShapeLike, destination: ShapeLike) -> Array:
    """Move axes to new indices. The other axes keep their order.

    Args:
        x: The operand, of any shape.
        source: The axis or axes to move.
        destination: The new index of each.

    Returns:
        An array with the permuted axes.

    Raises:
        ValueError: If an axis is repeated or out of range, or the two lengths differ.

    >>> import tinygrad_ml as tg
    >>> tg.moveaxis(tg.Value([[[1, 2, 3], [4, 5, 6]]]), 0, -1).shape
    (2, 3, 1)
    """
    x = as_array(x)
    placeholder = np.empty(range(x.ndim), "V0")  # the size of each axis is its index
    return p.transpose(x, np.moveaxis(placeholder, source, destination).shape)


@unary_operation
def broadcast_to(x: ArrayLike, shape: ShapeLike) -> Array:
    """Broadcast `x` to a shape.

    Args:
        x: The operand, of any shape.
        shape: The target shape.

    Returns:
        An array of shape `shape`.

    Raises:
        ValueError: If `x` does not broadcast to `shape`.

    >>> import tinygrad_ml as tg
    >>> tg.broadcast_to(tg.Value([1, 2]), (3, 2)).shape
    (3, 2)
    """
    x = as_array(x)
    return p.broadcast(x, np.broadcast_to(make_shape_placeholder(x), shape).shape)


@unary_operation
@reject_torch_keywords
@composed
def flip(x: ArrayLike, axis: Axis = None) -> Array:
    """Reverse the order of the elements along axes.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reverse. None reverses all of them.

    Returns:
        An array of the shape of `x`.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.flip(tg.Value([1, 2, 3])).data
    array([3., 2., 1.])
    """
    x = as_array(x)
    axes = normalize_axes(x, axis)
    return p.slice_(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


@unary_operation
@composed
def tile(x: ArrayLike, reps: ShapeLike) -> Array:
    """Repeat the whole array along each axis.

    Args:
        x: The operand, of any shape.
        reps: The number of copies along each axis, aligned with the last axes of `x`.

    Returns:
        An array whose shape is the elementwise product of `reps` and the shape of `x`.

    Raises:
        ValueError: If a count is negative.

    >>> import tinygrad_ml as tg
    >>> tg.tile(tg.Value([1, 2]), 2).data
    array([1., 2., 1., 2.])
    """
    x, reps = as_array(x), np.broadcast_shapes(reps)
    sizes = (1,) * (len(reps) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, sizes, strict=True))
    interleaved = p.reshape(x, tuple(n for size in sizes for n in (1, size)))
    copies = p.broadcast(interleaved, tuple(n for pair in pairs for n in pair))
    return p.reshape(copies, tuple(count * size for count, size in pairs))
