"""Extracts the layers of an MLP that has one scalar Value per weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.entry_terms import Entry
from tinygrad_ml.viz.neurons.network import (
    DenseLayer,
    Network,
    WeightIndex,
    make_structure_error,
    validate_example,
)
from tinygrad_ml.viz.neurons.source_graph import Activation, SourceGraph


class _Operand(NamedTuple):
    value: Value | None  # None for a plain number
    data: float


class _Connection(NamedTuple):
    weight: _Operand
    input: _Operand


@dataclass(eq=False)
class _Neuron:
    """A weighted sum. There is one for each example that a neuron was applied to."""

    result: Value
    connections: dict[Value | None, _Connection] = field(default_factory=dict)  # by weight
    bias: _Operand | None = None


def extract_scalar_network(
    graph: SourceGraph, example: int, selection: Entry | None
) -> tuple[Network, int] | None:
    """Return the network and its example count, or None if the graph has no weighted sum."""
    neurons = _find_neurons(graph)
    if not neurons:
        return None
    inputs = {c.input.value for neuron in neurons.values() for c in neuron.connections.values()}
    activations = {x: graph.trace_activation(x, neurons) for x in inputs if x is not None}
    output_neurons, example_count = _select_outputs(graph, neurons, activations, example)

    units = output_neurons
    outputs = [graph.trace_output_activation(unit.result) for unit in units]
    layers: list[DenseLayer] = []
    columns: list[list[list[_Operand | None]]] = []  # each unit's weights, then its bias
    while True:
        rows = _align_connections(units)
        layers.insert(0, _make_layer(graph, units, rows, outputs))
        columns.insert(
            0, [[*(c.weight for c in row), u.bias] for row, u in zip(rows, units, strict=True)]
        )
        operands = [connection.input for connection in rows[0]]
        outputs = [activations[x.value] for x in operands if x.value is not None]
        if not any(output.sources for output in outputs):
            break
        if len(outputs) < len(operands) or any(len(output.sources) != 1 for output in outputs):
            raise make_structure_error("a layer has a skip or a recurrent connection")
        units = [neurons[output.sources[0]] for output in outputs]

    locations = {
        operand.value: WeightIndex(layer, unit, None if input == len(row) - 1 else input)
        for layer, column in enumerate(columns)
        for unit, row in enumerate(column)
        for input, operand in enumerate(row)
        if operand is not None
    }
    if any(weight not in locations for neuron in neurons.values() for weight in neuron.connections):
        raise make_structure_error("this graph has several branches with different weights")
    network = Network(layers, np.array([x.data for x in operands]))
    network.input_labels = [None if x.value is None else x.value.label for x in operands]
    network.selection = None if selection is None else locations.get(selection.value)
    return network, example_count


def _find_neurons(graph: SourceGraph) -> dict[Value, _Neuron]:
    """Return the maximal sums of products with a weight and at most one bias, by result."""
    sums: dict[Value, _Neuron] = {}
    call_results = {call.result for call in graph.calls.calls if call.module is not None}
    for value in graph.trace.order:
        if value.shape or value._op not in (p.add, p.multiply):
            continue
        operands = list(map(_Operand, value._inputs, map(float, value._saved), strict=True))
        if value._op is p.multiply:
            if connection := _match_connection(graph, *operands):
                sums[value] = _Neuron(value, {connection.weight.value: connection})
            continue
        parts = [
            sums[x]
            for x in value._inputs
            if x in sums and x not in call_results and len(graph.consumers[x]) == 1
        ]
        others = [x for x in operands if all(x.value is not part.result for part in parts)]
        if not parts or any(x.value is not None and x.value._op is not None for x in others):
            continue
        biases = [part.bias for part in parts if part.bias is not None]
        biases += [x for x in others if x.value is not None or x.data]  # sum() starts from 0
        first, *rest = parts
        if len(biases) > 1 or any(w in first.connections for x in rest for w in x.connections):
            continue
        for part in parts:
            del sums[part.result]
        for part in rest:
            first.connections |= part.connections
        sums[value] = _Neuron(value, first.connections, biases[0] if biases else None)
    return sums


def _match_connection(graph: SourceGraph, a: _Operand, b: _Operand) -> _Connection | None:
    names = graph.calls.parameter_names
    candidates = [
        candidate
        for candidate in (_Connection(a, b), _Connection(b, a))
        if graph.is_parameter(candidate.weight.value)
        and (not names or candidate.weight.value in names)
    ]

    def rank_connection(connection: Any) -> tuple[bool, bool, int]:
        """Where both operands are trainable leaves, decide which is the weight."""
        weight = connection.weight.value
        label = (weight.label or "").lower()
        return label.startswith("w"), not label.startswith("x"), -len(graph.consumers[weight])

    return None if a.value is b.value else max(candidates, key=rank_connection, default=None)


def _select_outputs(
    graph: SourceGraph,
    neurons: dict[Value, _Neuron],
    activations: dict[Value, Activation],
    example: int,
) -> tuple[list[_Neuron], int]:
    """Return the last layer's neurons for one example, and the number of examples."""
    depths: dict[Value, int] = {}
    for z, neuron in neurons.items():
        inputs = (c.input.value for c in neuron.connections.values())
        sources = (source for x in inputs if x is not None for source in activations[x].sources)
        depths[z] = 1 + max(map(depths.__getitem__, sources), default=0)
    last_depth = max(depths.values())
    applications = defaultdict(list)  # of each output neuron, in the order of the examples
    for z in graph.evaluation_order:
        if depths.get(z) == last_depth:
            applications[frozenset(neurons[z].connections)].append(neurons[z])
    counts = set(map(len, applications.values()))
    if len(counts) > 1:
        raise make_structure_error("its output units were applied to different examples")
    (example_count,) = counts
    example = validate_example(example, example_count)
    return [instances[example] for instances in applications.values()], example_count


def _align_connections(units: list[_Neuron]) -> list[list[_Connection]]:
    """Return each unit's connections, in the order of the first unit's inputs."""
    rows = [list(unit.connections.values()) for unit in units]
    positions = {connection.input.value: i for i, connection in enumerate(rows[0])}
    input_data = [connection.input.data for connection in rows[0]]
    for row in rows:
        if len(row) == len(positions) and {c.input.value for c in row} == positions.keys():
            row.sort(key=lambda connection: positions[connection.input.value])
        # Plain numbers have no identity, and neither have repeated reads of x[0].
        elif not np.array_equal([c.input.data for c in row], input_data, equal_nan=True):
            raise make_structure_error("the units of one layer have different inputs")
    return rows


def _make_layer(
    graph: SourceGraph,
    units: list[_Neuron],
    rows: list[list[_Connection]],
    outputs: list[Activation],
) -> DenseLayer:
    names = dict.fromkeys(graph.get_activation_name(output) for output in outputs)
    layer = DenseLayer(
        np.array([[connection.weight.data for connection in row] for row in rows]),
        activation=" / ".join(name or "linear" for name in names) if any(names) else "",
        pre_activations=np.array([unit.result._data for unit in units]),
        activations=np.array([output.result._data for output in outputs]),
        deltas=_collect(graph.trace.get_grad, (unit.result for unit in units)),
        slopes=_collect(graph.compute_slopes, outputs),
    )
    grads = _collect(graph.get_grad, (c.weight.value for row in rows for c in row))
    layer.weight_grad = None if grads is None else grads.reshape(layer.weight.shape)
    if any(unit.bias for unit in units):
        biases = [unit.bias or _Operand(None, 0.0) for unit in units]
        layer.bias = np.array([bias.data for bias in biases])
        layer.bias_grad = _collect(graph.get_grad, (bias.value for bias in biases))
    return layer


def _collect(get_scalar: Callable[[Any], Any], keys: Iterable[Any]) -> Any:
    """Return an array of `get_scalar(key)`, masked where that is None, or None if all are."""
    scalars = [None if key is None else get_scalar(key) for key in keys]
    mask = [scalar is None for scalar in scalars]
    data = [0.0 if scalar is None else float(scalar) for scalar in scalars]
    return None if all(mask) else np.ma.array(data, mask=mask)
