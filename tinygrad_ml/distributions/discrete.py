"""Distributions over a finite set, given by probabilities or by logits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.distributions.parameters import (
    DerivedParameter,
    broadcast_if_needed,
    convert_parameters,
    returns_value,
    select_parameter,
)
from tinygrad_ml.engine import ops, random
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.types import Array, ArrayLike, ShapeLike
from tinygrad_ml.engine.ops.arguments import get_detached_array
from tinygrad_ml.engine.value import Value


def _compute_clamped_log(probs: Array) -> Array:
    """Return log(probs), bounded below as in PyTorch, so that a saturated sigmoid stays finite."""
    return ops.log(ops.maximum(probs, float(np.finfo(probs.dtype).eps)))


def _compute_clamped_log_complement(probs: Array) -> Array:
    return ops.log1p(-ops.minimum(probs, 1.0 - float(np.finfo(probs.dtype).eps)))


class Bernoulli(Distribution):
    """The distribution of an outcome that is 0 or 1.

    Args:
        probs: The probability of 1, of any shape.
        logits: The log-odds of 1, instead of `probs`. They may be infinite.
        validate_args: Whether invalid parameters and outcomes raise. With False, `log_prob`
            accepts values between 0 and 1.

    Raises:
        ValueError: Unless exactly one of `probs` and `logits` is given, or if it is out of range.

    >>> from tinygrad_ml.distributions import Bernoulli
    >>> Bernoulli(logits=[-1000.0, 1000.0]).log_prob(1).tolist()
    [-1000.0, -0.0]
    """

    def __init__(
        self,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, parameter = select_parameter(probs=probs, logits=logits)
        (self._parameter,), self._has_logits = convert_parameters(parameter), name == "logits"
        super().__init__(self._parameter.shape, (), validate_args)
        if self._has_logits:
            self._validate_real(name, self._parameter)
        else:
            is_valid = (self._parameter >= 0) & (self._parameter <= 1)
            self._validate(name, self._parameter, is_valid, "between 0 and 1")

    @property
    @returns_value
    def probs(self) -> Array:
        """The probability of 1, of shape `batch_shape`."""
        probs = ops.sigmoid(self._parameter) if self._has_logits else self._parameter
        return broadcast_if_needed(probs, self._batch_shape)

    @property
    @returns_value
    def logits(self) -> Array:
        """The log-odds of 1, of shape `batch_shape`."""
        x = self._parameter
        if not self._has_logits:
            x = _compute_clamped_log(x) - _compute_clamped_log_complement(x)
        return broadcast_if_needed(x, self._batch_shape)

    mean = probs

    @property
    def mode(self) -> Value:
        logits = self.logits.detach()
        return ops.where(logits == 0, math.nan, p.step(logits))

    @property
    def variance(self) -> Value:
        complement = ops.sigmoid(-self.logits) if self._has_logits else 1.0 - self.probs
        return self.probs * complement

    @returns_value
    def sample(self, sample_shape: ShapeLike = ()) -> Array:
        # A float32 uniform would be 0, and so below any positive probability, once in 2**24 draws.
        uniforms = random.uniform(self._extended_shape(sample_shape), FLOAT64)
        return p.cast(uniforms < get_detached_array(self.probs), self._parameter.dtype)

    @returns_value
    def log_prob(self, value: ArrayLike) -> Array:
        outcomes, shape = self._convert_outcomes(value)
        self._validate("value", outcomes, (outcomes == 0) | (outcomes == 1), "0 or 1")
        if outcomes.dtype.kind != "f":
            outcomes = p.cast(outcomes, self._parameter.dtype)
        return broadcast_if_needed(-self._compute_cross_entropy(outcomes, 1.0 - outcomes), shape)

    @returns_value
    def entropy(self) -> Array:
        x = self._parameter
        weights = (ops.sigmoid(x), ops.sigmoid(-x)) if self._has_logits else (x, 1.0 - x)
        return broadcast_if_needed(self._compute_cross_entropy(*weights), self._batch_shape)

    def _compute_cross_entropy(self, one_weight: Array, zero_weight: Array) -> Array:
        """Return -(one_weight * log P(1) + zero_weight * log P(0)), for weights that sum to 1."""
        x = self._parameter
        if not self._has_logits:
            log_one, log_zero = _compute_clamped_log(x), _compute_clamped_log_complement(x)
            return -(one_weight * log_one + zero_weight * log_zero)
        magnitude = p.where(x < 0, -x, x)  # `abs` would have the wrong derivative at 0
        unlikely_weight = p.where(x < 0, one_weight, zero_weight)
        return ops.log1p(ops.exp(-magnitude)) + p.chain(unlikely_weight, magnitude)

    def _compute_exact_log_probs(self) -> Array:
        """Return the unclamped log P(0) and log P(1), along a new last axis."""
        x = self._parameter
        if self._has_logits:
            return -ops.softplus(ops.stack([x, -x], -1))
        return ops.stack([ops.log1p(-x), ops.log(x)], -1)


def _normalize_weights(weights: Array) -> Array:
    return weights / ops.sum(weights, -1, keepdims=True)


class Categorical(Distribution):
    """The distribution of a class index from 0 to n - 1.

    Args:
        probs: Non-negative weights of shape (..., n). They are divided by their sum.
        logits: Unnormalised log-probabilities, instead of `probs`. -inf excludes a class.
        validate_args: Whether invalid parameters and outcomes raise.

    Raises:
        ValueError: Unless exactly one of `probs` and `logits` is given, or if it has no class
            axis, is out of range, or excludes every class.

    >>> from tinygrad_ml.distributions import Categorical
    >>> Categorical([0, 0, 5]).sample((2,))
    array([2, 2])
    """

    def __init__(
        self,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, parameter = select_parameter(probs=probs, logits=logits)
        (x,), self._has_logits = convert_parameters(parameter), name == "logits"
        if not (x.shape and x.shape[-1]):
            raise ValueError(f"{name} needs a last axis of classes, but has shape {x.shape}")
        super().__init__(x.shape[:-1], (), validate_args)
        self._class_count = x.shape[-1]
        if self._validate_args:
            self._validate_parameter(get_detached_array(x))
        normalize: Any = ops.log_softmax if self._has_logits else _normalize_weights
        self._normalized = DerivedParameter(normalize, x)

    def _validate_parameter(self, x: Array) -> None:
        if self._has_logits:
            largest = ops.max(x, -1)
            self._validate("the largest of logits", largest, ops.isfinite(largest), "finite")
        else:
            self._validate("probs", x, (x >= 0) & (x < math.inf), "finite and not negative")
            total = ops.sum(x, -1)
            is_valid = (total > 0) & (total < math.inf)
            self._validate("the sum of probs", total, is_valid, "positive and finite")

    @property
    @returns_value
    def probs(self) -> Array:
        """The probabilities, of shape batch_shape + (n,)."""
        x = self._normalized.get_current()
        return self._broadcast_classes(ops.exp(x) if self._has_logits else x)

    @property
    @returns_value
    def logits(self) -> Array:
        """The normalised log-probabilities, of shape batch_shape + (n,)."""
        return self._broadcast_classes(self._compute_log_probs())

    @property
    @returns_value
    def mean(self) -> Array:
        """NaN, because classes have no numerical order."""
        return np.full(self._batch_shape, math.nan, self.probs.dtype)

    variance = mean

    @property
    def mode(self) -> NDArray[np.int64]:
        return ops.argmax(self.probs, -1)

    def sample(self, sample_shape: ShapeLike = ()) -> Any:
        shape = self._extended_shape(sample_shape)
        if not math.prod(shape):
            return np.zeros(shape, np.int64)
        sample_count = math.prod(shape) // math.prod(self._batch_shape)
        indices = random.multinomial(self.probs, sample_count, replacement=True)
        return ops.reshape(ops.moveaxis(indices, -1, 0), shape)

    @returns_value
    def log_prob(self, value: ArrayLike) -> Array:
        outcomes, shape = self._convert_outcomes(value)
        data = get_detached_array(outcomes)
        indices = ops.astype(data, np.int64)
        is_valid = (indices == data) & (indices >= 0) & (indices < self._class_count)
        message = f"Categorical: value must be an integer below {self._class_count}, but got {{}}"
        p.check(data, is_valid, ValueError, message)  # also without validation: -1 would wrap
        log_probs = self._compute_log_probs()
        key = (*np.indices(log_probs.shape[:-1], sparse=True), indices)
        return broadcast_if_needed(ops.index(log_probs, key), shape)

    @returns_value
    def entropy(self) -> Array:
        x = self._normalized.get_current()
        probs, log_probs = (ops.exp(x), x) if self._has_logits else (x, _compute_clamped_log(x))
        terms = probs * p.where(log_probs == -math.inf, 0.0, log_probs)
        return broadcast_if_needed(-ops.sum(terms, -1), self._batch_shape)

    def _compute_log_probs(self) -> Array:
        x = self._normalized.get_current()
        return x if self._has_logits else _compute_clamped_log(x)

    def _compute_exact_log_probs(self) -> Array:
        x = self._normalized.get_current()
        return x if self._has_logits else ops.log(x)

    def _broadcast_classes(self, x: Array) -> Array:
        return broadcast_if_needed(x, (*self._batch_shape, self._class_count))
