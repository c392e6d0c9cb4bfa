"""Gradient clipping, applied between `backward()` and `optimizer.step()`."""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.tape.storage import get_gradient_condition, read, write_gradient
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.optim.parameters import cast_scalar, validate_params


@np.errstate(all="ignore")
def clip_grad_norm_(
    params: Value | Iterable[Value], max_norm: float | Value, norm_type: float = 2.0
) -> Value:
    """Scale all gradients by one factor, so that their joint norm is at most `max_norm`.

    Args:
        params: The leaf Values whose gradients are clipped in place.
        max_norm: The largest norm allowed.
        norm_type: The order p of the norm. It may be `math.inf`.

    Returns:
        The norm before clipping, as a scalar.

    Raises:
        ValueError: If `max_norm` is negative or NaN, or `norm_type` is not positive.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value([0.0, 0.0])
    >>> w.grad = [30.0, 40.0]
    >>> optim.clip_grad_norm_([w], 5.0).item(), w.grad.round(3)
    (50.0, array([3., 4.]))
    """
    limit = validate_nonnegative("max_norm", max_norm, below=None)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, but is {norm_type}")
    grads = _collect_gradients(params)
    # In float64, because the squares of an exploding gradient overflow float32.
    float64_grads = [p.cast(grad, np.dtype(np.float64)) for grad in grads.values() if grad.size]
    if norm_type == math.inf:
        norm = reduce(p.maximum, [abs(grad).max() for grad in float64_grads], 0.0)
    else:
        powers = [
            grad * grad if norm_type == 2 else abs(grad) ** norm_type for grad in float64_grads
        ]
        norm = sum([power.sum() for power in powers], 0.0) ** (1 / norm_type)
    scale = p.minimum(limit / (norm + 1e-6), 1.0)
    for param, grad in grads.items():
        write_gradient(param, grad * cast_scalar(param, scale), get_gradient_condition(param))
    return as_value(norm)


def clip_grad_value_(params: Value | Iterable[Value], clip_value: float | Value) -> None:
    """Clamp each element of each gradient to [-clip_value, clip_value].

    Args:
        params: The leaf Values whose gradients are clipped in place.
        clip_value: The largest absolute value allowed.

    Raises:
        ValueError: If `clip_value` is negative or NaN.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value([0.0, 0.0])
    >>> w.grad = [-30.0, 0.5]
    >>> optim.clip_grad_value_([w], 1.0)
    >>> w.grad
    array([-1. ,  0.5])
    """
    clip_value = validate_nonnegative("clip_value", clip_value, below=None)
    for param, grad in _collect_gradients(params).items():
        limit = cast_scalar(param, clip_value)
        clipped = p.minimum(p.maximum(grad, -limit), limit)
        write_gradient(param, clipped, get_gradient_condition(param))


def _collect_gradients(params: Value | Iterable[Value]) -> dict[Value, Array]:
    grads = {param: read(param, "_grad") for param in validate_params(params)}
    return {param: as_operand(grad) for param, grad in grads.items() if grad is not None}
