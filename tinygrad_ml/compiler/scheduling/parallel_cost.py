"""Estimates the cycles of partitioned kernels: load imbalance, and transfers between caches."""

import math

from tinygrad_ml.compiler.ir.kernels import Access, Buffer, IndexRange, Kernel, Program, TaskGroup
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.footprints import EVERY_TASK, ONE_TASK, Footprint
from tinygrad_ml.compiler.scheduling.partitioning import Partition

BARRIER_CYCLES = 1000
_TRANSFER_CYCLES_PER_BYTE = 0.2
_ACCESS_CYCLES_PER_BYTE = 1 / 64
# If threads write shorter runs, the hardware prefetcher takes lines that another core is writing.
_MIN_UNCONTENDED_RUN_BYTES = 512
_CONTENTION_PENALTY = 0.5
_READ_ONLY_MISS_RATE = 0.1  # each core keeps its copy of a loop body's or a prediction's weights
_MAX_NOMINAL_THREAD_COUNT = 16


def get_accessed_bytes(kernel: Kernel) -> dict[Access, int]:
    """Return the number of distinct bytes that each access of `kernel` reaches, at most."""
    sizes = kernel.statements[0].loop_sizes
    return {
        access: min(
            access.buffer.nbytes,
            access.buffer.dtype.itemsize
            * math.prod([n for n, stride in zip(sizes, access.strides, strict=False) if stride]),
        )
        for access in kernel.get_accesses()
    }


def estimate_serial_cycles(kernel: Kernel, accessed_bytes: dict[Access, int]) -> float:
    return kernel.tiling.cycles + sum(accessed_bytes.values()) * _ACCESS_CYCLES_PER_BYTE


def estimate_best_thread_count(stages: list[list[TaskGroup]]) -> int:
    """Return the count that minimises the time if each thread adds a barrier's cost to a stage."""
    cycles = sum([group.cycles for stage in stages for group in stage])
    return max(2, math.isqrt(int(cycles / len(stages) / BARRIER_CYCLES)))


class ParallelCostModel:
    """Assumes a thread count that suits the program's size, whatever the machine has."""

    def __init__(self, program: Program, serial_cycles: float, target: Target) -> None:
        self._cache_line_bytes = target.cache_line_bytes
        self._get_allocation = program.get_allocation
        # Two threads up to about 200,000 cycles, and twice as many for four times the cycles.
        exponent = max(1, round(math.log2(1 + serial_cycles / 30_000) / 2))
        self.thread_count = min(2**exponent, _MAX_NOMINAL_THREAD_COUNT)
        self._written_allocations = {
            program.get_allocation(b) for k in program.kernels for b in k.stored_buffers
        }
        self._cached_footprints: dict[Buffer, set[Footprint]] = {}  # used since the last write

    def estimate_time_fraction(self, index_range: IndexRange, granularity: float = 0) -> float:
        """Return the fraction of the serial time that the slowest thread takes."""
        task_fraction = min(1, max(index_range.alignment, granularity) / index_range.size)
        fraction = math.ceil(1 / self.thread_count / task_fraction - 1e-9) * task_fraction
        # Coarse tasks divide less evenly among other thread counts.
        return min(1, max(fraction, 1 / self.thread_count + task_fraction / 8))

    def estimate_transfer_cycles(
        self, partition: Partition, accessed_bytes: dict[Access, int]
    ) -> float:
        """Return the cycles that each thread waits for cache lines that other cores hold."""
        nbytes = 0.0
        for access, is_write, footprint, _ in partition.uses:
            is_divided = footprint not in (ONE_TASK, EVERY_TASK)
            share: float = accessed_bytes[access]
            if is_divided:  # a thread's run of a strided buffer is at least a cache line
                share /= min(self.thread_count, max(1, footprint.span / self._cache_line_bytes))
            allocation = self._get_allocation(access.buffer)
            cached = self._cached_footprints.get(allocation)
            if allocation not in self._written_allocations:
                share *= _READ_ONLY_MISS_RATE
            if cached is None:  # state is probably last written as it is first read
                is_miss = footprint == EVERY_TASK
            elif is_write:
                is_miss = cached != {footprint}
            else:
                is_miss = footprint not in cached and EVERY_TASK not in cached
            nbytes += share * is_miss
            if is_write and footprint.period:
                contention = _MIN_UNCONTENDED_RUN_BYTES * self.thread_count / footprint.span
                nbytes += _CONTENTION_PENALTY * share * min(1, contention)
        return nbytes * _TRANSFER_CYCLES_PER_BYTE

    def estimate_speedup(self, stages: list[list[TaskGroup]]) -> float:
        serial_cycles = parallel_cycles = 0.0
        for stage in stages:
            cycles = sum([group.cycles for group in stage])
            longest = max([g.cycles * self.estimate_time_fraction(g.index_range) for g in stage])
            serial_cycles += cycles
            longest = max(longest, cycles / self.thread_count)
            parallel_cycles += min(cycles, longest + BARRIER_CYCLES)
        return serial_cycles / max(1, parallel_cycles)

    def update_caches(self, partition: Partition) -> None:
        for access, is_write, footprint, _ in partition.uses:
            cached = self._cached_footprints.setdefault(self._get_allocation(access.buffer), set())
            if is_write:
                cached.clear()
            cached.add(footprint)
