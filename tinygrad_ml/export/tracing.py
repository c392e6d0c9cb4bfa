"""Traces a function in eval mode at one batch size."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.compiler.frontend.loop_purity import call_pure_function
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import Field, evaluation_mode, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, get_data
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.errors import CompileError
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.inference import infer_result_type
from tinygrad_ml.engine.tracing.nested import support_every_op
from tinygrad_ml.engine.tracing.recording import record_primitive
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import ESCAPED_TRACER_MESSAGE, Tracer
from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.engine.value import Value
from tinygrad_ml.export.errors import ERROR_PREFIX
from tinygrad_ml.export.signature import Signature

MAX_ELEMENT_COUNT = 1 << 23  # of the arrays that an optional trace may create
_STATE_MESSAGE = (
    "the model uses an array that it stored in an earlier call, but an ONNX file has no state. "
    "Pass the state as an input and return it. To fill a cache, call the model before the export."
)


class Recorder:
    """Records primitives in a trace and in those nested in it, with the user's line of each.

    Attributes:
        first_lines: For each primitive's name, the line that first applied it. Under `vmap`, only
            this is inside the mapped function.
    """

    def __init__(self, is_optional: bool) -> None:
        self._is_optional = is_optional
        self._lines: dict[Node, str] = {}
        self.first_lines: dict[str, str] = {}

    def attach(self, trace: Any) -> None:
        trace.apply, trace.configure_nested = partial(self._apply, trace), self.attach
        trace.infer_result_type = self._infer_result_type

    def get_line(self, node: Node) -> str:
        return self._lines.get(node) or describe_user_line()

    def _apply(self, trace: Trace, op: Primitive, args: tuple[Any, ...]) -> Any:
        node_count = len(trace.nodes)
        result: Any
        if op is p.log_softmax and len(args[1]) == 1:  # not inlined, because ONNX has it
            x = args[0].node
            result = Tracer(trace.add_node(Node(op.name, (x,), args[1:], x.shape, x.dtype)), trace)
        elif op in (p.cumsum, p.scatter) and args[0].dtype == FLOAT32:
            # The engine widens these only above some size, which would depend on the batch size.
            result = p.cast(op(p.cast(args[0], FLOAT64), *args[1:]), FLOAT32)
        else:
            result = record_primitive(trace, op, args)
        if new_nodes := trace.nodes[node_count:]:
            line = describe_user_line()
            self.first_lines.setdefault(op.name, line)
            for node in (*new_nodes, *new_nodes[-1].args):
                self._lines.setdefault(node, line)
        return result

    def _infer_result_type(
        self, op: Primitive, args: list[Node], params: tuple[Any, ...]
    ) -> tuple[Shape, Any]:
        """Avoid running NumPy on zeros, which at a large batch size may exhaust the memory."""
        if (result_type := _infer_type_without_data(op, args, params)) is not None:
            return result_type
        is_evaluated = op.shape_rule is None and op not in (p.matmul, p.contract)
        if self._is_optional and is_evaluated and math.prod(args[0].shape) > MAX_ELEMENT_COUNT:
            raise MemoryError(f"'{op.name}' of shape {args[0].shape} is too large to trace")
        return infer_result_type(op, args, params)


def _infer_type_without_data(
    op: Primitive, args: list[Node], params: tuple[Any, ...]
) -> tuple[Shape, Any] | None:
    """Return None if `op` has no such rule, or if NumPy should report its operands as invalid."""
    shape, dtype = args[0].shape, args[0].dtype
    match op.name:
        case "reshape" | "transpose" | "slice" | "windows":
            return op.forward(np.broadcast_to(False, shape), *params).shape, dtype
        case "broadcast":
            return np.broadcast_to(np.broadcast_to(False, shape), params[0]).shape, dtype
        case "unslice" | "unwindows":
            return tuple(params[-1]), dtype
        case "sum" | "max":
            axes, keepdims = params
            kept = tuple([size for axis, size in enumerate(shape) if axis not in axes])
            dtype = op.forward(np.zeros(1, dtype), (0,), True).dtype
            return p.get_keepdims_shape(shape, axes) if keepdims else kept, dtype
        case "join":
            axis, other = params[0] % len(shape), args[1].shape
            before, after = shape[:axis], shape[axis + 1 :]
            if len(other) == len(shape) and other == (*before, other[axis], *after):
                dtype = np.result_type(dtype, args[1].dtype)
                return (*before, shape[axis] + other[axis], *after), dtype
        case "gather":
            return (*args[1].shape, *shape[1:]), dtype
    return None


@dataclass(eq=False)
class TracedCall:
    """The graph of one call.

    Attributes:
        weights: For each input node that is a Value's `.data` or `.grad`, that Value and field.
        write_lines: For each of those that the function also changes, the line that does.
    """

    batch_size: int | None
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    output_names: list[str]
    weights: dict[Node, tuple[Value, Field]]
    write_lines: dict[Node, str]
    recorder: Recorder


def trace_call(
    signature: Signature, batch_size: int | None, snapshot: Snapshot, is_optional: bool = False
) -> TracedCall:
    """Trace the function of `signature`, whose Python state `snapshot` has recorded.

    If `is_optional`, raise MemoryError rather than allocate a large array.
    """
    trace, recorder = Trace(support_every_op), Recorder(is_optional)
    trace.call_pure_function = partial(call_pure_function, snapshot)
    recorder.attach(trace)
    inputs = [trace.add_input(x.get_shape(batch_size), x.example.dtype) for x in signature.inputs]
    tracers = [Tracer(node, trace, is_array=True) for node in inputs]
    try:
        with (
            evaluation_mode(),
            override_mode(trace=trace, recording=False, observer=None, module_call_hook=None),
            trace.reraise_caught_errors(),
        ):
            results = signature.call(tracers)
            outputs = [_convert_output(trace, name, leaf) for name, leaf in results]
    except CompileError as error:
        reason = str(error).removeprefix("cannot compile: ")
        error.args = (f"{ERROR_PREFIX}: {reason.replace(ESCAPED_TRACER_MESSAGE, _STATE_MESSAGE)}",)
        raise
    if not outputs:
        raise TypeError("the model returned no array: is a `return` missing?")
    weights, write_lines = {}, {}
    for (value, field), ref in trace.state_refs.items():
        if (node := ref.input_node) is not None:
            weights[node] = (value, field)
            if ref.content is None or ref.content.node is not node:
                write_lines[node] = recorder.get_line(
                    node if ref.content is None else ref.content.node
                )
    names = [name for name, _ in results]
    return TracedCall(
        batch_size, trace.nodes, inputs, outputs, names, weights, write_lines, recorder
    )


def _convert_output(trace: Trace, name: str, leaf: Any) -> Node:
    if not isinstance(leaf, Tracked | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"the model's {name!r} is a {type(leaf).__name__}. Return Values, arrays and numbers, "
            "in tuples, lists or dicts."
        )
    return trace.to_node(get_data(leaf))
