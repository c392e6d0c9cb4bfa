"""Records one run of a function. Writes to existing Values are buffered, not applied."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.modes import Field, mode, override_mode
from tinygrad_ml.engine.tape.storage import is_zero_placeholder
from tinygrad_ml.engine.tracing.builder import GraphBuilder, SupportPredicate
from tinygrad_ml.engine.tracing.dataframes import DataFrameProxy
from tinygrad_ml.engine.tracing.errors import CompileError
from tinygrad_ml.engine.tracing.gradient_conditions import (
    NEVER,
    GradientGraph,
    evaluate_condition,
    find_conditions,
)
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.recording import record_primitive
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value


@dataclass
class StateRef:
    """The `.data` or `.grad` of a Value that was created outside the traced function."""

    content: Tracer | None  # None is an unset gradient
    was_read: bool  # whether the function read the content from before the call
    input_node: Node | None = None


class Trace(GraphBuilder):
    """A graph builder that also intercepts the storage of Values; see `core.modes.Trace`."""

    apply = record_primitive

    def __init__(self, is_supported_op: SupportPredicate) -> None:
        super().__init__(is_supported_op)
        self.state_refs: dict[tuple[Value, Field], StateRef] = {}
        self.error_message: str | None = None
        # `call_pure_function(function, *args)` raises CompileError if the call changes Python
        # state. Without it, nothing shows that one trace stands for all iterations of `scan`.
        self.call_pure_function: Callable[..., Any] | None = None
        self.configure_nested: Callable[[Trace], None] | None = None  # called with each new one
        self.loops: dict[Node, Any] = {}  # the `traced_loop.Loop` of each `loop` node
        # For a Value whose gradient may be unset in eager code: its node, and when it is set.
        self._gradient_conditions: dict[Value, tuple[Node, Tracer]] = {}
        self._gradient_graphs: list[GradientGraph] = []
        # By the id of a list argument: a function that returns the whole list as one input.
        self.packed_arguments: dict[int, Callable[[], Tracer]] = {}

    @contextmanager
    def reraise_caught_errors(self) -> Iterator[None]:
        """Code that catches a `CompileError` diverges from eager code, so raise the error again."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CompileError) or self.error_message is None:
                raise
            raise CompileError(self.error_message) from error
        if self.error_message is not None:
            raise CompileError(self.error_message)

    def is_local(self, value: Value) -> bool:
        """Return whether `value` was created inside the traced function."""
        return type(value._data) is Tracer

    def pack_operand(self, data: Any) -> Any:
        """Return one tracer for a data frame or for nested lists of tracers, and else `data`."""
        if type(data) is DataFrameProxy:
            return data.values
        is_sequence = isinstance(data, list | tuple)
        if not is_sequence or Tracer not in map(type, get_leaves(data, strict=True)):
            return data
        get_packed = self.packed_arguments.get(id(data))
        return get_packed() if get_packed else ops.stack(data)

    def read(self, value: Value, field: Field) -> Tracer | None:
        if self.is_local(value):
            stored = getattr(value, field)
            is_storage_format = stored is None or stored.is_python_scalar or stored.is_array
            if not is_storage_format:
                setattr(value, field, stored := self.to_tracer(stored))
            return stored
        ref = self.state_refs.get((value, field))
        if ref is None:
            ref = self.state_refs[value, field] = StateRef(None, was_read=True)
            ref.input_node = self._add_state_input(value, field)
            if ref.input_node is not None:
                ref.content = self.to_tracer(Tracer(ref.input_node, self))
        return ref.content

    def _add_state_input(self, value: Value, field: Field) -> Node | None:
        """Return the input for a field of an outer Value, or None for an unset gradient."""
        stored = getattr(value, field)
        if stored is None or is_zero_placeholder(stored):
            return None
        return self.add_input(np.shape(stored), np.result_type(stored))

    def write(self, value: Value, field: Field, content: Any) -> None:
        if type(content) is Tracer and self.is_zero_placeholder(content):
            content = np.asarray(content)  # an assigned placeholder is ordinary zeros
        content = None if content is None else self.to_tracer(content)
        if field == "_grad":
            self._gradient_conditions.pop(value, None)
        if self.is_local(value):
            setattr(value, field, content)
        else:
            ref = self.state_refs.setdefault((value, field), StateRef(None, was_read=False))
            ref.content = content

    def watch_gradient_graph(self, order: list[Value]) -> AbstractContextManager[None]:
        """Return the context for a backward pass over `order` that builds Values."""
        if not self.loops or mode.observer is not None:
            return nullcontext()
        self._gradient_graphs.append(graph := GradientGraph(order))
        return override_mode(observer=graph)

    def find_gradient_conditions(self, order: list[Value]) -> dict[Value, Any]:
        """Return when backward reaches each leaf of `order` that it does not always reach."""
        seeds = {order[-1]: True}
        conditions = find_conditions(order, seeds, self._gradient_graphs) if self.loops else {}
        return {
            leaf: evaluate_condition(conditions.get(leaf, NEVER))
            for leaf in (order if conditions else ())
            if leaf._op is None and leaf.requires_grad and conditions.get(leaf) is not True
        }

    def get_gradient_condition(self, value: Value) -> Tracer | None:
        """Return when the gradient of `value` is set, or None if that is known while tracing."""
        if value not in self._gradient_conditions:
            return None
        (node, condition), grad = self._gradient_conditions[value], self.read(value, "_grad")
        assert grad is not None
        # The zeros of an unset gradient become a gradient if they are changed in place.
        return condition if grad.node is node else condition | (grad != 0).any()

    def set_gradient_condition(self, value: Value, condition: Any) -> None:
        """Make the gradient of `value`, until it is next written, count only under `condition`."""
        grad = self.read(value, "_grad")
        assert grad is not None
        self._gradient_conditions[value] = (grad.node, Tracer(self.to_node(condition), self))

    def get_public_field(
        self, value: Value, field: Field, content: Tracer, is_read_only: bool
    ) -> Tracer | None:
        """Return `.data` or `.grad`. A leaf returns its own tracer, so that `-=` updates it."""
        if is_read_only:
            content = self.to_tracer(content)
            content.is_aliased = True
            return content
        if content.is_python_scalar:  # immutable
            return content
        if self.read(value, field) is None:
            self.write(value, field, content)
            self._zero_placeholders.add(content.node)
        return self.read(value, field)
