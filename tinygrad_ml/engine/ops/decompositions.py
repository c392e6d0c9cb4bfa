"""The matrix decompositions of `np.linalg`, and the least-squares functions built on them."""

from typing import Any, Literal, NamedTuple, overload

import numpy as np

from tinygrad_ml.engine.core import decomposition_primitives as primitives
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops import reductions
from tinygrad_ml.engine.ops.arguments import as_common_float_arrays, as_float_array
from tinygrad_ml.engine.ops.joining import concatenate, pad_with_zeros
from tinygrad_ml.engine.ops.logic import count_nonzero
from tinygrad_ml.engine.ops.matrices import tril
from tinygrad_ml.engine.ops.signatures import T, unary_operation
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope


class EighResult[R](NamedTuple):
    """The eigenvalues in ascending order, and the eigenvectors as columns."""

    eigenvalues: R
    eigenvectors: R


class SVDResult[R](NamedTuple):
    """The factors of U @ diag(S) @ Vh."""

    U: R
    S: R
    Vh: R


class QRResult[R](NamedTuple):
    """The orthonormal factor and the upper triangular factor."""

    Q: R
    R: R


def as_matrices(name: str, a: ArrayLike, *, is_square: bool = False) -> Array:
    """Return the argument `a` of the function `name` as a float matrix or stack of matrices."""
    a = as_float_array(a)
    if a.ndim < 2 or (is_square and a.shape[-1] != a.shape[-2]):
        expected = "(..., n, n)" if is_square else "(..., m, n)"
        raise np.linalg.LinAlgError(f"{name} needs `a` of shape {expected}, but got {a.shape}")
    return a


def as_linear_system(name: str, a: Array, b: ArrayLike) -> tuple[Array, Array, bool]:
    """Return `a` and `b` as matrices of one dtype, and whether `b` was a vector."""
    a, b = as_common_float_arrays(a, b)
    if not b.ndim or b.shape[max(b.ndim - 2, 0)] != a.shape[-2]:
        raise np.linalg.LinAlgError(
            f"{name} needs `b` with {a.shape[-2]} rows for a matrix of shape {a.shape}, but got "
            f"shape {b.shape}"
        )
    return a, b[:, None] if b.ndim == 1 else b, b.ndim == 1


def _mirror_lower_triangle(a: Array) -> Array:
    return tril(a) + tril(a, -1).mT


@overload
def eigh(a: T, UPLO: Literal["L", "U"] = "L") -> EighResult[T]: ...
@overload
def eigh(a: ArrayLike, UPLO: Literal["L", "U"] = "L") -> EighResult[Any]: ...
def eigh(a: ArrayLike, UPLO: Literal["L", "U"] = "L") -> EighResult[Any]:
    """Return the eigenvalues and eigenvectors of a symmetric matrix.

    The eigenvectors of a repeated eigenvalue have no derivative, so using them gives NaN.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).
        UPLO: Whether to read the lower or the upper triangle. The gradient in the other is zero.

    Returns:
        The named tuple (eigenvalues, eigenvectors), of shapes (..., n) and (..., n, n).

    Raises:
        LinAlgError: If `a` is not square.
        ValueError: If `UPLO` is neither "L" nor "U".

    >>> import tinygrad_ml as tg
    >>> tg.linalg.eigh(tg.Value([[2, 1], [1, 2]])).eigenvalues.data
    array([1., 3.])
    """
    a = as_matrices("eigh", a, is_square=True)
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {UPLO!r}')
    return EighResult(*primitives.unpack_eigh(primitives.eigh(a, UPLO in "Ll")))


@unary_operation
@composed
def eigvalsh(a: ArrayLike, UPLO: Literal["L", "U"] = "L") -> Array:
    """Return the eigenvalues of a symmetric matrix, in ascending order.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).
        UPLO: Whether to read the lower or the upper triangle. The gradient in the other is zero.

    Returns:
        The eigenvalues, of shape (..., n).
    """
    return eigh(a, UPLO).eigenvalues


def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return the singular value decomposition.

    The vectors of a repeated or zero singular value have no derivative, so using them gives NaN.
    So does using the extra vectors of `full_matrices`.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, n). Let k = min(m, n).
        full_matrices: Whether U and Vh are square, instead of (..., m, k) and (..., k, n).
        compute_uv: If False, return only S.
        hermitian: Whether `a` is symmetric, so that only its lower triangle is read.

    Returns:
        The named tuple (U, S, Vh). S has shape (..., k), in descending order.

    Raises:
        LinAlgError: If `a` has fewer than two axes, or contains NaN.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.svd(tg.Value([[0, 2], [3, 0]])).S.data
    array([3., 2.])
    """
    a = as_matrices("svd", a, is_square=hermitian)
    matrices = _mirror_lower_triangle(a) if hermitian else a
    packed = primitives.svd(matrices, bool(full_matrices and compute_uv))
    if not compute_uv:
        return mark_call_scope(packed[..., 0, :], "svdvals", (a,))
    u, s, v = primitives.unpack_svd(packed, *a.shape[-2:])
    return SVDResult(u, s, v.mT)


@unary_operation
def svdvals(a: ArrayLike) -> Array:
    """Return the singular values, in descending order.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, n).

    Returns:
        The singular values, of shape (..., min(m, n)).
    """
    return svd(a, compute_uv=False)


def qr(a: ArrayLike, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    """Factor a matrix into an orthonormal Q and an upper triangular R.

    The derivative is NaN if the first k columns of `a` are linearly dependent, or if the extra
    columns of a complete Q are used.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, n). Let k = min(m, n).
        mode: "reduced" gives shapes (..., m, k) and (..., k, n), "complete" gives (..., m, m)
            and (..., m, n), and "r" gives only the reduced R.

    Returns:
        The named tuple (Q, R), or R.

    Raises:
        LinAlgError: If `a` has fewer than two axes.
        ValueError: If `mode` is not supported.
    """
    a = as_matrices("qr", a)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'mode must be "reduced", "complete" or "r", not {mode!r}')
    rank = min(a.shape[-2:])
    q, r = primitives.unpack_qr(primitives.qr(a[..., :rank], mode == "complete"), rank)
    if a.shape[-1] > rank:
        r = concatenate([r, q.mT @ a[..., rank:]], -1)
    if q.shape[-1] > rank:
        r = pad_with_zeros(r, [*[(0, 0)] * (a.ndim - 2), (0, q.shape[-1] - rank), (0, 0)])
    return r if mode == "r" else QRResult(q, r)


@unary_operation
@composed
def pinv(
    a: ArrayLike, rcond: float | None = None, hermitian: bool = False, *, rtol: float | None = None
) -> Array:
    """Return the Moore-Penrose pseudo-inverse.

    Its derivative holds the rank constant. It is NaN if `rcond` discards a singular value that is
    larger than rounding error.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, n).
        rcond: Singular values up to this fraction of the largest count as zero. Default: 1e-15.
        hermitian: Whether `a` is symmetric, so that only its lower triangle is read.
        rtol: Another name for `rcond`.

    Returns:
        The pseudo-inverses, of shape (..., n, m).

    Raises:
        ValueError: If both `rcond` and `rtol` are given.
    """
    a = as_matrices("pinv", a, is_square=hermitian)
    if rcond is not None and rtol is not None:
        raise ValueError(f"pass only one of rcond={rcond} and rtol={rtol}")
    cutoff = float(next(value for value in (rcond, rtol, 1e-15) if value is not None))
    if a.shape[-2] < a.shape[-1]:  # the VJP rule forms (n, n) products
        return primitives.pinv(a.mT, cutoff).mT
    return primitives.pinv(_mirror_lower_triangle(a) if hermitian else a, cutoff)


def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Any, Any, Any, Any]:
    """Return the x of least norm that minimises the norm of a @ x - b.

    Args:
        a: A matrix or a stack of matrices, of shape (..., m, n).
        b: The right-hand side, of shape (m,) or (..., m, k).
        rcond: As for `pinv`. By default the machine epsilon times max(m, n).

    Returns:
        The solution, of shape (..., n) or (..., n, k); the sum of squared residuals of each
        column, which is empty unless m > n; the rank of `a`; and its singular values.

    Raises:
        LinAlgError: If the shapes do not match.

    >>> import tinygrad_ml as tg
    >>> tg.linalg.lstsq(tg.Value([[1], [1]]), [1, 3])[0].data.round(6)
    array([2.])
    """
    a, b, is_vector = as_linear_system("lstsq", as_matrices("lstsq", a), b)
    eps = np.finfo(a.dtype).eps.item()
    cutoff = eps * max(a.shape[-2:]) if rcond is None else eps if rcond < 0 else float(rcond)
    inverse, s = pinv(a, cutoff), svdvals(a)
    x = inverse @ b
    x = x + inverse @ (b - a @ x)  # iterative refinement: a product with an inverse is not stable
    errors = b - a @ x
    residuals = reductions.sum(p.multiply(errors, errors), -2)
    return (
        x[..., 0] if is_vector else x,
        residuals if a.shape[-2] > a.shape[-1] else residuals[..., :0],
        p.cast(count_nonzero(s > cutoff * s[..., :1], -1), np.dtype(np.int32))[()],
        s,
    )
