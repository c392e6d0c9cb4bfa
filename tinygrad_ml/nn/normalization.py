"""Layers that normalise their input to mean 0 and variance 1, then apply a learned affine map."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.operands import validate_float_dtype
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_fraction, validate_integer
from tinygrad_ml.nn.module import Module, Parameter
from tinygrad_ml.nn.normalization_functions import (
    batch_norm,
    count_batch_elements,
    group_norm,
    layer_norm,
    normalize_instances,
    rms_norm,
)
from tinygrad_ml.nn.windows import SPATIAL_AXIS_NAMES


class LayerNorm(Module):
    """Computes (x - mean) / sqrt(variance + eps) * weight + bias over the last axes.

    Args:
        normalized_shape: The shape of the last axes, over which the statistics are computed.
        eps: Added to the variance, to avoid division by zero.
        elementwise_affine: Whether to learn `weight` and `bias`.
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape `normalized_shape`, initially ones, or None.
        bias: Shape `normalized_shape`, initially zeros, or None.

    Raises:
        ValueError: If a size is below 1, or `eps` is negative or not finite.

    >>> from tinygrad_ml import nn
    >>> nn.LayerNorm(2)([[10.0, 30.0]]).numpy()
    array([[-1.,  1.]], dtype=float32)
    """

    _repr_attributes = ("normalized_shape",)

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.normalized_shape = shape = _validate_shape(normalized_shape)
        self.eps, self.dtype = validate_nonnegative("eps", eps), validate_float_dtype(dtype)
        self.weight = Parameter(_fill_array(shape, 1, dtype)) if elementwise_affine else None
        self.bias = Parameter(_fill_array(shape, 0, dtype)) if elementwise_affine and bias else None

    def forward(self, x: ArrayLike) -> Value:
        """Normalise each example.

        Args:
            x: Shape (..., *normalized_shape).

        Returns:
            The output, with the shape of `x`.

        Raises:
            ValueError: If the shape of `x` does not end in `normalized_shape`.
        """
        x = as_value(x, self.dtype if self.weight is None else self.weight.dtype)
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm1d(Module):
    """Normalises each feature of (batch, features) or (batch, features, length) over the batch.

    Train mode uses the batch's statistics and updates the running ones, which eval mode uses.

    Args:
        num_features: The length of axis 1.
        eps: Added to the variance, to avoid division by zero.
        momentum: The weight of each batch in the running statistics. None weights all equally.
        affine: Whether to learn `weight` and `bias`.
        track_running_stats: False keeps no running statistics, and uses the batch's in eval mode.
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape (num_features,), initially ones, or None.
        bias: Shape (num_features,), initially zeros, or None.
        running_mean: A buffer of shape (num_features,), initially zeros.
        running_var: A buffer of shape (num_features,) for the unbiased variance, initially ones.
        num_batches_tracked: A scalar buffer that counts the training batches.

    Raises:
        ValueError: If `num_features`, `eps` or `momentum` is out of range.

    >>> from tinygrad_ml import nn
    >>> layer = nn.BatchNorm1d(1)
    >>> layer([[10.0], [30.0]]).numpy().ravel(), layer.running_mean.numpy()
    (array([-1.,  1.], dtype=float32), array([2.], dtype=float32))
    """

    _repr_attributes = ("num_features",)
    _shape_templates: dict[int, str] = {2: "(batch, {0})", 3: "(batch, {0}, length)"}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_features = count = validate_integer("num_features", num_features)
        self.eps, self.dtype = validate_nonnegative("eps", eps), validate_float_dtype(dtype)
        self.momentum = None if momentum is None else validate_fraction("momentum", momentum)
        self.weight = Parameter(_fill_array(count, 1, dtype)) if affine else None
        self.bias = Parameter(_fill_array(count, 0, dtype)) if affine and bias else None
        self.track_running_stats = track_running_stats
        if track_running_stats:
            self.running_mean = Value(_fill_array(count, 0, dtype), requires_grad=False)
            self.running_var = Value(_fill_array(count, 1, dtype), requires_grad=False)
            self.num_batches_tracked = Value(0.0, requires_grad=False)

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether the layer normalises by the batch's mean and variance, not the running ones."""
        return self.training or not self.track_running_stats

    def forward(self, x: ArrayLike) -> Value:
        """Normalise each feature.

        Args:
            x: Shape (batch, num_features, ...), with the axes that the class describes.

        Returns:
            The output, with the shape of `x`.

        Raises:
            ValueError: If `x` has another shape, or batch statistics would be of one element.
        """
        x = as_value(x, self.dtype if self.weight is None else self.weight.dtype)
        name = type(self).__name__
        if x.ndim not in self._shape_templates or x.shape[1] != self.num_features:
            expected = " or ".join(self._shape_templates.values()).format(self.num_features)
            raise ValueError(f"{name} expects shape {expected}, but the input has shape {x.shape}")
        running_mean = running_var = None
        momentum: Any = self.momentum
        if self.track_running_stats:
            running_mean, running_var = self.running_mean, self.running_var
        if is_training := self.uses_batch_statistics:
            count_batch_elements(name, x)
            if self.track_running_stats:
                self.num_batches_tracked.data = batch_count = self.num_batches_tracked.data + 1.0
                momentum = 1.0 / batch_count if momentum is None else momentum
        return batch_norm(
            x, running_mean, running_var, self.weight, self.bias, is_training, momentum, self.eps
        )


class BatchNorm2d(BatchNorm1d):
    """Normalises each channel of (batch, channels, height, width) over the other axes.

    It has the attributes and the modes of `BatchNorm1d`.

    Args:
        num_features: The length of axis 1.
        eps: Added to the variance, to avoid division by zero.
        momentum: The weight of each batch in the running statistics. None weights all equally.
        affine: Whether to learn `weight` and `bias`.
        track_running_stats: False keeps no running statistics, and uses the batch's in eval mode.
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If `num_features`, `eps` or `momentum` is out of range.
    """

    _shape_templates = {4: "(batch, {0}, height, width)"}


class GroupNorm(Module):
    """Normalises each group of channels of each example, then scales and shifts each channel.

    Args:
        num_groups: The number of groups.
        num_channels: The length of axis 1.
        eps: Added to the variance, to avoid division by zero.
        affine: Whether to learn `weight` and `bias`, of shape (num_channels,).
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If `num_groups` does not divide `num_channels`.
    """

    _repr_attributes = ("num_groups", "num_channels")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_groups = validate_integer("num_groups", num_groups)
        self.num_channels = validate_integer("num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self.eps, self.dtype = validate_nonnegative("eps", eps), validate_float_dtype(dtype)
        self.weight = Parameter(_fill_array(num_channels, 1, dtype)) if affine else None
        self.bias = Parameter(_fill_array(num_channels, 0, dtype)) if affine and bias else None

    def forward(self, x: ArrayLike) -> Value:
        """Normalise each example.

        Args:
            x: Shape (batch, num_channels, ...).

        Returns:
            The output, with the shape of `x`.
        """
        x = as_value(x, self.dtype if self.weight is None else self.weight.dtype)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(Module):
    _repr_attributes = ("num_features",)
    _rank: int  # the number of spatial axes

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if track_running_stats:
            raise ValueError(f"{type(self).__name__} does not support track_running_stats=True")
        self.num_features = count = validate_integer("num_features", num_features)
        self.eps, self.dtype = validate_nonnegative("eps", eps), validate_float_dtype(dtype)
        self.weight = Parameter(_fill_array(count, 1, dtype)) if affine else None
        self.bias = Parameter(_fill_array(count, 0, dtype)) if affine and bias else None

    def forward(self, input: ArrayLike) -> Value:
        """Normalise each channel of each example."""
        x = as_value(input, self.dtype if self.weight is None else self.weight.dtype)
        rank, count = self._rank, self.num_features
        if x.ndim - rank not in (1, 2) or x.shape[-rank - 1] != count or max(x.shape[-rank:]) < 2:
            raise ValueError(
                f"{type(self).__name__} expects shape (batch, {count}, {SPATIAL_AXIS_NAMES[rank]}) "
                f"with several elements in each channel, but the input has shape {x.shape}"
            )
        return normalize_instances(x, rank, self.weight, self.bias, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each example of shape (channels, length).

    The input may have a batch axis before those.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, to avoid division by zero.
        momentum: Has no effect, since there are no running statistics.
        affine: Whether to learn `weight` and `bias`, of shape (num_features,).
        track_running_stats: Must be False.
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each example of shape (channels, height, width).

    The input may have a batch axis before those.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, to avoid division by zero.
        momentum: Has no effect, since there are no running statistics.
        affine: Whether to learn `weight` and `bias`, of shape (num_features,).
        track_running_stats: Must be False.
        bias: False omits `bias`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    _rank = 2


class RMSNorm(Module):
    """Computes x / sqrt(mean(x²) + eps) * weight over the last axes.

    Args:
        normalized_shape: The shape of the last axes, over which the mean is computed.
        eps: Added to the mean. By default the machine epsilon of `dtype`.
        elementwise_affine: Whether to learn `weight`, of shape `normalized_shape`.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If a size is below 1, or `eps` is negative or not finite.
    """

    _repr_attributes = ("normalized_shape",)

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.normalized_shape = shape = _validate_shape(normalized_shape)
        self.eps = None if eps is None else validate_nonnegative("eps", eps)
        self.dtype = validate_float_dtype(dtype)
        self.weight = Parameter(_fill_array(shape, 1, dtype)) if elementwise_affine else None

    def forward(self, x: ArrayLike) -> Value:
        """Normalise each example.

        Args:
            x: Shape (..., *normalized_shape).

        Returns:
            The output, with the shape of `x`.
        """
        x = as_value(x, self.dtype if self.weight is None else self.weight.dtype)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


def _validate_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(validate_integer("normalized_shape", size) for size in np.ravel(shape))


def _fill_array(shape: int | Shape, value: float, dtype: DTypeLike) -> np.ndarray:
    """Inside a constructor's call, NumPy's overloads would take mypy seconds at each use."""
    return np.full(shape, value, dtype)
