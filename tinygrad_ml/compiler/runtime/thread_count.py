"""The most threads that compiled code may use: the user's setting, or the cores available."""

import math
import os
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path, PurePosixPath

_REFRESH_SECONDS = 0.01

_user_thread_count: int | None = None
_recent_limit = (-math.inf, 1)  # when it expires, and the limit


def set_num_threads(thread_count: int, /) -> None:
    """Set the most threads that compiled code uses, in the whole process.

    Results are the same, bit for bit, with any count. A program uses fewer threads where that is
    as fast. Eager code is not affected: it runs on NumPy's threads.

    Args:
        thread_count: At least 1. It overrides `OMP_NUM_THREADS`.

    Raises:
        TypeError: If `thread_count` is not an integer.
        ValueError: If `thread_count` is less than 1.
    """
    global _user_thread_count, _recent_limit
    if isinstance(thread_count, bool) or not isinstance(thread_count, Integral):
        raise TypeError(f"thread_count must be an integer, got {thread_count!r}")
    if thread_count < 1:
        raise ValueError(
            f"thread_count must be at least 1, got {thread_count}. For all cores, pass "
            "os.process_cpu_count()."
        )
    _user_thread_count, _recent_limit = int(thread_count), (-math.inf, 1)


def get_num_threads() -> int:
    """Return the most threads that compiled code uses.

    Returns:
        The count given to `set_num_threads`. By default, the least of `OMP_NUM_THREADS`, the cores
        in the process's affinity mask, and its container's CPU quota.
    """
    if _user_thread_count is not None:
        return _user_thread_count
    limit = min(os.process_cpu_count() or 1, _get_cpu_quota())
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested):
        limit = min(limit, int(requested))
    return max(1, round(limit))


def get_recent_thread_limit(current_time: float) -> int:
    """Return `get_num_threads()` as of a few milliseconds ago, which saves a system call."""
    global _recent_limit
    if current_time > _recent_limit[0]:
        _recent_limit = (current_time + _REFRESH_SECONDS, get_num_threads())
    return _recent_limit[1]


@cache
def _get_cpu_quota() -> float:
    return read_cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def read_cpu_quota(membership_path: Path, mount_directory: Path) -> float:
    """Return the tightest quota, in cores, of the process's cgroups and their ancestors.

    In a container, the mount's root is often the process's own group, so missing paths are skipped.
    """
    try:
        memberships = [
            line.split(":", 2) for line in os.fsdecode(membership_path.read_bytes()).splitlines()
        ]
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, group in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        root = mount_directory / ("cpu" if controllers else "")
        path = PurePosixPath(group.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # version 2 writes "max" for no quota
                text = " ".join([(root / directory / name).read_text() for name in file_names])
                quota, period = map(int, text.split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)
