"""`inplace=True` gives the usual result, and raises where PyTorch would rely on its side effect."""

from functools import partial

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.nn import functional

X = np.linspace(-1, 1, 16).reshape(2, 2, 2, 2)
FUNCTION_NAMES = ("relu", "leaky_relu", "elu", "silu", "dropout", "dropout2d")
LAYER_CLASSES = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Dropout, nn.Dropout2d)


@pytest.mark.parametrize(
    "layer",
    [partial(getattr(functional, name), inplace=True) for name in FUNCTION_NAMES]
    + [layer_class(inplace=True) for layer_class in LAYER_CLASSES],
)
def test_discarded_result_raises(layer):
    assert layer(X).shape == X.shape
    with pytest.raises(TypeError, match="Use its result"):
        layer(X)


@pytest.mark.filterwarnings("error")
def test_model_with_inplace_layer_runs_as_statement_and_compiles():
    model = nn.Sequential(nn.ReLU(inplace=True))
    model(X)
    assert np.array_equal(tg.jit(model)(X).numpy(), np.maximum(X, 0))
