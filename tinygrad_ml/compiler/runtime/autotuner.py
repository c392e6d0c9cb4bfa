"""Selects the fastest thread count for a parallel program, by periodic trials.

That count depends on the caches that the cores share and on their load, and both change during a
run. All counts give bit-identical results.
"""

import math
from collections import deque
from typing import NamedTuple

_WINDOW_SECONDS = 0.008  # of work for one measurement
_MIN_BACKOFF_WINDOW_COUNT, _MAX_BACKOFF_WINDOW_COUNT = 4, 250  # between trials
_SLOWDOWN_THRESHOLD = 1.3  # a sustained slowdown by this factor may mean that the cores are busy
# For twice the threads. A smaller speedup may be timing noise.
_MIN_SPEEDUP = 1.15


class _Timing(NamedTuple):
    batch_seconds: float
    cpu_share: float  # the fraction of the time in which the calling thread had a core


class ThreadCountTuner:
    """Climbs among the thread limit and its repeated halves, starting near `initial_count`."""

    def __init__(self, initial_count: int) -> None:
        self._initial_count = initial_count
        self._reset(1)

    def _reset(self, thread_limit: int) -> None:
        self._thread_limit = thread_limit
        shifts = range(thread_limit.bit_length() + 1)
        self._counts = sorted({-(-thread_limit >> shift) for shift in shifts})
        self._thread_count = self._best_count = min(
            self._counts, key=lambda count: abs(math.log(count / self._initial_count))
        )
        self._start_window()
        self._is_warming_up = False  # new workers are starting, and moving to free cores
        self._timings: dict[int, _Timing] = {}  # by thread count, in the current round of trials
        self._recent_timings: deque[_Timing] = deque(maxlen=3)  # their median ignores an outlier
        self._pending_trials: list[int] = []
        self._backoff_window_count = self._remaining_window_count = _MIN_BACKOFF_WINDOW_COUNT
        self._baseline_seconds, self._slow_window_count = math.inf, 0

    def _start_window(self) -> None:
        self._seconds = self._excluded_seconds = self._cpu_seconds = 0.0
        self._batch_count = 0

    def select_thread_count(self, thread_limit: int) -> int:
        """Return the thread count for the next run."""
        if thread_limit != self._thread_limit:
            self._reset(thread_limit)
        return self._thread_count

    def exclude_seconds(self, seconds: float) -> None:
        """Leave out a part of the current run that does not depend on its thread count."""
        self._excluded_seconds += seconds

    def record_run(self, seconds: float, cpu_seconds: float, batch_count: int) -> None:
        """`cpu_seconds` is the calling thread's CPU time during the run."""
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        self._batch_count += batch_count
        own_seconds, thread_count = self._seconds - self._excluded_seconds, self._thread_count
        if own_seconds < _WINDOW_SECONDS or not self._batch_count:
            return
        timing = _Timing(own_seconds / self._batch_count, min(1, self._cpu_seconds / self._seconds))
        self._start_window()
        if not self._is_warming_up:
            if thread_count == self._best_count:
                self._record_best_count(timing)
            else:
                self._record_trial(timing)
            trials = self._pending_trials
            self._thread_count = trials.pop() if trials else self._best_count
        self._is_warming_up = self._thread_count > thread_count

    def _record_best_count(self, timing: _Timing) -> None:
        self._recent_timings.append(timing)
        slowdown = timing.batch_seconds / self._baseline_seconds
        is_slow = self._best_count > 1 and slowdown > _SLOWDOWN_THRESHOLD
        self._slow_window_count = self._slow_window_count + 1 if is_slow else 0
        self._remaining_window_count -= 1
        if not self._remaining_window_count or self._slow_window_count == _MIN_BACKOFF_WINDOW_COUNT:
            counts, index = self._counts, self._counts.index(self._best_count)
            self._pending_trials = counts[max(0, index - 1) : index] + counts[index + 1 : index + 2]
            self._timings = {self._best_count: sorted(self._recent_timings)[1]}

    def _record_trial(self, timing: _Timing) -> None:
        self._timings[self._thread_count] = timing
        if self._pending_trials:
            return
        fastest = _select_count(self._timings)
        self._backoff_window_count = self._remaining_window_count = (
            min(_MAX_BACKOFF_WINDOW_COUNT, 4 * self._backoff_window_count)
            if fastest == self._best_count
            else _MIN_BACKOFF_WINDOW_COUNT
        )
        self._best_count, self._baseline_seconds = fastest, self._timings[fastest].batch_seconds
        self._slow_window_count = 0


def _select_count(timings: dict[int, _Timing]) -> int:
    """Return the largest count that beats the time of a smaller one on cores of its own.

    Otherwise two processes would each keep extra threads, only to take CPU time from the other.
    """
    selected, *larger_counts = sorted(timings)
    for count in larger_counts:
        uncontended_seconds = timings[selected].batch_seconds * timings[selected].cpu_share
        min_speedup = _MIN_SPEEDUP ** math.log2(count / selected)
        if timings[count].batch_seconds * min_speedup < uncontended_seconds:
            selected = count
    return selected
