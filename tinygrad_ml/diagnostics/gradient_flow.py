"""Detects gradients that vanish or explode between the model's output and its first layer."""

from collections.abc import Iterator

import numpy as np

from tinygrad_ml.diagnostics.probe import Probe, compute_norm, compute_rms
from tinygrad_ml.diagnostics.report import Finding, LayerStatistics
from tinygrad_ml.diagnostics.rollback import rollback_state
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value

_MIN_GAIN = 1e-4
_MAX_GAIN = 30.0
# Sensitivity is the gain times the first layer's output scale. Unlike the gain, it is unchanged
# when a normalisation layer amplifies small activations. Training increases it.
_MAX_SENSITIVITY, _MAX_LEARNED_SENSITIVITY = 100.0, 2000.0
_MAX_GATE_MAGNITUDE = 1e-4  # of a LayerScale or ReZero factor that counts as zero
_ZERO_WEIGHT_STEP = 0.1


def measure_layers(probe: Probe, nodes: list[Value]) -> list[LayerStatistics]:
    """Return the statistics of each weight that `nodes`, a subset of `weight_uses`, apply."""
    uses_by_weight: dict[Value, list[Value]] = {}
    for node in nodes:
        uses_by_weight.setdefault(probe.weight_uses[node], []).append(node)
    output_norm = compute_norm(probe.cotangents[output] for output in probe.outputs)
    return [
        LayerStatistics(
            probe.get_weight_layer(weight),
            probe.problem.parameter_names[weight],
            output_rms=compute_rms(node._data for node in uses),
            gradient_rms=compute_rms([probe.cotangents.get(weight, 0.0)]),
            gain=float(
                np.divide(compute_norm(probe.cotangents.get(v, 0.0) for v in uses), output_norm)
            ),
        )
        for weight, uses in uses_by_weight.items()
    ]


def _measure_first_layer(probe: Probe) -> LayerStatistics | None:
    """Return the first layer with the largest gain. Side branches may have small ones by design."""
    layers = measure_layers(probe, probe.first_uses)
    return max(layers, key=lambda layer: layer.gain, default=None)


def check_vanishing_gradient(probe: Probe) -> Iterator[Finding]:
    layer = _measure_first_layer(probe)
    if layer is None or not layer.gain < _MIN_GAIN or probe.has_learned:
        return
    if not _recovers_after_first_step(probe):
        yield Finding(
            "vanishing_gradient",
            layer.layer,
            f"The gradient that reaches {layer.weight_name} is {layer.gain:.1e} times the gradient "
            "at the model's output, so the first layers hardly learn. Use ReLU with "
            "nn.init.kaiming_normal_, normalisation layers, residual connections or fewer layers. "
            "Weights must not all start at or near zero.",
        )


def _recovers_after_first_step(probe: Probe) -> bool:
    """Return whether only zero-initialised parameters block the gradient, until their update."""
    zero_parameters = [
        parameter
        for parameter in probe.problem.parameter_names
        if np.any(probe.cotangents.get(parameter, 0.0))
        and np.max(np.abs(parameter._data)) <= (_MAX_GATE_MAGNITUDE if parameter.ndim < 2 else 0)
    ]
    if not zero_parameters:
        return False
    with rollback_state(probe.problem.model):
        for parameter in zero_parameters:
            parameter.data = -_ZERO_WEIGHT_STEP * np.sign(probe.cotangents[parameter])
        layer = _measure_first_layer(Probe(probe.problem))
    return layer is not None and layer.gain >= _MIN_GAIN


def check_exploding_gradient(probe: Probe) -> Iterator[Finding]:
    layer = _measure_first_layer(probe)
    if layer is None or not layer.gain > _MAX_GAIN:
        return
    # Large regression targets need a large sensitivity. Integer targets may be class labels.
    output_sizes = {output.size for output in probe.outputs}
    targets = get_leaves(probe.problem.y)
    quantities = (y for y in targets if y.dtype.kind == "f" or y.size in output_sizes)
    target_scale = max(compute_rms(quantities), 1.0)
    max_sensitivity = _MAX_LEARNED_SENSITIVITY if probe.has_learned else _MAX_SENSITIVITY
    if layer.gain * layer.output_rms > max_sensitivity * target_scale:
        yield Finding(
            "exploding_gradient",
            layer.layer,
            f"The gradient that reaches {layer.weight_name} is {layer.gain:.1e} times the gradient "
            "at the model's output, so a step of any usable size overshoots. Start from smaller "
            "weights (the default, or nn.init.kaiming_normal_), add normalisation layers, or clip "
            "with optim.clip_grad_norm_.",
        )
