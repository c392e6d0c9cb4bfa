"""Computes a symmetric matrix product, such as `x.T @ (d * x)`, from its lower triangle."""

from collections import Counter

import numpy as np

from tinygrad_ml.compiler.passes.algebra import nodes
from tinygrad_ml.compiler.passes.algebra.products import STORE_COST, Product
from tinygrad_ml.engine.tracing.graph import Node, make_constant

DIAGONAL_WIDTH = 24  # the register tiles that touch the diagonal are computed whole


def is_symmetric(product: Product) -> bool:
    """Return whether `product` is a square matrix whose transpose has the same factors."""
    labels = product.output_labels
    if len(labels) != 2 or product.sizes[labels[0]] != product.sizes[labels[1]]:
        return False
    exchange = dict(zip(labels, labels[::-1], strict=True))
    exchanged = [
        factor._replace(labels=tuple([exchange.get(label, label) for label in factor.labels]))
        for factor in product.factors
    ]
    return Counter(exchanged) == Counter(product.factors)


def estimate_triangular_cost(full_cost: int, size: int) -> int:
    """Return the cost of `mirror_lower_triangle`, for a contraction that costs `full_cost`."""
    return full_cost * (size + DIAGONAL_WIDTH) // (2 * size) + 2 * STORE_COST * size * size


def mirror_lower_triangle(node: Node) -> Node:
    """Return the equal of a symmetric `contract` node."""
    lower = Node("triangular_contract", node.args, node.static_params, node.shape, node.dtype)
    indices = np.arange(node.shape[0], dtype=node.dtype)
    columns, rows = make_constant(indices), make_constant(indices[:, None])
    is_lower = Node("less_equal", (columns, rows), (), node.shape, np.dtype(bool))
    return nodes.apply_elementwise("where", is_lower, lower, nodes.apply_transpose(lower, (1, 0)))
