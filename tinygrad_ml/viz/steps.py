"""The steps of an explanation, independent of the drawing that they animate.

Text is held in template strings whose interpolations are mathematics, so that the LaTeX export
can tell formulas from prose.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from string.templatelib import Template
from typing import Literal, NamedTuple

from tinygrad_ml.viz.colors import ColorStyle
from tinygrad_ml.viz.diagram import GradientSum
from tinygrad_ml.viz.drawing import Drawing

type Direction = Literal["forward", "back", "both"]


class CellContent(NamedTuple):
    text: str
    style: ColorStyle


class Step(NamedTuple):
    title: Template
    lines: list[Template]
    direction: Direction
    revealed: Sequence[str] = ()  # ids of the elements that are hidden before this step
    highlighted: Sequence[str] = ()  # ids; the page scrolls to them
    cells: Mapping[str, CellContent] = frozendict()  # gradient cells that it rewrites, by id


class StepState(NamedTuple):
    """What a drawing displays after some steps."""

    direction: Direction = "forward"  # of the arrows
    hidden: Collection[str] = ()
    highlighted: Collection[str] = ()
    cells: Mapping[str, CellContent] = frozendict()


class StepSequence(NamedTuple):
    title: str
    steps: list[Step]
    notes: list[str]
    conclusion: list[Template]
    symbols: list[str]  # the user's names that occur in formulas
    render: Callable[[StepState, str | None], Drawing]  # with a panel that replaces the legend


def format_line(line: Template) -> str:
    return "".join(part if isinstance(part, str) else str(part.value) for part in line)


def format_conclusion(gradient_sum: GradientSum | None) -> list[Template]:
    if gradient_sum is None:
        return []
    *rows, total = gradient_sum.rows
    equations = [f"{row.expression} {row.result}".lstrip() for row in (*rows, total)]
    lines = [t"{row.origin}:  {equation}" for row, equation in zip(rows, equations, strict=False)]
    return [Template(gradient_sum.title), *lines, t"{equations[-1]}"]
