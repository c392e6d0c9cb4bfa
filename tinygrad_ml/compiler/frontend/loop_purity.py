"""Verifies that one trace of the body of `scan`, `cond` or `while_loop` stands for any number."""

from collections.abc import Callable
from typing import Any

from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.utils.trees import get_leaves


def call_pure_function(outer_snapshot: Snapshot, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, or raise `CompileError` if that changes Python state.

    `outer_snapshot`, that of the traced function, does not cover its own local variables.
    """
    with outer_snapshot.pause_monitor():
        snapshot = Snapshot({"the body": function, "operands": get_leaves(args)})
    if snapshot.unguardable:
        raise make_compile_error(
            f"the body of scan, cond or while_loop can read {snapshot.unguardable[0]}, whose "
            "state cannot be checked. Pass its data in xs or in the carry."
        )
    result = function(*args)
    if changed := [guard for guard in snapshot.list_failed_guards() if not guard.is_internal]:
        raise make_compile_error(
            "the body of scan, cond or while_loop changes Python state "
            f"({changed[0].describe()}), which a compiled loop cannot repeat. Return it in "
            "the carry or in y.",
            snapshot.locate_change(changed[0]),
        )
    return result
