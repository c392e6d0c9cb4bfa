"""A routine: a fixed list of microkernel calls, which `callback.ll` runs on each matrix of a stack.

An algorithm records the calls once, on NumPy views whose addresses and strides they then use.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_ml.compiler.codegen import microkernels
from tinygrad_ml.compiler.codegen.microkernels import MAX_OPERAND_COUNT, TILE_SIZE, Microkernel
from tinygrad_ml.compiler.ir import target as targets
from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime import allocation, native
from tinygrad_ml.compiler.runtime.parallel_routines import ParallelRoutine
from tinygrad_ml.engine.core.types import Shape

type View = NDArray[Any]

MIN_PARALLEL_MULTIPLY_ADD_COUNT = 2_000_000  # of one stage
_TASK_WIDTH, _MAX_TASK_COUNT = 48, 32
_COPY_COST = 8  # of an element, in multiply-adds

_compiled_microkernels: dict[tuple[Microkernel, Target], native.NativeFunction] = {}


class Routine(ctypes.Structure):
    """Mirrors `%Routine` in `callback.ll`. The default one has no calls."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("calls", "calls_end", "offsets", "offsets_end", "offsets_stride")
    ]


class RoutineBuilder:
    """Records a routine, and owns its workspaces and tables.

    Args:
        stacks: The operands and the result, of shape (..., rows, columns), which broadcast.
    """

    def __init__(self, stacks: list[View]) -> None:
        batch_shape = np.broadcast_shapes(*[stack.shape[:-2] for stack in stacks])
        indices = np.indices(batch_shape).reshape(len(batch_shape), int(np.prod(batch_shape)))
        # Row i holds 0, for workspaces, and then the byte offset of matrix i of each stack.
        self._offsets = np.zeros((indices.shape[1], 1 + len(stacks)), np.int64)
        for index, stack in enumerate(stacks, 1):
            strides = np.broadcast_to(stack, batch_shape + stack.shape[-2:]).strides[:-2]
            self._offsets[:, index] = np.array(strides, np.int64) @ indices
        self.matrices = [stack[(0,) * (stack.ndim - 2)] for stack in stacks]
        self._microkernels: list[Microkernel] = []
        self._calls: list[list[int]] = []
        self._owned_arrays: list[View] = []
        self._stages: list[list[int]] = [
            [0]
        ]  # as in `ParallelRoutine`; the last one has no end yet
        self._parallel_multiply_add_count, self._is_in_task = 0, False

    def call(self, emit: Callable[..., None], *views: View, options: tuple[Any, ...] = ()) -> None:
        """Record a call of the microkernel `emit`, unless an operand is empty."""
        if not all(view.size for view in views):
            return
        words = [*views[0].shape, views[1].shape[1] if views[1:] else 0]
        for view in views:
            stack_indices = (
                i for i, matrix in enumerate(self.matrices, 1) if np.may_share_memory(view, matrix)
            )
            words += [view.ctypes.data, next(stack_indices, 0), *view.strides]
        self._calls.append(words + [0] * 4 * (MAX_OPERAND_COUNT - len(views)))
        self._microkernels.append(Microkernel(emit, tuple(view.dtype for view in views), options))

    def split_tasks(self, size: int, multiply_add_count: int) -> Iterator[slice]:
        """Yield parts of `size` indices, in whole tiles. Their calls may run in parallel.

        Those calls must not reject an operand. The parts never depend on the thread count.
        """
        is_small = multiply_add_count < MIN_PARALLEL_MULTIPLY_ADD_COUNT or size <= _TASK_WIDTH
        if is_small or self._is_in_task:
            yield slice(0, size)
            return
        width = _TASK_WIDTH * -(-size // (_TASK_WIDTH * _MAX_TASK_COUNT))
        self._start_stage(is_parallel=True)
        for start in range(0, size, width):
            yield slice(start, start + width)
            self._stages[-1].append(len(self._calls))
        self._stages[-1].pop()
        self._start_stage(is_parallel=False)
        self._parallel_multiply_add_count += multiply_add_count

    def _start_stage(self, is_parallel: bool) -> None:
        self._stages[-1].append(len(self._calls))
        self._stages.append([len(self._calls)])
        self._is_in_task = is_parallel

    def add_constant(self, array: View) -> View:
        self._owned_arrays.append(array)
        return array

    def allocate_workspace(self, shape: Shape, dtype: DTypeLike) -> View:
        """Return zeros of `shape` rounded up to whole tiles, with aligned, contiguous rows."""
        row_count, column_count = (size + -size % TILE_SIZE for size in shape)
        line_size = targets.get_host_target().cache_line_bytes // np.dtype(dtype).itemsize
        pitch = (-(-column_count // line_size) | 1) * line_size  # odd, against cache set conflicts
        buffer = Buffer((row_count, column_count), np.dtype(dtype), layout=(pitch, 1))
        return self.add_constant(allocation.allocate_array(buffer, buffer.shape))

    def copy(self, output: View, x: View, must_be_finite: bool = False) -> None:
        """Record `output[...] = x`, for any sizes, strides and float dtypes."""
        if output.strides[1] != output.itemsize:
            output, x = output.T, x.T
        parts: list[tuple[slice, slice]] = [np.s_[:, :]]
        if output.strides[1] == output.itemsize and x.itemsize in x.strides:
            is_transposed = x.strides[1] != x.itemsize
            row_count, column_count = (size - size % TILE_SIZE for size in x.shape)
            row_count = row_count if is_transposed else len(x)
            tiles = np.s_[:row_count, :column_count]
            emit = microkernels.transpose_tiles if is_transposed else microkernels.copy_rows
            for rows in self.split_tasks(row_count, 0 if must_be_finite else _COPY_COST * x.size):
                self.call(emit, output[tiles][rows], x[tiles][rows], options=(must_be_finite,))
            parts = [np.s_[:row_count, column_count:], np.s_[row_count:, :]]
        for part in parts:
            views = output[part], x[part]
            if len(views[0]) > views[0].shape[1]:  # so that the inner loop is the longer one
                views = views[0].T, views[1].T
            self.call(microkernels.copy_elements, *views, options=(must_be_finite,))

    def load(self, x: View, dtype: DTypeLike, workspace: View | None = None) -> View:
        """Copy `x` to a workspace, and pad it as part of an identity matrix."""
        if workspace is None:
            workspace = self.allocate_workspace(x.shape, dtype)
        row_count, column_count = workspace.shape
        if column_count > x.shape[1]:
            strip = np.eye(row_count, TILE_SIZE, TILE_SIZE - column_count, dtype)
            self.copy(workspace[:, -TILE_SIZE:], self.add_constant(strip))
        if row_count > x.shape[0]:
            strip = np.eye(TILE_SIZE, column_count, row_count - TILE_SIZE, dtype)
            self.copy(workspace[-TILE_SIZE:], self.add_constant(strip))
        self.copy(workspace[: x.shape[0], : x.shape[1]], x)
        return workspace

    def load_strided(self, x: View, dtype: DTypeLike) -> View:
        """As `load`, for a square matrix that is only read, and may have any strides."""
        if len(x) % TILE_SIZE == 0 and x.dtype == dtype and x.itemsize in x.strides:
            return x
        return self.load(x.T, dtype).T if x.strides[0] == x.itemsize else self.load(x, dtype)

    def store(self, output: View, workspace: View, must_be_finite: bool = False) -> None:
        """Copy `workspace` to `output` without its padding."""
        self.copy(output, workspace[: output.shape[0], : output.shape[1]], must_be_finite)

    def build(self) -> Routine | ParallelRoutine:
        """Compile the microkernels. The routine is valid while this builder lives."""
        target = targets.get_host_target()
        distinct = dict.fromkeys(self._microkernels)
        if missing := [each for each in distinct if (each, target) not in _compiled_microkernels]:
            source = microkernels.emit_microkernels(missing, target)
            names = [f"m{index}" for index in range(len(missing))]
            functions = native.compile_module(source, names, target)
            for microkernel, function in zip(missing, functions, strict=True):
                _compiled_microkernels.setdefault((microkernel, target), function)
        addresses = [_compiled_microkernels[each, target].address for each in self._microkernels]
        calls = self.add_constant(np.column_stack([addresses, self._calls]).astype(np.int64))
        self._start_stage(is_parallel=False)
        self._calls.clear()
        if count := self._parallel_multiply_add_count:
            stages = [bounds for bounds in self._stages if bounds[0] < bounds[-1]]
            return ParallelRoutine(calls, self._offsets, stages, count)
        calls_start, offsets_start = calls.ctypes.data, self._offsets.ctypes.data
        return Routine(
            calls_start,
            calls_start + calls.nbytes,
            offsets_start,
            offsets_start + self._offsets.nbytes,
            self._offsets.strides[0],
        )
