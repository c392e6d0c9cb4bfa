"""The cost of a whole program's schedules, updated incrementally as single schedules change.

A kernel needs its vectorised axis to be contiguous in every buffer that it accesses. A buffer is
copied if two kernels need different layouts, and that cost is charged to the buffer.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from tinygrad_ml.compiler.ir.kernels import Buffer, Kernel, Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.candidates import (
    KernelSchedule,
    Layouts,
    estimate_copy_cycles,
)
from tinygrad_ml.engine.core.types import Shape

type Schedules = dict[Kernel, KernelSchedule]


class BufferCost:
    """The constraints of the selected schedules on one buffer, as a reference-counted bit mask."""

    __slots__ = ("buffer", "kernels", "reference_counts", "mask", "cycles_by_mask")

    def __init__(self, buffer: Buffer, cycles_by_mask: dict[int, float]) -> None:
        self.buffer = buffer
        self.cycles_by_mask = cycles_by_mask  # shared by buffers of equal shape, dtype and layout
        self.kernels: dict[Kernel, bool] = {}  # an ordered set
        self.reference_counts: dict[int, int] = defaultdict(int)
        self.mask = 0


class CostModel:
    """Holds one schedule for each kernel, in `schedules`, and estimates their cycles."""

    def __init__(self, program: Program, target: Target) -> None:
        self.schedules: Schedules = {}
        self._target = target
        self._constraint_bits: dict[Layouts, int] = {}
        self._constraints_by_id: dict[int, list[tuple[BufferCost, int]]] = {}  # by id(schedule)
        self._buffer_costs: dict[Buffer, BufferCost] = {}
        self._kernel_buffers: dict[Kernel, list[BufferCost]] = {}

        port_buffers = program.map_results_to_ports()
        caches: dict[Hashable, dict[int, float]] = defaultdict(dict)
        for kernel in program.kernels:
            buffers = dict.fromkeys(a.buffer for a in kernel.get_accesses() if a.buffer.shape)
            for buffer in buffers:
                owner = port_buffers.get(buffer, buffer)
                if owner not in self._buffer_costs:
                    cache = caches[owner.shape, owner.dtype, owner.layout]
                    self._buffer_costs[owner] = BufferCost(owner, cache)
                self._buffer_costs[buffer] = self._buffer_costs[owner]
                self._buffer_costs[buffer].kernels[kernel] = True
            costs = dict.fromkeys(self._buffer_costs[buffer] for buffer in buffers)
            self._kernel_buffers[kernel] = list(costs)

    def set_schedule(self, kernel: Kernel, schedule: KernelSchedule | None) -> None:
        previous = self.schedules.get(kernel)
        if previous is schedule:
            return
        if previous is not None:
            del self.schedules[kernel]
            for cost, bit in self._constraints_by_id[id(previous)]:
                cost.reference_counts[bit] -= 1
                if not cost.reference_counts[bit]:
                    cost.mask &= ~bit
        if schedule is not None:
            self.schedules[kernel] = schedule
            if id(schedule) not in self._constraints_by_id:
                self._constraints_by_id[id(schedule)] = self._list_constraints(kernel, schedule)
            for cost, bit in self._constraints_by_id[id(schedule)]:
                cost.reference_counts[bit] += 1
                cost.mask |= bit

    def replace_schedules(self, schedules: Schedules) -> None:
        """Select `schedules`, and leave every other kernel unscheduled."""
        for kernel in self._kernel_buffers:
            self.set_schedule(kernel, schedules.get(kernel))

    def find_neighbors(self, kernels: list[Kernel]) -> dict[Kernel, bool]:
        """Return the ordered set of kernels that share a buffer with one of `kernels`."""
        neighbors: dict[Kernel, bool] = {}
        for cost in dict.fromkeys(c for kernel in kernels for c in self._kernel_buffers[kernel]):
            neighbors |= cost.kernels
        return neighbors

    def estimate_cycles(self, kernels: Iterable[Kernel]) -> float:
        """Return the cost of `kernels` and of their buffers."""
        cycles, visited = 0.0, set()
        for kernel in kernels:
            cycles += self.schedules[kernel].cycles
            for cost in self._kernel_buffers[kernel]:
                if cost not in visited:
                    visited.add(cost)
                    if cost.mask not in cost.cycles_by_mask:
                        cost.cycles_by_mask[cost.mask] = self._estimate_buffer_cycles(cost)
                    cycles += cost.cycles_by_mask[cost.mask]
        return cycles

    def _list_constraints(
        self, kernel: Kernel, schedule: KernelSchedule
    ) -> list[tuple[BufferCost, int]]:
        """Return the buffer and the bit of each constraint of `schedule`."""
        bits = self._constraint_bits
        return [
            (self._buffer_costs[access.buffer], bits.setdefault(layouts, 1 << len(bits)))
            for access, layouts in schedule.accepted_layouts.items()
            if access.buffer.shape
        ]

    def _estimate_buffer_cycles(self, cost: BufferCost) -> float:
        buffer = cost.buffer
        constraints: list[Layouts] = [(buffer.layout,)] if buffer.layout else []
        constraints += [
            layouts for layouts, bit in self._constraint_bits.items() if cost.mask & bit
        ]
        copy_count = max(0, len(_find_layout_cover(constraints)) - 1)
        return copy_count * estimate_copy_cycles(buffer, self._target)


def _find_layout_cover(constraints: list[Layouts]) -> list[Shape]:
    """Greedily select few layouts that include one from each of `constraints`."""
    cover: list[Shape] = []
    for accepted in sorted(constraints, key=len):
        if not any(layout in accepted for layout in cover):
            cover.append(accepted[0])
    return cover
