"""The drawing of a module: its layers and their parameters."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import graphviz
import numpy as np

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import html_labels
from tinygrad_ml.viz.colors import (
    BACKGROUND_COLOR,
    BORDER_COLOR,
    MIN_RELATIVE_GRADIENT,
    MUTED_COLOR,
    VANISHING_THRESHOLD,
)
from tinygrad_ml.viz.drawing import Drawing, truncate_text
from tinygrad_ml.viz.folding import format_counts
from tinygrad_ml.viz.formatting import (
    compute_rms,
    format_count,
    summarize_gradient,
    summarize_value,
)
from tinygrad_ml.viz.html_labels import make_cell, make_table, make_text

MAX_PARAMETER_ROWS = 6  # a box with more shows one summary row


@dataclass(eq=False)
class Layer:
    name: str  # relative to the parent
    module: Any
    children: list[Layer] = field(default_factory=list)

    @property
    def title(self) -> str:
        return truncate_text(f"{self.name}: {type(self.module).__name__}".removeprefix(": "))

    @property
    def is_sequential(self) -> bool:
        """Whether its children are applied in order, as in `nn.Sequential`."""
        return isinstance(self.module, Iterable)

    @property
    def is_leaf(self) -> bool:
        """Whether it has no children, or only scalar neurons."""
        return all(is_neuron(child.module) for child in self.children)


def is_module(obj: Any) -> bool:
    return hasattr(obj, "named_modules") and hasattr(obj, "named_parameters")


def is_neuron(module: Any) -> bool:
    return getattr(module, "is_scalar_network", False)


def draw_module(model: Any, max_nodes: int) -> Drawing:
    builder = _ModuleGraphBuilder(_get_largest_gradient(model.parameters()))
    builder.add_layer(builder.graph, _build_layer_tree(model), max_nodes, 0)
    has_gradients = any(p._grad is not None for p in model.parameters())
    notes = [f"{format_count(_count_elements(model.parameters()), 'parameter')} in all."]
    if builder.is_folded:
        notes.append("Folded: a box counts the layers in it. To see more, raise max_nodes.")
    if builder.has_unconnected_children:
        notes.append("How forward() connects the layers shows in draw(model(x)).")
    if has_gradients:
        notes.append("Gradients are those in .grad (rms: the root mean square).")
    builder.graph.graph_attr["label"] = html_labels.make_caption(
        [html_labels.make_legend()] * has_gradients, notes
    )
    return Drawing(builder.graph)


class _ModuleGraphBuilder:
    def __init__(self, largest_gradient: float) -> None:
        self.largest_gradient = largest_gradient
        self.graph = html_labels.create_graph("TB")
        self.graph.graph_attr["ranksep"] = "0.28"
        self.boxes: list[str] = []
        self.is_folded = self.has_unconnected_children = False

    def add_layer(self, graph: graphviz.Digraph, layer: Layer, max_boxes: int, depth: int) -> None:
        """Add `layer` as a column of at most `max_boxes` boxes."""
        if layer.is_leaf or max_boxes < 3:
            self.is_folded |= not layer.is_leaf
            detail_lines = [layer.module.extra_repr(), _format_layer_types(layer.children)]
            self._add_box(graph, layer.title, detail_lines, layer.module.named_parameters())
            return
        self.has_unconnected_children |= not layer.is_sequential
        with graph.subgraph(name=f"cluster_{len(self.boxes)}_{depth}") as cluster:
            cluster.attr(**html_labels.get_cluster_style(layer.title, depth))
            inner = {p for child in layer.children for p in child.module.parameters()}
            if direct_parameters := [
                (name, p) for name, p in layer.module.named_parameters() if p not in inner
            ]:
                self._add_box(cluster, "its own parameters", [], direct_parameters)
            starts = self._add_children(
                cluster, layer.children, max_boxes - bool(direct_parameters), depth + 1
            )
        for start in starts[0 if direct_parameters else 1 :]:
            is_arrow = layer.is_sequential and start != starts[0]
            self.graph.edge(*self.boxes[start - 1 : start + 1], style="" if is_arrow else "invis")

    def _add_children(
        self, graph: graphviz.Digraph, children: list[Layer], max_boxes: int, depth: int
    ) -> list[int]:
        """Add `children`, and return the index of the first box of each."""
        fits = sum(map(_count_boxes, children)) <= max_boxes
        shown = (
            children
            if len(children) <= max_boxes
            else children[: min(max_boxes - 1, MAX_PARAMETER_ROWS)]
        )
        starts = []
        for child in shown:
            starts.append(len(self.boxes))
            self.add_layer(graph, child, max_boxes if fits else max_boxes // len(children), depth)
        if rest := children[len(shown) :]:
            self.is_folded = True
            starts.append(len(self.boxes))
            parameters = [pair for child in rest for pair in child.module.named_parameters()]
            self._add_box(
                graph,
                format_count(len(rest), "more layer"),
                [_format_layer_types(rest)],
                parameters,
            )
        return starts

    def _add_box(
        self,
        graph: graphviz.Digraph,
        title: str,
        detail_lines: list[str],
        named_parameters: list[tuple[str, Value]],
    ) -> None:
        rows = [make_cell(make_text(title, size=12, bold=True), cellpadding=4, width=150)]
        rows += [
            make_cell(make_text(f"  {truncate_text(detail_line, 80)}  ", color=MUTED_COLOR))
            for detail_line in detail_lines
            if detail_line
        ]
        if named_parameters:
            parameter_rows = _make_parameter_rows(named_parameters, self.largest_gradient)
            rows.append(make_cell(make_table(parameter_rows, cellpadding=3), cellpadding=3))
        self.boxes.append(f"layer{len(self.boxes)}")
        graph.node(
            self.boxes[-1],
            f"<{make_table(rows, border=1, color=BORDER_COLOR, bgcolor=BACKGROUND_COLOR)}>",
        )


def _get_largest_gradient(parameters: Iterable[Value]) -> float:
    grads = (p._grad for p in parameters if p._grad is not None)
    return max((float(np.abs(grad).max(initial=0.0)) for grad in grads), default=0.0)


def _make_parameter_rows(
    named_parameters: list[tuple[str, Value]], largest_gradient: float
) -> Iterator[str]:
    """Yield the rows of one layer. `largest_gradient` is over all layers of the model."""
    own_largest = _get_largest_gradient(p for _, p in named_parameters)
    is_attenuated = own_largest < MIN_RELATIVE_GRADIENT * largest_gradient
    groups = [(f"{truncate_text(name)} {p.shape or ''}", [p]) for name, p in named_parameters]
    if len(named_parameters) > MAX_PARAMETER_ROWS:
        parameters = [p for _, p in named_parameters]
        groups = [(format_count(_count_elements(parameters), "parameter"), parameters)]
    for name, parameters in groups:
        row = make_cell(make_text(name), align="left")
        row += make_cell(
            make_text(summarize_value(_concatenate_flat([p._data for p in parameters]))),
            align="left",
        )
        if grads := [p._grad for p in parameters if p._grad is not None]:
            grad = _concatenate_flat(grads)
            is_vanishing = is_attenuated and compute_rms(grad) < VANISHING_THRESHOLD
            line, style = html_labels.format_gradient(grad, summarize_gradient(grad), is_vanishing)
            row += html_labels.make_colored_cell(line, style)
        elif not any(p.requires_grad for p in parameters):
            row += make_cell(make_text("frozen", color=MUTED_COLOR))
        yield row


def _build_layer_tree(model: Any) -> Layer:
    root = Layer("", model)
    stack = [("", root)]  # open ancestors, with the path prefix of their children
    for path, module in _list_submodules(model):
        while not path.startswith(stack[-1][0]):
            stack.pop()
        prefix, owner = stack[-1]
        owner.children.append(Layer(path.removeprefix(prefix), module))
        stack.append((f"{path}.", owner.children[-1]))
    return root


def _list_submodules(model: Any) -> list[tuple[str, Any]]:
    """List submodules by path. Unlike `named_modules`, repeat a shared one at each path."""
    return [(path, child) for path, child, _ in model._find_members() if is_module(child)]


def _count_boxes(layer: Layer) -> int:
    return 1 if layer.is_leaf else sum(map(_count_boxes, layer.children))


def _format_layer_types(layers: list[Layer]) -> str:
    return format_counts(Counter(type(layer.module).__name__ for layer in layers))


def _count_elements(parameters: list[Value]) -> int:
    return sum(parameter.size for parameter in parameters)


def _concatenate_flat(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.ravel(a) for a in arrays])
