"""Merges loop axes that are contiguous in every buffer, once the layouts are known.

Longer loops have fewer partial tiles and vectors, and less overhead.
"""

from dataclasses import replace
from itertools import permutations

from tinygrad_ml.compiler.ir.kernels import Access, Kernel, Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.tiling import optimize_tiling


def coalesce_loops(program: Program, target: Target) -> Program:
    return replace(program, kernels=[_coalesce_kernel(k, target) for k in program.kernels])


def _coalesce_kernel(kernel: Kernel, target: Target) -> Kernel:
    if any(
        s.op in ("transpose", "gather") or s.sequential_axes or s.unvectorizable_axes
        for s in kernel.statements
    ):
        return kernel
    merged = kernel
    while pair := _find_contiguous_axes(merged):
        merged = _merge_axes(merged, *pair)
    if merged is not kernel:
        merged.tiling = optimize_tiling(merged.tiling, merged, merged.sizes, target)
    return merged


def _find_contiguous_axes(kernel: Kernel) -> tuple[int, int] | None:
    """Return an outer and an inner axis that one stride traverses, in every access."""
    sizes, rank = kernel.statements[0].loop_sizes, len(kernel.sizes)
    if rank < 2 and len(sizes) < rank + 2:
        return None
    all_strides = [access.strides for access in kernel.get_accesses()]
    for axes in (range(rank), range(rank, len(sizes))):
        for outer, inner in permutations(axes, 2):
            if outer not in (kernel.tiling.column_axis, kernel.tiling.vector_axis) and all(
                strides[outer] == strides[inner] * sizes[inner]
                for strides in all_strides
                if outer < len(strides)
            ):
                return outer, inner
    return None


def _merge_axes(kernel: Kernel, outer: int, inner: int) -> Kernel:
    """Return `kernel` without axis `outer`, whose indices `inner` takes over."""
    sizes = list(kernel.statements[0].loop_sizes)
    sizes[inner] *= sizes[outer]
    del sizes[outer]
    rank = len(kernel.sizes) - (outer < len(kernel.sizes))

    def remove_axis(access: Access) -> Access:
        return access._replace(strides=access.strides[:outer] + access.strides[outer + 1 :])

    def renumber_axis(axis: int | None) -> int | None:
        return axis if axis is None or axis < outer else axis - 1

    statements = [
        replace(
            statement,
            sizes=tuple(sizes[:rank]),
            reduced_sizes=tuple(sizes[rank:]) if statement.reduced_sizes else (),
            operands=tuple(map(remove_axis, statement.operands)),
            target=remove_axis(statement.target),
        )
        for statement in kernel.statements
    ]
    tiling = kernel.tiling._replace(
        column_axis=renumber_axis(kernel.tiling.column_axis),
        vector_axis=renumber_axis(kernel.tiling.vector_axis),
    )
    return replace(kernel, statements=statements, tiling=tiling)
