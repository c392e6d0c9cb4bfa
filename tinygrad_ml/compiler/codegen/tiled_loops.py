"""The loops of a kernel that has a reduction: over blocks, then over register tiles.

Each tile is reduced into a slot of scratch memory, and the epilogue (the other statements) runs
from there. A partial tile at the boundary is shifted back to overlap its neighbour, and the
epilogue skips the overlap, so the same code serves all tiles.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from tinygrad_ml.compiler.codegen import cache_hints, memory
from tinygrad_ml.compiler.codegen.builder import (
    I64,
    Builder,
    Operand,
    Reg,
    Type,
    get_element_type,
    make_constant,
)
from tinygrad_ml.compiler.codegen.elementwise import emit_cast
from tinygrad_ml.compiler.codegen.gamma_functions import FLOAT32_EMITTERS
from tinygrad_ml.compiler.codegen.loop_nest import (
    Pointers,
    advance_pointers,
    get_active_lanes,
    get_axis_range,
    get_axis_size,
)
from tinygrad_ml.compiler.codegen.math_functions import MATH_EMITTERS
from tinygrad_ml.compiler.codegen.memory import Lanes, advance_pointer
from tinygrad_ml.compiler.codegen.reduction import combine_vectors, get_identity, reduce_tile
from tinygrad_ml.compiler.codegen.statements import emit_statements
from tinygrad_ml.compiler.ir.kernels import LOWER_TRIANGLE, Kernel
from tinygrad_ml.compiler.ir.target import SLACK_BYTES
from tinygrad_ml.engine.core.operands import FLOAT64

_POLYNOMIAL_OPS = MATH_EMITTERS.keys() | FLOAT32_EMITTERS.keys()


class _Interval(NamedTuple):
    start: Operand
    stop: Operand


class _RowTile(NamedTuple):
    top: Operand  # the first row of its epilogue
    first_row: Operand  # of its reduction
    bottom: Operand
    is_short: Reg | None


class _ReductionBlock(NamedTuple):
    """The part of the reduced axes that one visit of a tile covers."""

    operands: Pointers
    depth: Operand  # the number of indices along the last of `Blocking.axes`
    is_first: Reg | None  # None if it is the only block
    is_last: Reg | None


def emit_tiled_reduction(b: Builder, kernel: Kernel, pointers: Pointers) -> None:
    _TiledLoops(b, kernel).emit(pointers)


class _TiledLoops:
    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.kernel = b, kernel
        tiling, blocking = kernel.tiling, kernel.blocking
        self.result = kernel.statements[0].target.buffer
        self.dtype = FLOAT64 if blocking.is_widened else self.result.dtype  # of the slots
        axis, lane_count = tiling.column_axis, tiling.vector_lane_count
        self.tile_width = 1 if axis is None else kernel.get_tile_size(axis)
        self.slot_size = -(-tiling.row_count * self.tile_width // lane_count) * lane_count
        self.slots_per_column, slot_count = blocking.row_count // tiling.row_count, 1
        if blocking.axes:  # each tile of a block has a slot, and the extra one holds the identity
            slot_count += self.slots_per_column * (blocking.column_count // self.tile_width)
        self.scratch = b.alloca(slot_count * self.slot_size * self.dtype.itemsize + SLACK_BYTES)

    def emit(self, pointers: Pointers) -> None:
        b, kernel, tiling = self.b, self.kernel, self.kernel.tiling
        row_axis, column_axis, blocking = tiling.row_axis, tiling.column_axis, kernel.blocking
        operands = {a: p for a, p in pointers.items() if a in kernel.statements[0].operands}
        epilogue = {a: p for a, p in pointers.items() if a not in operands}
        if blocking.axes:
            self._store_identity()
        with (
            self._loop_over_blocks(row_axis, blocking.row_count) as rows,
            self._loop_over_blocks(column_axis, blocking.column_count) as columns,
            self._loop_over_reduction_blocks(operands) as block,
            b.loop(*columns, self.tile_width) as left,
        ):
            vector_width = self.tile_width // tiling.column_count
            first_column, right = _get_tile_bounds(b, kernel, column_axis, left, vector_width)
            panel = advance_pointers(b, block.operands, column_axis, first_column)
            with (
                self._loop_over_row_tiles(rows) as (top, first_row, bottom, is_short),
                self._skip_upper_tile(_Interval(top, bottom), _Interval(left, right)),
            ):
                slot = self.scratch
                if blocking.axes:
                    slot = self._get_slot(
                        b.op("sub", top, rows.start), b.op("sub", left, columns.start)
                    )
                with b.if_then(block.is_last) if block.is_last else nullcontext():
                    cache_hints.prefetch_tile(b, kernel, epilogue, first_row, first_column)
                tile = block._replace(operands=advance_pointers(b, panel, row_axis, first_row))
                for uses_short_tile in b.if_then_else(is_short) if is_short else [False]:
                    row_count = tiling.short_row_count if uses_short_tile else tiling.row_count
                    self._accumulate_tile(tile, slot, row_count, first_column)
                with b.if_then(block.is_last) if block.is_last else nullcontext():
                    origin = advance_pointer(b, slot, self.dtype, first_row, -self.tile_width)
                    origin = advance_pointer(b, origin, self.dtype, first_column, -1)
                    self._emit_epilogue(
                        epilogue, origin, _Interval(top, bottom), _Interval(left, right)
                    )

    def _skip_upper_tile(self, rows: _Interval, columns: _Interval) -> AbstractContextManager[None]:
        kernel, rank = self.kernel, len(self.kernel.sizes)  # a split reduction has a leading axis
        intervals = {kernel.tiling.row_axis: rows, kernel.tiling.column_axis: columns}
        first, second = intervals.get(rank - 2), intervals.get(rank - 1)
        if LOWER_TRIANGLE not in kernel.statements[0].static_params or not (first and second):
            return nullcontext()
        return self.b.if_then(self.b.compare("sgt", first.stop, second.start))

    @contextmanager
    def _loop_over_blocks(self, axis: int | None, block_size: int) -> Iterator[_Interval]:
        b, (start, stop) = self.b, get_axis_range(self.kernel, axis)
        if not 0 < block_size < get_axis_size(self.kernel, axis):
            yield _Interval(start, stop)
            return
        with b.loop(start, stop, block_size) as first:
            yield _Interval(first, b.intrinsic("smin", b.op("add", first, block_size), stop))

    @contextmanager
    def _loop_over_row_tiles(self, rows: _Interval) -> Iterator[_RowTile]:
        b, tiling = self.b, self.kernel.tiling
        tall, short = tiling.row_count, tiling.short_row_count
        if not short:
            with b.loop(*rows, tall) as top:
                yield _RowTile(
                    top, *_get_tile_bounds(b, self.kernel, tiling.row_axis, top, 1), None
                )
            return
        height = Reg(I64, f"%{b.make_name()}")
        with b.loop(*rows, height) as top:
            remaining = b.op("sub", rows.stop, top)
            fits_two = b.compare("ult", b.op("sub", remaining, tall + 1), 2 * short - tall)
            is_short = b.op("or", b.compare("sle", remaining, short), fits_two)
            b.append(f"{height.name} = select {is_short}, i64 {short}, i64 {tall}")
            bottom = b.intrinsic("smin", b.op("add nsw", top, height), rows.stop)
            yield _RowTile(
                top, b.intrinsic("smax", b.op("sub", bottom, height), 0), bottom, is_short
            )

    @contextmanager
    def _loop_over_reduction_blocks(self, operands: Pointers) -> Iterator[_ReductionBlock]:
        b, blocking, sizes = self.b, self.kernel.blocking, self.kernel.statements[0].loop_sizes
        if not blocking.axes:
            yield _ReductionBlock(operands, 0, None, None)
            return
        *outer_axes, axis = blocking.axes
        chunk_count = -(-sizes[axis] // blocking.depth)
        block_count = chunk_count * math.prod([sizes[outer] for outer in outer_axes])
        with b.loop(0, block_count) as index:
            start = b.op("mul", b.op("urem", index, chunk_count), blocking.depth)
            operands = advance_pointers(b, operands, axis, start)
            remaining = b.op("udiv", index, chunk_count)
            for outer in reversed(outer_axes):
                operands = advance_pointers(
                    b, operands, outer, b.op("urem", remaining, sizes[outer])
                )
                remaining = b.op("udiv", remaining, sizes[outer])
            depth: Operand = blocking.depth
            if sizes[axis] % blocking.depth:
                depth = memory.clamp_index(b, b.op("sub", sizes[axis], start), blocking.depth)
            is_first, is_last = (b.compare("eq", index, n) for n in (0, block_count - 1))
            yield _ReductionBlock(operands, depth, is_first, is_last)

    def _store_identity(self) -> None:
        b, lane_count = self.b, self.kernel.tiling.vector_lane_count
        vector_type = Type(get_element_type(self.dtype), lane_count)
        identity = make_constant(
            vector_type, get_identity(self.kernel.statements[0].op, self.dtype)
        )
        with b.loop(0, self.slot_size, lane_count) as index:
            pointer = advance_pointer(b, self.scratch, self.dtype, index, 1)
            memory.store_vector(b, identity, pointer, self.dtype, 1, Lanes(lane_count))

    def _get_slot(self, row: Reg, column: Reg) -> Reg:
        """Return the slot of the tile at `row` and `column` of its block."""
        b, row_count = self.b, self.kernel.tiling.row_count
        index = b.op("mul", b.op("udiv", column, self.tile_width), self.slots_per_column)
        index = b.op("add", index, b.op("udiv", b.op("add", row, row_count - 1), row_count))
        return advance_pointer(b, self.scratch, self.dtype, b.op("add", index, 1), self.slot_size)

    def _accumulate_tile(
        self, block: _ReductionBlock, slot: Reg, row_count: int, first_column: Operand
    ) -> None:
        b, kernel, dtype = self.b, self.kernel, self.dtype
        previous = b.select(block.is_first, self.scratch, slot) if block.is_first else slot
        live_ins = (slot, previous, first_column, block.depth, *block.operands.values())
        with b.outline_function(*live_ins) if _has_register_pressure(kernel) else nullcontext():
            vectors = reduce_tile(b, kernel, block.operands, row_count, first_column, block.depth)
            for index, vector in enumerate(vectors):
                lanes = Lanes(vector.type.lane_count)
                if block.is_first:
                    pointer = advance_pointer(b, previous, dtype, index, lanes.width)
                    total = memory.load_vector(b, pointer, dtype, 1, lanes)
                    vector = emit_cast(b, vector, self.result.dtype, dtype)
                    vector = combine_vectors(b, kernel.statements[0].op, dtype, vector, total)
                pointer = advance_pointer(b, slot, dtype, index, lanes.width)
                memory.store_vector(b, vector, pointer, dtype, 1, lanes)

    def _emit_epilogue(
        self, pointers: Pointers, origin: Reg, rows: _Interval, columns: _Interval
    ) -> None:
        """`origin` is where the result at row 0 and column 0 would be, if the slot had it."""
        b, kernel, tiling = self.b, self.kernel, self.kernel.tiling
        with b.loop(*rows) as row:
            row_pointers = advance_pointers(b, pointers, tiling.row_axis, row)
            slot_row = advance_pointer(b, origin, self.dtype, row, self.tile_width)
            with b.loop(*columns, tiling.lane_count) as column:
                lanes = get_active_lanes(b, kernel, column, columns.stop)
                pointer = advance_pointer(b, slot_row, self.dtype, column, 1)
                vector = memory.load_vector(b, pointer, self.dtype, 1, lanes)
                values = {self.result: emit_cast(b, vector, self.dtype, self.result.dtype)}
                inner = advance_pointers(b, row_pointers, tiling.column_axis, column)
                emit_statements(b, kernel, inner, lanes, values)


def _has_register_pressure(kernel: Kernel) -> bool:
    """Return whether the epilogue's constants could make LLVM spill the accumulators.

    LLVM adds constants of its own for masks and comparisons, so each statement counts as two.
    """
    constant_count = sum(24 if s.op in _POLYNOMIAL_OPS else 2 for s in kernel.statements)
    return constant_count > kernel.tiling.free_register_count


def _get_tile_bounds(
    b: Builder, kernel: Kernel, axis: int | None, start: Operand, vector_width: int
) -> tuple[Operand, Operand]:
    """Return the index at which a tile's reduction starts, and at which its epilogue stops."""
    tile_size = 1 if axis is None else kernel.get_tile_size(axis)
    stop = b.op("add nsw", start, tile_size) if isinstance(start, Reg) else start + tile_size
    size, (_, range_stop) = get_axis_size(kernel, axis), get_axis_range(kernel, axis)
    if isinstance(range_stop, Reg) and tile_size > 1:
        padded_stop = b.op("and", b.op("add", range_stop, vector_width - 1), -vector_width)
        last_start = b.intrinsic("smax", b.op("sub", padded_stop, tile_size), 0)
        return b.intrinsic("smin", last_start, start), b.intrinsic("smin", range_stop, stop)
    if size % tile_size == 0:
        return start, stop
    last_start_index = size + -size % vector_width - tile_size
    return memory.clamp_index(b, start, last_start_index), memory.clamp_index(b, stop, size)
