"""Functional updates: `x.at[index].set(values)`, `x.at[index].add(values)` and `masked_fill`."""

from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core import sort_primitives
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.ops.arguments import as_array, reshape_if_needed
from tinygrad_ml.engine.ops.creation import astype
from tinygrad_ml.engine.ops.indexing import get_basic_slices, index
from tinygrad_ml.engine.ops.signatures import unary_operation
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope


class UpdateIndexer[Result]:
    """The result of `x.at`. Indexing it selects the elements to update."""

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> IndexUpdate[Result]:
        return IndexUpdate(self._x, key)


class IndexUpdate[Result]:
    """The result of `x.at[key]`. Its methods return an updated copy of `x`."""

    def __init__(self, x: Any, key: Any) -> None:
        self._x, self._key = x, key

    def set(self, values: ArrayLike) -> Result:
        """Replace the selected elements. At a repeated index, the last value is used.

        Args:
            values: The new elements, broadcastable to the shape of `x[key]`.

        Returns:
            A copy of `x`, of the same shape and dtype.

        Raises:
            IndexError: If the key is out of bounds.
            ValueError: If `values` does not broadcast.
        """
        x, updates = self._x, convert_values(values, self._x)
        is_selected, updates = _scatter_values(x, self._key, updates, accumulate=False)
        return mark_call_scope(p.where(is_selected, updates, x), "at.set", (x, values))

    def add(self, values: ArrayLike) -> Result:
        """Add to the selected elements. At a repeated index, every value is added.

        Args:
            values: The increments, broadcastable to the shape of `x[key]`.

        Returns:
            A copy of `x`, of the same shape and dtype.

        Raises:
            IndexError: If the key is out of bounds.
            ValueError: If `values` does not broadcast.
        """
        x, updates = self._x, convert_values(values, self._x)
        _, updates = _scatter_values(x, self._key, updates, accumulate=True)
        return mark_call_scope(x + updates, "at.add", (x, values))


def convert_values(values: ArrayLike, x: Array) -> Array:
    """Return `values` in the dtype of `x`, unless that would truncate them."""
    array = as_array(values)
    if array.dtype.kind == "f" and x.dtype.kind != "f":
        raise TypeError(
            f"cannot store {array.dtype} values in an array of dtype {x.dtype}: convert the array "
            "with .astype(float)"
        )
    return astype(array, x.dtype, copy=False)


def _broadcast_values(values: Array, shape: Shape) -> Array:
    """Broadcast as NumPy's assignment does, which also drops leading axes of size 1."""
    try:
        np.empty(shape, "V0")[...] = np.empty(values.shape, "V0")
    except ValueError:
        raise ValueError(
            f"values of shape {values.shape} do not broadcast to the selected shape {shape}"
        ) from None
    values = reshape_if_needed(values, values.shape[max(values.ndim - len(shape), 0) :])
    return values if values.shape == shape else p.broadcast(values, shape)


def _scatter_values(x: Array, key: Any, values: Array, accumulate: bool) -> tuple[Any, Array]:
    """Return the mask of the selected elements, and zeros like `x` with `values` at `key`."""
    zero = x.dtype.type(0)
    if _is_leading_mask(key, x) and values.ndim <= x.ndim - key.ndim:  # the mask may be traced
        mask = p.reshape(key, key.shape + (1,) * (x.ndim - key.ndim))
        return mask, p.where(mask, _broadcast_values(values, x.shape[key.ndim :]), zero)
    if (slices := get_basic_slices(x, key)) is not None:
        mask = np.zeros(x.shape, bool)
        mask[slices] = True
        values = _broadcast_values(values, np.shape(mask[key]))
        return mask, p.unslice(p.reshape(values, np.shape(mask[slices])), slices, x.shape)

    selected = index(np.arange(x.size).reshape(x.shape), key)
    rows = p.reshape(selected, (selected.size,))
    values = p.reshape(_broadcast_values(values, selected.shape), rows.shape)
    mask = None
    if not accumulate:
        mask = p.reshape(p.scatter(np.ones(rows.shape, np.int64), rows, x.size) > 0, x.shape)
        if any(as_array(part).size > 1 for part in _get_index_operands(key)):
            values = p.where(_find_last_occurrences(rows), values, zero)
    return mask, p.reshape(p.scatter(values, rows, x.size), x.shape)


def _is_leading_mask(key: Any, x: Array) -> bool:
    return hasattr(key, "dtype") and key.dtype.kind == "b" and key.shape == x.shape[: key.ndim]


def _get_index_operands(key: Any) -> list[Any]:
    parts = key if isinstance(key, tuple) else (key,)
    return [part for part in parts if not (part is None or part is ... or type(part) is slice)]


def _find_last_occurrences(rows: Any) -> Array:
    """Return the mask of the elements of the vector `rows` that no later element repeats."""
    if not rows.size:
        return np.zeros(0, bool)
    order = sort_primitives.argsort(rows, 0)  # stable
    ordered = p.gather(rows, order)
    gaps = p.join(ordered[1:] - ordered[:-1], np.ones(1, np.int64), 0)
    return p.scatter(gaps, order, rows.size) > 0


@unary_operation
@composed
def masked_fill(x: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Array:
    """Replace the elements where `mask` is true.

    Args:
        x: The operand, of any shape.
        mask: Booleans, broadcastable with `x`.
        value: The replacement, usually a scalar.

    Returns:
        An array of the broadcast shape, and of the dtype of `x`.

    Raises:
        TypeError: If `mask` is not boolean.

    >>> import tinygrad_ml as tg
    >>> tg.Value([1, 2]).masked_fill([True, False], -1).data
    array([-1.,  2.])
    """
    x, mask = as_array(x), as_array(mask)
    if mask.dtype.kind != "b":
        raise TypeError(f"mask must be boolean, but has dtype {mask.dtype}: write `mask != 0`")
    return p.where(mask, convert_values(value, x), x)
