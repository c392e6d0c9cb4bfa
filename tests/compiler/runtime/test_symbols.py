import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler import fuzz
from tinygrad_ml.compiler.ir.target import get_host_target
from tinygrad_ml.compiler.runtime import native, symbols

# The frame is larger than any kernel's scratch memory, and `frem` becomes a call of `fmod`.
SOURCE = """
declare double @cosh(double)
define double @f(double %x) {
  %frame = alloca [200000 x i8], align 64
  store volatile double %x, ptr %frame
  %y = call double @cosh(double %x)
  %z = frem double %y, %x
  ret double %z
}
"""


@pytest.mark.parametrize(
    ("triple", "added_names"),
    [
        ("x86_64-unknown-linux-gnu", []),
        ("aarch64-unknown-linux-gnu", []),
        ("arm64-apple-darwin", []),
        ("x86_64-pc-windows-msvc-elf", ["__chkstk"]),
    ],
)
def test_lists_declared_symbols_and_those_that_the_back_end_adds(triple, added_names):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(codemodel="large")
    module = llvm.parse_assembly(SOURCE)
    module.triple = triple
    names = symbols.list_undefined_symbols(machine.emit_object(module))
    assert sorted(names) == [*added_names, "cosh", "fmod"]


def test_function_with_a_large_frame_calls_the_c_library():
    (function,) = native.compile_module(SOURCE, ["f"], get_host_target())
    actual = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(function.address)(3.0)
    assert actual == pytest.approx(np.cosh(3.0) - 9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_of_the_c_library_resolves(dtype):
    def call_all(x, y):
        names = ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "floor")
        return [getattr(np, name)(x) for name in names] + [x**y, np.arctan2(x, y), y % x]

    x, y = np.array([0.25, 0.5], dtype), np.array([1.3, -2.7], dtype)
    compiled = tg.jit(call_all)
    with fuzz.override_conditions(fuzz.get_named_target("sse2")):  # there `floor` is a call too
        np.testing.assert_allclose(compiled(x, y), call_all(x, y), rtol=1e-6)
    assert "callback" not in compiled.kernels()


def test_unresolved_symbol_raises():
    with pytest.raises(tg.CompileError, match="calls 'missing_function', which neither"):
        native.compile_module(SOURCE.replace("cosh", "missing_function"), ["f"], get_host_target())


def test_unknown_object_format_raises():
    with pytest.raises(tg.CompileError, match="only 64-bit"):
        native.link_object_code(b"\x7fELF\x01\x01" + bytes(100), [], get_host_target())
