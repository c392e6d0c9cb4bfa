"""Finds unrolled loops, such as the time steps of a recurrent network."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, pairwise
from typing import NamedTuple

from tinygrad_ml.engine.value import Value

type Graph = Mapping[Value, Collection[Value]]  # each node's inputs, in topological order

MIN_STEP_COUNT = 6
MAX_CANDIDATE_COUNT = 16


class Loop(NamedTuple):
    step_count: int
    middle_nodes: list[Value]  # of every step but the first and the last
    last_nodes: list[Value]


def iter_loops(graph: Graph, excluded: set[Value | None]) -> Iterator[Loop]:
    """Yield the loops that contain no node of `excluded`, which may grow between them.

    A loop applies one operation to one shared operand, such as a weight, again and again, and
    each application depends on the previous one. Those applications delimit its steps.
    """
    use_counts = Counter(source for sources in graph.values() for source in sources)
    applications = defaultdict(list)
    for value, sources in graph.items():
        for source in sources:
            if use_counts[source] >= MIN_STEP_COUNT:
                applications[source, value._op, value.shape].append(value)
    # A step has at least two nodes.
    candidates = [x for x in applications.values() if MIN_STEP_COUNT <= len(x) <= len(graph) // 2]
    depths: dict[Value, int] = {}
    for value, sources in graph.items() if candidates else ():
        depths[value] = 1 + max(map(depths.__getitem__, sources), default=0)
    candidates = [x for x in candidates if all(depths[a] < depths[b] for a, b in pairwise(x))]
    unfolded = (anchors for anchors in candidates if excluded.isdisjoint(anchors[1:-1]))
    for anchors in islice(unfolded, MAX_CANDIDATE_COUNT):
        steps = _assign_steps(graph, set(anchors))
        middle_nodes = [value for value in graph if 1 < steps[value] < len(anchors)]
        is_chain = steps[anchors[-1]] == len(anchors)
        has_body = len(middle_nodes) >= 2 * (len(anchors) - 2)
        if is_chain and has_body and excluded.isdisjoint(middle_nodes):
            yield Loop(len(anchors), middle_nodes, [v for v in graph if steps[v] == len(anchors)])


def _assign_steps(graph: Graph, anchors: set[Value]) -> dict[Value, int]:
    """Return each node's step, counted from 1, or 0 for a node that several steps share."""
    steps: dict[Value, int] = {}
    for value, sources in graph.items():
        steps[value] = max(map(steps.__getitem__, sources), default=0) + (value in anchors)
    # A node that depends on no anchor, such as one step's input, joins its consumers' step.
    consumer_steps = defaultdict[Value, set[int]](set)
    for value in reversed(list(graph)):
        if not steps[value] and len(consumer_steps[value]) == 1:
            (steps[value],) = consumer_steps[value]
        for source in graph[value]:
            consumer_steps[source].add(steps[value])
    return steps
