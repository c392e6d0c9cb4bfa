"""The univariate normal distribution."""

import math

from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.distributions.parameters import (
    broadcast_batch_shapes,
    broadcast_if_needed,
    convert_parameters,
    returns_value,
)
from tinygrad_ml.engine import ops, random
from tinygrad_ml.engine.core.types import Array, ArrayLike, ShapeLike
from tinygrad_ml.engine.value import Value

LOG_SQRT_TWO_PI = 0.5 * math.log(2.0 * math.pi)


class Normal(Distribution):
    """The normal distribution.

    Args:
        loc: The mean, of any shape.
        scale: The standard deviation, broadcastable with `loc`.
        validate_args: Whether invalid parameters and outcomes raise.

    Raises:
        ValueError: If `loc` is NaN, `scale` is not positive, or their shapes do not broadcast.

    >>> from tinygrad_ml.distributions import Normal
    >>> f"{Normal(0, 1).log_prob(0):.3f}"
    '-0.919'
    """

    has_rsample = True

    def __init__(self, loc: ArrayLike, scale: ArrayLike, validate_args: bool | None = None) -> None:
        self._loc, self._scale = convert_parameters(loc, scale)
        batch_shape = broadcast_batch_shapes(loc=self._loc.shape, scale=self._scale.shape)
        super().__init__(batch_shape, (), validate_args)
        self._validate_real("loc", self._loc)
        self._validate("scale", self._scale, self._scale > 0, "positive")

    @property
    @returns_value
    def loc(self) -> Array:
        """The mean, of shape `batch_shape`."""
        return broadcast_if_needed(self._loc, self._batch_shape)

    @property
    @returns_value
    def scale(self) -> Array:
        """The standard deviation, of shape `batch_shape`."""
        return broadcast_if_needed(self._scale, self._batch_shape)

    mean = mode = loc
    stddev = scale

    @property
    def variance(self) -> Value:
        return ops.square(self.scale)

    @returns_value
    def rsample(self, sample_shape: ShapeLike = ()) -> Array:
        noise = random.randn(self._extended_shape(sample_shape), dtype=self._loc.dtype)
        return self._loc + self._scale * noise

    @returns_value
    def log_prob(self, value: ArrayLike) -> Array:
        standardized = self._standardize(value)
        return -0.5 * standardized * standardized - (ops.log(self._scale) + LOG_SQRT_TWO_PI)

    @returns_value
    def entropy(self) -> Array:
        entropies = ops.log(self._scale) + (0.5 + LOG_SQRT_TWO_PI)
        return broadcast_if_needed(entropies, self._batch_shape)

    @returns_value
    def cdf(self, value: ArrayLike) -> Array:
        """Evaluate the cumulative distribution function.

        Args:
            value: Outcomes, broadcastable with `batch_shape`.

        Returns:
            A Value of the broadcast shape.
        """
        return ops.ndtr(self._standardize(value))

    @returns_value
    def icdf(self, value: ArrayLike) -> Array:
        """Evaluate the inverse of `cdf`.

        Args:
            value: Probabilities, broadcastable with `batch_shape`.

        Returns:
            A Value of the broadcast shape.
        """
        probabilities, shape = self._convert_outcomes(value)
        return broadcast_if_needed(self._loc + self._scale * ops.ndtri(probabilities), shape)

    def _standardize(self, value: ArrayLike) -> Array:
        outcomes, shape = self._convert_outcomes(value)
        self._validate_real("value", outcomes)
        return broadcast_if_needed((outcomes - self._loc) / self._scale, shape)
