"""Batched inference."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.hot_calls import NOT_COMPILED, record_eager_call, run_compiled
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Observer, evaluation_mode, mode, no_grad, override_mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array, Shape
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves
from tinygrad_ml.engine.value import Value
from tinygrad_ml.training.loop import Loop
from tinygrad_ml.training.model_columns import validate_prediction_columns
from tinygrad_ml.training.structures import (
    Data,
    Structure,
    call_model,
    concatenate_results,
    convert_data,
    explain_argument_error,
    unflatten_data,
)

BATCH_SIZE = 256

# Work is counted in elements computed, of which eager code does about one per nanosecond. A
# count decides, not a timer, so that every run of a program takes the same path and rounds alike.
_WORK_PER_OPERATION = 4_000
_MIN_WORK_TO_COMPILE = 30_000_000
_CALLS_TO_COMPILE = 256  # for one batch of one shape


class _WorkCounter(Observer):
    work = 0

    def on_forward(self, result: Value, name: str) -> None:
        self.work += _WORK_PER_OPERATION + result.size


class _SequenceDetector:
    """A module call hook that finds layers whose time steps may be the rows of a batch."""

    def __init__(self) -> None:
        self.has_sequence, self._enclosing_hook = False, mode.module_call_hook

    def __call__(self, module: object, inputs: tuple[Any, ...], result: Any) -> None:
        batch_first = getattr(module, "batch_first", None)
        shape = getattr(inputs[0], "shape", ()) if inputs else ()
        is_time_first = batch_first is False or (batch_first is True and len(shape) == 2)
        self.has_sequence |= is_time_first and shape[:1] == (BATCH_SIZE,)
        if self._enclosing_hook is not None:
            self._enclosing_hook(module, inputs, result)


def predict(model: Callable[..., Any], x: Data) -> Any:
    """Compute the outputs of `model` in eval mode, in batches and without a graph.

    Every module that `model` calls is in eval mode for the current thread only, and keeps its own
    mode. Many rows are computed in compiled code, and so are a few rows once a small model has
    been called 256 times with their shape.

    Args:
        model: A module, a module's method such as `model.encode`, or any function of a batch.
        x: The inputs, of shape (row_count, ...). A tuple of arrays is passed as positional
            arguments, and a dict as keywords.

    Returns:
        The outputs, of shape (row_count, ...): an array, or the model's tuple or dict of them.

    Raises:
        TypeError: If `x` is not numeric, or `model` returns a list.
        ValueError: If `x` is empty, is not finite or has other columns than in `fit`, or if
            `model` does not return one output per row.

    >>> import tinygrad_ml as tg
    >>> tg.predict(tg.nn.MLP(2, [8, 3]), [[0, 1], [1, 0]]).shape
    (2, 3)
    """
    is_plain_array = type(x) is np.ndarray
    # Compiled code exists only for a shape and a dtype that have been validated.
    if is_plain_array and (outputs := run_compiled(_predict_batch, model, x)) is not NOT_COMPILED:
        return outputs
    validate_prediction_columns(model, x)
    structure, named_arrays = convert_data(x, "x")
    arrays = tuple(named_arrays.values())
    batch = unflatten_data(structure, arrays)
    is_one_batch = len(arrays[0]) <= BATCH_SIZE
    if is_one_batch and batch is not x:
        outputs = run_compiled(_predict_batch, model, batch)
        if outputs is not NOT_COMPILED:
            return outputs
    try:
        with evaluation_mode():
            outputs = _compute_outputs(make_output_step(model, structure), arrays)
    except TypeError as error:
        explain_argument_error(error, structure)
        raise
    if is_one_batch:
        signature = tuple([(array.shape, array.dtype) for array in arrays])
        record_eager_call(_predict_batch, model, (batch,), signature, lambda _: _CALLS_TO_COMPILE)
    return outputs


def _predict_batch(model: Callable[..., Any], batch: Any) -> Any:
    """`predict` as a function to compile. If it raises, the eager call describes the error."""
    arrays = get_leaves(batch)
    for array in arrays:
        if array.dtype.kind == "f":
            primitives.check(array, abs(array) < math.inf, ValueError, "x is not finite: {}")
    with evaluation_mode():
        return make_output_step(model, map_leaves(lambda _: "x", batch))(*arrays)


def _compute_outputs(step: Callable[..., Any], arrays: tuple[np.ndarray, ...]) -> Any:
    row_count, first_batch = len(arrays[0]), [np.array(array[:BATCH_SIZE]) for array in arrays]
    if row_count <= BATCH_SIZE:
        return map_leaves(np.array, step(*first_batch))
    counter, detector = _WorkCounter(), _SequenceDetector()
    with override_mode(observer=mode.observer or counter, module_call_hook=detector):
        outputs = step(*first_batch)
    if detector.has_sequence:
        return map_leaves(np.array, step(*map(np.array, arrays)))
    if counter.work * row_count / BATCH_SIZE > _MIN_WORK_TO_COMPILE:
        # Recomputing the first batch costs less than concatenating the rest to it.
        return Loop(step, jit=True)(arrays, np.arange(row_count), BATCH_SIZE)
    remaining = Loop(step, jit=False)(arrays, np.arange(BATCH_SIZE, row_count), BATCH_SIZE)
    return concatenate_results([outputs, remaining])


def make_output_step(model: Callable[..., Any], structure: Structure = "x") -> Callable[..., Any]:
    """Return a function from the arrays of one batch of `x` to the outputs of `model`."""

    def step(*arrays: Array) -> Any:
        with no_grad():
            outputs = call_model(model, unflatten_data(structure, arrays))
        if not isinstance(outputs, tuple | list | dict | frozendict):
            return _validate_output(outputs, arrays[0].shape, "For a single row, pass x[None].")
        if isinstance(outputs, list) or not get_leaves(outputs):
            raise TypeError(
                f"the model returned {'a list' if isinstance(outputs, list) else 'no array'}. "
                "Return a tuple or a dict of several outputs, or join rows with tg.stack."
            )
        advice = "Select the outputs that are, as in tg.predict(lambda x: model(x)[0], x)."
        return map_leaves(lambda leaf: _validate_output(leaf, arrays[0].shape, advice), outputs)

    return step


def _validate_output(output: Any, batch_shape: Shape, advice: str) -> Array:
    try:
        data = as_operand(get_data(output))
    except TypeError:
        raise TypeError(
            f"the model returned an object of type {type(output).__name__}, which is not an array "
            "of numbers. Select arrays from it, as in tg.predict(lambda x: model(x).mean, x)."
        ) from None
    if data.shape[:1] != batch_shape[:1]:
        raise ValueError(
            f"the model turned a batch of shape {batch_shape} into shape {data.shape}, which is "
            f"not one output per row. {advice}"
        )
    return data
