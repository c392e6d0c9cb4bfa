"""Partitions kernels, and groups them into stages. Threads synchronise only between stages.

One greedy pass in program order selects each kernel's partition. A kernel joins the task groups
that it depends on if its footprints equal theirs, and otherwise starts a group in the next stage.
Nothing here depends on the machine's core count, so neither do the results.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tinygrad_ml.compiler.ir.kernels import Access, Buffer, IndexRange, Kernel, Program, TaskGroup
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling import partitioning
from tinygrad_ml.compiler.scheduling.footprints import EVERY_TASK, ONE_TASK, Footprint
from tinygrad_ml.compiler.scheduling.parallel_cost import (
    BARRIER_CYCLES,
    ParallelCostModel,
    estimate_serial_cycles,
    get_accessed_bytes,
)
from tinygrad_ml.compiler.scheduling.partitioning import Partition
from tinygrad_ml.compiler.scheduling.split_reductions import split_reduction

_MIN_PROGRAM_CYCLES = 40_000
_MIN_SPEEDUP = 1.2
_MIN_KERNEL_CYCLES = 200  # a smaller one is partitioned only to join its producers
# A kernel that stores more in temporaries keeps its program order, which bounds their lifetimes.
_MAX_HOISTED_BYTES = 1 << 14


def assign_stages(program: Program, target: Target) -> Program:
    """Return `program` with parallel stages, or unchanged if it is too small to repay them."""
    cycles = [kernel.tiling.cycles for kernel in program.kernels]
    if sum([c for c in cycles if c >= _MIN_KERNEL_CYCLES]) < _MIN_PROGRAM_CYCLES:
        return program
    cost_model = ParallelCostModel(program, sum(cycles), target)
    builder = _StageBuilder(program, target, cost_model)
    for kernel in program.kernels:
        builder.add_kernel(kernel)
    stages = builder.build_stages()
    if cost_model.estimate_speedup(stages) < _MIN_SPEEDUP:
        return program
    kernels = [kernel for stage in stages for group in stage for kernel in group.kernels]
    return replace(program, kernels=kernels, parallel_stages=stages)


@dataclass(eq=False, slots=True)
class _Group:
    """A task group under construction, as a node of a union-find structure."""

    stage: int
    index_range: IndexRange
    cycles: float
    parent: _Group | None = None

    def find_root(self) -> _Group:
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root


@dataclass(slots=True)
class _LastUses:
    """The reads, or the writes, of an allocation in the last stage that has any."""

    stage: int = -1
    groups: dict[_Group, Footprint] = field(default_factory=dict)

    def add_use(self, group: _Group, footprint: Footprint) -> None:
        if group.stage > self.stage:
            self.stage, self.groups = group.stage, {}
        if group.stage == self.stage and self.groups.setdefault(group, footprint) != footprint:
            self.groups[group] = EVERY_TASK


class _Placement(NamedTuple):
    partition: Partition
    stage: int
    joined_groups: list[_Group]
    index_range: IndexRange  # of the merged group
    has_barrier: bool


class _PlacedKernel(NamedTuple):
    kernel: Kernel
    group: _Group
    partition: Partition
    cycles: float
    accessed_bytes: dict[Access, int]


class _StageBuilder:
    def __init__(self, program: Program, target: Target, cost_model: ParallelCostModel) -> None:
        self._program, self._target, self._cost_model = program, target, cost_model
        self._port_buffers = program.port_buffers
        self._placed_kernels: list[_PlacedKernel] = []
        self._reads: dict[Buffer, _LastUses] = defaultdict(_LastUses)
        self._writes: dict[Buffer, _LastUses] = defaultdict(_LastUses)
        self._last_fallible = _LastUses()
        self._current_stage = 0  # of the last kernel that kept its program order

    def add_kernel(self, kernel: Kernel, allow_split: bool = True) -> None:
        accessed_bytes = get_accessed_bytes(kernel)
        cycles = estimate_serial_cycles(kernel, accessed_bytes)
        partitions = [partitioning.make_partition(kernel, (), self._target)]
        producer_sizes = {
            group.find_root().index_range.size
            for access in accessed_bytes
            for group in self._writes[self._program.get_allocation(access.buffer)].groups
        } - {1}
        if not kernel.can_fail and (producer_sizes or cycles >= _MIN_KERNEL_CYCLES):
            partitions += partitioning.list_output_partitions(kernel, self._target)
            if allow_split:
                preferred_sizes = {self._cost_model.thread_count, *producer_sizes}
                partitions += partitioning.list_split_partitions(
                    kernel, preferred_sizes, self._target
                )

        placements = [
            p for partition in partitions for p in self._list_placements(kernel, partition)
        ]
        best = min(placements, key=lambda p: self._estimate_cycles(p, cycles, accessed_bytes))
        if not best.partition.split_cycles:
            self._place_kernel(kernel, best, cycles, accessed_bytes)
            return
        (axis,), chunk_count = best.partition.axes, best.partition.index_range.size
        partial, combining = split_reduction(kernel, axis, chunk_count, self._target)
        best = best._replace(partition=partitioning.make_partition(partial, (0,), self._target))
        self._place_kernel(partial, best, cycles, get_accessed_bytes(partial))
        self.add_kernel(combining, allow_split=False)

    def _list_placements(self, kernel: Kernel, partition: Partition) -> list[_Placement]:
        """Return the earliest placement, and the one after a barrier if that one joins groups."""
        min_stage = self._current_stage if self._keeps_program_order(partition) else 0
        dependences = [(self._last_fallible, ONE_TASK)] if kernel.can_fail else []
        for access, is_write, footprint, is_exact in partition.uses:
            allocation = self._program.get_allocation(access.buffer)
            footprint = footprint if is_exact else EVERY_TASK
            dependences.append((self._writes[allocation], footprint))
            if is_write:
                dependences.append((self._reads[allocation], footprint))
                if allocation in self._port_buffers:  # a stage's fallible group runs first
                    min_stage = max(min_stage, self._last_fallible.stage)
        stage = max([min_stage, *[uses.stage for uses, _ in dependences]])
        conflicts = [
            (group, other == footprint != EVERY_TASK)
            for uses, footprint in dependences
            if uses.stage == stage
            for group, other in uses.groups.items()
        ]
        if not conflicts:
            return [_Placement(partition, stage, [], partition.index_range, False)]
        after_barrier = _Placement(partition, stage + 1, [], partition.index_range, True)
        if not all(is_aligned for _, is_aligned in conflicts):
            return [after_barrier]
        groups = list(dict.fromkeys([group.find_root() for group, _ in conflicts]))
        index_range = partition.index_range
        for group in groups:
            index_range = index_range.coarsen(group.index_range)
        return [_Placement(partition, stage, groups, index_range, False), after_barrier]

    def _keeps_program_order(self, partition: Partition) -> bool:
        return any(
            use.is_write
            and use.access.buffer.nbytes > _MAX_HOISTED_BYTES
            and self._program.get_allocation(use.access.buffer) not in self._port_buffers
            for use in partition.uses
        )

    def _estimate_cycles(
        self, placement: _Placement, serial_cycles: float, accessed_bytes: dict[Access, int]
    ) -> float:
        """Return the time that `placement` adds to the program."""
        partition, index_range = placement.partition, placement.index_range
        estimate_fraction = self._cost_model.estimate_time_fraction
        granularity = partition.granularity * index_range.size / partition.index_range.size
        cycles = serial_cycles * estimate_fraction(index_range, granularity)
        for group in placement.joined_groups:  # their tasks may become coarser
            cycles += group.cycles * (
                estimate_fraction(index_range) - estimate_fraction(group.index_range)
            )
        if partition.split_cycles:
            cycles += partition.split_cycles + BARRIER_CYCLES
        cycles += self._cost_model.estimate_transfer_cycles(partition, accessed_bytes)
        return cycles + BARRIER_CYCLES * placement.has_barrier

    def _place_kernel(
        self,
        kernel: Kernel,
        placement: _Placement,
        cycles: float,
        accessed_bytes: dict[Access, int],
    ) -> None:
        partition = placement.partition
        group, *others = sorted(placement.joined_groups, key=lambda group: -group.cycles) or [
            _Group(placement.stage, placement.index_range, 0)
        ]
        group.index_range = placement.index_range
        group.cycles += cycles + sum([other.cycles for other in others])
        for other in others:
            other.parent = group
        for access, is_write, footprint, is_exact in partition.uses:
            allocation = self._program.get_allocation(access.buffer)
            if is_write:  # it follows all earlier uses, so it stands for them
                self._reads[allocation], self._writes[allocation] = _LastUses(), _LastUses()
            uses = (self._writes if is_write else self._reads)[allocation]
            uses.add_use(group, footprint if is_exact else EVERY_TASK)
        if kernel.can_fail:
            self._last_fallible = _LastUses(group.stage, {group: ONE_TASK})
        if self._keeps_program_order(partition):
            self._current_stage = max(self._current_stage, group.stage)
        self._cost_model.update_caches(partition)
        kernel = replace(kernel, parallel_axes=partition.axes)
        self._placed_kernels.append(_PlacedKernel(kernel, group, partition, cycles, accessed_bytes))

    def build_stages(self) -> list[list[TaskGroup]]:
        members: dict[_Group, list[_PlacedKernel]] = defaultdict(list)
        for placed in self._placed_kernels:
            members[placed.group.find_root()].append(placed)
        # A fallible group gets a stage of its own, so the calling thread runs it alone.
        stages: dict[tuple[int, bool], list[TaskGroup]] = defaultdict(list)
        for group, placed_kernels in members.items():
            is_infallible = not any(placed.kernel.can_fail for placed in placed_kernels)
            stages[group.stage, is_infallible].append(_make_task_group(group, placed_kernels))
        return [stages[key] for key in sorted(stages)]


def _make_task_group(group: _Group, placed_kernels: list[_PlacedKernel]) -> TaskGroup:
    costliest = max(placed_kernels, key=lambda placed: placed.cycles)
    indices_per_unit = costliest.partition.index_range.size // group.index_range.size
    divided_bytes, shared_bytes = [], []
    for placed in placed_kernels:
        footprints = {use.access: use.footprint for use in placed.partition.uses}
        shared = sum([n for a, n in placed.accessed_bytes.items() if footprints[a] == EVERY_TASK])
        shared_bytes.append(shared)
        divided_bytes.append(sum(placed.accessed_bytes.values()) - shared)
    return TaskGroup(
        [placed.kernel for placed in placed_kernels],
        group.index_range,
        math.lcm(costliest.partition.tile_size, indices_per_unit) // indices_per_unit,
        group.cycles,
        max(divided_bytes),
        max(shared_bytes),
    )
