"""Detects non-finite values, unused parameters, a repeated softmax and unscaled inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.diagnostics.probe import PRODUCT_OPS, VIEW_OPS, Probe, Problem, compute_rms
from tinygrad_ml.diagnostics.report import Finding
from tinygrad_ml.engine.value import Value
from tinygrad_ml.training.structures import flatten_data

_MIN_OVERFLOW_OPERAND = 1e15
_MAX_INPUT_RMS, _MIN_INPUT_MAGNITUDE = 20.0, 0.02
_ADAPTED_OUTPUT_RMS_RANGE = (0.1, 10.0)  # of a first layer whose weights suit the inputs' scale
_LOGIT_LOSS_NAMES = ("cross_entropy", "binary_cross_entropy_with_logits")


def _is_finite(data: Any) -> bool:
    return bool(np.isfinite(data).all())


def check_stored_values(problem: Problem) -> Iterator[Finding]:
    """Report NaN in any weight or buffer, and infinity in a trainable one: a mask may hold it."""
    for name, leaf in problem.model._find_leaves():
        if np.isnan(leaf._data).any() or (leaf.requires_grad and not _is_finite(leaf._data)):
            yield Finding(
                "non_finite",
                problem.get_owner_name(name),
                f"{name} holds NaN or infinity. If training put it there, create the model again "
                "and lower the learning rate.",
            )
            return


def check_non_finite(probe: Probe) -> Iterator[Finding]:
    """Report the operation at which a non-finite loss or gradient originates."""
    if not np.isfinite(probe.loss):
        node = probe.loss_node
        while operands := [x for x in node._inputs if x is not None and not _is_finite(x._data)]:
            node = max(operands, key=lambda operand: bool(np.isnan(operand._data).any()))
        subject = f"The loss is {probe.loss}. The first NaN or infinity is the result of"
    elif not all(_is_finite(probe.cotangents.get(p, 0.0)) for p in probe.problem.parameter_names):
        node = next(v for v in reversed(probe.order) if not _is_finite(probe.cotangents.get(v, 0)))
        node = next(filter(probe.cotangents.__contains__, probe.consumers[node]))
        subject = "The loss is finite, but a gradient is NaN or infinite. It starts in the rule of"
    else:
        return
    layer = probe.layer_names.get(node)
    operands_data = [data for data in node._saved[: len(node._inputs)] if np.size(data)]
    ranges = " and ".join(f"[{np.min(data):.3g}, {np.max(data):.3g}]" for data in operands_data)
    yield Finding(
        "non_finite",
        layer,
        f"{subject} {node.op or 'a constant'}{' in the loss' if layer is None else ''}"
        f"{ranges and f', with operands in {ranges}'}. Keep the operands of log, sqrt and division "
        "away from 0, and use nn.cross_entropy or log_softmax in place of exp and log.",
    )
    magnitude = max((float(np.max(np.abs(data))) for data in operands_data), default=0.0)
    if node.op in PRODUCT_OPS | {"multiply"} and _MIN_OVERFLOW_OPERAND < magnitude < np.inf:
        yield Finding(
            "exploding_gradient",
            layer,
            f"The activations or gradients grow to {magnitude:.1e}, and then overflow. Start from "
            "smaller weights, or add normalisation layers.",
        )


def check_unused_parameters(probe: Probe, other_samples: Iterable[Problem]) -> Iterator[Finding]:
    """Report parameters that get no gradient, even on `other_samples`: routing may be random."""
    problem = probe.problem
    unused = [p for p in problem.parameter_names if p not in probe.cotangents]
    for sample in other_samples if unused else ():
        cotangents = Probe(sample).cotangents
        if not (unused := [parameter for parameter in unused if parameter not in cotangents]):
            return
    names_by_layer: dict[str, list[str]] = {}
    for parameter in unused:
        name = problem.parameter_names[parameter]
        names_by_layer.setdefault(problem.get_owner_name(name), []).append(name)
    called_layers = {problem.module_names.get(id(call.module)) for call in probe.calls}
    for layer, names in names_by_layer.items():
        cause = "The layer is never called: use it in forward, or remove it."
        if layer in called_layers:
            cause = (
                "Look for a result that is discarded, or detached by .detach(), .data, .numpy() or "
                "no_grad. To freeze a parameter on purpose, set requires_grad = False."
            )
        message = f"No gradient reaches {', '.join(names)}. {cause}"
        yield Finding("unused_parameter", layer, message)


def check_double_softmax(probe: Probe) -> Iterator[Finding]:
    for node in probe.order:
        if (source := _find_repeated_normalization(node)) is not None:
            name = "sigmoid" if source.op == "sigmoid" else "softmax"
            yield Finding(
                "double_softmax",
                probe.layer_names.get(source),
                f"The result of a {name} is used as logits, which are normalised again. Logits "
                "within [0, 1] cannot give a confident prediction, so the loss stalls above 0. "
                f"Remove the {name} from the model, and apply it only to predictions.",
            )
            return


def _find_repeated_normalization(node: Value) -> Value | None:
    """Return the node that gives probabilities to `node`, if `node` expects logits."""
    if node.op == "log_softmax" and (operand := node._inputs[0]) is not None:
        data, axes = node._saved
        source = _skip_views(operand)
        is_normalized = np.all(data >= 0) and np.allclose(np.sum(data, axes), 1, atol=1e-4)
        if is_normalized and source.op in ("exp", "divide", "multiply"):
            return source
    for scope in node._metadata.call_scopes if node._metadata else ():
        logits = scope.inputs[0] if scope.name in _LOGIT_LOSS_NAMES and scope.inputs else None
        if logits is not None and _skip_views(logits).op == "sigmoid":
            return _skip_views(logits)
    return None


def _skip_views(node: Value) -> Value:
    while node.op in VIEW_OPS and (operand := node._inputs[0]) is not None:
        node = operand
    return node


def check_input_scale(
    probe: Probe, column_names: Mapping[str, Sequence[object] | None]
) -> Iterator[Finding]:
    """Report inputs that are still far from unit scale when they reach the first weights."""
    inputs = flatten_data(probe.problem.x, "x")[1]
    for node in probe.first_uses:
        weight = probe.weight_uses[node]
        min_rms, max_rms = _ADAPTED_OUTPUT_RMS_RANGE
        is_adapted = probe.has_learned and min_rms < compute_rms([node._data]) < max_rms
        if node.op not in PRODUCT_OPS or is_adapted:
            continue
        is_first_operand = node._inputs[0] is not None and _skip_views(node._inputs[0]) is weight
        layer_input = node._saved[1 if is_first_operand else 0]
        tests: list[Callable[[Any], bool]] = [_is_too_large, _is_too_small]
        names = [
            name for test in tests if test(layer_input) for name, x in inputs.items() if test(x)
        ]
        if not names:
            continue
        # Of several unscaled inputs, report the one whose scale is nearest to the layer input's.
        log_rms = np.log(compute_rms([layer_input]))
        name = min(names, key=lambda name: abs(np.log(compute_rms([inputs[name]])) - log_rms))
        x, labels = inputs[name], column_names[name]
        subject, values = name, x
        if x.ndim == 2 and _is_too_large(x):
            index = int(np.argmax(_compute_feature_rms(x)))
            label = index if labels is None else repr(labels[index])
            subject, values = f"Column {label} of {name}", x[:, index]
        yield Finding(
            "unscaled_input",
            None,
            f"{subject} has mean {values.mean():.3g} and standard deviation {values.std():.3g}, "
            f"and reaches {probe.problem.parameter_names[weight]} unscaled. Initialisers and "
            "learning rates assume inputs of about 1. Standardise each feature, as in "
            "(x - x.mean(0)) / x.std(0), or divide pixels by 255.",
        )
        return


def _compute_feature_rms(data: Any) -> np.ndarray:
    squares = np.square(data, dtype=np.float64)
    return np.sqrt(squares.reshape(-1, squares.shape[-1] if squares.ndim > 1 else 1).mean(axis=0))


def _is_too_large(data: Any) -> bool:
    return bool(_compute_feature_rms(data).max() > _MAX_INPUT_RMS)


def _is_too_small(data: Any) -> bool:
    return bool(0 < np.abs(data).max() < _MIN_INPUT_MAGNITUDE)
