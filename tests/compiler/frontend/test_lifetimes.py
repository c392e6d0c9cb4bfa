"""Compiled functions in several threads, after a fork, and when they are dropped."""

import gc
import multiprocessing
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn
from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
from tinygrad_ml.compiler.runtime.native import NativeFunction


def test_threads_that_share_a_function_each_get_their_own_results():
    w = Value(np.arange(64.0))
    f = tg.jit(lambda x: (w * x).sum())

    def run_worker(n):
        return [f(np.full((1 + n % 2, 64), float(n))).item() for _ in range(200)]

    with ThreadPoolExecutor(4) as pool:
        for n, results in enumerate(pool.map(run_worker, range(4))):
            assert results == [2016 * n * (1 + n % 2)] * 200


def test_threads_lose_no_update():
    count = Value(np.zeros(3))

    @tg.jit
    def increment():
        count.data += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: increment(), range(400)))
    assert count.data.tolist() == [400] * 3


def test_threads_never_make_the_same_draw():
    def draw(*batch):
        return tg.rand(20_000).sum()

    def call(f):
        return [f().item() for _ in range(300)]

    def loop():
        return BatchLoop(draw)([np.zeros(1)], np.zeros(300, int), 1).tolist()

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(call, f) for f in (draw, tg.jit(draw), tg.jit(draw))]
        draws = [x for job in [*jobs, pool.submit(loop)] for x in job.result()]
    assert len(set(draws)) == 1200


def test_threads_may_compile_at_once():
    def run_worker(n):
        return tg.jit(lambda x: (x * x).sum() + n)(np.ones(17 + n))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_worker, range(8))) == [17 + 2 * n for n in range(8)]
    assert gc.isenabled()


def test_a_thread_computes_eagerly_while_another_traces():
    w, barrier = Value(3.0), threading.Barrier(2, timeout=10)

    @tg.jit
    def f():
        w.data = 5.0
        barrier.wait(), barrier.wait()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(f)
        barrier.wait()
        assert (w * 2).item() == 6
        barrier.wait()
        done.result()
    assert w.data == 5


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles_while_the_parent_is_busy():
    x = np.ones((256, 256), np.float32)  # large enough for a second core
    w, stop = Value(x), threading.Event()
    f = tg.jit(lambda x: (w @ x).mean())

    def call_until_stopped():
        while not stop.is_set():
            f(x)

    def run_child():
        assert f(2 * x).item() == 512
        assert tg.jit(lambda x: x.sum() * 3)(np.ones(13)) == 39

    assert f(x).item() == 256
    busy = threading.Thread(target=call_until_stopped)
    busy.start()
    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    stop.set()
    busy.join()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
    assert f(x).item() == 256


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_call_is_atomic_under_keyboard_interrupt():
    first, array, last = Value(0.0), Value(np.zeros(3)), Value(0.0)

    @tg.jit
    def increment():
        for value in (first, array, last):
            value.data += 1

    increment()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    increment()
            assert first.data == array.numpy()[0] == last.data
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_decorated_function_pickles_by_name(tmp_path, monkeypatch):
    source = "import tinygrad_ml as tg\n@tg.jit\ndef double(x): return 2 * x"
    (tmp_path / "decorated.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from decorated import double

    assert double(1.0) == 2
    assert pickle.loads(pickle.dumps(double)) is double


def test_dropping_a_function_frees_its_model():
    model = nn.MLP(3, [4, 2])
    f, reference = tg.jit(model), weakref.ref(model)
    f(np.ones((2, 3)))
    del f, model
    gc.collect()
    assert reference() is None


def test_a_compiled_method_does_not_keep_every_instance_alive():
    class Net(nn.Linear):
        forward = tg.jit(nn.Linear.forward)

    nets = weakref.WeakSet()
    for _ in range(50):
        net = Net(3, 2)
        nets.add(net)
        net(np.ones((1, 3)))
    gc.collect()
    assert len(nets) <= 32


def test_native_function_count_is_bounded():
    def count_live_functions(sizes):
        for size in sizes:
            assert tg.jit(lambda x: x + 1)(np.zeros(size)).sum() == size
        gc.collect()
        return sum(type(item) is NativeFunction for item in gc.get_objects())

    assert count_live_functions(range(100, 140)) >= count_live_functions(range(140, 160))
