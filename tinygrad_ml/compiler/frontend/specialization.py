"""A function compiled for one argument signature and one state of the Python that it reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tinygrad_ml.compiler.frontend.arguments import Arguments, describe_signature
from tinygrad_ml.compiler.frontend.budget import estimate_cost
from tinygrad_ml.compiler.frontend.capture import (
    Capture,
    capture_function,
    disable_garbage_collection,
)
from tinygrad_ml.compiler.frontend.compilation import CompiledCapture
from tinygrad_ml.compiler.frontend.results import Results
from tinygrad_ml.compiler.ir.kernels import get_row_major_strides
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder, GuardFailure
from tinygrad_ml.engine import random
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node, Port
from tinygrad_ml.engine.tracing.trace import Trace

# The reason applies if the snapshot lists no change.
STATE_GUARD_FAILURE = GuardFailure("no_grad() or the random stream")
_MAX_IMPLICIT_READ_BYTES = 2**21  # copying more takes longer than the eager overhead


class Specialization:
    """Traces and compiles `function(*args, **kwargs)`, and generates the code that calls it.

    `is_implicit` is for code that replaces a part of an eager program; see `CompiledCapture`.

    Attributes:
        run: `run(args, kwargs)` returns the result, or a `GuardFailure` with no side effect.
            With a third argument True, it skips the guards on Python state: the call that was
            traced is valid whatever has changed since.
        signature: A summary of the arguments.
        cost: The estimated cost of compiling the call, and of running it eagerly.
        reuse_error: Why the specialization is valid only for the call that was traced, or None.

    Raises:
        CompileError: If compiled code could not give the eager result.
    """

    @disable_garbage_collection()  # until the graph has been freed
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_implicit: bool = False,
    ) -> None:
        builder = CodeBuilder()
        arguments = Arguments(function, args, kwargs, builder)
        results: Results
        inputs: dict[Node, str]

        def run_function(trace: Trace) -> list[Port]:
            nonlocal results, inputs
            results = Results(arguments.call(function, trace), trace, builder, arguments.variables)
            inputs = arguments.get_used_inputs(results.nodes)
            ports = [Port(node, None, get_row_major_strides(node.shape)) for node in inputs]
            return ports + [Port(None, node) for node in results.nodes]

        passed = [*arguments.proxies.values()]
        capture = capture_function(run_function, arguments.snapshot, passed)
        self.reuse_error = capture.reuse_error
        if is_implicit:
            _check_is_transparent(capture)
        self.signature = describe_signature(args, kwargs)
        self.cost = estimate_cost(capture.nodes, self.signature.input_size)
        self.compiled = compiled = CompiledCapture(
            capture, passed, keep_layouts=True, is_implicit=is_implicit
        )
        del compiled.values[: len(passed)]  # later calls pass their own, so do not retain these
        _emit_call(builder, compiled, arguments, [*inputs.values()], results)
        run = builder.define_function("args, kwargs, is_traced_call=False")
        self.run = partial(_run_with_stream_lock, run) if compiled.uses_global_stream else run


def _check_is_transparent(capture: Capture) -> None:
    """Raise unless compiled code would be faster, and do all that the eager function does."""
    if capture.snapshot.has_output:
        raise make_compile_error("the function prints, logs or uses a file")
    # A call may compare or copy all of this data, even if it reads only one row of a table.
    byte_count = capture.snapshot.estimate_compared_bytes() + sum(
        access.value.size * access.value.dtype.itemsize
        for access in capture.state_accesses
        if access.field == "_data" and access.output is access.input
    )
    if byte_count > _MAX_IMPLICIT_READ_BYTES:
        raise make_compile_error(f"the function reads {byte_count} bytes of state")


def _emit_call(
    builder: CodeBuilder,
    compiled: CompiledCapture,
    arguments: Arguments,
    input_variables: list[str],
    results: Results,
) -> None:
    """Emit what follows the arguments' guards: state guards, the native call and the result."""
    bind, captured, input_count = builder.bind_object, compiled.values, len(input_variables)
    value_names = [arguments.variables[proxy] for proxy in arguments.proxies.values()]
    value_names += map(bind, captured)
    arrays = [compiled.allocate_port(index) for index in range(input_count + len(results.nodes))]

    arguments.emit_aliasing_guard(captured)
    validity_test = compiled.format_validity_test(builder)
    builder.add_guard(f"{validity_test} or is_traced_call", STATE_GUARD_FAILURE)
    gradient_failure = GuardFailure("the Values that have a gradient")
    compiled.state.emit_prologue(builder, value_names, gradient_failure)
    for array, variable in zip(arrays, input_variables, strict=False):
        builder.add_lines(f"{bind(array)}[...] = {variable}")
    completed_count = f"{bind(compiled.executable.job)}.completed_batch_count"
    builder.add_lines(f"{completed_count} = 0", f"try: {bind(compiled.executable.run)}()")
    # KeyboardInterrupt is raised just after the native call, and must not skip the epilogue.
    epilogue = compiled.state.get_epilogue(builder, value_names)
    builder.add_lines("finally:", f" if {completed_count}: {epilogue}")
    results.emit_return(arrays[input_count:], captured)


def _run_with_stream_lock(run: Callable[..., Any], *args: Any) -> Any:
    with random.lock:
        return run(*args)
