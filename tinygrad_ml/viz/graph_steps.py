"""The steps through a diagram: one per operation forwards, and one per edge backwards."""

from collections import Counter
from functools import partial
from string.templatelib import Template
from typing import Any

import numpy as np

from tinygrad_ml.viz import render
from tinygrad_ml.viz.diagram import Box, Diagram, Edge
from tinygrad_ml.viz.formatting import (
    format_equals,
    format_factor,
    format_number,
    summarize_gradient,
    summarize_value,
)
from tinygrad_ml.viz.node_names import format_derivative_name
from tinygrad_ml.viz.steps import CellContent, Step, StepSequence, format_conclusion

MAX_WRITTEN_ELEMENTS = 12  # a step summarizes a larger array
MAX_LISTED_INPUTS = 6

_format_equals = partial(format_equals, max_elements=MAX_WRITTEN_ELEMENTS)


@np.errstate(all="ignore")
def build_graph_steps(diagram: Diagram, forward: bool) -> StepSequence:
    steps = (_build_forward_steps(diagram) if forward else []) + _build_backward_steps(diagram)
    cell_lengths: dict[str, int] = {}
    for step in steps:
        for id, cell in step.cells.items():
            cell_lengths[id] = max(cell_lengths.get(id, 0), len(cell.text))
    passes = "forward and backward pass of" if forward else "backward pass from"
    return StepSequence(
        f"The {passes} {diagram.root.name}",
        steps,
        render.get_caption_notes(diagram),
        format_conclusion(diagram.gradient_sum),
        [box.name for box in diagram.boxes],
        partial(render.render_step, diagram, cell_lengths),
    )


def _build_forward_steps(diagram: Diagram) -> list[Step]:
    results = {edge.target for edge in diagram.edges}
    inputs = [box for box in diagram.boxes if box not in results]
    lines = [t"{_format_forward_equation(box)}" for box in inputs[:MAX_LISTED_INPUTS]]
    if len(inputs) > MAX_LISTED_INPUTS:
        lines.append(Template(f"and {len(inputs) - MAX_LISTED_INPUTS:,} more"))
    steps = [Step(t"Start from the inputs", lines, "forward")]
    for box in diagram.boxes:
        if box in results:
            lines = [t"{_format_forward_equation(box)}", *[Template(box.alert)] * bool(box.alert)]
            revealed = [f"value_{box.id}", f"value_grid_{box.id}"]
            steps.append(Step(t"Compute {box.name}", lines, "forward", revealed, [box.id]))
    return steps


def _format_forward_equation(box: Box) -> str:
    sides = list(dict.fromkeys(filter(None, (box.name, box.definition, box.substitution))))
    if box.is_collapsed:
        return " = ".join(sides)
    summary = summarize_value(box.data, MAX_WRITTEN_ELEMENTS)
    is_listed = np.size(box.data) <= MAX_WRITTEN_ELEMENTS
    return " = ".join(sides) + (f" = {summary}" if is_listed else f" ({summary})")


def _build_backward_steps(diagram: Diagram) -> list[Step]:
    root = diagram.root
    edges = [edge for edge in reversed(diagram.edges) if edge.carries_gradient]
    use_counts = Counter(edge.source for edge in edges)
    visit_counts: Counter[Box] = Counter()
    totals: dict[Box, Any] = {}

    steps = [_make_step(t"Start at {root.name}", _format_start(root), root, None, [])]
    for edge in edges:
        box = edge.source
        visit_counts[box] += 1
        if box.is_collapsed:
            totals[box] = box.grad
            lines = [t"The gradients in this folded group: {summarize_gradient(box.grad)}"]
        else:
            previous = totals.get(box)
            totals[box] = edge.cotangent if previous is None else previous + edge.cotangent
            name = format_derivative_name(root.name, box.name)
            lines = _format_chain_rule(edge, root, name if use_counts[box] == 1 else None)
            if use_counts[box] > 1:
                lines.append(
                    _format_running_sum(name, previous, edge, visit_counts[box], use_counts[box])
                )
        partial_sum = None if visit_counts[box] == use_counts[box] else totals[box]
        title = t"From {edge.target.name} back to {box.name}"
        steps.append(_make_step(title, lines, box, partial_sum, [edge.id]))
    return steps


def _make_step(
    title: Template, lines: list[Template], box: Box, partial_sum: Any, edge_ids: list[str]
) -> Step:
    """Return the step after which the gradient of `box` is `partial_sum`, or complete if None."""
    cell = CellContent(*render.format_gradient_cell(box, partial_sum))
    revealed = edge_ids + [f"grad_grid_{box.id}"] * (partial_sum is None)
    return Step(title, lines, "back", revealed, [box.id, *edge_ids], {f"grad_{box.id}": cell})


def _format_start(root: Box) -> list[Template]:
    summary = summarize_gradient(root.grad)
    if root.grad.size != 1:
        return [t"backward() gave {root.name} the gradient {summary}"]
    return [
        t"Forward has computed every value. Backward starts from the result's own gradient:",
        t"{f'{format_derivative_name(root.name, root.name)} = {summary}'}",
    ]


def _format_chain_rule(edge: Edge, root: Box, name: str | None) -> list[Template]:
    """Write out one edge. `name` is the source's gradient, or None if the edge is one of many."""
    target, result = edge.target, _format_equals(edge.cotangent)

    def equate(right_side: str) -> Template:
        return t"{f'{name} {right_side}'}" if name else t"this contribution {right_side}"

    if target.is_collapsed:
        return [equate(result) + t", summed over the folded operations"]
    upstream = format_derivative_name(root.name, target.name)
    definition = f"{target.name} = {target.definition}"
    if edge.local_derivative is None:
        gradient = f"g = {upstream} {_format_equals(target.grad)}"
        lines = [
            t"{definition}, where the gradient is {gradient}",
            equate(f"= {edge.formula or 'VJP(g)'} {result}"),
        ]
    else:
        sides = edge.name, edge.formula, format_number(edge.local_derivative)
        product = f"{format_number(target.grad)} × {format_factor(edge.local_derivative)}"
        lines = [
            t"{definition}, so {' = '.join(dict.fromkeys(filter(None, sides)))}",
            equate(f"= {upstream} × {edge.name} = {product} {result}"),
        ]
    lines += [t"where {temporary}" for temporary in edge.temporaries]
    return lines + [Template(f"Note: {edge.annotation}")] * bool(edge.annotation)


def _format_running_sum(
    name: str, previous: Any, edge: Edge, visit_count: int, use_count: int
) -> Template:
    result = _format_equals(edge.cotangent if previous is None else previous + edge.cotangent)
    if previous is not None and not edge.cotangent.ndim:
        result = f"= {format_number(previous)} + {format_factor(edge.cotangent)} {result}"
    usage = Template(f" is used {use_count} times, and the contributions add up. ")
    extent = Template(" in total" if visit_count == use_count else f" after {visit_count} of them")
    return t"{edge.source.name}" + usage + t"{name}" + extent + t" {result}"
