"""Software prefetches, which overlap the latency of many cache misses."""

import math

from tinygrad_ml.compiler.codegen.builder import (
    I32,
    I64,
    VOID,
    Builder,
    Operand,
    Reg,
    make_constant,
)
from tinygrad_ml.compiler.codegen.loop_nest import Pointers, advance_pointers
from tinygrad_ml.compiler.codegen.memory import advance_pointer
from tinygrad_ml.compiler.ir.kernels import Access, Blocking, Kernel
from tinygrad_ml.engine.core.types import Shape

_CACHE_RESIDENT_BYTES = 1 << 18  # a smaller buffer probably stays in its core's cache
_MIN_SHARED_BYTES = 1 << 13  # of a parallel kernel's result, whose lines other cores may hold
_PREFETCH_STEP_DISTANCE = 16  # about 100 cycles of a matrix product
_PREFETCH_ROW_DISTANCE = 4  # reads this many indices past the end, which is within SLACK_BYTES


def prefetch_tile(
    b: Builder, kernel: Kernel, pointers: Pointers, row: Operand, column: Operand
) -> None:
    """Prefetch the operands of a tile's epilogue, so that they load while its reduction runs."""
    # If tiles follow each other along the rows, the CPU prefetches by itself, but only to read.
    follows_rows = kernel.blocking == Blocking(kernel.tiling.row_count)
    uncached = {
        access: pointer
        for access, pointer in pointers.items()
        if _may_be_shared(kernel, access)
        or (access.buffer.nbytes > _CACHE_RESIDENT_BYTES and not follows_rows)
    }
    tile_shape = tuple([kernel.get_tile_size(axis) for axis in range(len(kernel.sizes))])
    uncached = advance_pointers(b, uncached, kernel.tiling.row_axis, row)
    uncached = advance_pointers(b, uncached, kernel.tiling.column_axis, column)
    for access, pointer in uncached.items():
        _prefetch_region(b, access, pointer, tile_shape, access.buffer in kernel.stored_buffers)


def _may_be_shared(kernel: Kernel, access: Access) -> bool:
    """Return whether stores to `access` may have to invalidate many lines in other cores."""
    is_large_result = (
        access.buffer in kernel.stored_buffers and access.buffer.nbytes >= _MIN_SHARED_BYTES
    )
    return is_large_result and bool(kernel.parallel_axes)


def prefetch_reduction_step(b: Builder, kernel: Kernel, pointers: Pointers, axis: int) -> None:
    """Prefetch a later step of each large factor that skips cache lines along `axis`."""
    statement = kernel.statements[0]
    step_count = math.prod(statement.reduced_sizes)
    if statement.op != "dot" or step_count <= 8 * _PREFETCH_STEP_DISTANCE:
        return
    if statement.loop_sizes[axis] <= _PREFETCH_STEP_DISTANCE:
        return
    for access, pointer in pointers.items():
        buffer, stride_bytes = access.buffer, access.strides[axis] * access.buffer.dtype.itemsize
        if abs(stride_bytes) > b.cache_line_bytes and buffer.nbytes > _CACHE_RESIDENT_BYTES:
            _emit_prefetch(b, b.gep(pointer, _PREFETCH_STEP_DISTANCE * stride_bytes))


def prefetch_gathered_row(b: Builder, kernel: Kernel, pointers: Pointers) -> None:
    """Prefetch an upcoming row of the caller's data. The CPU cannot predict a shuffled order."""
    column_axis = kernel.tiling.column_axis
    row_shape = tuple([size if a == column_axis else 1 for a, size in enumerate(kernel.sizes)])
    for statement in kernel.statements:
        if statement.gathers_long_rows and not statement.operands[1].get_stride(column_axis):
            (table, indices), (row_stride, _) = statement.operands, statement.static_params
            index = b.load(I64, b.gep(pointers[indices], _PREFETCH_ROW_DISTANCE, "i64"))
            row = advance_pointer(b, pointers[table], table.buffer.dtype, index, row_stride)
            _prefetch_region(b, table, row, row_shape, is_aligned=False)


def _prefetch_region(
    b: Builder,
    access: Access,
    pointer: Reg,
    sizes: Shape,
    is_write: bool = False,
    is_aligned: bool = True,
) -> None:
    """Prefetch all that `access` reaches in loops of `sizes`. A prefetch never faults."""
    dtype = access.buffer.dtype
    axes = [(stride, size) for stride, size in zip(access.strides, sizes, strict=False) if stride]
    min_offset = sum(stride * (size - 1) for stride, size in axes if stride < 0)
    run_length, outer_loops = 1, []
    for stride, size in sorted((abs(stride), size) for stride, size in axes):
        if (stride - run_length) * dtype.itemsize < b.cache_line_bytes:
            run_length += stride * (size - 1)
        else:
            outer_loops.append((stride, size))
    run_bytes = run_length * dtype.itemsize
    run_bytes += 0 if is_aligned else b.cache_line_bytes - dtype.itemsize

    def emit_loops(start: Reg, loops: list[tuple[int, int]]) -> None:
        if not loops:
            with b.loop(0, run_bytes, b.cache_line_bytes) as offset:
                _emit_prefetch(b, b.gep(start, offset), is_write)
            return
        stride, size = loops[-1]
        with b.loop(0, size) as index:
            emit_loops(advance_pointer(b, start, dtype, index, stride), loops[:-1])

    emit_loops(advance_pointer(b, pointer, dtype, min_offset, 1), outer_loops)


def _emit_prefetch(b: Builder, pointer: Reg, is_write: bool = False) -> None:
    flags = [make_constant(I32, flag) for flag in (is_write, 3, 1)]  # all cache levels; data cache
    b.call(VOID, "llvm.prefetch.p0", pointer, *flags)
