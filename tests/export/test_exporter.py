"""Inputs, outputs, names, refusals, and what an export must leave unchanged."""

import os
import pickle
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tests.export.runtimes import BATCH_SIZES, ONNXRUNTIME_PYTHON, draw_normal
from tinygrad_ml import nn
from tinygrad_ml.engine.random import get_state

X = draw_normal(2, 3)


class Moments(NamedTuple):
    mean: object
    variance: object


def test_tuples_and_dicts_of_inputs_and_outputs(export):
    def function(x, pair, unused):
        y = x * pair["scale"] + pair["shift"]
        return {"sum": y, "moments": Moments(y.mean(1), y.var(1)), "copies": [x, x, None]}

    def draw_inputs(n):
        return draw_normal(n, 3), {"scale": np.float32(n), "shift": draw_normal(n, 1)}, np.arange(n)

    file = export(function, draw_inputs(3))
    assert file.input_names == ["input_0", "input_1_scale", "input_1_shift", "input_2"]
    assert file.output_names == ["sum", "moments_mean", "moments_variance", "copies_0", "copies_1"]
    for size in BATCH_SIZES:
        file.assert_matches(function, *draw_inputs(size))


def test_dict_is_passed_as_keywords_and_names_stay_unique(export):
    layer = nn.Linear(3, 3)

    def function(bias, x):
        return {"x": layer(x) + bias}

    file = export(function, {"x": X, "bias": X[0]}, batch_axis={"bias": None, "x": 0})
    assert (file.input_names, file.output_names) == (["x", "bias"], ["x_1"])
    file.assert_matches(lambda x, bias: function(bias, x), draw_normal(5, 3), X[1])


@pytest.mark.parametrize(
    "example",
    [
        [[1.0, 2, 3]],
        ([1.0, 2, 3],),
        np.ones((3, 2)).T,
        np.ones((1, 3), ">f8"),
        tg.Value(np.ones((1, 3))),
        pd.DataFrame({"a": [1], "b": [2.0], "c": [True]}),
    ],
    ids=["list", "tuple", "strided", "big-endian", "Value", "frame"],
)
def test_example_may_be_any_array_like(example, export):
    model, x = nn.MLP(3, [4, 2]), draw_normal(5, 3, dtype=np.float64)
    export(model, example).assert_matches(model, x)


def test_input_may_be_updated_in_place_as_in_predict(export):
    def normalize(x):
        x /= 255
        return x

    np.testing.assert_allclose(export(normalize, X).run(X)[0], tg.predict(normalize, X))


def test_weights_are_named_through_methods_wrappers_and_closures(export):
    encoder, decoder, scale = nn.MLP(3, [2]), nn.Linear(2, 1), tg.Value(np.float32(2))
    for function in (encoder.forward, tg.jit(encoder), partial(encoder), lambda x: encoder(x)):
        assert set(export(function, X).initializers) == set(encoder.state_dict())
    file = export(lambda x: decoder(encoder(x)) * scale, X)
    expected = {f"encoder.{name}" for name in encoder.state_dict()}
    assert set(file.initializers) == expected | {"decoder.weight", "decoder.bias", "scale"}
    members = [nn.Linear(3, 1, bias=False) for _ in range(2)]
    file = export(lambda x: members[0](x) + members[1](x), X)
    assert set(file.initializers) == {"members.0.weight", "members.1.weight"}


class RecordingModel(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.call_count, self.shapes = 0, []
        self.total = tg.Value(0.0, requires_grad=False)

    def forward(self, x):
        self.activations = self.layers(x)
        self.call_count += 1
        self.shapes.append(x.shape)
        self.total.data += 1
        return self.activations[:, :1].squeeze()


@pytest.mark.parametrize("is_refused", [False, True])
def test_export_changes_no_attribute_weight_mode_or_random_state(is_refused, export):
    model = RecordingModel()
    model.layers[2].eval()
    before = (pickle.dumps(model), get_state())
    if is_refused:
        with pytest.raises(tg.CompileError):
            export(lambda x: tg.gammaln(model(x)), X)
    else:
        export(model, X)
    assert (pickle.dumps(model), get_state()) == before
    assert [layer.training for layer in model.layers] == [True, True, False]


STATE = tg.Value(0.0, requires_grad=False)
softsign = tg.primitive(lambda x: x / (1 + abs(x)), lambda grad, out, x: grad, name="softsign")


def accumulate(x):
    STATE.data += x.sum()
    return x + STATE


REFUSALS = {
    "'cholesky' has no translation": lambda x: np.linalg.cholesky(x.T @ x),
    "'gammaln' has no translation": lambda x: tg.gammaln(x),
    "'softsign' has no translation": lambda x: softsign(x),
    "'mod' has no translation for uint64": lambda x: (x > 0).astype(np.uint64) % 3,
    "depends on random numbers": lambda x: x + tg.randn(3),
    "needs data that is not known": lambda x: x if x.sum() > 0 else -x,
    "a boolean mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_names_the_cause_and_the_line_and_keeps_the_existing_file(message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"previous")
    for target in (path, tmp_path / "new.onnx"):
        with pytest.raises(tg.CompileError, match=f"^cannot export to ONNX: .*{message}") as error:
            tg.export_onnx(REFUSALS[message], X, target)
        assert f'"{message}": lambda' in str(error.value).partition("\n  at ")[2]
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"previous"


def test_result_that_depends_on_changing_state_is_refused(export):
    with pytest.raises(tg.CompileError, match=r"has no state.*\n  at .*STATE.data \+="):
        export(accumulate, X)
    assert STATE.item() == 0


@pytest.mark.parametrize("batch_axis", [0, None])
def test_result_that_depends_on_changing_attributes_is_refused(batch_axis, export):
    class Counter(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    class Memory(nn.Module):
        previous = 0.0

        def forward(self, x):
            self.previous = x.sum() + self.previous
            return self.previous

    class Initializer(nn.Module):
        factor = 2.0

        def forward(self, x):
            result, self.factor = x * self.factor, 3.0
            return result

    class Window(Counter):
        def forward(self, x):
            self.count += 1
            return x[:, : self.count]

    for model in (Counter(), Memory(), Initializer(), Window()):
        with pytest.raises(tg.CompileError, match="between .*calls|in an earlier call"):
            export(model, X, batch_axis=batch_axis)
        assert vars(model) == {}


def test_hooks_and_generators_keep_their_state(export):
    model, outputs, rng = nn.Linear(3, 2), [], np.random.default_rng(0)
    model.register_forward_hook(lambda module, args, y: outputs.append((y, rng.random())))
    export(model, X)
    assert outputs == [] and rng.random() == np.random.default_rng(0).random()


def test_unused_operations_are_not_refused(export):
    file = export(lambda x: (x * 2, tg.gammaln(x), softsign(x), tg.randn(3))[0], X)
    assert file.op_types == ["Mul", "Identity"]


def test_failed_write_keeps_the_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space left")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        tg.export_onnx(tg.tanh, X, path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"previous"


@pytest.mark.parametrize(
    ("create_model", "invalid", "message"),
    [
        (lambda: nn.Embedding(5, 2), -1, "not an integer from 0 to 4"),
        (lambda: nn.Embedding(5, 2), 1.5, "not an integer from 0 to 4"),
        (lambda: partial(tg.one_hot, num_classes=5), 5, "out of bounds for num_classes=5"),
        (lambda: lambda i: tg.Value(np.eye(3))[i * 0, i], 3, "out of bounds for axis 1"),
    ],
    ids=["negative token", "fractional token", "class", "column"],
)
def test_index_that_raises_in_eager_code_fails_in_the_file(create_model, invalid, message, export):
    model, indices = create_model(), np.array([1, invalid])
    file = export(model, indices[:1])
    file.assert_matches(model, indices[:1])
    with pytest.raises(RuntimeError, match=message if ONNXRUNTIME_PYTHON else "out of bounds"):
        file.run(indices)


@pytest.mark.parametrize(
    ("model", "example", "batch_axis", "error_type", "message"),
    [
        ("model", X, 0, TypeError, "must be a module or a function"),
        (tg.tanh, [["a"]], 0, TypeError, "expected real numbers"),
        (tg.tanh, X.astype(np.float16), 0, TypeError, "Convert it to float32"),
        (tg.tanh, {}, 0, ValueError, "example is empty"),
        (tg.tanh, X[:0], 0, ValueError, "at least one row"),
        (tg.tanh, X, 2, ValueError, "batch_axis: axis 2 is out of bounds"),
        (tg.add, (X, X), (0,), ValueError, "an entry for each"),
        (tg.add, (X, X[0]), 0, ValueError, r"batch_axis=\(0, None\)"),
        (nn.Linear(4, 1), X, 0, ValueError, "expects 4 features"),
        (lambda x: None, X, 0, TypeError, "returned no array"),
        (lambda x: (x, "label"), X, 0, TypeError, "'output_1' is a str"),
    ],
)
def test_bad_arguments(model, example, batch_axis, error_type, message, export):
    with pytest.raises(error_type, match=message):
        export(model, example, batch_axis=batch_axis)


def test_missing_extra_is_named(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install ".\[onnx\]"'):
        export(tg.tanh, X)


def test_export_does_not_load_llvm(tmp_path):
    script = """
import sys, numpy as np, tinygrad_ml as tg
tg.export_onnx(tg.nn.RNN(2, 2), np.zeros((3, 1, 2)), sys.argv[1], batch_axis=1)
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "onnx" in loaded and "llvmlite" not in loaded
