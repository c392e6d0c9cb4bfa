"""Lists the members of an arbitrary object, for the searches for weights and optimiser state."""

import functools
import gc
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress
from operator import attrgetter
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any
from weakref import ProxyTypes, ref

import numpy as np

from tinygrad_ml.engine.value import Value

_ATOMIC_TYPES = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype)
_FULLY_NAMED_TYPES = (FunctionType, MethodType, functools.partial, MappingProxyType)
# Program structure and weak references do not own what they refer to.
_NON_OWNING_TYPES = (type, ModuleType, CodeType, FrameType, ref, *ProxyTypes)
# Instances of these packages' classes hold no weights, but refer to large parts of the process.
_IGNORED_PACKAGES = {"_io", "asyncio", "logging", "matplotlib", "pathlib", "threading", "tqdm"}


def _cache_by_type[T](function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


@_cache_by_type
def is_opaque_type(cls: type) -> bool:
    """Return whether a search skips instances of `cls`.

    This package's classes are opaque: an optimiser kept on a model is no part of the model.
    A search tests for the classes that it looks for before it calls this.
    """
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    return (
        issubclass(cls, (*_ATOMIC_TYPES, *_NON_OWNING_TYPES))
        or "tinygrad_ml" in packages
        or not packages.isdisjoint(_IGNORED_PACKAGES)
    )


@_cache_by_type
def get_slot_descriptors(cls: type) -> dict[str, MemberDescriptorType]:
    """Return the descriptors of the `__slots__` of `cls` and its bases, by name."""
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, descriptor in vars(base).items()
        if type(descriptor) is MemberDescriptorType
    }


def get_slots(instance: Any) -> dict[str, Any]:
    """Return the values of the `__slots__` of `instance` that are set."""
    slots = {}
    for name, descriptor in get_slot_descriptors(type(instance)).items():
        with suppress(AttributeError):
            slots[name] = descriptor.__get__(instance)
    return slots


def get_attributes(instance: Any) -> dict[str, Any]:
    """Return the slots and the `__dict__` of `instance`, without calling its `__getattr__`."""
    attributes = get_slots(instance)
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(instance, "__dict__"))
    return attributes


def get_class_attributes(instance: Any, types: tuple[type, ...]) -> list[tuple[Any, Any]]:
    """Return the attributes of the class of `instance` that are of one of `types`."""
    return [
        (name, member)
        for base in get_user_bases(type(instance))
        for name, member in vars(base).items()
        if issubclass(type(member), types) and getattr(instance, name) is member
    ]


@_cache_by_type
def get_user_bases(cls: type) -> list[type]:
    """Return the classes in the MRO of `cls`, except `object` and this package's."""
    return [
        base for base in cls.__mro__[:-1] if not str(base.__module__).startswith("tinygrad_ml.")
    ]


def get_captured_variables(function: FunctionType) -> dict[str, Any]:
    """Return the closure variables and the default arguments of `function`."""
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    return variables | (function.__kwdefaults__ or {})


def get_contents(container: Any) -> list[tuple[Any, Any]]:
    """Return `(key, member)` for the items of a container or the captures of a function."""
    cls = type(container)
    if cls is MethodType:
        return [("__self__", container.__self__), ("__func__", container.__func__)]
    if cls is FunctionType:
        return list(get_captured_variables(container).items())
    if issubclass(cls, functools.partial):
        return [("func", container.func), *enumerate(container.args), *container.keywords.items()]
    # Any other mapping may compute or load its values, and is searched through its attributes.
    if issubclass(cls, dict | frozendict | MappingProxyType):
        return get_mapping_entries(container)
    if issubclass(cls, list | tuple | deque):
        return list(enumerate(container))
    if issubclass(cls, np.ndarray) and container.dtype == object:
        return list(enumerate(container.flat))
    return []


def get_named_members(container: Any) -> list[tuple[Any, Any]]:
    """Return `(key, member)` for each member of `container` whose key is the same in every run."""
    attributes = {} if type(container) is MethodType else get_attributes(container)
    return [*get_contents(container), *attributes.items()]


def get_unnamed_members(container: Any) -> list[Any]:
    """Return the other members of `container`, such as a set's entries or a dict's keys."""
    if type(container) in (list, tuple) or issubclass(type(container), _FULLY_NAMED_TYPES):
        return []
    named = {id(member) for _, member in get_named_members(container)}
    with suppress(AttributeError):
        named.add(id(object.__getattribute__(container, "__dict__")))
    return [
        member
        for member in _get_referents([container])
        if id(member) not in named and not issubclass(type(member), type)
    ]


def get_mapping_entries(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Return the items of `mapping`, with the index in place of a key that has no stable `str`."""
    return [
        (key if type(key) is str or _has_stable_str(key) else index, member)
        for index, (key, member) in enumerate(mapping.items())
    ]


def _has_stable_str(key: Any) -> bool:
    return not isinstance(key, Value) and " at 0x" not in str(key)


def _get_referents(containers: list[Any]) -> list[Any]:
    """Return all referents of `containers`, named or not, except the globals of functions."""
    special = {
        cls for cls in set(map(type, containers)) if issubclass(cls, FunctionType | np.ndarray)
    }
    if not special:
        return gc.get_referents(*containers)
    referents = gc.get_referents(*[x for x in containers if type(x) is not FunctionType])
    for container in _select_by_type(containers, special):
        if type(container) is FunctionType:
            referents += [*get_captured_variables(container).values(), vars(container)]
        elif container.dtype.hasobject:  # the garbage collector does not traverse arrays
            referents += container.ravel().tolist()
    return referents


def find_instances(roots: list[Any], types: tuple[type, ...]) -> list[Any]:
    """Return the instances of `types` that `roots` are or hold, without searching inside them.

    The search handles a whole level of nesting at a time, so it runs no Python code per element
    of plain data.
    """
    found: list[Any] = []
    visited: dict[int, Any] = {}
    level = roots
    while level:
        level_types = set(map(type, level))
        matching = {cls for cls in level_types if issubclass(cls, types)}
        found += _select_by_type(level, matching)
        searched = {cls for cls in level_types - matching if not is_opaque_type(cls)}
        containers = _select_by_type(level, searched - {np.ndarray})
        arrays = _select_by_type(level, searched & {np.ndarray})
        containers += compress(arrays, map(attrgetter("dtype.hasobject"), arrays))
        wrapper_types = {cls for cls in level_types - matching - searched if _is_wrapper_type(cls)}
        wrapped = [get_wrapped(wrapper) for wrapper in _select_by_type(level, wrapper_types)]
        unvisited = dict(zip(map(id, containers), containers, strict=True))
        for key in unvisited.keys() & visited.keys():
            del unvisited[key]
        visited |= unvisited
        level = _get_referents(list(unvisited.values())) + wrapped
    return found


def get_wrapped(wrapper: Any) -> Any:
    """Return the function or module behind a result of `tg.jit`, or None for any other object."""
    return get_attributes(wrapper).get("__wrapped__") if _is_wrapper_type(type(wrapper)) else None


def _is_wrapper_type(cls: type) -> bool:
    return str(cls.__module__).startswith("tinygrad_ml.compiler.")


def _select_by_type(objects: list[Any], types: set[type]) -> list[Any]:
    return list(compress(objects, map(types.__contains__, map(type, objects)))) if types else []
