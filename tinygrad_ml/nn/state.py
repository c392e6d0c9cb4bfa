"""Copies a module's leaf Values into a state dict, and back.

A Value computed under `no_grad` may be an activation kept for inspection, or a buffer that
`forward` creates or replaces. The two are indistinguishable, so both are saved, and loading creates
the entry in a model that lacks it.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.state.members import get_attributes, is_opaque_type
from tinygrad_ml.engine.state.search import Member
from tinygrad_ml.engine.state.state_dict import validate_state
from tinygrad_ml.engine.value import UNRECORDED, Value


class ComputedArray(np.ndarray):
    """A state dict's entry for a Value that was computed under `no_grad` or detached."""


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` skipped."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def collect_state(module: Any) -> dict[str, np.ndarray[Any, Any]]:
    """Return a copy of the data of each Value and array buffer of `module`, by name."""
    members, state = module._find_members(), {}
    for name, leaf in _get_leaves_by_name(members).items():
        array = leaf.numpy()
        is_marked = _is_computed(leaf) and isinstance(array, np.ndarray)
        state[name] = array.view(ComputedArray) if is_marked else array
    for name, (owner, key) in _find_array_buffers(module, members).items():
        state[name] = getattr(owner, key).copy()
    return state


def prepare_load(
    module: Any, state: Mapping[str, Any], strict: bool = True
) -> Callable[[], IncompatibleKeys]:
    """Validate `state` against `module`, and return the function that loads it.

    Raises:
        ValueError: If a shape differs, or if `strict` and a name is missing or unexpected.
    """
    members = module._find_members()
    leaves = _get_leaves_by_name(members)
    owners = {f"{name}.": item for name, item, _ in members if not isinstance(item, Value)}
    owners[""] = module
    shapes = {name: leaf.shape for name, leaf in leaves.items()}
    buffers = _find_array_buffers(module, members)
    shapes |= {name: getattr(*location).shape for name, location in buffers.items()}
    created, skipped = {}, IncompatibleKeys([], [])
    if isinstance(state, Mapping):
        optional_names = _get_optional_names(members)
        provided = {leaf for name, leaf in leaves.items() if name in state}
        for name, leaf in leaves.items():
            if name not in state and (leaf in provided or name in optional_names):
                del shapes[name]
        for name, array in state.items():
            if isinstance(array, ComputedArray) and shapes.get(name) != array.shape:
                prefix = max((prefix for prefix in owners if name.startswith(prefix)), key=len)
                keys = name.removeprefix(prefix).split(".")
                if _can_insert(owners[prefix], keys):
                    shapes[name], created[name] = array.shape, (owners[prefix], keys)
        if not strict:
            skipped.missing_keys.extend(name for name in shapes if name not in state)
            skipped.unexpected_keys.extend(name for name in state if name not in shapes)
            state = {name: array for name, array in state.items() if name in shapes}
            shapes = {name: shape for name, shape in shapes.items() if name in state}
    arrays = validate_state(state, shapes, type(module).__name__)
    buffer_arrays = {
        name: arrays[name].astype(getattr(*location).dtype)
        for name, location in buffers.items()
        if name in arrays
    }

    first_names: dict[Value, str] = {}
    for name in [name for name in shapes if name not in created and name not in buffers]:
        first = first_names.setdefault(leaves[name], name)
        if first != name and not np.array_equal(arrays[first], arrays[name], equal_nan=True):
            raise ValueError(
                f"'{first}' and '{name}' are one shared weight here, but differ in the state. "
                "Load it into a model that does not share them."
            )

    def load() -> IncompatibleKeys:
        for leaf, name in first_names.items():
            leaf.data = arrays[name]
        for name, (owner, keys) in created.items():
            value = Value(arrays[name], requires_grad=False)
            value._saved = UNRECORDED
            _insert(owner, keys, value)
        for name, array in buffer_arrays.items():
            object.__setattr__(*buffers[name], array)
        return skipped

    return load


def _find_array_buffers(root: Any, members: list[Member]) -> dict[str, tuple[Any, str]]:
    """Return the module and the attribute of each persistent buffer that is a NumPy array."""
    modules = [(f"{name}.", item) for name, item, _ in members if not isinstance(item, Value)]
    return {
        prefix + key: (module, key)
        for prefix, module in [("", root), *modules]
        for key, is_persistent in module._buffer_persistence.items()
        if is_persistent and isinstance(getattr(module, key, None), np.ndarray | np.generic)
    }


def _get_leaves_by_name(members: list[Member]) -> dict[str, Value]:
    leaves: dict[str, Value] = {}
    for name, item, _ in members:
        if isinstance(item, Value) and leaves.setdefault(name, item) is not item:
            raise ValueError(
                f"two different Values are both named '{name}', so only one could be saved. "
                "Use dict keys that differ as text and contain no dot."
            )
    return leaves


def _get_optional_names(members: list[Member]) -> set[str]:
    """Return the names that a valid state may lack: computed Values and captured constants.

    A constant in a closure or a plain object is in no state from PyTorch or of format version 1.
    """
    indirect = [(name, item) for name, item, is_direct in members if not is_direct]
    module_prefixes = tuple(f"{name}." for name, item in indirect if not isinstance(item, Value))
    return {name for name, item, _ in members if isinstance(item, Value) and _is_computed(item)} | {
        name
        for name, item in indirect
        if type(item) is Value and not item.requires_grad and not name.startswith(module_prefixes)
    }


def _is_computed(leaf: Value) -> bool:
    return leaf._saved is UNRECORDED and not leaf.requires_grad


def _get_key(mapping: Mapping[Any, Any], text: str) -> Any:
    """Return the key of `mapping` that prints as `text`, or else a new int or str key."""
    return next(
        (key for key in mapping if str(key) == text), int(text) if text.isdecimal() else text
    )


def _get_entry(container: Any, key: str) -> Any:
    if isinstance(container, dict):
        return container.get(_get_key(container, key))
    if isinstance(container, list | tuple | deque):
        return container[int(key)] if int(key) < len(container) else None
    return get_attributes(container).get(key)


def _can_insert(owner: Any, keys: list[str]) -> bool:
    """Return whether the path `keys` from `owner` can be written, and ends at no parameter."""
    container = owner
    for key in keys:
        if isinstance(container, list | tuple | deque):
            is_writable = key.isdecimal()
        else:
            is_object = key.isidentifier() and (
                container is owner or not is_opaque_type(type(container))
            )
            has_attributes = hasattr(container, "__dict__") or hasattr(type(container), key)
            is_writable = isinstance(container, dict) or (is_object and has_attributes)
        if not is_writable:
            return False
        if (container := _get_entry(container, key)) is None:
            return True
    is_constant = type(container) is Value and not container.requires_grad
    return is_constant or (isinstance(container, Value) and container._op is not None)


def _insert(container: Any, keys: list[str], value: Value) -> Any:
    """Put `value` at the path `keys`. Return `container`, or its replacement if None or a tuple."""
    if not keys:
        return value
    key = keys[0]
    if container is None:
        container = [] if key.isdecimal() else {}
    entry = _insert(_get_entry(container, key), keys[1:], value)
    if isinstance(container, tuple):
        entries = _insert(list(container), [key], entry)
        return getattr(container, "_make", tuple)(entries)
    if isinstance(container, dict):
        container[_get_key(container, key)] = entry
    elif isinstance(container, list | deque):
        container.extend([None] * (int(key) + 1 - len(container)))
        container[min(int(key), len(container) - 1)] = entry  # a deque may have a smaller maxlen
    else:
        object.__setattr__(container, key, entry)
    return container
