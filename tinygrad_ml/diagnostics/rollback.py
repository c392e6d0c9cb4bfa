"""Undoes everything that running a model, a loss and an optimiser changes."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tinygrad_ml.checking.sandbox import RollbackObserver
from tinygrad_ml.engine.state import members
from tinygrad_ml.nn.module import Module
from tinygrad_ml.optim import generators
from tinygrad_ml.optim.state import Stateful


@contextmanager
def rollback_state(*roots: object) -> Iterator[None]:
    """Restore all Values, the random states, and the Python state that `roots` hold, on exit."""
    restorers = list(_generate_restorers(roots))
    try:
        with RollbackObserver().activate():
            yield
    finally:
        for restore in restorers:
            restore()


def _generate_restorers(roots: tuple[object, ...]) -> Iterator[Callable[[], None]]:
    """Yield a function for each mutable object in `roots`, which restores its present state."""
    stack: list[Any] = list(roots)
    visited: dict[int, Any] = {}
    while stack:
        item = stack.pop()
        if id(item) in visited:
            continue
        if members.is_opaque_type(type(item)) and not isinstance(item, Module | Stateful):
            if (wrapped := members.get_wrapped(item)) is not None:
                stack.append(wrapped)
            continue
        visited[id(item)] = item
        if generators.is_generator(item):
            yield partial(generators.restore_state, item, generators.encode_state(item))
            continue
        if isinstance(item, np.ndarray):
            if item.flags.writeable and not isinstance(item, np.memmap):
                yield partial(np.copyto, item, item.copy())
            continue
        if isinstance(item, dict | list | set | deque):
            yield partial(_restore_contents, item, _list_contents(item))
        if not isinstance(item, FunctionType | MethodType):
            yield partial(_restore_attributes, item, members.get_attributes(item))
        stack += [member for _, member in members.get_named_members(item)]


def _list_contents(container: Any) -> list[Any]:
    """Return the items of `container`, or the alternating keys and values of a dict."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _restore_contents(container: Any, contents: list[Any]) -> None:
    if list(map(id, _list_contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _restore_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    current = members.get_attributes(instance)
    for name in current.keys() - attributes.keys():
        object.__delattr__(instance, name)
    for name, member in attributes.items():
        if name not in current or current[name] is not member:
            object.__setattr__(instance, name, member)
