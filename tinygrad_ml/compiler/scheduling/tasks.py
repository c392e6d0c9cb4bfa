"""Divides the task groups of each stage into tasks, and those among a given number of threads."""

import math
from typing import NamedTuple

from tinygrad_ml.compiler.ir.kernels import TaskGroup

_MIN_THREAD_CYCLES = 1500  # less work does not repay sending it to another thread
_MIN_STEALABLE_CYCLES = 60_000  # of a task that is cut off only so that another thread can take it
_STEALABLE_TASKS_PER_THREAD = 4
_CACHE_BLOCK_BYTES = 1 << 18  # what one kernel of a task accesses, so that the next finds it in L2


class Task(NamedTuple):
    """Runs all kernels of `group` on the part from `start` to `stop` of its index range."""

    group: TaskGroup
    start: int
    stop: int


def distribute_tasks(stage: list[TaskGroup], thread_count: int) -> list[list[Task]]:
    """Return a non-empty queue for each of at most `thread_count` threads.

    Thread `i` gets the `i`th part of each large group, so it finds its data of earlier stages in
    its own cache. Small groups go to the threads with the least work.
    """
    stage_cycles = sum([group.cycles for group in stage])
    thread_count = max(1, min(thread_count, int(stage_cycles / _MIN_THREAD_CYCLES)))
    if thread_count == 1:
        return [[t for group in stage for t in _cut_range(group, 0, group.index_range.size, 1)]]
    queues: list[list[Task]] = [[] for _ in range(thread_count)]
    loads = [0.0] * thread_count
    for group in sorted(stage, key=lambda group: -group.cycles):
        size, alignment = group.index_range
        block_count = -(-size // alignment)
        part_count = min(thread_count, block_count, 1 + int(group.cycles / _MIN_THREAD_CYCLES * 2))
        threads = sorted(sorted(range(thread_count), key=loads.__getitem__)[:part_count])
        for part, thread in enumerate(threads):
            start, stop = (
                min(size, -(-block_count * i // part_count) * alignment) for i in (part, part + 1)
            )
            cycles = group.cycles * (stop - start) / size
            task_count = min(_STEALABLE_TASKS_PER_THREAD, int(cycles / _MIN_STEALABLE_CYCLES))
            queues[thread] += _cut_range(group, start, stop, task_count)
            loads[thread] += cycles
    return [queue for queue in queues if queue]


def _cut_range(group: TaskGroup, start: int, stop: int, min_task_count: int) -> list[Task]:
    """Cut a range into at least `min_task_count` tasks where whole register tiles allow that."""
    size, alignment = group.index_range
    length = -(-(stop - start) // max(1, min_task_count))
    if len(group.kernels) > 1 and group.divided_bytes:
        # Every task loads the shared operands again, so it must have at least as much of its own.
        block_bytes = max(_CACHE_BLOCK_BYTES, group.shared_bytes)
        length = min(length, max(1, size * block_bytes // group.divided_bytes))
    length += -length % math.lcm(alignment, group.tile_size)
    return [Task(group, first, min(stop, first + length)) for first in range(start, stop, length)]
