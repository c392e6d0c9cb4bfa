"""Elementwise arithmetic and functions. Operands broadcast as in NumPy."""

import builtins
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    as_mask,
    as_scalar_or_array,
    get_detached_array,
)
from tinygrad_ml.engine.ops.signatures import (
    BinaryOperation,
    T,
    UnaryOperation,
    binary_operation,
    unary_operation,
)
from tinygrad_ml.engine.tape.metadata import composed

_LOG_ASYMPTOTE_START = 2.0**28  # from here arcsinh(x) and arccosh(x) round to log(2x)
_DOCSTRING_TEMPLATE = """{summary}

Args:
{parameters}

Returns:
    The elementwise result, {result_shape}

>>> import tinygrad_ml as tg
>>> print(f"{{tg.{name}({arguments}):.3f}}")
{result:.3f}
"""
_UNARY_DOCSTRING = frozendict(
    parameters="    x: The operand, of any shape.", result_shape="of the shape of `x`."
)
_BINARY_DOCSTRING = frozendict(
    parameters="    a: The first operand.\n    b: The second operand, broadcastable with `a`.",
    result_shape="of the broadcast shape.\n\n"
    "Raises:\n    ValueError: If the shapes do not broadcast.",
)


def make_unary(
    op: Primitive, summary: str, x: float, result: float, name: str = ""
) -> UnaryOperation[[]]:
    """Return the public function of `op`. Its doctest shows that `op(x)` is `result`."""

    def function(x: ArrayLike) -> Array:
        return x._apply(op, (x,)) if isinstance(x, Tracked) else op(as_scalar_or_array(x))

    arguments = f"tg.Value({x})"
    _set_metadata(
        function,
        name or op.name,
        summary=summary,
        arguments=arguments,
        result=result,
        **_UNARY_DOCSTRING,
    )
    return unary_operation(function)


def _make_binary(
    op: Primitive, summary: str, a: float, b: float, result: float
) -> BinaryOperation[[]]:
    """Return the public function of `op`. Its doctest shows that `op(a, b)` is `result`."""

    def function(a: ArrayLike, b: ArrayLike) -> Array:
        return op(as_scalar_or_array(a), as_scalar_or_array(b))

    arguments = f"tg.Value({a}), {b}"
    _set_metadata(
        function, op.name, summary=summary, arguments=arguments, result=result, **_BINARY_DOCSTRING
    )
    return binary_operation(function)


def _set_metadata(function: Callable[..., Array], name: str, **docstring_fields: object) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING_TEMPLATE.format(name=name, **docstring_fields)


add = _make_binary(p.add, "Return a + b.", 1, 2, 3.0)
subtract = _make_binary(p.subtract, "Return a - b.", 1, 2, -1.0)
multiply = _make_binary(p.multiply, "Return a * b.", 3, 2, 6.0)
divide = _make_binary(p.divide, "Return a / b.", 1, 2, 0.5)
floor_divide = _make_binary(p.floor_divide, "Return a // b. Its derivative is 0.", 7, 2, 3.0)
power = _make_binary(p.power, "Return a ** b, differentiable in both base and exponent.", 3, 2, 9.0)
maximum = _make_binary(
    p.maximum, "Return the larger of a and b. A tie splits the gradient.", 1, 2, 2.0
)
minimum = _make_binary(
    p.minimum, "Return the smaller of a and b. A tie splits the gradient.", 1, 2, 1.0
)
arctan2 = _make_binary(p.arctan2, "Return the angle of the point (b, a), in radians.", 1, 1, 0.785)

negative = make_unary(p.negative, "Return -x.", 2, -2.0)
abs = make_unary(p.absolute, "Return the absolute value. Its derivative at 0 is 0.", -2, 2.0)
sign = make_unary(p.sign, "Return -1, 0 or 1. Its derivative is 0.", -2, -1.0)
floor = make_unary(
    p.floor, "Return the largest integer not above x. Its derivative is 0.", 2.7, 2.0
)
sqrt = make_unary(p.sqrt, "Return the square root.", 9, 3.0)
exp = make_unary(p.exp, "Return e to the power x.", 1, 2.718)
expm1 = make_unary(p.expm1, "Return exp(x) - 1, accurate for small x.", 1, 1.718)
log = make_unary(p.log, "Return the natural logarithm.", 2, 0.693)
log1p = make_unary(p.log1p, "Return log(1 + x), accurate for small x.", 1, 0.693)
sin = make_unary(p.sin, "Return the sine of x, in radians.", 1, 0.841)
cos = make_unary(p.cos, "Return the cosine of x, in radians.", 1, 0.54)
tan = make_unary(p.tan, "Return the tangent of x, in radians.", 1, 1.557)
arcsin = make_unary(p.arcsin, "Return the inverse sine.", 1, 1.571)
arccos = make_unary(p.arccos, "Return the inverse cosine.", -1, 3.142)
arctan = make_unary(p.arctan, "Return the inverse tangent.", 1, 0.785)
sinh = make_unary(p.sinh, "Return the hyperbolic sine.", 1, 1.175)
cosh = make_unary(p.cosh, "Return the hyperbolic cosine.", 1, 1.543)
tanh = make_unary(p.tanh, "Return the hyperbolic tangent.", 1, 0.762)
sigmoid = make_unary(p.sigmoid, "Return 1 / (1 + exp(-x)), without overflow.", 0, 0.5)
relu = make_unary(p.relu, "Return max(x, 0). Its derivative at 0 is 0.", -2, 0.0)


@binary_operation
def logaddexp(a: ArrayLike, b: ArrayLike) -> Array:
    """Return log(exp(a) + exp(b)), without overflow.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> f"{tg.logaddexp(tg.Value(900), 900):.3f}"
    '900.693'
    """
    return p.logaddexp(*_promote_to_float(a, b))


def _promote_to_float(a: Any, b: Any) -> tuple[Any, Any]:
    """Convert operands that are both integers, whose differences and squares would wrap around."""
    a, b = as_scalar_or_array(a), as_scalar_or_array(b)
    if any(type(x) is float or (hasattr(x, "dtype") and x.dtype.kind == "f") for x in (a, b)):
        return a, b
    a, b = (float(x) if type(x) in (int, bool) else as_float_array(x) for x in (a, b))
    return a, b


@unary_operation
@composed
def square(x: ArrayLike) -> Array:
    """Return x * x.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.square(tg.Value(3)).item()
    9.0
    """
    operand = as_scalar_or_array(x)
    return operand * operand


@unary_operation
@composed
def log2(x: ArrayLike) -> Array:
    """Return the logarithm to base 2.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.log2(tg.Value(8)).item()
    3.0
    """
    return log(x) / math.log(2.0)


@unary_operation
@composed
def log10(x: ArrayLike) -> Array:
    """Return the logarithm to base 10.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.log10(tg.Value(100)).item()
    2.0
    """
    return log(x) / math.log(10.0)


@unary_operation
@composed
def arctanh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic tangent.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> f"{tg.arctanh(tg.Value(0.5)):.3f}"
    '0.549'
    """
    x = as_float_array(x)
    return 0.5 * (p.log1p(x) - p.log1p(-x))


@unary_operation
@composed
def arcsinh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic sine.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.
    """
    x = as_float_array(x)
    signs = p.cast(p.where(x < 0, -1.0, 1.0), x.dtype)  # abs would make 0 a nondifferentiable point
    magnitude = signs * x
    return signs * _join_log_asymptote(
        magnitude, lambda x: p.log1p(x * (1.0 + x / (1.0 + p.sqrt(x * x + 1.0))))
    )


@unary_operation
@composed
def arccosh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic cosine.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.
    """
    return _join_log_asymptote(
        as_float_array(x), lambda x: p.log1p(x - 1.0 + p.sqrt(x - 1.0) * p.sqrt(x + 1.0))
    )


def _join_log_asymptote(x: Array, function: Callable[[Array], Array]) -> Array:
    """Return `function(x)`, but log(2x) for a large `x`, where `function` could overflow."""
    is_large = x > _LOG_ASYMPTOTE_START
    asymptote = p.log(p.where(is_large, x, 1.0)) + math.log(2.0)
    return p.where(is_large, asymptote, function(p.where(is_large, 2.0, x)))


@binary_operation
@composed
def hypot(a: ArrayLike, b: ArrayLike) -> Array:
    """Return sqrt(a² + b²), without overflow. Its gradient at the origin is 0.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.hypot(tg.Value(3), 4).item()
    5.0
    """
    operands = _promote_to_float(a, b)
    larger = as_float_array(get_detached_array(p.maximum(*map(builtins.abs, operands))))
    left, right = (p.cast(x, larger.dtype) if _is_integer_array(x) else x for x in operands)
    if (scale := p.choose_square_scale(larger)) is None:
        return p.sqrt(square(left) + square(right))
    return p.sqrt(square(left / scale) + square(right / scale)) * scale


def _is_integer_array(x: Array) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind != "f"


@unary_operation
@composed
def ceil(x: ArrayLike) -> Array:
    """Return the smallest integer not below x. Its derivative is 0.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.ceil(tg.Value(2.2)).item()
    3.0
    """
    x = as_array(x)
    return -p.floor(-x) if x.dtype.kind == "f" else p.cast(x, x.dtype)


@unary_operation
@composed
def round(x: ArrayLike, decimals: int = 0) -> Array:
    """Round to the nearest number, with ties to even. Its derivative is 0.

    Args:
        x: The operand, of any shape.
        decimals: The number of decimal digits to keep. It may be negative.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> tg.round(tg.Value([0.5, 1.5, 1.7])).data
    array([0., 2., 2.])
    """
    x, scale = as_array(x), 10.0**decimals
    if x.dtype.kind != "f":
        return p.cast(x if decimals >= 0 else round(as_float_array(x), decimals), x.dtype)
    scaled = x * scale
    floored = p.floor(get_detached_array(scaled))
    fraction, is_odd = get_detached_array(scaled) - floored, p.floor(floored / 2.0) != floored / 2.0
    nearest = p.where((fraction > 0.5) | ((fraction == 0.5) & is_odd), floored + 1.0, floored)
    return (nearest + p.chain(p.floor(scaled + 0.5), 0.0)) / scale  # marks the discontinuities


@binary_operation
def mod(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the remainder a % b, which has the sign of b.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.mod(tg.Value(7.5), 2).item()
    1.5
    """
    return p.remainder(as_scalar_or_array(a), as_scalar_or_array(b))


@overload
def where(condition: ArrayLike, a: T, b: ArrayLike) -> T: ...
@overload
def where(condition: ArrayLike, a: ArrayLike, b: T) -> T: ...
@overload
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Any: ...
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Any:
    """Select elements from `a` or `b`. A NaN in the discarded branch never reaches the gradient.

    Args:
        condition: A mask that broadcasts with `a` and `b`.
        a: The elements to select where `condition` is true.
        b: The elements to select elsewhere.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value([-1.0, 4.0])
    >>> tg.where(x > 0, tg.sqrt(x), 0).sum().backward()
    >>> x.grad
    array([0.  , 0.25])
    """
    return p.where(as_mask(condition), as_scalar_or_array(a), as_scalar_or_array(b))


@unary_operation
@composed
def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
) -> Array:
    """Limit `x` to an interval. At a bound, `x` and the bound split the gradient evenly.

    Args:
        x: The operand, of any shape.
        min: The lower bound, broadcastable with `x`, or None.
        max: The upper bound, broadcastable with `x`, or None.
        a_min: NumPy's other name for `min`.
        a_max: NumPy's other name for `max`.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast.

    >>> import tinygrad_ml as tg
    >>> tg.clip(tg.Value([-2.0, 0.5, 3.0]), 0, 1).data
    array([0. , 0.5, 1. ])
    """
    x = as_array(x)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # a Python int beyond the dtype's range has no effect
        limits = np.iinfo(x.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    elif x.dtype.kind == "b" and high is not None and hasattr(high, "dtype"):
        x = p.cast(x, high.dtype)  # or a Python number in `low` would widen it
    if (low is None and high is None) or getattr(x, "is_python_scalar", False):
        x = p.cast(x, x.dtype)  # a traced Python float becomes a float64, as an untraced one has
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@unary_operation
@composed
def softplus(x: ArrayLike) -> Array:
    """Return log(1 + exp(x)), a smooth relu, without overflow.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.

    >>> import tinygrad_ml as tg
    >>> f"{tg.softplus(tg.Value(0)):.3f}"
    '0.693'
    """
    return logaddexp(x, 0.0)


@unary_operation
@composed
def gelu(x: ArrayLike, approximate: Literal["none", "tanh"] = "none") -> Array:
    """Return x * Φ(x), where Φ is the standard normal distribution function.

    Args:
        x: The operand, of any shape.
        approximate: "none" for the exact Φ, or "tanh" for its tanh approximation.

    Returns:
        The elementwise result, of the shape of `x`.

    Raises:
        ValueError: If `approximate` is neither "none" nor "tanh".

    >>> import tinygrad_ml as tg
    >>> f"{tg.gelu(tg.Value(1)):.3f}"
    '0.841'
    """
    x = as_float_array(x)
    if approximate == "none":
        return p.chain(x, p.normal_cdf(x))  # so that gelu(-inf) is 0
    if approximate != "tanh":
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return p.chain(x, p.sigmoid(math.sqrt(8.0 / math.pi) * (x + 0.044715 * x * x * x)))
