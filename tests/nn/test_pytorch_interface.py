"""Containers, buffers, hooks, masks and options that follow PyTorch's interface."""

import pickle

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.nn import functional as F


def test_functions_are_not_hidden_by_modules(run):
    assert run(nn.linear)(np.ones(2), np.ones((1, 2))).item() == 2
    assert nn.dropout([1.0], training=False, inplace=True).item() == 1
    assert nn.ReLU(inplace=True)([-1.0]).item() == 0
    assert F.one_hot([1, 0]).tolist() == [[0, 1], [1, 0]]


def test_dropout2d_zeroes_whole_channels(run):
    y = run(nn.Dropout2d(0.5))(np.ones((4, 8, 2, 2))).numpy()
    assert set(y.sum((2, 3)).flat) == {0, 8}


def test_binary_cross_entropy_is_finite_at_zero_and_one(run):
    compute = run(tg.value_and_grad(lambda x: F.binary_cross_entropy(x, [0, 1, 1, 0])))
    loss, gradient = compute(np.array([0.0, 1.0, 0.0, 1.0]))
    assert loss == 50 and np.isfinite(np.asarray(gradient)).all()


def test_containers_name_their_entries_and_may_change_after_compilation(run):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(1, 1)]), "head": nn.Identity()})
    assert list(model.state_dict()) == ["blocks.0.weight", "blocks.0.bias"]
    assert list(pickle.loads(pickle.dumps(model))) == ["blocks", "head"]
    call, x = run(lambda x: model.head(model["blocks"][-1](x))), np.array([-2.0])
    call(x)
    model.blocks.append(nn.Identity())
    assert call(x).item() == -2
    model.head = nn.ReLU()
    assert call(x).item() == 0


def test_hooks_apply_from_registration_until_removal(run):
    layer, x = nn.ReLU(), np.ones(1)
    call = run(lambda x: layer(x))
    assert call(x).item() == 1
    with layer.register_forward_hook(lambda module, args, output: 3 * output):
        layer.register_forward_hook(lambda module, args, output: output + 1, prepend=True)
        assert call(x).item() == 6
    assert call(x).item() == 2


def test_activations_that_a_hook_stores_are_not_state():
    layer, outputs = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda module, args, output: outputs.append(output))
    with tg.no_grad():
        layer([1.0])
    assert len(outputs) == 1 and list(layer.state_dict()) == ["weight", "bias"]


class Buffered(nn.Module):
    def __init__(self, index):
        self.register_buffer("scale", [2.0 + index])
        self.register_buffer("order", np.array([index]))
        self.register_buffer("mask", [index == 0])
        self.register_buffer("offset", [10.0 * index], persistent=False)

    def forward(self, x):
        return x[self.order] * self.scale + self.offset


def test_buffers_keep_their_dtype_through_a_file(run, tmp_path):
    model = nn.Sequential(Buffered(0))
    call, x = run(lambda x: model(x)), tg.Value([1.0, 5.0])
    assert call(x).item() == 2 and not model.parameters()
    tg.save(tmp_path / "model.safetensors", nn.Sequential(Buffered(1)))
    tg.load(tmp_path / "model.safetensors", model)
    assert call(x).item() == 15
    assert model[0].mask.dtype == bool and not model[0].mask[0]


def test_non_strict_loading_skips_names_but_checks_shapes():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": [3], "extra": [1]}, strict=False) == (
        ["weight"],
        ["extra"],
    )
    with pytest.raises(ValueError, match="has shape"):
        layer.load_state_dict({"bias": [4], "weight": [1, 2]}, strict=False)
    assert layer.bias.item() == 3


def test_fully_masked_and_causal_attention_weights(run):
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), tg.randn(2, 3, 4)
    attend = run(lambda x, mask: layer(x, x, x, mask, is_causal=True))
    output, weights = attend(x, np.array([[False] * 3, [True] * 3]))
    assert output.dtype == np.float32 and not output.numpy()[1].any()
    np.testing.assert_array_equal(weights.numpy() > 0, [np.tri(3), np.zeros((3, 3))])


def test_fit_compiles_a_transformer_with_a_loss_class():
    tg.seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = nn.Sequential(nn.Embedding(3, 8), encoder, nn.Flatten(), nn.Linear(16, 3))
    x = np.random.default_rng(0).integers(3, size=(32, 2))
    history = tg.fit(model, x, x[:, 0], loss=nn.CrossEntropyLoss(), epochs=60)
    assert history.compiled and history.loss[-1] < history.loss[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MaxPool1d(2, return_indices=True), "return_indices"),
        (lambda: nn.Upsample(4, mode="bicubic"), "mode must be"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, output_padding=1), "output_padding=1"),
        (lambda: nn.MultiheadAttention(5, 2), "must divide"),
        (lambda: nn.ModuleList([nn.ReLU]), "must be a module"),
        (lambda: nn.ModuleDict({"keys": nn.ReLU()}), "attribute already"),
        (lambda: F.linear([1.0], [[1.0]], [1.0, 2.0]), "bias must have shape"),
        (lambda: F.binary_cross_entropy([2.0], [1]), "For logits"),
        (
            lambda: nn.TransformerEncoderLayer(2, 1, 2)(np.ones((3, 2)), np.eye(3, dtype=int)),
            "dtype",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        call()


@pytest.mark.parametrize(
    ("loss_class", "function"),
    [(nn.MSELoss, nn.mse_loss), (nn.CrossEntropyLoss, nn.cross_entropy)],
)
def test_loss_classes_take_sample_weight(loss_class, function):
    x, y = np.random.default_rng(0).normal(size=(6, 2)), np.eye(2)[[0, 1, 1, 0, 1, 0]]

    def fit_weight(loss):
        tg.seed(0)
        model = nn.Linear(2, 2)
        tg.fit(model, x, y, loss=loss, epochs=2, sample_weight=np.arange(6))
        return model.weight.numpy()

    np.testing.assert_array_equal(fit_weight(loss_class()), fit_weight(function))
    with pytest.raises(ValueError, match="reduction='sum'"):
        fit_weight(loss_class(reduction="sum"))


def test_named_sequential_stays_consistent_when_layers_are_replaced(run):
    model = nn.Sequential({"first": nn.Linear(2, 2), "activation": nn.ReLU()})
    model.add_module("last", nn.Linear(2, 3))
    model.append(nn.Linear(3, 1, bias=False))
    names = ["first.weight", "first.bias", "last.weight", "last.bias", "3.weight"]
    assert list(model.state_dict()) == names and list(model[2:].state_dict()) == names[2:]
    call, x = run(lambda x: model(x)), np.ones(2)
    call(x)
    model.activation, model[2] = nn.Tanh(), nn.Linear(2, 3)
    assert isinstance(model[1], nn.Tanh) and model.last is model[2]
    expected = model[3](model.last(model.first(x).tanh())).numpy()
    for function in (call, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(function(x).numpy(), expected, rtol=1e-5)
    with pytest.raises(KeyError, match="attribute already"):
        model.add_module("forward", nn.ReLU())
    assert len(model) == 4


def test_children_and_registered_members():
    model = nn.Module()
    model.add_module("body", nn.MLP(2, [2, 1]))
    model.body2 = [nn.ReLU(), model.body]
    model.register_parameter("gain", nn.Parameter(1.0))
    model.register_parameter("shift", None)
    assert [name for name, _ in model.named_children()] == ["body", "body2.0"]
    assert model.body.children() == list(model.body) and model.parameters()[-1] is model.gain
    with pytest.raises(KeyError, match="attribute already"):
        model.add_module("gain", nn.ReLU())
    with pytest.raises(TypeError, match="must be a Value"):
        model.register_parameter("scale", np.ones(2))
    with pytest.raises(AttributeError, match="CPU"):
        model.to("cpu")


def test_parameter_collections_name_and_convert_their_entries():
    model, shared = nn.Module(), nn.Parameter([1.0])
    model.gains, model.table = nn.ParameterList([shared, np.ones(2)]), nn.ParameterDict({"a": [2]})
    model.table.b = nn.Parameter(3.0)
    assert list(dict(model.named_parameters())) == ["gains.0", "gains.1", "table.a", "table.b"]
    assert model.gains[:1][0] is shared and list(model.table) == ["a", "b"]


def test_pretrained_embedding_is_a_frozen_copy():
    vectors = np.arange(6, dtype=np.float32).reshape(3, 2)
    layer = nn.Embedding.from_pretrained(vectors, padding_idx=1)
    vectors[:] = 0
    assert layer([1]).numpy().tolist() == [[2, 3]] and not layer.weight.requires_grad


def test_truncated_normal_has_the_half_normal_moments():
    tg.seed(0)
    data = nn.init.trunc_normal_(nn.Parameter(np.zeros(4000)), 1.0, 0.5, 1.0, 9.0).data
    assert data.min() >= 1 and data.mean() == pytest.approx(1 + 0.5 * (2 / np.pi) ** 0.5, abs=0.02)


def test_dropout1d_zeroes_whole_channels():
    tg.seed(0)
    assert set(nn.Dropout1d()(np.ones((4, 8, 3))).numpy().sum(-1).flat) == {0, 6}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GLU()(np.ones(3)), "even length"),
        (lambda: nn.PReLU(2)(np.ones((2, 3))), "one for each channel"),
        (lambda: nn.InstanceNorm1d(2)(np.ones((2, 2, 1))), "several elements"),
        (lambda: nn.InstanceNorm1d(2, track_running_stats=True), "does not support"),
        (lambda: nn.ZeroPad2d((1, 1)), "one width or 4"),
        (lambda: nn.PixelShuffle(2)(np.ones((3, 2, 2))), "divisible by 4"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, 2)(np.ones((1, 2)), [6]), r"from \[4\] to \[5\]"),
    ],
)
def test_sizes_that_do_not_fit_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
