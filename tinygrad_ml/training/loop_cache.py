"""Caches compiled loops between calls of `fit`, so that a later call traces nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.budget import BudgetedCache
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.pickling import StablePickle
from tinygrad_ml.training.loop import Loop


class LoopCache(StablePickle):
    """For each shape of rows, the most recent loop under each name; and the step counter."""

    def __init__(self) -> None:
        self._loops = BudgetedCache()
        self.step_counter = Value(0.0, requires_grad=False)

    def select_row_shapes(
        self, arrays: Sequence[np.ndarray], batch_size: int, step_count: int | None
    ) -> bool:
        """Switch to the loops for `arrays`, or return False if compiling them would not pay.

        `step_count` is the number of coming steps, or None if they must be compiled.
        """
        shapes = tuple(array.shape[1:] for array in arrays)
        input_size = batch_size * sum(map(math.prod, shapes))
        return self._loops.select_signature(shapes, input_size, step_count)

    def get_or_build(self, name: str, key: object, build_loop: Callable[[], Loop]) -> Loop:
        """Return the cached loop if it is compiled and has an equal `key`, or else a new one."""
        cached_key, loop = self._loops.entries.get(name, (None, None))
        if loop is None or not loop.compiled or cached_key != key:
            loop = build_loop()
            if name == "training":
                loop.report_costs(self._loops.budget)
            self._loops.entries[name] = key, loop
        return loop

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopCache, ()  # a pickle or a copy of the optimiser starts with an empty cache


def get_loop_cache(optimizer: Optimizer) -> LoopCache:
    """Return the cache of `optimizer`. It is an attribute, so it is freed with the optimiser."""
    return vars(optimizer).setdefault("_loop_cache", LoopCache())
