"""Runs a step on a sequence of batches: as native code if it compiles, and eagerly otherwise."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64
from tinygrad_ml.training.batching import iterate_batches, split_indices
from tinygrad_ml.training.structures import concatenate_results
lazy from tinygrad_ml.compiler.frontend.batch_loop import BatchLoop
lazy from tinygrad_ml.compiler.frontend.budget import CompileBudget
lazy from tinygrad_ml.engine.tracing.errors import CompileError

type ProgressCallback = Callable[[int], None]  # receives the number of completed batches

_ELEMENTS_PER_CONVERSION = 1 << 18


def ignore_progress(batch_count: int) -> None:
    """Do nothing. This is the default progress callback."""


class Loop:
    """Calls `step(*batch)`, which returns a scalar or arrays of rows, for each batch."""

    def __init__(
        self,
        step: Callable[..., Any],
        jit: bool,
        on_compile_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.step, self._on_compile_error = step, on_compile_error
        self._native_loop = BatchLoop(step) if jit else None

    @property
    def compiled(self) -> bool:
        """Whether the loop runs as native code."""
        return self._native_loop is not None

    def report_costs(self, budget: CompileBudget) -> None:
        """Charge each later compilation to `budget`."""
        if self._native_loop is not None:
            self._native_loop.on_compilation = budget.record_compilation

    def __call__(
        self,
        arrays: tuple[np.ndarray, ...],
        row_indices: np.ndarray,
        batch_size: int,
        on_progress: ProgressCallback = ignore_progress,
        get_batch_limit: Callable[[], int] | None = None,
    ) -> Any:
        """Return the concatenated results. A 2-D `row_indices` has one epoch per row.

        `get_batch_limit` is called before a batch, and returns the batch count until its next call.
        """
        is_native = all(a.flags.aligned and a.dtype == _get_native_dtype(a.dtype) for a in arrays)
        if is_native and row_indices.dtype == np.int64:
            return self._run(arrays, row_indices, batch_size, on_progress, get_batch_limit)

        # Indices, and data such as float16, are converted in chunks of batches, never whole.
        batch_element_count = batch_size * (1 if is_native else sum(a[0].size for a in arrays))
        chunk_size = batch_size * (1 + _ELEMENTS_PER_CONVERSION // max(batch_element_count, 1))
        results, completed_count = [], 0

        def report_progress(batch_count: int) -> None:
            on_progress(completed_count + batch_count)

        for chunk_indices in split_indices(row_indices, chunk_size):
            chunk = arrays
            if not is_native:
                chunk = tuple([to_native_dtype(array[chunk_indices]) for array in arrays])
                chunk_indices = np.arange(len(chunk_indices))
            results.append(
                self._run(chunk, chunk_indices, batch_size, report_progress, get_batch_limit)
            )
            completed_count += -(-len(chunk_indices) // batch_size)
        return concatenate_results(results)

    def _run(
        self,
        arrays: tuple[np.ndarray, ...],
        row_indices: np.ndarray,
        batch_size: int,
        on_progress: ProgressCallback,
        get_batch_limit: Callable[[], int] | None,
    ) -> Any:
        if self._native_loop is not None:
            try:
                return self._native_loop(
                    arrays, row_indices, batch_size, on_progress, get_batch_limit
                )
            except CompileError as error:
                self._native_loop = None
                if self._on_compile_error is not None:
                    self._on_compile_error(error)

        results: list[Any] = []
        for batch in iterate_batches(arrays, row_indices, batch_size):
            if get_batch_limit is not None:
                get_batch_limit()
            results.append(self.step(*batch))
            on_progress(len(results))
        return concatenate_results(results)


def to_native_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` as a contiguous array of a dtype that the processor computes in."""
    return np.ascontiguousarray(array, _get_native_dtype(array.dtype))


@cache
def _get_native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the closest dtype to `dtype` that the processor computes in."""
    if dtype.kind == "f":
        return FLOAT32 if dtype.itemsize <= 4 else FLOAT64
    return dtype.newbyteorder("=")
