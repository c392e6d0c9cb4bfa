"""A loop whose body is scheduled: the static parameter of the callback statement that runs it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tinygrad_ml.compiler.ir.kernels import Buffer, Program
from tinygrad_ml.engine.core.types import Shape


class LoopExit(Exception):
    """The error of the check on the exit flag. A failed check leaves the carries unchanged."""


class LoopPort(NamedTuple):
    """A port of the body. Its memory is one flat buffer of the enclosing program.

    Attributes:
        buffer: The port's buffer in the body.
        shape: The shape in the enclosing program, which has a leading axis if there are rows.
        needs_zeros: Whether the rows that no iteration writes may be read.
    """

    role: Literal["carry", "row_input", "constant", "row_output"]
    buffer: Buffer
    shape: Shape
    needs_zeros: bool = False

    @property
    def has_rows(self) -> bool:
        return self.role in ("row_input", "row_output")

    @property
    def is_output(self) -> bool:
        return self.role in ("carry", "row_output")

    @property
    def strides(self) -> Shape:
        """The stride of each axis of `shape` in the flat buffer."""
        layout = iter(self.buffer.layout or ())
        strides = [0 if size == 1 else next(layout) for size in self.shape[self.has_rows :]]
        return (self.buffer.extent, *strides) if self.has_rows else tuple(strides)

    @property
    def extent(self) -> int:
        """The number of elements in the flat buffer."""
        return self.buffer.extent * (self.shape[0] if self.has_rows else 1)


@dataclass(frozen=True, eq=False)
class LoopProgram:
    """`LoopGraph` describes the fields. `ports` are its inputs, followed by its row outputs.

    The statement's operands are the iteration count and the buffer of each port that has elements.
    """

    body: Program
    ports: list[LoopPort]
    length: int
    reverse: bool

    def __repr__(self) -> str:
        return f"loop of {self.length} iterations of {len(self.body.kernels)} kernels"
