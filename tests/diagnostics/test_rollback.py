"""`diagnose` has no side effects."""

import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn, optim
from tinygrad_ml.engine.random import get_state


class StatefulLayer(nn.Module):
    def __init__(self):
        self.rng, self.call_count = np.random.default_rng(0), 0
        self.sizes, self.total = [], np.zeros(1)

    def forward(self, x):
        self.call_count += 1
        self.sizes.append(len(x))
        self.total += 1
        return x + 0.01 * (self.rng.random() + np.random.rand() + random.random())


class CountingSGD(optim.SGD):
    step_count = 0

    def step(self):
        self.step_count += 1
        super().step()


def make_model(*layers):
    tg.seed(0)
    first_layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*first_layers, *layers, nn.Linear(8, 1))


X = np.random.default_rng(0).normal(size=(64, 3))


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("optimizer_class", [optim.Adam, CountingSGD])
def test_all_state_is_unchanged(optimizer_class, is_interrupted):
    model = make_model(StatefulLayer())
    optimizer = optimizer_class(model.parameters(), lr=50.0)
    model(X).sum().backward()
    model[3].eval()
    call_indices = iter(range(1000))

    def compute_loss(prediction, y):
        if is_interrupted and next(call_indices) == 10:
            raise KeyboardInterrupt
        return nn.mse_loss(prediction, y)

    def take_snapshot():
        states = get_state(), np.random.get_state(), random.getstate()
        return pickle.dumps((model, optimizer, states, X))

    before = take_snapshot()
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        assert not tg.diagnose(model, X, X[:, 0], loss=compute_loss, optimizer=optimizer)
    assert take_snapshot() == before


def test_compiled_training_is_unaffected_by_diagnosing_in_a_callback():
    def train(diagnoses):
        model = make_model()
        options = {"loss": nn.mse_loss, "optimizer": optim.Adam(model.parameters(), lr=0.01)}

        def callback(history):
            if diagnoses:
                tg.diagnose(model, X, X[:, 0], **options)

        tg.fit(model, X, X[:, 0], epochs=3, callbacks=callback, **options)
        return model.state_dict()

    np.testing.assert_equal(train(diagnoses=True), train(diagnoses=False))
