"""Stores text as a uint8 vector of variable length.

Text is a string, a bytes object, an enum member, or a set or an array of strings.
"""

import json
from enum import Enum, Flag
from typing import Any

import numpy as np


def is_text(member: object) -> bool:
    """Return whether `member` is stored as text. An `IntEnum` is stored as a number instead."""
    if isinstance(member, str | bytes | Enum):
        return not isinstance(member, int | float)
    return is_string_collection(member)


def is_string_collection(member: Any) -> bool:
    """Return whether `member` is a set or an array of strings. Numbers in a set may be ids."""
    if type(member) is np.ndarray:
        return member.dtype.kind in "SUT"
    return type(member) in (set, frozenset) and all(isinstance(item, str) for item in member)


def encode_text(member: Any) -> np.ndarray[Any, Any]:
    """Return `member` as UTF-8. An enum member is stored by name, and a flag by value."""
    if isinstance(member, np.ndarray):
        strings = np.strings.decode(member, "latin-1") if member.dtype.kind == "S" else member
        member = json.dumps({"shape": member.shape, "strings": strings.ravel().tolist()})
    elif isinstance(member, set | frozenset):
        member = json.dumps({"shape": [len(member)], "strings": sorted(member)})
    if isinstance(member, Enum):
        member = str(member.value) if isinstance(member, Flag) else member.name
    if isinstance(member, str):
        member = member.encode(errors="surrogatepass")
    return np.frombuffer(member, np.uint8).copy()


def decode_text(encoded: np.ndarray[Any, Any], current: Any) -> Any:
    """Invert `encode_text`, for an entry whose value is `current`.

    Raises:
        ValueError: If `encoded` is not a valid encoding for the type of `current`.
    """
    content = encoded.astype(np.uint8).tobytes()
    if encoded.ndim != 1 or not np.array_equal(encoded, list(content)):
        raise ValueError("it is not a vector of bytes")
    if content == encode_text(current).tobytes():
        return current  # preserves its identity and its type
    if is_string_collection(current):
        return _decode_collection(content, current)
    if isinstance(current, bytes) and not isinstance(current, Enum):
        return content
    text = content.decode(errors="surrogatepass")
    if not isinstance(current, Enum):
        return text
    if isinstance(current, Flag):
        return type(current)(int(text))
    if text not in type(current).__members__:
        raise ValueError(f"{type(current).__name__} has no member {text!r}")
    return type(current)[text]


def _decode_collection(content: bytes, current: Any) -> Any:
    match json.loads(content):
        case {"shape": [*shape], "strings": [*strings]} if all(type(x) is str for x in strings):
            if not isinstance(current, np.ndarray):
                return type(current)(strings)
            if current.dtype.kind == "S":
                strings = [string.encode("latin-1") for string in strings]
            array = np.array(
                strings, current.dtype if current.dtype.kind == "T" else current.dtype.kind
            )
            # A wider item size is kept, so that longer strings can still be assigned.
            return array.astype(np.result_type(array, current)).reshape(shape)
    raise ValueError("it is not a collection of strings")
