"""`OneCycleLR`, which also schedules the momentum."""

import math
from collections.abc import Sequence

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.param_groups import Options
from tinygrad_ml.optim.parameters import Scalar
from tinygrad_ml.optim.schedule import (
    BuiltInSchedule,
    check_group_count,
    validate_group_numbers,
)
from tinygrad_ml.optim.validators import (
    validate_choice,
    validate_count,
    validate_decay_rate,
    validate_fraction,
)


class OneCycleLR(BuiltInSchedule):
    """Raises the learning rate to `max_lr` and lowers it far below its start, over `total_steps`.

    The momentum, or Adam's first beta, moves the other way. The optimiser's own `lr` is ignored.
    Step it after each batch: in `fit`, with `schedule_interval="step"`.

    Args:
        optimizer: The optimiser whose rates are updated.
        max_lr: The peak rate, or a list with one for each parameter group.
        total_steps: The number of steps. One more raises ValueError.
        epochs: With `steps_per_epoch`, an alternative to `total_steps`.
        steps_per_epoch: The number of batches in an epoch.
        pct_start: The fraction of the steps over which the rate rises.
        anneal_strategy: "cos" or "linear": the shape of each phase.
        cycle_momentum: Whether to schedule the momentum.
        base_momentum: The momentum at the peak rate, or one for each group.
        max_momentum: The momentum at the start and the end, or one for each group.
        div_factor: The initial rate is max_lr / div_factor.
        final_div_factor: The final rate is the initial one divided by this.
        three_phase: Whether the rate first returns to the initial one, as fast as it rose.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If an argument is out of range, the step count is not given, or
            `cycle_momentum` is set for an optimiser without momentum.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)])
    >>> schedule = optim.OneCycleLR(optimizer, max_lr=1.0, total_steps=100)
    >>> round(optimizer.lr, 6), optimizer.momentum
    (0.04, 0.95)
    """

    _hyperparameter_names = ("max_lrs", "total_steps", "pct_start", "anneal_strategy")
    _unsaved_attributes = ("steps_per_epoch",)

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.max_lrs = validate_group_numbers("max_lr", max_lr, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            total_steps = validate_count("epochs", epochs) * validate_count(
                "steps_per_epoch", steps_per_epoch
            )
        self.total_steps = validate_count("total_steps", total_steps)
        self.steps_per_epoch = steps_per_epoch
        self.pct_start = validate_fraction("pct_start", pct_start)
        self.anneal_strategy = validate_choice(
            "anneal_strategy", anneal_strategy, ("cos", "linear")
        )
        self.cycle_momentum, self.three_phase = bool(cycle_momentum), bool(three_phase)
        self.base_momentums = validate_group_numbers("base_momentum", base_momentum, optimizer)
        self.max_momentums = validate_group_numbers("max_momentum", max_momentum, optimizer)
        self.div_factor = _validate_divisor("div_factor", div_factor)
        self.final_div_factor = _validate_divisor("final_div_factor", final_div_factor)
        momentum_key = "betas" if "betas" in optimizer._default_options else "momentum"
        if cycle_momentum and momentum_key not in optimizer._default_options:
            raise ValueError(
                f"{type(optimizer).__name__} has neither the option momentum nor betas: pass "
                "cycle_momentum=False"
            )
        if cycle_momentum and momentum_key == "betas":
            validate_decay_rate("each momentum", max(*self.base_momentums, *self.max_momentums))
        super().__init__(optimizer, last_epoch)
        for index, group in enumerate(optimizer.param_groups):
            group["initial_lr"] = self.max_lrs[index] / self.div_factor
            if cycle_momentum:
                optimizer._make_runtime_input(index, momentum_key)

    def _compute_initial_options(self, rates: Sequence[float]) -> list[Options]:
        return self._compute_options(0.0)

    def _compute_options(self, count: Scalar) -> list[Options]:
        check_group_count(self, self.max_lrs)
        message = (
            f"OneCycleLR has total_steps={self.total_steps}, but this is step {{:.0f}}. Set "
            "total_steps to the number of batches in all epochs."
        )
        count = p.check(count, count <= self.total_steps, ValueError, message)
        # The rate and the momentum are linear in their extremes, so one profile serves all groups.
        initial_factor = 1 / self.div_factor
        factor = self._interpolate(
            count, initial_factor, 1.0, initial_factor / self.final_div_factor
        )
        # At `total_steps`, which no update uses, a linear phase overshoots its end.
        updates = [{"lr": max_lr * p.maximum(factor, 0.0)} for max_lr in self.max_lrs]
        if self.cycle_momentum:
            weight = p.maximum(self._interpolate(count, 0.0, 1.0, 0.0), 0.0)
            for index, group in enumerate(self.optimizer.param_groups):
                momentum = (
                    weight * self.base_momentums[index] + (1 - weight) * self.max_momentums[index]
                )
                if "betas" in self.optimizer._default_options:
                    updates[index]["betas"] = momentum, group["betas"][1]
                else:
                    updates[index]["momentum"] = momentum
        return updates

    def _interpolate(self, count: Scalar, initial: float, peak: float, final: float) -> Scalar:
        """Return the value at `count` of a curve through the given values at the phases' ends."""
        peak_step = self.pct_start * self.total_steps - 1
        knots = [(0.0, initial), (peak_step, peak), (self.total_steps - 1.0, final)]
        if self.three_phase:
            knots.insert(2, (2 * peak_step, initial))
        result = None
        for (start, low), (end, high) in zip(knots[-2::-1], knots[:0:-1], strict=True):
            progress = (count - start) / (end - start) if end != start else 1.0
            if self.anneal_strategy == "cos":
                progress = (1 - p.cos(math.pi * progress)) / 2
            value = (1 - progress) * low + progress * high
            result = value if result is None else p.where(count <= end, value, result)
        return result


def _validate_divisor(name: str, value: float) -> float:
    if not validate_nonnegative(name, value, below=math.inf if name == "div_factor" else None):
        raise ValueError(f"{name} must be above 0")
    return float(value)
