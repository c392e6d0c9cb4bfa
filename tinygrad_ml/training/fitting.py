"""`fit`: the training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import evaluation_mode, mode
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.utils.keywords import reject_keywords
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.modes import training_mode
from tinygrad_ml.nn.module import Module
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.rules import Adam
from tinygrad_ml.training.checkpoint import Checkpoint
from tinygrad_ml.training.epochs import Evaluator, Trainer
from tinygrad_ml.training.examples import parse_validation, split_examples, validate_examples
from tinygrad_ml.training.files import PathLike
from tinygrad_ml.training.frames import get_column_names
from tinygrad_ml.training.history import History
from tinygrad_ml.training.layer_history import LayerHistory
from tinygrad_ml.training.layer_probe import LayerProbe
from tinygrad_ml.training.layer_recorder import LayerRecorder
from tinygrad_ml.training.loop_cache import LoopCache, get_loop_cache
from tinygrad_ml.training.metrics import Metric, validate_metrics
from tinygrad_ml.training.model_columns import record_training_columns, validate_training_columns
from tinygrad_ml.training.progress import ProgressBar, is_interactive
from tinygrad_ml.training.saving import rollback_on_error
from tinygrad_ml.training.steps import Loss, clear_gradients
from tinygrad_ml.training.stopping import EarlyStopping
from tinygrad_ml.training.structures import Data
from tinygrad_ml.training.updates import WeightUpdate

type Callback = Callable[[History], object]
type Validation = float | Sequence[Data | None]

# Keywords that other libraries' `fit` takes, and their equivalents here.
_KEYWORD_EQUIVALENTS = {
    "lr": "optimizer=optim.Adam(model.parameters(), lr={})",
    "learning_rate": "optimizer=optim.Adam(model.parameters(), lr={})",
    "weight_decay": "optimizer=optim.AdamW(model.parameters(), weight_decay={})",
    "momentum": "optimizer=optim.SGD(model.parameters(), momentum={})",
    "validation_data": "validation=(x, y)",
    "validation_split": "validation={}",
    "scheduler": "callbacks=[schedule]",
    "lr_scheduler": "callbacks=[schedule]",
    "clipnorm": "max_grad_norm={}",
    "gradient_clip_val": "max_grad_norm={}",
    "verbose": "progress=True or progress=False",
    "seed": "tg.seed({}) before making the model",
    "random_state": "tg.seed({}) before making the model",
}


@reject_keywords({key: f"no {key}=: write {code}" for key, code in _KEYWORD_EQUIVALENTS.items()})
def fit(
    model: Module,
    x: Data,
    y: Data | None = None,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
    epochs: int = 10,
    batch_size: int = 32,
    shuffle: bool = True,
    validation: Validation | None = None,
    patience: int | None = None,
    metrics: Mapping[str, Metric] | None = None,
    sample_weight: ArrayLike | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    jit: bool = True,
    record_layers: bool = False,
    max_grad_norm: float | None = None,
    drop_last: bool = False,
    schedule_interval: str = "epoch",
) -> History:
    """Train `model` on the rows of `x`, and leave it in eval mode.

    A part of the model on which `eval()` was called stays in eval mode while the rest trains. An
    error in the first epoch, as from a bad label, leaves the model and the optimiser unchanged.

    Args:
        model: The module to train. It is called with one batch of `x`.
        x: The inputs: an array, list or data frame of shape (row_count, ...). A tuple of arrays
            is passed as positional arguments, and a dict as keywords.
        y: The targets, of shape (row_count, ...), or a tuple or dict of them. By default, `x`.
        loss: `loss(prediction, target)`, which returns a scalar or one loss per row.
        optimizer: By default, Adam at a learning rate of 1e-3. Pass the same one again to
            continue training: it keeps its moments and the compiled code.
        epochs: The number of passes over the data. With `checkpoint`, the total of all runs.
        batch_size: The number of rows in a batch. The last batch may be smaller.
        shuffle: Whether each epoch visits the rows in a new random order.
        validation: `(x, y)`, `(x, y, sample_weight)`, or the fraction of the rows to hold out.
        patience: Stop after this many epochs without a lower validation loss (training loss, if
            there is no validation), and keep the weights of the best epoch.
        metrics: Functions of the arrays `(outputs, y)` by name. They are evaluated after each
            epoch on the validation rows, or else on the training rows.
        sample_weight: Non-negative weights of shape (row_count,). Only their ratios matter.
        callbacks: Each is called with the history after every epoch, with the last batch's
            gradients in `.grad`, and stops training by returning True. Learning-rate schedules
            are callbacks.
        checkpoint: A file to write after every epoch and to resume from.
        progress: Whether to show a progress bar. By default, in a terminal or a notebook.
        jit: Whether to compile. A step that cannot be compiled runs eagerly, with a warning.
        record_layers: Whether to record each layer's activations, gradients and updates, for
            `History.plot_layers` and `History.save_animation`. It changes no result.
        max_grad_norm: Before each update, scale the gradients down to at most this joint norm.
        drop_last: Whether each epoch skips the rows that do not fill a last batch.
        schedule_interval: Whether the schedules in `callbacks` advance after each "epoch" or each
            "step". `ReduceLROnPlateau` always gets each epoch's loss.

    Returns:
        The losses and metrics of each epoch.

    Raises:
        TypeError: If an argument has the wrong type, or the data is not numeric.
        ValueError: If the data is empty, not finite or of mismatched shapes, if the model uses a
            trainable Value that is not among its parameters, or if `checkpoint` is another run's.
        FloatingPointError: If the loss or a weight becomes NaN or infinite.

    >>> import tinygrad_ml as tg
    >>> tg.seed(0)
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> model = tg.nn.MLP(2, [16, 2])
    >>> history = tg.fit(model, x, y, loss=tg.nn.cross_entropy, epochs=1000)
    >>> tg.predict(model, x).argmax(axis=1)
    array([0, 1, 1, 0])
    """
    validate_model_and_loss(model, loss)
    is_optimizer_given = optimizer is not None
    optimizer = validate_optimizer(optimizer, model, loss)
    epochs = validate_integer("epochs", epochs, 0)
    batch_size = validate_integer("batch_size", batch_size)
    metrics, callbacks = validate_metrics(metrics), _validate_callbacks(callbacks)
    update = WeightUpdate(optimizer, max_grad_norm, callbacks, schedule_interval)
    validate_training_columns(model, x)
    examples = validate_examples(x, y, sample_weight)
    holdout = parse_validation(validation, x, y)
    patience = None if patience is None else validate_integer("patience", patience, 0)
    jit = jit and mode.observer is None  # `detect_anomaly` must observe each operation

    history = History(metrics={name: [] for name in metrics})
    early_stopping = EarlyStopping(patience)
    file = None
    if checkpoint is not None:
        file = Checkpoint(
            checkpoint, model, optimizer, examples, holdout, history, early_stopping, callbacks
        )
        file.resume()  # before the split, which depends on the random state in the file
        epochs = history.epochs if file.is_stopped else epochs
    training, holdout = split_examples(examples, holdout, file is None or file.groups_duplicates)

    cache = get_loop_cache(optimizer) if is_optimizer_given and jit else LoopCache()
    # A resumed run has an empty cache, and must round like an uninterrupted one, so it compiles.
    row_count = len(training.row_indices)
    step_count = epochs * -(-row_count // batch_size) if file is None else None
    if jit and not cache.select_row_shapes(training.arrays, min(batch_size, row_count), step_count):
        jit, cache = False, LoopCache()
    trainer = Trainer(model, loss, update, training, batch_size, shuffle, drop_last, jit, cache)
    evaluator = None
    if holdout is not None or metrics:
        evaluator = Evaluator(model, loss, metrics, training, holdout, batch_size, jit, cache)
    recorder = None
    if record_layers:
        history.layers = history.layers or LayerHistory()
        names = get_column_names(x)
        probe = LayerProbe(model, loss, optimizer.params, training, batch_size, names, history)
        recorder = LayerRecorder(history.layers, probe, cache.step_counter, epochs)
    shows_progress = is_interactive() if progress is None else progress
    with (
        record_training_columns(model, x, history),
        closing(ProgressBar(shows_progress, history, epochs, trainer.batches_per_epoch)) as bar,
    ):
        run = _Run(
            model,
            trainer,
            evaluator,
            early_stopping,
            update.epoch_callbacks,
            file,
            history,
            bar,
            recorder,
        )
        run.train_until(epochs)
    return history


@dataclass
class _Run:
    """The components of one call of `fit`, and the order in which they run."""

    model: Module
    trainer: Trainer
    evaluator: Evaluator | None
    early_stopping: EarlyStopping
    callbacks: list[Callback]
    checkpoint: Checkpoint | None
    history: History
    progress_bar: ProgressBar
    recorder: LayerRecorder | None

    def train_until(self, total_epochs: int) -> None:
        """Train until the history has `total_epochs` epochs, or a stopping condition holds."""
        model, history, trainer = self.model, self.history, self.trainer
        # Without per-epoch hooks, one call of the compiled loop can run many epochs.
        hooks = (self.evaluator, self.early_stopping.patience, self.checkpoint, *self.callbacks)
        has_hooks = any(hook is not None for hook in hooks)
        has_user_callback = any(map(_is_user_callback, self.callbacks))
        first_epoch, modules = history.epochs, model.modules()
        parameters = [*dict.fromkeys([*trainer.model_parameters, *trainer.optimizer.params])]
        try:
            while history.epochs < total_epochs and not self.early_stopping.should_stop(history):
                clear_gradients(parameters)  # left by earlier code or by a callback
                # The first epoch reads every row, so it is the one that finds invalid data.
                is_first = history.epochs == first_epoch
                if has_user_callback and not is_first:
                    modules = model.modules()  # the callback may have replaced a layer
                remaining_count = total_epochs - history.epochs
                epoch_count = 1 if has_hooks else min(trainer.epochs_per_call, remaining_count)
                with rollback_on_error(model, trainer.optimizer) if is_first else nullcontext():
                    with training_mode(model, modules):
                        on_progress = self.progress_bar.update_batches
                        trainer.train(
                            epoch_count, history, on_progress, has_user_callback, self.recorder
                        )
                    self._evaluate(is_last=epoch_count == remaining_count)
                if self._end_epoch():
                    trainer.validate_weights(history)
                    break
            if self.recorder is not None:
                with training_mode(model, modules):
                    self.recorder.finish(history.epochs)
        finally:
            clear_gradients(parameters)
            self.early_stopping.restore_best(model)
            with training_mode(model):
                pass  # leaves it in eval mode, whatever a callback did and even if no epoch ran

    def _evaluate(self, is_last: bool) -> None:
        if is_last or self.checkpoint is not None:
            self.trainer.validate_weights(self.history)
        if self.evaluator is not None:
            with evaluation_mode():
                self.evaluator.evaluate(self.history)

    def _end_epoch(self) -> bool:
        """Run the per-epoch hooks, and return whether a callback stops training."""
        self.early_stopping.update_best(self.history, self.model)
        self.progress_bar.update_epochs()
        stopped_by = [
            callback
            for callback in self.callbacks
            if (result := callback(self.history)) is True or result is np.True_
        ]
        if self.checkpoint is not None:
            self.checkpoint.write(stopped_by)
        return bool(stopped_by)


def _is_user_callback(callback: Callback) -> bool:
    """Return False for this package's callback classes, which use neither gradients nor layers."""
    return not type(callback).__module__.startswith("tinygrad_ml.")


def validate_model_and_loss(model: object, loss: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"model must be an nn.Module, got {model!r:.60}. Subclass nn.Module, keep the weights "
            "in attributes, and define forward(self, x)."
        )
    if not callable(loss):
        raise TypeError(f"loss must be a function such as nn.cross_entropy, got {loss!r:.60}")


def validate_optimizer(optimizer: object, model: Module, loss: Loss) -> Optimizer:
    if optimizer is None:
        loss_parameters = set(loss.parameters() if isinstance(loss, Module) else ())
        if any(param.requires_grad for param in loss_parameters.difference(model.parameters())):
            raise ValueError(
                "the loss has parameters of its own, which the default optimizer would not train. "
                "Pass optimizer=optim.Adam(model.parameters() + loss.parameters()), or freeze them "
                "with loss.requires_grad_(False)."
            )
        return Adam(model.parameters(), lr=1e-3)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be an optim.Optimizer, such as optim.Adam(model.parameters()), got "
            f"{optimizer!r:.60}"
        )
    if set(optimizer.params).isdisjoint(model.parameters()):
        raise ValueError(
            "the optimizer holds none of this model's parameters, so nothing would be learned. "
            "Create it from model.parameters()."
        )
    return optimizer


def _validate_callbacks(callbacks: Any) -> list[Callback]:
    callback_list = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, callback_list)):
        raise TypeError(f"callbacks must be functions of the history, got {callbacks!r:.60}")
    return callback_list
