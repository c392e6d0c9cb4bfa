"""Layers that pad their input."""

from collections.abc import Sequence
from typing import Literal

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.windows import Size, pad


class _Pad(Module):
    _repr_attributes: tuple[str, ...] = ("padding",)
    _rank: int  # the number of padded axes
    _pad_mode: Literal["constant", "reflect"] = "constant"
    value = 0.0

    def __init__(self, padding: Size) -> None:
        count = 2 * self._rank
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * count
        if len(self.padding) != count:
            raise ValueError(f"padding must be one width or {count}, but is {padding!r}")

    def forward(self, input: ArrayLike) -> Value:
        """Pad the last axes of `input`."""
        return pad(input, self.padding, self._pad_mode, self.value)


class _ConstantPad(_Pad):
    _repr_attributes = ("padding", "value")

    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with a constant.

    Args:
        padding: One width, or (left, right). A negative width removes elements.
        value: The constant.
    """

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with a constant.

    Args:
        padding: One width, or (left, right, top, bottom). A negative width removes elements.
        value: The constant.
    """

    _rank = 2


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros.

    Args:
        padding: One width, or (left, right, top, bottom). A negative width removes elements.
    """

    _rank = 2


class ReflectionPad1d(_Pad):
    """Pads the last axis with its mirror image.

    Args:
        padding: One width, or (left, right).
    """

    _rank, _pad_mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with their mirror image.

    Args:
        padding: One width, or (left, right, top, bottom).
    """

    _rank, _pad_mode = 2, "reflect"
