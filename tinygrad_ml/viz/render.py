"""Converts a diagram to a Graphviz graph."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import graphviz
import numpy as np

from tinygrad_ml.viz import array_grids, colors, html_labels
from tinygrad_ml.viz.colors import ACCENT_COLOR, BORDER_COLOR, MUTED_COLOR, TEXT_COLOR, ColorStyle
from tinygrad_ml.viz.diagram import Box, Diagram, Edge, GradientSum
from tinygrad_ml.viz.drawing import Drawing, truncate_text
from tinygrad_ml.viz.formatting import (
    compute_rms,
    format_number,
    summarize_gradient,
    summarize_magnitude,
    summarize_value,
)
from tinygrad_ml.viz.html_labels import CHARACTER_WIDTH, make_cell, make_table, make_text
from tinygrad_ml.viz.notation import MAX_FORMULA_LENGTH
from tinygrad_ml.viz.steps import CellContent, StepState

ARRAY_NOTES = [
    "Between arrays, an edge shows what it does to the gradient g on the way back,",
    "and the factor by which its size (rms, the root mean square) changes.",
]
HEAT_MAP_NOTE = "Heat maps: darker is larger, – is negative, and a grey cell is a block's rms."
DENSE_NOTE = "With so many edges, each shows just its number. wrt= and explain give formulas."
PENDING_GRADIENT = CellContent("grad ?", colors.UNKNOWN_STYLE)
PAGE_WIDTH = 125  # in characters
MAX_SIDE_BY_SIDE_WIDTH = 190  # of one grid, in points
MAX_WIDE_BOX_COUNT = 16


def render_diagram(diagram: Diagram) -> Drawing:
    panels = [] if diagram.gradient_sum is None else [make_sum_table(diagram.gradient_sum)]
    panels += [html_labels.make_legend()] * (diagram.root.grad is not None)
    return _Renderer(diagram, None, {}).render(panels)


def render_step(
    diagram: Diagram, cell_lengths: Mapping[str, int], state: StepState, panel: str | None
) -> Drawing:
    """Render `state`. `cell_lengths` bounds each gradient's text, so that no step moves a box."""
    return _Renderer(diagram, state, cell_lengths).render([panel or html_labels.make_legend()])


def get_caption_notes(diagram: Diagram) -> list[str]:
    has_arrays = any(e.local_derivative is None and _format_edge_lines(e) for e in diagram.edges)
    return diagram.notes + ARRAY_NOTES * has_arrays + [DENSE_NOTE] * _is_dense(diagram)


def format_gradient_cell(box: Box, partial_sum: Any = None) -> tuple[str, ColorStyle]:
    """Return the text and style for the gradient of `box`, or for a `partial_sum` of it."""
    grad = box.grad if partial_sum is None else partial_sum
    summary = summarize_magnitude(grad) if box.shows_grid else summarize_gradient(grad)
    if partial_sum is not None:
        return f"grad {summary} + …", colors.get_gradient_style(compute_rms(grad))
    return html_labels.format_gradient(grad, summary, box.is_vanishing)


def make_sum_table(gradient_sum: GradientSum) -> str:
    rows = []
    for row in gradient_sum.rows:
        is_total = row is gradient_sum.rows[-1]
        separator = {"border": 1, "sides": "t"} if is_total else {}
        rows.append(
            make_cell(make_text(f"{row.origin}    ", color=MUTED_COLOR), align="left", **separator)
            + make_cell(make_text(row.expression, bold=is_total), align="right", **separator)
            + make_cell(make_text(row.result, bold=is_total), align="left", **separator)
        )
    body = make_table(rows, cellpadding=2, color=BORDER_COLOR)
    return html_labels.make_panel(gradient_sum.title, body)


class _Renderer:
    def __init__(
        self, diagram: Diagram, state: StepState | None, cell_lengths: Mapping[str, int]
    ) -> None:
        self.diagram, self.cell_lengths = diagram, cell_lengths
        self.is_step, self.state = state is not None, state or StepState()
        self.layouts = array_grids.choose_layouts(
            [np.shape(box.data) for box in diagram.boxes if box.shows_grid]
        )
        self.is_dense = _is_dense(diagram)

    def render(self, panels: list[str]) -> Drawing:
        graph = html_labels.create_graph(self._choose_direction())
        has_heat_map = not all(layout.shows_numbers for layout in self.layouts.values())
        notes = get_caption_notes(self.diagram) + [HEAT_MAP_NOTE] * has_heat_map
        graph.graph_attr["label"] = html_labels.make_caption(panels, notes)
        self._add_boxes(graph, self.diagram.boxes, 0)
        if self.is_dense:
            graph.graph_attr.update(ranksep="1.2", nodesep="0.1")
        use_counts = Counter(edge.source for edge in self.diagram.edges)
        for edge in self.diagram.edges:
            weight = "2" if use_counts[edge.source] == 1 else "1"  # keeps a box near its only use
            style = self._get_edge_style(edge)
            graph.edge(edge.source.id, edge.target.id, id=edge.id, weight=weight, **style)
        for before, after in self.diagram.ordering:
            graph.edge(before.id, after.id, style="invis")
        return Drawing(graph)

    def _choose_direction(self) -> str:
        """Return left-to-right if that fits `PAGE_WIDTH`, otherwise the narrower direction."""
        depths = dict.fromkeys(self.diagram.boxes, 1)
        for edge in reversed(self.diagram.edges):
            depths[edge.source] = max(depths[edge.source], depths[edge.target] + 1)
        widths = {box: self._estimate_width(box) for box in depths}
        box_widths, edge_widths, row_widths = Counter[int](), Counter[int](), Counter[int]()
        for box, depth in depths.items():
            box_widths[depth] = max(box_widths[depth], widths[box])
            row_widths[depth] += widths[box]
        for edge in self.diagram.edges:
            depth = depths[edge.target]
            for line, _ in _format_edge_lines(edge):
                edge_widths[depth] = max(edge_widths[depth], len(line))
        width = box_widths.total() + edge_widths.total()
        fits = width <= PAGE_WIDTH
        return "LR" if fits or box_widths.total() <= max(row_widths.values()) else "TB"

    def _estimate_width(self, box: Box) -> int:
        """Return the approximate width of `box`, in characters."""
        width = max(map(len, [box.name + box.definition, "grad -0.0000", *box.detail_lines]))
        if layout := self.layouts.get(np.shape(box.data)):
            grid_count = 2 if self._is_side_by_side(layout) else 1
            width = max(width, grid_count * max(16, layout.width // CHARACTER_WIDTH))
        return width

    def _is_side_by_side(self, layout: array_grids.GridLayout) -> bool:
        """Return whether a box has its gradients beside its values, and not below them."""
        is_crowded = len(self.diagram.boxes) > MAX_WIDE_BOX_COUNT
        return layout.width <= MAX_SIDE_BY_SIDE_WIDTH / (1.5 if is_crowded else 1)

    def _add_boxes(self, graph: graphviz.Digraph, boxes: list[Box], depth: int) -> None:
        """Add `boxes`, which share their first `depth` clusters."""
        boxes_by_cluster = defaultdict(list)
        for box in boxes:
            if len(box.clusters) > depth:
                boxes_by_cluster[box.clusters[depth]].append(box)
            else:
                graph.node(box.id, self._make_box_label(box), id=box.id)
        for cluster, members in boxes_by_cluster.items():
            with graph.subgraph(name=f"cluster_{members[0].id}_{depth}") as subgraph:
                subgraph.attr(**html_labels.get_cluster_style(cluster.title, depth))
                self._add_boxes(subgraph, members, depth + 1)

    def _make_box_label(self, box: Box) -> str:
        color = MUTED_COLOR if box.grad is None else TEXT_COLOR
        definition = box.definition and f" = {truncate_text(box.definition, MAX_FORMULA_LENGTH)}"
        # Padding: browsers render text slightly wider than Graphviz measures it.
        title = make_text(f" {box.name}{definition} ", color=color, size=12, bold=True)
        rows = [make_cell(title, cellpadding=4)]
        if box.alert:
            rows.append(html_labels.make_colored_cell(f" {box.alert} ", colors.NON_FINITE_STYLE))
        rows += [
            make_cell(make_text(f"  {x}  ", color=color), cellpadding=2) for x in box.detail_lines
        ]

        columns = [self._make_value_cells(box, color), self._make_gradient_cells(box)]
        layout = self.layouts.get(np.shape(box.data))
        if all(columns) and layout and self._is_side_by_side(layout):
            rows.append(
                make_cell(make_table(map("".join, zip(*columns, strict=True))), cellpadding=0)
            )
        else:
            rows += columns[0] + columns[1]

        outline: dict[str, Any] = {"border": 1, "color": BORDER_COLOR}
        if box.alert:
            outline = {"border": 4, "color": colors.NON_FINITE_STYLE.fill}
        elif box is self.diagram.wrt:
            outline = {"border": 2, "color": ACCENT_COLOR}
        if box.id in self.state.highlighted:
            outline["color"] = ACCENT_COLOR
        if box.is_collapsed:
            outline["style"] = "dashed"
        return f"<{make_table(rows, bgcolor=colors.BACKGROUND_COLOR, **outline)}>"

    def _make_value_cells(self, box: Box, color: str) -> list[str]:
        if box.is_collapsed:
            return []
        layout, id = self.layouts.get(np.shape(box.data)), f"value_{box.id}"
        line = "value" if layout and layout.shows_numbers else f"value {summarize_value(box.data)}"
        attributes = self._get_cell_attributes(id, len(line) + 2)
        text = make_text("" if id in self.state.hidden else f"  {line}  ", color=color)
        return [
            make_cell(text, cellpadding=2, **attributes),
            *self._make_grid(box, "value", box.data),
        ]

    def _make_gradient_cells(self, box: Box) -> list[str]:
        if box.grad is None:
            return []
        id = f"grad_{box.id}"
        content = (
            self.state.cells.get(id, PENDING_GRADIENT)
            if self.is_step
            else format_gradient_cell(box)
        )
        attributes = self._get_cell_attributes(id, self.cell_lengths.get(id, 0))
        cell = html_labels.make_colored_cell(*content, **attributes)
        return [cell, *self._make_grid(box, "grad", box.grad)]

    def _make_grid(self, box: Box, field: str, array: Any) -> list[str]:
        layout, id = self.layouts.get(np.shape(box.data)), f"{field}_grid_{box.id}"
        if layout is None:
            return []
        grid = array_grids.make_grid(array, layout, box.marked_entries, id in self.state.hidden)
        return [make_cell(grid, cellpadding=3, **self._get_cell_attributes(id, 0))]

    def _get_cell_attributes(self, id: str, text_length: int) -> dict[str, Any]:
        # Graphviz writes a cell's id only if the cell has a title.
        attributes = {
            "id": id,
            "title": id.partition("_")[0],
            "width": CHARACTER_WIDTH * text_length + 8,
        }
        return attributes if self.is_step else {}

    def _get_edge_style(self, edge: Edge) -> dict[str, str]:
        style, color = {}, TEXT_COLOR
        if edge.cotangent is not None:
            magnitude = compute_rms(edge.cotangent)
            style["penwidth"] = str(colors.get_pen_width(magnitude))
            style["style"] = "dashed" if magnitude == 0 else "solid"
        if not edge.carries_gradient:
            style["color"] = colors.INACTIVE_COLOR
        if self.is_step:
            directions = {} if edge.carries_gradient else {"back": "none", "both": "forward"}
            style["dir"] = directions.get(self.state.direction, self.state.direction)
        if edge.id in self.state.highlighted:
            style, color = style | {"color": ACCENT_COLOR, "penwidth": "3"}, ACCENT_COLOR
        elif edge.id in self.state.hidden:
            style["color"], color = colors.INACTIVE_COLOR, BORDER_COLOR

        lines = _format_edge_lines(edge, self.is_dense)
        rows = [make_cell(make_text(f" {line} ", color=color, bold=bold)) for line, bold in lines]
        if edge.annotation:
            rows.append(make_cell(make_text(f" {edge.annotation} ", color=ACCENT_COLOR, size=9)))
        return style | {"label": f"<{make_table(rows)}>"} if rows else style


def _is_dense(diagram: Diagram) -> bool:
    """Whether most boxes have several edges in and several out, as in a fully connected layer."""
    return sum(bool(edge.formula) for edge in diagram.edges) > 1.6 * len(diagram.boxes)


def _format_edge_lines(edge: Edge, is_dense: bool = False) -> list[tuple[str, bool]]:
    """Return the lines of an edge's label, each with whether it is bold."""
    temporaries = [(line, False) for line in edge.temporaries]
    if edge.local_derivative is not None:
        slope = format_number(edge.local_derivative)
        heading = edge.name if edge.formula in ("", slope) else f"{edge.name} = {edge.formula}"
        return (
            [(slope, True)] if is_dense else [(heading, False), (f"= {slope}", True), *temporaries]
        )
    lines = [(f"g → {edge.formula}", False), *temporaries] if edge.formula and not is_dense else []
    if edge.cotangent is not None and not edge.target.is_collapsed:
        output_rms = compute_rms(edge.target.grad)
        if 0 < output_rms < float("inf"):
            gain = format_number(compute_rms(edge.cotangent) / output_rms, 3)
            lines.append((f"size × {gain}", True))
    return lines
