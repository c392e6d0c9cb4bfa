"""Layers that pool or resize the spatial axes of sequences and images."""

from collections.abc import Sequence

from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn import pooling_functions as functions
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.pooling_functions import InterpolationMode, OutputSize
from tinygrad_ml.nn.windows import Size, validate_sizes


class _Pool(Module):
    _repr_attributes = ("kernel_size", "stride", "padding")
    _rank: int  # the number of spatial axes

    # For pickles of release 0.1.0.
    dilation: Shape = (1, 1)
    ceil_mode, count_include_pad = False, True

    def _set_sizes(self, kernel_size: Size, stride: Size | None, padding: Size) -> None:
        self.kernel_size, self.stride, self.padding = functions.validate_pooling_sizes(
            self._rank, kernel_size, stride, padding
        )


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._set_sizes(kernel_size, stride, padding)
        self.dilation, self.ceil_mode = validate_sizes("dilation", dilation, self._rank), ceil_mode

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        x = as_value(x)
        y = functions.pool_maximum(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )
        return mark_call_scope(y, f"max_pool{self._rank}d", (x,))


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._set_sizes(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        x = as_value(x)
        y = functions.pool_average(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )
        # Drawings show "avg_pool2d" as a sum divided by the kernel's size.
        has_fixed_divisor = self.count_include_pad and not self.ceil_mode
        return mark_call_scope(
            y, f"avg_pool{self._rank}d" if has_fixed_divisor else "avg_pool", (x,)
        )


class MaxPool1d(_MaxPool):
    """Takes the maximum of each window. Ties share the gradient evenly.

    The input has shape (batch, channels, length), and the batch axis is optional. Each
    output size is (size + 2 * padding - kernel_size) // stride + 1 under the default options.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of -inf elements on each side.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the padded input.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `padding` exceeds half of `kernel_size`.
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """Takes the maximum of each window. Ties share the gradient evenly.

    The input has shape (batch, channels, height, width), and the batch axis is optional. Each
    output size is (size + 2 * padding - kernel_size) // stride + 1 under the default options.

    Each size is an integer, or a pair for (height, width).

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of -inf elements on each side.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the padded input.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `padding` exceeds half of `kernel_size`.

    >>> from tinygrad_ml import nn
    >>> nn.MaxPool2d(2)([[[1, 2], [3, 4]]]).item()
    4.0
    """

    _rank = 2


class AvgPool1d(_AvgPool):
    """Takes the mean of each window.

    The input has shape (batch, channels, length), and the batch axis is optional. Each
    output size is (size + 2 * padding - kernel_size) // stride + 1 under the default options.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of zeros on each side.
        ceil_mode: Whether to keep a last window that extends past the padded input.
        count_include_pad: Whether the padding counts towards the mean.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `padding` exceeds half of `kernel_size`.
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """Takes the mean of each window.

    The input has shape (batch, channels, height, width), and the batch axis is optional. Each
    output size is (size + 2 * padding - kernel_size) // stride + 1 under the default options.

    Each size is an integer, or a pair for (height, width).

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of zeros on each side.
        ceil_mode: Whether to keep a last window that extends past the padded input.
        count_include_pad: Whether the padding counts towards the mean.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `padding` exceeds half of `kernel_size`.

    >>> from tinygrad_ml import nn
    >>> nn.AvgPool2d(2)([[[1, 2], [3, 4]]]).item()
    2.5
    """

    _rank = 2


class AdaptiveAvgPool1d(Module):
    """Averages (batch, channels, length) down to (batch, channels, *output_size).

    Args:
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.
    """

    _repr_attributes = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        return functions.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(Module):
    """Averages (batch, channels, height, width) down to (batch, channels, *output_size).

    Args:
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.
    """

    _repr_attributes = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        return functions.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool1d(Module):
    """Max-pools (batch, channels, length) down to (batch, channels, *output_size).

    Args:
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.
    """

    _repr_attributes = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        return functions.adaptive_max_pool1d(x, self.output_size)


class AdaptiveMaxPool2d(Module):
    """Max-pools (batch, channels, height, width) down to (batch, channels, *output_size).

    Args:
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.
    """

    _repr_attributes = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, x: ArrayLike) -> Value:
        """Pool each channel of `x`."""
        return functions.adaptive_max_pool2d(x, self.output_size)


class Upsample(Module):
    """Resizes (batch, channels, length) or (batch, channels, height, width).

    Args:
        size: The size of the output's spatial axes.
        scale_factor: The factor on the input's spatial sizes, in place of `size`.
        mode: "nearest", "linear" for one spatial axis, or "bilinear" for two.
        align_corners: For the linear modes, whether the centres of the corner elements coincide,
            in place of their outer edges.

    Raises:
        ValueError: If the options do not fit each other.
    """

    _repr_attributes = ("size", "scale_factor", "mode")

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: InterpolationMode = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        functions.check_interpolation_options(size, scale_factor, mode, align_corners)
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: ArrayLike) -> Value:
        """Resize each channel of `x`."""
        return functions.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Module):
    """Maps shape (..., channels * r², height, width) to (..., channels, height * r, width * r).

    Args:
        upscale_factor: r.
    """

    _repr_attributes = ("upscale_factor",)

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = validate_integer("upscale_factor", upscale_factor)

    def forward(self, input: ArrayLike) -> Value:
        """Rearrange the elements of `input`."""
        return functions.pixel_shuffle(input, self.upscale_factor)
