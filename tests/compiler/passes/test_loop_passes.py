"""The loop passes move the expected operations, and the results equal those of eager code."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.graphs import trace_graph
from tests.engine.transforms.loop_reference import assert_trees_close
from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.passes.loops import reuse

RNG = np.random.default_rng(0)
U, W = RNG.normal(size=(2, 24, 24)) / 5
XS = RNG.normal(size=(7, 24))


def list_loops(function, *args):
    """Check the compiled results, and return the optimised loops."""
    assert_trees_close(tg.jit(function)(*args), function(*args))
    graph = pipeline.optimize_graph(trace_graph(function, *args))
    return [node.static_params[0] for node in graph.nodes if node.op == "loop"]


def count_ops(loop, *ops):
    return sum(node.op in ops for node in loop.nodes)


def compute_rnn_loss(u, w, xs):
    def step(h, x):
        h = tg.tanh(x @ u + h @ w.T + u[0])
        return h, tg.sin(h @ u)

    return tg.scan(step, np.zeros(xs.shape[1:]), xs)[1].sum()


@pytest.mark.parametrize("vectorize", [False, True])
def test_only_the_recurrent_product_stays_in_each_loop(vectorize):
    def compute_loss(u, w, xs):
        if not vectorize:
            return compute_rnn_loss(u, w, xs)
        return tg.vmap(compute_rnn_loss, (None, None, 0))(u, w, tg.stack([xs, -xs])).sum()

    forward, backward = list_loops(tg.value_and_grad(compute_loss, (0, 1, 2)), U, W, XS)
    assert [count_ops(loop, "matmul", "contract") for loop in (forward, backward)] == [1, 1]
    assert count_ops(backward, "tanh") == 0
    assert len(backward.carry_inputs) == 1


def test_results_that_exceed_the_memory_limit_are_recomputed(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_STACKED_BYTES", 0)
    _, backward = list_loops(tg.grad(compute_rnn_loss), U, W, XS)
    assert count_ops(backward, "tanh") == 1


def test_invariant_work_is_done_once():
    def iterate(w, xs):
        def step(h, x):
            return np.linalg.inv(tg.exp(w) + 9 * np.eye(24)) @ h + x, None

        return tg.scan(step, xs[0], xs)[0]

    (loop,) = list_loops(iterate, W, XS)
    assert count_ops(loop, "exp", "callback") == 0


def test_an_untaken_branch_computes_nothing():
    def branch(w, x):
        return tg.cond(x[0] > 9, lambda: tg.exp(w) @ x, lambda: x)

    assert count_ops(list_loops(branch, W, XS[0])[0], "exp") == 1


def test_the_gradient_of_a_table_is_one_scatter():
    def compute_loss(table, tokens):
        return tg.scan(lambda h, i: (tg.sin(h + table[i]), None), np.zeros(24), tokens)[0].sum()

    forward, backward = list_loops(tg.grad(compute_loss), W, np.array([3, 1, 3, 0, -1]))
    assert count_ops(forward, "check") == count_ops(backward, "scatter") == 0
    with pytest.raises(IndexError, match="index 1000000 "):
        tg.jit(compute_loss)(W, np.array([3, 1_000_000, 3]))


def test_indexing_in_a_while_loop_has_no_dense_gradient_in_each_iteration():
    def compute_loss(xs, count):
        def add_row(carry):
            index, h = carry
            return index + 1, tg.sin(h + xs[index] * xs[0])

        return tg.while_loop(lambda c: c[0] < count, add_row, (0, XS[0]), max_steps=9)[1].sum()

    differentiate = tg.grad(compute_loss)
    _, backward = list_loops(differentiate, W, np.array(4))
    assert count_ops(backward, "scatter", "unslice") == 0
    compiled = tg.jit(differentiate)
    for count in map(np.array, (9, 2, 0)):
        assert_trees_close(compiled(W, count), differentiate(W, count))


def test_a_total_that_is_read_in_the_loop_stays_there():
    def accumulate(xs):
        return tg.scan(lambda total, x: (total + tg.outer(x, x), total[0]), W, xs)

    (loop,) = list_loops(accumulate, XS)
    assert len(loop.carry_inputs) == 1


def test_unused_carries_and_outputs_are_dropped():
    def iterate(xs):
        def step(carry, x):
            return (carry[0] * x, tg.exp(-carry[1])), tg.sin(x * carry[0])

        return tg.scan(step, (xs[0], xs[1]), xs)[0][0]

    (loop,) = list_loops(iterate, XS)
    assert (len(loop.carry_inputs), len(loop.row_outputs), count_ops(loop, "exp")) == (1, 0, 0)


def test_a_shorter_run_leaves_no_stale_rows():
    def compute_loss(x, limit):
        return tg.while_loop(lambda x: x < limit, lambda x: x * x + 0.1, x, max_steps=20) ** 2

    differentiate = tg.grad(tg.grad(compute_loss))
    compiled = tg.jit(differentiate)
    for limit in map(np.array, (50.0, 2.0, 0.0, 9.0)):
        assert_trees_close(compiled(np.array(1.1), limit), differentiate(np.array(1.1), limit))


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (33, 37), (40, 128)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_any_width_are_read_and_written_in_place(shape, dtype):
    rng = np.random.default_rng(0)
    u, w = (rng.normal(size=(2, shape[1], shape[1])) / shape[1]).astype(dtype)
    xs = rng.normal(size=(4, *shape)).astype(dtype)
    differentiate = tg.value_and_grad(compute_rnn_loss, (0, 1, 2))
    tolerance = 1e-9 if dtype is np.float64 else 1e-3
    assert_trees_close(tg.jit(differentiate)(u, w, xs), differentiate(u, w, xs), tolerance)
