"""Compares compiled code with eager code on seeded random programs.

The tests run a few seeds. For a long run: python -m tests.compiler.fuzz FIRST_SEED COUNT [CPU]
CPU is avx2 or sse2, which the host must support, or avx512, arm or apple, which run on any host.
"""

import contextlib
import dataclasses
import sys
from unittest import mock

import numpy as np

import tinygrad_ml as tg
from tests.compiler.graphs import make_random_network, make_training_step
from tests.compiler.guard_pages import GuardPageAllocator
from tests.compiler.random_products import make_product_program
from tests.compiler.threads import force_thread_count, randomize_partitions
from tests.engine.random_programs import generate_program
from tinygrad_ml.compiler.ir import target
from tinygrad_ml.compiler.passes import lower, rematerialize
from tinygrad_ml.compiler.passes.algebra import (
    one_hot,
    products,
    reassociate,
    split_joins,
    symmetry,
)
from tinygrad_ml.compiler.scheduling import blocking, search, tiling

CPUS = {"avx2": ("haswell", "+avx,+avx2,+fma"), "sse2": ("x86-64", "+sse2")}
SIMULATED_CPUS = {
    "avx512": target.Target("x86_64-unknown-linux-gnu", "znver4", "+avx,+avx2,+avx512f"),
    "arm": target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    "apple": target.Target("arm64-apple-darwin", "apple-m1", "+neon"),
}


@dataclasses.dataclass(frozen=True)
class SimulatedTarget(target.Target):
    """A CPU with another one's sizes. LLVM splits vectors that are wider than its registers."""

    vector_bytes: int
    register_count: int
    cache_line_bytes: int
    l1_bytes: int
    l2_bytes: int


def simulate_target(cpu, /, **overrides):
    """Return a target that has the schedules of `cpu`. `overrides` replaces fields."""
    names = [field.name for field in dataclasses.fields(SimulatedTarget)]
    return SimulatedTarget(**{name: getattr(cpu, name) for name in names} | overrides)


def get_named_target(name):
    """Return the target for a key of `CPUS` or `SIMULATED_CPUS`; None if the host cannot run it."""
    host = target.get_host_target()
    if name in SIMULATED_CPUS:
        return simulate_target(SIMULATED_CPUS[name], **dataclasses.asdict(host))
    if f"+{name}" not in host.features.split(","):
        return None
    return target.Target(host.triple, *CPUS[name])


def make_strided_copy(array, rng):
    """Return a copy of `array` with permuted, negative and non-unit strides."""
    order = rng.permutation(array.ndim)
    steps = tuple(slice(None, None, rng.choice([1, -1, 2])) for _ in order)
    base = np.zeros([2 * array.shape[axis] for axis in order], array.dtype)
    view = base[(..., *steps)][(..., *[slice(array.shape[axis]) for axis in order])]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view


def inject_non_finite(array, rng):
    array = array.copy()
    array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return array


def assert_program_matches_eager(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.float64, np.float32)[seed % 2]
    function, inputs = generate_program(seed, steps=int(rng.integers(3, 14)), dtype=dtype)
    with_gradients = tg.value_and_grad(lambda inputs: function(*inputs))
    compiled = tg.jit(with_gradients)
    corrupted_index = rng.integers(len(inputs))
    for arrays in (
        [make_strided_copy(x, rng) for x in inputs],
        [
            inject_non_finite(x, rng) if index == corrupted_index else x
            for index, x in enumerate(inputs)
        ],
    ):
        with np.errstate(all="ignore"):
            value, gradients = with_gradients(arrays)
        actual_value, actual_gradients = compiled(arrays)
        tolerance = 1e-10 if dtype is np.float64 else 1e-3
        for actual, expected in zip(
            [actual_value, *actual_gradients], [value, *gradients], strict=True
        ):
            assert np.result_type(actual) == np.result_type(expected)
            message = "\n".join(function.steps)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)


@contextlib.contextmanager
def lower_size_thresholds(cpu):
    """Make small programs take the paths of large ones. Yield the target to compile for."""
    with (
        mock.patch.object(lower, "_MAX_FILLED_ELEMENT_COUNT", 0),
        mock.patch.object(rematerialize, "_MIN_DUPLICATED_BYTES", 0),
        mock.patch.object(search, "_MIN_RESTART_CYCLES", 0),
        mock.patch.object(tiling, "_MIN_SHORT_TILE_SAVING", 0),
        mock.patch.object(
            tiling, "_select_register_tile", tiling._select_register_tile.__wrapped__
        ),
        mock.patch.object(blocking, "_SUM_BLOCK_STEP_COUNT", 2),
        mock.patch.dict(blocking._MAX_FLOAT32_TERM_COUNTS, sum=3, dot=12),
    ):
        yield simulate_target(cpu or target.get_host_target(), l1_bytes=512, l2_bytes=2048)


@contextlib.contextmanager
def override_conditions(cpu=None, partition_seed=None, guard_side="after", acts_large=False):
    """Compile for `cpu`, with guard pages. With `partition_seed`, partition even tiny kernels."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(GuardPageAllocator(guard_side))
        if acts_large:
            cpu = stack.enter_context(lower_size_thresholds(cpu))
        if cpu is not None:
            stack.enter_context(mock.patch.object(target, "get_host_target", lambda: cpu))
        if partition_seed is not None:
            stack.enter_context(randomize_partitions(partition_seed))
            stack.enter_context(force_thread_count(3))
        yield


@contextlib.contextmanager
def force_algebraic_rewrites():
    """Apply them to tiny arrays too, and where they save nothing."""
    with (
        mock.patch.object(reassociate, "MIN_SAVED_COST", -1e12),
        mock.patch.object(products, "MIN_COMPRESSION", 1),
        mock.patch.object(symmetry, "estimate_triangular_cost", lambda *sizes: 0),
        mock.patch.object(one_hot, "MIN_AXIS_SIZE", 2),
        mock.patch.object(split_joins, "MIN_ELEMENT_COUNT", 0),
    ):
        yield


def check_program(seed, cpu=None):
    with (
        override_conditions(
            cpu, seed if seed % 3 == 0 else None, ("before", "after")[seed // 2 % 2], seed % 5 < 2
        ),
        force_algebraic_rewrites() if seed % 5 == 0 else contextlib.nullcontext(),
    ):
        assert_program_matches_eager(seed)


def check_products(seed, cpu=None):
    """Compare a random program of products, with every algebraic rewrite that is valid applied."""
    rng, (function, shapes) = np.random.default_rng(seed), make_product_program(seed)
    dtype, tolerance = ((np.float64, 1e-10), (np.float32, 1e-4))[seed % 2]
    inputs = [(rng.normal(size=s) * (rng.random(s) < 0.9)).astype(dtype) for s in shapes]
    corrupted = [inject_non_finite(x, rng) if rng.random() < 0.3 else x for x in inputs]
    compiled = tg.jit(function)
    conditions = override_conditions(cpu, seed if seed % 3 == 0 else None)
    with conditions, force_algebraic_rewrites(), np.errstate(all="ignore"):
        for arrays in (inputs, corrupted):
            for actual, expected in zip(compiled(arrays), function(arrays), strict=True):
                scale = np.abs(expected).max(initial=1, where=np.isfinite(expected))
                np.testing.assert_allclose(actual, expected, 0, tolerance * scale, strict=True)


def check_network(seed, cpu=None):
    """Compare three training steps of a random network."""
    losses = []
    for transform in (tg.jit, lambda step: step):
        with override_conditions(cpu, seed if seed % 4 < 2 else None, acts_large=seed % 5 < 3):
            model, x, y = make_random_network(seed)
            step = transform(make_training_step(model))
            losses.append([step(x, y).item() for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-7, err_msg=f"seed {seed}\n{model}")


if __name__ == "__main__":
    first_seed, seed_count = map(int, sys.argv[1:3])
    cpu = None
    if sys.argv[3:] and (cpu := get_named_target(sys.argv[3])) is None:
        sys.exit(f"this host cannot run code for {sys.argv[3]}")
    failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        try:
            check_program(seed, cpu)
            check_products(seed, cpu)
            if seed % 20 == 0:
                check_network(seed // 20, cpu)
        except AssertionError as error:
            failure_count += 1
            print(f"seed {seed}: {error}", flush=True)
    print(f"{seed_count - failure_count} of {seed_count} programs agree")
    sys.exit(bool(failure_count))
