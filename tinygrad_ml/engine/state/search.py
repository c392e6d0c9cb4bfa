"""Finds the leaf Values and the submodules of a module, and gives each a dotted name.

A member is *direct* if the path to it has only modules, lists, tuples and dicts. It is listed under
each of its names. Any other member is *indirect*: it is listed once, and only if it is not also
direct, so a closure over a layer that the model already holds adds no name.

This is part of the engine so that compiled functions need not guard the code of the search.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from operator import itemgetter, length_hint
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.state.members import (
    find_instances,
    get_attributes,
    get_class_attributes,
    get_mapping_entries,
    get_named_members,
    get_unnamed_members,
    get_user_bases,
    get_wrapped,
    is_opaque_type,
)
from tinygrad_ml.engine.value import Value

_SCALAR_TYPES = frozenset([type(None), bool, int, float, str])
_DIRECT_CONTAINERS = (list, tuple, dict)
_SIZED_TYPES = (*_DIRECT_CONTAINERS, frozendict, deque, set, frozenset, np.ndarray)
_MAX_UNFILTERED_LENGTH = 16  # a longer container is first tested for plain data in bulk


# The name of a leaf Value or a submodule, the object itself, and whether it is direct.
type Member = tuple[str, Any, bool]


class _Path(NamedTuple):
    """An object that the search for indirect members has yet to visit."""

    name: str
    item: Any
    back_reference: str | None = None  # the name of an object on the path that holds the root
    is_captured: bool = False  # whether the path passes through a function


class MemberSearch:
    """One search from `root`, an instance of `module_type`, whose `_list_members()` it follows."""

    def __init__(self, root: Any, module_type: type) -> None:
        self._root, self._module_type = root, module_type
        self._types = (Value, module_type)
        self._container_types = (module_type, *_DIRECT_CONTAINERS)
        self._visited: dict[int, Any] = {}
        self._unnamed: list[tuple[str, Any, list[Any]]] = []  # name, container, members

    def find_members(self) -> list[Member]:
        """Return the members in depth-first order.

        Raises:
            TypeError: If a weight has no stable name, or if its owner is ambiguous.
        """
        candidates = self._search_direct(self._root)
        if all(map(itemgetter(2), candidates)):
            return candidates
        self._visited = {id(item): item for _, item, is_direct in candidates if is_direct}
        self._visited[id(self._root)] = self._root
        members: list[Member] = []
        for name, item, is_direct in candidates:
            members += [(name, item, True)] if is_direct else self._search_indirect(name, item)
        for name, container, unnamed in self._unnamed:
            items = find_instances(unnamed, self._types)
            if any(self._is_unlisted_weight(item, container) for item in items):
                raise TypeError(
                    f"'{name}' keeps weights in a {type(container).__name__}, where they have no "
                    "stable name to be saved under. Keep them in a list or as the values of a dict."
                )
        return members

    def _search_direct(self, module: Any) -> list[Member]:
        """Return the direct members of `module`, and the objects that may hold indirect ones."""
        found: list[Member] = []
        self._visit_direct(module, "", (), found)
        return found

    def _visit_direct(
        self, container: Any, prefix: str, ancestors: tuple[int, ...], found: list[Member]
    ) -> None:
        ancestors = (*ancestors, id(container))
        entries: Iterable[tuple[Any, Any]]
        others: list[tuple[Any, Any]]
        if isinstance(container, self._module_type):
            entries = container._list_members()  # type: ignore[attr-defined]
            others = []
            if get_user_bases(type(container)):  # built-in layers need neither lookup
                others = get_class_attributes(container, self._types)
                if isinstance(container, _DIRECT_CONTAINERS):
                    others += get_named_members(container)
        elif len(container) > _MAX_UNFILTERED_LENGTH and self._has_no_weights(container):
            return
        else:
            is_subclass = type(container) not in _DIRECT_CONTAINERS
            others = [*get_attributes(container).items()] if is_subclass else []
            if isinstance(container, dict):
                entries = get_mapping_entries(container)
                if not _SCALAR_TYPES.issuperset(map(type, container)):
                    others.append(("keys", set(container)))
            else:
                entries = enumerate(container)

        for key, member in entries:
            if type(member) in _SCALAR_TYPES:
                continue
            # As after `self.encoder = tg.jit(encoder)`, a wrapper has the name of what it wraps.
            item = getattr(member, "__wrapped__", member) if callable(member) else member
            if isinstance(item, Value):
                if item._op is None:
                    found.append((f"{prefix}{key}", item, True))
            elif isinstance(item, self._container_types):
                if id(item) not in ancestors:
                    name = f"{prefix}{key}"
                    if isinstance(item, self._module_type):
                        found.append((name, item, True))
                    self._visit_direct(item, name + ".", ancestors, found)
            elif not is_opaque_type(type(item)):
                found.append((f"{prefix}{key}", item, False))
            if item is not member:
                others.append((key, member))
        for key, member in others:
            found.append((f"{prefix}{key}", member, False))

    def _search_indirect(self, start_name: str, start: Any) -> Iterator[Member]:
        stack = [_Path(start_name, start)]
        while stack:
            name, item, back_reference, is_captured = path = stack.pop()
            if id(item) in self._visited:
                continue
            self._visited[id(item)] = item
            entries: list[tuple[Any, Any]] = []
            if issubclass(type(item), Value):
                if item._op is None:
                    if back_reference is not None and item.requires_grad:
                        raise _make_ownership_error(name, back_reference)
                    yield name, item, False
            elif issubclass(type(item), self._module_type):
                if self._contains_root(item):
                    if is_captured:
                        continue  # the `self` of the owner that made the function
                    back_reference = name
                yield name, item, False
                entries = [*item._list_members(), *get_class_attributes(item, self._types)]
            elif is_opaque_type(type(item)):
                stack.append(path._replace(item=get_wrapped(item)))
            elif not self._is_plain_data(item, is_start=item is start):
                entries = get_named_members(item)
                if unnamed := get_unnamed_members(item):
                    self._unnamed.append((name, item, unnamed))
                if isinstance(item, FunctionType | MethodType | partial):
                    is_captured = True
                elif any(member is self._root for member in get_attributes(item).values()):
                    back_reference = name
            stack += [
                _Path(f"{name}.{key}", member, back_reference, is_captured)
                for key, member in reversed(entries)
                if type(member) not in _SCALAR_TYPES
            ]

    def _is_plain_data(self, container: Any, is_start: bool) -> bool:
        """Return whether a bulk search finds nothing new. Small inner objects are not tested."""
        is_container = issubclass(type(container), _SIZED_TYPES)
        if not (is_start or is_container and length_hint(container) > _MAX_UNFILTERED_LENGTH):
            return False
        return all(id(item) in self._visited for item in find_instances([container], self._types))

    def _has_no_weights(self, container: Any) -> bool:
        return not find_instances([container], self._types)

    def _contains_root(self, module: Any) -> bool:
        return any(item is self._root for _, item, _ in self._search_direct(module))

    def _is_unlisted_weight(self, item: Any, container: Any) -> bool:
        if id(item) in self._visited:
            return False
        if not isinstance(item, Value):
            return not self._contains_root(item)
        # A constant in an iterator or a cache is data, not a buffer.
        return item._op is None and (item.requires_grad or isinstance(container, set | frozenset))


def _make_ownership_error(name: str, container_name: str) -> TypeError:
    return TypeError(
        f"cannot tell whether the weight '{name}' belongs to this module, because "
        f"'{container_name}' also refers to the module. If it does, keep the weight's layer in an "
        f"attribute, a list or a dict of the module. If '{container_name}' owns the module, store "
        "a weakref.ref to it."
    )
