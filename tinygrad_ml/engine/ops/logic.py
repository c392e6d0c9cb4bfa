"""Comparisons and predicates. They return NumPy arrays, which carry no gradient."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.types import ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_float_array,
    as_mask,
    as_scalar_or_array,
    get_detached_array,
    normalize_axes,
    reject_torch_keywords,
)


def _get_comparand(x: ArrayLike) -> Any:
    return get_data(as_scalar_or_array(x))


def less(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a < b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.less(tg.Value([1.0, 3.0]), 2)
    array([ True, False])
    """
    return p.less(_get_comparand(a), _get_comparand(b))


def less_equal(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a <= b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return p.less_equal(_get_comparand(a), _get_comparand(b))


def greater(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a > b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return less(b, a)


def greater_equal(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a >= b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return less_equal(b, a)


def equal(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a == b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return p.equal(_get_comparand(a), _get_comparand(b))


def not_equal(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Return a != b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return p.not_equal(_get_comparand(a), _get_comparand(b))


def isfinite(x: ArrayLike) -> NDArray[Any]:
    """Test which elements are neither infinite nor NaN.

    Args:
        x: The operand, of any shape.

    Returns:
        A boolean NumPy array of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.isfinite(1 / tg.Value([0.0, 1.0]))
    array([False,  True])
    """
    return p.less(p.absolute(as_float_array(get_detached_array(x))), math.inf)


def isinf(x: ArrayLike) -> NDArray[Any]:
    """Test which elements are infinite.

    Args:
        x: The operand, of any shape.

    Returns:
        A boolean NumPy array of the shape of `x`.
    """
    return p.equal(p.absolute(as_float_array(get_detached_array(x))), math.inf)


def isnan(x: ArrayLike) -> NDArray[Any]:
    """Test which elements are NaN.

    Args:
        x: The operand, of any shape.

    Returns:
        A boolean NumPy array of the shape of `x`.
    """
    return not_equal(x, x)


def logical_and(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Test where both operands are nonzero.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.logical_and(tg.Value([0.0, 2.0]), True)
    array([False,  True])
    """
    return p.bitwise_and(as_mask(a), as_mask(b))


def logical_or(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Test where at least one operand is nonzero.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return p.bitwise_or(as_mask(a), as_mask(b))


def logical_xor(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """Test where exactly one operand is nonzero.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        A boolean NumPy array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.
    """
    return p.bitwise_xor(as_mask(a), as_mask(b))


def logical_not(x: ArrayLike) -> NDArray[Any]:
    """Test which elements are zero.

    Args:
        x: The operand, of any shape.

    Returns:
        A boolean NumPy array of the shape of `x`.
    """
    return p.invert(as_mask(x))


@reject_torch_keywords
def count_nonzero(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> NDArray[np.int64]:
    """Count the nonzero elements.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        An integer NumPy array of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.count_nonzero(tg.Value([[0.0, 2.0], [3.0, 4.0]]), axis=1)
    array([1, 2])
    """
    ones = p.cast(as_mask(x), np.dtype(np.int64))
    return p.reduce_sum(ones, normalize_axes(ones, axis), keepdims)


@reject_torch_keywords
def any(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> NDArray[Any]:
    """Test whether any element is nonzero.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        A boolean NumPy array of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.
    """
    return p.not_equal(count_nonzero(x, axis, keepdims=keepdims), 0)


@reject_torch_keywords
def all(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> NDArray[Any]:
    """Test whether every element is nonzero.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        A boolean NumPy array of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.
    """
    return p.equal(count_nonzero(logical_not(x), axis, keepdims=keepdims), 0)
