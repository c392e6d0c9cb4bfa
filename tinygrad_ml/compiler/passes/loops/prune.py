"""Dead code elimination through loops: drops the outputs, carries and operands that none uses."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Node
from tinygrad_ml.engine.tracing.loop import LoopGraph, iter_all_nodes


def prune_nodes(nodes: list[Node], roots: Iterable[Node]) -> dict[Node, Node]:
    """Map each node that `roots` or a fallible node needs to a new copy of it, in order.

    An input is mapped to itself.
    """
    live = set(roots)
    used_outputs: dict[Node, set[int]] = defaultdict(set)
    loops: dict[Node, tuple[Node, list[int]]] = {}  # the pruned loop, and its outputs' old indices
    for node in reversed(nodes):
        if node not in live and not can_fail(node):
            continue
        live.add(node)
        if node.op == "loop":
            loops[node] = _prune_loop(node, used_outputs[node])
            live.update(loops[node][0].args)
        else:
            live.update(node.args)
            if node.op == "loop_output":
                used_outputs[node.args[0]].add(node.static_params[0])
    copies: dict[Node, Node] = {}
    for node in filter(live.__contains__, nodes):
        source = loops[node][0] if node in loops else node
        args, params = tuple([copies[arg] for arg in source.args]), source.static_params
        if node.op == "loop_output":
            params = (loops[node.args[0]][1].index(params[0]),)
        is_input = node.op == "input"
        copies[node] = node if is_input else Node(node.op, args, params, node.shape, node.dtype)
    return copies


def can_fail(node: Node) -> bool:
    if node.op != "loop":
        return node.op in FALLIBLE_OPS
    return any(x.op != "loop" and x.op in FALLIBLE_OPS for x in iter_all_nodes([node]))


def _prune_loop(node: Node, used_outputs: set[int]) -> tuple[Node, list[int]]:
    graph: LoopGraph = node.static_params[0]
    used, outputs = used_outputs | ({0} if graph.has_exit_flag else set()), graph.outputs
    while True:  # a carry is needed if a needed output reads it
        roots = [outputs[index] for index in used]
        roots += [x for index, x in enumerate(graph.carry_inputs) if index in used]
        copies = prune_nodes(graph.nodes, roots)
        carries = [index for index, x in enumerate(graph.carry_inputs) if x in copies]
        if used.issuperset(carries):
            break
        used.update(carries)
    indices = sorted(used)
    pruned = replace(
        graph,
        nodes=[*copies.values()],
        carry_inputs=[graph.carry_inputs[index] for index in carries],
        carry_outputs=[copies[outputs[index]] for index in carries],
        row_inputs=[x for x in graph.row_inputs if x in copies],
        constant_inputs=[x for x in graph.constant_inputs if x in copies],
        row_outputs=[copies[outputs[index]] for index in indices[len(carries) :]],
        counter_index=graph.counter_index if graph.counter_index in used else None,
    )
    operands = [arg for x, arg in zip(graph.inputs, node.args[1:], strict=True) if x in copies]
    return replace(node, args=(node.args[0], *operands), static_params=(pruned,)), indices
