"""Plots per-layer statistics against the epoch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ml._extras import require
from tinygrad_ml.viz.decision_boundary import MARKERS
from tinygrad_ml.viz.drawing import truncate_text

MAX_LAYER_COUNT = 12  # of more layers, an evenly spaced selection is shown
MAX_LINEAR_EPOCH_COUNT = 40  # longer runs get a logarithmic epoch axis
_LINE_STYLES = ("-", "--", ":")


def select_layers(layer_count: int) -> list[int]:
    """Return the indices of the layers to show, including the first and the last."""
    indices = np.linspace(0, layer_count - 1, min(layer_count, MAX_LAYER_COUNT))
    return indices.round().astype(int).tolist()


def plot_layer_curves(
    epochs: np.ndarray, layer_labels: Sequence[str], panels: Mapping[str, np.ndarray]
) -> Any:
    """Plot one line per layer in each panel, and return the matplotlib axes of the first.

    `panels` maps a title to an array of shape (epoch_count, layer_count). NaN is not drawn.
    """
    pyplot = require("matplotlib.pyplot", "plot")
    figure, all_axes = pyplot.subplots(
        1, len(panels), figsize=(3.5 * len(panels) + 1.7, 3.8), layout="constrained"
    )
    layers = select_layers(len(layer_labels))
    # Lightness follows depth, and so survives greyscale. Markers and dashes identify a layer.
    colors = pyplot.get_cmap("viridis")(np.linspace(0, 0.8, len(layers)))
    for axes, (title, table) in zip(all_axes, panels.items(), strict=True):
        for index, layer in enumerate(layers):
            is_shown = np.isfinite(table[:, layer])
            axes.plot(
                epochs[is_shown],
                table[is_shown, layer],
                color=colors[index],
                linestyle=_LINE_STYLES[index % len(_LINE_STYLES)],
                linewidth=1.8,
                marker=MARKERS[index % len(MARKERS)],
                markevery=max(1, int(is_shown.sum()) // 8),
            )
        axes.set_title(title)
        _set_magnitude_axis(axes, table[:, layers])
        set_epoch_axis(axes, int(epochs[-1]))
    title = (
        "layer"
        if len(layers) == len(layer_labels)
        else f"{len(layers)} of {len(layer_labels)} layers"
    )
    handles = list(all_axes[0].lines)
    legend = figure.legend(handles, [""] * len(layers), title=title, loc="outside right center")
    for text, layer in zip(legend.get_texts(), layers, strict=True):
        text.set(text=truncate_text(layer_labels[layer], 36), parse_math=False)
    return all_axes[0]


def set_epoch_axis(axes: Any, last_epoch: int) -> None:
    """Make the x axis of `axes` show the epochs from 0 to `last_epoch`."""
    if last_epoch > MAX_LINEAR_EPOCH_COUNT:
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.xaxis.set_major_formatter(
            lambda epoch, _: f"{epoch:,.0f}" if epoch < 1e4 else f"{epoch / 1e3:,.0f}k"
        )
        axes.set_xlim(-0.2, 1.2 * last_epoch)
    else:
        axes.locator_params(axis="x", integer=True)
        axes.set_xlim(-0.03 * last_epoch, 1.03 * max(last_epoch, 1))
    axes.set_xlabel("epoch")
    axes.grid(alpha=0.3)


def _set_magnitude_axis(axes: Any, table: np.ndarray) -> None:
    """Use a logarithmic y axis of at least one decade. If `table` has zeros, add a tick for 0."""
    positive = table[np.isfinite(table) & (table > 0)]
    if not positive.size:
        return
    low, high = np.floor(np.log10(positive.min())), np.floor(np.log10(positive.max())) + 1
    margin = 10 ** (0.04 * (high - low))
    if (table == 0).any():
        axes.set_yscale("symlog", linthresh=10**low, linscale=max(0.3, (high - low) / 8))
        axes.set_ylim(-0.3 * 10**low, margin * 10**high)
    else:
        axes.set_yscale("log")
        axes.set_ylim(10**low / margin, margin * 10**high)
        axes.tick_params(axis="y", which="minor", labelleft=False)
