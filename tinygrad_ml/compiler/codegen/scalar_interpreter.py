"""The interpreter of scalar bytecode. `passes/scalar_bytecode.py` describes the format."""

from tinygrad_ml.compiler.codegen.builder import I32, I64, PTR, Builder, Reg, Type, make_constant
from tinygrad_ml.compiler.codegen.elementwise import emit_cast, emit_op
from tinygrad_ml.compiler.codegen.loop_nest import Pointers
from tinygrad_ml.compiler.ir.kernels import Kernel, ScalarOpcode
from tinygrad_ml.engine.core.operands import FLOAT64

_END_OF_PROGRAM = 2**32 - 1  # -1, zero-extended


def emit_interpreter(b: Builder, kernel: Kernel, pointers: Pointers) -> None:
    statement = kernel.statements[0]
    bytecode, registers = (pointers[operand] for operand in statement.operands)
    cursors = [b.alloca(8), b.alloca(8)]  # the instruction pointer; the next result register
    b.store(bytecode, cursors[0])
    b.store(pointers[statement.target], cursors[1])
    with b.loop(0, 2**62):
        run, first_result = (b.load(PTR, cursor) for cursor in cursors)
        opcode_index = _load_word(b, run, 0)
        with b.if_then(b.compare("eq", opcode_index, _END_OF_PROGRAM)):
            b.ret(make_constant(I64, 0))
        op_count = _load_word(b, run, 1)
        for index, opcode in enumerate(statement.static_params):
            with b.if_then(b.compare("eq", opcode_index, index)):
                carried = [b.gep(run, 2, "i32"), first_result]
                with b.loop(0, op_count, carried=carried):
                    instruction, result = carried
                    b.store(_emit_instruction(b, opcode, registers, instruction), result)
                    word_count = len(opcode.operand_dtypes)
                    carried[:] = b.gep(instruction, word_count, "i32"), b.gep(result, 8)
                for pointer, cursor in zip(carried, cursors, strict=True):
                    b.store(pointer, cursor)


def _load_word(b: Builder, pointer: Reg, index: int) -> Reg:
    return b.convert("zext", b.load(I32, b.gep(pointer, index, "i32")), "i64")


def _emit_instruction(b: Builder, opcode: ScalarOpcode, registers: Reg, instruction: Reg) -> Reg:
    operands = []
    for index, dtype in enumerate(opcode.operand_dtypes):
        register = b.gep(registers, _load_word(b, instruction, index), "double")
        operands.append(emit_cast(b, b.load(Type("double"), register), FLOAT64, dtype))
    if opcode.op == "cast":
        result = emit_cast(b, operands[0], opcode.operand_dtypes[0], opcode.result_dtype)
    else:
        result = emit_op(b, opcode.op, opcode.operand_dtypes[-1], *operands)
    return emit_cast(b, result, opcode.result_dtype, FLOAT64)
