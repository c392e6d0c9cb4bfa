"""Copies of mutable operands for backward, shared by all uses that saw the same contents."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

# Below this size, a copy is faster than the lookup and the comparison.
MIN_SHARED_BYTE_COUNT = 128 * 1024
_SAMPLE_COUNT = 32

_snapshots: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def take_snapshot(array: Any, dtype: Any = None) -> Any:
    """Return a copy of `array` in `dtype` that is never written to.

    Users, optimisers and compiled code all write in place without notice, so a previous
    snapshot is reused only after comparing every element.
    """
    if type(array) is not np.ndarray or array.nbytes < MIN_SHARED_BYTE_COUNT:
        return np.array(array, dtype)
    converted = np.asarray(array, dtype)
    # With samples in the key, an updated weight misses without a full comparison.
    samples = converted.flat[:: array.size // _SAMPLE_COUNT + 1].tobytes()
    key = (array.ctypes.data, array.shape, array.strides, converted.dtype, samples)
    snapshot = _snapshots.get(key)
    if snapshot is None or not are_bitwise_equal(snapshot, converted):
        snapshot = _snapshots[key] = array.copy("K") if converted is array else np.array(converted)
    return snapshot


def are_bitwise_equal(first: Any, second: Any) -> bool:
    """Compare shape, dtype and bits: NaN equals itself, and -0.0 differs from 0.0."""
    if first is second:
        return True
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    bits = f"u{first.itemsize}" if first.itemsize <= 8 else f"V{first.itemsize}"
    return bool((first.view(bits) == second.view(bits)).all())
