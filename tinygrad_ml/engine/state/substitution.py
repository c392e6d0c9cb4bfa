"""Copies an object with some of its Values replaced, leaving the original unchanged."""

import copy
import functools
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from tinygrad_ml.engine.state.members import (
    find_instances,
    get_slot_descriptors,
    get_slots,
    get_wrapped,
    is_opaque_type,
)
from tinygrad_ml.engine.utils.trees import get_children, replace_children
from tinygrad_ml.engine.value import Value


class ValueReferrer:
    """Marks a class of this package that computes with Values which it does not own.

    The search for a module's state skips its instances, but a substitution copies them.
    """

    __slots__ = ()


class Substitution:
    """Copies modules, and the containers and functions that hold Values. All else is shared.

    Attributes:
        copies: The copy or the replacement of each visited object, by the object's id.
    """

    def __init__(self, replacements: Mapping[Value, Value], module_type: type) -> None:
        self.copies: dict[int, Any] = {id(old): new for old, new in replacements.items()}
        self._copied_types = (module_type, ValueReferrer)

    def apply(self, item: Any) -> Any:
        """Return `item` with the replacements. An object of an unknown layout is unchanged."""
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, self._copied_types):
            return self._copy_instance(item)
        if (wrapped := get_wrapped(item)) is not None:
            return self.apply(wrapped)
        cls = type(item)
        if is_opaque_type(cls) or not find_instances([item], (Value, *self._copied_types)):
            return item
        if cls is FunctionType:
            return self._copy_function(item)
        if cls is MethodType:
            return MethodType(self.apply(item.__func__), self.apply(item.__self__))
        if cls is functools.partial:
            return cls(self.apply(item.func), *self.apply(item.args), **self.apply(item.keywords))
        if isinstance(item, list | deque | dict):
            result = self._remember(item, copy.copy(item))
            for key, member in item.items() if isinstance(item, dict) else enumerate(item):
                result[key] = self.apply(member)
            return result
        if (children := get_children(item, strict=True)) is not None:
            return replace_children(item, [*map(self.apply, children)])
        try:
            return self._copy_instance(item)
        except TypeError:  # a type implemented in C
            return item

    def _remember(self, item: Any, result: Any) -> Any:
        """Store `result` before its members are visited, because they may refer back to it."""
        self.copies[id(item)] = result
        return result

    def _copy_instance(self, item: Any) -> Any:
        base: Any = SimpleNamespace if isinstance(item, SimpleNamespace) else object
        result = self._remember(item, base.__new__(type(item)))
        for name, member in get_slots(item).items():
            get_slot_descriptors(type(item))[name].__set__(result, self.apply(member))
        for name, member in getattr(item, "__dict__", {}).items():
            vars(result)[name] = self.apply(member)
        return result

    def _copy_function(self, function: FunctionType) -> FunctionType:
        old_cells = function.__closure__ or ()
        cells = tuple(CellType() for _ in old_cells)
        result = FunctionType(function.__code__, function.__globals__, closure=cells)
        self._remember(function, result)
        for old_cell, cell in zip(old_cells, cells, strict=True):
            with suppress(ValueError):  # the cell is empty
                cell.cell_contents = self.apply(old_cell.cell_contents)
        result.__defaults__ = self.apply(function.__defaults__)
        result.__kwdefaults__ = self.apply(function.__kwdefaults__)
        vars(result).update(self.apply(vars(function)))
        return result
