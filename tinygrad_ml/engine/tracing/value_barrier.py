"""Runs Python code at a time when the Values that it can reach do not have their due content."""

from collections.abc import Callable
from typing import Any

from tinygrad_ml.engine.core.modes import override_mode


class _ValueBarrier:
    """Stands in for a trace, which every access to a Value goes through, and rejects the access."""

    def __init__(self, message: str) -> None:
        self.message, self.was_hit = message, False

    def pack_operand(self, data: Any) -> Any:
        return data

    def __getattr__(self, name: str) -> Any:
        self.was_hit = True
        raise RuntimeError(self.message)


def call_without_values(function: Callable[..., Any], message: str, *args: Any) -> Any:
    """Return `function(*args)`, or raise RuntimeError(message) if it uses a Value."""
    barrier = _ValueBarrier(message)
    with override_mode(trace=barrier):
        result = function(*args)
    if barrier.was_hit:  # `function` caught the error
        raise RuntimeError(message)
    return result
