"""Describes a computation graph or a module as a `Network`."""

from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import evaluation_mode, override_mode
from tinygrad_ml.engine.random import use_private_stream
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.arguments import Index, collect_outputs
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.drawing import truncate_text
from tinygrad_ml.viz.entry_terms import Entry
from tinygrad_ml.viz.module_diagram import is_neuron
from tinygrad_ml.viz.neurons.network import DenseLayer, Network, make_structure_error
from tinygrad_ml.viz.neurons.scalar_layers import extract_scalar_network
from tinygrad_ml.viz.neurons.source_graph import SourceGraph
from tinygrad_ml.viz.neurons.tensor_layers import extract_tensor_network
from tinygrad_ml.viz.node_names import MAX_SYMBOL_LENGTH


def extract_network(root: Any, wrt: Value | None, index: Index | None, example: int) -> Network:
    """Describe the MLP in the graph of `root`, with the activations of one `example`."""
    if wrt is not None and index is None and wrt.size != 1:
        raise TypeError(
            f'wrt has shape {wrt.shape}, but detail="neurons" highlights one weight: '
            f"pass index too, as in index={(0,) * wrt.ndim}"
        )
    selection = None if wrt is None else Entry(wrt, index or (0,) * wrt.ndim)
    with override_mode(observer=None), np.errstate(all="ignore"):
        trace = BackwardTrace(collect_outputs(root))
        if not trace.root.requires_grad:
            raise ValueError(
                "root is a constant, so no layers were recorded for it. Compute it outside "
                'no_grad() and tg.jit, or write tg.draw(model, detail="neurons").'
            )
        graph = SourceGraph(trace, trace.get_grad)
        network, example_count = _extract_layers(graph, example, selection)
    if selection is not None and network.selection is None:
        raise ValueError('wrt is not a weight or a bias of the network that detail="neurons" found')

    name = trace.root.label or trace.outputs[trace.root] or "L"
    network.loss_name = truncate_text(name, MAX_SYMBOL_LENGTH)
    if not trace.grads:
        network.notes.append("No gradients: the root is not a scalar. Draw a loss made from it.")
    unrecorded = graph.calls.parameter_names.keys() - graph.evaluation_order.keys()
    if not all(parameter.requires_grad for parameter in unrecorded):
        network.notes.append("Frozen layers on constant inputs record no graph, and are not drawn.")
    if example_count > 1:
        network.notes.append(
            f"Units show example={example % example_count} of a batch of {example_count:,}."
            + " Each weight's gradient sums over the batch." * bool(trace.grads)
        )
    return network


def extract_module_network(model: Any) -> Network:
    """Describe the MLP `model`, with the gradients in `.grad`, by running it on a row of zeros."""
    with override_mode(observer=None, recording=True), np.errstate(all="ignore"):
        trace = BackwardTrace(collect_outputs(_run_on_zeros(model)))
        graph = SourceGraph(trace, lambda parameter: parameter._grad)
        # Modules that return lists, as scalar networks do, leave no call in the graph.
        graph.calls.parameter_names = {value: name for name, value in model.named_parameters()}
        network, _ = _extract_layers(graph, 0, None)
    layers = [
        DenseLayer(layer.weight, layer.bias, layer.activation, layer.weight_grad, layer.bias_grad)
        for layer in network.layers
    ]
    notes = ["Gradients are those in .grad."] * any(x.weight_grad is not None for x in layers)
    return replace(network, layers=layers, inputs=None, notes=notes)


def _extract_layers(
    graph: SourceGraph, example: int, selection: Entry | None
) -> tuple[Network, int]:
    result = extract_tensor_network(graph, example, selection)
    result = result or extract_scalar_network(graph, example, selection)
    if result is None:
        raise make_structure_error("this graph has no weighted sum such as x @ weight + bias")
    return result


def _run_on_zeros(model: Any) -> Any:
    """Call `model` on one row, whose width is the first that fits among its layers' widths."""
    neurons = [module for module in model.modules() if is_neuron(module)]
    widths = [len(neuron.w) for neuron in neurons]
    widths += [n for weight in model.parameters() if weight.ndim <= 2 for n in weight.shape[::-1]]
    first_error = None
    for width in dict.fromkeys(widths):
        row = [Value(0.0) for _ in range(width)] if neurons else Value(np.zeros((1, width)))
        try:
            with evaluation_mode(), use_private_stream(0):
                return model(row)
        except (ValueError, TypeError, IndexError) as error:
            first_error = first_error or error
    name = type(model).__name__
    raise make_structure_error(f"{name} does not accept one row of features") from first_error
