"""The decision regions of a classifier on two features."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml._extras import require
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.modes import evaluation_mode, no_grad, override_mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.drawing import truncate_text
from tinygrad_ml.viz.module_diagram import is_module, is_neuron

# The color-blind-safe Okabe-Ito palette. Markers also distinguish the classes.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#555555")
MARKERS = "o^sDvPX"
MAX_CLASSES = len(COLORS) * len(MARKERS)
BATCH_SIZE = 4096


class GridPrediction(NamedTuple):
    """A model's prediction at each grid point."""

    predicted: Any
    margin: Any = 1.0  # over the runner-up; interpolates the boundary between grid points
    legend_title: str | None = None


def plot_boundary(
    model: Any,
    x: Any,
    y: Any,
    *,
    ax: Any = None,
    threshold: float | None = None,
    resolution: int = 300,
) -> Any:
    """Plot the decision regions of `model`, with the rows of `x` on top.

    Args:
        model: A fitted estimator, a module or a function. With several outputs, the class is
            their argmax. A function may also return labels.
        x: Features of shape `(n, 2)`. A data frame's columns name the axes.
        y: Labels of shape `(n,)` or `(n, 1)`.
        ax: The matplotlib axes to plot on. By default, those of a new figure.
        threshold: A single output above this selects the second class. By default 0, or 0.5 if
            the model ends in a sigmoid.
        resolution: The number of grid points along each axis.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If `x` or `y` has the wrong shape, the model returns NaN, or its outputs do
            not match the classes in `y`.
        ImportError: If the `plot` extra is not installed.

    >>> import tinygrad_ml as tg
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 0, 1]
    >>> ax = tg.plot_boundary(lambda rows: rows.sum(axis=1) - 1.5, x, y)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['0', '1']
    """
    points, labels = _validate_data(x, y)
    grid = make_grid(points, resolution)
    if hasattr(model, "predict") and not is_module(model):
        # An estimator that was fitted on a data frame requires the same columns.
        rows = type(x)(dict(zip(x.columns, grid.T, strict=True))) if hasattr(x, "columns") else grid
        prediction = GridPrediction(np.ravel(model.predict(rows)))
    else:
        prediction = classify_grid(model, grid, np.unique(labels), threshold)
    classes = np.union1d(labels, prediction.predicted)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y and the predictions have {len(classes):,} different values, and at most "
            f"{MAX_CLASSES} classes can be plotted. Is the model a classifier?"
        )

    if ax is None:
        _, ax = require("matplotlib.pyplot", "plot").subplots(figsize=(5, 4), layout="constrained")
    draw_regions(ax, grid, prediction, classes)
    draw_points(ax, points, labels, classes, getattr(x, "columns", None), prediction.legend_title)
    return ax


def make_grid(points: Any, resolution: int) -> Any:
    """Return a grid that covers `points`, as an array of shape (resolution**2, 2)."""
    axes = (_make_grid_axis(column, resolution) for column in points.T)
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)


def draw_regions(ax: Any, grid: Any, prediction: GridPrediction, classes: Any) -> list[Any]:
    """Fill the region of each class, and return the matplotlib artists."""
    artists, resolution = [], math.isqrt(len(grid))
    for index, label in enumerate(classes):
        margin = np.where(prediction.predicted == label, prediction.margin, -prediction.margin)
        region = [array.reshape(resolution, resolution) for array in (*grid.T, margin)]
        color = COLORS[index % len(COLORS)]
        artists.append(ax.contourf(*region, levels=[0, np.inf], colors=[color], alpha=0.18))
        artists.append(ax.contour(*region, levels=[0], colors="#444444", linewidths=0.8))
    return artists


def draw_points(
    ax: Any, points: Any, labels: Any, classes: Any, feature_names: Any, title: str | None = None
) -> None:
    """Scatter `points` by class, with a legend and axis labels."""
    handles = []
    for index, label in enumerate(classes):
        color, marker = COLORS[index % len(COLORS)], MARKERS[index % len(MARKERS)]
        style = {"color": color, "marker": marker, "edgecolors": "white", "linewidths": 0.5}
        handles.append(ax.scatter(*points[labels == label].T, s=36, zorder=3, **style))
    legend = ax.legend(handles, [""] * len(handles), title=title)
    for text, label in zip(legend.get_texts(), classes, strict=True):
        text.set(
            text=truncate_text(label), parse_math=False
        )  # `legend` gives "_" and "$" a meaning
    first, second = ("feature 1", "feature 2") if feature_names is None else feature_names
    ax.set_xlabel(truncate_text(first), parse_math=False)
    ax.set_ylabel(truncate_text(second), parse_math=False)


def _validate_data(x: Any, y: Any) -> tuple[Any, Any]:
    points, labels = as_operand(get_data(x)).astype(float), np.asarray(get_data(y))
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise ValueError(
            f"x has shape {points.shape}, but the plot needs rows of two features. "
            "Train the model on two columns, such as x[:, :2]."
        )
    if labels.shape not in ((len(points),), (len(points), 1)):
        raise ValueError(f"y has shape {labels.shape}: give one label for each of {len(x)} rows")
    if not np.isfinite(points).all(axis=1).any():
        raise ValueError("every row of x has a NaN or an infinity, so there is nothing to plot")
    return points, labels.ravel()


def _make_grid_axis(column: Any, resolution: int) -> Any:
    finite = column[np.isfinite(column)]
    margin = 0.1 * np.ptp(finite) or 1.0
    return np.linspace(finite.min() - margin, finite.max() + margin, resolution)


def classify_grid(model: Any, grid: Any, classes: Any, threshold: float | None) -> GridPrediction:
    """Return the class that a module or a function predicts for each row of `grid`."""
    with evaluation_mode():
        with no_grad():
            batches = [
                _call_model(model, grid[i : i + BATCH_SIZE])
                for i in range(0, len(grid), BATCH_SIZE)
            ]
        scores = np.concatenate([get_data(batch) for batch in batches]).reshape(len(grid), -1)
        if not is_module(model) and threshold is None and _are_labels(scores, classes):
            return GridPrediction(scores[:, 0])
        if threshold is None and scores.shape[1] == 1:
            threshold = 0.5 if _ends_in_sigmoid(model, grid[:2]) else 0.0
    if np.isnan(scores).any():
        raise ValueError(
            "the model returns NaN, so it predicts no class: look for NaN in its weights"
        )

    legend_title = None
    if scores.shape[1] == 1 and threshold is not None:
        scores = np.insert(scores.astype(float), 0, threshold, axis=1)
        legend_title = f"split at output {threshold:g}"
    class_labels = np.arange(scores.shape[1])
    if len(classes) == len(class_labels):
        class_labels = classes
    elif not set(classes.tolist()) <= set(
        class_labels.tolist()
    ):  # a subset means some classes are absent from y
        raise ValueError(
            f"the model chooses among {len(class_labels)} classes, but y has {len(classes)}. "
            "Pass labels that number the model's outputs from 0."
        )
    second, best = np.sort(np.clip(scores.astype(float), -1e30, 1e30), axis=1)[:, -2:].T
    return GridPrediction(class_labels[scores.argmax(axis=1)], best - second + 1e-30, legend_title)


def _are_labels(outputs: Any, classes: Any) -> bool:
    return outputs.shape[1] == 1 and set(outputs[:, 0].tolist()) <= set(classes.tolist())


def _call_model(model: Any, rows: Any) -> Any:
    if not (is_module(model) and any(map(is_neuron, model.modules()))):
        return model(rows)
    # Scalar neurons take a list of inputs. Passing columns evaluates all rows at once.
    result = model([Value(column) for column in rows.T])
    return ops.stack(result, axis=1) if isinstance(result, list) else result


def _ends_in_sigmoid(model: Any, rows: Any) -> bool:
    with override_mode(recording=True):
        result = _call_model(model, rows)
    while getattr(result, "op", None) in ("reshape", "slice", "cast"):
        result = result.inputs[0]
    return getattr(result, "op", None) == "sigmoid"
