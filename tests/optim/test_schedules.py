"""Schedules against their closed forms, and the newer update rules against their definitions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tests.training.common import parametrize_jit
from tinygrad_ml import Value, optim
from tinygrad_ml.engine.tracing.errors import CompileError
from tinygrad_ml.optim.lr_scheduler import LambdaLR, SequentialLR


def make_optimizer():
    return optim.SGD([{"params": Value(0.0)}, {"params": [], "lr": 4.0}], lr=1.0)


def make_sequence(optimizer):
    inner = [LambdaLR(optimizer, lambda step: [0.3, 0.2][step]), optim.StepLR(optimizer, 1, 0.5)]
    phases = [optim.LinearLR(optimizer, 0.5, total_iters=2), SequentialLR(optimizer, inner, [2])]
    return SequentialLR(optimizer, phases, [2])


# name: (function that builds the schedule, the factors of the initial rate from step 0)
SCHEDULES = {
    "multi_step": (lambda o: optim.MultiStepLR(o, [3.0, 0, 3], 0.5), [0.5] * 3 + [0.125] * 2),
    "constant": (lambda o: optim.ConstantLR(o, 0.25, 2), [0.25, 0.25, 1, 1]),
    "linear": (lambda o: optim.LinearLR(o, 0.9, 0.0, 3), [0.9, 0.6, 0.3, 0, 0]),
    "cosine": (lambda o: optim.CosineAnnealingLR(o, 2), [1, 0.5, 0, 0.5, 1]),
    "lambda": (lambda o: LambdaLR(o, lambda n: math.sqrt(n) if n < 2 else 3), [0, 1, 3, 3]),
    "sequential": (make_sequence, [0.5, 0.75, 0.3, 0.2, 1, 0.5, 0.25]),
    "one_cycle": (
        lambda o: optim.OneCycleLR(o, [1, 4], 6, pct_start=0.5, div_factor=5, final_div_factor=1),
        [0.2, 0.6, 1, 0.8, 0.4, 0.2, 0.4],
    ),
    "three_phase": (
        lambda o: optim.OneCycleLR(
            o, [1, 4], 6, None, None, 1 / 3, "linear", div_factor=2, three_phase=True
        ),
        [0.5, 1, 0.5, 0.33335, 0.1667, 0.00005, 0],
    ),
}


@parametrize_jit
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_group_follows_the_closed_form(name, jit):
    build, factors = SCHEDULES[name]
    schedule = build(make_optimizer())
    step, rates = tg.jit(schedule.step) if jit else schedule.step, [schedule.get_last_lr()]
    for _ in factors[1:]:
        step()
        rates.append(schedule.get_last_lr())
    assert_allclose(rates, np.outer(factors, [1, 4]), atol=1e-12)
    assert schedule.last_epoch == len(factors) - 1 and schedule.optimizer.schedules == [schedule]


@parametrize_jit
def test_one_cycle_lowers_the_momentum_at_the_peak_and_then_ends(jit):
    optimizer = make_optimizer()
    schedule = optim.OneCycleLR(optimizer, 1.0, 4, pct_start=0.5)
    step, momentums = tg.jit(schedule.step) if jit else schedule.step, []
    for _ in range(4):
        momentums.append(optimizer.momentum)
        step()
    assert_allclose(momentums, [0.95, 0.85, 0.9, 0.95])
    with pytest.raises(ValueError, match="total_steps=4, but this is step 5"):
        step()


@parametrize_jit
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_plateau_counts_patience_and_cooldown(mode, sign, jit):
    optimizer = make_optimizer()
    schedule = optim.ReduceLROnPlateau(optimizer, mode, 0.5, 1, 0.5, "abs", 1, min_lr=[0.4, 0])
    step, rates = tg.jit(schedule.step) if jit else schedule.step, []
    for loss in [5.0, 4.0, 3.8, math.nan, 9.0, 9.0, 9.0, 1.0]:
        step(sign * loss)
        rates.append(schedule.get_last_lr())
    assert rates == [[1, 4]] * 3 + [[0.5, 2]] * 3 + [[0.4, 1]] * 2
    assert (schedule.best, schedule.num_bad_epochs) == (sign, 0)


def test_lambda_state_has_attributes_of_an_object_but_no_closure():
    class Constant:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, step):
            return self.factor

    def build(factor):
        return LambdaLR(make_optimizer(), [Constant(factor), lambda step: factor])

    schedule = build(1.0)
    schedule.load_state_dict(build(2.0).state_dict())
    schedule.step()
    assert schedule.get_last_lr() == [2, 4]


def test_compiled_sequence_rejects_a_phase_with_state():
    class Halving(optim.Schedule):
        def __init__(self, optimizer):
            self.factor = Value(1.0, requires_grad=False)
            super().__init__(optimizer)

        def next_lr(self, lr, count):
            self.factor.data /= 2
            return self.factor.data

    optimizer = optim.SGD([Value(0.0)])
    schedule = SequentialLR(optimizer, [optim.ConstantLR(optimizer), Halving(optimizer)], [2])
    with pytest.raises(CompileError, match="Values of Halving"):
        tg.jit(schedule.step)()
    for _ in range(3):
        schedule.step()
    assert optimizer.lr == 0.5


@pytest.mark.parametrize("name", ["cosine", "lambda", "sequential", "one_cycle"])
def test_group_added_after_the_schedule_raises(name):
    schedule = SCHEDULES[name][0](make_optimizer())
    schedule.optimizer.add_param_group({"params": []})
    with pytest.raises(ValueError, match="after add_param_group"):
        schedule.step()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda o: optim.StepLR(o, 1, last_epoch=3), "load_state_dict"),
        (lambda o: optim.MultiStepLR(o, [2.5]), "each milestone"),
        (lambda o: optim.LinearLR(o, 0), "start_factor must be above 0"),
        (lambda o: LambdaLR(o, [abs]), "1 entries, but the optimizer has 2"),
        (lambda o: LambdaLR(o, 0.5), "must be a function"),
        (lambda o: LambdaLR(o, lambda step: None), "must return a number"),
        (lambda o: LambdaLR(o, [abs, lambda step: -1]), "lr must be at least 0"),
        (lambda o: SequentialLR(o, [optim.ReduceLROnPlateau(o)], []), "is a ReduceLROnPlateau"),
        (lambda o: SequentialLR(o, [optim.StepLR(make_optimizer(), 1)], []), "another optimizer"),
        (lambda o: SequentialLR(o, [optim.StepLR(o, 1)], [1]), "one milestone fewer"),
        (lambda o: optim.OneCycleLR(o, 0.1, epochs=2), "needs total_steps"),
        (lambda o: optim.OneCycleLR(optim.Adagrad(o.params), 0.1, 9), "cycle_momentum=False"),
        (lambda o: optim.ReduceLROnPlateau(o, factor=1), "below 1"),
        (lambda o: optim.ReduceLROnPlateau(o).step([1, 2]), "one number"),
        (lambda o: optim.lr_scheduler.CyclicLR, "optim.LambdaLR"),
    ],
)
def test_invalid_argument_raises_and_keeps_the_rates(invalid_call, message):
    optimizer = make_optimizer()
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        invalid_call(optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [1, 4]
