import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tinygrad_ml import Value
from tinygrad_ml.nn.scalar import MLP, Layer, Neuron

ROWS, TARGETS = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]], [-1, 1, 1, -1]


def test_a_script_in_micrograds_style_learns_xor():
    tg.seed(1)
    model = MLP(2, [8, 1])
    for k in range(60):
        scores = list(map(model, [list(map(Value, row)) for row in ROWS]))
        losses = [(1 + -y * score).relu() for y, score in zip(TARGETS, scores, strict=True)]
        loss = sum(losses) * (1.0 / len(losses)) + 1e-4 * sum(p * p for p in model.parameters())
        model.zero_grad()
        loss.backward()
        for p in model.parameters():
            p.data -= (0.3 - 0.2 * k / 60) * p.grad
    assert [1 if score.data > 0 else -1 for score in scores] == TARGETS
    assert type(loss.data) is float and loss.data < 0.05


@pytest.mark.parametrize("jit", [lambda f: f, tg.jit], ids=["eager", "compiled"])
def test_gradients_match_closed_form(jit):
    model = MLP(2, [3, 1], activation="tanh")
    hidden, (last,) = model.layers[0].neurons, model.layers[1].neurons
    jit(lambda: model([0.5, -2.0]).backward())()

    x, v = np.array([0.5, -2.0]), np.array([w.data for w in last.w])
    h = np.tanh(np.array([[w.data for w in neuron.w] for neuron in hidden]) @ x)
    assert_allclose([w.grad for w in last.w], h)
    assert_allclose([[w.grad for w in n.w] for n in hidden], np.outer(v * (1 - h * h), x))


@pytest.mark.parametrize("convert", [tuple, np.array, Value, iter])
def test_row_accepts_any_iterable(convert):
    model = MLP(2, [3, 1], activation="leaky_relu")
    assert model(convert([1, 2])).item() == pytest.approx(model([1.0, 2.0]).item())


def test_structure_and_repr_match_micrograd():
    neuron = Neuron(2, nonlin=False)
    assert list(map(id, neuron.parameters())) == list(map(id, [*neuron.w, neuron.b]))
    assert len(Layer(2, 3)([1, 2])) == 3
    assert MLP(1, [1, 1])([2.0]).shape == ()
    assert repr(MLP(2, [1, 1])) == "MLP of [Layer of [ReLUNeuron(2)], Layer of [LinearNeuron(1)]]"


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Neuron(2)([1, 2, 3]), "one row of 2 inputs, but got 3"),
        (lambda: MLP(2, [1])(np.ones((2, 2))), "one row at a time"),
        (lambda: MLP(2, [1])([[1, 2], [3, 4]]), "one row at a time"),
        (lambda: MLP(2, []), "nouts is empty"),
        (lambda: Neuron(2, activation="swish"), "unknown activation"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
