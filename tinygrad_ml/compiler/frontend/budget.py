"""Decides whether a further signature of a function is worth compiling.

The decision uses call counts and graph sizes, never a clock, so a program takes the same path and
rounds alike in every run. Costs are estimates in microseconds, accurate to a factor of about two.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.loop import get_loop_graph

_COMPILE_COST_PER_GRAPH, _COMPILE_COST_PER_NODE = 10_000, 200
_COMPILE_COST_PER_DISTINCT_NODE = 2_000  # equal nodes share their machine code
_EAGER_COST_PER_NODE, _EAGER_COST_PER_ELEMENT = 3, 0.002
_MAX_UNROLLING_FACTOR = 16  # larger inputs than this multiple are assumed to be larger batches

_INITIAL_CREDIT = 600_000
_EVICTION_COST_FACTOR = 8  # bounds the time lost to a cache that is too small for the signatures
_MAX_DEFERRED_SIGNATURE_COUNT = 4096
MAX_COMPILED_SIGNATURE_COUNT = 32


class Cost(NamedTuple):
    """The estimated costs of a graph. `input_size` is the element count of the arguments."""

    input_size: int
    kernel_compilation: float
    node_compilation: float
    eager_dispatch: float
    eager_arithmetic: float

    def estimate_compilation(self, input_size: int) -> float:
        """A longer input may unroll into proportionally more nodes."""
        factor = min(max(1.0, self._get_scale(input_size)), _MAX_UNROLLING_FACTOR)
        return self.kernel_compilation + factor * self.node_compilation

    def estimate_eager_call(self, input_size: int) -> float:
        return self.eager_dispatch + self._get_scale(input_size) * self.eager_arithmetic

    def _get_scale(self, input_size: int) -> float:
        return max(input_size, 1) / max(self.input_size, 1)


def estimate_cost(nodes: Sequence[Node], input_size: int) -> Cost:
    """Return the cost of the graph `nodes`, with the bodies of its loops."""
    distinct_count = len({(node.op, node.shape) for node in nodes})
    kernels: float = _COMPILE_COST_PER_GRAPH + _COMPILE_COST_PER_DISTINCT_NODE * distinct_count
    compilation: float = _COMPILE_COST_PER_NODE * len(nodes)
    dispatch: float = _EAGER_COST_PER_NODE * len(nodes)
    arithmetic = _EAGER_COST_PER_ELEMENT * sum([math.prod(node.shape) for node in nodes])
    for node in nodes:
        if loop := get_loop_graph(node):
            body = estimate_cost(loop.nodes, input_size)
            kernels += body.estimate_compilation(input_size)
            arithmetic += loop.length * body.estimate_eager_call(input_size)
    return Cost(input_size, kernels, compilation, dispatch, arithmetic)


class CompileBudget:
    """Every call earns its eager cost as credit, and every compilation spends its own cost.

    So compiling never takes much longer than running all calls eagerly would, and the signatures
    that are called most are the likeliest to be compiled.

    Attributes:
        has_deferred: Whether a request has been denied.
    """

    def __init__(self) -> None:
        self._credit: float = _INITIAL_CREDIT
        self._cost: Cost | None = None  # of the latest compilation
        self._deferred_signatures: set[Hashable] = set()
        self._price_factor = 1
        self.has_deferred = False

    def record_compilation(self, cost: Cost) -> None:
        """Spend the credit for a graph, at the rate of the latest request."""
        self._cost = cost
        price = self._price_factor * cost.estimate_compilation(cost.input_size)
        self._credit = max(0.0, self._credit - price)

    def record_calls(self, call_count: int) -> None:
        """Earn the credit for `call_count` calls of compiled code."""
        if (cost := self._cost) is not None:
            self._credit += call_count * cost.estimate_eager_call(cost.input_size)

    def request_compilation(
        self, signature: Hashable, input_size: int, evicts: bool, call_count: int = 1
    ) -> bool:
        """Return whether to compile for `call_count` coming calls, which earn their credit now.

        `evicts` says whether the code would displace that of another signature.
        """
        if self._cost is None:
            return True
        self._price_factor = _EVICTION_COST_FACTOR if evicts else 1
        price = self._price_factor * self._cost.estimate_compilation(input_size)
        eager_cost = call_count * self._cost.estimate_eager_call(input_size)
        self._credit = min(self._credit + eager_cost, _INITIAL_CREDIT + price)
        # Where signatures are many, a new one may well never recur.
        may_recur = not self.has_deferred or signature in self._deferred_signatures
        if eager_cost >= price or (may_recur and self._credit >= price):
            return True
        if len(self._deferred_signatures) == _MAX_DEFERRED_SIGNATURE_COUNT:
            self._deferred_signatures.clear()
        self._deferred_signatures.add(signature)
        self.has_deferred = True
        return False


class BudgetedCache:
    """A dict of compiled objects for each recent signature, which a budget admits.

    Guards do not look inside the compiler's objects, so its changes invalidate no compiled code.

    Attributes:
        entries: The dict of the selected signature.
    """

    def __init__(self) -> None:
        self.budget = CompileBudget()
        self.entries: dict[str, Any] = {}
        self._all_entries: dict[Hashable, dict[str, Any]] = {}  # most recently used last

    def select_signature(
        self, signature: Hashable, input_size: int, call_count: int | None
    ) -> bool:
        """Select `signature`, or return False if `call_count` calls would not repay compiling it.

        With a `call_count` of None, it is always selected.
        """
        all_entries = self._all_entries
        evicts = len(all_entries) == MAX_COMPILED_SIGNATURE_COUNT and signature not in all_entries
        if signature in all_entries or call_count is None:
            self.budget.record_calls(call_count or 0)
        elif not self.budget.request_compilation(signature, input_size, evicts, call_count):
            return False
        if evicts:
            del all_entries[next(iter(all_entries))]
        self.entries = all_entries[signature] = all_entries.pop(signature, {})
        return True
