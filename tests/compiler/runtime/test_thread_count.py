import math
import os

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml.compiler.runtime import thread_count


@pytest.fixture(autouse=True)
def use_eight_cores(monkeypatch):
    monkeypatch.setattr(thread_count, "_user_thread_count", None)
    monkeypatch.setattr(thread_count, "_recent_limit", (-math.inf, 1))
    monkeypatch.setattr(thread_count, "_get_cpu_quota", lambda: math.inf)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1", 1), (" 3,2", 3), ("64", 8), ("", 8), ("0", 8), ("-2", 8), ("all", 8)],
)
def test_omp_num_threads_is_an_upper_bound(monkeypatch, text, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert tg.get_num_threads() == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.2, 1), (2.0, 2), (3.8, 4), (20.0, 8)])
def test_cpu_quota_is_an_upper_bound(monkeypatch, quota, expected):
    monkeypatch.setattr(thread_count, "_get_cpu_quota", lambda: quota)
    assert tg.get_num_threads() == expected


def test_set_num_threads_applies_at_once(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert thread_count.get_recent_thread_limit(0) == 1
    tg.set_num_threads(np.int64(12))
    assert tg.get_num_threads() == thread_count.get_recent_thread_limit(0) == 12


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (-1, ValueError), (2.0, TypeError), ("2", TypeError), (True, TypeError)],
)
def test_invalid_thread_count_changes_nothing(count, error):
    with pytest.raises(error, match="thread_count must be"):
        tg.set_num_threads(count)
    assert tg.get_num_threads() == 8


VERSION_1 = "3:memory:/other\n2:cpu,cpuacct:/a/b\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, math.inf),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a\n", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, math.inf),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (VERSION_1, {"cpu/a/b/cpu.cfs_quota_us": "50000", "cpu/a/b/cpu.cfs_period_us": "25000"}, 2),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_read_cpu_quota(tmp_path, membership, files, expected):
    if membership is not None:
        (tmp_path / "cgroup").write_text(membership)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count.read_cpu_quota(tmp_path / "cgroup", tmp_path) == expected
