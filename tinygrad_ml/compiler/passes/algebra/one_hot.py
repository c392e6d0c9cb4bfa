"""Graph pass: turns a product with a one-hot operand, such as an identity matrix, into a gather.

A Jacobian starts from an identity matrix, so this removes its first matrix product.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.passes.algebra import nodes
from tinygrad_ml.compiler.passes.algebra.fallback import add_fallback
from tinygrad_ml.compiler.passes.algebra.nodes import CONTRACTION_OPS, apply_elementwise
from tinygrad_ml.compiler.passes.simplify import get_splat_value
from tinygrad_ml.engine.core.primitives import REGISTRY
from tinygrad_ml.engine.tracing.graph import Graph, Node, make_constant

MIN_AXIS_SIZE = 32  # of the one-hot operand; below it, the matrix product is as fast
_LINEAR_OPS = ("reshape", "transpose", "broadcast", "slice", "negative")


class _Pattern(NamedTuple):
    """An array that is zero wherever a node always is. If `is_exact`, it is the node's data."""

    array: NDArray[Any]
    is_exact: bool


def eliminate_one_hot_products(graph: Graph) -> Graph:
    """Rewrite each contraction in which one operand has a single nonzero term for each sum."""
    patterns: dict[Node, _Pattern] = {}
    rewrites = {}
    for node in graph.nodes:
        if node.op == "constant" and len(node.shape) > 1:
            array = node.static_params[0]
            if 0 < np.count_nonzero(array) * MIN_AXIS_SIZE <= array.size:
                patterns[node] = _Pattern(array, True)
        elif patterns and not patterns.keys().isdisjoint(node.args):
            if node.op not in CONTRACTION_OPS:
                if (pattern := _infer_pattern(node, patterns)) is not None:
                    patterns[node] = pattern
            elif node.dtype.kind == "f" and all(all(arg.shape) for arg in node.args):
                for index, arg in enumerate(node.args):
                    if arg in patterns and (gather := _build_gather(node, index, patterns[arg])):
                        rewrites[node] = gather
    return nodes.substitute_nodes(graph, rewrites)


def _infer_pattern(node: Node, patterns: dict[Node, _Pattern]) -> _Pattern | None:
    """Return the pattern of `node`, or None. NaN times zero is NaN, except in `chain`."""
    operands = [patterns.get(arg) for arg in node.args]
    scalars = [get_splat_value(arg) for arg in node.args]
    first = next(pattern for pattern in operands if pattern is not None)
    finite_scalars = [x for x in scalars if x is not None and np.isfinite(x)]
    if node.op in _LINEAR_OPS and (first.is_exact or node.op != "negative"):
        return first._replace(array=REGISTRY[node.op].forward(first.array, *node.static_params))
    if first.is_exact and node.dtype.kind == "f":
        with np.errstate(all="ignore"):
            if node.op == "cast":
                return _Pattern(first.array.astype(node.dtype), True)
            if node.op == "multiply" and finite_scalars:
                return _Pattern(np.broadcast_to(first.array * finite_scalars[0], node.shape), True)
    terms: list[_Pattern | None]
    if node.op in ("negative", "chain") or (node.op == "multiply" and finite_scalars):
        terms = [first]
    elif node.op == "chain_step":
        terms = operands[:1]
    elif node.op in ("add", "subtract", "where"):
        terms = [x for x, scalar in zip(operands[-2:], scalars[-2:], strict=True) if scalar != 0]
    else:
        return None
    is_nonzero = np.zeros(node.shape, bool)
    for term in terms:
        if term is None:
            return None
        is_nonzero |= term.array != 0
    return _Pattern(is_nonzero, False)


def _build_gather(node: Node, sparse_index: int, pattern: _Pattern) -> Node | None:
    """Return the equal of the contraction `node`, or None if its operand is not one-hot."""
    operand_labels, output_labels = nodes.get_axis_labels(node)
    sparse_sizes, dense_sizes = (
        {x: n for x, n in zip(operand_labels[i], node.args[i].shape, strict=True) if n > 1}
        for i in (sparse_index, 1 - sparse_index)
    )
    batch = [x for x in sparse_sizes if x in dense_sizes and x in output_labels]
    rows = [x for x in sparse_sizes if x not in dense_sizes]
    summed = [x for x in sparse_sizes if x not in output_labels]
    columns = [x for x in dense_sizes if x not in sparse_sizes]
    sizes = sparse_sizes | dense_sizes
    shape = [math.prod([sizes[x] for x in group]) for group in (batch, rows, summed)]
    if min(shape[1:]) < MIN_AXIS_SIZE:
        return None

    def arrange_operand(x: Node, own_sizes: dict[int, int], labels: list[int]) -> Node:
        x = nodes.apply_reshape(x, [*own_sizes.values()])
        return nodes.apply_transpose(x, [[*own_sizes].index(label) for label in labels])

    order = [[*sparse_sizes].index(label) for label in batch + rows + summed]
    array = pattern.array.reshape([*sparse_sizes.values()]).transpose(order).reshape(shape)
    # An element that no row selects could be NaN without the fallback noticing.
    if np.count_nonzero(array, axis=2).max() > 1 or not array.any(axis=1).all():
        return None
    indices = (array != 0).argmax(axis=2)
    flat_indices = indices + shape[2] * np.arange(indices.size).reshape(indices.shape)
    if pattern.is_exact:
        weights = make_constant(array.ravel()[flat_indices])
    else:
        sparse = arrange_operand(node.args[sparse_index], sparse_sizes, batch + rows + summed)
        weights = _gather_rows(nodes.apply_reshape(sparse, [array.size]), flat_indices)

    dense = arrange_operand(node.args[1 - sparse_index], dense_sizes, batch + summed + columns)
    column_shape = [sizes[label] for label in columns]
    table = nodes.apply_reshape(dense, [shape[0] * shape[2], *column_shape])
    selected = _gather_rows(table, indices + shape[2] * np.arange(shape[0])[:, None])
    weights = nodes.apply_reshape(weights, [*indices.shape, *[1] * len(columns)])
    result = apply_elementwise("multiply", selected, weights)
    result_sizes = {label: sizes[label] for label in batch + rows + columns}
    result = arrange_operand(result, result_sizes, [x for x in output_labels if x in sizes])
    return add_fallback(nodes.apply_reshape(result, node.shape), node, [node])


def _gather_rows(table: Node, indices: NDArray[Any]) -> Node:
    shape = (*indices.shape, *table.shape[1:])
    if np.array_equal(indices.ravel(), np.arange(table.shape[0])):
        return nodes.apply_reshape(table, shape)
    return Node("gather", (table, make_constant(indices)), (), shape, table.dtype)
