"""The content of a graph drawing: boxes, edges and notes. `render.py` styles them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Cluster:
    """The Graphviz cluster around one call."""

    title: str


@dataclass(eq=False)
class Box:
    id: str
    name: str
    definition: str = ""
    substitution: str = ""  # `definition` with the values of its scalar operands
    detail_lines: list[str] = field(default_factory=list)
    data: Any = None  # None for a collapsed box
    grad: Any = None  # None for a constant; for a collapsed box, the concatenation over its nodes
    clusters: tuple[Cluster, ...] = ()  # outermost first
    shows_grid: bool = False
    is_vanishing: bool = False
    alert: str = ""  # set where a NaN originates
    marked_entries: Any = None  # a boolean array of the shape of `data`

    @property
    def is_collapsed(self) -> bool:
        return self.data is None


@dataclass(eq=False)
class Edge:
    id: str
    source: Box
    target: Box
    name: str = ""  # of the local derivative
    formula: str = ""
    temporaries: list[str] = field(default_factory=list)  # definitions that `formula` refers to
    local_derivative: float | None = None  # set only between scalars
    cotangent: Any = None  # the edge's contribution to the gradient of `source`
    annotation: str = ""

    @property
    def carries_gradient(self) -> bool:
        return self.source.grad is not None and self.target.grad is not None


class SumRow(NamedTuple):
    origin: str  # a path, or a product of entries
    expression: str
    result: str


class GradientSum(NamedTuple):
    """One gradient, written as a sum."""

    title: str
    rows: list[SumRow]  # the last one is the total


@dataclass
class Diagram:
    boxes: list[Box]  # in topological order
    edges: list[Edge]  # in the order of their targets
    notes: list[str]
    root: Box
    gradient_sum: GradientSum | None = None
    wrt: Box | None = None
    ordering: list[tuple[Box, Box]] = field(default_factory=list)  # invisible edges
