"""Runs the body of `scan`, `cond` or `while_loop` in the driver's native loop.

The body works in the memory of the enclosing program. After each iteration, the driver moves the
pointers to the row ports on by one row.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.ir.kernels import Buffer, Statement
from tinygrad_ml.compiler.ir.loop_program import LoopExit, LoopPort, LoopProgram
from tinygrad_ml.compiler.runtime.autotuner import ThreadCountTuner
from tinygrad_ml.compiler.runtime.job_slicing import JobSlicer
from tinygrad_ml.compiler.runtime.sharded_body import ShardedBody, select_shard_count
from tinygrad_ml.engine.core.types import Shape


class LoopRunner:
    """The Python function of a loop's callback statement.

    Args:
        statement: The statement, whose static parameter is a `LoopProgram`.
        make_body: Returns a new `Executable` of the body.
        get_array: Returns a view of a temporary buffer of the enclosing program.
        outer_tuner: That of the enclosing program. The body selects its own thread count.
    """

    def __init__(
        self,
        statement: Statement,
        make_body: Callable[[], Any],
        get_array: Callable[[Buffer, Shape], NDArray[Any]],
        outer_tuner: ThreadCountTuner | None,
    ) -> None:
        self._outer_tuner = outer_tuner
        self._loop: LoopProgram = statement.static_params[0]
        self._bodies = [make_body() for _ in range(select_shard_count(self._loop))]
        self._sharded = ShardedBody(self._bodies) if len(self._bodies) > 1 else None
        self._job = (self._sharded or self._bodies[0]).job
        self._slicer = JobSlicer(self._sharded or self._bodies[0])
        self._count, *arrays = [get_array(x.buffer, x.buffer.shape) for x in statement.operands]
        ports = dict(zip([p for p in self._loop.ports if all(p.shape)], arrays, strict=True))
        self._zero_filled = [
            array.reshape(self._loop.length, -1)
            for port, array in ports.items()
            if port.needs_zeros
        ]
        self._row_ports = [  # each with the address of its first row, and the bytes of a row
            (port.buffer, array.ctypes.data, port.buffer.nbytes)
            for port, array in ports.items()
            if port.has_rows
        ]
        self._cursors = [self._bind_ports(body, ports) for body in self._bodies]

    def _bind_ports(self, body: Any, arrays: dict[LoopPort, NDArray[Any]]) -> NDArray[np.int64]:
        """Bind the ports of `body`, and return the cursors of its job."""
        for port, array in arrays.items():
            body.bind_buffer(port.buffer, array.ctypes.data)
        cursors = [
            (address, -nbytes if self._loop.reverse else nbytes)
            for buffer, _, nbytes in self._row_ports
            for address in body.list_pointer_addresses(buffer)
        ]
        body.job.set_cursors(table := np.array(cursors, np.int64))
        return table

    def __call__(self) -> None:
        if count := int(self._count):
            start_time = time.perf_counter()
            count = self._run_iterations(count)
            if self._outer_tuner is not None:
                self._outer_tuner.exclude_seconds(time.perf_counter() - start_time)
        if count < self._loop.length:
            for rows in self._zero_filled:
                rows[count:] = 0

    def _run_iterations(self, count: int) -> int:
        """Run at most `count` iterations, and return how many completed."""
        first_row = count - 1 if self._loop.reverse else 0
        for buffer, address, nbytes in self._row_ports:
            for body in self._bodies:
                body.bind_buffer(buffer, address + first_row * nbytes)
        batch_count = self._sharded.start_run(count) if self._sharded else count
        self._job.completed_batch_count = 0
        try:
            while self._job.completed_batch_count < batch_count:
                self._slicer.run_slice(batch_count)
        except LoopExit:
            return self._job.completed_batch_count
        return count
