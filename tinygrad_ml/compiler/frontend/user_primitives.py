"""Verifies that a user's primitive may run later, as a callback, instead of where it is called.

A callback reads its globals when it runs, so they need no guards. But it must share no changing
state with the traced function, whose Python code runs only during the trace.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tinygrad_ml.compiler.frontend.exception_handlers import check_outside_try_block
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.modes import Field, Observer, override_mode
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tracing.errors import CompileError, make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.loop import iter_all_nodes
from tinygrad_ml.engine.tracing.sampling import sample_result_shape
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.value_barrier import call_without_values
from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.engine.value import Value

_RANDOM_FUNCTIONS = [
    item for item in vars(random).values() if getattr(item, "__module__", None) == random.__name__
]


class _Call(NamedTuple):
    op: Primitive
    line: str
    snapshot: Snapshot  # of what the primitive can read, at its first call
    values: set[Value]  # that it can read or write


class _WriteLog(Observer):
    """Records the fields that a function overwrites, such as that of the random stream."""

    def __init__(self) -> None:
        self.original_contents: dict[tuple[Value, Field], Any] = {}

    def before_write(self, value: Value, field: Field) -> None:
        self.original_contents.setdefault((value, field), copy(getattr(value, field, None)))


class UserPrimitiveChecker:
    """The users' primitives of one trace. `snapshot` is that of the traced function."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._calls: dict[Hashable, _Call] = {}

    @contextmanager
    def isolate_call(self, op: Primitive, static_params: tuple[Any, ...]) -> Iterator[None]:
        """Register a call. The block may run `op` on sample inputs: its effects are undone."""
        with self._snapshot.pause_monitor():
            check_outside_try_block(op.name)
            key = (op, *map(id, static_params))  # the snapshot keeps them alive
            if key not in self._calls:
                roots = {op.name: op.forward, "static arguments": static_params}
                snapshot = self._snapshot.take_nested_snapshot(roots)
                self._calls[key] = _Call(op, describe_user_line(), snapshot, {*snapshot.values})
            call, write_log = self._calls[key], _WriteLog()
            _check_unchanged(call)
            was_valid = self._snapshot.is_valid()
            try:
                with override_mode(observer=write_log):  # compiled functions then run eagerly
                    yield
                is_shared = was_valid and not self._snapshot.is_valid()
                shared_changes = self._snapshot.list_changes() if is_shared else []
            finally:
                call.snapshot.restore()
                for (value, field), content in write_log.original_contents.items():
                    setattr(value, field, content)
                    call.values.add(value)
        if shared_changes:
            raise make_compile_error(
                f"the forward of '{op.name}' changes {shared_changes[0]}, which the compiled "
                "function can read. Return it as a part of the primitive's result."
            )
        if changes := call.snapshot.list_side_effects():
            raise make_compile_error(
                f"running the forward of '{op.name}' on sample inputs changed "
                f"{changes[0].describe()}, which cannot be undone. Pass tg.primitive a function "
                "shape=lambda *input_shapes: ..."
            )

    def check_calls(self, trace: Trace) -> None:
        """Raise CompileError if a callback would read other state than the eager call."""
        used_values = {value for value, _ in trace.state_refs}
        restricted_calls = {}
        for call in self._calls.values():
            _check_unchanged(call)
            if any(map(call.snapshot.can_reach, _RANDOM_FUNCTIONS)):
                call.values.add(random.get_current_stream())
            if call.values & used_values or any(v.requires_grad for v in call.snapshot.values):
                restricted_calls[call.op] = call
        for node in iter_all_nodes(trace.nodes) if restricted_calls else ():
            if node.op == "callback" and node.static_params[0] in restricted_calls:
                self._forbid_values(node, restricted_calls[node.static_params[0]])

    def _forbid_values(self, node: Node, call: _Call) -> None:
        """Make the callback `node` raise if it uses a Value, and try it on sample inputs.

        It can reach a Value whose current content only the program has, as any method of a module
        can. Whether it does so is known only when it runs.
        """
        op, *static_params = node.static_params
        message = (
            f"'{op.name}' captures a Value that is trainable or that the compiled function uses "
            "too, such as the random stream. Pass the Value or the random numbers to the primitive "
            "as an input."
        )
        forward = partial(call_without_values, op.forward, message)
        node.static_params = (replace(op, forward=forward), *static_params)
        with self.isolate_call(op, tuple(static_params)):
            try:
                sample_result_shape(op.name, forward, (*node.args, *static_params))
            except CompileError as error:
                raise make_compile_error(message, call.line) from error.__cause__


def _check_unchanged(call: _Call) -> None:
    if changes := call.snapshot.list_side_effects():
        raise make_compile_error(
            f"'{call.op.name}' reads {changes[0].describe()}, which the function changes after "
            "calling it. Pass it to the primitive as an argument.",
            call.line,
        )
