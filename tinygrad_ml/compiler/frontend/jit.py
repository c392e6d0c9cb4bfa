"""`tg.jit`: caches a function's specializations, and dispatches each call to a valid one."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import MethodType
from typing import Any, Concatenate, Self, overload
from weakref import WeakValueDictionary

from tinygrad_ml.compiler.frontend.arguments import Signature, describe_signature
from tinygrad_ml.compiler.frontend.budget import MAX_COMPILED_SIGNATURE_COUNT, CompileBudget
from tinygrad_ml.compiler.frontend.deferred_calls import run_deferred_call
from tinygrad_ml.compiler.frontend.specialization import STATE_GUARD_FAILURE, Specialization
from tinygrad_ml.compiler.runtime.code_builder import GuardFailure
from tinygrad_ml.compiler.runtime.locks import ForkSafeLockMixin
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.tracing.errors import UnguardableError
from tinygrad_ml.engine.utils.location import is_user_file
from tinygrad_ml.pickling import StablePickle

_RETRACES_BEFORE_WARNING = 8
_MAX_TRANSIENT_FAILURES = 3
_MAX_SPECIALIZATIONS_PER_SIGNATURE = 4  # enough to switch between modes without compiling again


class CompiledFunction[**P, R](ForkSafeLockMixin, StablePickle):
    """The result of `jit`: a callable with the parameters and the result of `function`.

    Args:
        function: The function, method or module to compile.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__()
        update_wrapper(self, function, updated=())
        self._function = function
        self._specializations: list[Specialization] = []  # most recently used first
        self._budget = CompileBudget()
        self._call_count = 0  # since the budget was last updated
        self._static_keys: tuple[Any, ...] = ()  # of the latest call that missed the cache
        self._retrace_count = 0
        self._transient_failure_count = 0
        self._fallback_reason: str | None = None  # once set, a cache miss runs eagerly
        self._instances: WeakValueDictionary[int, Any] | None = None  # a method's traced instances

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        is_top_level = mode.use_fast_path or (mode.trace is None and mode.observer is None)
        if not is_top_level or mode.variables is not None:  # traced, observed or differentiated
            return self._function(*args, **kwargs)
        with self._lock:
            self._call_count += 1
            failures: tuple[GuardFailure, ...] = ()
            for specialization in self._specializations:
                result = specialization.run(args, kwargs)
                if type(result) is not GuardFailure:
                    if failures:
                        self._specializations.insert(0, self._specializations.pop(len(failures)))
                    return result
                failures += (result,)
            if self._fallback_reason is None:
                result = self._compile_and_run(args, kwargs, failures)
                if type(result) is not GuardFailure:
                    return result
        return self._function(*args, **kwargs)

    def _compile_and_run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], failures: tuple[GuardFailure, ...]
    ) -> Any:
        """Return the result, or a `GuardFailure` if the call has to run eagerly."""
        rejected = [*zip(self._specializations, failures, strict=True)]
        same_signature = [
            (specialization, failure)
            for specialization, failure in rejected
            if not failure.is_argument_mismatch
        ]
        is_new_instance = self._register_instance(args)
        signature = describe_signature(args, kwargs)
        # New shapes need no warning, because the budget bounds their cost.
        has_changed = same_signature or signature.static_keys != self._static_keys
        self._static_keys = signature.static_keys
        if rejected and has_changed and not is_new_instance:
            self._count_retrace(*(same_signature or rejected)[0])
        evicts = len(rejected) == MAX_COMPILED_SIGNATURE_COUNT
        may_defer = not same_signature or self._budget.has_deferred
        sibling = self._find_sibling(signature) if may_defer else None
        if sibling and not self._request_compilation(signature, evicts):
            return run_deferred_call(self._function, args, kwargs, sibling.compiled)
        try:
            new = Specialization(self._function, args, kwargs)
        except UnguardableError as error:
            self._handle_unguardable(error)
            return STATE_GUARD_FAILURE
        if new.reuse_error:
            self._handle_unguardable(new.reuse_error)
        else:
            self._transient_failure_count = 0
            self._budget.record_compilation(new.cost)
            evicted = [
                specialization
                for specialization, _ in same_signature[_MAX_SPECIALIZATIONS_PER_SIGNATURE - 1 :]
            ]
            kept = [
                specialization
                for specialization in self._specializations
                if specialization not in evicted
            ]
            self._specializations = [new, *kept][:MAX_COMPILED_SIGNATURE_COUNT]
        return new.run(args, kwargs, True)

    def _find_sibling(self, signature: Signature) -> Specialization | None:
        """Return code for the same objects and Python state, which writes the same Values."""
        for specialization in self._specializations:
            has_same_objects = specialization.signature.object_keys == signature.object_keys
            if has_same_objects and specialization.compiled.snapshot.is_valid():
                return specialization
        return None

    def _request_compilation(self, signature: Signature, evicts: bool) -> bool:
        self._budget.record_calls(self._call_count - 1)
        self._call_count = 0
        return self._budget.request_compilation(signature, signature.input_size, evicts)

    def _handle_unguardable(self, error: UnguardableError) -> None:
        self._transient_failure_count += 1
        if not error.is_transient or self._transient_failure_count >= _MAX_TRANSIENT_FAILURES:
            self._fallback_reason = str(error)
            warnings.warn(
                f"{self._get_name()} runs eagerly, which is slower, because it {error}",
                stacklevel=_get_user_stack_level(),
            )

    def _get_name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def _register_instance(self, args: tuple[Any, ...]) -> bool:
        """Return whether this is a method's first trace for `args[0]`, which is not a retrace."""
        if self._instances is not None and args and id(args[0]) not in self._instances:
            with suppress(TypeError):  # not every object supports weak references
                self._instances[id(args[0])] = args[0]
                return True
        return False

    def _count_retrace(self, specialization: Specialization, failure: GuardFailure) -> None:
        self._retrace_count += 1
        if self._retrace_count == _RETRACES_BEFORE_WARNING + 1:
            warnings.warn(
                f"{self._get_name()} keeps being compiled again, because of changes to "
                f"{_describe_changes(specialization, failure)}. Ints and captured Python state "
                "are static: pass what changes as a float or an array, or keep it in a Value.",
                stacklevel=_get_user_stack_level(),
            )

    def kernels(self) -> str:
        """Describe the loops that the latest compiled call ran, after fusion.

        Returns:
            The kernels as text.

        Raises:
            RuntimeError: If no call has been compiled.
        """
        if not self._specializations:
            reason = self._fallback_reason or "call the function first"
            raise RuntimeError(f"nothing has been compiled yet: {reason}")
        return str(self._specializations[0].compiled.executable.program)

    def __set_name__(self, owner: type, name: str) -> None:
        self._instances = WeakValueDictionary()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[Instance, **Rest](
        self: CompiledFunction[Concatenate[Instance, Rest], R],
        instance: Instance,
        owner: type | None = None,
    ) -> CompiledFunction[Rest, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle a decorated function by its qualified name, and any other by its function."""
        name = getattr(self, "__qualname__", "")
        resolved: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            resolved = getattr(resolved, part, None)
        return name if resolved is self else (CompiledFunction, (self._function,))


def _describe_changes(specialization: Specialization, failure: GuardFailure) -> str:
    changes = (
        specialization.compiled.snapshot.list_changes() if failure is STATE_GUARD_FAILURE else []
    )
    return ", ".join(changes[:3]) or failure.reason


def _get_user_stack_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and not is_user_file(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    return level


def jit[**P, R](function: Callable[P, R]) -> CompiledFunction[P, R]:
    """Compile `function` to native code when it is first called. It may be a whole training step.

    The compiled function gives the eager result up to rounding, or raises `CompileError`. If it
    reads state that cannot be checked before each call, it runs eagerly and warns once. A
    function that is called with many shapes runs the rare ones eagerly.

    Args:
        function: A function, a method or a module.

    Returns:
        A callable with the signature of `function`.

    Raises:
        TypeError: If `function` is not callable.

    >>> import tinygrad_ml as tg
    >>> w = tg.Value(0.0)
    >>> @tg.jit
    ... def step(target):
    ...     w.zero_grad()
    ...     ((w - target) ** 2).backward()
    ...     w.data -= 0.25 * w.grad
    >>> step(4.0)
    >>> step(4.0)
    >>> w.data
    3.0
    """
    if not callable(function):
        raise TypeError(
            f"jit takes a function or a module, but `function` has type {type(function).__name__}"
        )
    return CompiledFunction(function)
