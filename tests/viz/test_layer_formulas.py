"""The formulas of convolution, pooling, attention and cross-entropy evaluate to the true arrays."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import FUNCTIONS, PYTHON, draw_and_parse, evaluate, evaluate_edge, set_label
from tinygrad_ml import Value, nn
from tinygrad_ml.viz.diagram_builder import build_diagram


def evaluate_term(term, arrays, **indices):
    """Evaluate a product of indexed arrays. A pixel outside the image is padding."""
    result = 1.0
    for name, subscripts in re.findall(r"(\w+)\[([^\]]+)\]", term):
        subscripts = re.sub(r"⌊o/(\d+)⌋", r"*(o//\1)", subscripts).replace("−", "-")
        index = eval(re.sub(r"(\d)([a-z])", r"\1*\2", subscripts), {}, indices)
        is_inside = all(0 <= i < n for i, n in zip(index, arrays[name].shape, strict=True))
        result *= arrays[name][index] if is_inside else 0.0
    return result


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1}, {"padding": "same", "dilation": (1, 3)}, {"groups": 2}],
    ids=str,
)
def test_convolution_formulas_evaluate_to_output_and_weight_gradient(options):
    tg.seed(0)
    layer, x = (
        nn.Conv2d(4, 2, 2, dtype=np.float64, **options),
        Value(tg.randn(2, 4, 5, 5), label="x"),
    )
    y = set_label("y", layer(x))
    g = tg.randn(*y.shape).numpy()
    y.backward(g)
    diagram = build_diagram(y, None, "operations", 100)
    formulas = {edge.source.name: edge.formula for edge in diagram.edges}
    assert formulas["x"] == "conv_transpose2d(g, weight)"
    arrays = {"x": x.numpy(), "weight": layer.weight.numpy(), "g": g}

    term = (
        diagram.root.detail_lines[0]
        .removeprefix("y[n,o,i,j] = Σ(c,u,v) ")
        .removesuffix(" + bias[o]")
    )
    window = np.ndindex(layer.weight.shape[1:])
    output = sum(
        evaluate_term(term, arrays, n=1, o=1, i=0, j=2, c=c, u=u, v=v) for c, u, v in window
    )
    assert output + layer.bias.data[1] == pytest.approx(y.data[1, 1, 0, 2])

    term = formulas["weight"].removeprefix("Σ(n,i,j) ")
    positions = itertools.product(range(2), *map(range, y.shape[2:]))
    grad = sum(
        evaluate_term(term, arrays, o=1, c=1, u=0, v=1, n=n, i=i, j=j) for n, i, j in positions
    )
    assert grad == pytest.approx(layer.weight.grad[1, 1, 0, 1])


def test_cnn_shows_the_users_shapes_and_no_sliding_windows():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Conv2d(2, 3, 2), nn.AvgPool2d(2))
    drawing = draw_and_parse(model(tg.randn(5, 1, 10, 10).numpy()).sum())
    assert not re.search(r"windows\b|einsum", drawing.text)
    assert drawing.boxes["v1"][0] == "v1 = conv2d(x1, weight, bias)"
    assert "(5, 1, 10, 10) float32" in drawing.boxes["x1"]
    assert drawing.boxes["v2"][1] == "v2[n,c,i,j] = max(u,v) v1[n,c,2i+u,2j+v]"
    assert drawing.edges["v3", "v4"][0] == "g → g/4 at each pixel of its window"


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_formulas_evaluate_to_their_gradients(is_causal):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(3, 4)) for name in "QKV"}
    leaves = {name: Value(x, label=name) for name, x in arrays.items()}
    y, g = (
        nn.scaled_dot_product_attention(*leaves.values(), is_causal=is_causal),
        rng.normal(size=(3, 4)),
    )
    y.backward(g)
    edges = build_diagram(y, None, "operations", 100).edges
    assert len(edges) == 3
    for edge in edges:
        actual = evaluate_edge(
            edge, g=g, mask=np.tri(3), sum=lambda x, axis: x.sum(axis, keepdims=True), **arrays
        )
        np.testing.assert_allclose(actual, leaves[edge.source.name].grad, atol=1e-12)


@pytest.mark.parametrize(
    "options", [{"attn_mask": np.tri(5, dtype=bool)}, {"attn_mask": np.eye(5)}, {"dropout_p": 0.5}]
)
def test_every_attention_edge_has_a_formula(options):
    leaves = [Value(tg.randn(2, 2, 5, 4), label=name) for name in ("query", "key", "value")]
    loss = nn.scaled_dot_product_attention(*leaves, **options).sum()
    edges = build_diagram(loss, None, "operations", 100).edges
    assert all(edge.formula for edge in edges if edge.carries_gradient)


@pytest.mark.parametrize("detail", ["operations", "primitives"])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 0}, {"reduction": "sum"}], ids=str)
def test_one_hot_labels_are_named(detail, options):
    text = draw_and_parse(
        nn.cross_entropy(Value(tg.randn(4, 3)), [0, 1, 2, 1], **options), detail=detail
    ).text
    assert "onehot" in text and "mask" not in text


@pytest.mark.parametrize(
    ("loss", "target", "options"),
    [
        (nn.binary_cross_entropy_with_logits, [0, 1, 1], {}),
        (nn.binary_cross_entropy_with_logits, [0.2, 1, 0], {"pos_weight": 3.0}),
        (nn.hinge_loss, [-1, 1, 1], {}),
        (nn.mse_loss, [0, 1, 1], {}),
        (nn.l1_loss, [0, 1, 2], {}),
    ],
)
def test_loss_formulas_name_the_target_and_evaluate_to_the_gradient(loss, target, options):
    z = Value([0.3, -0.5, 2.5], label="z")
    root = loss(z, target, **options)
    root.backward()
    (edge,) = build_diagram(root, None, "operations", 100).edges
    actual = evaluate_edge(edge, g=1.0, z=z.numpy(), target=np.array(target), **options)
    np.testing.assert_allclose(actual, z.grad, rtol=1e-3)


def test_a_users_label_is_not_renamed_in_a_loss():
    loss = nn.cross_entropy(Value(tg.randn(2, 3), label="mask"), [0, 1])
    assert "softmax(mask)" in draw_and_parse(loss).text


@pytest.mark.parametrize(
    ("layer", "axis"),
    [
        (nn.LayerNorm(4, dtype=np.float64), 1),
        (nn.LayerNorm(4, elementwise_affine=False, dtype=np.float64), 1),
        (nn.RMSNorm(4, 1e-5, dtype=np.float64), 1),
        (nn.GroupNorm(1, 4, bias=False, dtype=np.float64), 1),
        (nn.BatchNorm1d(4, dtype=np.float64), 0),
    ],
    ids=["layer", "layer_without_weights", "rms", "group_without_bias", "batch"],
)
def test_normalization_formulas_evaluate_to_output_and_input_gradient(layer, axis):
    data, g = np.random.default_rng(0).normal(size=(2, 3, 4))
    arrays = {name: nn.init.normal_(weight).numpy() for name, weight in layer.named_parameters()}
    arrays |= {"x": data, "g": g, "eps": 1e-5}
    arrays |= {f.__name__: partial(f, axis=axis, keepdims=True) for f in (np.mean, np.var)}
    x = Value(data, label="x")
    y = set_label("y", layer(x))
    y.backward(g)
    diagram = build_diagram(y, None, "operations", 100)
    for line in reversed(diagram.root.detail_lines[:3]):
        name, formula = line.split(" = ")
        arrays[name] = evaluate(formula, **arrays)
    np.testing.assert_allclose(arrays["y"], y.numpy())
    (edge,) = (edge for edge in diagram.edges if edge.source.name == "x")
    np.testing.assert_allclose(evaluate_edge(edge, **arrays), x.grad)


@pytest.mark.parametrize("cell_class", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrence_equations_evaluate_to_the_next_state(cell_class):
    cell = cell_class(3, 3, dtype=np.float64)
    x, h, c = np.random.default_rng(0).normal(size=(3, 3))
    expected = tg.tree_leaves(cell(x, (h, c) if cell_class is nn.LSTMCell else h))[0]
    arrays = cell.state_dict() | {"x": x, "h": h, "c": c, "split": lambda a: a.reshape(-1, 3)}
    for line in build_diagram(expected, None, "operations", 100).root.detail_lines[:-1]:
        exec(line.translate(PYTHON), dict(FUNCTIONS), arrays)
    np.testing.assert_allclose(arrays["h"], expected.numpy())
