"""Common subexpression elimination between loops: saves costly results instead of repeating them.

The body of a gradient's loop begins by computing an iteration of the forward loop again. This pass
makes the forward loop stack those results that cost more to compute than to load.
"""

from collections.abc import Hashable

from tinygrad_ml.compiler.passes.loops.graphs import (
    CHEAP_OPS,
    MAX_STACKED_BYTES,
    VIEW_OPS,
    LoopEditor,
    get_byte_count,
    has_same_rows,
)
from tinygrad_ml.engine.tracing.graph import Node, make_hashable


def reuse_results(loops: list[Node]) -> None:
    """Make each of `loops` read what an earlier one computes for the same row."""
    for index, loop in enumerate(loops):
        producers = {x.args[0] for x in loop.args if x.op == "loop_output"}
        has_static_count = loop.args[0].op == "constant"
        for source in loops[:index]:
            if (source in producers or not has_static_count) and has_same_rows(source, loop):
                _reuse_loop(LoopEditor(source), LoopEditor(loop))


def _reuse_loop(source: LoopEditor, loop: LoopEditor) -> None:
    matches = _match_nodes(source, loop)
    saved = _select_saved_nodes(loop, matches)
    byte_count = loop.graph.length * sum(map(get_byte_count, saved))
    # A `while_loop` usually runs far fewer iterations than it reserves memory for.
    if byte_count > MAX_STACKED_BYTES // (8 if source.graph.has_exit_flag else 1):
        return
    loop.nodes = [x for x in loop.nodes if x.op != "check" or x not in matches]
    loop.substitute({x: loop.add_row_input(source.stack(matches[x])) for x in saved})
    source.commit()
    loop.commit()


def _match_nodes(source: LoopEditor, loop: LoopEditor) -> dict[Node, Node]:
    """Map nodes of `loop` to the nodes of `source` that have the same value in each row."""
    matches: dict[Node, Node] = {}
    for inputs, source_inputs in ((loop.rows, source.rows), (loop.constants, source.constants)):
        by_operand = {operand: x for x, operand in source_inputs.items()}
        matches |= {
            x: by_operand[operand] for x, operand in inputs.items() if operand in by_operand
        }
    for x, operand in loop.rows.items():
        is_output = operand.op == "loop_output" and operand.args[0] is source.node
        if is_output and operand.static_params[0] >= len(source.carries):
            matches[x] = source.outputs[operand.static_params[0]]
    table = {_get_key(x, x.args): x for x in source.nodes if _is_comparable(x)}
    for node in loop.nodes:
        if _is_comparable(node) and all(arg in matches for arg in node.args):
            key = _get_key(node, tuple([matches[arg] for arg in node.args]))
            if key in table:
                matches[node] = table[key]
    return matches


def _is_comparable(node: Node) -> bool:
    """An inner loop is repeated: its saved rows would multiply the memory by its length."""
    return node.op not in ("input", "loop") and not node.calls_user_code


def _get_key(node: Node, args: tuple[Node, ...]) -> Hashable:
    return node.op, args, make_hashable(node.static_params), node.shape, node.dtype


def _select_saved_nodes(loop: LoopEditor, matches: dict[Node, Node]) -> list[Node]:
    """Return the matched nodes from which all that `loop` needs follows by cheap operations."""
    varying = set(loop.rows)
    costly_sources: dict[Node, set[Node]] = {}  # the nearest costly nodes that a node depends on
    for node in filter(matches.__contains__, loop.nodes):
        if not varying.isdisjoint(node.args):
            varying.add(node)
        is_costly = node in varying and node.op not in CHEAP_OPS
        sources = [costly_sources[arg] for arg in node.args]
        costly_sources[node] = {node} if is_costly else set().union(*sources)
    needed = {arg for node in loop.nodes if node not in matches for arg in node.args}
    needed.update(loop.outputs)
    saved = []
    for node in reversed(costly_sources):
        if node not in needed:
            continue
        extra_byte_count = sum(map(get_byte_count, costly_sources[node] - needed))
        is_smaller = node.op not in VIEW_OPS and 0 < get_byte_count(node) <= extra_byte_count
        if node in costly_sources[node] or is_smaller:
            saved.append(node)
        else:
            needed.update(node.args)
    return saved[::-1]
