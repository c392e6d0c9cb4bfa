"""Weight initialisers, under PyTorch's names. Each fills a leaf Value in place and returns it.

For a weight of shape (outputs, inputs, *kernel), fan_in is inputs times the kernel's size, and
fan_out is outputs times the kernel's size.

>>> from tinygrad_ml import nn
>>> layer = nn.Linear(100, 50)
>>> weight = nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
>>> round(float(weight.data.var()), 2)
0.02
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike
lazy from scipy.stats import truncnorm

from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.module import Parameter

type FanMode = Literal["fan_in", "fan_out"]
type Nonlinearity = Literal[
    "linear", "conv1d", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"
]

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4} | dict.fromkeys(
    ("linear", "conv1d", "conv2d", "sigmoid"), 1.0
)


def constant_(tensor: Value, val: ArrayLike) -> Value:
    """Fill `tensor` with `val`.

    Args:
        tensor: The leaf Value to fill.
        val: A scalar, or an array that broadcasts to the shape of `tensor`.

    Returns:
        `tensor`.

    Raises:
        TypeError: If `tensor` is not a Value.
    """
    if not isinstance(tensor, Value):
        raise TypeError(
            f"tensor must be a Value such as layer.weight, but is a {type(tensor).__name__}. "
            "Leave out .data; to fill a part, write weight.data[start:stop] = value."
        )
    tensor.data = val
    return tensor


def zeros_(tensor: Value) -> Value:
    """Fill `tensor` with 0.

    Args:
        tensor: The leaf Value to fill.

    Returns:
        `tensor`.

    Raises:
        TypeError: If `tensor` is not a Value.
    """
    return constant_(tensor, 0.0)


def ones_(tensor: Value) -> Value:
    """Fill `tensor` with 1.

    Args:
        tensor: The leaf Value to fill.

    Returns:
        `tensor`.

    Raises:
        TypeError: If `tensor` is not a Value.
    """
    return constant_(tensor, 1.0)


def uniform_(tensor: Value, a: float = 0.0, b: float = 1.0) -> Value:
    """Fill `tensor` with uniform samples from [a, b).

    Args:
        tensor: The leaf Value to fill.
        a: The lower bound.
        b: The upper bound.

    Returns:
        `tensor`.

    Raises:
        TypeError: If `tensor` is not a Value.
    """
    return constant_(tensor, a + (b - a) * random.uniform(tensor.shape, np.float64))


def normal_(tensor: Value, mean: float = 0.0, std: float = 1.0) -> Value:
    """Fill `tensor` with normal samples.

    Args:
        tensor: The leaf Value to fill.
        mean: The mean.
        std: The standard deviation.

    Returns:
        `tensor`.

    Raises:
        TypeError: If `tensor` is not a Value.
    """
    return constant_(tensor, mean + std * random.randn(tensor.shape))


def trunc_normal_(
    tensor: Value, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Value:
    """Fill `tensor` with normal samples that are conditioned to lie in [a, b].

    Args:
        tensor: The leaf Value to fill.
        mean: The mean before truncation.
        std: The standard deviation before truncation.
        a: The lower bound, which is not scaled by `std`.
        b: The upper bound.

    Returns:
        `tensor`.

    Raises:
        ValueError: Unless `std` is positive and `a` is below `b`.
    """
    if not (std > 0 and a < b):
        raise ValueError(f"std must be positive and a below b, but {std=}, {a=} and {b=}")
    quantiles = random.uniform(tensor.shape, np.float64)
    return constant_(
        tensor, truncnorm.ppf(quantiles, (a - mean) / std, (b - mean) / std, mean, std)
    )


def xavier_uniform_(tensor: Value, gain: float = 1.0) -> Value:
    """Fill `tensor` with uniform samples of variance 2 gain² / (fan_in + fan_out).

    This suits tanh and sigmoid networks.

    Args:
        tensor: The leaf Value to fill, with at least two axes.
        gain: The factor on the standard deviation, as from `calculate_gain`.

    Returns:
        `tensor`.

    Raises:
        ValueError: If `tensor` has fewer than two axes.
    """
    return _fill_uniform_with_std(tensor, _compute_xavier_std(tensor, gain))


def xavier_normal_(tensor: Value, gain: float = 1.0) -> Value:
    """Fill `tensor` with normal samples of variance 2 gain² / (fan_in + fan_out).

    This suits tanh and sigmoid networks.

    Args:
        tensor: The leaf Value to fill, with at least two axes.
        gain: The factor on the standard deviation, as from `calculate_gain`.

    Returns:
        `tensor`.

    Raises:
        ValueError: If `tensor` has fewer than two axes.
    """
    return normal_(tensor, std=_compute_xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: Value,
    a: float = 0.0,
    mode: FanMode = "fan_in",
    nonlinearity: Nonlinearity = "leaky_relu",
) -> Value:
    """Fill `tensor` with uniform samples of variance gain² / fan, which suits ReLU networks.

    Args:
        tensor: The leaf Value to fill, with at least two axes.
        a: The negative slope, if `nonlinearity` is "leaky_relu".
        mode: "fan_in" preserves the variance of activations, and "fan_out" that of gradients.
        nonlinearity: The activation that follows the layer. It determines the gain.

    Returns:
        `tensor`.

    Raises:
        ValueError: If `tensor` has fewer than two axes, or `mode` or `nonlinearity` is unknown.
    """
    return _fill_uniform_with_std(tensor, _compute_kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Value,
    a: float = 0.0,
    mode: FanMode = "fan_in",
    nonlinearity: Nonlinearity = "leaky_relu",
) -> Value:
    """Fill `tensor` with normal samples of variance gain² / fan, which suits ReLU networks.

    Args:
        tensor: The leaf Value to fill, with at least two axes.
        a: The negative slope, if `nonlinearity` is "leaky_relu".
        mode: "fan_in" preserves the variance of activations, and "fan_out" that of gradients.
        nonlinearity: The activation that follows the layer. It determines the gain.

    Returns:
        `tensor`.

    Raises:
        ValueError: If `tensor` has fewer than two axes, or `mode` or `nonlinearity` is unknown.
    """
    return normal_(tensor, std=_compute_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Value, gain: float = 1.0) -> Value:
    """Fill `tensor` with random orthonormal rows, or columns if those are fewer.

    The axes after the first are flattened into the columns.

    Args:
        tensor: The leaf Value to fill, with at least two axes.
        gain: The factor on the result.

    Returns:
        `tensor`.

    Raises:
        ValueError: If `tensor` has fewer than two axes.
    """
    row_count, column_count = len(tensor), _compute_fans(tensor)["fan_in"]
    q, r = np.linalg.qr(
        random.randn(max(row_count, column_count), min(row_count, column_count)).numpy()
    )
    q = q * np.sign(np.diag(r))  # else QR's sign convention would bias the draw
    return constant_(tensor, gain * (q if row_count >= column_count else q.T).reshape(tensor.shape))


def calculate_gain(nonlinearity: Nonlinearity, param: float | None = None) -> float:
    """Compute the weight scale that compensates for an activation's effect on the variance.

    Args:
        nonlinearity: "linear", "conv1d", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu" or
            "selu".
        param: The negative slope of "leaky_relu". By default 0.01.

    Returns:
        The gain.

    Raises:
        ValueError: If `nonlinearity` is unknown.
    """
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"unknown nonlinearity {nonlinearity!r}: use leaky_relu, {', '.join(_GAINS)}"
        )
    return _GAINS[nonlinearity]


def make_default_parameter(shape: Shape, fan_in: int, dtype: DTypeLike) -> Parameter:
    """Return a parameter with PyTorch's default initialisation: uniform within ±fan_in^-0.5."""
    parameter = Parameter(np.zeros(shape), dtype=dtype)
    uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
    return parameter


def _fill_uniform_with_std(tensor: Value, std: float) -> Value:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def _compute_xavier_std(tensor: Value, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_compute_fans(tensor).values()))


def _compute_kaiming_std(
    tensor: Value, slope: float, mode: FanMode, nonlinearity: Nonlinearity
) -> float:
    fans = _compute_fans(tensor)
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', but is {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])


def _compute_fans(tensor: Value) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(
            f"tensor must have at least two axes for this initialiser, but has shape "
            f"{tensor.shape}. For a bias use zeros_ or uniform_."
        )
    output_count, input_count, *kernel_shape = tensor.shape
    return {
        "fan_in": input_count * math.prod(kernel_shape),
        "fan_out": output_count * math.prod(kernel_shape),
    }
