"""The losses of `nn.functional` that `losses.py` lacks, or has with other arguments.

As in PyTorch, the classes are on axis 1 and the label -100 is ignored.
"""

from typing import Literal

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn import losses
from tinygrad_ml.nn.checks import can_broadcast
from tinygrad_ml.nn.losses import (
    Reduction,
    align_operands,
    check_elements,
    reduce_losses,
    validate_prediction,
)

_MIN_LOG_PROBABILITY = -100.0


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """Compute the negative log-probability that softmax(input) assigns to the labels.

    Args:
        input: Logits of shape (batch, classes, ...) or (classes,).
        target: Class indices of shape (batch, ...), or probabilities in the shape of `input`.
        weight: One non-negative number per class.
        ignore_index: A label that counts towards neither the loss nor the mean's denominator.
        label_smoothing: The fraction of each label's probability to spread over all classes.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a label is out of range.
    """
    logits, labels = validate_prediction(input), as_operand(target)
    is_soft = labels.shape == logits.shape
    return losses.cross_entropy(
        logits,
        labels,
        weight=weight,
        ignore_index=None if is_soft and ignore_index < 0 else ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        axis=_get_class_axis(logits),
    )


@composed
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Value:
    """Compute the negative log-probability of the labels.

    Args:
        input: Log-probabilities of shape (batch, classes, ...) or (classes,).
        target: Class indices of shape (batch, ...).
        weight: One non-negative number per class.
        ignore_index: A label that counts towards neither the loss nor the mean's denominator.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a label is out of range.
    """
    log_probs = validate_prediction(input)
    axis = _get_class_axis(log_probs)
    one_hot = losses.encode_one_hot(as_operand(target), log_probs.shape, axis, ignore_index)
    return losses.reduce_log_probabilities(
        log_probs, one_hot, axis, weight, ignore_index, 0.0, reduction
    )


@composed
def binary_cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean",
) -> Value:
    """Compute -t log(x) - (1 - t) log(1 - x), with each logarithm at least -100.

    Args:
        input: The probabilities of the positive class, of any shape.
        target: Probabilities in [0, 1], in the shape of `input`.
        weight: A factor on each element's loss, which broadcasts to the input's shape.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a probability is outside [0, 1].
    """
    x, t = align_operands(input, target)
    message = "input {} is not between 0 and 1. For logits, use binary_cross_entropy_with_logits."
    data = as_operand(get_data(x))
    check_elements(data, (data >= 0) & (data <= 1), message)
    check_elements(t, (t >= 0) & (t <= 1), "target {} is not between 0 and 1")
    log_positive = ops.maximum(p.log(x), _MIN_LOG_PROBABILITY)
    log_negative = ops.maximum(p.log1p(-x), _MIN_LOG_PROBABILITY)
    return _reduce_weighted(-(log_positive * t + log_negative * (1.0 - t)), weight, reduction)


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: ArrayLike | None = None,
) -> Value:
    """Compute the cross-entropy of sigmoid(input) against `target`, without overflow.

    Args:
        input: The log-odds of the positive class, of any shape.
        target: Probabilities in [0, 1], in the shape of `input`.
        weight: A factor on each element's loss, which broadcasts to the input's shape.
        pos_weight: The factor on the loss of positives: a scalar, or one for each column.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a target is outside [0, 1].
    """
    result = losses.binary_cross_entropy_with_logits(
        input, target, pos_weight=pos_weight, reduction=reduction if weight is None else "none"
    )
    return result if weight is None else _reduce_weighted(result, weight, reduction)


def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Value:
    """Compute the squared error.

    Args:
        input: The predicted values, of any shape.
        target: The true values, in the shape of `input`.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match.
    """
    return losses.mse_loss(input, target, reduction=reduction)


def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Value:
    """Compute the absolute error.

    Args:
        input: The predicted values, of any shape.
        target: The true values, in the shape of `input`.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match.
    """
    return losses.l1_loss(input, target, reduction=reduction)


def huber_loss(
    input: ArrayLike, target: ArrayLike, reduction: Reduction = "mean", delta: float = 1.0
) -> Value:
    """Compute a loss that is half the squared error up to `delta`, and linear beyond it.

    Args:
        input: The predicted values, of any shape.
        target: The true values, in the shape of `input`.
        reduction: "mean", "sum", or "none" for the unreduced losses.
        delta: The absolute error at which the loss becomes linear.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or `delta` is not positive.
    """
    return losses.huber_loss(input, target, delta=delta, reduction=reduction)


@composed
def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Value:
    """Compute the Huber loss divided by `beta`, which is the absolute error if `beta` is 0.

    Args:
        input: The predicted values, of any shape.
        target: The true values, in the shape of `input`.
        beta: The absolute error at which the loss becomes linear.
        reduction: "mean", "sum", or "none" for the unreduced losses.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or `beta` is negative.
    """
    if not beta >= 0:
        raise ValueError(f"beta must be at least 0, but is {beta}")
    if beta == 0:
        return losses.l1_loss(input, target, reduction=reduction)
    return reduce_losses(
        losses.huber_loss(input, target, delta=beta, reduction="none") / beta, reduction
    )


@composed
def kl_div(
    input: ArrayLike,
    target: ArrayLike,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Value:
    """Compute the terms t (log(t) - x) of the Kullback-Leibler divergence, 0 where t is 0.

    Args:
        input: The model's log-probabilities, of any shape.
        target: The true probabilities, in the shape of `input`.
        reduction: "batchmean" divides the sum by the length of axis 0, which gives the mean
            divergence. "mean", "sum" and "none" act on the elements.
        log_target: Whether the target holds log-probabilities.

    Returns:
        A scalar, or the unreduced losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a probability is negative.
    """
    x, t = align_operands(input, target)
    if log_target:
        t, log_t = p.exp(t), t
    else:
        check_elements(
            t, t >= 0, "target {} is not a probability. For its log, pass log_target=True."
        )
        log_t = p.log(p.where(t == 0, 1.0, t))
    terms = p.chain(log_t, t) - p.chain(x, t)
    if reduction == "batchmean":
        return terms.sum() / (terms.shape[0] if terms.ndim else 1)
    return reduce_losses(terms, reduction)


def _get_class_axis(scores: Value) -> int:
    if not scores.ndim:
        raise ValueError("input is a scalar, but needs an axis with one score per class")
    return min(1, scores.ndim - 1)


def _reduce_weighted(terms: Value, weight: ArrayLike | None, reduction: Reduction) -> Value:
    if weight is not None:
        weight = as_value(weight, terms.dtype)
        if not can_broadcast(weight.shape, terms.shape):
            raise ValueError(
                f"weight of shape {weight.shape} does not broadcast to the losses' {terms.shape}"
            )
        terms = terms * weight
    return reduce_losses(terms, reduction)
