"""`draw(root, wrt=w)`."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import draw_and_parse, make_neuron, set_label
from tinygrad_ml import Value, nn
from tinygrad_ml.viz.diagram_builder import build_diagram
from tinygrad_ml.viz.path_sum import sum_over_paths


def test_only_the_paths_from_the_weight_are_drawn():
    y, w, _, _ = make_neuron()
    drawing = draw_and_parse(y, wrt=w)
    assert set(drawing.edges) == {("w", "v1"), ("v1", "z"), ("z", "y")}
    assert set(drawing.boxes) == {"w", "v1", "z", "y"}
    assert "w → v1 → z → y 2 × 1 × 0.4869 = 0.9738 ∂y/∂w = 0.9738" in drawing.caption


def test_two_paths_add_up():
    x = Value(3.0, label="x")
    caption = draw_and_parse(
        set_label("y", set_label("a", x**2) * set_label("b", -x)), wrt=x
    ).caption
    assert "each of the 2 paths" in caption
    assert "x → a → y 6 × (-3) = -18 x → b → y (-1) × 9 = -9 ∂y/∂x = -27" in caption


def test_largest_paths_are_listed_and_remainder_is_summed():
    h = x = Value(0.5, label="x")
    for _ in range(20):
        h = h + 0.1 * h.sin()
    diagram = build_diagram(h, x, "operations", 100)
    title, rows = sum_over_paths(diagram, diagram.wrt)
    *parts, total = (float(row.result.removeprefix("= ")) for row in rows)
    h.backward()
    assert "1,048,576 paths" in title
    assert rows[-2].origin == "1,048,570 smaller paths"
    assert parts[0] == 1 and parts[:-1] == sorted(parts[:-1], reverse=True)
    assert sum(parts) == pytest.approx(x.grad, rel=1e-3) == total


def test_long_path_omits_unit_factors():
    h = x = Value(1.0)
    for step in range(21):
        h = h * 7 if step == 10 else h + 1
    assert " 7 = 7 " in draw_and_parse(h, wrt=x).caption


def test_array_gradient_sums_over_uses():
    w = Value([1.0, 2.0], label="w")
    caption = draw_and_parse(
        set_label("a", w * w).sum() + set_label("b", 3 * w).sum(), wrt=w
    ).caption
    assert "w → a 2·g·w = [2, 4]" in caption
    assert "w → b 3·g = [3, 3]" in caption
    assert "∂out/∂w = [5, 7]" in caption


def test_an_inner_value_and_the_root_itself():
    y = make_neuron()[0]
    assert set(draw_and_parse(y, wrt=y.inputs[0]).boxes) == {"z", "y"}
    assert draw_and_parse(y, wrt=y).get_grad("y") == "1"
    assert "y is the result itself" in draw_and_parse(y, wrt=y).caption


@pytest.mark.parametrize("detail", ["operations", "modules"])
def test_every_weight_of_a_scalar_network(detail):
    tg.seed(0)
    model = nn.scalar.MLP(2, [2, 1], activation="tanh")
    loss = sum((model(row) - 1) ** 2 for row in ([1.0, -2.0], [0.5, 0.3]))
    loss.backward()
    for weight in model.parameters():
        diagram = build_diagram(loss, weight, detail, 100)
        *rows, _ = sum_over_paths(diagram, diagram.wrt).rows
        products = [np.prod(eval(row.expression.replace("×", ","))) for row in rows]
        assert sum(products) == pytest.approx(weight.grad, rel=2e-3)
