"""Stride arithmetic for views. A view is an `Access` with one stride for each array axis."""

import math
from itertools import chain

from tinygrad_ml.compiler.ir.kernels import Access
from tinygrad_ml.engine.core.types import Shape


def broadcast_view(view: Access, shape: Shape, new_shape: Shape) -> Access:
    strides = [0 if size == 1 else s for size, s in zip(shape, view.strides, strict=True)]
    return view._replace(strides=(*[0] * (len(new_shape) - len(shape)), *strides))


def slice_view(view: Access, shape: Shape, slices: tuple[slice, ...]) -> Access:
    offset, strides = view.offset, []
    for axis_slice, size, stride in zip(slices, shape, view.strides, strict=True):
        start, _, step = axis_slice.indices(size)
        offset += start * stride
        strides.append(step * stride)
    return Access(view.buffer, offset, tuple(strides))


def resolve_slices(shape: Shape, slices: tuple[slice, ...]) -> list[range]:
    return [range(size)[part] for size, part in zip(shape, slices, strict=True)]


def is_exact_cover(shape: Shape, parts: list[tuple[slice, ...]]) -> bool:
    """Return whether `parts` divide one axis of `shape` among themselves, and span the others."""
    indices_by_axis = zip(*[resolve_slices(shape, slices) for slices in parts], strict=True)
    divided = [
        sorted(chain(*ranges)) == list(range(size))
        for size, ranges in zip(shape, indices_by_axis, strict=True)
        if any(len(indices) != size for indices in ranges)
    ]
    return divided == [True]


def make_window_view(view: Access, window_shape: Shape, steps: Shape) -> Access:
    """Return sliding windows over the last axes: first the window's position, then its elements."""
    leading, within = view.strides[: -len(window_shape)], view.strides[-len(window_shape) :]
    between = [stride * step for stride, step in zip(within, steps, strict=True)]
    return view._replace(strides=(*leading, *between, *within))


def coalesce_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Merge adjacent axes that one stride can traverse, and return each `(size, stride)`."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size != 1:
            axes.append((size, stride))
    return axes


def reshape_view(view: Access, shape: Shape, new_shape: Shape) -> Access | None:
    """Return `view` with `new_shape`, or None if that needs a copy."""
    axes, strides = coalesce_axes(shape, view.strides), []
    remaining_size, stride = 1, 0
    for size in reversed(new_shape):
        if remaining_size == 1 and size != 1:
            remaining_size, stride = axes.pop()
        if remaining_size % size:
            return None
        strides.append(stride)
        remaining_size, stride = remaining_size // size, stride * size
    return view._replace(strides=tuple(reversed(strides)))


def map_to_layout(access: Access, sizes: Shape, layout: Shape) -> tuple[int, Shape] | None:
    """Return the physical offset and strides of a row-major `access` to a buffer with `layout`.

    Return None if a loop axis spans buffer axes that are not contiguous in `layout`.
    """
    axes = coalesce_axes(access.buffer.shape, layout)
    logical_strides = [math.prod(size for size, _ in axes[i + 1 :]) for i in range(len(axes))]
    start = [access.offset // s % size for s, (size, _) in zip(logical_strides, axes, strict=True)]
    min_index, max_index, strides = start[:], start[:], []
    for size, stride in zip(sizes, access.strides, strict=True):
        if stride == 0:
            strides.append(0)
            continue
        axis = next(i for i, logical in enumerate(logical_strides) if logical <= abs(stride))
        step, remainder = divmod(stride, logical_strides[axis])
        (max_index if step > 0 else min_index)[axis] += step * (size - 1)
        if remainder or min_index[axis] < 0 or max_index[axis] >= axes[axis][0]:
            return None
        strides.append(step * axes[axis][1])
    return sum(i * stride for i, (_, stride) in zip(start, axes, strict=True)), tuple(strides)
