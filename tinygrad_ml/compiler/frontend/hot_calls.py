"""Compiles a library function for one object, such as a model, once it has been called often.

Unlike `jit`, this is unasked for. So a few calls load no LLVM, whatever cannot be compiled stays
eager without a warning, and the code does not keep the object alive. Only counts decide, so every
run of a program takes the same path.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType, NoneType
from typing import Any

from tinygrad_ml.compiler.runtime.code_builder import GuardFailure
from tinygrad_ml.compiler.runtime.locks import ForkSafeLockMixin
from tinygrad_ml.engine.core.modes import mode
lazy from tinygrad_ml.compiler.frontend.specialization import Specialization

NOT_COMPILED: Any = sentinel("NOT_COMPILED")

_ATTRIBUTE = "_compiled_calls"
_MAX_SPECIALIZATIONS = 8
_MAX_SIGNATURE_COUNT = 1024

# By the object's id. Most objects never get compiled code, and are left unchanged.
_call_counts: dict[int, _CallCounts] = {}


class _CallCounts(weakref.ref[Any]):
    """The eager calls of each signature since its latest compilation, for the referent."""

    __slots__ = ("by_signature", "compilation_count", "owner_id")
    by_signature: dict[Hashable, int]
    compilation_count: int
    owner_id: int


def _discard_counts(counts: _CallCounts, table: dict[int, _CallCounts] = _call_counts) -> None:
    table.pop(counts.owner_id, None)  # a default outlives the globals at interpreter shutdown


class _CompiledCalls(ForkSafeLockMixin):
    """An object's specializations. It is an attribute, so that it is freed with the object."""

    def __init__(self, owner: object) -> None:
        super().__init__()
        self.owner = weakref.ref(owner)  # a shallow copy of the object has the same attribute
        self.entries: list[tuple[Any, Any, Specialization]] = []  # with function and method

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()  # pickles and deep copies hold no code


def run_compiled(function: Callable[..., Any], target: Any, *args: Any) -> Any:
    """Return `function(target, *args)` from compiled code, or else `NOT_COMPILED`.

    `target` is an object or its bound method. If the code raises, no Value has changed, and the
    caller's eager call reports the error.
    """
    owner, method = _split_method(target)
    calls = _get_compiled_calls(owner)
    if calls is None or not _is_top_level():
        return NOT_COMPILED
    with calls._lock:
        for compiled_function, compiled_method, specialization in calls.entries:
            if compiled_function is function and compiled_method is method:
                try:
                    result = specialization.run(args, {})
                except Exception:
                    return NOT_COMPILED
                if type(result) is not GuardFailure:
                    return result
    return NOT_COMPILED


def record_eager_call(
    function: Callable[..., Any],
    target: Any,
    args: tuple[Any, ...],
    signature: Hashable,
    get_threshold: Callable[[Any], int],
) -> None:
    """Count a call that `run_compiled` lacked. Compile it at `get_threshold(target)` calls.

    The threshold is read at a signature's first call. It doubles with each compilation beyond the
    first few, which bounds the time lost on state that keeps changing.
    """
    owner, method = _split_method(target)
    if not _is_top_level() or (counts := _get_call_counts(owner)) is None:
        return
    key, remaining_counts = (function, id(method), signature), counts.by_signature
    if (remaining_count := remaining_counts.get(key)) is None:
        if len(remaining_counts) >= _MAX_SIGNATURE_COUNT:
            remaining_counts.clear()
        remaining_count = get_threshold(target) << max(0, counts.compilation_count - 3)
    remaining_counts[key] = remaining_count - 1
    if remaining_count == 1:  # after a failure the count goes negative, so it is never retried
        counts.compilation_count += 1
        if _compile_call(function, owner, method, args):
            remaining_counts.pop(key, None)


def _split_method(target: Any) -> tuple[Any, Any]:
    """Return a bound method's object and function, or else `target` and None."""
    return (target.__self__, target.__func__) if type(target) is MethodType else (target, None)


def _is_top_level() -> bool:
    """Return whether this thread is neither traced, observed nor differentiated."""
    return mode.trace is mode.observer is mode.variables is mode.module_call_hook is None


def _get_compiled_calls(owner: Any) -> _CompiledCalls | None:
    if id(owner) not in _call_counts:
        return None
    calls = owner.__dict__.get(_ATTRIBUTE)
    return calls if calls is not None and calls.owner() is owner else None


def _get_call_counts(owner: Any) -> _CallCounts | None:
    """Return None for an object that has no weak references or no attributes."""
    if (counts := _call_counts.get(id(owner))) is None:
        if not type(owner).__weakrefoffset__ or type(getattr(owner, "__dict__", None)) is not dict:
            return None
        counts = _CallCounts(owner, _discard_counts)
        counts.by_signature, counts.compilation_count, counts.owner_id = {}, 0, id(owner)
        _call_counts[id(owner)] = counts
    return counts


def _compile_call(
    function: Callable[..., Any], owner: Any, method: Any, args: tuple[Any, ...]
) -> bool:
    """Add a specialization to those of `owner`, or return False."""
    if (calls := _get_compiled_calls(owner)) is None:  # before the guards record the attributes
        calls = vars(owner)[_ATTRIBUTE] = _CompiledCalls(owner)
    call = partial(_call_with_target, function, calls.owner, method)
    try:
        specialization = Specialization(call, args, {}, is_implicit=True)
    except Exception:  # the eager call has succeeded, so the error is one of tracing
        return False
    if specialization.reuse_error:
        return specialization.reuse_error.is_transient
    with calls._lock:
        calls.entries = [(function, method, specialization), *calls.entries][:_MAX_SPECIALIZATIONS]
    return True


def _call_with_target(
    function: Callable[..., Any], reference: weakref.ref[Any], method: Any, *args: Any
) -> Any:
    return function(reference() if method is None else MethodType(method, reference()), *args)
