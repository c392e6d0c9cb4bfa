"""Converts and validates the operands of primitives."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def as_operand(x: object) -> Any:
    """Return a Value or a tracer unchanged, and anything else as a NumPy array of real numbers."""
    if isinstance(x, Tracked):
        return x
    if mode.trace is not None and isinstance(x := mode.trace.pack_operand(x), Tracked):
        return x
    array = np.asarray(x)
    if array is not x and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise TypeError("a Value has no mask, so masked entries would count. Pass array.filled(0).")
    if array.dtype.kind in "biuf":
        return array
    if array.dtype == object and all(
        isinstance(element, Real | np.bool_) for element in array.flat
    ):
        return array.astype(FLOAT64)  # a data frame with columns of several types
    if array.dtype.kind == "c":
        raise TypeError(
            f"expected real numbers, got dtype {array.dtype}: complex numbers are not supported. "
            "Keep the real and imaginary parts in two arrays."
        )
    if type(x).__module__.startswith("scipy.sparse"):
        raise TypeError(
            f"expected a dense array, got a {type(x).__name__}: sparse arrays are not supported. "
            "Convert it with .toarray()."
        )
    invalid = next(
        (element for element in array.astype(object).flat if not isinstance(element, Real)), x
    )
    raise TypeError(
        f"expected real numbers, got {invalid!r:.60} of type {type(invalid).__name__}. "
        "Encode text as numbers, fill in missing cells, and join Values with tg.stack."
    )


def get_data(x: object) -> Any:
    """Return the data of `x` without its graph. It is no copy, so do not mutate it."""
    return x._get_raw_data() if isinstance(x, Tracked) else x


def validate_float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return `dtype` as a NumPy dtype, or raise TypeError unless it is float32 or float64."""
    result = np.dtype(dtype)
    if result not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype {result} cannot carry a gradient: use np.float32 or np.float64")
    return result


def as_read_only(array: Any) -> Any:
    """Return a read-only view of a NumPy array. Other operands are immutable already."""
    if type(array) is np.ndarray:
        array = array.view()
        array.setflags(write=False)
    return array
