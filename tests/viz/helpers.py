"""Sample graphs, a parser for the SVG of a drawing, and an evaluator for formulas."""

import re
from xml.etree import ElementTree

import numpy as np
from scipy import special

import tinygrad_ml as tg
from tinygrad_ml import Value

SVG = "{http://www.w3.org/2000/svg}"
NUMBER = r"-?[\d.]+(e-?\d+)?|NaN|-?inf"
SPECIAL_LABELS = ["\\", "<b>", "a::b", '"', "{x|y}", "</script>", "权重", "\\N", "&amp;", "$title"]


def set_label(label, value):
    value.label = label
    return value


def make_neuron():
    w, x, b = Value(-3.0, label="w"), Value(2.0, label="x"), Value(6.9, label="b")
    return set_label("y", set_label("z", w * x + b).tanh()), w, x, b


def make_special_label_graph():
    return tg.stack([Value(1.0, label=label) for label in SPECIAL_LABELS]).sum()


class ParsedDrawing:
    """The text lines of each box by name (`boxes`) and of each edge by endpoints (`edges`)."""

    def __init__(self, drawing):
        self.svg = ElementTree.fromstring(drawing.svg())
        graph = self.svg.find(f"{SVG}g")
        self.boxes, self.edges, self.fills, self.clusters, names = {}, {}, {}, [], {}
        for part in graph.findall(f"{SVG}g[@class='node']"):
            lines = _get_text_lines(part)
            name = names[part.findtext(f"{SVG}title")] = lines[0].partition(" = ")[0]
            self.boxes[name] = lines
            self.fills[name] = [shape.get("fill") for shape in part.iter(f"{SVG}polygon")]
        for part in graph.findall(f"{SVG}g[@class='edge']"):
            source, target = part.findtext(f"{SVG}title").split("->")
            self.edges[names[source], names[target]] = _get_text_lines(part)
        for part in graph.findall(f"{SVG}g[@class='cluster']"):
            self.clusters += _get_text_lines(part)
        self.caption = " ".join(" ".join(text.text for text in graph.findall(f"{SVG}text")).split())
        self.text = "\n".join(_get_text_lines(graph))

    def get_grad(self, name):
        return next(x for x in self.boxes[name] if x.startswith("grad ")).removeprefix("grad ")

    def get_grids(self, name):
        """Return the entries of a box's number grids: the values, then the gradients."""
        return [float(x) for x in self.boxes[name][1:] if re.fullmatch(NUMBER, x)]


def draw_and_parse(*args, **options):
    return ParsedDrawing(tg.draw(*args, **options))


def _get_text_lines(element):
    return [text.text.replace("\xa0", " ").strip() for text in element.iter(f"{SVG}text")]


FUNCTIONS = {
    **vars(special),
    **vars(np),
    "bessel_i": special.iv,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "Φ": special.ndtr,
    "step": lambda x: 1.0 * (x > 0),
    "relu": lambda x: np.maximum(x, 0),
    "softmax": lambda x: special.softmax(x, axis=-1),
    "broadcast": lambda x: x,
}
PYTHON = str.maketrans({"·": "*", "−": "-", "²": "**2", "³": "**3", "^": "**", "ᵀ": ".T"})
PYTHON |= str.maketrans("₁₂₃₄₅₆₇", "1234567")


def evaluate(formula, **arrays):
    return eval(formula.translate(PYTHON), dict(FUNCTIONS), arrays)


def evaluate_edge(edge, **arrays):
    for line in reversed(edge.temporaries):
        name, _, formula = line.partition(" = ")
        arrays[name.translate(PYTHON)] = evaluate(formula, **arrays)
    return evaluate(edge.formula, **arrays)
