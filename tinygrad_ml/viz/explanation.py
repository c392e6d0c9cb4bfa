"""`explain`: backpropagation step by step, as text, drawings, a page and documents."""

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template
from typing import Any, overload

from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import frame_export, html_labels, latex
from tinygrad_ml.viz.arguments import collect_outputs, validate_options, validate_selection
from tinygrad_ml.viz.diagram_builder import build_diagram
from tinygrad_ml.viz.drawing import Drawing
from tinygrad_ml.viz.folding import DEFAULT_MAX_NODES
from tinygrad_ml.viz.graph_steps import build_graph_steps
from tinygrad_ml.viz.neurons.extraction import extract_network
from tinygrad_ml.viz.neurons.steps import build_network_steps
from tinygrad_ml.viz.render import PENDING_GRADIENT
from tinygrad_ml.viz.steps import CellContent, StepSequence, StepState, format_line

MAX_FRAME_COUNT = 120  # each frame of a PDF or a GIF is laid out separately
GIF_FRAME_SECONDS = 2.5


def explain(
    root: Any,
    *,
    wrt: Value | None = None,
    index: int | tuple[int, ...] | None = None,
    detail: str = "operations",
    example: int = 0,
    forward: bool = False,
    grids: bool = True,
    max_nodes: int = DEFAULT_MAX_NODES,
) -> Explanation:
    """Explain the backward pass from `root` step by step.

    Print it for text, index it for the drawing of one step, or save it as a page to click
    through. A notebook shows that page. No `.grad` changes.

    Args:
        root: A Value with one element that requires a gradient, or a tuple, list or dict of
            Values that contains one.
        wrt: Keep only the paths from this Value to `root`, and end with how they sum.
        index: One entry of `wrt`, with an integer per axis. The explanation ends with the
            products that sum to its gradient.
        detail: As in `draw`. With "neurons", each step crosses a whole layer.
        example: With `detail="neurons"`, the row of the batch whose activations are shown.
        forward: Whether to step through the forward pass first.
        grids: Whether arrays show their entries. If False, each gets one line of summary.
        max_nodes: A graph with more boxes is folded, and the caption says how.

    Returns:
        A sequence of steps. Step 0 is the start. Each later one computes one operation forwards,
        or crosses one edge backwards.

    Raises:
        TypeError: If `root`, `wrt` or `index` has an unsupported type.
        ValueError: If `root` is a constant or not a scalar, or in the cases that `draw` lists.
        IndexError: If `index` or `example` is out of range.
        RuntimeError: If called inside `tg.jit`.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value(3.0, label="x")
    >>> print(tg.explain(x**2))
    0. Start at out
       Forward has computed every value. Backward starts from the result's own gradient:
       ∂out/∂out = 1
    1. From out back to x
       out = x², so ∂out/∂x = 2·x = 6
       ∂out/∂x = ∂out/∂out × ∂out/∂x = 1 × 6 = 6
    """
    validate_options(detail, example, max_nodes)
    index = validate_selection(wrt, index)
    _validate_differentiable(list(collect_outputs(root)))
    if detail == "neurons":
        return Explanation(build_network_steps(extract_network(root, wrt, index, example), forward))
    return Explanation(
        build_graph_steps(build_diagram(root, wrt, detail, max_nodes, index, grids), forward)
    )


class Explanation(Sequence[Drawing]):
    """The steps that `explain` returns. Indexing gives the `Drawing` of one step.

    Args:
        sequence: The steps and their renderer. Call `explain` to construct an explanation.
    """

    def __init__(self, sequence: StepSequence) -> None:
        self._sequence, self._steps = sequence, sequence.steps

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> Drawing: ...

    @overload
    def __getitem__(self, index: slice) -> list[Drawing]: ...

    def __getitem__(self, index: int | slice) -> Drawing | list[Drawing]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no step {index}: the steps are 0 to {len(self) - 1}")
        return self._render_step(index % len(self))

    def __str__(self) -> str:
        return make_printable(self._format_text())

    __repr__ = __str__

    def _format_text(self) -> str:
        lines = list(self._sequence.notes)
        for index, step in enumerate(self._steps):
            lines.append(f"{index}. {format_line(step.title)}")
            lines += [f"   {format_line(line)}" for line in step.lines]
        return "\n".join([*lines, *map(format_line, self._sequence.conclusion)])

    def html(self) -> str:
        """Render the interactive page.

        Returns:
            A self-contained HTML document that needs no network.
        """
        steps = [
            step._asdict()
            | {
                "title": format_line(step.title),
                "lines": list(map(format_line, step.lines)),
                "cells": {id: _serialize_cell(cell) for id, cell in step.cells.items()},
            }
            for step in self._steps
        ]
        payload = {
            "steps": steps,
            "pendingCell": _serialize_cell(PENDING_GRADIENT),
            "conclusion": list(map(format_line, self._sequence.conclusion)),
        }
        state = StepState("both" if self._steps[0].direction == "forward" else "back")
        return Template(read_resource("page.html")).substitute(
            title=html.escape(self._sequence.title),
            style=read_resource("page.css"),
            script=read_resource("page.js"),
            drawing=self._sequence.render(state, None).svg(),
            payload=json.dumps(payload).replace("<", "\\u003c"),  # no label can close the element
        )

    def save(self, path: str | PathLike[str]) -> Path:
        """Write all steps to a file.

        Args:
            path: The destination. Its suffix selects the format: .html (the interactive page),
                .txt, .tex (the derivation), .pdf (a page per step) or .gif (a frame per step).

        Returns:
            `path` as a `Path`.

        Raises:
            ValueError: If the suffix is not supported, or a PDF or a GIF would have more than 120
                steps. No file is written.
            ImportError: For a GIF, if the `plot` extra is not installed.
        """
        path = Path(path)
        match path.suffix.lower():
            case ".html":
                content = self.html().encode()
            case ".txt":
                content = f"{self._format_text()}\n".encode()
            case ".tex":
                content = latex.format_document(self._sequence).encode()
            case ".pdf":
                content = frame_export.encode_pdf(self._list_frames())
            case ".gif":
                content = frame_export.encode_gif(self._list_frames(), GIF_FRAME_SECONDS)
            case _:
                raise ValueError(
                    f"unsupported suffix in {path.name!r}: use .html, .txt, .tex, .pdf or .gif, "
                    "or save the drawing of one step, as in explanation[1].save(...)"
                )
        path.write_bytes(content)
        return path

    def _repr_html_(self) -> str:
        # In an iframe, the page shares no ids, styles or keys with the notebook.
        return (
            f'<iframe sandbox="allow-scripts" title="{html.escape(self._sequence.title)}" '
            f'style="width: 100%; height: 620px; border: 0" srcdoc="{html.escape(self.html())}">'
            "</iframe>"
        )

    def _list_frames(self) -> list[Drawing]:
        """Render every step with a panel of one size, so that the drawing does not move."""
        if len(self) > MAX_FRAME_COUNT:
            raise ValueError(
                f"a PDF or a GIF holds at most {MAX_FRAME_COUNT} steps, but this explanation has "
                f'{len(self)}. Narrow it with wrt=, detail="modules" or detail="neurons", or save '
                "it as .html."
            )
        panels = [self._get_panel_lines(index) for index in range(len(self))]
        size = max(len(line) for lines in panels for line in lines), max(map(len, panels))
        return [self._render_step(index, size) for index in range(len(self))]

    def _get_panel_lines(self, index: int) -> list[str]:
        step = self._steps[index]
        lines = step.lines + self._sequence.conclusion * (index == len(self) - 1)
        return [f"Step {index}: {format_line(step.title)}", *map(format_line, lines)]

    def _render_step(self, index: int, panel_size: tuple[int, int] = (0, 0)) -> Drawing:
        step = self._steps[index]
        hidden = {id for later in self._steps[index + 1 :] for id in later.revealed}
        cells = {id: cell for done in self._steps[: index + 1] for id, cell in done.cells.items()}
        title, *lines = self._get_panel_lines(index)
        panel = html_labels.make_text_panel(title, lines, *panel_size)
        return self._sequence.render(
            StepState(step.direction, hidden, step.highlighted, cells), panel
        )


def _validate_differentiable(outputs: list[Value]) -> None:
    differentiable = [value for value in outputs if value.requires_grad]
    if not differentiable:
        raise ValueError(
            "this Value is a constant, so it has no backward pass. Compute it from Values that "
            "require a gradient, outside no_grad() and tg.jit."
        )
    if all(value.size != 1 for value in differentiable) and differentiable[-1]._grad is None:
        raise ValueError(
            f"explain needs a scalar, but this Value has shape {differentiable[-1].shape}. "
            "Pass a loss made from it, such as its .sum()."
        )


def _serialize_cell(cell: CellContent) -> dict[str, str]:
    return {"text": cell.text, "fill": cell.style.fill, "textColor": cell.style.text_color}


def read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
