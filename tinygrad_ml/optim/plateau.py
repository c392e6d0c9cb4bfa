"""`ReduceLROnPlateau`, the schedule that a metric drives."""

import math
from collections.abc import Sequence
from typing import Any

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.parameters import make_state
from tinygrad_ml.optim.schedule import (
    BuiltInSchedule,
    check_group_count,
    get_rates,
    set_options,
    validate_group_numbers,
)
from tinygrad_ml.optim.validators import validate_choice, validate_count, validate_decay_rate


class ReduceLROnPlateau(BuiltInSchedule):
    """Multiplies the learning rate by `factor` when a metric has stopped improving.

    As a callback of `fit`, it receives each epoch's validation loss, or else its training loss.

    Args:
        optimizer: The optimiser whose rates are updated.
        mode: "min" or "max": the direction in which the metric improves.
        factor: The factor, in [0, 1).
        patience: The number of steps without improvement to allow. The next one lowers the rate.
        threshold: The smallest change that counts as an improvement.
        threshold_mode: "rel" if `threshold` is a fraction of the best value, or else "abs".
        cooldown: The number of steps after a reduction that do not count towards `patience`.
        min_lr: The lowest rate, or a list with one for each parameter group.
        eps: A reduction of no more than this is skipped.

    Raises:
        ValueError: If an argument is out of range.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> schedule = optim.ReduceLROnPlateau(optimizer, patience=1)
    >>> for loss in [3.0, 2.0, 2.5, 2.0]:
    ...     schedule.step(loss)
    >>> optimizer.lr
    0.1
    """

    _hyperparameter_names = ("mode", "factor", "patience", "threshold", "cooldown", "min_lr")
    _sets_initial_lr = False

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        self.mode = validate_choice("mode", mode, ("min", "max"))
        self.factor = validate_decay_rate("factor", factor)
        self.patience = validate_count("patience", patience, minimum=0)
        self.threshold = validate_nonnegative("threshold", threshold)
        self.threshold_mode = validate_choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = validate_count("cooldown", cooldown, minimum=0)
        min_rates = validate_group_numbers("min_lr", min_lr, optimizer)
        self.min_lr = (
            min_rates if isinstance(min_lr, Sequence) or len(set(min_rates)) > 1 else min_rates[0]
        )
        self.eps = validate_nonnegative("eps", eps)
        self._best = make_state(math.inf if mode == "min" else -math.inf)
        self._num_bad_epochs, self._cooldown_counter = make_state(0.0), make_state(0.0)
        super().__init__(optimizer)

    @property
    def best(self) -> float:
        """The best value of the metric so far."""
        return self._best.data

    @property
    def num_bad_epochs(self) -> int:
        """The number of steps without improvement that count towards `patience`."""
        return int(self._num_bad_epochs.data)

    def step(self, metrics: ArrayLike) -> None:  # type: ignore[override]
        """Record one value of the metric, and lower the rates if it has stopped improving.

        Args:
            metrics: One number. NaN is no improvement.

        Raises:
            ValueError: If `metrics` has several elements.
        """
        metric = as_operand(get_data(metrics))
        if metric.size != 1:
            raise ValueError(f"metrics must be one number, but has shape {metric.shape}")
        metric = p.cast(metric.reshape(()), FLOAT64)
        rates = get_rates(self.optimizer)
        min_rates = self.min_lr if isinstance(self.min_lr, tuple) else [self.min_lr] * len(rates)
        check_group_count(self, min_rates)

        is_better, cooldown = self._is_better(metric), self._cooldown_counter.data
        bad_count = p.where(is_better | (cooldown > 0), 0.0, self._num_bad_epochs.data + 1)
        is_due, updates = bad_count > self.patience, []
        for lr, min_rate in zip(rates, min_rates, strict=True):
            reduced = p.maximum(lr * self.factor, min_rate)
            updates.append({"lr": p.where(is_due & (lr - reduced > self.eps), reduced, lr)})
        set_options(self.optimizer, updates)
        self._best.data = p.where(is_better, metric, self.best)
        self._num_bad_epochs.data = p.where(is_due, 0.0, bad_count)
        self._cooldown_counter.data = p.where(
            is_due, float(self.cooldown), p.maximum(cooldown - 1, 0.0)
        )
        self.count.data += 1.0

    def __call__(self, history: Any = None) -> None:
        self.step((history.val_loss or history.loss)[-1])

    def _is_better(self, metric: Any) -> Any:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bound = self.best * (1.0 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric > bound if self.mode == "max" else metric < bound
