"""Graph pass: evaluates a sum of products in a cheaper order.

So `a @ b @ v` needs no matrix product, a weighted sum of outer products is one, and the norm of an
outer product is the product of two norms.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.passes.algebra import nodes, symmetry
from tinygrad_ml.compiler.passes.algebra.fallback import add_fallback, is_fallback
from tinygrad_ml.compiler.passes.algebra.nodes import REDUCTION_OPS, Labels, count_elements
from tinygrad_ml.compiler.passes.algebra.products import (
    ELEMENT_COSTS,
    VIEW_OPS,
    Factor,
    GraphAnalysis,
    Product,
    estimate_fallback_cost,
    estimate_step_cost,
    is_product,
)
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Graph, Node

MIN_SAVED_COST = 20_000  # about 1,000 cycles
# The estimates are rough, so a tie keeps the user's order. What symmetry saves is certain.
_MAX_COST_RATIO, _MAX_TRIANGULAR_COST_RATIO = 0.6, 0.9


class _Step(NamedTuple):
    """Combines one or two earlier operands of a plan into one that has `labels`."""

    operand_indices: tuple[int, ...]
    labels: Labels
    cost: int
    is_reduction: bool
    is_triangular: bool = False


def reassociate_products(graph: Graph) -> Graph:
    """Rewrite each reduction whose factors have a much cheaper order, from the last one back."""
    if not any(node.op in REDUCTION_OPS for node in graph.nodes):
        return graph
    analysis, rewrites = GraphAnalysis(graph), {}
    live = {port.output for port in graph.ports}
    for node in reversed(graph.nodes):
        if node in live or (node.op in FALLIBLE_OPS and not is_fallback(node)):
            if _is_candidate(node) and (rewritten := _rewrite_product(Product(node, analysis))):
                rewrites[node] = rewritten
            stack = [rewrites.get(node, node)]
            while stack:  # through the new nodes, to those of the graph
                args = [arg for arg in stack.pop().args if arg not in live]
                live.update(args)
                stack += [arg for arg in args if arg not in analysis.factor_sizes]
    return nodes.substitute_nodes(graph, rewrites)


def _is_candidate(node: Node) -> bool:
    if node.op not in REDUCTION_OPS or node.dtype.kind != "f":
        return False
    # A maximum distributes over a product only if no factor is negative.
    return all(all(arg.shape) for arg in node.args) and (
        node.op != "max" or node.args[0].op == "abs"
    )


def _rewrite_product(product: Product) -> Node | None:
    root, factors = product.root, product.factors
    if product.cost < MIN_SAVED_COST or not all(all(factor.node.shape) for factor in factors):
        return None
    arithmetic_nodes = [node for node in product.expanded_nodes if node.op not in VIEW_OPS]
    is_symmetric = symmetry.is_symmetric(product)
    if len(arithmetic_nodes) < 2 and not is_symmetric:
        return None
    steps = _plan_steps(product)
    if is_symmetric and steps and len(steps[-1].operand_indices) == len(steps[-1].labels) == 2:
        cost = symmetry.estimate_triangular_cost(steps[-1].cost, product.sizes[steps[-1].labels[0]])
        if cost < steps[-1].cost:
            steps[-1] = steps[-1]._replace(cost=cost, is_triangular=True)
    # The terms of an inner sum may cancel exactly, as in a difference operator. In another order
    # they are rounded before they cancel.
    moves_inner_sum = any(
        x is not root and x.op in REDUCTION_OPS and not is_product(x) for x in arithmetic_nodes
    )
    dtype = FLOAT64 if moves_inner_sum else root.dtype
    cost = sum(step.cost for step in steps) * (dtype.itemsize // root.dtype.itemsize)
    cost += sum(
        ELEMENT_COSTS["divide"] * count_elements(f.node) for f in factors if f.is_reciprocal
    )
    # If the plan adds the same terms as `root`, NaN and infinity propagate in the same way.
    has_same_terms = (
        root.op != "max"
        and not any(step.is_reduction for step in steps[:-1])
        and all(x.op not in ("chain", "divide") for x in arithmetic_nodes)
        and all(x is root or is_product(x) for x in arithmetic_nodes)
    )
    leaves = {factor.node for factor in factors}
    cost += 0 if has_same_terms else MIN_SAVED_COST + estimate_fallback_cost(root, leaves)
    is_triangular = any(step.is_triangular for step in steps)
    max_ratio = _MAX_TRIANGULAR_COST_RATIO if is_triangular else _MAX_COST_RATIO
    if cost + MIN_SAVED_COST > max_ratio * product.cost:
        return None
    result = _build_steps(product, steps, dtype)
    return result if has_same_terms else add_fallback(result, root, product.expanded_nodes - leaves)


def _plan_steps(product: Product) -> list[_Step]:
    """Reduce each label as soon as only one operand has it; otherwise take the cheapest pair."""
    pending = dict(enumerate(factor.labels for factor in product.factors))
    steps: list[_Step] = []

    def make_step(*indices: int) -> _Step:
        labels = tuple(dict.fromkeys([label for i in indices for label in pending[i]]))
        needed = set(product.output_labels).union(*[pending[i] for i in pending.keys() - indices])
        kept = tuple([label for label in labels if label in needed])
        if product.root.op == "max" and indices[1:]:  # no operation fuses these two
            kept = labels
        term_count, result_size = product.get_size(labels), product.get_size(kept)
        sizes = [product.get_size(pending[i]) for i in indices]
        cost = estimate_step_cost(sizes[0], sizes[-1], term_count, result_size)
        return _Step(indices, kept, cost, kept != labels)

    while True:
        step = next((step for step in map(make_step, pending) if step.is_reduction), None)
        if step is None and len(pending) == 1:
            return steps
        pairs = (make_step(*pair) for pair in combinations(pending, 2))
        step = step or min(pairs, key=lambda step: step.cost)
        for index in step.operand_indices:
            del pending[index]
        pending[len(product.factors) + len(steps)] = step.labels
        steps.append(step)


def _build_steps(product: Product, steps: list[_Step], dtype: np.dtype[Any]) -> Node:
    root = product.root
    # The square of a factor may be out of range where that of the product is not.
    has_powers = len(set(product.factors)) < len(product.factors)
    dtype = FLOAT64 if has_powers else dtype
    operands = [(_build_factor(product, f, dtype), f.labels) for f in product.factors]
    for step in steps:
        args, labels = zip(*[operands[index] for index in step.operand_indices], strict=True)
        if args[1:]:
            letters = tuple(
                ["".join([chr(97 + x) for x in each]) for each in (*labels, step.labels)]
            )
            shape = tuple([product.sizes[label] for label in step.labels])
            result = Node("contract", args, letters, shape, dtype)
            result = symmetry.mirror_lower_triangle(result) if step.is_triangular else result
        else:
            axes = tuple([a for a, label in enumerate(labels[0]) if label not in step.labels])
            result = nodes.apply_reduction("max" if root.op == "max" else "sum", args[0], axes)
        operands.append((result, step.labels))
    result, labels = operands[-1]
    broadcast_labels = product.get_reduced_labels().difference(*[f.labels for f in product.factors])
    if broadcast_labels and root.op != "max":
        result = nodes.apply_elementwise("multiply", result, product.get_size(broadcast_labels))
    order = [labels.index(label) for label in product.output_labels if label in labels]
    result = nodes.apply_transpose(nodes.apply_cast(result, root.dtype), order)
    sizes = {label: product.sizes[label] for label in product.output_labels}
    result = nodes.apply_reshape(
        result, [n if label in labels else 1 for label, n in sizes.items()]
    )
    shape = tuple(sizes.values())
    return nodes.apply_reshape(
        Node("broadcast", (result,), (shape,), shape, root.dtype), root.shape
    )


def _build_factor(product: Product, factor: Factor, dtype: np.dtype[Any]) -> Node:
    x = nodes.apply_reshape(factor.node, [product.sizes[label] for label in factor.labels])
    x = nodes.apply_cast(x, dtype)
    x = nodes.apply_elementwise("abs", x) if factor.is_absolute else x
    return nodes.apply_elementwise("divide", 1, x) if factor.is_reciprocal else x
