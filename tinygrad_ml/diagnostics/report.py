"""The result of `diagnose`, as text, HTML and a plot."""

import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_ml._extras import require
from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.pickling import StablePickle, reduce_named_tuple

type Code = Literal[
    "dead_units",
    "saturated_units",
    "vanishing_gradient",
    "exploding_gradient",
    "unused_parameter",
    "non_finite",
    "double_softmax",
    "learning_rate_too_high",
    "unscaled_input",
]

_HEADINGS = ("weight", "output rms", "gradient rms", "gradient gain")
_MAX_TABLE_ROW_COUNT = 24
_MAX_TICK_COUNT = 16
_TEXT_WIDTH = 100
_NORMAL_COLOR, _FINDING_COLOR = "#6fa3d6", "#b03e08"  # distinct in greyscale too


class Finding(NamedTuple):
    """One problem that `diagnose` found.

    Attributes:
        code: The kind of problem, such as "dead_units".
        layer: A name from `model.named_modules()`, or None for the data, loss or optimiser.
        message: The evidence and the fix.
    """

    code: Code
    layer: str | None
    message: str

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)


class LayerStatistics(NamedTuple):
    layer: str
    weight_name: str
    output_rms: float
    gradient_rms: float  # of the weight
    gain: float  # the norm of the gradient at the layer's output, over that at the model's

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)


class ActivationStatistics(NamedTuple):
    layer: str
    state: Literal["dead", "saturated"]
    fraction: float

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)


class Trial(NamedTuple):
    lr: float
    losses: np.ndarray  # before each step

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)


@dataclass(repr=False, eq=False)
class Diagnosis(StablePickle):
    """The result of `diagnose`. It is truthy if there is no finding, and prints as a report.

    Attributes:
        findings: The problems, causes before their symptoms. Empty for a healthy model.
    """

    findings: list[Finding]
    _summary: str = field(default="", init=False)
    _notes: list[str] = field(default_factory=list, init=False)
    _layers: list[LayerStatistics] = field(default_factory=list, init=False)
    _activations: list[ActivationStatistics] = field(default_factory=list, init=False)
    _trials: list[Trial] = field(default_factory=list, init=False)

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        paragraphs = [self._format_headline()]
        for title, messages in self._group_findings().items():
            lines = [
                textwrap.fill(message, _TEXT_WIDTH, initial_indent="  ", subsequent_indent="  ")
                for message in messages
            ]
            paragraphs.append("\n".join([title, *lines]))
        paragraphs += [textwrap.fill(note, _TEXT_WIDTH) for note in self._notes]
        if self._layers:
            rows = [_HEADINGS, *self._format_rows()]
            width = max(len(row[0]) for row in rows)
            lines = [
                name.ljust(width) + "".join(c.rjust(15) for c in cells) for name, *cells in rows
            ]
            paragraphs.append("\n".join(lines))
        return make_printable("\n\n".join(paragraphs))

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{escape(self._format_headline())}</b></p>"]
        style = f"border-left:4px solid {_FINDING_COLOR};padding-left:0.8em;max-width:48em"
        for title, messages in self._group_findings().items():
            text = "<br>".join(map(escape, messages))
            parts.append(f'<p style="{style}"><b>{escape(title)}</b><br>{text}</p>')
        parts += [f"<p>{escape(note)}</p>" for note in self._notes]
        if self._layers:
            rows = [_format_html_row(cells, "td") for cells in self._format_rows()]
            parts.append(f"<table>{_format_html_row(_HEADINGS, 'th')}{''.join(rows)}</table>")
        return f"<div>{''.join(parts)}</div>"

    def plot(self) -> Any:
        """Plot each layer's output scale, gradient gain and inactive units, and the trial steps.

        Layers that a finding names are dark, and marked with a cross or hatched.

        Returns:
            The first panel's matplotlib axes, whose `.figure` is a new figure with every panel.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        panels = [
            (self._plot_outputs, self._layers),
            (self._plot_gains, self._layers),
            (self._plot_activations, self._activations),
            (self._plot_trials, self._trials),
        ]
        plotters = [plotter for plotter, data in panels if data] or [self._plot_text]
        names = [layer.weight_name for layer in self._layers]
        label_height = 0.07 * max(map(len, names), default=0)  # in inches, for vertical labels
        figure, axes = require("matplotlib.pyplot", "plot").subplots(
            ncols=len(plotters),
            figsize=(max(3.3 * len(plotters), 8), 3.2 + label_height),
            layout="constrained",
            squeeze=False,
        )
        codes = ", ".join(dict.fromkeys(finding.code for finding in self.findings))
        figure.suptitle(f"diagnose: {codes or 'no findings'}")
        for plotter, ax in zip(plotters, axes[0], strict=True):
            plotter(ax)
        return axes[0, 0]

    def _format_headline(self) -> str:
        count = len(self.findings)
        headline = f"diagnose: {count or 'no'} finding{'' if count == 1 else 's'}"
        return f"{headline} ({self._summary})" if self._summary else headline

    def _group_findings(self) -> dict[str, list[str]]:
        """Return the messages by title. Of many layers with one code, only the first get one."""
        groups: dict[str, list[str]] = {}
        for code in dict.fromkeys(finding.code for finding in self.findings):
            findings = [finding for finding in self.findings if finding.code == code]
            for _, layer, message in findings[:3]:
                location = "" if layer is None else f" in {_describe_layer(layer)}"
                messages = groups.setdefault(code + location, [])
                messages.append(message)
            if other_layers := [_describe_layer(finding.layer) for finding in findings[3:]]:
                messages.append(f"Likewise in {', '.join(other_layers)}.")
        return groups

    def _format_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            (name, *(f"{number:.2e}" for number in numbers)) for _, name, *numbers in self._layers
        ]
        if len(rows) > _MAX_TABLE_ROW_COUNT:
            count = _MAX_TABLE_ROW_COUNT // 2
            rows[count:-count] = [(f"({len(rows) - 2 * count} more)", "...", "...", "...")]
        return rows

    def _get_layers_with(self, *codes: Code) -> set[str | None]:
        return {finding.layer for finding in self.findings if finding.code in codes}

    def _plot_outputs(self, ax: Any) -> None:
        self._plot_by_layer(ax, [layer.output_rms for layer in self._layers])
        ax.set_title("Output rms")

    def _plot_gains(self, ax: Any) -> None:
        self._plot_by_layer(ax, [layer.gain for layer in self._layers])
        names = self._get_layers_with("vanishing_gradient", "exploding_gradient")
        for index, layer in enumerate(self._layers):
            if layer.layer in names and layer.gain > 0:
                ax.plot(index, layer.gain, "X", color=_FINDING_COLOR, markersize=12)
        ax.set_title("Gradient, relative to the output's")

    def _plot_by_layer(self, ax: Any, values: list[float]) -> None:
        """Plot `values` on a log scale that includes 1, with a label where one is zero."""
        array = np.array(values)
        is_positive = np.isfinite(array) & (array > 0)
        limits = (
            np.min(array[is_positive], initial=0.3) / 3,
            np.max(array[is_positive], initial=3) * 3,
        )
        ax.set(yscale="log", ylim=limits, xlim=(-0.5, len(values) - 0.5))
        ax.axhline(1, color="0.5", linestyle="--", linewidth=1)
        ax.plot(np.where(is_positive, array, np.nan), "o-", color="#145aaa", markersize=4)
        for index in np.flatnonzero(array == 0):
            ax.text(index, 0.02, "0", transform=ax.get_xaxis_transform(), ha="center")
        ax.grid(alpha=0.25)
        _set_layer_ticks(ax, [layer.weight_name.removesuffix(".weight") for layer in self._layers])

    def _plot_activations(self, ax: Any) -> None:
        names = self._get_layers_with("dead_units", "saturated_units")
        bars = ax.bar(
            range(len(self._activations)),
            [100 * each.fraction for each in self._activations],
            color=[
                _FINDING_COLOR if a.layer in names else _NORMAL_COLOR for a in self._activations
            ],
            hatch=["//" if each.layer in names else "" for each in self._activations],
        )
        if len(bars) <= 8:
            ax.bar_label(bars, fmt="%.0f")
        states = " or ".join(dict.fromkeys(each.state for each in self._activations))
        ax.set(title=f"{states.capitalize()} units (%)", ylim=(0, 108))
        _set_layer_ticks(ax, [each.layer or "model" for each in self._activations])

    def _plot_trials(self, ax: Any) -> None:
        styles = [(_FINDING_COLOR, "X--"), ("#145aaa", "o-")][-len(self._trials) :]
        for (lr, losses), (color, style) in zip(self._trials, styles, strict=True):
            label = f"lr={lr:.3g}" + ("" if np.isfinite(losses[-1]) else " (overflows)")
            ax.plot(losses, style, color=color, markersize=4, label=label)
        losses = np.concatenate([trial.losses for trial in self._trials])
        if 0 < 20 * losses.min() < losses.max():
            ax.set_yscale("log")
        ax.set(title="Loss in trial steps", xlabel="step")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.grid(alpha=0.25)
        ax.legend()

    def _plot_text(self, ax: Any) -> None:
        ax.text(0, 1, repr(self), family="monospace", size=8, va="top", parse_math=False)
        ax.set_axis_off()


def _describe_layer(name: str | None) -> str:
    return f"layer {name}" if name else "the model"


def _format_html_row(cells: tuple[str, ...], tag: str) -> str:
    style = "text-align:right;padding:0.1em 0.8em"
    return f"<tr>{''.join(f'<{tag} style="{style}">{escape(c)}</{tag}>' for c in cells)}</tr>"


def _set_layer_ticks(ax: Any, names: list[str]) -> None:
    stride = -(-len(names) // _MAX_TICK_COUNT)
    indices, labels = range(0, len(names), stride), names[::stride]
    rotation = 90 if sum(map(len, labels)) > 20 else 0
    ax.set_xticks(indices, labels, rotation=rotation, parse_math=False)
    ax.set_xlabel("layer")
