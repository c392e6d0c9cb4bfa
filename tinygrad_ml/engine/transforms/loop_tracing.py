"""Traces a user's function as the body of a loop, with carry types that hold in every iteration."""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.loop import get_constant_signature
from tinygrad_ml.engine.tracing.tracer import Tracer, get_operand_type
from tinygrad_ml.engine.transforms.loop_body import Body, InputType, Step, is_differentiable
from tinygrad_ml.engine.transforms.traced_loop import Loop
from tinygrad_ml.engine.value import Value, as_value, make_node

_EXTRA_TRACE_COUNT = 4  # beyond two for each carry, whose type may depend on its neighbour's


class _LeafType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    is_value: bool = False
    requires_grad: bool = False
    is_python_scalar: bool = False


def _get_leaf_type(leaf: Any) -> _LeafType:
    if isinstance(leaf, Value):
        return _LeafType(leaf.shape, leaf.dtype, True, leaf.requires_grad and mode.recording)
    operand_type = get_operand_type(leaf)
    is_python_scalar = isinstance(operand_type, type)
    return _LeafType(as_operand(leaf).shape, np.dtype(operand_type), False, False, is_python_scalar)


def _join_types(before: _LeafType, after: _LeafType) -> _LeafType:
    """Return the type of a carry that enters an iteration as `before` and leaves it as `after`."""
    if after.is_value:
        return after._replace(requires_grad=before.requires_grad or after.requires_grad)
    if before.is_value:
        return before
    if after.dtype.kind == "f" and not after.is_python_scalar:
        return after
    dtypes = [t.dtype.type(0).item() if t.is_python_scalar else t.dtype for t in (before, after)]
    is_python_scalar = before.is_python_scalar and after.is_python_scalar
    return _LeafType(after.shape, np.result_type(*dtypes), is_python_scalar=is_python_scalar)


def _convert_to_operand(leaf: Any, leaf_type: _LeafType) -> Any:
    if leaf_type.is_value:
        return as_value(leaf, leaf_type.dtype)
    return primitives.cast(as_operand(get_data(leaf)), leaf_type.dtype)


def _convert_to_leaf(operand: Any, leaf_type: _LeafType) -> Any:
    if isinstance(operand, Value):
        return operand
    trace: Any = mode.trace
    tracer = Tracer(operand.node, trace, leaf_type.is_python_scalar and not operand.shape)
    return make_node(trace.to_tracer(tracer)) if leaf_type.is_value else tracer


def _trace_once(
    step: Step, carry_types: list[_LeafType], row_types: list[_LeafType], sources: list[Value]
) -> tuple[Body, list[_LeafType], list[_LeafType]]:
    """Return the body, the types of the next carry, and those of the output."""
    next_types: list[_LeafType] = []
    y_types: list[_LeafType] = []

    def run_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        carry, ys = step(
            [*map(_convert_to_leaf, carry, carry_types, strict=True)],
            [*map(_convert_to_leaf, row, row_types, strict=True)],
        )
        next_types.extend(map(_join_types, carry_types, map(_get_leaf_type, carry), strict=True))
        y_types.extend(map(_get_leaf_type, ys))
        return (
            [*map(_convert_to_operand, carry, next_types, strict=True)],
            [*map(_convert_to_operand, ys, y_types, strict=True)],
        )

    carry_inputs, row_inputs = (
        [InputType(each.shape, each.dtype, each.requires_grad) for each in types]
        for types in (carry_types, row_types)
    )
    return Body(run_step, carry_inputs, row_inputs, sources), next_types, y_types


def _trace_body(
    step: Step, init: list[Any], xs: list[Any], length: int
) -> tuple[Body, list[_LeafType], list[_LeafType]]:
    """Trace `step` until the carry types are a fixed point. Also return the output types."""
    trace: Any = mode.trace
    carry_types = [*map(_get_leaf_type, init)]
    row_types = [_get_leaf_type(x)._replace(shape=x.shape[1:]) for x in xs]
    sources = dict.fromkeys(filter(is_differentiable, (*init, *xs)))
    for _ in range(2 * len(init) + _EXTRA_TRACE_COUNT):
        body, next_types, y_types = _trace_once(step, carry_types, row_types, [*sources])
        source_count = len(sources)
        if any(each.requires_grad for each in (*next_types, *row_types)):
            sources |= dict.fromkeys(filter(is_differentiable, body.constants))
        if next_types == carry_types and len(sources) == source_count:
            if length > 1 and trace.call_pure_function is None:
                _check_same_graph(body, _trace_once(step, carry_types, row_types, [*sources])[0])
            return body, carry_types, y_types
        carry_types = next_types
    raise make_compile_error(
        "the dtypes of the carry change in every iteration. Cast each leaf of the returned carry "
        "to the dtype of its initial value."
    )


def _check_same_graph(first: Body, second: Body) -> None:
    if get_constant_signature(first.trace.nodes) != get_constant_signature(second.trace.nodes):
        raise make_compile_error(
            "the body of while_loop computes something else in each call, so it depends on Python "
            "state that it changes. Keep that state in the carry."
        )


def trace_loop(
    step: Step,
    init: list[Any],
    xs: list[Any],
    length: int,
    *,
    count: Any = None,
    reverse: bool = False,
    has_exit_flag: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Record a loop over `step`, and return the leaves of the final carry and the stacked outputs.

    `count` is the number of iterations, by default `length`. `Loop` describes the other arguments.
    """
    body, carry_types, y_types = _trace_body(step, init, xs, length)
    operands = [*map(_convert_to_operand, init, carry_types, strict=True)]
    operands += map(get_data, body.written_values)
    outputs = Loop(body, length, reverse, has_exit_flag).run(
        length if count is None else count, operands, xs, range(len(operands) + len(y_types))
    )
    for value, output in zip(body.written_values, outputs[len(init) :], strict=False):
        storage.write(value, "_data", output)
    return (
        [*map(_convert_to_leaf, outputs[: len(init)], carry_types, strict=True)],
        [*map(_convert_to_leaf, outputs[len(operands) :], y_types, strict=True)],
    )
