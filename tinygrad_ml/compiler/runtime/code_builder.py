"""Generates Python functions, so that per-call code is straight-line, with no loop or lookup."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class GuardFailure(NamedTuple):
    """The result of a generated function whose guard rejects the call. `reason` is what changed."""

    reason: str
    is_argument_mismatch: bool = False


class CodeBuilder:
    """The body of one function, and the objects that it refers to.

    >>> code, limit = CodeBuilder(), [10]
    >>> code.add_guard(f"x < {code.bind_object(limit)}[0]", GuardFailure("the size of x"))
    >>> code.add_lines("return 2 * x")
    >>> double = code.define_function("x")
    >>> double(3), double(30).reason
    (6, 'the size of x')
    """

    def __init__(self, **namespace: Any) -> None:
        self._lines: list[str] = []
        self._namespace = namespace
        namespace["__name__"] = __name__  # tells the guards that this is not the user's code
        self._names: dict[int, str] = {}

    def bind_object(self, value: object) -> str:
        """Return a global name by which the function can refer to `value`."""
        name = self._names.setdefault(id(value), f"k{len(self._names)}")
        self._namespace[name] = value
        return name

    def add_lines(self, *lines: str) -> None:
        self._lines += lines

    def add_guard(self, condition: str, failure: object) -> None:
        """Add a line that returns `failure` unless the expression `condition` is true."""
        self.add_lines(f"if not ({condition}): return {self.bind_object(failure)}")

    def define_function(self, parameters: str = "") -> Callable[..., Any]:
        exec("\n ".join([f"def generated({parameters}):", *self._lines, "pass"]), self._namespace)
        return self._namespace.pop("generated")  # avoids a reference cycle with its globals


def join_with_commas(items: Iterable[str]) -> str:
    """Format the inside of a tuple or list display, for any number of `items`."""
    return "".join([f"{item}, " for item in items])
