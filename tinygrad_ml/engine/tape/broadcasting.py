"""Reverses broadcasting and type promotion in the backward pass, so that no VJP rule has to."""

from functools import lru_cache
from typing import Any

from numpy import ndarray

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.node import TapeNode

# A NumPy array or scalar, a Value or a tracer: whichever the caller runs the VJP rules on.
type Cotangent = Any


def unbroadcast(cotangent: Cotangent, operand: TapeNode) -> Cotangent:
    """Return `cotangent` with the shape and dtype of `operand`.

    An operand that was broadcast was used many times, so its cotangent is the sum over the uses.
    """
    template = operand._data if type(operand._data) is ndarray else operand
    shape, dtype = template.shape, template.dtype
    if cotangent.shape != shape:
        axes = find_broadcast_axes(shape, cotangent.ndim)
        # An array needs no dispatch, which would take as long as a small sum.
        op = primitives.reduce_sum
        cotangent = (op.forward if type(cotangent) is ndarray else op)(cotangent, axes, False)
        if 1 in shape:
            cotangent = primitives.reshape(cotangent, shape)
    if cotangent.dtype is dtype or cotangent.dtype == dtype:  # `is` is much quicker than `==`
        return cotangent
    return primitives.cast(cotangent, dtype)


@lru_cache(maxsize=1024)
def find_broadcast_axes(shape: Shape, ndim: int) -> Shape:
    """Return the axes, out of `ndim`, that `shape` lacks or has with size 1."""
    padded = (1,) * (ndim - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(padded) if size == 1)
