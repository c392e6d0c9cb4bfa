"""The range check for hyperparameters such as `lr`, `eps` and `max_norm`."""

import math
from typing import Any

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape.detachment import check_not_differentiated


def validate_nonnegative(name: str, scalar: float | Array, below: float | None = math.inf) -> Any:
    """Return `scalar` as a Python float, which unlike NumPy's does not promote float32 arrays.

    A tracer is returned as it is, and is checked each time the compiled function runs.

    Args:
        name: The parameter's name, for the error message.
        scalar: The value to check.
        below: The exclusive upper bound. None also accepts infinity.

    Raises:
        TypeError: If `scalar` is a string or None.
        ValueError: If `scalar` is NaN or out of range.
    """
    check_not_differentiated(scalar, f"the hyperparameter {name}")
    data: Any = get_data(scalar)
    if isinstance(data, str | None):
        raise TypeError(f"{name} must be a number, but is {data!r}")
    is_valid = data >= 0 if below is None else (data >= 0) & (data < below)
    if is_valid is not True:
        bound = ""
        if below is not None:
            bound = " and finite" if below == math.inf else f" and below {below:g}"
        message = f"{name} must be at least 0{bound}, but is {{}}"
        primitives.check(data, is_valid, ValueError, message)
    return data if isinstance(data, Tracked) else float(data)
