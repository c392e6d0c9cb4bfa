"""Graph pass: factors a matrix once for all its solves, inverses and determinants."""

from typing import Any

import numpy as np
lazy from scipy import linalg as scipy_linalg

from tinygrad_ml.engine.core import linalg_primitives as linalg
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tracing.graph import Graph, Node

_LU_CONSUMERS = (linalg.solve, linalg.inv, *linalg.DETERMINANT_OPS)


def _compute_lu(a: Any) -> Any:
    """Return float64 [L + U - I, rows, signs] of shape (..., n, n + 2), where a[rows] = L @ U.

    The product of `signs` is the sign of the permutation.
    """
    permutation, lower, upper = scipy_linalg.lu(a.astype(np.float64), check_finite=False)
    signs = np.ones(a.shape[:-1])
    signs[..., 0] = np.linalg.det(permutation)
    pivoting = np.stack([permutation.argmax(-2), signs], -1)
    return np.concatenate([np.tril(lower, -1) + upper, pivoting], -1)


lu = Primitive("lu", "", _compute_lu, (), is_internal=True)


def share_lu_factors(graph: Graph) -> Graph:
    """Give each callback that needs the LU factors of its first operand a further operand.

    It is the result of `lu`. For a transposed matrix it is the transpose of that result.
    """
    if not any(map(_needs_lu_factors, graph.nodes)):
        return graph
    nodes: list[Node] = []
    replacements: dict[Node, Node] = {}
    factors: dict[Node, Node] = {}
    for node in graph.nodes:
        args = tuple([replacements[arg] for arg in node.args])
        if _needs_lu_factors(node):
            *batch_shape, size, _ = args[0].shape
            order = (*range(len(batch_shape)), len(batch_shape) + 1, len(batch_shape))
            is_transposed = args[0].op == "transpose" and args[0].static_params == (order,)
            matrix = args[0].args[0] if is_transposed else args[0]
            if matrix not in factors:
                shape = (*batch_shape, size, size + 2)
                factors[matrix] = Node("callback", (matrix,), (lu,), shape, FLOAT64)
                nodes.append(factors[matrix])
            args += (factors[matrix],)
            if is_transposed:
                shape = (*batch_shape, size + 2, size)
                nodes.append(Node("transpose", args[-1:], (order,), shape, FLOAT64))
                args = (*args[:-1], nodes[-1])
        replacements[node] = node.replace_args(args)
        nodes.append(replacements[node])
    return graph.replace_nodes(nodes, replacements)


def _needs_lu_factors(node: Node) -> bool:
    return (
        node.op == "callback"
        and node.static_params[0] in _LU_CONSUMERS
        and len(node.args) == len(node.static_params[0].vjp_rules)
        and all(all(arg.shape) and arg.dtype.kind == "f" for arg in node.args)
    )
