"""Unrolled loops fold, and run forwards."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import draw_and_parse
from tinygrad_ml import Value, nn
from tinygrad_ml.viz.diagram_builder import build_diagram


def run_scalar_rnn(step_count):
    w, u, h = Value(0.5, label="w"), Value(1e-3, label="u"), 0.0
    for step in range(step_count):
        h = (u * Value(step + 1.0) + w * h).tanh()
    return h, w


def test_inputs_are_numbered_in_time_order():
    boxes = draw_and_parse(run_scalar_rnn(4)[0]).boxes
    assert [boxes[f"x{step}"][1] for step in range(1, 5)] == [
        f"value {step}" for step in range(1, 5)
    ]


@pytest.mark.parametrize("step_count", [10, 30, 3000])
def test_middle_steps_fold_into_one_box(step_count):
    root, w = run_scalar_rnn(step_count)
    drawing = draw_and_parse(root)
    assert f"steps 2 to {step_count - 1}" in drawing.boxes and len(drawing.boxes) == 13
    assert drawing.boxes[f"x{step_count}"][1] == f"value {step_count}"
    assert [after.name for _, after in build_diagram(root, None, "operations", 100).ordering].count(
        f"x{step_count}"
    ) == 1
    root.backward()
    assert float(drawing.get_grad("w")) == pytest.approx(w.grad, rel=1e-3)


def test_larger_max_nodes_unfolds_the_loop():
    assert "Folded" not in draw_and_parse(run_scalar_rnn(10)[0], max_nodes=200).caption


class GatedCell(nn.Module):
    def __init__(self):
        self.input, self.gate, self.state = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, h):
        gate = self.gate(h).sigmoid()
        return gate * h + (1 - gate) * (self.input(x) + self.state(h)).tanh()


@pytest.mark.parametrize("detail", ["operations", "modules"])
def test_encoder_and_decoder_with_a_loss_per_step_fold_separately(detail):
    encoder, decoder, h, loss = GatedCell(), GatedCell(), np.zeros((2, 4)), 0
    for x in tg.randn(30, 2, 3).numpy():
        h = encoder(x, h)
    for x in tg.randn(20, 2, 3).numpy():
        h = decoder(x, h)
        loss = loss + nn.cross_entropy(h, [0, 1])
    diagram = build_diagram(loss, None, detail, 100)
    assert {"steps 2 to 29", "steps 2 to 19"} <= {box.name for box in diagram.boxes}
    assert str(tg.explain(loss, wrt=encoder.gate.weight, index=(0, 1), detail=detail))


def test_graph_that_is_too_large_to_lay_out_is_refused():
    with pytest.raises(ValueError, match="limit of 2,000 boxes.*Lower max_nodes=100000"):
        tg.draw(sum(Value(1.0) for _ in range(3000)), max_nodes=100_000)
