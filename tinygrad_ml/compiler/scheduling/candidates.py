"""The candidate schedules of one kernel: tiling and accepted layouts."""

import math
from functools import lru_cache
from typing import NamedTuple

from tinygrad_ml.compiler.ir.kernels import (
    Access,
    Buffer,
    Kernel,
    Statement,
    Tiling,
    get_row_major_strides,
)
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.passes.views import map_to_layout
from tinygrad_ml.compiler.scheduling.tiling import list_tilings
from tinygrad_ml.engine.core.types import Shape

type Layouts = tuple[Shape, ...]  # alternatives, in order of preference
type _Use = tuple[Statement, Access, dict[Shape, Shape]]  # with its strides in each layout
_SCATTERED_LOAD_PENALTY = 0.4  # of a product whose scalar loads each miss the L1 cache
_MAX_REUSE_STEPS = 48  # between two loads from a line, for it to be still in the L1 cache


class KernelSchedule(NamedTuple):
    """One way to run a kernel, and the layouts that each of its accesses then accepts."""

    tiling: Tiling
    accepted_layouts: dict[Access, Layouts]
    cycles: float


@lru_cache(maxsize=1024)
def list_layouts(shape: Shape, itemsize: int, cache_line_bytes: int) -> Layouts:
    """Return a padded layout for each choice of contiguous axis, then the row-major layout."""
    line_size = cache_line_bytes // itemsize
    layouts = []
    for inner_axis in reversed(range(len(shape))):
        pitch = shape[inner_axis]
        pitch += -pitch % min(line_size, 1 << (pitch - 1).bit_length())  # pad to whole vectors
        pitch += line_size * (pitch % (8 * line_size) == 0)  # avoid cache set conflicts
        outer_shape = shape[:inner_axis] + shape[inner_axis + 1 :]
        strides = [stride * pitch for stride in get_row_major_strides(outer_shape)]
        layouts.append((*strides[:inner_axis], 1, *strides[inner_axis:]))
    return tuple(dict.fromkeys([*layouts, get_row_major_strides(shape)]))


def resolve_access(statement: Statement, access: Access, layout: Shape) -> tuple[int, Shape] | None:
    """Return the physical offset and strides of `access`, or None if it cannot use `layout`."""
    if layout == get_row_major_strides(access.buffer.shape):
        return access.offset, access.strides
    if statement.is_indirect_access(access):
        return None
    return map_to_layout(access, statement.loop_sizes[: len(access.strides)], layout)


def estimate_copy_cycles(buffer: Buffer, target: Target) -> float:
    """Return the cost of copying `buffer` into another layout."""
    itemsize = buffer.dtype.itemsize
    nbytes = math.prod(buffer.shape) * itemsize
    vector_bytes = min(target.vector_bytes, min(buffer.shape, default=1) * itemsize * 2)
    return 30 + nbytes / vector_bytes * (
        4 if nbytes < target.l2_bytes // 4 else 8 if nbytes < target.l2_bytes else 14
    )


def list_serial_schedules(kernel: Kernel, target: Target) -> list[KernelSchedule]:
    """Return the schedules, except those too slow to win by saving layout copies."""
    uses: list[_Use] = []
    for statement, access in (*kernel.iter_reads(), *kernel.iter_writes()):
        strides_by_layout = {
            layout: resolved[1]
            for layout in list_layouts(
                access.buffer.shape, access.buffer.dtype.itemsize, target.cache_line_bytes
            )
            if (resolved := resolve_access(statement, access, layout))
        }
        uses.append((statement, access, strides_by_layout))

    schedules = []
    for tiling in list_tilings(kernel, target):
        accepted_layouts: dict[Access, Layouts] = {}
        cycles = tiling.cycles
        for statement, access, strides_by_layout in uses:
            is_reduced = len(access.strides) > len(kernel.sizes)
            axis = tiling.vector_axis if is_reduced else tiling.column_axis
            contiguous = [
                layout
                for layout, strides in strides_by_layout.items()
                if axis is None or strides[axis] in (0, 1)
            ]
            is_gathered = statement.op == "gather" and statement.is_indirect_access(access)
            if not contiguous or (is_gathered and statement.operands[1].get_stride(axis)):
                cycles += 2 * math.prod(statement.loop_sizes if is_reduced else kernel.sizes)
            layouts = contiguous or list(strides_by_layout)
            # Two statements may share an access that is indirect in only one of them.
            common = tuple(x for x in layouts if x in accepted_layouts.get(access, layouts))
            accepted_layouts[access] = common or (get_row_major_strides(access.buffer.shape),)
        schedule = KernelSchedule(tiling, accepted_layouts, cycles)
        schedules += _split_by_locality(schedule, kernel, uses, target)
    if len(schedules) == 1:
        return schedules
    max_saving = sum(estimate_copy_cycles(access.buffer, target) for _, access, _ in uses)
    max_cycles = min(schedule.cycles for schedule in schedules) + max_saving
    return [schedule for schedule in schedules if schedule.cycles <= max_cycles]


def _split_by_locality(
    schedule: KernelSchedule, kernel: Kernel, uses: list[_Use], target: Target
) -> list[KernelSchedule]:
    """Charge for the layouts of a product's broadcast operand in which a tile shares no lines."""
    tiling, rank = schedule.tiling, len(kernel.sizes)
    if tiling.row_axis is None or rank < 3:
        return [schedule]
    sizes = kernel.statements[0].loop_sizes
    local_axes = [tiling.row_axis]
    local_axes += [
        a for a in range(rank, len(sizes)) if math.prod(sizes[a + 1 :]) <= _MAX_REUSE_STEPS
    ]
    for _, access, strides_by_layout in uses:
        is_broadcast = len(access.strides) > rank and not access.get_stride(tiling.vector_axis)
        if is_broadcast and access.buffer.nbytes > target.l1_bytes:
            local_layouts = tuple(
                layout
                for layout in schedule.accepted_layouts[access]
                if any(strides_by_layout[layout][axis] == 1 for axis in local_axes)
            )
            if 0 < len(local_layouts) < len(schedule.accepted_layouts[access]):
                penalty = _SCATTERED_LOAD_PENALTY * tiling.cycles
                return [
                    schedule._replace(
                        accepted_layouts=schedule.accepted_layouts | {access: local_layouts}
                    ),
                    schedule._replace(cycles=schedule.cycles + penalty),
                ]
    return [schedule]
