"""Prints the compiler's intermediate representations."""

from collections.abc import Callable

from tinygrad_ml.compiler.codegen.kernel import emit_module
from tinygrad_ml.compiler.frontend.jit import jit
from tinygrad_ml.compiler.ir.kernels import Program
from tinygrad_ml.compiler.ir.target import get_host_target
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook
from tinygrad_ml.engine.tracing.graph import Graph


def print_stages[**P](function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Compile and run `function` once, and print its graph, optimised graph, kernels and LLVM IR.

    Args:
        function: A function that `tg.jit` accepts.
        *args: The positional arguments of the call.
        **kwargs: The keyword arguments of the call.

    Raises:
        CompileError: If `function` cannot be compiled.
    """
    with compilation_hook.set(_print_compilation):
        jit(function)(*args, **kwargs)


def _print_compilation(graph: Graph, optimized_graph: Graph, program: Program) -> None:
    stages = {
        "graph": graph,
        "optimised graph": optimized_graph,
        "kernels": program,
        "LLVM IR": emit_module(
            [k for k in program.kernels if not k.is_callback], get_host_target()
        ),
    }
    for title, stage in stages.items():
        print(f"=== {title} ===\n{stage}\n")
