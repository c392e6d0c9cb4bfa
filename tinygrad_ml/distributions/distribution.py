"""`Distribution`: shapes, validation, and the methods that follow from the others."""

import copy
from typing import Any, Self

import numpy as np

from tinygrad_ml.distributions.parameters import broadcast_batch_shapes
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import no_grad
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape, ShapeLike
from tinygrad_ml.engine.ops.arguments import as_array, get_detached_array
from tinygrad_ml.engine.state.substitution import ValueReferrer
from tinygrad_ml.engine.value import Value
from tinygrad_ml.pickling import StablePickle


class Distribution(StablePickle, ValueReferrer):
    """The base class: a batch of independent distributions over arrays of one shape.

    Args:
        batch_shape: The shape of the batch.
        event_shape: The shape of one outcome.
        validate_args: Whether invalid parameters and outcomes raise ValueError. None means True,
            unless `set_default_validate_args` has changed the default.
    """

    has_rsample = False
    _validate_args = True

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = tuple(batch_shape), tuple(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Set what `validate_args=None` means, for all distributions.

        Args:
            value: Whether to validate.

        Raises:
            ValueError: If `value` is not a bool.
        """
        if value not in (True, False):
            raise ValueError(f"value must be True or False, not {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, which the parameters broadcast to."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one outcome."""
        return self._event_shape

    @property
    def mean(self) -> Value:
        """The mean, of shape batch_shape + event_shape."""
        raise self._make_undefined_error("mean")

    @property
    def mode(self) -> Any:
        """The most probable outcome, of shape batch_shape + event_shape."""
        raise self._make_undefined_error("mode")

    @property
    def variance(self) -> Value:
        """The variance of each element, of shape batch_shape + event_shape."""
        raise self._make_undefined_error("variance")

    @property
    def stddev(self) -> Value:
        """The square root of `variance`."""
        return ops.sqrt(self.variance)

    def sample(self, sample_shape: ShapeLike = ()) -> Any:
        """Draw samples, through which no gradient passes.

        Args:
            sample_shape: The shape of the independent draws from each distribution.

        Returns:
            A constant Value of shape sample_shape + batch_shape + event_shape. Class indices are
            an int64 NumPy array.
        """
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Value:
        """Draw reparameterised samples, which are differentiable in the parameters.

        Args:
            sample_shape: The shape of the independent draws from each distribution.

        Returns:
            A Value of shape sample_shape + batch_shape + event_shape.

        Raises:
            NotImplementedError: If `has_rsample` is False.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no differentiable samples. Call sample(), and "
            "differentiate log_prob(sample) * reward."
        )

    def log_prob(self, value: ArrayLike) -> Value:
        """Evaluate the logarithm of the probability density or mass.

        Args:
            value: Outcomes of shape (..., *event_shape), whose leading axes broadcast with
                `batch_shape`.

        Returns:
            A Value of the broadcast leading shape.

        Raises:
            ValueError: If `value` has another shape, or is outside the support.
        """
        raise self._make_undefined_error("log_prob")

    def entropy(self) -> Value:
        """Compute the entropy, in nats.

        Returns:
            A Value of shape `batch_shape`.

        Raises:
            NotImplementedError: If a subclass does not define it.
        """
        raise self._make_undefined_error("entropy")

    def perplexity(self) -> Value:
        """Compute exp(entropy).

        Returns:
            A Value of shape `batch_shape`.
        """
        return ops.exp(self.entropy())

    def expand(self, batch_shape: ShapeLike) -> Self:
        """Broadcast the batch.

        Args:
            batch_shape: The new batch shape.

        Returns:
            A distribution that shares this one's parameters.

        Raises:
            ValueError: If the current batch shape does not broadcast to `batch_shape`.
        """
        shape = np.broadcast_shapes(batch_shape)
        if broadcast_batch_shapes(self=self._batch_shape, expand=shape) != shape:
            raise ValueError(f"cannot expand the batch shape {self._batch_shape} to {shape}")
        expanded = copy.copy(self)
        expanded._batch_shape = shape
        return expanded

    def _extended_shape(self, sample_shape: ShapeLike = ()) -> Shape:
        """Return the shape of a sample. PyTorch's subclasses use this name."""
        return np.broadcast_shapes(sample_shape) + self._batch_shape + self._event_shape

    def _validate(self, name: str, x: Array, is_valid: Any, requirement: str) -> None:
        """Raise ValueError unless `is_valid`, of the shape of `x`. Compiled code checks too."""
        if self._validate_args:
            message = f"{type(self).__name__}: {name} must be {requirement}, but got {{}}"
            p.check(get_detached_array(x), is_valid, ValueError, message)

    def _validate_real(self, name: str, x: Array) -> None:
        self._validate(name, x, ~ops.isnan(x), "a real number")

    def _convert_outcomes(self, value: ArrayLike) -> tuple[Array, Shape]:
        """Return `value` as an operand, and the shape of its log-probabilities."""
        outcomes = as_array(value)
        batch_ndim = max(outcomes.ndim - len(self._event_shape), 0)
        if outcomes.shape[batch_ndim:] != self._event_shape:
            raise ValueError(
                f"the shape of value, {outcomes.shape}, must end in the event shape "
                f"{self._event_shape} of {type(self).__name__}"
            )
        shapes = {"value": outcomes.shape[:batch_ndim], type(self).__name__: self._batch_shape}
        return outcomes, broadcast_batch_shapes(**shapes)

    def _make_undefined_error(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {name}")

    def __repr__(self) -> str:
        shapes = f"batch_shape={self._batch_shape}, event_shape={self._event_shape}"
        return f"{type(self).__name__}({shapes})"
