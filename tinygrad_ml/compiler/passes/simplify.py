"""Graph pass: constant folding, algebraic identities, CSE and dead code elimination."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.engine.core.linalg_primitives import DETERMINANT_OPS
from tinygrad_ml.engine.core.primitives import REGISTRY
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Graph, Node, make_constant, make_hashable

_MAX_UNROLLED_EXPONENT = 8
_DATA_MOVEMENT_OPS = ("reshape", "transpose", "broadcast", "slice", "unslice")


def simplify_graph(graph: Graph) -> Graph:
    interned: dict[Hashable, Node] = {}
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        args = tuple([replacements[arg] for arg in node.args])
        replacements[node] = _intern_node(interned, node.replace_args(args))
    return eliminate_dead_code(graph.replace_nodes(list(interned.values()), replacements))


def _intern_node(interned: dict[Hashable, Node], node: Node) -> Node:
    """Return the simplest form of `node`, adding it to `interned` unless an equal node is there."""
    if node.calls_user_code:
        return interned.setdefault(node, node)
    if _is_rewrite_candidate(node) and (
        rewritten := _rewrite_node(node, partial(_intern_node, interned))
    ):
        if rewritten.shape == node.shape:
            return rewritten
        broadcast = Node("broadcast", (rewritten,), (node.shape,), node.shape, node.dtype)
        return _intern_node(interned, broadcast)
    static_params = node.static_params and make_hashable(node.static_params)
    key = (node.op, node.args, static_params, node.dtype, node.shape)
    return interned.setdefault(node if node.op == "input" else key, node)


def eliminate_dead_code(graph: Graph) -> Graph:
    """Keep what the ports and fallible nodes need. Those go first, so state updates in place."""
    fallible_nodes = {node for node in graph.nodes if node.op in FALLIBLE_OPS}
    roots = {node for node in fallible_nodes if not _is_removable_callback(node)}
    roots.update(node for port in graph.ports for node in (port.input, port.output) if node)
    live_nodes = _find_live_nodes(graph, roots)
    early_nodes = _find_live_nodes(graph, fallible_nodes & live_nodes)
    other_nodes = live_nodes - early_nodes
    nodes = [node for group in (early_nodes, other_nodes) for node in graph.nodes if node in group]
    return Graph(nodes, graph.ports)


def _is_removable_callback(node: Node) -> bool:
    """Return whether `node` is a callback that raises for no data."""
    op = node.static_params[0] if node.op == "callback" else None
    return op is not None and (op.is_internal or op in DETERMINANT_OPS)


def _find_live_nodes(graph: Graph, roots: set[Node]) -> set[Node]:
    """Extend `roots` in place with all their dependencies, and return it."""
    for node in reversed(graph.nodes):
        if node in roots:
            roots.update(node.args)
    return roots


def get_splat_value(node: Node) -> Any:
    """Return the NumPy scalar that fills the constant `node`, or None if there is none."""
    while node.op in ("broadcast", "reshape", "transpose", "slice"):
        node = node.args[0]
    return node.static_params[0][()] if node.op == "constant" and not node.shape else None


def _is_uniform(array: NDArray[Any]) -> bool:
    """Return whether `array` has axes and elements, and all elements are bitwise equal."""
    return bool(
        array.ndim and array.size and array.tobytes() == array.flat[0].tobytes() * array.size
    )


def _is_rewrite_candidate(node: Node) -> bool:
    """A cheap filter that skips `_rewrite_node` for most nodes of a large graph."""
    for arg in node.args:
        if arg.op in ("constant", "broadcast", "reshape", "step"):
            return True
    return node.op == "constant" or node.op in _DATA_MOVEMENT_OPS


def _has_exact_reciprocal(scalar: Any) -> bool:
    fraction, exponent = math.frexp(scalar)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def _rewrite_data_movement(node: Node, intern_node: Callable[[Node], Node]) -> Node | None:
    """Drop an operation that moves nothing, and merge two reshapes or two transpositions."""
    (x,), op = node.args, node.op
    if op == "transpose":
        order = node.static_params[0]
        if x.op == op:
            order = tuple([x.static_params[0][axis] for axis in order])
            return intern_node(Node(op, x.args, (order,), node.shape, node.dtype))
        return x if order == tuple(range(len(order))) else None
    if op == "reshape" == x.op:
        return intern_node(node.replace_args(x.args))
    is_reversed = op.endswith("slice") and any((s.step or 1) < 0 for s in node.static_params[0])
    return x if x.shape == node.shape and not is_reversed else None


def _rewrite_node(node: Node, intern_node: Callable[[Node], Node]) -> Node | None:
    """Return a cheaper node that equals `node` after broadcasting, or None."""
    op, args = node.op, node.args
    if op == "constant":
        array = node.static_params[0]
        return intern_node(make_constant(array.flat[0])) if _is_uniform(array) else None
    if op in _DATA_MOVEMENT_OPS:
        return _rewrite_data_movement(node, intern_node)
    if op != "cast" and not (op in REGISTRY and REGISTRY[op].elementwise):
        return None

    def make_node(op: str, *args: Node) -> Node:
        shape = np.broadcast_shapes(*[arg.shape for arg in args])
        return intern_node(Node(op, args, (), shape, node.dtype))

    def make_literal(scalar: float) -> Node:
        return intern_node(make_constant(node.dtype.type(scalar)))

    scalars = [get_splat_value(arg) for arg in args]
    if all(scalar is not None for scalar in scalars):
        with np.errstate(all="ignore"):
            result = scalars[0] if op == "cast" else REGISTRY[op].forward(*scalars)
            return intern_node(make_constant(np.asarray(result).astype(node.dtype)))
    if op in ("multiply", "chain"):
        for scalar, factor, other in zip(scalars, args, args[::-1], strict=True):
            if scalar == 1:
                return other
            if op == "chain" and scalar is not None and scalar != 0 and math.isfinite(scalar):
                return make_node("multiply", other, factor)
            if op == "chain" and factor.op == "step" and node.dtype.kind == "f":
                return make_node("chain_step", other, factor.args[0])
    if op == "where" and scalars[0] is not None:
        return args[1] if scalars[0] else args[2]
    if op == "bitwise_and" and 0 in scalars:
        return make_literal(0)
    if op == "subtract" and scalars[1] == 0 and not np.signbit(scalars[1]):
        return args[0]
    if op == "divide" and scalars[1] is not None and _has_exact_reciprocal(scalars[1]):
        return make_node("multiply", args[0], make_literal(1 / scalars[1]))
    if op == "power" and scalars[1] is not None:
        base, exponent = args[0], float(scalars[1])
        if exponent in (0, 1):
            return base if exponent else make_literal(1)
        if exponent == 0.5:
            return make_node("sqrt", base)
        if exponent.is_integer() and 1 < exponent <= _MAX_UNROLLED_EXPONENT:
            return make_node("multiply", make_node("power", base, make_literal(exponent - 1)), base)
        if exponent.is_integer() and -_MAX_UNROLLED_EXPONENT <= exponent < 0:
            reciprocal = make_node("divide", make_literal(1), base)
            return make_node("power", reciprocal, make_literal(-exponent))
    return None
