"""The primitives of `eigh`, `svd` and `qr`.

A primitive has one result, so each stacks its factors along the second-last axis, and an
`unpack_` function separates them. That function marks the vectors that have no derivative.
"""

import math
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.linalg_primitives import solve_triangular, take_lower_half
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.core.undefined_derivatives import fill_nan, mark_undefined

# Repeated eigenvalues and singular values


def _detach(x: Array) -> Any:
    return as_operand(get_data(x))


def _sum_last_axis(x: Any) -> Any:
    return p.reduce_sum(x, (x.ndim - 1,), False)


def _get_largest_magnitude(x: Any) -> Any:
    """Return the largest magnitude along the last axis, which is kept with size 1."""
    return p.reduce_max(abs(x), (x.ndim - 1,), True) if x.size else x.dtype.type(0)[None]


def get_rounding_level(values: Array) -> Any:
    """Return the rounding error of the spectrum `values` (..., n), with shape (..., 1)."""
    error = 4 * np.finfo(values.dtype).eps.item() + 8 * values.shape[-1] * math.ulp(1.0)
    return error * _get_largest_magnitude(_detach(values))


def _compute_gaps(values: Any) -> Any:
    return values[..., None, :] - values[..., :, None]


def _find_ties(values: Array) -> Any:
    """Return the mask (..., n, n) of the pairs of `values` that are equal up to rounding."""
    return ~(abs(_compute_gaps(_detach(values))) > get_rounding_level(values)[..., None])


def _find_repeated(values: Array) -> Any:
    return _sum_last_axis(p.cast(_find_ties(values), values.dtype)) > 1


def _resolve_tied_cotangents(grad: Array, values: Array) -> Array:
    """Return `grad` averaged over tied `values`, or NaN where it differs between them.

    Only a function that is symmetric in tied values has a derivative. A symmetric function's
    cotangents differ slightly if the tie is inexact, so the tolerance is wider there.
    """
    data, values = _detach(grad), _detach(values)
    gaps = abs(_compute_gaps(values))
    # NumPy decomposes in float64, so it resolves float32 values far below the largest one.
    float64_level = get_rounding_level(p.cast(values, FLOAT64))[..., None]
    is_close = gaps <= 1e-3 * abs(values[..., None, :] + values[..., :, None])
    is_tie = _find_ties(values) & (is_close | ~(gaps > float64_level))

    root_eps, largest = math.sqrt(np.finfo(values.dtype).eps), _get_largest_magnitude(data)
    tolerance = p.where(gaps == 0, root_eps, 0.01) * largest[..., None] + gaps / root_eps
    is_asymmetric = is_tie & (abs(_compute_gaps(data)) > tolerance)
    total = _sum_last_axis(p.where(is_tie, grad[..., None, :], 0.0))
    mean = total / _sum_last_axis(p.cast(is_tie, values.dtype))
    return fill_nan(_sum_last_axis(p.cast(is_asymmetric, values.dtype)) > 0, mean)


def _invert_except(x: Array, is_excluded: Any) -> Array:
    """Return 1 / x, but 0 where `is_excluded`."""
    return p.where(is_excluded, 0.0, 1.0 / p.where(is_excluded, 1.0, x))


def _make_diagonal(x: Array) -> Array:
    return p.where(np.eye(x.shape[-1], dtype=bool), x[..., None, :], 0.0)


def _stack_rows(*matrices: Any) -> Any:
    """Concatenate along the second-last axis, after padding the narrower matrices with zeros."""
    width = max(x.shape[-1] for x in matrices)
    stacked = np.zeros(
        (*matrices[0].shape[:-2], sum(x.shape[-2] for x in matrices), width), matrices[0].dtype
    )
    start = 0
    for x in matrices:
        stacked[..., start : start + x.shape[-2], : x.shape[-1]] = x
        start += x.shape[-2]
    return stacked


def _propagate_nan(result: Array, grad: Array, rank: int) -> Array:
    """Make `result` NaN if `grad` is NaN in a column that only completes an orthonormal basis."""
    if grad.shape[-1] == rank:
        return result
    return result + 0.0 * p.reduce_sum(grad[..., rank:], (grad.ndim - 2, grad.ndim - 1), True)


# eigh: a row of eigenvalues, above the matrix of eigenvectors


def _compute_eigh(a: Any, is_lower: bool) -> Any:
    values, vectors = np.linalg.eigh(a, "L" if is_lower else "U")
    return _stack_rows(values[..., None, :], vectors)


def unpack_eigh(packed: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and the eigenvectors."""
    is_vector_row = np.arange(packed.shape[-2])[:, None] > 0
    is_repeated = _find_repeated(_detach(packed)[..., 0, :])
    packed = mark_undefined(is_repeated[..., None, :] & is_vector_row, packed)
    return packed[..., 0, :], packed[..., 1:, :]


def _eigh_vjp(grad: Array, out: Array, a: Array, is_lower: bool) -> Array:
    values, vectors = unpack_eigh(out)
    rotation = _invert_except(_compute_gaps(values), _find_ties(values)) * (
        vectors.mT @ grad[..., 1:, :]
    )
    scaling = _make_diagonal(_resolve_tied_cotangents(grad[..., 0, :], values))
    result = vectors @ (rotation + scaling) @ vectors.mT
    lower = take_lower_half(result + result.mT)
    return lower if is_lower else lower.mT


eigh = p.define_primitive("eigh", _compute_eigh, _eigh_vjp)

# svd: a row of singular values, above U, above V


def _compute_svd(a: Any, full_matrices: bool) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices)
    return _stack_rows(s[..., None, :], u, vh.mT)


def _append_negated(x: Array) -> Array:
    """Return (x, -x). Singular values are such eigenvalues of [[0, A], [A.T, 0]], so 0 is a tie."""
    return p.join(x, -x, x.ndim - 1)


def unpack_svd(packed: Array, row_count: int, column_count: int) -> tuple[Array, Array, Array]:
    """Return U, the singular values and V, of a matrix of shape (row_count, column_count)."""
    rank, width = min(row_count, column_count), packed.shape[-1]
    is_repeated = _find_repeated(_append_negated(_detach(packed)[..., 0, :rank]))[..., :rank]
    if width > rank:  # the columns that complete the basis are arbitrary
        is_extra = np.ones((*packed.shape[:-2], width - rank), bool)
        is_repeated = p.join(is_repeated, is_extra, packed.ndim - 2)
    is_vector_row = np.arange(packed.shape[-2])[:, None] > 0
    packed = mark_undefined(is_repeated[..., None, :] & is_vector_row, packed)
    u, v = packed[..., 1 : 1 + row_count, :row_count], packed[..., 1 + row_count :, :column_count]
    return u, packed[..., 0, :rank], v


def _svd_vjp(grad: Array, out: Array, a: Array, full_matrices: bool) -> Array:
    row_count, rank = a.shape[-2], min(a.shape[-2:])
    u, s, v = unpack_svd(out, *a.shape[-2:])
    u, v = u[..., :rank], v[..., :rank]
    u_grad, v_grad = grad[..., 1 : 1 + row_count, :rank], grad[..., 1 + row_count :, :rank]
    spectrum = _append_negated(s)
    s_grad = _resolve_tied_cotangents(_append_negated(grad[..., 0, :rank]), spectrum)[..., :rank]
    is_tie = _find_ties(spectrum)[..., :rank, :]
    is_equal, is_opposite = is_tie[..., :rank], is_tie[..., rank:]

    u_part, v_part = u.mT @ u_grad, v.mT @ v_grad
    total, difference = u_part + v_part, u_part - v_part
    rotation = (total - total.mT) * _invert_except(_compute_gaps(s), is_equal)
    rotation = rotation + (difference - difference.mT) * _invert_except(
        s[..., None, :] + s[..., :, None], is_opposite
    )
    result = u @ (0.5 * rotation + _make_diagonal(s_grad)) @ v.mT
    reciprocals = _invert_except(s, _detach(s) <= get_rounding_level(s))[..., None, :]
    if row_count > rank:
        result = result + ((u_grad - u @ u_part) * reciprocals) @ v.mT
    if a.shape[-1] > rank:
        result = result + u @ ((v_grad - v @ v_part) * reciprocals).mT
    return _propagate_nan(result, grad, rank)


svd = p.define_primitive("svd", _compute_svd, _svd_vjp)
singular_values = p.define_primitive("singular_values", np.linalg.svdvals, None)

# qr, of a matrix with no more columns than rows: the square part of R, above Q


def _compute_qr(a: Any, is_complete: bool) -> Any:
    q, r = np.linalg.qr(a, "complete" if is_complete else "reduced")
    return _stack_rows(r[..., : a.shape[-1], :], q)


def unpack_qr(packed: Array, column_count: int) -> tuple[Array, Array]:
    """Return Q and the square part of R."""
    if packed.shape[-1] > column_count:  # the columns that complete the basis are arbitrary
        packed = mark_undefined(np.arange(packed.shape[-1]) >= column_count, packed)
    return packed[..., column_count:, :], packed[..., :column_count, :column_count]


def _qr_vjp(grad: Array, out: Array, a: Array, is_complete: bool) -> Array:
    size = a.shape[-1]
    q, r = out[..., size:, :size], out[..., :size, :size]
    q_grad, r_grad = grad[..., size:, :size], grad[..., :size, :size]
    identity, columns = np.eye(size, dtype=a.dtype), _detach(r).mT
    is_pivot_zero = (identity > 0) & (abs(columns) <= get_rounding_level(columns))
    is_singular = p.reduce_sum(p.cast(is_pivot_zero, a.dtype), (a.ndim - 2, a.ndim - 1), True) > 0

    r_grad = p.where(np.tri(size, dtype=bool).T, r_grad, 0.0)
    lower = take_lower_half(r @ r_grad.mT - q_grad.mT @ q)
    right_side = (q_grad + q @ (lower + lower.mT)).mT
    result = solve_triangular(p.where(is_singular, identity, r), right_side, False).mT
    return _propagate_nan(fill_nan(is_singular, result), grad, size)


qr = p.define_primitive("qr", _compute_qr, _qr_vjp)

# The pseudo-inverse


def _pinv_vjp(grad: Array, out: Array, a: Array, rcond: float) -> Array:
    """Differentiate at constant rank (Golub and Pereyra), with no product of shape (m, m)."""
    left, right = grad.mT @ (out @ out.mT), out.mT @ (out @ grad.mT)
    result = left - a @ (out @ left) + right - right @ (out @ a) - out.mT @ (grad @ out.mT)
    if rcond <= a.shape[-2] * np.finfo(a.dtype).eps:
        return result
    # The formula does not hold if `rcond` discards more than rounding errors.
    s = singular_values(_detach(a))
    is_truncated = (s > get_rounding_level(s)) & (s <= rcond * s[..., :1])
    return fill_nan(_sum_last_axis(p.cast(is_truncated, a.dtype))[..., None, None] > 0, result)


pinv = p.define_primitive("pinv", np.linalg.pinv, _pinv_vjp)
