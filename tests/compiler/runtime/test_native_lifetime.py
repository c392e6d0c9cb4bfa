"""Machine code is freed after its last use. Failures are crashes, so each test is a subprocess."""

import os
import subprocess
import sys

import pytest

PREAMBLE = """
import gc, os, signal, threading
import llvmlite.binding as llvm
import numpy as np
import tinygrad_ml as tg

def compile_shapes(sizes):
    for size in sizes:
        assert tg.jit(lambda x: x + 1)(np.zeros(size)).sum() == size

def count_open_engines():
    gc.collect()
    return sum(type(item) is llvm.ExecutionEngine and not item.closed for item in gc.get_objects())

class Model:
    def __init__(self):
        self.weight = tg.Value(np.ones(7))
        self.step = tg.jit(lambda x: (self.weight * x).sum())
        self.step(np.ones(7))
"""


def run_script(script):
    command = [sys.executable, "-X", "faulthandler", "-c", PREAMBLE + script]
    return subprocess.check_output(command, text=True, timeout=120).split()


def test_function_in_reference_cycle_is_freed_by_the_collector():
    script = """
model = Model()
compile_shapes(range(100, 134))
print(count_open_engines())
del model
print(count_open_engines())
"""
    count_before, count_after = map(int, run_script(script))
    assert count_after == count_before - 1


def test_function_is_callable_from_a_finalizer_in_its_cycle():
    script = """
Model.__del__ = lambda self: print(self.step(np.full(7, 2.0)).item())
model = Model()
compile_shapes(range(100, 134))
del model
gc.collect()
"""
    assert run_script(script) == ["14.0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_compiles_after_fork_during_a_call_into_llvm():
    script = """
import warnings
warnings.simplefilter("ignore")
compile_shapes([3])
inside_llvm = threading.Event()

def hold_llvm_lock():
    with llvm.ffi.lib._lock:
        inside_llvm.set()
        threading.Event().wait(0.5)

threading.Thread(target=hold_llvm_lock).start()
inside_llvm.wait()
if not os.fork():
    signal.alarm(30)
    compile_shapes([5])
    os._exit(0)
print(os.wait()[1])
"""
    assert run_script(script) == ["0"]
