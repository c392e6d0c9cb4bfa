import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.graphs import make_random_network, make_training_step
from tests.compiler.threads import force_thread_count, randomize_partitions
from tinygrad_ml import nn
from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime import native, thread_pool
from tinygrad_ml.compiler.runtime.driver import get_driver_source

THREAD_COUNTS = (1, 2, 3, 8, 16)


def make_mlp():
    tg.seed(0)
    return nn.MLP(203, [160, 90, 9])


def train_mlp(model=None, invalid_row=None, row_count=640):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(640, 203)).astype(np.float32), rng.integers(9, size=640)
    if invalid_row is not None:
        y[invalid_row] = 9
    loop = BatchLoop(make_training_step(model or make_mlp()))
    losses = loop([x, y], np.arange(row_count), 64)
    assert "parallel on axes" in loop.kernels()
    return losses


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "tinygrad_ml worker":
            thread.join(timeout=30)
            assert not thread.is_alive()


def collect_results(run):
    results = set()
    for count in THREAD_COUNTS:
        with force_thread_count(count):
            results.add(b"".join(np.asarray(array).tobytes() for array in run()))
    return results


def test_training_is_bit_identical_with_any_thread_count():
    def train():
        model = make_mlp()
        return [train_mlp(model), *[parameter.data for parameter in model.parameters()]]

    assert len(collect_results(train)) == 1


@pytest.mark.parametrize("seed", range(4))
def test_random_partitions_are_bit_identical_with_any_thread_count(seed):
    def train():
        model, x, y = make_random_network(1000 + seed, np.float32)
        step = tg.jit(make_training_step(model))
        return [step(x, y).item() for _ in range(3)] + [p.data for p in model.parameters()]

    with randomize_partitions(seed):
        assert len(collect_results(train)) == 1


def test_failed_check_changes_no_parameter():
    expected, actual = make_mlp(), make_mlp()
    with force_thread_count(8):
        with pytest.raises((ValueError, IndexError)):
            train_mlp(actual, invalid_row=400)
        train_mlp(expected, row_count=384)
    for parameters in zip(actual.parameters(), expected.parameters(), strict=True):
        np.testing.assert_array_equal(*[parameter.data for parameter in parameters])


def test_failed_callback_changes_no_state():
    state, rng = tg.Value(np.ones((300, 300))), np.random.default_rng(0)

    @tg.jit
    def update(x, matrix):
        state.data = np.tanh(state.data @ x)
        return np.linalg.cholesky(matrix * np.tanh(x @ x).max())

    x = rng.normal(size=(300, 300))
    with force_thread_count(3):
        update(x, np.eye(3))
        expected = state.data.copy()
        with pytest.raises(np.linalg.LinAlgError):
            update(x, -np.eye(3))
    assert "parallel on axes" in update.kernels()
    np.testing.assert_array_equal(state.data, expected)


def test_loop_body_shares_the_pool_of_its_outer_program():
    def compute(x, w):
        return tg.scan(lambda h, row: (tg.tanh(h @ w + row), None), tg.tanh(x @ w), x[:4])[0] @ w

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(128, 200)), rng.normal(size=(200, 200)) / 20
    run_job = thread_pool.ThreadPool.run_job
    with (
        force_thread_count(3),
        mock.patch.object(
            thread_pool.ThreadPool, "run_job", autospec=True, side_effect=run_job
        ) as spy,
    ):
        np.testing.assert_allclose(tg.jit(compute)(x, w), compute(x, w), atol=1e-10)
    assert spy.call_count > 1
    assert len({(call.args[0], call.args[2]) for call in spy.call_args_list}) == 1


def test_python_threads_train_concurrently():
    with force_thread_count(8), ThreadPoolExecutor(3) as executor:
        expected = train_mlp()
        for losses in executor.map(train_mlp, [make_mlp() for _ in range(3)]):
            np.testing.assert_array_equal(losses, expected)


@pytest.mark.parametrize("count", [1, 3])
def test_workers_start_on_demand_and_exit_when_idle(count):
    join_workers()
    compiled, x = tg.jit(lambda x: x @ x), np.ones((200, 200))
    with (
        force_thread_count(count),
        mock.patch.object(threading, "Thread", wraps=threading.Thread) as thread_class,
    ):
        for run_count in (1, 2):
            np.testing.assert_array_equal(compiled(x), x @ x)
            join_workers()
            assert thread_class.call_count == run_count * (count - 1)


def test_isolated_short_call_starts_no_worker():
    compiled, x = tg.jit(lambda x: x @ x), np.ones((100, 100), np.float32)
    with (
        force_thread_count(3),
        mock.patch.object(thread_pool, "_MIN_CYCLES_PER_STARTED_THREAD", 1_000_000),
        mock.patch.object(threading, "Thread", wraps=threading.Thread) as thread_class,
        ThreadPoolExecutor(1) as executor,  # a new thread, which has run no job
    ):
        np.testing.assert_array_equal(executor.submit(compiled, x).result(), x @ x)
    assert "parallel on axes" in compiled.kernels()
    assert "tinygrad_ml worker" not in [call.kwargs["name"] for call in thread_class.call_args_list]


def test_caller_runs_the_tasks_of_workers_that_cannot_start():
    with force_thread_count(3):
        expected = train_mlp()
        join_workers()
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            np.testing.assert_array_equal(train_mlp(), expected)


def test_program_runs_at_interpreter_shutdown():
    code = (
        "import atexit, numpy as np, tinygrad_ml as tg; tg.set_num_threads(3);"
        "f, x = tg.jit(lambda x: (x @ x).sum()), np.ones((200, 200));"
        "f(x); atexit.register(lambda: print(int(f(x))))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == (f"{200**3}\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_forked_child_starts_its_own_workers():
    with force_thread_count(3):
        expected = train_mlp()
        if (child := os.fork()) == 0:
            try:
                with mock.patch.object(threading, "Thread", wraps=threading.Thread) as thread_class:
                    is_equal = np.array_equal(train_mlp(), expected)
                os._exit(0 if is_equal and thread_class.call_count >= 2 else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("aarch64-unknown-linux-gnu", ["ldar", "stlr", "dmb", "\tyield", "sched_yield"]),
        ("arm64-apple-darwin", ["ldar", "stlr", "dmb", "\tyield", "sched_yield"]),
        ("x86_64-pc-windows-msvc", ["cmpxchg", "pause", "SwitchToThread"]),
    ],
)
def test_driver_compiles_for_other_platforms(triple, expected):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = Target(triple, "generic", "")
    module = llvm.parse_assembly(get_driver_source(target))
    module.triple = triple
    assembly = native.create_target_machine(target).emit_assembly(module)
    assert [word for word in expected if word not in assembly] == []
