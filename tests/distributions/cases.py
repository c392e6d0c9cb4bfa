"""Random parameters of each distribution, for these tests and for the comparison with PyTorch."""

import numpy as np

BATCH_SHAPES = [(), (3,), (1,), (2, 1), (2, 3), (1, 3)]
EVENT_SIZE = 3
PARAMETER_NAMES = [
    ("Normal", "loc", "scale"),
    ("Bernoulli", "probs"),
    ("Bernoulli", "logits"),
    ("Categorical", "probs"),
    ("Categorical", "logits"),
    ("MultivariateNormal", "loc", "covariance_matrix"),
    ("MultivariateNormal", "loc", "precision_matrix"),
    ("MultivariateNormal", "loc", "scale_tril"),
]


def draw_parameter(rng, class_name, name):
    shape = BATCH_SHAPES[rng.integers(len(BATCH_SHAPES))]
    if class_name in ("Categorical", "MultivariateNormal"):
        shape += (EVENT_SIZE,)
    if name in ("loc", "logits"):
        return np.asarray(2 * rng.normal(size=shape))
    if name in ("scale", "probs"):
        return np.asarray(rng.uniform(0.1, 0.9, shape))
    square_root = rng.normal(size=(*shape, EVENT_SIZE))
    matrix = square_root @ square_root.mT + np.eye(EVENT_SIZE)
    return np.linalg.cholesky(matrix) if name == "scale_tril" else matrix


def draw_parameters(rng, class_name, *names):
    return {name: draw_parameter(rng, class_name, name) for name in names}
