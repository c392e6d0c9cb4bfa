"""Triangular solvers and the matrix exponential, with the arguments of `scipy.linalg`."""

from typing import Any, Literal

import numpy as np

from tinygrad_ml.engine.core import linalg_primitives
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import get_detached_array
from tinygrad_ml.engine.ops.decompositions import as_linear_system, as_matrices
from tinygrad_ml.engine.ops.logic import isfinite
from tinygrad_ml.engine.ops.signatures import binary_operation, unary_operation
from tinygrad_ml.engine.tape.metadata import composed


@binary_operation
@composed
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: Literal[0, 1, 2, "N", "T", "C"] = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve a @ x = b for a triangular `a`. The gradient in the other triangle is zero.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).
        b: The right-hand side, of shape (n,) or (..., n, k).
        trans: 1, 2, "T" or "C" solves a.T @ x = b instead.
        lower: Whether to read the lower triangle of `a`, instead of the upper one.
        unit_diagonal: Whether to use ones instead of the diagonal of `a`.
        overwrite_b: Ignored: `b` is never overwritten.
        check_finite: Whether to reject infinities and NaN.

    Returns:
        The solution x, of shape (..., n) or (..., n, k).

    Raises:
        LinAlgError: If `a` is singular, or the shapes do not match.
        ValueError: If `trans` is invalid, or `check_finite` fails.

    >>> import tinygrad_ml as tg
    >>> tg.solve_triangular(tg.Value([[2, 0], [1, 1]]), [2, 3], lower=True).data
    array([1., 2.])
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    a = as_matrices("solve_triangular", a, is_square=True)
    a, b, is_vector = as_linear_system("solve_triangular", a, b)
    if check_finite:
        for name, operand in (("a", a), ("b", b)):
            message = f"`{name}` contains {{}}, but must be finite unless check_finite=False"
            p.check(get_detached_array(operand), isfinite(operand), ValueError, message)
    if unit_diagonal:
        a = p.where(np.eye(a.shape[-1], dtype=bool), 1.0, a)
    is_transposed = trans not in (0, "N")
    x = linalg_primitives.solve_triangular(
        a.mT if is_transposed else a, b, bool(lower) != is_transposed
    )
    return x[..., 0] if is_vector else x


@composed
def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """Solve a @ x = b, given the Cholesky factor of `a`.

    Args:
        c_and_lower: The factor, of shape (..., n, n), and whether it is lower triangular, as in
            `(np.linalg.cholesky(a), True)`.
        b: The right-hand side, of shape (n,) or (..., n, k).
        overwrite_b: Ignored: `b` is never overwritten.
        check_finite: Whether to reject infinities and NaN.

    Returns:
        The solution x, of shape (..., n) or (..., n, k).

    Raises:
        TypeError: If `c_and_lower` is not such a pair.
        LinAlgError: If the factor is singular, or the shapes do not match.
    """
    match c_and_lower:
        case (factor, bool() | int() | np.bool_() as lower):
            factor = as_matrices("cho_solve", factor, is_square=True)
        case _:
            raise TypeError(
                "c_and_lower must be a pair, such as (np.linalg.cholesky(a), True), but got "
                f"a {type(c_and_lower).__name__}"
            )
    factor, b, is_vector = as_linear_system("cho_solve", factor, b)
    factor = factor if lower else factor.mT
    y = solve_triangular(factor, b, lower=True, check_finite=check_finite)
    x = solve_triangular(factor, y, "T", lower=True, check_finite=False)
    return x[..., 0] if is_vector else x


@unary_operation
def expm(a: ArrayLike) -> Array:
    """Return the matrix exponential.

    Args:
        a: A matrix or a stack of matrices, of shape (..., n, n).

    Returns:
        The exponentials, of the shape of `a`.

    Raises:
        LinAlgError: If `a` is not square.

    >>> import tinygrad_ml as tg
    >>> tg.expm(tg.Value([[0, 2], [0, 0]])).data.round(6).tolist()
    [[1.0, 2.0], [0.0, 1.0]]
    """
    return linalg_primitives.expm(as_matrices("expm", a, is_square=True))
