"""The autograd graph does not cross into or out of compiled code. A gradient that would, raises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive, VJPRule
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.value import Value, make_node

HIDDEN_LEAF = Value(0.0, label="hidden")  # represents the leaves on the other side of the barrier


def _reject_result_cotangent(*args: Any) -> None:
    raise RuntimeError(
        "a gradient cannot pass back through the result of a compiled function. Call backward() "
        "or tg.grad inside the function that you give to tg.jit, or use the result's .detach(). "
        "To draw the graph, call the function without jit."
    )


def _reject_argument_cotangent(*args: Any) -> None:
    raise make_compile_error(
        "a gradient would have to leave the compiled function, through an argument that was "
        "computed from other Values. Compute it inside, or pass its .detach()."
    )


def make_barrier(
    input_count: int, vjp_rule: VJPRule = _reject_result_cotangent
) -> tuple[Primitive, tuple[Any, ...]]:
    """Return a primitive whose VJP rules raise, and dummy residuals for its node."""
    primitive = Primitive("jit", "jit", vjp_rule, (vjp_rule,) * input_count)
    return primitive, (np.float64(0),) * input_count


def make_argument_proxy(argument: Value, leaves: Sequence[Value]) -> Value:
    """Return a proxy for a non-leaf `argument`. Later arguments may depend on any of `leaves`."""
    inputs = (*leaves, HIDDEN_LEAF)
    op, residuals = make_barrier(len(inputs), _reject_argument_cotangent)
    proxy = make_node(argument._data, op, inputs, residuals)
    proxy.requires_grad = argument.requires_grad
    return proxy
