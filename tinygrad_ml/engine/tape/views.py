"""Rejects writes to the result of indexing, reshaping or transposing a leaf.

In NumPy and PyTorch such a result is a view, and a write to it changes the base. Here it is a
separate Value, so the write would be lost.
"""

from typing import Any, NamedTuple

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.tape.node import TapeNode

VIEW_OPS = frozenset(
    [primitives.slice_, primitives.reshape, primitives.transpose, primitives.gather]
)


class _UserLeafMarker(tuple[()]):
    """An empty tuple with an identity of its own."""


# The `_saved` of a Value that a user constructed, unlike a constant that an operation returned.
USER_LEAF = _UserLeafMarker()


class ViewInfo(NamedTuple):
    """How a Value was derived from its base, a leaf that a user constructed."""

    is_base_updatable: bool  # under `no_grad`, `base += x` writes to the base
    is_gathered: bool  # an index array was used, so NumPy would return a copy too


def mark_view(result: TapeNode, op: Primitive, operand: Any) -> None:
    """Record that the constant `result` is `op`, one of `VIEW_OPS`, applied to `operand`."""
    if (info := _trace_to_base(operand, op is primitives.gather)) is not None:
        get_metadata(result).view = info


def get_view_info(value: TapeNode) -> ViewInfo | None:
    """Return None unless `value` is a constant view. With `requires_grad` it is its own leaf."""
    return None if value._metadata is None or value.requires_grad else value._metadata.view


def _trace_to_base(value: Any, is_gathered: bool = False) -> ViewInfo | None:
    while value is not None and value._op in VIEW_OPS:
        is_gathered = is_gathered or value._op is primitives.gather
        value = value._inputs[0]
    if value is None or value._op is not None:
        return None
    if (info := get_view_info(value)) is not None:
        return ViewInfo(info.is_base_updatable, is_gathered or info.is_gathered)
    if value.requires_grad or value._saved is USER_LEAF:
        return ViewInfo(value._is_updatable(), is_gathered)
    return None


def check_data_assignment(value: TapeNode) -> None:
    """Raise if `value.data = ...` would be expected to change another Value."""
    if get_view_info(value) is not None:
        raise AttributeError(
            "cannot assign .data: this Value was indexed, reshaped or transposed from another, "
            "which would not change. Write `base.data[index] = ...`, or take an independent "
            "copy with .detach()."
        )


def check_augmented_assignment(value: TapeNode, op: Primitive) -> None:
    """Raise if `value += ...` under `no_grad` would be expected to update a parameter."""
    info = _trace_to_base(value)
    if info is not None and info.is_base_updatable and not info.is_gathered:
        raise RuntimeError(
            f"`view {op.symbol}= ...` under no_grad would not change the Value that `view` was "
            f"indexed, reshaped or transposed from. To change it write `base.data[index] "
            f"{op.symbol}= ...`; to compute a new Value write `y = view {op.symbol} ...`."
        )
