"""`Value.backward`: validates its argument, backpropagates, and stores the results in `.grad`."""

from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape import float_conversions, storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.broadcasting import Cotangent
from tinygrad_ml.engine.tape.detachment import check_not_differentiated
from tinygrad_ml.engine.tape.evaluation import convert_operand
from tinygrad_ml.engine.tape.node import TapeNode


def accumulate_gradients(root: TapeNode, gradient: ArrayLike | None) -> None:
    """Add to the gradient of each leaf of `root`, and overwrite that of each inner node."""
    output_cotangent = _make_output_cotangent(root, gradient)
    check_not_differentiated(root, "backward(), which stores plain arrays in .grad,")
    order = topological_order(root)
    float_conversions.check_backward(order)
    if mode.observer is not None:
        mode.observer.on_backward_start(root)
    active_nodes = {node for node in order if node.requires_grad}
    cotangents = backpropagate(order, output_cotangent, active_nodes)
    is_unobserved = mode.use_fast_path
    if mode.trace is not None:
        for leaf, condition in mode.trace.find_gradient_conditions(order).items():
            if leaf in cotangents:
                _add_conditional_gradient(leaf, cotangents.pop(leaf), condition)
    for node in order:
        grad = cotangents.get(node)
        if node._op is None:
            if grad is None:
                continue
            is_first = is_unobserved and node._grad is None
            previous = None if is_first else storage.read_unchecked(node, "_grad")
            grad = grad.copy() if previous is None else previous + grad
        if is_unobserved and (node._op is not None or type(grad) is np.ndarray and grad.ndim):
            node._grad = grad  # equivalent to `storage.write`, without the call
        else:
            storage.write(node, "_grad", grad)


def _add_conditional_gradient(leaf: TapeNode, grad: Cotangent, condition: Any) -> None:
    """Add a gradient that eager code computes only if `condition` is true."""
    if (previous := storage.read_unchecked(leaf, "_grad")) is not None:
        previous_condition, grad = storage.get_gradient_condition(leaf), previous + grad
        condition = None if previous_condition is None else previous_condition | condition
    storage.write_gradient(leaf, grad, condition)


def _make_output_cotangent(root: TapeNode, gradient: ArrayLike | None) -> Cotangent:
    if not root.requires_grad:
        raise RuntimeError(
            "backward() was called on a constant, a Value with requires_grad=False. It was "
            "computed under no_grad(), by a compiled function, or from constants alone; call "
            "backward() on a result of Values that require a gradient."
        )
    shape, dtype = root.shape, root.dtype
    if gradient is None:
        if shape.count(1) != len(shape):
            raise ValueError(
                f"backward() needs a Value with one element, but this Value has shape {shape}. "
                "Use .sum().backward() or .mean().backward(), or pass gradient=."
            )
        return np.array(1, dtype, ndmin=len(shape))
    cotangent = convert_operand(storage.copy_as_float(gradient), dtype, True)
    if cotangent.shape != shape:
        raise ValueError(
            f"gradient has shape {cotangent.shape}, but must have this Value's shape, {shape}"
        )
    return cotangent
