"""Compiles the objective of `minimize`, once enough evaluations have been spent on it eagerly.

The decision depends on counts, never on a clock, so that a search is reproducible.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32, get_data
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.value import Value
lazy from tinygrad_ml.compiler.frontend.specialization import Specialization

# The costs of compiling, in units of one node's eager forward and backward pass. They are twice the
# measured ones, which bounds the loss of a search that ends just after compiling.
_FIXED_COST = 20_000
_COST_PER_NODE = 100
_MAX_MEAN_NODE_SIZE = 4096  # NumPy's overhead is a small part of the time for larger arrays


def compute_compile_threshold(order: list[Value]) -> int | None:
    """Return how many eager evaluations of the graph `order` cost as much as compiling it.

    Return None if compiling would not pay, or would change the rounding of float32 results.
    """
    nodes = [node for node in order if node._op is not None]
    is_large = sum(node.size for node in order) > _MAX_MEAN_NODE_SIZE * len(order)
    if is_large or not nodes or any(node.dtype == FLOAT32 for node in nodes):
        return None
    return _COST_PER_NODE + _FIXED_COST // len(nodes)


class CompiledLoss:
    """Native code for `loss()` and its gradient with respect to `params`."""

    def __init__(self, loss: Callable[[], Value], params: list[Value]) -> None:
        def compute_loss_and_gradients() -> tuple[Any, ...]:
            root = loss()
            order = topological_order(root)
            active_nodes = {node for node in order if node.requires_grad}
            grads = backpropagate(order, np.ones(root.shape, root.dtype), active_nodes)
            return get_data(root), *[grads.get(param, np.zeros(param.size)) for param in params]

        self._function = compute_loss_and_gradients
        self._specialization: Specialization | None = None

    @override_mode(recording=True)
    def __call__(self) -> tuple[Any, ...] | None:
        """Return the loss and each gradient, or None if this evaluation has to run eagerly."""
        if not mode.use_fast_path or mode.variables is not None:  # observed or differentiated
            return None
        try:
            self._specialization = self._specialization or Specialization(self._function, (), {})
            if self._specialization.reuse_error:
                return None
            result = self._specialization.run((), {})
        except Exception:  # the eager evaluation succeeds, or raises the loss's own error
            return None
        return result if type(result) is tuple else None  # else a guard has failed
