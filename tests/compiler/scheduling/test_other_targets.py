"""The schedules of AVX-512 and Arm CPUs, run as code for the host."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tests.compiler.graphs import schedule_function
from tinygrad_ml.compiler.codegen.kernel import emit_module
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook
from tinygrad_ml.compiler.scheduling.partitioning import make_partition


@pytest.mark.parametrize(("name", "lane_count"), [("avx512", 16), ("arm", 4), ("apple", 4)])
def test_product_uses_the_lanes_and_registers_of_the_simulated_cpu(name, lane_count):
    rng, programs = np.random.default_rng(0), []
    x, y = (rng.normal(size=shape).astype(np.float32) for shape in [(97, 301), (301, 131)])
    with (
        fuzz.override_conditions(fuzz.get_named_target(name)),
        compilation_hook.set(lambda graph, optimized, program: programs.append(program)),
    ):
        actual = tg.jit(lambda x, y: x @ y)(x, y)
    np.testing.assert_allclose(actual, x.astype(float) @ y, atol=2e-4)
    tiling = next(kernel.tiling for kernel in programs[0].kernels if kernel.reduction)
    assert tiling.vector_lane_count == lane_count
    assert tiling.row_count * tiling.column_count > 16  # more accumulators than AVX2 has registers


@pytest.mark.parametrize("name", fuzz.SIMULATED_CPUS)
def test_factorizations_match_numpy(name):
    rng = np.random.default_rng(0)
    factor, right_side = rng.normal(size=(45, 45)), rng.normal(size=(45, 19))
    matrix = factor @ factor.T + 45 * np.eye(45)
    with fuzz.override_conditions(fuzz.get_named_target(name)):
        solve = tg.jit(lambda a, b: (np.linalg.cholesky(a), np.linalg.solve(a, b)))
        lower, solution = solve(matrix, right_side)
    np.testing.assert_allclose(lower, np.linalg.cholesky(matrix), atol=1e-12)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_side), atol=1e-12)


@pytest.mark.parametrize(
    ("triple", "cpu", "expected"),
    [
        ("arm64-apple-darwin25.0.0", "generic", 128),
        ("aarch64-unknown-linux-gnu", "apple-m2", 128),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 64),
        ("x86_64-apple-darwin24.0.0", "skylake", 64),
    ],
)
def test_task_boundaries_are_aligned_to_the_cache_line(triple, cpu, expected):
    target = Target(triple, cpu, "")
    (kernel,) = schedule_function(tg.exp, np.ones(1000, np.float32), target=target).kernels
    assert 4 * make_partition(kernel, (0,), target).index_range.alignment == expected


@pytest.mark.parametrize(("name", "prefetches"), [("arm", True), ("apple", False)])
def test_product_prefetches_only_rows_that_are_more_than_a_line_apart(name, prefetches):
    x, target = np.ones((4000, 32), np.float32), fuzz.SIMULATED_CPUS[name]
    kernels = schedule_function(lambda x, y: x.T @ y, x, x, target=target).kernels
    assert ("llvm.prefetch" in emit_module(kernels, target)) == prefetches
