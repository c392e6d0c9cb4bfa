"""Replaces compositions of primitives by the ONNX operators that runtimes have fast kernels for.

The patterns are found in the graph, so they also apply to layers that users write. Whatever does
not match keeps its general translation. Convolutions and average pooling have only float32 kernels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT32
from tinygrad_ml.export.alignment import AlignedGraph, AlignedNode, Size, Varying
from tinygrad_ml.export.structural import list_pad_widths, multiply_sizes

_FULL_SLICE = slice(None)


def apply_patterns(graph: AlignedGraph) -> None:
    """Rewrite the nodes of `graph` in place, operands first."""
    for node in graph.list_nodes():
        for match in _PATTERNS.get(node.op, ()):
            if (result := match(node)) is not None:
                node.op, node.args, node.params = result.op, result.args, result.params
                break


def _make_operator(
    node: AlignedNode, op_type: str, args: Sequence[AlignedNode], **attributes: Any
) -> AlignedNode:
    return replace(node, op=op_type, args=tuple(args), params=(attributes,))


def _skip_reshapes(node: AlignedNode) -> AlignedNode:
    while node.op == "reshape":
        node = node.args[0]
    return node


def _reshape(node: AlignedNode, shape: Sequence[Size]) -> AlignedNode:
    source = _skip_reshapes(node)
    if source.shape == tuple(shape):
        return source
    return replace(node, op="reshape", args=(source,), params=(), shape=tuple(shape))


def _are_fixed(*groups: Sequence[Any]) -> bool:
    return not any(isinstance(size, Varying) for group in groups for size in group)


def _get_constant(node: AlignedNode) -> np.ndarray | None:
    return node.params[0] if node.op == "constant" and _are_fixed(node.params) else None


def _get_scalar(node: AlignedNode) -> float | None:
    array = _get_constant(node)
    return None if array is None or array.ndim else array.item()


def _get_dilations(slices: Sequence[slice], rank: int) -> list[int] | None:
    """Return the steps of `slices`, if they only take every n-th element of the last axes."""
    steps = [part.step or 1 for part in slices[-rank:]]
    is_dilation = (
        all(part == _FULL_SLICE for part in slices[:-rank])
        and all(part.start is part.stop is None for part in slices[-rank:])
        and _are_fixed(steps)
        and min(steps) > 0
    )
    return steps if is_dilation else None


class _Windows(NamedTuple):
    """Sliding windows over `source`, with the attributes that describe them in ONNX."""

    source: AlignedNode
    attributes: dict[str, Any]

    def unpad(self, padded: AlignedNode) -> _Windows | None:
        """Return the windows over the operand of `padded`, if that pads only the windowed axes."""
        rank = len(self.attributes["strides"])
        widths: list[Any] = list_pad_widths(padded) if padded.op == "unslice" else [None]
        if None in widths or not _are_fixed(*widths) or any(map(any, widths[:-rank])):
            return None
        before, after = zip(*widths[-rank:], strict=True)
        return _Windows(padded.args[0], self.attributes | {"pads": before + after})

    def pool(self, node: AlignedNode, op_type: str) -> AlignedNode:
        """Return the pooling operator that computes the reduction `node`."""
        rank, shape = len(self.attributes["strides"]), self.source.shape
        leading = (multiply_sizes(shape[: -rank - 1]), multiply_sizes(shape[:-rank][-1:]))
        source = _reshape(self.source, (*leading, *shape[-rank:]))
        positions = node.args[0].shape[-2 * rank : -rank]
        pooled = replace(node, shape=(*leading, *positions))
        return _reshape(_make_operator(pooled, op_type, [source], **self.attributes), node.shape)


def _match_windows(node: AlignedNode, rank: int) -> _Windows | None:
    """Match optionally dilated windows over the last `rank` axes."""
    kernel_shape, dilations = node.shape[-rank:], [1] * rank
    if node.op == "slice" and (steps := _get_dilations(node.params[0], rank)):
        node, dilations = node.args[0], steps
    if node.op != "windows" or len(node.params[0]) != rank or not 0 < rank <= 3:
        return None
    sizes, strides = node.params
    if not _are_fixed(sizes, strides) or any(
        (n - 1) % d for n, d in zip(sizes, dilations, strict=True)
    ):
        return None
    attributes = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    return _Windows(node.args[0], attributes)


def _match_convolution(node: AlignedNode) -> AlignedNode | None:
    """Match the contraction of (..., [g], c, *positions, *kernel) with ([g], o, c, *kernel)."""
    (patches, weight), (patch_axes, weight_axes, out_axes) = node.args, node.params
    group_axis = "".join(axis for axis in weight_axes[:1] if axis in patch_axes)
    rank = len(weight_axes) - len(group_axis) - 2
    if node.dtype != FLOAT32 or rank < 1 or not _are_fixed(weight.shape) or 0 in weight.shape:
        return None
    out_axis, channel_axis = weight_axes[-rank - 2 : -rank]
    batch_axes, position_axes = out_axes[: -rank - 1 - len(group_axis)], out_axes[-rank:]
    kernel_axes = weight_axes[-rank:]
    expected_patch_axes = batch_axes + group_axis + channel_axis + position_axes + kernel_axes
    expected_out_axes = batch_axes + group_axis + out_axis + position_axes
    if (patch_axes, out_axes) != (expected_patch_axes, expected_out_axes):
        return None
    source = _skip_reshapes(patches)
    windows = _match_windows(source, rank)
    if windows is None or source.shape[-2 * rank :] != patches.shape[-2 * rank :]:
        return None
    x, attributes = windows.unpad(windows.source) or windows
    group_count = weight.shape[0] if group_axis else 1
    batch_size = multiply_sizes(node.shape[: len(batch_axes)])
    in_channels = multiply_sizes((group_count, weight.shape[-rank - 1]))
    out_channels = multiply_sizes(weight.shape[: -rank - 1])
    args = [
        _reshape(x, (batch_size, in_channels, *x.shape[-rank:])),
        _reshape(weight, (out_channels, *weight.shape[-rank - 1 :])),
    ]
    result = replace(node, shape=(batch_size, out_channels, *node.shape[-rank:]))
    return _reshape(
        _make_operator(result, "Conv", args, group=group_count, **attributes), node.shape
    )


def _match_transposed_convolution(node: AlignedNode) -> AlignedNode | None:
    """Match `unwindows` of a contraction of (..., [g], c, *positions), ([g], c, o, *kernel)."""
    patches, (sizes, strides, _) = node.args[0], node.params
    rank = len(sizes)
    dilations = [1] * rank
    if patches.op == "unslice" and (steps := _get_dilations(patches.params[0], rank)):
        patches, dilations = patches.args[0], steps
    product = _skip_reshapes(patches)
    if node.dtype != FLOAT32 or product.op != "contract" or not _are_fixed(sizes, strides):
        return None
    (x, weight), (x_axes, weight_axes, out_axes) = product.args, product.params
    in_axes, kernel_axes = weight_axes[: -rank - 1], weight_axes[-rank:]  # in_axes is [g], c
    batch_axes, position_axes = x_axes[: -rank - len(in_axes)], x_axes[-rank:]
    channel_axes = in_axes[:-1] + weight_axes[-rank - 1 : -rank]
    if (
        len(in_axes) not in (1, 2)
        or x_axes != batch_axes + in_axes + position_axes
        or out_axes != batch_axes + channel_axes + position_axes + kernel_axes
        or patches.shape[-2 * rank :] != product.shape[-2 * rank :]
        or not _are_fixed(weight.shape, x.shape[-rank:], node.shape[-rank:])
    ):
        return None
    axes: Any = zip(x.shape[-rank:], strides, weight.shape[-rank:], dilations, strict=True)
    if node.shape[-rank:] != tuple([(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes]):
        return None
    group_count = multiply_sizes(weight.shape[: -rank - 2])
    batch_size = multiply_sizes(x.shape[: len(batch_axes)])
    in_channels = multiply_sizes(weight.shape[: -rank - 1])
    out_channels = multiply_sizes((group_count, weight.shape[-rank - 1]))
    args = [
        _reshape(x, (batch_size, in_channels, *x.shape[-rank:])),
        _reshape(weight, (in_channels, *weight.shape[-rank - 1 :])),
    ]
    result = replace(node, shape=(batch_size, out_channels, *node.shape[-rank:]))
    attributes = {"group": group_count, "strides": strides, "dilations": dilations}
    return _reshape(_make_operator(result, "ConvTranspose", args, **attributes), node.shape)


def _match_pooled_windows(node: AlignedNode) -> _Windows | None:
    axes, ndim = node.params[0], len(node.args[0].shape)
    is_trailing = axes and axes == tuple(range(ndim - len(axes), ndim))
    return _match_windows(node.args[0], len(axes)) if is_trailing else None


def _match_max_pool(node: AlignedNode) -> AlignedNode | None:
    windows = _match_pooled_windows(node)
    if windows is None or node.dtype.kind != "f":
        return None
    source = windows.source
    if source.op == "where" and _get_scalar(source.args[2]) == -math.inf:
        mask, unpadded = _get_constant(source.args[0]), windows.unpad(source.args[1])
        if mask is not None and unpadded is not None and _is_padding_mask(mask, unpadded):
            windows = unpadded
    return windows.pool(node, "MaxPool")


def _is_padding_mask(mask: np.ndarray, windows: _Windows) -> bool:
    """Return whether `mask` is false just in the padding, and no window is all padding."""
    pads, kernel_shape = windows.attributes["pads"], windows.attributes["kernel_shape"]
    widths = np.reshape(pads, (2, -1)).T
    if max(windows.attributes["dilations"]) > 1 or (widths.max(1) >= kernel_shape).any():
        return False
    shape: Any = windows.source.shape[-len(widths) :]
    return _are_fixed(shape) and np.array_equal(mask, np.pad(np.ones(shape, bool), widths))


def _match_average_pool(node: AlignedNode) -> AlignedNode | None:
    """Match the sums of windows, divided by any counts."""
    sums, divisor = node.args
    windows = _match_pooled_windows(sums) if sums.op == "sum" else None
    counts = _get_constant(divisor)
    if windows is None or counts is None or node.dtype != FLOAT32:
        return None
    if max(windows.attributes.pop("dilations")) > 1:
        return None
    means = windows.pool(sums, "AveragePool")
    divisors = counts / FLOAT32.type(math.prod(windows.attributes["kernel_shape"]))
    if means.shape == node.shape and (divisors == 1).all():
        return means
    return replace(node, args=(means, replace(divisor, params=(np.asarray(divisors),))))


def _match_bias(node: AlignedNode) -> AlignedNode | None:
    """Match a bias that is added to a convolution or to a product of matrices."""
    product, bias = node.args
    if product.shape != node.shape or node.dtype.kind != "f":
        return None
    if product.op == "contract" and [*map(len, product.params)] == [2, 2, 2]:
        (row, summed), columns, out_axes = product.params
        is_product = summed in columns and out_axes == row + columns.replace(summed, "")
        if is_product and bias.shape == node.shape[1:] and 0 not in product.args[0].shape:
            is_transposed = int(columns[1] == summed)
            return _make_operator(node, "Gemm", [*product.args, bias], transB=is_transposed)
    convolution = _skip_reshapes(product)
    if convolution.op in ("Conv", "ConvTranspose") and len(convolution.args) == 2:
        _, channel_count, *positions = convolution.shape
        is_per_channel = bias.shape == (channel_count, *[1] * len(positions))
        if is_per_channel and node.shape[-len(bias.shape) :] == convolution.shape[1:]:
            args = (*convolution.args, _reshape(bias, (channel_count,)))
            return _reshape(replace(convolution, args=args), node.shape)
    return None


def _match_softmax(node: AlignedNode) -> AlignedNode | None:
    logarithm = node.args[0]
    if logarithm.op != "log_softmax":
        return None
    return _make_operator(node, "Softmax", logarithm.args, axis=logarithm.params[0][0])


def _match_gelu(node: AlignedNode) -> AlignedNode | None:
    for x, factor in (node.args, node.args[::-1]):
        if node.dtype == FLOAT32 and factor.op == "normal_cdf" and factor.args[0] is x:
            return _make_operator(node, "Gelu", [x])
    return None


def _match_reshapes(node: AlignedNode) -> AlignedNode:
    return replace(node, args=(_skip_reshapes(node),))


_PATTERNS: dict[str, tuple[Callable[[AlignedNode], AlignedNode | None], ...]] = {
    "contract": (_match_convolution,),
    "unwindows": (_match_transposed_convolution,),
    "max": (_match_max_pool,),
    "divide": (_match_average_pool,),
    "add": (_match_bias,),
    "exp": (_match_softmax,),
    "multiply": (_match_gelu,),
    "chain": (_match_gelu,),
    "reshape": (_match_reshapes,),
}
