"""Tests the VJP rules of a graph one at a time, each at the operands that it had in the graph."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.differences import (
    EPSILON,
    Derivatives,
    RichardsonEstimator,
    get_step_scale,
)
from tinygrad_ml.checking.flat_function import RecordedRun, format_index
from tinygrad_ml.checking.jacobian import (
    Jacobian,
    generate_nearby_points,
    get_worst_probe,
    sample_weights,
)
from tinygrad_ml.checking.sandbox import Sandbox
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.primitives import chain_product, is_built_in
from tinygrad_ml.engine.tape.broadcasting import unbroadcast
from tinygrad_ml.engine.tape.singularities import is_at_nondifferentiable_point
from tinygrad_ml.engine.value import Value

_CHUNK_SIZE = 16_384  # elements per estimator, which stores up to 130 copies of them
_MAX_EXHAUSTIVE_SIZE = 32  # a user's primitive up to this size is tested element by element


class RuleFinding(NamedTuple):
    """A VJP rule that is wrong, or else is evaluated at a kink."""

    node: Value
    operand_index: int
    derivative: Derivatives
    is_wrong: bool
    element_label: str = ""  # such as "[2, 0]"; empty for a scalar or an unknown element
    element_value: float | None = None


def check_vjp_rules(run: RecordedRun) -> Iterator[RuleFinding]:
    """Test each VJP rule that the backward pass of `run` uses."""
    scalar_nodes: dict[tuple[Primitive, int], list[Value]] = {}
    for node in run.op_nodes:
        if (op := node._op) is None or node not in run.cotangents:
            continue
        for operand_index, operand in enumerate(node._inputs):
            if operand not in run.active_nodes:
                continue
            if not op.elementwise:
                yield from _check_general_rule(op, node, operand_index)
            elif node.shape:
                yield from _check_elementwise_rule(op, [node], operand_index, run)
            else:
                scalar_nodes.setdefault((op, operand_index), []).append(node)
    for (op, operand_index), nodes in scalar_nodes.items():  # as one array, which is much faster
        yield from _check_elementwise_rule(op, nodes, operand_index, run)


def _check_elementwise_rule(
    op: Primitive, nodes: list[Value], operand_index: int, run: RecordedRun
) -> Iterator[RuleFinding]:
    """Perturb all elements at once, since they are independent, and compare them singly."""
    shape = nodes[0].shape
    out = np.ravel([node._data for node in nodes])
    cotangents = sample_weights(np.random.default_rng(0), out.size)
    vjps = [
        _apply_rule(op, operand_index, cotangent.reshape(shape), node._data, node._saved)
        for node, cotangent in zip(nodes, cotangents.reshape(len(nodes), -1), strict=True)
    ]
    analytical = np.ravel([np.broadcast_to(vjp, shape) for vjp in vjps]) / cotangents
    args = [
        np.ravel([np.broadcast_to(arg, shape) for arg in column] if shape else column)
        for column in zip(*(node._saved for node in nodes), strict=True)
    ]
    # An element with a zero cotangent, such as the branch that `where` discarded, may be NaN.
    is_relevant = np.ravel([run.cotangents[node] for node in nodes]) != 0
    is_relevant &= np.isfinite(out) & np.isfinite(args[operand_index])
    if op is chain_product:  # a NaN factor marks an indeterminate derivative, not a faulty rule
        is_relevant &= ~np.isnan(args[1 - operand_index])
    indices = np.flatnonzero(is_relevant)

    for start in range(0, len(indices), _CHUNK_SIZE):
        chunk = indices[start : start + _CHUNK_SIZE]
        derivatives = _estimate_elementwise_derivatives(
            op, [arg[chunk] for arg in args], operand_index, analytical[chunk]
        )
        if derivatives.is_wrong.any():
            worst_index = np.argmax(np.where(derivatives.is_wrong, derivatives.relative_error, -1))
            node_index, element_index = divmod(int(chunk[worst_index]), nodes[0].size)
            yield RuleFinding(
                nodes[node_index],
                operand_index,
                derivatives.get_element(worst_index),
                is_wrong=True,
                element_label=format_index(element_index, shape),
                element_value=float(args[operand_index][chunk[worst_index]]),
            )
            return


def _estimate_elementwise_derivatives(
    op: Primitive, args: list[ndarray], operand_index: int, analytical: ndarray
) -> Derivatives:
    x, y = args[operand_index], op.forward(*args)
    scale = get_step_scale(x)

    def compute_delta(step: float) -> ndarray:
        return op.forward(*_replace_argument(args, operand_index, x + step * scale)) - y

    rounding_error = EPSILON * (np.abs(y) + np.nan_to_num(np.abs(analytical * x), posinf=0.0))
    estimator = RichardsonEstimator(compute_delta)
    derivatives = estimator.estimate_derivatives(analytical * scale, rounding_error, np.abs(y), x)
    return derivatives.rescale(scale)


def _check_general_rule(op: Primitive, node: Value, operand_index: int) -> Iterator[RuleFinding]:
    operand = node._saved[operand_index]
    x = np.ravel(operand).astype(float)
    max_size = 1 if is_built_in(op) else _MAX_EXHAUSTIVE_SIZE
    # At a tie between elements, no single direction gives the derivative, so start nearby.
    points = (
        generate_nearby_points(x)
        if is_at_nondifferentiable_point(node)
        else (x, *generate_nearby_points(x))
    )
    for point in points:
        jacobian = _make_rule_jacobian(op, node, operand_index, point, max_size)
        if point is x and not np.allclose(jacobian.y, np.ravel(node._data), equal_nan=True):
            return  # the operation is random or stateful, so it cannot be rerun
        probes = jacobian.probe_columns(np.arange(x.size), max_size)
        kink_probes = [probe for probe in probes if probe.derivative.is_kink]
        # Along a random direction, kinks can bias the derivative arbitrarily.
        is_reliable = not kink_probes or x.size <= max_size
        if is_reliable and any(probe.derivative.is_wrong for probe in probes):
            probe = jacobian.bisect_probe(get_worst_probe(probes))
            finding = RuleFinding(node, operand_index, probe.derivative, is_wrong=True)
            if (index := probe.direction.single_index) is not None:
                label = format_index(index, np.shape(operand))
                finding = finding._replace(element_label=label, element_value=float(point[index]))
            yield finding
        elif kink_probes:
            yield RuleFinding(node, operand_index, kink_probes[0].derivative, is_wrong=False)
            continue
        return


def _make_rule_jacobian(
    op: Primitive, node: Value, operand_index: int, x: ndarray, max_row_count: int
) -> Jacobian:
    operand = node._inputs[operand_index]
    assert operand is not None

    def make_args(x: ndarray) -> list[Any]:
        return _replace_argument(node._saved, operand_index, x.reshape(operand.shape).copy())

    def evaluate_op(x: ndarray) -> ndarray:
        # A user's primitive may draw random numbers, which must be the same in every call.
        with nullcontext() if is_built_in(op) else Sandbox().activate():
            return np.ravel(op.forward(*make_args(x))).astype(float)

    def compute_vjp(cotangent: ndarray) -> tuple[ndarray, float]:
        cotangent, out = cotangent.reshape(node.shape), y.reshape(node.shape)
        vjp = _apply_rule(op, operand_index, cotangent, out, make_args(x))
        return np.ravel(np.asarray(unbroadcast(vjp, operand))), 0.0

    y = evaluate_op(x)
    return Jacobian(evaluate_op, compute_vjp, x, y, max_row_count)


def _apply_rule(
    op: Primitive, operand_index: int, cotangent: ndarray, out: ndarray, args: Sequence[Any]
) -> Any:
    rule = op.vjp_rules[operand_index]
    if rule is None:
        return np.zeros(np.shape(out if op.elementwise else args[operand_index]))
    return rule(cotangent, np.asarray(out), *args)


def _replace_argument(args: Sequence[Any], index: int, arg: ndarray) -> list[Any]:
    return [*args[:index], arg, *args[index + 1 :]]
