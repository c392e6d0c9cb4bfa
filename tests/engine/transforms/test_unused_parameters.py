"""A parameter that the data keeps out of a step has no gradient, eagerly and compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

INPUTS = np.array([[1.0, 2.0], [-1.0, -2.0], [-1.0, 0.5], [-3.0, -1.0], [3.0, -1.0], [0.2, 0.1]])


def branch(a, b, c, x):
    hidden = tg.sin(a * x)  # computed in any case, but used by one branch
    return tg.cond(x[0] > 0, lambda: hidden * c, lambda: b * x * c)


def nested_branch(a, b, c, x):
    return tg.cond(x[0] > 0, lambda: tg.cond(x[1] > 0, lambda: a * x, lambda: b * x), lambda: c * x)


def branch_in_scan(a, b, c, x):
    def step(h, entry):
        return tg.cond(entry > 0, lambda: tg.sin(h * a), lambda: b * entry), None

    return tg.scan(step, c, x)[0]


def rotating_while_loop(a, b, c, x):
    def advance(carry):
        total, first, second = carry
        return total + 1, second * c, first

    return tg.while_loop(lambda carry: carry[0] < 1, advance, (x[0], a, b), max_steps=9)[1] * x


def rotating_scan(a, b, c, x):
    return tg.scan(lambda carry, _: ((*carry[1:], carry[0]), None), (a, b, c), length=8)[0][0] * x


def mapped_branch(a, b, c, x):
    return tg.vmap(lambda entry: tg.cond(entry > 0, lambda: a * entry, lambda: b * c))(x)


def branch_in_gradient(a, b, c, x):
    return tg.grad(lambda x: branch(a, b, c, x).sum())(x)


def train(model, make_optimizer, transform, is_update_compiled):
    params = [tg.Value(np.array([0.5, -0.3])), tg.Value(np.array([0.2, 0.7])), tg.Value(np.ones(2))]
    optimizer = make_optimizer(params)

    def update():
        optim.clip_grad_norm_(params, 1.0)
        optimizer.step()

    @transform
    def run_step(x):
        optimizer.zero_grad()
        ((model(*params, x) - 1) ** 2).sum().backward()
        if is_update_compiled:
            update()

    for x in INPUTS:
        run_step(x)
        if not is_update_compiled:
            update()
    return [param.numpy() for param in params]


def assert_same_training(*args, is_update_compiled=True):
    expected = train(*args, lambda function: function, is_update_compiled)
    assert_allclose(train(*args, tg.jit, is_update_compiled), expected, 1e-9)


@pytest.mark.parametrize("is_update_compiled", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        branch,
        nested_branch,
        branch_in_scan,
        rotating_while_loop,
        rotating_scan,
        mapped_branch,
        branch_in_gradient,
    ],
)
def test_momentum_moves_the_same_parameters(model, is_update_compiled):
    def make_optimizer(params):
        return optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1)

    assert_same_training(model, make_optimizer, is_update_compiled=is_update_compiled)


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_a_skipped_parameter_keeps_its_optimizer_state(optimizer_type):
    assert_same_training(branch, lambda params: optimizer_type(params, 0.1, weight_decay=0.1))


def test_gradients_of_several_backward_passes_accumulate():
    a, b = tg.Value(1.0), tg.Value(1.0)
    optimizer = optim.SGD([a, b], 1.0, weight_decay=0.5)

    @tg.jit
    def run_step(x):
        for entry in x:
            tg.cond(entry > 0, lambda x: a * x, lambda x: b * x, entry).backward()
        optimizer.step()
        optimizer.zero_grad()

    run_step(np.array([1.0, 2.0]))
    assert (a.item(), b.item()) == (-2.5, 1.0)
    run_step(np.array([-1.0, 2.0]))
    assert (a.item(), b.item()) == (-3.25, 1.5)


class Experts(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        return tg.cond(x[0, 0] > 0, self.first, self.second, x)


@pytest.mark.filterwarnings("error")
def test_fit_skips_the_expert_that_a_batch_does_not_select():
    weights = []
    for is_compiled in (True, False):
        tg.seed(0)
        model = Experts()
        options = {"loss": nn.mse_loss, "epochs": 3, "batch_size": 2, "jit": is_compiled}
        tg.fit(model, INPUTS, INPUTS[:, :1], **options)
        weights.append([model.first.weight.numpy(), model.second.weight.numpy()])
    assert_allclose(*weights, 1e-5)
