"""What callbacks see and set: gradients and the first learning rate."""

import numpy as np
import pytest

from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.training import epochs


@parametrize_jit
@pytest.mark.parametrize("row_count", [10, 48, 50])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("limit", [0, 10**6], ids=["large_model", "small_model"])
def test_callback_reads_the_last_batchs_gradients(row_count, is_weighted, limit, jit, monkeypatch):
    monkeypatch.setattr(epochs, "_MAX_STORED_GRADIENT_ELEMENTS", limit)
    (x, y), reference, expected = make_blobs(row_count), make_network(), []
    optimizer = optim.SGD(reference[2].parameters(), 0.1)
    for _ in range(3):
        for start in range(0, row_count, 16):
            reference.zero_grad()
            nn.cross_entropy(reference(x[start : start + 16]), y[start : start + 16]).backward()
            optimizer.step()
        expected += [parameter.grad.copy() for parameter in reference.parameters()]

    model, actual = make_network(), []
    history = train(
        model,
        x.astype(">f8") if is_weighted else x,
        y,
        optimizer=optim.SGD(model[2].parameters(), 0.1),
        shuffle=False,
        validation=(x, y),
        sample_weight=np.ones(row_count) if is_weighted else None,
        callbacks=[lambda _: actual.extend(parameter.grad for parameter in model.parameters())],
        jit=jit,
    )
    assert history.compiled is jit
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, atol=1e-12)
    assert_same_state(model, reference, 1e-12)
    assert not any(parameter.grad.any() for parameter in model.parameters())


class WarmUp(optim.Schedule):
    def get_initial_lr(self, lr):
        return lr / 4

    def next_lr(self, lr, count):
        return lr * (count + 1) / count


class InverseTime(optim.Schedule):
    def next_lr(self, lr, count):
        return lr * count / (count + 1)


@parametrize_jit
@pytest.mark.parametrize(
    "schedule, expected_rates", [(WarmUp, [0.25, 0.5, 0.75]), (InverseTime, [1, 1 / 2, 1 / 3])]
)
def test_schedule_sets_the_rate_of_each_epoch(schedule, expected_rates, jit):
    model, weights = nn.Linear(1, 1, bias=False, dtype=np.float64), [0.0]
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    callbacks = [schedule(optimizer), lambda _: weights.append(model.weight.item())]
    options = {"optimizer": optimizer, "callbacks": callbacks, "jit": jit}
    train(model, [[1.0]], [[0.0]], loss=lambda outputs, y: -outputs.sum(), **options)
    assert np.diff(weights) == pytest.approx(expected_rates)
