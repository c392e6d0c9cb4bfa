"""Footprints: which task of a partitioned kernel accesses which bytes of a buffer."""

import math
from typing import NamedTuple

from tinygrad_ml.compiler.ir.kernels import Access, Kernel, Statement
from tinygrad_ml.engine.core.types import Shape


class Footprint(NamedTuple):
    """Byte `offset` belongs to the task at fraction `offset % period / span` of the index range.

    A `period` of 0 is infinite. Kernels with equal footprints need no barrier between them, even
    if they view the buffer with different shapes.
    """

    period: int
    span: int


ONE_TASK = Footprint(0, 0)  # of a kernel that is not partitioned
EVERY_TASK = Footprint(0, -1)  # any task may access any byte


class BufferUse(NamedTuple):
    """A read or write. Unless `is_exact`, `footprint` only estimates which cache has the data."""

    access: Access
    is_write: bool
    footprint: Footprint
    is_exact: bool


def list_buffer_uses(kernel: Kernel, axes: Shape) -> list[BufferUse]:
    """Return the uses of `kernel`, if it is partitioned along the collapsed `axes`.

    For a reduced axis, these are only the reads of the reduction.
    """
    return [
        BufferUse(access, is_write, *_find_footprint(statement, access, axes))
        for is_write, uses in ((False, kernel.iter_reads()), (True, kernel.iter_writes()))
        for statement, access in uses
        if not axes or axes[-1] < len(access.strides)
    ]


def _find_footprint(statement: Statement, access: Access, axes: Shape) -> tuple[Footprint, bool]:
    """Return the footprint of `access`, and whether it is exact."""
    if not axes:
        return ONE_TASK, True
    buffer, strides, sizes = access.buffer, access.strides, statement.loop_sizes
    stride = strides[axes[0]]
    if stride <= 0 or statement.is_indirect_access(access):
        return EVERY_TASK, False
    span, is_exact = stride * sizes[axes[0]], True
    for axis in axes[1:]:  # collapsed axes must also be adjacent in memory
        is_exact &= stride == strides[axis] * sizes[axis]
        stride = strides[axis]

    period = min_offset = max_offset = 0
    for axis, other_stride in enumerate(strides):
        if axis in axes:
            continue
        if abs(other_stride) >= span:
            period = math.gcd(period, other_stride)
        elif other_stride < 0:
            min_offset += other_stride * (sizes[axis] - 1)
        else:
            max_offset += other_stride * (sizes[axis] - 1)
    period = period or min([s for s in buffer.layout or () if s >= span], default=0)
    offset = access.offset % period if period else access.offset
    is_exact &= offset + min_offset >= 0 and offset + max_offset < stride and not 0 < period < span
    itemsize = buffer.dtype.itemsize
    return Footprint(period * itemsize, span * itemsize), is_exact
