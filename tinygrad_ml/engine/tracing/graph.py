"""The graph IR: a traced function as a list of primitives on whole arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitives import is_built_in
from tinygrad_ml.engine.core.types import Shape

# They may raise, so they run even if their result is unused.
FALLIBLE_OPS = ("check", "callback", "loop")


class Subgraph:
    """A static parameter that has nodes of its own: the `loop.LoopGraph` of a `loop` node."""

    nodes: list[Node]

    def get_cache_key(self) -> tuple[object, ...]:
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Node:
    """One array. `op` is the name of a primitive, or of an operation that only graphs have:

    - `input`: supplied at each call.
    - `constant`: `static_params[0]`.
    - `callback`: the primitive `static_params[0]`, with the other static parameters, evaluated in
      Python. It is a user's primitive, or one that the graph's consumer does not implement.
    - `loop` and `loop_output`: a run of a loop, and one of its results; see `loop.py`.
    - `chain_step`: `chain(args[0], step(args[1]))`, the gradient of a relu.
    - `triangular_contract`: a `contract` to a matrix that is undefined above its diagonal.
    - `rows`: rows `args[1]` of the caller's array `args[0]`, whose strides are `static_params[0]`.
    - `fused_scatter_add`: a sum of several `unslice` and `scatter` nodes; see `passes/merge.py`.
    - `scalar_program`: the results of many scalar operations; see `passes/scalar_bytecode.py`.
    """

    op: str
    args: tuple[Node, ...]
    static_params: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def calls_user_code(self) -> bool:
        """Whether it may have side effects, and static parameters that cannot be compared."""
        if self.op == "loop":
            return any(node.calls_user_code for node in self.static_params[0].nodes)
        return self.op == "callback" and not is_built_in(self.static_params[0])

    def replace_args(self, args: tuple[Node, ...]) -> Node:
        """Return the same operation applied to `args`."""
        if args == self.args:
            return self
        return Node(self.op, args, self.static_params, self.shape, self.dtype)


def make_constant(array: Any) -> Node:
    array = np.asarray(array)
    return Node("constant", (), (array,), array.shape, array.dtype)


@dataclass(frozen=True)
class Port:
    """External storage. It holds `input` on entry, and `output` after a successful run."""

    input: Node | None
    output: Node | None
    layout: Shape | None = None  # its strides, if the compiler may not choose them

    @property
    def node(self) -> Node:
        """A node that has the port's shape and dtype."""
        node = self.input or self.output
        assert node is not None
        return node


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # in topological order
    ports: list[Port]

    def replace_nodes(self, nodes: list[Node], replacements: dict[Node, Node]) -> Graph:
        """Return a graph of `nodes`, with `replacements` applied to the ports' outputs."""
        ports = [
            replace(p, output=p.output and replacements.get(p.output, p.output)) for p in self.ports
        ]
        return Graph(nodes, ports)

    def get_cache_key(self) -> tuple[Any, ...]:
        """Return a key that is equal for graphs that compile to the same program."""
        indices: dict[Node | None, int] = {node: n for n, node in enumerate(self.nodes)}
        nodes = [
            (
                n.op,
                tuple([indices[a] for a in n.args]),
                make_hashable(n.static_params),
                n.shape,
                n.dtype,
            )
            for n in self.nodes
        ]
        ports = [(indices.get(p.input), indices.get(p.output), p.layout) for p in self.ports]
        return (*nodes, *ports)

    def __str__(self) -> str:
        names = {node: f"v{n}" for n, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            args = [names[arg] for arg in node.args] + [
                _format_static_param(s) for s in node.static_params
            ]
            array_type = f"{node.dtype}{list(node.shape)}"
            lines.append(f"{names[node]}: {array_type} = {node.op}({', '.join(args)})")
        lines += [f"port {n} <- {names[p.output]}" for n, p in enumerate(self.ports) if p.output]
        return "\n".join(lines)


def make_hashable(static_param: Any) -> Any:
    if isinstance(static_param, np.ndarray):
        return static_param.tobytes()
    if isinstance(static_param, slice):
        return (static_param.start, static_param.stop, static_param.step)
    if isinstance(static_param, tuple | list):
        return tuple([make_hashable(part) for part in static_param])
    return static_param.get_cache_key() if isinstance(static_param, Subgraph) else static_param


def _format_static_param(static_param: Any) -> str:
    return (
        "..." if isinstance(static_param, np.ndarray) and static_param.ndim else str(static_param)
    )
