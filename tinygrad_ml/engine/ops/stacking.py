"""Concatenation and stacking of converted operands, shared by `as_array` and `joining.py`."""

from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape.metadata import mark_call_scope


def concatenate_arrays(parts: list[Array], axis: int, call_inputs: Sequence[Array]) -> Array:
    """Join `parts` along the non-negative `axis`, as one call on `call_inputs` in drawings."""
    if len(parts) == 1:
        return p.cast(parts[0], parts[0].dtype)
    while len(parts) > 1:  # in pairs, so that each element is copied log(n) times and not n times
        pairs = [p.join(a, b, axis) for a, b in zip(parts[::2], parts[1::2], strict=False)]
        parts = pairs + parts[2 * len(pairs) :]
    return mark_call_scope(parts[0], "concatenate", call_inputs)


def stack_arrays(parts: list[Array], axis: int) -> Array:
    """Join `parts`, which must have equal shapes, along a new `axis`."""
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise ValueError(f"cannot stack shapes {shape} and {part.shape}: they differ")
    axis = normalize_axis_index(axis, len(shape) + 1)
    expanded = [p.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return mark_call_scope(concatenate_arrays(expanded, axis, expanded), "stack", parts)
