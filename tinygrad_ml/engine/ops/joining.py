"""Operations that join, split, roll or pad arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis, ShapeLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    make_shape_placeholder,
    reject_torch_keywords,
    reshape_if_needed,
    resolve_axis,
)
from tinygrad_ml.engine.ops.creation import astype
from tinygrad_ml.engine.ops.indexing import take
from tinygrad_ml.engine.ops.shapes import atleast_1d, atleast_2d, broadcast_to, ravel
from tinygrad_ml.engine.ops.signatures import (
    T,
    sequence_operation,
    unary_operation,
)
from tinygrad_ml.engine.ops.stacking import concatenate_arrays, stack_arrays
from tinygrad_ml.engine.tape.metadata import composed

type PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _as_arrays(name: str, arrays: Iterable[ArrayLike]) -> list[Array]:
    parts = [as_array(part) for part in arrays]
    if not parts:
        raise ValueError(f"{name} needs at least one array")
    return parts


@sequence_operation
@reject_torch_keywords
def concatenate(arrays: Iterable[ArrayLike], axis: int | None = 0) -> Array:
    """Join arrays along an existing axis.

    Args:
        arrays: Arrays whose shapes differ only along `axis`.
        axis: The axis to join along. None flattens the arrays.

    Returns:
        An array whose size along `axis` is the sum of the inputs' sizes.

    Raises:
        ValueError: If `arrays` is empty, or the sizes of the other axes differ.

    >>> import tinygrad_ml as tg
    >>> tg.concatenate([tg.Value([1, 2]), [3]]).data
    array([1., 2., 3.])
    """
    inputs = _as_arrays("concatenate", arrays)
    parts = [ravel(part) for part in inputs] if axis is None else inputs
    if not parts[0].shape:
        raise ValueError("scalars have no axis to concatenate along: use stack")
    first, axis = resolve_axis(parts[0], axis)
    for part in parts:
        if part.ndim != first.ndim or _drop_axis(part.shape, axis) != _drop_axis(first.shape, axis):
            raise ValueError(
                f"cannot concatenate shapes {first.shape} and {part.shape} along axis {axis}: "
                "all their other axes must match"
            )
    return concatenate_arrays(parts, axis, inputs)


def _drop_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


@sequence_operation
@reject_torch_keywords
def stack(arrays: Iterable[ArrayLike], axis: int = 0) -> Array:
    """Join arrays along a new axis.

    Args:
        arrays: Arrays of one shape.
        axis: The index of the new axis in the result.

    Returns:
        An array with a new axis of size len(arrays).

    Raises:
        ValueError: If `arrays` is empty, or the shapes differ.

    >>> import tinygrad_ml as tg
    >>> tg.stack([tg.Value(1), tg.Value(2)]).data
    array([1., 2.])
    """
    return stack_arrays(_as_arrays("stack", arrays), axis)


def array(nested: ArrayLike, dtype: DTypeLike | None = None) -> Any:
    """Build one array from nested lists that contain Values, which `np.array` cannot track.

    Args:
        nested: Nested lists or tuples of scalars, arrays or Values.
        dtype: The dtype of the result. None infers it.

    Returns:
        A Value if `nested` contains one, else a NumPy array.

    Raises:
        ValueError: If the lists are ragged.
        TypeError: If an element is not a real number.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value(2)
    >>> tg.array([[x, 0], [1, -x]]).data.tolist()
    [[2.0, 0.0], [1.0, -2.0]]
    """
    return as_array(nested) if dtype is None else astype(nested, dtype, copy=False)


@sequence_operation
@composed
def vstack(arrays: Iterable[ArrayLike]) -> Array:
    """Join arrays along the first axis. A vector of shape (n,) counts as (1, n).

    Args:
        arrays: Vectors, or arrays whose shapes differ only along the first axis.

    Returns:
        An array with the rows of all the inputs.

    Raises:
        ValueError: If `arrays` is empty, or the sizes of the other axes differ.
    """
    return concatenate([atleast_2d(part) for part in arrays])


@sequence_operation
@composed
def hstack(arrays: Iterable[ArrayLike]) -> Array:
    """Join vectors along their only axis, or other arrays along the second axis.

    Args:
        arrays: Vectors, or arrays whose shapes differ only along the second axis.

    Returns:
        A vector, or an array with the columns of all the inputs.

    Raises:
        ValueError: If `arrays` is empty, or the sizes of the other axes differ.
    """
    parts = [atleast_1d(part) for part in _as_arrays("hstack", arrays)]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def atleast_3d(x: ArrayLike) -> Array:
    """Add axes of size 1 as `np.atleast_3d` does."""
    x = as_array(x)
    return reshape_if_needed(x, np.atleast_3d(make_shape_placeholder(x)).shape)


@sequence_operation
@composed
def dstack(arrays: Iterable[ArrayLike]) -> Array:
    """Concatenate along the third axis.

    Args:
        arrays: The operands. Shapes (n,) and (m, n) count as (1, n, 1) and (m, n, 1).

    Returns:
        An array with at least three axes.
    """
    return concatenate([atleast_3d(part) for part in arrays], 2)


@sequence_operation
@composed
def column_stack(arrays: Iterable[ArrayLike]) -> Array:
    """Join arrays along the second axis. A vector of shape (n,) counts as (n, 1).

    Args:
        arrays: Vectors, or arrays whose shapes differ only along the second axis.

    Returns:
        An array with the columns of all the inputs.

    Raises:
        ValueError: If `arrays` is empty, or the sizes of the other axes differ.
    """
    parts = _as_arrays("column_stack", arrays)
    return concatenate([x if x.ndim > 1 else p.reshape(x, (x.size, 1)) for x in parts], 1)


@unary_operation
@reject_torch_keywords
@composed
def append(x: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """Concatenate `x` and `values`.

    Args:
        x: The operand, of any shape.
        values: The array to append.
        axis: The axis to join along. None flattens both operands.

    Returns:
        An array whose size along `axis` is the sum of both sizes.

    Raises:
        ValueError: If the sizes of the other axes differ.
    """
    return concatenate([x, values], axis)


@overload
def split(x: T, indices_or_sections: ArrayLike, axis: int = 0) -> list[T]: ...
@overload
def split(x: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Any]: ...
@reject_torch_keywords
def split(x: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Any]:
    """Split `x` into equal parts, or at the given indices.

    Args:
        x: The operand, of any shape.
        indices_or_sections: The number of parts, or the ascending indices to split at.
        axis: The axis to split.

    Returns:
        The list of parts.

    Raises:
        ValueError: If the number of parts does not divide the size of the axis.

    >>> import tinygrad_ml as tg
    >>> [part.shape for part in tg.split(tg.Value([1, 2, 3]), [1])]
    [(1,), (2,)]
    """
    return _split_like(np.split, x, indices_or_sections, axis)


@overload
def array_split(x: T, indices_or_sections: ArrayLike, axis: int = 0) -> list[T]: ...
@overload
def array_split(x: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Any]: ...
@reject_torch_keywords
def array_split(x: ArrayLike, indices_or_sections: ArrayLike, axis: int = 0) -> list[Any]:
    """Split `x` as `split` does, but let the sizes of the parts differ by one.

    Args:
        x: The operand, of any shape.
        indices_or_sections: The number of parts, or the ascending indices to split at.
        axis: The axis to split.

    Returns:
        The list of parts.

    Raises:
        ValueError: If the number of parts is not positive.
    """
    return _split_like(np.array_split, x, indices_or_sections, axis)


@overload
def hsplit(x: T, indices_or_sections: ArrayLike) -> list[T]: ...
@overload
def hsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]: ...
def hsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]:
    """Split along the second axis, or along the only one.

    Args:
        x: The operand, with at least one axis.
        indices_or_sections: The number of equal parts, or the indices at which to split.

    Returns:
        The list of parts.
    """
    return split(x := as_array(x), indices_or_sections, int(x.ndim > 1))


@overload
def vsplit(x: T, indices_or_sections: ArrayLike) -> list[T]: ...
@overload
def vsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]: ...
def vsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]:
    """Split along the first axis.

    Args:
        x: The operand, with at least one axis.
        indices_or_sections: The number of equal parts, or the indices at which to split.

    Returns:
        The list of parts.
    """
    return split(x, indices_or_sections, 0)


@overload
def dsplit(x: T, indices_or_sections: ArrayLike) -> list[T]: ...
@overload
def dsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]: ...
def dsplit(x: ArrayLike, indices_or_sections: ArrayLike) -> list[Any]:
    """Split along the third axis.

    Args:
        x: The operand, with at least three axes.
        indices_or_sections: The number of equal parts, or the indices at which to split.

    Returns:
        The list of parts.
    """
    return split(x, indices_or_sections, 2)


def _split_like(
    numpy_split: Callable[..., Any], x: ArrayLike, indices_or_sections: ArrayLike, axis: int
) -> list[Array]:
    x, axis = resolve_axis(x, axis)
    index_ranges = numpy_split(np.arange(x.shape[axis]), indices_or_sections)
    slices = [
        slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0)
        for indices in index_ranges
    ]
    return [p.slice_along(x, axis, part) for part in slices]


@unary_operation
@reject_torch_keywords
@composed
def roll(x: ArrayLike, shift: ShapeLike, axis: Axis = None) -> Array:
    """Shift the elements cyclically.

    Args:
        x: The operand, of any shape.
        shift: The offset: one for all axes, or one for each.
        axis: The axis or axes to shift along. None shifts the flattened `x`.

    Returns:
        An array of the shape of `x`.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.roll(tg.Value([1, 2, 3]), 1).data
    array([3., 1., 2.])
    """
    x = as_array(x)
    if axis is None:
        return p.reshape(roll(ravel(x), shift, 0), x.shape)
    for axis_shift, shift_axis in np.broadcast(shift, axis):
        x, shift_axis = resolve_axis(x, shift_axis)
        split_index = -int(axis_shift) % max(x.shape[shift_axis], 1)
        x = concatenate(split(x, [split_index], shift_axis)[::-1], shift_axis)
    return x


@unary_operation
@composed
def pad(
    x: ArrayLike,
    pad_width: ArrayLike,
    mode: PadMode = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Array:
    """Pad the edges of each axis.

    Args:
        x: The operand, of any shape.
        pad_width: The widths before and after each axis, broadcastable to (x.ndim, 2).
        mode: "constant", "edge", "reflect", "symmetric" or "wrap", as in `np.pad`.
        constant_values: The fill values of mode "constant", broadcastable to (x.ndim, 2).

    Returns:
        An array whose axes are longer by their two widths.

    Raises:
        ValueError: If a width is negative or not an integer, or `mode` is unknown.

    >>> import tinygrad_ml as tg
    >>> tg.pad(tg.Value([1, 2]), (1, 2)).data
    array([0., 1., 2., 0., 0.])
    """
    x, widths = as_array(x), np.asarray(pad_width)
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be integers that are not negative, but is {pad_width}")
    pad_widths = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode == "constant":
        return _pad_with_constant(x, pad_widths, constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(
            f"pad does not support mode {mode!r}: use constant, edge, reflect, symmetric or wrap"
        )
    for axis, (before, after) in enumerate(pad_widths):
        if before or after:  # only the borders are gathered, since a scatter is slow
            indices = np.pad(np.arange(x.shape[axis]), (before, after), mode)
            head, tail = indices[:before], indices[len(indices) - after :]
            parts = [take(x, head, axis)] * bool(before) + [x] + [take(x, tail, axis)] * bool(after)
            x = concatenate(parts, axis)
    return x


def pad_with_zeros(x: Array, pad_widths: Iterable[Sequence[int]]) -> Array:
    """Pad `x` with zeros. `pad_widths` has the widths before and after each axis."""
    sizes = list(zip(pad_widths, x.shape, strict=True))
    interior = tuple(slice(before, before + size) for (before, _), size in sizes)
    return p.unslice(x, interior, tuple(sum(axis_widths) + size for axis_widths, size in sizes))


def _pad_with_constant(x: Array, pad_widths: list[list[int]], constant: ArrayLike) -> Array:
    if isinstance(constant, int | float) and constant == 0:
        return pad_with_zeros(x, pad_widths)
    fills = broadcast_to(astype(constant, x.dtype), (x.ndim, 2))
    for axis, axis_widths in enumerate(pad_widths):
        shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in axis_widths]
        before, after = (p.broadcast(fills[axis, side], shapes[side]) for side in (0, 1))
        x = concatenate(
            [part for part in (before, x, after) if part is x or part.shape[axis]], axis
        )
    return x
