"""Locks that a forked child does not inherit in the locked state."""

import os
import threading
from weakref import WeakSet


class ForkSafeLockMixin:
    """Provides `_lock`, a reentrant lock that is replaced in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _instances.add(self)


_instances: WeakSet[ForkSafeLockMixin] = WeakSet()


def _reset_locks() -> None:
    for instance in _instances:
        instance._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
