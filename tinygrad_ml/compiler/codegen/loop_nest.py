"""The loops of a kernel, and the pointers that advance with them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tinygrad_ml.compiler.codegen.builder import I64, PTR, Builder, Operand, Reg
from tinygrad_ml.compiler.codegen.memory import Lanes, advance_pointer, make_tail_mask
from tinygrad_ml.compiler.ir.kernels import Access, Kernel, sort_loop_axes

type Pointers = dict[Access, Reg]
ARGUMENTS = Reg(PTR, "%arguments")
# The kernel's parameters: a non-empty range of the row-major index over its `parallel_axes`.
RANGE_START, RANGE_STOP = Reg(I64, "%range_start"), Reg(I64, "%range_stop")
_AXIS_START, _AXIS_STOP = Reg(I64, "%axis_start"), Reg(I64, "%axis_stop")


def load_pointers(b: Builder, kernel: Kernel) -> Pointers:
    return {
        access: b.load(PTR, b.gep(ARGUMENTS, index, "ptr"))
        for index, access in enumerate(kernel.get_accesses())
    }


def advance_pointers(b: Builder, pointers: Pointers, axis: int | None, index: Operand) -> Pointers:
    if axis is None:
        return pointers
    return {
        access: advance_pointer(b, pointer, access.buffer.dtype, index, access.strides[axis])
        for access, pointer in pointers.items()
    }


def get_axis_size(kernel: Kernel, axis: int | None) -> int:
    return 1 if axis is None else kernel.sizes[axis]


def get_axis_range(kernel: Kernel, axis: int | None) -> tuple[Operand, Operand]:
    """Return the bounds of the loop along `axis`, inside `emit_outer_loops`.

    A call must store nothing outside them, and no result may depend on them. Along the column
    axis, each is a multiple of the lane count or the size of the axis.
    """
    if kernel.parallel_axes and axis == kernel.parallel_axes[-1]:
        return _AXIS_START, _AXIS_STOP
    return 0, get_axis_size(kernel, axis)


@contextmanager
def emit_outer_loops(b: Builder, kernel: Kernel, pointers: Pointers) -> Iterator[Pointers]:
    """Loop over every axis that is not tiled."""
    excluded = (kernel.tiling.column_axis, kernel.tiling.row_axis, *kernel.parallel_axes[:-1])
    axes = sort_loop_axes([a for a in range(len(kernel.sizes)) if a not in excluded], pointers)
    with ExitStack() as loops:
        if kernel.parallel_axes:
            pointers = loops.enter_context(_emit_range_loop(b, kernel, pointers))
        for axis in axes:
            index = loops.enter_context(b.loop(*get_axis_range(kernel, axis)))
            pointers = advance_pointers(b, pointers, axis, index)
        yield pointers


@contextmanager
def _emit_range_loop(b: Builder, kernel: Kernel, pointers: Pointers) -> Iterator[Pointers]:
    """Loop over all parallel axes but the last, and define the bounds along the last."""
    *outer_axes, last_axis = kernel.parallel_axes
    size = kernel.sizes[last_axis]
    bounds: tuple[Operand, Operand] = (0, 1)
    if outer_axes:
        bounds = (
            b.op("udiv", RANGE_START, size),
            b.op("udiv", b.op("add", RANGE_STOP, size - 1), size),
        )
    with b.loop(*bounds) as outer_index:
        origin = b.op("mul", outer_index, size)
        start = b.intrinsic("smax", b.op("sub", RANGE_START, origin), 0)
        stop = b.intrinsic("smin", b.op("sub", RANGE_STOP, origin), size)
        b.append(f"{_AXIS_START.name} = add {start}, 0")
        b.append(f"{_AXIS_STOP.name} = add {stop}, 0")
        for axis in reversed(outer_axes):
            index = b.op("urem", outer_index, kernel.sizes[axis])
            pointers = advance_pointers(b, pointers, axis, index)
            outer_index = b.op("udiv", outer_index, kernel.sizes[axis])
        yield pointers


@contextmanager
def emit_loop_nest(
    b: Builder,
    loops: list[tuple[int, Operand]],
    pointers: Pointers,
    carried: list[Reg] | None = None,
) -> Iterator[Pointers]:
    """Emit a loop for each `(axis, size)` in `loops`, and yield the innermost pointers."""
    if not loops:
        yield pointers
        return
    (axis, size), *inner_loops = loops
    with b.loop(0, size, carried=carried) as index:
        pointers = advance_pointers(b, pointers, axis, index)
        with emit_loop_nest(b, inner_loops, pointers, carried) as inner:
            yield inner


def get_active_lanes(b: Builder, kernel: Kernel, column: Operand, stop: Operand) -> Lanes:
    width, axis = kernel.tiling.lane_count, kernel.tiling.column_axis
    if axis is None or kernel.sizes[axis] % width == kernel.get_tile_size(axis) % width == 0:
        return Lanes(width)
    return make_tail_mask(b, width, column, stop)
