"""Traces a user's primitive without tracing the user's code, which may be any Python.

The forward is one callback. So is each VJP: it is a primitive too, whose own VJP differentiates the
user's rule eagerly. Derivatives of any order thus read their globals when they run.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.primitive import Primitive, Tracked, VJPRule
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.broadcasting import find_broadcast_axes
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.sampling import to_eager_type
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.differentiation import grad
from tinygrad_ml.engine.value import Value

# `joint_vjp(grad, out, *args)` returns the cotangents of several inputs, by their indices.
type JointVJP = Callable[..., dict[int, Any]]


class UserPrimitive(Primitive):
    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        rule_count = len(self.vjp_rules)
        inputs, static_params = args[:rule_count], args[rule_count:]
        if len(args) < rule_count or any(isinstance(arg, Value) for arg in static_params):
            raise TypeError(
                f"'{self.name}' has {rule_count} derivative rule(s), but was called with "
                f"{len(args)} argument(s). Give tg.primitive one rule for each input, or None for "
                "an input that takes no gradient."
            )
        if mode.trace is None or any(isinstance(arg, Value) for arg in inputs):
            return super().__call__(*args)
        inputs = tuple(map(mode.trace.to_tracer, inputs))  # or `forward` would run only once
        if tracers := [param for param in static_params if type(param) is Tracer]:
            others = [None if type(param) is Tracer else param for param in static_params]
            return _lift_static_tracers(self, static_params)(*inputs, *tracers, *others)
        return super().__call__(*inputs, *static_params)


def _lift_static_tracers(op: Primitive, static_params: tuple[Any, ...]) -> UserPrimitive:
    """Return `op` with an input for each tracer in `static_params`, such as a batch's labels.

    The new inputs follow the others, and None replaces each tracer among the static parameters.
    """
    tracer_types = {
        index: (param.is_python_scalar, param.is_array)
        for index, param in enumerate(static_params)
        if type(param) is Tracer
    }
    static_count, lifted_count = len(static_params), len(tracer_types)

    def restore_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*args: Any) -> Any:
            params, start = list(args[-static_count:]), -static_count - lifted_count
            for data, index in zip(args[start:], tracer_types, strict=False):
                params[index] = _restore_type(get_data(data), *tracer_types[index])
            return function(*args[:start], *params)

        return call_function

    assert op.shape_rule is not None
    rules = [rule and restore_arguments(rule) for rule in op.vjp_rules]
    lifted = UserPrimitive(
        op.name, op.symbol, restore_arguments(op.forward), (*rules, *[None] * lifted_count)
    )
    lifted.shape_rule = restore_arguments(op.shape_rule)
    return lifted


def _restore_type(data: Any, is_python_scalar: bool, is_array: bool) -> Any:
    if type(data) is Node:  # the argument of a shape rule
        return Tracer(data, cast(Any, mode.trace), is_python_scalar, is_array)
    return to_eager_type(data, is_python_scalar, is_array) if type(data) is np.ndarray else data


def split_joint_vjp(
    joint_vjp: JointVJP, has_gradient: Sequence[bool]
) -> tuple[VJPRule | None, ...]:
    """Return a rule for each input, for callers that need one cotangent."""
    return tuple(
        (lambda *args, index=index: joint_vjp(*args)[index]) if has_rule else None
        for index, has_rule in enumerate(has_gradient)
    )


def make_traceable_vjp(
    name: str, joint_vjp: JointVJP, indices: Sequence[int], has_gradient: Sequence[bool]
) -> JointVJP:
    """Return a function that calls `joint_vjp`, or in a trace records one primitive that does.

    Args:
        name: The name of the differentiated primitive.
        joint_vjp: The user's code. A cotangent may have the shape that its input was broadcast to.
        indices: The inputs whose cotangents `joint_vjp` returns.
        has_gradient: For each input, whether it is differentiable.
    """

    @cache  # lazily, since each order of derivative defines the next
    def get_primitive() -> UserPrimitive:
        return _define_vjp_primitive(f"{name}_vjp", joint_vjp, indices, has_gradient)

    def compute_vjp(cotangent: Any, out: Any, *args: Any) -> dict[int, Any]:
        if mode.trace is None:
            return joint_vjp(cotangent, out, *args)
        packed = get_primitive()(cotangent, out, *args)
        stops = itertools.accumulate(args[index].size for index in indices)
        return {
            index: packed[stop - args[index].size : stop].reshape(args[index].shape)
            for index, stop in zip(indices, stops, strict=True)
        }

    return compute_vjp


def _define_vjp_primitive(
    name: str, joint_vjp: JointVJP, indices: Sequence[int], has_gradient: Sequence[bool]
) -> UserPrimitive:
    """Return the primitive from `(grad, out, *args)` to all the cotangents, as one vector."""
    operand_has_gradient = (True, True, *has_gradient)
    operand_indices = [index for index, is_set in enumerate(operand_has_gradient) if is_set]

    def compute_packed_vjp(*args: Any) -> Any:
        cotangents, parts = joint_vjp(*args), []
        for index in indices:
            axes = find_broadcast_axes(np.shape(args[2 + index]), cotangents[index].ndim)
            parts.append(ops.ravel(primitives.reduce_sum(cotangents[index], axes, False)))
        return ops.concatenate(parts)

    def run_forward(*args: Any) -> Any:
        # As in an eager backward pass, a rule receives a scalar instead of a 0-d float64 array.
        count = len(operand_has_gradient)
        operands = [x[()] if np.shape(x) == () and x.dtype == float else x for x in args[:count]]
        return np.asarray(get_data(compute_packed_vjp(*operands, *args[count:])), args[1].dtype)

    def differentiate_vjp(cotangent: Any, packed: Any, *args: Any) -> dict[int, Any]:
        def compute_inner_product(variables: dict[int, Any]) -> Any:
            operands = [variables.get(index, arg) for index, arg in enumerate(args)]
            return (compute_packed_vjp(*operands) * cotangent).sum()

        grads = grad(compute_inner_product)({index: args[index] for index in operand_indices})
        return {i: x if isinstance(x, Tracked) else np.asarray(x) for i, x in grads.items()}

    def infer_type(cotangent: Any, out: Any, *args: Any) -> tuple[Shape, np.dtype[Any]]:
        return (sum(math.prod(args[index].shape) for index in indices),), out.dtype

    next_vjp = make_traceable_vjp(name, differentiate_vjp, operand_indices, operand_has_gradient)
    rules = split_joint_vjp(next_vjp, operand_has_gradient)
    return UserPrimitive(name, name, run_forward, rules, shape_rule=infer_type, joint_vjp=next_vjp)
