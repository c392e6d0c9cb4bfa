from functools import partial

import numpy as np
import pytest
from scipy import stats

import tinygrad_ml as tg
from tinygrad_ml import Value, nn
from tinygrad_ml.nn import init

FAN_IN, FAN_OUT = 20 * 9, 60 * 9


def make_symmetric_uniform(bound):
    return stats.uniform(-bound, 2 * bound)


@pytest.mark.parametrize(
    ("initialize", "distribution"),
    [
        (lambda weight: weight, make_symmetric_uniform(FAN_IN**-0.5)),
        (partial(init.uniform_, a=2, b=5), stats.uniform(2, 3)),
        (partial(init.normal_, mean=2, std=5), stats.norm(2, 5)),
        (init.xavier_uniform_, make_symmetric_uniform((6 / (FAN_IN + FAN_OUT)) ** 0.5)),
        (partial(init.xavier_normal_, gain=3), stats.norm(0, 3 * (2 / (FAN_IN + FAN_OUT)) ** 0.5)),
        (partial(init.kaiming_uniform_, a=5**0.5), make_symmetric_uniform(FAN_IN**-0.5)),
        (partial(init.kaiming_normal_, mode="fan_out"), stats.norm(0, (2 / FAN_OUT) ** 0.5)),
        (partial(init.kaiming_normal_, nonlinearity="tanh"), stats.norm(0, 5 / 3 / FAN_IN**0.5)),
    ],
)
def test_weights_follow_their_distribution(initialize, distribution):
    tg.seed(0)
    weight = nn.Conv2d(20, 60, 3).weight
    assert initialize(weight) is weight and weight.dtype == np.float32
    assert stats.kstest(weight.data.ravel(), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3)])
def test_orthogonal_singular_values_equal_gain(shape):
    matrix = init.orthogonal_(Value(np.zeros(shape)), 2).data.reshape(shape[0], -1)
    assert np.linalg.svd(matrix, compute_uv=False) == pytest.approx(2)


def test_a_seed_gives_the_same_weights_in_either_dtype():
    weights = []
    for dtype in (np.float32, np.float64):
        tg.seed(1)
        weights.append(nn.Linear(3, 2, dtype=dtype).weight.data)
    assert (weights[0] == np.float32(weights[1])).all()


def test_invalid_arguments_raise():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="For a bias"):
        init.xavier_normal_(layer.bias)
    with pytest.raises(ValueError, match="unknown nonlinearity 'swish'"):
        init.kaiming_normal_(layer.weight, nonlinearity="swish")
    with pytest.raises(TypeError, match="layer.weight"):
        init.normal_(layer.weight.data)
