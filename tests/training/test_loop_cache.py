"""A second `fit` with the same optimiser reuses the compiled loop, with unchanged results."""

import copy
import gc
import pickle
import weakref

import pytest

from tests.training.common import (
    assert_same_state,
    compute_accuracy,
    make_blobs,
    make_network,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.compiler.frontend import budget

X, Y = make_blobs(32)


def test_second_call_does_not_trace(capsys):
    def loss(outputs, labels):
        print("traced")
        return nn.cross_entropy(outputs, labels)

    model = make_network()
    options = {
        "optimizer": optim.Adam(model.parameters()),
        "metrics": {"accuracy": compute_accuracy},
    }
    for expected in (2, 0):
        train(model, X, Y, loss=loss, validation=(X, Y), jit=True, **options)
        assert capsys.readouterr().out.count("traced") == expected


CHANGES = {
    "nothing": lambda model, settings: {},
    "captured number": lambda model, settings: settings.update(scale=3.0),
    "loss": lambda model, settings: {"loss": lambda outputs, y: (outputs**2).mean()},
    "activation": lambda model, settings: model.__setitem__(1, nn.Tanh()),
    "layer": lambda model, settings: model.__setitem__(2, make_network(7)[2]),
    "frozen": lambda model, settings: model[0].requires_grad_(False) and {},
    "weights": lambda model, settings: model.load_state_dict(make_network(7).state_dict()) and {},
    "sample weights": lambda model, settings: {"sample_weight": range(32)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_between_calls_invalidates_the_loop(change):
    def fit_twice(jit):
        model, settings = make_network(), {"scale": 1.0}

        def loss(outputs, labels):
            return settings["scale"] * nn.cross_entropy(outputs, labels, reduction="none")

        options = {"loss": loss, "optimizer": optim.SGD(model.parameters(), 0.1), "jit": jit}
        train(model, X, Y, validation=(X, Y), **options)
        options |= CHANGES[change](model, settings) or {}
        return model, train(model, X + 1, Y, validation=(X, Y), **options)

    (eager, expected), (compiled, history) = fit_twice(False), fit_twice(True)
    assert history.compiled and history.val_loss == pytest.approx(expected.val_loss)
    assert_same_state(compiled, eager, 1e-12)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_model_and_optimizer_train_independently(clone):
    model = make_network()
    optimizer = optim.Adam(model.parameters())
    train(model, X, Y, optimizer=optimizer, jit=True)
    model_copy, optimizer_copy = clone((model, optimizer))
    for module, module_optimizer in [(model_copy, optimizer_copy), (model, optimizer)]:
        train(module, X, Y, optimizer=module_optimizer, shuffle=False, jit=True)
    assert_same_state(model_copy, model)


def test_cache_does_not_leak_model_or_data():
    model, x = make_network(), X.copy()
    optimizer = optim.Adam(model.parameters())
    train(model, x, Y, optimizer=optimizer, jit=True)
    model_reference, data_reference = weakref.ref(model), weakref.ref(x)
    del model, x
    assert data_reference() is None
    del optimizer
    gc.collect()
    assert model_reference() is None


def fit_lengths(lengths, **options):
    """Return the histories of one `fit` for each length, and the model."""
    model = nn.Sequential(MeanOverTime(), make_network())
    optimizer = optim.Adam(model.parameters())
    options = {"epochs": 1, "jit": True, "shuffle": False, "optimizer": optimizer} | options
    return [train(model, X[:, None].repeat(n, 1), Y, **options) for n in lengths], model


class MeanOverTime(nn.Module):
    def forward(self, x):
        return x.mean(axis=1)


def test_short_calls_on_many_lengths_compile_only_the_first(monkeypatch):
    monkeypatch.setattr(budget, "_INITIAL_CREDIT", 0)
    histories, model = fit_lengths([2, 3, 4, 2])
    assert [history.compiled for history in histories] == [True, False, False, True]
    assert_same_state(model, fit_lengths([2, 3, 4, 2], jit=False)[1], 1e-12)
    assert all(history.compiled for history in fit_lengths([2, 3], epochs=2000)[0])


def test_call_with_a_checkpoint_is_always_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "_INITIAL_CREDIT", 0)
    model = nn.Sequential(MeanOverTime(), make_network())
    options = {"epochs": 1, "jit": True, "optimizer": optim.Adam(model.parameters())}
    for length in (2, 3):
        x, path = X[:, None].repeat(length, 1), tmp_path / f"{length}.safetensors"
        assert train(model, x, Y, checkpoint=path, **options).compiled


def test_alternating_lengths_are_traced_once_each(capsys):
    def loss(outputs, labels):
        print("traced")
        return nn.cross_entropy(outputs, labels)

    fit_lengths([2, 3, 2, 3], loss=loss)
    assert capsys.readouterr().out.count("traced") == 2
