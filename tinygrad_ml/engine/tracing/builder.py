"""Appends nodes to a graph: inputs, constants and casts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.operands import FLOAT64, as_operand
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node, make_constant
from tinygrad_ml.engine.tracing.inference import infer_result_type, is_supported_dtype
from tinygrad_ml.engine.tracing.tracer import ESCAPED_TRACER_MESSAGE, Tracer

# Called with a primitive's name and, if it is elementwise, the dtype of its last operand.
type SupportPredicate = Callable[[str, np.dtype[Any] | None], bool]


class GraphBuilder:
    """The nodes of a graph under construction, in topological order.

    Args:
        is_supported_op: Whether the graph's consumer implements a primitive. Any other one is
            recorded as a `callback` node.
    """

    infer_result_type = staticmethod(infer_result_type)

    def __init__(self, is_supported_op: SupportPredicate) -> None:
        self.is_supported_op = is_supported_op
        self.nodes: list[Node] = []
        self._scalar_constants: dict[tuple[Any, ...], Node] = {}
        self._zero_placeholders: set[Node] = set()

    def add_node(self, node: Node) -> Node:
        if not is_supported_dtype(node.dtype):
            raise make_compile_error(
                f"arrays of dtype {node.dtype} are not supported. Convert to float32 first."
            )
        self.nodes.append(node)
        return node

    def add_input(self, shape: Shape, dtype: DTypeLike) -> Node:
        return self.add_node(Node("input", (), (), shape, np.dtype(dtype)))

    def cast(self, node: Node, dtype: np.dtype[Any]) -> Node:
        if node.dtype == dtype:
            return node
        return self.add_node(Node("cast", (node,), (), node.shape, dtype))

    def to_node(self, data: Any, dtype: np.dtype[Any] | None = None) -> Node:
        """Return the node of a tracer, or a constant node for other `data`, cast to `dtype`."""
        if type(data) in (int, float, np.float64):
            key = (type(data), data or repr(data), dtype)  # `repr` distinguishes -0.0 from 0.0
            if key not in self._scalar_constants:
                self._scalar_constants[key] = self._add_constant(data, dtype)
            return self._scalar_constants[key]
        if type(data) is not Tracer and type(data := as_operand(data)) is not Tracer:
            return self._add_constant(data, dtype)
        node = self.import_tracer(data).node
        return node if dtype is None else self.cast(node, dtype)

    def import_tracer(self, tracer: Tracer) -> Tracer:
        """Return `tracer` as a tracer of this graph, or raise if it is out of scope."""
        if tracer.recorder is not self:
            raise make_compile_error(ESCAPED_TRACER_MESSAGE)
        return tracer

    def to_tracer(self, data: Any) -> Tracer:
        """Return a new tracer for `data`, in a Value's storage format: a float or an array."""
        node = data.node if type(data) is Tracer and data.recorder is self else self.to_node(data)
        is_float = not node.shape and node.dtype == FLOAT64
        return Tracer(node, self, is_float, not is_float)

    def is_dynamic(self, data: Any) -> bool:
        """Return whether `data` is a tracer whose content is not known until run time."""
        return type(data) is Tracer and data.node.op != "constant"

    def is_zero_placeholder(self, content: Tracer) -> bool:
        """Return whether `content` is the zeros that `.grad` returns for an unset gradient."""
        return content.node in self._zero_placeholders

    @np.errstate(all="ignore")
    def _add_constant(self, data: Any, dtype: np.dtype[Any] | None) -> Node:
        array = np.asarray(data)
        dtype = array.dtype.newbyteorder("=") if dtype is None else dtype
        return self.add_node(make_constant(np.array(data, dtype)))
