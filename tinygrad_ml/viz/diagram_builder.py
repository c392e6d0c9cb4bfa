"""Builds the diagram of a traced graph."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import anomalies, folding, notation
from tinygrad_ml.viz.arguments import Index, collect_outputs
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallTree, iter_enclosing_calls
from tinygrad_ml.viz.diagram import Box, Cluster, Diagram, Edge
from tinygrad_ml.viz.drawing import truncate_text
from tinygrad_ml.viz.entry_terms import Entry, EntryExpansion, expand_entry, format_entry_sum
from tinygrad_ml.viz.formatting import format_count, summarize_magnitude
from tinygrad_ml.viz.formulas import Formulas
from tinygrad_ml.viz.layer_formulas import LayerFormulas, format_layer
from tinygrad_ml.viz.multiple_results import separate_results
from tinygrad_ml.viz.node_names import MAX_SYMBOL_LENGTH, NodeNames, format_derivative_name
from tinygrad_ml.viz.path_sum import sum_over_paths


def build_diagram(
    root: Any,
    wrt: Value | None,
    detail: str,
    max_nodes: int,
    index: Index | None = None,
    grids: bool = True,
) -> Diagram:
    with (
        override_mode(observer=None),
        np.errstate(all="ignore"),
    ):  # NaNs are displayed, not reported
        outputs = collect_outputs(root)
        selection = (outputs, wrt) if detail == "primitives" else separate_results(outputs, wrt)
        trace = BackwardTrace(*selection)
        diagram = _DiagramBuilder(trace, detail, max_nodes).build(index)
    for box in diagram.boxes:
        box.shows_grid = grids and np.size(box.data) > 1
    return diagram


class _DiagramBuilder:
    def __init__(self, trace: BackwardTrace, detail: str, max_nodes: int) -> None:
        self.trace, self.calls = trace, CallTree(trace)
        self.partition = folding.fold_graph(trace, self.calls, detail, max_nodes)
        self.names = NodeNames(trace, self.calls, self.partition.owner)
        self.members: dict[Value, list[Value]] = defaultdict(list)
        for value in trace.order:
            self.members[self.partition.owner[value]].append(value)
        self.vanishing_nodes = anomalies.find_vanishing_nodes(trace)
        self.clusters: dict[object, Cluster] = {}
        self.boxes: dict[Value, Box] = {}

    def build(self, index: Index | None) -> Diagram:
        trace, expansion = self.trace, None
        for group_index, group in enumerate(self.partition.groups, 1):
            self.boxes |= dict.fromkeys(group.nodes, self._make_collapsed_box(group_index, group))
        if index is not None and trace.wrt is not None and trace.grads:
            expansion = expand_entry(trace, self.members, Entry(trace.wrt, index))
            self._show_partners(expansion)
        uncollapsed = [value for value in self.partition.sources if value not in self.boxes]
        for box_index, value in enumerate(uncollapsed):
            self.boxes[value] = self._make_box(f"box{box_index}", value)
            self.boxes[value].marked_entries = expansion.marks.get(value) if expansion else None

        edges = self._make_edges()
        for value in uncollapsed:
            self._add_formulas(value, edges)
        boxes = list(self.boxes.values())
        if self.partition.groups:
            boxes = _sort_topologically(boxes, edges)
        positions = {box: position for position, box in enumerate(boxes)}
        ordered_edges = sorted(edges.values(), key=lambda edge: positions[edge.target])
        notes = self._add_alerts() + self._make_notes(uncollapsed)
        diagram = Diagram(boxes, ordered_edges, notes, self.boxes[trace.root])
        diagram.ordering = self._order_last_steps()
        if trace.wrt is not None:
            diagram.wrt = self.boxes[trace.wrt]
            if expansion is not None:
                diagram.gradient_sum = format_entry_sum(expansion, trace, self.names)
            elif trace.grads:
                diagram.gradient_sum = sum_over_paths(diagram, diagram.wrt)
        return diagram

    def _order_last_steps(self) -> list[tuple[Box, Box]]:
        """Return edges that put the inputs of a loop's last step after its folded steps."""
        ordering = []
        for group in self.partition.groups:
            successors = set(group.successors)
            ordering += [
                (self.boxes[group.nodes[0]], self.boxes[value])
                for value in group.successors
                if successors.isdisjoint(self.partition.sources[value])
                and not self.boxes[value].is_collapsed
            ]
        return ordering

    def _show_partners(self, expansion: EntryExpansion) -> None:
        """Add the arrays that multiply the selected entry, which are on no path from `wrt`."""
        sources = self.partition.sources
        for consumer, partner in expansion.partners.items():
            if consumer not in self.boxes and self.partition.owner[partner] is partner:
                sources[consumer][partner] = None
                sources.setdefault(partner, {})
        self.partition.sources = {v: sources[v] for v in self.trace.order if v in sources}

    def _make_box(self, id: str, value: Value) -> Box:
        box = Box(id, self.names[value], data=self.trace.get_data(value))
        box.grad, box.is_vanishing = self.trace.get_grad(value), value in self.vanishing_nodes
        enclosing_calls = list(iter_enclosing_calls(self.calls.enclosing_call[value]))
        collapsed = self.partition.collapsed_calls.get(value)
        if collapsed is not None and collapsed in enclosing_calls:
            if path := self.calls.get_path(collapsed):
                box.detail_lines.append(f"module {truncate_text(path)}")
            enclosing_calls = enclosing_calls[enclosing_calls.index(collapsed) + 1 :]
        if not self.partition.groups:
            box.clusters = tuple(
                self.clusters.setdefault(call, Cluster(self.calls.get_title(call)))
                for call in reversed(enclosing_calls)
            )

        if value.shape:
            box.detail_lines.append(f"{value.shape} {value.dtype}")
        parameters = [v for v in self.members[value][:-1] if v in self.calls.parameter_names]
        if (grad := self._concatenate_gradients(parameters)) is not None:
            size = format_count(sum(v.size for v in parameters), "parameter")
            box.detail_lines.append(f"{size}, grad {summarize_magnitude(grad)}")
        return box

    def _make_collapsed_box(self, index: int, group: folding.Group) -> Box:
        values, calls = group.nodes, self.partition.collapsed_calls
        if operations := [value for value in values if value._op is not None]:
            size = format_count(
                len(values), "operation" if len(operations) == len(values) else "node"
            )
            op_counts = Counter(calls[v].name if v in calls else str(v.op) for v in operations)
            summary = folding.format_counts(op_counts)
        else:
            are_parameters = all(value in self.calls.parameter_names for value in values)
            size = format_count(len(values), "parameter" if are_parameters else "input")
            summary = self._format_names(values)
        box = Box(f"group{index}", group.name or f"group {index}", size, detail_lines=[summary])
        box.grad = self._concatenate_gradients(values)
        box.is_vanishing = not self.vanishing_nodes.isdisjoint(values) and all(
            value in self.vanishing_nodes or not np.any(self.trace.get_grad(value))
            for value in values
        )
        return box

    def _concatenate_gradients(self, values: list[Value]) -> Any:
        grads = [grad for grad in map(self.trace.get_grad, values) if grad is not None]
        return np.concatenate(grads, axis=None) if grads else None

    def _make_edges(self) -> dict[tuple[Box, Box], Edge]:
        edges: dict[tuple[Box, Box], Edge] = {}
        for value, sources in self.partition.sources.items():
            for source in sources:
                ends = self.boxes[source], self.boxes[value]
                if ends[0] is not ends[1] and ends not in edges:
                    edge = edges[ends] = Edge(f"edge{len(edges)}", *ends)
                    if edge.carries_gradient and not edge.source.is_collapsed:
                        edge.cotangent = np.zeros(source.shape)
        for source, consumer in self.trace.edge_cotangents:
            box = self.boxes.get(source)
            if box is not None and not box.is_collapsed:
                edge = edges[box, self.boxes[self.partition.owner[consumer]]]
                edge.cotangent = self.trace.add_edge_cotangent(edge.cotangent, (source, consumer))
        return edges

    def _add_formulas(self, value: Value, edges: dict[tuple[Box, Box], Edge]) -> None:
        """Set the definition of `value`'s box and the derivatives on its incoming edges."""
        box, members = self.boxes[value], self.members[value]
        enclosing_calls = list(iter_enclosing_calls(self.calls.enclosing_call[value]))
        module_calls = (call for call in enclosing_calls if call.module is not None)
        path = next(map(self.calls.get_path, module_calls), "")
        get_symbol = partial(self.names.get_symbol, module_path=path)
        make_formulas = partial(Formulas, self.trace, members, self.partition.collapsed_calls)
        formulas = make_formulas(get_symbol, enclosing_calls)
        box.definition = formulas.definition
        if not any(x.shape for member in members for x in self.trace.inputs[member]):
            box.substitution = make_formulas(self._format_scalar).definition
        layer_formulas = LayerFormulas([], {})
        if value in self.partition.collapsed_calls:
            layer_formulas = format_layer(enclosing_calls, members, box.name, get_symbol)
        box.detail_lines[:0] = layer_formulas.equations

        sources = [
            source
            for source in self.partition.sources[value]
            if source in self.trace.active_nodes and not self.boxes[source].is_collapsed
        ]
        local_derivatives = formulas.compute_local_derivatives(sources)
        kink = "kink: slope by convention" if formulas.has_kink() else ""
        for source in sources:
            edge = edges[self.boxes[source], box]
            lines = layer_formulas.derivatives.get(source) or formulas.format_derivative(source)
            edge.formula, *edge.temporaries = lines
            edge.name = format_derivative_name(box.name, get_symbol(source).text)
            edge.local_derivative = local_derivatives.get(source)
            edge.annotation = _describe_indeterminate_product(edge) or kink

    def _format_scalar(self, value: Value) -> notation.Term:
        term = notation.format_constant(self.trace.get_data(value))
        return notation.Term(term.format_right_operand(notation.SUM))

    def _add_alerts(self) -> list[str]:
        """Mark the boxes in which a NaN originates, and return a note on the first."""
        notes: list[str] = []
        for value, alert in anomalies.find_non_finite_origins(self.trace).items():
            box = self.boxes.get(self.partition.owner[value])
            if box is not None:
                box.alert = box.alert or alert
            if not notes:
                location = self.names[self.partition.owner[value]] if box is None else box.name
                notes.append(alert.replace("here", f"at {location}", 1) + ".")
        return notes

    def _make_notes(self, values: list[Value]) -> list[str]:
        trace, notes = self.trace, list(self.partition.notes)
        root = self.names[trace.root]
        if not trace.root.requires_grad:
            notes.append(f"{root} is a constant: no graph was recorded for it.")
        elif not trace.grads:
            notes.append(f"No gradients: {root} is not a scalar. Draw a loss computed from it.")
        elif trace.root.size != 1:
            notes.append(f"The gradient of {root} is the one that the last backward() gave it.")
        elif len(trace.outputs) > 1:
            notes.append(f"Gradients are those of {root}.")

        leaves = [value for value in values if value in trace.leaf_data]
        if modified := [v for v in leaves if not _is_close(v._data, trace.leaf_data[v], 0.0)]:
            names = self._format_names(modified)
            notes.append(f"Modified since, and shown as in forward: {names}.")
        with_grad = [v for v in leaves if v._grad is not None and v in trace.grads]
        if differing := [v for v in with_grad if not _is_close(v._grad, trace.grads[v], 1e-4)]:
            names = self._format_names(differing)
            notes.append(f"This is one backward pass; .grad differs for {names}.")
        return notes

    def _format_names(self, values: list[Value]) -> str:
        names = [truncate_text(self.names[value], MAX_SYMBOL_LENGTH) for value in values[:3]]
        return ", ".join(names) + (f" and {len(values) - 3:,} more" if len(values) > 3 else "")


def _describe_indeterminate_product(edge: Edge) -> str:
    """Say how the engine resolved 0·∞ on `edge`, or return "" if that did not occur."""
    if edge.local_derivative is None or edge.cotangent is None:
        return ""
    if not (np.isnan(edge.target.grad * edge.local_derivative) and np.isfinite(edge.cotangent)):
        return ""
    return "a zero factor wins, by convention" if edge.cotangent == 0 else "0·∞ cancels exactly"


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    return np.array_equal(a, b) or np.allclose(a, b, rtol=tolerance, atol=0.0, equal_nan=True)


def _sort_topologically(boxes: Iterable[Box], edges: Iterable[tuple[Box, Box]]) -> list[Box]:
    sorter: TopologicalSorter[Box] = TopologicalSorter(dict.fromkeys(boxes, ()))
    for source, target in edges:
        sorter.add(target, source)
    return list(sorter.static_order())
