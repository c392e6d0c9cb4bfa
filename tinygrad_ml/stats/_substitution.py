"""Substitution of the NumPy metrics for scikit-learn's inside a user's score.

The user's code still runs on every resample, and neither it nor scikit-learn is modified: a copy
of the function has its references to the metrics rebound.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ml.stats._metrics import METRICS


def substitute_metrics(score: Any) -> Any:
    """Return an equivalent of `score` that uses `METRICS`, or `score` itself if it uses none."""
    substitute = _substitute_reference(score)
    if substitute is score and isinstance(score, FunctionType):
        return _rebind_function(score)
    if substitute is score and type(score) is partial:
        return partial(substitute_metrics(score.func), *score.args, **score.keywords)
    return substitute


def _substitute_reference(value: Any) -> Any:
    """Return the substitute for a metric, a partial of one, or a module that holds them."""
    if type(value) is ModuleType and value.__name__ in ("sklearn", "sklearn.metrics"):
        return _ModuleProxy(value)
    if type(value) is partial and (function := _substitute_reference(value.func)) is not value.func:
        return partial(function, *value.args, **value.keywords)
    if isinstance(value, FunctionType) and value.__name__ in METRICS:
        is_original = value is getattr(sys.modules.get("sklearn.metrics"), value.__name__, None)
        return partial(_call_metric, value) if is_original else value
    return value


def _call_metric(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arrays = [*args, *(value for name, value in kwargs.items() if name.startswith("y_"))]
    if all(type(array) is np.ndarray for array in arrays):
        try:
            return float(METRICS[original.__name__](*args, **kwargs))
        except NotImplementedError, AttributeError, IndexError, TypeError, ValueError:
            pass  # an unsupported parameter or input: the original computes the result, or raises
    return original(*args, **kwargs)


class _ModuleProxy:
    """A module whose metrics are substituted on attribute access."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _substitute_reference(getattr(self._module, name))


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _substitute_cell(cell: CellType) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # an unbound variable
        return cell
    substitute = _substitute_reference(value)
    return cell if substitute is value else CellType(substitute)


def _rebind_function(function: FunctionType) -> FunctionType:
    """Return a copy of `function` with substituted globals, closure cells and defaults."""
    instructions = list(_iterate_instructions(function.__code__))
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in instructions):
        return function  # it would write to the copy of its globals
    names = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
    namespace = function.__globals__
    substitutes = {
        name: substitute
        for name in names & namespace.keys()
        if (substitute := _substitute_reference(namespace[name])) is not namespace[name]
    }
    return FunctionType(
        function.__code__,
        namespace | substitutes if substitutes else namespace,
        argdefs=tuple(map(_substitute_reference, function.__defaults__ or ())),
        closure=tuple(map(_substitute_cell, function.__closure__ or ())),
        kwdefaults=function.__kwdefaults__,
    )
