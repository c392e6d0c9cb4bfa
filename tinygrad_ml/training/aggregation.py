"""Combines the losses of batches into the loss that one batch of all their rows would have.

A mean over rows is weighted by the batch's row count, and a sum is added up. A mean that is
weighted by class, or that ignores some labels, has its own denominator in each batch. It may be
one term of a larger loss, so the step also reports the derivative with respect to it.

A compiled loop returns one array, so each step encodes its report as a vector. The loss, which
is finite, comes first. `_SUM_MARKER` follows if the loss is a sum; otherwise `_TERM_MARKER` and
(value, denominator, derivative) follow for each weighted mean.
"""

import math
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.transforms.gradients import find_descendants
from tinygrad_ml.engine.value import Value

type LossTerms = dict[Value, Array | None]  # the denominator of each result; None for a sum

_SUM_MARKER, _TERM_MARKER = math.inf, math.nan


def encode_loss(loss: Value, terms: LossTerms) -> Array:
    """Return the report of one batch, whose `loss` was computed while `terms` were recorded."""
    value = get_data(loss)
    if terms and _is_sum(loss, terms):
        return _to_vector([value, _SUM_MARKER])
    if means := _compute_mean_derivatives(loss, terms):
        parts = [_to_vector([value])]
        for mean, derivative in means.items():
            record = _to_vector([get_data(mean), terms[mean], derivative])
            parts += [np.array([_TERM_MARKER]), p.where(abs(record) < math.inf, record, 0.0)]
        return ops.concatenate(parts)
    return np.array([value], FLOAT64) if mode.trace is None else value


def combine_losses(reports: np.ndarray, fractions: np.ndarray, epoch_count: int) -> list[float]:
    """Return the loss of each epoch from the concatenated `reports` of all batches.

    `fractions` has each batch's row count divided by the epoch's.

    Raises:
        ValueError: If no label counts towards the loss.
    """
    if len(reports) == epoch_count * len(fractions):
        return np.add.reduce(reports.reshape(epoch_count, -1) * fractions, axis=1).tolist()

    markers = np.flatnonzero(np.isnan(reports))
    record_indices = markers + np.array([[1], [2], [3]])
    means, denominators, derivatives = reports[record_indices]
    is_loss = np.isfinite(reports)
    is_loss[record_indices] = False
    batch_starts = np.flatnonzero(is_loss)
    losses = reports[batch_starts].reshape(epoch_count, -1)
    if markers.size and not denominators.any() and not losses.any():
        raise ValueError(
            "every label has class weight 0 or equals ignore_index, so the loss is undefined"
        )
    is_sum = reports.take(batch_starts + 1, mode="clip").reshape(losses.shape) == _SUM_MARKER
    totals = (losses * np.where(is_sum, 1.0, fractions)).sum(axis=1)

    # Replace each batch's mean by the epoch's. A batch with denominator 0 was divided by 1.
    step_indices = np.cumsum(is_loss)[markers] - 1
    epoch_indices, batch_indices = np.divmod(step_indices, len(fractions))
    term_indices = (markers - batch_starts[step_indices]) // 4
    groups = term_indices * epoch_count + epoch_indices
    numerators = np.bincount(groups, means * _replace_zeros(denominators))
    epoch_means = numerators / _replace_zeros(np.bincount(groups, denominators))
    corrections = fractions[batch_indices] * derivatives * (epoch_means[groups] - means)
    return (totals + np.bincount(epoch_indices, corrections, epoch_count)).tolist()


def _replace_zeros(denominators: np.ndarray) -> np.ndarray:
    return np.where(denominators == 0, 1.0, denominators)


def _is_sum(loss: Value, terms: LossTerms) -> bool:
    """Return whether `loss` only adds up losses with `reduction="sum"`.

    A scaled sum does not count, because the factor may be 1 over the batch size.
    """
    stack, visited = [loss], {loss}
    while stack:
        node = stack.pop()
        if node in terms and terms[node] is None:
            continue
        if node._op is not p.add:
            return False
        for operand, data in zip(node._inputs, node._saved, strict=True):
            if operand is None:
                if isinstance(data, Tracked) or np.any(data):  # Python's sum() starts from 0
                    return False
            elif operand not in visited:
                visited.add(operand)
                stack.append(operand)
    return True


def _compute_mean_derivatives(loss: Value, terms: LossTerms) -> dict[Value, Any]:
    """Return the derivative of `loss` with respect to each weighted mean in its graph."""
    means = [term for term, denominator in terms.items() if denominator is not None]
    if not means:
        return {}
    if loss in terms:
        return {loss: 1.0}
    order = topological_order(loss)
    with np.errstate(all="ignore"):
        derivatives = backpropagate(order, np.ones((), loss.dtype), find_descendants(order, means))
    return {mean: derivatives[mean] for mean in means if mean in derivatives}


def _to_vector(scalars: list[Any]) -> Array:
    if mode.trace is None:
        return np.array(scalars, FLOAT64)
    return ops.stack([p.cast(as_operand(scalar), FLOAT64) for scalar in scalars])
