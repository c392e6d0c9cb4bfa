import itertools
import math
from collections import Counter

import pytest

from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner


def measure_share(tuner, thread_limit, get_batch_seconds, expected_count, cpu_share=1):
    """Return the share of 1,500 runs for which `tuner` selects `expected_count` threads."""
    counts = Counter()
    for _ in range(1500):
        count = tuner.select_thread_count(thread_limit)
        counts[count] += 1
        seconds = get_batch_seconds(count) * 100
        tuner.record_run(seconds, seconds * cpu_share, 100)
    assert min(counts) >= 1 and max(counts) <= thread_limit
    return counts[expected_count] / counts.total()


@pytest.mark.parametrize("first", [1, 3, 12])
@pytest.mark.parametrize("second", [1, 2, 6, 12])
def test_tuner_tracks_the_fastest_count(first, second):
    tuner = ThreadCountTuner(8)
    for fastest in (first, second):
        seconds = {n: 1e-3 * (1 + abs(math.log2(n / fastest))) for n in range(1, 13)}
        assert measure_share(tuner, 12, seconds.get, fastest) > 0.75


def test_tuner_detects_speedup_of_unselected_count():
    tuner = ThreadCountTuner(8)
    assert measure_share(tuner, 2, {1: 2e-3, 2: 4e-3}.get, 1) > 0.95
    assert measure_share(tuner, 2, {1: 2e-3, 2: 1e-3}.get, 2) > 0.8


def test_tuner_selects_fewer_threads_for_small_speedup():
    assert measure_share(ThreadCountTuner(8), 8, lambda n: 1e-3 * (1 + 0.1 / n), 1) > 0.95


def test_tuner_keeps_no_thread_that_only_takes_cpu_time_from_another_process():
    get_seconds = {1: 1.5e-3, 2: 1e-3}.get
    assert measure_share(ThreadCountTuner(2), 2, get_seconds, 1, cpu_share=2 / 3) > 0.95
    assert measure_share(ThreadCountTuner(2), 2, get_seconds, 2, cpu_share=1) > 0.95


def test_tuner_ignores_isolated_slow_runs():
    factors = itertools.cycle([1, 1, 1, 3])
    assert measure_share(ThreadCountTuner(2), 2, lambda n: 1e-3 / n * next(factors), 2) > 0.98


def test_tuner_follows_the_thread_limit():
    tuner = ThreadCountTuner(8)
    for limit in (8, 1, 5):
        assert measure_share(tuner, limit, lambda n: 1e-2 / n, limit) > 0.95


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (2, 2), (12, 3), (64, 4)])
def test_tuner_starts_near_the_initial_count(limit, expected):
    assert ThreadCountTuner(4).select_thread_count(limit) == expected
