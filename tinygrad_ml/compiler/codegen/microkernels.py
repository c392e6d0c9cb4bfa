"""The inner loops of dense factorisations, for matrices whose size is a run-time argument.

Each is an LLVM function `i64 (ptr call, ptr offsets, i64)` that returns 0, or 1 to reject its
operand. The unused parameter makes it a kernel that the driver can run.

A call holds the row count and the column count of the first operand, a depth, and for each operand
its address, an index into `offsets` and two strides in bytes. Unless a microkernel says otherwise,
rows are contiguous and all sizes are multiples of `TILE_SIZE`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.codegen.builder import (
    I1,
    I64,
    PTR,
    Builder,
    Operand,
    Reg,
    Type,
    format_definition,
    get_element_type,
    make_constant,
)
from tinygrad_ml.compiler.ir.target import Target

TILE_SIZE = 4
MAX_OPERAND_COUNT = 3
_TILE_INDICES = range(TILE_SIZE)
_CALL, _OFFSETS = Reg(PTR, "%call"), Reg(PTR, "%offsets")


class Microkernel(NamedTuple):
    """An emitter of this module, specialised to its operands' dtypes and its `options`."""

    emit: Callable[..., None]
    dtypes: tuple[np.dtype[Any], ...]
    options: tuple[Any, ...]


class Sizes(NamedTuple):
    row_count: Reg
    column_count: Reg
    depth: Reg
    vector_bytes: int


class Matrix(NamedTuple):
    b: Builder
    element: str
    address: Reg
    row_stride: Reg
    column_stride: Reg

    def get_pointer(self, row: Operand, column: Operand) -> Reg:
        pointer = self.address
        for index, stride in ((row, self.row_stride), (column, self.column_stride)):
            if isinstance(index, Reg) or index:
                pointer = self.b.gep(pointer, self.b.op("mul", index, stride))
        return pointer

    def shift(self, row: Operand, column: Operand) -> Matrix:
        """Return the submatrix that starts at (`row`, `column`)."""
        return self._replace(address=self.get_pointer(row, column))

    def load(self, row: Operand, column: Operand, lane_count: int = 1) -> Reg:
        return self.b.load(Type(self.element, lane_count), self.get_pointer(row, column))

    def store(self, value: Reg, row: Operand, column: Operand) -> None:
        if value.type.element != self.element:
            opcode = "fpext" if self.element == "double" else "fptrunc"
            value = self.b.convert(opcode, value, self.element)
        self.b.store(value, self.get_pointer(row, column))


def emit_microkernels(microkernels: list[Microkernel], target: Target) -> str:
    """Return an LLVM module in which function `m<i>` implements `microkernels[i]`."""
    functions, declarations = [], set()
    for index, microkernel in enumerate(microkernels):
        b = Builder(f"m{index}")
        words = (b.load(I64, b.gep(_CALL, i, "i64")) for i in range(3 + 4 * MAX_OPERAND_COUNT))
        sizes = Sizes(next(words), next(words), next(words), target.vector_bytes)
        operands = []
        for dtype in microkernel.dtypes:
            address = b.convert("inttoptr", next(words), "ptr")
            address = b.gep(address, b.load(I64, b.gep(_OFFSETS, next(words), "i64")))
            operands.append(Matrix(b, get_element_type(dtype), address, next(words), next(words)))
        microkernel.emit(b, sizes, *operands, *microkernel.options)
        b.append("ret i64 0")
        functions.append(
            format_definition(f"i64 @m{index}({_CALL}, {_OFFSETS}, i64)", b.get_body())
        )
        declarations |= b.declarations
    return "\n".join([*functions, *sorted(declarations)])


def _subtract_product(b: Builder, total: Reg, x: Reg, y: Reg) -> Reg:
    return b.intrinsic("fmuladd", b.emit(x.type, f"fneg {x}"), y, total)


def _reject_unless(b: Builder, condition: Reg) -> None:
    with b.if_then(b.op("xor", condition, 1)):
        b.ret(make_constant(I64, 1))


def _get_lane_count(sizes: Sizes, x: Matrix) -> int:
    return max(TILE_SIZE, sizes.vector_bytes // (8 if x.element == "double" else 4))


@contextmanager
def _loop_over_strips(b: Builder, start: Operand, stop: Reg, width: int) -> Iterator[Operand]:
    """Loop over the whole strips of `width` columns between `start` and `stop`, if any."""
    limit = b.op("sub", stop, width - 1)
    with b.if_then(b.compare("slt", start, limit)), b.loop(start, limit, width) as column:
        yield column


def _emit_strips(
    b: Builder, sizes: Sizes, widths: list[int], emit_strip: Callable[[Operand, int], None]
) -> None:
    """Cover the columns with strips of each of the descending `widths` in turn."""
    start: Operand = 0
    for width in widths:
        with _loop_over_strips(b, start, sizes.column_count, width) as column:
            emit_strip(column, width)
        remainder = b.op("urem", b.op("sub", sizes.column_count, start), width)
        start = b.op("sub", sizes.column_count, remainder)


def _check_finite(b: Builder, vectors: list[Reg]) -> None:
    """Reject NaN and infinity, the only numbers that give NaN when multiplied by 0."""
    total = b.op("fmul", vectors[0], 0.0)
    for vector in vectors[1:]:
        total = b.intrinsic("fmuladd", vector, 0.0, total)
    is_nan = b.compare("uno", total, total)
    if total.type.lane_count > 1:
        is_nan = b.call(I1, f"llvm.vector.reduce.or.{is_nan.type.mangled_name}", is_nan)
    _reject_unless(b, b.op("xor", is_nan, 1))


def copy_elements(
    b: Builder, sizes: Sizes, output: Matrix, x: Matrix, must_be_finite: bool
) -> None:
    """output = x, for any sizes and strides."""
    with b.loop(0, sizes.row_count) as row, b.loop(0, sizes.column_count) as column:
        output.store(element := x.load(row, column), row, column)
        if must_be_finite:
            _check_finite(b, [element])


def copy_rows(b: Builder, sizes: Sizes, output: Matrix, x: Matrix, must_be_finite: bool) -> None:
    """output = x, for any row count."""
    max_lane_count = _get_lane_count(sizes, x)

    def emit_strip(column: Operand, width: int) -> None:
        lane_count, vectors = min(width, max_lane_count), []
        source, destination = x.get_pointer(row, column), output.get_pointer(row, column)
        for start in range(0, width, lane_count):
            vectors.append(b.load(Type(x.element, lane_count), b.gep(source, start, x.element)))
            pointer = b.gep(destination, start, output.element)
            output._replace(address=pointer).store(vectors[-1], 0, 0)
        if must_be_finite:
            _check_finite(b, vectors)

    with b.loop(0, sizes.row_count) as row:
        _emit_strips(b, sizes, [4 * max_lane_count, TILE_SIZE], emit_strip)


def transpose_tiles(
    b: Builder, sizes: Sizes, output: Matrix, x: Matrix, must_be_finite: bool
) -> None:
    """output = x, where the columns of `x` are contiguous instead of its rows."""
    with (
        b.loop(0, sizes.row_count, TILE_SIZE) as row,
        b.loop(0, sizes.column_count, TILE_SIZE) as column,
    ):
        source, destination = x.shift(row, column), output.shift(row, column)
        vectors = [source.load(0, i, TILE_SIZE) for i in _TILE_INDICES]
        if must_be_finite:
            _check_finite(b, vectors)
        for _ in range(2):  # interleaving the halves twice transposes four vectors
            vectors = [
                b.shuffle(vectors[i], vectors[i + 2], indices)
                for i in (0, 1)
                for indices in ((0, 4, 1, 5), (2, 6, 3, 7))
            ]
        for i, vector in enumerate(vectors):
            destination.store(vector, i, 0)


def permute_rows(
    b: Builder, sizes: Sizes, output: Matrix, x: Matrix, indices: Matrix, is_inverse: bool
) -> None:
    """output = x[indices], or output[indices] = x if `is_inverse`. The row count is arbitrary."""
    with b.loop(0, sizes.row_count) as row:
        index = b.convert("fptosi", indices.load(row, 0), "i64")
        output_row, x_row = (index, row) if is_inverse else (row, index)
        with b.loop(0, sizes.column_count, TILE_SIZE) as column:
            output.store(x.load(x_row, column, TILE_SIZE), output_row, column)


def subtract_product(b: Builder, sizes: Sizes, output: Matrix, left: Matrix, right: Matrix) -> None:
    """output -= left @ right, where `left` has `depth` columns and any strides."""
    max_lane_count = _get_lane_count(sizes, output)
    # Three vectors a row make 12 accumulators, which leave just enough of 16 registers.
    vector_counts = (3, 2, 1) if sizes.vector_bytes > 16 or output.element == "float" else (1,)
    widths = [count * max_lane_count for count in vector_counts]
    widths += [width for width in (8, TILE_SIZE) if width < max_lane_count]

    def emit_strip(column: Operand, width: int) -> None:
        vector = Type(output.element, min(width, max_lane_count))
        starts = range(0, width, vector.lane_count)
        with b.loop(0, sizes.row_count, TILE_SIZE) as row:
            rows = [output.shift(row, column).get_pointer(i, 0) for i in _TILE_INDICES]
            pointers = [b.gep(first, j, vector.element) for first in rows for j in starts]
            carried = [left.get_pointer(row, 0), right.get_pointer(0, column)]
            carried += [b.load(vector, pointer) for pointer in pointers]
            left_offsets = [b.op("mul", i, left.row_stride) for i in _TILE_INDICES]
            with b.loop(0, sizes.depth, carried=carried):
                left_column, right_row, *totals = carried
                ys = [b.load(vector, b.gep(right_row, j, vector.element)) for j in starts]
                carried[:] = (
                    b.gep(left_column, left.column_stride),
                    b.gep(right_row, right.row_stride),
                )
                for offset in left_offsets:
                    x = b.load(Type(vector.element), b.gep(left_column, offset))
                    x = b.splat(x, vector.lane_count)
                    carried += [_subtract_product(b, totals.pop(0), x, y) for y in ys]
            for total, pointer in zip(carried[2:], pointers, strict=True):
                b.store(total, pointer)

    _emit_strips(b, sizes, widths, emit_strip)


def substitute_tile(b: Builder, sizes: Sizes, x: Matrix, lower: Matrix, is_unit: bool) -> None:
    """x = inv(lower) @ x, for one lower triangular tile with any strides."""
    entries = {(i, j): lower.load(i, j) for i in _TILE_INDICES for j in range(i)}
    reciprocals = [b.op("fdiv", 1.0, lower.load(i, i)) for i in _TILE_INDICES if not is_unit]

    def emit_strip(column: Operand, width: int) -> None:
        strip, solutions = x.shift(0, column), list[Reg]()
        for i in _TILE_INDICES:
            row = strip.load(i, 0, width)
            for j, solution in enumerate(solutions):
                row = _subtract_product(b, row, b.splat(entries[i, j], width), solution)
            solutions.append(row if is_unit else b.op("fmul", row, b.splat(reciprocals[i], width)))
        for i, solution in enumerate(solutions):
            strip.store(solution, i, 0)

    _emit_strips(b, sizes, sorted({_get_lane_count(sizes, x), TILE_SIZE})[::-1], emit_strip)


def factor_cholesky_tile(b: Builder, sizes: Sizes, a: Matrix) -> None:
    """Replace one tile by the upper triangular u for which u.T @ u = a. A bad pivot gives NaN."""
    entries = {(i, j): a.load(i, j) for i in _TILE_INDICES for j in range(i, TILE_SIZE)}
    for k in _TILE_INDICES:
        # The updates need no square root, so its latency is off the critical path.
        reciprocal, root = b.op("fdiv", 1.0, entries[k, k]), b.intrinsic("sqrt", entries[k, k])
        a.store(root, k, k)
        for i in range(k + 1, TILE_SIZE):
            multiplier = b.op("fmul", entries[k, i], reciprocal)
            for j in range(i, TILE_SIZE):
                entries[i, j] = _subtract_product(b, entries[i, j], multiplier, entries[k, j])
            a.store(b.op("fdiv", entries[k, i], root), k, i)
            a.store(make_constant(root.type, 0.0), i, k)


def solve_symmetric_tile(b: Builder, sizes: Sizes, x: Matrix, upper: Matrix) -> None:
    """Replace one tile by the symmetric s for which triu(upper @ s) = triu(x)."""
    solution: dict[tuple[int, int], Reg] = {}
    for i in reversed(_TILE_INDICES):
        reciprocal = b.op("fdiv", 1.0, upper.load(i, i))
        for j in reversed(range(i, TILE_SIZE)):
            total = x.load(i, j)
            for k in reversed(range(i + 1, TILE_SIZE)):
                total = _subtract_product(b, total, upper.load(i, k), solution[k, j])
            solution[i, j] = solution[j, i] = b.op("fmul", total, reciprocal)
    for (i, j), entry in solution.items():
        x.store(entry, i, j)


def factor_lu_panel(b: Builder, sizes: Sizes, rows: Matrix, panel: Matrix) -> None:
    """Factor `panel`, which is `TILE_SIZE` of the columns of `rows`, with partial pivoting.

    Each swap exchanges whole `rows`, and negates the last element of the one that moves up.
    """
    vector, last_column = Type(panel.element, TILE_SIZE), b.op("sub", sizes.column_count, 1)
    best = [b.intrinsic("fabs", panel.load(0, 0)), make_constant(I64, 0)]
    with b.loop(1, sizes.row_count, carried=best) as row:
        best[:] = _select_larger(b, best, panel.load(row, 0), row)
    for k in _TILE_INDICES:
        with b.if_then(b.compare("ne", best[1], k)):
            with b.loop(0, sizes.column_count, TILE_SIZE) as column:
                first, second = (rows.load(row, column, TILE_SIZE) for row in (k, best[1]))
                rows.store(second, k, column)
                rows.store(first, best[1], column)
            rows.store(b.op("fmul", rows.load(k, last_column), -1.0), k, last_column)
        pivot_row = panel.load(k, 0, TILE_SIZE)
        reciprocal = b.splat(b.op("fdiv", 1.0, b.extract_lane(pivot_row, k)), TILE_SIZE)
        best = [make_constant(Type(vector.element), 0.0), make_constant(I64, k + 1)]
        is_last = k == TILE_SIZE - 1
        if is_last:
            with b.if_then(b.compare("eq", sizes.row_count, TILE_SIZE)):
                b.ret(make_constant(I64, 0))
        with b.loop(k + 1, sizes.row_count, carried=best) as row:
            entries = panel.load(row, 0, TILE_SIZE)
            multiplier = b.op("fmul", b.splat(panel.load(row, k), TILE_SIZE), reciprocal)
            updated = _subtract_product(b, entries, multiplier, pivot_row)
            entries = b.shuffle(entries, updated, [j + TILE_SIZE * (j > k) for j in _TILE_INDICES])
            lanes = [j + TILE_SIZE * (j == k) for j in _TILE_INDICES]
            panel.store(b.shuffle(entries, multiplier, lanes), row, 0)
            if not is_last:
                best[:] = _select_larger(b, best, b.extract_lane(updated, k + 1), row)


def _select_larger(b: Builder, best: list[Reg], entry: Reg, row: Operand) -> list[Reg]:
    """Return the larger of the magnitudes of `entry` and `best[0]`, and its row. NaN never wins."""
    magnitude = b.intrinsic("fabs", entry)
    is_larger = b.compare("ogt", magnitude, best[0])
    return [b.select(is_larger, magnitude, best[0]), b.select(is_larger, row, best[1])]


def compute_determinant(
    b: Builder, sizes: Sizes, pivots: Matrix, signs: Matrix, output: Matrix
) -> None:
    """output[0] = (sign, log|d|, d), where d is the product of two columns of any length."""
    scalar = Type(pivots.element)
    carried = [make_constant(scalar, 1.0), make_constant(scalar, 0.0)]
    with b.loop(0, sizes.row_count, carried=carried) as row:
        pivot = b.op("fmul", pivots.load(row, 0), signs.load(row, 0))
        carried[:] = (
            b.op("fmul", carried[0], b.intrinsic("copysign", make_constant(scalar, 1.0), pivot)),
            b.op("fadd", carried[1], b.call(scalar, "log", b.intrinsic("fabs", pivot))),
        )
    determinant = b.op("fmul", carried[0], b.call(scalar, "exp", carried[1]))
    for column, result in enumerate([*carried, determinant]):
        output.store(result, 0, column)


def check_pivots(b: Builder, sizes: Sizes, pivots: Matrix, min_ratio: float) -> None:
    """Reject a column of any length unless each magnitude exceeds `min_ratio` times the largest."""
    largest = [make_constant(Type(pivots.element), 0.0)]
    with b.loop(0, sizes.row_count, carried=largest) as row:
        magnitude = b.intrinsic("fabs", pivots.load(row, 0))
        largest[0] = b.select(b.compare("ogt", magnitude, largest[0]), magnitude, largest[0])
    threshold = b.op("fmul", largest[0], min_ratio)
    with b.loop(0, sizes.row_count) as row:
        _reject_unless(b, b.compare("ogt", b.intrinsic("fabs", pivots.load(row, 0)), threshold))
