"""A loss of several parameters as a function of one float64 vector."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Field, Observer, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32
from tinygrad_ml.engine.random import get_current_stream
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.float_conversions import check_backward
from tinygrad_ml.engine.transforms.gradients import build_gradient_graph
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.compilation import CompiledLoss, compute_compile_threshold

type Vector = np.ndarray[Any, Any]


class Point(NamedTuple):
    x: Vector
    loss: float
    grad: Vector

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.grad).all())


class _WriteRecorder(Observer):
    """Records the data that a function overwrites, so that it can be restored."""

    def __init__(self) -> None:
        self.original_data: dict[Value, Vector] = {}

    def before_write(self, value: Value, field: Field) -> None:
        if field == "_data" and value is not get_current_stream():
            self.original_data.setdefault(value, np.array(value._data))

    def find_and_revert_writes(self, function: Callable[[], Any]) -> set[Value]:
        with override_mode(observer=self):
            function()
        is_equal = partial(np.array_equal, equal_nan=True)
        changed = {
            value for value, old in self.original_data.items() if not is_equal(value._data, old)
        }
        for value in changed:
            value.data = self.original_data[value]
        return changed


class Objective:
    """Evaluates `loss()` at a vector and records the best point. It modifies no `.grad`."""

    def __init__(self, loss: Callable[[], Value], params: list[Value]) -> None:
        self.function, self.params = loss, params
        self.dtypes = [param.dtype for param in params]
        self.end_offsets = np.cumsum([param.size for param in params])
        x = _concatenate_flat([param.numpy() for param in params])
        self.start = self.best = Point(x, np.inf, np.zeros_like(x))
        self.epsilon = float(np.finfo(np.float64).eps)
        self._evaluation_count = 0
        self._compile_threshold: int | None = None
        self._compiled_loss: CompiledLoss | None = None

    def initialize(self) -> None:
        """Evaluate the initial point, and raise ValueError if the loss cannot be minimised."""
        # Two calls, because a Value that only one call changes is local to that call.
        first, second = (_WriteRecorder().find_and_revert_writes(self.function) for _ in range(2))
        if first & second:
            raise ValueError(
                "loss() changes a Value, as batch normalisation does in train mode, and the line "
                "search's trial points would corrupt it. Call model.eval(), or use LayerNorm."
            )
        order = topological_order(self._evaluate_loss(self.start.x))
        if set(order).isdisjoint(self.params):
            raise ValueError(
                "loss() was not computed from any of params. Compute it inside the function, from "
                "the same Values passed in, with no .data, .detach() or tg.jit in between."
            )
        if any(node.requires_grad and node.dtype == FLOAT32 for node in order):
            self.epsilon = float(np.finfo(np.float32).eps)
        start = self(self.start.x)
        if not start.is_finite:
            raise ValueError(
                f"the loss or its gradient is not finite at the start (the loss is {start.loss}). "
                "Look for NaN in the data, or start from other values."
            )
        if abs(start.loss - order[-1].item()) > 1e3 * self.epsilon * abs(start.loss):
            raise ValueError(
                "loss() gave two results for the same parameters, but must be deterministic. "
                "Use all the data at each call, and disable dropout with model.eval()."
            )
        self.start = start
        self._compile_threshold = compute_compile_threshold(order)

    def __call__(self, x: Vector) -> Point:
        self._evaluation_count += 1
        if self._evaluation_count == self._compile_threshold:
            self._compile_loss()
        if (point := self._evaluate_compiled(x)) is None:
            loss = self._evaluate_loss(x)
            point = Point(x, loss.item(), self._compute_gradient(loss))
        if point.loss < self.best.loss and point.is_finite:
            self.best = point
        return point

    def make_hessian_product(self, x: Vector) -> Callable[[Vector], Vector]:
        """Return the function that computes exact Hessian-vector products at `x`."""
        loss = self._evaluate_loss(x)
        try:
            with override_mode(recording=True):
                grads = build_gradient_graph(
                    topological_order(loss), primitives.ones_like(loss), self.params
                )
        except TypeError as error:
            error.add_note(
                "minimize needs second derivatives, so each VJP rule must work on Values."
            )
            raise

        @override_mode(recording=True)
        def multiply(vector: Vector) -> Vector:
            pairs = zip(grads, self._split_vector(vector), strict=True)
            return self._compute_gradient(sum((grad * segment).sum() for grad, segment in pairs))

        return multiply

    def restore_best(self) -> None:
        """Write the best point into the parameters, each in its original dtype."""
        self._write_params(self.best.x, self.dtypes)

    def _compile_loss(self) -> None:
        """Use compiled code from now on, provided that it reproduces the initial point."""
        self._compiled_loss, start = CompiledLoss(self.function, self.params), self.start
        if point := self._evaluate_compiled(start.x):
            actual, expected = (np.append(each.grad, each.loss) for each in (point, start))
            if not np.allclose(actual, expected, rtol=1e-9, atol=1e-12 * abs(expected).max()):
                self._compiled_loss = None

    def _evaluate_compiled(self, x: Vector) -> Point | None:
        """Return None if there is no compiled code. After one failure, there is none."""
        if self._compiled_loss is not None:
            self._write_params(x, [np.float64] * len(self.params))
            if results := self._compiled_loss():
                return Point(x, np.asarray(results[0]).item(), _concatenate_flat([*results[1:]]))
            self._compiled_loss = None
        return None

    def _evaluate_loss(self, x: Vector) -> Value:
        # float32 is too coarse for a line search.
        self._write_params(x, [np.float64] * len(self.params))
        with override_mode(recording=True):
            loss = self.function()
        if not isinstance(loss, Value):
            raise TypeError(
                f"loss() must return a Value, but returned {type(loss).__name__}. "
                "Return the loss itself, without .item() or .data."
            )
        if loss.size != 1:
            raise ValueError(f"loss() must be a scalar, but has shape {loss.shape}: add .sum()")
        return loss

    def _compute_gradient(self, root: Any) -> Vector:
        order = topological_order(root)
        check_backward(order)
        active_nodes = {node for node in order if node.requires_grad}
        grads = backpropagate(order, np.ones(root.shape, root.dtype), active_nodes)
        return _concatenate_flat([grads.get(param, np.zeros(param.size)) for param in self.params])

    def _write_params(self, x: Vector, dtypes: Sequence[DTypeLike]) -> None:
        for param, segment, dtype in zip(self.params, self._split_vector(x), dtypes, strict=True):
            storage.write(param, "_data", segment.astype(dtype))

    def _split_vector(self, x: Vector) -> list[Vector]:
        pairs = zip(self.params, self.end_offsets, strict=True)
        return [x[end - param.size : end].reshape(param.shape) for param, end in pairs]


def _concatenate_flat(arrays: list[Any]) -> Vector:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)
