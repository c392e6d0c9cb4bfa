"""Guards a rewrite that is valid only for finite numbers.

Such a rewrite multiplies every element of its operands into some element of its result, so a finite
result proves it valid. Any other result is computed again, by NumPy and from the original nodes.
"""

from collections.abc import Container
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.primitives import REGISTRY
from tinygrad_ml.engine.tracing.graph import Node


def _recompute_unless_finite(result: Any, *args: Any) -> Any:
    """`args` are the leaves of the original expression, and then its instructions."""
    *values, instructions = args
    if np.isfinite(result).all():
        return result
    for op, operand_indices, static_params, *_ in instructions:
        operands = [values[index] for index in operand_indices]
        if op == "constant":
            values.append(static_params[0])
        elif op == "callback":
            values.append(static_params[0].forward(*operands, *static_params[1:]))
        else:
            values.append(REGISTRY[op].forward(*operands, *static_params))
    return values[-1]


recompute_unless_finite = Primitive(
    "recompute_unless_finite", "", _recompute_unless_finite, (), is_internal=True
)


def is_fallback(node: Node) -> bool:
    return node.op == "callback" and node.static_params[0] is recompute_unless_finite


def add_fallback(result: Node, original: Node, interior_nodes: Container[Node]) -> Node:
    """Return a callback that gives `result` if it is finite, and otherwise evaluates `original`.

    It evaluates the `interior_nodes` that `original` depends on. Their other operands are its own.
    """
    leaves: dict[Node, None] = {}
    interior: dict[Node, None] = {}

    def visit_node(node: Node) -> None:
        if node not in interior_nodes and node.op != "constant":
            leaves[node] = None
        elif node not in interior:
            for arg in node.args:
                visit_node(arg)
            interior[node] = None

    visit_node(original)
    indices = {node: index for index, node in enumerate([*leaves, *interior])}
    instructions = [  # the shape and the dtype complete the cache key of a constant
        (x.op, tuple([indices[arg] for arg in x.args]), x.static_params, x.shape, x.dtype)
        for x in interior
    ]
    static_params = (recompute_unless_finite, tuple(instructions))
    return Node("callback", (result, *leaves), static_params, result.shape, result.dtype)
