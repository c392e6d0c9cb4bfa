"""Batches of sequences of different lengths."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.nn.checks import validate_indices, validate_integer
lazy from tinygrad_ml.engine.tracing.errors import make_compile_error

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


class PackedSequence(NamedTuple):
    """A padded batch and its lengths, which recurrent layers accept and return.

    Unlike PyTorch's, it keeps the padding, so that its shape does not depend on the lengths.

    Attributes:
        padded: Shape (length, batch, ...).
        lengths: Integers of shape (batch,).
    """

    padded: Array
    lengths: Array

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"PackedSequence has no attribute {name!r}: it stores `padded` and `lengths`. Write "
            "`padded, lengths = pad_packed_sequence(sequence)`."
        )


def pad_sequence(
    sequences: Iterable[ArrayLike],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: Literal["right", "left"] = "right",
) -> Array:
    """Stack sequences of different lengths, padded to the longest.

    Args:
        sequences: Arrays, Values or lists of shape (length, ...), equal but for the length.
        batch_first: Whether the result is (batch, length, ...), not (length, batch, ...).
        padding_value: The value of the padding.
        padding_side: "right" pads after each sequence, as `lengths=` expects, and "left" before.

    Returns:
        A Value if any sequence is one, and otherwise an array. Integers stay integers.

    Raises:
        ValueError: If there is no sequence, the shapes differ after the first axis, or the dtype
            cannot hold `padding_value`.

    >>> from tinygrad_ml import nn
    >>> nn.utils.rnn.pad_sequence([[1, 2, 3], [4]], batch_first=True)
    array([[1, 2, 3],
           [4, 0, 0]])
    """
    if padding_side not in ("right", "left"):
        raise ValueError(f"padding_side must be 'right' or 'left', but is {padding_side!r}")
    arrays = [as_operand(sequence) for sequence in sequences]
    if len({x.shape[1:] for x in arrays}) != 1 or not all(x.ndim for x in arrays):
        raise ValueError(
            "sequences must be one or more arrays whose shapes differ only in the first axis, but "
            f"the shapes are {list(dict.fromkeys(x.shape for x in arrays))!s:.200}"
        )
    # An empty list is float64, which must not turn the other sequences' indices into floats.
    dtype = np.result_type(*{x.dtype for x in [x for x in arrays if x.size] or arrays})
    fill_value = _convert_padding_value(padding_value, dtype)
    length, rows = max(x.shape[0] for x in arrays), []
    for x in arrays:
        parts = [p.cast(x, dtype), np.full((length - x.shape[0], *x.shape[1:]), fill_value)]
        rows.append(ops.concatenate(parts if padding_side == "right" else parts[::-1]))
    return ops.stack(rows, 0 if batch_first else 1)


def pack_padded_sequence(
    input: ArrayLike, lengths: ArrayLike, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pair a padded batch with its lengths. `layer(input, lengths=lengths)` does the same.

    Args:
        input: Shape (length, batch, ...), or (batch, length, ...) if `batch_first`.
        lengths: Integers of shape (batch,).
        batch_first: Whether the batch axis of `input` comes first.
        enforce_sorted: Has no effect: the lengths may be in any order.

    Returns:
        The input of a recurrent layer.

    Raises:
        ValueError: If the shapes do not match, or a length is out of range.
    """
    x = as_operand(input)
    if x.ndim < 2:
        raise ValueError(f"input needs a length axis and a batch axis, but has shape {x.shape}")
    x = ops.swapaxes(x, 0, 1) if batch_first else x
    return PackedSequence(x, _validate_lengths(lengths, x.shape[0], x.shape[1:2]))


def pack_sequence(sequences: Iterable[ArrayLike], enforce_sorted: bool = True) -> PackedSequence:
    """Pad and pack sequences of different lengths.

    Args:
        sequences: Arrays, Values or lists of shape (length, ...), equal but for the length.
        enforce_sorted: Has no effect: the lengths may be in any order.

    Returns:
        The input of a recurrent layer.
    """
    arrays = [as_operand(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(arrays), [x.shape[0] for x in arrays])


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Array, Array]:
    """Return the padded batch and the lengths in a `PackedSequence`.

    Args:
        sequence: From `pack_padded_sequence`, or the output of a recurrent layer.
        batch_first: Whether the result is (batch, length, ...), not (length, batch, ...).
        padding_value: The value of the padding.
        total_length: The length of the result, by default the longest of the lengths. `jit`
            requires it, since a compiled shape cannot depend on data.

    Returns:
        `(padded, lengths)`.

    Raises:
        TypeError: If `sequence` is not a `PackedSequence`.
        ValueError: If a length exceeds `total_length`.
    """
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"sequence must be a PackedSequence, but is a {type(sequence).__name__}")
    x, lengths = sequence
    if total_length is None:
        trace: Any = mode.trace
        if trace is not None and trace.is_dynamic(lengths):
            raise make_compile_error(
                "the shape that pad_packed_sequence returns depends on the lengths. Pass "
                f"total_length={x.shape[0]}, or write `layer(x, lengths=lengths)` without packing."
            )
        total_length = int(np.asarray(lengths).max(initial=0))
    extra_count = validate_integer("total_length", total_length, 0) - x.shape[0]
    if extra_count > 0:
        x = ops.concatenate([x, np.zeros((extra_count, *x.shape[1:]), x.dtype)])
    x, batch_shape = x[:total_length], x.shape[1:2]
    mask = make_length_mask(lengths, total_length, batch_shape)
    fill_value = _convert_padding_value(padding_value, x.dtype)
    x = p.where(p.reshape(mask, x.shape[:2] + (1,) * (x.ndim - 2)), x, fill_value)
    return ops.swapaxes(x, 0, 1) if batch_first else x, lengths


def make_length_mask(lengths: ArrayLike, max_length: int, batch_shape: Shape) -> Array:
    """Return booleans of shape (max_length, *batch_shape, 1) that are false on the padding."""
    lengths = p.reshape(_validate_lengths(lengths, max_length, batch_shape), (*batch_shape, 1))
    return lengths > np.arange(max_length).reshape(-1, *[1] * lengths.ndim)


def _validate_lengths(lengths: ArrayLike, max_length: int, batch_shape: Shape) -> Array:
    lengths = as_operand(lengths)
    if lengths.shape != batch_shape or lengths.dtype == bool:
        raise ValueError(
            f"lengths must be integers of shape {batch_shape}, one for each sequence, but has "
            f"shape {lengths.shape} and dtype {lengths.dtype}. Check that batch_first matches the "
            "layout of the input."
        )
    message = f"lengths must be integers from 0 to the padded length {max_length}, but one is {{}}"
    return validate_indices(lengths, max_length + 1, ValueError, message)


def _convert_padding_value(padding_value: float, dtype: np.dtype[Any]) -> Any:
    with np.errstate(invalid="ignore"):
        converted = np.array(padding_value).astype(dtype)
    if dtype.kind != "f" and converted != padding_value:
        raise ValueError(f"sequences of dtype {dtype} cannot hold padding_value={padding_value}")
    return converted
