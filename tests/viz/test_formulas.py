"""The printed formulas are right: parsed and evaluated, they give the gradients."""

import re

import numpy as np
import pytest
from scipy import special

import tinygrad_ml as tg
from tests.engine.op_samples import CASES
from tests.engine.random_programs import generate_program
from tests.viz.helpers import draw_and_parse, evaluate, evaluate_edge, set_label
from tinygrad_ml import Value, nn
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.viz.diagram_builder import build_diagram


def get_incoming_edges(y, detail="operations"):
    diagram = build_diagram(set_label("y", y), None, detail, 100)
    return {edge.source.name: edge for edge in diagram.edges if edge.target is diagram.root}


DIFFERENTIABLE = [op for op in primitives.REGISTRY.values() if op.elementwise and op.vjp_rules[0]]


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=lambda op: op.name)
def test_each_elementwise_formula_is_the_slope_of_its_primitive(op):
    arrays = dict(zip("ab", (0.3, 0.7)[: len(op.vjp_rules)], strict=False))
    y = op(*(Value(x, label=name) for name, x in arrays.items()))
    edges = get_incoming_edges(y)
    assert set(edges) == set(arrays)
    for name, x in arrays.items():
        above, below = (op(*{**arrays, name: x + h}.values()) for h in (1e-6, -1e-6))
        slope = (above - below) / 2e-6
        assert edges[name].local_derivative == pytest.approx(slope, abs=1e-8)
        assert evaluate(edges[name].formula, y=y.data, **arrays) == pytest.approx(slope, rel=1e-3)


STEPS = [
    lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b,
    lambda a, b: -a, lambda a, b: -3 * a, lambda a, b: 1 / a, lambda a, b: a / 7,
    lambda a, b: 2 - a, lambda a, b: a**2, lambda a, b: a**-1, lambda a, b: a**1,
    lambda a, b: tg.sin(a), lambda a, b: tg.tanh(a), lambda a, b: tg.sigmoid(a),
]  # fmt: skip


@np.errstate(all="ignore")
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), (3,)], [(), (3,)], [(2, 3), (3,)]], ids=str)
def test_formulas_of_random_expressions_evaluate_to_their_gradients(shapes):
    rng, checked = np.random.default_rng(0), 0
    for _ in range(100):
        arrays = dict(zip("ab", (rng.uniform(0.5, 1.5, shape) for shape in shapes), strict=True))
        leaves = {name: Value(x, label=name) for name, x in arrays.items()}
        y = leaves["a"]
        for step in rng.choice(STEPS, 4):
            pair = [y, leaves[rng.choice(["a", "b"])]]
            y = step(*pair[:: rng.choice([1, -1])] if rng.random() < 0.3 else pair)
        y = y.sum() if y.shape and rng.random() < 0.5 else y
        if not all(np.abs(value.data).max() < 1e3 for value in topological_order(y)):
            continue
        g = rng.normal(size=y.shape) if y.shape else 1.0
        y.backward(g)
        diagram = build_diagram(set_label("y", y), None, "labels", 100)
        close = {"rtol": 2e-3, "atol": 2e-3}
        np.testing.assert_allclose(evaluate(diagram.root.definition, **arrays), y.data, **close)
        for edge in filter(lambda edge: edge.formula, diagram.edges):
            result = evaluate_edge(edge, g=g, y=y.data, **arrays)
            text = " ".join([edge.formula, *edge.temporaries])
            if "sum(broadcast" not in text and "broadcast" not in " ".join(edge.temporaries):
                expected = leaves[edge.source.name].grad
                if "broadcast" in edge.formula:
                    result = np.broadcast_to(result, expected.shape)
                assert np.shape(result) == np.shape(expected) or edge.formula == "0"
                np.testing.assert_allclose(result, expected, **close)
                checked += 1
    assert checked > 70


@pytest.mark.parametrize(
    ("function", "definition", "formula"),
    [
        (lambda z: nn.cross_entropy(z, np.arange(32) % 3), None, "g·(softmax(z) − onehot)/32"),
        (lambda z: nn.mse_loss(z, np.arange(96).reshape(32, 3)), None, "g·(z − target)/48"),
        (tg.sigmoid, "sigmoid(z)", "g·y·(1 − y)"),
        (tg.mean, "mean(z)", "broadcast(g/96)"),
        (lambda z: z * z, "z·z", "2·g·z"),
        (lambda z: z * 1.0001, "z·1.0001", "1.0001·g"),
        (lambda z: tg.vstack([z, z]), "vstack(z, z)", "g[32:64, :] + g[0:32, :]"),
        (lambda z: z.T, "zᵀ", "gᵀ"),
        (lambda z: z[4, 1], "z[4, 1]", "zeros with g at [4, 1]"),
        (lambda z: z[[0, 0]], "z[[0, 0]]", "scatter(g, [0, 0])"),
        (lambda z: tg.where(z > 0, 0.0, z), "where(mask, 0, z)", "where(mask, 0, g)"),
    ],
)
def test_formulas_read_as_in_a_textbook(function, definition, formula):
    z = Value(np.random.default_rng(0).normal(size=(32, 3)), label="z")
    edge = get_incoming_edges(function(z))["z"]
    assert edge.formula == formula
    assert definition in (None, edge.target.definition)


def test_a_matrix_product_and_a_broadcast_bias():
    x, w = Value(np.ones((4, 3)), label="x"), Value(np.ones((3, 2)), label="W")
    edges = get_incoming_edges(x @ w + Value([1, 2], label="b"), "labels")
    formulas = {name: edge.formula for name, edge in edges.items()}
    assert formulas == {"x": "g @ Wᵀ", "W": "xᵀ @ g", "b": "sum(g, axis=0)"}


def test_broadcast_scalar_sums_six_cotangents():
    s = Value(2.0, label="s")
    assert get_incoming_edges((tg.broadcast_to(s, (6,)) * 2).sum(), "labels")["s"].formula == "12"


def test_distinct_factors_with_equal_text_are_not_merged():
    z = Value(np.arange(4.0).reshape(2, 2), label="z")
    w = Value(1.0, label="w")
    formula = get_incoming_edges(w * z.mean(0) * z.mean(1), "labels")["w"].formula
    assert formula == "sum(g·mean(z)·mean(z))"


def test_formula_is_derived_from_vjp_rule(monkeypatch):
    wrong = (lambda grad, out, x: grad * (1.0 + out),)
    monkeypatch.setattr(primitives.tanh, "vjp_rules", wrong)
    assert get_incoming_edges(tg.tanh(Value(0.5, label="x")))["x"].formula == "1 + y"


def test_a_users_own_primitive():
    cbrt = tg.primitive(np.cbrt, lambda grad, out, x: grad / (3 * out**2))
    drawing = draw_and_parse(set_label("y", cbrt(Value(8.0, label="x"))))
    assert drawing.boxes["y"][0] == "y = cbrt(x)"
    assert drawing.edges["x", "y"] == ["∂y/∂x = 1/y²/3", "= 0.08333"]


def test_array_only_vjp_rule_shows_numeric_derivative():
    bessel = tg.primitive(special.j0, lambda grad, out, x: -grad * special.j1(np.asarray(x)))
    drawing = draw_and_parse(set_label("y", bessel(Value(1.0, label="x"))))
    assert drawing.edges["x", "y"] == ["∂y/∂x", "= -0.4401"]


@pytest.mark.parametrize("seed", range(10))
def test_formulas_omit_internal_primitive_names(seed):
    function, inputs = generate_program(seed)
    diagram = build_diagram(function(*map(Value, inputs)), None, "primitives", 1000)
    formulas = [edge.formula for edge in diagram.edges if edge.carries_gradient]
    assert all(formulas)
    assert not re.search(r"\b(chain|cast|check|ones_like)", " ".join(formulas))


def test_every_operation_is_drawn_with_backward_gradients():
    for case in CASES:
        leaves = [Value(x, label=f"in{i}") for i, x in enumerate(case.make_inputs())]
        results = case.call(case.get_function(tg), leaves)
        root = sum((tg.sum(tg.sin(x)) for x in results if isinstance(x, Value)), Value(0.0))
        root.backward()
        grads = {box.name: box.grad for box in build_diagram(root, None, "operations", 100).boxes}
        for leaf in leaves:
            shown = grads.get(leaf.label, 0.0)
            np.testing.assert_allclose(shown, leaf.grad, atol=1e-12, err_msg=str(case))
