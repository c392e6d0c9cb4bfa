"""Copies, dtype conversions, and constants shaped like an operand."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import validate_float_dtype
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike, ShapeLike
from tinygrad_ml.engine.ops.arguments import as_array, get_detached_array, reject_torch_keywords
from tinygrad_ml.engine.ops.signatures import unary_operation


def astype(x: ArrayLike, dtype: DTypeLike, *, copy: bool = True) -> Any:
    """Cast `x` to `dtype`.

    Args:
        x: The operand, of any shape.
        dtype: The dtype of the result.
        copy: If False, return `x` itself when it has `dtype` already.

    Returns:
        An array of the shape of `x`. Integers and booleans carry no gradient, so they are returned
        as NumPy arrays.

    Raises:
        TypeError: If `dtype` is not float32, float64, an integer type or bool.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value([1.5, 2.5])
    >>> x.astype("float32").dtype, x.astype(int)
    (dtype('float32'), array([1, 2]))
    """
    if isinstance(dtype, bool):
        raise TypeError(
            f"dtype must be a data type, not {dtype}. For PyTorch's x.sum(1, {dtype}) write "
            f"x.sum(1, keepdims={dtype}); for var and std, pass ddof=."
        )
    x, dtype = as_array(x), np.dtype(dtype)
    if dtype == x.dtype and not copy:
        return x
    if dtype.kind in "biu":
        return p.cast(get_detached_array(x), dtype)
    return p.cast(x, validate_float_dtype(dtype))


@unary_operation
def copy(x: ArrayLike) -> Array:
    """Copy `x` into a new node, through which the gradient passes.

    Args:
        x: The operand, of any shape.

    Returns:
        An array of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.copy(tg.Value([1.0, 2.0])).data
    array([1., 2.])
    """
    x = as_array(x)
    return p.cast(x, x.dtype)


@unary_operation
@reject_torch_keywords
def full_like(
    x: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
) -> Array:
    """Return `fill_value` in the shape of `x`. No gradient reaches `x`.

    Args:
        x: The operand, of any shape.
        fill_value: A scalar, or an array that broadcasts to the shape of `x`.
        dtype: The dtype of the result. None keeps that of `x`.
        shape: The shape of the result. None keeps that of `x`.

    Returns:
        An array of the shape of `x`.

    Raises:
        ValueError: If `fill_value` does not broadcast to the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.full_like(tg.Value([1.0, 2.0]), 7).data
    array([7., 7.])
    """
    x = as_array(x)
    fill = astype(fill_value, x.dtype if dtype is None else dtype)
    if isinstance(x, Tracked) and not isinstance(fill, Tracked):
        fill = x._make_constant(fill)
    result = np.broadcast_to(np.empty(fill.shape, "V0"), x.shape if shape is None else shape)
    return p.broadcast(fill, result.shape)


@unary_operation
@reject_torch_keywords
def zeros_like(
    x: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Array:
    """Return constant zeros.

    Args:
        x: The operand, of any shape.
        dtype: The dtype of the result. None keeps that of `x`.
        shape: The shape of the result. None keeps that of `x`.

    Returns:
        An array of the shape of `x`.
    """
    return full_like(x, 0, dtype, shape=shape)


@unary_operation
@reject_torch_keywords
def ones_like(
    x: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Array:
    """Return constant ones.

    Args:
        x: The operand, of any shape.
        dtype: The dtype of the result. None keeps that of `x`.
        shape: The shape of the result. None keeps that of `x`.

    Returns:
        An array of the shape of `x`.
    """
    return full_like(x, 1, dtype, shape=shape)
