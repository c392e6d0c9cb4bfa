"""The vectorisations and register tiles of one kernel, with an estimated cost for each."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from tinygrad_ml.compiler.ir.costs import get_op_cycles
from tinygrad_ml.compiler.ir.kernels import Kernel, Tiling
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.engine.core.types import Shape

_FMA_LATENCY = 4  # so a tile needs eight accumulators to saturate both units
_HORIZONTAL_REDUCTION_CYCLES = 2.5
_L1_VECTOR_COUNT = 320  # vectors that stay in the L1 cache beside the streamed operand
_OUTER_ROW_AXIS_PENALTY = 0.03  # its rows are far apart in memory, and threads divide it
_MIN_SHORT_TILE_SAVING = 200  # cycles that justify compiling a second tile


def list_tilings(kernel: Kernel, target: Target) -> list[Tiling]:
    """Return the best tiling for each choice of vectorised axes."""
    sizes, first, last = kernel.sizes, kernel.statements[0], kernel.statements[-1]
    column_axes: list[int | None] = [
        axis for axis in range(len(sizes)) if axis not in last.unvectorizable_axes
    ]
    reduced_axes = range(len(sizes), len(first.loop_sizes))
    return [
        optimize_tiling(Tiling(1, column_axis, vector_axis=vector_axis), kernel, sizes, target)
        for column_axis in column_axes[::-1] or [None]
        for vector_axis in (column_axis, *reduced_axes)
    ]


def optimize_tiling(template: Tiling, kernel: Kernel, sizes: Shape, target: Target) -> Tiling:
    """Return the best tiling for loops of `sizes` that vectorises the same axes as `template`."""
    dtypes = [statement.target.buffer.dtype for statement in kernel.statements]
    max_itemsize = max([dtype.itemsize for dtype in dtypes if dtype.kind == "f"], default=8)
    max_lane_count = target.vector_bytes // max_itemsize
    vector_cycles = 1 + sum(get_op_cycles(statement.op) for statement in kernel.statements)

    width = 1 if template.column_axis is None else sizes[template.column_axis]
    lane_count = _get_lane_count(width, max_lane_count)
    vector_count = math.prod(sizes) // width * -(-width // lane_count)
    tiling = Tiling(lane_count, template.column_axis, cycles=vector_count * vector_cycles)
    if kernel.reduction is None:
        return tiling
    loop_sizes, axis = sizes + kernel.reduction.reduced_sizes, template.vector_axis
    varying_axes = tuple([tuple(map(bool, x.strides)) for x in kernel.reduction.operands])
    vector_lane_count = 1 if axis is None else _get_lane_count(loop_sizes[axis], max_lane_count)
    tiling = tiling._replace(vector_axis=axis, vector_lane_count=vector_lane_count)
    term_cycles = sum(get_op_cycles(step.op) for step in kernel.reduction.term)
    nest = _ReductionNest(sizes, loop_sizes, varying_axes, vector_cycles, term_cycles)
    return _select_register_tile(tiling, nest, target.register_count)


def _get_lane_count(width: int, max_lane_count: int) -> int:
    return min(max_lane_count, 1 << (width - 1).bit_length())


class _ReductionNest(NamedTuple):
    """All that a register tile's cost depends on, so that equal kernels share one search."""

    sizes: Shape
    loop_sizes: Shape
    varying_axes: tuple[tuple[bool, ...], ...]  # by operand and axis: whether the stride is nonzero
    vector_cycles: float  # of the epilogue
    term_cycles: float

    @property
    def is_product(self) -> bool:
        return len(self.varying_axes) == 2 and not self.term_cycles


@lru_cache(maxsize=1024)
def _select_register_tile(tiling: Tiling, nest: _ReductionNest, register_count: int) -> Tiling:
    """Select the rows and columns of accumulators that minimise the estimated cycles."""
    column_axis, vector_axis, rank = tiling.column_axis, tiling.vector_axis, len(nest.sizes)
    is_horizontal = vector_axis != column_axis  # each accumulator's lanes are reduced at the end
    trip_counts = list(nest.loop_sizes)
    if vector_axis is not None:
        trip_counts[vector_axis] = -(-trip_counts[vector_axis] // tiling.vector_lane_count)
    step_count, output_count = math.prod(trip_counts[rank:]), math.prod(trip_counts[:rank])
    width = 1 if column_axis is None else trip_counts[column_axis]

    best = tiling._replace(cycles=math.inf)
    row_axes = [axis for axis in reversed(range(rank)) if axis != column_axis and nest.is_product]
    for depth, row_axis in enumerate(row_axes or [None]):
        height = 1 if row_axis is None else trip_counts[row_axis]
        for column_count in range(1, min(width, 8 if nest.is_product else 4) + 1):
            column_tile_count = output_count // (height * width) * -(-width // column_count)
            tile = (column_axis, vector_axis, row_axis, height, column_count, step_count)
            max_row_count = min(height, 12, (register_count - 1 - column_count) // column_count)
            for row_count in range(max(1, max_row_count - 4), max_row_count + 1):
                cycles, short_row_count = _estimate_column_cycles(
                    partial(_estimate_tile_cycles, nest, *tile),
                    height,
                    row_count,
                    column_tile_count,
                )
                cycles *= 1 + depth * _OUTER_ROW_AXIS_PENALTY
                cycles += 0 if is_horizontal else tiling.cycles
                if cycles < best.cycles:
                    best = tiling._replace(
                        row_axis=row_axis,
                        row_count=row_count,
                        column_count=column_count,
                        short_row_count=short_row_count,
                        cycles=cycles,
                    )
    if is_horizontal:
        best = best._replace(lane_count=_get_lane_count(best.column_count, best.lane_count))
    used_register_count = (best.row_count + 1) * best.column_count + 1
    return best._replace(free_register_count=register_count - used_register_count)


def _estimate_column_cycles(
    estimate_tile_cycles: Callable[[int], float], height: int, row_count: int, repeat_count: int
) -> tuple[float, int]:
    """Return the cost of `repeat_count` columns of tiles, and the `short_row_count` for them."""
    tile_cycles, tile_count = estimate_tile_cycles(row_count), -(-height // row_count)
    cycles, short_row_count = repeat_count * tile_count * tile_cycles, -(-2 * row_count // 3)
    if cycles < 4 * _MIN_SHORT_TILE_SAVING or tile_count == 1 or short_row_count == row_count:
        return cycles, 0
    short_tile_count = min(2, -height % row_count // (row_count - short_row_count))
    saving = repeat_count * short_tile_count * (tile_cycles - estimate_tile_cycles(short_row_count))
    # A thread's share of a large kernel has a remainder of its own.
    is_worthwhile = saving > _MIN_SHORT_TILE_SAVING or cycles > 100 * _MIN_SHORT_TILE_SAVING
    return (cycles - saving, short_row_count) if is_worthwhile else (cycles, 0)


def _estimate_tile_cycles(
    nest: _ReductionNest,
    column_axis: int | None,
    vector_axis: int | None,
    row_axis: int | None,
    height: int,
    column_count: int,
    step_count: int,
    row_count: int,
) -> float:
    load_cost = 0.0
    for varies in nest.varying_axes:
        varies_by_row = row_axis is not None and varies[row_axis]
        load_count = row_count if varies_by_row else 1
        if column_axis is not None and varies[column_axis]:
            load_count *= column_count
        # A vector load misses the L1 cache unless the previous tile loaded it too.
        is_reused = not varies_by_row and height > row_count
        is_cached = is_reused and load_count * step_count <= _L1_VECTOR_COUNT
        is_vector = vector_axis is not None and varies[vector_axis]
        load_cost += load_count * (1 if not is_vector else 1.25 if is_cached else 2.25)
    accumulator_count = row_count * column_count
    latency = _FMA_LATENCY if nest.is_product else 2
    step_cycles = max(accumulator_count * (0.5 + nest.term_cycles), load_cost / 2, latency)
    cycles = step_count * (step_cycles + 0.5 + load_cost / 32)
    if vector_axis == column_axis:
        return cycles + accumulator_count + 8
    cycles += accumulator_count * _HORIZONTAL_REDUCTION_CYCLES
    return cycles + 24 + row_count * nest.vector_cycles
