"""Products of vectors, matrices and larger arrays."""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, ShapeLike
from tinygrad_ml.engine.ops.arguments import as_array, reject_torch_keywords, reshape_if_needed
from tinygrad_ml.engine.ops.creation import zeros_like
from tinygrad_ml.engine.ops.elementwise import multiply
from tinygrad_ml.engine.ops.joining import pad, roll
from tinygrad_ml.engine.ops.shapes import atleast_1d, flip, moveaxis, ravel
from tinygrad_ml.engine.ops.signatures import (
    binary_operation,
    unary_operation,
)
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope


@binary_operation
def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the matrix product a @ b. The batch axes broadcast.

    Args:
        a: An array of shape (k,) or (..., m, k).
        b: An array of shape (k,) or (..., k, n).

    Returns:
        An array of shape (..., m, n), without m or n where an operand is a vector.

    Raises:
        ValueError: If an operand is a scalar, the sizes k differ, or the batch axes do not
            broadcast.

    >>> import tinygrad_ml as tg
    >>> (tg.Value([[1, 2], [3, 4]]) @ [1, 1]).data
    array([3., 7.])
    """
    a, b = as_array(a), as_array(b)
    left, right = a.shape, b.shape
    if not left or not right:
        raise ValueError(f"matmul needs arrays, but got shapes {left} and {right}: use * instead")
    inner = -2 if len(right) > 1 else -1
    if left[-1] != right[inner]:
        raise ValueError(
            f"cannot multiply shapes {left} @ {right}: the first has {left[-1]} columns, but the "
            f"second has {right[inner]} rows"
        )
    if len(left) == 1 or len(right) == 1:
        return mark_call_scope(_contract_axes(a, b, -1, inner), "matmul", (a, b))
    if len(left) > 2 and len(right) > 2:
        np.broadcast_shapes(left[:-2], right[:-2])  # raises if the batch axes do not broadcast
    return p.matmul(a, b)


@binary_operation
@composed
def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """Contract the last axis of `a` with the second last, or only, axis of `b`.

    Args:
        a: A scalar, or an array of shape (..., k).
        b: A scalar, or an array of shape (k,) or (..., k, n).

    Returns:
        An array with the other axes of `a`, then those of `b`.

    Raises:
        ValueError: If the sizes of the contracted axes differ.

    >>> import tinygrad_ml as tg
    >>> tg.dot(tg.Value([1, 2]), [3, 4]).item()
    11.0
    """
    left, right = as_array(a), as_array(b)
    if not left.ndim or not right.ndim:
        return multiply(a, b)
    return matmul(left, right) if right.ndim <= 2 else _contract_axes(left, right, -1, -2)


@binary_operation
@composed
def inner(a: ArrayLike, b: ArrayLike) -> Array:
    """Contract the last axes of `a` and `b`.

    Args:
        a: A scalar, or an array of shape (..., k).
        b: A scalar, or an array of shape (..., k).

    Returns:
        An array with the other axes of `a`, then those of `b`.

    Raises:
        ValueError: If the sizes of the contracted axes differ.
    """
    a, b = as_array(a), as_array(b)
    return _contract_axes(a, b, -1, -1) if a.ndim and b.ndim else a * b


@binary_operation
@composed
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the outer product of the flattened operands.

    Args:
        a: The first operand, of any shape.
        b: The second operand, of any shape.

    Returns:
        The matrix of a[i] * b[j], of shape (a.size, b.size).

    >>> import tinygrad_ml as tg
    >>> tg.outer(tg.Value([1, 2]), [3, 4]).data.tolist()
    [[3.0, 4.0], [6.0, 8.0]]
    """
    a, b = as_array(a), as_array(b)
    return reshape_if_needed(a, (a.size, 1)) * reshape_if_needed(b, (b.size,))


@binary_operation
@reject_torch_keywords
@composed
def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[ShapeLike] = 2) -> Array:
    """Contract axes of `a` with axes of `b`.

    Args:
        a: The first operand, of any shape.
        b: The second operand, of any shape.
        axes: The number of last axes of `a` and first axes of `b`, or a pair (axes of `a`, axes of
            `b`).

    Returns:
        An array with the other axes of `a`, then those of `b`.

    Raises:
        ValueError: If the sizes of the contracted axes differ.

    >>> import tinygrad_ml as tg
    >>> tg.tensordot(tg.Value([[1, 2], [3, 4]]), [[1, 0], [0, 1]]).item()
    5.0
    """
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    return _contract_axes(as_array(a), as_array(b), *axes)


def _contract_axes(a: Array, b: Array, a_axes: Any, b_axes: Any) -> Array:
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(
            f"cannot sum over axes {a_axes} of shape {a.shape} and axes {b_axes} of shape "
            f"{b.shape}: their sizes differ"
        )
    left, right = ascii_letters[: a.ndim], list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        right[b_axis] = left[a_axis]
    output_letters = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return p.contract(a, b, left, "".join(right), "".join(output_letters))


@binary_operation
@composed
def vdot(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the dot product of the flattened operands.

    Args:
        a: The first operand, of any shape.
        b: The second operand, of the same size.

    Returns:
        A scalar.

    Raises:
        ValueError: If the sizes differ.
    """
    return matmul(ravel(a), ravel(b))


@binary_operation
@composed
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the Kronecker product: one block a[i] * b for each element of `a`.

    Args:
        a: The first operand, of any shape.
        b: The second operand, of any shape.

    Returns:
        An array whose shape is the elementwise product of both shapes.
    """
    a, b = as_array(a), as_array(b)
    left, right = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    a = p.reshape(a, tuple(n for size in left for n in (size, 1)))
    b = p.reshape(b, tuple(n for size in right for n in (1, size)))
    return p.reshape(a * b, tuple(i * j for i, j in zip(left, right, strict=True)))


@binary_operation
@reject_torch_keywords
@composed
def cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> Array:
    """Return the cross product.

    Args:
        a: Vectors of shape (..., 3).
        b: Vectors of shape (..., 3), broadcastable with `a`.
        axis: The axis of size 3 in the operands and the result, if it is not the last.

    Returns:
        An array of the broadcast shape (..., 3).

    Raises:
        ValueError: If a last axis does not have size 3, or the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.cross(tg.Value([1, 0, 0]), [0, 1, 0]).data
    array([0., 0., 1.])
    """
    a, b = as_array(a), as_array(b)
    if axis != -1:
        return moveaxis(cross(moveaxis(a, axis, -1), moveaxis(b, axis, -1)), -1, axis)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ValueError(f"cross needs a last axis of size 3, but got {a.shape} and {b.shape}")
    return roll(a * roll(b, -1, -1) - roll(a, -1, -1) * b, -1, -1)


@unary_operation
@composed
def convolve(a: ArrayLike, v: ArrayLike, mode: Literal["full", "same", "valid"] = "full") -> Array:
    """Return the discrete convolution of two vectors.

    Args:
        a: A vector of shape (m,).
        v: A vector of shape (n,).
        mode: "full", "same" or "valid", as in `np.convolve`.

    Returns:
        A vector of size m + n - 1 ("full"), max(m, n) ("same") or abs(m - n) + 1 ("valid").

    Raises:
        ValueError: If an operand is empty or has several axes, or `mode` is unknown.

    >>> import tinygrad_ml as tg
    >>> tg.convolve(tg.Value([1, 2, 3]), [1, 1], "valid").data
    array([3., 5.])
    """
    kernel, signal = sorted([atleast_1d(v), atleast_1d(a)], key=len)
    if kernel.ndim != 1 or signal.ndim != 1 or not kernel.size:
        raise ValueError(f"convolve takes two vectors, but got {signal.shape} and {kernel.shape}")
    overlap = len(kernel) - 1
    pad_widths: dict[str, ArrayLike] = {
        "full": overlap,
        "same": (overlap - overlap // 2, overlap // 2),
        "valid": 0,
    }
    if mode not in pad_widths:
        raise ValueError(f'mode must be "full", "same" or "valid", not {mode!r}')
    return matmul(p.windows(pad(signal, pad_widths[mode]), kernel.shape, (1,)), flip(kernel))


@binary_operation
@composed
def polyval(coefficients: ArrayLike, x: ArrayLike) -> Array:
    """Evaluate a polynomial.

    Args:
        coefficients: A vector of coefficients, highest power first.
        x: The points to evaluate at, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.polyval([1, 0, -2], tg.Value(3)).item()
    7.0
    """
    x = as_array(x)
    total = zeros_like(x)
    for coefficient in as_array(coefficients):
        total = total * x + coefficient
    return total
