"""`fit(record_layers=True)`: the statistics, and that recording changes no result."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from scipy.special import softmax

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.engine import random
from tinygrad_ml.nn import scalar
from tinygrad_ml.training import layer_recorder

STATISTICS = ("activation_rms", "gradient_rms", "update_ratio")


def compute_rms(array):
    return np.sqrt(np.mean(np.square(array)))


def assert_same_layers(actual, expected):
    np.testing.assert_array_equal(actual.epochs, expected.epochs)
    for name in STATISTICS:
        np.testing.assert_equal(getattr(actual, name), getattr(expected, name))


def make_stateful_model():
    return nn.Sequential(nn.BatchNorm1d(4, dtype=np.float64), make_network(dropout=0.2))


@parametrize_jit
@pytest.mark.parametrize("batch_size", [30, 10, 8])
def test_statistics_match_manual_backpropagation(batch_size, jit):
    (x, y), model = make_blobs(30), make_network(activation="tanh")
    w1, b1, w2, b2 = (parameter.numpy() for parameter in model.parameters())

    def backpropagate(x, y):
        hidden = np.tanh(x @ w1.T + b1)
        logits = hidden @ w2.T + b2
        delta2 = (softmax(logits, axis=1) - np.eye(3)[y]) / len(y)
        delta1 = delta2 @ w2 * (1 - hidden**2)
        return (hidden, logits), (delta1.T @ x, delta1.sum(0), delta2.T @ hidden, delta2.sum(0))

    expected, ratios = [], [np.nan, np.nan]
    for _ in range(26):
        outputs, gradients = backpropagate(x, y)
        expected.append([[*map(compute_rms, outputs)], [*map(compute_rms, gradients[::2])], ratios])
        for start in range(0, 30, batch_size):
            _, gradients = backpropagate(x[start:][:batch_size], y[start:][:batch_size])
            for parameter, gradient in zip((w1, b1, w2, b2), gradients, strict=True):
                parameter -= 0.1 * gradient
        ratios = [0.1 * compute_rms(gradients[i]) / compute_rms(w) for i, w in ((0, w1), (2, w2))]

    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "shuffle": False, "jit": jit}
    layers = train(
        model, x, y, epochs=25, batch_size=batch_size, record_layers=True, **options
    ).layers
    assert layers.epochs.tolist() == [*range(9), 10, 12, 15, 18, 22, 25]
    actual = np.array([[*getattr(layers, name).values()] for name in STATISTICS])
    np.testing.assert_allclose(actual.transpose(2, 0, 1), np.array(expected)[layers.epochs], 1e-8)


@parametrize_jit
@pytest.mark.parametrize(
    ("row_count", "dtype", "options"),
    [
        (48, float, {}),
        (49, float, {"validation": 0.2, "patience": 1, "sample_weight": range(49)}),
        (49, np.float16, {"callbacks": [lambda history: history.epochs == 11]}),
    ],
)
@pytest.mark.parametrize("pending_limit", [0, 10**8], ids=["during_fit", "deferred"])
def test_recording_changes_no_result(row_count, dtype, options, pending_limit, jit, monkeypatch):
    monkeypatch.setattr(layer_recorder, "_MAX_PENDING_BYTES", pending_limit)
    x, y = make_blobs(row_count)
    results = []
    for record_layers in (False, True):
        model = make_stateful_model()
        history = train(
            model, x.astype(dtype), y, epochs=13, jit=jit, record_layers=record_layers, **options
        )
        if record_layers:
            assert history.layers.epochs[-1] == history.epochs
        assert history.compiled is jit and not any(p.grad.any() for p in model.parameters())
        results.append((model, history, random.get_state()))
    assert_same_state(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:]


def test_python_state_of_an_eager_model_is_unchanged(tmp_path):
    results = []
    for record_layers in (False, True):
        np.random.seed(0)
        generator, calls = np.random.default_rng(0), []

        def add_noise(x, generator=generator, calls=calls):
            calls.append(len(x))
            return x + generator.normal() + np.random.normal()

        model = nn.Sequential(add_noise, make_network())
        train(model, checkpoint=tmp_path / str(record_layers), record_layers=record_layers)
        results.append((model, calls, generator.random(), np.random.random()))
    assert_same_state(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:]


@parametrize_jit
def test_resumed_run_has_the_records_of_an_uninterrupted_one(tmp_path, jit):
    def run(epochs, checkpoint=None, record_layers=True):
        options = {"checkpoint": checkpoint, "record_layers": record_layers, "jit": jit}
        return train(make_stateful_model(), epochs=epochs, **options).layers

    expected = run(14)
    for epochs in (0, 3, 9, 11, 14, 14):
        actual = run(epochs, tmp_path / "run")
    assert_same_layers(actual, expected)
    assert_same_layers(run(16, tmp_path / "run", record_layers=False), expected)
    assert run(18, tmp_path / "run").epochs[-3:].tolist() == [10, 12, 18]


def test_recording_can_start_when_a_run_resumes(tmp_path):
    train(make_network(), epochs=2, checkpoint=tmp_path / "run")
    history = train(make_network(), epochs=4, checkpoint=tmp_path / "run", record_layers=True)
    assert history.layers.epochs.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_later_changes_to_the_model_do_not_affect_the_record(clone):
    expected = train(make_network(), record_layers=True).layers
    assert len(expected.epochs) == 4
    model = make_network()
    history = train(model, record_layers=True)
    model[1] = nn.Tanh()
    model[0].requires_grad_(False)
    train(model, jit=True)
    weights = model.state_dict()
    assert_same_layers(clone(history).layers, expected)
    assert_same_state(model, weights)
    assert not model[0].weight.requires_grad


def test_changed_closure_warns():
    scale = 1.0

    def loss(outputs, labels):
        return scale * nn.cross_entropy(outputs, labels)

    history = train(make_network(), loss=loss, record_layers=True)
    scale = 2.0
    with pytest.warns(UserWarning, match="has changed since fit"):
        assert len(history.layers.epochs) == 4


def test_penalty_on_the_captured_model_counts_in_the_gradient(recwarn):
    model = make_network()
    expected = compute_rms(2 * model[0].weight.data)
    history = train(model, loss=lambda *_: (model[0].weight ** 2).sum(), record_layers=True)
    assert history.layers.gradient_rms["0"][0] == pytest.approx(expected)
    assert not history.layers.gradient_rms["2"].any() and not recwarn


def test_frozen_layer_has_activations_and_no_gradient():
    (x, y), model = make_blobs(30), make_stateful_model()
    model[0].requires_grad_(False).eval()
    layers = train(model, x, y, record_layers=True).layers
    assert layers.activation_rms["0"] == pytest.approx(compute_rms(x), rel=1e-4)
    assert np.isnan(layers.gradient_rms["0"]).all() and (layers.gradient_rms["1.0"] > 0).all()


class MatrixModel(nn.Module):
    def __init__(self):
        self.lock = threading.Lock()  # cannot be copied
        self.first, self.bias = nn.Parameter(tg.randn(4, 5).data), nn.Parameter(np.ones(5))
        self.second = nn.Parameter(tg.randn(5, 3).data)

    def forward(self, x):
        return (x @ self.first + self.bias).relu() @ self.second


class ScalarModel(nn.Module):
    def __init__(self):
        self.network = scalar.MLP(4, [2, 3], activation="tanh")

    def forward(self, x):
        return tg.stack([tg.stack(self.network(row)) for row in x])


def make_cnn():
    layers = [nn.Conv2d(1, 2, 2), nn.GELU(), nn.Flatten(), nn.Linear(2, 3)]
    return nn.Sequential(lambda x: x.reshape(-1, 1, 2, 2), *layers)


@pytest.mark.parametrize(
    ("make_model", "names", "compute_hidden"),
    [
        (MatrixModel, ["first", "second"], lambda m, x: (x @ m.first + m.bias).relu()),
        (make_cnn, ["1", "4"], lambda m, x: m[:3](x)),
        (
            ScalarModel,
            ["network.layers.0", "network.layers.1"],
            lambda m, x: tg.stack([tg.stack(m.network.layers[0](row)) for row in x]),
        ),
    ],
)
def test_layers_of_other_models(make_model, names, compute_hidden):
    (x, y), model = make_blobs(6), make_model()
    history = train(model, x, y, record_layers=True, jit=True)
    assert history.compiled and list(history.layers.activation_rms) == names
    expected = [compute_rms(compute_hidden(model, x).data), compute_rms(model(x).data)]
    actual = [history.layers.activation_rms[name][-1] for name in names]
    assert actual == pytest.approx(expected, rel=1e-5)


def test_record_count_grows_logarithmically_and_reading_releases_the_model():
    model = nn.Sequential(lambda x: x, make_network())
    reference = weakref.ref(model[0].function)
    history = train(model, *make_blobs(4), epochs=100_000, jit=True, record_layers=True)
    assert len(history.layers.epochs) == 53
    del model
    gc.collect()
    assert reference() is None


def test_large_model_is_recorded_less_often():
    model = nn.MLP(4, [300, 300, 3])
    layers = train(model, *make_blobs(4), epochs=25, record_layers=True).layers
    assert layers.epochs.tolist() == [0, 11, 22, 25]


def test_error_on_the_sample_is_reported_when_read(tmp_path):
    model = nn.Sequential(lambda x: x.reshape(10, 4), make_network())
    history = train(model, batch_size=10, checkpoint=tmp_path / "run", record_layers=True)
    assert history.epochs == 3
    with pytest.raises(RuntimeError, match="could not measure the layers: ValueError"):
        history.plot_layers()


def test_plots_require_recording():
    with pytest.raises(ValueError, match="pass record_layers=True"):
        train(make_network()).plot_layers()
