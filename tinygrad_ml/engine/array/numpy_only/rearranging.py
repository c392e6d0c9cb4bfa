"""NumPy's less common functions that move or select elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis, ShapeLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    get_concrete_data,
    resolve_axis,
)
from tinygrad_ml.engine.ops.joining import atleast_3d
from tinygrad_ml.engine.ops.updates import convert_values


def _rearrange(name: str, x: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """Apply `np.<name>`, which only moves elements, to the indices of `x`, and gather by those."""
    x = as_array(x)
    return ops.take(x, getattr(np, name)(np.arange(x.size).reshape(x.shape), *args, **kwargs))


def _rearrange_blocks(function: Callable[[Any], Any], blocks: Any) -> Array:
    """Like `_rearrange`, for a function of nested lists of arrays."""
    parts: list[Array] = []
    offset = 0

    def replace_by_indices(item: Any) -> Any:
        nonlocal offset
        if isinstance(item, list):
            return [replace_by_indices(child) for child in item]
        parts.append(part := as_array(item))
        offset += part.size
        return np.arange(offset - part.size, offset).reshape(part.shape)

    indices = function(replace_by_indices(blocks))
    return ops.take(ops.concatenate(parts, None), indices)


def _insert_values(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    operands = [arr := as_array(arr), convert_values(values, arr)]
    return _rearrange_blocks(lambda pair: np.insert(pair[0], obj, pair[1], axis), operands)


def _broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    arrays = [as_array(x) for x in args]
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return tuple([ops.broadcast_to(x, shape) for x in arrays])


def _choose_elements(a: ArrayLike, choices: Any) -> Array:
    indices, *arrays = _broadcast_arrays(a, *choices)
    message = f"choose got index {{}}, but has {len(arrays)} choices"
    indices = p.check(indices, indices >= 0, ValueError, message)
    return ops.take_along_axis(ops.stack(arrays), indices[None], 0)[0]


def _compress_axis(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Array:
    return ops.take(a, np.flatnonzero(get_concrete_data(condition, "np.compress")), axis)


def _apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    x, axis = resolve_axis(arr, axis)
    x = ops.moveaxis(x, axis, -1)
    results = ops.stack([func1d(x[index], *args, **kwargs) for index in np.ndindex(x.shape[:-1])])
    result_axes = np.arange(results.ndim - 1)
    results = ops.reshape(results, x.shape[:-1] + results.shape[1:])
    return ops.moveaxis(results, (x.ndim - 1 + result_axes).tolist(), (axis + result_axes).tolist())


def _view_windows(x: ArrayLike, window_shape: ShapeLike, axis: Axis = None) -> Array:
    x = as_array(x)
    indices = np.arange(x.size).reshape(x.shape)
    view_windows: Any = np.lib.stride_tricks.sliding_window_view
    return ops.take(x, view_windows(indices, window_shape, axis))


def _trim_zeros(filt: ArrayLike, trim: Any = "fb") -> Array:
    x, data = as_array(filt), get_concrete_data(filt, "np.trim_zeros")
    kept = np.trim_zeros(np.where(data != 0, 1, 0), trim)
    starts = np.argwhere(data).min(0) if kept.size and "f" in trim.lower() else [0] * x.ndim
    return x[tuple([slice(i, i + size) for i, size in zip(starts, kept.shape, strict=True)])]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "delete": partial(_rearrange, "delete"),
    "resize": partial(_rearrange, "resize"),
    "rollaxis": partial(_rearrange, "rollaxis"),
    "rot90": partial(_rearrange, "rot90"),
    "block": lambda arrays: _rearrange_blocks(np.block, arrays),
    "insert": _insert_values,
    "atleast_3d": atleast_3d,
    "broadcast_arrays": _broadcast_arrays,
    "unstack": lambda x, axis=0: tuple(ops.moveaxis(x, axis, 0)),
    "diagflat": lambda v, k=0: ops.diag(ops.ravel(v), k),
    "choose": _choose_elements,
    "compress": _compress_axis,
    "extract": lambda condition, arr: _compress_axis(condition, arr),
    "apply_along_axis": _apply_along_axis,
    "lib.stride_tricks.sliding_window_view": _view_windows,
    "trim_zeros": _trim_zeros,
}
