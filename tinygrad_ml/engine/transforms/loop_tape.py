"""A traced loop on the tape: one joint node for the run, and a child of it for each output.

So a single reverse loop serves all the outputs and operands.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.gradients import CompositePrimitive
from tinygrad_ml.engine.value import Value, make_node


@dataclass
class OutputCotangents:
    """The cotangent of a loop's joint node: those of the outputs that have one, by their index.

    To the backward pass it is a float64 scalar, as that node is.
    """

    cotangents: dict[int, Any]
    shape: Shape = ()
    dtype: np.dtype[Any] = FLOAT64

    def __add__(self, other: Self) -> OutputCotangents:
        merged = dict(self.cotangents)
        for index, cotangent in other.cotangents.items():
            merged[index] = merged[index] + cotangent if index in merged else cotangent
        return OutputCotangents(merged)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.zeros((), dtype)


def _reject_cotangent(*args: Any) -> None:
    raise make_compile_error(
        "a gradient taken in the body of scan or while_loop would have to pass back through the "
        "carry or xs. Take it after the loop, use tg.grad in the body, or .detach() the carry."
    )


class LoopCall(CompositePrimitive):
    """The operation of a joint node. Its operands are those of the `loop` node."""

    loop: Any  # the `traced_loop.Loop`


def make_joint_primitive[T: CompositePrimitive](
    cls: type[T], name: str, operand_count: int, joint_vjp: Any = None
) -> T:
    """Return an operation for the tape only. Without `joint_vjp`, a gradient through it raises."""
    rules = (_reject_cotangent,) * operand_count
    return cls(name, name, _reject_cotangent, rules, joint_vjp=joint_vjp)


LOOP_OUTPUT = make_joint_primitive(
    CompositePrimitive,
    "loop_output",
    1,
    lambda grad, out, joint, index: [OutputCotangents({index: grad})],
)
LOOP_OUTPUT.pull_back_condition = lambda condition, joint, index: [{index: condition}]


def make_output_value(joint: Value, output: Tracer) -> Value:
    """Return the child of `joint` that holds `output`, the tracer of a `loop_output` node."""
    data = output.recorder.to_tracer(output)
    return make_node(data, LOOP_OUTPUT, (joint,), (joint._data, *output.node.static_params))
