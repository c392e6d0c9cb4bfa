"""Layers and whole networks export to native operators, and match `predict`."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.export.runtimes import BATCH_SIZES, ONNXRUNTIME_PYTHON, draw_normal
from tests.nn.layer_cases import SAMPLERS, call_layer, create_callable, draw_case
from tinygrad_ml import nn
from tinygrad_ml.nn import scalar

NATIVE_OPERATORS = {
    "convtranspose": "ConvTranspose",
    "conv": "Conv",
    "maxpool": "MaxPool",
    "avgpool": "AveragePool",
}


def assert_matches_predict(file, model, draw_input):
    for size in BATCH_SIZES:
        x = draw_input(size)
        np.testing.assert_allclose(file.run(x)[0], tg.predict(model, x), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("seed", range(8 if ONNXRUNTIME_PYTHON else 1))
@pytest.mark.parametrize("name", SAMPLERS)
def test_random_layer_matches_eager_code(name, seed, export):
    dtype = np.float64 if seed % 4 == 3 else np.float32
    options, arrays, keywords = draw_case(name, seed)
    if "transpose" in name.lower() and not ONNXRUNTIME_PYTHON:
        # The reference evaluator mishandles the groups of ConvTranspose.
        cases = (draw_case(name, other_seed) for other_seed in range(100))
        options, arrays, keywords = next(case for case in cases if case.options["groups"] == 1)
    layer = create_callable(name, options, dtype=dtype)
    inputs = tuple([x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays])

    def function(*inputs):
        return call_layer(layer, inputs, keywords)

    file = export(function, inputs, batch_axis=None)
    file.assert_matches(function, *inputs)
    normalized_name = name.lower().replace("_", "")
    operators = [op for key, op in NATIVE_OPERATORS.items() if normalized_name.startswith(key)]
    if operators and dtype is np.float32:
        assert file.op_types.count(operators[0]) == 1


def test_mlp_is_gemm_and_relu_with_the_state_dict_as_initializers(export):
    model = nn.MLP(4, [8, 8, 3])
    file = export(model, draw_normal(1, 4))
    assert file.op_types == ["Gemm", "Relu", "Gemm", "Relu", "Gemm", "Identity"]
    np.testing.assert_equal(file.initializers, model.state_dict())
    assert_matches_predict(file, model, lambda n: draw_normal(n, 4))


def create_cnn(dtype):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, dtype=dtype),
        nn.BatchNorm2d(4, dtype=dtype),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, padding=1),
        nn.Conv2d(4, 4, 2, padding="same", dilation=2, groups=2, dtype=dtype),
        nn.ConvTranspose2d(4, 2, 2, stride=2, dtype=dtype),
        nn.AvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(8, 3, dtype=dtype),
    )


def test_cnn_has_native_nodes_and_its_running_statistics(export):
    model = create_cnn(np.float32)
    model(draw_normal(5, 2, 6, 6) + 1)
    file = export(model, draw_normal(4, 2, 6, 6))
    native = [op for op in file.op_types if op in NATIVE_OPERATORS.values()]
    assert native == ["Conv", "MaxPool", "Conv", "ConvTranspose", "AveragePool"]
    assert {"Pad", "Gather", "Einsum", "Where", "Shape"}.isdisjoint(file.op_types)
    assert {"0.weight", "0.bias", "1.running_var", "4.weight", "5.bias"} <= set(file.initializers)
    assert_matches_predict(file, model, lambda n: draw_normal(n, 2, 6, 6))


def test_float64_cnn_avoids_the_operators_that_have_only_float32_kernels(export):
    model = create_cnn(np.float64)
    file = export(model, draw_normal(1, 2, 6, 6, dtype=np.float64))
    assert {"Conv", "ConvTranspose", "AveragePool"}.isdisjoint(file.op_types)
    assert_matches_predict(file, model, lambda n: draw_normal(n, 2, 6, 6, dtype=np.float64))


def test_example_with_very_many_rows_allocates_no_activations(export):
    example = np.broadcast_to(np.float32(0), (10**9, 2, 6, 6))
    model = create_cnn(np.float32)
    assert_matches_predict(export(model, example), model, lambda n: draw_normal(n, 2, 6, 6))


@pytest.mark.skipif(not ONNXRUNTIME_PYTHON, reason="the reference evaluator mishandles the groups")
def test_grouped_transposed_convolution_is_native(export):
    model = nn.ConvTranspose2d(4, 6, (2, 3), stride=2, padding=1, groups=2)
    file = export(model, draw_normal(1, 4, 3, 3))
    assert "ConvTranspose" in file.op_types
    assert_matches_predict(file, model, lambda n: draw_normal(n, 4, 3, 3))


def test_zero_padding_before_max_pooling_stays_zero(export):
    def function(x):
        return nn.functional.max_pool2d(nn.functional.pad(x, (1, 1, 1, 1)), 2)

    assert_matches_predict(
        export(function, draw_normal(1, 1, 4, 4)), function, lambda n: -abs(draw_normal(n, 1, 4, 4))
    )


def test_vectorized_convolution_is_native(export):
    model = tg.vmap(nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.MaxPool1d(2)))
    file = export(model, draw_normal(2, 4, 2, 6))
    assert {"Conv", "MaxPool"} <= set(file.op_types)
    assert_matches_predict(file, model, lambda n: draw_normal(n, 4, 2, 6))


class LanguageModel(nn.Module):
    def __init__(self):
        self.tokens, self.positions = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(6, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(np.arange(tokens.shape[1]))
        x = self.encoder(x, mask=~np.tri(6, dtype=bool), src_key_padding_mask=tokens == 0)
        return (x @ self.tokens.weight.T).log_softmax(-1)


def test_transformer_with_embeddings_masks_and_tied_weights(export):
    model = LanguageModel()
    file = export(model, np.ones((6, 6), np.int64))
    assert {"Softmax", "LogSoftmax", "Gelu"} <= set(file.op_types)
    assert set(model.state_dict()) <= set(file.initializers)
    assert_matches_predict(
        file, model, lambda n: np.random.default_rng(n).integers(11, size=(n, 6))
    )


@pytest.mark.parametrize("layer_class", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layer_is_a_loop_for_each_direction(layer_class, export):
    layer = layer_class(3, 4, num_layers=2, batch_first=True, bidirectional=True)

    def function(x, lengths):
        return layer(x), layer(x, lengths=lengths)

    file = export(function, (draw_normal(4, 5, 3), np.array([5, 1, 2, 3])))
    assert file.op_types.count("Loop") == 8
    assert set(layer.state_dict()) <= set(file.initializers)
    for size in BATCH_SIZES:
        file.assert_matches(function, draw_normal(size, 5, 3), np.arange(size) % 5 + 1)


@pytest.mark.parametrize("batch_axis", [0, 1])
def test_time_major_layer_takes_any_size_on_the_chosen_axis(batch_axis, export):
    layer = nn.LSTM(3, 4, bidirectional=True)
    file = export(layer, draw_normal(2, 2, 3), batch_axis=batch_axis)
    for size in BATCH_SIZES:
        file.assert_matches(layer, draw_normal(size, 2, 3).swapaxes(0, batch_axis))


def test_scalar_network_exports_for_one_row_or_vectorized(export):
    model = scalar.MLP(2, [3, 1])
    file = export(model, [0.0, 0.0], batch_axis=None)
    assert set(model.state_dict()) <= set(file.initializers)
    file.assert_matches(model, np.array([0.5, -1.0]))
    batched = tg.vmap(model)
    file = export(batched, np.zeros((1, 2)))
    assert set(model.state_dict()) <= set(file.initializers)
    assert_matches_predict(file, batched, lambda n: draw_normal(n, 2, dtype=np.float64))
