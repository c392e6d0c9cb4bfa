"""The textbook diagram, checked against backpropagation written in NumPy."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.viz.helpers import SPECIAL_LABELS, SVG, set_label
from tinygrad_ml import Value, nn
from tinygrad_ml.viz.neurons.network import DenseLayer, Network
from tinygrad_ml.viz.neurons.render import draw_network

rng = np.random.default_rng(0)
W1, B1, W2, B2, X, T = (rng.normal(size=n) for n in [(4, 3), 4, (2, 4), 2, (4, 3), (4, 2)])


def read_labels(drawing):
    """Return the text of each node by its id."""
    nodes = ElementTree.fromstring(drawing.svg()).iterfind(f".//{SVG}g[@class='node']")
    return {node.get("id"): "".join(x.text for x in node.iter(f"{SVG}text")) for node in nodes}


def read_numbers(drawing):
    prefixes = ("value", "delta", "weight", "bias", "grad")
    labels = read_labels(drawing)
    return {id: float(text.split()[-1]) for id, text in labels.items() if id.startswith(prefixes)}


def compute_expected_numbers(example):
    hidden = np.tanh(X @ W1.T + B1)
    output = hidden @ W2.T + B2
    delta2 = 2 * (output - T)
    delta1 = delta2 @ W2 * (1 - hidden**2)
    arrays = {
        "value_0": X[example], "value_1": hidden[example], "value_2": output[example],
        "delta_1": delta1[example], "delta_2": delta2[example],
        "weight_1": W1, "weight_2": W2, "grad_1": delta1.T @ X, "grad_2": delta2.T @ hidden,
        "bias_1": B1, "bias_2": B2, "bias_grad_1": delta1.sum(0), "bias_grad_2": delta2.sum(0),
    }  # fmt: skip
    return {
        "_".join(map(str, (name, *index))): entry
        for name, array in arrays.items()
        for index, entry in np.ndenumerate(array)
    }


def make_tensor_model():
    model = nn.MLP(3, [4, 2], activation="tanh")
    model.load_state_dict({"0.weight": W1, "0.bias": B1, "2.weight": W2, "2.bias": B2})
    return model


def make_scalar_model():
    model = nn.scalar.MLP(3, [4, 2], activation="tanh")
    for layer, weight, bias in zip(model, (W1, W2), (B1, B2), strict=True):
        for neuron, row, entry in zip(layer.neurons, weight, bias, strict=True):
            for parameter, data in zip([*neuron.w, neuron.b], [*row, entry], strict=True):
                parameter.data = data
    return model


def sum_scalar_losses(model):
    return sum(
        (y - t) ** 2
        for x, row in zip(X, T, strict=True)
        for y, t in zip(model(x), row, strict=True)
    )


def build_module_loss():
    return nn.mse_loss(make_tensor_model()(X), T, reduction="sum")


def build_row_by_row_loss():
    model = make_tensor_model()
    return sum(((model(x) - t) ** 2).sum() for x, t in zip(X, T, strict=True))


def build_row_major_loss():
    hidden = tg.tanh(Value(X) @ Value(W1.T) + Value(B1))
    return ((Value(B2) + hidden @ Value(W2).T - T) ** 2).sum()


def build_column_major_loss():
    hidden = tg.tanh(Value(W1) @ Value(X.T) + Value(B1[:, None]))
    return ((Value(W2) @ hidden + Value(B2).reshape(2, 1) - T.T) ** 2).sum()


def build_transposed_loss():
    hidden = tg.tanh((Value(W1) @ X.T).T + Value(B1))
    return (((Value(W2) @ hidden.T).T + Value(B2) - T) ** 2).sum()


def build_scalar_module_loss():
    return sum_scalar_losses(make_scalar_model())


def build_hand_written_scalar_loss():
    layers = [
        [(list(map(Value, row)), Value(b)) for row, b in zip(weight, bias, strict=True)]
        for weight, bias in ((W1, B1), (W2, B2))
    ]

    def apply_layer(layer, inputs):
        return [sum(x * w for x, w in zip(inputs, row, strict=True)) + b for row, b in layer]

    return sum_scalar_losses(
        lambda x: apply_layer(layers[1], [z.tanh() for z in apply_layer(layers[0], x)])
    )


@pytest.mark.parametrize("example", [0, 2, -1])
@pytest.mark.parametrize(
    "build_loss",
    [
        build_module_loss,
        build_row_by_row_loss,
        build_row_major_loss,
        build_column_major_loss,
        build_transposed_loss,
        build_scalar_module_loss,
        build_hand_written_scalar_loss,
    ],
)
def test_every_number_matches_numpy_backpropagation(build_loss, example):
    drawing = tg.draw(build_loss(), detail="neurons", example=example)
    assert read_numbers(drawing) == pytest.approx(compute_expected_numbers(example), rel=0.05)
    labels = read_labels(drawing)
    assert (labels["title_1"].lower(), labels["title_2"]) == ("layer 1: tanh", "output: linear")


@pytest.mark.parametrize("make_model", [make_tensor_model, make_scalar_model])
def test_model_shows_weights_and_then_stored_gradients(make_model):
    model, expected = make_model(), compute_expected_numbers(0)
    parameters = {id: x for id, x in expected.items() if not id.startswith(("value", "delta"))}
    weights = {id: x for id, x in parameters.items() if "grad" not in id}
    assert read_numbers(tg.draw(model, detail="neurons")) == pytest.approx(weights, rel=0.05)
    sum_scalar_losses(model).backward()
    assert read_numbers(tg.draw(model, detail="neurons")) == pytest.approx(parameters, rel=0.05)


def test_custom_module_is_drawn_in_call_order_and_is_not_modified():
    class Reversed(nn.Module):
        def __init__(self):
            self.last, self.dropout, self.first = nn.Linear(5, 1), nn.Dropout(0.5), nn.Linear(2, 5)

        def forward(self, x):
            return self.last(self.dropout(self.first(x).relu())).sigmoid()

    model = Reversed()
    model.first.weight.requires_grad = False
    tg.seed(0)
    with tg.no_grad():
        labels = read_labels(tg.draw(model, detail="neurons"))
    next_random = tg.rand().item()
    tg.seed(0)
    assert (labels["title_1"], labels["title_2"]) == ("layer 1: relu", "output: sigmoid")
    assert "weight_1_4_1" in labels and model.training and next_random == tg.rand().item()


def test_caption_reports_frozen_layers_that_are_not_in_the_graph():
    model = make_tensor_model()
    assert "Frozen" not in tg.draw(model(X).sum(), detail="neurons").svg()
    model[0].weight.requires_grad = model[0].bias.requires_grad = False
    assert "Frozen layers" in tg.draw(model(X).sum(), detail="neurons").svg()


def test_normalization_between_layers_is_named_in_the_heading():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 1))
    for root in (model, model(X).sum()):
        assert (
            read_labels(tg.draw(root, detail="neurons"))["title_1"] == "layer 1: BatchNorm1d, ReLU"
        )


def test_single_neuron_keeps_its_input_labels():
    for label in SPECIAL_LABELS:
        x, w, b = Value(2.0, label=label), Value(-3.0, label="w"), Value(6.9, label="b")
        labels = read_labels(tg.draw((x * w + b).tanh(), detail="neurons"))
        assert (labels["name_0_0"], labels["grad_1_0_0"]) == (label, "g 0.974")


def test_weight_gradient_includes_a_penalty():
    model = make_scalar_model()
    loss = sum_scalar_losses(model) + 10 * sum(p * p for p in model.parameters())
    expected = compute_expected_numbers(0)["grad_1_0_0"] + 20 * W1[0, 0]
    assert read_numbers(tg.draw(loss, detail="neurons"))["grad_1_0_0"] == pytest.approx(
        expected, rel=0.01
    )


def test_labels_fit_a_slide_and_do_not_overlap():
    svg = ElementTree.fromstring(tg.draw(build_module_loss(), detail="neurons").svg())
    width, height = (float(svg.get(name).removesuffix("pt")) for name in ("width", "height"))
    assert width * 4 / 3 < 1280 and height < width
    outlines = svg.iterfind(f".//{SVG}g[@class='node']/{SVG}polygon[@fill='none']")
    corners = np.array([[p.split(",") for p in x.get("points").split()] for x in outlines], float)
    low, high = corners.min(axis=1), corners.max(axis=1)
    overlaps = (np.minimum(high, high[:, None]) - np.maximum(low, low[:, None]) > 3).all(axis=2)
    assert overlaps.sum() == len(corners) == 2 * 20 + 3 * 6


def test_explanation_has_one_step_per_layer():
    loss = build_module_loss()
    assert len(tg.explain(loss, detail="neurons")) == 3
    steps = [read_numbers(step) for step in tg.explain(loss, detail="neurons", forward=True)]
    first_steps = {id: min(i for i, step in enumerate(steps) if id in step) for id in steps[-1]}
    ids = [
        "weight_2_0_0",
        "value_0_0",
        "value_1_0",
        "value_2_0",
        "delta_2_0",
        "grad_2_0_0",
        "grad_1_0_0",
    ]
    assert [first_steps[id] for id in ids] == [0, 0, 1, 2, 3, 3, 4]


@pytest.mark.parametrize("build_loss", [build_module_loss, build_scalar_module_loss])
def test_worked_examples_evaluate_to_their_results(build_loss):
    text = str(tg.explain(build_loss(), detail="neurons", forward=True))
    equations = re.findall(r"= ([-\d.()e ]+[×·][-\d.()e ×·+]+) = (-?[\d.e-]+)", text)
    assert len(equations) == 5
    for expression, result in equations:
        actual = eval(expression.replace("×", "*").replace("·", "*"))
        assert actual == pytest.approx(float(result), rel=0.02, abs=0.01)


def test_selected_weight_is_shown_in_a_layer_that_is_too_wide_to_draw():
    model = nn.MLP(100, [50, 2])
    loss = set_label("loss", model(tg.randn(100)).sum())
    drawing = tg.draw(loss, detail="neurons", wrt=model[0].weight, index=(40, 70))
    assert read_numbers(drawing)["weight_1_40_70"] == pytest.approx(
        model[0].weight.data[40, 70], rel=0.05
    )
    assert read_labels(drawing)["more_0"] == "… 93 more units"
    assert "The weight from x₇₁ to h₄₁: ∂loss/∂w = δ × x₇₁" in drawing.svg()


def test_plain_arrays_give_the_same_layout_for_any_weights():
    networks = [Network([DenseLayer(scale * W1, B1, "tanh")]) for scale in (0.0, 1e-7, np.nan)]
    sources = [draw_network(network, weight_scale=1.0).graph.source for network in networks]
    assert len({tuple(re.findall(r'pos="[^"]+"', source)) for source in sources}) == 1


def run_residual(x):
    return nn.Linear(3, 1)(x + nn.Linear(3, 3)(x).relu()).sum()


def run_recurrent(x):
    layer, h = nn.Linear(3, 3), x
    return nn.Linear(3, 1)(layer(h := layer(h).tanh()) + h).sum()


@pytest.mark.parametrize(
    ("make_root", "message"),
    [
        (lambda: nn.Linear(3, 1)(X).detach(), "root is a constant"),
        (lambda: Value(1.0).exp(), "no weighted sum"),
        (lambda: run_residual(X), "skip connection"),
        (lambda: run_residual(Value(X)), "skip connection"),
        (lambda: run_recurrent(X), "skip or a recurrent connection"),
        (lambda: (nn.Linear(3, 1)(X) * nn.Linear(3, 1)(X)).sum(), "several branches"),
        (lambda: nn.Linear(2, 1)(nn.Conv2d(1, 1, 2)(X[None])).sum(), "another type of layer"),
        (lambda: nn.Linear(4, 1)(nn.Linear(3, 4)(X).T).sum(), "is rearranged"),
        (lambda: nn.Conv2d(1, 1, 2), "does not accept one row"),
        (lambda: nn.ReLU(), "does not accept one row"),
        (lambda: nn.MLP(1, [1] * 13), "at most 12 layers"),
    ],
)
def test_other_structures_are_refused(make_root, message):
    with pytest.raises(ValueError, match=message):
        tg.draw(make_root(), detail="neurons")


def test_invalid_options():
    model, x = make_tensor_model(), Value(X)
    loss = model(x).sum()
    with pytest.raises(IndexError, match="example=4 is out of range for a batch of 4"):
        tg.draw(loss, detail="neurons", example=4)
    with pytest.raises(ValueError, match='needs detail="neurons"'):
        tg.draw(loss, example=1)
    with pytest.raises(TypeError, match=r"index=\(0, 0\)"):
        tg.draw(loss, detail="neurons", wrt=model[0].weight)
    with pytest.raises(ValueError, match="not a weight or a bias"):
        tg.draw(loss, detail="neurons", wrt=x, index=(0, 0))
