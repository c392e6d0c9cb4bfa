"""Activation functions as layers.

>>> from tinygrad_ml import nn
>>> nn.ReLU()([-1.0, 2.0]).numpy()
array([0., 2.])
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.utils.call_sites import reject_discarded_inplace_call
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn import activation_functions as functions
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.module import Module, Parameter


class Identity(Module):
    """Returns its input unchanged.

    Args:
        *args: Ignored, so that this class can replace any layer's.
        **kwargs: Ignored too.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return as_value(x)


class ReLU(Module):
    """Computes max(x, 0) elementwise.

    Args:
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    inplace = False  # the default for pickles that lack the attribute

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return functions.relu(x)


class LeakyReLU(Module):
    """Computes x where x > 0, and `negative_slope` * x elsewhere.

    Args:
        negative_slope: The derivative for x <= 0.
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    _repr_attributes = ("negative_slope",)

    inplace = False  # the default for pickles that lack the attribute

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = float(negative_slope)
        self.inplace = inplace

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return functions.leaky_relu(x, self.negative_slope)


class PReLU(Module):
    """Computes x where x > 0, and `weight` * x elsewhere, with learned slopes.

    Args:
        num_parameters: 1 for one slope, or the length of the input's axis 1.
        init: The initial slope.
        dtype: The dtype of `weight`, float32 or float64. Inputs are cast to it.
    """

    _repr_attributes = ("num_parameters",)

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = np.float32
    ) -> None:
        self.num_parameters = validate_integer("num_parameters", num_parameters)
        self.weight = Parameter(np.full(num_parameters, init), dtype=dtype)

    def forward(self, input: ArrayLike) -> Value:
        """Apply the activation."""
        return functions.prelu(input, self.weight)


class Mish(Module):
    """Computes x tanh(softplus(x)) elementwise.

    Args:
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Value:
        """Apply the activation."""
        if self.inplace:
            reject_discarded_inplace_call()
        return functions.mish(input)


class GLU(Module):
    """Computes a sigmoid(b), where a and b are the halves of an axis.

    Args:
        dim: The axis to halve.
    """

    _repr_attributes = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: ArrayLike) -> Value:
        """Apply the activation."""
        return functions.glu(input, self.dim)


class GELU(Module):
    """Computes x Φ(x) elementwise, where Φ is the standard normal CDF.

    Args:
        approximate: "none" for the exact Φ, or "tanh" for its tanh approximation.

    Raises:
        ValueError: If `approximate` is neither.
    """

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
        self.approximate = approximate

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.gelu(x, self.approximate)


class Tanh(Module):
    """Computes the hyperbolic tangent elementwise, in (-1, 1)."""

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.tanh(x)


class Sigmoid(Module):
    """Computes 1 / (1 + exp(-x)) elementwise, in (0, 1)."""

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.sigmoid(x)


class Softplus(Module):
    """Computes log(1 + exp(beta * x)) / beta elementwise: a smooth ReLU.

    Args:
        beta: The sharpness of the transition.
        threshold: Where beta * x exceeds this, the output is x.
    """

    beta, threshold = 1.0, 20.0  # for pickles of release 0.1.0

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = float(beta), float(threshold)

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.softplus(x, self.beta, self.threshold)


class SiLU(Module):
    """Computes x * sigmoid(x) elementwise.

    Args:
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return functions.silu(x)


class ELU(Module):
    """Computes x where x > 0, and `alpha` * (exp(x) - 1) elsewhere.

    Args:
        alpha: The output tends to -alpha for large negative x.
        inplace: The input is never modified, so True raises if the result is discarded.
    """

    _repr_attributes = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = float(alpha)
        self.inplace = inplace

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        if self.inplace:
            reject_discarded_inplace_call()
        return functions.elu(x, self.alpha)


class Softmax(Module):
    """Computes exp(x), normalised to sum to 1 along an axis.

    Args:
        dim: The axis.
    """

    _repr_attributes = ("dim",)

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.softmax(x, self.dim)


class LogSoftmax(Module):
    """Computes the logarithm of the softmax along an axis.

    Args:
        dim: The axis.
    """

    _repr_attributes = ("dim",)

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: ArrayLike) -> Value:
        """Apply the activation.

        Args:
            x: The input, of any shape.

        Returns:
            The output, with the shape of `x`.
        """
        return functions.log_softmax(x, self.dim)


class Lambda(Module):
    """A function as a layer. `Sequential` wraps functions in this.

    Args:
        function: Maps the input Value to the output.
    """

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self.function = function

    def forward(self, x: ArrayLike) -> Value:
        return self.function(as_value(x))

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


type ActivationName = Literal[
    "relu", "leaky_relu", "gelu", "tanh", "sigmoid", "softplus", "identity"
]

ACTIVATIONS_BY_NAME: dict[str, type[Module]] = {
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "gelu": GELU,
    "tanh": Tanh,
    "sigmoid": Sigmoid,
    "softplus": Softplus,
    "identity": Identity,
}


def check_activation_name(name: object) -> None:
    """Raise ValueError unless `name` is a key of `ACTIVATIONS_BY_NAME`."""
    if name not in ACTIVATIONS_BY_NAME:
        raise ValueError(
            f"unknown activation {name!r}: pass a function, or one of "
            f"{', '.join(ACTIVATIONS_BY_NAME)}"
        )
