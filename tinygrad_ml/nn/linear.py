"""Affine layers."""

from string import ascii_uppercase

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import check_features, validate_integer, validate_weight
from tinygrad_ml.nn.init import make_default_parameter
from tinygrad_ml.nn.module import Module, Parameter


class Linear(Module):
    """Computes y = x Wᵀ + b on the last axis.

    Args:
        in_features: The length of the input's last axis.
        out_features: The length of the output's last axis.
        bias: Whether to add a learned bias.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape (out_features, in_features). Initially uniform within ±1 / sqrt(in_features).
        bias: Shape (out_features,), initialised likewise, or None.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is below 1.

    >>> from tinygrad_ml import nn
    >>> nn.Linear(3, 2)([[1, 2, 3]]).shape
    (1, 2)
    """

    _repr_attributes = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.in_features = nin = validate_integer("in_features", in_features)
        self.out_features = nout = validate_integer("out_features", out_features)
        self.weight = make_default_parameter((nout, nin), nin, dtype)
        self.bias = make_default_parameter((nout,), nin, dtype) if bias else None

    def forward(self, x: ArrayLike) -> Value:
        """Apply the affine map.

        Args:
            x: Shape (..., in_features).

        Returns:
            Shape (..., out_features).

        Raises:
            ValueError: If the last axis of `x` has another length.
        """
        return apply_affine(type(self).__name__, x, self.weight, self.bias)


class Perceptron(Module):
    """One linear unit. Calling it returns the score z = w · x + b of each row.

    Args:
        nin: The number of input features.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Attributes:
        weight: Shape (nin,). Initially zero.
        bias: A scalar. Initially zero.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is below 1.

    >>> from tinygrad_ml import nn
    >>> model = nn.Perceptron(2)
    >>> model.weight.data = [1, -1]
    >>> model.predict([[3, 1], [1, 3]])
    array([ 1, -1])
    """

    _repr_attributes = ("in_features",)

    def __init__(self, nin: int, *, dtype: DTypeLike = np.float32) -> None:
        self.in_features = validate_integer("nin", nin)
        self.weight = Parameter(np.zeros(nin), dtype=dtype)
        self.bias = Parameter(0.0, dtype=dtype)

    def forward(self, x: ArrayLike) -> Value:
        """Compute the scores.

        Args:
            x: Shape (..., nin).

        Returns:
            Shape (...).

        Raises:
            ValueError: If the last axis of `x` has another length.
        """
        return apply_affine(type(self).__name__, x, self.weight, self.bias)

    def predict(self, x: ArrayLike) -> Array:
        """Classify each row by the sign of its score.

        Args:
            x: Shape (..., nin).

        Returns:
            An array of shape (...): +1 where z > 0, and -1 elsewhere.

        Raises:
            ValueError: If a score is NaN, or the last axis of `x` has another length.
        """
        z = as_operand(get_data(self(x)))
        z = p.check(
            z, z == z, ValueError, "the score is {}: look for NaN in the input or the weights"
        )
        return p.where(z > 0, 1, -1)


@composed
def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Value:
    """Compute x Wᵀ + b on the last axis.

    Args:
        input: Shape (..., in_features). It is cast to the dtype of `weight`.
        weight: Shape (out_features, in_features), or (in_features,) for one unit.
        bias: Shape (out_features,), or a scalar for one unit.

    Returns:
        Shape (..., out_features), or (...) for one unit.

    Raises:
        ValueError: If the shapes do not match.
    """
    weight = as_value(weight)
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must have one or two axes, but has shape {weight.shape}")
    bias = validate_weight("bias", bias, weight.shape[:-1], weight)
    return apply_affine("linear", input, weight, bias)


def apply_affine(caller_name: str, x: ArrayLike, weight: Value, bias: Value | None) -> Value:
    weight_shape = weight.shape
    output_subscripts = "o" * (len(weight_shape) - 1)
    x = as_value(x, weight.dtype) if isinstance(x, Value) else as_operand(x)
    check_features(caller_name, x, weight_shape[-1])
    batch_subscripts = ascii_uppercase[: x.ndim - 1]
    y = p.contract(
        x,
        weight,
        batch_subscripts + "i",
        output_subscripts + "i",
        batch_subscripts + output_subscripts,
    )
    return y if bias is None else y + bias
