"""The Kullback-Leibler divergence, with one closed form for each pair of classes."""

import math
from collections.abc import Callable
from typing import Any

from tinygrad_ml.distributions.discrete import Bernoulli, Categorical
from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.distributions.independent import Independent
from tinygrad_ml.distributions.multivariate_normal import (
    MultivariateNormal,
    apply_to_vectors,
    compute_log_determinant,
    solve_lower,
)
from tinygrad_ml.distributions.normal import Normal
from tinygrad_ml.distributions.parameters import (
    broadcast_batch_shapes,
    broadcast_if_needed,
    returns_value,
)
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array

_DIVERGENCES: dict[tuple[type, type], Callable[[Any, Any], Any]] = {}


def register_kl[F: Callable[[Any, Any], Any]](type_p: type, type_q: type) -> Callable[[F], F]:
    """Give `kl_divergence` a formula for two classes and their subclasses.

    Args:
        type_p: The class of the first distribution.
        type_q: The class of the second.

    Returns:
        A decorator for a function of (p, q).
    """

    def store_formula(function: F) -> F:
        _DIVERGENCES[type_p, type_q] = function
        return function

    return store_formula


@returns_value
def kl_divergence(p: Distribution, q: Distribution) -> Array:
    """Compute KL(p ‖ q), the mean of log p(x) - log q(x) for x drawn from `p`.

    Args:
        p: A distribution.
        q: A distribution of the same class and event shape. The batch shapes broadcast.

    Returns:
        A Value of the broadcast batch shape. It is inf where `q` excludes an outcome of `p`.

    Raises:
        NotImplementedError: If no formula is registered for the two classes.
        ValueError: If the shapes do not match.

    >>> from tinygrad_ml.distributions import Normal, kl_divergence
    >>> kl_divergence(Normal(1, 1), Normal(0, 1)).item()
    0.5
    """
    pairs = [(type_p, type_q) for type_p in type(p).__mro__ for type_q in type(q).__mro__]
    formula = next((_DIVERGENCES[pair] for pair in pairs if pair in _DIVERGENCES), None)
    if formula is None:
        raise NotImplementedError(
            f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}. Add one "
            "with register_kl, or average p.log_prob(x) - q.log_prob(x) over x = p.rsample((n,))."
        )
    if p.event_shape != q.event_shape:
        raise ValueError(f"p and q have the event shapes {p.event_shape} and {q.event_shape}")
    shape = broadcast_batch_shapes(p=p.batch_shape, q=q.batch_shape)
    return broadcast_if_needed(formula(p, q), shape)


@register_kl(Normal, Normal)
def _compute_normal_kl(p: Normal, q: Normal) -> Array:
    ratio, distance = p._scale / q._scale, (p._loc - q._loc) / q._scale
    return 0.5 * (ratio * ratio + distance * distance - 1.0) - ops.log(ratio)


@register_kl(Bernoulli, Bernoulli)
@register_kl(Categorical, Categorical)
def _compute_discrete_kl(p: Bernoulli | Categorical, q: Bernoulli | Categorical) -> Array:
    log_p, log_q = p._compute_exact_log_probs(), q._compute_exact_log_probs()
    if log_p.shape[-1] != log_q.shape[-1]:
        raise ValueError(f"p has {log_p.shape[-1]} classes, but q has {log_q.shape[-1]}")
    is_possible, is_excluded = log_p != -math.inf, log_q == -math.inf
    log_p, log_q = ops.where(is_possible, log_p, 0.0), ops.where(is_excluded, 0.0, log_q)
    terms = ops.where(is_excluded, math.inf, ops.exp(log_p) * (log_p - log_q))
    return ops.sum(ops.where(is_possible, terms, 0.0), -1)


@register_kl(MultivariateNormal, MultivariateNormal)
def _compute_multivariate_normal_kl(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    p_factor, q_factor = p._factor.get_current(), q._factor.get_current()
    trace = ops.sum(ops.square(solve_lower(q_factor, p_factor)), (-2, -1))
    distances = apply_to_vectors(solve_lower, q_factor, p._loc - q._loc)
    log_ratio = compute_log_determinant(p_factor) - compute_log_determinant(q_factor)
    return 0.5 * (trace + ops.sum(ops.square(distances), -1) - p.event_shape[0]) - log_ratio


@register_kl(Independent, Independent)
def _compute_independent_kl(p: Independent, q: Independent) -> Array:
    return p._sum_event_axes(kl_divergence(p.base_dist, q.base_dist))
