"""Rewrites a graph so that each result of a call with several, such as an LSTM, can be one box.

A box has one output, and owns the nodes inside it. The results of one call share their nodes, so
each gets copies. The copied graph has the same values and gradients outside those calls.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.tape.metadata import RESULT_SEPARATOR, NodeMetadata
from tinygrad_ml.engine.value import Value, make_node


def separate_results(
    outputs: Mapping[Value, str], wrt: Value | None
) -> tuple[Mapping[Value, str], Value | None]:
    """Return the counterparts of `outputs` and `wrt` in the rewritten graph.

    The graph is unchanged if it uses a node inside such a call, as a forward hook can.
    """
    order = _sort_outer_nodes(outputs)
    interiors = {
        value: topological_order(value, inputs)[:-1]
        for value in order
        if (inputs := _get_call_inputs(value)) is not None
    }
    exposed = {value for value in (*order, wrt) if value is not None and value._op is not None}
    if not interiors or any(not exposed.isdisjoint(nodes) for nodes in interiors.values()):
        return outputs, wrt

    copies: dict[Any, Value] = {}
    for value in order:
        if value in interiors:
            local = {x: copies[x] for x in _get_call_inputs(value) or () if x in copies}
            for node in interiors[value]:
                if node._op is not None or not (node.requires_grad or node.label):
                    local[node] = _copy_node(node, local)
            copies[value] = _copy_node(value, local)
        elif any(operand in copies for operand in value._inputs):
            copies[value] = _copy_node(value, copies)
    for value, duplicate in copies.items():
        if value._metadata is not None:
            duplicate._metadata = _copy_metadata(value._metadata, copies)
    outputs = {copies.get(value, value): name for value, name in outputs.items()}
    return outputs, copies.get(wrt, wrt)


def _get_call_inputs(value: Value) -> tuple[Value, ...] | None:
    """Return the inputs of the call of which `value` is one of several results, or else None."""
    scopes = value._metadata.call_scopes if value._metadata else ()
    return next((scope.inputs for scope in scopes[::-1] if RESULT_SEPARATOR in scope.name), None)


def _sort_outer_nodes(outputs: Iterable[Value]) -> list[Value]:
    """Return the nodes outside the calls with several results, each after its inputs."""
    order: dict[Value, None] = {}
    expanded, stack = set(), list(outputs)
    while stack:
        value = stack[-1]
        if value in expanded:
            order[stack.pop()] = None
        else:
            expanded.add(value)
            call_inputs = _get_call_inputs(value)
            inputs = value._inputs if call_inputs is None else call_inputs
            stack += [x for x in inputs if x is not None and x not in expanded]
    return list(order)


def _copy_node(node: Value, copies: Mapping[Any, Value]) -> Value:
    duplicate = make_node(node._data, node._op, tuple([copies.get(x, x) for x in node._inputs]))
    duplicate._saved, duplicate._grad = node._saved, node._grad
    duplicate.requires_grad = node.requires_grad
    return duplicate


def _copy_metadata(metadata: NodeMetadata, copies: Mapping[Any, Value]) -> NodeMetadata:
    duplicate = copy.copy(metadata)
    duplicate.call_scopes = tuple(
        scope._replace(inputs=tuple([copies.get(x, x) for x in scope.inputs]))
        for scope in metadata.call_scopes
    )
    return duplicate
