"""Detects dead and saturated units, at the graph's nonlinearities."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy.special import bdtrc

from tinygrad_ml.diagnostics.probe import Probe
from tinygrad_ml.diagnostics.report import ActivationStatistics, Finding
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.value import Value

# About half of the ReLUs in a deep layer are inactive on every row at a default initialisation.
_MIN_DEAD_FRACTION = 0.75
_MAX_CHANCE_PROBABILITY = 1e-4
# Fewer dead units count if their inputs are this many times further from 0 than the live units'.
_MIN_DISTANT_DEAD_FRACTION, _MIN_DISTANCE_RATIO = 0.25, 4.0
# Beyond |x| = 3, the derivative of tanh is under 1% of its maximum. Training drives units there.
_SATURATION_INPUT, _LEARNED_SATURATION_INPUT = 3.0, 16.0
_MIN_SATURATED_FRACTION = 0.5


class Nonlinearity(NamedTuple):
    name: str
    dead_input: float | None = None  # for a rectifier: the input below which it passes no gradient
    input_scale: float = 1.0  # for a sigmoid curve: the factor that maps its input to tanh's


_RELU, _GELU = Nonlinearity("ReLU", 0.0), Nonlinearity("GELU", -4.0)
_SOFTPLUS, _SILU = Nonlinearity("softplus", -8.0), Nonlinearity("SiLU", -8.0)
_TANH, _SIGMOID = Nonlinearity("tanh"), Nonlinearity("sigmoid", input_scale=0.5)


class ActivationLayer(NamedTuple):
    """All applications of one nonlinearity after one weight, such as the steps of an RNN."""

    layer: str
    nonlinearity: Nonlinearity
    inputs: list[ndarray]
    is_output: bool


def find_activation_layers(probe: Probe) -> list[ActivationLayer]:
    hidden_nodes = set(probe.weight_uses)
    for node in reversed(probe.model_nodes):
        if not hidden_nodes.isdisjoint(probe.consumers[node]):
            hidden_nodes.add(node)
    groups: dict[tuple[Nonlinearity, Value, str, Shape], list[tuple[Value, ndarray]]] = {}
    for node in probe.model_nodes:
        if node in probe.upstream_weights and node.size and (match := _classify_node(probe, node)):
            key = match[0], probe.upstream_weights[node], probe.layer_names.get(node, "")
            groups.setdefault((*key, node.shape), []).append((node, np.atleast_2d(match[1])))
    module_names = [module_name for _, _, module_name, _ in groups]
    parent_names = {probe.problem.get_owner_name(n) for n in probe.problem.module_names.values()}
    layers = []
    for (nonlinearity, weight, name, _), pairs in groups.items():
        nodes, inputs = zip(*pairs, strict=True)
        # A function call in a container, or a reused module, is named after the preceding weight.
        if name in parent_names or module_names.count(name) > 1:
            name = probe.get_weight_layer(weight)
        is_output = hidden_nodes.isdisjoint(nodes)
        layers.append(ActivationLayer(name, nonlinearity, list(inputs), is_output))
    return layers


def _classify_node(probe: Probe, node: Value) -> tuple[Nonlinearity, ndarray] | None:
    """Return the nonlinearity that `node` computes and its input, or None."""
    operands = [
        (operand, data)
        for operand, data in zip(node._inputs, node._saved, strict=False)
        if operand is not None and operand in probe.upstream_weights
    ]
    if len(operands) != 1 or np.shape(operands[0][1]) != node.shape:
        return None
    ((operand, x),) = operands
    match node.op:
        case "relu":
            return _RELU, x
        case "normal_cdf":
            return _GELU, x
        case "logaddexp":
            return _SOFTPLUS, x
        case "tanh":
            return _TANH, x
        case "sigmoid":
            is_gated = not set(probe.consumers[operand]).isdisjoint(probe.consumers[node])
            return _SILU if is_gated else _SIGMOID, x
    # Other spellings, such as maximum(x, 0), x * (x > 0) or a user's primitive.
    is_relu = np.min(x) < 0 and np.array_equal(node._data, np.maximum(x, 0))
    return (_RELU, x) if is_relu else None


def measure_activations(layer: ActivationLayer) -> ActivationStatistics:
    if layer.nonlinearity.dead_input is None:
        fraction = _compute_saturated_fraction(layer, _SATURATION_INPUT)
        return ActivationStatistics(layer.layer, "saturated", fraction)
    is_dead, _, _ = _find_dead_units(layer, layer.nonlinearity.dead_input)
    return ActivationStatistics(layer.layer, "dead", float(is_dead.mean()))


def check_activations(probe: Probe, layers: list[ActivationLayer]) -> Iterator[Finding]:
    for layer in layers:
        if layer.nonlinearity.dead_input is None:
            yield from _check_saturation(probe, layer)
        else:
            yield from _check_dead_units(probe, layer, layer.nonlinearity.dead_input)


def _find_dead_units(layer: ActivationLayer, dead_input: float) -> tuple[ndarray, ndarray, ndarray]:
    """Return for each unit whether it is dead, its largest input, and its largest |input|."""
    inputs = np.concatenate(layer.inputs)
    candidates = []
    for unit_axis in dict.fromkeys((1, inputs.ndim - 1)):  # channels or features
        axes = tuple(axis for axis in range(inputs.ndim) if axis != unit_axis)
        maxima = inputs.max(axes)
        candidates.append((maxima <= dead_input, maxima, np.abs(inputs).max(axes)))
    return max(candidates, key=lambda candidate: candidate[0].mean())


def _check_dead_units(probe: Probe, layer: ActivationLayer, dead_input: float) -> Iterator[Finding]:
    is_dead, maxima, magnitudes = _find_dead_units(layer, dead_input)
    dead_count, unit_count = int(is_dead.sum()), is_dead.size
    if dead_count < unit_count:
        depths, live_magnitudes = dead_input - maxima, magnitudes[~is_dead]
        min_count = max(_MIN_DISTANT_DEAD_FRACTION * unit_count, 3)
        distant_count = np.sum(depths > _MIN_DISTANCE_RATIO * np.median(live_magnitudes))
        # By chance, the k units with the largest |input| are all dead with probability 2^-k.
        outlier_count = np.sum(depths > live_magnitudes.max())
        has_outliers = outlier_count >= min_count and 0.5**outlier_count < _MAX_CHANCE_PROBABILITY
        is_majority = (
            dead_count >= _MIN_DEAD_FRACTION * unit_count
            and _compute_binomial_tail(dead_count, unit_count) < _MAX_CHANCE_PROBABILITY
        )
        if distant_count < min_count and (probe.has_learned or not (has_outliers or is_majority)):
            return
    yield Finding(
        "dead_units",
        layer.layer,
        f"{dead_count} of {unit_count} {layer.nonlinearity.name} units are inactive on all "
        f"{probe.problem.row_count} rows, so they pass no gradient and cannot recover. "
        "Reinitialise the layer before them with a bias near 0. If they died in training, lower "
        "the learning rate or use nn.LeakyReLU.",
    )


def _compute_binomial_tail(count: int, trial_count: int) -> float:
    """Return the probability of at least `count` heads in `trial_count` fair coin flips."""
    return float(bdtrc(count - 1, trial_count, 0.5))


def _compute_saturated_fraction(layer: ActivationLayer, min_input: float) -> float:
    threshold = min_input / layer.nonlinearity.input_scale
    return float(np.mean([np.mean(np.abs(x) > threshold) for x in layer.inputs]))


def _check_saturation(probe: Probe, layer: ActivationLayer) -> Iterator[Finding]:
    if probe.has_learned and layer.is_output:
        return  # confident and correct predictions
    min_input = _LEARNED_SATURATION_INPUT if probe.has_learned else _SATURATION_INPUT
    if _compute_saturated_fraction(layer, min_input) > _MIN_SATURATED_FRACTION:
        yield Finding(
            "saturated_units",
            layer.layer,
            f"{_compute_saturated_fraction(layer, _SATURATION_INPUT):.0%} of the "
            f"{layer.nonlinearity.name} outputs are saturated, with a derivative under 1% of the "
            f"maximum: the median |input| is {np.median(np.abs(layer.inputs)):.3g}. Standardise "
            "the data, start from smaller weights (nn.init.xavier_uniform_), or normalise before "
            "the activation.",
        )
