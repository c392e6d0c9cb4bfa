"""scikit-learn's penalty, batch sizes and optimisers, in the form that `fit` takes."""

import math
from collections.abc import Callable

import numpy as np

from tinygrad_ml import nn, optim
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.value import Value
from tinygrad_ml.estimators._parameters import NetworkParameters

type Arrays = tuple[np.ndarray, ...]


def get_linear_layers(network: nn.MLP) -> list[nn.Linear]:
    return [layer for layer in network if isinstance(layer, nn.Linear)]


def add_l2_penalty(
    row_losses: Callable[[Value, Array], Value], network: nn.MLP, alpha: float
) -> Callable[[Value, Array], Value]:
    """Add alpha / 2 times the sum of the squared weights to each batch's total loss."""
    weights = [layer.weight for layer in get_linear_layers(network)]
    # As a Value it is an input of the compiled code, so a search over alpha compiles once.
    half_alpha = Value(alpha / 2, dtype=weights[0].dtype, requires_grad=False)

    def loss(outputs: Value, targets: Array) -> Value:
        squares = sum((weight * weight).sum() for weight in weights)
        return row_losses(outputs, targets) + half_alpha / len(outputs) * squares

    return loss


def pad_to_equal_batches(arrays: Arrays, max_batch_size: int) -> tuple[int, Arrays]:
    """Return the size of the fewest equal batches, and `arrays` padded to fill them.

    A smaller last batch would be compiled separately, and again for a fold with one more row. So
    rows of weight 0 are appended to (x, y) or (x, y, weights).
    """
    x, y, *weights = arrays
    batch_count = math.ceil(len(x) / max_batch_size)
    batch_size = math.ceil(len(x) / batch_count)
    if batch_count == 1:
        return batch_size, arrays
    padding_count = batch_count * batch_size - len(x)
    x, y = (np.concatenate([array, array[:padding_count]]) for array in (x, y))
    return batch_size, (
        x,
        y,
        np.pad(weights[0] if weights else np.ones(len(x) - padding_count), (0, padding_count)),
    )


def create_optimizer(estimator: NetworkParameters) -> optim.Optimizer:
    parameters, learning_rate = estimator.network_.parameters(), estimator.learning_rate_init
    if estimator.solver == "adam":
        return optim.Adam(
            parameters, learning_rate, (estimator.beta_1, estimator.beta_2), estimator.epsilon
        )
    nesterov = bool(estimator.nesterovs_momentum and estimator.momentum)
    return optim.SGD(parameters, learning_rate, estimator.momentum, nesterov=nesterov)
