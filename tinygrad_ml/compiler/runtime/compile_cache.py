"""Compiles a graph to machine code, and caches both whole programs and single kernels."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.codegen.kernel import emit_module
from tinygrad_ml.compiler.ir import target as targets
from tinygrad_ml.compiler.ir.kernels import Kernel, Program
from tinygrad_ml.compiler.ir.loop_program import LoopProgram
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime.callbacks import get_callback_kernel
from tinygrad_ml.compiler.runtime.native import NativeFunction, compile_module, link_object_code
from tinygrad_ml.compiler.runtime.program_store import StoredProgram, find_entry
from tinygrad_ml.engine.tracing.graph import Graph

# If set, called with the traced graph, the optimised graph and the program of each compilation.
compilation_hook: ContextVar[Callable[[Graph, Graph, Program], None] | None] = ContextVar(
    "compilation_hook", default=None
)
_kernel_cache: WeakValueDictionary[tuple[str, Target], NativeFunction] = WeakValueDictionary()


class CompiledProgram(NamedTuple):
    program: Program
    functions: list[NativeFunction]  # one for each of `program.kernels`
    loop_bodies: dict[Kernel, CompiledProgram]  # for each kernel that runs a loop


class _CacheKey:
    """A graph and a target, compared by structure."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self._key = (graph.get_cache_key(), target)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CacheKey) and self._key == other._key


def compile_graph(graph: Graph) -> CompiledProgram:
    """Optimise, schedule and compile a traced graph for the host CPU."""
    optimized = pipeline.optimize_graph(graph)
    target = targets.get_host_target()
    if any(node.calls_user_code for node in optimized.nodes):
        compiled = _compile_program(optimized, target)  # a cache would keep the user's objects
    else:
        compiled = _compile_cached_program(_CacheKey(optimized, target))
    if hook := compilation_hook.get():
        hook(graph, optimized, compiled.program)
    return compiled


@lru_cache(maxsize=32)  # so that equal models, as in cross-validation, compile once
def _compile_cached_program(key: _CacheKey) -> CompiledProgram:
    return _compile_program(key.graph, key.target)


def _compile_program(graph: Graph, target: Target) -> CompiledProgram:
    entry = find_entry(graph, target)
    if entry and (stored := entry.load()):
        functions = _link_stored_kernels(stored, target)
        return _attach_functions(stored.program, stored.kernel_indices, functions)

    program = pipeline.schedule_graph(graph, target)
    text_indices: dict[str, int] = {}  # kernels that differ only in their buffers share a function
    kernel_indices = {
        kernel: text_indices.setdefault(_format_kernel_key(kernel), len(text_indices))
        for kernel in _iterate_generated_kernels(program)
    }
    kernels = {index: kernel for kernel, index in kernel_indices.items()}
    functions = _compile_kernels(
        {text: kernels[index] for text, index in text_indices.items()}, target, entry is None
    )
    if entry:
        modules: dict[bytes, dict[int, str]] = {}
        for index, function in enumerate(functions):
            modules.setdefault(function.object_code, {})[index] = function.symbol
        entry.store(StoredProgram(program, kernel_indices, [*text_indices], modules))
    return _attach_functions(program, kernel_indices, functions)


def _get_loop_body(kernel: Kernel) -> Program | None:
    loop = kernel.statements[0].static_params[0] if kernel.is_callback else None
    return loop.body if isinstance(loop, LoopProgram) else None


def _iterate_generated_kernels(program: Program) -> Iterator[Kernel]:
    for kernel in program.kernels:
        if not kernel.is_callback:
            yield kernel
        elif body := _get_loop_body(kernel):
            yield from _iterate_generated_kernels(body)


def _format_kernel_key(kernel: Kernel) -> str:
    return kernel.format_text({a: f"p{i}" for i, a in enumerate(kernel.get_accesses())})


def _attach_functions(
    program: Program, kernel_indices: dict[Kernel, int], functions: list[NativeFunction]
) -> CompiledProgram:
    own_functions = [
        get_callback_kernel() if kernel.is_callback else functions[kernel_indices[kernel]]
        for kernel in program.kernels
    ]
    loop_bodies = {
        kernel: _attach_functions(body, kernel_indices, functions)
        for kernel in program.kernels
        if (body := _get_loop_body(kernel))
    }
    return CompiledProgram(program, own_functions, loop_bodies)


def _compile_kernels(
    kernels: dict[str, Kernel], target: Target, uses_disk_cache: bool
) -> list[NativeFunction]:
    """Return the function of each kernel. `kernels` maps a key's text to a kernel that has it."""
    functions = {text: f for text in kernels if (f := _kernel_cache.get((text, target)))}
    if missing := [text for text in kernels if text not in functions]:
        source = emit_module([kernels[text] for text in missing], target)
        names = [f"k{index}" for index in range(len(missing))]
        compiled = compile_module(source, names, target, uses_disk_cache=uses_disk_cache)
        for text, function in zip(missing, compiled, strict=True):
            functions[text] = _kernel_cache[text, target] = function
    return [functions[text] for text in kernels]


def _link_stored_kernels(stored: StoredProgram, target: Target) -> list[NativeFunction]:
    """Return the function of each of `stored.kernel_texts`."""
    keys = [(text, target) for text in stored.kernel_texts]
    functions = {index: f for index, key in enumerate(keys) if (f := _kernel_cache.get(key))}
    for object_code, symbols in stored.modules.items():
        if missing := [index for index in symbols if index not in functions]:
            linked = link_object_code(object_code, [symbols[index] for index in missing], target)
            for index, function in zip(missing, linked, strict=True):
                functions[index] = _kernel_cache[keys[index]] = function
    return [functions[index] for index in range(len(keys))]
