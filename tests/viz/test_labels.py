"""Users' text stays text."""

import html

import pytest

import tinygrad_ml as tg
from tests.viz.helpers import (
    SPECIAL_LABELS,
    ParsedDrawing,
    draw_and_parse,
    make_special_label_graph,
    set_label,
)
from tinygrad_ml import Value, nn


@pytest.mark.parametrize("label", SPECIAL_LABELS)
def test_a_label_is_shown_literally_wherever_it_appears(label):
    x = Value(2.0, label=label)
    y = set_label("y", x.sin())
    for drawing in (draw_and_parse(y), draw_and_parse(y, wrt=x), ParsedDrawing(tg.explain(y)[1])):
        assert drawing.boxes[label][0] == label
        assert drawing.boxes["y"][0] == f"y = sin({label})"
        assert drawing.edges[label, "y"][0].endswith(f"= cos({label})")
    assert f"{label} → y" in draw_and_parse(y, wrt=x).caption
    assert f"back to {label}\n" in str(tg.explain(y))


@pytest.mark.parametrize("label", SPECIAL_LABELS)
def test_operation_layer_and_parameter_names_are_literal(label):
    double = tg.primitive(lambda x: 2 * x, lambda grad, out, x: 2 * grad, name=label)
    assert draw_and_parse(double(Value(1.0, label="x"))).boxes["out"][0] == f"out = {label}(x)"

    class DictModule(nn.Module):
        def __init__(self):
            self.parts = {label: nn.Linear(1, 1)}

        def forward(self, x):
            return self.parts[label](x)

    model = DictModule()
    assert f"parts.{label}: Linear" in draw_and_parse(model).boxes
    drawing = draw_and_parse(model([[1.0]]))
    assert f"parts.{label}: Linear" in drawing.clusters
    assert f"parts.{label}.bias" in drawing.boxes


def test_every_format_accepts_special_labels(tmp_path, capfd):
    for suffix in ("png", "pdf", "dot"):
        assert (
            tg.draw(make_special_label_graph()).save(tmp_path / f"a.{suffix}").stat().st_size > 1000
        )
    assert "rror" not in capfd.readouterr().err


def test_no_label_becomes_markup_in_the_page():
    explanation = tg.explain(set_label("</title><b>", make_special_label_graph()))
    page = explanation.html()
    assert page.count("</script>") == 2 and "<b>" not in page
    assert html.escape(page) in explanation._repr_html_()


@pytest.mark.parametrize("character", ["x", "&", "\\", "权"])
def test_a_label_of_20000_characters_is_shortened(character):
    x = Value(1.0, label=character * 20_000)
    y = set_label(character * 20_001, x * x)
    drawing = draw_and_parse(y, wrt=x)
    assert drawing.get_grad(character * 59 + "…") == "2"
    assert max(map(len, drawing.text.splitlines())) < 200
    assert len(str(tg.explain(y))) < 1000


@pytest.mark.parametrize("label", ["a\nb", "a\x00b", "a\x1bb", "a\ud800b"], ids=ascii)
def test_unprintable_character_becomes_space(label):
    assert "a b" in draw_and_parse(Value(1.0, label=label) * 2).boxes


@pytest.mark.parametrize("label", ["", " ", "\n"])
def test_a_blank_label_is_no_label(label):
    assert "x1" in draw_and_parse(Value(1.0, label=label) * 2).boxes
