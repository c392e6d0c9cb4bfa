"""Runs a step on consecutive batches in native code, without returning to Python for each."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.batch_results import (
    ResultRecord,
    allocate_results,
    unpack_results,
)
from tinygrad_ml.compiler.frontend.budget import Cost, estimate_cost
from tinygrad_ml.compiler.frontend.capture import (
    Capture,
    TraceBody,
    capture_function,
    disable_garbage_collection,
)
from tinygrad_ml.compiler.frontend.compilation import CompiledCapture
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.compiler.ir.kernels import get_row_major_strides
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder
from tinygrad_ml.compiler.runtime.job_slicing import JobSlicer
from tinygrad_ml.compiler.runtime.locks import ForkSafeLockMixin
from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.tracing.errors import UnguardableError, make_compile_error
from tinygrad_ml.engine.tracing.graph import Node, Port
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves


class BatchLoop(ForkSafeLockMixin):
    """The compiled form of `[step(*(array[batch] for array in arrays)) for batch in batches]`."""

    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__()
        self._step = step
        self._runners: dict[Any, _BatchRunner] = {}
        self.on_compilation: Callable[[Cost], None] | None = None

    def __call__(
        self,
        arrays: Sequence[Any],
        row_indices: Any,
        batch_size: int,
        on_progress: Callable[[int], Any] | None = None,
        get_batch_limit: Callable[[], int] | None = None,
    ) -> Any:
        """Run the step on each batch of `row_indices`.

        If a run-time check fails, the Values stay as they were after the previous batch.

        Args:
            arrays: The step's arguments, each of shape (row_count, ...).
            row_indices: Shape (index_count,), or (pass_count, index_count). Each pass ends with
                its own partial batch.
            batch_size: The number of indices in a full batch.
            on_progress: Called with the number of completed batches.
            get_batch_limit: Called before each native call, while the Values are up to date.
                Returns the maximum number of batches for that call, at least 1.

        Returns:
            The concatenated results, or one element per batch if the step returns a scalar.
            For a tuple or a dict of results, each is concatenated.

        Raises:
            IndexError: If `row_indices` is empty or out of range.
            CompileError: If the step cannot be compiled. No Value has changed then.
        """
        if mode.trace is not None or mode.observer is not None:
            raise make_compile_error(
                "a loop over batches cannot be compiled while it is traced or observed"
            )
        row_indices = np.ascontiguousarray(row_indices, np.int64)
        _validate_row_indices(row_indices, min(map(len, arrays)))
        arrays = [a if a.flags.aligned else a.copy() for a in arrays]
        length = row_indices.shape[-1] if row_indices.shape[-1] % batch_size else row_indices.size
        full_batch_count, remainder = divmod(length, batch_size)
        with self._lock:
            # Both sizes are compiled before either runs, so that a CompileError changes nothing.
            sizes = [(batch_size, full_batch_count), (remainder, 1)]
            segments = [
                (self._get_runner(arrays, size), batch_count)
                for size, batch_count in sizes
                if size * batch_count
            ]
            pass_count = row_indices.size // length
            records = [(runner.record, batch_count) for runner, batch_count in segments]
            results = allocate_results(records, pass_count)
            row_index_address, result_address, completed_count = (
                _get_address(row_indices),
                _get_address(results),
                0,
            )
            for runner, batch_count in segments * pass_count:
                job = runner.compiled.executable.job
                job.row_indices, job.results = row_index_address, result_address
                runner.run(batch_count, completed_count, on_progress, get_batch_limit)
                row_index_address += batch_count * job.row_index_nbytes
                result_address += batch_count * job.result_nbytes
                completed_count += batch_count
        return unpack_results(results, records)

    def _get_runner(self, arrays: Sequence[Any], batch_size: int) -> _BatchRunner:
        key = (batch_size, *[(a.shape[1:], a.strides, a.dtype) for a in arrays])
        runner = self._runners.get(key)
        if runner is None or not runner.is_ready():
            keep_layouts = any(other.is_ready() for other in self._runners.values())
            runner = self._runners[key] = _BatchRunner(self._step, arrays, batch_size, keep_layouts)
            runner.is_ready()
            if self.on_compilation is not None:
                self.on_compilation(runner.cost)
        for buffer, array in zip(runner.compiled.port_buffers[1:], arrays, strict=False):
            runner.compiled.executable.bind_buffer(buffer, _get_address(array))
        return runner

    def kernels(self) -> str:
        """Return the kernels that run for a full batch, as text."""
        return str(next(iter(self._runners.values())).compiled.executable.program)


class _BatchRunner:
    """The loop for one batch size. Its ports are the row indices, the arrays and the results.

    `keep_layouts` keeps the layouts of the runner for the other size, with which it alternates.
    """

    @disable_garbage_collection()
    def __init__(
        self, step: Callable[..., Any], arrays: Sequence[Any], batch_size: int, keep_layouts: bool
    ) -> None:
        self._batch_size = batch_size
        capture = _capture_step(step, lambda trace: self._trace_step(trace, step, arrays))
        self.cost = estimate_cost(capture.nodes, batch_size * sum(a[0].size for a in arrays))
        self.compiled = compiled = CompiledCapture(capture, [], keep_layouts)
        builder = CodeBuilder()
        builder.add_lines(f"return {compiled.format_validity_test(builder)}")
        self._is_valid = builder.define_function()
        if not compiled.is_repeatable:
            raise make_compile_error(
                "the step leaves gradients for the next one. Call zero_grad() in it."
            )
        self._row_indices = compiled.allocate_port(0)
        self.record = ResultRecord(compiled, len(arrays) + 1, self._traced_result)
        del self._traced_result  # it refers to the whole graph
        job = compiled.executable.job
        job.row_index_port, job.row_index_nbytes = (
            self._row_indices.base.address,
            self._row_indices.nbytes,
        )
        job.result_port, job.result_nbytes = self.record.block.address, self.record.nbytes
        self._slicer = JobSlicer(compiled.executable)

    def _trace_step(
        self, trace: Trace, step: Callable[..., Any], arrays: Sequence[Any]
    ) -> list[Port]:
        row_indices = trace.add_input((self._batch_size,), np.int64)
        ports, batch = [Port(row_indices, None)], []
        for array in arrays:
            base = trace.add_input((), array.dtype)
            ports.append(Port(base, None))
            strides = tuple([stride // array.itemsize for stride in array.strides])
            shape = (self._batch_size, *array.shape[1:])
            gathered = trace.add_node(
                Node("rows", (base, row_indices), (strides,), shape, array.dtype)
            )
            batch.append(Tracer(gathered, trace))
        self._traced_result = map_leaves(lambda leaf: trace.to_node(get_data(leaf)), step(*batch))
        nodes = get_leaves(self._traced_result)
        return [*ports, *(Port(None, node, get_row_major_strides(node.shape)) for node in nodes)]

    def is_ready(self) -> bool:
        with self._get_stream_lock():
            return self._is_valid() and self.compiled.state.run_prologue(self.compiled.values)

    def _get_stream_lock(self) -> AbstractContextManager[Any]:
        return random.lock if self.compiled.uses_global_stream else nullcontext()

    def run(
        self,
        batch_count: int,
        progress_offset: int,
        on_progress: Callable[[int], Any] | None,
        get_batch_limit: Callable[[], int] | None,
    ) -> None:
        """Run `batch_count` batches from the job's addresses, and report the progress."""
        compiled, job = self.compiled, self.compiled.executable.job
        job.completed_batch_count = 0
        while (completed_count := job.completed_batch_count) < batch_count:
            stop = batch_count
            if get_batch_limit is not None:
                stop = min(stop, completed_count + get_batch_limit())
            with self._get_stream_lock():
                if not compiled.state.run_prologue(compiled.values):
                    raise RuntimeError(
                        "a gradient or a dtype was changed while the batch loop was running"
                    )
                try:
                    self._slicer.run_slice(stop)
                finally:
                    if job.completed_batch_count > completed_count:
                        compiled.state.run_epilogue(compiled.values)
            if on_progress is not None:
                on_progress(progress_offset + job.completed_batch_count)


def _capture_step(step: Callable[..., Any], body: TraceBody) -> Capture:
    """Return a reusable trace of `step`. Retry once: a first trace may fill a library's cache."""

    def capture_reusable(snapshot: Snapshot) -> Capture:
        capture = capture_function(body, snapshot, [])
        if capture.reuse_error:
            raise capture.reuse_error
        return capture

    roots: dict[str, object] = {"the step": step}
    first_snapshot = Snapshot(roots)
    try:
        try:
            return capture_reusable(first_snapshot)
        except UnguardableError as error:
            if not error.is_transient:
                raise
        return capture_reusable(Snapshot(roots))
    except UnguardableError:
        first_snapshot.restore()
        raise


def _validate_row_indices(row_indices: np.ndarray[Any, Any], row_count: int) -> None:
    if not row_indices.size:
        raise IndexError("row_indices must not be empty")
    unsigned = row_indices.view(np.uint64)  # a negative index becomes a large one
    if unsigned.max() >= row_count:
        invalid_index = row_indices.flat[unsigned.argmax()]
        raise IndexError(f"row_indices must be in [0, {row_count}), got {invalid_index}")


def _get_address(array: Any) -> int:
    return array.__array_interface__["data"][0]
