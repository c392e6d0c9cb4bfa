"""Measures a compiled step on this machine's cores, and simulates it on more.

    python benchmarks/speed/scaling.py [WORKLOAD ...]  # such as wide, gpt or cnn,batch=1

The simulation times each task on one core, and replays the stages as the driver would run them.
It leaves out transfers between caches and the memory bandwidth, so compare its figure for two
cores with the measured one.
"""

import ctypes
import heapq
import os
import sys
import time
from collections import deque
from unittest import mock

import numpy as np
import with_tinygrad_ml as mlps
from models import with_tinygrad_ml as models
from models.specifications import STANDARD_SHAPES, make_model_workload
from tables import format_ratio, print_header, print_row
from workloads import LENET, STANDARD, time_call

import tinygrad_ml as tg
from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
from tinygrad_ml.compiler.runtime.driver import Job, get_driver
from tinygrad_ml.compiler.runtime.executable import Executable
from tinygrad_ml.compiler.runtime.thread_pool import ThreadPool
from tinygrad_ml.compiler.scheduling.tasks import Task, distribute_tasks

DEFAULT_WORKLOADS = ("gpt", "cnn", "wide", "gpt_small", "lenet", "mnist")
CORE_COUNTS = (2, 4, 8, 16)
ROUND_COUNT = 7


class CompiledStep:
    """A compiled function's executable, with the memory of its ports as one call has left it."""

    def __init__(self, function, *args):
        self._function, self._args = function, args  # they own the memory of the ports
        with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as run:
            for _ in range(3):  # the first calls may compile again
                run.reset_mock()
                function(*args)
        self.executable = run.call_args_list[0].args[0]

    def distribute(self, thread_count):
        return [distribute_tasks(s, thread_count) for s in self.executable.task_tables.stages]

    def make_job(self, stages):
        table = self.executable.task_tables.build_stage_table(stages)
        return Job(*table, target_batch_count=1)


def compile_workload(name):
    name, *settings = name.split(",")
    if name in STANDARD_SHAPES:
        sizes = {key: int(size) for key, size in (setting.split("=") for setting in settings)}
        workload = make_model_workload(name, **sizes)
        return CompiledStep(
            tg.jit(models.make_step(workload, "layers")), *workload.make_batches()[0]
        )
    workload = next(workload for workload in (*STANDARD, LENET) if workload.name == name)
    loop, batch = BatchLoop(mlps.make_step(workload)), mlps.make_batches(workload)[0]
    return CompiledStep(loop, batch, np.arange(workload.batch), workload.batch)


def time_stages(step, stages):
    """Return the seconds that `stages` take on real threads."""
    thread_count, job = max(map(len, stages)), step.make_job(stages)
    pool, samples = ThreadPool(thread_count), []
    deadline = time.perf_counter() + 0.5
    while time.perf_counter() < deadline or len(samples) < ROUND_COUNT:
        job.completed_batch_count = 0
        samples.append(time_call(pool.run_job, job, thread_count))
        assert job.completed_batch_count == 1
    return np.quantile(samples, 0.25)


def measure_barrier():
    """Return the seconds that a stage takes longer with a task on each of two threads."""
    step = CompiledStep(tg.jit(np.tanh), np.ones(1 << 20, np.float32))
    ((group,),) = step.executable.program.parallel_stages
    first, second = Task(group, 0, 2048), Task(group, 8192, 8192 + 2048)
    one, two = (time_stages(step, [stage] * 100) for stage in ([[first]], [[first], [second]]))
    return (two - one) / 100


def time_tasks(step, stages):
    """Return `stages` with each task replaced by its seconds on one core."""
    tasks = [task for stage in stages for queue in stage for task in queue]
    group = tasks[0].group
    jobs = [step.make_job([[[task]]]) for task in tasks]
    run_job, get_time = get_driver().run_job, time.thread_time  # unaffected by preemption
    with mock.patch.object(group, "kernels", []):
        jobs.append(step.make_job([[[Task(group, 0, 1)]]]))  # to measure the timer and the call

    def time_job(job):
        job.completed_batch_count, address = 0, ctypes.addressof(job)
        start = get_time()
        run_job(address)
        return get_time() - start

    samples = [list(map(time_job, jobs)) for _ in range(ROUND_COUNT)]
    *seconds, overhead = np.min(samples, axis=0)
    durations = iter(np.maximum(0, np.array(seconds) - overhead))
    return [[[next(durations) for _ in queue] for queue in stage] for stage in stages]


def simulate_stage(stage, barrier_seconds):
    """Return the seconds of a stage whose threads run their queues, and then steal from others.

    The caller signals and awaits each worker in turn, so each adds the cost of a barrier.
    """
    queues = [deque(queue) for queue in stage]
    threads = [(0.0, index) for index in range(len(queues))]
    while any(queues):
        start, index = heapq.heappop(threads)
        queue = next(queue for queue in queues[index:] + queues[:index] if queue)
        seconds = queue.popleft() if queue is queues[index] else queue.pop()
        heapq.heappush(threads, (start + seconds, index))
    return max(threads)[0] + barrier_seconds * (len(queues) - 1)


def report_workload(name, barrier_seconds):
    step = compile_workload(name)
    serial, parallel = (time_stages(step, step.distribute(n)) for n in (1, tg.get_num_threads()))
    cells, work = [], sum(sum(queue) for (queue,) in time_tasks(step, step.distribute(1)))
    for core_count in CORE_COUNTS:
        stages = time_tasks(step, step.distribute(core_count))
        simulated = sum(simulate_stage(stage, barrier_seconds) for stage in stages)
        serial_fraction = min(1, sum(sum(stage[0]) for stage in stages if len(stage) == 1) / work)
        bound = 1 / (serial_fraction + (1 - serial_fraction) / core_count)
        cells.append(f"{work / simulated:.1f}x ({bound:.1f}x)")
    print_row(name, work * 1e6, str(len(stages)), format_ratio(serial / parallel), *cells)


if __name__ == "__main__":
    os.environ.setdefault("TINYGRAD_ML_CACHE_DIR", "")
    if tg.get_num_threads() < 2:
        sys.exit("Measuring a barrier needs two threads.")
    barrier = measure_barrier()
    print_header(
        f"Speedup over one thread, with Amdahl's bound (a barrier takes {barrier * 1e9:.0f} ns)",
        *("Workload", "One thread, µs", "Stages", f"{tg.get_num_threads()} cores, measured"),
        *[f"{count}, simulated" for count in CORE_COUNTS],
    )
    for workload_name in sys.argv[1:] or DEFAULT_WORKLOADS:
        report_workload(workload_name, barrier)
