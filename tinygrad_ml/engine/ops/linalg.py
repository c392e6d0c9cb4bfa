"""Linear algebra, as in `np.linalg`."""

import math
import operator
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_ml.engine.core import linalg_primitives
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.decomposition_primitives import get_rounding_level
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops import ordering, reductions
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    get_detached_array,
    normalize_axes,
    reject_torch_keywords,
    reshape_if_needed,
)
from tinygrad_ml.engine.ops.creation import copy, zeros_like
from tinygrad_ml.engine.ops.decompositions import eigh, eigvalsh, lstsq, pinv, qr, svd, svdvals
from tinygrad_ml.engine.ops.shapes import moveaxis
from tinygrad_ml.engine.ops.signatures import (
    T,
    binary_operation,
    unary_operation,
)
from tinygrad_ml.engine.tape.metadata import composed

__all__ = [
    "cholesky", "det", "eigh", "eigvalsh", "inv", "lstsq", "matrix_power", "norm", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals",
]  # fmt: skip


class SlogdetResult[R](NamedTuple):
    """The sign and the natural logarithm of the absolute value of a determinant."""

    sign: R
    logabsdet: R


@binary_operation
@composed
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Solve the linear system a @ x = b.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).
        b: The right-hand side, of shape (n,) or (..., n, k).

    Returns:
        The solution x, of shape (..., n) or (..., n, k).

    Raises:
        LinAlgError: If `a` is singular or not square.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.solve(tg.Value([[2, 0], [0, 4]]), [2, 2]).data
    array([1. , 0.5])
    """
    a, b = as_array(a), as_array(b)
    return (
        linalg_primitives.solve(a, b[:, None])[..., 0]
        if b.ndim == 1
        else linalg_primitives.solve(a, b)
    )


@unary_operation
def inv(a: ArrayLike) -> Array:
    """Return the matrix inverse.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).

    Returns:
        The inverses, of shape (..., n, n).

    Raises:
        LinAlgError: If `a` is singular or not square.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.inv(tg.Value([[2, 0], [0, 4]])).data.tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    return linalg_primitives.inv(as_array(a))


@unary_operation
def cholesky(a: ArrayLike, *, upper: bool = False) -> Array:
    """Return the lower triangular L for which L @ L.T = a.

    As in NumPy, only one triangle of `a` is read, so the gradient in the other is zero.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).
        upper: Whether to read the upper triangle and return L.T.

    Returns:
        The factors, of shape (..., n, n).

    Raises:
        LinAlgError: If `a` is not positive definite.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.cholesky(tg.Value([[4, 2], [2, 2]])).data.tolist()
    [[2.0, 0.0], [1.0, 1.0]]
    """
    a = as_array(a)
    return linalg_primitives.cholesky(a.mT).mT if upper else linalg_primitives.cholesky(a)


@overload
def slogdet(a: T) -> SlogdetResult[T]: ...
@overload
def slogdet(a: ArrayLike) -> SlogdetResult[Any]: ...
def slogdet(a: ArrayLike) -> SlogdetResult[Any]:
    """Return the sign of the determinant and the logarithm of its absolute value.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).

    Returns:
        The named tuple (sign, logabsdet), each of shape (...).

    Raises:
        LinAlgError: If `a` is not square.

    >>> import tinygrad_ml as tg
    >>> sign, logarithm = tg.linalg.slogdet(tg.Value([[0, 1], [2, 0]]))
    >>> f"{sign:.0f} {logarithm:.3f}"
    '-1 0.693'
    """
    a = as_array(a)
    logarithm = linalg_primitives.slogdet(a)
    return SlogdetResult(
        zeros_like(logarithm) + linalg_primitives.slogdet_sign(get_detached_array(a)), logarithm
    )


@unary_operation
def det(a: ArrayLike) -> Array:
    """Return the determinant. It has derivatives of every order, at singular matrices too.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).

    Returns:
        The determinants, of shape (...).

    Raises:
        LinAlgError: If `a` is not square.

    >>> import tinygrad_ml as tg
    >>> a = tg.Value([[2, 6], [1, 3]])
    >>> tg.linalg.det(a).backward()
    >>> a.grad.round(6).tolist()
    [[3.0, -1.0], [-6.0, 2.0]]
    """
    return linalg_primitives.det(as_array(a))


@unary_operation
@composed
def matrix_power(a: ArrayLike, n: int) -> Array:
    """Raise a matrix to an integer power.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, m).
        n: The exponent. A negative one inverts `a` first.

    Returns:
        The powers, of the shape of `a`.

    Raises:
        ValueError: If `a` is not square.
        LinAlgError: If `n` is negative and `a` is singular.
    """
    a, n = as_array(a), operator.index(n)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"matrix_power needs square matrices, but got shape {a.shape}")
    if n == 0:
        return zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    base = inv(a) if n < 0 else a
    result = copy(base)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@unary_operation
@reject_torch_keywords
@composed
def norm(
    x: ArrayLike,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: Axis = None,
    keepdims: bool = False,
) -> Array:
    """Return a vector norm or a matrix norm. Its gradient at 0 is 0.

    Args:
        x: The operand, of any shape.
        ord: None for the Euclidean norm, any number for vectors, or for matrices "fro", "nuc",
            ±1, ±2 or ±inf.
        axis: One axis for vector norms, two for matrix norms, or None for all axes.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If `ord` is not supported for the number of reduced axes.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.norm(tg.Value([3, 4])).item()
    5.0
    """
    x = as_float_array(x)
    axes = normalize_axes(x, None) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = reductions.compute_euclidean_norm(x, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _compute_vector_norm(p.absolute(x), float(ord), axes[0])
    elif len(axes) == 2 and not isinstance(ord, str) and ord in (1, -1, math.inf, -math.inf):
        sum_axis, extremum_axis = axes if abs(ord) == 1 else axes[::-1]
        totals = reductions.sum(p.absolute(x), sum_axis, keepdims=True)
        result = _compute_vector_norm(totals, math.copysign(math.inf, ord), extremum_axis)
    elif len(axes) == 2 and ord in (2, -2, "nuc"):
        result = _compute_singular_value_norm(moveaxis(x, axes, (-2, -1)), ord)
    else:
        raise ValueError(
            f"norm does not support ord={ord!r} over {len(axes)} axes. Vectors take any number; "
            "matrices take 'fro', 'nuc', 1, -1, 2, -2, inf and -inf."
        )
    return reshape_if_needed(result, reductions.get_reduced_shape(x, axes, keepdims))


def _compute_singular_value_norm(x: Array, order: float | str) -> Array:
    """As in the other norms, ties split the gradient, and a zero singular value has none."""
    s = svdvals(x)
    s = p.where(s > get_rounding_level(s), s, get_detached_array(s))
    if order == "nuc":
        return reductions.sum(s, -1)
    extremum = s[..., :1] if order == 2 else s[..., -1:]
    is_tie = ~(abs(s - extremum) > get_rounding_level(s))
    return reductions.sum(p.where(is_tie, s, 0.0), -1) / reductions.sum(p.cast(is_tie, s.dtype), -1)


def _compute_vector_norm(magnitudes: Array, order: float, axis: int) -> Array:
    if order != 0 and magnitudes.shape[axis] == 1:
        return magnitudes  # a root of a power would lose the second derivative at 0
    if math.isinf(order):
        return (ordering.max if order > 0 else ordering.min)(magnitudes, axis, keepdims=True)
    if order == 0:
        return reductions.sum(p.sign(magnitudes), axis, keepdims=True)
    if order == 1 or not magnitudes.size:
        return reductions.sum(magnitudes, axis, keepdims=True)
    # The dominant term becomes 1, so that the powers neither overflow nor all underflow.
    scale = _compute_vector_norm(
        get_detached_array(magnitudes), math.copysign(math.inf, order), axis
    )
    scale = p.where((scale > 0) & (scale < math.inf), scale, 1.0)
    return (
        reductions.sum((magnitudes / scale) ** order, axis, keepdims=True) ** (1.0 / order) * scale
    )
