import re

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.random_programs import generate_program
from tests.viz.helpers import ParsedDrawing, draw_and_parse, make_neuron, set_label
from tinygrad_ml import Value, nn


def test_each_step_writes_out_the_chain_rule_with_its_numbers():
    explanation = tg.explain(make_neuron()[0])
    assert len(explanation) == 6
    assert (
        "4. From v1 back to x\n"
        "   v1 = w·x, so ∂v1/∂x = w = -3\n"
        "   ∂y/∂x = ∂y/∂v1 × ∂v1/∂x = 0.4869 × (-3) = -1.461\n"
    ) in str(explanation)


def test_a_step_shows_only_the_gradients_found_so_far():
    drawing = ParsedDrawing(tg.explain(make_neuron()[0])[1])
    known = {name: drawing.get_grad(name) for name in drawing.boxes}
    assert known == {"y": "1", "z": "0.4869", "b": "?", "v1": "?", "x": "?", "w": "?"}
    assert "Step 1: From y back to z" in drawing.caption


def test_cotangents_accumulate_for_value_used_twice():
    x = Value(3.0, label="x")
    explanation = tg.explain(set_label("y", set_label("a", x**2) - x))
    assert [ParsedDrawing(step).get_grad("x") for step in explanation[-2:]] == ["-1 + …", "5"]
    assert "∂y/∂x in total = -1 + 6 = 5" in str(explanation)


@pytest.mark.parametrize("seed", range(8))
def test_the_last_step_agrees_with_the_drawing(seed):
    function, inputs = generate_program(seed, steps=4)
    root = function(*map(Value, inputs))
    assert ParsedDrawing(tg.explain(root)[-1]).boxes == draw_and_parse(root).boxes


def test_gradient_is_complete_before_propagation():
    model = nn.scalar.MLP(2, [2, 2, 1], activation="tanh")
    moves = re.findall(r"From (\S+) back to (\S+)", str(tg.explain(model([1.0, 2.0]))))
    assert len(moves) > 30
    for index, (passing_on, _) in enumerate(moves):
        assert passing_on not in [receiving for _, receiving in moves[index:]]


def test_one_gradient_ends_with_its_sum():
    y, w, _, _ = make_neuron()
    explanation = tg.explain(y, wrt=w)
    assert len(explanation) == 4
    assert str(explanation).endswith("w → v1 → z → y:  2 × 1 × 0.4869 = 0.9738\n∂y/∂w = 0.9738")


def test_arrays():
    x, w = Value([[1.0, 2.0]], label="x"), Value([[3.0], [4.0]], label="W")
    assert "∂out/∂W = xᵀ @ g = [[1], [2]]" in str(tg.explain((x @ w).sum()))


def test_leaf_has_only_initial_step():
    assert len(tg.explain(Value(1.0))) == 1


def test_saving(tmp_path):
    explanation = tg.explain(make_neuron()[0])
    assert explanation.save(tmp_path / "a.txt").read_text("utf-8") == f"{explanation}\n"
    page = explanation.save(tmp_path / "a.html").read_text("utf-8")
    assert page.startswith("<!DOCTYPE html>")
    assert not re.search(r"\b(src|href)=|url\(|@import|fetch\(", page)
    with pytest.raises(ValueError, match=r"explanation\[1\]\.save"):
        explanation.save(tmp_path / "a.svg")


def test_bad_input():
    with pytest.raises(IndexError, match="the steps are 0 to 5"):
        tg.explain(make_neuron()[0])[6]
    with pytest.raises(ValueError, match=r"has shape \(3,\).*\.sum\(\)"):
        tg.explain(Value(np.ones(3)) * 2)
    with pytest.raises(ValueError, match="is a constant"):
        tg.explain(make_neuron()[0].detach())
    with pytest.raises(TypeError, match="such as a loss"):
        tg.explain(nn.Linear(1, 1))


def test_forward_steps_substitute_numbers_and_reveal_values_in_order():
    explanation = tg.explain(make_neuron()[0], forward=True)
    assert len(explanation) == 10
    assert "1. Compute v1\n   v1 = w·x = (-3)·2 = -6\n2. Compute z\n" in str(explanation)
    text = ParsedDrawing(explanation[1]).text
    assert "value -6" in text and "value 0.9" not in text and "grad 1" not in text
    assert ParsedDrawing(explanation[-1]).boxes == draw_and_parse(make_neuron()[0]).boxes


def test_gradient_grid_appears_when_the_gradient_is_complete():
    x = Value([1.0, 2.0], label="x")
    explanation = tg.explain((x**2 + x).sum())
    assert [ParsedDrawing(step).get_grids("x") for step in explanation[-2:]] == [
        [1, 2],
        [1, 2, 3, 5],
    ]
