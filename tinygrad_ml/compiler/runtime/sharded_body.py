"""Runs the independent shards of a loop's body on several threads; see `loop_shards.py`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Kernel, Program, TaskGroup
from tinygrad_ml.compiler.ir.loop_program import LoopProgram
from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner
from tinygrad_ml.compiler.runtime.driver import Job, get_driver
from tinygrad_ml.compiler.runtime.task_tables import TaskTables
from tinygrad_ml.compiler.runtime.thread_count import get_num_threads
from tinygrad_ml.compiler.runtime.thread_pool import run_parallel_job
from tinygrad_ml.compiler.scheduling.loop_shards import MIN_SHARD_CYCLES
from tinygrad_ml.compiler.scheduling.tasks import Task

_CHUNK_CYCLES = 500_000  # of one shard between two barriers


def select_shard_count(loop: LoopProgram) -> int:
    """Return the number of executables of the body that `loop` needs."""
    stages = loop.body.parallel_stages
    if loop.length < 2 or [*map(len, stages)] != [1] or any(k.can_fail for k in loop.body.kernels):
        return 1
    (size, alignment), cycles = stages[0][0].index_range, stages[0][0].cycles
    affordable_count = int(loop.length * cycles / MIN_SHARD_CYCLES)
    return max(1, min(get_num_threads(), -(-size // alignment), affordable_count))


class ShardedBody:
    """Has the `job` and `run` of an `Executable`. One batch is a chunk of iterations of each shard.

    Args:
        shards: Executables of the body, whose ports are bound to the same memory.
    """

    def __init__(self, shards: Sequence[Any]) -> None:
        self._shards = shards
        ((group,),) = shards[0].program.parallel_stages
        size, alignment = group.index_range
        block_count = -(-size // alignment)
        bounds = [
            min(size, alignment * (block_count * index // len(shards)))
            for index in range(len(shards) + 1)
        ]
        for shard, start, stop in zip(shards, bounds, bounds[1:], strict=False):
            table = shard.task_tables.build_stage_table([[[Task(group, start, stop)]]])
            shard.job.stages_start, shard.job.stages_end = table

        # The driver's own entry point is the kernel that runs a shard's job up to its target.
        run_job = ctypes.cast(get_driver().run_job, ctypes.c_void_p).value or 0
        calls = [(run_job, ctypes.addressof(shard.job)) for shard in shards]
        groups = [TaskGroup([Kernel([])], cycles=_CHUNK_CYCLES) for _ in shards]
        self._tables = TaskTables(Program([], [], parallel_stages=[groups]), calls)
        self._tuner = ThreadCountTuner(len(shards))
        self._max_chunk_length = math.ceil(_CHUNK_CYCLES * len(shards) / group.cycles)
        targets = [address + Job.target_batch_count.offset for _, address in calls]
        self._cursors = np.array([(target, 0) for target in targets], np.int64)
        self.job = Job()
        self.job.set_cursors(self._cursors)

    def start_run(self, iteration_count: int) -> int:
        """Prepare for `iteration_count` iterations, and return the number of batches for them."""
        chunk_count = -(-iteration_count // self._max_chunk_length)
        self._cursors[:, 1] = chunk_length = -(-iteration_count // chunk_count)
        for shard in self._shards:  # the first chunk is the short one
            shard.job.completed_batch_count = 0
            shard.job.target_batch_count = iteration_count - (chunk_count - 1) * chunk_length
        return chunk_count

    def run(self) -> None:
        run_parallel_job(self.job, self._tables, self._tuner)
