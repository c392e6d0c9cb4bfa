"""Lists and dicts of modules or parameters, that are modules themselves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.nn.module import Module, Parameter


class _ListModule(Module, MutableSequence[Any]):
    _validate_entry: Callable[[Any], Any]

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        self._entries = [
            self._validate_entry(module) for module in (() if modules is None else modules)
        ]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __getitem__(self, index: int | slice) -> Any:
        entries = self._entries[index]
        return self._create_list(entries) if isinstance(index, slice) else entries

    def __setitem__(self, index: int | slice, entry: Any) -> None:
        if isinstance(index, slice):
            self._entries[index] = [self._validate_entry(module) for module in entry]
        else:
            self._entries[index] = self._validate_entry(entry)

    def __delitem__(self, index: int | slice) -> None:
        del self._entries[index]

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._create_list([*self, *other])

    def insert(self, index: int, value: Any) -> None:
        """Insert an entry.

        Args:
            index: The index that it gets.
            value: The entry.
        """
        self._entries.insert(index, self._validate_entry(value))

    def add_module(self, name: str, module: Module | None) -> None:
        """Append an entry.

        Args:
            name: The index that it gets, as a str.
            module: The entry.

        Raises:
            KeyError: If `name` is anything else.
        """
        if name != str(len(self)):
            raise KeyError(f"entries are named by index, so {name=} needs a ModuleDict")
        self.append(module)

    def _create_list(self, entries: Any) -> Any:
        return (ParameterList if isinstance(self, ParameterList) else ModuleList)(entries)

    def _list_members(self) -> Iterable[tuple[Any, Any]]:
        others = [pair for pair in super()._list_members() if pair[0] != "_entries"]
        return [*enumerate(self._entries), *others]


class _DictModule(Module, MutableMapping[str, Any]):
    _entry_type: type = Module  # an attribute of this type becomes an entry
    _validate_entry: Callable[[Any], Any]

    # By identity, like every module, and unlike a Mapping.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        self._entries: dict[str, Any] = {}
        self.update(() if modules is None else modules)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, module: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"a {type(self).__name__}'s key must be a str, but is {key!r}")
        if not key or "." in key or (key not in self._entries and hasattr(self, key)):
            raise KeyError(f"the key {key!r} is empty, contains a dot or is an attribute already")
        self._entries[key] = self._validate_entry(module)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __getattr__(self, name: str) -> Any:
        if name != "_entries" and name in self._entries:  # `_entries` is absent during unpickling
            return self._entries[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or key {name!r}")

    def __setattr__(self, name: str, content: Any) -> None:
        if isinstance(content, self._entry_type) or name in getattr(self, "_entries", ()):
            self[name] = content
        else:
            super().__setattr__(name, content)

    def _list_members(self) -> Iterable[tuple[Any, Any]]:
        others = [pair for pair in super()._list_members() if pair[0] != "_entries"]
        return [*self._entries.items(), *others]


def _validate_module(entry: Any) -> Any:
    """Return `entry` if it is a module, a wrapper of one as from `tg.jit`, or None."""
    if entry is not None and not isinstance(getattr(entry, "__wrapped__", entry), Module):
        raise TypeError(
            f"an entry must be a module, but is {entry!r:.60}. "
            "Keep other objects in a plain list or dict."
        )
    return entry


def _convert_to_parameter(entry: Any) -> Parameter | None:
    return entry if entry is None or isinstance(entry, Parameter) else Parameter(get_data(entry))


class ModuleList(_ListModule):
    """A list of modules, whose parameters are named by index, as in "0.weight".

    Args:
        modules: The initial entries.

    Raises:
        TypeError: If an entry is not a module.
    """

    _validate_entry = staticmethod(_validate_module)


class ModuleDict(_DictModule):
    """A dict of modules, whose parameters are named by key. Its entries are attributes too.

    Args:
        modules: The initial entries, as a mapping or as pairs.

    Raises:
        TypeError: If a key is not a str, or an entry is not a module.
        KeyError: If a key is empty, contains a dot or is the name of a method.
    """

    _validate_entry = staticmethod(_validate_module)


class ParameterList(_ListModule):
    """A list of parameters, which are named by index.

    Args:
        values: The initial entries. Any but a `Parameter` is copied into a new one.
    """

    _validate_entry = staticmethod(_convert_to_parameter)

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__(values)


class ParameterDict(_DictModule):
    """A dict of parameters, which are named by key. Its entries are attributes too.

    Args:
        parameters: The initial entries. Any but a `Parameter` is copied into a new one.
    """

    _validate_entry = staticmethod(_convert_to_parameter)
    _entry_type = Parameter

    def __init__(
        self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        super().__init__(parameters)
