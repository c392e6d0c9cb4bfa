"""`predict` compiles a model that it is called with often, and results stay those of eager code."""

import copy
import gc
import logging
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn, optim
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook
from tinygrad_ml.training import prediction

pytestmark = pytest.mark.filterwarnings("error")
X = np.random.default_rng(0).standard_normal((8, 3), np.float32)
ROW, SETTINGS = X[:1], {"shift": 0}


class Network(nn.Module):
    def __init__(self):
        tg.seed(0)
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())
        self.head, self.scale, self.offsets = nn.Linear(4, 2), 1.0, np.zeros(2, np.float32)

    def encode(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.encode(x)) * self.scale + self.offsets + SETTINGS["shift"]


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setattr(prediction, "_CALLS_TO_COMPILE", 3)
    graphs = []
    with compilation_hook.set(lambda graph, *_: graphs.append(graph)):
        yield graphs


def predict_repeatedly(model, x=ROW):
    return [tg.predict(model, x) for _ in range(5)]


def assert_matches_eager(model, x=ROW):
    expected = tg.predict(lambda *x: model(*x), x)  # a new function is never compiled
    for actual in predict_repeatedly(model, x):
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


def take_step(model):
    model(X).sum().backward()
    optim.SGD(model.parameters(), 0.1).step()


def write_in_place(model):
    model.head.weight.data[0] = 3


def test_a_few_calls_compile_nothing(compilations):
    model = Network()
    attributes = set(vars(model))
    for rows in (1, 1, 2, 2, 3):
        tg.predict(model, X[:rows])
    assert not compilations and set(vars(model)) == attributes


def test_later_calls_run_no_eager_code(compilations, monkeypatch):
    model = Network()
    expected = predict_repeatedly(model, ROW.tolist())[0]
    monkeypatch.setattr(prediction, "_compute_outputs", None)
    np.testing.assert_allclose(tg.predict(model, ROW.tolist()), expected, 1e-5, strict=True)


@pytest.mark.parametrize("channel", ["print", "write", "logging"])
def test_a_model_with_output_keeps_producing_it(channel, compilations, capsys, caplog):
    def report(x):
        match channel:
            case "print":
                print("called")
            case "write":
                sys.stdout.write("called")
            case "logging":
                logging.getLogger("model").warning("called")
        return x

    predict_repeatedly(report)
    assert (capsys.readouterr().out + caplog.text).count("called") >= 5 and not compilations


def test_a_model_with_a_large_table_stays_eager(compilations):
    predict_repeatedly(nn.Embedding(100_000, 8), np.array([3]))
    vocabulary = {index: index for index in range(20_000)}
    predict_repeatedly(lambda x: x * vocabulary[1])
    assert not compilations


CHANGES = {
    "assigned weights": lambda model: setattr(model.head.bias, "data", [1, 2]),
    "weights written in place": write_in_place,
    "eager step": take_step,
    "fit": lambda model: tg.fit(model, X, X[:, :2], loss=nn.mse_loss, epochs=1),
    "batch statistics": lambda model: model.train()(X),
    "attribute": lambda model: setattr(model, "scale", 3 * model.scale),
    "array": lambda model: np.add(model.offsets, 1, model.offsets),
    "layer": lambda model: model.body.__setitem__(3, nn.Sigmoid()),
    "new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(-model.head.bias.data)),
    "hook": lambda model: model.head.register_forward_hook(lambda _, x, y: 2 * y),
    "global": lambda model: SETTINGS.update(shift=SETTINGS["shift"] + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_predictions_follow_every_change(change, compilations):
    model = Network()
    assert_matches_eager(model)
    assert len(compilations) == 1
    for _ in range(2):
        CHANGES[change](model)
        assert_matches_eager(model)


def test_an_array_taken_from_a_weight_stays_connected(compilations):
    model = Network()
    bias = model.head.bias.data
    before = predict_repeatedly(model)[-1]
    bias += 1
    np.testing.assert_allclose(tg.predict(model, ROW), before + 1, 1e-6)


def test_methods_and_several_inputs_are_compiled_separately(compilations):
    model, layer = Network(), nn.Linear(3, 2)
    for target in (model, model.encode, model, model.encode):
        assert_matches_eager(target)
    assert_matches_eager(lambda a, b: layer(a) - layer(b).sum(), (ROW, X[1:2]))
    assert len(compilations) == 3 and model.training


def test_invalid_input_raises_the_eager_error(compilations):
    model = Network()
    predict_repeatedly(model)
    with pytest.raises(ValueError, match="x has NaN in row 0, column 1"):
        tg.predict(model, np.array([[0, np.nan, 0]], np.float32))
    with pytest.raises(ValueError, match="3"):
        tg.predict(model, ROW[:, :2])


def test_a_model_that_cannot_be_compiled_stays_eager(compilations):
    calls = []

    def count_calls(x):
        calls.append(None)
        return x * len(calls)

    assert [y.item() for y in predict_repeatedly(count_calls, np.ones(1))] == [1, 2, 3, 4, 5]
    assert not compilations


def test_callables_without_a_hash_or_attributes(compilations):
    @dataclass
    class Scale:
        factor: float

        def __call__(self, x):
            return self.factor * x

    for model in (Scale(2.0), np.tanh):
        assert_matches_eager(model)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_does_not_share_the_compiled_code(clone, compilations):
    model = Network()
    predict_repeatedly(model)
    duplicate = clone(model)
    duplicate.scale = 5.0
    assert_matches_eager(duplicate)
    assert_matches_eager(model)
    assert duplicate.state_dict().keys() == Network().state_dict().keys()


def test_the_model_is_freed_without_the_cycle_collector(compilations):
    model = Network()
    predict_repeatedly(model)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_threads_get_their_own_results(compilations):
    model = Network()
    expected = tg.predict(model, X)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda index: tg.predict(model, X[None, index % 8]), range(400)))
    np.testing.assert_allclose(np.concatenate(rows), np.tile(expected, (50, 1)), 1e-5, 1e-6)
