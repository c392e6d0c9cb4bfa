"""Blocking: divides a reduction so that its operands stay in cache, and its sum stays accurate."""

import math

from tinygrad_ml.compiler.ir.kernels import Blocking, Kernel, Program, sort_loop_axes
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.engine.core.operands import FLOAT32

# With more float32 terms in each accumulator, the results of the blocks are added in float64.
_MAX_FLOAT32_TERM_COUNTS = {"sum": 256, "dot": 65_536, "max": math.inf}
_SUM_BLOCK_STEP_COUNT = 64


def assign_blocking(program: Program, target: Target) -> Program:
    """Set the `blocking` of each reduction. No later pass may change a kernel's loops."""
    for kernel in program.kernels:
        if kernel.reduction:
            kernel.blocking = _select_blocking(kernel, target)
    return program


def _select_blocking(kernel: Kernel, target: Target) -> Blocking:
    statement, tiling = kernel.statements[0], kernel.tiling
    axes = sort_loop_axes(range(len(kernel.sizes), len(statement.loop_sizes)), statement.operands)
    axes.sort(key=lambda axis: axis == tiling.vector_axis)
    steps = [tiling.vector_lane_count if axis == tiling.vector_axis else 1 for axis in axes]
    trip_counts = [-(-statement.loop_sizes[a] // step) for a, step in zip(axes, steps, strict=True)]
    step_count, dtype = math.prod(trip_counts), statement.target.buffer.dtype
    reuses_operand = not all(all(access.strides) for access in statement.operands)
    op = "sum" if statement.op == "dot" and not reuses_operand else statement.op
    is_widened = dtype == FLOAT32 and step_count > _MAX_FLOAT32_TERM_COUNTS[op]

    # Each step loads one row of the panel, which all tiles of a column share.
    panel_row_bytes = tiling.column_count * tiling.vector_lane_count * dtype.itemsize
    panel_row_bytes = max(target.cache_line_bytes, panel_row_bytes)
    block_step_count = max(1, target.l1_bytes // 4 // panel_row_bytes)
    if op == "sum":
        block_step_count = _SUM_BLOCK_STEP_COUNT
    if not (is_widened or _should_block_product(kernel, axes[-1], step_count / block_step_count)):
        return Blocking(_select_row_block(kernel, step_count * dtype.itemsize, target))

    row_count = _get_block_size(kernel, tiling.row_axis, block_step_count * dtype.itemsize, target)
    slot_column_bytes = row_count * (8 if is_widened else dtype.itemsize)
    column_count = _get_block_size(kernel, tiling.column_axis, slot_column_bytes, target)
    while len(axes) > 1 and 2 * trip_counts[-1] <= block_step_count:
        block_step_count //= trip_counts.pop()
        del axes[-1], steps[-1]
    block_count = -(-trip_counts[-1] // block_step_count)
    depth = -(-trip_counts[-1] // block_count) * steps[-1]
    return Blocking(row_count, column_count, tuple(axes), depth, is_widened)


def _select_row_block(kernel: Kernel, row_bytes: int, target: Target) -> int:
    """Return the `row_count` for a product whose operands have `row_bytes` in a row or column."""
    row_axis, column_axis = kernel.tiling.row_axis, kernel.tiling.column_axis
    if row_axis is None or column_axis is None:
        return 0
    stored_bytes = sum([buffer.nbytes for buffer in kernel.stored_buffers])
    if row_bytes * kernel.sizes[column_axis] <= target.l2_bytes // 8 < stored_bytes // 4:
        return kernel.tiling.row_count  # the epilogue then runs along whole rows of memory
    row_count = _get_block_size(kernel, row_axis, row_bytes, target)
    return row_count if 2 * row_count <= kernel.sizes[row_axis] else 0


def _should_block_product(kernel: Kernel, inner_axis: int, block_count: float) -> bool:
    """Blocks pay later if the CPU prefetches an operand: one contiguous along `inner_axis`."""
    statement, tiling = kernel.statements[0], kernel.tiling
    has_one_tile = all(size <= kernel.get_tile_size(a) for a, size in enumerate(kernel.sizes))
    if statement.op != "dot" or tiling.row_axis is None or has_one_tile:
        return False
    is_streamed = any(abs(access.strides[inner_axis]) == 1 for access in statement.operands)
    return block_count > (16 if is_streamed else 4)


def _get_block_size(kernel: Kernel, axis: int | None, index_bytes: int, target: Target) -> int:
    """Return the whole tiles along `axis` that fill an eighth of L2, at `index_bytes` an index."""
    if axis is None:
        return 1
    tile_size = kernel.get_tile_size(axis)
    tile_count = max(1, target.l2_bytes // 8 // index_bytes // tile_size)
    return min(tile_count, -(-kernel.sizes[axis] // tile_size)) * tile_size
