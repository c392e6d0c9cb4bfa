"""Grids, and finite differences on them."""

import operator
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    reject_torch_keywords,
)
from tinygrad_ml.engine.ops.creation import astype
from tinygrad_ml.engine.ops.joining import concatenate
from tinygrad_ml.engine.ops.shapes import moveaxis
from tinygrad_ml.engine.tape.metadata import composed


@reject_torch_keywords
@composed
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    """Return evenly spaced numbers, differentiable in both ends.

    Args:
        start: The first sample, of any shape.
        stop: The end of the interval, broadcastable with `start`.
        num: The number of samples.
        endpoint: Whether `stop` is the last sample.
        retstep: Whether to return the spacing too.
        dtype: The dtype of the samples. Integers are rounded down.
        axis: The position of the sample axis in the result.

    Returns:
        The samples, or (samples, spacing).

    Raises:
        ValueError: If `num` is negative.

    >>> import tinygrad_ml as tg
    >>> tg.linspace(0, tg.Value(1.0), 3).data
    array([0. , 0.5, 1. ])
    """
    if operator.index(num) < 0:
        raise ValueError(f"num must not be negative, but is {num}")
    start, stop = as_common_float_arrays(start, stop)
    interval_count = num - 1 if endpoint else num
    step = (stop - start) / max(interval_count, 1)
    indices = np.arange(num, dtype=step.dtype).reshape(num, *[1] * step.ndim)
    samples = indices * step + start
    if endpoint and num > 1:
        samples = p.where(indices == num - 1, stop, samples)
    if dtype is not None:
        samples = astype(samples if np.dtype(dtype).kind == "f" else p.floor(samples), dtype)
    samples = moveaxis(samples, 0, axis)
    return (samples, step if interval_count > 0 else step * np.nan) if retstep else samples


def meshgrid(
    *coordinates: ArrayLike,
    copy: bool = True,
    sparse: bool = False,
    indexing: Literal["xy", "ij"] = "xy",
) -> tuple[Any, ...]:
    """Return the coordinates of every point of a grid.

    Args:
        *coordinates: The vector of coordinates along each axis.
        copy: Ignored: the results never share memory with a Value.
        sparse: Whether to leave the results unbroadcast, with size 1 on the other axes.
        indexing: "ij" keeps the axes in order, and "xy" swaps the first two.

    Returns:
        One array for each vector, with one axis for each vector.

    Raises:
        ValueError: If `indexing` is neither "xy" nor "ij".
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", not {indexing!r}')
    axes = list(range(len(coordinates)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        p.reshape(x, tuple([x.size if other == axis else 1 for other in sorted(axes)]))
        for x, axis in zip(map(as_array, coordinates), axes, strict=True)
    ]
    shape = np.broadcast_shapes(*[grid.shape for grid in grids])
    return tuple(grids if sparse else [p.broadcast(grid, shape) for grid in grids])


@reject_torch_keywords
@composed
def gradient(
    f: ArrayLike, *spacings: ArrayLike, axis: Axis = None, edge_order: Literal[1, 2] = 1
) -> Any:
    """Estimate the derivatives of sampled data by central differences, as `np.gradient` does.

    For the derivative of a function, see `grad`.

    Args:
        f: The samples, of any shape.
        *spacings: One scalar spacing for all axes, or for each axis a scalar spacing or a vector
            of coordinates. By default 1.
        axis: The axes to differentiate along. None means all.
        edge_order: The order of accuracy of the one-sided differences at both ends.

    Returns:
        An array of the shape of `f`, or a tuple of them for several axes.

    Raises:
        ValueError: If `spacings` does not match the axes, `edge_order` is not 1 or 2, or an axis
            has fewer than `edge_order + 1` elements.

    >>> import tinygrad_ml as tg
    >>> tg.gradient(tg.Value([0, 1, 4])).data
    array([1., 2., 3.])
    """
    if callable(f) and not isinstance(f, Tracked):
        raise ValueError("gradient takes sampled data. To differentiate a function, use tg.grad.")
    f = as_float_array(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    steps = [astype(spacing, f.dtype, copy=False) for spacing in spacings or [1.0]]
    if len(steps) == 1 and not steps[0].ndim:
        steps *= len(axes)
    if len(steps) != len(axes):
        raise ValueError(f"gradient got {len(steps)} spacings for {len(axes)} axes")
    results = [
        moveaxis(_differentiate_last_axis(moveaxis(f, each, -1), step, edge_order), -1, each)
        for each, step in zip(axes, steps, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _differentiate_last_axis(f: Array, spacing: Array, edge_order: int) -> Array:
    length = f.shape[-1]
    if edge_order not in (1, 2) or length <= edge_order:
        raise ValueError(
            f"edge_order must be 1 or 2, and less than the axis size {length}, but is {edge_order}"
        )
    if spacing.shape not in ((), (length,)):
        raise ValueError(f"a spacing must have shape () or ({length},), but has {spacing.shape}")
    widths = spacing[1:] - spacing[:-1] if spacing.ndim else p.broadcast(spacing, (length - 1,))
    slopes = (f[..., 1:] - f[..., :-1]) / widths
    curvatures = (slopes[..., 1:] - slopes[..., :-1]) / (widths[1:] + widths[:-1])
    if spacing.ndim:
        interior = slopes[..., :-1] + widths[:-1] * curvatures
    else:  # the central sample has weight 0, so a NaN there must not count
        interior = (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first = first - widths[0] * curvatures[..., :1]
        last = last + widths[-1] * curvatures[..., -1:]
    return concatenate([first, interior, last], -1)
