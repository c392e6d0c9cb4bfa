"""Packing small parameters into one vector must not change any result."""

import copy
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value, optim

OPTIMIZER_FACTORIES = [
    partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    partial(optim.AdamW, lr=0.1),
    partial(optim.RMSprop, momentum=0.5, centered=True),
]


def make_parameters():
    rng = np.random.default_rng(0)
    specs = [
        ((2, 3), "d"),
        ((), "d"),
        ((4,), "f"),
        ((), "f"),
        ((9000,), "d"),
        ((0,), "d"),
        (5, "d"),
    ]
    return [Value(rng.normal(size=shape), dtype=dtype) for shape, dtype in specs]


def run_step(params, optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    sum(tg.sin(p.T * 2).sum() for p in params).backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("make_optimizer", OPTIMIZER_FACTORIES)
def test_packed_update_matches_separate_updates(make_optimizer):
    def train(is_packed):
        params = make_parameters()
        optimizers = (
            [make_optimizer(params)] if is_packed else [make_optimizer([p]) for p in params]
        )
        for step_index in range(9):
            params[0].requires_grad = step_index not in (0, 4)
            if step_index == 2:
                params[-1].data[0] = 7
            if step_index == 6:
                params, optimizers = copy.deepcopy((params, optimizers))
            run_step(params, optimizers)
        return params

    for packed, unpacked in zip(train(True), train(False), strict=True):
        assert packed.dtype == unpacked.dtype
        assert_allclose(packed.data, unpacked.data, rtol=1e-6)


@pytest.mark.parametrize("make_optimizer", OPTIMIZER_FACTORIES)
def test_step_preserves_earlier_views_graphs_and_state_dicts(make_optimizer):
    params = make_parameters()
    optimizer = make_optimizer(params)
    run_step(params, [optimizer])
    p = params[0]
    with tg.no_grad():
        view = p.T
    before, square, state = p.numpy(), (p * p).sum(), optimizer.state_dict()
    state_before = copy.deepcopy(state)
    run_step(params, [optimizer])

    assert_array_equal(view.data.T, before)
    assert_array_equal(tg.gradients(square, [p])[0].data, 2 * before)
    np.testing.assert_equal(state, state_before)


@pytest.mark.parametrize("jit", [lambda f: f, tg.jit], ids=["eager", "compiled"])
def test_step_skips_read_grad_and_uses_written_grad(jit):
    read_only, written = Value([1.0]), Value([1.0])
    optimizer = optim.AdamW([read_only, written], lr=0.1)

    def access_grads_and_step():
        read_grad, grad = read_only.grad, written.grad
        grad += 1
        optim.clip_grad_norm_([read_only, written], 5.0)
        optimizer.step()
        return read_grad

    assert_array_equal(jit(access_grads_and_step)(), [0])
    assert (read_only.item(), written.item()) == (1, pytest.approx(0.899))
