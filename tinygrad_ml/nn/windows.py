"""Padding and sliding windows over the last one or two axes, for convolution and pooling."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.ops.joining import PadMode, pad_with_zeros
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_integer

type Size = int | Sequence[int]
type PadWidths = list[tuple[int, int]]

SPATIAL_AXIS_NAMES = frozendict({1: "length", 2: "height, width"})
_NUMPY_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@composed
def pad(
    input: ArrayLike,
    pad: Sequence[int],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | None = None,
) -> Value:
    """Pad the last axes. Unlike in `tg.pad`, the widths start from the last axis.

    Args:
        input: An array of any shape.
        pad: The widths before and after the last axis, then the axis before it, and so on. A
            negative width removes elements.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The fill value of mode "constant". By default 0.

    Returns:
        The padded array.

    Raises:
        ValueError: If `pad` does not fit the shape, or `mode` is unknown or takes no `value`.
    """
    x = as_value(input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad={pad} must have two widths for each padded axis of shape {x.shape}")
    if mode not in _NUMPY_PAD_MODES:
        raise ValueError(f"mode must be one of {', '.join(_NUMPY_PAD_MODES)}, but is {mode!r}")
    if mode != "constant" and (value or min(pad, default=0) < 0):
        raise ValueError(f"mode={mode!r} takes neither a value nor negative widths in pad={pad}")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    if any(size + sum(pair) < 0 for size, pair in zip(x.shape, widths, strict=True)):
        raise ValueError(f"pad={pad} removes more elements than shape {x.shape} has")
    if mode != "constant":
        return ops.pad(x, widths, _NUMPY_PAD_MODES[mode])
    x = pad_last_axes(
        x, [(max(before, 0), max(after, 0)) for before, after in widths], value or 0.0
    )
    if min(pad, default=0) >= 0:
        return x
    return x[
        tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    ]


def validate_sizes(name: str, size: Any, rank: int, minimum: int = 1) -> Shape:
    """Return `size` as one integer of at least `minimum` for each of `rank` spatial axes."""
    sizes = size if isinstance(size, tuple | list) else (size,) * rank
    if len(sizes) != rank:
        raise ValueError(
            f"{name} must be an integer or ({SPATIAL_AXIS_NAMES[rank]}), but is {size!r}"
        )
    return tuple([validate_integer(name, entry, minimum) for entry in sizes])


def validate_padding(padding: Any, rank: int) -> Shape:
    return validate_sizes("padding", 0 if padding == "valid" else padding, rank, minimum=0)


def check_spatial_rank(operation: str, x: Value, rank: int) -> None:
    """Raise ValueError unless `x` has `rank` spatial axes, channels and an optional batch axis."""
    if x.ndim - rank not in (1, 2):
        raise ValueError(
            f"{operation}{rank}d expects shape (batch, channels, {SPATIAL_AXIS_NAMES[rank]}), but "
            f"the input has shape {x.shape}. Reshape it, as in x.reshape(-1, 1{', 28' * rank})."
        )


def pad_last_axes(x: Value, pad_widths: PadWidths, fill_value: float = 0.0) -> Value:
    """Pad the last axes of `x`, each by its `(before, after)` in `pad_widths`."""
    if not any(before or after for before, after in pad_widths):
        return x
    unpadded_count = x.ndim - len(pad_widths)
    padded: Any = pad_with_zeros(x, [(0, 0)] * unpadded_count + pad_widths)
    if fill_value == 0:
        return padded
    return p.where(np.pad(np.ones(x.shape[unpadded_count:], bool), pad_widths), padded, fill_value)


def compute_window_shape(kernel_size: Shape, dilation: Shape) -> Shape:
    """Return the extent of a dilated kernel."""
    return tuple([(size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True)])


def extract_windows(
    operation: str, x: Value, kernel_size: Shape, stride: Shape, dilation: Shape
) -> Value:
    """Return the windows of the padded `x`, with shape (..., *positions, *kernel_size)."""
    window_shape, rank = compute_window_shape(kernel_size, dilation), len(kernel_size)
    if any(size < extent for size, extent in zip(x.shape[-rank:], window_shape, strict=True)):
        raise ValueError(
            f"{operation}{rank}d's window of {window_shape} is larger than the "
            f"{'image' if rank == 2 else 'sequence'} of {x.shape[-rank:]}, padding included. "
            "Use a smaller kernel, or more padding."
        )
    windows = p.windows(x, window_shape, stride)
    if max(dilation) == 1:
        return windows
    return windows[..., *[slice(None, None, step) for step in dilation]]
