"""What the CPU can do: multiply-adds on one core, and a matrix product on all of them."""

import ctypes

import numpy as np
import workloads

from tinygrad_ml.compiler.codegen.builder import PTR, Builder, Reg, Type
from tinygrad_ml.compiler.ir.target import get_host_target
from tinygrad_ml.compiler.runtime import native

ACCUMULATOR_COUNT, ITERATION_COUNT = 12, 2_000_000


def measure_peak(workload):
    """GFLOP/s of independent float32 multiply-adds, on the widest vectors."""
    b, memory = Builder(), Reg(PTR, "%memory")
    vector = Type("float", get_host_target().vector_bytes // 4)
    pointers = [b.gep(memory, 64 * n) for n in range(ACCUMULATOR_COUNT + 1)]
    factor, *accumulators = [b.load(vector, pointer) for pointer in pointers]
    with b.loop(0, ITERATION_COUNT, carried=accumulators):
        accumulators[:] = [
            b.intrinsic("fmuladd", factor, factor, accumulator) for accumulator in accumulators
        ]
    for accumulator, pointer in zip(accumulators, pointers, strict=False):
        b.store(accumulator, pointer)
    b.append("ret void")
    source = f"define void @spin({memory}) {{\n{b.get_body()}\n}}\n" + "\n".join(b.declarations)
    (code,) = native.compile_module(source, ["spin"], get_host_target())
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    buffer = ctypes.create_string_buffer(64 * len(pointers))
    seconds = min(workloads.time_call(spin, buffer) for _ in range(50))
    yield 2 * vector.lane_count * ACCUMULATOR_COUNT * ITERATION_COUNT / seconds / 1e9


def measure_product_peak(workload):
    return workloads.time_product(np.asarray)
