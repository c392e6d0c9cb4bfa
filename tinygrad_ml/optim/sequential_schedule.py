"""`SequentialLR`. Compiled code evaluates every phase, and selects the one that is active."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.utils.trees import map_leaves
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.param_groups import Options
from tinygrad_ml.optim.parameters import Scalar
from tinygrad_ml.optim.schedule import BuiltInSchedule, Schedule, check_group_count, get_base_rates
from tinygrad_ml.optim.state import find_entries
from tinygrad_ml.optim.validators import validate_milestones
lazy from tinygrad_ml.engine.tracing.errors import make_compile_error


class SequentialLR(BuiltInSchedule):
    """Runs `schedulers` one after another. Each starts from the optimiser's initial rate.

    They are stepped and saved through this schedule, so pass only this one to `fit`.

    Args:
        optimizer: The optimiser whose rates are updated.
        schedulers: Schedules of `optimizer`, other than `ReduceLROnPlateau`.
        milestones: The step count at which each schedule but the first begins, in ascending order.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        TypeError: If one of `schedulers` is no `Schedule`, or defines its own `step`.
        ValueError: If one belongs to another optimiser, or `milestones` does not fit them.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=1.0)
    >>> warm_up = optim.LinearLR(optimizer, start_factor=0.5, total_iters=2)
    >>> decay = optim.ExponentialLR(optimizer, gamma=0.1)
    >>> schedule = optim.SequentialLR(optimizer, [warm_up, decay], milestones=[2])
    >>> for _ in range(3):
    ...     schedule.step()
    ...     print(optimizer.lr)
    0.75
    1.0
    0.1
    """

    _hyperparameter_names = ("schedulers", "milestones")
    _unsaved_attributes = ("_stateful_class_names",)

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Iterable[Schedule],
        milestones: Iterable[int],
        last_epoch: int = -1,
    ) -> None:
        self.base_lrs = get_base_rates(optimizer)
        self.schedulers, self.milestones = list(schedulers), validate_milestones(milestones)
        for index, schedule in enumerate(self.schedulers):
            if not isinstance(schedule, Schedule) or type(schedule).step is not Schedule.step:
                raise TypeError(
                    f"schedulers[{index}] is a {type(schedule).__name__}, but must be a Schedule "
                    "whose rate follows from the step count, through next_lr"
                )
            if schedule.optimizer is not optimizer:
                raise ValueError(f"schedulers[{index}] belongs to another optimizer")
        if len(self.milestones) != len(self.schedulers) - 1:
            raise ValueError(
                f"there must be one milestone fewer than schedulers, but there are "
                f"{len(self.milestones)} and {len(self.schedulers)}"
            )
        if list(self.milestones) != sorted(self.milestones):
            raise ValueError(f"milestones must be in ascending order, but are {self.milestones}")
        if len(set(map(id, self.schedulers))) < len(self.schedulers):
            raise ValueError("schedulers lists a schedule twice: create one for each phase")
        self._stateful_class_names = [
            type(x).__name__ for x in self.schedulers if _has_own_values(x)
        ]
        super().__init__(optimizer, last_epoch)
        optimizer.schedules[:] = [x for x in optimizer.schedules if x not in self.schedulers]

    def _list_phases(self) -> list[tuple[Schedule, int, float]]:
        """Return each schedule that runs, with its first step count and its own last count."""
        bounds = zip(
            self.schedulers, (0, *self.milestones), (*self.milestones, math.inf), strict=True
        )
        return [
            (schedule, start, stop - start - 1.0)
            for schedule, start, stop in bounds
            if start < stop
        ]

    def _compute_initial_options(self, rates: Sequence[float]) -> list[Options]:
        return self._list_phases()[0][0]._compute_initial_options(self.base_lrs)

    def _compute_options(self, count: Scalar) -> list[Options]:
        check_group_count(self, self.base_lrs)
        phases = self._list_phases()
        is_traced = isinstance(count, Tracked)
        if not is_traced:
            schedule, start, _ = [phase for phase in phases if phase[1] <= count][-1]
            if count == start:
                return schedule._compute_initial_options(self.base_lrs)
            return schedule._compute_options(count - start)

        if self._stateful_class_names:
            raise make_compile_error(
                f"SequentialLR would change the Values of {self._stateful_class_names[0]} outside "
                "its phase. Compute its rate from lr and count alone."
            )
        updates: list[Options] = [{} for _ in self.base_lrs]
        for schedule, start, last_count in phases:
            if start:
                self._select(
                    updates, count == start, schedule._compute_initial_options(self.base_lrs)
                )
            if last_count:
                own_count = _clip(count - start, 1.0, last_count)
                self._select(
                    updates, count - start == own_count, schedule._compute_options(own_count)
                )
        return updates

    def _select(self, updates: list[Options], is_active: Scalar, candidates: list[Options]) -> None:
        """Put `candidates` into `updates` where `is_active`."""

        def select_number(new: Any, old: Any) -> Any:
            return old if new is old else p.where(is_active, new, old)

        for group, update, candidate in zip(
            self.optimizer.param_groups, updates, candidates, strict=True
        ):
            for key, value in candidate.items():
                update[key] = map_leaves(select_number, value, update.get(key, group[key]))

    def _store_count(self, count: Scalar) -> None:
        super()._store_count(count)
        for schedule, start, last_count in self._list_phases():
            schedule._store_count(_clip(count - start, 0.0, last_count))

    def _prefetch(self, counts: range | None) -> None:
        for schedule, start, last_count in self._list_phases():
            if counts and last_count:
                first, last = (int(_clip(counts[i] - start, 1.0, last_count)) for i in (0, -1))
                schedule._prefetch(range(first, last + 1))
            else:
                schedule._prefetch(None)


def _clip(count: Scalar, low: float, high: float) -> Scalar:
    return p.minimum(p.maximum(count, low), high)


def _has_own_values(schedule: Schedule) -> bool:
    entries = find_entries(schedule, require_names=False).items()
    return any(
        isinstance(e.member, Value) and name.split(".")[-1] != "count" for name, e in entries
    )
