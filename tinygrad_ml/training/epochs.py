"""Runs epochs: training on the training rows, and evaluation after them."""

import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine.utils.trees import map_leaves
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.module import Module
from tinygrad_ml.training import prediction
from tinygrad_ml.training.aggregation import combine_losses
from tinygrad_ml.training.batch_plan import BatchPlan
from tinygrad_ml.training.examples import Examples
from tinygrad_ml.training.history import History
from tinygrad_ml.training.layer_recorder import LayerRecorder
from tinygrad_ml.training.loop import Loop, ProgressCallback
from tinygrad_ml.training.loop_cache import LoopCache
from tinygrad_ml.training.metrics import Metric, compute_metric
from tinygrad_ml.training.shuffling import Shuffler
from tinygrad_ml.training.steps import (
    Loss,
    NonFiniteLossError,
    add_gradient_request,
    make_training_step,
    make_validation_step,
)
from tinygrad_ml.training.structures import explain_argument_error
from tinygrad_ml.training.updates import BatchLimit, WeightUpdate

_MAX_ROWS_PER_CALL = 1 << 16  # keeps the row indices in the processor's cache
_MAX_SECONDS_PER_CALL = 0.1  # keeps the losses in the progress bar current
# Up to here, storing every batch's gradients costs less than compiling the last batch separately.
_MAX_STORED_GRADIENT_ELEMENTS = 1 << 20
_ADVICE = "Lower the learning rate, scale the data, or find the cause with tg.detect_anomaly()."


class Trainer:
    """Trains for whole epochs, and appends the loss of each to the history."""

    def __init__(
        self,
        model: Module,
        loss: Loss,
        update: WeightUpdate,
        examples: Examples,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        jit: bool,
        cache: LoopCache,
    ) -> None:
        row_count = len(examples.row_indices)
        if drop_last and row_count < batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: batch_size is {batch_size}, but there are "
                f"{row_count} rows to train on"
            )
        self._epoch_size = row_count - row_count % batch_size if drop_last else row_count
        self.optimizer, self._update, self._examples = update.optimizer, update, examples
        self.model_parameters = parameters = model.parameters()
        self.batches_per_epoch = -(-self._epoch_size // batch_size)
        self.epochs_per_call = 1  # the recommended `epoch_count`, from the last call's duration
        self._batch_plan = BatchPlan(model, self._epoch_size, min(batch_size, row_count))
        self._step_counter = cache.step_counter
        # A single batch of all rows gives the same step in any row order.
        is_shuffled = shuffle and row_count > batch_size
        self._shuffler = Shuffler(examples.row_indices) if is_shuffled else None
        self._arrays_with_gradient_request = add_gradient_request(examples.arrays)
        gradient_size = sum(parameter.size for parameter in parameters) * self.batches_per_epoch
        self._stores_every_gradient = gradient_size <= _MAX_STORED_GRADIENT_ELEMENTS

        def build_loop() -> Loop:
            step = make_training_step(
                model,
                loss,
                examples.batch_format,
                update.optimizer,
                update.make_function(),
                cache.step_counter,
            )
            return Loop(step, jit, _warn_eager_fallback)

        key = _make_cache_key(model, parameters, loss, examples, batch_size, jit)
        self._get_loop = lambda: cache.get_or_build(
            "training", key + update.make_cache_key(), build_loop
        )
        self._loop, self._trained_count = self._get_loop(), len(self.optimizer.params)

    def train(
        self,
        epoch_count: int,
        history: History,
        on_progress: ProgressCallback,
        keeps_gradients: bool,
        recorder: LayerRecorder | None,
    ) -> None:
        """Train. With `keeps_gradients`, the last batch's gradients stay in `.grad`."""
        arrays, last_arrays = self._examples.arrays, None
        if keeps_gradients and self._stores_every_gradient:
            arrays = self._arrays_with_gradient_request
        elif keeps_gradients:
            last_arrays = self._arrays_with_gradient_request
        fractions = self._batch_plan.get_row_fractions()
        if len(self.optimizer.params) != self._trained_count:  # a callback has added a group
            self._loop, self._trained_count = self._get_loop(), len(self.optimizer.params)
        if recorder is not None:
            recorder.begin_epochs(history.epochs, len(fractions))
        start_time, first_step = time.perf_counter(), self._step_counter._get_raw_data()
        try:
            orders = self._generate_orders(epoch_count)[:, : self._epoch_size]
            with self._prefetch_schedules(epoch_count * len(fractions)) as get_schedule_limit:
                loop = _apply_batch_limits(self._loop, get_schedule_limit, recorder)
                reports = self._batch_plan.run(loop, arrays, orders, on_progress, last_arrays)
        except NonFiniteLossError as error:
            step_count = int(self._step_counter._get_raw_data() - first_step)
            epoch, batch_index = divmod(step_count, len(fractions))
            raise FloatingPointError(
                f"the loss became {_format_non_finite(error)} in epoch "
                f"{history.epochs + epoch + 1}, batch {batch_index + 1}. {_ADVICE}"
            ) from None
        except TypeError as error:
            explain_argument_error(error, self._examples.batch_format.x_structure)
            raise
        history.loss += combine_losses(reports, fractions, epoch_count)
        history.compiled = self._loop.compiled
        if recorder is not None:
            recorder.end_epochs()

        seconds_per_epoch = max(time.perf_counter() - start_time, 1e-9) / epoch_count
        time_limit = _MAX_SECONDS_PER_CALL / seconds_per_epoch
        self.epochs_per_call = max(1, int(min(time_limit, _MAX_ROWS_PER_CALL / orders.shape[1])))

    def validate_weights(self, history: History) -> None:
        """Raise if a weight is not finite. After the last step, no loss would reveal it."""
        if not all(np.isfinite(param._get_raw_data()).all() for param in self.optimizer.params):
            raise FloatingPointError(
                f"the weights became NaN or infinite in epoch {history.epochs}. {_ADVICE}"
            )

    def _prefetch_schedules(self, step_count: int) -> AbstractContextManager[BatchLimit | None]:
        if self._update.step_schedules and self._loop.compiled:
            return self._update.prefetch_schedules(self._step_counter, step_count)
        return nullcontext()

    def _generate_orders(self, epoch_count: int) -> np.ndarray:
        if self._shuffler is None:
            row_indices = self._examples.row_indices[None]
            return row_indices if epoch_count == 1 else row_indices.repeat(epoch_count, axis=0)
        return self._shuffler.generate_orders(epoch_count)


class Evaluator:
    """Computes the validation loss and the metrics. Without `validation`, uses `training`."""

    def __init__(
        self,
        model: Module,
        loss: Loss,
        metrics: Mapping[str, Metric],
        training: Examples,
        validation: Examples | None,
        batch_size: int,
        jit: bool,
        cache: LoopCache,
    ) -> None:
        self._metrics, self._has_validation = metrics, validation is not None
        self._examples = examples = validation or training
        self._loss_plan = BatchPlan(model, len(examples.row_indices), batch_size)
        self._output_plan = BatchPlan(model, len(examples.row_indices), prediction.BATCH_SIZE)
        key = _make_cache_key(model, model.parameters(), loss, examples, batch_size, jit)
        self._loss_loop = cache.get_or_build(
            "losses",
            key,
            lambda: Loop(make_validation_step(model, loss, examples.batch_format), jit),
        )
        self._output_loop = cache.get_or_build(
            "outputs",
            key,
            lambda: Loop(
                prediction.make_output_step(model, examples.batch_format.x_structure), jit
            ),
        )

    def evaluate(self, history: History) -> None:
        """Append the validation loss and the metrics of the current weights to `history`."""
        if self._has_validation:
            history.val_loss.append(self._compute_validation_loss(history.epochs))
        if self._metrics:
            examples, row_indices = self._examples, self._examples.row_indices
            outputs = self._output_plan.run(self._output_loop, examples.inputs, row_indices)
            targets = examples.batch_format.unpack_batch(examples.arrays)[1]
            if len(row_indices) < len(examples.arrays[0]):
                targets = map_leaves(lambda array: array[row_indices], targets)
            for name, metric in self._metrics.items():
                history.metrics[name].append(compute_metric(name, metric, outputs, targets))

    def _compute_validation_loss(self, epoch: int) -> float:
        examples, plan = self._examples, self._loss_plan
        try:
            reports = plan.run(self._loss_loop, examples.arrays, examples.row_indices)
            return combine_losses(reports, plan.get_row_fractions(), 1)[0]
        except NonFiniteLossError as error:
            raise FloatingPointError(
                f"the validation loss became {_format_non_finite(error)} in epoch {epoch}. "
                f"{_ADVICE}"
            ) from None
        except Exception as error:
            error.add_note("This happened on the validation data.")
            raise


def _apply_batch_limits(
    loop: Loop, get_schedule_limit: BatchLimit | None, recorder: LayerRecorder | None
) -> Callable[..., Any]:
    """Return `loop`, which pauses wherever the schedules or `recorder` need it to."""
    if recorder is None:
        return partial(loop, get_batch_limit=get_schedule_limit)
    if get_schedule_limit is None:
        return partial(loop, get_batch_limit=recorder.poll_steps)
    return partial(loop, get_batch_limit=lambda: min(get_schedule_limit(), recorder.poll_steps()))


def _make_cache_key(
    model: Module,
    parameters: list[Value],
    loss: Loss,
    examples: Examples,
    batch_size: int,
    jit: bool,
) -> list[object]:
    """Return a loop's cache key. The compiler's guards detect changes within `model` and `loss`.

    The layouts are included because a loop specialises on each, and would grow without bound.
    """
    layouts = [(array.shape[1:], array.strides, array.dtype) for array in examples.arrays]
    batch_sizes = batch_size, len(examples.row_indices) % batch_size
    meaning = examples.batch_format.describe_nesting(), examples.is_weighted
    return [*map(id, (model, *parameters)), loss, jit, batch_sizes, layouts, meaning]


def _format_non_finite(error: NonFiniteLossError) -> str:
    return str(error).replace("nan", "NaN").replace("inf", "infinite").lstrip("-")


def _warn_eager_fallback(error: Exception) -> None:
    warnings.warn(
        f"fit is training eagerly, which is slower, because it {error}\n"
        "Pass jit=False to train eagerly without this warning.",
        stacklevel=1,
    )
