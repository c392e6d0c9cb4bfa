"""NumPy's read indexing: slices for basic indexing, and one `gather` for all index arrays."""

import math
import operator
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    get_concrete_data,
    make_shape_placeholder,
    reject_torch_keywords,
    reshape_if_needed,
    resolve_axis,
    transpose_if_needed,
)
from tinygrad_ml.engine.ops.shapes import moveaxis
from tinygrad_ml.engine.ops.signatures import (
    unary_operation,
)
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope

_FULL_SLICE = slice(None)
_INT64 = np.dtype(np.int64)


@unary_operation
def index(x: ArrayLike, key: Any) -> Array:
    """Return x[key], with NumPy's indexing rules.

    Args:
        x: The operand, of any shape.
        key: An integer, a slice, None, `...`, an integer array, a mask, or a tuple of these.

    Returns:
        The selected elements, in the shape that NumPy gives.

    Raises:
        IndexError: If `key` is out of bounds or has an unsupported type.
    """
    x = as_array(x)
    parts = _normalize_key(key)
    result = _index_advanced(x, parts) if any(map(_is_array, parts)) else _index_basic(x, parts)
    return mark_call_scope(result, "index", (x,))


def get_basic_slices(x: Array, key: Any) -> tuple[slice, ...] | None:
    """Return the slice that `key` selects on each axis, or None if it has an index array."""
    parts = _normalize_key(key)
    return None if any(map(_is_array, parts)) else _get_slices(parts, x.ndim)


def _normalize_key(key: Any) -> list[Any]:
    parts = [_normalize_key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    return parts if any(part is ... for part in parts) else [*parts, ...]


def _is_array(part: Any) -> bool:
    return isinstance(part, np.ndarray | Tracked)


def _normalize_key_part(part: Any) -> Any:
    if part is None or part is ... or type(part) in (int, slice):
        return part
    if isinstance(part, np.integer):
        return int(part)
    array: Any = part if isinstance(part, Tracked) else np.asarray(part)
    if array.dtype.kind == "b":
        return np.asarray(array)  # a mask determines the result's shape, so it cannot be traced
    if array.dtype.kind in "iu" or (isinstance(part, list | tuple) and not array.size):
        return p.cast(array, _INT64)
    raise IndexError(
        f"an index must be integers, booleans, a slice, None or ..., but got {part!r:.60} of "
        f"dtype {array.dtype}. Convert it with .astype(int)."
    )


def _count_indexed_axes(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_mask(part) else 1


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind == "b"


def _expand_ellipsis(parts: list[Any], ndim: int) -> list[Any]:
    indexed_count = sum(map(_count_indexed_axes, parts))
    if indexed_count > ndim:
        raise IndexError(
            f"too many indices: the array has {ndim} axes, but {indexed_count} were indexed"
        )
    ellipsis_index, *extra_ellipses = [i for i, part in enumerate(parts) if part is ...]
    if extra_ellipses:
        raise IndexError("an index can only have a single ellipsis ('...')")
    return [
        *parts[:ellipsis_index],
        *[_FULL_SLICE] * (ndim - indexed_count),
        *parts[ellipsis_index + 1 :],
    ]


def _index_basic(x: Array, parts: list[Any]) -> Array:
    shape = make_shape_placeholder(x)[tuple(parts)].shape
    return reshape_if_needed(p.slice_(x, _get_slices(parts, x.ndim)), shape)


def _get_slices(parts: list[Any], ndim: int) -> tuple[slice, ...]:
    return tuple([_as_slice(part) for part in _expand_ellipsis(parts, ndim) if part is not None])


def _as_slice(part: int | slice) -> slice:
    if isinstance(part, int):
        return slice(part, part + 1 or None)
    bounds = (part.start, part.stop, part.step)
    return slice(*[None if bound is None else operator.index(bound) for bound in bounds])


def _index_advanced(x: Array, parts: list[Any]) -> Array:
    basic_key, index_arrays = _split_key(x.shape, _expand_ellipsis(parts, x.ndim))
    if any(part != _FULL_SLICE for part in basic_key):
        x = _index_basic(x, [*basic_key, ...])
    rows = _flatten_indices(x.shape, index_arrays)

    other_axes = [axis for axis in range(x.ndim) if axis not in index_arrays]
    length = math.prod(x.shape[axis] for axis in index_arrays)
    flattened = reshape_if_needed(
        transpose_if_needed(x, [*index_arrays, *other_axes]),
        (length, *[x.shape[i] for i in other_axes]),
    )
    result = p.gather(flattened, rows)

    # NumPy puts the indexed axes first, unless the index arrays are adjacent.
    advanced_positions = [
        i for i, part in enumerate(parts) if _is_array(part) or isinstance(part, int)
    ]
    insertion_index = (
        min(index_arrays)
        if advanced_positions[-1] - advanced_positions[0] == len(advanced_positions) - 1
        else 0
    )
    order = list(range(rows.ndim, result.ndim))
    order[insertion_index:insertion_index] = range(rows.ndim)
    return transpose_if_needed(result, order)


def _split_key(shape: tuple[int, ...], parts: list[Any]) -> tuple[list[Any], dict[int, Array]]:
    """Return a key of slices and Nones, and the index array for each axis of its result."""
    basic_key: list[Any] = []
    index_arrays: dict[int, Array] = {}
    axis = 0
    for part in parts:
        if part is None or isinstance(part, slice):
            basic_key.append(part)
        elif not _is_mask(part):
            index_arrays[len(basic_key)] = _normalize_indices(as_array(part), shape[axis], axis)
            basic_key.append(_FULL_SLICE)
        elif part.shape != shape[axis : axis + part.ndim]:
            raise IndexError(
                f"a boolean index of shape {part.shape} does not match an array of shape {shape} "
                f"from axis {axis}"
            )
        else:
            for indices in np.atleast_1d(part).nonzero():
                index_arrays[len(basic_key)] = indices
                basic_key.append(_FULL_SLICE if part.ndim else None)  # True and False add an axis
        axis += _count_indexed_axes(part)
    return basic_key, index_arrays


def _normalize_indices(indices: Any, size: int, axis: int) -> Array:
    """Check the bounds (at run time if `indices` is traced), and wrap negative indices."""
    message = f"index {{}} is out of bounds for axis {axis} with size {size}"
    indices = p.check(indices, (indices >= -size) & (indices < size), IndexError, message)
    return p.where(indices < 0, indices + size, indices)


def _flatten_indices(shape: tuple[int, ...], index_arrays: dict[int, Array]) -> Array:
    shapes = [indices.shape for indices in index_arrays.values()]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    rows = None
    for axis, indices in index_arrays.items():
        rows = indices if rows is None else rows * shape[axis] + indices
    return as_array(rows)


@unary_operation
@reject_torch_keywords
@composed
def take(x: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Array:
    """Select elements along one axis.

    Args:
        x: The operand, of any shape.
        indices: Integer indices, of any shape.
        axis: The axis to operate along. None flattens `x`.

    Returns:
        An array in which the axes of `indices` replace `axis`.

    Raises:
        IndexError: If an index is out of bounds or not an integer.

    >>> import tinygrad_ml as tg
    >>> tg.take(tg.Value([10, 20, 30]), [2, 0, 0]).data
    array([30., 10., 10.])
    """
    x, axis = resolve_axis(x, axis)
    return index(x, (*[_FULL_SLICE] * axis, _as_index_array(indices)))


@unary_operation
@reject_torch_keywords
@composed
def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Array:
    """Select from each 1-D slice of `x` the elements at the matching slice of `indices`.

    Args:
        x: The operand, of any shape.
        indices: Integer indices with as many axes as `x`. The other axes broadcast.
        axis: The axis to operate along. None flattens `x`.

    Returns:
        An array whose size along `axis` is that of `indices`.

    Raises:
        ValueError: If `indices` and `x` have different numbers of axes.
        IndexError: If an index is out of bounds or not an integer.

    >>> import tinygrad_ml as tg
    >>> tg.take_along_axis(tg.Value([[1, 2], [3, 4]]), [[1], [0]], axis=1).data.tolist()
    [[2.0], [3.0]]
    """
    (x, axis), indices = resolve_axis(x, axis), _as_index_array(indices)
    if indices.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis needs indices with as many axes as the array, but got shapes "
            f"{indices.shape} and {x.shape}. Add an axis, as in indices[:, None]."
        )
    key: list[Any] = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    return index(x, tuple(key))


def _as_index_array(indices: ArrayLike) -> Array:
    indices = indices if isinstance(indices, list | tuple) else as_array(indices)
    return p.cast(_normalize_key_part(indices), _INT64)


@unary_operation
@reject_torch_keywords
@composed
def repeat(x: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Repeat each element along an axis.

    Args:
        x: The operand, of any shape.
        repeats: One count for all elements, or one for each.
        axis: The axis to operate along. None flattens `x`.

    Returns:
        An array whose size along `axis` is the total number of repetitions.

    Raises:
        ValueError: If `repeats` is negative or does not match the size of the axis.

    >>> import tinygrad_ml as tg
    >>> tg.repeat(tg.Value([1, 2]), 2).data
    array([1., 1., 2., 2.])
    """
    x, axis = resolve_axis(x, axis)
    return take(x, np.arange(x.shape[axis]).repeat(np.asarray(repeats)), axis)


@reject_torch_keywords
def one_hot(indices: ArrayLike, num_classes: int = -1, axis: int = -1) -> Any:
    """Encode each class index as a vector of zeros with a single 1.

    Args:
        indices: Integers from 0 to `num_classes - 1`, of any shape.
        num_classes: The length of the vectors. By default the largest index plus 1, which
            compiled code cannot infer.
        axis: The position of the class axis in the result.

    Returns:
        An int64 NumPy array, with one more axis than `indices`.

    Raises:
        IndexError: If an index is out of bounds or not an integer.

    >>> import tinygrad_ml as tg
    >>> tg.one_hot([2, 0], 3).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    classes: Any = _as_index_array(indices)
    count = operator.index(num_classes)
    if count == -1:
        count = int(get_concrete_data(classes, "one_hot without num_classes").max(initial=-1)) + 1
    message = f"class index {{}} is out of bounds for num_classes={count}"
    classes = p.check(classes, (classes >= 0) & (classes < count), IndexError, message)
    return moveaxis(p.cast(p.equal(classes[..., None], np.arange(count)), _INT64), -1, axis)
