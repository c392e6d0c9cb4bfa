"""Finds elementwise expressions that only scale one large array by small ones.

The derivative of an elementwise function is one, for all the rows of a Jacobian together. It can
be computed once, on the small arrays.
"""

from typing import NamedTuple

from tinygrad_ml.compiler.passes.algebra.nodes import apply_elementwise, count_elements
from tinygrad_ml.compiler.passes.simplify import get_splat_value
from tinygrad_ml.engine.tracing.graph import Node, make_constant

_LINEAR_OPS = ("multiply", "chain", "divide", "negative", "add", "subtract", "where")
_MAX_NODE_COUNT = 24


class Scaling(NamedTuple):
    """The last of `nodes` is `base` times a coefficient, if both are finite."""

    base: Node
    nodes: tuple[Node, ...]  # in topological order

    def build_coefficient(self) -> Node:
        """Apply `nodes` to 1 instead of `base`."""
        coefficients = {self.base: make_constant(self.base.dtype.type(1))}
        for node in self.nodes:
            args = [coefficients.get(arg, arg) for arg in node.args]
            coefficients[node] = apply_elementwise(node.op, *args)
        return coefficients[self.nodes[-1]]


def find_scaling(node: Node, scalings: dict[Node, Scaling]) -> Scaling | None:
    """Return `node` as a scaling, given those of its operands; or None."""
    if node.op not in _LINEAR_OPS or node.dtype.kind != "f" or not node.shape:
        return None
    large = [arg for arg in node.args if count_elements(arg) == count_elements(node)]
    if not large or any(arg.shape != node.shape for arg in large):
        return None
    if node.op in ("add", "subtract", "where"):
        terms = [arg for arg in node.args[-2:] if get_splat_value(arg) != 0]
        is_linear = terms == large
    else:
        is_linear = len(large) == 1 and (node.op != "divide" or large[0] is node.args[0])
    parts = [scalings.get(arg) or Scaling(arg, ()) for arg in large]
    nodes = tuple(dict.fromkeys([*[x for part in parts for x in part.nodes], node]))
    if not is_linear or parts[0].base is not parts[-1].base or len(nodes) > _MAX_NODE_COUNT:
        return None
    return Scaling(parts[0].base, nodes)
