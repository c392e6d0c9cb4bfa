"""Losses. `reduction` is "mean", "sum", or "none" for one loss per element.

A prediction never broadcasts against its targets: a column pairs with a vector row by row, a
scalar target applies to every element, and any other mismatch raises.
"""

from numbers import Integral
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_fraction, validate_indices

type Reduction = Literal["mean", "sum", "none"]

_PROBABILITY_TOLERANCE = 1e-2


@composed
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    axis: int | None = None,
) -> Value:
    """Compute the negative log-probability that softmax(logits) assigns to the labels.

    Args:
        logits: Scores, with the classes along `axis`.
        labels: Class indices from 0, in the shape of `logits` without `axis`; or each class's
            probability, in the shape of `logits`.
        weight: One non-negative number per class. With class indices, the mean is divided by the
            total weight of the labels.
        ignore_index: A label that counts towards neither the loss nor the mean's denominator.
        label_smoothing: The fraction of each label's probability to spread over all classes.
        reduction: "mean", "sum", or "none" for one loss per label.
        axis: The class axis. By default the last; PyTorch's is 1.

    Returns:
        The loss. It is 0, with zero gradient, if every label is ignored or has weight 0.

    Raises:
        ValueError: If a label is out of range, if the shapes do not match, or if `axis` is not
            given and the labels fit both axis 1 and a different last axis.

    >>> from tinygrad_ml import nn
    >>> print(f"{nn.cross_entropy([[0.0, 0.0]], [1]):.4f}")
    0.6931
    """
    logits, labels = validate_prediction(logits), as_operand(labels)
    if not logits.shape:
        raise ValueError("logits is a scalar, but needs an axis with one score per class")
    if axis is None:
        _check_class_axis_is_unambiguous(logits.shape, labels)
    axis = normalize_axis_index(-1 if axis is None else axis, logits.ndim)
    class_count = logits.shape[axis]
    is_soft = labels.shape == logits.shape and class_count > 1
    if is_soft and ignore_index is not None:
        raise ValueError("ignore_index needs class indices, but labels has the shape of logits")
    if is_soft:
        target = _validate_probabilities(labels, axis)
    else:
        target = encode_one_hot(labels, logits.shape, axis, ignore_index)

    log_probs = p.log_softmax(logits, (axis,))
    return reduce_log_probabilities(
        log_probs, target, axis, weight, ignore_index, label_smoothing, reduction, is_soft
    )


@composed
def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
) -> Value:
    """Compute the cross-entropy of sigmoid(logits) against `targets`, without overflow.

    Args:
        logits: The log-odds of the positive class, of any shape.
        targets: Probabilities in [0, 1], in the shape of `logits`, or a scalar.
        pos_weight: The factor on the loss of positives: a scalar, or one for each column.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a target is outside [0, 1].

    >>> from tinygrad_ml import nn
    >>> nn.binary_cross_entropy_with_logits([-50.0], [1]).item()
    50.0
    """
    z, t = align_operands(logits, targets)
    message = "target {} is not between 0 and 1. For targets of -1 and +1, pass (t + 1) / 2."
    check_elements(t, (t >= 0) & (t <= 1), message)
    positive_weight = t
    if pos_weight is not None:
        pos_weight = as_operand(pos_weight)
        if pos_weight.size != 1:
            pos_weight = _validate_class_weights(pos_weight, z.shape[-1] if z.ndim > 1 else 1)
        else:
            pos_weight = p.reshape(pos_weight, ())
        positive_weight = t * pos_weight
    # softplus(-z) is -log sigmoid(z). Deriving one term from the other would lose a small loss.
    losses = p.chain(ops.softplus(-z), positive_weight) + p.chain(ops.softplus(z), 1.0 - t)
    return reduce_losses(losses, reduction)


@composed
def mse_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Value:
    """Compute the squared error.

    Args:
        prediction: The predicted values, of any shape.
        target: The true values, in the shape of `prediction`, or a scalar.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or `prediction` is empty.

    >>> from tinygrad_ml import nn
    >>> nn.mse_loss([[1.0], [2.0]], [1, 4]).item()
    2.0
    """
    error = p.subtract(*align_operands(prediction, target))
    return reduce_losses(error * error, reduction)


@composed
def l1_loss(prediction: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Value:
    """Compute the absolute error.

    Args:
        prediction: The predicted values, of any shape.
        target: The true values, in the shape of `prediction`, or a scalar.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or `prediction` is empty.

    >>> from tinygrad_ml import nn
    >>> nn.l1_loss([1.0, 2.0], [1, 4]).item()
    1.0
    """
    return reduce_losses(abs(p.subtract(*align_operands(prediction, target))), reduction)


@composed
def huber_loss(
    prediction: ArrayLike, target: ArrayLike, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Value:
    """Compute a loss that is half the squared error up to `delta`, and linear beyond it.

    Args:
        prediction: The predicted values, of any shape.
        target: The true values, in the shape of `prediction`, or a scalar.
        delta: The absolute error at which the loss becomes linear.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or `delta` is not positive.

    >>> from tinygrad_ml import nn
    >>> nn.huber_loss([0.5, 3.0], 0, reduction="none").numpy()
    array([0.125, 2.5  ])
    """
    if not delta > 0:
        raise ValueError(f"delta must be positive, but is {delta}")
    error = p.subtract(*align_operands(prediction, target))
    magnitude = abs(error)
    losses = p.where(magnitude <= delta, 0.5 * error * error, delta * (magnitude - 0.5 * delta))
    return reduce_losses(losses, reduction)


@composed
def hinge_loss(scores: ArrayLike, targets: ArrayLike, *, reduction: Reduction = "mean") -> Value:
    """Compute max(0, 1 - z t).

    Args:
        scores: The scores z, of any shape.
        targets: The targets t, each -1 or +1, in the shape of `scores`, or a scalar.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a target is neither -1 nor +1.

    >>> from tinygrad_ml import nn
    >>> nn.hinge_loss([2.0, 0.5], [1, -1]).item()
    0.75
    """
    return reduce_losses(p.relu(1.0 - _compute_margins(scores, targets)), reduction)


@composed
def perceptron_loss(
    scores: ArrayLike, targets: ArrayLike, *, reduction: Reduction = "mean"
) -> Value:
    """Compute max(0, -z t).

    At z = 0 the derivative is -t, so that a model initialised to zero receives a gradient.

    Args:
        scores: The scores z, of any shape.
        targets: The targets t, each -1 or +1, in the shape of `scores`, or a scalar.
        reduction: "mean", "sum", or "none" for one loss per element.

    Returns:
        A scalar, or the elementwise losses if `reduction` is "none".

    Raises:
        ValueError: If the shapes do not match, or a target is neither -1 nor +1.

    >>> from tinygrad_ml import Value, nn
    >>> z = Value(0.0)
    >>> nn.perceptron_loss(z, 1).backward()
    >>> z.grad
    -1.0
    """
    margins = _compute_margins(scores, targets)
    return reduce_losses(p.where(margins > 0, 0.0, 0.0 - margins), reduction)


def validate_prediction(x: ArrayLike) -> Value:
    if isinstance(x, list | tuple) and any(isinstance(entry, Value) for entry in x):
        x = ops.stack(x)  # a scalar network returns one Value for each row
    x = as_value(x)
    if not x.size:
        raise ValueError(f"the prediction is empty, with shape {x.shape}: a loss needs data")
    return x


def align_operands(prediction: ArrayLike, target: ArrayLike) -> tuple[Value, Array]:
    """Return `prediction` and `target` with the same shape, unless `target` is a scalar."""
    prediction, target = validate_prediction(prediction), as_operand(target)
    if not isinstance(target, Value) and target.dtype != prediction.dtype:
        target = p.cast(target, prediction.dtype)
    if target.shape in (prediction.shape, ()):
        return prediction, target
    if prediction.shape == (*target.shape, 1):
        return p.reshape(prediction, target.shape), target
    if target.shape == (*prediction.shape, 1):
        return prediction, p.reshape(target, prediction.shape)
    raise ValueError(
        f"the prediction has shape {prediction.shape} but the target has shape {target.shape}. "
        "A loss pairs them element by element: pass one target for each output."
    )


def reduce_log_probabilities(
    log_probs: Value,
    target: Array,
    axis: int,
    weight: ArrayLike | None,
    ignore_index: int | None,
    label_smoothing: float,
    reduction: Reduction,
    is_soft: bool = False,
) -> Value:
    """Return the negative log-likelihood of `target`: one-hot, or probabilities if `is_soft`."""
    class_count, dtype = log_probs.shape[axis], log_probs.dtype
    total_weight = None
    if weight is not None:
        weight = _validate_class_weights(weight, class_count)
        if trailing_axis_count := log_probs.ndim - 1 - axis:
            weight = p.reshape(weight, (class_count, *[1] * trailing_axis_count))
        log_probs = p.chain(log_probs, weight)
        if not is_soft:
            total_weight = ops.sum(p.where(target, weight, 0.0))
    elif ignore_index is not None:
        total_weight = ops.sum(p.cast(target, dtype))
    if label_smoothing:
        smoothing = validate_fraction("label_smoothing", label_smoothing)
        uniform: float | Array = smoothing / class_count
        if ignore_index is not None:
            uniform = uniform * p.reduce_sum(p.cast(target, dtype), (axis,), True)
        target = target * (1 - smoothing) + uniform
    # Neither form lets a class with logit -inf and no probability turn the sum into NaN.
    terms = p.where(target, log_probs, 0.0) if target.dtype == bool else p.chain(log_probs, target)
    if reduction == "none":
        return -p.reduce_sum(terms, (axis,), False)
    if not _is_mean(reduction):
        return _record_term(-_sum_all(terms), None)
    if total_weight is None:
        return _sum_all(terms) / -(log_probs.size // class_count)
    mean = _sum_all(terms) / p.where(total_weight == 0, -1.0, -total_weight)
    return _record_term(mean, get_data(total_weight))


def _compute_margins(scores: ArrayLike, targets: ArrayLike) -> Value:
    z, t = align_operands(scores, targets)
    message = "target {} is neither -1 nor +1. For labels of 0 and 1, pass 2 * y - 1."
    check_elements(t, (t == 1) | (t == -1), message)
    return z * t


def _check_class_axis_is_unambiguous(shape: Shape, labels: Array) -> None:
    """Raise if `labels` fit both our default class axis, the last, and PyTorch's, axis 1."""
    if len(shape) < 3 or (labels.shape and shape[1] != shape[-1]):
        return
    message = (
        f"with logits of shape {shape} and labels of shape {labels.shape}, the classes could be "
        "on the last axis or, as in PyTorch, on axis 1. Pass axis=-1 or axis=1."
    )
    if labels.shape == shape and shape[1] > 1:
        error = ops.max(abs(ops.sum(get_data(labels), 1) - 1.0))
        check_elements(error, (error >= _PROBABILITY_TOLERANCE) | (error != error), message)
    elif not labels.shape or labels.shape == shape[:-1] == (shape[0], *shape[2:]):
        raise ValueError(message)


def encode_one_hot(labels: Array, shape: Shape, axis: int, ignore_index: int | None) -> Array:
    """Return a boolean array of `shape`, true at the class of each label that is not ignored."""
    leading_shape, class_count, trailing_shape = shape[:axis], shape[axis], shape[axis + 1 :]
    keepdims_shape = (*leading_shape, 1, *trailing_shape)
    if labels.shape not in (leading_shape + trailing_shape, keepdims_shape, ()):
        raise ValueError(
            f"logits of shape {shape} need labels of shape {leading_shape + trailing_shape}, but "
            f"labels has shape {labels.shape}. Pass one class index for each row; classes are "
            + (f"axis {axis}." if trailing_shape else "the last axis unless you pass axis=.")
        )
    message = (
        f"label {{}} is not an integer from 0 to {class_count - 1}: the logits have "
        f"{class_count} classes. Number the classes from 0, and give the model one output for "
        "each. To skip a label, pass it as ignore_index."
    )
    if ignore_index is None:
        labels = validate_indices(labels, class_count, ValueError, message)
    else:
        if not isinstance(ignore_index, Integral):
            raise TypeError(f"ignore_index must be an integer or None, got {ignore_index!r}")
        labels = as_operand(get_data(labels))
        is_ignored = p.cast(labels, FLOAT64) == float(ignore_index)
        labels = validate_indices(p.where(is_ignored, 0, labels), class_count, ValueError, message)
        labels = p.where(is_ignored, -1, labels)
    labels = (
        p.reshape(labels, keepdims_shape) if labels.shape else p.broadcast(labels, keepdims_shape)
    )
    return labels == np.arange(class_count).reshape(-1, *[1] * len(trailing_shape))


def _validate_probabilities(labels: Array, axis: int) -> Array:
    advice = "Labels shaped like the logits must be probabilities; else pass class indices."
    sums = ops.sum(get_data(labels), axis)
    check_elements(labels, labels >= 0, f"a label is {{}}. {advice}")
    message = f"a row of labels sums to {{}} along axis {axis}. {advice}"
    check_elements(sums, abs(sums - 1.0) < _PROBABILITY_TOLERANCE, message)
    return labels


def _validate_class_weights(weight: ArrayLike, class_count: int) -> Array:
    weight = as_operand(weight)
    if weight.shape != (class_count,):
        raise ValueError(
            f"the class weights have shape {weight.shape}, expected ({class_count},): one for "
            "each class. To weight rows, use reduction='none' or fit's sample_weight."
        )
    check_elements(weight, weight >= 0, "class weights must be at least 0, but one is {}")
    return weight


def check_elements(x: Array, is_valid: Array, message: str) -> None:
    p.check(get_data(x), is_valid, ValueError, message)


def _is_mean(reduction: Reduction) -> bool:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    return reduction == "mean"


def _sum_all(x: Value) -> Value:
    return p.reduce_sum(x, tuple(range(x.ndim)), False)


def reduce_losses(losses: Value, reduction: Reduction) -> Value:
    if reduction == "none":
        return losses
    total = _sum_all(losses)
    return total / losses.size if _is_mean(reduction) else _record_term(total, None)


def _record_term(loss: Value, denominator: Array | None) -> Value:
    """Tell `fit` that `loss` is not a mean over rows: it has `denominator`, or is a sum."""
    if mode.loss_terms is not None:
        mode.loss_terms[loss] = denominator
    return loss
