"""The activation functions of `nn.functional`, which the activation layers call."""

from typing import Literal

from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.ops.arguments import get_detached_array
from tinygrad_ml.engine.tape.metadata import composed, mark_call_scope
from tinygrad_ml.engine.utils.call_sites import reject_discarded_inplace_call
from tinygrad_ml.engine.value import Value, as_value

# Above this, softplus(x) is within 3e-9 of x, so a linear branch would only cost time.
_SOFTPLUS_LINEAR_THRESHOLD = 20.0


def relu(input: ArrayLike, inplace: bool = False) -> Value:
    """Compute max(x, 0) elementwise.

    Args:
        input: An array of any shape.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.
    """
    if inplace:
        reject_discarded_inplace_call()
    return as_value(input).relu()


@composed
def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """Compute x where x > 0, and `negative_slope` * x elsewhere.

    Args:
        input: An array of any shape.
        negative_slope: The derivative for x <= 0.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    data = get_detached_array(x)
    return x * ops.where(data > 0, 1.0, ops.where(data <= 0, negative_slope, data))


@composed
def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Value:
    """Compute x where x > 0, and `alpha` * (exp(x) - 1) elsewhere.

    Args:
        input: An array of any shape.
        alpha: The output tends to -alpha for large negative x.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    is_positive = get_detached_array(x) > 0
    return p.where(is_positive, x, alpha * p.expm1(p.where(is_positive, 0.0, x)))


@composed
def silu(input: ArrayLike, inplace: bool = False) -> Value:
    """Compute x * sigmoid(x) elementwise.

    Args:
        input: An array of any shape.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    return x * x.sigmoid()


@composed
def mish(input: ArrayLike, inplace: bool = False) -> Value:
    """Compute x tanh(softplus(x)) elementwise.

    Args:
        input: An array of any shape.
        inplace: The input is never modified, so True raises if the result is discarded.

    Returns:
        The output, with the shape of `input`.
    """
    if inplace:
        reject_discarded_inplace_call()
    x = as_value(input)
    return x * p.tanh(x.softplus())


@composed
def prelu(input: ArrayLike, weight: ArrayLike) -> Value:
    """Compute x where x > 0, and `weight` * x elsewhere.

    Args:
        input: Shape (batch, channels, ...), or any shape for one slope.
        weight: The slopes, of shape (1,) or (channels,).

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If the shapes do not match.
    """
    weight = as_value(weight)
    x = as_value(input, weight.dtype)
    if weight.shape not in ((), (1,), x.shape[1:2]):
        raise ValueError(
            f"weight must have one slope, or one for each channel on axis 1 of shape {x.shape}, "
            f"but has shape {weight.shape}"
        )
    slopes = p.reshape(weight, () if weight.size == 1 else weight.shape + (1,) * (x.ndim - 2))
    return p.where(get_detached_array(x) > 0, x, x * slopes)


@composed
def glu(input: ArrayLike, dim: int = -1) -> Value:
    """Compute a sigmoid(b), where a and b are the halves of an axis.

    Args:
        input: An array of any shape.
        dim: The axis to halve.

    Returns:
        The output, whose axis `dim` is half as long.

    Raises:
        ValueError: If the length of that axis is odd.
    """
    x = as_value(input)
    axis = normalize_axis_index(dim, x.ndim)
    size, remainder = divmod(x.shape[axis], 2)
    if remainder:
        raise ValueError(f"axis dim={dim} must have an even length, but the shape is {x.shape}")
    a, b = (p.slice_along(x, axis, slice(start, start + size)) for start in (0, size))
    return a * p.sigmoid(b)


def gelu(input: ArrayLike, approximate: Literal["none", "tanh"] = "none") -> Value:
    """Compute x Φ(x) elementwise, where Φ is the standard normal CDF.

    Args:
        input: An array of any shape.
        approximate: "none" for the exact Φ, or "tanh" for its tanh approximation.

    Returns:
        The output, with the shape of `input`.
    """
    return as_value(input).gelu(approximate)


def tanh(input: ArrayLike) -> Value:
    """Compute the hyperbolic tangent elementwise.

    Args:
        input: An array of any shape.

    Returns:
        The output, with the shape of `input`.
    """
    return as_value(input).tanh()


def sigmoid(input: ArrayLike) -> Value:
    """Compute 1 / (1 + exp(-x)) elementwise.

    Args:
        input: An array of any shape.

    Returns:
        The output, with the shape of `input`.
    """
    return as_value(input).sigmoid()


@composed
def logsigmoid(input: ArrayLike) -> Value:
    """Compute log(sigmoid(x)) elementwise, without underflow.

    Args:
        input: An array of any shape.

    Returns:
        The output, with the shape of `input`.
    """
    return -(-as_value(input)).softplus()


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """Compute log(1 + exp(beta * x)) / beta elementwise.

    Args:
        input: An array of any shape.
        beta: The sharpness of the transition.
        threshold: Where beta * x exceeds this, the output is x.

    Returns:
        The output, with the shape of `input`.

    Raises:
        ValueError: If `beta` is 0.
    """
    if beta == 0:
        raise ValueError("beta must not be 0: softplus divides by it")
    x = as_value(input)
    y = x.softplus() if beta == 1 else (x * beta).softplus() / beta
    if threshold < _SOFTPLUS_LINEAR_THRESHOLD:
        y = p.where(get_detached_array(x) * beta > threshold, x, y)
    return mark_call_scope(y, "softplus", (x,))


def softmax(input: ArrayLike, dim: int) -> Value:
    """Compute exp(x), normalised to sum to 1 along an axis.

    Args:
        input: An array of any shape.
        dim: The axis.

    Returns:
        The output, with the shape of `input`.
    """
    return as_value(input).softmax(dim)


def log_softmax(input: ArrayLike, dim: int) -> Value:
    """Compute the logarithm of `softmax`, without underflow.

    Args:
        input: An array of any shape.
        dim: The axis.

    Returns:
        The output, with the shape of `input`.
    """
    return as_value(input).log_softmax(dim)
