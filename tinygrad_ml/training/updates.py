"""What follows each backward pass of `fit`: clipping, the optimiser's step, per-step schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.clipping import clip_grad_norm_
from tinygrad_ml.optim.one_cycle import OneCycleLR
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.plateau import ReduceLROnPlateau
from tinygrad_ml.optim.schedule import MAX_PREFETCH_COUNT, Schedule
from tinygrad_ml.optim.validators import validate_choice

type BatchLimit = Callable[[], int]  # called before a batch; returns the count until its next call


class WeightUpdate:
    """The settings of the update, validated.

    Attributes:
        step_schedules: The callbacks that are stepped after each batch.
        epoch_callbacks: The other callbacks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_grad_norm: float | None,
        callbacks: Sequence[Callable[..., Any]],
        schedule_interval: str,
    ) -> None:
        self.optimizer, self.max_grad_norm = optimizer, _validate_max_grad_norm(max_grad_norm)
        self.step_schedules = _select_step_schedules(optimizer, callbacks, schedule_interval)
        step_ids = set(map(id, self.step_schedules))
        self.epoch_callbacks = [callback for callback in callbacks if id(callback) not in step_ids]

    def make_function(self) -> Callable[[], None]:
        """Return the update as a function. It refers to no more than it needs to be guarded."""
        optimizer, max_norm, schedules = self.optimizer, self.max_grad_norm, self.step_schedules
        if max_norm is None and not schedules:
            return lambda: optimizer.step()

        def update_weights() -> None:
            if max_norm is not None:
                clip_grad_norm_(optimizer.params, max_norm)
            optimizer.step()
            for schedule in schedules:
                schedule.step()

        return update_weights

    def make_cache_key(self) -> list[object]:
        parts = self.optimizer, *self.optimizer.params, *self.step_schedules
        return [self.max_grad_norm, *map(id, parts)]

    @contextmanager
    def prefetch_schedules(self, step_counter: Value, step_count: int) -> Iterator[BatchLimit]:
        """Run the schedules' Python code for the next `step_count` steps ahead, in windows."""
        window_end = int(step_counter._get_raw_data())
        last_step = window_end + step_count

        def get_batch_limit() -> int:
            nonlocal window_end
            if (step := int(step_counter._get_raw_data())) == window_end:
                window_end = min(step + MAX_PREFETCH_COUNT, last_step)
                for schedule in self.step_schedules:
                    first_count = int(schedule.count.data) + 1
                    schedule._prefetch(range(first_count, first_count + window_end - step))
            return window_end - step

        try:
            get_batch_limit()  # before the step is traced
            yield get_batch_limit
        finally:
            for schedule in self.step_schedules:
                schedule._prefetch(None)


def _validate_max_grad_norm(max_grad_norm: Any) -> float | None:
    if max_grad_norm is None:
        return None
    if not (limit := validate_nonnegative("max_grad_norm", max_grad_norm, below=None)):
        raise ValueError("max_grad_norm=0 would zero every gradient: pass None for no clipping")
    return limit


def _select_step_schedules(
    optimizer: Optimizer, callbacks: Sequence[Callable[..., Any]], interval: str
) -> list[Schedule]:
    validate_choice("schedule_interval", interval, ("epoch", "step"))
    schedules = [callback for callback in callbacks if isinstance(callback, Schedule)]
    if any(isinstance(each, ReduceLROnPlateau) and each.mode == "max" for each in schedules):
        raise ValueError(
            "fit gives ReduceLROnPlateau the loss, which mode='max' would maximise. For a metric, "
            "pass the callback lambda history: schedule.step(history.metrics[name][-1])."
        )
    if interval == "epoch":
        for schedule in schedules:
            if isinstance(schedule, OneCycleLR) and (schedule.steps_per_epoch or 1) > 1:
                raise ValueError(
                    f"this OneCycleLR has steps_per_epoch={schedule.steps_per_epoch}, but would be "
                    "stepped once per epoch: pass schedule_interval='step'"
                )
        return []
    if optimizer.schedules and not schedules:
        raise ValueError(
            "schedule_interval='step' applies to the schedules in callbacks, but there is none: "
            "pass callbacks=[schedule]"
        )
    for schedule in schedules:
        if schedule not in optimizer.schedules:
            raise ValueError(
                f"the {type(schedule).__name__} in callbacks belongs to another optimizer or to a "
                "SequentialLR. Pass its optimizer as optimizer=, or the SequentialLR alone."
            )
    return [schedule for schedule in schedules if not isinstance(schedule, ReduceLROnPlateau)]
