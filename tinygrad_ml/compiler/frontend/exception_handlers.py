"""Rejects a callback inside a `try` block, whose `except` clause could not catch its errors."""

import dis
import itertools
import sys
from functools import lru_cache
from types import CodeType, FrameType

from tinygrad_ml.compiler.frontend.guards.monitor import CAPTURE_MODULE
from tinygrad_ml.compiler.frontend.guards.origins import Origin, get_namespace_origin
from tinygrad_ml.engine.tracing.errors import make_compile_error


def check_outside_try_block(op_name: str) -> None:
    """Raise CompileError if the traced function is in a `try` block with an `except` clause."""
    frame: FrameType | None = sys._getframe(2)  # the caller may be in that module too
    while frame is not None and frame.f_globals.get("__name__") != CAPTURE_MODULE:
        is_user_code = get_namespace_origin(frame.f_globals) is Origin.USER
        if is_user_code and _has_except_clause(frame.f_code, frame.f_lasti):
            raise make_compile_error(
                f"'{op_name}' is inside a `try` block, but compiled code cannot run the `except` "
                "clause. Catch the exception outside the compiled function."
            )
        frame = frame.f_back


@lru_cache(maxsize=256)
def _has_except_clause(code: CodeType, offset: int) -> bool:
    """Follow an exception from `offset` through the handlers of `with` and `finally`."""
    bytecode = dis.Bytecode(code)
    targets = [e.target for e in bytecode.exception_entries if e.start <= offset < e.end]  # type: ignore[attr-defined]
    if not targets:
        return False
    first, *rest = [each.opname for each in bytecode if each.offset >= targets[0]]
    if first == "PUSH_EXC_INFO":
        # The clause loads its exception types and matches them, or is bare and drops the exception.
        loads = ("LOAD", "BUILD", "EXTENDED_ARG", "NOP", "COPY")
        after_loads = next(itertools.dropwhile(lambda name: name.startswith(loads), rest))
        if after_loads in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_TOP"):
            return True
    return _has_except_clause(code, targets[0])
