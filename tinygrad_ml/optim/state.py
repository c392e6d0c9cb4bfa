"""Finds the state of an optimiser or a schedule, to save and to restore it.

An entry is *direct* if the path to it has only optimisers, schedules, lists, tuples and dicts, and
if it is numeric. A parameter, and whatever a module holds, belongs to the model's state.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.state import members
from tinygrad_ml.engine.state.state_dict import validate_state
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim import generators, text

type Setter = Callable[[Any], None]

_UNNAMED_VALUE = object()


class StateEntry(NamedTuple):
    """A Value, array, number, tuple of numbers, string or random generator, and its setter."""

    member: Any
    replace: Setter | None  # None if the container is read-only
    is_direct: bool = True

    def read(self) -> np.ndarray[Any, Any]:
        if isinstance(self.member, Value):
            return np.array(get_data(self.member))
        if generators.is_generator(self.member):
            return generators.encode_state(self.member)
        if text.is_text(self.member):
            return text.encode_text(self.member)
        return np.array(self.member)

    def check_decodable(self, array: np.ndarray[Any, Any]) -> None:
        """Raise ValueError if `array` encodes no value of this entry's string or enum type."""
        if text.is_text(self.member):
            text.decode_text(array, self.member)
        elif isinstance(self.member, Enum):
            type(self.member)(array.item())

    def write(self, array: np.ndarray[Any, Any]) -> None:
        member = self.member
        if isinstance(member, Value):
            member.data = array
        elif generators.is_generator(member):
            generators.restore_state(member, array)
        elif self.replace is None:
            np.copyto(member, array)
        elif text.is_text(member):
            self.replace(text.decode_text(array, member))
        elif np.array_equal(member, array) and np.asarray(member).dtype == array.dtype:
            self.replace(member)  # preserves its identity and its type
        elif isinstance(member, Enum):
            self.replace(type(member)(array.item()))
        elif isinstance(member, np.ndarray | np.generic):
            self.replace(array if isinstance(member, np.ndarray) else array[()])
        else:
            self.replace(_rebuild_tuple(member, array.tolist()) if array.ndim else array.item())


class Stateful:
    """An object whose state is in its attributes, and in any container or object among them."""

    _hyperparameter_names: tuple[str, ...] = ()  # printed, and saved even if class attributes
    _target_attribute = ""  # names the params or the optimiser, which are not this state
    _unsaved_attributes: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Copy the state and the hyperparameters.

        Returns:
            Numeric arrays by dotted name. Strings and random generators are encoded as bytes.

        Raises:
            TypeError: If a Value or an array is kept where it has no stable name, as in a set.
        """
        return {name: entry.read() for name, entry in find_entries(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state and the hyperparameters from `state`, or raise and change nothing.

        Args:
            state: Arrays by name, as from `state_dict`.

        Raises:
            ValueError: If a name is missing or unexpected, or if a shape or an encoding differs.
        """
        entries = find_entries(self)
        shapes = {name: entry.read().shape for name, entry in entries.items()}
        text_names = [name for name, entry in entries.items() if text.is_text(entry.member)]
        if isinstance(state, Mapping):
            # Release 0.1.0 stored no text, generator or indirect number. These keep their values.
            unstored = {
                name: entry.read()
                for name, entry in entries.items()
                if not entry.is_direct and not isinstance(entry.member, Value | np.ndarray)
            }
            if unstored.keys().isdisjoint(state):
                state = {**state, **unstored}
            # Nor does every file have the rate that the first schedule found, or sets of strings.
            optional = {
                name: entry.read()
                for name, entry in entries.items()
                if name.endswith(".initial_lr") or text.is_string_collection(entry.member)
            }
            state = optional | dict(state)
            # Text may have any length.
            shapes |= {name: np.shape(state[name]) for name in text_names if name in state}
        arrays = validate_state(state, shapes, type(self).__name__)
        for name, entry in entries.items():
            try:
                entry.check_decodable(arrays[name])
            except ValueError as error:
                raise ValueError(f"'{name}' is invalid, so nothing was loaded: {error}") from None
        for name, entry in entries.items():
            entry.write(arrays[name])

    def _list_entries(self) -> Iterator[tuple[str, StateEntry]]:
        """Yield each attribute that may hold state, by its name in the state dict."""
        declared = dict.fromkeys([*self._hyperparameter_names, *vars(self)])
        for name in declared | members.get_slots(self):
            if name != self._target_attribute and name not in self._unsaved_attributes:
                member, setter = getattr(self, name), partial(setattr, self, name)
                yield name.lstrip("_"), StateEntry(member, setter, name in declared)

    def __repr__(self) -> str:
        arguments = [f"{name}={getattr(self, name)!r}" for name in self._hyperparameter_names]
        return f"{type(self).__name__}({', '.join(arguments)})"


def find_entries(root: Stateful, *, require_names: bool = True) -> dict[str, StateEntry]:
    """Return each entry of the state of `root` by its dotted name.

    Args:
        root: An optimiser or a schedule.
        require_names: Whether state without a stable name raises TypeError, or is left out.
    """
    found: list[tuple[str, StateEntry]] = []
    for name, entry in _traverse(root):
        if _is_state(entry):
            found.append((name, entry))
        elif entry.member is _UNNAMED_VALUE and require_names:
            raise TypeError(
                f"'{name}' of {type(root).__name__} keeps a Value where it has no stable name, "
                "as in a set or an iterator. Keep it in a list or as a dict's value."
            )
    entries = {name: entry for name, entry in found if entry.is_direct}
    # Where names collide, as `count` and `_count` do, the last direct entry keeps the plain name.
    for name, entry in found:
        if entries.get(name) is not entry:
            while name in entries:
                name += "'"
            entries[name] = entry._replace(is_direct=False)
    return entries


def _traverse(root: Stateful) -> Iterator[tuple[str, StateEntry]]:
    """Yield what `root` holds, the direct entries first. An indirect object is yielded once."""
    visited: dict[int, Any] = {}
    unnamed: list[tuple[str, list[Any]]] = []
    queue = deque(
        [("", StateEntry(root, None), frozenset[int]())]
    )  # the set has the ancestors' ids
    while queue:
        name, entry, ancestors = queue.popleft()
        member = entry.member
        is_numeric = _is_numeric(member)
        if not is_numeric and text.is_text(member):
            yield name, entry._replace(is_direct=False)
            continue
        if isinstance(member, (Value, np.ndarray)) or not is_numeric:  # it has an identity
            if id(member) in (ancestors if entry.is_direct else visited):
                continue
            visited[id(member)] = member
        if is_numeric:
            yield name, entry
            continue
        if isinstance(member, Stateful):
            target = getattr(member, member._target_attribute, None)
            visited |= {id(x): x for x in (target if type(target) is list else [target])}
        elif members.is_opaque_type(type(member)):
            continue
        elif generators.is_generator(member):
            yield name, StateEntry(member, None, is_direct=False)
            continue
        if not isinstance(member, Stateful):
            unnamed.append((name, members.get_unnamed_members(member)))
        prefix, ancestors = f"{name}." if name else "", ancestors | {id(member)}
        children = [(prefix + key, child, ancestors) for key, child in _list_children(entry)]
        queue.extendleft(item for item in reversed(children) if item[1].is_direct)
        queue.extend(item for item in children if not item[1].is_direct)
    for name, others in unnamed:
        if any(id(value) not in visited for value in members.find_instances(others, (Value,))):
            yield name, StateEntry(_UNNAMED_VALUE, None)


def _list_children(parent: StateEntry) -> Iterator[tuple[str, StateEntry]]:
    container, is_direct = parent.member, parent.is_direct
    if isinstance(container, Stateful):
        for name, entry in container._list_entries():
            yield name, entry if is_direct else entry._replace(is_direct=False)
        return

    is_direct &= isinstance(container, dict | list | tuple)
    if isinstance(container, dict | frozendict):
        items = list(container.items())
    else:
        items = members.get_contents(container)
    set_item = _make_item_setter(parent)
    for index, (key, member) in enumerate(items):
        name = key if isinstance(key, str) else str(index)  # a parameter or an id is no name
        is_tuple_scalar = isinstance(container, tuple) and isinstance(member, Real | tuple)
        is_child_direct = is_direct and not (is_tuple_scalar and _is_numeric(member))
        is_in_place = isinstance(container, tuple) and _is_numeric_array(member)
        if set_item is None or (is_in_place and member.flags.writeable):
            yield name, StateEntry(member, None, is_child_direct)
        else:
            yield name, StateEntry(member, partial(set_item, key), is_child_direct)
    for name, member in members.get_attributes(container).items():
        yield str(name), StateEntry(member, partial(object.__setattr__, container, name), False)


def _make_item_setter(parent: StateEntry) -> Callable[[Any, Any], None] | None:
    """Return a function of `(key, member)` that updates `parent`, or None if it is read-only."""
    container, replace = parent.member, parent.replace
    if isinstance(container, dict | list | deque):
        return partial(operator.setitem, container)
    if isinstance(container, np.ndarray):
        return partial(operator.setitem, container.flat)
    if isinstance(container, FunctionType):
        cells = dict(zip(container.__code__.co_freevars, container.__closure__ or (), strict=True))
        # The other keys are default arguments, which a call cannot rebind.
        return lambda key, member: (
            setattr(cells[key], "cell_contents", member)
            if key in cells
            else _copy_into_array(members.get_captured_variables(container)[key], member)
        )
    if replace is None or not isinstance(container, tuple | frozendict):
        return None
    contents = dict(container) if isinstance(container, frozendict) else dict(enumerate(container))

    def rebuild_container(key: Any, member: Any) -> None:
        contents[key] = member
        is_tuple = isinstance(container, tuple)
        replace(
            _rebuild_tuple(container, contents.values()) if is_tuple else type(container)(contents)
        )

    return rebuild_container


def _copy_into_array(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray) and target.flags.writeable:
        np.copyto(target, source)


def _rebuild_tuple(original: Any, contents: Any) -> tuple[Any, ...]:
    return getattr(original, "_make", tuple)(contents)


def _is_state(entry: StateEntry) -> bool:
    """Return whether `entry` can change, and can be stored."""
    member = entry.member
    if isinstance(member, Value):
        return True
    if _is_numeric_array(member):
        return entry.replace is not None or member.flags.writeable
    if entry.replace is None:
        return generators.is_generator(member)
    if text.is_text(member):
        return True
    # An int of more than 64 bits, such as a seed, has no dtype.
    return entry.is_direct or np.array(member).dtype.kind in "biuf"


def _is_numeric_array(member: Any) -> bool:
    return isinstance(member, np.ndarray) and member.dtype.kind in "biuf"


def _is_numeric(member: Any) -> bool:
    if isinstance(member, Value):
        return member._op is None
    if isinstance(member, np.ndarray):
        return _is_numeric_array(member)
    if isinstance(member, tuple):
        return bool(member) and all(isinstance(entry, Real) for entry in member)
    return isinstance(member, int | float | np.integer | np.floating)
