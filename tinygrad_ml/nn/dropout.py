"""Dropout regularisation."""

import numpy as np

from tinygrad_ml.engine import random
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.utils.call_sites import reject_discarded_inplace_call
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_fraction
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.windows import check_spatial_rank


@composed
def dropout(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    Args:
        input: An array of any shape.
        p: The probability of zeroing an element.
        training: False returns the input.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If `p` is outside [0, 1].
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    return _apply_dropout(x, x.shape, p, training)


@composed
def dropout1d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """Zero each channel with probability `p`, and scale the others by 1 / (1 - p).

    Args:
        input: Shape (batch, channels, length) or (channels, length).
        p: The probability of zeroing a channel.
        training: False returns the input.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If `p` is outside [0, 1], or `input` has another number of axes.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    check_spatial_rank("Dropout", x, 1)
    return _apply_dropout(x, (*x.shape[:-1], 1), p, training)


@composed
def dropout2d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """Zero each channel with probability `p`, and scale the others by 1 / (1 - p).

    Args:
        input: Shape (batch, channels, height, width).
        p: The probability of zeroing a channel.
        training: False returns the input.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If `p` is outside [0, 1], or `input` does not have four axes.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    if x.ndim != 4:
        raise ValueError(
            f"dropout2d expects shape (batch, channels, height, width), but the input has shape "
            f"{x.shape}. Add a batch axis with x[None], or use dropout."
        )
    return _apply_dropout(x, (*x.shape[:2], 1, 1), p, training)


def _apply_dropout(x: Value, mask_shape: Shape, p: float, training: bool) -> Value:
    p = validate_fraction("the dropout probability p", p)
    if not training or p == 0:
        return x
    # Always float32, so that a seed gives one mask whatever the model's dtype.
    keep_mask = random.uniform(mask_shape, np.float32) >= p
    return primitives.where(keep_mask, x * (1 / (1 - p) if p < 1 else 0.0), 0.0)


class Dropout(Module):
    """In train mode, zeroes each element with probability `p`, and divides the others by 1 - p.

    In eval mode it returns its input.

    Args:
        p: The probability of zeroing an element.
        inplace: The input is never modified, so True raises if the result is discarded.

    Raises:
        ValueError: If `p` is outside [0, 1].

    >>> from tinygrad_ml import nn
    >>> sorted(set(nn.Dropout(0.5)([1.0] * 100).numpy().tolist()))
    [0.0, 2.0]
    """

    _repr_attributes = ("p",)

    inplace = False  # the default for pickles that lack the attribute

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = validate_fraction("the dropout probability p", p)
        self.inplace = inplace

    def forward(self, x: ArrayLike) -> Value:
        """Apply a new random mask in train mode.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return dropout(x, self.p, self.training)


class Dropout1d(Dropout):
    """In train mode, zeroes each channel with probability `p`, and divides the others by 1 - p.

    Args:
        p: The probability of zeroing a channel.
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    def forward(self, x: ArrayLike) -> Value:
        """Apply a new random mask in train mode.

        Args:
            x: Shape (batch, channels, length) or (channels, length).

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return dropout1d(x, self.p, self.training)


class Dropout2d(Dropout):
    """In train mode, zeroes each channel with probability `p`, and divides the others by 1 - p.

    Args:
        p: The probability of zeroing a channel.
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    def forward(self, x: ArrayLike) -> Value:
        """Apply a new random mask in train mode.

        Args:
            x: Shape (batch, channels, height, width).

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return dropout2d(x, self.p, self.training)
