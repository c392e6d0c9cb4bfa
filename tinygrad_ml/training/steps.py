"""The per-batch steps of `fit`. They are ordinary code, which runs eagerly or is compiled."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.module import Module
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.training.aggregation import LossTerms, encode_loss
from tinygrad_ml.training.structures import BatchFormat, call_model
from tinygrad_ml.training.unregistered_parameters import UnregisteredParameterFinder

type Loss = Callable[[Any, Any], Array]  # of (prediction, target), whose types the model decides


class NonFiniteLossError(FloatingPointError):
    """Raised by a step. The caller adds the epoch and the batch index."""


def make_loss_function(model: Module, loss: Loss, is_weighted: bool) -> Callable[..., Value]:
    """Return a function from a batch (x, y), or (x, y, weights), to its scalar loss."""
    batch_loss = make_batch_loss(loss, is_weighted)
    return lambda x, *targets: batch_loss(model(x), *targets)


def make_batch_loss(loss: Loss, is_weighted: bool) -> Callable[..., Value]:
    """Return a function from (prediction, y) or (prediction, y, weights) to a scalar loss."""
    if is_weighted:
        loss = _make_unreduced_loss(loss)

    def compute_batch_loss(prediction: Any, y: Any, weights: Any = None) -> Value:
        losses = _validate_losses(loss(prediction, y), prediction, y, weights is not None)
        if weights is not None:
            losses = losses * weights.reshape((-1,) + (1,) * (losses.ndim - 1))
        return losses.mean() if losses.ndim else losses

    return compute_batch_loss


def _make_unreduced_loss(loss: Loss) -> Loss:
    """Return `loss` with `reduction="none"`, if it takes that keyword."""
    function = loss.forward if isinstance(loss, Module) else loss
    if "reduction" not in inspect.signature(function).parameters:
        return loss
    if (reduction := getattr(loss, "reduction", "mean")) not in ("mean", "none"):
        raise ValueError(
            f"with sample_weight, fit takes a weighted mean, but the loss has {reduction=}. Build "
            "it with reduction='mean', or pass a function that returns one loss per row."
        )
    return partial(loss, reduction="none")  # type: ignore[call-arg]


def _run_forward(
    model: Module, batch_loss: Callable[..., Value], x: Any, y: Any, weights: Array | None
) -> tuple[Any, Value, Array]:
    """Return the prediction, the loss, and the loss encoded for `combine_losses`."""
    terms: LossTerms = {}
    # `override_mode` would add 2% to an eager step of a small network.
    outer_terms, mode.loss_terms = mode.loss_terms, terms
    try:
        prediction = call_model(model, x)
        loss = batch_loss(prediction, y, weights)
    finally:
        mode.loss_terms = outer_terms
    data = as_operand(get_data(loss))
    primitives.check(data, abs(data) < math.inf, NonFiniteLossError, "{}")
    return prediction, loss, encode_loss(loss, terms)


def make_validation_step(
    model: Module, loss: Loss, batch_format: BatchFormat
) -> Callable[..., Array]:
    """Return a function from a batch to its loss, encoded for `combine_losses`."""
    batch_loss = make_batch_loss(loss, batch_format.is_weighted)
    return lambda *arrays: _run_forward(model, batch_loss, *batch_format.unpack_batch(arrays))[2]


def make_training_step(
    model: Module,
    loss: Loss,
    batch_format: BatchFormat,
    optimizer: Optimizer,
    update_weights: Callable[[], None],
    step_counter: Value,
) -> Callable[..., Array]:
    """Return a function that calls `update_weights` for a batch and increments `step_counter`.

    It returns the loss, encoded for `combine_losses`. It clears the gradients, so that compiled
    code need not store them, unless the batch ends in an array from `add_gradient_request`.
    """
    batch_loss, trained = make_batch_loss(loss, batch_format.is_weighted), set(optimizer.params)
    untrained = [parameter for parameter in model.parameters() if parameter not in trained]
    finder = UnregisteredParameterFinder([*trained, *untrained])

    def step(*arrays: Array) -> Array:
        keeps_gradients = len(arrays) > batch_format.array_count
        if keeps_gradients:  # they are clear already, but a compiled step must be repeatable
            optimizer.zero_grad()
            clear_gradients(untrained)
        x, y, weights = batch_format.unpack_batch(arrays)
        prediction, loss, report = _run_forward(model, batch_loss, x, y, weights)
        unregistered = finder.find_in_loss(prediction, loss)
        clear_gradients(unregistered)
        loss.backward()
        update_weights()
        if not keeps_gradients:
            optimizer.zero_grad()
            clear_gradients(untrained)
        clear_gradients(unregistered)
        storage.write(step_counter, "_data", get_data(step_counter) + 1.0)
        return report

    return step


def add_gradient_request(arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Return `arrays` and a placeholder array, for which the training step keeps the gradients.

    A loop compiles once for each list of arrays, and its specialisations share the weights' layout.
    """
    return (*arrays, np.broadcast_to(np.True_, len(arrays[0])))


def clear_gradients(parameters: list[Value]) -> None:
    for parameter in parameters:
        parameter.zero_grad()


def _validate_losses(losses: object, prediction: Any, y: Any, is_weighted: bool) -> Value:
    if not isinstance(losses, Value):
        raise TypeError(
            f"the loss returned a {type(losses).__name__}, which has no gradient. Compute it from "
            "the prediction with Value operations, without .item(), .data or .numpy()."
        )
    targets = get_leaves(y)
    row_count = targets[0].shape[0]
    if losses.shape[:1] != (row_count,) and (is_weighted or losses.size != 1):
        requirement = "sample_weight needs" if is_weighted else "fit needs one number, or"
        raise ValueError(
            f"the loss returned shape {losses.shape} for a batch of {row_count} rows, but "
            f"{requirement} one loss per row"
        )
    column_and_vector = {(row_count,), (row_count, 1)}
    # A list may hold a Value for each row and unit.
    outputs: list[Any] = [prediction] if type(prediction) is list else get_leaves(prediction)
    for output in outputs if row_count > 1 else ():
        for target in targets:
            is_mismatched = {getattr(output, "shape", None), target.shape} == column_and_vector
            if is_mismatched and _has_outer_broadcast(losses, column_and_vector):
                raise ValueError(
                    f"the loss combines a prediction of shape {output.shape} with a target of "
                    f"shape {target.shape}, which broadcasts each row against every other. Give y "
                    "the prediction's shape, or use the losses in nn, which pair row with row."
                )
    return losses


def _has_outer_broadcast(losses: Value, column_and_vector: set[tuple[int, ...]]) -> bool:
    """Return whether the graph broadcasts a column against a vector, one being a constant."""
    return any(
        node._op is not None
        and node._op.elementwise
        and any(operand is None for operand in node._inputs)
        and column_and_vector <= {getattr(saved, "shape", ()) for saved in node._saved}
        for node in topological_order(losses)
    )
