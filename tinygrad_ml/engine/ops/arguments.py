"""Converts the arguments that many operations share: operands, axes and keywords."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis, Shape
from tinygrad_ml.engine.ops.stacking import stack_arrays
from tinygrad_ml.engine.utils.keywords import reject_keywords
from tinygrad_ml.engine.utils.torch_spellings import KEYWORD_ADVICE

_KEYWORD_MESSAGES = {
    keyword: f"NumPy's arguments, and {keyword}= is PyTorch's: {advice}"
    for keyword, advice in KEYWORD_ADVICE.items()
}


def reject_torch_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` reject PyTorch's keywords, such as `dim=`, and name NumPy's."""
    return reject_keywords(_KEYWORD_MESSAGES)(function)


def as_array(x: Any) -> Array:
    """Return `x` as an array, a Value or a tracer. A list that contains Values is stacked."""
    if isinstance(x, Tracked):
        return x  # type: ignore[return-value]  # every subclass is an Array
    if isinstance(x, list | tuple) and contains_tracked(x):
        return stack_arrays([as_array(item) for item in x], 0)
    return as_operand(x)


def contains_tracked(items: list[Any] | tuple[Any, ...]) -> bool:
    item_types = set(map(type, items))
    if any(issubclass(item_type, Tracked) for item_type in item_types):
        return True
    is_nested = list in item_types or tuple in item_types
    return is_nested and any(isinstance(x, list | tuple) and contains_tracked(x) for x in items)


def normalize_axes(x: Array, axis: Axis) -> Shape:
    """Return `axis` as the primitives take it: a sorted tuple of non-negative axes."""
    ndim = len(x.shape)
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if hasattr(axis, "dtype") and axis.dtype.kind == "f":
        raise TypeError(
            "axis must be integers, but is an array of floats. For PyTorch's max(a, b) and "
            "min(a, b) write tg.maximum(a, b) and tg.minimum(a, b)."
        )
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def count_elements(x: Array, axes: Shape) -> int:
    shape = x.shape
    return math.prod([shape[axis] for axis in axes])


def resolve_axis(x: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """Return the operand and a non-negative axis. As in NumPy, None flattens the operand."""
    x = as_array(x)
    if axis is None:
        return reshape_if_needed(x, (x.size,)), 0
    return x, normalize_axis_tuple((axis,), x.ndim)[0]


def make_shape_placeholder(x: Array) -> Any:
    """Return a zero-byte array of x's shape, on which NumPy infers shapes and raises errors."""
    return np.empty(x.shape, "V0")


def reshape_if_needed(x: Array, shape: Shape) -> Array:
    """Reshape `x`, but record no node if the shape is unchanged."""
    return x if x.shape == shape else p.reshape(x, shape)


def transpose_if_needed(x: Array, order: list[int]) -> Array:
    return x if order == sorted(order) else p.transpose(x, tuple(order))


def as_scalar_or_array(x: Any) -> Any:
    """Like `as_array`, but keep a Python scalar, which adopts the other operand's dtype."""
    return x if type(x) in (float, int, bool) else as_array(x)


def as_float_array(x: ArrayLike) -> Array:
    """Return `x` as a floating-point operand: integers and booleans become float64."""
    x = as_array(x)
    return x if x.dtype.kind == "f" else p.cast(x, FLOAT64)


def get_detached_array(x: Any) -> Any:
    """Return the data of `x` as an array or a tracer, without a graph."""
    return as_operand(get_data(as_array(x)))


def is_traced(x: Any) -> bool:
    """Return whether the data of `x` is unknown until a traced function runs."""
    return mode.trace is not None and mode.trace.is_dynamic(get_data(x))


def get_concrete_data(x: ArrayLike, function_name: str) -> Any:
    """Return the data that determines the shape of a function's result, or raise CompileError."""
    data = get_detached_array(x)
    if not isinstance(data, Tracked):
        return data
    return data._get_concrete_data(  # type: ignore[attr-defined]
        f"the shape of the result of {function_name}",
        "Keep a fixed shape and mask with tg.where, or call it outside the function.",
    )


def as_mask(x: Any) -> Any:
    """Return the boolean mask of the nonzero elements of `x`."""
    x = get_detached_array(x)
    return x if x.dtype.kind == "b" else p.not_equal(x, 0)


def as_common_float_arrays(*operands: Any) -> list[Array]:
    """Return the operands in one float dtype: that of the Values among them, if there are any."""
    arrays = [as_scalar_or_array(x) for x in operands]
    typed = [x for x in arrays if hasattr(x, "requires_grad")] or [
        x for x in arrays if hasattr(x, "dtype") and not getattr(x, "is_python_scalar", False)
    ]
    dtypes = [x.dtype for x in typed if x.dtype.kind == "f"]
    dtype = np.result_type(*dtypes) if dtypes else FLOAT64
    return [x if getattr(x, "dtype", None) is dtype else p.cast(x, dtype) for x in arrays]
