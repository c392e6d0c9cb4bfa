"""A fast path for arithmetic on float64 scalars, with the same results as `tape/`.

It uses the same primitives and VJP rules, but skips NumPy and stores no tuples, which makes a node
about five times smaller and quicker. It falls back to `tape/` when Python's arithmetic raises, when
an operand is not a float, and under `no_grad`, a trace or an observer.

It starts after `WARMUP_OPERATION_COUNT` scalar operations, so a small example runs the code that
the manual explains, and only a program that is long enough to gain takes this path.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tape import float_conversions
from tinygrad_ml.engine.tape.evaluation import FLOAT_ERRORS_IGNORED
from tinygrad_ml.engine.tape.float_conversions import clock
from tinygrad_ml.engine.tape.forward import apply_primitive
from tinygrad_ml.engine.tape.node import TapeNode
from tinygrad_ml.engine.tape.singularities import SINGULARITIES

WARMUP_OPERATION_COUNT = 1000

_NUMBER_TYPES = frozenset([int, bool, np.float64, np.float32, np.int64, np.int32])
# Nearly all of a network's nodes are sums and products, so `_backpropagate` inlines their rules.
_ADD_RULES, _MULTIPLY_RULES = primitives.add.vjp_rules, primitives.multiply.vjp_rules

_remaining_warmup_count = WARMUP_OPERATION_COUNT
_value_class: Any
_scalar_class: Any


class ScalarNode(TapeNode):
    """The result of an operation on one or two floats, `_x` and `_y`, of nodes `_a` and `_b`."""

    __slots__ = ("_b", "_y")
    _b: Any
    _y: Any
    # The two slots that would hold tuples hold the first operand instead.
    _a: Any = vars(TapeNode)["_inputs"]
    _x: Any = vars(TapeNode)["_saved"]

    @property
    def _inputs(self) -> tuple[Any, ...]:  # type: ignore[override]
        return (self._a,) if self._y is None else (self._a, self._b)

    @property
    def _saved(self) -> tuple[Any, ...]:  # type: ignore[override]
        x = np.float64(self._x)
        return (x,) if self._y is None else (x, np.float64(self._y))


def set_result_classes(value_class: type[TapeNode], scalar_class: type[ScalarNode]) -> None:
    """Set the classes of results, which are defined after the methods that return them."""
    global _value_class, _scalar_class
    _value_class, _scalar_class = value_class, scalar_class


def make_binary_method(op: Primitive, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    """Return a method that computes `op(self, other)`, or `op(other, self)` if `reflected`."""
    scalar_forward: Any = op.scalar_forward

    def method(self: Any, other: Any) -> Any:
        x = self._data
        if type(x) is float and mode.use_fast_path:
            if type(other) is float:  # tested first, because a failing isinstance is slow
                b, y = None, other
            elif type(other) is _scalar_class or isinstance(other, TapeNode):
                b, y = other, other._data
            else:
                b, y = None, float(other) if type(other) in _NUMBER_TYPES else other
            if type(y) is float and (self.requires_grad or b is not None and b.requires_grad):
                if _remaining_warmup_count > 0:
                    return _apply_during_warmup(op, (other, self) if reflected else (self, other))
                node = _scalar_class()
                try:
                    if reflected:
                        node._a, node._b = b, self
                        node._x, node._y = y, x
                        node._data = scalar_forward(y, x)
                    else:
                        node._a, node._b = self, b
                        node._x, node._y = x, y
                        node._data = scalar_forward(x, y)
                except ArithmeticError, ValueError:
                    pass
                else:
                    node._op, node.requires_grad = op, True
                    node._grad = node._metadata = None
                    node._created_at = clock[0]
                    return node
        return apply_primitive(_value_class, op, (other, self) if reflected else (self, other))

    # CPython specialises a code object for the types that it sees, and these differ by operator.
    method.__code__ = method.__code__.replace()
    return method


def _make_unary_function(op: Primitive) -> Callable[[Any], Any]:
    scalar_forward: Any = op.scalar_forward

    def method(self: Any) -> Any:
        x = self._data
        if type(x) is float and mode.use_fast_path and self.requires_grad:
            if _remaining_warmup_count > 0:
                return _apply_during_warmup(op, (self,))
            node = _scalar_class()
            try:
                node._data = scalar_forward(x)
            except ArithmeticError, ValueError:
                pass
            else:
                node._a, node._x = self, x
                node._op, node.requires_grad = op, True
                node._b = node._y = node._grad = node._metadata = None
                node._created_at = clock[0]
                return node
        return apply_primitive(_value_class, op, (self,))

    method.__code__ = method.__code__.replace()
    return method


def make_unary_method(op: Primitive, function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a method that computes `op(self)`, with the name and docstring of `function`."""
    method = _make_unary_function(op)
    method.__name__, method.__doc__ = function.__name__, function.__doc__
    # Pickle finds `Value.tanh`, used as an activation, under this name.
    method.__module__, method.__qualname__ = "tinygrad_ml.engine.value", f"Value.{method.__name__}"
    return method


_SCALAR_OPS = [op for op in primitives.REGISTRY.values() if op.scalar_forward]
_METHODS: dict[Primitive, Callable[..., Any]] = {
    op: _make_unary_function(op) if len(op.vjp_rules) == 1 else make_binary_method(op)
    for op in _SCALAR_OPS
}
_REFLECTED_METHODS = {
    op: make_binary_method(op, reflected=True) for op in _SCALAR_OPS if len(op.vjp_rules) == 2
}


def apply_scalar_primitive(op: Primitive, args: tuple[Any, ...]) -> Any:
    """Apply `op`, which has a `scalar_forward`, for calls such as `tg.tanh(value)`."""
    if isinstance(args[0], TapeNode):
        return _METHODS[op](*args)
    return _REFLECTED_METHODS[op](args[1], args[0])


def _apply_during_warmup(op: Primitive, args: tuple[Any, ...]) -> Any:
    """Take the general path, then repack the node so that its graph can use `try_backward`."""
    global _remaining_warmup_count
    _remaining_warmup_count -= 1
    general = apply_primitive(_value_class, op, args)
    if not math.isfinite(general._data):  # Python's arithmetic may have raised
        return general
    node = _scalar_class()
    node._a, node._b = (*general._inputs, None)[:2]
    node._x, node._y = (*map(float, general._saved), None)[:2]
    for name in ("_data", "_grad", "_op", "requires_grad", "_metadata", "_created_at"):
        setattr(node, name, getattr(general, name))
    return node


def try_backward(root: ScalarNode) -> bool:
    """Backpropagate through a graph of scalar nodes, or return False with no leaf changed."""
    if _remaining_warmup_count > 0 or not mode.use_fast_path or mode.variables:
        return False
    return root.requires_grad and FLOAT_ERRORS_IGNORED.copy().run(_backpropagate, root)


def _backpropagate(root: Any) -> bool:
    has_conversions = float_conversions.begin_backward(root)
    scalar_class = _scalar_class
    zero = float("0")  # a new object, so holding it also marks a node as visited in this pass
    order, stack, node = [], [root], root
    while stack:
        if type(a := node._a) is scalar_class and a._grad is not zero:
            stack.append(node)
            node = a
        elif type(b := node._b) is scalar_class and b._grad is not zero:
            stack.append(node)
            node = b
        else:
            node._grad = zero
            order.append(node)
            node = stack.pop()

    root._grad = 1.0
    boundary: dict[TapeNode, float] = {}  # the cotangents of operands that are not scalar nodes
    try:
        for node in reversed(order):
            grad, rules, a, b = node._grad, node._op.vjp_rules, node._a, node._b
            # `chain` maps a zero cotangent to zero, except at a singularity, where the rule raises.
            is_identity = rules is _ADD_RULES or (not grad and node._op not in SINGULARITIES)
            if a is not None and a.requires_grad:
                if is_identity:
                    cotangent = grad
                elif rules is _MULTIPLY_RULES:
                    cotangent = grad * node._y if node._y else 0.0
                elif node._y is not None:
                    cotangent = rules[0](grad, node._data, node._x, node._y)
                elif rules[0] is None:
                    continue
                else:
                    cotangent = rules[0](grad, node._data, node._x)
                if type(a) is scalar_class:
                    a._grad = cotangent if a._grad is zero else a._grad + cotangent
                else:
                    boundary[a] = boundary.get(a, 0.0) + cotangent
            if b is not None and b.requires_grad:
                if is_identity:
                    cotangent = grad
                elif rules is _MULTIPLY_RULES:
                    cotangent = grad * node._x if node._x else 0.0
                else:
                    cotangent = rules[1](grad, node._data, node._x, node._y)
                if type(b) is scalar_class:
                    b._grad = cotangent if b._grad is zero else b._grad + cotangent
                else:
                    boundary[b] = boundary.get(b, 0.0) + cotangent
    except ArithmeticError:
        return False

    for operand in boundary:
        if operand._op is not None:
            return False
    if has_conversions:
        float_conversions.check_graph([*boundary, *order])
    for leaf, grad in boundary.items():
        leaf._grad = float(grad if leaf._grad is None else leaf._grad + grad)
    float_conversions.end_backward(root)
    return True
