"""The graph of a loop, which is the static parameter of a `loop` node.

`scan`, `cond` and `while_loop` are each recorded with two operations:

- `loop(count, *initial_carries, *row_operands, *constants)` runs at most `count` iterations, an
  int64 scalar. Its own value is an int64 scalar without a meaning.
- `loop_output(loop)` is the output `static_params[0]`. The final carries come first, then the
  stacked `row_outputs`, which are zero for the iterations that did not run.

A branch of `cond` is a loop of length 1 with a count of 0 or 1.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tinygrad_ml.engine.tracing.graph import Graph, Node, Port, Subgraph, make_hashable

UNBOUNDED_LENGTH = int(np.iinfo(np.int64).max)  # of a `while_loop` without `max_steps`


@dataclass(frozen=True, eq=False)
class LoopGraph(Subgraph):
    """One iteration of a loop, as a graph that uses no node of an enclosing graph.

    Attributes:
        nodes: In topological order. Some may be unused.
        carry_inputs: The inputs that receive `carry_outputs` of the previous iteration.
        row_inputs: The inputs that receive one row of an operand in each iteration.
        constant_inputs: The inputs that are equal in all iterations.
        row_outputs: The nodes whose values are stacked.
        length: The number of rows. A run uses only the first `count` of them.
        reverse: Whether the rows are visited from `count - 1` down to 0.
        has_exit_flag: Whether the loop ends early when `carry_inputs[0]` is false.
        counter_index: With an exit flag, the carry that counts the iterations from 0, if any.
    """

    nodes: list[Node]
    carry_inputs: list[Node]
    carry_outputs: list[Node]
    row_inputs: list[Node]
    constant_inputs: list[Node]
    row_outputs: list[Node]
    length: int
    reverse: bool = False
    has_exit_flag: bool = False
    counter_index: int | None = None

    @property
    def inputs(self) -> list[Node]:
        """The input of each operand after `count`."""
        return [*self.carry_inputs, *self.row_inputs, *self.constant_inputs]

    @property
    def outputs(self) -> list[Node]:
        return [*self.carry_outputs, *self.row_outputs]

    def split_operands[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Split one item for each of `inputs` into those of the carries, rows and constants."""
        start, stop = len(self.carry_inputs), len(self.carry_inputs) + len(self.row_inputs)
        return [*operands[:start]], [*operands[start:stop]], [*operands[stop:]]

    def make_output(self, loop: Node, index: int) -> Node:
        """Return the `loop_output` node for output `index` of `loop`."""
        node = self.outputs[index]
        shape = node.shape if index < len(self.carry_outputs) else (self.length, *node.shape)
        return Node("loop_output", (loop,), (index,), shape, node.dtype)

    def get_cache_key(self) -> tuple[object, ...]:
        ports = [Port(node, None) for node in self.inputs]
        ports += [Port(None, node) for node in self.outputs]
        counts = (len(self.carry_inputs), len(self.row_inputs), self.length, self.counter_index)
        return (*counts, self.reverse, self.has_exit_flag, Graph(self.nodes, ports).get_cache_key())

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} nodes, length {self.length}>"


def get_loop_graph(node: Node) -> LoopGraph | None:
    """Return the loop that `node` runs, or None if it runs none."""
    return node.static_params[0] if node.op == "loop" else None


def get_constant_signature(nodes: Iterable[Node]) -> list[object]:
    """Return the operations and constants of a trace. They differ if Python state has changed."""
    return [
        make_hashable(node.static_params) if node.op == "constant" else node.op
        for node in iter_all_nodes(nodes)
    ]


def iter_all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes`, and the nodes in the bodies of the loops among them."""
    for node in nodes:
        yield node
        if graph := get_loop_graph(node):
            yield from iter_all_nodes(graph.nodes)
