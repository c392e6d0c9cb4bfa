"""Checks of the arguments of optimisers and schedules. Each returns the value to store."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative

type Validator = Callable[[str, Any], Any]  # of the argument's name and its value


def validate_decay_rate(name: str, value: Any) -> Any:
    return validate_nonnegative(name, value, below=1)


def validate_fraction(name: str, value: Any) -> Any:
    fraction = validate_nonnegative(name, value)
    if isinstance(fraction, float) and fraction > 1:
        raise ValueError(f"{name} must be between 0 and 1, but is {value}")
    return fraction


def validate_betas(name: str, value: Any) -> tuple[Any, Any]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"{name} must be a pair such as (0.9, 0.999), but is {value!r}")
    return validate_decay_rate(f"{name}[0]", value[0]), validate_decay_rate(f"{name}[1]", value[1])


def validate_flag(name: str, value: Any) -> bool:
    return bool(value)


def validate_count(name: str, value: Any, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}")
    return int(value)


def validate_milestones(milestones: Any) -> tuple[int, ...]:
    """Return the step counts `milestones`, which may be whole floats such as 0.5 * epochs."""
    if not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a list of step counts, but is {milestones!r}")
    counts = [int(x) if isinstance(x, float) and x.is_integer() else x for x in milestones]
    return tuple([validate_count("each milestone", count, minimum=0) for count in counts])


def validate_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")
    return value
