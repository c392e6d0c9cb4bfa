"""The convolutions of `nn.functional`, which the convolution layers share.

Subscripts: n batch, g group, c input and o output channel, hw position, ij kernel.
"""

from typing import Literal

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_integer, validate_weight
from tinygrad_ml.nn.windows import (
    SPATIAL_AXIS_NAMES,
    PadWidths,
    Size,
    check_spatial_rank,
    compute_window_shape,
    extract_windows,
    pad,
    pad_last_axes,
    validate_padding,
    validate_sizes,
)

type Padding = Size | Literal["same", "valid"]


def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Value:
    """Compute a 1-D cross-correlation plus a bias, as `Conv1d` does.

    Args:
        input: Shape (batch, in_channels, length). The batch axis is optional.
        weight: Shape (out_channels, in_channels / groups, *kernel_size).
        bias: Shape (out_channels,).
        stride: The step between windows.
        padding: The number of zeros on each side, "valid" for none, or "same" to preserve the
            size, which needs stride 1.
        dilation: The step between the elements of a window.
        groups: The number of channel groups. An output channel reads only its group's inputs.

    Returns:
        Shape (batch, out_channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _call_convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Value:
    """Compute a 2-D cross-correlation plus a bias, as `Conv2d` does.

    Args:
        input: Shape (batch, in_channels, height, width). The batch axis is optional.
        weight: Shape (out_channels, in_channels / groups, *kernel_size).
        bias: Shape (out_channels,).
        stride: The step between windows.
        padding: The number of zeros on each side, "valid" for none, or "same" to preserve the
            size, which needs stride 1.
        dilation: The step between the elements of a window.
        groups: The number of channel groups. An output channel reads only its group's inputs.

    Returns:
        Shape (batch, out_channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return _call_convolution(2, input, weight, bias, stride, padding, dilation, groups)


@composed
def conv_transpose1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Value:
    """Apply the transpose of `conv1d`'s linear map, and add a bias.

    Args:
        input: Shape (batch, in_channels, length). The batch axis is optional.
        weight: Shape (in_channels, out_channels / groups, *kernel_size).
        bias: Shape (out_channels,).
        stride: The step in the output between consecutive input elements.
        padding: The number of elements to remove from each side of the output.
        output_padding: The number of elements to add back at the end of each axis.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        dilation: The step between the elements of a window.

    Returns:
        Shape (batch, out_channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@composed
def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Value:
    """Apply the transpose of `conv2d`'s linear map, and add a bias.

    Args:
        input: Shape (batch, in_channels, height, width). The batch axis is optional.
        weight: Shape (in_channels, out_channels / groups, *kernel_size).
        bias: Shape (out_channels,).
        stride: The step in the output between consecutive input elements.
        padding: The number of elements to remove from each side of the output.
        output_padding: The number of elements to add back at the end of each axis.
        groups: The number of channel groups. An output channel reads only its group's inputs.
        dilation: The step between the elements of a window.

    Returns:
        Shape (batch, out_channels, *out_size).

    Raises:
        ValueError: If the shapes do not match, or a size is out of range.
    """
    return convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def validate_convolution_padding(padding: Padding, stride: Shape) -> Shape | Literal["same"]:
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ValueError(f"padding must be 'same', 'valid' or a size, but is {padding!r}")
    if padding != "same":
        return validate_padding(padding, len(stride))
    if max(stride) > 1:
        raise ValueError(
            f"padding='same' needs stride 1, but stride={stride}: pass padding as an integer"
        )
    return "same"


def validate_output_padding(output_padding: Size, stride: Shape, dilation: Shape) -> Shape:
    sizes = validate_sizes("output_padding", output_padding, len(stride), minimum=0)
    if any(size >= max(steps) for size, *steps in zip(sizes, stride, dilation, strict=True)):
        raise ValueError(
            f"output_padding={output_padding} must be less than stride={stride} or "
            f"dilation={dilation}"
        )
    return sizes


def convolve(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape | Literal["same"],
    dilation: Shape,
    groups: int,
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
) -> Value:
    """Convolve `x`, given weights and options that have been validated."""
    out_channels, group_size, *kernel = weight.shape
    kernel_size, rank = tuple(kernel), len(kernel)
    _check_channels("Conv", x, rank, group_size * groups)
    pad_widths: PadWidths
    if padding == "same":
        pad_widths = [
            ((size - 1) // 2, size // 2) for size in compute_window_shape(kernel_size, dilation)
        ]
    else:
        pad_widths = [(size, size) for size in padding]
    if padding_mode == "zeros":
        padded = pad_last_axes(x, pad_widths)
    else:
        padded = pad(x, [width for pair in pad_widths[::-1] for width in pair], padding_mode)
    patches = extract_windows("Conv", padded, kernel_size, stride, dilation)
    batch_shape = x.shape[: -rank - 1]
    n, hw, ij = "n" * len(batch_shape), "hw"[:rank], "ij"[:rank]
    if groups == 1:
        y = p.contract(patches, weight, f"{n}c{hw}{ij}", f"oc{ij}", f"{n}o{hw}")
    else:
        patches = patches.reshape(*batch_shape, groups, group_size, *patches.shape[-2 * rank :])
        kernels = weight.reshape(groups, -1, group_size, *kernel_size)
        y = p.contract(patches, kernels, f"{n}gc{hw}{ij}", f"goc{ij}", f"{n}go{hw}")
        y = y.reshape(*batch_shape, out_channels, *y.shape[-rank:])
    return _add_bias(y, bias, rank)


def convolve_transposed(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Value:
    """Add a copy of the kernel, scaled by each input element, at that element's window."""
    weight = _validate_kernel(weight, rank, groups)
    x = as_value(input, weight.dtype)
    in_channels, group_size, *kernel_size = weight.shape
    _check_channels("ConvTranspose", x, rank, in_channels)
    bias = validate_weight("bias", bias, (groups * group_size,), weight)
    stride, dilation = (
        validate_sizes("stride", stride, rank),
        validate_sizes("dilation", dilation, rank),
    )
    padding = validate_sizes("padding", padding, rank, minimum=0)
    output_padding = validate_output_padding(output_padding, stride, dilation)

    batch_shape, positions = x.shape[: -rank - 1], x.shape[-rank:]
    window_shape = compute_window_shape(tuple(kernel_size), dilation)
    full_shape = [
        (count - 1) * step + extent
        for count, step, extent in zip(positions, stride, window_shape, strict=True)
    ]
    if any(
        size + extra <= 2 * width
        for size, extra, width in zip(full_shape, output_padding, padding, strict=True)
    ):
        raise ValueError(f"padding={padding} leaves no output for an input of shape {x.shape}")
    n, hw, ij = "n" * len(batch_shape), "hw"[:rank], "ij"[:rank]
    leading_shape = (*batch_shape, groups * group_size)
    if groups == 1:
        patches = p.contract(x, weight, f"{n}c{hw}", f"co{ij}", f"{n}o{hw}{ij}")
    else:
        grouped = x.reshape(*batch_shape, groups, in_channels // groups, *positions)
        kernels = weight.reshape(groups, -1, group_size, *kernel_size)
        patches = p.contract(grouped, kernels, f"{n}gc{hw}", f"gco{ij}", f"{n}go{hw}{ij}")
        patches = patches.reshape(*leading_shape, *positions, *kernel_size)
    if max(dilation) > 1:
        slices = [slice(None)] * x.ndim + [slice(None, None, step) for step in dilation]
        patches = p.unslice(patches, tuple(slices), (*leading_shape, *positions, *window_shape))
    y = p.unwindows(patches, window_shape, stride, (*leading_shape, *full_shape))
    pairs = [(-width, extra - width) for width, extra in zip(padding, output_padding, strict=True)]
    return _add_bias(pad(y, [width for pair in pairs[::-1] for width in pair]), bias, rank)


def _call_convolution(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
) -> Value:
    weight = _validate_kernel(weight, rank, groups)
    x, bias = as_value(input, weight.dtype), validate_weight("bias", bias, weight.shape[:1], weight)
    stride, dilation = (
        validate_sizes("stride", stride, rank),
        validate_sizes("dilation", dilation, rank),
    )
    y = convolve(
        x, weight, bias, stride, validate_convolution_padding(padding, stride), dilation, groups
    )
    # Not "conv2d": drawings read the options of that scope from the enclosing layer.
    return mark_call_scope(y, "convolution", (x, weight, bias))


def _validate_kernel(weight: ArrayLike, rank: int, groups: int) -> Value:
    weight = as_value(weight)
    if weight.ndim != rank + 2 or weight.shape[0] % validate_integer("groups", groups):
        raise ValueError(
            f"weight must have {rank + 2} axes, the first divisible by groups={groups}, but has "
            f"shape {weight.shape}"
        )
    return weight


def _check_channels(operation: str, x: Value, rank: int, channel_count: int) -> None:
    check_spatial_rank(operation, x, rank)
    if x.shape[-rank - 1] != channel_count:
        raise ValueError(
            f"{operation}{rank}d expects shape (batch, {channel_count}, "
            f"{SPATIAL_AXIS_NAMES[rank]}), but the input has shape {x.shape}. Add a channel axis "
            "with x[:, None], or move channels forward with "
            f"x.transpose{(0, rank + 1, *range(1, rank + 1))}."
        )


def _add_bias(y: Value, bias: Value | None, rank: int) -> Value:
    return y if bias is None else y + p.reshape(bias, bias.shape + (1,) * rank)
