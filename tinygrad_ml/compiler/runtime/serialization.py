"""Converts the compiler's data classes to JSON and back, whatever their fields.

Decoding builds only containers, arrays and this package's IR classes, and calls no constructor of
the latter. What the encoder does not know raises, so nothing is dropped or approximated.
"""

import dataclasses
import hashlib
import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.primitives import is_built_in

_IR_PACKAGES = ("tinygrad_ml.compiler.", "tinygrad_ml.engine.tracing.")
_JSON_TYPES = frozenset({int, str, bool, type(None)})
_COLLECTIONS = frozendict(tuple=tuple, list=list, set=set, frozenset=frozenset)

# A graph's array contents, primitives and exception classes, by description. None is written out.
type References = dict[str, Any]


class UnsupportedObjectError(Exception):
    """The data holds an object that has no encoding, such as a user's function."""


def describe(data: Any) -> tuple[str, References]:
    """Return text that differs for data that differs in any way, and what it refers to."""
    encoder = _Encoder({}, adds_references=True)
    return encoder.dump(data), encoder.references


def serialize(data: Any, references: References) -> bytes:
    """Encode `data`, preserving the identity of data class instances."""
    return _Encoder(references, adds_references=False).dump(data).encode()


def deserialize(content: bytes, references: References) -> Any:
    """Invert `serialize`."""
    return _Decoder(references).decode(json.loads(content))


class _Encoder:
    """Maps an object to a JSON scalar, or to a list of a tag and the encoded parts."""

    def __init__(self, references: References, adds_references: bool) -> None:
        self.references, self._adds_references = references, adds_references
        self._instance_indices: dict[int, int] = {}

    def dump(self, data: Any) -> str:
        try:
            return json.dumps(self._encode(data), separators=(",", ":"), check_circular=False)
        except RecursionError:
            raise UnsupportedObjectError("the data is cyclic, or nested too deeply") from None

    def _encode(self, item: Any) -> Any:
        cls: Any = type(item)
        if cls in _JSON_TYPES:
            return item
        if cls is tuple or cls is list or cls is set or cls is frozenset:
            return self._encode_parts(cls.__name__, item)
        if (index := self._instance_indices.get(id(item))) is not None:
            return ["instance", index]
        if isinstance(item, np.dtype) and item.kind in "biuf":
            return ["dtype", item.char if item.isnative else item.str]
        if (layout := _get_record_layout(cls)) is not None:
            return self._encode_record(item, *layout)
        return self._encode_other(item)

    def _encode_parts(self, tag: str, parts: Any) -> list[Any]:
        return [tag, *[part if type(part) in _JSON_TYPES else self._encode(part) for part in parts]]

    def _encode_record(self, item: Any, tag: str, names: tuple[str, ...]) -> list[Any]:
        if isinstance(item, tuple):
            return self._encode_parts(tag, item)
        for name in getattr(item, "__dict__", {}).keys() - names:
            if not isinstance(getattr(type(item), name, None), cached_property):
                raise UnsupportedObjectError(f"{tag} has an attribute {name} that is not a field")
        encoded = self._encode_parts(tag, [getattr(item, name) for name in names])
        self._instance_indices[id(item)] = len(self._instance_indices)
        return encoded

    def _encode_other(self, item: Any) -> list[Any]:
        cls = type(item)
        if cls is dict:
            return self._encode_parts("dict", [part for pair in item.items() for part in pair])
        if cls is slice:
            return self._encode_parts("slice", (item.start, item.stop, item.step))
        if cls is float:
            return ["float", item.hex()]
        if cls is bytes:
            return ["bytes", b64encode(item).decode()]
        if (cls is np.ndarray or issubclass(cls, np.generic)) and item.dtype.kind in "biuf":
            tag = "array" if cls is np.ndarray else "scalar"
            return [tag, self._encode_content(item), *map(self._encode, (item.dtype, item.shape))]
        is_exception_class = cls is type and issubclass(item, BaseException)
        if is_exception_class or (cls is Primitive and is_built_in(item)):
            name = _get_qualified_name(item) if is_exception_class else f"primitive {item.name}"
            if name.startswith(_IR_PACKAGES):
                return ["exception", name]
            if self._adds_references:
                self.references.setdefault(name, item)
            if self.references.get(name) is item:
                return ["reference", name]
        raise UnsupportedObjectError(f"cannot encode an object of type {cls.__name__}")

    def _encode_content(self, array: Any) -> list[Any]:
        if array.ndim:
            array = np.ascontiguousarray(array)
            digest = hashlib.sha256(array).hexdigest()
            if self._adds_references:
                self.references[digest] = array
            if digest in self.references:
                return ["reference", digest]
        return self._encode(array.tobytes())


class _Decoder:
    def __init__(self, references: References) -> None:
        self._instances: list[Any] = []
        self._constructors: dict[str, Callable[..., Any]] = {
            "instance": self._instances.__getitem__,
            "reference": references.__getitem__,
            "exception": _find_class,
            "dtype": np.dtype,
            "dict": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
            "slice": slice,
            "float": float.fromhex,
            "bytes": b64decode,
            "array": _make_array,
            "scalar": lambda *parts: _make_array(*parts)[()],
        }

    def decode(self, encoded: list[Any]) -> Any:
        tag, *parts = [self.decode(part) if type(part) is list else part for part in encoded]
        if collection := _COLLECTIONS.get(tag):
            return collection(parts)
        if constructor := self._constructors.get(tag):
            return constructor(*parts)
        cls = _find_class(tag)
        if (layout := _get_record_layout(cls)) is None:
            raise UnsupportedObjectError(f"{tag} is not a record of the compiler")
        if issubclass(cls, tuple):
            return tuple.__new__(cls, parts)
        instance: Any = object.__new__(cls)
        for name, part in zip(layout[1], parts, strict=True):
            object.__setattr__(instance, name, part)
        self._instances.append(instance)
        return instance


def _make_array(content: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    return np.frombuffer(content, dtype).reshape(shape)


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@cache
def _find_class(qualified_name: str) -> type:
    if not qualified_name.startswith(_IR_PACKAGES):
        raise UnsupportedObjectError(f"{qualified_name} is not a class of the compiler")
    module_name, name = qualified_name.split(":")
    return getattr(sys.modules[module_name], name)


@cache
def _get_record_layout(cls: type) -> tuple[str, tuple[str, ...]] | None:
    """Return the tag and the field names of a data class or named tuple of the IR, or else None."""
    tag = _get_qualified_name(cls)
    if not tag.startswith(_IR_PACKAGES):
        return None
    if dataclasses.is_dataclass(cls):
        return tag, tuple([field.name for field in dataclasses.fields(cls)])
    return (tag, ()) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None
