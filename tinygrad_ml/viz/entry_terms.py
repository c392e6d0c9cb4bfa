"""The gradient of one array entry as a sum of products, for `index=`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.transforms.gradients import find_descendants, get_residual_values
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.arguments import Index
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.diagram import GradientSum, SumRow
from tinygrad_ml.viz.formatting import format_count, format_equals, format_factor
from tinygrad_ml.viz.node_names import NodeNames, format_derivative_name, format_entry_name

MAX_TERM_COUNT = 8
MAX_USE_COUNT = 32  # each use costs a backward pass through its box
MAX_VIEW_DEPTH = 8
_VIEW_OPS = (p.transpose, p.reshape, p.slice_, p.cast)


class Entry(NamedTuple):
    value: Value
    indices: Index


class ProductTerm(NamedTuple):
    """The term ∂root/∂result × ∂result/∂operand."""

    operand: Entry
    result: Entry
    upstream: float
    local_derivative: float
    partner: Entry | None  # the entry that `local_derivative` equals, if there is one

    @property
    def product(self) -> float:
        return p.chain(self.upstream, self.local_derivative)


@dataclass
class EntryExpansion:
    entry: Entry
    terms: list[ProductTerm] = field(default_factory=list)  # the largest of each use
    term_count: int = 0
    is_exhaustive: bool = True  # whether `term_count` covers every use
    marks: dict[Value, Any] = field(default_factory=dict)  # the entries in any term
    partners: dict[Value, Value] = field(default_factory=dict)  # by consumer

    def mark(self, value: Value, flat_indices: Any) -> None:
        self.marks.setdefault(value, np.zeros(value.shape, bool)).flat[flat_indices] = True


def expand_entry(
    trace: BackwardTrace, members: Mapping[Value, list[Value]], entry: Entry
) -> EntryExpansion:
    """Expand the gradient of `entry` by one step of the chain rule, looking through views.

    `members` lists the nodes of each box by its result.
    """
    expansion = EntryExpansion(entry)
    owner = {member: result for result, nodes in members.items() for member in nodes}
    pending, use_count = [(entry, 0)], 0
    for operand, depth in pending:
        expansion.mark(operand.value, np.ravel_multi_index(operand.indices, operand.value.shape))
        edges = [edge for edge in trace.edge_cotangents if edge[0] is operand.value]
        edges.sort(key=lambda edge: -abs(_get_edge_entry(trace, edge, operand.indices)))
        for result in dict.fromkeys(owner[consumer] for _, consumer in edges):
            use_count += 1
            nodes = members[result]
            column = (
                _compute_jacobian_column(nodes, operand) if use_count <= MAX_USE_COUNT else None
            )
            if column is None:
                expansion.is_exhaustive = False
                continue
            is_view = all(value._op in _VIEW_OPS for value in nodes) and depth < MAX_VIEW_DEPTH
            if is_view and result.shape and result is not trace.root:
                pending += [(_get_entry(result, i), depth + 1) for i in np.flatnonzero(column)]
            else:
                _add_terms(expansion, trace, nodes, operand, column)
    return expansion


def _get_edge_entry(trace: BackwardTrace, edge: tuple[Value, Value], indices: Any) -> Any:
    return trace.add_edge_cotangent(np.zeros(edge[0].shape), edge)[indices]


def format_entry_sum(
    expansion: EntryExpansion, trace: BackwardTrace, names: NodeNames
) -> GradientSum:
    def format_entry(entry: Entry) -> str:
        return format_entry_name(names[entry.value], entry.indices)

    root = names[trace.root]
    terms = [expansion.terms[i] for i in _select_largest([t.product for t in expansion.terms])]
    rows = []
    for term in terms:
        result = format_entry(term.result)
        if term.partner is None or term.partner.value not in names:
            factor = format_derivative_name(result, format_entry(term.operand))
        else:
            factor = format_entry(term.partner)
        origin = f"{format_derivative_name(root, result)} × {factor}"
        expression = f"{format_factor(term.upstream)} × {format_factor(term.local_derivative)}"
        rows.append(SumRow(origin, expression, format_equals(term.product)))

    total = float(trace.get_grad(expansion.entry.value)[expansion.entry.indices])
    remainder = format_equals(total - sum(term.product for term in terms))
    omitted_count = expansion.term_count - len(terms)
    if not expansion.is_exhaustive:
        rows.append(SumRow("the other products" if terms else "all products", "", remainder))
    elif omitted_count:
        rows.append(SumRow(format_count(omitted_count, "smaller product"), "", remainder))
    name = format_derivative_name(root, format_entry(expansion.entry))
    title = f"{name}: one product for each entry computed from it, then add"
    if not rows:
        title = f"{name}: no other entry is computed from it"
    return GradientSum(title, [*rows, SumRow("", name, format_equals(total))])


def _add_terms(
    expansion: EntryExpansion, trace: BackwardTrace, nodes: list[Value], operand: Entry, column: Any
) -> None:
    result = nodes[-1]
    partner, partner_ids = _find_partner(trace, nodes, operand, column)
    flat_indices = np.flatnonzero(column if partner is None else partner_ids)
    if not flat_indices.size and result.shape == operand.value.shape:
        flat_indices = np.array([np.ravel_multi_index(operand.indices, result.shape)])  # slope 0
    expansion.term_count += flat_indices.size
    expansion.mark(result, flat_indices)
    if partner is not None:
        expansion.partners[result] = partner
        expansion.mark(partner, partner_ids[flat_indices] - 1)
    upstream = np.ravel(trace.get_grad(result))
    for i in flat_indices[_select_largest(upstream[flat_indices] * column[flat_indices])]:
        entry = None if partner is None else _get_entry(partner, partner_ids[i] - 1)
        factors = float(upstream[i]), float(column[i])
        expansion.terms.append(ProductTerm(operand, _get_entry(result, i), *factors, entry))


def _compute_jacobian_column(nodes: list[Value], operand: Entry) -> Any:
    """Return ∂nodes[-1]/∂operand, flattened, or None if a rule is not differentiable.

    A VJP is linear in its cotangent, so differentiating it gives a column of the Jacobian.
    """
    result = nodes[-1]
    with override_mode(recording=True):
        cotangent = Value(np.ones(result.shape), dtype=result.dtype)
        active_nodes = find_descendants(nodes, [operand.value])
        try:
            grads = backpropagate(nodes, cotangent, active_nodes, get_residual_values)
            entry = grads[operand.value][operand.indices]
            order = topological_order(
                entry, [*nodes, *(x for v in nodes for x in v._inputs if x is not None)]
            )
            columns = backpropagate(
                order, entry.dtype.type(1), find_descendants(order, [cotangent])
            )
        except Exception:  # a user's rule may accept only arrays
            return None
    return np.ravel(columns.get(cotangent, np.zeros(result.shape)))


def _find_partner(
    trace: BackwardTrace, nodes: list[Value], operand: Entry, column: Any
) -> tuple[Value | None, Any]:
    """Find the array whose entries multiply `operand`, as in a matrix product or a convolution.

    Returns:
        That array or None, and for each entry of `column` the array's flat index plus 1, or 0.
    """
    operations = [value for value in nodes if value._op is not None]
    results = set(operations)
    inputs = {x: None for value in operations for x in trace.inputs[value]}
    inputs = {x: None for x in inputs if x not in results}
    is_built_in = all(value._op is not None and p.is_built_in(value._op) for value in operations)
    if not (is_built_in and any(v._op in (p.matmul, p.contract, p.multiply) for v in operations)):
        return None, None
    one_hot = np.zeros(operand.value.shape)
    one_hot[operand.indices] = 1
    for candidate in inputs:
        if candidate is operand.value:
            continue
        # Evaluate the box on flat indices: each output is then the index of its multiplier.
        arrays = {x: np.zeros(x.shape) for x in inputs} | {operand.value: one_hot}
        arrays[candidate] = np.arange(1.0, candidate.size + 1).reshape(candidate.shape)
        try:
            ids = np.ravel(_replay(trace, operations, arrays))
        except ValueError:  # a range check inside the box rejects the substituted data
            continue
        if ids.any() and ((ids >= 0) & (ids <= candidate.size) & (ids % 1 == 0)).all():
            entries = np.where(ids > 0, np.ravel(trace.get_data(candidate))[ids.astype(int) - 1], 0)
            if np.allclose(entries, column, rtol=1e-5, atol=0.0, equal_nan=True):
                return candidate, ids.astype(int)
    return None, None


def _replay(trace: BackwardTrace, operations: list[Value], arrays: dict[Value, Any]) -> Any:
    for value in operations:
        args = list(value._saved)
        for position, operand in enumerate(trace.operands[value]):
            if operand is not None:
                args[position] = arrays[operand]
        assert value._op is not None
        arrays[value] = value._op.forward(*args)
    return arrays[operations[-1]]


def _select_largest(products: Any) -> Any:
    """Return the indices of the `MAX_TERM_COUNT` largest magnitudes, NaN included, in order."""
    magnitudes = np.nan_to_num(np.abs(products), nan=np.inf)
    return np.sort(np.argsort(-magnitudes, kind="stable")[:MAX_TERM_COUNT])


def _get_entry(value: Value, flat_index: Any) -> Entry:
    return Entry(value, tuple(map(int, np.unravel_index(flat_index, value.shape))))
