"""A graph stores each operand once, and backward still sees the data that forward saw."""

import tracemalloc

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

MEGABYTE = 2**20


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["layer", "exposed", "array", "transposed", "cast", "weight.T"])
def test_recurrent_loop_stores_weight_once(case):
    layer = nn.Linear(512, 512)
    array = layer.weight.data if case == "exposed" else layer.weight.numpy()
    float64_array = array.astype(np.float64)
    step = {
        "array": lambda state: state @ array,
        "transposed": lambda state: state @ array.T,
        "weight.T": lambda state: state @ layer.weight.T,
        "cast": lambda state: state @ float64_array,
    }.get(case, layer)

    def run_loop():
        state = Value(np.ones((1, 512), np.float32))
        for _ in range(200):
            state = step(state).tanh()
        state.sum().backward()

    assert measure_peak_bytes(run_loop) < 30 * MEGABYTE


@pytest.mark.parametrize("seed", range(5))
def test_single_element_write_between_uses_is_detected(seed):
    generator = np.random.default_rng(seed)
    weight, x = Value(generator.normal(size=(200, 200))), Value(np.ones(200))
    array, expected, loss = weight.data, np.zeros(200), 0
    for _ in range(6):
        loss = loss + (x @ weight).sum() + (x @ array).sum() + (weight.T @ x).sum()
        expected += 3 * array.sum(1)
        array[tuple(generator.integers(200, size=2))] += 1
    array[...] = 0
    loss.backward()
    np.testing.assert_allclose(x.grad, expected)


@pytest.mark.parametrize("get_row", [lambda w, i: w[i], lambda w, i: w[[i]], lambda w, i: w.T[i]])
def test_indexing_each_row_takes_linear_memory(get_row):
    weight = Value(np.ones((362, 362)))

    def compute_loss(weight):
        return sum((get_row(weight, index) ** 2).sum() for index in range(362))

    assert measure_peak_bytes(lambda: compute_loss(weight).backward()) < 15 * MEGABYTE
    assert (weight.grad == 2).all()
    assert (tg.grad(compute_loss)(weight.data) == 2).all()
    assert measure_peak_bytes(lambda: tg.gradients(compute_loss(weight), [weight])) < 40 * MEGABYTE


@pytest.mark.parametrize("use_count", [3, 20])
def test_second_derivative_through_repeated_indexing(use_count):
    weight = Value(np.random.default_rng(0).normal(size=(30, 20)))
    indices = [[row, row, 0] if row % 2 else row for row in range(use_count)]
    counts = np.zeros((30, 20))
    for index in indices:
        np.add.at(counts, index, 1)
    (gradient,) = tg.gradients(sum((weight[index] ** 3).sum() for index in indices), [weight])
    gradient.sum().backward()
    np.testing.assert_allclose(gradient.data, 3 * counts * weight.data**2)
    np.testing.assert_allclose(weight.grad, 6 * counts * weight.data)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_indexing_gives_gradient_at_forward_data(seed):
    generator = np.random.default_rng(seed)
    weight, other = Value(generator.normal(size=(30, 20))), Value(np.zeros((30, 20)))
    expected, loss = np.zeros((30, 20)), 0
    for _ in range(12):
        rows = generator.integers(30, size=5)
        index = [rows, rows[0], np.s_[rows[1] :: -2, 3:], (rows, rows % 20)][generator.integers(4)]
        loss = loss + (weight[index] ** 2).sum() + (weight + other).sum()
        np.add.at(expected, index, 2 * weight.data[index])
        weight.data += 1
        rows[:] = 0
    loss.backward()
    np.testing.assert_allclose(weight.grad, expected + 12)
    assert (other.grad == 12).all()
