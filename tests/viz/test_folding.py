import re

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import draw_and_parse
from tinygrad_ml import Value, nn


def make_chain(length):
    h = x = Value(1.0, label="x")
    for _ in range(length):
        h = h + x
    return h, x


def count_represented_nodes(drawing):
    collapsed_groups = [
        re.fullmatch(r"group \d = ([\d,]+) \w+", lines[0]) for lines in drawing.boxes.values()
    ]
    return sum(int(group[1].replace(",", "")) if group else 1 for group in collapsed_groups)


def test_100000_nodes_fold_to_a_few_boxes_that_count_them_all():
    drawing = draw_and_parse(make_chain(99_999)[0])
    assert len(drawing.boxes) <= 12
    assert "Folded from 100,000 nodes" in drawing.caption
    assert count_represented_nodes(drawing) == 100_000
    assert drawing.get_grad("x") == "1e5 (exploding)"


def test_a_wide_graph_keeps_its_labelled_input():
    terms = [Value(1.0) for _ in range(1000)] + [Value(1.0, label="mine")]
    drawing = draw_and_parse(sum(terms))
    assert "mine" in drawing.boxes
    assert count_represented_nodes(drawing) == 2002


def test_one_operation_with_thousands_of_inputs():
    drawing = draw_and_parse(tg.stack([Value(1.0) for _ in range(2000)]).sum())
    assert count_represented_nodes(drawing) == 2002 and len(drawing.boxes) <= 12


def test_one_gradient_of_a_folded_graph():
    root, x = make_chain(1000)
    assert "∂out/∂x = 1001" in draw_and_parse(root, wrt=x).caption
    explanation = tg.explain(root, wrt=x)
    assert str(explanation).startswith("Folded from 1,001 nodes")
    assert str(explanation).endswith("∂out/∂x = 1001")


def test_max_nodes_is_folding_threshold():
    root, _ = make_chain(29)
    assert "Folded" not in draw_and_parse(root, max_nodes=30).caption
    assert "Folded from 30 nodes" in draw_and_parse(root, max_nodes=29).caption


def test_a_network_folds_to_its_neurons_first():
    drawing = draw_and_parse(nn.scalar.MLP(3, [4, 4, 1])([1.0, 2.0, 3.0]))
    assert len(drawing.boxes) == 9
    assert "one box per call: 9 Neuron" in drawing.caption


def test_collapsed_group_reports_nan():
    root = sum(Value(1.0) * (np.nan if i == 200 else 1.0) for i in range(400))
    assert draw_and_parse(root).get_grad("group 1") == "1 NaN of 397"


@pytest.mark.parametrize("detail", ["operations", "labels"])
def test_formulas_that_double_at_each_step_stay_short(detail):
    h = Value(0.1, label="x")
    for _ in range(35):
        h = h * h + 0.1
    assert max(map(len, draw_and_parse(h, detail=detail).text.splitlines())) < 100
