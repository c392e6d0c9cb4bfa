"""The normalisations of `nn.functional`, which the normalisation layers call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_integer, validate_weight


@composed
def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Value:
    """Compute (x - mean) / sqrt(variance + eps) * weight + bias over the last axes.

    Args:
        input: Shape (..., *normalized_shape).
        normalized_shape: The shape of the axes over which the statistics are computed.
        weight: Shape `normalized_shape`.
        bias: Shape `normalized_shape`.
        eps: Added to the variance.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If the shapes do not match.
    """
    x = as_value(input)
    axes = _find_normalized_axes("LayerNorm", x, normalized_shape)
    return _scale_and_shift(_standardize(x, axes, eps), x.shape[x.ndim - len(axes) :], weight, bias)


@composed
def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Value:
    """Compute x / sqrt(mean(x²) + eps) * weight over the last axes.

    Args:
        input: Shape (..., *normalized_shape).
        normalized_shape: The shape of the axes over which the mean is computed.
        weight: Shape `normalized_shape`.
        eps: Added to the mean. By default the machine epsilon of the input's dtype.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If the shapes do not match.
    """
    x = as_value(input)
    axes = _find_normalized_axes("RMSNorm", x, normalized_shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    y = x * (1.0 / primitives.sqrt((x * x).mean(axes, keepdims=True) + eps))
    return _scale_and_shift(y, x.shape[x.ndim - len(axes) :], weight, None)


@composed
def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Value:
    """Normalise each group of channels of each example to mean 0 and variance 1.

    Args:
        input: Shape (batch, channels, ...).
        num_groups: The number of groups, which must divide the number of channels.
        weight: Shape (channels,).
        bias: Shape (channels,).
        eps: Added to the variance.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If the shapes do not match.
    """
    x, group_count = as_value(input), validate_integer("num_groups", num_groups)
    if x.ndim < 2 or x.shape[1] % group_count:
        raise ValueError(
            f"GroupNorm expects shape (batch, channels, ...) with channels divisible by "
            f"num_groups={num_groups}, but the input has shape {x.shape}"
        )
    groups = x.reshape(x.shape[0], group_count, math.prod(x.shape[1:]) // group_count)
    y = _standardize(groups, (2,), eps).reshape(x.shape)
    y = y if weight is None else y * _align_with_channels("weight", weight, x)
    return y if bias is None else y + _align_with_channels("bias", bias, x)


def batch_norm(
    input: ArrayLike,
    running_mean: Value | None,
    running_var: Value | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float | Array = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Normalise each channel over the batch and the other axes.

    Args:
        input: Shape (batch, channels, ...).
        running_mean: A buffer of shape (channels,), or None if `training`.
        running_var: The same for the unbiased variance.
        weight: Shape (channels,).
        bias: Shape (channels,).
        training: Whether to use the batch's statistics, and to update the running ones in place.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.

    Returns:
        The output, with the shape of `input`.

    Raises:
        TypeError: If a running statistic that is needed is not a Value.
        ValueError: If the shapes do not match, or batch statistics would be of one element.
    """
    x = as_value(input)
    if x.ndim < 2:
        raise ValueError(f"input must have shape (batch, channels, ...), but has shape {x.shape}")
    buffers = {"running_mean": running_mean, "running_var": running_var}
    for name, buffer in buffers.items():
        if not (isinstance(buffer, Value) or (training and buffer is None)):
            raise TypeError(
                f"{name} must be a Value(..., requires_grad=False), but is {buffer!r:.60}"
            )
        validate_weight(name, buffer, x.shape[1:2], x)
    scale = None if weight is None else _align_with_channels("weight", weight, x)
    shift = None if bias is None else _align_with_channels("bias", bias, x)
    if training:
        count = count_batch_elements("batch_norm", x)
        mean, centered, variance = _compute_moments(x, (0, *range(2, x.ndim)))
        if running_mean is not None:
            _update_average(running_mean, get_data(mean), momentum)
        if running_var is not None:
            _update_average(running_var, get_data(variance) * (count / (count - 1)), momentum)
    else:
        mean, variance = (_align_with_channels(name, item, x) for name, item in buffers.items())
        centered = x - mean
    y = centered * ((1.0 if scale is None else scale) / primitives.sqrt(variance + eps))
    y = y if shift is None else y + shift
    if training:
        return mark_call_scope(y, "batch_norm", (x, weight, bias))
    return mark_call_scope(y, "batch_norm_inference", (x, *buffers.values(), weight, bias))


@composed
def normalize(input: ArrayLike, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    """Divide each vector along an axis by its norm.

    Args:
        input: An array of any shape.
        p: The order of the norm.
        dim: The axis.
        eps: The lower bound on the divisor.

    Returns:
        The output, with the shape of `input`.
    """
    x = as_value(input)
    return x / ops.maximum(ops.linalg.norm(x, p, axis=dim, keepdims=True), eps)


@composed
def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> Value:
    """Compute the cosine of the angle between vectors along an axis.

    Args:
        x1: An array of any shape.
        x2: An array that broadcasts with `x1`.
        dim: The axis of the broadcast shape.
        eps: The lower bound on each norm.

    Returns:
        The broadcast shape without axis `dim`.
    """
    dtype = next((x.dtype for x in (x1, x2) if isinstance(x, Value)), None)
    operands = [x if isinstance(x, Value) else as_value(x, dtype) for x in (x1, x2)]
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    a, b = (normalize(primitives.broadcast(x, shape), 2.0, dim, eps) for x in operands)
    return (a * b).sum(dim)


def normalize_instances(
    x: Value, rank: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Normalise over the last `rank` axes, and scale and shift the channels before them."""
    y = _standardize(x, tuple(range(x.ndim - rank, x.ndim)), eps)
    y = y if weight is None else y * weight.reshape(-1, *[1] * rank)
    y = y if bias is None else y + bias.reshape(-1, *[1] * rank)
    return mark_call_scope(y, "instance_norm", (x, weight, bias))


def count_batch_elements(caller_name: str, x: Value) -> int:
    """Return the number of elements of each channel, or raise if they have no variance."""
    count = x.size // x.shape[1]
    if count < 2:
        raise ValueError(
            f"{caller_name} cannot compute a variance from an input of shape {x.shape}. To "
            "predict, call model.eval(); to train, use batches of at least 2 rows."
        )
    return count


def _find_normalized_axes(layer_name: str, x: Value, shape: int | Sequence[int]) -> Shape:
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    first_axis = x.ndim - len(shape)
    if x.shape[first_axis:] != shape:
        raise ValueError(
            f"{layer_name} expects a shape that ends in {shape}, but the input "
            f"has shape {x.shape}. Build the layer for the input's last axes."
        )
    return tuple(range(first_axis, x.ndim))


def _compute_moments(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """Return the mean, `x` minus the mean, and the biased variance, over `axes`."""
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    return mean, centered, (centered * centered).mean(axes, keepdims=True)


def _standardize(x: Value, axes: Shape, eps: float) -> Value:
    _, centered, variance = _compute_moments(x, axes)
    return centered * (1.0 / primitives.sqrt(variance + eps))


def _scale_and_shift(y: Value, shape: Shape, weight: Any, bias: Any) -> Value:
    weight = validate_weight("weight", weight, shape, y)
    bias = validate_weight("bias", bias, shape, y)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _align_with_channels(name: str, vector: Any, x: Value) -> Value:
    vector = validate_weight(name, vector, x.shape[1:2], x)
    return vector if x.ndim == 2 else vector.reshape(-1, *[1] * (x.ndim - 2))


def _update_average(average: Value, sample: Any, momentum: float | Array) -> None:
    average.data = (1.0 - momentum) * get_data(average) + momentum * sample.reshape(-1)
