"""After enough eager steps an optimiser runs compiled code, and nothing else changes."""

import copy
import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook
from tinygrad_ml.optim import fusion

pytestmark = pytest.mark.filterwarnings("error")
OPTIMIZERS = {
    "sgd": optim.SGD,
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": partial(optim.Adam, weight_decay=0.01),
    "adamw": optim.AdamW,
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, lr_decay=0.1),
    "adadelta": optim.Adadelta,
}


@pytest.fixture
def compilations():
    graphs = []
    with compilation_hook.set(lambda graph, *_: graphs.append(graph)):
        yield graphs


def set_threshold(monkeypatch, step_count):
    monkeypatch.setattr(fusion, "_compute_break_even_step_count", lambda _: step_count)


def train(make_optimizer, on_step=lambda optimizer, index: None):
    """Return the bits of the weights and of the state after 20 steps."""
    tg.seed(0)
    model, scale, shift = nn.MLP(33, [300, 3]), Value(1.5), Value(np.ones(3))
    optimizer = make_optimizer([*model.parameters(), scale, shift], lr=0.01)
    x = np.random.default_rng(0).standard_normal((7, 33), np.float32)
    for index in range(20):
        optimizer.zero_grad()
        ((model(x) * scale + shift) ** 2).mean().backward()
        on_step(optimizer, index)
        optimizer.step()
    arrays = [*optimizer.state_dict().values(), *(param.numpy() for param in optimizer.params)]
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_step_gives_the_same_bits(name, monkeypatch, compilations):
    expected = train(OPTIMIZERS[name])
    assert not compilations
    set_threshold(monkeypatch, 3)
    assert train(OPTIMIZERS[name]) == expected
    assert len(compilations) == 1


def test_a_fused_step_follows_every_change(monkeypatch, compilations):
    def change_state(optimizer, index):
        weight, bias, *_ = optimizer.params
        optimizer.lr *= 0.9
        match index:
            case 4:
                weight.data[0] = 0.5
            case 5:
                bias.grad = None
            case 6:
                optimizer.load_state_dict(optimizer.state_dict() | {"eps": np.array(0.1)})
            case 12 | 13:
                bias.requires_grad = index == 13
            case 15:
                weight.grad *= 3

    expected = train(optim.Adam, change_state)
    set_threshold(monkeypatch, 3)
    assert train(optim.Adam, change_state) == expected
    assert len(compilations) >= 2


def test_state_that_keeps_changing_is_compiled_ever_more_rarely(monkeypatch, compilations):
    set_threshold(monkeypatch, 2)
    weight = Value([1.0])
    optimizer, weight.grad = optim.SGD([weight]), [1.0]
    for index in range(200):
        optimizer.weight_decay = index / 1000
        optimizer.step()
    assert len(compilations) <= 10


def test_a_fused_optimizer_is_copied_and_freed_like_any_other(monkeypatch, compilations):
    set_threshold(monkeypatch, 1)
    weight = Value([1.0])
    optimizer, weight.grad = optim.SGD([weight], lr=0.25), [1.0]
    optimizer.step()
    held = weight.data
    optimizer.step()
    assert len(compilations) == 1 and (held, weight.data) == (0.75, 0.5)
    for duplicate in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert duplicate.state_dict().keys() == optim.SGD([weight]).state_dict().keys()
        duplicate.step()
        assert (duplicate.params[0].data, weight.data) == (0.25, 0.5)
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()


def test_eager_steps_do_not_invalidate_a_compiled_training_step(monkeypatch, compilations):
    set_threshold(monkeypatch, 2)
    weight = Value([8.0])
    optimizer = optim.SGD([weight], lr=0.25)

    def step():
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()

    compiled = tg.jit(step)
    for run in (compiled, step, step, step, compiled, step):
        run()
    assert weight.data == 0.125 and len(compilations) == 2
