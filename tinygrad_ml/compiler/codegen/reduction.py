"""One tile of a sum, a maximum or a matrix product, with its accumulators in registers.

A matrix product needs no code of its own: it is a sum of products whose loads repeat along the
rows and columns of the tile, and each distinct load is emitted once.
"""

import math
from typing import Any

import numpy as np

from tinygrad_ml.compiler.codegen import cache_hints, memory
from tinygrad_ml.compiler.codegen.builder import (
    Builder,
    Operand,
    Reg,
    Type,
    get_element_type,
    make_constant,
)
from tinygrad_ml.compiler.codegen.elementwise import emit_op, emit_typed_op
from tinygrad_ml.compiler.codegen.loop_nest import (
    Pointers,
    advance_pointers,
    emit_loop_nest,
)
from tinygrad_ml.compiler.codegen.memory import Lanes
from tinygrad_ml.compiler.ir.kernels import Access, Kernel, Statement, sort_loop_axes


def reduce_tile(
    b: Builder,
    kernel: Kernel,
    pointers: Pointers,
    row_count: int,
    first_column: Operand,
    depth: Operand,
) -> list[Reg]:
    """Return the tile's results as vectors, in row-major order.

    If the kernel's reduction is blocked, they cover `depth` indices of the last blocked axis.
    """
    statement, tiling = kernel.statements[0], kernel.tiling
    loop_sizes, dtype = statement.loop_sizes, statement.target.buffer.dtype
    vector_axis, width = tiling.vector_axis, tiling.vector_lane_count
    is_horizontal = vector_axis != tiling.column_axis
    identity = make_constant(
        Type(get_element_type(dtype), width), get_identity(statement.op, dtype)
    )
    accumulators = [identity] * (row_count * tiling.column_count)
    column_lanes = [Lanes(width)] * tiling.column_count
    is_strided = any(access.get_stride(vector_axis) not in (0, 1) for access in pointers)
    if vector_axis is not None and not is_horizontal and is_strided:
        column_lanes = [
            memory.make_tail_mask(b, width, first_column, loop_sizes[vector_axis] - column * width)
            for column in range(tiling.column_count)
        ]

    def emit_step(pointers: Pointers, lanes: list[Lanes]) -> None:
        accumulators[:] = _accumulate_terms(b, kernel, pointers, lanes, accumulators)

    sizes: dict[int, Operand] = dict(enumerate(statement.reduced_sizes, len(statement.sizes)))
    if blocked_axes := kernel.blocking.axes:
        sizes |= dict.fromkeys(blocked_axes, 1) | {blocked_axes[-1]: depth}
    scalar_axes = sort_loop_axes([axis for axis in sizes if axis != vector_axis], pointers)
    with emit_loop_nest(b, [(a, sizes[a]) for a in scalar_axes], pointers, accumulators) as inner:
        if vector_axis is None or not is_horizontal:
            cache_hints.prefetch_reduction_step(b, kernel, inner, scalar_axes[-1])
            emit_step(inner, column_lanes)
        elif isinstance(size := sizes[vector_axis], Reg):
            with b.loop(0, size, width, accumulators) as index:
                if loop_sizes[vector_axis] % width:
                    column_lanes = [memory.make_tail_mask(b, width, index, size)] * len(
                        column_lanes
                    )
                emit_step(advance_pointers(b, inner, vector_axis, index), column_lanes)
        else:
            tail_start = size - size % width
            if tail_start:
                with b.loop(0, tail_start, width, accumulators) as index:
                    emit_step(advance_pointers(b, inner, vector_axis, index), column_lanes)
            if tail_start < size:
                tail = [memory.make_tail_mask(b, width, tail_start, size)] * tiling.column_count
                emit_step(advance_pointers(b, inner, vector_axis, tail_start), tail)
    return _reduce_lanes(b, statement, dtype, accumulators) if is_horizontal else accumulators


def get_identity(op: str, dtype: np.dtype[Any]) -> float:
    if op != "max" or dtype.kind == "b":
        return 0
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min


def combine_vectors(b: Builder, op: str, dtype: np.dtype[Any], x: Reg, y: Reg) -> Reg:
    return emit_op(b, "maximum" if op == "max" else "add", dtype, x, y)


def _accumulate_terms(
    b: Builder,
    kernel: Kernel,
    pointers: Pointers,
    column_lanes: list[Lanes],
    accumulators: list[Reg],
) -> list[Reg]:
    """Return the accumulators after one step along the reduced axes."""
    statement, tiling = kernel.statements[0], kernel.tiling
    dtype = statement.target.buffer.dtype
    is_horizontal = tiling.vector_axis != tiling.column_axis
    column_step = 1 if is_horizontal else tiling.vector_lane_count
    loaded: dict[tuple[Access, int, Lanes], Reg] = {}

    def load_operand(access: Access, row: int, column: int) -> Reg:
        offset = row * access.get_stride(tiling.row_axis)
        offset += column * column_step * access.get_stride(tiling.column_axis)
        stride, lanes = access.get_stride(tiling.vector_axis), column_lanes[column]
        key = (access, offset, column_lanes[column if stride else 0])
        if key not in loaded:
            if access.buffer.is_literal:
                vector = memory.make_literal(access.buffer, lanes.width)
            else:
                pointer = memory.advance_pointer(
                    b, pointers[access], access.buffer.dtype, offset, 1
                )
                vector = memory.load_vector(b, pointer, access.buffer.dtype, stride, lanes)
            loaded[key] = vector if statement.term else mask_tail(vector)
        return loaded[key]

    def mask_tail(vector: Reg) -> Reg:
        mask = column_lanes[0].mask if is_horizontal else None
        return b.select(mask, vector, get_identity(statement.op, dtype)) if mask else vector

    updated = []
    for index, accumulator in enumerate(accumulators):
        factors = [load_operand(a, *divmod(index, tiling.column_count)) for a in statement.operands]
        if statement.term:
            factors = [mask_tail(_emit_term(b, statement, factors))]
        if statement.op == "dot" and dtype.kind == "f":
            updated.append(b.intrinsic("fmuladd", *factors, accumulator))
            continue
        term = emit_op(b, "multiply", dtype, *factors) if len(factors) > 1 else factors[0]
        updated.append(combine_vectors(b, statement.op, dtype, term, accumulator))
    return updated


def _emit_term(b: Builder, statement: Statement, operands: list[Reg]) -> Reg:
    values, dtypes = list(operands), [access.buffer.dtype for access in statement.operands]
    for op, indices, dtype in statement.term:
        values.append(
            emit_typed_op(b, op, dtypes[indices[-1]], dtype, [values[i] for i in indices])
        )
        dtypes.append(dtype)
    return values[-1]


def _reduce_lanes(
    b: Builder, statement: Statement, dtype: np.dtype[Any], vectors: list[Reg]
) -> list[Reg]:
    """Reduce each of `vectors` horizontally, and pack the results into the fewest vectors."""
    lane_count = vectors[0].type.lane_count
    evens, odds = range(0, 2 * lane_count, 2), range(1, 2 * lane_count, 2)
    for _ in range(lane_count.bit_length() - 1):
        vectors = [
            combine_vectors(b, statement.op, dtype, b.shuffle(x, y, evens), b.shuffle(x, y, odds))
            for x, y in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        ]
    return vectors
