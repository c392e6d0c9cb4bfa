"""A node of the recorded graph. `Value` adds the operators and the public interface."""

from typing import Any, Self

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.metadata import NodeMetadata


class TapeNode(Tracked):
    __slots__ = (
        "_data", "_grad", "_op", "_inputs", "_saved", "requires_grad", "_metadata", "_created_at"
    )  # fmt: skip

    _data: Any  # a Python float for a 0-d float64, else an array
    _grad: Any  # None stands for zeros
    _op: Primitive | None  # the operation that computed this node; None for a leaf
    _inputs: tuple[Self | None, ...]  # its operands; None for a plain number or array
    _saved: tuple[Any, ...]  # its arguments as they were in the forward pass
    requires_grad: bool
    _metadata: NodeMetadata | None  # for drawings and error checks, such as a label
    _created_at: int  # the time on `float_conversions.clock`

    @property
    def shape(self) -> Shape:
        """The size of each axis; `()` for a scalar."""
        return () if type(self._data) is float else self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return 0 if type(self._data) is float else self._data.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type, float32 or float64."""
        return FLOAT64 if type(self._data) is float or self._data.itemsize == 8 else FLOAT32


def get_residuals(node: TapeNode) -> tuple[Any, ...]:
    """Return `(out, *args)` for the VJP rules of `node`, as saved by the forward pass."""
    out = node._data
    return (np.float64(out) if type(out) is float else out,) + node._saved
