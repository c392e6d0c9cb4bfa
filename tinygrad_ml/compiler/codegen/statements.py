"""The innermost loop body of a kernel: its statements, on one vector of elements."""

import numpy as np

from tinygrad_ml.compiler.codegen import memory
from tinygrad_ml.compiler.codegen.builder import I1, I64, Builder, Reg, Type, make_constant
from tinygrad_ml.compiler.codegen.elementwise import emit_cast, emit_op, emit_typed_op
from tinygrad_ml.compiler.codegen.loop_nest import Pointers
from tinygrad_ml.compiler.codegen.memory import Lanes
from tinygrad_ml.compiler.ir.kernels import Access, Buffer, Kernel, Statement


def emit_statements(
    b: Builder, kernel: Kernel, pointers: Pointers, lanes: Lanes, values: dict[Buffer, Reg]
) -> None:
    """Emit all statements but the reduction, whose result is given in `values`.

    All loads precede all stores, because a store may be in place.
    """
    axis = kernel.tiling.column_axis
    loaded: dict[Access, Reg] = {}

    def read_operand(access: Access) -> Reg:
        buffer = access.buffer
        if buffer.is_literal:
            return memory.make_literal(buffer, lanes.width)
        if buffer in values:
            return values[buffer]
        if access not in loaded:
            stride = access.get_stride(axis)
            loaded[access] = memory.load_vector(b, pointers[access], buffer.dtype, stride, lanes)
        return loaded[access]

    for statement in kernel.statements:
        if statement.reduced_sizes:
            continue
        op, operands, target = statement.op, statement.operands, statement.target
        result, operand_dtype = target.buffer, operands[-1].buffer.dtype
        if op == "check":
            x, is_valid = map(read_operand, operands)
            _emit_check(b, x, is_valid, pointers[target], result, lanes)
        elif op == "gather" and not operands[0].buffer.is_literal:
            table, indices = operands[0], read_operand(operands[1])
            row = _get_row_pointer(b, statement, table, indices, pointers, axis)
            values[result] = memory.load_vector(
                b, row, result.dtype, table.get_stride(axis), lanes, allow_overrun=False
            )
        elif op == "gather":
            values[result] = read_operand(operands[0])
        elif op == "scatter":
            row = _get_row_pointer(b, statement, target, read_operand(operands[1]), pointers, axis)
            previous = memory.load_vector(b, row, result.dtype, target.get_stride(axis), lanes)
            values[result] = emit_op(b, "add", result.dtype, previous, read_operand(operands[0]))
            pointers = {**pointers, target: row}
        else:
            arguments = list(map(read_operand, operands))
            values[result] = emit_typed_op(b, op, operand_dtype, result.dtype, arguments)
    _store_results(b, kernel, pointers, lanes, values)


def _store_results(
    b: Builder, kernel: Kernel, pointers: Pointers, lanes: Lanes, values: dict[Buffer, Reg]
) -> None:
    def store_result(access: Access, value: Reg, stored_lanes: Lanes) -> None:
        stride, dtype = access.get_stride(kernel.tiling.column_axis), access.buffer.dtype
        memory.store_vector(b, value, pointers[access], dtype, stride, stored_lanes)

    branching = []  # a masked store is several times slower, except with AVX-512
    for statement, access in kernel.iter_writes():
        if statement.op == "check":
            continue
        value = values[access.buffer]
        if lanes.mask is not None and kernel.stores_aligned_vectors(access):
            store_result(access, b.select(lanes.mask, value, 0), Lanes(lanes.width))
        elif lanes.is_full and access.get_stride(kernel.tiling.column_axis) == 1:
            branching.append(access)
        else:
            store_result(access, value, lanes)
    for is_full in b.if_then_else(lanes.is_full) if lanes.is_full and branching else ():
        for access in branching:
            store_result(access, values[access.buffer], Lanes(lanes.width) if is_full else lanes)


def _get_row_pointer(
    b: Builder,
    statement: Statement,
    table: Access,
    indices: Reg,
    pointers: Pointers,
    axis: int | None,
) -> Reg:
    """Return the pointer, or vector of pointers, to rows `indices`, clamped to the row count."""
    row_stride, row_count = statement.static_params
    if not statement.operands[1].get_stride(axis):
        indices = b.extract_lane(indices, 0)
    indices = emit_cast(b, indices, statement.operands[1].buffer.dtype, np.dtype(np.int64))
    if row_count is not None:
        indices = b.intrinsic("umin", indices, row_count - 1)
    return memory.advance_pointer(b, pointers[table], table.buffer.dtype, indices, row_stride)


def _emit_check(
    b: Builder, x: Reg, is_valid: Reg, pointer: Reg, result: Buffer, lanes: Lanes
) -> None:
    """If an active lane is invalid, store the first such `x` at `pointer` and return 1."""
    is_invalid = b.op("xor", is_valid, 1)
    if lanes.mask is not None:
        is_invalid = b.op("and", is_invalid, lanes.mask)
    bits = b.emit(Type(f"i{lanes.width}"), f"bitcast {is_invalid} to i{lanes.width}")
    with b.if_then(b.compare("ne", bits, 0)):
        if lanes.width > 1:
            first_lane = b.call(bits.type, f"llvm.cttz.{bits.type}", bits, make_constant(I1, 0))
            x = b.emit(Type(x.type.element), f"extractelement {x}, {first_lane}")
        memory.store_vector(b, x, pointer, result.dtype, 1, Lanes(1))
        b.ret(make_constant(I64, 1))
