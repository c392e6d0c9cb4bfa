"""A tuple, list or dict as the root."""

import pytest

import tinygrad_ml as tg
from tests.viz.helpers import draw_and_parse
from tinygrad_ml import Value, nn


@pytest.mark.parametrize("container", [tuple, list])
def test_independent_scalars_are_summed(container):
    x = Value(3.0, label="x")
    roots = container([x * x, 2 * x])
    drawing = draw_and_parse(roots)
    assert drawing.boxes["total"][0] == "total = sum(out[0], out[1])"
    assert drawing.get_grad("x") == "8"
    assert "∂total/∂x = 8" in draw_and_parse(roots, wrt=x).caption
    assert "∂total/∂x in total = 2 + 6 = 8" in str(tg.explain(roots))


@pytest.mark.parametrize("detail", ["operations", "labels"])
def test_intermediate_results_are_named_and_not_counted_twice(detail):
    x = Value(3.0, label="x")
    penalty, unrelated = x * x, Value([1.0, 2.0]) * x
    loss = penalty + x
    root = {"loss": loss, "parts": {"penalty": penalty, "absent": None}, "unrelated": unrelated}
    drawing = draw_and_parse(root, detail=detail)
    assert (drawing.get_grad("x"), drawing.get_grad("parts.penalty")) == ("7", "1")
    assert "grad" not in " ".join(drawing.boxes["unrelated"])
    assert "Gradients are those of loss." in drawing.caption
    assert loss.label is None and x.grad == 0


def test_arrays_alone_have_no_gradients():
    x = Value([1.0, 2.0])
    assert "No gradients" in draw_and_parse((x.exp(), x.sin())).caption
    with pytest.raises(ValueError, match="needs a scalar"):
        tg.explain((x.exp(), x.sin()))


def test_outputs_of_a_scalar_network():
    drawing = draw_and_parse(nn.scalar.MLP(2, [2])([1.0, 2.0]))
    assert {"out[0]", "out[1]", "total"} <= set(drawing.boxes)


def test_thousands_of_roots_fold():
    x = Value(1.0, label="x")
    assert draw_and_parse([x * 2 for _ in range(3000)]).get_grad("x") == "6000 (exploding)"
