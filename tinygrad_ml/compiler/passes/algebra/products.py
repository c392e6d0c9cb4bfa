"""Reads a reduction and the nodes before it as one einsum of many factors."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tinygrad_ml.compiler.passes.algebra.fallback import is_fallback
from tinygrad_ml.compiler.passes.algebra.nodes import (
    CONTRACTION_OPS,
    Labels,
    count_elements,
    get_axis_labels,
)
from tinygrad_ml.compiler.passes.algebra.scaling import Scaling, find_scaling
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph, Node, make_constant

# The cost of an element, in units of one multiply-add of a matrix product.
ELEMENT_COSTS = {
    "multiply": 1,
    "negative": 1,
    "abs": 1,
    "chain": 3,
    "divide": 6,
    "sum": 2,
    "max": 3,
}
ELEMENT_COSTS |= {"add": 1, "subtract": 1, "where": 2}
STORE_COST = 4
VIEW_OPS = ("reshape", "transpose", "broadcast")
_MULTIPLICATIVE_OPS = ("multiply", "chain", "divide", "negative", "abs")
_MAX_FACTOR_COUNT, _MAX_DEPTH = 8, 48
MIN_COMPRESSION = 4


class Factor(NamedTuple):
    """`node` reshaped to the sizes of `labels`."""

    node: Node
    labels: Labels
    is_absolute: bool = False
    is_reciprocal: bool = False


class GraphAnalysis:
    """What a `Product` needs to know about the whole graph.

    Attributes:
        use_counts: For each node, the number of nodes and ports that use it.
        factor_sizes: For each node, the elements of its factors, or its own if those are fewer.
        scalings: The nodes that only scale another.
    """

    def __init__(self, graph: Graph) -> None:
        self.use_counts = Counter(arg for node in graph.nodes for arg in _get_operands(node))
        self.use_counts.update(port.output for port in graph.ports if port.output)
        self.factor_sizes: dict[Node, int] = {}
        self.scalings: dict[Node, Scaling] = {}
        for node in graph.nodes:
            size = count_elements(node)
            if size > 1 and (scaling := find_scaling(node, self.scalings)):
                self.scalings[node] = scaling
            if size > 1 and (node.op in ("join", *VIEW_OPS) or is_product(node)):
                size = min(size, sum([self.factor_sizes[arg] for arg in set(node.args)]))
            self.factor_sizes[node] = size

    def is_compressible(self, node: Node) -> bool:
        """Return whether `node` is much larger than its factors, as an outer product is."""
        return self.factor_sizes[node] * MIN_COMPRESSION <= count_elements(node)


def _get_operands(node: Node) -> set[Node]:
    """The further operands of a fallback do not count: a later fallback can recompute them."""
    return set(node.args[:1] if is_fallback(node) else node.args)


def estimate_fallback_cost(result: Node, leaves: Iterable[Node]) -> int:
    """A fallback copies its result, and each leaf that is not stored already."""
    return STORE_COST * sum([count_elements(x) for x in (result, *leaves) if x.op != "constant"])


def is_product(node: Node) -> bool:
    """Return whether each element of `node` is a single product of its operands' elements."""
    if node.op not in CONTRACTION_OPS:
        return node.op in _MULTIPLICATIVE_OPS
    (labels, _), output_labels = get_axis_labels(node)
    pairs = zip(labels, node.args[0].shape, strict=True)
    return all(size == 1 or label in output_labels for label, size in pairs)


def estimate_step_cost(left_size: int, right_size: int, term_count: int, result_size: int) -> int:
    """Return the cost of contracting two operands. A matrix product reuses what it loads."""
    is_matrix_product = term_count >= MIN_COMPRESSION * max(left_size, right_size)
    return term_count * (1 if is_matrix_product else 3) + STORE_COST * result_size


class Product:
    """The reduction of the product of `factors` over each label that is not in `output_labels`.

    For finite factors it equals `root`, up to rounding.

    Attributes:
        sizes: The size of each label, which is above 1.
        expanded_nodes: The nodes between `root` and the factors, `root` included.
        cost: What those cost. A node with several uses counts in part.
    """

    def __init__(self, root: Node, analysis: GraphAnalysis) -> None:
        self.root, self._analysis = root, analysis
        self.sizes: list[int] = []
        self.factors: list[Factor] = []
        self.expanded_nodes: set[Node] = set()
        self.cost = 0.0
        self._splits: dict[int, Labels] = {}  # a reshape turns one label into several
        self._factor_count = 1
        labels = tuple([label for size in root.shape for label in self._make_labels(size)])
        self._expand(Factor(root, labels), 1.0, 0)
        self.output_labels = self._resolve(labels)
        self.factors = [f._replace(labels=self._resolve(f.labels)) for f in self.factors]

    def get_size(self, labels: Labels | set[int]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def get_reduced_labels(self) -> set[int]:
        return set(range(len(self.sizes))) - self._splits.keys() - set(self.output_labels)

    def _make_labels(self, size: int) -> Labels:
        if size == 1:
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def _resolve(self, labels: Labels) -> Labels:
        """Replace each label that has been split by its parts."""
        if self._splits.keys().isdisjoint(labels):
            return labels
        return self._resolve(
            tuple([p for label in labels for p in self._splits.get(label, [label])])
        )

    def _group_labels(self, labels: Labels, shape: Shape) -> list[Labels] | None:
        """Distribute `labels` over the axes of `shape`, or return None if no split allows that."""
        remaining, groups = list(self._resolve(labels)), []
        for size in shape:
            group: Labels = ()
            while (missing_size := size // self.get_size(group)) > 1:
                label = remaining.pop(0)
                if missing_size % self.sizes[label]:
                    inner_size, remainder = divmod(self.sizes[label], missing_size)
                    if remainder:
                        return None
                    parts = self._make_labels(missing_size) + self._make_labels(inner_size)
                    self._splits[label] = parts
                    label, remaining = parts[0], [parts[1], *remaining]
                group += (label,)
            groups.append(group)
        return groups

    def _can_expand(self, factor: Factor, share: float) -> bool:
        node = factor.node
        if node is self.root or node.op in VIEW_OPS:
            return True
        if self._factor_count >= _MAX_FACTOR_COUNT:
            return False
        if is_product(node):
            return share == 1 or self._analysis.is_compressible(node)
        # Multiplying out a sum that is squared would lose accuracy wherever its terms cancel.
        is_linear = share == 1 and not (factor.is_absolute or factor.is_reciprocal)
        return is_linear and (node.op in ("sum", *CONTRACTION_OPS) or is_fallback(node))

    def _expand_scaling(self, factor: Factor, depth: int) -> bool:
        """If `factor` is a scaling but no plain product, add its base and its coefficient."""
        scaling, use_counts = self._analysis.scalings.get(factor.node), self._analysis.use_counts
        if (
            scaling is None
            or self._factor_count >= _MAX_FACTOR_COUNT
            or factor.is_reciprocal
            or all(node.op in ("multiply", "negative") for node in scaling.nodes)
        ):
            return False
        inner_counts = Counter(arg for node in scaling.nodes for arg in set(node.args))
        coefficient, shape = scaling.build_coefficient(), factor.node.shape
        if (
            any(inner_counts[node] < use_counts[node] for node in scaling.nodes[:-1])
            or count_elements(coefficient) * MIN_COMPRESSION > count_elements(factor.node)
            or (groups := self._group_labels(factor.labels, shape)) is None
        ):
            return False
        pairs = zip(groups[len(shape) - len(coefficient.shape) :], coefficient.shape, strict=True)
        labels = tuple([label for group, size in pairs if size > 1 for label in group])
        self.factors.append(factor._replace(node=coefficient, labels=labels))
        self._factor_count += 1
        self.expanded_nodes.update(scaling.nodes)
        element_count = count_elements(factor.node) - count_elements(coefficient)
        self.cost += element_count * sum(ELEMENT_COSTS[node.op] for node in scaling.nodes)
        share = inner_counts[scaling.base] / use_counts[scaling.base]
        self._expand(factor._replace(node=scaling.base), share, depth + len(scaling.nodes))
        return True

    def _expand(self, factor: Factor, share: float, depth: int) -> None:
        """Add the factors of `factor`. `share` is the part of its cost that `root` causes."""
        node = factor.node
        can_expand = depth < _MAX_DEPTH and self._can_expand(factor, share)
        if depth < _MAX_DEPTH and share == 1 and self._expand_scaling(factor, depth):
            return
        if can_expand and node.op == "reshape":
            operands = [factor._replace(node=node.args[0])]
        elif can_expand and is_fallback(node):
            operands = [factor._replace(node=node.args[0])]
            self.cost += share * estimate_fallback_cost(node, node.args[1:])
        elif can_expand and (groups := self._group_labels(factor.labels, node.shape)) is not None:
            operands = self._label_operands(factor, groups, share)
        else:
            self.factors.append(factor)
            return
        self.expanded_nodes.add(node)
        self._factor_count += len(operands) - 1
        for operand in operands:
            use_count = self._analysis.use_counts[operand.node]
            use_count *= [other.node for other in operands].count(operand.node)
            self._expand(operand, share / use_count, depth + 1)

    def _label_operands(self, factor: Factor, groups: list[Labels], share: float) -> list[Factor]:
        """Return the operands of `factor`, whose axes have the labels `groups`; add its cost."""
        node = factor.node
        operand_labels, output_labels = get_axis_labels(node)
        groups_by_axis = dict(zip(output_labels, groups, strict=True))
        operands = []
        for arg, axes in zip(node.args, operand_labels, strict=True):
            labels: Labels = ()
            for axis, size in zip(axes, arg.shape, strict=True):
                if size > 1:
                    if axis not in groups_by_axis:
                        groups_by_axis[axis] = self._make_labels(size)
                    labels += groups_by_axis[axis]
            operands.append(factor._replace(node=arg, labels=labels))
        term_count = math.prod(map(self.get_size, groups_by_axis.values()))
        if node.op in CONTRACTION_OPS:
            left_size, right_size = map(count_elements, node.args)
            cost = estimate_step_cost(left_size, right_size, term_count, count_elements(node))
        else:
            cost = ELEMENT_COSTS.get(node.op, 0) * term_count
            cost += STORE_COST * count_elements(node) * (node.op in ("sum", "max"))
        self.cost += share * cost
        if node.op == "abs":
            operands[0] = operands[0]._replace(is_absolute=True)
        elif node.op == "divide":
            operands[1] = operands[1]._replace(is_reciprocal=not factor.is_reciprocal)
        elif node.op == "negative" and not factor.is_absolute:
            self.factors.append(Factor(make_constant(node.dtype.type(-1)), ()))
        return operands
