"""Takes snapshots of the weights while `fit` runs, and has them measured later.

The training step is the same with and without recording, so its results are too. The batch loop
only pauses before and after the last step of a recorded epoch, for a copy of the weights. An eager
measurement costs as much as thousands of small compiled steps, so it waits until the statistics
are read or the snapshots fill `_MAX_PENDING_BYTES`.
"""

import math
import warnings
from typing import Any

from tinygrad_ml.engine.value import Value
from tinygrad_ml.training.layer_history import LayerHistory
from tinygrad_ml.training.layer_probe import LayerProbe, Snapshot

_MAX_PENDING_BYTES = 32 << 20
# Consecutive records are `epoch // resolution` epochs apart. Longer epochs get a finer resolution.
_MIN_RESOLUTION, _MAX_RESOLUTION = 4, 8
# A larger model takes more steps between records, to amortise its copies and measurements.
_STATE_BYTES_PER_STEP, _MAX_STEP_INTERVAL = 32 << 10, 256
_NO_LIMIT = 1 << 62


class LayerRecorder:
    """Fills `layers` for one call of `fit`."""

    def __init__(
        self, layers: LayerHistory, probe: LayerProbe, step_counter: Value, total_epochs: int
    ) -> None:
        self._total_epochs = total_epochs
        self._layers, self._probe, self._step_counter = layers, probe, step_counter
        self._state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in probe.leaves)
        self._pending: list[Snapshot] = []
        self._last_epoch = int(layers._records[-1]["epoch"]) if layers._records else -1
        self._next_epoch = 0  # of the schedule
        self._previous_data: list[Any] | None = None
        self._is_finished = False
        self._final_loss: float | None = None  # on the sample, to detect later changes
        layers._measure_pending = self._measure_pending

    def begin_epochs(self, completed_count: int, steps_per_epoch: int) -> None:
        """Prepare for a call of the batch loop, after `completed_count` epochs."""
        self._steps_per_epoch = steps_per_epoch
        self._step_offset = completed_count * steps_per_epoch - self._step_counter._data
        self._resolution = min(max(steps_per_epoch, _MIN_RESOLUTION), _MAX_RESOLUTION)
        step_interval = min(self._state_bytes // _STATE_BYTES_PER_STEP, _MAX_STEP_INTERVAL)
        self._min_interval = max(1, math.ceil(step_interval / steps_per_epoch))
        self._probe.store_modes()
        if self._last_epoch < 0:
            self._add_snapshot(completed_count)
        elif self._next_epoch == 0:
            self._drop_unscheduled_record()
        while self._next_epoch <= completed_count:
            self._advance_schedule()
        self._target_step = min(self._next_epoch, self._total_epochs) * steps_per_epoch

    def poll_steps(self) -> int:
        """Copy the weights if that is due, and return the step count until the next call."""
        remaining_count = int(self._target_step - self._step_offset - self._step_counter._data)
        if remaining_count == 0:
            self._add_snapshot(self._target_step // self._steps_per_epoch)
            if self._last_epoch == self._total_epochs:
                self._target_step = _NO_LIMIT
                return _NO_LIMIT
            self._advance_schedule()
            self._target_step = min(self._next_epoch, self._total_epochs) * self._steps_per_epoch
            remaining_count = self._target_step - self._last_epoch * self._steps_per_epoch
            self._previous_data = self._pending[-1].data if remaining_count == 1 else None
        elif remaining_count == 1:
            self._previous_data = self._probe.copy_data()
        return remaining_count - 1 or 1

    def end_epochs(self) -> None:
        """Finish a call of the batch loop."""
        self.poll_steps()
        if 2 * self._state_bytes * len(self._pending) > _MAX_PENDING_BYTES:
            self._measure_pending()

    def finish(self, completed_count: int) -> None:
        """Record the last epoch, and isolate the pending snapshots from changes to the model."""
        self._probe.store_modes()
        if completed_count > self._last_epoch:  # training stopped early
            self._previous_data = None
            self._add_snapshot(completed_count)
        self._is_finished = True
        if not self._pending:
            self._layers._measure_pending = None
        elif not self._probe.copy_modules():
            self._final_loss = self._probe.compute_loss(self._pending[-1])

    def _advance_schedule(self) -> None:
        self._next_epoch += max(self._min_interval, self._next_epoch // self._resolution)

    def _drop_unscheduled_record(self) -> None:
        """Remove the record that a resumed run has only because it ended at that epoch."""
        while self._next_epoch < self._last_epoch:
            self._advance_schedule()
        if self._next_epoch > self._last_epoch and len(self._layers._records) > 1:
            self._layers._records.pop()

    def _add_snapshot(self, epoch: int) -> None:
        self._pending.append(self._probe.take_snapshot(epoch, self._previous_data))
        self._last_epoch = epoch

    def _measure_pending(self) -> None:
        layers, pending = self._layers, self._pending
        if self._final_loss is not None and not math.isclose(
            self._probe.compute_loss(pending[-1]), self._final_loss, rel_tol=1e-5
        ):
            warnings.warn(
                "a variable that the model or the loss reads has changed since fit, so the layer "
                "statistics differ from those of the run. Read history.layers.epochs before "
                "changing it.",
                stacklevel=4,
            )
        if pending:
            records, description = self._probe.measure(pending)
            layers._records += records
            layers._description |= description
            pending.clear()
        if self._is_finished:
            layers._measure_pending = None  # releases the model
