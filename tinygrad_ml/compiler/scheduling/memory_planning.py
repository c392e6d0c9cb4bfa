"""Memory planning: buffers with disjoint lifetimes share an allocation, which stays in cache."""

from collections import defaultdict
from dataclasses import replace

from tinygrad_ml.compiler.ir.kernels import Buffer, Kernel, Program, TaskGroup
from tinygrad_ml.compiler.scheduling.footprints import EVERY_TASK, Footprint, list_buffer_uses

# A smaller allocation is reused only with the same footprint, so that it stays in the same caches.
_MIN_MIGRATED_BYTES = 1 << 16

# The group whose tasks each have their own part of a buffer during a stage, and those parts.
type _Owner = tuple[TaskGroup | None, Footprint]
type _FreeLists[Key] = dict[Key, list[Buffer]]  # most recently used last


def plan_memory(program: Program) -> Program:
    """Extend `program.buffer_assignment` to every temporary buffer.

    Tasks of one stage run in any order, so an allocation changes buffers within a stage only if
    both have the same owner.
    """
    persistent = program.port_buffers | program.buffer_assignment.keys()
    temporaries = {
        kernel: [
            (buffer, footprint if is_exact else EVERY_TASK)
            for (buffer, _, _), _, footprint, is_exact in list_buffer_uses(
                kernel, kernel.parallel_axes
            )
            if buffer not in persistent and buffer.constant_data is None
        ]
        for kernel in program.kernels
    }
    last_use = {buffer: kernel for kernel, uses in temporaries.items() for buffer, _ in uses}
    assignment = dict(program.buffer_assignment)
    free_lists: dict[int, _FreeLists[Footprint]] = defaultdict(lambda: defaultdict(list))

    for stage in program.get_stages():
        owners = _find_owners(stage, temporaries)
        freed_in_stage: _FreeLists[tuple[int, _Owner]] = defaultdict(list)
        for kernel in [kernel for group in stage for kernel in group.kernels]:
            buffers = {buffer: (buffer.nbytes, owners[buffer]) for buffer, _ in temporaries[kernel]}
            for buffer, (nbytes, owner) in buffers.items():
                if buffer not in assignment:
                    choices = [freed_in_stage[nbytes, owner]] if owner[0] else []
                    choices.append(free_lists[nbytes][owner[1]])
                    choices += free_lists[nbytes].values() if nbytes >= _MIN_MIGRATED_BYTES else ()
                    assignment[buffer] = next((free.pop() for free in choices if free), buffer)
            for buffer, key in buffers.items():
                if last_use[buffer] is kernel:
                    freed_in_stage[key].append(assignment[buffer])
        for (nbytes, (_, footprint)), allocations in freed_in_stage.items():
            free_lists[nbytes][footprint] += allocations
    return replace(program, buffer_assignment=assignment)


def _find_owners(
    stage: list[TaskGroup], temporaries: dict[Kernel, list[tuple[Buffer, Footprint]]]
) -> dict[Buffer, _Owner]:
    owners: dict[Buffer, _Owner] = {}
    for group in stage:
        for kernel in group.kernels:
            for buffer, footprint in temporaries[kernel]:
                owner = (group, footprint)
                if owners.setdefault(buffer, owner) != owner or footprint == EVERY_TASK:
                    owners[buffer] = (None, EVERY_TASK)
    return owners
