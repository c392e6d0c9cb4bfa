"""`LambdaLR`. Its function is ordinary Python, with branches and `math`, so it is never traced."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape.storage import read
from tinygrad_ml.engine.tracing.value_barrier import call_without_values
from tinygrad_ml.engine.transforms.custom import primitive
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.param_groups import Options
from tinygrad_ml.optim.parameters import Scalar, make_state
from tinygrad_ml.optim.schedule import (
    MAX_PREFETCH_COUNT,
    BuiltInSchedule,
    broadcast_to_groups,
    check_group_count,
    get_base_rates,
)
from tinygrad_ml.optim.state import StateEntry

type FactorFunction = Callable[[int], float]


class LambdaLR(BuiltInSchedule):
    """Sets the learning rate to the initial one times `lr_lambda(step_count)`.

    `fit` evaluates the function ahead of its compiled loop, and `jit` calls it from compiled code.
    A checkpoint holds the attributes of a callable object, but nothing of a function.

    Args:
        optimizer: The optimiser whose rates are updated.
        lr_lambda: A function from the step count, an int from 0, to a factor; or a list with one
            for each parameter group.
        last_epoch: Must be -1. To resume, use `load_state_dict` or a checkpoint.

    Raises:
        TypeError: If `lr_lambda` is not callable, or returns no number.
        ValueError: If the list has the wrong length, or a factor is negative or not finite.

    >>> from tinygrad_ml import Value, optim
    >>> optimizer = optim.SGD([Value(0.0)], lr=2.0)
    >>> schedule = optim.LambdaLR(optimizer, lambda step: min(1, step / 4))
    >>> schedule.step()
    >>> optimizer.lr
    0.5
    """

    _hyperparameter_names = ("base_lrs",)
    _unsaved_attributes = ("lr_lambdas", "_factor_table", "_table_start", "_is_prefetched")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: FactorFunction | Sequence[FactorFunction],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = broadcast_to_groups("lr_lambda", lr_lambda, optimizer)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"lr_lambda must be a function of the step count, but is {lr_lambda!r}")
        self.base_lrs = get_base_rates(optimizer)
        self._factor_table = make_state(np.zeros((MAX_PREFETCH_COUNT, len(self.base_lrs))))
        self._table_start, self._is_prefetched = make_state(0.0), False
        super().__init__(optimizer, last_epoch)

    def _compute_initial_options(self, rates: Sequence[float]) -> list[Options]:
        return self._compute_options(0.0)

    def _compute_options(self, count: Scalar) -> list[Options]:
        check_group_count(self, self.base_lrs)
        factors: Any
        if not isinstance(count, Tracked):
            factors = _compute_factors(self.lr_lambdas, count)
        elif self._is_prefetched:
            row_index = p.cast(count - read(self._table_start, "_data"), np.dtype(np.int64))
            factors = read(self._factor_table, "_data")[row_index]
        else:
            forward, shape = partial(_compute_factors, self.lr_lambdas), (len(self.base_lrs),)
            factors = get_data(
                primitive(forward, None, shape=lambda _: shape, name="lr_lambda")(count)
            )
        return [{"lr": base_lr * factors[index]} for index, base_lr in enumerate(self.base_lrs)]

    def _prefetch(self, counts: range | None) -> None:
        if counts is None:
            self._is_prefetched = False
            return
        message = "lr_lambda uses a Value at some steps, which fit cannot compile: pass jit=False"
        try:
            table = call_without_values(_compute_table, message, self.lr_lambdas, counts)
        except RuntimeError as error:
            if self._is_prefetched or error.args != (message,):
                raise
            return  # the step calls back instead, or is not compiled
        self._factor_table.data, self._table_start.data = table, counts.start
        self._is_prefetched = True

    def _list_entries(self) -> Iterator[tuple[str, StateEntry]]:
        yield from super()._list_entries()
        for index, function in enumerate(self.lr_lambdas):
            # Loading must not overwrite the variables of a script, which a closure shares.
            if not isinstance(function, FunctionType | MethodType | partial):
                yield f"lr_lambdas.{index}", StateEntry(function, None, is_direct=False)


def _compute_factors(functions: list[FactorFunction], count: Any) -> np.ndarray:
    return np.array([_call_function(function, int(count)) for function in functions])


def _compute_table(functions: list[FactorFunction], counts: range) -> np.ndarray:
    table = np.full((MAX_PREFETCH_COUNT, len(functions)), np.nan)  # NaN raises, should it be read
    table[: len(counts)] = [[_call_function(each, count) for each in functions] for count in counts]
    return table


def _call_function(function: FactorFunction, count: int) -> float:
    factor = function(count)
    if not hasattr(factor, "__float__"):
        raise TypeError(f"lr_lambda({count}) must return a number, but returned {factor!r:.60}")
    return float(factor)
