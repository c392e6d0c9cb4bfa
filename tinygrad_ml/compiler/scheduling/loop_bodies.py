"""Schedules the body of each loop as a program of its own, which chooses its ports' layouts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Program, squeeze_axes
from tinygrad_ml.compiler.ir.loop_program import LoopExit, LoopPort, LoopProgram
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.passes.loops.graphs import get_byte_count, has_same_rows
from tinygrad_ml.compiler.scheduling.candidates import list_layouts
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph, Node, Port
from tinygrad_ml.engine.tracing.loop import LoopGraph

_MIN_LARGE_ROW_BYTES, _MIN_CONTIGUOUS_LENGTH = 1 << 12, 16


def schedule_loop_bodies(
    graph: Graph, schedule_body: Callable[[Graph, int], Program], target: Target
) -> Graph:
    """Give each `loop` node a `LoopProgram` in place of its `LoopGraph`."""
    if not any(node.op == "loop" for node in graph.nodes):
        return graph
    exposed = _find_exposed_outputs(graph)
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        new_node = node.replace_args(tuple([replacements[arg] for arg in node.args]))
        if node.op == "loop":
            loop: LoopGraph = node.static_params[0]
            layouts = [*map(_get_row_layout, loop.split_operands(new_node.args[1:])[1])]
            body = schedule_body(_make_body_graph(loop, layouts, target), loop.length)
            ports = _list_ports(node, body, exposed)
            program = LoopProgram(body, ports, loop.length, loop.reverse)
            new_node = replace(new_node, static_params=(program,))
        replacements[node] = new_node
    return graph.replace_nodes([*replacements.values()], replacements)


def _find_exposed_outputs(graph: Graph) -> set[tuple[Node, int]]:
    """Return the loop and the index of each output that may be read beyond the written rows."""
    readers = [port.output for port in graph.ports if port.output]
    for node in graph.nodes:
        rows = node.static_params[0].split_operands(node.args[1:])[1] if node.op == "loop" else []
        outputs = [arg for arg in node.args if arg.op == "loop_output"]
        readers += [
            x
            for x in outputs
            if node.args.count(x) > rows.count(x) or not has_same_rows(x.args[0], node)
        ]
    return {(x.args[0], x.static_params[0]) for x in readers if x.op == "loop_output"}


def _get_row_layout(operand: Node) -> Shape | None:
    """Return the layout of the rows that another loop has stacked, which are read in place."""
    if operand.op != "loop_output" or not all(operand.shape):
        return None
    outputs = [port for port in operand.args[0].static_params[0].ports if port.is_output]
    port = outputs[operand.static_params[0]]
    return port.strides[1:] if port.has_rows else None


def _select_output_layout(row: Node, target: Target) -> Shape | None:
    """Keep the last axis of a large row contiguous. Otherwise let the body choose.

    The body cannot know that its rows become one matrix, with the iterations and the batch as rows.
    """
    shape = squeeze_axes(row.shape)
    if get_byte_count(row) < _MIN_LARGE_ROW_BYTES or shape[-1] < _MIN_CONTIGUOUS_LENGTH:
        return None
    strides = iter(list_layouts(shape, row.dtype.itemsize, target.cache_line_bytes)[0])
    return tuple([0 if size == 1 else next(strides) for size in row.shape])


def _make_body_graph(loop: LoopGraph, row_layouts: list[Shape | None], target: Target) -> Graph:
    nodes = loop.inputs
    if loop.has_exit_flag:  # checked first, so that no other check of that iteration can fail
        flag = loop.carry_inputs[0]
        nodes.append(Node("check", (flag, flag), (LoopExit, ""), (), np.dtype(bool)))
    # A carry is saved before its new value is computed, so that this can be written in place.
    copies = {x: Node("cast", (x,), (), x.shape, x.dtype) for x in loop.carry_inputs}
    nodes += [*copies.values(), *[node for node in loop.nodes if node.op != "input"]]
    ports = [*map(Port, loop.carry_inputs, loop.carry_outputs, strict=True)]
    ports += [Port(x, None, layout) for x, layout in zip(loop.row_inputs, row_layouts, strict=True)]
    ports += [Port(node, None) for node in loop.constant_inputs]
    ports += [
        Port(None, copies.get(y, y), _select_output_layout(y, target)) for y in loop.row_outputs
    ]
    return Graph(nodes, ports)


def _list_ports(node: Node, body: Program, exposed: set[tuple[Node, int]]) -> list[LoopPort]:
    loop: LoopGraph = node.static_params[0]
    buffers = (binding.port_buffer for binding in body.port_bindings)
    ports = [LoopPort("carry", next(buffers), x.shape) for x in loop.carry_inputs]
    ports += [
        LoopPort("row_input", next(buffers), (loop.length, *x.shape)) for x in loop.row_inputs
    ]
    ports += [LoopPort("constant", next(buffers), x.shape) for x in loop.constant_inputs]
    for index, x in enumerate(loop.row_outputs, len(loop.carry_outputs)):
        shape = (loop.length, *x.shape)
        ports.append(LoopPort("row_output", next(buffers), shape, (node, index) in exposed))
    return ports
