"""Copies a buffer into another layout, one block at a time, by shuffling in registers."""

from tinygrad_ml.compiler.codegen import memory
from tinygrad_ml.compiler.codegen.builder import Builder, Reg, Type
from tinygrad_ml.compiler.codegen.loop_nest import (
    Pointers,
    advance_pointers,
    emit_outer_loops,
    get_axis_range,
)
from tinygrad_ml.compiler.ir.kernels import Kernel


def emit_transpose(b: Builder, kernel: Kernel, pointers: Pointers) -> None:
    """Copy from a source contiguous along the row axis to a target contiguous along the columns."""
    (source,), target = kernel.statements[0].operands, kernel.statements[0].target
    width, column_axis, row_axis, height = kernel.tiling[:4]
    assert column_axis is not None and row_axis is not None
    dtype = source.buffer.dtype
    column_type = Type(memory.get_storage_type(dtype), height)
    column_stride, row_stride = source.strides[column_axis], target.strides[row_axis]
    with (
        emit_outer_loops(b, kernel, pointers) as inner,
        b.loop(*get_axis_range(kernel, column_axis), width) as left,
        b.loop(*get_axis_range(kernel, row_axis), height) as top,
    ):
        # A partial block at the boundary is shifted back, and copies some elements twice.
        for axis, start, size in ((column_axis, left, width), (row_axis, top, height)):
            start = memory.clamp_index(b, start, kernel.sizes[axis] - size)
            inner = advance_pointers(b, inner, axis, start)
        columns = [
            b.load(column_type, memory.advance_pointer(b, inner[source], dtype, i, column_stride))
            for i in range(width)
        ]
        for i, row in enumerate(_transpose_vectors(b, columns)):
            b.store(row, memory.advance_pointer(b, inner[target], dtype, i, row_stride))


def _transpose_vectors(b: Builder, vectors: list[Reg]) -> list[Reg]:
    """Transpose by log2(len(vectors)) perfect shuffles of all the elements."""
    count = len(vectors)
    while (lane_count := vectors[0].type.lane_count) < count:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.shuffle(x, y, range(2 * lane_count)) for x, y in pairs]
    half = len(vectors) // 2
    interleaved = [lane + offset for lane in range(lane_count) for offset in (0, lane_count)]
    masks = interleaved[:lane_count], interleaved[lane_count:]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [b.shuffle(x, y, mask) for x, y in pairs for mask in masks]
    starts = range(0, vectors[0].type.lane_count, count)
    return [b.shuffle(vector, vector, range(i, i + count)) for vector in vectors for i in starts]
