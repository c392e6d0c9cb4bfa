"""Tracing undoes its own writes to Python state, and never another thread's."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn

TIMEOUT = 20


@contextmanager
def write_during_trace(write):
    """Yield a function that blocks, on its first call, until another thread has run `write`."""
    requested, finished = threading.Semaphore(0), threading.Semaphore(0)

    def work():
        requested.acquire(timeout=TIMEOUT)
        write()
        finished.release(1000)

    def wait_for_write():
        requested.release()
        finished.acquire(timeout=TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)
        yield wait_for_write


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "write",
    [
        lambda state: state["log"].append(5),
        lambda state: state.update(log=[5]),
        lambda state: state["log"].__iadd__([5]),
    ],
)
def test_entries_from_another_thread_stay(write):
    state = {"log": [], "k": 2}
    with write_during_trace(lambda: write(state)) as wait_for_write:
        compiled = tg.jit(lambda x: wait_for_write() or x * state["k"] + sum(state["log"]))
        assert [compiled(1.0), compiled(2.0), compiled(3.0)] == [7, 9, 11]
    assert state["log"] == [5] and compiled.kernels()


def test_thread_that_runs_no_user_code():
    log = []

    def append_in_thread(x):
        thread = threading.Thread(target=log.append, args=(1,))
        thread.start(), thread.join()
        return x

    assert tg.jit(append_in_thread)(1.0) == 1 and log == [1]


def test_compile_error_undoes_only_own_writes():
    state = types.SimpleNamespace(call_count=0, log=[], status="running")

    def write():
        state.log.append("other")
        state.status = "stopped"

    with write_during_trace(write) as wait_for_write:

        def count_call(x):
            state.call_count += 1
            state.log.append(x)
            wait_for_write()
            return state.status

        with pytest.raises(tg.CompileError, match="call_count"):
            tg.jit(count_call)(np.ones(2))
    assert vars(state) == {"call_count": 0, "log": ["other"], "status": "stopped"}


def test_exception_while_tracing_keeps_other_writes():
    state = {"log": []}
    with write_during_trace(lambda: state["log"].append(1)) as wait_for_write:
        with pytest.raises(KeyError):
            tg.jit(lambda: wait_for_write() or state["absent"])()
        assert state == {"log": [1]}


def test_fit_keeps_other_writes():
    state, x = {"log": [], "k": 2}, np.ones((4, 3), np.float32)
    with write_during_trace(lambda: state["log"].append(1)) as wait_for_write:

        def loss(prediction, target):
            return wait_for_write() or nn.mse_loss(prediction, target) * state["k"]

        history = tg.fit(nn.Linear(3, 1), x, x[:, 0], loss=loss, epochs=1)
    assert history.compiled and state["log"] == [1]


def test_thread_local_state_is_read_for_the_calling_thread():
    local = threading.local()
    compiled = tg.jit(lambda x: x * getattr(local, "k", 1))
    assert compiled(1.0) == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: setattr(local, "k", 2) or compiled(1.0)).result() == 2
    assert compiled(1.0) == 1
