"""Resolves 0 * inf in the backward pass, at points where an operation has no finite slope.

`chain` gives 0 there. That is correct if the zero gradient is structural: it stays zero in a
neighbourhood, as behind `where`, an index or a constant mask. It is incorrect for `sqrt(x) ** 2`
at 0, where the zero is the root itself. So the gradient of such a node is split into

    quotient * root + remainder.

The first term cancels the root's slope exactly. A remainder that is zero, but not structurally,
leaves the derivative indeterminate, and the result is NaN.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.matrix_ops import MATRIX_OPS, SOLVE_OPS
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.sort_primitives import sort
from tinygrad_ml.engine.core.undefined_derivatives import fill_nan, mark_undefined
from tinygrad_ml.engine.tape.broadcasting import Cotangent, unbroadcast
from tinygrad_ml.engine.tape.node import TapeNode, get_residuals

# For each primitive: an operand's index, and a test for where its partial derivative is infinite.
# `abs` is the root of a square, and its second derivative is the singular one.
SINGULARITIES: Mapping[Primitive, tuple[int, Callable[..., Mask]]] = frozendict(
    {
        **dict.fromkeys((p.sqrt, p.log, p.absolute), (0, lambda x: x == 0)),
        **dict.fromkeys((p.arcsin, p.arccos), (0, lambda x: abs(x) == 1)),
        p.log1p: (0, lambda x: x == -1),
        p.divide: (1, lambda a, b: b == 0),
        p.power: (0, lambda a, b: (a == 0) & (b < 1) & (b != 0)),
        mark_undefined: (1, lambda mask, x: mask),
    }
)

# Each element of the result is one element of the operand.
_COPY_OPS = (p.reshape, p.transpose, p.broadcast, p.cast, p.slice_, p.gather, p.windows)
# Their rules have slopes of 0 or more that do not depend on the operands' values locally.
_SELECTION_OPS = (
    p.where,
    p.relu,
    p.maximum,
    p.minimum,
    p.reduce_max,
    p.slice_,
    p.gather,
    p.windows,
)
_LINEAR_OPS = (
    *_COPY_OPS,
    p.reduce_sum,
    p.cumsum,
    p.join,
    p.unslice,
    p.scatter,
    p.unwindows,
    p.check,
)
_MAX_SIGN_ANALYSIS_DEPTH = 6

# Positive where the gradient is not structurally zero. True stands for all elements.
type Support = Any
# A boolean array, NumPy scalar or tracer.
type Mask = Any


def is_at_nondifferentiable_point(node: TapeNode) -> bool:
    """Return whether a partial derivative of `node` is a convention, as relu's is at 0."""
    predicate = node._op and node._op.is_nondifferentiable
    return bool(predicate and np.any(predicate(*get_residuals(node))))


class SingularityResolver:
    """Corrects the cotangents of one backward pass, which fills the mapping `cotangents`."""

    def __init__(
        self,
        order: Sequence[TapeNode],
        cotangents: Mapping[Any, Cotangent],
        active_nodes: Container[Any],
        get_arguments: Callable[[Any], tuple[Any, ...]],
    ) -> None:
        self._order, self._cotangents = order, cotangents
        self._active_nodes, self._get_arguments = active_nodes, get_arguments

    def correct_cotangent(self, node: TapeNode, index: int, cotangent: Cotangent) -> Cotangent:
        """Return the `cotangent` of operand `index` of `node`, with 0 * inf resolved.

        Traced data is unknown, so a trace records the correction unless it is provably a no-op.
        """
        singular_index, is_singular_at = SINGULARITIES[_get_op(node)]
        if index != singular_index:
            return cotangent
        if node._op is p.power and (exponent := _get_constant(node, 1)) >= 1:
            return (
                cotangent
                if exponent <= 1 or exponent == 2
                else self._mark_indeterminate_power(node, cotangent)
            )
        is_singular = is_singular_at(*node._saved)
        if not (_may_be_true(is_singular) and self._may_be_singular(node)):
            return cotangent
        if node._op is mark_undefined:  # every masked element that the result depends on
            if (used := self._supports.get(node)) is None:
                return cotangent
            return fill_nan(is_singular & (get_data(used) != 0), cotangent)
        if not _may_be_true(is_singular & (get_data(self._cotangents[node]) == 0)):
            return cotangent

        args, remainder, support = self._get_arguments(node), self._cotangents[node], None
        if (
            node._op in (p.sqrt, p.absolute)
            or _get_constant(node, 1) == 0.5
            and node._op is p.power
        ):
            quotient, remainder, support = self._factor_gradient(node)
            if quotient is not None:
                cotangent = p.chain(quotient, args[1] if node._op is p.absolute else 0.5)
                if remainder is not None:
                    cotangent = cotangent + _get_op(node).vjp_rules[0](remainder, *args)
        else:
            support = self._supports.get(node)
        if support is None:
            return cotangent
        nans = _fill_nan(is_singular & (get_data(remainder) == 0), node)
        nans = nans if support is True else p.chain(support, nans)
        return cotangent + (p.chain(args[1], nans) if node._op is p.absolute else nans)

    def _mark_indeterminate_power(self, node: TapeNode, cotangent: Cotangent) -> Cotangent:
        """Give NaN where an infinite gradient meets a power at 0, as in `(x**3) ** (1 / 3)`."""
        is_singular = node._saved[0] == 0
        if not _may_be_true(is_singular):
            return cotangent
        grad = self._cotangents[node]
        nans = p.chain(grad, _fill_nan(is_singular & (abs(get_data(grad)) == math.inf), node))
        if _get_constant(node, 1) % 2 == 0:  # by symmetry the first derivative is 0
            nans = p.chain(self._get_arguments(node)[1], nans)
        return cotangent + nans

    def _may_be_singular(self, node: TapeNode) -> bool:
        if node._op is p.absolute and self._get_arguments is get_residuals:
            return False
        if node._op is p.power and ((exponent := _get_constant(node, 1)) >= 1 or exponent == 0):
            return False
        index = SINGULARITIES[_get_op(node)][0]
        if node._inputs[index] not in self._active_nodes:
            return False
        if node._op in (p.arcsin, p.arccos):
            return True
        return not _get_lower_bound(node, index, _MAX_SIGN_ANALYSIS_DEPTH) > 0

    @cached_property
    def _consumers(self) -> dict[TapeNode, list[tuple[TapeNode, int]]]:
        """For each node at or after a possible singularity, its uses as (node, index)."""
        consumers: dict[TapeNode, list[tuple[TapeNode, int]]] = {}
        for node in self._order:
            uses = [
                (operand, index)
                for index, operand in enumerate(node._inputs)
                if operand in consumers and _get_op(node).vjp_rules[index] is not None
            ]
            for operand, index in uses:
                consumers[operand].append((node, index))
            if uses or (node._op in SINGULARITIES and self._may_be_singular(node)):
                consumers[node] = []
        return consumers

    @cached_property
    def _order_indices(self) -> dict[TapeNode, int]:
        return {node: index for index, node in enumerate(self._consumers)}

    @cached_property
    def _supports(self) -> dict[TapeNode, Support]:
        """The support of each node's gradient. A node that gets no gradient has no entry."""
        root = self._order[-1]
        supports = {root: _get_output_support(self._cotangents[root])}
        for node, uses in reversed(self._consumers.items()):
            for consumer, index in uses:
                if consumer in supports:
                    support = self._pull_back_support(consumer, index, supports[consumer])
                    supports[node] = _add_optional(supports.get(node), support)
        return supports

    def _pull_back_support(self, node: TapeNode, index: int, support: Support) -> Support:
        """Return the support of the cotangent that `node` passes to one operand."""
        op, operand = _get_op(node), node._inputs[index]
        assert operand is not None
        other_index = 1 - index
        is_scaled = op is p.multiply or (op is p.divide and index == 1)
        if op is p.chain_product or (
            is_scaled and node._inputs[other_index] not in self._consumers
        ):
            is_nonzero = node._saved[other_index] != 0
            if _may_be_true(~is_nonzero):
                return unbroadcast(p.where(is_nonzero, _to_array(support, node), 0.0), operand)
        if op in _SELECTION_OPS or (op in _LINEAR_OPS and support is not True):
            rule: Any = op.vjp_rules[index]
            return unbroadcast(rule(_to_array(support, node), *get_residuals(node)), operand)
        if support is True:
            return True
        if op.elementwise:
            return unbroadcast(support, operand)
        return _spread_support(node, index, support)

    def _factor_gradient(self, root: TapeNode) -> tuple[Cotangent, Cotangent, Support]:
        """Write the gradient of `root` as quotient * root + remainder.

        Returns the quotient, the remainder and the remainder's support. None stands for zeros.
        """
        bases = self._find_multiples(root)
        uses = [use for node in bases for use in self._consumers[node]]
        if not any(_is_square(consumer, index, bases) for consumer, index in uses):
            return None, self._cotangents[root], self._supports.get(root)

        coefficients = {root: np.ones(root.shape, root.dtype)}
        for node in list(bases)[1:]:
            args = list(self._get_arguments(node)[1:])
            index = next(i for i, operand in enumerate(node._inputs) if operand in bases)
            args[index] = coefficients[node._inputs[index]]  # type: ignore[index]
            coefficients[node] = _get_op(node)(*args)

        parts: dict[TapeNode, list[Cotangent]] = defaultdict(lambda: [None, None, None])
        if (last := self._order[-1]) in bases:
            parts[last] = [None, self._cotangents[last], self._supports[last]]
        for node in reversed(bases):
            for consumer, index in self._consumers[node]:
                if consumer not in self._cotangents:
                    continue
                args, grad = list(self._get_arguments(consumer)), self._cotangents[consumer]
                rule: Any = _get_op(consumer).vjp_rules[index]
                if _is_square(consumer, index, bases):
                    if consumer._op is p.power:
                        slope = args[2] * coefficients[node]
                        if _get_constant(consumer, 1) != 2 or consumer._inputs[1] is not None:
                            slope = p.chain(slope, args[1] ** (args[2] - 2.0))
                    else:
                        slope = coefficients[consumer._inputs[1 - index]]  # type: ignore[index]
                    terms = [unbroadcast(p.chain(grad, slope), node), None, None]
                else:
                    *gradients, support = (
                        parts[consumer]
                        if consumer in bases
                        else (None, grad, self._supports[consumer])
                    )
                    terms = [
                        None if part is None else unbroadcast(rule(part, *args), node)
                        for part in gradients
                    ]
                    if support is not None:
                        support = self._pull_back_support(consumer, index, support)
                    terms.append(support)
                parts[node] = list(map(_add_optional, parts[node], terms, strict=True))
        quotient, remainder, support = parts[root]
        return quotient, remainder, support

    def _find_multiples(self, root: TapeNode) -> dict[TapeNode, TapeNode]:
        """Map each node that is a coefficient times a copy of `root` to that copy, in order."""
        candidates, pending = {root}, [root]
        while pending:
            for consumer, _ in self._consumers[pending.pop()]:
                is_linear = consumer._op in (*_COPY_OPS, p.negative, p.multiply, p.divide)
                if is_linear and consumer not in candidates:
                    candidates.add(consumer)
                    pending.append(consumer)
        bases = {root: root}
        origins: dict[TapeNode, TapeNode] = {}  # the copy that each padded copy was made from
        padded_copies: dict[tuple[TapeNode, int], TapeNode] = {}
        for node in sorted(candidates - {root}, key=self._order_indices.__getitem__):
            operands: list[Any] = [operand for operand in node._inputs if operand in bases]
            if len(operands) == 1 and not (node._op is p.divide and node._inputs[1] in bases):
                base = bases[operands[0]]
                if _is_padding(node) and base.ndim == operands[0].ndim:
                    origin = origins[node] = origins.get(base, base)
                    bases[node] = padded_copies.setdefault((origin, node.ndim), node)
                else:
                    bases[node] = node if node._op in _COPY_OPS else base
        return bases


def _is_padding(node: TapeNode) -> bool:
    """Return whether `node` inserts axes of size 1 after the first, as `vmap` does to broadcast."""
    if node._op is not p.reshape or not (shape := node._saved[0].shape):
        return False
    return node.shape == (shape[0], *[1] * (node.ndim - len(shape)), *shape[1:])


def _is_square(node: TapeNode, index: int, bases: dict[Any, TapeNode]) -> bool:
    """Return whether a partial derivative of `node` is itself a multiple of the root."""
    if node._op is p.power:
        return index == 0 and _get_constant(node, 1) >= 2
    return node._op is p.multiply and bases.get(node._inputs[0]) is bases.get(node._inputs[1])


def _get_output_support(cotangent: Cotangent) -> Support:
    if (
        isinstance(cotangent, TapeNode)
        and cotangent.requires_grad
        and cotangent._op is not p.ones_like
    ):
        return p.absolute(
            cotangent
        )  # `jvp` differentiates with respect to it, and must see the NaN
    data = get_data(cotangent)
    is_known = not isinstance(data, Tracked) or data._is_constant
    is_dense = is_known and np.all(np.asarray(data))
    return True if is_dense else p.cast(data != 0, cotangent.dtype)


def _spread_support(node: TapeNode, index: int, support: Support) -> Support:
    """Pull `support` back through an operation that mixes the elements along some axes."""
    operand: Any = node._inputs[index]
    if node._op is p.contract:
        labels, other_labels, out_labels = (
            node._saved[2 + index],
            node._saved[3 - index],
            node._saved[4],
        )
        axes = tuple(axis for axis, label in enumerate(out_labels) if label not in labels)
        sizes = zip(other_labels, node._saved[1 - index].shape, strict=True)
        ones = np.ones([size if label in labels else 1 for label, size in sizes], node.dtype)
        support = p.contract(
            p.reduce_sum(support, axes, True), ones, out_labels, other_labels, labels
        )
    elif node._op is p.matmul:
        support = p.reduce_sum(support, (node.ndim - 1 - index,), True)
    elif node._op in SOLVE_OPS and index == 1:  # the columns are independent systems
        support = p.reduce_sum(support, (node.ndim - 2,), True)
    elif node._op in MATRIX_OPS:
        leading_count = max(x.ndim for x in node._saved[: len(node._inputs)]) - 2
        support = p.reduce_sum(support, tuple(range(leading_count, node.ndim)), False)
        support = p.reshape(support, (*node.shape[:leading_count], 1, 1))
    elif node._op is sort:
        support = p.reduce_sum(support, (node._saved[1] % node.ndim,), True)
    elif node._op is p.log_softmax:
        support = p.reduce_sum(support, node._saved[1], True)
    else:
        support = p.reduce_sum(support, tuple(range(node.ndim)), False)
    shape = np.broadcast_shapes(support.shape, operand.shape)
    return unbroadcast(p.broadcast(support, shape), operand)


def _get_lower_bound(node: TapeNode, index: int, depth: int) -> float:
    """Return 1 if an operand is provably positive, 0 if provably not negative, and else -inf."""
    operand = node._inputs[index]
    if operand is None or operand._op is None or not depth:
        constant = _get_constant(node, index)
        return float(constant > 0) if operand is None and constant >= 0 else -math.inf

    def get_bounds() -> list[float]:
        return [_get_lower_bound(operand, i, depth - 1) for i in range(len(operand._inputs))]

    match operand._op:
        case p.exp | p.absolute | p.relu | p.sigmoid:
            return 0.0
        case p.multiply if operand._inputs[0] is operand._inputs[1]:
            return 0.0
        case p.power if _get_constant(operand, 1) % 2 == 0:
            return 0.0
        case p.multiply | p.divide:
            return min(0.0, *get_bounds())  # it may underflow
        case p.add:
            return sum(get_bounds())
        case p.maximum:
            return max(get_bounds())
        case p.sqrt:
            return max(0.0, *get_bounds())
        case p.reduce_sum | p.reshape | p.broadcast:
            return get_bounds()[0]
    return -math.inf


def _get_constant(node: TapeNode, index: int) -> float:
    """Return an operand if it is one known number, and else NaN."""
    data = node._saved[index] if index < len(node._saved) else None
    return data.item() if isinstance(data, np.ndarray | np.generic) and data.size == 1 else math.nan


def _get_op(node: TapeNode) -> Any:
    return node._op


def _may_be_true(mask: Mask) -> bool:
    return isinstance(mask, Tracked) or bool(np.count_nonzero(mask))


def _fill_nan(mask: Mask, node: TapeNode) -> Cotangent:
    return p.where(mask, node.dtype.type(math.nan), node.dtype.type(0))


def _to_array(support: Support, node: TapeNode) -> Cotangent:
    return np.ones(node.shape, node.dtype) if support is True else support


def _add_optional(a: Cotangent, b: Cotangent) -> Cotangent:
    """Add two gradients or two supports, either of which may be None."""
    if a is None or b is None:
        return b if a is None else a
    return True if a is True or b is True else a + b
