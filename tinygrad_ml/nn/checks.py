"""Validation of the arguments and inputs that several layers and losses share."""

from numbers import Integral
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.value import Value, as_value

_INT64 = np.dtype(np.int64)


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return int(value)


def validate_fraction(name: str, value: float) -> float:
    """Return `value` as a float, or raise unless it is in [0, 1]."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, but is {value}")
    return float(value)


def validate_indices(x: ArrayLike, count: int, error_type: type[Exception], message: str) -> Array:
    """Return `x` as int64 indices in [0, count). Integral floats and booleans are accepted."""
    x = as_operand(get_data(x))
    if x.dtype.kind == "f":
        x = p.check(x, (x >= 0) & (x < count) & (p.floor(x) == x), error_type, message)
        return p.cast(x, _INT64)
    if x.dtype != _INT64:
        x = p.cast(x, _INT64)
    return p.check(x, (x >= 0) & (x < count), error_type, message)


def check_features(caller_name: str, x: Array, feature_count: int) -> None:
    """Raise ValueError unless the last axis of `x` has length `feature_count`."""
    if x.shape[-1:] == (feature_count,):
        return
    if feature_count == 1:
        advice = "Make it a column with x.reshape(-1, 1)"
    elif x.ndim > 2:
        advice = "Put nn.Flatten() before it, or build the layer for that size"
    else:
        advice = "Pass one row per example, or build the layer for that size"
    raise ValueError(
        f"{caller_name} expects {feature_count} features on the last axis, but the input "
        f"has shape {x.shape}. {advice}."
    )


def validate_weight(name: str, weight: ArrayLike | None, shape: Shape, x: Array) -> Value | None:
    """Return an optional `weight` in the dtype of `x`, or raise unless it has `shape`."""
    if weight is None:
        return None
    weight = as_value(weight, x.dtype)
    if weight.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {weight.shape}")
    return weight


def can_broadcast(shape: Shape, target_shape: Shape) -> bool:
    """Return whether an array of `shape` broadcasts to `target_shape`."""
    sizes = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(size in (1, target) for size, target in sizes)
