"""`draw(module)`."""

import numpy as np

from tests.viz.helpers import draw_and_parse
from tinygrad_ml import nn


def test_an_mlp_is_a_chain_of_layers():
    drawing = draw_and_parse(nn.MLP(2, [16, 3]))
    assert list(drawing.edges) == [("0: Linear", "1: ReLU"), ("1: ReLU", "2: Linear")]
    assert {"weight (16, 2)", "bias (16,)"} <= set(drawing.boxes["0: Linear"])
    assert "99 parameters in all" in drawing.caption


def test_module_drawing_shows_stored_gradients_and_frozen_parameters():
    model = nn.Linear(1, 1)
    model.bias.requires_grad = False
    assert "grad" not in draw_and_parse(model).text
    model(np.array([[3.0]])).backward()
    assert {"grad [[3]]", "frozen"} <= set(draw_and_parse(model).boxes["Linear"])


def test_custom_module_children_have_no_edges():
    class Pair(nn.Module):
        def __init__(self):
            self.left, self.right = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
            self.scale = nn.Parameter(1.0)

    drawing = draw_and_parse(Pair())
    assert list(drawing.edges) == [("0: Linear", "1: Tanh")]
    assert drawing.clusters == ["Pair", "right: Sequential"]
    assert "scale" in drawing.boxes["its own parameters"]
    assert "draw(model(x))" in drawing.caption


def test_a_layer_that_is_used_twice_is_drawn_twice_and_counted_once():
    layer = nn.Linear(2, 2)
    drawing = draw_and_parse(nn.Sequential(layer, layer))
    assert list(drawing.boxes) == ["0: Linear", "1: Linear"]
    assert "6 parameters in all" in drawing.caption


def test_a_scalar_network_has_one_box_for_each_layer():
    drawing = draw_and_parse(nn.scalar.MLP(2, [16, 1]))
    assert list(drawing.edges) == [("layers.0: Layer", "layers.1: Layer")]
    assert {"16 Neuron", "48 parameters"} <= set(drawing.boxes["layers.0: Layer"])


def test_a_thousand_layers_fold():
    drawing = draw_and_parse(nn.Sequential(*(nn.Linear(1, 1) for _ in range(1000))))
    assert "994 more layers" in drawing.boxes
    assert "2,000 parameters in all. Folded" in drawing.caption


def test_empty_module():
    assert list(draw_and_parse(nn.Sequential()).boxes) == ["Sequential"]
