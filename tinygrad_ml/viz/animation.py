"""An animation of a training run: the network, its loss curve and its decision regions."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml._extras import require
from tinygrad_ml.viz import colors, html_labels
from tinygrad_ml.viz.decision_boundary import GridPrediction, draw_points, draw_regions, make_grid
from tinygrad_ml.viz.drawing import Drawing, truncate_text
from tinygrad_ml.viz.explanation import read_resource
from tinygrad_ml.viz.formatting import format_compact_number
from tinygrad_ml.viz.frame_export import GIF_DPI, encode_images_as_gif, rasterize
from tinygrad_ml.viz.html_labels import make_cell, make_table, make_text
from tinygrad_ml.viz.layer_plots import select_layers, set_epoch_axis
from tinygrad_ml.viz.neurons.network import Network
from tinygrad_ml.viz.neurons.render import draw_network, list_visible_units

_FRAME_SECONDS, _LAST_FRAME_SECONDS = 0.25, 2.0
_MAX_CURVE_POINT_COUNT = 500
_MAX_DIAGRAM_WIDTH, _MAX_DIAGRAM_HEIGHT = 1000, 720  # in pixels of a GIF


class Regions(NamedTuple):
    """Labelled points of two features, and each frame's prediction on a grid that covers them."""

    points: np.ndarray
    labels: np.ndarray
    feature_names: Sequence[str] | None
    predictions: Sequence[GridPrediction]


@dataclass
class Animation:
    """One frame for each entry of `epochs`. `losses` holds the curves by name, from epoch 1."""

    epochs: Sequence[int]
    diagrams: Sequence[Drawing]
    losses: Mapping[str, Sequence[float]]
    regions: Regions | None

    def encode_html(self) -> bytes:
        """Return a self-contained page, in which all labels are text."""
        figure, frame_artists = self._plot_frames()
        for frame, artists in enumerate(frame_artists):
            for index, artist in enumerate(artists):
                artist.set_gid(f"frame-{frame}-{index}")
        output = io.StringIO()
        with require("matplotlib", "plot").rc_context({"svg.fonttype": "none"}):
            figure.savefig(output, format="svg", metadata={"Date": None})
        plots = output.getvalue()
        diagrams = [
            f'<div id="frame-{frame}-diagram">{_remove_ids(diagram.svg())}</div>'
            for frame, diagram in enumerate(self.diagrams)
        ]
        page = Template(read_resource("animation.html")).substitute(
            style=read_resource("page.css"),
            script=read_resource("animation.js"),
            diagrams="".join(diagrams),
            plots=plots[plots.index("<svg") :],
            captions=json.dumps([self._format_caption(epoch) for epoch in self.epochs]),
        )
        return page.encode()

    def encode_gif(self) -> bytes:
        """Return a looping GIF."""
        image_module = require("PIL.Image", "plot")
        figure, frame_artists = self._plot_frames()
        canvas = require("matplotlib.backends.backend_agg", "plot").FigureCanvasAgg(figure)
        images = []
        for frame, drawing in enumerate(self.diagrams):
            for other_frame, artists in enumerate(frame_artists):
                for artist in artists:
                    artist.set_visible(other_frame == frame)
            canvas.draw()
            figure.set_layout_engine("none")  # the axes must not move between frames
            plots = image_module.fromarray(np.array(canvas.buffer_rgba()))
            diagram = rasterize(drawing, _MAX_DIAGRAM_WIDTH, _MAX_DIAGRAM_HEIGHT)
            if frame == 0:  # a longer number can widen a later diagram
                diagram_width, height = diagram.width + 16, max(diagram.height, plots.height)
            image = image_module.new("RGB", (diagram_width + plots.width, height), "white")
            image.paste(
                diagram, ((diagram_width - diagram.width) // 2, (height - diagram.height) // 2)
            )
            image.paste(plots, (diagram_width, (height - plots.height) // 2))
            images.append(image)
        return encode_images_as_gif(images, _FRAME_SECONDS, _LAST_FRAME_SECONDS)

    def _format_caption(self, epoch: int) -> str:
        if epoch == 0:
            return "Before training"
        loss = self.losses["training"][epoch - 1]
        return f"Epoch {epoch:,} of {self.epochs[-1]:,}, loss {loss:.3g}"

    def _plot_frames(self) -> tuple[Any, list[list[Any]]]:
        """Return a figure with every frame on it, and the artists of each frame."""
        has_regions = self.regions is not None
        figure = require("matplotlib.figure", "plot").Figure(
            (4.4, 6.2 if has_regions else 3.6), GIF_DPI, layout="constrained"
        )
        all_axes = figure.subplots(1 + has_regions, height_ratios=(2, 3) if has_regions else None)
        loss_axes, *other_axes = np.atleast_1d(all_axes)
        frame_artists = self._plot_losses(loss_axes)
        if self.regions is not None:
            (axes,), (points, labels, feature_names, predictions) = other_axes, self.regions
            grid = make_grid(points, round(len(predictions[0].predicted) ** 0.5))
            classes = np.unique(np.concatenate([labels, *[p.predicted for p in predictions]]))
            for artists, prediction in zip(frame_artists, predictions, strict=True):
                artists += draw_regions(axes, grid, prediction, classes)
            draw_points(axes, points, labels, classes, feature_names)
        return figure, frame_artists

    def _plot_losses(self, axes: Any) -> list[list[Any]]:
        last_epoch = self.epochs[-1]
        sampled = np.geomspace(1, max(last_epoch, 1), _MAX_CURVE_POINT_COUNT).round().astype(int)
        epochs = np.union1d(sampled, self.epochs)
        epochs = epochs[(epochs > 0) & (epochs <= last_epoch)]
        curves = {name: np.array(x)[epochs - 1] for name, x in self.losses.items() if len(x)}
        axes.set_title(" ")  # reserves the space of the captions
        frame_artists = []
        for epoch in self.epochs:
            caption = self._format_caption(epoch)
            artists = [
                axes.text(0.5, 1.04, caption, ha="center", size=13, transform=axes.transAxes)
            ]
            is_past = epochs <= epoch
            for index, (name, curve) in enumerate(curves.items()):
                style = {"color": f"C{index}", "linestyle": "--" if index else "-", "label": name}
                last_point = {"marker": "o", "markevery": [-1] * bool(epoch)}
                artists += axes.plot(epochs[is_past], curve[is_past], **style, **last_point)
            frame_artists.append(artists)
        if len(curves) > 1:
            axes.legend(handles=frame_artists[-1][1:], loc="lower left")
        if curves and 0 < 20 * np.min([*curves.values()]) < np.max([*curves.values()]):
            axes.set_yscale("log")
            axes.tick_params(axis="y", which="minor", labelleft=False)
        axes.set_ylabel("loss")
        set_epoch_axis(axes, last_epoch)
        return frame_artists


def draw_networks(networks: Sequence[Network]) -> list[Drawing]:
    """Draw the textbook diagram of each network, with one scale for the line widths of all."""
    largest = 0.0
    for network in networks:
        for column, layer in enumerate(network.layers):
            inputs, units = (list_visible_units(network, c) for c in (column, column + 1))
            weights = np.abs(layer.weight[np.ix_(units, inputs)])
            largest = max(largest, weights[np.isfinite(weights)].max(initial=0.0))
    return [draw_network(network, weight_scale=largest) for network in networks]


def draw_layer_table(layer_labels: Sequence[str], columns: Mapping[str, np.ndarray]) -> Drawing:
    """Draw a row for each layer, with a cell coloured by magnitude for each of `columns`."""
    header = [make_cell(make_text(title, size=13, bold=True)) for title in ("layer", *columns)]
    rows = ["".join(header)]
    for layer in select_layers(len(layer_labels)):
        label = make_text(truncate_text(layer_labels[layer], 36), size=13)
        cells = [make_cell(label, align="left", bgcolor=colors.PANEL_COLOR)]
        for column in columns.values():
            is_missing = np.isnan(value := column[layer])
            style = colors.UNKNOWN_STYLE if is_missing else colors.get_gradient_style(value)
            text = "–" if is_missing else format_compact_number(value)
            cells.append(
                make_cell(make_text(text, color=style.text_color, size=13), bgcolor=style.fill)
            )
        rows.append("".join(cells))
    graph = html_labels.create_graph("TB")
    graph.node("layers", f"<{make_table(rows, cellpadding=7, cellspacing=3)}>")
    if (omitted_count := len(layer_labels) + 1 - len(rows)) > 0:
        graph.graph_attr["label"] = f"{omitted_count} layers in between are not shown"
    return Drawing(graph)


def _remove_ids(svg: str) -> str:
    """Remove the ids of groups, which would repeat in every frame."""
    return re.sub(r'<g id="[^"]*"', "<g", svg)
