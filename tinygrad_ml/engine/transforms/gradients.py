"""Gradients as Values, which can be differentiated again or drawn."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape import float_conversions, storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.value import Value, as_value, make_node


def gradients(y: Value, xs: Iterable[Value]) -> list[Value]:
    """Compute the gradient of `y` with respect to each of `xs`, without changing any `.grad`.

    Args:
        y: A Value with one element.
        xs: Values that require a gradient and that `y` was computed from.

    Returns:
        One differentiable Value for each of `xs`, of the same shape.

    Raises:
        TypeError: If `xs` is a single Value.
        ValueError: If `y` has several elements, or one of `xs` is a constant or is not in the
            graph of `y`.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value(2.0)
    >>> (first,) = tg.gradients(x**3, [x])
    >>> (second,) = tg.gradients(first, [x])
    >>> first.item(), second.item()
    (12.0, 12.0)
    """
    if isinstance(xs, Value):
        raise TypeError("xs must be a list of Values, got one Value: write gradients(y, [x])")
    xs, y = list(xs), as_value(y)
    if y.size != 1:
        raise ValueError(
            f"y must have one element, but has shape {y.shape}. Use y.sum(), or tg.jacobian."
        )
    order = topological_order(y)
    ancestors = set(order)
    for index, x in enumerate(xs):
        if not (isinstance(x, Value) and x.requires_grad):
            raise ValueError(
                f"xs[{index}] is a constant, so y has no gradient with respect to it. "
                "Create it with Value(...) before computing y from it."
            )
        if x not in ancestors:
            raise ValueError(
                f"y was never computed from xs[{index}]. Pass the same Value that y was computed "
                "from, and look for a .data, .detach() or no_grad() between the two."
            )
    if mode.variables is None:
        float_conversions.check_backward(order)
    results = build_gradient_graph(order, primitives.ones_like(y), xs)
    for x, result in zip(xs, results, strict=True):
        get_metadata(result).is_gradient = True
        if y.label and x.label and result._op is not None and result.label is None:
            result.label = f"∂{y.label}/∂{x.label}"
    return results


def build_gradient_graph(
    order: list[Value], output_cotangent: Value, xs: list[Value]
) -> list[Value]:
    """Return the cotangents of `xs` as Values, given that of `order[-1]`; zeros where unused."""
    active_nodes = find_descendants(order, xs)
    with nullcontext() if mode.trace is None else mode.trace.watch_gradient_graph(order):
        grads = backpropagate(order, output_cotangent, active_nodes, get_residual_values)
    return [as_value(grads[x]) if x in grads else primitives.ones_like(x) * 0.0 for x in xs]


def create_variable(x: ArrayLike) -> Value:
    """Return a new node with the data of `x`, which is a child of `x` if that needs a gradient."""
    parent = x if isinstance(x, Value) and x.requires_grad and mode.recording else None
    with override_mode(recording=True):
        source = Value(get_data(x)) if parent is None else parent
        variable = primitives.cast(source, source.dtype)
    if parent is None:
        variable._inputs = (None,)  # or an enclosing transform would treat `source` as a parameter
    return variable


class CompositePrimitive(Primitive):
    """An operation whose VJP is derived from the rules of others, such as a compiled loop."""

    is_differentiable = True  # whether that VJP is known to be differentiable in turn
    pull_back_condition: Any = None  # see `tracing/gradient_conditions.py`


def has_differentiable_rules(node: Value) -> bool:
    """Return False if `node` depends on a user's VJP rule, which may not be differentiable."""
    op = node._op
    if isinstance(op, CompositePrimitive):
        return op.is_differentiable
    return op is None or primitives.is_built_in(op)


def find_descendants(order: list[Value], xs: list[Value]) -> set[Value]:
    """Return `xs`, and the nodes of `order` that were computed from them."""
    descendants = set(xs)
    for value in order:
        if not descendants.isdisjoint(value._inputs):
            descendants.add(value)
    return descendants


def get_residual_values(result: Value) -> tuple[Any, ...]:
    """Return `(out, *inputs)` for a VJP rule, as Values that hold the forward pass's data."""
    args = list(result._saved)
    for index, operand in enumerate(result._inputs):
        if operand is not None:
            args[index] = restore_operand(operand, args[index])
    return (result, *args)


def restore_operand(operand: Value, residual: Any) -> Value:
    """Return `operand`, or a child of it that holds `residual` if it has changed or was cast."""
    is_unchanged = operand._op is not None or _is_equal(operand._get_raw_data(), residual)
    if is_unchanged and operand.dtype == residual.dtype:
        return operand
    return make_alias(operand, residual)


def make_alias(operand: Value, residual: Any) -> Value:
    """Return a Value that holds `residual`, and passes its gradient on to `operand`."""
    data = storage.to_storage_format(residual)
    if mode.trace is not None:
        data = mode.trace.to_tracer(data)
    if not operand.requires_grad:
        return make_node(data)
    return make_node(data, primitives.cast, (operand,), (residual, residual.dtype))


def _is_equal(data: Any, residual: Any) -> bool:
    return data is residual or (mode.trace is None and bool((data == residual).all()))
