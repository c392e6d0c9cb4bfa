"""A loop that threads run in independent shards gives the bits that one thread gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_ml as tg
from tests.compiler.threads import force_thread_count
from tests.engine.transforms.loop_reference import assert_trees_close
from tinygrad_ml.compiler.runtime import sharded_body


def run_recurrence(w, xs):
    def step(state, x):
        h, c = state
        gates = h @ w + x[:, :1]
        c = tg.sigmoid(gates[:, :37]) * c + tg.tanh(gates[:, 37:])
        return (tg.tanh(c), c), h

    (h, _), ys = tg.scan(step, (xs[0], xs[1]), xs, reverse=True)
    return (h * xs[2]).sum() + tg.sin(ys).sum()


def run_until_limit(w, xs):
    def advance(carry):
        return carry[0] + 1, tg.tanh(carry[1] @ w.data[:, :37] + xs[0])

    limit = 40 + xs[0, 0, 0]
    return tg.while_loop(lambda c: c[0] < limit, advance, (0, xs[1]), max_steps=100)[1].sum()


def run_with_batch_mean(w, xs):
    return tg.scan(lambda h, x: (tg.tanh((h - h.mean(0)) @ w[:, :37] + x), None), xs[0], xs)[
        0
    ].sum()


@pytest.mark.parametrize(
    ("function", "is_sharded"),
    [(run_recurrence, True), (run_until_limit, True), (run_with_batch_mean, False)],
)
def test_results_do_not_depend_on_the_thread_count(function, is_sharded, monkeypatch):
    shard_counts, start_run = [], sharded_body.ShardedBody.start_run

    def record_run(self, iteration_count):
        shard_counts.append(len(self._shards))
        return start_run(self, iteration_count)

    monkeypatch.setattr(sharded_body.ShardedBody, "start_run", record_run)
    monkeypatch.setattr(sharded_body, "_CHUNK_CYCLES", 50_000)
    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(37, 74)) / 9, rng.normal(size=(53, 23, 37))
    differentiate, results = tg.value_and_grad(function, (0, 1)), []
    for count in (1, 2, 5):
        with force_thread_count(count):
            compiled = tg.jit(differentiate)
            compiled(w, -xs)
            results.append(tg.tree_leaves(compiled(w, xs)))
    assert_trees_close(results[0], differentiate(w, xs))
    for leaves in zip(*results, strict=True):
        assert_array_equal(leaves[1:], leaves[:-1])
    assert bool(shard_counts) == is_sharded
