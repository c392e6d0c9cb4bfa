import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tinygrad_ml as tg
from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.modes import Observer, override_mode

SAMPLE_COUNT = 20_000


@pytest.fixture(autouse=True)
def reset_seed():
    tg.seed(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("draw, distribution", [(tg.rand, "uniform"), (tg.randn, "norm")])
def test_distributions(draw, distribution, dtype):
    x = draw(SAMPLE_COUNT, dtype=dtype)
    assert (x.dtype, x.requires_grad) == (dtype, False)
    assert stats.kstest(x.data, distribution).pvalue > 0.001


def test_draws_seeds_and_adjacent_elements_are_uncorrelated():
    first, second = tg.rand(SAMPLE_COUNT).data, tg.rand(SAMPLE_COUNT).data
    tg.seed(1)
    correlations = np.corrcoef([first, second, tg.rand(SAMPLE_COUNT).data, np.roll(first, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 4 / SAMPLE_COUNT**0.5
    assert not set(first) & set(second)


def test_a_seed_repeats_the_draws():
    first = tg.randn(2, 3).data
    tg.seed(0)
    assert_array_equal(tg.randn((2, 3)).data, first)


def test_randint():
    draws = tg.randint(-2, 3, SAMPLE_COUNT)
    assert (draws.dtype, draws.min(), draws.max()) == (np.int64, -2, 2)
    assert stats.chisquare(np.bincount(draws + 2)).pvalue > 0.001


def test_multinomial_with_replacement():
    counts = np.bincount(
        tg.multinomial([0, 1, 0, 3, 4, 0], SAMPLE_COUNT, replacement=True), minlength=6
    )
    assert not counts[[0, 2, 5]].any()
    assert stats.chisquare(counts[[1, 3, 4]], np.array([1, 3, 4]) * SAMPLE_COUNT / 8).pvalue > 0.001


def test_multinomial_without_replacement():
    first, second = tg.multinomial(np.tile([1, 0, 1, 2], (SAMPLE_COUNT, 1)), 2).T
    assert (first != second).all()
    assert_allclose(np.bincount(first) / SAMPLE_COUNT, [1 / 4, 0, 1 / 4, 1 / 2], atol=0.015)
    assert_allclose(np.bincount(second) / SAMPLE_COUNT, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.015)


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda: tg.randint(3, 3), "low < high"),
        (lambda: tg.multinomial([1, -1]), "a weight is -1.0"),
        (lambda: tg.multinomial([1, np.nan]), "a weight is nan"),
        (lambda: tg.multinomial([1, 0], 2), "only 1 weights"),
        (lambda: tg.rand(-1), "negative"),
        (lambda: tg.randn(2, dtype=int), "use np.float32"),
    ],
)
def test_invalid_arguments_consume_no_draw(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert random.get_state() == (0, 0, 0)


def call_three_times(f):
    tg.seed(0)
    return [[np.asarray(x) for x in f()] for _ in range(3)], random.get_state()


def test_compiled_code_draws_the_same_bits():
    def draw():
        return (
            tg.rand(5),
            tg.rand(3, dtype="float32"),
            tg.randint(9, size=4),
            tg.multinomial([1, 2]),
        )

    np.testing.assert_equal(call_three_times(tg.jit(draw)), call_three_times(draw))


def test_private_stream_restarts_and_does_not_advance_global_stream():
    def draw():
        with random.use_private_stream(7):
            private = tg.rand(2), tg.rand(2)
        return *private, tg.rand(2)

    calls, state = eager = call_three_times(draw)
    assert_array_equal(calls[0][:2], calls[2][:2])
    assert state == (0, 3, 0)
    np.testing.assert_equal(call_three_times(tg.jit(draw)), eager)


def test_concurrent_threads_get_distinct_draws():
    samples = []
    other_thread = threading.Thread(target=lambda: samples.append(tg.rand().item()))

    class InterleavingObserver(Observer):
        def before_write(self, value, field):  # the stream has been read, and not yet written
            other_thread.start()
            other_thread.join(0.1)

    with override_mode(observer=InterleavingObserver()):
        samples.append(random.uniform((), float).item())
    other_thread.join()
    assert len(set(samples)) == 2 and random.get_state() == (0, 2, 0)
