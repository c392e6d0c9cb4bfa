import graphviz
import numpy as np
import pytest
from matplotlib.image import imread

import tinygrad_ml as tg
from tests.engine.random_programs import generate_program
from tests.viz.helpers import SVG, draw_and_parse, make_neuron, set_label
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.estimators import DecisionTree
from tinygrad_ml.viz.diagram_builder import build_diagram
from tinygrad_ml.viz.folding import DETAILS


def test_a_neuron_shows_values_gradients_and_local_derivatives():
    drawing = draw_and_parse(make_neuron()[0])
    assert drawing.boxes == {
        "w": ["w", "value -3", "grad 0.9738"],
        "x": ["x", "value 2", "grad -1.461"],
        "b": ["b", "value 6.9", "grad 0.4869"],
        "v1": ["v1 = w·x", "value -6", "grad 0.4869"],
        "z": ["z = v1 + b", "value 0.9", "grad 0.4869"],
        "y": ["y = tanh(z)", "value 0.7163", "grad 1"],
    }
    assert drawing.edges == {
        ("w", "v1"): ["∂v1/∂w = x", "= 2"],
        ("x", "v1"): ["∂v1/∂x = w", "= -3"],
        ("v1", "z"): ["∂z/∂v1", "= 1"],
        ("b", "z"): ["∂z/∂b", "= 1"],
        ("z", "y"): ["∂y/∂z = 1 − y²", "= 0.4869"],
    }


def test_drawing_is_identical_before_and_after_backward():
    y = make_neuron()[0]
    before = tg.draw(y).svg()
    y.backward()
    assert tg.draw(y).svg() == before


@pytest.mark.parametrize("show", [tg.draw, tg.explain])
def test_drawing_changes_no_gradient_and_draws_no_random_number(show):
    y, w, x, _ = make_neuron()
    x.grad = 5.0
    tg.seed(0)
    show(y), show(y, wrt=w)
    after = tg.rand().item()
    tg.seed(0)
    assert (w.grad, x.grad, y.grad, y.inputs[0].grad, after) == (0, 5, 0, 0, tg.rand().item())


@pytest.mark.parametrize("mode", [tg.no_grad, tg.detect_anomaly])
def test_drawing_is_independent_of_engine_mode(mode):
    y = make_neuron()[0]
    with mode():
        inside = tg.draw(y).svg()
    assert inside == tg.draw(y).svg()


@pytest.mark.parametrize("detail", DETAILS)
@pytest.mark.parametrize("seed", range(8))
def test_edge_cotangents_sum_to_backward_gradient(seed, detail):
    function, inputs = generate_program(seed)
    leaves = {f"in{i}": Value(x, label=f"in{i}") for i, x in enumerate(inputs)}
    root = function(*leaves.values())
    root.backward()
    for max_nodes, wrt in ((1000, None), (12, None), (1000, leaves["in0"]), (12, leaves["in0"])):
        diagram = build_diagram(root, wrt, detail, max_nodes)
        assert len(diagram.boxes) <= max_nodes
        for box in diagram.boxes:
            if box.name in leaves:
                np.testing.assert_allclose(box.grad, leaves[box.name].grad, atol=1e-12)
            if box.grad is not None and not box.is_collapsed and box is not diagram.root:
                cotangents = [edge.cotangent for edge in diagram.edges if edge.source is box]
                np.testing.assert_allclose(sum(cotangents), box.grad, atol=1e-12)


def test_caption_reports_accumulated_gradients_and_modified_weights():
    y, w, _, _ = make_neuron()
    y.backward()
    y.backward()
    optim.SGD([w], lr=1.0).step()
    drawing = draw_and_parse(y)
    assert drawing.boxes["w"] == ["w", "value -3", "grad 0.9738"]
    assert "shown as in forward: w." in drawing.caption
    assert ".grad differs for w, x, b" in drawing.caption


def test_non_scalar_root_has_gradients_only_after_backward():
    x = Value([1.0, 2.0], label="x")
    y = set_label("y", x * x)
    assert "No gradients: y is not a scalar" in draw_and_parse(y).caption
    assert not any(line.startswith("grad") for line in draw_and_parse(y).boxes["x"])
    y.backward([1.0, 10.0])
    assert draw_and_parse(y).get_grids("x") == [1, 2, 2, 40]


def test_constants_show_no_gradient():
    c = Value(3.0, label="c", requires_grad=False)
    assert draw_and_parse(c * Value(2.0)).boxes["c"] == ["c", "value 3"]
    assert "is a constant" in draw_and_parse(c * 2).caption


def test_arrays_show_their_shape_and_a_summary():
    x = Value(np.arange(-4, 6, dtype=np.float32).reshape(10, 1), label="x")
    drawing = draw_and_parse(x.relu().sum())
    summary = ["x", "(10, 1) float32", "value -4 to 5", "grad rms 0.71, 50% zero"]
    assert [line for line in drawing.boxes["x"] if line != "–"] == summary
    assert drawing.edges["x", "v1"][:2] == ["g → g·step(v1)", "size × 0.707"]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (1,), (1, 1)])
def test_empty_and_tiny_arrays(shape):
    x = Value(np.ones(shape), label="x")
    root = (x * x).tanh().sum()
    assert draw_and_parse(root).boxes["x"][1] == f"{shape} float64"
    assert "back to x" in str(tg.explain(root, wrt=x))


def test_composed_operation_is_one_box_except_at_primitive_detail():
    z = Value([[1.0, 2.0, 3.0]], label="z")
    loss = set_label("L", nn.cross_entropy(set_label("p", z.softmax()), [0]))
    titles = [lines[0] for lines in draw_and_parse(loss).boxes.values()]
    assert sorted(titles) == ["L = cross_entropy(p)", "p = softmax(z)", "z"]
    opened = draw_and_parse(loss, detail="primitives")
    assert len(opened.boxes) > 5
    assert {"softmax", "cross_entropy"} <= set(opened.clusters)


def test_parameters_are_named_and_modules_are_clusters():
    loss = nn.MLP(2, [3, 1])(np.ones((4, 2))).sum()
    drawing = draw_and_parse(loss)
    assert {"0.weight", "0.bias", "2.weight", "2.bias"} <= set(drawing.boxes)
    assert sorted(drawing.clusters) == ["0: Linear", "1: ReLU", "2: Linear", "MLP"]
    closed = draw_and_parse(loss, detail="modules")
    assert closed.boxes["v1"][0] == "v1 = Linear(x1)"
    assert closed.boxes["v1"][3].startswith("9 parameters")


def test_a_layer_that_is_used_twice_has_its_parameters_once():
    layer = nn.Linear(2, 2)
    drawing = draw_and_parse(layer(layer(np.ones((1, 2)))).sum())
    assert drawing.clusters == ["Linear", "Linear"]
    assert sum(source == "weight" for source, _ in drawing.edges) == 2


@pytest.mark.parametrize("detail", DETAILS)
def test_modules_with_escaping_intermediates_or_identity_output(detail):
    class CachingModule(nn.Module):
        def __init__(self):
            self.inner = nn.Linear(2, 2)

        def forward(self, x):
            self.kept = self.inner(x).tanh()
            return self.kept * self.kept

    model, x = nn.Sequential(CachingModule(), nn.Dropout(0.0)), Value([[1.0, 2.0]], label="x")
    loss = model(x).sum() + model[0].kept.sum()
    loss.backward()
    for wrt in (None, x, model[0].kept):
        assert tg.explain(loss, wrt=wrt, detail=detail)[-1].svg()
    shown = draw_and_parse(loss, detail=detail).get_grids("x")[2:]
    np.testing.assert_allclose([shown], x.grad, rtol=5e-2)


def test_a_weight_in_a_list_is_written_with_brackets():
    assert "w[0]·2" in draw_and_parse(nn.scalar.Neuron(1)([2.0])).text


def test_duplicate_labels_get_unique_names():
    drawing = draw_and_parse(Value(2.0, label="a") * Value(3.0, label="a") + Value(1.0, label="v1"))
    assert set(drawing.boxes) == {"a", "a#2", "v1", "v2", "out"}


def test_the_graph_of_a_gradient_shows_the_second_derivative():
    x = Value(2.0, label="x")
    (slope,) = tg.gradients(set_label("y", x**3), [x])
    drawing = draw_and_parse(slope)
    assert drawing.boxes["∂y/∂x"][1] == "value 12"
    assert drawing.get_grad("x") == "12"


def test_nondifferentiable_points_are_annotated():
    zero, one = Value(0.0, label="x"), Value(1.0, label="x")
    assert "kink" in draw_and_parse(zero.relu()).text
    assert "kink" not in draw_and_parse(one.relu()).text
    assert "a zero factor wins" in draw_and_parse(zero.sqrt() * 0).text
    assert "0·∞ cancels exactly" in draw_and_parse(zero.sqrt() ** 2).text


def test_abnormal_gradients_have_distinct_text_and_color():
    slopes = {"dead": 0.0, "vanishing": 1e-9, "fine": 1.0, "exploding": 1e9, "NaN": np.nan}
    drawing = draw_and_parse(sum(Value(1.0, label=name) * slope for name, slope in slopes.items()))
    for name in slopes:
        assert (name in drawing.get_grad(name)) == (name != "fine")
    assert len({tuple(drawing.fills[name]) for name in slopes}) == len(slopes)


def test_wide_graph_uses_vertical_layout():
    wide = nn.MLP(2, [16, 2])(np.ones((9, 2))).sum()
    for root, direction in ((make_neuron()[0], "LR"), (wide, "TB")):
        assert tg.draw(root, detail="modules").graph.graph_attr["rankdir"] == direction


def test_background_is_opaque_white(tmp_path):
    y = make_neuron()[0]
    assert draw_and_parse(y).svg.find(f"{SVG}g/{SVG}polygon").get("fill") == "#ffffff"
    pixels = imread(tg.draw(y).save(tmp_path / "a.png"))
    assert (pixels[2, 2] == 1).all() and pixels.min() < 0.2


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")],
)
def test_saving_needs_no_graphviz_program(name, start, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert tg.draw(make_neuron()[0]).save(str(tmp_path / name)).read_bytes().startswith(start)


def test_unsupported_suffix_does_not_overwrite_file(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(ValueError, match=r"\.svg, \.png, \.pdf or \.dot"):
        tg.draw(make_neuron()[0]).save(path)
    assert path.read_text() == "mine"


def test_the_digraph_can_be_edited_and_shows_in_a_notebook():
    drawing = tg.draw(make_neuron()[0])
    assert isinstance(drawing.graph, graphviz.Digraph)
    drawing.graph.node("mine", "a remark")
    assert "a remark" in drawing._repr_svg_()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y: tg.draw(y.data), TypeError, "expected a Value, got float"),
        (lambda y: tg.draw(DecisionTree()), TypeError, r"tree.draw\(\)"),
        (lambda y: tg.draw([y, "y"]), TypeError, r"got str at out\[1\]"),
        (lambda y: tg.draw({}), ValueError, "empty dict"),
        (lambda y: tg.draw(y, wrt=[y]), TypeError, "wrt must be one Value"),
        (lambda y: tg.draw(y, wrt=Value(1.0)), ValueError, "does not depend on wrt"),
        (lambda y: tg.draw(y, wrt=y.detach()), ValueError, "wrt is a constant"),
        (lambda y: tg.draw(y, detail="all"), ValueError, "'primitives', 'operations'"),
        (lambda y: tg.draw(y, max_nodes=3), ValueError, "must be at least"),
        (lambda y: tg.draw(nn.ReLU(), wrt=y), TypeError, r"draw\(loss, wrt=weight\)"),
        (lambda y: tg.jit(lambda x: tg.draw(x * y))(1.0), RuntimeError, "without tg.jit"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(make_neuron()[0])
