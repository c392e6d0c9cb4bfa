"""Small data sets and models shared by the training tests."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn

parametrize_jit = pytest.mark.parametrize("jit", [False, True], ids=["eager", "compiled"])


def make_blobs(row_count=50):
    """Return three classes with four features. Batches of 16 leave a smaller last batch."""
    labels = np.arange(row_count) % 3
    return np.random.default_rng(0).normal(size=(row_count, 4)) + 2 * np.eye(3, 4)[labels], labels


def make_network(seed=0, **options):
    tg.seed(seed)
    return nn.MLP(4, [8, 3], **({"dtype": np.float64} | options))


def train(model, *data, **options):
    defaults = {"loss": nn.cross_entropy, "epochs": 3, "batch_size": 16, "jit": False}
    return tg.fit(model, *(data or make_blobs()), **(defaults | options))


def compute_accuracy(outputs, labels):
    return (outputs.argmax(axis=1) == labels).mean()


def assert_same_state(actual, expected, tolerance=0.0):
    actual, expected = (x if type(x) is dict else x.state_dict() for x in (actual, expected))
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, False, name)
