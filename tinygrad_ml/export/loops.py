"""Translates a traced loop to `Loop`, and a branch of `cond` to `If`."""

from collections.abc import Callable
from typing import Any

lazy import onnx

from tinygrad_ml.export.alignment import AlignedGraph, AlignedLoop, AlignedNode, map_samples
from tinygrad_ml.export.batch_rules import emit_reshape, emit_size, emit_sizes, emit_zeros
from tinygrad_ml.export.builder import BOOL, INT64, OnnxBuilder, Tensor
from tinygrad_ml.export.structural import emit_slice

# Takes a graph and a tensor for each of its inputs, and returns its outputs.
type GraphTranslator = Callable[[AlignedGraph, list[Tensor]], list[Tensor]]


def translate_loop(
    node: AlignedNode, operands: list[Tensor], translate_graph: GraphTranslator
) -> dict[int, Tensor]:
    """Return the outputs of the `loop` node that are used, by index."""
    loop: AlignedLoop = node.params[0]
    count, *operands = operands
    count_node = node.args[0]
    counts = map_samples(int, count_node.params[0]) if count_node.op == "constant" else None
    may_stop_early = loop.has_exit_flag or counts != loop.length
    if loop.length == 1 and may_stop_early and not (loop.carry_count or loop.row_count):
        outputs = _emit_branch(loop, count, operands, translate_graph)
    else:
        iteration_count, *outputs = _emit_loop(loop, count, operands, translate_graph)
        for index in range(loop.carry_count, len(outputs)):
            outputs[index] = _complete_stack(
                outputs[index], loop, index, iteration_count if may_stop_early else None
            )
    return dict(zip(loop.output_indices, outputs, strict=True))


def _emit_loop(
    loop: AlignedLoop, count: Tensor, operands: list[Tensor], translate_graph: GraphTranslator
) -> list[Tensor]:
    """Return the number of iterations that ran, the final carries, and the rows in run order."""
    builder = count.builder
    row_start, row_stop = loop.carry_count, loop.carry_count + loop.row_count
    initial = [builder.add_constant(0, INT64), *operands[:row_start]]
    shapes = [(), *[output.shape for output in loop.body.outputs]]
    index, condition, *carries = (
        Tensor(builder, builder.reserve_name("loop_input"), dtype)
        for dtype in (INT64, BOOL, *[x.dtype for x in initial])
    )
    with builder.collect_nodes() as nodes:
        row_index = count - 1 - index if loop.reverse else index
        rows = [x.apply("Gather", row_index) for x in operands[row_start:row_stop]]
        results = translate_graph(loop.body, [*carries[1:], *rows, *operands[row_stop:]])
        results = [results[0] if loop.has_exit_flag else condition, carries[0] + 1, *results]
        results = [*map(builder.add_output, results)]
    inputs = _describe_all([index, condition, *carries], [(), (), *shapes[: len(carries)]])
    body = _make_subgraph(builder, nodes, inputs, _describe_all(results, [(), *shapes]))
    first_condition = initial[1] if loop.has_exit_flag else builder.add_constant(True)
    dtypes = [x.dtype for x in results[1:]]
    return builder.add_node("Loop", [count, first_condition, *initial], dtypes, body=body)


def _complete_stack(
    stack: Tensor, loop: AlignedLoop, index: int, iteration_count: Tensor | None
) -> Tensor:
    """Put the rows of the body's output `index` in order, with zeros after `iteration_count`."""
    row_shape = loop.body.outputs[index].shape
    if iteration_count is None:
        stack = emit_reshape(stack, (loop.length, *row_shape))
    else:  # after no iterations, a runtime may not know the shape of a row
        stack = stack.apply("Reshape", _emit_stack_shape(iteration_count, row_shape), allowzero=1)
    if loop.reverse:
        stack = emit_slice(stack, [slice(None, None, -1)], [loop.length])
    if iteration_count is None:
        return stack
    missing_count = emit_size(stack.builder, loop.length) - iteration_count
    zeros = stack.convert_operand(0).apply("Expand", _emit_stack_shape(missing_count, row_shape))
    return stack.apply("Concat", zeros, axis=0)


def _emit_stack_shape(row_count: Tensor, row_shape: tuple[Any, ...]) -> Tensor:
    sizes = emit_sizes(row_count.builder, row_shape)
    return row_count.apply("Unsqueeze", [0]).apply("Concat", sizes, axis=0)


def _emit_branch(
    loop: AlignedLoop, count: Tensor, operands: list[Tensor], translate_graph: GraphTranslator
) -> list[Tensor]:
    """Return the one row of each output of a loop that runs once or not at all."""
    builder = count.builder
    shapes = [(1, *output.shape) for output in loop.body.outputs]
    dtypes = [output.dtype for output in loop.body.outputs]

    def make_branch(emit_outputs: Callable[[], list[Tensor]]) -> Any:
        with builder.collect_nodes() as nodes:
            outputs = [*map(builder.add_output, emit_outputs())]
        return _make_subgraph(builder, nodes, [], _describe_all(outputs, shapes))

    taken = make_branch(
        lambda: [x.apply("Unsqueeze", [0]) for x in translate_graph(loop.body, operands)]
    )
    skipped = make_branch(
        lambda: [emit_zeros(builder, *pair) for pair in zip(shapes, dtypes, strict=True)]
    )
    return builder.add_node("If", [count > 0], dtypes, then_branch=taken, else_branch=skipped)


def _describe_all(tensors: list[Tensor], shapes: list[Any]) -> list[Any]:
    return [tensor.describe(shape) for tensor, shape in zip(tensors, shapes, strict=True)]


def _make_subgraph(
    builder: OnnxBuilder, nodes: list[Any], inputs: list[Any], outputs: list[Any]
) -> Any:
    return onnx.helper.make_graph(nodes, builder.reserve_name("body"), inputs, outputs)
