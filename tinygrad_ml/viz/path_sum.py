"""One gradient as a sum over the paths from a Value to the root."""

import heapq
import math
from typing import NamedTuple

from tinygrad_ml.engine.core.primitives import chain
from tinygrad_ml.viz.diagram import Box, Diagram, Edge, GradientSum, SumRow
from tinygrad_ml.viz.drawing import truncate_text
from tinygrad_ml.viz.formatting import format_count, format_equals, format_factor
from tinygrad_ml.viz.node_names import MAX_SYMBOL_LENGTH, format_derivative_name

MAX_ROWS = 6
MAX_FACTORS = 8


class Path(NamedTuple):
    product: float
    edges: tuple[Edge, ...]


def sum_over_paths(diagram: Diagram, start: Box) -> GradientSum:
    """List the product along each path from `start`; for arrays, each use's contribution."""
    name = format_derivative_name(diagram.root.name, start.name)
    total = SumRow("", name, format_equals(start.grad))
    if start is diagram.root:
        return GradientSum(f"{start.name} is the result itself", [total])
    if not diagram.edges:
        return GradientSum(f"No path leads from {start.name} to {diagram.root.name}", [total])
    if any(edge.local_derivative is None for edge in diagram.edges):
        uses = [edge for edge in diagram.edges if edge.source is start]
        rows = [SumRow(_format_route([e]), e.formula, format_equals(e.cotangent)) for e in uses]
        if len(rows) > MAX_ROWS:
            rest = sum(edge.cotangent for edge in uses[MAX_ROWS:])
            more = format_count(len(rows) - MAX_ROWS, "more use")
            rows[MAX_ROWS:] = [SumRow(more, "", format_equals(rest))]
        return GradientSum(
            f"{name}: sum the contributions from each use of {start.name}", [*rows, total]
        )

    paths, path_count = _find_largest_paths(diagram, start)
    rows = [
        SumRow(_format_route(p.edges), _format_factors(p.edges), format_equals(p.product))
        for p in paths
    ]
    if path_count > len(paths):
        rest = float(start.grad) - sum(path.product for path in paths)
        rows.append(
            SumRow(format_count(path_count - len(paths), "smaller path"), "", format_equals(rest))
        )
    if path_count == 1:
        return GradientSum(
            f"{name}: multiply the local derivatives along the one path", [*rows, total]
        )
    return GradientSum(
        f"{name}: multiply along each of the {path_count:,} paths, then add", [*rows, total]
    )


def _find_largest_paths(diagram: Diagram, start: Box) -> tuple[list[Path], int]:
    """Return the `MAX_ROWS` paths of largest magnitude, and the total path count."""
    largest: dict[Box, list[Path]] = {box: [] for box in diagram.boxes}
    path_count = dict.fromkeys(diagram.boxes, 0)
    largest[start], path_count[start] = [Path(1.0, ())], 1
    for edge in diagram.edges:
        longer = [
            Path(chain(path.product, edge.local_derivative), (*path.edges, edge))
            for path in largest[edge.source]
        ]
        largest[edge.target] = heapq.nlargest(
            MAX_ROWS, largest[edge.target] + longer, key=_get_magnitude
        )
        path_count[edge.target] += path_count[edge.source]
    return largest[diagram.root], path_count[diagram.root]


def _get_magnitude(path: Path) -> float:
    return math.inf if math.isnan(path.product) else abs(path.product)


def _format_route(edges: tuple[Edge, ...] | list[Edge]) -> str:
    boxes = [edges[0].source, *(edge.target for edge in edges)]
    return " → ".join(_abbreviate([truncate_text(box.name, MAX_SYMBOL_LENGTH) for box in boxes]))


def _format_factors(edges: tuple[Edge, ...]) -> str:
    slopes = [edge.local_derivative for edge in edges]
    if len(slopes) > MAX_FACTORS:  # omit factors of 1 first
        slopes = [slope for slope in slopes if slope != 1] or [1.0]
    return " × ".join(_abbreviate(list(map(format_factor, slopes))))


def _abbreviate(parts: list[str]) -> list[str]:
    half = MAX_FACTORS // 2
    return parts if len(parts) <= MAX_FACTORS + 1 else [*parts[:half], "…", *parts[-half:]]
