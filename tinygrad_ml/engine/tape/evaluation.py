"""Evaluates a primitive on raw data: promotes dtypes, and copies the operands that may change."""

from contextvars import Context
from typing import Any

import numpy as np
from numpy import float64, ndarray

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_operand
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.tape import views
from tinygrad_ml.engine.tape.node import TapeNode
from tinygrad_ml.engine.tape.snapshots import MIN_SHARED_BYTE_COUNT, take_snapshot
from tinygrad_ml.engine.tape.storage import to_storage_format

# The empty `_saved` of a result of `no_grad` or `detach`, which distinguishes it from a buffer.
UNRECORDED: tuple[Any, ...] = type("Unrecorded", (tuple,), {})()

# NumPy keeps its error state in a context variable, and np.errstate is slow for one operation.
FLOAT_ERRORS_IGNORED = Context()
FLOAT_ERRORS_IGNORED.run(np.seterr, all="ignore")


def evaluate_primitive(
    op: Primitive, args: tuple[Any, ...], inputs: tuple[TapeNode | None, ...], is_recorded: bool
) -> tuple[Any, tuple[Any, ...]]:
    """Return the result of `op` in storage format, and the arguments that it was computed from.

    Operands get the widest dtype among `inputs`, the operands that are nodes. As in compiled code,
    an overflow or a NaN gives no warning.
    """
    dtype: np.dtype[Any] = FLOAT32
    for node in inputs:
        if node is not None and (type(node._data) is float or node._data.itemsize == 8):
            dtype = FLOAT64

    trace, saved, index = mode.trace, [*args], 0
    for node in inputs:
        data = args[index] if node is None else node._data
        if type(data) is not ndarray or data.dtype is not dtype or trace is not None:
            operand_dtype = None if index in op.selector_indices else dtype
            data = convert_operand(args[index], operand_dtype, is_recorded)
        elif is_recorded and (node is None or node._op is None):
            data = data.copy("K") if data.nbytes < MIN_SHARED_BYTE_COUNT else take_snapshot(data)
        saved[index] = data
        index += 1  # noqa: SIM113  quicker than `enumerate` for one or two operands

    arguments, context = tuple(saved), FLOAT_ERRORS_IGNORED.copy()
    if trace is not None:
        return trace.to_tracer(context.run(op, *arguments)), arguments
    is_scalar = type(arguments[0]) is float64 is type(arguments[-1])  # may use `scalar_forward`
    data = context.run(op if is_scalar else op.forward, *arguments)
    return data if type(data) is ndarray and data.ndim else to_storage_format(data), arguments


def convert_operand(operand: Any, dtype: np.dtype[Any] | None, is_recorded: bool) -> Any:
    """Return `operand` as an array or tracer of `dtype`, copied if `is_recorded` and mutable."""
    data: Any
    if type(operand) is float or type(operand) is int and dtype is not None:
        return float64(operand) if dtype is FLOAT64 else np.asarray(operand, dtype)
    if type(operand) is ndarray and operand.dtype.kind in "biuf":
        data, is_mutable = operand, True
    elif isinstance(operand, Tracked):
        data, is_mutable = operand._get_raw_data(), getattr(operand, "_op", None) is None
    else:
        data, is_mutable = as_operand(operand), True
    if type(data) is float and dtype is FLOAT64:
        return float64(data)
    if type(data) is not ndarray and isinstance(data, Tracked):
        tracer: Any = data
        return primitives.cast(tracer, tracer.dtype if dtype is None else dtype)
    array = take_snapshot(data, dtype) if is_recorded and is_mutable else np.asarray(data, dtype)
    return array[()] if dtype is FLOAT64 and not array.ndim else array


def initialize_constant(
    node: TapeNode, op: Primitive, inputs: tuple[TapeNode | None, ...], args: tuple[Any, ...]
) -> None:
    """Make `node`, whose data `op` computed from `args`, a leaf with no graph behind it."""
    node._data = copy_if_view(node._data, args[0])
    node._op, node._inputs, node._saved = None, (), () if mode.recording else UNRECORDED
    if op in views.VIEW_OPS:
        views.mark_view(node, op, inputs[0])


def copy_if_view(data: Any, operand: Any) -> Any:
    """Return `data` in memory that is not shared with `operand`, which may be written to."""
    if type(data) is ndarray and (data.base is not None or data is operand):
        return data.copy("K")
    return data
