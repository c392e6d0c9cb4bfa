"""Recurrent layers, their cells, and padded batches."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.nn.utils.rnn import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
)

NAMES = ["RNN", "GRU", "LSTM"]


@pytest.fixture(autouse=True)
def set_seed():
    tg.seed(0)


def draw_array(*shape):
    return np.random.default_rng(0).normal(size=shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def advance_reference(name, weights, x, h, c):
    a, u = weights[0] @ x + weights[2], weights[1] @ h + weights[3]
    if name == "RNN":
        return np.tanh(a + u), c
    if name == "GRU":
        r, z, _ = np.split(sigmoid(a + u), 3)
        return (1 - z) * np.tanh(np.split(a, 3)[2] + r * np.split(u, 3)[2]) + z * h, c
    i, f, g, o = np.split(a + u, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


@pytest.mark.parametrize("name", NAMES)
def test_layer_and_cell_follow_the_equations(name):
    layer, cell = (getattr(nn, name + kind)(2, 3, dtype=np.float64) for kind in ("", "Cell"))
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    x, h, c, state = draw_array(4, 2), np.zeros(3), np.zeros(3), None
    for row, output in zip(x, layer(x)[0].numpy(), strict=True):
        h, c = advance_reference(name, list(layer.state_dict().values()), row, h, c)
        state = cell(row, state)
        np.testing.assert_allclose(output, h)
        np.testing.assert_allclose(tg.tree_leaves(state)[0].numpy(), h)


@pytest.mark.parametrize("name", NAMES)
def test_padded_batch_equals_separate_sequences_even_with_nan_padding(name):
    layer = getattr(nn, name)(2, 3, 2, batch_first=True, bidirectional=True, dtype=np.float64)
    x, lengths = draw_array(3, 4, 2), [4, 1, 2]
    x[np.arange(4) >= np.array(lengths)[:, None]] = np.nan

    def compute_gradients(results):
        loss = sum((y * y).sum() for y in tg.tree_leaves(results))
        return [grad.numpy() for grad in tg.gradients(loss, layer.parameters())]

    batched = layer(x, lengths=lengths)
    separate = [layer(row[:length]) for row, length in zip(x, lengths, strict=True)]
    output, *state = (y.numpy() for y in tg.tree_leaves(batched))
    for index, length in enumerate(lengths):
        expected_output, *expected_state = (y.numpy() for y in tg.tree_leaves(separate[index]))
        np.testing.assert_allclose(output[index, :length], expected_output)
        assert not output[index, length:].any()
        np.testing.assert_allclose([part[:, index] for part in state], expected_state)
    for pair in zip(compute_gradients(batched), compute_gradients(separate), strict=True):
        np.testing.assert_allclose(*pair)


def test_length_zero_returns_the_initial_state():
    h = draw_array(1, 2, 3)
    output, h_n = nn.GRU(2, 3, dtype=np.float64)(draw_array(4, 2, 2), h, lengths=[0, 4])
    np.testing.assert_array_equal(h_n.numpy()[:, 0], h[:, 0])
    assert not output.numpy()[:, 0].any()


def test_compiled_layer_takes_new_lengths_and_sees_a_replaced_weight():
    layer, x = nn.GRU(2, 3), draw_array(4, 2, 2)

    def encode(x, lengths):
        return layer(x, lengths=lengths)[1]

    compiled = tg.jit(encode)
    for lengths in map(np.array, ([4, 1], [2, 3], [0, 4])):
        np.testing.assert_allclose(compiled(x, lengths).data, encode(x, lengths).data, atol=1e-6)
    assert len(compiled._specializations) == 1
    with pytest.raises(ValueError, match="padded length 4, but one is 5"):
        compiled(x, np.array([5, 1]))
    layer.weight_hh_l0 = nn.Parameter(np.ones((9, 3), np.float32))
    np.testing.assert_allclose(compiled(x, lengths).data, encode(x, lengths).data, atol=1e-6)


def test_dropout_acts_between_layers_in_train_mode():
    x, stacked, single = draw_array(3, 2, 2), nn.RNN(2, 3, 2, dropout=1), nn.RNN(2, 3, dropout=1)
    np.testing.assert_array_equal(stacked(x)[0].data, stacked(-x)[0].data)
    assert not np.allclose(stacked.eval()(x)[0].data, stacked(-x)[0].data)
    np.testing.assert_array_equal(single(x)[0].data, single.eval()(x)[0].data)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_give_the_same_output(duplicate):
    layer, x = nn.LSTM(2, 3, proj_size=2), draw_array(3, 2)
    np.testing.assert_array_equal(duplicate(layer)(x)[0].data, layer(x)[0].data)


def test_packed_sequences_equal_lengths():
    layer, x = nn.LSTM(2, 3, batch_first=True, bidirectional=True), draw_array(2, 4, 2)
    expected = layer(x, lengths=[1, 3])[0].numpy()
    for packed in (pack_padded_sequence(x, [1, 3], True), pack_sequence([x[0, :1], x[1, :3]])):
        output, lengths = pad_packed_sequence(layer(packed)[0], batch_first=True)
        np.testing.assert_allclose(output.numpy(), expected[:, :3], atol=1e-7)
        assert lengths.tolist() == [1, 3]


def test_compiled_unpacking_needs_total_length():
    @tg.jit
    def repad(x, lengths, total_length):
        return pad_packed_sequence(pack_padded_sequence(x, lengths), True, -1, total_length)[0]

    x, lengths = np.array([[1, 2], [3, 4]]), np.array([1, 2])
    assert repad(x, lengths, 3).tolist() == [[1, -1, -1], [2, 4, -1]]
    with pytest.raises(tg.CompileError, match="total_length=2"):
        repad(x, lengths, None)


def test_pad_sequence_keeps_integers_and_gradients():
    padded = pad_sequence([[1, 2], [], [3]], True, -100, "left")
    assert padded.dtype.kind == "i" and padded.tolist() == [[1, 2], [-100, -100], [-100, 3]]
    x = tg.Value([1.0])
    (pad_sequence([x, np.ones(2)]) * np.array([[2, 3], [4, 5]])).sum().backward()
    assert x.grad.tolist() == [2]


X = np.ones((4, 3, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.RNN(2, 3, nonlinearity="gelu"), ValueError, "'tanh' or 'relu'"),
        (lambda: nn.GRU(2, 3, 1, "relu"), TypeError, "bias must be True or False"),
        (lambda: nn.LSTM(2, 3, proj_size=3), ValueError, "below hidden_size=3"),
        (lambda: nn.GRU(5, 3)(X), ValueError, r"\(length, batch, 5\)"),
        (lambda: nn.GRU(2, 3)(X[:0]), ValueError, "at least 1"),
        (lambda: nn.GRU(2, 3)(X, np.ones((3, 3))), ValueError, r"shape \(1, 3, 3\)"),
        (lambda: nn.GRU(2, 3)(X, (X, X)), TypeError, "Only an LSTM"),
        (lambda: nn.LSTM(2, 3)(X, np.ones((2, 3, 3))), TypeError, r"pair \(h, c\)"),
        (lambda: nn.GRU(2, 3)(X, lengths=[1, 1, 1, 1]), ValueError, "batch_first"),
        (lambda: nn.GRU(2, 3)(X, lengths=[1, 1.5, 1]), ValueError, "one is 1.5"),
        (lambda: nn.GRU(2, 3)(X, lengths=[1, -1, 1]), ValueError, "one is -1"),
        (lambda: nn.GRU(2, 3)(pack_sequence(X), lengths=[1]), TypeError, "must be None"),
        (lambda: nn.Sequential(nn.GRU(2, 3), nn.Linear(3, 1))(X), TypeError, r"result\[0\]"),
        (lambda: nn.GRUCell(2, 3)(X), ValueError, "use nn.GRU"),
        (lambda: pad_sequence([]), ValueError, "one or more"),
        (lambda: pad_sequence([[1]], padding_value=0.5), ValueError, "cannot hold"),
        (lambda: pad_packed_sequence(pack_sequence(X), total_length=2), ValueError, "one is 3"),
        (lambda: pack_sequence(X).data, AttributeError, "pad_packed_sequence"),
        (lambda: nn.utils.clip_grad_norm_, AttributeError, "optim.clip_grad_norm_"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
