"""Which gradients are called vanishing, and where a NaN is said to start."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import draw_and_parse, set_label
from tinygrad_ml import Value, nn


def is_called_vanishing(model, loss):
    loss.backward()
    return ["vanishing" in tg.draw(root).graph.source for root in (loss, model)]


@pytest.mark.parametrize("dead_fraction", [0.0, 0.98])
def test_wide_network_on_a_large_batch_is_not_vanishing(dead_fraction):
    tg.seed(0)
    model = nn.MLP(20, [256, 256, 256, 1])
    for layer in (model[0], model[2]):
        layer.bias.data = np.where(np.arange(256) < 256 * dead_fraction, -100, 0.1)
    loss = nn.mse_loss(model(tg.randn(2000, 20)), tg.randn(2000))
    assert is_called_vanishing(model, loss) == [False, False]


def test_converged_network_is_not_vanishing():
    tg.seed(0)
    model, x = nn.MLP(2, [8, 1], dtype=np.float64), tg.randn(16, 2)
    loss = ((model(x) - (model(x).numpy() + 1e-9)) ** 2).mean()
    assert is_called_vanishing(model, loss) == [False, False]


def test_gradient_that_cancels_over_the_batch_is_not_vanishing():
    tg.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), lambda h: h - h.mean(0), nn.Tanh(), nn.Linear(4, 1))
    loss = nn.mse_loss(model(tg.randn(16, 3)), tg.randn(16))
    assert is_called_vanishing(model, loss) == [False, False]
    assert 0 < np.abs(model[0].bias.grad).max() < 1e-6


def test_deep_sigmoid_network_is_vanishing_only_in_its_first_layers():
    tg.seed(0)
    model = nn.MLP(8, [8] * 10 + [1], activation="sigmoid")
    loss = nn.mse_loss(model(tg.randn(16, 8)), tg.randn(16))
    assert is_called_vanishing(model, loss) == [True, True]
    drawing = draw_and_parse(loss)
    assert "vanishing" in drawing.get_grad("0.weight")
    assert "vanishing" not in drawing.get_grad("20.weight")


def get_alerts(root, **options):
    boxes = draw_and_parse(root, **options).boxes
    return {name: line for name, lines in boxes.items() for line in lines if "starts here" in line}


def test_first_operation_that_makes_a_nan_is_marked():
    loss = (set_label("bad", (Value([1.0, -1.0]) * 2).log()) * 3).sum()
    assert get_alerts(loss) == {"bad": "NaN starts here, in log"}
    assert "NaN starts at bad, in log." in str(tg.explain(loss))


def test_nan_input_nan_gradient_and_overflow_are_marked():
    assert get_alerts(Value(np.nan, label="x").exp()) == {"x": "NaN starts here, in an input"}
    broken = tg.primitive(np.sin, lambda grad, out, x: grad * np.nan, name="broken")
    loss = set_label("y", broken(Value(1.0) * 2)) * 3
    assert get_alerts(loss) == {"y": "NaN gradient starts here, in broken"}
    assert get_alerts(set_label("y", Value(1e3).exp()) * 2) == {"y": "inf starts here, in exp"}


def test_finite_graph_with_a_masked_infinity_is_not_marked():
    x = Value([[1.0], [2.0]])
    loss = nn.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
    assert get_alerts(loss, detail="primitives") == {}


def test_nan_origin_is_marked_in_a_folded_graph():
    h = Value(1.0)
    for step in range(400):
        h = (-h).sqrt() if step == 150 else h + 1
    assert list(get_alerts(h).values()) == ["NaN starts here, in sqrt"]
