"""Index notation for convolution and pooling, whose traced rules show only sliding windows."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_ml.viz.call_tree import CallNode


class _Indices(NamedTuple):
    batch: str  # "n," or ""
    window: str  # "i,j" in two dimensions
    offset: str  # "u,v" in two dimensions
    pixel: str  # the input element at that offset of that window


def format_window_operation(call: CallNode, result_name: str, names: list[str]) -> list[str]:
    """Return the equation of a convolution or pooling layer's `call`, then its derivatives.

    `names` are those of its arguments. The result is empty for any other call.
    """
    match = re.fullmatch(r"(conv|max_pool|avg_pool)([12])d", call.name)
    if match is None or call.parent is None or not hasattr(call.parent.module, "kernel_size"):
        return []
    layer, rank = call.parent.module, int(match[2])
    indices = _Indices(
        "n," if call.arguments[0].ndim == rank + 2 else "",
        ",".join("ij"[:rank]),
        ",".join("uv"[:rank]),
        _format_pixel_index(layer, rank),
    )
    right_side, *derivatives = _FORMATTERS[match[1]](layer, indices, *names)
    channel = "o" if match[1] == "conv" else "c"
    left_side = f"{result_name}[{indices.batch}{channel},{indices.window}]"
    return [f"{left_side} = {right_side}", *derivatives]


def _format_convolution(
    layer: Any, indices: _Indices, x: str, weight: str, bias: str = ""
) -> list[str]:
    batch, window, offset, _ = indices
    channel = "c"
    if layer.groups > 1:
        channel += f"+{layer.in_channels // layer.groups}⌊o/{layer.out_channels // layer.groups}⌋"
    pixel = f"{x}[{batch}{channel},{indices.pixel}]"
    return [
        f"Σ(c,{offset}) {weight}[o,c,{offset}]·{pixel}" + (bias and f" + {bias}[o]"),
        f"conv_transpose{len(layer.kernel_size)}d(g, {weight})",
        f"Σ({batch}{window}) g[{batch}o,{window}]·{pixel}",
    ]


def _format_max_pooling(layer: Any, indices: _Indices, x: str) -> list[str]:
    pixel = f"{x}[{indices.batch}c,{indices.pixel}]"
    return [f"max({indices.offset}) {pixel}", "g at each window's maximum"]


def _format_average_pooling(layer: Any, indices: _Indices, x: str) -> list[str]:
    size, pixel = math.prod(layer.kernel_size), f"{x}[{indices.batch}c,{indices.pixel}]"
    return [f"Σ({indices.offset}) {pixel}/{size}", f"g/{size} at each pixel of its window"]


def _format_pixel_index(layer: Any, rank: int) -> str:
    """Format the input pixel at offset (u, v) of window (i, j), as in `2i+u−1,2j+v−1`."""
    indices = []
    for axis, (window, offset) in enumerate([("i", "u"), ("j", "v")][:rank]):
        stride, dilation = layer.stride[axis], getattr(layer, "dilation", (1, 1))[axis]
        if layer.padding == "same":
            padding = (layer.kernel_size[axis] - 1) * dilation // 2
        else:
            padding = layer.padding[axis]
        index = f"{stride if stride > 1 else ''}{window}+{dilation if dilation > 1 else ''}{offset}"
        indices.append(f"{index}−{padding}" if padding else index)
    return ",".join(indices)


_FORMATTERS: dict[str, Callable[..., list[str]]] = {
    "conv": _format_convolution,
    "max_pool": _format_max_pooling,
    "avg_pool": _format_average_pooling,
}
