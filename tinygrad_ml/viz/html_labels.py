"""Builders for Graphviz HTML-like labels."""

import math
from collections.abc import Iterable
from typing import Any

import graphviz

from tinygrad_ml.viz.colors import (
    BACKGROUND_COLOR,
    BORDER_COLOR,
    EXPLODING_THRESHOLD,
    MUTED_COLOR,
    PANEL_COLOR,
    TEXT_COLOR,
    ColorStyle,
    get_gradient_style,
)
from tinygrad_ml.viz.drawing import escape_label, truncate_text
from tinygrad_ml.viz.formatting import compute_rms

FONT = "Arial"  # or a metric-compatible font, so that SVG and PNG layouts agree
MAX_LINE_LENGTH = 200
CHARACTER_WIDTH = 6  # an upper bound for digits and lowercase text, in points


def create_graph(direction: str) -> graphviz.Digraph:
    """Return an empty graph with an opaque white background, legible in dark themes."""
    font = {"fontname": FONT, "fontcolor": TEXT_COLOR, "fontsize": "11"}
    page = {"rankdir": direction, "bgcolor": BACKGROUND_COLOR, "pad": "0.2", "labelloc": "b"}
    return graphviz.Digraph(
        "gradients",
        graph_attr={**font, **page, "nodesep": "0.25", "ranksep": "0.2"},
        node_attr={**font, "shape": "plain"},
        edge_attr={**font, "color": BORDER_COLOR, "arrowsize": "0.7"},
    )


def get_cluster_style(title: str, depth: int) -> dict[str, str]:
    """Return the attributes of a cluster nested in `depth` others."""
    fill = "#e9edf3" if depth % 2 else "#f7f8fa"
    outline = {"style": "rounded,filled", "color": "#d5dae2", "fillcolor": fill, "margin": "10"}
    label = f"<{make_text(truncate_text(title), color=MUTED_COLOR, bold=True)}>"
    return {**outline, "label": label, "labelloc": "t", "labeljust": "l"}


def make_text(content: str, *, color: str = TEXT_COLOR, size: int = 11, bold: bool = False) -> str:
    escaped = escape_label(content, MAX_LINE_LENGTH)
    styled = f"<b>{escaped}</b>" if bold else escaped
    return f'<font color="{color}" point-size="{size}">{styled}</font>'


def make_cell(content: str, **attributes: object) -> str:
    return f"<td{_format_attributes(attributes)}>{content}</td>"


def make_table(rows: Iterable[str], **attributes: object) -> str:
    """Return a table of `rows`, each a string of one or more cells."""
    merged_attributes = {
        "border": 0,
        "cellborder": 0,
        "cellspacing": 0,
        "cellpadding": 1,
        **attributes,
    }
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table{_format_attributes(merged_attributes)}>{body}</table>"


def format_gradient(grad: Any, summary: str, is_vanishing: bool) -> tuple[str, ColorStyle]:
    """Return the text and style of the cell that displays `grad` as `summary`."""
    magnitude = compute_rms(grad)
    status = " (vanishing)" if is_vanishing else ""
    if magnitude == 0:
        status = " (dead)"
    elif EXPLODING_THRESHOLD < magnitude < math.inf:
        status = " (exploding)"
    return f"grad {summary}{status}", get_gradient_style(magnitude)


def make_colored_cell(line: str, color_style: ColorStyle, **attributes: object) -> str:
    return make_cell(
        make_text(line, color=color_style.text_color),
        bgcolor=color_style.fill,
        cellpadding=4,
        **attributes,
    )


def make_panel(title: str, body: str) -> str:
    """Return a shaded panel with `title` above the table `body`."""
    rows = [
        make_cell(make_text(title, size=12, bold=True), align="left"),
        make_cell(body, align="left"),
    ]
    return make_table(
        [make_cell(make_table(rows, cellpadding=2))], bgcolor=PANEL_COLOR, cellpadding=6
    )


def make_text_panel(title: str, lines: list[str], min_length: int = 0, min_lines: int = 0) -> str:
    """Return a panel of `lines`, at least `min_lines` high and `min_length` characters wide."""
    width = CHARACTER_WIDTH * min(min_length, MAX_LINE_LENGTH)
    padded = lines + [""] * (min_lines - 1 - len(lines))
    rows = [make_cell(make_text(x, size=12), align="left", width=width, height=20) for x in padded]
    return make_panel(title, make_table(rows))


def make_legend() -> str:
    """Return the legend of the gradient color scale."""
    cells = [make_cell(make_text("size of gradient ", color=MUTED_COLOR, size=9))]
    for size in ("0", "1e-8", "1e-6", "1e-4", "0.01", "1", "100", "1e4", "NaN"):
        fill, text_color = get_gradient_style(float(size))
        cells.append(make_cell(make_text(size, color=text_color, size=9), bgcolor=fill, width=32))
    return make_table(["".join(cells)], cellpadding=2)


def make_caption(parts: list[str], notes: list[str]) -> str:
    """Return a graph label: the tables `parts`, then `notes` in a small font."""
    rows = [make_cell(" ", height=6)] + [make_cell(part, cellpadding=5) for part in parts]
    rows += [make_cell(make_text(note, color=MUTED_COLOR, size=10)) for note in notes]
    return f"<{make_table(rows)}>"


def _format_attributes(attributes: dict[str, object]) -> str:
    return "".join(f' {name}="{value}"' for name, value in attributes.items())
