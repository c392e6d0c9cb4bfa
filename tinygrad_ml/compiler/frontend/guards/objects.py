"""What the guards know about objects whose state is not in Python attributes.

An extension type is guarded only if it is listed here, exports a buffer or can be pickled.
"""

import _thread
import abc
import array
import contextlib
import contextvars
import datetime
import functools
import gc
import io
import operator
import pickle
import re
import struct
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.guards import side_effects
from tinygrad_ml.compiler.frontend.guards.checks import (
    CONTAINER_TYPES,
    MISSING,
    SCALAR_TYPES,
    ArrayGuard,
    AttributeGuard,
    CellGuard,
    CopyGuard,
    Guard,
    Path,
)
from tinygrad_ml.compiler.frontend.guards.origins import INERT_PACKAGES

type Reference = tuple[Path, Any, Guard | None]  # an object to visit next, and a guard

_POINTER_SIZE = struct.calcsize("P")
# fmt: off
_IMMUTABLE_TYPES = (
    *SCALAR_TYPES, np.generic, np.dtype, np.finfo, np.iinfo, np.errstate, range,
    re.Pattern, re.Match,
    datetime.date, datetime.time, datetime.timedelta, datetime.timezone, sentinel, types.CodeType,
    types.NoneType, types.EllipsisType, types.NotImplementedType, types.GenericAlias,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType,
    types.WrapperDescriptorType, types.ClassMethodDescriptorType, types.LazyImportType,
    struct.Struct, type(np.sum), type(vars(abc.ABC)["_abc_impl"]),
)
# By name, because importing their modules would be slow.
_IMMUTABLE_TYPE_NAMES = {
    "decimal.Decimal", "fractions.Fraction", "pathlib.PurePath", "uuid.UUID", "zoneinfo.ZoneInfo",
    "collections._tuplegetter", "pandas.Index",
}
_SYNCHRONISATION_TYPES = (
    _thread.LockType, _thread.RLock, threading.Condition, threading.Barrier, threading.Semaphore,
    threading.Thread,
)
# Immutable, so only the objects that they refer to can change.
_IMMUTABLE_WRAPPER_TYPES: tuple[type, ...] = (
    type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType, slice, np.ufunc,
    operator.itemgetter, operator.attrgetter, operator.methodcaller, type(t""),
    type(t"{0}".interpolations[0]),
)
# Callables that only delegate, and the read-only attributes that they delegate to.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    contextlib._GeneratorContextManager: ("func", "args", "kwds"),
    super: ("__self__",),
}
# Extension types whose whole state is their entries and attributes.
_TRANSPARENT_TYPES = {
    object, *CONTAINER_TYPES, OrderedDict, defaultdict, types.SimpleNamespace, threading.local,
}
# fmt: on
_REWINDABLE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_OPAQUE_DATA_PACKAGES = ("pandas", "polars", "pyarrow", "torch")


class UnknownStateError(Exception):
    """The object's state can be neither compared nor assumed constant."""


def is_inert(item: Any) -> bool:
    """Return whether `item` only reports or synchronises, as a logger or a lock does."""
    cls = type(item)
    if issubclass(cls, io.IOBase):
        with contextlib.suppress(ValueError):  # raised if the stream is closed
            return item is sys.stdout or item is sys.stderr or not item.readable()
        return True
    if issubclass(
        cls, _SYNCHRONISATION_TYPES
    ) or "concurrent.futures._base.Executor" in _list_base_names(cls):
        return True
    return _get_package(cls) in INERT_PACKAGES and not issubclass(cls, CONTAINER_TYPES)


def inspect_native_state(path: Path, item: Any) -> list[Reference] | None:
    """Return the guards and referents for the state that `item` keeps outside its attributes.

    Returns:
        None if the attributes and entries of `item` are its whole state.

    Raises:
        UnknownStateError: If the state cannot be guarded.
    """
    cls = type(item)
    if _is_immutable(cls):
        return []
    if wrapper := next((base for base in cls.__mro__ if base in _WRAPPERS), None):
        return [
            (Path(path, f".{name}") if name in ("args", "keywords") else path, content, None)
            for name in _WRAPPERS[wrapper]
            if (content := getattr(item, name, None)) is not None
        ]
    if issubclass(cls, _IMMUTABLE_WRAPPER_TYPES):
        is_native_ufunc = cls is np.ufunc and not item.__name__.endswith("(vectorized)")
        return [] if is_native_ufunc else [(path, x, None) for x in gc.get_referents(item)]
    if issubclass(cls, np.ndarray):
        return [*_inspect_array(path, item)]
    if cls is contextvars.ContextVar:
        guard = Guard(path, "is_same({0}.get({1}), {2})", item, MISSING, item.get(MISSING))
        with contextlib.suppress(LookupError):
            return [(path, item.get(), guard)]
        return [(path, None, guard)]
    if issubclass(cls, BaseException):
        guard = AttributeGuard(Path(path, ".args"), item, "args", item.args)
        return [(guard.path, item.args, guard), (path, vars(item), None)]
    if cls is types.CellType:
        return [(path, (guard := CellGuard(path, item)).content, guard)]
    if issubclass(cls, threading.Event):
        path = Path(path, ".is_set()", is_internal=True)
        return [(path, None, Guard(path, "{0}._flag is {1}", item, item.is_set()))]
    if cls in (bytearray, array.array):
        return [(path, None, CopyGuard(path, "bytes({0}) == bytes({1})", item, item[:]))]
    pandas = sys.modules.get("pandas")
    if pandas and issubclass(cls, pandas.DataFrame | pandas.Series):
        return [*_inspect_pandas(path, item)]
    if _get_package(cls) not in _OPAQUE_DATA_PACKAGES and all(map(_is_transparent, cls.__mro__)):
        return None
    if cls.__name__ in ("cython_function_or_method", "fused_cython_function"):
        return []
    if hasattr(cls, "__next__") or issubclass(cls, io.IOBase):
        raise UnknownStateError
    path = path._replace(is_internal=True)
    return [(path, None, _make_serialising_guard(path, item))]


def make_iterator_check(path: Path, item: Any) -> Guard | None:
    """Return a check on the index of `item`, if it is an iterator that can be rewound."""
    if type(item) not in _REWINDABLE_ITERATORS:
        return None
    return side_effects.StateCheck(path, item, lambda: [*item.__reduce__()[2:]], item.__setstate__)


def get_weak_referent(item: Any) -> Any:
    """Return the target of a weak reference or proxy, None if it is dead, and else MISSING."""
    if issubclass(type(item), weakref.ref):
        return weakref.ref.__call__(item)
    if type(item) not in weakref.ProxyTypes:
        return MISSING
    with contextlib.suppress(ReferenceError):
        return item.__getattribute__.__self__
    return None


def _get_package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _list_base_names(cls: type) -> list[str]:
    return [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]


def _is_immutable(cls: type) -> bool:
    if issubclass(cls, _IMMUTABLE_TYPES):
        return not issubclass(cls, np.void)  # which is a view of a structured array
    return not _IMMUTABLE_TYPE_NAMES.isdisjoint(_list_base_names(cls))


def _is_transparent(cls: type) -> bool:
    """Return whether `cls` adds nothing but slots to the memory layout of its base."""
    if cls in _TRANSPARENT_TYPES or cls.__base__ is None:
        return True
    slot_count = sum(type(member) is types.MemberDescriptorType for member in vars(cls).values())
    added_size = cls.__basicsize__ - cls.__base__.__basicsize__
    return added_size <= slot_count * _POINTER_SIZE


def _inspect_array(path: Path, item: Any) -> Iterator[Reference]:
    yield path, None, ArrayGuard(path, item)
    plain = np.ndarray.view(item, np.ndarray)
    if plain.dtype.hasobject and plain.dtype.kind != "T":
        yield Path(path, "[...]", is_internal=True), plain.tolist(), None
    if type(item) is not np.ndarray and hasattr(item, "_mask"):
        yield Path(path, ".mask"), item._mask, None


def _inspect_pandas(path: Path, frame: Any) -> Iterator[Reference]:
    test = "{1}.equals({0})" + (" and is_same({0}.name, {1}.name)" if frame.ndim == 1 else "")
    yield Path(path, ".attrs"), frame.attrs, CopyGuard(path, test, frame, frame.copy())
    for column in [frame] if frame.ndim == 1 else [column for _, column in frame.items()]:
        if column.dtype == object:  # `copy` shares the objects in the cells
            yield path.append_key(...), tuple(column), None


def _make_serialising_guard(path: Path, item: Any) -> Guard:
    serialise = _get_buffer_bytes if hasattr(type(item), "__buffer__") else pickle.dumps

    def get_state() -> list[Any]:
        try:
            return [serialise(item)]
        except Exception:  # an extension type may raise anything
            return []

    guard = side_effects.StateCheck(path, item, get_state)
    if not guard.before or not guard.is_valid():
        raise UnknownStateError
    return guard


def _get_buffer_bytes(item: Any) -> bytes:
    with memoryview(item) as view:
        if re.search("[&PzZO]", re.sub(":[^:]*:|Z[fdg]", "", view.format)):
            raise TypeError("the buffer holds pointers")
        return view.tobytes()
