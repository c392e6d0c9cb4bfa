"""The schedules that scale the current rate, as in PyTorch. Several can be combined."""

import math
from collections.abc import Iterable

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.param_groups import Options
from tinygrad_ml.optim.parameters import Scalar
from tinygrad_ml.optim.schedule import (
    BuiltInSchedule,
    check_group_count,
    get_base_rates,
    get_rates,
)
from tinygrad_ml.optim.validators import validate_count, validate_fraction, validate_milestones


class StepLR(BuiltInSchedule):
    """Multiplies the learning rate by `gamma` every `step_size` steps.

    Args:
        optimizer: The optimiser whose rates are updated.
        step_size: The number of steps between changes.
        gamma: The factor.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If `step_size` is not a positive integer, or `gamma` is negative.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> schedule = optim.StepLR(optimizer, step_size=2, gamma=0.5)
    >>> for epoch in range(5):
    ...     schedule.step()
    >>> optimizer.lr
    0.25
    """

    _hyperparameter_names = ("step_size", "gamma")

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = (
            validate_count("step_size", step_size),
            validate_nonnegative("gamma", gamma),
        )
        super().__init__(optimizer, last_epoch)

    def next_lr(self, lr: Scalar, count: Scalar) -> Scalar:
        """Multiply `lr` by `gamma` if `count` is a multiple of `step_size`.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.

        Returns:
            The new learning rate.
        """
        return p.where(count % self.step_size == 0, lr * self.gamma, lr)


class ExponentialLR(StepLR):
    """Multiplies the learning rate by `gamma` at every step.

    Args:
        optimizer: The optimiser whose rates are updated.
        gamma: The factor.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If `gamma` is negative.
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(BuiltInSchedule):
    """Multiplies the learning rate by `gamma` at each of `milestones`.

    Args:
        optimizer: The optimiser whose rates are updated.
        milestones: The step counts. One that is listed twice applies twice.
        gamma: The factor.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If a milestone is not a non-negative integer, or `gamma` is negative.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> schedule = optim.MultiStepLR(optimizer, milestones=[1, 30], gamma=0.5)
    >>> schedule.step()
    >>> optimizer.lr
    0.5
    """

    _hyperparameter_names = ("milestones", "gamma")

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = validate_milestones(milestones)
        self.gamma = validate_nonnegative("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_initial_lr(self, lr: float) -> float:
        """Apply a milestone of 0.

        Args:
            lr: The group's rate when the schedule begins.

        Returns:
            The rate until the first `step()`.
        """
        return self.next_lr(lr, 0.0)

    def next_lr(self, lr: Scalar, count: Scalar) -> Scalar:
        """Multiply `lr` by `gamma` if `count` is a milestone.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.

        Returns:
            The new learning rate.
        """
        for milestone in self.milestones:
            lr = p.where(count == milestone, lr * self.gamma, lr)
        return lr


class ConstantLR(BuiltInSchedule):
    """Scales the learning rate by `factor` for the first `total_iters` steps.

    Args:
        optimizer: The optimiser whose rates are updated.
        factor: The factor, in (0, 1].
        total_iters: The number of steps after which the rate is restored.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If `factor` is out of range, or `total_iters` is not a positive integer.
    """

    _hyperparameter_names = ("factor", "total_iters")

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor = _validate_invertible_factor("factor", factor)
        self.total_iters = validate_count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def get_initial_lr(self, lr: float) -> float:
        """Multiply `lr` by `factor`.

        Args:
            lr: The group's rate when the schedule begins.

        Returns:
            The rate until the first `step()`.
        """
        return lr * self.factor

    def next_lr(self, lr: Scalar, count: Scalar) -> Scalar:
        """Divide `lr` by `factor` if `count` is `total_iters`.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.

        Returns:
            The new learning rate.
        """
        return p.where(count == self.total_iters, lr / self.factor, lr)


class LinearLR(BuiltInSchedule):
    """Scales the learning rate by a factor that changes linearly, as for a warm-up.

    Args:
        optimizer: The optimiser whose rates are updated.
        start_factor: The factor before the first step, in (0, 1].
        end_factor: The factor from step `total_iters` on, in [0, 1].
        total_iters: The number of steps over which the factor changes.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If a factor is out of range, or `total_iters` is not a positive integer.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> schedule = optim.LinearLR(optimizer, start_factor=0.25, total_iters=3)
    >>> schedule.step()
    >>> optimizer.lr
    0.5
    """

    _hyperparameter_names = ("start_factor", "end_factor", "total_iters")

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = _validate_invertible_factor("start_factor", start_factor)
        self.end_factor = validate_fraction("end_factor", end_factor)
        self.total_iters = validate_count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def get_initial_lr(self, lr: float) -> float:
        """Multiply `lr` by `start_factor`.

        Args:
            lr: The group's rate when the schedule begins.

        Returns:
            The rate until the first `step()`.
        """
        return lr * self.start_factor

    def next_lr(self, lr: Scalar, count: Scalar) -> Scalar:
        """Replace the previous step's factor in `lr` by this step's.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.

        Returns:
            The new learning rate.
        """
        step = p.minimum(count, float(self.total_iters))
        ratio = self._compute_scaled_factor(step) / self._compute_scaled_factor(step - 1.0)
        return p.where(count <= self.total_iters, lr * ratio, lr)

    def _compute_scaled_factor(self, count: Scalar) -> Scalar:
        """Return `total_iters` times the factor, in a form that rounding cannot make negative."""
        return self.start_factor * (self.total_iters - count) + self.end_factor * count


def _validate_invertible_factor(name: str, value: float) -> float:
    if not validate_fraction(name, value):
        raise ValueError(f"{name} must be above 0, or the rate would stay 0. Use 1e-8 instead.")
    return float(value)


class CosineAnnealingLR(BuiltInSchedule):
    """Lowers the learning rate along half a cosine period. After `T_max` steps it rises again.

    Args:
        optimizer: The optimiser whose rates are updated.
        T_max: The number of steps to the minimum.
        eta_min: The minimum learning rate.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        ValueError: If `T_max` is not a positive integer, or `eta_min` is negative.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> schedule = optim.CosineAnnealingLR(optimizer, T_max=2)
    >>> schedule.step()
    >>> round(optimizer.lr, 6)
    0.5
    """

    _hyperparameter_names = ("T_max", "eta_min", "base_lr")

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = (
            validate_count("T_max", T_max),
            validate_nonnegative("eta_min", eta_min),
        )
        base_rates = get_base_rates(optimizer)
        self.base_lr = base_rates if len(base_rates) > 1 else base_rates[0]
        super().__init__(optimizer, last_epoch)

    def next_lr(self, lr: Scalar, count: Scalar, group_index: int = 0) -> Scalar:
        """Advance `lr` by one step along the cosine.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.
            group_index: The index of the parameter group.

        Returns:
            The new learning rate.
        """
        previous_factor = self._compute_cosine_factor(count - 1.0)
        factor = self._compute_cosine_factor(count)
        # Scaling the current rate preserves a manual change, but cannot leave the minimum.
        is_at_minimum = previous_factor == 0
        divisor = p.where(is_at_minimum, 1.0, previous_factor)
        scaled = self.eta_min + (lr - self.eta_min) * factor / divisor
        base_lr = self.base_lr[group_index] if isinstance(self.base_lr, tuple) else self.base_lr
        return p.where(is_at_minimum, lr + (base_lr - self.eta_min) * factor, scaled)

    def _compute_cosine_factor(self, count: Scalar) -> Scalar:
        """Return (1 + cos(pi count / T_max)) / 2, in a form that is exactly 0 at each minimum."""
        steps_to_minimum = self.T_max - count % (2 * self.T_max)
        sine = p.sin(steps_to_minimum * (math.pi / 2 / self.T_max))
        return sine * sine

    def _compute_options(self, count: Scalar) -> list[Options]:
        if not isinstance(self.base_lr, tuple):
            check_group_count(self, [self.base_lr])
            return super()._compute_options(count)
        check_group_count(self, self.base_lr)
        rates = enumerate(get_rates(self.optimizer))
        return [{"lr": self.next_lr(lr, count, index)} for index, lr in rates]
