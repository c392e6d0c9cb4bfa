"""The worker threads. Each Python thread that runs parallel programs has a pool of its own.

A pool is idle during a callback, so the body of a loop uses the pool of its outer program.
"""

import ctypes
import math
import os
import sys
import threading
import time
from contextlib import suppress
from ctypes import c_int, c_void_p
from weakref import finalize

from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner
from tinygrad_ml.compiler.runtime.driver import Job, Slot, get_driver
from tinygrad_ml.compiler.runtime.task_tables import StageTables
from tinygrad_ml.compiler.runtime.thread_count import get_recent_thread_limit

# An idle worker exits after this time, so that no thread remains at a fork or at shutdown.
_WORKER_TIMEOUT_MICROSECONDS = 20_000
_MIN_CYCLES_PER_STARTED_THREAD = 1_000_000  # starting one takes about half as long
# Windows counts CPU time in ticks of 16 ms, which are longer than most jobs.
_get_cpu_time = time.perf_counter if sys.platform == "win32" else time.thread_time
_get_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else int

_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class ThreadPool:
    """Slots for `capacity` threads, the calling thread included. Workers start on demand."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._memory = (Slot * (capacity + 1))()
        address = ctypes.addressof(self._memory)
        self._slots_address = address + -address % ctypes.sizeof(Slot)
        locks = [_allocate_lock() for _ in range(capacity)]
        for slot, lock in zip(
            (Slot * capacity).from_address(self._slots_address), locks, strict=True
        ):
            slot.lock = lock
            _acquire_lock(lock, 0)
        finalize(self, _free_locks, locks).atexit = False
        self._stopped_workers = set(range(1, capacity))
        self._active_thread_count = 0  # the most that a running job uses, nested ones included

    def run_job(self, job: Job, thread_count: int) -> int | None:
        outer_thread_count = self._active_thread_count
        try:
            self._active_thread_count = max(thread_count, outer_thread_count)
            if self._stopped_workers:
                self._start_workers(thread_count)
            job.slots = self._slots_address
            return get_driver().run_job(ctypes.addressof(job))
        finally:
            self._active_thread_count = outer_thread_count

    def _start_workers(self, thread_count: int) -> None:
        for index in self._stopped_workers.intersection(range(thread_count)):
            worker = threading.Thread(
                target=self._serve_tasks,
                args=(index, _get_current_core()),
                name="tinygrad_ml worker",
            )
            self._stopped_workers.remove(index)
            try:
                worker.start()
            except RuntimeError:  # at shutdown, or at the limit of threads; its tasks get stolen
                self._stopped_workers.add(index)

    def _serve_tasks(self, index: int, caller_core: int) -> None:
        _leave_core(caller_core)
        while True:
            get_driver().run_worker(self._slots_address, index, _WORKER_TIMEOUT_MICROSECONDS)
            if index >= self._active_thread_count:
                self._stopped_workers.add(index)
                return


def _leave_core(core: int) -> None:
    """Move this thread to any other core that it may use, without pinning it there.

    Unless a core is idle, Linux may run a worker on the caller's core for hundreds of milliseconds.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # it may use no other core
            allowed_cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed_cores - {core})
            os.sched_setaffinity(0, allowed_cores)


def _free_locks(locks: list[int]) -> None:
    for lock in locks:
        _free_lock(lock)


class _ThreadState(threading.local):
    pool: ThreadPool | None = None
    last_job_end_time = -math.inf


_thread_state = _ThreadState()
_calling_threads: set[int] = set()  # those that are running a parallel program


def run_parallel_job(job: Job, tables: StageTables, tuner: ThreadCountTuner) -> int | None:
    """Run `job` on the thread count that `tuner` selects. Return as `Driver.run_job` does."""
    start_time, initial_batch_count = time.perf_counter(), job.completed_batch_count
    thread_limit, thread_id = get_recent_thread_limit(start_time), threading.get_ident()
    is_nested, start_cpu_time = thread_id in _calling_threads, _get_cpu_time()
    try:
        _calling_threads.add(thread_id)
        thread_count = tuner.select_thread_count(thread_limit)
        thread_count = min(thread_count, thread_limit // max(1, len(_calling_threads)))
        if start_time - _thread_state.last_job_end_time > _WORKER_TIMEOUT_MICROSECONDS / 1e6:
            cycles = tables.cycles * (job.target_batch_count - initial_batch_count)
            thread_count = int(min(thread_count, cycles / _MIN_CYCLES_PER_STARTED_THREAD))
        thread_count = max(1, thread_count)
        job.stages_start, job.stages_end = tables.get_stage_table(thread_count)
        pool = _thread_state.pool
        if pool is None or pool.capacity < thread_count:
            pool = _thread_state.pool = ThreadPool(thread_count)
        failed_call = pool.run_job(job, thread_count)
    finally:
        if not is_nested:
            _calling_threads.discard(thread_id)
    cpu_seconds = _get_cpu_time() - start_cpu_time
    _thread_state.last_job_end_time = end_time = time.perf_counter()
    batch_count = job.completed_batch_count - initial_batch_count
    tuner.record_run(end_time - start_time, cpu_seconds, batch_count)
    return failed_call


def _forget_threads() -> None:
    _thread_state.pool = None
    _calling_threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
