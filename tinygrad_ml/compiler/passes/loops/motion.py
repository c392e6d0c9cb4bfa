"""Moves work that does not take part in the recurrence out of a loop.

What is equal in all iterations is computed once. What depends only on the rows is computed before
the loop, and what only the stacked outputs need after it, for all rows in one operation.
"""

import math
from collections.abc import Iterable

from tinygrad_ml.compiler.passes.loops.graphs import (
    CHEAP_OPS,
    MAX_STACKED_BYTES,
    PRODUCT_OPS,
    LoopEditor,
    get_byte_count,
    sort_nodes,
)
from tinygrad_ml.compiler.passes.loops.prune import can_fail
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.batching import get_batch_rule
from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.core.primitive import Batch
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Node
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import Tracer

_MIN_VECTOR_LENGTH = 8  # an operation on fewer elements leaves vector lanes unused


def hoist_invariants(loop: LoopEditor) -> None:
    """Compute before the loop what depends only on its constants.

    That includes views, so a weight and its transpose each get the layout that suits their reader.
    """
    if loop.graph.length < 2:
        return
    outer = dict(loop.constants)
    for node in loop.nodes:
        if node.op in FALLIBLE_OPS:
            is_movable = loop.runs_all_rows and node.op == "callback" and not node.calls_user_code
        else:  # a port would hold each element of these several times
            is_movable = node.op not in ("input", "broadcast", "windows")
        if is_movable and all(arg in outer for arg in node.args):
            outer[node] = node.replace_args(tuple([outer[arg] for arg in node.args]))
    hoisted = [node for node in loop.nodes if node.args and node in outer]
    loop.substitute({node: loop.add_constant_input(outer[node]) for node in hoisted})
    loop.commit()


def hoist_row_work(loop: LoopEditor) -> None:
    """Compute before the loop what depends on no carry, where one large operation is faster."""
    if not loop.runs_all_rows or loop.graph.length < 2:
        return
    independent = {*loop.rows, *loop.constants}
    for node in loop.nodes:
        if _is_batchable(node) and independent.issuperset(node.args):
            independent.add(node)
    roots = [x for x in loop.nodes if x in independent and _gains_from_batching(loop, x)]
    # Without its checks, a body updates the carries in place and can be divided among threads.
    checks = [node for node in loop.nodes if can_fail(node)]
    if not all(_is_row_check(loop, node, independent) for node in checks):
        checks = []
    checked = [arg for node in checks for arg in node.args]
    batched = _batch_nodes(loop, sort_nodes(roots + checked), dict(loop.rows))
    checks = [node for node in checks if all(arg in batched for arg in node.args)]
    loop.hoisted_checks += [x.replace_args(tuple([batched[arg] for arg in x.args])) for x in checks]
    loop.nodes = [node for node in loop.nodes if node not in checks]
    loop.substitute({x: loop.add_row_input(batched[x]) for x in roots if x in batched})
    loop.commit()


def sink_row_work(loop: LoopEditor) -> None:
    """Compute after the loop what no carry needs, where one large operation is faster."""
    if not loop.runs_all_rows or loop.graph.length < 2:
        return
    fixed = [node for node in loop.nodes if node.args and not _is_batchable(node)]
    recurrent = set(sort_nodes([*loop.carry_outputs.values(), *fixed]))
    moved: dict[Node, None] = {}
    for node in sort_nodes(loop.stacked):
        has_moved_operand = any(arg in moved for arg in node.args)
        if node not in recurrent and (has_moved_operand or _gains_from_batching(loop, node)):
            moved[node] = None
    operands = dict.fromkeys(arg for node in moved for arg in node.args if arg not in moved)
    varying = [x for x in operands if x not in loop.constants and x.op != "constant"]
    indices = {index: y for index, y in enumerate(loop.outputs) if y in moved}
    byte_count = loop.stacked_byte_count + loop.estimate_stacking_bytes(varying)
    if not varying or byte_count * loop.graph.length > MAX_STACKED_BYTES:
        return
    batched = _batch_nodes(loop, moved, {x: loop.stack(x) for x in varying})
    for index, y in indices.items():
        if y in batched:
            loop.replace_output(index, batched[y])
    loop.commit()


def _is_row_check(loop: LoopEditor, node: Node, independent: set[Node]) -> bool:
    return (
        node.op == "check"
        and independent.issuperset(node.args)
        and node.args[0].shape == node.args[1].shape
        and get_byte_count(node.args[0]) * loop.graph.length <= MAX_STACKED_BYTES
    )


def _is_batchable(node: Node) -> bool:
    if node.op in ("constant", "chain_step"):
        return True
    op = primitives.REGISTRY.get(node.op)
    return op is not None and node.op not in FALLIBLE_OPS and get_batch_rule(op) is not None


def _gains_from_batching(loop: LoopEditor, node: Node) -> bool:
    """Return whether `node` mostly loads a constant matrix, or computes on part of a vector."""
    if get_byte_count(node) * loop.graph.length > MAX_STACKED_BYTES or node.op in CHEAP_OPS:
        return False
    if node.op not in PRODUCT_OPS:
        return all(math.prod(x.shape) < _MIN_VECTOR_LENGTH for x in (node, *node.args))
    constant_bytes = sum(get_byte_count(x) for x in node.args if loop.is_constant(x))
    row_bytes = sum(get_byte_count(x) for x in (node, *node.args) if not loop.is_constant(x))
    return constant_bytes > 2 * row_bytes


def _batch_nodes(
    loop: LoopEditor, nodes: Iterable[Node], batched: dict[Node, Node]
) -> dict[Node, Node]:
    """Extend `batched`, which maps nodes of the body to their stacks in the enclosing graph.

    A node that is equal in all iterations gets no entry.
    """
    trace, shared = Trace(lambda name, dtype: True), dict(loop.constants)
    for node in nodes:
        if node in batched or node in shared:
            continue
        is_batched = tuple([arg in batched for arg in node.args])
        args = tuple([batched.get(arg) or shared.get(arg, arg) for arg in node.args])
        if not any(is_batched):
            shared[node] = node.replace_args(args)
            continue
        operands = [Tracer(arg, trace) for arg in args]
        params = (node.dtype,) if node.op == "cast" else node.static_params
        with override_mode(trace=trace):
            if node.op == "chain_step":
                operands[1] = primitives.step(operands[1])
            op = primitives.REGISTRY["chain" if node.op == "chain_step" else node.op]
            rule = get_batch_rule(op)
            assert rule is not None
            result = rule(op, Batch(loop.graph.length, is_batched), *operands, *params)
        batched[node] = result.node
    return batched
