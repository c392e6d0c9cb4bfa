"""The kernel IR: loops over buffers. A statement is one operation; a kernel is one loop nest."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS

_MIN_LONG_ROW_BYTES = 64  # the smallest cache line of any target
LOWER_TRIANGLE = "lower triangle"


@lru_cache(maxsize=1024)
def get_row_major_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def squeeze_axes(shape: Shape, per_axis: Shape | None = None) -> Shape:
    """Return `per_axis` (by default `shape`) without the axes whose size in `shape` is 1."""
    return tuple([x for x, size in zip(per_axis or shape, shape, strict=True) if size != 1])


@cache
def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy recomputes it on every access


@dataclass(eq=False, slots=True)
class Buffer:
    """An array in memory, or in registers if no kernel stores it."""

    shape: Shape  # without axes of size 1
    dtype: np.dtype[Any]
    constant_data: Any = None  # an array; a 0-d one becomes a literal in the code
    has_partial_writes: bool = False  # written piecewise, or read while it is written
    layout: Shape | None = None  # strides in memory; None before layout assignment

    @property
    def is_literal(self) -> bool:
        return self.constant_data is not None and not self.shape

    @property
    def extent(self) -> int:
        """The number of elements that it spans in memory, padding included."""
        strides = self.layout or get_row_major_strides(self.shape)
        spans = [size * stride for size, stride in zip(self.shape, strides, strict=True)]
        return max(spans, default=1)

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    def get_full_access(self) -> Access:
        """Return the access that visits every element in row-major order."""
        return Access(self, 0, get_row_major_strides(self.shape))


class Access(NamedTuple):
    """Element `offset + sum(index * stride)` of a buffer, with one stride for each loop axis.

    Before layout assignment, `offset` and `strides` refer to a row-major buffer.
    """

    buffer: Buffer
    offset: int
    strides: Shape

    def get_stride(self, axis: int | None) -> int:
        return 0 if axis is None else self.strides[axis]

    def select_axes(self, axes: Shape) -> Access:
        """Return the same access for a loop nest that has only `axes`, in that order."""
        return Access(self.buffer, self.offset, tuple([self.strides[axis] for axis in axes]))


def sort_loop_axes(axes: Iterable[int], accesses: Iterable[Access]) -> list[int]:
    """Order `axes` from outermost to innermost, by decreasing total stride."""
    all_strides = [access.strides for access in accesses]
    return sorted(axes, key=lambda axis: -sum(abs(strides[axis]) for strides in all_strides))


class ScalarOpcode(NamedTuple):
    """One operation of the scalar bytecode, specialised to its dtypes."""

    op: str
    operand_dtypes: tuple[np.dtype[Any], ...]
    result_dtype: np.dtype[Any]


class CallbackSignature(NamedTuple):
    """What a callback needs to evaluate `op`. Unlike a buffer's, its shapes have all their axes."""

    op: Primitive
    static_params: tuple[Any, ...]
    # Each buffer's shape and dtype, and the transposition that gives the operand.
    operand_types: tuple[tuple[Shape, np.dtype[Any], Shape], ...]
    result_shape: Shape

    def __repr__(self) -> str:
        return self.op.name


class TermStep(NamedTuple):
    """One elementwise operation in a reduction's term. Its `dtype` is that of its result."""

    op: str
    arguments: tuple[int, ...]  # indices among the reduction's operands, then the earlier steps
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"{self.op}:{_get_dtype_name(self.dtype)}({', '.join(map(str, self.arguments))})"


@dataclass(eq=False, slots=True)
class Statement:
    """`target = op(*operands)` at every index below `sizes`.

    `op` is an elementwise primitive, or one of these:

    - `copy` and `cast`.
    - `sum`, `max` and `dot` reduce over `reduced_sizes`, further loop axes of their operands.
      A `sum` or `max` with a `term` reduces the result of its last step.
      A `dot` with the static parameter `LOWER_TRIANGLE` may skip what is above the diagonal.
    - `gather(table, index)` reads row `index` of `table`; `scatter(x, index)` adds to that row of
      the target. `static_params` is the row stride and the row count, which is None for a table
      that the caller owns and has checked the indices for.
    - `check(x, is_valid)` stores the first invalid `x` in its target and aborts the program.
      `static_params` describes the error.
    - `callback` evaluates a primitive in Python, on whole buffers in any layout. `static_params`
      holds its `CallbackSignature`. An operand without elements has no buffer. The callback of
      a loop holds a `LoopProgram` instead, and also writes the operands in `updated_buffers`.
    - `callback`, `scalar_program` and `transpose` are always the only statement of their kernel.
      The `static_params` of a `scalar_program` are its `ScalarOpcode`s.
    """

    op: str
    sizes: Shape
    operands: tuple[Access, ...]
    target: Access
    reduced_sizes: Shape = ()
    static_params: tuple[Any, ...] = ()
    sequential_axes: Shape = ()  # have a loop-carried dependence, so run on one thread
    unvectorizable_axes: Shape = ()  # have a dependence between the lanes of a vector
    term: tuple[TermStep, ...] = ()
    updated_buffers: frozenset[Buffer] = frozenset()

    @property
    def loop_sizes(self) -> Shape:
        """The sizes of the output axes, then those of the reduced axes."""
        return self.sizes + self.reduced_sizes

    @property
    def gathers_long_rows(self) -> bool:
        """Whether it gathers rows of at least `_MIN_LONG_ROW_BYTES` from the caller's data."""
        if self.op != "gather":
            return False
        row_stride, row_count = self.static_params
        row_bytes = abs(row_stride) * self.target.buffer.dtype.itemsize
        return row_count is None and row_bytes >= _MIN_LONG_ROW_BYTES

    def is_indirect_access(self, access: Access) -> bool:
        """Return whether `access` is the table of a gather or the target of a scatter."""
        table = self.operands[0] if self.op == "gather" else self.target
        return self.op in ("gather", "scatter") and access == table


class Tiling(NamedTuple):
    """A kernel's vectorisation and register tile. Axes from `len(sizes)` on are reduced axes."""

    lane_count: int  # of the elementwise statements, along `column_axis`
    column_axis: int | None
    row_axis: int | None = None
    row_count: int = 1  # a reduction keeps row_count * column_count accumulators in registers
    column_count: int = 1
    vector_axis: int | None = None  # of the reduction: `column_axis`, or a reduced axis
    vector_lane_count: int = 1
    short_row_count: int = 0  # of the last one or two tiles of a column, if they need no more
    free_register_count: int = 0  # not needed for the accumulators and their operands
    cycles: float = 0.0  # an estimate for the whole kernel


class Blocking(NamedTuple):
    """The blocks of a reduction's loops. Its tiles cover one block before they start the next."""

    row_count: int = 0  # in elements, a multiple of the tile's; 0 is the whole axis
    column_count: int = 0
    # Reduced axes, outermost first. A block has `depth` indices of the last, and one of the others.
    axes: Shape = ()
    depth: int = 0
    is_widened: bool = False  # whether the results of float32 blocks are added in float64


@dataclass(eq=False)
class Kernel:
    """Statements that share a loop nest. Only the first may be a reduction."""

    statements: list[Statement]
    stored_buffers: set[Buffer] = field(default_factory=set)  # other results stay in registers
    tiling: Tiling = Tiling(1, None)
    blocking: Blocking = Blocking()
    # A call runs a range of the row-major index over these axes. Only the last may be tiled.
    parallel_axes: Shape = ()

    @property
    def sizes(self) -> Shape:
        return self.statements[-1].sizes

    @property
    def parallel_size(self) -> int:
        return math.prod([self.sizes[axis] for axis in self.parallel_axes])

    @property
    def reduction(self) -> Statement | None:
        return self.statements[0] if self.statements[0].reduced_sizes else None

    @property
    def is_callback(self) -> bool:
        return self.statements[-1].op == "callback"

    @property
    def can_fail(self) -> bool:
        """Whether it may abort the program. It then runs before any port changes."""
        return self.statements[-1].op in FALLIBLE_OPS

    def iter_reads(self) -> Iterator[tuple[Statement, Access]]:
        """Yield each operand that is loaded from memory, with its statement."""
        computed: set[Buffer] = set()
        for statement in self.statements:
            for access in statement.operands:
                if access.buffer not in computed and not access.buffer.is_literal:
                    yield statement, access
            computed.add(statement.target.buffer)

    def iter_writes(self) -> Iterator[tuple[Statement, Access]]:
        """Yield each target that is stored to memory, with its statement."""
        for statement in self.statements:
            if statement.target.buffer in self.stored_buffers:
                yield statement, statement.target
            if updated := statement.updated_buffers:
                yield from ((statement, x) for x in statement.operands if x.buffer in updated)

    def get_accesses(self) -> list[Access]:
        """Return the distinct reads and writes. The machine code takes one pointer for each."""
        uses = (*self.iter_reads(), *self.iter_writes())
        return list(dict.fromkeys(access for _, access in uses))

    def get_tile_size(self, axis: int) -> int:
        """Return the step of the loop along `axis`, in elements."""
        tiling = self.tiling
        if axis == tiling.column_axis:
            is_vectorized = self.reduction is None or tiling.vector_axis == axis
            return tiling.column_count * (tiling.lane_count if is_vectorized else 1)
        return tiling.row_count if axis == tiling.row_axis else 1

    def stores_aligned_vectors(self, access: Access) -> bool:
        """Return whether `access` can be stored as aligned, unmasked vectors, padding included."""
        lane_count, axis, buffer = self.tiling.lane_count, self.tiling.column_axis, access.buffer
        return (
            axis is not None
            and not buffer.has_partial_writes
            and access.strides[axis] == 1
            and access.offset % lane_count == buffer.extent % lane_count == 0
            and (self.reduction is None or self.tiling.vector_axis == axis)
            and all(s % lane_count == 0 for other, s in enumerate(access.strides) if other != axis)
        )

    def format_text(self, names: dict[Access | Buffer, str]) -> str:
        """Format the kernel. `names` names its accesses, and gains names for its temporaries.

        The text is the key of the machine code cache, so it must show all that affects the code.
        """

        def format_access(access: Access) -> str:
            buffer, dtype_name = access.buffer, _get_dtype_name(access.buffer.dtype)
            if buffer.is_literal:
                return f"{dtype_name}({buffer.constant_data.item()!r})"
            if access in names:
                return f"{names[access]}:{dtype_name}{list(access.strides)}"
            return names.setdefault(buffer, f"t{len(names)}:{dtype_name}")

        tiling = self.tiling
        lines = [f"for {list(self.sizes)}, {tiling.lane_count} lanes on axis {tiling.column_axis}"]
        if self.reduction:
            lines[0] += (
                f", tiles of {tiling.row_count}"
                + f" or {tiling.short_row_count}" * bool(tiling.short_row_count)
                + f" on axis {tiling.row_axis} by {tiling.column_count}"
                f" with {tiling.vector_lane_count} lanes on axis {tiling.vector_axis}"
            )
        if any(blocking := self.blocking):
            lines.append(
                f"  blocks of {blocking.row_count or 'all'} rows"
                + f", {blocking.column_count or 'all'} columns"
                + f", {blocking.depth} on axes {list(blocking.axes)}" * bool(blocking.axes)
                + ", added in float64" * blocking.is_widened
            )
        if self.parallel_axes:
            lines[0] += f", parallel on axes {list(self.parallel_axes)}"
        for statement in self.statements:
            target = statement.target
            operands = ", ".join(map(format_access, statement.operands))
            line = f"  {format_access(target)} = {statement.op}({operands})"
            if statement.term:
                line += f" of {list(statement.term)}"
            if statement.reduced_sizes:
                line += f" over {list(statement.reduced_sizes)}"
            if statement.static_params and statement.op != "check":
                line += f" {statement.static_params}"
            if target.buffer in self.stored_buffers and self.stores_aligned_vectors(target):
                line += ", aligned"
            lines.append(line)
        return "\n".join(lines)


class IndexRange(NamedTuple):
    """The indices below `size`, which tasks may divide at multiples of `alignment`."""

    size: int
    alignment: int = 1

    def coarsen(self, other: IndexRange) -> IndexRange:
        """Return the finest range whose boundaries, scaled to either range, are valid in it."""
        size = math.gcd(self.size, other.size)
        alignments = [r.alignment // math.gcd(r.alignment, r.size // size) for r in (self, other)]
        return IndexRange(size, math.lcm(*alignments))


@dataclass(eq=False, slots=True)
class TaskGroup:
    """Kernels without a barrier between them. A task runs the same fraction of each, in order."""

    kernels: list[Kernel]
    index_range: IndexRange = IndexRange(1)  # its size divides each kernel's `parallel_size`
    tile_size: int = 1  # tasks of a multiple of this many indices have no partial register tile
    cycles: float = 0.0
    divided_bytes: int = 0  # the most that one kernel accesses, of which each task has a part
    shared_bytes: int = 0  # the most that one kernel accesses in every task


class PortBinding(NamedTuple):
    """The buffer of a graph port, and the result that it must hold after a run, if any."""

    port_buffer: Buffer
    result: Buffer | None


@dataclass
class Program:
    """Kernels in execution order. `buffer_assignment` maps a buffer to the owner of its memory."""

    kernels: list[Kernel]
    port_bindings: list[PortBinding]
    buffer_assignment: dict[Buffer, Buffer] = field(default_factory=dict)
    # `kernels`, in the same order. The groups of one stage are independent of each other.
    parallel_stages: list[list[TaskGroup]] = field(default_factory=list)

    def get_stages(self) -> list[list[TaskGroup]]:
        return self.parallel_stages or [[TaskGroup(self.kernels)]]

    @property
    def port_buffers(self) -> set[Buffer]:
        return {binding.port_buffer for binding in self.port_bindings}

    def get_allocation(self, buffer: Buffer) -> Buffer:
        """Return the buffer that owns the memory of `buffer`."""
        return self.buffer_assignment.get(buffer, buffer)

    def map_results_to_ports(self) -> dict[Buffer, Buffer]:
        """Map each result to its port's buffer. A shared layout saves a copy between the two."""
        return {result: port_buffer for port_buffer, result in self.port_bindings if result}

    def __str__(self) -> str:
        buffer_names = {b.port_buffer: f"port{i}" for i, b in enumerate(self.port_bindings)}
        placements = {
            kernel: f" (stage {stage_index}, group {group_index})"
            for stage_index, stage in enumerate(self.parallel_stages)
            for group_index, group in enumerate(stage)
            for kernel in group.kernels
        }
        texts = []
        for index, kernel in enumerate(self.kernels):
            names: dict[Access | Buffer, str] = {}
            for access in kernel.get_accesses():
                allocation = self.get_allocation(access.buffer)
                name = buffer_names.setdefault(allocation, f"b{len(buffer_names)}")
                names[access] = f"{name}+{access.offset}" if access.offset else name
            texts.append(f"kernel {index}{placements.get(kernel, '')}: {kernel.format_text(names)}")
        return "\n".join(texts)
