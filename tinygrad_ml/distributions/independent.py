"""`Independent`, which turns batch axes into event axes."""

import operator
from typing import Any, Self

from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import ArrayLike, ShapeLike
from tinygrad_ml.engine.value import Value


class Independent(Distribution):
    """Treats the last batch axes of a distribution as one event, so `log_prob` sums over them.

    Args:
        base_distribution: The distribution of the elements.
        reinterpreted_batch_ndims: The number of its last batch axes that become event axes.
        validate_args: Unused: `base_distribution` validates as it was told to.

    Raises:
        ValueError: If `base_distribution` has fewer batch axes.

    >>> from tinygrad_ml.distributions import Independent, Normal
    >>> Independent(Normal([0, 0, 0], 1), 1)
    Independent(batch_shape=(), event_shape=(3,))
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        shape = base_distribution.batch_shape
        batch_ndim = len(shape) - operator.index(reinterpreted_batch_ndims)
        if not 0 <= batch_ndim <= len(shape):
            raise ValueError(
                f"reinterpreted_batch_ndims must be between 0 and {len(shape)} for the batch "
                f"shape {shape}, but is {reinterpreted_batch_ndims}"
            )
        event_shape = shape[batch_ndim:] + base_distribution.event_shape
        super().__init__(shape[:batch_ndim], event_shape, validate_args)
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample

    @property
    def mean(self) -> Value:
        return self.base_dist.mean

    @property
    def mode(self) -> Any:
        return self.base_dist.mode

    @property
    def variance(self) -> Value:
        return self.base_dist.variance

    def sample(self, sample_shape: ShapeLike = ()) -> Any:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Value:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: ArrayLike) -> Value:
        return self._sum_event_axes(self.base_dist.log_prob(value))

    def entropy(self) -> Value:
        return self._sum_event_axes(self.base_dist.entropy())

    def expand(self, batch_shape: ShapeLike) -> Self:
        expanded = super().expand(batch_shape)
        reinterpreted_shape = self._event_shape[: self.reinterpreted_batch_ndims]
        expanded.base_dist = self.base_dist.expand(expanded.batch_shape + reinterpreted_shape)
        return expanded

    def _sum_event_axes(self, x: Value) -> Value:
        return ops.sum(x, tuple(range(-self.reinterpreted_batch_ndims, 0)))
