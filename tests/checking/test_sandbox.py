"""A check has no side effects."""

import random

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.random import get_state


def take_snapshot(model):
    arrays = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    contents = [(np.asarray(array).dtype, np.asarray(array).tobytes()) for array in arrays]
    return (
        contents,
        get_state(),
        np.random.get_state()[1].tobytes(),
        random.getstate(),
        mode.use_fast_path,
    )


@pytest.fixture
def model():
    tg.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    model(tg.randn(5, 3)).sum().backward()
    return model


def test_weights_gradients_buffers_and_random_states_are_kept(model):
    x, before = np.arange(15.0).reshape(5, 3) ** 0.5, take_snapshot(model)

    def compute_loss():
        return (model(x + np.random.rand(5, 3)) ** 2).mean() * random.random()

    assert tg.gradcheck(compute_loss, wrt=model.parameters()[:2], order=2)
    assert take_snapshot(model) == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("successful_call_count", [0, 5])
def test_state_is_restored_after_exception(model, error, successful_call_count):
    calls, before = [], take_snapshot(model)

    def compute_loss():
        result = model(tg.randn(5, 3)).sum()
        calls.append(None)
        if len(calls) > successful_call_count:
            raise error
        return result

    with pytest.raises(error):
        tg.gradcheck(compute_loss, wrt=model.parameters())
    assert take_snapshot(model) == before


def test_training_step_is_rolled_back(model):
    optimizer, before = optim.Adam(model.parameters(), lr=0.1), take_snapshot(model)

    def run_step():
        optimizer.zero_grad()
        loss = (model(tg.randn(5, 3)) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    assert tg.gradcheck(run_step, wrt=model.parameters())
    assert take_snapshot(model) == before


def test_in_place_writes_are_rolled_back_and_data_keeps_its_identity():
    w, count = Value([1.0, 2.0]), Value([0.0], requires_grad=False)
    data_reference = w.data

    def f():
        count.data[0] += 1
        w.grad[0] = 5
        return w * count

    assert tg.gradcheck(f, wrt=w)
    assert (count.data.tolist(), w.grad.tolist()) == ([0], [0, 0])
    assert w.data is data_reference


def test_gradcheck_works_under_no_grad():
    with tg.no_grad():
        assert tg.gradcheck(tg.exp, 1.0)
        assert not mode.recording


def test_randomness_that_cannot_be_replayed_raises():
    generator = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two different results"):
        tg.gradcheck(lambda x: x * generator.random(), 1.0)
