"""Detects that a script resumes a run with other optimiser or schedule settings.

Resuming takes the optimiser from the file, so it would overwrite a changed setting. Schedules and
callbacks change the stored learning rate, so the file also records the initial settings.
"""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.generators import is_generator
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.scaling_schedules import CosineAnnealingLR, ExponentialLR, StepLR
from tinygrad_ml.optim.schedule import Schedule
from tinygrad_ml.optim.state import find_entries
from tinygrad_ml.optim.text import is_text
from tinygrad_ml.training.files import PathLike, Tensors

_MAX_PRINTED_SIZE = 4
_RESTART_ADVICE = (
    "To train with the new value, call tg.load(path, model) and give fit a new checkpoint path."
)
# The optimiser last trained under each path. It holds running values, not initial ones.
_used_optimizers: WeakValueDictionary[str, Optimizer] = WeakValueDictionary()


class OptimizerSettings:
    """The settings of an optimiser and its schedules at the call of `fit`, as text."""

    def __init__(
        self, path: PathLike, optimizer: Optimizer, callbacks: Sequence[Callable[..., Any]]
    ) -> None:
        self._optimizer, self._callbacks = optimizer, callbacks
        self._path = os.path.realpath(path)
        self._is_used = _used_optimizers.get(self._path) is optimizer
        self._entries = {
            name: entry
            for name, entry in find_entries(optimizer).items()
            if not (_is_moment(name, entry.member) or is_generator(entry.member))
            and not name.endswith(".base_lr")  # derived from the initial lr, which is compared
        }
        self._current = {
            name: self._format(name, entry.read()) for name, entry in self._entries.items()
        }
        self.initial = self._current

    def mark_used(self) -> None:
        """Record that the optimiser has been restored or is about to be trained."""
        _used_optimizers[self._path] = self._optimizer

    def validate_unchanged(self, initial: dict[str, str] | None, stored: Tensors) -> None:
        """Raise ValueError if resuming would overwrite a setting that the caller has changed.

        Args:
            initial: The settings with which the run began. A version 1 file has none.
            stored: The optimiser's state in the file.
        """
        if initial is None:
            return self._validate_version_1(stored)
        is_ahead = any(
            schedule.count.data > stored.get(f"schedules.{index}.count", math.inf)
            for index, schedule in enumerate(self._optimizer.schedules)
            if isinstance(schedule, Schedule)
        )
        for name, current in self._current.items():
            if name not in stored or current == (latest := self._format(name, stored[name])):
                continue
            if name not in initial and name.startswith("param_groups."):
                continue  # a callback added the group during the run
            first = initial.get(name, latest)
            is_constant = first == latest
            member = self._entries[name].member
            is_scalar = stored[name].size <= _MAX_PRINTED_SIZE or is_text(member)
            if self._is_used:  # its counters may be ahead of the file after an interruption
                is_running = is_ahead and _is_scheduled(name, member)
                if not is_running and (is_constant or name.split(".")[-1] == "lr"):
                    raise _make_setting_error(name, latest, current)
            elif current != first and (is_constant or is_scalar):
                raise _make_setting_error(name, first, current)
        self.initial = initial

    def _format(self, name: str, array: np.ndarray) -> str:
        if is_text(self._entries[name].member):
            return repr(array.tobytes().decode(errors="backslashreplace"))
        return _format_array(array)

    def _validate_version_1(self, stored: Tensors) -> None:
        optimizer = self._optimizer
        names = [*(optimizer._default_options.keys() - {"lr"}), *optimizer._hyperparameter_names]
        for index, schedule in enumerate(optimizer.schedules):
            names += [f"schedules.{index}.{setting}" for setting in schedule._hyperparameter_names]
        if not math.isclose(stored["lr"], self._replay_schedules(stored)):
            names.append("lr")
        for name in names:
            if name not in self._current or name not in stored:
                continue
            if (latest := self._format(name, stored[name])) == (current := self._current[name]):
                continue
            if all(map(_is_built_in_schedule, [*self._callbacks, *optimizer.schedules])):
                raise _make_setting_error(name, latest, current)
            warnings.warn(
                f"resuming with the checkpoint's {name} = {latest}, not with {current}: a version "
                f"1 file does not say whether a callback changed it. {_RESTART_ADVICE}",
                skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)) + os.sep,),
            )

    def _replay_schedules(self, stored: Tensors) -> float:
        """Return the rate that the built-in schedules reach from `optimizer.lr`."""
        schedules: list[tuple[Any, int]] = [
            (schedule, int(stored[f"schedules.{index}.count"]))
            for index, schedule in enumerate(self._optimizer.schedules)
            if _is_built_in_schedule(schedule)
        ]
        lr = self._optimizer.lr
        for step in range(1, max((count for _, count in schedules), default=0) + 1):
            for schedule, count in schedules:
                lr = float(schedule.next_lr(lr, float(step))) if step <= count else lr
        return lr


def _is_moment(name: str, member: Any) -> bool:
    """Return whether `member` is state that belongs to a parameter, and so is no setting."""
    return isinstance(member, Value) and (bool(member.shape) or name.split(".")[-1].isdecimal())


def _is_scheduled(name: str, member: Any) -> bool:
    """Return whether a schedule's step may change the entry."""
    return isinstance(member, Value) or name.split(".")[-1] in ("momentum", "betas")


def _is_built_in_schedule(candidate: Any) -> bool:
    return type(candidate) in (StepLR, ExponentialLR, CosineAnnealingLR)


def _format_array(array: np.ndarray) -> str:
    array = np.asarray(array, np.float64, order="C")  # 1 and 1.0 are one setting
    if array.size <= _MAX_PRINTED_SIZE:
        return repr(array.tolist())
    return f"an array with CRC-32 {zlib.crc32(array.data):08x}"


def _make_setting_error(name: str, stored: str, current: str) -> ValueError:
    return ValueError(
        f"it is a checkpoint of a run whose optimizer has {name} = {stored}, but this one has "
        f"{name} = {current}. To resume the run, restore the setting. {_RESTART_ADVICE}"
    )
