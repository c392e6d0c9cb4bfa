"""The per-epoch measurements of `fit`."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from tinygrad_ml._extras import require
from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.pickling import StablePickle
from tinygrad_ml.training.layer_history import LayerHistory


@dataclass(repr=False)
class History(StablePickle):
    """The record of a run of `fit`. Each list has one entry per epoch.

    Args:
        loss: The training loss over each epoch's batches, measured while the weights changed.
        val_loss: The validation loss at the end of each epoch. Empty without validation data.
        metrics: Each metric's value at the end of each epoch, by name.
        best_epoch: With `patience`, the index of the epoch whose weights were kept.
        compiled: Whether training ran as native code.
        layers: With `record_layers=True`, the statistics of each layer.

    >>> from tinygrad_ml import History
    >>> History(loss=[0.9, 0.5], val_loss=[1.0, 0.6], metrics={"accuracy": [0.7, 0.8]})
    History(2 epochs, loss=0.5, val_loss=0.6, accuracy=0.8, compiled=False)
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int | None = None
    compiled: bool = False
    layers: LayerHistory | None = field(default=None, compare=False)

    @property
    def epochs(self) -> int:
        """The number of completed epochs."""
        return len(self.loss)

    def summary(self) -> str:
        """Format the latest losses and metrics.

        Returns:
            One line, such as "loss=0.5, val_loss=0.6".
        """
        curves = [("loss", self.loss), ("val_loss", self.val_loss), *self.metrics.items()]
        parts = [f"{name}={curve[-1]:.4g}" for name, curve in curves if curve]
        return make_printable(", ".join(parts))

    def __repr__(self) -> str:
        count = f"{self.epochs} epoch{'' if self.epochs == 1 else 's'}"
        parts = [count, self.summary(), f"compiled={self.compiled}"]
        return f"History({', '.join(filter(None, parts))})"

    def plot(self, ax: Any = None) -> Any:
        """Plot the losses by epoch, and each metric in a panel beside them.

        Args:
            ax: The matplotlib axes to draw on, which get the losses only. By default, a new figure.

        Returns:
            The matplotlib axes of the losses. Save them with `.figure.savefig(path)`.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        metric_axes = []
        if ax is None:
            panel_count = 1 + len(self.metrics)
            _, ((ax, *metric_axes),) = require("matplotlib.pyplot", "plot").subplots(
                1,
                panel_count,
                figsize=(4.6 * panel_count, 3.4),
                squeeze=False,
                layout="constrained",
            )
        self._draw_curves(ax, "loss", {"training": self.loss, "validation": self.val_loss})
        losses = self.loss + self.val_loss
        if losses and 0 < 20 * min(losses) < max(losses):
            ax.set_yscale("log")
        split_name = "validation" if self.val_loss else "training"
        for axes, (name, curve) in zip(metric_axes, self.metrics.items(), strict=False):
            self._draw_curves(axes, name, {split_name: curve})
        return ax

    def plot_layers(self) -> Any:
        """Plot each layer's activations, gradients and update-to-weight ratio by epoch.

        Returns:
            The matplotlib axes of the first panel. Save all three with `.figure.savefig(path)`.

        Raises:
            ValueError: If `fit` ran without `record_layers=True`.
            RuntimeError: If the model or the loss raised an error on the sample of rows.
            ImportError: If matplotlib is not installed.
        """
        return self._get_layers()._plot_curves()

    def save_animation(self, path: str | PathLike[str]) -> Path:
        """Write an animation of the network and its loss curve, one frame per recorded epoch.

        A chain of dense layers is drawn as units and weights, and any other model as a table of
        its layers' statistics. A classifier of two features also shows its decision regions.

        Args:
            path: The destination: .html for a page with playback controls, or .gif.

        Returns:
            `path` as a `Path`.

        Raises:
            ValueError: If the suffix is not supported, or `fit` ran without `record_layers=True`.
            RuntimeError: If the model or the loss raised an error on the sample of rows.
            ImportError: If matplotlib is not installed.
        """
        path = Path(path)
        if (suffix := path.suffix.lower()) not in (".html", ".gif"):
            raise ValueError(f"unsupported suffix in {path.name!r}: use .html or .gif")
        losses = {"training": self.loss, "validation": self.val_loss}
        animation = self._get_layers()._make_animation(losses)
        path.write_bytes(animation.encode_gif() if suffix == ".gif" else animation.encode_html())
        return path

    def _get_layers(self) -> LayerHistory:
        if self.layers is None:
            raise ValueError("this history has no layer statistics: pass record_layers=True to fit")
        return self.layers

    def _draw_curves(self, axes: Any, name: str, curves: dict[str, list[float]]) -> None:
        for label, curve in curves.items():
            if curve:
                color = "C0" if label == "training" else "C1"
                marker = "." if len(curve) <= 30 else None
                axes.plot(range(1, len(curve) + 1), curve, color=color, marker=marker, label=label)
        if self.best_epoch is not None:
            axes.axvline(self.best_epoch + 1, color="gray", linestyle=":", label="weights kept")
        axes.set_xlabel("epoch")
        axes.set_ylabel(name, parse_math=False)
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
