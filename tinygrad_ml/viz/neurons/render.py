"""Draws a `Network`. The layout depends only on its layer sizes and on which arrays it has."""

from itertools import accumulate, product
from typing import Any

import numpy as np

from tinygrad_ml.viz import colors, html_labels
from tinygrad_ml.viz.colors import ColorStyle
from tinygrad_ml.viz.drawing import Drawing, truncate_text
from tinygrad_ml.viz.formatting import (
    compute_rms,
    format_compact_number,
    format_count,
    summarize_magnitude,
)
from tinygrad_ml.viz.html_labels import make_cell, make_table, make_text
from tinygrad_ml.viz.neurons.network import Network, WeightIndex
from tinygrad_ml.viz.steps import StepState

MAX_UNIT_COUNT, ELIDED_UNIT_COUNT = 16, 6  # a wider layer shows only its first units
# Two columns get a label on each line if there are few lines and the narrower column is short.
MAX_LABELLED_WEIGHT_COUNT, MAX_LABELLED_FAN = 48, 6

# In points.
UNIT_RADIUS, LABEL_WIDTH, LABEL_HEIGHT = 24, 54, 14
MIN_UNIT_SPACING, MIN_COLUMN_GAP, LABEL_OFFSET = 92, 230, 112

_PLAIN_STYLE = ColorStyle(colors.BACKGROUND_COLOR, colors.TEXT_COLOR)


def draw_network(
    network: Network,
    state: StepState | None = None,
    panel: str | None = None,
    *,
    weight_scale: float | None = None,
) -> Drawing:
    """Draw the textbook diagram of `network`.

    Args:
        network: The arrays to display.
        state: The elements to hide or highlight, for one step of an explanation.
        panel: A Graphviz table to show under the diagram.
        weight_scale: The magnitude that gets the widest line. By default, the largest weight's.
            Fix it to make the frames of an animation comparable.

    Returns:
        The drawing.

    >>> import numpy as np
    >>> from tinygrad_ml.viz.neurons.network import DenseLayer, Network
    >>> from tinygrad_ml.viz.neurons.render import draw_network
    >>> "w 0.5" in draw_network(Network([DenseLayer(np.array([[0.5, -0.25]]))])).svg()
    True
    """
    return _NetworkRenderer(network, state or StepState(), weight_scale).render(panel)


def list_visible_units(network: Network, column: int) -> list[int]:
    """Return the units that get a circle. Column 0 holds the inputs."""
    count = _count_units(network, column)
    if count <= MAX_UNIT_COUNT:
        return list(range(count))
    units = set(range(ELIDED_UNIT_COUNT))
    match network.selection:
        case WeightIndex(layer, unit, _) if layer + 1 == column:
            units.add(unit)
        case WeightIndex(layer, _, int(input)) if layer == column:
            units.add(input)
    return sorted(units)


def list_element_ids(network: Network, column: int) -> tuple[list[str], list[str], list[str]]:
    """Return the ids of a column's circles, of its activations, and of its gradients."""
    units = list_visible_units(network, column)
    gradients = [f"layer_grad_{column}"]
    for unit in units:
        gradients += [f"delta_{column}_{unit}", f"bias_grad_{column}_{unit}"]
        if column:
            gradients += [
                f"grad_{column}_{unit}_{i}" for i in list_visible_units(network, column - 1)
            ]
    circles, activations = ([f"{x}_{column}_{unit}" for unit in units] for x in ("unit", "value"))
    return circles, activations, gradients


def _count_units(network: Network, column: int) -> int:
    return len(network.layers[column - 1].weight) if column else network.layers[0].weight.shape[1]


class _NetworkRenderer:
    def __init__(self, network: Network, state: StepState, weight_scale: float | None) -> None:
        self.network, self.state = network, state
        self.graph = html_labels.create_graph("LR")
        self.graph.engine = "neato"
        self.graph.graph_attr.update(layout="neato", inputscale="72", outputorder="edgesfirst")
        columns = range(len(network.layers) + 1)
        self.units = [list_visible_units(network, column) for column in columns]
        self.omitted_counts = [_count_units(network, c) - len(self.units[c]) for c in columns]

        # For each layer, the number of labels beside each unit of its wider column, or 0.
        self.fans = []
        for inputs, outputs in zip(self.units, self.units[1:], strict=False):
            fan = min(len(inputs), len(outputs))
            is_few = len(inputs) * len(outputs) <= MAX_LABELLED_WEIGHT_COUNT
            self.fans.append(fan if is_few and fan <= MAX_LABELLED_FAN else 0)
        if any(self.omitted_counts):  # the drawn weights are only a sample
            self.fans = [0] * len(self.fans)
        has_gradients = any(layer.weight_grad is not None for layer in network.layers)
        label_spacing = LABEL_HEIGHT * (1 + has_gradients) + 7
        self.spacing = max(MIN_UNIT_SPACING, label_spacing * (max(self.fans) + 1))
        gaps = (max(MIN_COLUMN_GAP, LABEL_OFFSET * (fan + 1)) for fan in self.fans)
        self.xs = list(accumulate(gaps, initial=0))
        row_count = max(len(self.units[c]) + bool(self.omitted_counts[c]) for c in columns)
        self.top = (row_count - 1) * self.spacing / 2 + UNIT_RADIUS + 44

        weights = [
            x.weight[np.ix_(self.units[c + 1], self.units[c])] for c, x in enumerate(network.layers)
        ]
        largest = max(np.abs(w[np.isfinite(w)]).max(initial=0.0) for w in weights)
        self.weight_scale = weight_scale or largest or 1.0

    def render(self, panel: str | None) -> Drawing:
        for column in range(len(self.units)):
            self._add_column(column)
        for column in range(1, len(self.units)):
            self._add_weights(column)
        self.graph.graph_attr["label"] = self._make_caption(panel)
        return Drawing(self.graph)

    def _make_caption(self, panel: str | None) -> str:
        network, layers = self.network, self.network.layers
        has_gradients = any(x.weight_grad is not None or x.deltas is not None for x in layers)
        notes = ["A line is a weight w: dashed if negative, and wider if larger."]
        if has_gradients:
            notes[0] += " g is the gradient of a weight or a bias b."
        if network.inputs is not None:
            notes.append("A circle holds a unit's activation.")
        if any(layer.deltas is not None for layer in layers):
            notes[-1] += f" δ = ∂{network.loss_name}/∂z, where z is the unit's weighted sum."
        panels = ([panel] if panel else []) + [html_labels.make_legend()] * has_gradients
        return html_labels.make_caption(panels, notes + network.notes)

    def _get_y(self, column: int, row: int) -> float:
        row_count = len(self.units[column]) + bool(self.omitted_counts[column])
        return ((row_count - 1) / 2 - row) * self.spacing

    def _add_column(self, column: int) -> None:
        x, layers = self.xs[column], self.network.layers
        title = "input"
        if column:
            title = "output" if column == len(layers) else f"layer {column}"
            title += f": {truncate_text(layers[column - 1].activation or 'linear', 28)}"
        self._add_node(f"title_{column}", x, self.top, make_text(title, size=13, bold=True))
        for row, unit in enumerate(self.units[column]):
            self._add_unit(column, unit, x, self._get_y(column, row))
        if omitted_count := self.omitted_counts[column]:
            text = make_text(f"… {format_count(omitted_count, 'more unit')}", size=12)
            self._add_node(f"more_{column}", x, self._get_y(column, len(self.units[column])), text)

    def _add_unit(self, column: int, unit: int, x: float, y: float) -> None:
        id, activations = f"{column}_{unit}", self.network.get_activations(column)
        is_highlighted = f"unit_{id}" in self.state.highlighted
        name = truncate_text(self.network.get_unit_name(column, unit), 16)
        self.graph.node(
            f"unit_{id}",
            f"<{make_text(name, size=13)}>" if activations is None else "",
            id=f"unit_{id}",
            pos=f"{x:.1f},{y:.1f}!",
            shape="circle",
            fixedsize="shape",
            width=str(2 * UNIT_RADIUS / 72),
            style="filled",
            fillcolor=colors.PANEL_COLOR,
            color=colors.ACCENT_COLOR if is_highlighted else colors.TEXT_COLOR,
            penwidth="3" if is_highlighted else "1.2",
        )
        if activations is not None:
            self._add_node(f"name_{id}", x, y + 12, make_text(name, color=colors.MUTED_COLOR))
            value = make_text(format_compact_number(activations[unit]), size=12, bold=True)
            self._add_node(f"value_{id}", x, y - 4, value)
        if not column:
            return
        layer, offset = self.network.layers[column - 1], UNIT_RADIUS + LABEL_HEIGHT / 2 + 2
        self._add_gradient(f"delta_{id}", x, y + offset, layer.deltas, unit, "δ ")
        if layer.bias is not None:
            shift = LABEL_WIDTH / 2 * (layer.bias_grad is not None)
            is_selected = self.network.selection == WeightIndex(column - 1, unit, None)
            text = f"b {format_compact_number(layer.bias[unit])}"
            self._add_label(
                f"bias_{id}",
                x - shift,
                y - offset,
                text,
                _PLAIN_STYLE,
                colors.ACCENT_COLOR if is_selected else colors.INACTIVE_COLOR,
            )
            self._add_gradient(f"bias_grad_{id}", x + shift, y - offset, layer.bias_grad, unit)

    def _add_weights(self, column: int) -> None:
        layer, fan = self.network.layers[column - 1], self.fans[column - 1]
        inputs, units = self.units[column - 1], self.units[column]
        left, right = self.xs[column - 1 : column + 1]
        # At this fraction of the gap, the lines are evenly spaced, so their labels cannot overlap.
        fraction = (fan if len(inputs) <= len(units) else 1) / (fan + 1)
        for (input_row, input), (unit_row, unit) in product(enumerate(inputs), enumerate(units)):
            id, weight = f"{column}_{unit}_{input}", layer.weight[unit, input]
            is_selected = self.network.selection == WeightIndex(column - 1, unit, input)
            style = self._get_line_style(weight, is_selected)
            self.graph.edge(f"unit_{column - 1}_{input}", f"unit_{column}_{unit}", **style)
            if fan or is_selected:
                t = fraction if fan else 0.5
                x = left + t * (right - left)
                y = (1 - t) * self._get_y(column - 1, input_row) + t * self._get_y(column, unit_row)
                shift = LABEL_HEIGHT / 2 * (layer.weight_grad is not None)
                text = f"w {format_compact_number(weight)}"
                self._add_label(f"weight_{id}", x, y + shift, text, _PLAIN_STYLE, style["color"])
                self._add_gradient(
                    f"grad_{id}",
                    x,
                    y - shift,
                    layer.weight_grad,
                    (unit, input),
                    outline=style["color"],
                )
        if not fan:
            x = (left + right) / 2
            text = make_text(format_count(layer.weight.size, "weight"), color=colors.MUTED_COLOR)
            self._add_node(f"layer_{column}", x, self.top - 16, text)
            if layer.weight_grad is not None:
                grad = np.ma.compressed(layer.weight_grad)
                text, color = (
                    f"grad {summarize_magnitude(grad)}",
                    colors.get_gradient_style(compute_rms(grad)),
                )
                self._add_label(f"layer_grad_{column}", x, self.top - 32, text, color)

    def _get_line_style(self, weight: float, is_selected: bool) -> dict[str, str]:
        fraction = min(abs(weight) / self.weight_scale, 1.0) if np.isfinite(weight) else 1.0
        color = colors.get_heat_style(np.sign(weight) * (0.5 + 0.5 * fraction)).fill
        return {
            "dir": "none",
            "color": colors.ACCENT_COLOR
            if is_selected
            else color
            if weight
            else colors.INACTIVE_COLOR,
            "penwidth": "4.5" if is_selected else f"{0.6 + 2.4 * fraction:.2f}",
            "style": "dashed" if weight < 0 else "solid",
        }

    def _add_gradient(
        self,
        id: str,
        x: float,
        y: float,
        grads: Any,
        index: Any,
        prefix: str = "g ",
        outline: str = colors.INACTIVE_COLOR,
    ) -> None:
        if grads is not None and (grad := grads[index]) is not np.ma.masked:
            style = colors.get_gradient_style(abs(grad))
            self._add_label(id, x, y, prefix + format_compact_number(grad), style, outline)

    def _add_label(
        self,
        id: str,
        x: float,
        y: float,
        text: str,
        style: ColorStyle,
        outline: str = colors.INACTIVE_COLOR,
    ) -> None:
        content = make_text(
            text, color=style.text_color, size=10, bold=outline == colors.ACCENT_COLOR
        )
        cell = make_cell(content, width=LABEL_WIDTH - 2, height=LABEL_HEIGHT - 2)
        table = make_table([cell], bgcolor=style.fill, border=1, color=outline, cellpadding=0)
        self._add_node(id, x, y, table)

    def _add_node(self, id: str, x: float, y: float, label: str) -> None:
        style = "invis" if id in self.state.hidden else ""
        self.graph.node(id, f"<{label}>", id=id, pos=f"{x:.1f},{y:.1f}!", style=style)
