"""Diagonals and triangles."""

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops import reductions
from tinygrad_ml.engine.ops.arguments import as_array, reject_torch_keywords
from tinygrad_ml.engine.ops.indexing import index
from tinygrad_ml.engine.ops.shapes import moveaxis
from tinygrad_ml.engine.ops.signatures import unary_operation
from tinygrad_ml.engine.tape.metadata import composed


@unary_operation
@reject_torch_keywords
@composed
def diagonal(x: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Return the elements [i, i + offset] of two axes.

    Args:
        x: An array with at least two axes.
        offset: The offset of the diagonal: positive is above the main one.
        axis1: The row axis.
        axis2: The column axis.

    Returns:
        An array without `axis1` and `axis2`, and with the diagonal as its last axis.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.diagonal(tg.Value([[1, 2], [3, 4]])).data
    array([1., 4.])
    """
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    rows = np.arange(max(-offset, 0), min(x.shape[-2], x.shape[-1] - offset))
    return index(x, (..., rows, rows + offset))


@unary_operation
@composed
def trace(x: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Return the sum of a diagonal.

    Args:
        x: An array with at least two axes.
        offset: The offset of the diagonal: positive is above the main one.
        axis1: The row axis.
        axis2: The column axis.

    Returns:
        An array of the shape of `x` without `axis1` and `axis2`.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.trace(tg.Value([[1, 2], [3, 4]])).item()
    5.0
    """
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1)


@unary_operation
@reject_torch_keywords
@composed
def diag(x: ArrayLike, k: int = 0) -> Array:
    """Extract a diagonal from a matrix, or build a matrix from a diagonal.

    Args:
        x: A matrix, or a vector of shape (n,).
        k: The offset of the diagonal: positive is above the main one.

    Returns:
        The diagonal of a matrix, or for a vector a square matrix of size n + abs(k).

    Raises:
        ValueError: If `x` has neither one nor two axes.

    >>> import tinygrad_ml as tg
    >>> tg.diag(tg.Value([1, 2])).data.tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    x = as_array(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, but got shape {x.shape}")
    size = len(x) + abs(k)
    start = k if k >= 0 else -k * size
    flat_slice = slice(start, start + len(x) * (size + 1), size + 1)
    return p.reshape(p.unslice(x, (flat_slice,), (size * size,)), (size, size))


@unary_operation
@reject_torch_keywords
@composed
def tril(x: ArrayLike, k: int = 0) -> Array:
    """Set the elements above the k-th diagonal to zero.

    Args:
        x: A matrix or a stack of matrices, of shape (..., m, n).
        k: The offset of the diagonal: positive is above the main one.

    Returns:
        An array of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.tril(tg.Value([[1, 2], [3, 4]])).data.tolist()
    [[1.0, 0.0], [3.0, 4.0]]
    """
    x = as_array(x)
    return p.where(np.tril(np.ones(x.shape[-2:], bool), k), x, x.dtype.type(0))


@unary_operation
@reject_torch_keywords
@composed
def triu(x: ArrayLike, k: int = 0) -> Array:
    """Set the elements below the k-th diagonal to zero.

    Args:
        x: A matrix or a stack of matrices, of shape (..., m, n).
        k: The offset of the diagonal: positive is above the main one.

    Returns:
        An array of the shape of `x`.
    """
    x = as_array(x)
    return p.where(np.triu(np.ones(x.shape[-2:], bool), k), x, x.dtype.type(0))
