"""Blocked Cholesky and LU factorisations, and the solves that use them, as native routines.

A routine rejects a matrix that is nearly singular or gives a result that is not finite. The
callback then evaluates the primitive in Python, so errors and special values are those of eager
code. As in NumPy, factorisations compute in float64.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.compiler.codegen import microkernels
from tinygrad_ml.compiler.codegen.microkernels import TILE_SIZE
from tinygrad_ml.compiler.ir.kernels import CallbackSignature
from tinygrad_ml.compiler.passes.algebra.fallback import recompute_unless_finite
from tinygrad_ml.compiler.passes.algebra.share_factors import lu
from tinygrad_ml.compiler.runtime.routines import RoutineBuilder, View
from tinygrad_ml.engine.core import linalg_primitives as linalg
from tinygrad_ml.engine.core.primitive import Primitive

_BLOCK_SIZE = 48  # this many rows of one operand of a product reuse the other from the L1 cache
_MAX_PRODUCT_DEPTH = 144
_MIN_PIVOT_RATIO = 2.0**-40  # below it, rounding may decide whether a matrix is singular


def _iter_blocks(size: int) -> Iterator[tuple[slice, slice, slice]]:
    """Split `size` indices into blocks. Yield the indices before, in and after each."""
    block_size = _BLOCK_SIZE if size > _BLOCK_SIZE else TILE_SIZE
    for start in range(0, size, block_size):
        yield slice(start), slice(start, start + block_size), slice(start + block_size, None)


def _subtract_product(builder: RoutineBuilder, output: View, left: View, right: View) -> None:
    for part in builder.split_tasks(max(output.shape), output.size * len(right)):
        rows, columns = (part, np.s_[:]) if len(output) > output.shape[1] else (np.s_[:], part)
        for start in range(0, len(right), _MAX_PRODUCT_DEPTH):
            terms = slice(start, start + _MAX_PRODUCT_DEPTH)
            operands = output[rows, columns], left[rows, terms], right[terms, columns]
            builder.call(microkernels.subtract_product, *operands)


def _solve_lower(builder: RoutineBuilder, lower: View, x: View, is_unit: bool = False) -> None:
    """x = inv(lower) @ x. With `is_unit`, the diagonal of `lower` counts as ones."""
    if len(x) == TILE_SIZE:
        builder.call(microkernels.substitute_tile, x, lower, options=(is_unit,))
    elif x.size:
        for columns in builder.split_tasks(x.shape[1], x.size * len(x)):
            strip = x[:, columns]
            for before, block, _ in _iter_blocks(len(x)):
                _subtract_product(builder, strip[block], lower[block, before], strip[before])
                _solve_lower(builder, lower[block, block], strip[block], is_unit)


def _solve_upper(builder: RoutineBuilder, upper: View, x: View, is_unit: bool = False) -> None:
    _solve_lower(builder, upper[::-1, ::-1], x[::-1], is_unit)


def _factor_cholesky(builder: RoutineBuilder, a: View, zeros: View) -> None:
    """Replace `a`, of which only the upper triangle counts, by its upper triangular factor."""
    if len(a) == TILE_SIZE:
        builder.call(microkernels.factor_cholesky_tile, a)
        return
    for before, block, after in _iter_blocks(len(a)):
        remaining = slice(block.start, None)
        _subtract_product(builder, a[block, remaining], a[before, block].T, a[before, remaining])
        _factor_cholesky(builder, a[block, block], zeros)
        _solve_lower(builder, a[block, block].T, a[block, after])
        builder.copy(a[block, before], zeros[: len(a[block]), before])


def _solve_symmetric(builder: RoutineBuilder, upper: View, x: View) -> None:
    """Replace `x` by the symmetric s for which triu(upper @ s) = triu(x), from the last row up."""
    if len(x) == TILE_SIZE:
        builder.call(microkernels.solve_symmetric_tile, x, upper)
        return
    for _, block, after in reversed([*_iter_blocks(len(x))]):
        _subtract_product(builder, x[block, after], upper[block, after], x[after, after])
        _solve_upper(builder, upper[block, block], x[block, after])
        builder.copy(x[after, block], x[block, after].T)
        _subtract_product(builder, x[block, block], upper[block, after], x[after, block])
        _solve_symmetric(builder, upper[block, block], x[block, block])


def _factor_lu(builder: RoutineBuilder, rows: View, a: View) -> None:
    """Factor `a`, which is some columns of `rows`, by Crout's method. Pivoting swaps `rows`."""
    if a.shape[1] == TILE_SIZE:
        builder.call(microkernels.factor_lu_panel, rows, a)
        return
    for before, block, after in _iter_blocks(a.shape[1]):
        remaining = slice(block.start, None)
        _subtract_product(builder, a[remaining, block], a[remaining, before], a[before, block])
        _factor_lu(builder, rows[remaining], a[remaining, block])
        if a[:, after].size:
            _subtract_product(builder, a[block, after], a[block, before], a[before, after])
            _solve_lower(builder, a[block, block], a[block, after], is_unit=True)


def _check_pivots(builder: RoutineBuilder, factor: View, min_ratio: float) -> None:
    builder.call(microkernels.check_pivots, factor.diagonal()[:, None], options=(min_ratio,))


def _store_finite(builder: RoutineBuilder, output: View, x: View, *_: Any) -> None:
    builder.store(output, x, must_be_finite=True)


def _record_cholesky(builder: RoutineBuilder, output: View, a: View) -> None:
    upper, size = builder.load(a.T, np.float64), len(a)
    zeros = np.broadcast_to(builder.add_constant(np.zeros(len(upper))), upper.shape)
    _factor_cholesky(builder, upper, zeros)
    # Each entry's square is subtracted from a pivot, so finite pivots imply a finite factor.
    _check_pivots(builder, upper[:size, :size], _MIN_PIVOT_RATIO**0.5)
    builder.store(output.T, upper)


def _record_cholesky_adjoint(builder: RoutineBuilder, output: View, lower: View, b: View) -> None:
    _check_pivots(builder, lower, 0.0)  # an infinite one would give a finite result
    x = builder.load(b.T, output.dtype)
    _solve_symmetric(builder, builder.load_strided(lower.T, output.dtype), x)
    _store_finite(builder, output.T if output.strides[0] == output.itemsize else output, x)


def _record_triangular_solve(
    builder: RoutineBuilder, output: View, a: View, b: View, is_lower: bool
) -> None:
    x = builder.load(b, output.dtype)
    (_solve_lower if is_lower else _solve_upper)(builder, builder.load_strided(a, output.dtype), x)
    _store_finite(builder, output, x)


def _record_lu(builder: RoutineBuilder, output: View, a: View) -> None:
    size = len(a)
    rows = builder.allocate_workspace((size, size + TILE_SIZE), np.float64)
    factors, pivoting = rows[:, :-TILE_SIZE], rows[:, -TILE_SIZE:]
    initial_pivoting = builder.add_constant(np.ones(pivoting.shape))
    initial_pivoting[:, -2] = range(len(rows))
    builder.copy(pivoting, initial_pivoting)
    _factor_lu(builder, rows, builder.load(a, np.float64, factors))
    builder.store(output[:, :size], factors)
    builder.store(output[:, size:], pivoting[:, -2:])


def _unpack_lu(builder: RoutineBuilder, packed: View) -> tuple[View, View, View]:
    """Return the factors, the row indices and the signs in a result of `lu`, or its transpose."""
    size = min(packed.shape)
    _check_pivots(builder, packed[:size, :size], _MIN_PIVOT_RATIO)
    pivoting = packed[:, size:] if len(packed) == size else packed[size:].T
    return packed[:size, :size], pivoting[:, :1], pivoting[:, 1:]


def _invert_lower(builder: RoutineBuilder, lower: View, x: View) -> None:
    """Replace the identity matrix `x` by inv(lower), without computing on its upper triangle."""
    for columns in builder.split_tasks(len(x), len(x) ** 3 // 6):
        for start in range(len(x))[columns][::_BLOCK_SIZE]:
            _solve_lower(builder, lower[start:, start:], x[start:, start : start + _BLOCK_SIZE])


def _finish_transposed_solve(
    builder: RoutineBuilder, output: View, factors: View, indices: View, x: View
) -> None:
    """Store inv(a.T) @ b, given x = inv(U.T) @ b and the transposed factors of a[indices]."""
    _solve_upper(builder, factors, x, is_unit=True)
    permuted = builder.allocate_workspace(x.shape, x.dtype)
    builder.call(microkernels.permute_rows, permuted[: len(output)], x, indices, options=(True,))
    _store_finite(builder, output, permuted)


def _record_solve(builder: RoutineBuilder, output: View, a: View, b: View, packed: View) -> None:
    factors, indices, _ = _unpack_lu(builder, packed)
    factors, x = builder.load_strided(factors, np.float64), builder.load(b, np.float64)
    if len(packed) > len(a):
        _solve_lower(builder, factors, x)
        _finish_transposed_solve(builder, output, factors, indices, x)
        return
    permuted = builder.allocate_workspace(x.shape, x.dtype)
    builder.call(microkernels.permute_rows, permuted[: len(a)], x, indices, options=(False,))
    builder.copy(permuted[len(a) :], x[len(a) :])
    _solve_lower(builder, factors, permuted, is_unit=True)
    _solve_upper(builder, factors, permuted)
    _store_finite(builder, output, permuted)


def _record_inverse(builder: RoutineBuilder, output: View, a: View, packed: View) -> None:
    """Invert the transpose of the factored matrix, whose permutation comes last."""
    if len(packed) == len(a):
        output, packed = output.T, packed.T
    factors, indices, _ = _unpack_lu(builder, packed)
    factors = builder.load_strided(factors, np.float64)
    x, size = builder.allocate_workspace(factors.shape, np.float64), len(factors)
    # Each row of the identity matrix is a window of one vector.
    vector = builder.add_constant(np.eye(1, 2 * size - 1, size - 1)[0])
    builder.copy(x, np.lib.stride_tricks.sliding_window_view(vector, size)[::-1])
    _invert_lower(builder, factors, x)
    _finish_transposed_solve(builder, output, factors, indices, x)


def _record_determinant(
    result_index: int, builder: RoutineBuilder, output: View, a: View, packed: View
) -> None:
    factors, _, signs = _unpack_lu(builder, packed)
    results = builder.allocate_workspace((1, 3), np.float64)
    builder.call(microkernels.compute_determinant, factors.diagonal()[:, None], signs, results)
    builder.store(output, results[:, result_index:])


# Each takes a builder, the first matrix of the result and of each operand, and static parameters.
# `passes/algebra/share_factors.py` supplies the last operand of those that need LU factors.
_ALGORITHMS: dict[Primitive, Callable[..., None]] = {
    linalg.cholesky: _record_cholesky,
    linalg.cholesky_adjoint: _record_cholesky_adjoint,
    linalg.solve_triangular: _record_triangular_solve,
    lu: _record_lu,
    linalg.solve: _record_solve,
    linalg.inv: _record_inverse,
    linalg.slogdet_sign: partial(_record_determinant, 0),
    linalg.slogdet: partial(_record_determinant, 1),
    linalg.det: partial(_record_determinant, 2),
    recompute_unless_finite: _store_finite,
}


def record_routine(
    signature: CallbackSignature, operands: list[Any], output: View
) -> RoutineBuilder | None:
    """Return a builder that holds the routine for a callback, or None if it has none."""
    arrays = [output, *operands]
    if signature.op is recompute_unless_finite:
        arrays = [np.atleast_2d(x.squeeze()) for x in arrays[:2]]
    if signature.op not in _ALGORITHMS or not all(x.size and x.dtype.kind == "f" for x in arrays):
        return None
    if signature.op in linalg.DETERMINANT_OPS:
        arrays[0] = output[..., None, None]
    builder = RoutineBuilder(arrays)
    _ALGORITHMS[signature.op](builder, *builder.matrices, *signature.static_params)
    return builder
