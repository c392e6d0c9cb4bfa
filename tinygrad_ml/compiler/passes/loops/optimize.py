"""The order of the loop passes."""

from collections import defaultdict
from collections.abc import Callable

from tinygrad_ml.compiler.passes.loops.accumulation import sink_sums
from tinygrad_ml.compiler.passes.loops.graphs import LoopEditor, sort_nodes
from tinygrad_ml.compiler.passes.loops.motion import hoist_invariants, hoist_row_work, sink_row_work
from tinygrad_ml.compiler.passes.loops.prune import prune_nodes
from tinygrad_ml.compiler.passes.loops.reuse import reuse_results
from tinygrad_ml.compiler.passes.simplify import simplify_graph
from tinygrad_ml.engine.tracing.graph import Graph, Node, Port, make_constant


def optimize_loops(graph: Graph) -> Graph:
    """Optimise the loops of a simplified `graph`, and those inside them."""
    if not any(node.op == "loop" for node in graph.nodes):
        return graph
    graph = _prune_graph(graph)  # a copy, which the passes change in place
    graph = _edit_loops(graph, lambda loop: _rewrite_body(loop, simplify_graph))
    reuse_results([node for node in graph.nodes if node.op == "loop"])
    graph = _prune_graph(Graph(sort_nodes(graph.nodes), graph.ports))
    for edit in (_optimize_inner_loops, sink_sums, hoist_invariants, hoist_row_work, sink_row_work):
        graph = _edit_loops(graph, edit)
    return simplify_graph(graph)


def _edit_loops(graph: Graph, edit: Callable[[LoopEditor], None]) -> Graph:
    output_nodes = defaultdict(list)
    for node in graph.nodes:
        if node.op == "loop_output":
            output_nodes[node.args[0]].append(node)
    nodes = []
    for node in graph.nodes:
        if node.op == "loop":
            edit(loop := LoopEditor(node, output_nodes[node]))
            nodes += loop.hoisted_checks
        nodes.append(node)
    return _prune_graph(Graph(sort_nodes(nodes), graph.ports))


def _optimize_inner_loops(loop: LoopEditor) -> None:
    if any(node.op == "loop" for node in loop.nodes):
        _rewrite_body(loop, lambda body: optimize_loops(simplify_graph(body)))


def _prune_graph(graph: Graph) -> Graph:
    roots = [node for port in graph.ports for node in (port.input, port.output) if node]
    copies = prune_nodes(graph.nodes, roots)
    return graph.replace_nodes([*copies.values()], copies)


def _rewrite_body(loop: LoopEditor, run_pass: Callable[[Graph], Graph]) -> None:
    """Give equal operands one input, turn scalar constants into literals, and run a pass."""
    replacements = {}
    for inputs in (loop.rows, loop.constants):
        first_inputs: dict[Node, Node] = {}
        for x, operand in inputs.items():
            is_literal = operand.op == "constant" and not operand.shape
            replacements[x] = (
                make_constant(operand.static_params[0])
                if is_literal
                else first_inputs.setdefault(operand, x)
            )
    loop.substitute(replacements)
    body = run_pass(Graph(loop.nodes, [Port(None, y) for y in loop.outputs]))
    outputs = [port.node for port in body.ports]
    loop.nodes, loop.stacked = body.nodes, outputs[len(loop.carries) :]
    loop.carry_outputs = dict(zip(loop.carries, outputs, strict=False))
    loop.commit()
