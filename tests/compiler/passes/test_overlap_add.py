import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tests.compiler.graphs import list_ops, trace_graph
from tinygrad_ml.compiler.pipeline import optimize_graph
from tinygrad_ml.nn import functional as F


def make_input_gradient(convolve, **options):
    return tg.grad(lambda x, weight: tg.sin(convolve(x, weight, **options)).sum())


@pytest.mark.parametrize(
    ("options", "is_rewritten"),
    [
        ({"padding": 1}, True),
        ({"padding": 2, "dilation": 2}, True),
        ({"padding": 1, "groups": 2}, True),
        ({"padding": 1, "stride": 2}, False),
        ({"padding": 0}, False),
    ],
)
def test_input_gradient_is_a_convolution_where_that_is_faster(options, is_rewritten):
    x, weight = np.ones((2, 4, 8, 8)), np.ones((6, 4 // options.get("groups", 1), 3, 3))
    graph = optimize_graph(trace_graph(make_input_gradient(F.conv2d, **options), x, weight))
    assert ("unwindows" not in list_ops(graph)) == is_rewritten


@pytest.mark.parametrize("seed", range(12))
def test_random_convolution_gradient_matches_eager(seed):
    rng = np.random.default_rng(seed)
    rank, groups, is_transposed = 1 + seed % 2, int(rng.integers(1, 3)), seed % 3 == 0
    kernel_size, dilation = rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    padding = (kernel_size - 1) * dilation // 2 + rng.integers(0, 3, rank)
    x = rng.normal(size=(3, 3 * groups, *rng.integers(20, 70, rank)))
    weight = rng.normal(size=(3 * groups, 3, *kernel_size))
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    gradient = make_input_gradient(
        convolve, padding=padding.tolist(), dilation=dilation.tolist(), groups=groups
    )
    with fuzz.override_conditions():
        actual = tg.jit(gradient)(x, weight)
    np.testing.assert_allclose(actual, gradient(x, weight), 1e-9, 1e-9)


@pytest.mark.parametrize("widths", [[(0, 0), (1, 2), (3, 0)], [(1, 1), (0, 4), (0, 0)]])
def test_border_of_large_padded_array_is_zero_in_reused_memory(widths):
    def pad_after_reuse(x):
        dirty = tg.exp(tg.pad(x, widths))
        return tg.pad(x + (dirty @ dirty.mT).mean(), widths) * 2

    x = np.random.default_rng(0).normal(size=(9, 50, 61))
    np.testing.assert_allclose(tg.jit(pad_after_reuse)(x), pad_after_reuse(x))


@pytest.mark.parametrize(
    "parts", [np.s_[:2, 2:5, 5:], np.s_[::2, 1::2], np.s_[:3, 2:6], np.s_[:3, 4:], np.s_[:, ::-1]]
)
def test_gradient_of_slices_that_may_cover_an_axis(parts):
    gradient = tg.grad(lambda x: sum(tg.sin(x[:, part]).sum() for part in parts))
    x = np.random.default_rng(0).normal(size=(5, 7))
    np.testing.assert_allclose(tg.jit(gradient)(x), gradient(x))
