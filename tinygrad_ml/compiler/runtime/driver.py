"""The Python side of `driver.ll`: its structures and entry points."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.ir.target import Target, get_host_target
from tinygrad_ml.compiler.runtime import native

# By the start of the target triple: the instruction that frees a spinning core's resources.
_SPIN_LOOP_HINTS = {
    "x86": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
    "arm64": "call void @llvm.aarch64.hint(i32 1)",
}


class Job(ctypes.Structure):
    """Mirrors `%Job` in `driver.ll`, which describes the fields."""

    __slots__ = ()  # a misspelt field raises, instead of becoming an attribute
    _fields_ = [
        ("stages_start", c_void_p),
        ("stages_end", c_void_p),
        ("slots", c_void_p),
        ("target_batch_count", c_int64),
        ("completed_batch_count", c_int64),
        ("row_indices", c_void_p),
        ("row_index_port", c_void_p),
        ("row_index_nbytes", c_int64),
        ("results", c_void_p),
        ("result_port", c_void_p),
        ("result_nbytes", c_int64),
        ("cursors_start", c_void_p),
        ("cursors_end", c_void_p),
    ]

    def set_cursors(self, cursors: NDArray[np.int64]) -> None:
        """Use the rows of `cursors`, which the caller keeps alive, as `%Cursor` structures."""
        self.cursors_start = cursors.ctypes.data
        self.cursors_end = cursors.ctypes.data + cursors.nbytes


class Slot(ctypes.Structure):
    """Mirrors `%Slot` in `driver.ll`. Python sets only the lock."""

    _fields_ = [("state", c_int64 * 5), ("lock", c_void_p), ("padding", c_int64 * 10)]


class Driver:
    """`run_job(job_address)` returns the address of the kernel call that failed, or None."""

    def __init__(self) -> None:
        target = get_host_target()
        self._functions = run_job, run_worker = native.compile_module(
            get_driver_source(target), ["run_job", "run_worker"], target
        )
        self.run_job = ctypes.CFUNCTYPE(c_void_p, c_void_p)(run_job.address)
        self.run_worker = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int64)(run_worker.address)


def get_driver_source(target: Target) -> str:
    source = files(__package__).joinpath("driver.ll").read_text()
    hints = [hint for prefix, hint in _SPIN_LOOP_HINTS.items() if target.triple.startswith(prefix)]
    source = source.replace("call void @hint_spin_loop()", "".join(hints))
    return source.replace(
        "yield_cpu", "SwitchToThread" if "windows" in target.triple else "sched_yield"
    )


@cache
def get_driver() -> Driver:
    return Driver()
