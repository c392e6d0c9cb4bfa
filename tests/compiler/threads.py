"""Forces thread counts and partitions that the compiler would not select."""

import contextlib
import random
from unittest import mock

from tinygrad_ml.compiler.runtime import autotuner, thread_count, thread_pool
from tinygrad_ml.compiler.scheduling import partitioning, stages, tasks


@contextlib.contextmanager
def force_thread_count(count):
    """Run every parallel program on `count` threads, whatever the cores and the timings."""
    with (
        mock.patch.object(thread_pool, "_MIN_CYCLES_PER_STARTED_THREAD", 1e-9),
        mock.patch.multiple(thread_count, _user_thread_count=None, _recent_limit=(0, 1)),
        mock.patch.object(
            autotuner.ThreadCountTuner, "select_thread_count", lambda _, limit: limit
        ),
    ):
        thread_count.set_num_threads(count)
        yield


@contextlib.contextmanager
def randomize_partitions(seed):
    """Give even tiny kernels a random partition, in tasks of the least size."""
    rng = random.Random(seed)

    def draw_cycles(builder, placement, *_):
        return rng.random() + 0.5 * (placement.has_barrier + (not placement.partition.axes))

    with (
        mock.patch.multiple(stages, _MIN_PROGRAM_CYCLES=0, _MIN_KERNEL_CYCLES=0, _MIN_SPEEDUP=0),
        mock.patch.object(stages._StageBuilder, "_estimate_cycles", draw_cycles),
        mock.patch.object(partitioning, "_MAX_SPLIT_OVERHEAD", 1000),
        mock.patch.multiple(tasks, _MIN_THREAD_CYCLES=1e-3, _MIN_STEALABLE_CYCLES=1e-3),
    ):
        yield
