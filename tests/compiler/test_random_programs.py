import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tests.compiler.graphs import make_random_network, make_training_step, schedule_function
from tests.compiler.guard_pages import GuardPageAllocator
from tests.engine.random_programs import generate_program
from tinygrad_ml.compiler.codegen.kernel import emit_module
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime import allocation, native


def get_target_or_skip(name):
    return name and (fuzz.get_named_target(name) or pytest.skip(f"this CPU has no {name}"))


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, 12 * n + i) for n, name in enumerate([None, *fuzz.CPUS]) for i in range(12)]
    + [(name, 36 + 6 * n + i) for n, name in enumerate(fuzz.SIMULATED_CPUS) for i in range(6)],
)
def test_random_program_matches_eager(name, seed):
    fuzz.check_program(seed, get_target_or_skip(name))


@pytest.mark.parametrize(
    ("seed", "name"), list(enumerate([None] * 6 + [*fuzz.CPUS] * 2 + [*fuzz.SIMULATED_CPUS]))
)
def test_random_network_training_matches_eager(seed, name):
    fuzz.check_network(seed, get_target_or_skip(name))


@pytest.mark.parametrize("seed", range(3))
def test_code_generates_for_arm64(seed):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    function, inputs = generate_program(seed)
    model, x, y = make_random_network(seed, np.float32)
    with fuzz.override_conditions(partition_seed=seed or None):
        kernels = schedule_function(make_training_step(model), x, y, target=arm).kernels
    kernels += schedule_function(tg.grad(function), *inputs, target=arm).kernels
    module = llvm.parse_assembly(emit_module(kernels, arm))
    module.triple = arm.triple
    assert "fmla" in native.create_target_machine(arm).emit_assembly(module)


def test_long_float32_sum_is_as_accurate_as_numpy():
    x = np.random.default_rng(0).uniform(1, 2, 3_000_001).astype(np.float32)
    exact = x.sum(dtype=np.float64)
    error = abs(float(tg.jit(tg.sum)(x)) - exact)
    assert error <= max(abs(float(x.sum()) - exact), np.spacing(np.float32(exact)) / 2)


def test_canary_detects_out_of_bounds_store():
    with pytest.raises(AssertionError, match="out-of-bounds store"), GuardPageAllocator("after"):
        allocation.allocate_block(8)[8] = 0


@pytest.mark.parametrize(("side", "offset"), [("before", "-1"), ("after", "len(block)")])
def test_guard_page_faults_on_out_of_bounds_load(side, offset):
    code = (
        "import ctypes; from tests.compiler.guard_pages import GuardPageAllocator;"
        f"block = GuardPageAllocator('{side}').allocate_block(8); print('ready', flush=True);"
        f"ctypes.string_at(block.address + {offset}, 1)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    is_fault = process.returncode < 0 or "access violation" in process.stderr  # POSIX or Windows
    assert process.stdout == "ready\n" and is_fault


def test_masked_and_aligned_copies_do_not_share_code():
    def slice_and_pad(x):
        return x[:, :9], tg.pad(x[:, :9], [(0, 0), (7, 0)])

    x = np.arange(17 * 16, dtype=np.float32).reshape(17, 16)
    with GuardPageAllocator("after"):
        for actual, expected in zip(tg.jit(slice_and_pad)(x), slice_and_pad(x), strict=True):
            np.testing.assert_array_equal(actual, expected)
