"""Reads and writes the `_data` and `_grad` fields of nodes, and decides when they are copied.

Backward must see the values that forward saw, so a result is never changed, and a leaf's data is
copied when it enters a graph, by `take_snapshot`. A leaf's array is read-only for as long as no
user holds it: compiled code may then keep it in its own memory and update it there. Reading the
public field replaces it with a writable copy.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Field, mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_operand, as_read_only, get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape import float_conversions, views
from tinygrad_ml.engine.tape.detachment import check_not_differentiated
from tinygrad_ml.engine.tape.node import TapeNode

# The content of a field: a Python float, a NumPy array, a tracer, or None for an unset gradient.
type Content = Any


class _ZeroPlaceholder(ndarray):
    """The base array of the zeros that `.grad` returns while the gradient is unset."""


def read(node: TapeNode, field: Field) -> Content:
    """Return a field without copying it. An unset gradient is None, even after `.grad` was read."""
    if node._metadata is not None and field == "_grad":
        float_conversions.check_gradient_read(node)
    if mode.trace is None and field == "_data":  # an optimiser's hot path; never a placeholder
        return node._data
    return read_unchecked(node, field)


def read_unchecked(node: TapeNode, field: Field) -> Content:
    """`read`, without the check for a gradient that a conversion to float left incomplete."""
    if (trace := mode.trace) is not None:
        content = trace.read(node, field)
        return None if content is None or trace.is_zero_placeholder(content) else content
    content = getattr(node, field)
    is_view = type(content) is ndarray and content.base is not None  # saves the call for most
    return None if is_view and is_zero_placeholder(content) else content


def is_zero_placeholder(grad: Content) -> bool:
    """Return whether `grad` is the unmodified zeros that `.grad` returned for an unset gradient."""
    return type(grad) is ndarray and type(grad.base) is _ZeroPlaceholder and not grad.any()


def write(node: TapeNode, field: Field, content: Content) -> None:
    """Store `content` without validating or copying it, so no other reference to it may exist."""
    if not mode.use_fast_path:
        if mode.observer is not None:
            mode.observer.before_write(node, field)
        if mode.trace is not None:
            return mode.trace.write(node, field, content)
    is_storage_format = content is None or (type(content) is ndarray and content.ndim)
    setattr(node, field, content if is_storage_format else to_storage_format(content))


def get_gradient_condition(node: TapeNode) -> Any:
    """Return a boolean tracer if compiled code learns only at run time whether `_grad` is set.

    Where it is false, the gradient is zeros, and eager code would have None.
    """
    return None if mode.trace is None else mode.trace.get_gradient_condition(node)


def write_gradient(node: TapeNode, grad: Content, condition: Any) -> None:
    """Write `_grad`, with a `condition` as `get_gradient_condition` returns it."""
    write(node, "_grad", grad)
    if condition is not None and mode.trace is not None:
        mode.trace.set_gradient_condition(node, condition)


def to_storage_format(data: Any) -> Content:
    """Return a 0-d float64 as a Python float, and every other NumPy result as an array."""
    is_scalar = not data.ndim if type(data) is ndarray else isinstance(data, np.generic)
    if is_scalar:
        return float(data) if data.dtype == FLOAT64 else np.asarray(data)
    return data


def copy_as_float(source: ArrayLike, dtype: DTypeLike | None = None) -> Content:
    """Return a read-only copy of `source`, cast to `dtype`.

    If `dtype` is None, float32 is preserved and every other dtype becomes float64.
    """
    if type(source) is float and dtype is None and mode.trace is None:
        return source
    data: Any = source
    if type(data) is not ndarray or data.dtype.kind != "f":
        if isinstance(data, Tracked):
            action = "Value(x), Parameter(x) or assigning x to .data or .grad"
            check_not_differentiated(data, action)
        data = as_operand(get_data(data))
    if dtype is None:
        dtype = FLOAT32 if data.dtype.char == "f" else FLOAT64
    if type(data) is not ndarray and isinstance(data, Tracked):
        return primitives.cast(data, dtype)
    data = np.array(data, dtype, order="C")
    data.setflags(write=False)
    return to_storage_format(data) if mode.trace is None else mode.trace.to_tracer(data)


def assign(node: TapeNode, field: Field, source: ArrayLike) -> None:
    """Validate and store what a user has assigned to `.data` or `.grad`."""
    if mode.trace is None and source is read_unchecked(node, field):
        return  # `p.data -= step` has changed the array in place
    data = copy_as_float(source, node.dtype)
    shape = () if type(data) is float else data.shape
    if shape != node.shape:
        if shape:
            raise ValueError(
                f"cannot assign an array of shape {shape} to .{field[1:]} of a Value of shape "
                f"{node.shape}. Reshape the array, or make a new Value."
            )
        data = primitives.broadcast(data, node.shape)
    write(node, field, data)


def get_public_field(node: TapeNode, field: Field) -> Content:
    """Return what a user reads from `.data` or `.grad`."""
    trace = mode.trace
    if mode.observer is not None:
        mode.observer.before_write(node, field)
    if field == "_data":
        data = get_detached_data(node)
    else:
        data = node._grad if trace is None else trace.read(node, field)
    is_unset = data is None
    if is_unset:
        data = copy_as_float(np.zeros(node.shape), node.dtype)
    is_read_only = node._op is not None
    if node._metadata is not None:
        if field == "_grad":
            float_conversions.check_gradient_read(node)
        elif (view := views.get_view_info(node)) is not None:
            is_read_only = not view.is_gathered
    if trace is not None:
        return trace.get_public_field(node, field, data, is_read_only)
    if type(data) is float or type(data := to_storage_format(data)) is not ndarray:
        return data
    if is_read_only:
        return as_read_only(data)
    if not data.flags.writeable:
        if is_unset:
            data = ndarray(data.shape, data.dtype, data.view(_ZeroPlaceholder).copy())
        else:
            data = data.copy()
        setattr(node, field, data)
    return data


def get_detached_data(node: TapeNode) -> Content:
    """Return the data of `node` for use outside the graph, and notify the observer."""
    data = node._get_raw_data()
    return data if mode.observer is None else mode.observer.on_detach(node, data)
