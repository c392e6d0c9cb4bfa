"""`tg.primitive`: a user-defined operation, whose forward and VJP rules are validated."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_operand, as_read_only
from tinygrad_ml.engine.core.primitive import Tracked, VJPRule
from tinygrad_ml.engine.core.types import Array, Shape
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.sampling import sample_result_shape
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.user_primitive import (
    UserPrimitive,
    make_traceable_vjp,
    split_joint_vjp,
)

type ShapeFunction = Callable[..., Sequence[int]]


def primitive(
    forward: Callable[..., Any],
    *rules: VJPRule | None,
    backward: Callable[..., Any] | None = None,
    shape: ShapeFunction | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Define an operation by its forward function, and one VJP rule per input or one for all.

    Arguments of a call beyond the inputs are static: they reach `forward` and the rules unchanged.

    Args:
        forward: `forward(*inputs)` takes read-only NumPy arrays and returns one array.
        *rules: For each input, `rule(grad, out, *inputs)` returns the gradient with respect to
            that input, given the gradient `grad` with respect to `out`. The result has the input's
            shape, or the shape that it was broadcast to. None marks an input without a gradient.
            A rule written with supported NumPy functions can be differentiated again.
        backward: Instead of `rules`: `backward(grad, out, *inputs)` returns a tuple with each
            input's gradient or None, or for a single input just its gradient. The inputs of a call
            are its arguments up to the last Value, array or float.
        shape: `shape(*input_shapes, *static_arguments)` returns the shape of the result. Without
            it, compiling runs `forward` on sample inputs.
        name: The name in drawings and messages. By default, that of `forward`.

    Returns:
        The operation, which accepts Values, arrays and scalars.

    Raises:
        TypeError: Unless there are either rules or `backward`, or if a function is not callable.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> cbrt = tg.primitive(np.cbrt, lambda grad, out, x: grad / (3 * out**2))
    >>> round(tg.grad(cbrt)(8.0), 4)
    0.0833
    >>> hypot = tg.primitive(np.hypot, backward=lambda g, out, x, y: (g * x / out, g * y / out))
    >>> tg.grad(hypot, (0, 1))(3.0, 4.0)
    (0.6, 0.8)
    """
    functions = [f for f in (*rules, backward, shape) if f is not None]
    if bool(rules) == (backward is not None) or not all(map(callable, (forward, *functions))):
        raise TypeError(
            "write primitive(forward, rule, ...), with a function rule(grad, out, *inputs) for "
            "each input of forward, or primitive(forward, backward=function) with one for all"
        )
    name = name or getattr(forward, "__name__", "<lambda>").replace("<lambda>", "primitive")
    if backward is not None:
        return _VariadicPrimitive(name, forward, backward, shape)
    has_gradient = [rule is not None for rule in rules]
    vjp_rules = [rule and _wrap_rule(rule, i, has_gradient, name) for i, rule in enumerate(rules)]
    return _define_primitive(name, forward, tuple(vjp_rules), shape)


@dataclass(eq=False, repr=False)
class _VariadicPrimitive:
    """An operation with a `backward` function. Each call determines which arguments are inputs."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    shape: ShapeFunction | None
    _primitives: dict[tuple[bool, ...], UserPrimitive] = field(default_factory=dict)

    def __call__(self, *args: Any) -> Any:
        array_types = Tracked | np.ndarray | np.generic | float
        input_count = 1 + max(
            (i for i, x in enumerate(args) if isinstance(x, array_types)), default=0
        )
        has_gradient = tuple([as_operand(x).dtype.kind == "f" for x in args[:input_count]])
        if has_gradient not in self._primitives:
            joint_vjp = _wrap_backward(self.backward, has_gradient, self.name)
            rules = split_joint_vjp(joint_vjp, has_gradient)
            op = _define_primitive(self.name, self.forward, rules, self.shape)
            op.joint_vjp = joint_vjp
            self._primitives[has_gradient] = op
        return self._primitives[has_gradient](*args)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"


def _define_primitive(
    name: str,
    forward: Callable[..., Any],
    vjp_rules: tuple[VJPRule | None, ...],
    get_shape: ShapeFunction | None,
) -> UserPrimitive:
    input_count = len(vjp_rules)

    def run_forward(*args: Any) -> np.ndarray:
        operands = [as_operand(arg) for arg in args[:input_count]]
        description = f"the forward of '{name}'"
        result = _call_read_only(forward, description, operands, args[input_count:])
        if result is None or isinstance(result, Tracked | tuple):
            raise TypeError(
                f"{description} must return one array, not {type(result).__name__}. "
                "It computes on NumPy arrays: pass every Value that it uses as an input."
            )
        # A copy, as `forward` may reuse its buffer.
        return np.array(as_operand(result), _get_result_dtype(operands))

    def infer_type(*args: Any) -> tuple[Shape, np.dtype[Any]]:
        if get_shape is None:
            shape = sample_result_shape(name, run_forward, args)
        else:
            sizes = get_shape(*[arg.shape if type(arg) in (Node, Tracer) else arg for arg in args])
            shape = tuple(map(operator.index, sizes))
        return shape, _get_result_dtype(args[:input_count])

    return UserPrimitive(name, name, run_forward, vjp_rules, shape_rule=infer_type)


def _get_result_dtype(operands: Sequence[Any]) -> np.dtype[Any]:
    dtypes = {operand.dtype for operand in operands}
    return FLOAT32 if FLOAT32 in dtypes and FLOAT64 not in dtypes else FLOAT64


def _wrap_rule(rule: VJPRule, index: int, has_gradient: Sequence[bool], name: str) -> VJPRule:
    def run_rule(grad: Array, out: Array, *args: Any) -> dict[int, Any]:
        description = f"rule {index} of '{name}'"
        result = _call_rule(rule, description, grad, out, *args)
        if result is None:
            raise TypeError(f"{description} returned None: is a `return` missing?")
        return {index: _validate_cotangent(result, args[index], out, description)}

    compute_vjp = make_traceable_vjp(name, run_rule, [index], has_gradient)
    return lambda *args: compute_vjp(*args)[index]


def _wrap_backward(
    backward: Callable[..., Any], has_gradient: Sequence[bool], name: str
) -> Callable[..., dict[int, Any]]:
    indices = [index for index, is_set in enumerate(has_gradient) if is_set]

    def run_backward(grad: Array, out: Array, *args: Any) -> dict[int, Any]:
        description = f"the backward of '{name}'"
        result = _call_rule(backward, description, grad, out, *args)
        if result is None:
            raise TypeError(f"{description} returned None: is a `return` missing?")
        results = result if isinstance(result, tuple | list) else [result]
        if not len(has_gradient) <= len(results) <= len(args):
            raise TypeError(
                f"{description} returned {len(results)} gradient(s) for "
                f"{len(has_gradient)} input(s). Return a tuple with each input's gradient, or None "
                "for an input that takes no gradient."
            )
        return {
            i: np.zeros(np.shape(args[i]), np.result_type(out))
            if results[i] is None
            else _validate_cotangent(results[i], args[i], out, description)
            for i in indices
        }

    return make_traceable_vjp(name, run_backward, indices, has_gradient)


def _call_rule(rule: Callable[..., Any], description: str, *args: Any) -> Any:
    with override_mode(variables=mode.variables or frozenset()):
        return _call_read_only(rule, description, args)


def _call_read_only(
    function: Callable[..., Any],
    description: str,
    operands: Sequence[Any],
    static_args: Sequence[Any] = (),
) -> Any:
    """Call `function` on read-only views of `operands`, and explain an attempt to write to one."""
    try:
        return function(*map(as_read_only, operands), *static_args)
    except (ValueError, TypeError) as error:
        # NumPy raises ValueError for a read-only array, and TypeError for a scalar.
        if not any(text in str(error) for text in ("read-only", "support item assignment")):
            raise
        raise type(error)(
            f"{description} writes to an argument, which is read-only because the graph shares it. "
            "In place of g[x <= 0] = 0, write np.where(x <= 0, 0, g), or copy first: "
            "g = np.array(g)."
        ) from error


def _validate_cotangent(result: Any, operand: Any, out: Any, description: str) -> Any:
    """Return `result` as the cotangent of `operand`, or raise ValueError for a wrong shape."""
    cotangent, input_shape = as_operand(result), np.shape(operand)
    if not _can_unbroadcast(cotangent.shape, input_shape, getattr(out, "shape", ())):
        raise ValueError(
            f"{description} returned shape {cotangent.shape} for an input of shape "
            f"{input_shape}. It must return the input's shape, or the shape it was broadcast to."
        )
    return cotangent if isinstance(cotangent, Tracked) else np.copy(cotangent, order="C")


def _can_unbroadcast(cotangent_shape: Shape, input_shape: Shape, output_shape: Shape) -> bool:
    """Return whether the first two shapes differ only along axes that the output has too."""
    padded_shape = (1,) * (len(cotangent_shape) - len(input_shape)) + input_shape
    return len(padded_shape) == len(cotangent_shape) and all(
        size == input_size or (input_size == 1 and output_shape[axis : axis + 1] == (size,))
        for axis, (size, input_size) in enumerate(zip(cotangent_shape, padded_shape, strict=True))
    )
