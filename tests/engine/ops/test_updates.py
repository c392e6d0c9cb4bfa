"""Functional updates, and the helpers with PyTorch's names."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value

X = np.sin(np.arange(24.0)).reshape(2, 3, 4)
KEYS = np.s_[
    1, (1, -1, 2), ..., (None, 0, slice(None, None, -2)), 5:, [1, 1, 0], [], True,
    (slice(None), [0, 2, 0], [1, 1, 1]), (0, slice(1, None), [3, 3]), X > 0, X[..., 0] > 0,
    (..., X[0, 0] > 0),
]  # fmt: skip


def update_with_numpy(method, x, key, values):
    result = x.copy()
    if method == "set":
        result[key] = values
    else:
        np.add.at(result, key, values)
    return result


@pytest.mark.parametrize("method", ["set", "add"])
@pytest.mark.parametrize("key", KEYS, ids=map(str, range(len(KEYS))))
def test_update_matches_numpy_and_finite_differences(method, key):
    def update(x, values):
        return getattr(x.at[key], method)(values)

    shape = np.shape(X[key])
    for values in (np.cos(np.arange(np.prod(shape))).reshape(shape), np.array(2.0)):
        expected = update_with_numpy(method, X, key, values)
        x = Value(X, dtype=np.float32)
        assert update(x, values).dtype == np.float32
        assert_allclose(update(Value(X), values).data, expected, atol=1e-15)
        assert_array_equal(x.data, X.astype(np.float32))
        assert_derivatives_match(lambda x, v: tg.sin(update(x, v) * X).sum(), [X, values])


def test_compiled_updates_take_traced_indices_and_masks():
    def compute_loss(x, values, rows, index):
        x = x.at[:, rows].set(values).at[index, 1:].add(values[0]).at[0, rows].add(1.0)
        return tg.sin(x.at[x < 0].set(values[1, 1]) * X).sum()

    function = tg.value_and_grad(compute_loss, (0, 1))
    compiled = tg.jit(function)
    for rows, index in [([0, 0, 2], 0), ([1, -1, 2], -1)]:
        args = (X, X[1] + 1, np.array(rows), np.array(index))
        (loss, grads), (expected_loss, expected_grads) = compiled(*args), function(*args)
        assert loss == pytest.approx(expected_loss)
        for grad, expected in zip(grads, expected_grads, strict=True):
            assert_allclose(grad, expected, atol=1e-12)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        compiled(X, X[1], np.array([0, 1, 3]), np.array(0))


def test_overwritten_nan_does_not_reach_the_result():
    x = Value([np.nan, 1.0]).at[[0, 0]].set([np.inf, 3.0])
    assert_array_equal(x.data, [3.0, 1.0])


def test_invalid_update_raises_with_cause():
    with pytest.raises(ValueError, match=r"shape \(2,\) do not broadcast .* \(3, 4\)"):
        Value(X).at[0].set([1, 2])
    with pytest.raises(IndexError):
        Value(X).at[2].add(1)
    with pytest.raises(TypeError, match="must be boolean"):
        Value(X).masked_fill(X, 0)
    with pytest.raises(TypeError, match="cannot store float64"):
        tg.masked_fill(np.arange(2), [True, False], Value(0.5))


def test_topk_orders_ties_by_index_and_nan_first():
    x = Value([1.0, 3.0, np.nan, 3.0, 1.0])
    assert x.topk(4).indices.tolist() == [2, 1, 3, 0]
    assert x.topk(3, largest=False).indices.tolist() == [0, 4, 1]
    with pytest.raises(ValueError, match="k=6"):
        x.topk(6)


def test_one_hot_eager_and_compiled():
    labels = np.array([[2, 0], [1, 1]], np.uint8)
    assert_array_equal(tg.one_hot(labels), np.eye(3)[labels])
    compiled = tg.jit(lambda labels: tg.one_hot(labels, 4, axis=0))
    assert_array_equal(compiled(labels), np.eye(4)[:, labels])
    for function in (compiled, lambda labels: tg.one_hot(labels, 4)):
        with pytest.raises(IndexError, match="class index 4"):
            function(labels + 2)


def test_random_helpers_eager_and_compiled():
    def draw(x):
        return tg.rand_like(x), tg.randn_like(x), tg.randperm(50)

    x = Value(X, dtype=np.float32)
    tg.seed(1)
    uniform, normal, order = draw(x)
    assert (uniform.shape, normal.dtype, normal.requires_grad) == (X.shape, np.float32, False)
    assert sorted(order) == list(range(50)) != order.tolist()
    tg.seed(1)
    compiled = tg.jit(draw)(x)
    assert_array_equal(compiled[0].data, uniform.data)
    assert_array_equal(compiled[2], order)


def test_vmap_updates_each_example_at_its_own_indices():
    rows = np.array([[0, 0], [2, 1]])
    result = tg.vmap(lambda x, rows: x.at[rows].set(X[0, :2]))(Value(X), rows)
    expected = [update_with_numpy("set", *pair, X[0, :2]) for pair in zip(X, rows, strict=True)]
    assert_array_equal(result.data, expected)
