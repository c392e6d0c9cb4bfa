"""Runs an optimiser's step as native code, once an eager training loop has taken enough steps.

An update rule uses only correctly rounded operations, so both paths give the same bits.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.tape.float_conversions import check_gradient_read
from tinygrad_ml.optim.optimizer import Optimizer
lazy from tinygrad_ml.compiler.frontend import hot_calls

# Estimates in microseconds: the time to compile a step, and what a compiled step saves.
_COMPILE_COST, _COMPILE_COST_PER_PARAM, _COMPILE_COST_PER_SHAPE = 60_000, 2_000, 8_000
_SAVING, _SAVING_PER_PARAM, _SAVING_PER_ELEMENT = 30, 2, 0.004
_MIN_STEP_COUNT = 20


def update_rule[T: Optimizer](step: Callable[[T], None]) -> Callable[[T], None]:
    """Decorate the `step` of a built-in elementwise optimiser, and silence its float warnings."""
    step = np.errstate(all="ignore")(step)

    @wraps(step)
    def run_step(self: T) -> None:
        if mode.trace is not None:
            step(self)
            return
        for param in self.params:
            if param._metadata is not None and param.requires_grad:
                check_gradient_read(param)  # compiled code reads gradients without this check
        if hot_calls.run_compiled(step, self) is hot_calls.NOT_COMPILED:
            step(self)
            hot_calls.record_eager_call(step, self, (), None, _compute_break_even_step_count)

    return run_step


def _compute_break_even_step_count(optimizer: Optimizer) -> int:
    params = optimizer.params
    cost = _COMPILE_COST + _COMPILE_COST_PER_PARAM * len(params)
    cost += _COMPILE_COST_PER_SHAPE * len({param.shape for param in params})
    saving = _SAVING + sum([_SAVING_PER_PARAM + _SAVING_PER_ELEMENT * p.size for p in params])
    return max(_MIN_STEP_COUNT, int(cost / saving))
