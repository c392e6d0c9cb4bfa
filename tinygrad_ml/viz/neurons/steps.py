"""The steps through a `Network`: one per layer, in each direction."""

from functools import partial
from string.templatelib import Template
from typing import Any

import numpy as np

from tinygrad_ml.viz import html_labels
from tinygrad_ml.viz.formatting import format_equals, format_factor, format_number, summarize_value
from tinygrad_ml.viz.neurons.network import Network, WeightIndex
from tinygrad_ml.viz.neurons.render import draw_network, list_element_ids
from tinygrad_ml.viz.node_names import format_derivative_name
from tinygrad_ml.viz.steps import Step, StepSequence, format_line

MAX_WRITTEN_TERMS = 4
MAX_WRITTEN_ELEMENTS = 8


@np.errstate(all="ignore")
def build_network_steps(network: Network, forward: bool) -> StepSequence:
    columns = range(1, len(network.layers) + 1)
    if forward:
        steps = [
            Step(t"Start from the inputs", [t"{_format_vector('x', network.inputs)}"], "forward")
        ]
        steps += [_make_forward_step(network, column) for column in columns]
    else:
        lines = [t"Forward has computed every activation. Backward goes one layer at a time."]
        steps = [Step(t"Start at {network.loss_name}", lines, "back")]
    differentiated = [c for c in reversed(columns) if network.layers[c - 1].deltas is not None]
    steps += [_make_backward_step(network, column) for column in differentiated]
    passes = "forward and backward pass of" if forward else "backward pass from"
    symbols = [network.loss_name, *filter(None, network.input_labels)]
    render = partial(draw_network, network)
    return StepSequence(
        f"The {passes} {network.loss_name}", steps, network.notes, [], symbols, render
    )


@np.errstate(all="ignore")
def make_selection_panel(network: Network) -> str | None:
    """Return a panel that derives the gradient of the selected weight, if there is one."""
    if network.selection is None or not (
        lines := _format_weight_gradient(network, network.selection)
    ):
        return None
    lines[:0] = _format_delta(network, network.selection.layer + 1, network.selection.unit)
    return html_labels.make_text_panel("The highlighted weight", list(map(format_line, lines)))


def _make_forward_step(network: Network, column: int) -> Step:
    layer, unit = network.layers[column - 1], _choose_weight(network, column).unit
    affine = "z = W @ " + ("x" if column == 1 else "a") + " + b" * (layer.bias is not None)
    function = f"{layer.activation if layer.activation.isidentifier() else 'f'}(z)"
    activation = f"a = {function if layer.activation else 'z'}"
    terms = _format_products(layer.weight[unit], network.get_activations(column - 1))
    terms += "" if layer.bias is None else f" + {format_factor(layer.bias[unit])}"
    example = f"z = {terms} = {format_number(layer.pre_activations[unit])}"
    lines = [
        t"{_format_vector(affine, layer.pre_activations)}",
        t"For {network.get_unit_name(column, unit)}: {example}",
        t"{_format_vector(activation, layer.activations)}",
    ]
    circles, activations, _ = list_element_ids(network, column)
    title = Template(f"Forward through {_format_layer_name(network, column)}")
    return Step(title, lines, "forward", activations, circles)


def _make_backward_step(network: Network, column: int) -> Step:
    weight = _choose_weight(network, column)
    name = format_derivative_name(network.loss_name, "z")
    deltas = np.ma.filled(network.layers[column - 1].deltas, 0.0)
    lines = [t"{_format_vector(f'δ = {name}', deltas)}"]
    lines += _format_delta(network, column, weight.unit) + _format_weight_gradient(network, weight)
    circles, _, gradients = list_element_ids(network, column)
    title = Template(f"Back through {_format_layer_name(network, column)}")
    return Step(title, lines, "back", gradients, circles)


def _format_delta(network: Network, column: int, unit: int) -> list[Template]:
    """Derive one unit's δ from the next layer's, unless it has other contributions."""
    layer, name = network.layers[column - 1], network.get_unit_name(column, unit)
    if column == len(network.layers) or layer.slopes is None or layer.deltas is None:
        return []
    next_layer, delta, slope = network.layers[column], layer.deltas[unit], layer.slopes[unit]
    if next_layer.deltas is None or delta is np.ma.masked:
        return []
    weights, next_deltas = next_layer.weight[:, unit], np.ma.filled(next_layer.deltas, 0.0)
    tolerance = 1e-4 * abs(slope) * (np.abs(weights) @ np.abs(next_deltas))
    if not abs(slope * (weights @ next_deltas) - delta) <= tolerance:
        return []
    function = layer.activation if layer.activation.isidentifier() else "f"
    product = f"{format_factor(slope)} × ({_format_products(weights, next_deltas)})"
    return [t"For {name}: {f'δ = {function}′(z) × Σ w·δ = {product} = {format_number(delta)}'}"]


def _format_weight_gradient(network: Network, weight: WeightIndex) -> list[Template]:
    layer, target = (
        network.layers[weight.layer],
        network.get_unit_name(weight.layer + 1, weight.unit),
    )
    index: tuple[int, ...]
    if weight.input is None:
        grads, index, factor = layer.bias_grad, (weight.unit,), 1.0
        subject = t"The bias of {target}"
        left_side = format_derivative_name(network.loss_name, "b")
        formula = "δ × 1"
    else:
        grads, index = layer.weight_grad, (weight.unit, weight.input)
        factor = network.get_activations(weight.layer)[weight.input]
        source = network.get_unit_name(weight.layer, weight.input)
        subject = t"The weight from {source} to {target}"
        left_side = format_derivative_name(network.loss_name, "w")
        formula = f"δ × {source}"
    if grads is None or layer.deltas is None or grads[index] is np.ma.masked:
        return []
    delta, total = layer.deltas[weight.unit], grads[index]
    product = f"{formula} = {format_factor(delta)} × {format_factor(factor)}"
    product += f" = {format_number(delta * factor)}"
    if np.isclose(delta * factor, total, rtol=1e-4, atol=0.0, equal_nan=True):
        return [subject + t": {f'{left_side} = {product}'}"]
    return [
        subject + t" gets {product} from this example.",
        t"With its other examples and uses, {f'{left_side} = {format_number(total)}'}",
    ]


def _choose_weight(network: Network, column: int) -> WeightIndex:
    """Return the weight to use as a worked example: the selected one, or an early active one."""
    if network.selection is not None and network.selection.layer == column - 1:
        return network.selection
    deltas, inputs = network.layers[column - 1].deltas, network.get_activations(column - 1)
    unit = 0 if deltas is None else int(np.argmax(deltas[:MAX_WRITTEN_TERMS] != 0))
    return WeightIndex(column - 1, unit, int(np.argmax(inputs[:MAX_WRITTEN_TERMS] != 0)))


def _format_layer_name(network: Network, column: int) -> str:
    return "the output layer" if column == len(network.layers) else f"layer {column}"


def _format_products(left: Any, right: Any) -> str:
    pairs = zip(left[:MAX_WRITTEN_TERMS], right, strict=False)
    terms = [f"{format_factor(a, 3)}·{format_factor(b, 3)}" for a, b in pairs]
    return " + ".join(terms + ["…"] * (len(left) > MAX_WRITTEN_TERMS))


def _format_vector(name: str, vector: Any) -> str:
    if vector.size <= MAX_WRITTEN_ELEMENTS:
        return f"{name} {format_equals(vector, MAX_WRITTEN_ELEMENTS)}"
    return f"{name} ({summarize_value(vector)})"
