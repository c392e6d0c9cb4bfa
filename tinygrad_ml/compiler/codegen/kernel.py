"""Emits each kernel as an LLVM function `i64 (ptr arguments, i64 range_start, i64 range_stop)`.

The function returns 0, or 1 if a check failed.
"""

from tinygrad_ml.compiler.codegen import cache_hints
from tinygrad_ml.compiler.codegen.builder import Builder, format_definition
from tinygrad_ml.compiler.codegen.loop_nest import (
    ARGUMENTS,
    RANGE_START,
    RANGE_STOP,
    Pointers,
    advance_pointers,
    emit_outer_loops,
    get_active_lanes,
    get_axis_range,
    load_pointers,
)
from tinygrad_ml.compiler.codegen.scalar_interpreter import emit_interpreter
from tinygrad_ml.compiler.codegen.statements import emit_statements
from tinygrad_ml.compiler.codegen.tiled_loops import emit_tiled_reduction
from tinygrad_ml.compiler.codegen.transpose import emit_transpose
from tinygrad_ml.compiler.ir.kernels import Kernel
from tinygrad_ml.compiler.ir.target import Target

_SPECIAL_KERNELS = {"scalar_program": emit_interpreter, "transpose": emit_transpose}


def emit_module(kernels: list[Kernel], target: Target) -> str:
    """Return an LLVM module in which function `k<i>` implements `kernels[i]`."""
    functions, declarations = [], set()
    for index, kernel in enumerate(kernels):
        b = Builder(f"k{index}", target.cache_line_bytes)
        emit_body = _SPECIAL_KERNELS.get(kernel.statements[0].op, _emit_loops)
        emit_body(b, kernel, load_pointers(b, kernel))
        b.append("ret i64 0")
        signature = f"i64 @{b.function_name}({ARGUMENTS}, {RANGE_START}, {RANGE_STOP})"
        functions += [format_definition(signature, b.get_body()), *b.outlined_functions]
        declarations |= b.declarations
    return "\n".join([*functions, *sorted(declarations)])


def _emit_loops(b: Builder, kernel: Kernel, pointers: Pointers) -> None:
    with emit_outer_loops(b, kernel, pointers) as inner:
        if kernel.reduction:
            emit_tiled_reduction(b, kernel, inner)
            return
        cache_hints.prefetch_gathered_row(b, kernel, inner)
        axis = kernel.tiling.column_axis
        start, stop = get_axis_range(kernel, axis)
        with b.loop(start, stop, kernel.tiling.lane_count) as column:
            lanes = get_active_lanes(b, kernel, column, stop)
            emit_statements(b, kernel, advance_pointers(b, inner, axis, column), lanes, {})
