"""The pooling and resampling functions of `nn.functional`, which the layers share."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.windows import (
    PadWidths,
    Size,
    check_spatial_rank,
    compute_window_shape,
    extract_windows,
    pad_last_axes,
    validate_padding,
    validate_sizes,
)

type OutputSize = int | Sequence[int | None]
type InterpolationMode = Literal["nearest", "linear", "bilinear"]


def max_pool1d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    ceil_mode: bool = False,
) -> Value:
    """Take the maximum of each window. Ties share the gradient evenly.

    Args:
        input: Shape (batch, channels, length). The batch axis is optional.
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of -inf elements on each side.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the padded input.

    Returns:
        Shape (batch, channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    x, sizes = as_value(input), validate_pooling_sizes(1, kernel_size, stride, padding)
    y = pool_maximum(x, *sizes, validate_sizes("dilation", dilation, 1), ceil_mode)
    return mark_call_scope(y, "max_pool", (x,))


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """Take the mean of each window.

    Args:
        input: Shape (batch, channels, length). The batch axis is optional.
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of zeros on each side.
        ceil_mode: Whether to keep a last window that extends past the padded input.
        count_include_pad: Whether the padding counts towards the mean.

    Returns:
        Shape (batch, channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    x, sizes = as_value(input), validate_pooling_sizes(1, kernel_size, stride, padding)
    return mark_call_scope(pool_average(x, *sizes, ceil_mode, count_include_pad), "avg_pool", (x,))


@composed
def adaptive_avg_pool1d(input: ArrayLike, output_size: OutputSize) -> Value:
    """Take the means of windows that are chosen to give `output_size`.

    Args:
        input: Shape (batch, channels, length). The batch axis is optional.
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.

    Returns:
        Shape (batch, channels, *output_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _pool_adaptively(as_value(input), output_size, 1)


@composed
def adaptive_max_pool1d(input: ArrayLike, output_size: OutputSize) -> Value:
    """Take the maxima of windows that are chosen to give `output_size`.

    Args:
        input: Shape (batch, channels, length). The batch axis is optional.
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.

    Returns:
        Shape (batch, channels, *output_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _pool_adaptively(as_value(input), output_size, 1, takes_maximum=True)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    ceil_mode: bool = False,
) -> Value:
    """Take the maximum of each window. Ties share the gradient evenly.

    Args:
        input: Shape (batch, channels, height, width). The batch axis is optional.
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of -inf elements on each side.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the padded input.

    Returns:
        Shape (batch, channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    x, sizes = as_value(input), validate_pooling_sizes(2, kernel_size, stride, padding)
    y = pool_maximum(x, *sizes, validate_sizes("dilation", dilation, 2), ceil_mode)
    return mark_call_scope(y, "max_pool", (x,))


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """Take the mean of each window.

    Args:
        input: Shape (batch, channels, height, width). The batch axis is optional.
        kernel_size: The size of the window.
        stride: The step between windows. By default `kernel_size`.
        padding: The number of zeros on each side.
        ceil_mode: Whether to keep a last window that extends past the padded input.
        count_include_pad: Whether the padding counts towards the mean.

    Returns:
        Shape (batch, channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    x, sizes = as_value(input), validate_pooling_sizes(2, kernel_size, stride, padding)
    return mark_call_scope(pool_average(x, *sizes, ceil_mode, count_include_pad), "avg_pool", (x,))


@composed
def adaptive_avg_pool2d(input: ArrayLike, output_size: OutputSize) -> Value:
    """Take the means of windows that are chosen to give `output_size`.

    Args:
        input: Shape (batch, channels, height, width). The batch axis is optional.
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.

    Returns:
        Shape (batch, channels, *output_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _pool_adaptively(as_value(input), output_size, 2)


@composed
def adaptive_max_pool2d(input: ArrayLike, output_size: OutputSize) -> Value:
    """Take the maxima of windows that are chosen to give `output_size`.

    Args:
        input: Shape (batch, channels, height, width). The batch axis is optional.
        output_size: The size of the output's spatial axes. An entry of None keeps the input's.

    Returns:
        Shape (batch, channels, *output_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _pool_adaptively(as_value(input), output_size, 2, takes_maximum=True)


@composed
def interpolate(
    input: ArrayLike,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: InterpolationMode = "nearest",
    align_corners: bool | None = None,
) -> Value:
    """Resize the spatial axes.

    Args:
        input: Shape (batch, channels, length) or (batch, channels, height, width).
        size: The size of the output's spatial axes.
        scale_factor: The factor on the input's spatial sizes, in place of `size`.
        mode: "nearest", "linear" for one spatial axis, or "bilinear" for two.
        align_corners: For the linear modes, whether the centres of the corner elements coincide,
            in place of their outer edges.

    Returns:
        Shape (batch, channels, *out_size).

    Raises:
        ValueError: If the options do not fit each other or the input.
    """
    check_interpolation_options(size, scale_factor, mode, align_corners)
    x = as_value(input)
    rank = x.ndim - 2
    if rank not in {"nearest": (1, 2), "linear": (1,), "bilinear": (2,)}[mode]:
        raise ValueError(
            f"mode={mode!r} cannot resize shape {x.shape}: 'linear' takes (batch, channels, "
            "length), 'bilinear' takes (batch, channels, height, width), and 'nearest' takes both"
        )
    if scale_factor is None:
        sizes = validate_sizes("size", size, rank)
        steps = [old / new for old, new in zip(x.shape[2:], sizes, strict=True)]
    else:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        sizes = tuple(math.floor(old * new) for old, new in zip(x.shape[2:], factors, strict=False))
        if len(factors) != rank or min(sizes) < 1:
            raise ValueError(f"scale_factor={scale_factor} gives no output for shape {x.shape}")
        steps = [1 / factor for factor in factors]
    for axis, (length, step) in enumerate(zip(sizes, steps, strict=True), 2):
        if length == x.shape[axis]:
            continue
        if mode == "nearest":
            # In float32, as in PyTorch, so that the same elements are selected.
            indices = (np.arange(length, dtype=np.float32) * np.float32(step)).astype(np.int64)
            x = _select_along(x, np.minimum(indices, x.shape[axis] - 1), axis)
        elif align_corners:
            x = _interpolate_linearly(x, np.linspace(0, x.shape[axis] - 1, length), axis)
        else:
            x = _interpolate_linearly(x, (np.arange(length) + 0.5) * step - 0.5, axis)
    return x


@composed
def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Value:
    """Move each group of r² channels into an r × r block of pixels.

    Args:
        input: Shape (..., channels * r², height, width).
        upscale_factor: r.

    Returns:
        Shape (..., channels, height * r, width * r).

    Raises:
        ValueError: If r² does not divide the number of channels.
    """
    x, r = as_value(input), validate_integer("upscale_factor", upscale_factor)
    if x.ndim < 3 or x.shape[-3] % r**2:
        raise ValueError(
            f"upscale_factor={r} needs shape (..., channels, height, width) with channels "
            f"divisible by {r**2}, but the input has shape {x.shape}"
        )
    *batch_shape, channel_count, height, width = x.shape
    blocks = x.reshape(math.prod(x.shape[:-2]) // r**2, r, r, height, width).transpose(
        0, 3, 1, 4, 2
    )
    return blocks.reshape(*batch_shape, channel_count // r**2, height * r, width * r)


def check_interpolation_options(
    size: object, scale_factor: object, mode: str, align_corners: bool | None
) -> None:
    if (size is None) == (scale_factor is None):
        raise ValueError(f"pass exactly one of size={size} and scale_factor={scale_factor}")
    if mode not in ("nearest", "linear", "bilinear"):
        raise ValueError(f"mode must be 'nearest', 'linear' or 'bilinear', but is {mode!r}")
    if mode == "nearest" and align_corners is not None:
        raise ValueError(f"align_corners={align_corners} needs a linear mode, not 'nearest'")


def validate_pooling_sizes(
    rank: int, kernel_size: Size, stride: Size | None, padding: Size
) -> tuple[Shape, Shape, Shape]:
    """Return `kernel_size`, `stride` and `padding` with one entry for each spatial axis."""
    kernel, widths = (
        validate_sizes("kernel_size", kernel_size, rank),
        validate_padding(padding, rank),
    )
    if any(2 * width > size for width, size in zip(widths, kernel, strict=True)):
        raise ValueError(f"padding={padding} must be at most half of kernel_size={kernel_size}")
    return kernel, kernel if stride is None else validate_sizes("stride", stride, rank), widths


def pool_maximum(
    x: Value, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Value:
    check_spatial_rank("MaxPool", x, rank := len(kernel_size))
    window_shape = compute_window_shape(kernel_size, dilation)
    padded = pad_last_axes(
        x, _compute_pad_widths(x, window_shape, stride, padding, ceil_mode), -math.inf
    )
    return extract_windows("MaxPool", padded, kernel_size, stride, dilation).max(
        tuple(range(-rank, 0))
    )


def pool_average(
    x: Value,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Value:
    check_spatial_rank("AvgPool", x, rank := len(kernel_size))
    padded = pad_last_axes(x, _compute_pad_widths(x, kernel_size, stride, padding, ceil_mode))
    windows = extract_windows("AvgPool", padded, kernel_size, stride, (1,) * rank)
    axes = tuple(range(-rank, 0))
    if count_include_pad and not ceil_mode:
        return windows.mean(axes)
    sums, counts = windows.sum(axes), np.ones((), np.int64)
    for axis in axes:
        starts = np.arange(sums.shape[axis]) * stride[axis] - padding[axis]
        margin = padding[axis] if count_include_pad else 0
        stops = np.minimum(starts + kernel_size[axis], x.shape[axis] + margin)
        counts = counts[..., None] * (stops - np.maximum(starts, -margin))
    return sums / counts.astype(x.dtype)


def _compute_pad_widths(
    x: Value, window_shape: Shape, stride: Shape, padding: Shape, ceil_mode: bool
) -> PadWidths:
    widths = []
    for size, extent, step, width in zip(
        x.shape[-len(stride) :], window_shape, stride, padding, strict=True
    ):
        last_start = size + 2 * width - extent
        extra = -last_start % step if ceil_mode else 0
        starts_in_input = last_start + extra < size + width
        widths.append((width, width + extra if starts_in_input else width))
    return widths


def _pool_adaptively(
    x: Value, output_size: OutputSize, rank: int, takes_maximum: bool = False
) -> Value:
    check_spatial_rank("AdaptiveMaxPool" if takes_maximum else "AdaptiveAvgPool", x, rank)
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(sizes) != rank:
        raise ValueError(f"output_size must have {rank} entries, but is {output_size!r}")
    for axis, size in enumerate(sizes, x.ndim - rank):
        if size is None:
            continue
        count, length = validate_integer("output_size", size), x.shape[axis]
        if length % count == 0:
            x = x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :])
            x = x.max(axis + 1) if takes_maximum else x.mean(axis + 1)
            continue
        starts, stops = (
            np.arange(count) * length // count,
            -(-np.arange(1, count + 1) * length // count),
        )
        indices = starts[:, None] + np.arange((stops - starts).max())
        trailing_shape = (1,) * (x.ndim - 1 - axis)
        is_inside = (indices < stops[:, None]).reshape(indices.shape + trailing_shape)
        windows = ops.take(x, np.minimum(indices, length - 1), axis)
        if takes_maximum:
            x = p.where(is_inside, windows, -math.inf).max(axis + 1)
        else:
            counts = (stops - starts).astype(x.dtype).reshape(-1, *trailing_shape)
            x = p.where(is_inside, windows, 0.0).sum(axis + 1) / counts
    return x


def _select_along(x: Value, indices: np.ndarray, axis: int) -> Value:
    """Return `take(x, indices, axis)`. A plain repetition broadcasts, so its VJP is a sum."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeat_count = len(indices) // size
    if not np.array_equal(indices, np.arange(size).repeat(repeat_count)):
        return ops.take(x, indices, axis)
    copies = p.broadcast(x.reshape(*before, size, 1, *after), (*before, size, repeat_count, *after))
    return copies.reshape(*before, len(indices), *after)


def _interpolate_linearly(x: Value, positions: np.ndarray, axis: int) -> Value:
    last_index = x.shape[axis] - 1
    positions = np.clip(positions, 0, last_index)
    indices = positions.astype(np.int64)
    fractions = (positions - indices).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
    lower, upper = (
        ops.take(x, indices, axis),
        ops.take(x, np.minimum(indices + 1, last_index), axis),
    )
    return lower * (1 - fractions) + upper * fractions
