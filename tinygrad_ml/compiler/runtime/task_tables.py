"""A program's kernel calls, tasks and stages, as the tables that `driver.ll` reads."""

import ctypes
from collections.abc import Sequence

from tinygrad_ml.compiler.ir.kernels import Program, TaskGroup
from tinygrad_ml.compiler.scheduling.tasks import Task, distribute_tasks

KERNEL_CALL_BYTES, _TASK_BYTES, _QUEUE_BYTES, _STAGE_BYTES = 24, 32, 16, 24


class StageTables:
    """Tables for each thread count, of a job of about `cycles`. A subclass defines the tasks."""

    def __init__(self, cycles: float) -> None:
        self.cycles = cycles
        self._arrays: list[ctypes.Array[ctypes.c_int64]] = []  # keeps the tables alive
        self._stage_tables: dict[int, tuple[int, int]] = {}

    def get_stage_table(self, thread_count: int) -> tuple[int, int]:
        """Return the start and end addresses of the stages for `thread_count` threads."""
        if thread_count not in self._stage_tables:
            self._stage_tables[thread_count] = self._build_table_for_threads(thread_count)
        return self._stage_tables[thread_count]

    def _build_table_for_threads(self, thread_count: int) -> tuple[int, int]:
        raise NotImplementedError

    def _store_stages(
        self, stages: Sequence[Sequence[Sequence[tuple[int, ...]]]]
    ) -> tuple[int, int]:
        """Return the start and end addresses of a table of `stages`, each a list of queues."""
        queues = [queue for stage in stages for queue in stage]
        address = self._store_table([task for queue in queues for task in queue])
        queue_rows, stage_rows = [], []
        for queue in queues:
            queue_rows.append((address, len(queue)))
            address += _TASK_BYTES * len(queue)
        address = self._store_table(queue_rows)
        for stage in stages:
            # Reading other threads' slots costs cache misses, which single tasks cannot repay.
            victim_count = len(stage) if any(len(queue) > 1 for queue in stage) else 0
            stage_rows.append((address, len(stage), victim_count))
            address += _QUEUE_BYTES * len(stage)
        address = self._store_table(stage_rows)
        return address, address + _STAGE_BYTES * len(stages)

    def _store_table(self, rows: Sequence[tuple[int, ...]]) -> int:
        words = [word for row in rows for word in row]
        self._arrays.append((ctypes.c_int64 * len(words))(*words))
        return ctypes.addressof(self._arrays[-1])


class TaskTables(StageTables):
    """`calls` has the address of each kernel's function, and that of its arguments."""

    def __init__(self, program: Program, calls: list[tuple[int, int]]) -> None:
        self.stages = program.get_stages()
        super().__init__(sum([group.cycles for stage in self.stages for group in stage]))
        self._first_kernel_indices: dict[TaskGroup, int] = {}
        scales: list[int] = []
        for group in [group for stage in self.stages for group in stage]:
            self._first_kernel_indices[group] = len(scales)
            scales += [kernel.parallel_size // group.index_range.size for kernel in group.kernels]
        self._calls_address = self._store_table(
            [(*call, scale) for call, scale in zip(calls, scales, strict=True)]
        )

    def get_kernel_index(self, call_address: int) -> int:
        return (call_address - self._calls_address) // KERNEL_CALL_BYTES

    def build_stage_table(self, stages: list[list[list[Task]]]) -> tuple[int, int]:
        """Return the start and end addresses of a table of `stages`, each a list of queues."""
        return self._store_stages(
            [[[*map(self._encode_task, queue)] for queue in stage] for stage in stages]
        )

    def _build_table_for_threads(self, thread_count: int) -> tuple[int, int]:
        return self.build_stage_table(
            [distribute_tasks(stage, thread_count) for stage in self.stages]
        )

    def _encode_task(self, task: Task) -> tuple[int, ...]:
        first = self._calls_address + KERNEL_CALL_BYTES * self._first_kernel_indices[task.group]
        return first, first + KERNEL_CALL_BYTES * len(task.group.kernels), task.start, task.stop
