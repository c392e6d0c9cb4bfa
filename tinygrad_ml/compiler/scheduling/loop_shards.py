"""Finds a partition of a loop's body whose tasks never depend on each other.

That holds for a recurrent network along its batch axis. A thread can then run many iterations of
its own shard without a barrier, and the data stays in its caches.
"""

from dataclasses import replace
from functools import reduce

from tinygrad_ml.compiler.ir.kernels import Buffer, IndexRange, Program, TaskGroup
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.footprints import Footprint
from tinygrad_ml.compiler.scheduling.partitioning import Partition, list_output_partitions

MIN_SHARD_CYCLES = 150_000  # in all iterations; less does not repay waking a thread
_MAX_ITERATION_CYCLES = 2_000_000  # above this, barriers cost little and stages balance better
_MIN_INTERLEAVED_BYTES = 1024  # in shorter runs, prefetching takes lines that another core writes


def assign_shards(program: Program, length: int, target: Target) -> Program | None:
    """Return `program` as one stage of one group, or None if that is impossible or does not pay."""
    cycles = sum([kernel.tiling.cycles for kernel in program.kernels])
    if length < 2 or length * cycles < 2 * MIN_SHARD_CYCLES or cycles > _MAX_ITERATION_CYCLES:
        return None
    written = {program.get_allocation(x) for k in program.kernels for x in k.stored_buffers}
    footprints: dict[Buffer, Footprint] = {}

    def list_written_uses(partition: Partition) -> list[tuple[Buffer, Footprint | None]]:
        return [
            (buffer, use.footprint if use.is_exact else None)
            for use in partition.uses
            if (buffer := program.get_allocation(use.access.buffer)) in written
        ]

    kernels, ranges = [], []
    for kernel in program.kernels:
        for partition in [] if kernel.can_fail else list_output_partitions(kernel, target):
            uses, proposed = list_written_uses(partition), dict(footprints)
            if all(x is not None and proposed.setdefault(buffer, x) == x for buffer, x in uses):
                break
        else:
            return None
        footprints = proposed
        kernels.append(replace(kernel, parallel_axes=partition.axes))
        ranges.append(partition.index_range)
    if any(x.period and x.span < _MIN_INTERLEAVED_BYTES for x in footprints.values()):
        return None
    # No two shards write to one cache line.
    ranges += [IndexRange(x.span, target.cache_line_bytes) for x in footprints.values()]
    index_range = reduce(IndexRange.coarsen, ranges)
    constants = {a.buffer for k in kernels for a in k.get_accesses()}
    shared_bytes = sum([x.nbytes for x in constants if program.get_allocation(x) not in written])
    if index_range.size <= index_range.alignment or shared_bytes > 2 * target.l2_bytes:
        return None
    group = TaskGroup(kernels, index_range, cycles=cycles)
    return replace(program, kernels=kernels, parallel_stages=[[group]])
