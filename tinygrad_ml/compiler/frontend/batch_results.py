"""The results of a batch loop. After each batch, native code copies one record of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.compilation import CompiledCapture
from tinygrad_ml.compiler.runtime.allocation import allocate_block
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.utils import trees

_FIELD_ALIGNMENT = 64  # bytes

type Segments = Sequence[tuple[ResultRecord, int]]  # each record, with its number of batches


class ResultRecord:
    """Binds the ports of a step's result arrays to consecutive fields of one block of memory.

    Args:
        compiled: The step.
        first_port: The index of the port of the first array.
        result: The traced result: a node, or a tree of them.
    """

    def __init__(self, compiled: CompiledCapture, first_port: int, result: Any) -> None:
        nodes: list[Node] = trees.get_leaves(result)
        self.structure = trees.map_leaves(lambda node: 0, result)
        self.shapes, self.dtypes = [node.shape for node in nodes], [node.dtype for node in nodes]
        self.row_type = repr(self.structure), [(node.shape[1:], node.dtype) for node in nodes]
        self.offsets, self.nbytes = [], 0
        buffers = compiled.port_buffers[first_port : first_port + len(nodes)]
        for node in nodes:
            self.offsets.append(self.nbytes + -self.nbytes % _FIELD_ALIGNMENT)
            self.nbytes = self.offsets[-1] + int(np.prod(node.shape)) * node.dtype.itemsize
        self.block = allocate_block(self.nbytes)
        for buffer, offset in zip(buffers, self.offsets, strict=True):
            compiled.executable.bind_buffer(buffer, self.block.address + offset)


def allocate_results(segments: Segments, pass_count: int) -> np.ndarray[Any, Any]:
    """Return memory for all records. For a result that is one array, it is their concatenation."""
    first, last = segments[0][0], segments[-1][0]
    if first is not last and first.row_type != last.row_type:
        raise make_compile_error("the shape of each row's result depends on the batch size")
    if first.structure != 0:
        return np.empty((pass_count, sum(r.nbytes * count for r, count in segments)), np.uint8)
    length = sum([count * (record.shapes[0] or (1,))[0] for record, count in segments])
    return np.empty((pass_count * length, *first.shapes[0][1:]), first.dtypes[0])


def unpack_results(results: np.ndarray[Any, Any], segments: Segments) -> Any:
    """Return the step's result, with each array concatenated over the batches."""
    first = segments[0][0]
    if first.structure == 0:
        return results
    fields: list[list[Any]] = [[] for _ in first.shapes]
    for records in results:
        start = 0
        for record, count in segments:
            for index, field in enumerate(fields):
                shape, dtype = record.shapes[index] or (1,), record.dtypes[index]
                strides = record.nbytes, *np.empty(shape, dtype).strides
                offset = start + record.offsets[index]
                field += list(np.ndarray((count, *shape), dtype, records, offset, strides))
            start += count * record.nbytes
    return trees.replace_leaves(first.structure, map(np.concatenate, fields))
