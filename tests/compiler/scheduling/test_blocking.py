import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tests.compiler.graphs import schedule_function


def test_long_transposed_product_is_blocked():
    x = np.ones((2000, 300), np.float32)
    kernels = schedule_function(lambda x, y: x.T @ y, x, x).kernels
    assert any(kernel.blocking.axes and not kernel.blocking.is_widened for kernel in kernels)


@pytest.mark.parametrize("seed", range(16))
def test_random_long_reduction_matches_float64(seed):
    rng = np.random.default_rng(seed)
    subscripts = ["kli,klj->ij", "ikl,klj->ij", "ikl,jkl->ij", "kli,kli->i"][seed % 4]
    sizes = dict(zip("ijl", np.exp(rng.uniform(0, 5.5, 3)).astype(int), strict=True))
    sizes["k"] = int(rng.integers(600, 5000)) // sizes["l"] + 1
    dtype = (np.float32, np.float64)[seed // 4 % 2]
    x, y = (
        rng.normal(size=[sizes[label] for label in labels]).astype(dtype)
        for labels in subscripts.split("->")[0].split(",")
    )

    def reduce_all(x, y):
        return tg.einsum(subscripts, x, y) * 2 + 1, x.sum((0, 1)), (y * y).sum((1, 2)), x.sum()

    with fuzz.override_conditions(guard_side=("before", "after")[seed // 8]):
        results = tg.jit(reduce_all)(x, y)
    references = reduce_all(x.astype(np.float64), y.astype(np.float64))
    for actual, expected in zip(results, references, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e4 * np.finfo(dtype).eps, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3_000_001,), (200_003, 5), (301, 333, 7)])
def test_sum_of_equal_float32_terms_does_not_drift(shape):
    x, axes = np.full(shape, 0.1, np.float32), tuple(range(max(1, len(shape) - 1)))
    expected = x.sum(axes, np.float64)
    np.testing.assert_allclose(tg.jit(lambda x: x.sum(axes))(x), expected, rtol=1e-6)
    product = tg.jit(lambda x, y: tg.tensordot(x, y, (axes, axes)))(x, np.ones_like(x))
    np.testing.assert_allclose(product.flat[0], expected.flat[0], rtol=1e-3)
