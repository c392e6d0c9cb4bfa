import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tests.compiler.graphs import schedule_function

X = np.random.default_rng(0).normal(size=(70, 300)).astype(np.float32)


def list_large_stores(function, *args):
    kernels = schedule_function(function, *args).kernels
    return [b for kernel in kernels for b in kernel.stored_buffers if b.nbytes >= X.nbytes]


def standardize(x):
    centered = x - x.mean(1, keepdims=True)
    return centered / tg.sqrt((centered * centered).mean(1, keepdims=True))


def test_standardization_stores_only_its_result():
    assert len(list_large_stores(standardize, X)) == 1


def test_costly_result_with_two_readers_is_stored():
    def normalize(x):
        positive = tg.tan(x)
        return positive / positive.sum(1, keepdims=True)

    assert len(list_large_stores(normalize, X)) == 2


def test_matrix_product_reads_its_operands_from_memory():
    kernels = schedule_function(lambda x: (x + 1) @ x.T, X).kernels
    assert not any(statement.term for kernel in kernels for statement in kernel.statements)


def read_padded_and_unpadded(x):
    y = tg.exp(x)
    return tg.pad(y, 1).sum(0), y @ x.T


@pytest.mark.parametrize(
    "function",
    [
        standardize,
        read_padded_and_unpadded,
        lambda x: tg.max(tg.exp(x) * -1, 1),
        lambda x: (x > 0).sum(0),
        lambda x: tg.any((x > 3) & (x < 3.1), 1),
        lambda x: (x.astype(np.float64) * 3).T[::-2, 5:].sum(1),
        lambda x: tg.log(abs(x) + 1).reshape(7, 10, 3, 100).sum((0, 3)),
        lambda x: (x * x[0]).reshape(-1).sum(),
        lambda x: (x - 1) @ x[0],
        lambda x: x[:, 0] @ (x - 1),
    ],
)
def test_recomputed_results_match_eager(function):

    with fuzz.override_conditions():
        results = tg.tree_leaves(tg.jit(function)(X))
    for actual, expected in zip(results, tg.tree_leaves(function(X)), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-3)
