"""What the loop passes share: an editable form of a `loop` node, and queries on nodes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.loop import LoopGraph

VIEW_OPS = frozenset(["reshape", "transpose", "slice", "broadcast", "windows"])
_LAYOUT_OPS = ("reshape", "transpose")
PRODUCT_OPS = frozenset(["matmul", "contract"])
# Computing one of these takes no longer than storing and loading its result.
CHEAP_OPS = VIEW_OPS | {
    *("add", "subtract", "multiply", "negative", "chain", "chain_step", "cast", "where", "join"),
    *("relu", "step", "sign", "abs", "maximum", "minimum", "less", "less_equal", "equal"),
    *("not_equal", "bitwise_and", "bitwise_or", "invert", "constant", "input"),
}
# The most that a pass adds to the stacked outputs of one loop.
MAX_STACKED_BYTES = 1 << 27


class LoopEditor:
    """The parts of a `loop` node, which `commit` writes back to it in place.

    Args:
        node: The loop.
        output_nodes: Its `loop_output` nodes, which `replace_output` changes in place.

    Attributes:
        carries: For each carry input, its initial value in the enclosing graph.
        carry_outputs: For each carry input, its next value.
        rows: For each row input, its operand.
        constants: For each constant input, its operand.
        stacked: For each row output, in order, the node.
        hoisted_checks: New nodes of the enclosing graph that have no reader, and precede the loop.
    """

    def __init__(self, node: Node, output_nodes: Iterable[Node] = ()) -> None:
        self.node, self._output_nodes = node, [*output_nodes]
        self.graph: LoopGraph = node.static_params[0]
        graph, operands = self.graph, self.graph.split_operands(node.args[1:])
        self.carries = dict(zip(graph.carry_inputs, operands[0], strict=True))
        self.carry_outputs = dict(zip(graph.carry_inputs, graph.carry_outputs, strict=True))
        self.rows = dict(zip(graph.row_inputs, operands[1], strict=True))
        self.constants = dict(zip(graph.constant_inputs, operands[2], strict=True))
        self.stacked = [*graph.row_outputs]
        self.nodes = [*graph.nodes]
        self.hoisted_checks: list[Node] = []

    @property
    def outputs(self) -> list[Node]:
        return [*self.carry_outputs.values(), *self.stacked]

    @property
    def runs_all_rows(self) -> bool:
        count = self.node.args[0]
        is_full = count.op == "constant" and count.static_params[0] == self.graph.length
        return bool(is_full) and not self.graph.has_exit_flag

    def add_row_input(self, operand: Node) -> Node:
        self.rows[node := Node("input", (), (), operand.shape[1:], operand.dtype)] = operand
        return node

    def add_constant_input(self, operand: Node) -> Node:
        self.constants[node := Node("input", (), (), operand.shape, operand.dtype)] = operand
        return node

    @property
    def stacked_byte_count(self) -> int:
        """The bytes that each iteration stacks."""
        return sum(map(get_byte_count, self.stacked))

    def is_constant(self, node: Node) -> bool:
        return node in self.constants or node.op == "constant"

    def _is_known_outside(self, node: Node) -> bool:
        """An operand is no stack if some iterations do not run: their rows must be zeros."""
        return self.runs_all_rows and (node in self.rows or self.is_constant(node))

    def get_output(self, index: int) -> Node:
        """Return a new `loop_output` node."""
        node, leading_shape = (
            self.outputs[index],
            (self.graph.length,) * (index >= len(self.carries)),
        )
        return Node("loop_output", (self.node,), (index,), leading_shape + node.shape, node.dtype)

    def replace_output(self, index: int, replacement: Node) -> None:
        """Make the enclosing graph read `replacement` in place of output `index`."""
        for node in self._output_nodes:
            if node.op == "loop_output" and node.static_params == (index,):
                node.op, node.args, node.static_params = "reshape", (replacement,), (node.shape,)

    def stack(self, node: Node) -> Node:
        """Return the values of `node` in all iterations, as a node of the enclosing graph."""
        shape = (self.graph.length, *node.shape)
        if self._is_known_outside(node):
            return self.rows.get(node) or Node(
                "broadcast", (self.constants.get(node, node),), (shape,), shape, node.dtype
            )
        if node not in self.stacked and node.op in _LAYOUT_OPS:
            is_reshape = node.op == "reshape"
            param = shape if is_reshape else (0, *[axis + 1 for axis in node.static_params[0]])
            return Node(node.op, (self.stack(node.args[0]),), (param,), shape, node.dtype)
        if node not in self.stacked:
            self.stacked.append(node)
        return self.get_output(len(self.carries) + self.stacked.index(node))

    def estimate_stacking_bytes(self, nodes: Iterable[Node]) -> int:
        """Return the bytes for each iteration that calling `stack` on all of `nodes` would add."""
        sources = set()
        for node in nodes:
            while node not in self.stacked and node.op in _LAYOUT_OPS:
                node = node.args[0]
            if not (node in self.stacked or self._is_known_outside(node)):
                sources.add(node)
        return sum(map(get_byte_count, sources))

    def substitute(self, replacements: dict[Node, Node]) -> None:
        """Replace nodes of the body by inputs or constants."""
        replacements = dict(replacements)
        for node in self.nodes:
            if node not in replacements:
                replacements[node] = node.replace_args(tuple([replacements[x] for x in node.args]))
        self.nodes = [*dict.fromkeys(replacements[node] for node in self.nodes)]
        self.carry_outputs = {x: replacements[y] for x, y in self.carry_outputs.items()}
        self.stacked = [replacements[node] for node in self.stacked]

    def commit(self) -> None:
        inputs = self.carries | self.rows | self.constants
        self.graph = replace(
            self.graph,
            nodes=sort_nodes([*inputs, *self.nodes, *self.outputs]),
            carry_inputs=[*self.carries],
            carry_outputs=[*self.carry_outputs.values()],
            row_inputs=[*self.rows],
            constant_inputs=[*self.constants],
            row_outputs=[*self.stacked],
        )
        self.node.args = (self.node.args[0], *inputs.values())
        self.node.static_params = (self.graph,)


def sort_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return `roots` and their dependencies in topological order, and else in the given order."""
    ordered: dict[Node, None] = {}
    for root in roots:
        stack = [root]
        while stack:
            if missing := [arg for arg in stack[-1].args if arg not in ordered]:
                stack += reversed(missing)
            else:
                ordered[stack.pop()] = None
    return [*ordered]


def has_same_rows(source: Node, loop: Node) -> bool:
    """Return whether `loop` visits exactly the rows that the loop `source` has visited."""
    source_graph, graph, count = source.static_params[0], loop.static_params[0], loop.args[0]
    if graph.has_exit_flag or graph.length != source_graph.length:
        return False
    if source_graph.has_exit_flag:
        index = source_graph.counter_index
        return count.op == "loop_output" and (*count.args, *count.static_params) == (source, index)
    return count is source.args[0]


def make_node(op: str, args: Iterable[Node], template: Node, *static_params: Any) -> Node:
    """Return a node that has the shape and dtype of `template`."""
    return Node(op, tuple(args), static_params, template.shape, template.dtype)


def get_byte_count(node: Node) -> int:
    return math.prod(node.shape) * node.dtype.itemsize
