"""Graph pass: reduces a concatenation of outer products part by part, so that none is stored.

Flattened per-example gradients are such a concatenation.
"""

from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

from tinygrad_ml.compiler.passes.algebra import nodes
from tinygrad_ml.compiler.passes.algebra.nodes import REDUCTION_OPS
from tinygrad_ml.compiler.passes.algebra.products import GraphAnalysis, is_product
from tinygrad_ml.engine.tracing.graph import Graph, Node

MIN_ELEMENT_COUNT = 16_384
_MAX_PART_COUNT = 32  # each part gets kernels of its own


class _Split(NamedTuple):
    axis: int
    parts: list[Node]


def split_joins(graph: Graph) -> Graph:
    """Move each compressible `join` past the products and the reductions that use it."""
    if all(node.op != "join" for node in graph.nodes):
        return graph
    analysis, rewrites = GraphAnalysis(graph), {}
    splits: dict[Node, _Split] = {}
    for node in graph.nodes:
        if node.op == "join":
            is_large = nodes.count_elements(node) >= MIN_ELEMENT_COUNT
            if is_large and analysis.is_compressible(node) and (parts := _list_parts(node)):
                splits[node] = _Split(node.static_params[0] % len(node.shape), parts)
        elif not splits.keys().isdisjoint(node.args) and all(all(x.shape) for x in node.args):
            if node.op in REDUCTION_OPS:
                rewrites[node] = _combine_parts(node, *_apply_to_parts(node, splits))
            elif node.op == "transpose" or is_product(node):
                axis, parts = _apply_to_parts(node, splits)
                assert axis is not None
                splits[node] = _Split(axis, parts)
    return nodes.substitute_nodes(graph, rewrites)


def _list_parts(join: Node) -> list[Node]:
    """Return the operands of the nested joins `join`, or none if they are too many or empty."""
    parts: list[Node] = []
    stack = [join]
    while stack and len(parts) + len(stack) <= _MAX_PART_COUNT:
        node = stack.pop()
        if node.op == "join" and node.static_params == join.static_params:
            stack += reversed(node.args)
        elif all(node.shape):
            parts.append(node)
    return parts if not stack and len(parts) > 1 else []


def _apply_to_parts(node: Node, splits: dict[Node, _Split]) -> tuple[int | None, list[Node]]:
    """Return the split axis of `node`, or None if it is reduced, and `node` for each part."""
    operand_labels, output_labels = nodes.get_axis_labels(node)
    index = next(index for index, arg in enumerate(node.args) if arg in splits)
    split = splits[node.args[index]]
    label, sizes = operand_labels[index][split.axis], [x.shape[split.axis] for x in split.parts]
    operand_parts = []
    for arg, labels in zip(node.args, operand_labels, strict=True):
        if label in labels and arg.shape[axis := labels.index(label)] > 1:
            operand_parts.append(_split_operand(arg, axis, sizes, splits.get(arg)))
        else:
            operand_parts.append([arg] * len(sizes))
    parts = []
    for size, *args in zip(sizes, *operand_parts, strict=True):
        shape = [size if x == label else n for x, n in zip(output_labels, node.shape, strict=True)]
        parts.append(Node(node.op, tuple(args), node.static_params, tuple(shape), node.dtype))
    return output_labels.index(label) if label in output_labels else None, parts


def _split_operand(x: Node, axis: int, sizes: list[int], split: _Split | None) -> list[Node]:
    if split and split.axis == axis and [part.shape[axis] for part in split.parts] == sizes:
        return split.parts
    before, after = (slice(None),) * axis, (slice(None),) * (len(x.shape) - axis - 1)
    bounds = pairwise(accumulate(sizes, initial=0))
    return [nodes.apply_slice(x, (*before, slice(*pair), *after)) for pair in bounds]


def _combine_parts(reduction: Node, axis: int | None, parts: list[Node]) -> Node:
    if axis is None:
        op = "maximum" if reduction.op == "max" else "add"
        return reduce(partial(nodes.apply_elementwise, op), parts)
    return Node("join", tuple(parts), (axis,), reduction.shape, reduction.dtype)
