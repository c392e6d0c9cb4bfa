"""A program with machine code and memory of its own, ready to run."""

import ctypes
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Buffer, Kernel
from tinygrad_ml.compiler.runtime import allocation
from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner
from tinygrad_ml.compiler.runtime.callbacks import Callback, make_callback
from tinygrad_ml.compiler.runtime.compile_cache import CompiledProgram, compile_graph
from tinygrad_ml.compiler.runtime.driver import Job, get_driver
from tinygrad_ml.compiler.runtime.loop_runner import LoopRunner
from tinygrad_ml.compiler.runtime.task_tables import TaskTables
from tinygrad_ml.compiler.runtime.thread_pool import run_parallel_job
from tinygrad_ml.compiler.scheduling.parallel_cost import estimate_best_thread_count
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph


class Executable:
    """Owns the temporaries and constants. The caller supplies port memory with `bind_buffer`."""

    def __init__(self, source: Graph | CompiledProgram) -> None:
        compiled = compile_graph(source) if isinstance(source, Graph) else source
        self.program, self._functions, self._loop_bodies = compiled
        kernels = self.program.kernels
        all_accesses = [kernel.get_accesses() for kernel in kernels]
        self._arguments = (ctypes.c_int64 * sum(map(len, all_accesses)))()
        # For each allocation, the index in `_arguments` and the byte offset of each pointer to it.
        self._relocations: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
        calls: list[tuple[int, int]] = []
        index = 0
        for function, accesses in zip(self._functions, all_accesses, strict=True):
            calls.append((function.address, ctypes.addressof(self._arguments) + 8 * index))
            for buffer, offset, _ in accesses:
                relocation = (index, offset * buffer.dtype.itemsize)
                self._relocations[self.program.get_allocation(buffer)].append(relocation)
                index += 1

        port_buffers = self.program.port_buffers
        buffers = [buffer for buffer in self._relocations if buffer not in port_buffers]
        blocks = allocation.allocate_blocks([buffer.nbytes for buffer in buffers])
        self._blocks = dict(zip(buffers, blocks, strict=True))
        for buffer, block in self._blocks.items():
            if buffer.constant_data is not None:
                allocation.view_block(block, buffer, buffer.shape)[...] = buffer.constant_data
            self.bind_buffer(buffer, block.address)

        stages = self.program.parallel_stages
        self._tuner = ThreadCountTuner(estimate_best_thread_count(stages)) if stages else None
        self._exceptions: list[BaseException] = []  # of a callback that failed
        self._callbacks = {
            index: self._make_callback(kernel)
            for index, kernel in enumerate(kernels)
            if kernel.is_callback
        }
        for index, callback in self._callbacks.items():
            calls[index] = (calls[index][0], ctypes.addressof(callback))

        self.task_tables = TaskTables(self.program, calls)
        self.job = Job(*self.task_tables.get_stage_table(1), target_batch_count=1)
        self._job_address = ctypes.addressof(self.job)
        self._driver = get_driver()

    def _make_callback(self, kernel: Kernel) -> Callback:
        if kernel not in self._loop_bodies:
            return make_callback(kernel.statements[0], self._get_array, self._exceptions)
        make_body = partial(Executable, self._loop_bodies[kernel])
        runner = LoopRunner(kernel.statements[0], make_body, self._get_array, self._tuner)
        return Callback(runner, self._exceptions)

    def list_pointer_addresses(self, buffer: Buffer) -> list[int]:
        """Return the address of every kernel argument that accesses `buffer`."""
        start = ctypes.addressof(self._arguments)
        return [start + 8 * index for index, _ in self._relocations.get(buffer, ())]

    def bind_buffer(self, buffer: Buffer, address: int) -> None:
        """Point every kernel argument that accesses `buffer` at the memory at `address`."""
        for index, offset in self._relocations.get(buffer, ()):
            self._arguments[index] = address + offset

    def run(self) -> None:
        """Run `job`. If a check or a callback fails, raise; that batch has changed no port."""
        if self._tuner:
            failed_call = run_parallel_job(self.job, self.task_tables, self._tuner)
        else:
            failed_call = self._driver.run_job(self._job_address)
        if failed_call:
            kernel_index = self.task_tables.get_kernel_index(failed_call)
            if kernel_index in self._callbacks:
                raise self._exceptions.pop()
            check = self.program.kernels[kernel_index].statements[-1]
            invalid_value = self._get_array(check.target.buffer, (1,))
            primitives.check(invalid_value, np.array([False]), *check.static_params)

    def _get_array(self, buffer: Buffer, shape: Shape) -> Any:
        """Return a view of the temporary `buffer`. `shape` is its shape plus axes of size 1."""
        return allocation.view_block(
            self._blocks[self.program.get_allocation(buffer)], buffer, shape
        )
