"""Takes sums over the iterations out of a loop, as one large operation on stacked operands.

The gradient of a weight is such a sum of small products. In the loop, each reads and writes the
whole total. After it, they are one product with a long reduced axis.
"""

import string
from collections import Counter

from tinygrad_ml.compiler.passes.loops.graphs import (
    MAX_STACKED_BYTES,
    PRODUCT_OPS,
    LoopEditor,
    get_byte_count,
    make_node,
)
from tinygrad_ml.engine.tracing.graph import Node

# Stacking the operands of a term pays if they are smaller than the total, or than this.
_MIN_PROFITABLE_BYTES = 1 << 12
_SPARSE_OPS = ("scatter", "unslice")  # the gradients of indexing


def sink_sums(loop: LoopEditor) -> None:
    """Compute after the loop the terms of each carry that is only added to."""
    if loop.graph.length < 2:
        return
    sinker = _Sinker(loop)
    totals = {x: terms for x in loop.carries if (terms := sinker.list_added_terms(x))}
    sums: dict[Node, Node | None] = {}
    for _ in range(2):  # a term may only pay once a later one has stacked its operand
        for term in [term for terms in totals.values() for term in terms]:
            sums[term] = sums.get(term) or (sinker.sum_rows(term) if sinker.pays(term) else None)
    for index, carry in enumerate(loop.carries):
        if sunk_terms := [x for term in totals.get(carry, ()) if (x := sums[term])]:
            kept_terms = [term for term in totals[carry] if not sums[term]]
            loop.carry_outputs[carry] = _add_nodes([carry, *kept_terms])
            rest = loop.get_output(index) if kept_terms else loop.carries[carry]
            loop.replace_output(index, _add_nodes([rest, *sunk_terms]))
    loop.commit()


class _Sinker:
    def __init__(self, loop: LoopEditor) -> None:
        self._loop = loop
        self._use_counts = Counter([*[x for node in loop.nodes for x in node.args], *loop.outputs])

    def list_added_terms(self, carry: Node) -> list[Node]:
        """Return what each iteration adds to `carry`, or nothing if it has any other use."""
        terms, pending = [], [self._loop.carry_outputs[carry]]
        while pending:
            if self._is_private_sum(node := pending.pop()):
                pending += node.args
            else:
                terms.append(node)
        is_total = carry.dtype.kind == "f" and self._use_counts[carry] == 1 and carry in terms
        return [term for term in terms if term is not carry] if is_total else []

    def _is_private_sum(self, node: Node) -> bool:
        has_one_shape = all(arg.shape == node.shape for arg in node.args)
        return node.op == "add" and self._use_counts[node] == 1 and has_one_shape

    def _is_linear(self, node: Node) -> bool:
        is_unary = node.op in ("transpose", "reshape", "negative", "sum")
        return self._is_private_sum(node) or (is_unary and self._use_counts[node] == 1)

    def pays(self, term: Node) -> bool:
        loop = self._loop
        if loop.runs_all_rows and not loop.estimate_stacking_bytes([term]):
            return True
        if self._is_linear(term):
            return all(map(self.pays, term.args))
        # A product over all rows could take far longer than the few iterations that ran.
        ops = (*_SPARSE_OPS, *PRODUCT_OPS) if loop.runs_all_rows else _SPARSE_OPS
        if term.op not in ops or self._use_counts[term] > 1:
            return False
        byte_count = loop.estimate_stacking_bytes(term.args)
        return (
            byte_count <= max(get_byte_count(term), _MIN_PROFITABLE_BYTES)
            and (loop.stacked_byte_count + byte_count) * loop.graph.length <= MAX_STACKED_BYTES
            and (term.op != "matmul" or term.args[0].shape[:-2] == term.args[1].shape[:-2])
        )

    def sum_rows(self, term: Node) -> Node:
        """Return the sum of `term` over all iterations, as a node of the enclosing graph."""
        stack = self._loop.stack
        if not self._loop.estimate_stacking_bytes([term]):
            return make_node("sum", [stack(term)], term, (0,), False)
        if term.op == "sum" and not self._loop.estimate_stacking_bytes(term.args):
            axes = (0, *[axis + 1 for axis in term.static_params[0]])
            shape = tuple(n for i, n in enumerate(term.args[0].shape, 1) if i not in axes)
            total = Node("sum", (stack(term.args[0]),), (axes, False), shape, term.dtype)
            return make_node("reshape", [total], term, term.shape)
        if self._is_linear(term):
            return term.replace_args(tuple(map(self.sum_rows, term.args)))
        operands = [*map(stack, term.args)]
        if term.op == "unslice":
            return term.replace_args((make_node("sum", operands, term.args[0], (0,), False),))
        if term.op == "scatter":
            return make_node("scatter", operands, term, *term.static_params)
        batch = string.ascii_uppercase[: len(term.shape) - 2]
        a, b, result = term.static_params or (f"{batch}ik", f"{batch}kj", f"{batch}ij")
        label = chr(max(map(ord, a + b + "`")) + 1)  # one that is not in use
        return make_node("contract", operands, term, label + a, label + b, result)


def _add_nodes(terms: list[Node]) -> Node:
    total = terms[0]
    for term in terms[1:]:
        total = make_node("add", [total, term], total)
    return total
