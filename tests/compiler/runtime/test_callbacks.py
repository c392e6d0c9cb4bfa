"""Built-in primitives without a generated kernel run as callbacks of the compiled program."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.threads import force_thread_count
from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
from tinygrad_ml.engine.core import primitives


def make_spd_matrix(size, seed=0):
    factor = np.random.default_rng(seed).normal(size=(size, size))
    return factor @ factor.T + size * np.eye(size)


@pytest.mark.parametrize("size", [1, 3, 17])
def test_linear_algebra_gradient_matches_closed_form(size):
    def compute_loss(a, y):
        return np.log(np.diag(np.linalg.cholesky(a))).sum() * 2 + y @ np.linalg.solve(a, y)

    compute_gradient = tg.jit(tg.grad(lambda a, y: compute_loss((a + a.T) / 2, y)))
    for seed in range(2):
        a, y = make_spd_matrix(size, seed), np.arange(1.0, size + 1)
        alpha = np.linalg.solve(a, y)
        expected = np.linalg.inv(a) - np.outer(alpha, alpha)
        np.testing.assert_allclose(compute_gradient(a, y), expected, atol=1e-12)
    assert "callback(" in compute_gradient.kernels()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sort_splits_the_gradient_between_ties(axis):
    x = np.array([[2.0, 1.0, 2.0], [2.0, 1.0, 0.0], [0.0, 1.0, 5.0]])
    weights = np.arange(1.0, 4.0).reshape((3, 1) if axis == 0 else (1, 3))
    lower = (np.expand_dims(x, axis % 2) < np.expand_dims(x, axis % 2 + 1)).sum(axis % 2 + 1)
    upper = (np.expand_dims(x, axis % 2) <= np.expand_dims(x, axis % 2 + 1)).sum(axis % 2 + 1)
    compute_gradient = tg.grad(lambda x: (np.sort(x, axis) * weights).sum())
    for function in (compute_gradient, tg.jit(compute_gradient)):
        np.testing.assert_allclose(function(x), (lower + 1 + upper) / 2)  # the average rank


@pytest.mark.parametrize(
    "query",
    [
        lambda a, b: np.isclose(a, b),
        lambda a, b: np.isclose(a, b, rtol=0.5, equal_nan=True),
        lambda a, b: np.isclose(a, 1),
        lambda a, b: np.isclose(1.0, b, 0, 0.1),
        lambda a, b: np.isclose(a > 1, b > 1),
        lambda a, b: np.allclose(a, b),
        lambda a, b: np.allclose(a[:2], b[:2]),
        lambda a, b: np.array_equal(a, a, equal_nan=True),
        lambda a, b: np.array_equal(a, a),
        lambda a, b: np.searchsorted(np.sort(a), b, side="right"),
        lambda a, b: np.searchsorted([0.5, 1, 3], b),
        lambda a, b: np.searchsorted(a, 2.0, sorter=np.argsort(a)),
        lambda a, b: np.searchsorted(a[:0], b),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_query_matches_numpy(query, dtype):
    a = np.array([1, 2, np.nan, np.inf, -np.inf, 3, 0], dtype)
    b = np.array([1 + 1e-6, 2, np.nan, np.inf, np.inf, 4, 1e-9], dtype)
    np.testing.assert_array_equal(tg.jit(query)(a, b), query(a, b), strict=True)


def test_query_of_constants_stays_concrete():
    function = tg.jit(lambda x: x * 2 if np.allclose(tg.Value([1.0]), 1.0) else x)
    assert function(1.5) == 3.0


def test_elementwise_primitive_without_emitter(monkeypatch):
    monkeypatch.setitem(primitives.REGISTRY, "test_hypot", None)
    hypot = primitives.define_elementwise("test_hypot", np.hypot, None, None, None)
    x, y = np.arange(3, dtype=np.float32)[:, None], np.arange(5, dtype=np.float32)
    result = tg.jit(lambda x, y: hypot(hypot(x, y), 2.0) + 1)(x, y)
    np.testing.assert_array_equal(result, np.hypot(np.hypot(x, y), 2.0) + 1, strict=True)


def test_error_leaves_values_unchanged_even_if_the_result_is_unused():
    weights, count = tg.Value(np.ones(3)), tg.Value(0.0)

    @tg.jit
    def step(a):
        weights.data += 1
        count.data += 1
        np.linalg.cholesky(a)

    step(np.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        step(-np.eye(2))
    assert weights.data.tolist() == [2, 2, 2] and count.data == 1
    step(np.eye(2))
    assert weights.data.tolist() == [3, 3, 3] and count.data == 2


def test_batch_loop_keeps_the_batches_before_an_error():
    total = tg.Value(0.0)

    def step(matrices):
        total.data += np.linalg.inv(matrices).sum()
        return total

    matrices = np.array([1.0, 2.0, 4.0, 0.0, 8.0]).reshape(5, 1, 1)
    with pytest.raises(np.linalg.LinAlgError):
        BatchLoop(step)([matrices], np.arange(5), 1)
    assert total.data == 1.75


def test_callbacks_in_a_parallel_program():
    def compute(x, w):
        hidden = np.sort(np.tanh(x @ w), axis=0)
        return np.tanh(hidden @ w) @ np.linalg.inv(w)

    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(256, 200)), make_spd_matrix(200) / 400
    compiled = tg.jit(compute)
    with force_thread_count(3):
        for _ in range(5):
            np.testing.assert_allclose(compiled(x, w), compute(x, w), atol=1e-10)
    assert "parallel on axes" in compiled.kernels()


@pytest.mark.parametrize(
    "invert", [np.linalg.inv, tg.primitive(np.linalg.inv, None)], ids=["built-in", "user"]
)
def test_callback_is_rejected_only_inside_try_with_except(invert):
    def invert_or_zero(a):
        try:
            with tg.no_grad():
                return invert(a)
        except np.linalg.LinAlgError, ValueError:
            return 0 * a

    def invert_with_bare_except(a):
        try:
            return [invert(x) for x in [a]]
        except:  # noqa: E722
            return 0 * a

    def invert_with_cleanup(a):
        try:
            with tg.no_grad():
                (inverse,) = (invert(x) for x in [a])
        finally:
            a = None
        return inverse

    for function in (invert_or_zero, invert_with_bare_except):
        with pytest.raises(tg.CompileError, match="inside a `try` block"):
            tg.jit(function)(np.eye(2))
    try:
        assert tg.jit(invert_with_cleanup)(2 * np.eye(2)).trace() == 1
    except tg.CompileError:
        pytest.fail("a `try` outside the compiled function was rejected")
