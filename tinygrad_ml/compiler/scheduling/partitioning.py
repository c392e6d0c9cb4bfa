"""The ways to partition one kernel's loop nest into tasks."""

import math
from typing import NamedTuple

from tinygrad_ml.compiler.ir.kernels import IndexRange, Kernel
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.footprints import BufferUse, list_buffer_uses
from tinygrad_ml.compiler.scheduling.split_reductions import estimate_chunk_cycles
from tinygrad_ml.engine.core.types import Shape

_SUFFICIENT_TASK_COUNT = 64  # no further axis is collapsed, and no reduction has more chunks
_MAX_SPLIT_OVERHEAD = 0.15  # of a reduction's cycles; one thread pays it too


class Partition(NamedTuple):
    """Tasks are ranges of the row-major index over `axes`. A reduced axis counts in chunks."""

    axes: Shape
    index_range: IndexRange
    uses: list[BufferUse]
    tile_size: int = 1  # of a full register tile
    granularity: int = 1  # a task takes as long as if its length were rounded up to a multiple
    split_cycles: float = 0.0  # nonzero if it splits a reduction


def make_partition(kernel: Kernel, axes: Shape, target: Target) -> Partition:
    """Partition `kernel` along output axes. Without `axes`, it is one task."""
    uses = list_buffer_uses(kernel, axes)
    if not axes:
        return Partition(axes, IndexRange(1), uses)
    size, tiling = math.prod([kernel.sizes[axis] for axis in axes]), kernel.tiling
    alignment = 1
    tile_size = granularity = kernel.get_tile_size(axes[-1])
    if axes[-1] == tiling.column_axis:
        itemsize = max(4, kernel.statements[-1].target.buffer.dtype.itemsize)
        alignment = max(tiling.lane_count, target.cache_line_bytes // itemsize)  # no false sharing
    if axes[-1] == tiling.row_axis:
        granularity = math.gcd(tile_size, tiling.short_row_count)
    if kernel.statements[0].op == "transpose":
        alignment = math.lcm(alignment, tile_size)
        if kernel.sizes[axes[-1]] % tile_size:  # the last block overlaps the previous task
            uses = [use._replace(is_exact=False) for use in uses]
    return Partition(axes, IndexRange(size, alignment), uses, tile_size, granularity)


def list_output_partitions(kernel: Kernel, target: Target) -> list[Partition]:
    """Return a partition for each parallel axis, and for collapsed axes where one is short."""
    sequential_axes = {axis for s in kernel.statements for axis in s.sequential_axes}
    strides = next(kernel.iter_writes())[1].strides
    axes = [axis for axis in range(len(kernel.sizes)) if axis not in sequential_axes]
    axes.sort(key=lambda axis: -abs(strides[axis]))
    choices: list[Shape] = [(axis,) for axis in axes]

    tiling = kernel.tiling
    collapsed = [axis for axis in axes if axis not in (tiling.column_axis, tiling.row_axis)]
    if tiling.row_axis in axes and kernel.reduction:
        collapsed.append(tiling.row_axis)
    for count in range(1, len(collapsed)):
        if math.prod([kernel.sizes[axis] for axis in collapsed[:count]]) < _SUFFICIENT_TASK_COUNT:
            choices.append(tuple(collapsed[: count + 1]))
    return [make_partition(kernel, choice, target) for choice in choices]


def list_split_partitions(
    kernel: Kernel, preferred_sizes: set[int], target: Target
) -> list[Partition]:
    """Return partitions along reduced axes, for a reduction with few results.

    The chunk count is the largest affordable one, or the largest that also divides one of
    `preferred_sizes`, such as the index ranges of groups that it could then join.
    """
    reduction, tiling = kernel.reduction, kernel.tiling
    if reduction is None or any(s.sequential_axes for s in kernel.statements):
        return []
    chunk_cycles = estimate_chunk_cycles(kernel)
    max_count = min(_SUFFICIENT_TASK_COUNT, int(tiling.cycles * _MAX_SPLIT_OVERHEAD / chunk_cycles))
    partitions = []
    for axis, size in enumerate(reduction.reduced_sizes, len(kernel.sizes)):
        min_chunk_size = 4 * tiling.vector_lane_count if axis == tiling.vector_axis else 1
        for access in reduction.operands:  # chunks must not share their cache lines
            if stride_bytes := abs(access.strides[axis]) * access.buffer.dtype.itemsize:
                min_chunk_size = max(min_chunk_size, 2 * target.cache_line_bytes // stride_bytes)
        counts = [n for n in range(2, min(max_count, size // min_chunk_size) + 1) if size % n == 0]
        if not counts:
            continue
        uses = list_buffer_uses(kernel, (axis,))
        selected = {
            max([n for n in counts if s % n == 0], default=counts[-1])
            for s in {size, *preferred_sizes}
        }
        partitions += [
            Partition((axis,), IndexRange(count), uses, split_cycles=count * chunk_cycles)
            for count in sorted(selected)
        ]
    return partitions
