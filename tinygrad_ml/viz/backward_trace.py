"""A backward pass that records every intermediate cotangent and writes no `.grad`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Observer, override_mode
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.metadata import mark_call_scope
from tinygrad_ml.engine.tape.sparse import INDEX_OPS, add_at_index
from tinygrad_ml.engine.transforms.gradients import find_descendants
from tinygrad_ml.engine.value import Value, make_node

_CONVOLUTION_NAMES = ("conv1d", "conv2d", "convolution")


class BackwardTrace(Observer):
    """The graph of the ancestors of `outputs`, with the cotangent on each node and edge.

    `outputs` maps each Value to the name that its container gives it, or to "". Gradients are
    those of `root`: see `_select_root`. The edge into an index operation on a large array holds
    only the entries that were read, so that a loop over its rows takes linear time and memory.
    """

    def __init__(self, outputs: Mapping[Value, str], wrt: Value | None = None) -> None:
        self.root, self.wrt = _select_root(list(outputs)), wrt
        self.outputs = {**outputs} if wrt is None else {}
        self.outputs[self.root] = outputs.get(self.root, "total")
        self.operands: dict[Value, tuple[Value | None, ...]] = {}  # None: an inlined constant
        self.inputs: dict[Value, list[Value]] = {}  # the Values that a drawing shows as operands
        self.leaf_data: dict[Value, Any] = {}  # as of the forward pass
        self.edge_cotangents: dict[tuple[Value, Value], Any] = {}  # by (operand, result)
        self._sparse_edges: set[tuple[Value, Value]] = set()
        self.grads: dict[Value, Any] = {}

        root = self.root
        root_ancestors = topological_order(root)
        ancestors = dict.fromkeys(root_ancestors)
        if wrt is not None and wrt not in ancestors:
            raise ValueError(
                "the root does not depend on wrt. Pass the same Value that was an input, and "
                "look for a .data, .detach() or no_grad() between the two."
            )
        for output in self.outputs:
            if output not in ancestors:
                ancestors |= dict.fromkeys(topological_order(output, ancestors))
        self.order = self._link_operands(list(ancestors))
        self.visible_nodes = (
            set(self.order) if wrt is None else find_descendants(self.order, [wrt]) | {root}
        )
        self.active_nodes = {value for value in self.visible_nodes if value.requires_grad}
        self._differentiated_nodes = self.active_nodes.intersection(root_ancestors)

        # A non-scalar root has a cotangent only after backward(gradient).
        output_cotangent = np.ones(root.shape, root.dtype) if root.size == 1 else root._grad
        if output_cotangent is not None and root.requires_grad:
            with override_mode(observer=self):
                self.grads = backpropagate(root_ancestors, output_cotangent, self.active_nodes)
            self._add_sparse_edges(root_ancestors)

    def on_backward(self, node: Value, position: int, cotangent: Any) -> None:
        edge: Any = (node._inputs[position], node)
        previous = self.edge_cotangents.get(edge)
        self.edge_cotangents[edge] = cotangent if previous is None else previous + cotangent

    def accepts_sparse_cotangents(self) -> bool:
        return True

    def _add_sparse_edges(self, order: list[Value]) -> None:
        """Add the edges that `on_backward` did not see, and keep the consumers first."""
        dense_edges, self.edge_cotangents = self.edge_cotangents, {}
        for node in filter(self.grads.__contains__, reversed(order)):
            for operand in node._inputs:
                edge: Any = operand, node
                if edge in dense_edges:
                    self.edge_cotangents[edge] = dense_edges[edge]
                elif node._op in INDEX_OPS and operand is node._inputs[0] and operand in self.grads:
                    self.edge_cotangents[edge] = self.grads[node]
                    self._sparse_edges.add(edge)

    def add_edge_cotangent(self, total: Any, edge: tuple[Value, Value]) -> Any:
        """Return `total`, of the operand's shape, plus the cotangent on `edge`. It may reuse it."""
        if edge not in self._sparse_edges:
            return total + self.edge_cotangents[edge]
        add_at_index(total, edge[1], self.edge_cotangents[edge])
        return total

    def get_data(self, value: Value) -> Any:
        return self.leaf_data.get(value, value._data)

    def get_grad(self, value: Value) -> Any:
        """Return the gradient with respect to `value`, or None if it was not computed."""
        if not (self.grads and value in self._differentiated_nodes):
            return None
        return self.grads[value] if value in self.grads else np.zeros(value.shape)

    def _link_operands(self, ancestors: list[Value]) -> list[Value]:
        """Fill `operands`, `inputs` and `leaf_data`, and return the drawable nodes in order."""
        reached, order = {*self.outputs, self.wrt}, []
        for value in reversed(ancestors):
            if value not in reached:
                continue
            order.append(value)
            operands = []
            for operand, saved in zip(_get_operands(value), value._saved, strict=False):
                if operand is None and saved.ndim and saved.dtype.kind == "f":
                    operand = make_node(saved)  # a plain array, such as a batch of data
                    self.operands[operand], self.inputs[operand] = (), []
                    order.append(operand)
                elif operand is None or _is_plain_number(operand):
                    operand = None
                elif operand._op is None:
                    self.leaf_data[operand] = saved
                operands.append(operand)
            self.operands[value] = tuple(operands)
            reached.update(operands)
            self.inputs[value] = [operand for operand in operands if operand is not None]
            # Only the windows of a constant image are in the graph, but the user knows the image.
            for image in _list_constant_images(value) if value._metadata else ():
                self.inputs[value].insert(0, image)
                self.operands[image], self.inputs[image] = (), []
                order.append(image)
        return self._sort_chronologically(order)

    def _sort_chronologically(self, reversed_order: list[Value]) -> list[Value]:
        """Order depth-first, deepest operand first, so that a loop's steps run forwards."""
        depths = dict.fromkeys(reversed_order, 0)
        get_depth, inputs = depths.__getitem__, self.inputs
        for value in reversed(reversed_order):
            if inputs[value]:
                depths[value] = 1 + max(map(get_depth, inputs[value]))
        order: dict[Value, None] = {}
        expanded = set()
        stack = [value for value in (self.wrt, *reversed(self.outputs)) if value is not None]
        while stack:
            value = stack[-1]
            if value in expanded:
                order[stack.pop()] = None
            else:
                expanded.add(value)
                stack += sorted(inputs[value], key=get_depth, reverse=True)[::-1]
        return list(order)


def _select_root(outputs: list[Value]) -> Value:
    """Return the sum of the differentiable scalars in `outputs` that no other depends on.

    So `(loss, logits, penalty)` has the gradients of `loss`. Without scalars, return the last.
    """
    differentiable = [value for value in outputs if value.requires_grad]
    scalars = [value for value in differentiable if value.size == 1]
    if len(scalars) > 1:
        visited: dict[Value, None] = {}
        for value in scalars:
            if value not in visited:
                visited |= dict.fromkeys(topological_order(value, visited))
        operands = {operand for value in visited for operand in value._inputs}
        scalars = [value for value in scalars if value not in operands]
    if len(scalars) > 1:
        with override_mode(recording=True):
            return mark_call_scope(sum(scalars[1:], scalars[0]), "sum", scalars)
    return (scalars or differentiable or outputs)[-1]


def _list_constant_images(value: Any) -> list[Value]:
    scopes = value._metadata.call_scopes
    images = [scope.inputs[0] for scope in scopes if scope.name in _CONVOLUTION_NAMES]
    return [image for image in images if image._op is None and not image.requires_grad]


def _get_operands(value: Value) -> tuple[Value | None, ...]:
    # The initial cotangent of a gradient graph references the output but does not depend on it.
    return () if value._op is primitives.ones_like else value._inputs


def _is_plain_number(value: Value) -> bool:
    if value._op is primitives.ones_like:
        return value.size == 1
    return not (value.requires_grad or value.label or value.shape)
