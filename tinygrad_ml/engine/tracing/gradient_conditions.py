"""Finds out at run time which Values an eager backward pass would reach.

Eager code leaves the gradient of a parameter unset if only an untaken branch uses it, and an
optimiser then skips the parameter. Compiled code computes zeros, and a condition beside them.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Observer, mode
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.value import Value

# True, or a frozenset of boolean scalar nodes of which any must be true. The joint node of a loop
# has a dict of these, by the index of the output.
type Condition = Any
NEVER: Condition = frozenset[Node]()


def merge_conditions(a: Condition, b: Condition) -> Condition:
    """Return the condition that `a` or `b` holds."""
    if isinstance(a, dict) and isinstance(b, dict):
        return {i: merge_conditions(a.get(i, NEVER), b.get(i, NEVER)) for i in a | b}
    return True if a is True or b is True else a | b if a and b else a or b


class GradientGraph(Observer):
    """Watches a backward pass over `order` that builds Values, some of which eager code lacks."""

    def __init__(self, order: list[Value]) -> None:
        self._order = order
        self.sources: dict[Value, Value] = {}  # for each cotangent, the node that passed it on

    def on_backward(self, node: Value, index: int, cotangent: Any) -> None:
        if isinstance(cotangent, Value) and cotangent._op is not None:
            self.sources.setdefault(cotangent, node)

    @cached_property
    def conditions(self) -> dict[Value, Condition]:
        return find_conditions(self._order, {self._order[-1]: True})


def find_conditions(
    order: list[Value], seeds: Mapping[Value, Condition], graphs: Sequence[GradientGraph] = ()
) -> dict[Value, Condition]:
    """Return when each Value of `order` gets a gradient, given when `seeds` do.

    `graphs` are the backward passes that may have built some of those Values.
    """
    conditions = dict(seeds)
    for value in reversed(order):
        if (op := value._op) is None or not (condition := conditions.get(value)):
            continue
        for graph in graphs:
            exists = graph.conditions.get(graph.sources[value]) if value in graph.sources else True
            if exists is not True and not isinstance(exists, dict):
                flag = evaluate_condition(condition) & evaluate_condition(exists or NEVER)
                condition = make_condition(flag)
        pull_back = getattr(op, "pull_back_condition", None)
        results = (
            pull_back(condition, *value._saved) if pull_back else [condition] * len(op.vjp_rules)
        )
        for operand, rule, result in zip(value._inputs, op.vjp_rules, results, strict=False):
            if operand is not None and rule is not None:
                conditions[operand] = merge_conditions(conditions.get(operand, NEVER), result)
    return conditions


def evaluate_condition(condition: Condition) -> Any:
    """Return `condition` as a boolean tracer of the current trace, or as a NumPy scalar."""
    if condition is True or not condition:
        return np.bool_(condition is True)
    trace: Any = mode.trace
    # In the order of the graph, so that equal functions give equal programs.
    nodes = condition if len(condition) == 1 else filter(condition.__contains__, trace.nodes)
    return reduce(primitives.bitwise_or, [Tracer(node, trace) for node in nodes])


def make_condition(flag: Any) -> Condition:
    """Invert `evaluate_condition`."""
    trace: Any = mode.trace
    if type(flag) is Tracer:
        return frozenset([trace.to_node(flag)])
    return True if flag else NEVER
