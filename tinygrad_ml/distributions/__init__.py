"""Probability distributions with PyTorch's interface, composed from the engine's operations."""

from tinygrad_ml.distributions.discrete import Bernoulli, Categorical
from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.distributions.divergences import kl_divergence, register_kl
from tinygrad_ml.distributions.independent import Independent
from tinygrad_ml.distributions.multivariate_normal import MultivariateNormal
from tinygrad_ml.distributions.normal import Normal

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "kl_divergence",
    "register_kl",
]
