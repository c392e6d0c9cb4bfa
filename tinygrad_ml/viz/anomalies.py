"""Finds the nodes of a graph where a gradient vanishes, or where a NaN originates."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.colors import MIN_RELATIVE_GRADIENT, VANISHING_THRESHOLD
from tinygrad_ml.viz.formatting import compute_rms

_LOSS_OPS = (p.power, p.log, p.log1p, p.log_softmax, p.logaddexp)


def find_vanishing_nodes(trace: BackwardTrace) -> set[Value]:
    """Return the nodes whose gradient is small because the backward pass attenuated it.

    A gradient is also small when a mean spreads it over many entries, when most units are dead,
    when a sum over examples cancels, and when the loss is near 0. None of those counts.
    """
    if not trace.grads:
        return set()
    threshold = MIN_RELATIVE_GRADIENT * _get_reference_norm(trace)
    norms = {value: _compute_l1_norm(grad) for value, grad in trace.grads.items()}
    if not any(0 < norm < threshold for norm in norms.values()):
        return set()
    # The norm that each gradient would have if sums over examples or features did not cancel.
    strengths: dict[Value, float] = defaultdict(float, {trace.root: norms[trace.root]})
    for (operand, result), cotangent in trace.edge_cotangents.items():  # consumers come first
        strength = _compute_l1_norm(cotangent)
        assert result._op is not None
        if strength and not (result._op.elementwise and operand.size == result.size):
            is_unary = len(trace.inputs[result]) == 1
            strength = max(strength, strengths[result] if is_unary else norms[result])
        strengths[operand] += strength
    return {
        value
        for value, strength in strengths.items()
        if strength < threshold and 0 < compute_rms(trace.grads[value]) < VANISHING_THRESHOLD
    }


def find_non_finite_origins(trace: BackwardTrace) -> dict[Value, str]:
    """Map each node that makes a NaN from operands without one to a description, in order.

    The backward pass is searched only if the forward pass has no NaN. If neither has one, an
    infinite root is traced to its origin.
    """
    if origins := _find_forward_origins(trace, "NaN", _has_nan):
        return origins
    nan_gradients = {value for value, grad in trace.grads.items() if _has_nan(grad)}
    for (_, result), cotangent in trace.edge_cotangents.items() if nan_gradients else ():
        if _has_nan(cotangent) and result not in nan_gradients:
            origins[result] = f"NaN gradient starts here, in {result.op}"
    if origins or not _has_inf(trace.root._data):
        return origins
    return _find_forward_origins(trace, "inf", _has_inf)


def _find_forward_origins(
    trace: BackwardTrace, name: str, predicate: Callable[[Any], Any]
) -> dict[Value, str]:
    affected = dict.fromkeys(value for value in trace.order if predicate(trace.get_data(value)))
    return {
        value: f"{name} starts here, in {value.op if value._op else 'an input'}"
        for value in affected
        if affected.keys().isdisjoint(trace.inputs[value])
    }


def _has_nan(data: Any) -> bool:
    return bool(np.isnan(data).any()) if type(data) is np.ndarray else math.isnan(data)


def _has_inf(data: Any) -> bool:
    return bool(np.isinf(data).any())


def _compute_l1_norm(data: Any) -> float:
    return float(np.abs(data).sum() if type(data) is np.ndarray else abs(data))


def _get_reference_norm(trace: BackwardTrace) -> float:
    """Return the gradient norm to expect: the root's, times its value if it is a loss below 1."""
    norm = _compute_l1_norm(trace.grads[trace.root])
    root_magnitude = _compute_l1_norm(trace.root._data)
    if math.isnan(root_magnitude) or root_magnitude >= 1:
        return norm
    is_loss = any(
        value._op in _LOSS_OPS or (value._op is p.multiply and len(set(value._inputs)) == 1)
        for value in trace.order
    )
    return norm * root_magnitude if is_loss else norm
