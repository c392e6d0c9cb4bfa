"""Runs the routine of a large matrix on the thread pool, which is idle during a callback."""

from itertools import pairwise
from typing import Any

from numpy.typing import NDArray

from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner
from tinygrad_ml.compiler.runtime.driver import Job
from tinygrad_ml.compiler.runtime.task_tables import KERNEL_CALL_BYTES, StageTables
from tinygrad_ml.compiler.runtime.thread_pool import run_parallel_job

_MULTIPLY_ADDS_PER_CYCLE = 8


class ParallelRoutine(StageTables):
    """Each microkernel is a kernel of the driver, whose range starts at the address of its offsets.

    Args:
        calls: A row for each call: the address of the microkernel, and its arguments.
        offsets: A row for each matrix of the stack.
        stages: For each stage, the indices of the calls at which its tasks start, and then its end.
        multiply_add_count: Of the parallel stages, for one matrix.
    """

    def __init__(
        self,
        calls: NDArray[Any],
        offsets: NDArray[Any],
        stages: list[list[int]],
        multiply_add_count: int,
    ) -> None:
        super().__init__(multiply_add_count * len(offsets) / _MULTIPLY_ADDS_PER_CYCLE)
        first_arguments, stride = calls[:, 1:].ctypes.data, calls.strides[0]
        functions = enumerate(calls[:, 0].tolist())
        first_call = self._store_table([(f, first_arguments + i * stride, 1) for i, f in functions])
        stage_bounds = [[first_call + KERNEL_CALL_BYTES * i for i in stage] for stage in stages]
        self._stages: list[list[tuple[int, ...]]] = [
            [(start, stop, row.ctypes.data, 0) for start, stop in pairwise(bounds)]
            for row in offsets
            for bounds in stage_bounds
        ]
        self._tuner = ThreadCountTuner(max(map(len, self._stages)))

    def run(self) -> bool:
        """Return False if a microkernel rejected its operand."""
        return not run_parallel_job(Job(target_batch_count=1), self, self._tuner)

    def _build_table_for_threads(self, thread_count: int) -> tuple[int, int]:
        return self._store_stages(
            [
                [tasks[index::thread_count] for index in range(min(thread_count, len(tasks)))]
                for tasks in self._stages
            ]
        )
