"""Arrays entry by entry: number grids, heat maps and `index=`."""

import re

import numpy as np
import pytest
from scipy import special

import tinygrad_ml as tg
from tests.engine.random_programs import generate_program
from tests.viz.helpers import draw_and_parse, set_label
from tinygrad_ml import Value, nn
from tinygrad_ml.viz.diagram_builder import build_diagram

X = np.array([[1.0, 2.0], [3.0, 0.0], [5.0, 6.0]])
G = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]])


def get_rows(root, wrt, index, detail="operations"):
    return build_diagram(root, wrt, detail, 100, index).gradient_sum.rows


def get_results(rows):
    return [float(row.result.removeprefix("= ")) for row in rows]


def test_small_array_shows_every_value_and_gradient():
    x = Value(X, label="x")
    assert draw_and_parse((x * x).sum()).get_grids("x") == [*X.flat, *(2 * X).flat]


def test_grids_can_be_turned_off():
    x = Value([1.0, 2.0], label="x")
    lines = draw_and_parse((x * x).sum(), grids=False).boxes["x"]
    assert lines == ["x", "(2,) float64", "value [1, 2]", "grad [2, 4]"]
    assert "value [1, 2]" in tg.explain((x * x).sum(), grids=False).html()


def test_heat_map_shows_sign_and_nan_without_color():
    data = np.ones((10, 10))
    data[0, :3], data[5, 5] = -1, np.nan
    lines = draw_and_parse(Value(data, label="x")).boxes["x"]
    assert (lines.count("–"), lines.count("!")) == (3, 1)


def test_block_heat_map_preserves_a_dead_region():
    data = np.ones((400, 400)) * 1e200
    data[:, 200:] = 0
    fills = draw_and_parse(Value(data, label="x")).fills["x"]
    assert fills.count("#69768c") == 64 and fills.count("#ffffff") >= 64


def test_million_parameter_drawing_is_small():
    model = nn.MLP(784, [1024, 256, 10])
    loss = nn.cross_entropy(model(np.ones((8, 784))), np.arange(8))
    for drawing in (tg.draw(loss), tg.draw(model), tg.draw(loss, detail="neurons")):
        assert len(drawing.svg()) < 500_000


def test_entry_gradient_lists_products_and_marks_their_entries():
    x, w = Value(X, label="x", requires_grad=False), Value(np.ones((2, 3)), label="W")
    loss = set_label("L", (set_label("z", x @ w) * G).sum())
    assert get_rows(loss, w, (1, 2)) == [
        ("∂L/∂z[0,2] × x[0,1]", "3 × 2", "= 6"),
        ("∂L/∂z[1,2] × x[1,1]", "6 × 0", "= 0"),
        ("∂L/∂z[2,2] × x[2,1]", "9 × 6", "= 54"),
        ("", "∂L/∂W[1,2]", "= 60"),
    ]
    boxes = {box.name: box for box in build_diagram(loss, w, "operations", 100, (1, 2)).boxes}
    marks = {name: np.argwhere(boxes[name].marked_entries).tolist() for name in "xWz"}
    assert marks == {"x": [[0, 1], [1, 1], [2, 1]], "W": [[1, 2]], "z": [[0, 2], [1, 2], [2, 2]]}
    assert "9 × 6 = 54" in draw_and_parse(loss, wrt=w, index=(-1, -1)).caption
    assert str(tg.explain(loss, wrt=w, index=(1, 2))).endswith("∂L/∂W[1,2] = 60")


def test_entry_gradient_looks_through_a_transpose():
    x, w = Value(X, label="x"), Value(np.ones((3, 2)), label="W")
    loss = set_label("L", (set_label("z", x @ w.T) * G).sum())
    assert get_rows(loss, w, (2, 1))[0] == ("∂L/∂z[0,2] × x[0,1]", "3 × 2", "= 6")
    assert not any(
        line.startswith("grad") for line in draw_and_parse(loss, wrt=w, index=(2, 1)).boxes["x"]
    )


@pytest.mark.parametrize("detail", ["primitives", "operations", "labels", "modules"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_entry_products_sum_to_backward_gradient_in_a_cnn(detail, is_constant):
    tg.seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    x = Value(tg.randn(2, 1, 3, 3), requires_grad=not is_constant)
    loss = nn.cross_entropy(model(x), [0, 2])
    loss.backward()
    for wrt in model.parameters() + [x] * (not is_constant):
        index = tuple(length - 1 for length in wrt.shape)
        rows = get_rows(loss, wrt, index, detail)
        assert all(row.expression for row in rows)
        assert sum(get_results(rows[:-1])) == pytest.approx(wrt.grad[index], rel=5e-3, abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_entry_products_sum_to_backward_gradient_in_random_programs(seed):
    function, inputs = generate_program(seed)
    leaves = list(map(Value, inputs))
    root = function(*leaves)
    root.backward()
    index = (0,) * leaves[0].ndim
    *rows, total = get_rows(root, leaves[0], index or None)
    assert get_results([total])[0] == pytest.approx(np.asarray(leaves[0].grad)[index], rel=1e-3)
    if all(row.expression for row in rows):
        results = get_results(rows)
        assert sum(results) == pytest.approx(
            get_results([total])[0], abs=2e-3 * np.abs(results).sum()
        )


def test_large_batch_lists_largest_products_and_sums_remainder():
    w = Value([1.0, 1.0], label="w")
    rows = get_rows((np.arange(200.0).reshape(100, 2) @ w).sum(), w, (0,))
    assert get_results(rows[:8]) == list(range(184, 200, 2))
    assert rows[8:] == [("92 smaller products", "", "= 8372"), ("", "∂out/∂w[0]", "= 9900")]


def test_array_only_vjp_rule_still_gives_the_entry_total():
    gamma = tg.primitive(
        special.gammaln, lambda grad, out, x: np.asarray(grad) * special.digamma(x)
    )
    x = Value([1.0, 2.0], label="x")
    assert get_rows(gamma(x).sum(), x, (0,))[-1] == ("", "∂out/∂x[0]", "= -0.5772")


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ((0, 2), IndexError, "out of range for wrt of shape (3, 2)"),
        (0, IndexError, "one integer per axis"),
        ((0, slice(None)), TypeError, "a tuple of integers"),
        ((0.0, 1), TypeError, "a tuple of integers"),
    ],
)
@pytest.mark.parametrize("show", [tg.draw, tg.explain])
def test_invalid_index(show, index, error, message):
    x = Value(X)
    with pytest.raises(error, match=re.escape(message)):
        show(x.sum(), wrt=x, index=index)
    with pytest.raises(TypeError, match="pass wrt too"):
        show(x.sum(), index=index)
