"""The base class of learning-rate schedules.

The step count is a Value that no branch depends on, so schedules work inside compiled functions.
"""

from collections.abc import Sequence
from typing import Any

from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.param_groups import Options
from tinygrad_ml.optim.parameters import Scalar, make_state
from tinygrad_ml.optim.state import Stateful
from tinygrad_ml.pickling import StablePickle

MAX_PREFETCH_COUNT = 4096  # steps


class Schedule(Stateful, StablePickle):
    """The base class of learning-rate schedules. A subclass defines `next_lr`.

    Call `step()` after each epoch or batch, or pass the schedule to `fit` in `callbacks=`. It
    applies to each parameter group. Its state is saved with its optimiser's.

    Args:
        optimizer: The optimiser whose rates are updated.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        TypeError: If `optimizer` is not an `Optimizer`.
        ValueError: If `last_epoch` is not -1.
    """

    _target_attribute = "optimizer"
    _sets_initial_lr = True

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        base_rates = get_base_rates(optimizer)
        if last_epoch != -1:
            raise ValueError(
                f"last_epoch must be -1, but is {last_epoch!r}. To resume a schedule, create it "
                "and then call optimizer.load_state_dict(state) or tg.load(path, model, optimizer)."
            )
        self.optimizer = optimizer
        self.count = make_state(0.0)
        set_options(optimizer, self._compute_initial_options(get_rates(optimizer)))
        if self._sets_initial_lr:
            for group, base_rate in zip(optimizer.param_groups, base_rates, strict=True):
                group["initial_lr"] = base_rate
        optimizer.schedules.append(self)

    def get_initial_lr(self, lr: float) -> float:
        """Compute the rate to use until the first `step()`. A warm-up overrides this.

        `Schedule.__init__` calls it, so set the attributes that it reads before that call.

        Args:
            lr: The group's rate when the schedule is created.

        Returns:
            The initial learning rate. By default `lr`.
        """
        return lr

    def next_lr(self, lr: Scalar, count: Scalar) -> Scalar:
        """Compute the learning rate after a step. A subclass overrides this.

        Args:
            lr: The current learning rate.
            count: The number of this step, from 1. In compiled code both are tracers.

        Returns:
            The new learning rate.

        Raises:
            NotImplementedError: If the subclass does not override it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define next_lr(self, lr, count)")

    def step(self) -> None:
        """Increment the step count and update the rate of each parameter group."""
        count = self.count.data + 1.0
        set_options(self.optimizer, self._compute_options(count))
        self._store_count(count)

    def __call__(self, history: Any = None) -> None:
        self.step()

    def get_last_lr(self) -> list[float]:
        """Return the current learning rates.

        Returns:
            The rate of each parameter group.
        """
        return get_rates(self.optimizer)

    def _compute_initial_options(self, rates: Sequence[float]) -> list[Options]:
        """Return each group's options before the first step, given its rate."""
        return [{"lr": self.get_initial_lr(lr)} for lr in rates]

    def _compute_options(self, count: Scalar) -> list[Options]:
        """Return each group's options after step `count`."""
        return [{"lr": self.next_lr(lr, count)} for lr in get_rates(self.optimizer)]

    def _store_count(self, count: Scalar) -> None:
        self.count.data = count

    def _prefetch(self, counts: range | None) -> None:
        """Run now any Python code that the steps `counts` need. None discards the results."""


class BuiltInSchedule(Schedule):
    """A schedule that has a counterpart in PyTorch."""

    @property
    def last_epoch(self) -> int:
        """The number of steps so far."""
        return int(self.count.data)


def validate_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer, but is a {type(optimizer).__name__}")


def get_rates(optimizer: Optimizer) -> list[Scalar]:
    """Return each group's rate. That of a single group is `lr`, which a subclass may override."""
    if len(optimizer._group_options) == 1:
        return [optimizer.lr]
    return [group["lr"] for group in optimizer.param_groups]


def get_base_rates(optimizer: Optimizer) -> tuple[float, ...]:
    """Return each group's rate from before the first schedule."""
    validate_optimizer(optimizer)
    pairs = zip(optimizer.param_groups, get_rates(optimizer), strict=True)
    return tuple([float(group.get("initial_lr", lr)) for group, lr in pairs])


def set_options(optimizer: Optimizer, updates: list[Options]) -> None:
    """Apply one dict of `updates` to each group. If a rate is invalid, change no group."""
    if len(updates) > 1:
        for update in updates:
            validate_nonnegative("lr", update["lr"])
    for group_index, update in enumerate(updates):
        for key, value in update.items():
            if key == "lr" and len(updates) == 1:
                optimizer.lr = value
            else:
                optimizer._set_option(group_index, key, value, as_runtime_input=True)


def broadcast_to_groups(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """Return the argument `name`, which is one value or one for each group, as a list."""
    validate_optimizer(optimizer)
    group_count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple) and not getattr(value, "shape", ()):
        return [value] * group_count
    if len(value) != group_count:
        raise ValueError(
            f"{name} has {len(value)} entries, but the optimizer has {group_count} parameter groups"
        )
    return list(value)


def validate_group_numbers(name: str, value: Any, optimizer: Optimizer) -> tuple[float, ...]:
    """Like `broadcast_to_groups`, for non-negative numbers."""
    entries = broadcast_to_groups(name, value, optimizer)
    return tuple([validate_nonnegative(name, entry) for entry in entries])


def check_group_count(schedule: Schedule, per_group: Sequence[Any]) -> None:
    """Raise ValueError if a group was added after `schedule` stored its `per_group` settings."""
    if len(per_group) != len(schedule.optimizer._group_options):
        raise ValueError(
            f"this {type(schedule).__name__} has settings for {len(per_group)} parameter groups, "
            f"but the optimizer has {len(schedule.optimizer.param_groups)}. Create the schedule "
            "after add_param_group."
        )
