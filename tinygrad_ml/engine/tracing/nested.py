"""Traces a function inside a running program, which may itself be traced.

A `NestedTrace` yields two descriptions of the function. Its nodes say what is computed. The tape
of the Values that it created says where gradients flow, so `detach`, `.data` and `no_grad` need no
node of their own. `transforms/replay.py` evaluates both in the enclosing program.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import Field, mode, override_mode
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tracing.errors import CompileError, make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.value import Value


class NestedTrace(Trace):
    """A trace in which the data of the enclosing program becomes inputs.

    Attributes:
        parent: The enclosing trace, or None in eager code.
        captures: For each such input, its array or its tracer in `parent`.
    """

    def __init__(self) -> None:
        super().__init__(support_every_op)
        parent: Any = mode.trace
        self.parent: Any = parent
        self.call_pure_function = self.parent and self.parent.call_pure_function
        self.captures: dict[Node, Any] = {}
        self._imported_nodes: dict[Node, Node] = {}
        if configure := getattr(self.parent, "configure_nested", None):
            configure(self)

    @contextmanager
    def activate(self, transform_name: str | None = None) -> Iterator[None]:
        """Record the block. Hooks that expect data are suspended, and see the replay instead."""
        try:
            with (
                override_mode(trace=self, observer=None, loss_terms=None, module_call_hook=None),
                self.reraise_caught_errors(),
            ):
                yield
        except CompileError as error:
            if transform_name is not None:
                prefix = f"{transform_name} cannot trace f"
                error.args = (str(error).replace("cannot compile", prefix, 1),)
            elif self.parent is not None:  # eager code would not raise, so it must not be caught
                self.parent.error_message = str(error)
            raise

    def is_local(self, value: Value) -> bool:
        return type(value._data) is Tracer and value._data.recorder is self

    def import_tracer(self, tracer: Tracer) -> Tracer:
        if tracer.recorder is self or self.parent is None:
            return super().import_tracer(tracer)
        outer = self.parent.import_tracer(tracer)
        if outer.node not in self._imported_nodes:
            self._imported_nodes[outer.node] = self._capture(Tracer(outer.node, self.parent))
        node = self._imported_nodes[outer.node]
        return Tracer(node, self, tracer.is_python_scalar, tracer.is_array)

    def _add_state_input(self, value: Value, field: Field) -> Node | None:
        with override_mode(trace=self.parent):
            content = storage.read_unchecked(value, field)
        if content is None:
            return None
        if type(content) is not Tracer:
            return self._capture(np.asarray(content))
        if self.parent is None:
            self.import_tracer(content)  # raises, since it has escaped
        return self._capture(Tracer(self.parent.import_tracer(content).node, self.parent))

    def _capture(self, content: Any) -> Node:
        node = self.add_input(content.shape, content.dtype)
        self.captures[node] = content
        return node

    def list_writes(self) -> list[tuple[Value, Field]]:
        """Return the fields of the enclosing program's Values that the function changed."""
        writes = []
        for key, ref in self.state_refs.items():
            content = ref.content
            node = None if content is None or self.is_zero_placeholder(content) else content.node
            if not ref.was_read or node is not ref.input_node:
                writes.append(key)
        return writes


class BodyTrace(NestedTrace):
    """The trace of one iteration of a loop. Its graph has the same consumer as that of `parent`."""

    def __init__(self) -> None:
        super().__init__()
        if self.parent is not None:
            self.is_supported_op = self.parent.is_supported_op

    def write(self, value: Value, field: Field, content: Any) -> None:
        if not self.is_local(value):
            if field == "_grad":
                raise make_compile_error(
                    "the body of scan, cond or while_loop sets the .grad of a Value created "
                    "outside it. Call backward() after the loop, or use tg.grad in the body."
                )
            self.read(value, field)  # it is the result if no iteration runs
        super().write(value, field, content)


def support_every_op(name: str, dtype: np.dtype[Any] | None) -> bool:
    return True
