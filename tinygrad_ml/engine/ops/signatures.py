"""Overloads that tell type checkers and editors that a Value operand gives a Value result.

The decorators change nothing at run time. Without a Value or a tracer among the operands the
result is `Any`: a float, an array, or a Value if a nested list contains one.
"""

# ruff: noqa: UP046, UP047  (jedi infers through a TypeVar, but not through a type parameter)
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

from tinygrad_ml.engine.core.types import Array, ArrayLike


class TrackedArray(Array, Protocol):
    """A Value or a tracer, but not a NumPy array."""

    _dispatch_priority: int


P = ParamSpec("P")
T = TypeVar("T", bound=TrackedArray)


class UnaryOperation(Protocol[P]):
    """A function of one operand and the parameters `P`. It can be bound as a method."""

    __name__: str

    @overload
    def __call__(self, x: T, /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, x: ArrayLike, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __get__(self, instance: T, owner: type | None = None, /) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...


class BinaryOperation(Protocol[P]):
    """A function of two operands and the parameters `P`. It can be bound as a method."""

    __name__: str

    @overload
    def __call__(self, a: T, b: ArrayLike, /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, a: ArrayLike, b: T, /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(self, a: ArrayLike, b: ArrayLike, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __get__(
        self, instance: T, owner: type | None = None, /
    ) -> Callable[Concatenate[ArrayLike, P], T]: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...


class SequenceOperation(Protocol[P]):
    """A function of an iterable of operands and the parameters `P`."""

    __name__: str

    @overload
    def __call__(self, arrays: Iterable[T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(
        self, arrays: Iterable[ArrayLike], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any: ...


def unary_operation(function: Callable[Concatenate[ArrayLike, P], Any]) -> UnaryOperation[P]:
    return cast(Any, function)


def binary_operation(
    function: Callable[Concatenate[ArrayLike, ArrayLike, P], Any],
) -> BinaryOperation[P]:
    return cast(Any, function)


def sequence_operation(
    function: Callable[Concatenate[Iterable[ArrayLike], P], Any],
) -> SequenceOperation[P]:
    return cast(Any, function)
