"""The result of gradcheck, with its table and its plot."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml._extras import require
from tinygrad_ml.checking.differences import EPSILON, TOLERANCE, Derivatives
from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.pickling import StablePickle, reduce_named_tuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = object  # matplotlib is optional, and `inspect.signature` evaluates annotations

type Verdict = Literal["ok", "WRONG", "kink", "noisy", "unused"]

_MAX_TABLE_ROW_COUNT = 40


class TableRow(NamedTuple):
    """The least accurate derivative with respect to one input."""

    name: str
    shape: str
    coverage: str
    derivative: Derivatives
    error: float
    verdict: Verdict

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)

    def format_cells(self) -> tuple[str, ...]:
        analytical, numerical, uncertainty = self.derivative[:3]
        cells = f"{analytical:.9g}", f"{numerical:.9g}", f"{uncertainty:.0e}", f"{self.error:.1e}"
        return self.name, self.shape, self.coverage, *cells, self.verdict


class ErrorCurve(NamedTuple):
    table_row: TableRow
    steps: ndarray
    errors: ndarray

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)


Line, Curve = TableRow, ErrorCurve  # their names in pickles of release 0.1.0


@dataclass(repr=False, eq=False)
class Report(StablePickle):
    """The result of `gradcheck`. It is truthy if the gradients agree, and prints as a table.

    Attributes:
        passed: Whether the gradients agree.
        max_error: The largest relative difference between analytical and numerical derivatives.
        culprit: The name of the faulty operation, or None.
        line: The line of your program that called `culprit`, or None.
        kinks: The names of the operations that were evaluated at a nondifferentiable point.
    """

    passed: bool = True
    max_error: float = 0.0
    culprit: str | None = None
    line: str | None = None
    kinks: list[str] = field(default_factory=list)
    _source_name: str = field(default="backward", init=False)  # of the analytical derivatives
    _table_rows: list[TableRow] = field(default_factory=list, init=False)
    _paragraphs: list[str] = field(default_factory=list, init=False)
    _curves: list[ErrorCurve] = field(default_factory=list, init=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_lines" in state:  # release 0.1.0
            self._table_rows = vars(self).pop("_lines")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        paragraphs = [self._format_headline(), self._format_table(), *self._paragraphs]
        return make_printable("\n\n".join(paragraphs))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the relative error against the step size, for the four least accurate inputs.

        A correct gradient gives a V: truncation error grows with the step, and rounding error as
        the step shrinks. A wrong gradient gives a plateau at the size of its error.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        if ax is None:
            _, ax = require("matplotlib.pyplot", "plot").subplots(layout="constrained")
        for (row, steps, errors), marker in zip(self._curves, "os^D", strict=False):
            label = f"{row.name}: {row.verdict.lower()}".replace("$", r"\$")
            label = label.replace("_", "\N{ZERO WIDTH SPACE}_", 1)  # legends skip "_name"
            ax.loglog(steps, np.maximum(errors, EPSILON), marker=marker, markersize=4, label=label)
        ax.axhline(TOLERANCE, color="0.5", linestyle="--", linewidth=1, label="tolerance")
        ax.set(xlabel="step size", ylabel=f"relative error of {self._source_name}")
        ax.set_title(self._format_headline(), parse_math=False)
        ax.grid(alpha=0.25)
        ax.legend()
        return ax

    def _format_headline(self) -> str:
        if self.passed:
            return f"gradcheck passed: largest relative error {self.max_error:.1e}"
        location = "" if self.culprit is None else f" in {self.culprit}"
        return f"gradcheck FAILED{location}: largest relative error {self.max_error:.1e}"

    def _format_table(self) -> str:
        rows = self._table_rows
        omitted_count = len(rows) - _MAX_TABLE_ROW_COUNT
        if omitted_count > 0:
            rows = sorted(rows, key=lambda row: (row.verdict == "ok", -row.error))[:-omitted_count]
        headings = "input", "shape", "checked", self._source_name, "numerical", "±", "error"
        table = [(*headings, "verdict"), *(row.format_cells() for row in rows)]
        table = [tuple(map(make_printable, cells)) for cells in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, cells, "<<<>>>><", widths, strict=True)).rstrip()
            for cells in table
        ]
        if omitted_count > 0:
            lines.append(f"... and {omitted_count} more, none of them worse")
        return "\n".join(lines)


def format_mismatch(source: str, derivative: Derivatives) -> str:
    """Describe both derivatives and their ratio, which often identifies the mistake."""
    analytical, numerical = derivative.analytical, derivative.numerical
    text = f"{source} gives {analytical:.9g} but the derivative is {numerical:.9g}"
    if derivative.is_kink:
        return f"{text} ± {derivative.uncertainty:.2g}, on either side of a kink"
    if analytical != 0 and derivative.is_resolved and np.isfinite(analytical / numerical):
        return f"{text} (ratio {analytical / numerical:.7g})"
    return text
