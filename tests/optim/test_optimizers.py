"""State, hyperparameters and invalid input. tests/reference compares the steps with PyTorch's."""

import copy
from functools import partial

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

OPTIMIZER_FACTORIES = [
    partial(optim.SGD, momentum=0.9, weight_decay=0.1, nesterov=True),
    optim.Adam,
    optim.AdamW,
    partial(optim.RMSprop, momentum=0.5, centered=True),
]
each_optimizer = pytest.mark.parametrize(
    "make_optimizer", OPTIMIZER_FACTORIES, ids=["SGD", "Adam", "AdamW", "RMSprop"]
)


def run_steps(optimizer, step_count=1):
    for _ in range(step_count):
        optimizer.zero_grad()
        sum(((param - 3) ** 2).sum() for param in optimizer.params).backward()
        optimizer.step()
        for schedule in optimizer.schedules:
            schedule.step()
    return np.hstack([param.numpy() for param in optimizer.params])


@each_optimizer
@pytest.mark.parametrize("run", [lambda f: f, tg.jit], ids=["eager", "jit"])
def test_scalars_and_arrays_of_either_dtype_get_equal_updates(make_optimizer, run):
    initial_values = [1.0, [1.0], np.float32(1), np.float32([1])]
    optimizer = make_optimizer(map(Value, initial_values), lr=np.float64(0.1))
    step = run(partial(run_steps, optimizer))
    final_values = np.array([step() for _ in range(3)][-1])
    assert final_values[0] > 1.2 and final_values == pytest.approx(final_values[0], rel=1e-5)
    assert [param.dtype for param in optimizer.params] == [
        np.asarray(x).dtype for x in initial_values
    ]


@each_optimizer
def test_loaded_state_and_deepcopy_resume_exactly(make_optimizer):
    first, second = (
        make_optimizer([Value([1.0, 2.0])], lr=0.1),
        make_optimizer([Value([0.0, 0.0])], lr=5.0),
    )
    optim.CosineAnnealingLR(first, 4)
    optim.CosineAnnealingLR(second, 99)
    second.params[0].data = run_steps(first, 3)
    second.load_state_dict(first.state_dict())
    third = copy.deepcopy(first)
    assert list(run_steps(first, 4)) == list(run_steps(second, 4)) == list(run_steps(third, 4))


def test_the_state_of_another_optimiser_changes_nothing():
    adam = optim.Adam([Value(1.0)], lr=0.5)
    with pytest.raises(ValueError, match="does not match this Adam"):
        adam.load_state_dict(optim.SGD([Value(1.0)], lr=0.1).state_dict())
    assert adam.lr == 0.5


@each_optimizer
def test_step_preserves_gradients_and_frozen_parameters(make_optimizer):
    trainable, frozen = Value([1.0]), Value([1.0])
    optimizer = make_optimizer([trainable, frozen], lr=0.1)
    run_steps(optimizer)
    frozen.requires_grad, before, grad = False, frozen.item(), trainable.grad.copy()
    optimizer.step()
    assert frozen.item() == before < trainable.item() and trainable.grad == grad


def test_a_parameter_listed_twice_steps_once():
    w = Value(1.0)
    assert run_steps(optim.SGD([w, w], lr=0.25)) == 2


def test_hyperparameter_changes_apply_to_compiled_step():
    w = Value(0.0)
    optimizer = optim.SGD([w], lr=1.0)
    w.grad = 1.0
    step = tg.jit(optimizer.step)
    step()
    optimizer.lr = 10
    step()
    assert w.data == -11
    optimizer.lr, optimizer.weight_decay = 1, 1.0
    step()
    assert w.data == -1


def test_schedule_continues_from_manually_set_lr():
    optimizer = optim.SGD([Value(0.0)], lr=1.0)
    schedule = optim.CosineAnnealingLR(optimizer, 2)
    optimizer.lr = 4.0
    schedule.step()
    assert optimizer.lr == pytest.approx(2)


def test_clipping_handles_gradients_whose_squares_overflow():
    w = Value(np.float32([0, 0]))
    w.grad = [3e30, 4e30]
    assert optim.clip_grad_norm_(w, 5).item() == pytest.approx(5e30)
    assert w.grad == pytest.approx([3, 4]) and w.grad.dtype == np.float32


@pytest.mark.parametrize("invalid", [-0.5, np.nan])
@pytest.mark.parametrize("name", ["lr", "max_norm", "clip_value"])
def test_traced_hyperparameter_is_validated_on_each_call(name, invalid):
    w = Value([1.0])
    w.grad = [1.0]
    optimizer = optim.SGD([w], lr=0.25)

    @tg.jit
    def step(lr=0.25, max_norm=9.0, clip_value=9.0):
        optimizer.lr = lr
        optim.clip_grad_norm_(w, max_norm)
        optim.clip_grad_value_(w, clip_value)
        optimizer.step()

    step(**{name: 0.25})
    before = w.item(), w.grad.item(), optimizer.lr
    with pytest.raises(ValueError, match=f"{name} must be at least 0.*but is {invalid}"):
        step(**{name: invalid})
    assert (w.item(), w.grad.item(), optimizer.lr) == before


@pytest.mark.parametrize("clip", [optim.clip_grad_norm_, optim.clip_grad_value_])
def test_a_limit_may_be_a_value(clip):
    w = Value([1.0])
    w.grad = [5.0]
    clip(w, Value(2.0))
    assert type(w.grad) is np.ndarray and w.grad == pytest.approx([2])


@pytest.mark.parametrize("clip", [optim.clip_grad_norm_, optim.clip_grad_value_])
def test_infinite_limit_disables_clipping(clip):
    w = Value([1.0])
    w.grad = [5.0]
    clip(w, np.inf)
    assert w.grad == 5


def test_clipping_before_backward_finds_a_norm_of_zero():
    assert optim.clip_grad_norm_([Value(1.0)], 1).item() == 0


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda w: optim.SGD([w * 2], 0.1), "result of 'multiply', not a leaf"),
        (lambda w: optim.SGD([w.data], 0.1), "has no gradient"),
        (lambda w: optim.SGD([], 0.1), "params is empty"),
        (lambda w: optim.SGD([w.detach()], 0.1), "nothing would be trained"),
        (lambda w: optim.SGD(nn.Linear(1, 1), 0.1), r"pass .parameters\(\)"),
        (lambda w: optim.SGD(nn.Linear(1, 1).parameters, 0.1), r"parameters\(\)"),
        (lambda w: optim.SGD([w], -0.1), "lr must be at least 0"),
        (lambda w: optim.SGD([w], np.nan), "lr must be"),
        (lambda w: optim.SGD([w], "1e-3"), "lr must be"),
        (lambda w: optim.SGD([w], 0.1, nesterov=True), "needs momentum"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), r"betas\[1\] .* below 1"),
        (lambda w: optim.StepLR(w, 2), "must be an Optimizer"),
        (lambda w: optim.StepLR(optim.SGD([w]), 0), "step_size must be"),
        (lambda w: optim.clip_grad_norm_([w], -1), "max_norm must be at least 0"),
    ],
)
def test_invalid_argument_raises(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(Value([1.0]))


@pytest.mark.parametrize("run", [lambda f: f, tg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("set_to_none", "expected"), [(True, 2), (False, 1)])
def test_zeroed_gradient_still_decays_unless_set_to_none(set_to_none, expected, run):
    used, unused = Value([2.0]), Value([2.0])
    optimizer = optim.SGD([used, unused], lr=1, weight_decay=0.5)
    used.grad = [9.0]
    run(lambda: (optimizer.zero_grad(set_to_none=set_to_none), optimizer.step()))()
    assert (used.item(), unused.item()) == (expected, 2)
