"""Builds nodes and substitutes them into a graph, and labels a node's axes as einsum does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.compiler.passes.simplify import simplify_graph
from tinygrad_ml.compiler.passes.views import resolve_slices
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph, Node, make_constant
from tinygrad_ml.engine.tracing.inference import broadcast_shapes

type Labels = tuple[int, ...]
CONTRACTION_OPS = ("matmul", "contract")
REDUCTION_OPS = ("sum", "max", *CONTRACTION_OPS)


def count_elements(node: Node) -> int:
    return math.prod(node.shape)


def get_axis_labels(node: Node) -> tuple[list[Labels], Labels]:
    """Return a label for each axis of each operand, and of the result.

    `node` is a reduction, a transposition, a broadcast or elementwise. An axis of size 1 may share
    its label with a longer one.
    """
    labels = tuple(range(len(node.shape)))
    if node.op == "transpose":
        return [labels], node.static_params[0]
    if node.op == "contract":
        left, right, labels = (tuple(map(ord, letters)) for letters in node.static_params)
        return [left, right], labels
    if node.op in ("sum", "max"):
        axes, keepdims = node.static_params
        labels = tuple(range(len(node.args[0].shape)))
        return [labels], tuple(
            [~a if a in axes else a for a in labels if keepdims or a not in axes]
        )
    operand_labels = [labels[len(labels) - len(arg.shape) :] for arg in node.args]
    if node.op == "matmul":
        left, right = operand_labels
        operand_labels = [(*left[:-1], -1), (*right[:-2], -1, right[-1])]
    return operand_labels, labels


def apply_elementwise(op: str, *operands: Node | float) -> Node:
    """Apply an `op` whose result has the dtype of its last node, which numbers adopt too."""
    dtype = [x.dtype for x in operands if isinstance(x, Node)][-1]
    args = tuple([x if isinstance(x, Node) else make_constant(dtype.type(x)) for x in operands])
    return Node(op, args, (), broadcast_shapes(*[arg.shape for arg in args]), dtype)


def apply_cast(x: Node, dtype: np.dtype[Any]) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), (), x.shape, dtype)


def apply_reshape(x: Node, shape: Sequence[int]) -> Node:
    return Node("reshape", (x,), (tuple(shape),), tuple(shape), x.dtype)


def apply_transpose(x: Node, order: Sequence[int]) -> Node:
    shape = tuple([x.shape[axis] for axis in order])
    return Node("transpose", (x,), (tuple(order),), shape, x.dtype)


def apply_slice(x: Node, slices: tuple[slice, ...]) -> Node:
    shape = tuple(map(len, resolve_slices(x.shape, slices)))
    return Node("slice", (x,), (slices,), shape, x.dtype)


def apply_reduction(op: str, x: Node, axes: Shape) -> Node:
    shape = tuple([size for axis, size in enumerate(x.shape) if axis not in axes])
    return Node(op, (x,), (axes, False), shape, x.dtype)


def substitute_nodes(graph: Graph, rewrites: dict[Node, Node]) -> Graph:
    """Replace each key of `rewrites` by its value, a new expression of earlier nodes; simplify."""
    if not rewrites:
        return graph
    nodes: list[Node] = []
    replacements: dict[Node, Node] = {}
    for original in graph.nodes:
        stack = [root := rewrites.get(original, original)]
        while stack:
            node = stack[-1]
            if missing := [arg for arg in node.args if arg not in replacements]:
                stack += missing
            elif stack.pop() not in replacements:
                replacements[node] = node.replace_args(tuple([replacements[x] for x in node.args]))
                nodes.append(replacements[node])
        replacements[original] = replacements[root]
    return simplify_graph(graph.replace_nodes(nodes, replacements))
