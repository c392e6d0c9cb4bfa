"""Train and eval mode in `fit` and `predict`: frozen layers, and threads."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn


def make_model():
    tg.seed(0)
    backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    return nn.Sequential(backbone, nn.BatchNorm1d(6), nn.Linear(6, 3))


def find_updated_norms(model, **options):
    """Train, and return for each of the two BatchNorm layers whether its statistics moved."""
    norms = model[0][1], model[1]
    before = [norm.running_mean.numpy() for norm in norms]
    history = train(model, **options)
    assert history.compiled is options.get("jit", False)
    assert not any(module.training for module in model.modules())
    return [(norm.running_mean.data != old).any() for norm, old in zip(norms, before, strict=True)]


@parametrize_jit
@pytest.mark.parametrize("is_pretrained", [False, True])
@pytest.mark.parametrize(
    "switch_modes, expected",
    [
        (lambda model: None, [True, True]),
        (lambda model: model.eval(), [True, True]),
        (lambda model: model.apply(nn.Module.eval), [True, True]),
        (lambda model: model[1].eval(), [True, False]),
        (lambda model: setattr(model[1], "training", False), [True, False]),
        (lambda model: model[0].eval(), [False, True]),
        (lambda model: (model[0].eval(), model.eval()), [False, True]),
        (lambda model: (model[0].eval(), model.train()), [True, True]),
        (lambda model: (model[0].eval(), model[0][1].train()), [True, True]),
        (lambda model: (model.eval(), model[1].train()), [False, True]),
        (lambda model: (model.eval(), train(model[0])), [True, True]),
    ],
)
def test_fit_keeps_parts_in_eval_mode(switch_modes, expected, is_pretrained, jit):
    model = make_model()
    if is_pretrained:
        train(model)
    switch_modes(model)
    assert find_updated_norms(model, jit=jit, validation=0.2) == expected
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert find_updated_norms(duplicate) == expected


@parametrize_jit
def test_callback_can_freeze_a_layer(jit):
    model = make_model()
    train(model, jit=jit, callbacks=[lambda history: history.epochs == 2 and model[1].eval()])
    assert model[1].num_batches_tracked.item() == 2 * 4
    assert model[0][1].num_batches_tracked.item() == 3 * 4


def test_fit_calls_an_overridden_train():
    class FrozenBackbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    assert find_updated_norms(FrozenBackbone(*make_model())) == [False, True]


def test_class_attribute_or_field_named_training_is_the_initial_mode():
    @dataclass
    class Scale(nn.Module):
        training: bool = False

        def forward(self, x):
            return x * (2 if self.training else 1)

    assert not Scale().training and Scale(True).training
    assert tg.predict(Scale().train(), [[1.0]]) == 1


def test_predict_switches_modules_behind_a_plain_function():
    x, model = make_blobs()[0], make_network(dropout=0.5)
    actual = tg.predict(lambda batch: model(batch), x)
    assert model.training
    np.testing.assert_array_equal(actual, model.eval()(x).data)


def test_train_inside_predict_lasts_for_that_call():
    layer = nn.Dropout(0.5).eval()
    outputs = tg.predict(lambda batch: layer.train()(batch), np.ones((600, 1)))
    assert set(outputs[-80:, 0]) == {0, 2} and not layer.training


def test_compiled_function_follows_the_threads_mode():
    compiled, x = tg.jit(nn.Dropout(0.5)), np.ones((100, 1))
    for _ in range(2):
        with tg.no_grad():
            assert set(compiled(x).data[:, 0]) == {0, 2}
        assert set(tg.predict(compiled, x)[:, 0]) == {1}


def test_compiled_function_follows_train_and_eval():
    layer, x = nn.Dropout(0.5), np.ones(100)
    compiled = tg.jit(lambda: layer(x))
    assert set(compiled().data) == {0, 2}
    for is_training in (False, True, False):
        layer.train(is_training)
        assert set(compiled().data) == ({0, 2} if is_training else {1})


def test_frozen_dataclass_switches_modes():
    @dataclass(frozen=True)
    class Wrapper(nn.Module):
        layer: nn.Module

    model = Wrapper(nn.Dropout()).eval()
    assert not (model.training or model.layer.training)


def test_compiled_function_may_switch_modes_and_back_after_fit():
    model = make_network(dropout=0.5)
    train(model)

    @tg.jit
    def sample(x):
        outputs = model.train()(x)
        model.eval()
        return outputs

    assert (sample(make_blobs()[0]).data != sample(make_blobs()[0]).data).any()


def test_predict_does_not_change_the_mode_of_another_thread():
    model, barrier = nn.Dropout(0.5), threading.Barrier(2, timeout=30)

    def forward(x):
        barrier.wait()
        barrier.wait()
        return model(x)

    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(tg.predict, nn.Sequential(forward, model), np.ones((100, 1)))
        barrier.wait()
        was_training = model.training
        model.train()
        barrier.wait()
    assert was_training and (outputs.result() == 1).all()


def test_compiled_predict_does_not_replace_arrays_that_an_optimizer_holds():
    model = make_network()
    train(model)
    arrays = [parameter._data for parameter in model.parameters()]
    tg.predict(model, make_blobs(400_000)[0])
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        assert parameter._data is array


@parametrize_jit
@pytest.mark.parametrize("row_count", [50, 200_000], ids=["eager_predict", "compiled_predict"])
def test_predict_in_other_threads_does_not_disturb_fit(row_count, jit):
    def make_dropout_model():
        return make_model().append(nn.Dropout(0.2))

    expected = make_dropout_model()
    train(expected, epochs=30, jit=jit, callbacks=[repr])
    model, is_done, x = make_dropout_model(), threading.Event(), make_blobs(row_count)[0]

    def count_dropped_outputs():
        count = 0
        while not is_done.is_set():
            count += (tg.predict(model, x) == 0).sum()
        return count

    with ThreadPoolExecutor(2) as pool:
        counts = [pool.submit(count_dropped_outputs) for _ in range(2)]
        try:
            train(model, epochs=30, jit=jit, callbacks=[repr])
        finally:
            is_done.set()
    assert [count.result() for count in counts] == [0, 0]
    assert_same_state(model, expected, 1e-9)
