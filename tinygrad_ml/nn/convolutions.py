"""Convolution layers, for sequences and images with the channels before the spatial axes."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape.metadata import mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.convolution_functions import (
    Padding,
    convolve,
    convolve_transposed,
    validate_convolution_padding,
    validate_output_padding,
)
from tinygrad_ml.nn.init import make_default_parameter
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.windows import Size, check_spatial_rank, compute_window_shape, validate_sizes

type PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class _KernelLayer(Module):
    _repr_attributes = ("in_channels", "out_channels", "kernel_size", "stride", "padding")
    _rank: int  # the number of spatial axes

    def _set_sizes(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        groups: int,
    ) -> None:
        self.in_channels = validate_integer("in_channels", in_channels)
        self.out_channels = validate_integer("out_channels", out_channels)
        self.kernel_size = validate_sizes("kernel_size", kernel_size, self._rank)
        self.stride = validate_sizes("stride", stride, self._rank)
        self.dilation = validate_sizes("dilation", dilation, self._rank)
        self.groups = validate_integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must divide both in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )

    def _create_parameters(self, channels: tuple[int, int], bias: bool, dtype: DTypeLike) -> None:
        shape = (channels[0], channels[1] // self.groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = make_default_parameter(shape, fan_in, dtype)
        self.bias = make_default_parameter((self.out_channels,), fan_in, dtype) if bias else None


class _Convolution(_KernelLayer):
    padding_mode: PaddingMode = "zeros"  # for pickles of release 0.1.0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self._set_sizes(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = validate_convolution_padding(padding, self.stride)
        if padding_mode not in (modes := get_args(PaddingMode.__value__)):
            raise ValueError(f"padding_mode must be one of {modes}, but is {padding_mode!r}")
        self.padding_mode = padding_mode
        self._create_parameters((self.out_channels, self.in_channels), bias, dtype)

    def forward(self, x: ArrayLike) -> Value:
        """Convolve `x` with `weight`."""
        x, weight, bias = as_value(x, self.weight.dtype), self.weight, self.bias
        y = convolve(
            x,
            weight,
            bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.padding_mode,
        )
        name = f"conv{self._rank}d" if self.padding_mode == "zeros" else "convolution"
        return mark_call_scope(y, name, (x, weight, bias))


class _TransposedConvolution(_KernelLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self._set_sizes(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = validate_sizes("padding", padding, self._rank, minimum=0)
        self.output_padding = validate_output_padding(output_padding, self.stride, self.dilation)
        self._create_parameters((self.in_channels, self.out_channels), bias, dtype)

    def forward(self, x: ArrayLike, output_size: Sequence[int] | None = None) -> Value:
        """Apply the transposed convolution.

        Args:
            x: The input, with or without a batch axis.
            output_size: The output's shape, or its spatial part. It replaces `output_padding`.

        Returns:
            The output.

        Raises:
            ValueError: If no output padding below the stride gives `output_size`.
        """
        x, weight, bias = as_value(x, self.weight.dtype), self.weight, self.bias
        y = convolve_transposed(
            self._rank,
            x,
            weight,
            bias,
            self.stride,
            self.padding,
            self.output_padding if output_size is None else self._find_padding(x, output_size),
            self.groups,
            self.dilation,
        )
        return mark_call_scope(y, f"conv_transpose{self._rank}d", (x, weight, bias))

    def _find_padding(self, x: Value, output_size: Sequence[int]) -> list[int]:
        """Return the output padding that gives `output_size`."""
        check_spatial_rank("ConvTranspose", x, rank := self._rank)
        if len(output_size) not in (rank, x.ndim):
            raise ValueError(f"output_size must have {rank} or {x.ndim} entries: {output_size}")
        extents = compute_window_shape(self.kernel_size, self.dilation)
        axes = zip(x.shape[-rank:], self.stride, extents, self.padding, strict=True)
        minimum = [(size - 1) * step + extent - 2 * width for size, step, extent, width in axes]
        padding = [size - low for size, low in zip(output_size[-rank:], minimum, strict=True)]
        if not all(0 <= extra < step for extra, step in zip(padding, self.stride, strict=True)):
            maximum = [low + step - 1 for low, step in zip(minimum, self.stride, strict=True)]
            raise ValueError(
                f"output_size={output_size} must be from {minimum} to {maximum} for an input of "
                f"shape {x.shape}"
            )
        return padding


class Conv1d(_Convolution):
    """A 1-D convolution, computed as a cross-correlation plus a bias.

    The input has shape (batch, in_channels, length), and the batch axis is optional. Each
    output size is (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel.
        stride: The step between windows.
        padding: The number of zeros on each side, "valid" for none, or "same" to preserve the
            length, which needs stride 1.
        dilation: The step between the elements of a window.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        bias: Whether to add a learned bias.
        padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape (out_channels, in_channels / groups, *kernel_size). Initially uniform within
            ±1 / sqrt(fan_in), where fan_in is the size of `weight[0]`.
        bias: Shape (out_channels,), initialised likewise, or None.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `groups` does not divide both channel counts.
    """

    _rank = 1


class Conv2d(_Convolution):
    """A 2-D convolution, computed as a cross-correlation plus a bias.

    The input has shape (batch, in_channels, height, width), and the batch axis is optional. Each
    output size is (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1.

    Each size is an integer, or a pair for (height, width).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel.
        stride: The step between windows.
        padding: The number of zeros on each side, "valid" for none, or "same" to preserve the
            height and width, which needs stride 1.
        dilation: The step between the elements of a window.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        bias: Whether to add a learned bias.
        padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape (out_channels, in_channels / groups, *kernel_size). Initially uniform within
            ±1 / sqrt(fan_in), where fan_in is the size of `weight[0]`.
        bias: Shape (out_channels,), initialised likewise, or None.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `groups` does not divide both channel counts.

    >>> import numpy as np
    >>> from tinygrad_ml import nn
    >>> nn.Conv2d(1, 6, 5, stride=2, padding=2)(np.zeros((8, 1, 28, 28))).shape
    (8, 6, 14, 14)
    """

    _rank = 2


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`'s linear map, plus a bias. It upsamples by `stride`.

    The input has shape (batch, in_channels, length), and the batch axis is optional. Each
    output size is (size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + 1, plus
    `output_padding`. `weight` has shape (in_channels, out_channels / groups, *kernel_size).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel.
        stride: The step in the output between consecutive input elements.
        padding: The number of elements to remove from each side of the output.
        output_padding: The number of elements to add back at the end of each axis.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        bias: Whether to add a learned bias.
        dilation: The step between the elements of a window.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `groups` does not divide both channel counts.
    """

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`'s linear map, plus a bias. It upsamples by `stride`.

    The input has shape (batch, in_channels, height, width), and the batch axis is optional. Each
    output size is (size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + 1, plus
    `output_padding`. `weight` has shape (in_channels, out_channels / groups, *kernel_size).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel.
        stride: The step in the output between consecutive input elements.
        padding: The number of elements to remove from each side of the output.
        output_padding: The number of elements to add back at the end of each axis.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        bias: Whether to add a learned bias.
        dilation: The step between the elements of a window.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `groups` does not divide both channel counts.
    """

    _rank = 2
