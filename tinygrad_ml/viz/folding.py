"""Assigns nodes to boxes according to `detail`, and folds the graph to fit `max_nodes`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallNode, CallTree, iter_enclosing_calls
from tinygrad_ml.viz.formatting import format_count
from tinygrad_ml.viz.loops import iter_loops

DETAILS = ("primitives", "operations", "labels", "modules")
DEFAULT_MAX_NODES = 100
MAX_BOX_COUNT = 2000  # layout time grows quadratically, and is several seconds here
MAX_EDGES_PER_BOX = 2  # denser graphs are illegible and slow to lay out

# A fully folded graph keeps its last operations, a few bands and its first inputs.
KEPT_OPERATION_COUNT, BAND_COUNT, KEPT_INPUT_COUNT = 4, 4, 3
MIN_BOX_COUNT = KEPT_OPERATION_COUNT + BAND_COUNT + KEPT_INPUT_COUNT + 1


class Group(NamedTuple):
    """Boxes that are drawn as one."""

    nodes: list[Value]
    name: str = ""
    successors: Sequence[Value] = ()  # to be laid out after it


@dataclass
class Partition:
    """An assignment of nodes to boxes. A box is keyed by its result, its only output node."""

    owner: dict[Value, Value]  # each node's box
    collapsed_calls: dict[Value, CallNode]  # keyed by their results
    sources: dict[Value, dict[Value, None]]  # each visible box's inputs, in order
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def contract_groups(self) -> dict[Value, set[Value]]:
        """Return the inputs of each drawn box. A group is keyed by its first node."""
        keys = {value: group.nodes[0] for group in self.groups for value in group.nodes}
        graph = defaultdict[Value, set[Value]](set)
        for value, sources in self.sources.items():
            key = keys.get(value, value)
            graph[key] |= {keys.get(source, source) for source in sources} - {key}
        return graph

    def fits(self, max_nodes: int) -> bool:
        if len(self.sources) - sum(len(group.nodes) - 1 for group in self.groups) > max_nodes:
            return False
        return sum(map(len, self.contract_groups().values())) <= MAX_EDGES_PER_BOX * max_nodes


def fold_graph(trace: BackwardTrace, calls: CallTree, detail: str, max_nodes: int) -> Partition:
    """Return a partition that fits `max_nodes`, with notes on what it folded.

    Raises:
        ValueError: If `max_nodes` admits a graph that is too large to lay out.
    """
    height = 1 if detail == "modules" else 0
    partition = _build_partition(trace, calls, detail, height)
    size = format_count(len(partition.sources), "node")
    # Repeated steps add no information, so they fold well before the limit.
    if not partition.fits(max_nodes // 3):
        _fold_loops(trace, partition)
    method = "" if not partition.groups else ": a dashed box holds the middle steps of a loop"
    if not partition.fits(max_nodes):
        partition, method = _fold_modules(trace, calls, detail, height, max_nodes, partition)
    if method:
        partition.notes = [f"Folded from {size}{method}.", "To see more, raise max_nodes."]
    if max_nodes > MAX_BOX_COUNT and not partition.fits(MAX_BOX_COUNT):
        raise ValueError(
            f"a drawing of {size} exceeds the limit of {MAX_BOX_COUNT:,} boxes or "
            f"{MAX_EDGES_PER_BOX * MAX_BOX_COUNT:,} edges. Lower max_nodes={max_nodes} so that it "
            "folds, or narrow it with wrt= or detail='modules'."
        )
    return partition


def _fold_modules(
    trace: BackwardTrace,
    calls: CallTree,
    detail: str,
    height: int,
    max_nodes: int,
    partition: Partition,
) -> tuple[Partition, str]:
    """Collapse modules from the innermost until the graph fits; otherwise group by depth."""
    levels = _get_collapsible_heights(calls, height)
    for level in levels:
        partition = _build_partition(trace, calls, detail, level)
        shared = [v for v in partition.sources if v in calls.parameter_names]
        shared = [v for v in shared if v is not trace.wrt and v is not trace.root]
        partition.groups = [Group(shared)] if len(shared) > KEPT_INPUT_COUNT else []
        _fold_loops(trace, partition)
        # Prefer a coarser level to one that barely fits.
        if partition.fits(max_nodes if level == levels[-1] else max_nodes // 2):
            visible_calls = filter(None, map(partition.collapsed_calls.get, partition.sources))
            names = Counter(call.name for call in visible_calls if call.height)
            return partition, f", with one box per call: {format_counts(names)}"
    partition.groups = [Group(nodes) for nodes in _group_by_depth(trace, partition)]
    return partition, ": each dashed box counts its nodes"


def _fold_loops(trace: BackwardTrace, partition: Partition) -> None:
    """Add a group for the middle steps of each loop that is independent of the other groups."""
    excluded = {trace.root, trace.wrt, *(v for group in partition.groups for v in group.nodes)}
    for step_count, nodes, last_nodes in iter_loops(partition.sources, excluded):
        partition.groups.append(Group(nodes, f"steps 2 to {step_count - 1}", last_nodes))
        try:
            TopologicalSorter(partition.contract_groups()).prepare()
            excluded.update(nodes)
        except CycleError:
            partition.groups.pop()


def _get_collapsible_heights(calls: CallTree, above: int) -> list[int]:
    """Return the module heights above `above`, except a lone outermost module's."""
    heights = Counter(call.height for call in calls.calls if call.height > above)
    return [height for height in sorted(heights) if heights[height] > 1 or height < max(heights)]


def format_counts(names: Counter[str], max_names: int = 3) -> str:
    """Format the most common `names`, as in `500 add, 499 multiply`."""
    parts = [f"{n:,} {name}" for name, n in names.most_common(max_names)]
    return ", ".join(parts + ["…"] * (len(names) > max_names))


def _build_partition(trace: BackwardTrace, calls: CallTree, detail: str, height: int) -> Partition:
    """Collapse composed operations, and module calls of at most `height` levels."""
    owner, collapsed_calls = {}, {}
    for value in trace.order:
        owner[value] = value
        for call in iter_enclosing_calls(calls.enclosing_call[value]):
            is_collapsed = detail != "primitives" if call.module is None else call.height <= height
            if is_collapsed:
                owner[value], collapsed_calls[call.result] = call.result, call
    if trace.wrt is not None:
        owner[trace.wrt] = trace.wrt
    if detail == "labels":
        _absorb_unlabelled(trace, owner)

    shown = [value for value in trace.order if value in trace.visible_nodes]
    sources: dict[Value, dict[Value, None]] = {v: {} for v in shown if owner[v] is v}
    for value in shown:
        for operand in trace.inputs[value]:
            if operand in trace.visible_nodes and owner[operand] is not owner[value]:
                sources[owner[value]][operand] = None
    return Partition(owner, collapsed_calls, sources)


def _absorb_unlabelled(trace: BackwardTrace, owner: dict[Value, Value]) -> None:
    """Merge each unlabelled result that has a single consumer into that consumer's box."""
    kept = {trace.wrt, *trace.outputs}
    consumers: dict[Value, set[Value]] = {value: set() for value in trace.order}
    for value in reversed(trace.order):
        if owner[value] is not value:
            owner[value] = owner[owner[value]]
        elif value._op and not value.label and value not in kept and len(consumers[value]) == 1:
            (owner[value],) = consumers[value]
        for operand in trace.inputs[value]:
            consumers[operand].add(owner[value])


def _group_by_depth(trace: BackwardTrace, partition: Partition) -> list[list[Value]]:
    """Group boxes into bands by distance from the root, which keeps the graph acyclic."""
    sources = partition.sources
    distance = dict.fromkeys(sources, 1) | {trace.root: 0}
    for value in reversed(sources):
        for source in sources[value]:
            distance[source] = max(distance[source], distance[value] + 1)

    inputs: list[Value] = []
    operations: list[Value] = []
    for value in sources:
        is_input = value is trace.wrt or (value._op is None and value is not trace.root)
        (inputs if is_input else operations).append(value)
    inputs.sort(key=lambda value: (not value.requires_grad, not value.label))
    middle = sorted(operations, key=distance.__getitem__)[KEPT_OPERATION_COUNT:]
    boundaries = [len(middle) * band // BAND_COUNT for band in range(BAND_COUNT + 1)]
    bands = [middle[start:stop] for start, stop in zip(boundaries, boundaries[1:], strict=False)]
    return [group for group in (inputs[KEPT_INPUT_COUNT:], *reversed(bands)) if len(group) > 1]
