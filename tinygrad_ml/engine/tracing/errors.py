"""The errors for functions that cannot be compiled."""

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.utils.location import describe_user_line


class CompileError(RuntimeError):
    """A function cannot be compiled so that it gives the eager result.

    The message names the cause, the alternative and the user's source line.
    """


class UnguardableError(CompileError):
    """The guards cannot tell when a trace is stale, so the function has to run eagerly.

    If `is_transient`, another trace may succeed: a library filled a cache during this one, or
    another thread wrote to guarded state.
    """

    def __init__(self, reason: str, line: str = "", is_transient: bool = False) -> None:
        super().__init__(
            f"cannot compile: {reason}. Read it outside the function and pass the result as an "
            "argument or in a Value; draw random numbers with tg.rand or tg.randn."
            + (f"\n  at {line}" if line else "")
        )
        self.is_transient = is_transient


def make_compile_error(reason: str, line: str | None = None) -> CompileError:
    """Return the error to raise. The trace records it, because the caller may catch it."""
    message = f"cannot compile: {reason}\n  at {line or describe_user_line()}"
    if mode.trace is not None:
        mode.trace.error_message = message
    return CompileError(message)


def make_unsupported_error(operation: str) -> CompileError:
    return make_compile_error(
        f"{operation} has no compiled form. Write it with tg's operations, or do it outside the "
        "compiled function."
    )
