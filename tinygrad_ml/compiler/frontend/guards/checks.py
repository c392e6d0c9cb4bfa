"""Guard classes: each records one piece of Python state, and can test and restore it.

A guard's test is a Python expression, so that all tests can be compiled into one flat function.
"""

import functools
import keyword
import operator
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import LazyImportType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder, join_with_commas

MISSING: Any = sentinel("MISSING")
SCALAR_TYPES = (int, float, complex, str, bytes, np.number, np.bool_)  # compared by value
MAPPING_TYPES = (OrderedDict, dict, frozendict)
CONTAINER_TYPES = (*MAPPING_TYPES, list, tuple, set, frozenset, deque)
_EXACT_EQUALITY_TYPES = {int, str, bytes}
_BYTES_PER_COMPARED_ENTRY = 500  # comparing one object takes as long as comparing these
_MAX_UNROLLED_LENGTH = 16  # up to this length, one test per entry is faster than a loop


class Path(NamedTuple):
    """How an object was reached: a variable's name, then steps such as '.layers' and '[1]'."""

    parent: Path | None
    step: str
    kind: str = ""  # the kind of variable, such as "global", if this is the first step
    is_internal: bool = False  # this step enters a library's private state, which may be a cache
    is_trusted: bool = False  # the step is a global of this package

    def iterate_prefixes(self) -> Iterator[Path]:
        path: Path | None = self
        while path is not None:
            yield path
            path = path.parent

    def iterate_steps(self) -> Iterator[str]:
        return (path.step for path in self.iterate_prefixes())

    def list_names(self) -> list[str]:
        """Return the names of the variable and the attributes in the path, innermost first."""
        return [
            name
            for step in self.iterate_steps()
            for name in step.split(".")[::-1]
            if name.isidentifier()
        ]

    def append_key(self, key: object) -> Path:
        return Path(self, f"[{key!r}]" if type(key) in _EXACT_EQUALITY_TYPES else "[...]")

    def __str__(self) -> str:
        return (
            f"the {self.kind} `{self.step}`"
            if self.kind
            else "".join([*self.iterate_steps()][::-1])
        )


def is_same(a: Any, b: Any) -> bool:
    """Return whether `a` is `b`, or a number or string of the same type and value."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in _EXACT_EQUALITY_TYPES:
        return bool(a == b)
    # `repr` distinguishes -0.0 from 0.0, and makes NaN equal to NaN.
    return (type(a) in (float, complex) and repr(a) == repr(b)) or (
        issubclass(type(a), np.generic) and a.dtype == b.dtype and a.tobytes() == b.tobytes()
    )


def get_container_base(container: Any) -> Any:
    """Return the built-in class whose methods read `container` without running subclass code."""
    return next(base for base in CONTAINER_TYPES if issubclass(type(container), base))


def list_entries(container: Any, base: Any) -> list[Any]:
    """Return the entries of `container`; for a mapping, its keys and then its values."""
    if base in MAPPING_TYPES:
        return [*base.keys(container), *base.values(container)]
    return [*base.__iter__(container)]


def iterate_leaves(nested: Any) -> Iterator[Any]:
    """Yield the leaves of nested containers, and None for each empty container."""
    pending, seen = [nested], set()
    while pending:
        item = pending.pop()
        if not issubclass(type(item), CONTAINER_TYPES):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            pending += list_entries(item, get_container_base(item)) or [None]


def has_same_entries(container: Any, base: Any, entries: list[Any]) -> bool:
    current = container if type(container) is list else list_entries(container, base)
    return len(current) == len(entries) and (
        all(map(operator.is_, current, entries, strict=True))
        or all(map(is_same, current, entries, strict=True))
    )


class Guard:
    """A condition on Python state. `test` is an expression; {0}, {1}... are `operands`."""

    is_silent = False  # if true, a failure causes a retrace but is not reported as a change

    def __init__(self, path: Path, test: str, *operands: Any) -> None:
        self.path, self.test, self.operands = path, test, operands

    def is_valid(self) -> bool:
        return _compile_test(self.test, len(self.operands))(*self.operands)

    def estimate_compared_bytes(self) -> int:
        """Return the size of the recorded data: an array's bytes, a pickle or a list of entries."""
        byte_counts: dict[type, int] = {bytes: 1, list: _BYTES_PER_COMPARED_ENTRY}
        return sum(
            len(x) * byte_counts[type(x)] for x in self.operands[1:] if type(x) in byte_counts
        )

    def get_changed_path(self) -> Path:
        return self.path

    def describe(self) -> str:
        return str(self.get_changed_path())

    def restore(self) -> None:
        """Restore the recorded state, where that is possible."""

    @property
    def is_internal(self) -> bool:
        """Whether the state belongs to a library, which may change it to cache a result."""
        return any(prefix.is_internal for prefix in self.path.iterate_prefixes())

    def get_subject(self) -> Any:
        """Return the object whose mutation invalidates this guard."""
        return self.operands[0] if self.operands else None

    def get_current_content(self) -> Any:
        """Return what the guarded variable or container holds."""

    def weaken_operands(self, object_ids: set[int]) -> None:
        """Refer weakly to the operands in `object_ids`, so that the guard does not retain them."""
        operands = [*self.operands]
        for index, operand in enumerate(operands):
            if id(operand) in object_ids:
                operands[index] = weakref.ref(operand)
                self.test = self.test.replace(f"{{{index}}}", f"{{{index}}}()")
        self.operands = tuple(operands)


def _format_identity_test(expression: str, operand_index: int, expected: Any) -> str:
    """Return a test that `expression` equals `expected`, the operand at `operand_index`."""
    if expected is None or type(expected) is bool:
        return f"{expression} is {expected}"
    if issubclass(type(expected), (*SCALAR_TYPES, np.generic)):
        return (
            f"({expression} is {{{operand_index}}} or is_same({expression}, {{{operand_index}}}))"
        )
    return f"{expression} is {{{operand_index}}}"


def is_identifier(name: object) -> bool:
    return (
        type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    )


class AttributeGuard(Guard):
    """An attribute that can be read without running the user's code."""

    def __init__(self, path: Path, owner: Any, name: str, expected: Any) -> None:
        test = f"not hasattr({{0}}, {name!r})"
        if expected is not MISSING:
            test = _format_identity_test(f"{{0}}.{name}", 1, expected)
        super().__init__(path, test, owner, expected)
        self.name = name

    def get_current_content(self) -> Any:
        return getattr(self.operands[0], self.name, None)

    def restore(self) -> None:
        owner, expected = self.operands
        # Bypass any user-defined __setattr__.
        base = next(c for c in type(owner).__mro__ if is_slot_wrapper(vars(c).get("__setattr__")))
        with suppress(AttributeError):
            if expected is MISSING:
                vars(base)["__delattr__"](owner, self.name)
            else:
                vars(base)["__setattr__"](owner, self.name, expected)


def is_slot_wrapper(method: Any) -> bool:
    return type(method) is type(object.__setattr__)


class NamespaceGuard(Guard):
    """One name in a namespace: a module's globals, or the dictionary of an instance or a class."""

    def __init__(self, path: Path, namespace: Any, name: str, owner: type | None = None) -> None:
        expected = namespace.get(name, MISSING)
        test = (
            "{1} not in {0}"
            if expected is MISSING
            else _format_identity_test("{0}[{1}]", 2, expected)
        )
        if type(expected) is LazyImportType:  # a test that named it would resolve it
            test, expected = "type({0}[{1}]) is {2}", LazyImportType
        super().__init__(path, test, namespace, name, expected)
        self.is_silent = test.startswith("type(")
        self.owner = owner  # a class's dictionary can be changed only through the class

    def get_current_content(self) -> Any:
        return self.operands[0].get(self.operands[1])

    def restore(self) -> None:
        namespace, name, expected = self.operands
        set_binding(namespace, name, expected, self.owner)


def set_binding(namespace: Any, name: str, content: Any, owner: type | None) -> None:
    if owner is not None and content is MISSING:
        type.__delattr__(owner, name)
    elif owner is not None:
        type.__setattr__(owner, name, content)
    elif content is MISSING:
        del namespace[name]
    else:
        namespace[name] = content


class CellGuard(Guard):
    """A variable of an enclosing function."""

    def __init__(self, path: Path, cell: Any) -> None:
        self.content = get_cell_content(cell)
        expression = "get_cell_content({0})" if self.content is MISSING else "{0}.cell_contents"
        super().__init__(
            path, _format_identity_test(expression, 1, self.content), cell, self.content
        )

    def get_current_content(self) -> Any:
        return get_cell_content(self.operands[0])

    def restore(self) -> None:
        if self.content is MISSING:
            del self.operands[0].cell_contents
        else:
            self.operands[0].cell_contents = self.content


def get_cell_content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class ContainerGuard(Guard):
    """The length and the entries, in order, of a list, dict, set or deque."""

    def __init__(self, path: Path, container: Any) -> None:
        self.base = get_container_base(container)
        self.entries = entries = list_entries(container, self.base)
        self.keys = keys = entries[: len(entries) // 2] if self.base in MAPPING_TYPES else []
        is_short = len(entries) - len(keys) <= _MAX_UNROLLED_LENGTH
        if is_short and type(container) is list:
            tests = [
                _format_identity_test(f"{{0}}[{index}]", index + 1, entry)
                for index, entry in enumerate(entries)
            ]
            test = " and ".join([f"len({{0}}) == {len(entries)}", *tests])
            super().__init__(path, test, container, *entries)
        elif is_short and type(container) is dict and all(type(key) is str for key in keys):
            first = len(keys) + 2
            expressions = [f"{{0}}[{{{index + 2}}}]" for index in range(len(keys))]
            tests = [
                _format_identity_test(expression, first + index, entries[len(keys) + index])
                for index, expression in enumerate(expressions)
            ]
            super().__init__(
                path, " and ".join(["[*{0}] == {1}", *tests]), container, keys, *entries
            )
        else:
            super().__init__(path, "has_same_entries({0}, {1}, {2})", container, self.base, entries)

    def get_current_content(self) -> Any:
        return self.operands[0]

    def get_changed_path(self) -> Path:
        if type(self.operands[0]) is weakref.ref:
            return self.path
        current = list_entries(self.operands[0], self.base)
        if len(current) == len(self.entries) and self.base is not set:
            changed = next(
                (
                    index
                    for index, pair in enumerate(zip(current, self.entries, strict=True))
                    if not is_same(*pair)
                ),
                -1,
            )
            if changed >= len(self.keys):
                return self.path.append_key(
                    self.keys[changed - len(self.keys)] if self.keys else changed
                )
        return self.path

    def restore(self) -> None:
        container, base = self.operands[0], self.base
        base.clear(container)
        if base in MAPPING_TYPES:
            for key, entry in zip(self.keys, self.entries[len(self.keys) :], strict=True):
                base.__setitem__(container, key, entry)
        else:
            (set.update if base is set else base.extend)(container, self.entries)


class ArrayGuard(Guard):
    """The shape, dtype and contents of a NumPy array."""

    def __init__(self, path: Path, array: np.ndarray[Any, Any]) -> None:
        self.array = array = (
            array if type(array) is np.ndarray else np.ndarray.view(array, np.ndarray)
        )
        self.shape = array.shape
        # Holding the elements prevents the reuse of their addresses.
        self.objects = array.copy() if array.dtype.hasobject else None
        test = "{0}.shape == {1} and {0}.dtype == {2} and "
        # `startswith` compares with the array's own memory, where `tobytes` would copy it.
        self.rows = array.T if array.flags.f_contiguous and array.ndim > 1 else array
        is_dense = self.rows.flags.c_contiguous and array.dtype.kind in "biufc"
        test += "{4}.startswith({3})" if is_dense else "{3}.tobytes() == {4}"
        super().__init__(
            path, test, array, array.shape, array.dtype, self.rows, self.rows.tobytes()
        )

    def restore(self) -> None:
        _, shape, dtype, rows, expected_bytes = self.operands
        if self.array.flags.writeable and (self.array.shape, self.array.dtype) == (shape, dtype):
            if self.objects is None:
                rows[...] = np.frombuffer(expected_bytes, dtype).reshape(rows.shape)
            else:
                self.array[...] = self.objects


class CopyGuard(Guard):
    """A data frame or a buffer, compared with a copy by `test`."""

    def estimate_compared_bytes(self) -> int:
        return sys.getsizeof(self.operands[1])

    def restore(self) -> None:
        original, copy = self.operands[:2]
        with suppress(ValueError, TypeError):
            original[:] = copy


def compile_guards(guards: list[Guard]) -> Callable[[], bool]:
    """Return one flat function that tests every guard."""
    builder = CodeBuilder(**_HELPERS)
    tests = [guard.test.format(*map(builder.bind_object, guard.operands)) for guard in guards]
    return _define_test_function(builder, tests, "")


@functools.lru_cache(maxsize=1024)
def _compile_test(test: str, count: int) -> Callable[..., bool]:
    """Return `test` as a function of its operands."""
    parameters = [f"v{index}" for index in range(count)]
    return _define_test_function(
        CodeBuilder(**_HELPERS), [test.format(*parameters)], join_with_commas(parameters)
    )


def _define_test_function(
    builder: CodeBuilder, tests: list[str], parameters: str
) -> Callable[..., bool]:
    builder.add_lines(
        "try:", *[f" if not ({test}): return False" for test in tests], " return True"
    )
    builder.add_lines("except (AttributeError, LookupError, ValueError, TypeError, BufferError):")
    builder.add_lines(" return False")  # guarded state was deleted or reshaped
    return builder.define_function(parameters)


_HELPERS = {
    "is_same": is_same,
    "has_same_entries": has_same_entries,
    "get_cell_content": get_cell_content,
}
