"""The first step: traces a function into a graph, with the guards under which that is valid."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.codegen.elementwise import can_emit
from tinygrad_ml.compiler.frontend.exception_handlers import check_outside_try_block
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.compiler.frontend.loop_purity import call_pure_function
from tinygrad_ml.compiler.frontend.user_primitives import UserPrimitiveChecker
from tinygrad_ml.compiler.passes.lower import LOWERINGS
from tinygrad_ml.engine.core.modes import Field, mode, override_mode
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.tracing.errors import UnguardableError, make_compile_error
from tinygrad_ml.engine.tracing.graph import Node, Port
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.value import Value, make_node

# Runs the user's function in the trace, and returns the ports of its arguments and results.
type TraceBody = Callable[[Trace], list[Port]]


class StateAccess(NamedTuple):
    """What the function does with the `.data` or `.grad` of a Value created outside it."""

    value: Value
    field: Field
    was_read: bool
    input: Node | None  # None if the field was not read, or is an unset gradient
    output: Node | None  # None if the field is an unset gradient after the call
    condition: Node | None  # if not None, `output` is a gradient that is unset unless this is true


@dataclass
class Capture:
    """A traced function. It is always valid for the call that was traced.

    Attributes:
        ports: The ports of the arguments and results.
        snapshot: The guards on the Python state that the trace treated as constant.
        reuse_error: Why the trace may be invalid for later calls even if the guards pass.
    """

    nodes: list[Node]
    ports: list[Port]
    state_accesses: list[StateAccess]
    snapshot: Snapshot
    reuse_error: UnguardableError | None


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Tracing allocates many objects and no cyclic garbage, so collections only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_compilable(op_name: str, dtype: np.dtype[Any] | None) -> bool:
    """Return whether the back end implements a primitive. `dtype` is None unless elementwise."""
    if dtype is None and op_name not in LOWERINGS:
        check_outside_try_block(op_name)
    return op_name in LOWERINGS if dtype is None else can_emit(op_name, dtype)


def capture_function(body: TraceBody, snapshot: Snapshot, arguments: list[Value]) -> Capture:
    """Trace `body` without changing any Value.

    Args:
        body: Runs the user's function.
        snapshot: The Python state that the function can read.
        arguments: The Values that the function receives as arguments.

    Raises:
        CompileError: If compiled code could not give the eager result.
    """
    trace, checker = Trace(is_compilable), UserPrimitiveChecker(snapshot)
    trace.call_pure_function = partial(call_pure_function, snapshot)
    module_modes = mode.module_modes and mode.module_modes.copy()
    try:
        with snapshot.monitor_trace():
            with (
                override_mode(trace=trace, user_primitive_hook=checker.isolate_call),
                trace.reraise_caught_errors(),
            ):
                ports = body(trace)
            checker.check_calls(trace)
            if mode.module_modes != module_modes:
                raise make_compile_error(
                    "the function changes `training`. Call train() or eval() outside it."
                )
            _check_side_effects(snapshot)
        reuse_error = snapshot.finalize_guards()
        _check_untraced_results(trace, (*snapshot.values, *arguments))
        return Capture(trace.nodes, ports, _list_state_accesses(trace), snapshot, reuse_error)
    finally:
        vars(trace).clear()  # tracers refer to the trace, so this breaks reference cycles


def _check_side_effects(snapshot: Snapshot) -> None:
    if side_effects := snapshot.list_side_effects():
        changes = [*dict.fromkeys(guard.describe() for guard in side_effects)]
        raise make_compile_error(
            f"the function changes Python state ({', '.join(changes[:3])}), which compiled "
            "code cannot repeat. Keep such state in a Value made beforehand, draw random "
            "numbers with tg.rand, or return the result and store it outside.",
            snapshot.locate_change(side_effects[0]),
        )


def _check_untraced_results(trace: Trace, known_values: tuple[Value, ...]) -> None:
    """Reject a result that another thread computed during the trace: it would be a constant."""
    untraced = {value for value, _ in trace.state_refs if value._op is not None}
    untraced.difference_update(known_values)
    if untraced:
        untraced.difference_update(topological_order(make_node(0.0, None, known_values)))
    if untraced:
        raise make_compile_error(
            f"the function uses a result of '{untraced.pop().op}' that was not traced, as "
            "happens on another thread. Compute it in the function itself, or pass it in."
        )


def _list_state_accesses(trace: Trace) -> list[StateAccess]:
    accesses = []
    for (value, field), ref in trace.state_refs.items():
        content = ref.content
        output = None if content is None or trace.is_zero_placeholder(content) else content.node
        with override_mode(trace=trace):
            flag = trace.get_gradient_condition(value) if field == "_grad" else None
        condition = None if flag is None else flag.node
        accesses.append(StateAccess(value, field, ref.was_read, ref.input_node, output, condition))
    return accesses
