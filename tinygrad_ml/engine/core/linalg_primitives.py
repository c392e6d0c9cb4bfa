"""The primitives that call LAPACK. In a compiled program, most are native routines.

The derivatives of the determinant need no inverse, so they hold at singular matrices.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
lazy from scipy import linalg as scipy_linalg

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Array, Shape


def _compute_cofactors(a: Any) -> Any:
    """Return the matrix of cofactors, which is the gradient of the determinant."""
    with suppress(np.linalg.LinAlgError):
        determinants = np.linalg.det(a)[..., None, None]
        cofactors = determinants * np.linalg.inv(a).mT
        if np.isfinite(cofactors).all() and (abs(determinants) >= np.finfo(a.dtype).tiny).all():
            return cofactors
    return _apply_in_singular_basis(
        a, lambda u, s, vt: np.eye(s.shape[-1]) * _multiply_others(s)[..., None]
    )


def _differentiate_cofactors(a: Any, direction: Any) -> Any:
    """Return the derivative of the cofactors of `a` along `direction`."""

    def differentiate(u: Any, s: Any, vt: Any) -> Any:
        rotated, identity = u.mT @ direction @ vt.mT, np.eye(s.shape[-1])
        # Entry (i, j) is the product of the singular values other than i and j, or 0 if i = j.
        products = np.where(identity, 0, _multiply_others(np.where(identity, 1, s[..., None, :])))
        diagonal = products @ np.diagonal(rotated, axis1=-2, axis2=-1)[..., None]
        return identity * diagonal - products * rotated.mT

    return _apply_in_singular_basis(a, differentiate)


def _apply_in_singular_basis(a: Any, function: Callable[[Any, Any, Any], Any]) -> Any:
    """Rotate `function(u, s, vt)`, a result for the diagonal matrix of `s`, back to `a`."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vt = np.linalg.svd(np.where(is_finite, a, 0).astype(np.float64))
    sign = np.sign(np.linalg.det(u @ vt))[..., None, None]
    return np.where(is_finite, sign * (u @ function(u, s, vt) @ vt), np.nan).astype(a.dtype)


def _multiply_others(x: Any) -> Any:
    """Return for each element the product of the others along the last axis, without dividing."""
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:] = np.cumprod(x[..., :-1], -1)
    after[..., :-1] = np.cumprod(x[..., :0:-1], -1)[..., ::-1]
    return before * after


def _compute_third_derivative(grad: Array, out: Array, a: Array, direction: Array) -> Array:
    """Differentiate by the product rule: the determinant is linear in each row."""
    size = a.shape[-1]
    is_row = np.eye(size, dtype=bool).reshape(size, *[1] * (a.ndim - 2), size, 1)
    replaced = p.where(is_row, direction, a)  # matrix i has row i of `direction`
    terms = cofactor_derivative(replaced, p.where(is_row, 0.0, grad))
    return p.reduce_sum(p.where(is_row, 0.0, terms), (0,), False)


det = p.define_primitive(
    "det",
    np.linalg.det,
    lambda grad, out, a: p.chain(p.reshape(grad, (*out.shape, 1, 1)), cofactors(a)),
)
cofactors: Primitive = p.define_primitive(
    "cofactors", _compute_cofactors, lambda grad, out, a: cofactor_derivative(a, grad)
)
cofactor_derivative: Primitive = p.define_primitive(
    "cofactor_derivative",
    _differentiate_cofactors,
    _compute_third_derivative,
    lambda grad, out, a, direction: cofactor_derivative(a, grad),
)


def take_lower_half(a: Array) -> Array:
    """Return the lower triangle, with its diagonal halved."""
    size = a.shape[-1]
    return p.chain(a, (np.tri(size) - 0.5 * np.eye(size)).astype(a.dtype))


def _take_lower(a: Array) -> Array:
    return p.where(np.tri(a.shape[-1], dtype=bool), a, 0.0)


def _compute_cholesky_adjoint(lower: Any, b: Any) -> Any:
    """Return the symmetric s for which tril(s @ lower) = tril(b)."""
    upper = lower.mT.astype(np.float64)  # the precision of NumPy's own solvers
    middle = np.tril(upper @ np.tril(b))
    middle += np.tril(middle, -1).mT
    inverse = np.linalg.inv(upper)  # an upper triangular matrix needs no pivoting
    return (inverse @ middle @ inverse.mT).astype(np.result_type(lower, b))


def _transpose_cholesky_adjoint(grad: Array, lower: Array) -> Array:
    """Return the cotangent of `b`, which is the derivative of the factor along grad + grad.T."""
    half = solve_triangular(lower, grad + grad.mT, True)
    return lower @ take_lower_half(solve_triangular(lower, half.mT, True))


def _infer_solution_type(a: Any, b: Any, *_: Any) -> tuple[Shape, np.dtype[Any]]:
    """For two float operands that the caller has validated. Running `forward` imports SciPy."""
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch_shape, *b.shape[-2:]), np.result_type(a.dtype, b.dtype)


solve: Primitive = p.define_primitive(
    "solve",
    np.linalg.solve,
    lambda grad, out, a, b: -solve(a.mT, grad) @ out.mT,
    lambda grad, out, a, b: solve(a.mT, grad),
)
inv = p.define_primitive("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT)
cholesky = p.define_primitive(
    "cholesky",
    np.linalg.cholesky,
    lambda grad, out, a: take_lower_half(cholesky_adjoint(out, grad)),
)
cholesky_adjoint: Primitive = p.define_primitive(
    "cholesky_adjoint",  # one primitive, because a routine for it needs only n³ / 3 multiply-adds
    _compute_cholesky_adjoint,
    lambda grad, out, lower, b: _take_lower(-out @ _transpose_cholesky_adjoint(grad, lower)),
    lambda grad, out, lower, b: _transpose_cholesky_adjoint(grad, lower),
    shape_rule=_infer_solution_type,
)
slogdet_sign = p.define_primitive("slogdet_sign", lambda a: np.linalg.slogdet(a).sign, None)
slogdet = p.define_primitive(
    "slogdet",
    lambda a: np.linalg.slogdet(a).logabsdet,
    lambda grad, out, a: p.chain(p.reshape(grad, (*out.shape, 1, 1)), inv(a).mT),
)
DETERMINANT_OPS = (det, slogdet, slogdet_sign)


def _compute_triangular_solution(a: Any, b: Any, is_lower: bool) -> Any:
    if not (a.size and b.size):
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return np.zeros((*batch_shape, *b.shape[-2:]), b.dtype)
    return scipy_linalg.solve_triangular(a, b, lower=is_lower, check_finite=False)


def _solve_triangular_vjp(grad: Array, out: Array, a: Array, b: Array, is_lower: bool) -> Array:
    triangle = np.tri(a.shape[-1], dtype=bool)
    result = -solve_triangular(a.mT, grad, not is_lower) @ out.mT
    return p.where(triangle if is_lower else triangle.T, result, 0.0)


solve_triangular: Primitive = p.define_primitive(
    "solve_triangular",
    _compute_triangular_solution,
    _solve_triangular_vjp,
    lambda grad, out, a, b, is_lower: solve_triangular(a.mT, grad, not is_lower),
    shape_rule=_infer_solution_type,
)


def _expm_vjp(grad: Array, out: Array, a: Array) -> Array:
    """Return the upper right block of expm([[a.T, grad], [0, a.T]])."""
    size, axes = a.shape[-1], (a.ndim - 2, a.ndim - 1)
    if not a.size:
        return grad
    # The block is linear in `grad`, whose magnitude must not set the number of squarings.
    scale = p.reduce_max(abs(as_operand(get_data(grad))), axes, True)
    scale = p.where(scale > 0, scale, 1.0)
    top = p.join(a.mT, grad / scale, axes[1])
    bottom = p.join(np.zeros(a.shape, a.dtype), a.mT, axes[1])
    return expm(p.join(top, bottom, axes[0]))[..., :size, size:] * scale


expm: Primitive = p.define_primitive("expm", lambda a: scipy_linalg.expm(a), _expm_vjp)
