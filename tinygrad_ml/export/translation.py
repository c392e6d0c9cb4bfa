"""Translates the aligned graph to an ONNX model, or names the operation that has no translation."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
lazy import onnx

from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.export.alignment import AlignedGraph, AlignedNode, Varying, align_calls
from tinygrad_ml.export.batch_rules import emit_constant
from tinygrad_ml.export.builder import IR_VERSION, OPSET_VERSION, OnnxBuilder, Tensor
from tinygrad_ml.export.elementwise import ELEMENTWISE_TRANSLATIONS, translate_elementwise
from tinygrad_ml.export.errors import TranslationError, make_export_error
from tinygrad_ml.export.loops import translate_loop
from tinygrad_ml.export.patterns import apply_patterns
from tinygrad_ml.export.signature import Signature, find_weight_names
from tinygrad_ml.export.structural import STRUCTURAL_TRANSLATIONS
from tinygrad_ml.export.tracing import TracedCall

BATCH_AXIS_NAME = "batch"
_MAX_FILE_SIZE = 2**31 - 2**24  # Protocol Buffers' limit, less room for the nodes
_GRAPH_OPS = ("input", "weight", "constant", "loop", "loop_output")
_MATRIX_OPS = (
    "det cofactors cofactor_derivative solve inv cholesky slogdet_sign slogdet solve_triangular "
    "cholesky_adjoint expm eigh svd singular_values qr pinv"
)
_SPECIAL_OPS = (
    "erfinv ndtri gamma gammaln digamma polygamma betaln i0 i1 bessel_i ive i0e i1e jv yv kv kve "
    "exp1 expi hyp1f1 hyp2f1 ellipk ellipe gammainc gammaincc betainc stdtr"
)

# For each primitive that has no translation, the reason.
REFUSALS = dict.fromkeys(
    _MATRIX_OPS.split(),
    "ONNX has no matrix factorisations. If the operands do not depend on the input, compute the "
    "result before the export and keep it in a Value.",
) | dict.fromkeys(
    _SPECIAL_OPS.split(),
    "ONNX has no such special function. Apply it outside the exported function.",
)
REFUSALS["rank"] = "it belongs to the gradient of a sort. Index with tg.argsort instead of sorting."


def _iterate_all_nodes(graph: AlignedGraph) -> Iterator[AlignedNode]:
    for node in graph.list_nodes():
        yield node
        if node.op == "loop":
            yield from _iterate_all_nodes(node.params[0].body)


def validate_operations(graph: AlignedGraph, call: TracedCall) -> None:
    """Raise CompileError at the first node of `graph` whose operation has no translation."""
    for node in _iterate_all_nodes(graph):
        op = node.op
        if op == "user_primitive":
            op = node.params[0]
            reason = "it is a tg.primitive, whose forward is Python. Write it with tg's operations."
        elif op in ELEMENTWISE_TRANSLATIONS or op in STRUCTURAL_TRANSLATIONS or op in _GRAPH_OPS:
            continue
        else:
            reason = REFUSALS.get(op, "write it with other operations.")
        line = call.recorder.first_lines.get(op, node.line)
        raise make_export_error(f"'{op}' has no translation: {reason}", line)


def build_model(signature: Signature, calls: list[TracedCall]) -> Any:
    """Return the ONNX model that agrees with all `calls`.

    Raises:
        CompileError: If there is none.
    """
    graph = align_calls(calls)
    validate_operations(graph, calls[0])
    builder = OnnxBuilder([call.batch_size for call in calls])
    inputs = [
        Tensor(builder, builder.reserve_name(x.name), x.example.dtype) for x in signature.inputs
    ]
    input_infos = []
    for tensor, each in zip(inputs, signature.inputs, strict=True):
        input_infos.append(tensor.describe(each.get_shape(BATCH_AXIS_NAME)))
        if each.batch_axis is not None and builder.batch_source is None:
            builder.batch_source = (tensor, each.batch_axis)
    output_names = [*map(builder.reserve_name, calls[0].output_names)]

    results = _Translator(builder, signature, graph).translate_graph(graph, inputs)
    batch = Varying(tuple(builder.batch_sizes))
    output_infos = [
        builder.add_output(result, name).describe(
            [BATCH_AXIS_NAME if size == batch else size for size in node.shape]
        )
        for result, name, node in zip(results, output_names, graph.outputs, strict=True)
    ]

    arrays = builder.list_initializers()
    if (byte_count := sum(array.nbytes for _, array in arrays)) > _MAX_FILE_SIZE:
        reason = f"the weights take {byte_count} bytes, but one ONNX file holds at most 2 GiB."
        raise make_export_error(reason, describe_user_line())
    function = signature.function
    name = getattr(function, "__name__", type(function).__name__)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, name, input_infos, output_infos),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
        producer_name="tinygrad_ml",
    )
    for name, array in arrays:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


class _Translator:
    def __init__(self, builder: OnnxBuilder, signature: Signature, graph: AlignedGraph) -> None:
        self._builder = builder
        keys = dict.fromkeys(node.params for node in graph.list_nodes() if node.op == "weight")
        names = find_weight_names(signature.function, [value for value, _ in keys])
        self._weights = {}
        for value, field in sorted(keys, key=lambda key: key[0] not in names):
            name = names.get(value, "weight") + (".grad" if field == "_grad" else "")
            array = np.asarray(getattr(value, field))
            self._weights[value, field] = builder.add_initializer(builder.reserve_name(name), array)

    def translate_graph(self, graph: AlignedGraph, inputs: list[Tensor]) -> list[Tensor]:
        apply_patterns(graph)
        tensors: dict[AlignedNode, Tensor] = {}
        loops: dict[AlignedNode, dict[int, Tensor]] = {}
        for node in graph.list_nodes():
            operands = [tensors[arg] for arg in node.args]
            try:
                if node.op == "input":
                    result = inputs[node.params[0]]
                elif node.op == "loop":
                    loops[node] = translate_loop(node, operands, self.translate_graph)
                    result = operands[0]  # its own value has no meaning
                elif node.op == "loop_output":
                    result = loops[node.args[0]][node.params[0]]
                else:
                    result = self._translate_node(node, operands)
            except TranslationError as error:
                raise make_export_error(
                    f"{_describe_node(node, graph)} {error}", node.line
                ) from None
            tensors[node] = result.cast(node.dtype)
        outputs = [tensors[node] for node in graph.outputs]
        if not graph.checks:
            return outputs
        # The outputs depend on the checks, so that no optimiser removes those.
        is_valid = reduce(operator.and_, [tensors[node] for node in graph.checks])
        widened = [x.widen() for x in outputs]
        return [
            (wide * is_valid.cast(wide.dtype)).cast(x.dtype)
            for wide, x in zip(widened, outputs, strict=True)
        ]

    def _translate_node(self, node: AlignedNode, operands: list[Tensor]) -> Tensor:
        if node.op == "weight":
            return self._weights[node.params]
        if node.op == "constant":
            return emit_constant(self._builder, node.params[0])
        if node.op in ELEMENTWISE_TRANSLATIONS:
            return translate_elementwise(node.op, operands)
        if node.op in STRUCTURAL_TRANSLATIONS:
            return STRUCTURAL_TRANSLATIONS[node.op](node, *operands)
        return operands[0].apply(node.op, *operands[1:], **node.params[0])


def _describe_node(node: AlignedNode, graph: AlignedGraph) -> str:
    """Name the operation of `node`, or for a constant, the operation that uses it."""
    users = [other for other in graph.list_nodes() if node in other.args]
    if node.op == "constant":
        return f"an operand of '{users[0].op}'" if users else "a result"
    return f"'{node.op}'"
