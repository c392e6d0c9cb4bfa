"""Each result of an LSTM or an attention layer is one box, with the true gradients."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.diagram_builder import build_diagram
from tinygrad_ml.viz.multiple_results import separate_results


def run_stacked_lstms(x):
    model = nn.ModuleList(nn.LSTM(2, 2, dtype=np.float64) for _ in range(2))
    hidden, state = model[0](x)
    return hidden, model[1](hidden, state)


def run_cell_twice(x):
    cell = nn.LSTMCell(2, 2, dtype=np.float64)
    state = cell(x)
    return state[1], cell(x, state)


def run_attention(x):
    output, weights = nn.MultiheadAttention(2, 2, dtype=np.float64)(
        x, x, x, average_attn_weights=False
    )
    return weights, (output, weights)


@pytest.mark.parametrize("detail", ["operations", "modules", "labels"])
@pytest.mark.parametrize("run", [run_stacked_lstms, run_cell_twice, run_attention])
def test_edges_add_up_to_the_true_gradients(run, detail):
    tg.seed(0)
    x = tg.Value(np.random.default_rng(0).normal(size=(3, 2)), label="x")
    inner, results = run(x)
    inner.label = "inner"
    loss = sum(tg.sin(3 * y).sum() for y in tg.tree_leaves(results))
    for value, expected in zip((x, inner), tg.gradients(loss, [x, inner]), strict=True):
        for wrt in (None, value):
            diagram = build_diagram(loss, wrt, detail, 100)
            (box,) = (box for box in diagram.boxes if box.name == value.label)
            total = sum(edge.cotangent for edge in diagram.edges if edge.source is box)
            np.testing.assert_allclose([box.grad, total], [expected.numpy()] * 2)
            assert not any(box.is_collapsed for box in diagram.boxes)


def test_a_node_that_a_hook_exposes_keeps_its_whole_gradient():
    layer, x, captured = nn.MultiheadAttention(2, 1), tg.randn(3, 2), []
    layer.out_proj.register_forward_hook(lambda module, args, output: captured.extend(args))
    loss = layer(x, x, x)[0].sum() + captured[0].sum()
    (expected,) = tg.gradients(loss, captured)
    np.testing.assert_allclose(
        build_diagram(loss, captured[0], "operations", 100).wrt.grad, expected.numpy()
    )


def test_primitives_detail_shows_the_shared_nodes_once():
    loss = sum(y.sum() for y in nn.LSTMCell(2, 2)(np.ones(2)))
    boxes = build_diagram(loss, None, "primitives", 100).boxes
    assert sum(box.definition.startswith("sigmoid(") for box in boxes) == 3


def test_memory_of_a_drawing_is_linear_in_the_sequence_length():
    layer, sizes = nn.RNN(1, 16), []
    for length in (20, 200):
        loss = layer(np.ones((length, 2, 1)))[1].sum()
        trace = BackwardTrace(*separate_results({loss: ""}, None))
        sizes.append(sum(map(np.size, trace.edge_cotangents.values())))
    assert sizes[1] < 11 * sizes[0]


def test_memory_of_a_drawing_is_linear_in_the_length_of_a_scan():
    sizes = []
    for length in (20, 200):
        rows = tg.Value(np.ones((length, 16)))
        loss = tg.scan(lambda h, x: (tg.tanh(h + x), None), np.zeros(16), rows)[0].sum()
        sizes.append(sum(map(np.size, BackwardTrace({loss: ""}).edge_cotangents.values())))
    assert sizes[1] < 11 * sizes[0]


def test_edges_from_a_large_indexed_array_add_up_to_its_gradient():
    x = tg.Value(np.sin(np.arange(400.0)).reshape(20, 20), label="x")
    loss = (x[3] * x[[3, 3, 5]]).sum() + (x * x).sum()
    edges = [e for e in build_diagram(loss, None, "operations", 100).edges if e.source.name == "x"]
    loss.backward()
    assert len(edges) == 3
    np.testing.assert_allclose(sum(edge.cotangent for edge in edges), x.grad)
    assert f"∂out/∂x[3,1] = {x.grad[3, 1]:.4g}" in str(tg.explain(loss, wrt=x, index=(3, 1)))


def test_index_on_an_axis_of_length_one_is_shown():
    assert "h[0, :, :]" in tg.draw(tg.Value(np.ones((1, 1, 3)), label="h")[-1]).svg()
