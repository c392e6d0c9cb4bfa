"""Splits a reduction into partial results, one for each chunk of a reduced axis, and their sum.

This reassociates the reduction, so the chunk count must never depend on the thread count.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Access, Buffer, Kernel, Statement
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.candidates import list_layouts
from tinygrad_ml.compiler.scheduling.tiling import list_tilings
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64


def split_reduction(
    kernel: Kernel, axis: int, chunk_count: int, target: Target
) -> tuple[Kernel, Kernel]:
    """Return the kernel of the partial results, whose axis 0 is the chunk, and the combining one.

    `chunk_count` must divide the size of the reduced loop axis `axis`.
    """
    reduction, *epilogue = kernel.statements
    sizes, column_axis = kernel.sizes, kernel.tiling.column_axis
    dtype = reduction.target.buffer.dtype
    # Partial sums are combined in float64, so that a long sum keeps its accuracy.
    partial_dtype = FLOAT64 if reduction.op == "sum" and dtype == FLOAT32 else dtype
    partials = Buffer((chunk_count, *sizes), partial_dtype)
    partials.layout = layout = next(
        layout
        for layout in list_layouts(partials.shape, partial_dtype.itemsize, target.cache_line_bytes)
        if layout[0 if column_axis is None else column_axis + 1] == 1
    )

    chunk_size = reduction.loop_sizes[axis] // chunk_count
    reduced_sizes = list(reduction.reduced_sizes)
    reduced_sizes[axis - len(sizes)] = chunk_size
    operands = [
        a._replace(strides=(a.strides[axis] * chunk_size, *a.strides)) for a in reduction.operands
    ]
    partial_reduction = replace(
        reduction,
        sizes=partials.shape,
        operands=tuple(operands),
        target=Access(partials, 0, layout),
        reduced_sizes=tuple(reduced_sizes),
    )
    combination = Statement(
        "max" if reduction.op == "max" else "sum",
        sizes,
        (Access(partials, 0, (*layout[1:], layout[0])),),
        reduction.target,
        (chunk_count,),
    )

    tiling = kernel.tiling
    shifted_axes = {
        name: getattr(tiling, name) + 1
        for name in ("column_axis", "row_axis", "vector_axis")
        if getattr(tiling, name) is not None
    }
    partial = Kernel(
        _cast_result(partial_reduction, dtype), {partials}, tiling._replace(**shifted_axes)
    )
    combining = Kernel(
        [*_cast_result(combination, partial_dtype), *epilogue], kernel.stored_buffers
    )
    vector_axis = len(sizes) if column_axis is None else column_axis
    combining.tiling = next(
        tiling
        for tiling in list_tilings(combining, target)
        if (tiling.column_axis, tiling.vector_axis) == (column_axis, vector_axis)
    )
    return partial, combining


def _cast_result(reduction: Statement, dtype: np.dtype[Any]) -> list[Statement]:
    """Return statements that compute `reduction` in `dtype`, and cast it to its target's dtype."""
    if dtype == reduction.target.buffer.dtype:
        return [reduction]
    result = Buffer(reduction.sizes, dtype).get_full_access()
    cast = Statement("cast", reduction.sizes, (result,), reduction.target)
    return [replace(reduction, target=result), cast]


def estimate_chunk_cycles(kernel: Kernel) -> float:
    """Return the extra cost of each chunk: to finish, store and reload a partial result."""
    tiling = kernel.tiling
    is_horizontal = tiling.vector_axis != tiling.column_axis
    return 20 + math.prod(kernel.sizes) * (4 if is_horizontal else 6 / tiling.lane_count)
