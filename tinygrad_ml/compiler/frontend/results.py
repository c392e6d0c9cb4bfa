"""Generates the code that rebuilds a function's result from the program's outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.gradient_barrier import HIDDEN_LEAF, make_barrier
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder, join_with_commas
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape.storage import to_storage_format
from tinygrad_ml.engine.tracing.dataframes import DataFrameProxy
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import TRACER_REPR_PREFIX, Tracer
from tinygrad_ml.engine.utils import trees
from tinygrad_ml.engine.value import Value, make_node

_STATIC_RESULT_TYPES = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    np.dtype,
    type,
    sentinel,
)


class Results:
    """The traced `result`. `nodes` are its arrays, and `variables` names the argument Values."""

    def __init__(
        self, result: Any, trace: Trace, builder: CodeBuilder, variables: Mapping[Value, str]
    ) -> None:
        self._trace, self._builder, self._variables = trace, builder, variables
        self.nodes: list[Node] = []
        self._lines: list[str] = []  # {0}, {1}... are the output arrays, allocated later
        self._lines.append(f"return {self._format_tree(result)}")

    def emit_return(self, arrays: list[Any], captured: list[Value]) -> None:
        """Emit the lines that return the result. `arrays` are the output arrays for `nodes`."""
        builder = self._builder
        trainable = tuple([value for value in captured if value.requires_grad]) or (HIDDEN_LEAF,)
        inputs = builder.bind_object(trainable)
        if self._variables:
            inputs = f"({join_with_commas(self._variables.values())}) + {inputs}"
        op, residuals = map(
            builder.bind_object, make_barrier(len(self._variables) + len(trainable))
        )
        graph_arguments = f"{op}, {inputs}, {residuals}"
        builder.add_lines(
            "; ".join(self._lines).format(
                *map(builder.bind_object, arrays), graph_arguments=graph_arguments
            )
        )

    def _format_tree(self, tree: Any) -> str:
        children = trees.get_children(tree, strict=True)
        if children is None:
            return self._format_leaf(tree)
        expressions = [*map(self._format_tree, children)]
        if type(tree) in trees.DICT_TYPES:
            pairs = [
                f"({self._format_key(key)}, {expression})"
                for key, expression in zip(tree, expressions, strict=True)
            ]
            return f"{type(tree).__name__}([{join_with_commas(pairs)}])"
        constructor = getattr(type(tree), "_make", type(tree))
        return f"{self._builder.bind_object(constructor)}([{join_with_commas(expressions)}])"

    def _format_key(self, key: Any) -> str:
        is_argument = isinstance(key, Value) and key in self._variables
        return self._variables[key] if is_argument else self._builder.bind_object(key)

    def _format_leaf(self, leaf: Any) -> str:
        if not isinstance(leaf, Tracked | np.ndarray):
            if not isinstance(leaf, _STATIC_RESULT_TYPES):
                cls = leaf.original_type if type(leaf) is DataFrameProxy else type(leaf)
                raise make_compile_error(
                    f"the function returns an object of type {cls.__name__}. Return Values, "
                    "arrays, numbers and strings, in tuples, named tuples, lists or dicts."
                )
            if isinstance(leaf, str) and TRACER_REPR_PREFIX in leaf:
                raise make_compile_error(
                    "the function returns text that contains traced data. Format it outside."
                )
            return self._builder.bind_object(leaf)
        if not isinstance(leaf, Value):
            return self._format_output(
                leaf if type(leaf) is Tracer else self._trace.to_tracer(leaf)
            )

        return self._format_value(leaf)

    def _format_value(self, value: Value) -> str:
        builder, name, lines = self._builder, f"r{len(self.nodes)}", self._lines
        is_traced = type(value._data) is Tracer
        is_new_leaf = is_traced and value._op is None
        graph_arguments = "{graph_arguments}" if value.requires_grad and not is_new_leaf else ""
        lines.append(
            f"{name} = {builder.bind_object(make_node)}"
            f"({self._format_output(value._get_raw_data())}, {graph_arguments})"
        )
        if value.requires_grad and is_new_leaf:
            lines.append(f"{name}.requires_grad = True")
        if value.label is not None:
            lines.append(f"{name}.label = {builder.bind_object(value.label)}")
        if is_traced and (grad := self._trace.read(value, "_grad")) is not None:
            if grad.node.op == "constant" and not is_new_leaf:  # such as a loss's gradient of 1
                lines.append(
                    f"{name}._grad = {builder.bind_object(to_storage_format(np.asarray(grad)))}"
                )
            else:
                lines.append(f"{name}._grad = {self._format_output(grad)}")
        return name

    def _format_output(self, data: Tracer) -> str:
        self.nodes.append(self._trace.to_node(data))
        conversion = (
            ".item()"
            if data.is_python_scalar
            else ".copy()"
            if data.shape or data.is_array
            else "[()]"
        )
        return f"{{{len(self.nodes) - 1}}}{conversion}"
