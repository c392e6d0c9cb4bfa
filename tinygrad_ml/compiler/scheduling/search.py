"""Selects a schedule for every kernel, by local search over the whole program's cost."""

from collections import defaultdict

from tinygrad_ml.compiler.ir.kernels import Kernel, Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.candidates import KernelSchedule, list_serial_schedules
from tinygrad_ml.compiler.scheduling.cost_model import CostModel, Schedules

type Candidates = dict[Kernel, list[KernelSchedule]]
_MAX_SWEEP_COUNT = 4
_MAX_RESTART_COUNT = 3
_MIN_RESTART_CYCLES = 20_000  # of the average kernel; below it, a restart costs more than it saves


def select_schedules(program: Program, target: Target) -> Schedules:
    """Return the cheapest schedules found."""
    candidates = {kernel: list_serial_schedules(kernel, target) for kernel in program.kernels}
    min_cycles = {kernel: min(s.cycles for s in candidates[kernel]) for kernel in candidates}
    costliest_first = sorted(candidates, key=lambda kernel: -min_cycles[kernel])
    cost_model = CostModel(program, target)
    orders = (costliest_first, program.kernels[::-1])
    results = [_search_schedules(cost_model, order, candidates, {}) for order in orders]
    if sum(min_cycles.values()) > _MIN_RESTART_CYCLES * len(candidates):
        for initial in _list_uniform_schedules(costliest_first[0], candidates):
            results.append(_search_schedules(cost_model, costliest_first, candidates, initial))
    return min(results, key=lambda result: result[0])[1]


def _list_uniform_schedules(costliest: Kernel, candidates: Candidates) -> list[Schedules]:
    """Return starting points at which every kernel that can vectorises an axis of the same size.

    Equal sizes usually mean the same axis of the model, such as the channels. Changing one kernel
    at a time cannot move a whole network from one such axis to another.
    """

    def get_vector_size(kernel: Kernel, schedule: KernelSchedule) -> int:
        axis = schedule.tiling.vector_axis if kernel.reduction else schedule.tiling.column_axis
        return 1 if axis is None else kernel.statements[0].loop_sizes[axis]

    cheapest: dict[int, Schedules] = defaultdict(dict)
    for kernel, schedules in candidates.items():
        for schedule in sorted(schedules, key=lambda schedule: schedule.cycles):
            cheapest[get_vector_size(kernel, schedule)].setdefault(kernel, schedule)
    sizes = [size for size in cheapest if costliest in cheapest[size]]
    sizes.sort(key=lambda size: cheapest[size][costliest].cycles)
    return [cheapest[size] for size in sizes[:_MAX_RESTART_COUNT]]


def _search_schedules(
    cost_model: CostModel, kernels: list[Kernel], candidates: Candidates, initial: Schedules
) -> tuple[float, Schedules]:
    """Run coordinate descent from `initial`, and return the final cost and schedules.

    The first sweep visits `kernels`; each later one visits the neighbours of those that changed.
    """
    cost_model.replace_schedules(initial)
    for _ in range(_MAX_SWEEP_COUNT):
        changed = [k for k in kernels if _reselect_schedule(cost_model, k, candidates[k])]
        neighbors = cost_model.find_neighbors(changed)
        kernels = [*[kernel for kernel in kernels if neighbors.pop(kernel, False)], *neighbors]
    return cost_model.estimate_cycles(candidates), dict(cost_model.schedules)


def _reselect_schedule(
    cost_model: CostModel, kernel: Kernel, schedules: list[KernelSchedule]
) -> bool:
    """Select the cheapest of `schedules` given all others, and return whether it changed."""

    def evaluate_schedule(schedule: KernelSchedule) -> float:
        cost_model.set_schedule(kernel, schedule)
        return cost_model.estimate_cycles([kernel])

    previous = cost_model.schedules.get(kernel)
    best = min(schedules, key=evaluate_schedule) if len(schedules) > 1 else schedules[0]
    cost_model.set_schedule(kernel, best)
    return best is not previous
