import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.fuzz import make_strided_copy
from tests.compiler.graphs import make_training_step
from tests.compiler.guard_pages import GuardPageAllocator, copy_with_guard_pages
from tinygrad_ml import nn
from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
from tinygrad_ml.engine.tracing.errors import CompileError


def make_problem():
    rng = np.random.default_rng(0)
    tg.seed(0)
    return nn.MLP(5, [7, 3], dtype=np.float64), rng.normal(size=(23, 5)), rng.integers(3, size=23)


@pytest.mark.parametrize("batch_size", [1, 5, 23, 40])
def test_each_pass_has_its_own_last_batch(batch_size):
    orders = np.array([np.random.default_rng(n).permutation(23) for n in range(3)])
    model, x, y = make_problem()
    step = make_training_step(model)
    batches = [order[n : n + batch_size] for order in orders for n in range(0, 23, batch_size)]
    expected = [step(x[rows], y[rows]).item() for rows in batches]

    progress = []
    losses = BatchLoop(make_training_step(make_problem()[0]))(
        [x, y], orders, batch_size, progress.append
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-10)
    assert progress == sorted(set(progress)) and progress[-1] == len(batches)


@pytest.mark.parametrize("seed", range(4))
def test_rows_come_from_strided_arrays(seed):
    rng = np.random.default_rng(seed)
    x, rows = rng.normal(size=(11, 3, 5)), rng.integers(11, size=14)
    np.testing.assert_array_equal(
        BatchLoop(tg.negative)([make_strided_copy(x, rng)], rows, 4), -x[rows]
    )


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(("dtype", "shape"), [("uint8", (9, 3)), ("float32", (9, 21)), ("i8", 9)])
def test_no_read_outside_the_input_array(side, dtype, shape):
    x = np.random.default_rng(0).integers(100, size=shape).astype(dtype)
    with GuardPageAllocator(side):  # row indices are prefetched; the last batch has only one
        doubled = BatchLoop(lambda x: x + x)([copy_with_guard_pages(x, side)], np.arange(9), 8)
    np.testing.assert_array_equal(doubled, x + x)


def test_invalid_label_keeps_state_of_previous_batch():
    (model, x, y), expected = make_problem(), make_problem()[0]
    y[12] = 3
    with pytest.raises((ValueError, IndexError), match="3"):
        BatchLoop(make_training_step(model))([x, y], np.arange(23), 5)
    BatchLoop(make_training_step(expected))([x, y], np.arange(10), 5)
    for actual, reference in zip(model.parameters(), expected.parameters(), strict=True):
        np.testing.assert_array_equal(actual.data, reference.data)


@pytest.mark.parametrize("rows", [[], [0, 4], [-1]])
def test_row_indices_are_validated(rows):
    with pytest.raises(IndexError, match="row_indices"):
        BatchLoop(tg.negative)([np.zeros(4)], rows, 2)


def test_results_that_cannot_be_concatenated_raise():
    with pytest.raises(CompileError, match="batch size"):
        BatchLoop(lambda x: x @ x.T)([np.zeros((5, 2))], np.arange(5), 3)
