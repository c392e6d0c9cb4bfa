"""Elementwise functions that choose between branches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import as_array, as_float_array, as_scalar_or_array
from tinygrad_ml.engine.ops.logic import isnan
from tinygrad_ml.engine.ops.signatures import binary_operation, unary_operation
from tinygrad_ml.engine.tape.metadata import composed

_SINC_TERM_COUNT = 10  # enough for float64 up to an angle of 1


def _skip_nan(extremum: Callable[[Any, Any], Array], a: Any, b: Any) -> Array:
    a, b = as_scalar_or_array(a), as_scalar_or_array(b)
    return p.where(isnan(b), a, p.where(isnan(a), b, extremum(a, b)))


@binary_operation
@composed
def fmax(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the larger of a and b, ignoring NaN. A tie splits the gradient.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, which is NaN only where both operands are.
    """
    return _skip_nan(p.maximum, a, b)


@binary_operation
@composed
def fmin(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the smaller of a and b, ignoring NaN. A tie splits the gradient.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, which is NaN only where both operands are.
    """
    return _skip_nan(p.minimum, a, b)


@unary_operation
@composed
def sinc(x: ArrayLike) -> Array:
    """Return sin(πx) / (πx), which is 1 at 0. Its derivatives are accurate there too.

    Args:
        x: The operand, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.
    """
    angle = math.pi * as_float_array(x)
    is_small = abs(angle) < 1.0
    small, large = p.where(is_small, angle, 0.0), p.where(is_small, 1.0, angle)
    square, series = small * small, 1.0
    for k in range(_SINC_TERM_COUNT, 0, -1):  # the Taylor series, by Horner's rule
        series = 1.0 - series * square / (2 * k * (2 * k + 1))
    return p.where(is_small, series, p.sin(large) / large)


@composed
def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Any:
    """Take each element from the first choice whose condition is true.

    Args:
        condlist: Boolean arrays.
        choicelist: One array for each condition. All arguments broadcast together.
        default: The result where no condition is true.

    Returns:
        An array of the broadcast shape.

    Raises:
        ValueError: If the lists are empty or differ in length.
        TypeError: If a condition is not boolean.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value([-2, 0.5, 3])
    >>> tg.select([x < 0, x > 1], [-x, x * x]).data
    array([2., 0., 9.])
    """
    if not 0 < len(condlist) == len(choicelist):
        raise ValueError(
            "select needs one choice for each condition, and at least one, but got "
            f"{len(condlist)} conditions and {len(choicelist)} choices"
        )
    result = as_scalar_or_array(default)
    for condition, choice in reversed([*zip(map(as_array, condlist), choicelist, strict=True)]):
        if condition.dtype.kind != "b":
            raise TypeError(f"condlist must hold booleans, but has dtype {condition.dtype}")
        result = p.where(condition, as_scalar_or_array(choice), result)
    return result
