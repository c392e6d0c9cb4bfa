"""Reads a caller's bytecode to find out what happens to the result of its current instruction.

Each function returns False for any code that it does not recognise.
"""

import dis
import math
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

# The float that these receive cannot reach a differentiable computation.
_SINK_FUNCTIONS = (print, format, str, repr, int, bool)
_SINK_FUNCTIONS += (math.isnan, math.isinf, math.isfinite, math.isclose, math.floor, math.ceil)  # type: ignore[assignment]
_SINK_OPCODES = ("FORMAT_", "CONVERT_VALUE", "COMPARE_OP", "TO_BOOL")
# These return a function of the float and store it nowhere.
_PURE_FUNCTIONS = (float, round, abs, *filter(callable, vars(math).values()))
_STATEMENT_OPCODES = ("STORE_", "POP_", "JUMP", "RETURN_", "YIELD_", "FOR_ITER", "END_")
_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_NAME_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


def is_float_only_inspected(frame: FrameType) -> bool:
    """Whether the float that `frame` is requesting is only printed, formatted or compared."""
    instructions, index = _locate_instruction(frame)
    if instructions[index].opname == "BINARY_OP":
        return instructions[index].argrepr in ("%", "%=")  # only `str % value` calls __float__
    for depth, consumer in enumerate(_iterate_consumers(instructions, index)):
        instruction = instructions[consumer]
        if instruction.opname in ("CALL", "CALL_KW"):
            callee = _resolve_callee(frame, instructions, consumer)
            if any(callee is function for function in _SINK_FUNCTIONS):
                return True
            if not any(callee is function for function in _PURE_FUNCTIONS):
                return False
        elif depth == 0:
            return False
        elif instruction.opname == "BINARY_OP":
            if instruction.argrepr.endswith("="):
                return False
        elif instruction.opname != "LOAD_CONST":  # the keyword names of a call
            return instruction.opname.startswith(_SINK_OPCODES)
    return False


def is_result_discarded(frame: FrameType | None) -> bool:
    """Whether the result that `frame` awaits is returned unchanged to a bare statement."""
    while frame is not None:
        instructions, index = _locate_instruction(frame)
        next_opname = instructions[index + 1].opname
        if next_opname != "RETURN_VALUE":
            return next_opname == "POP_TOP"
        frame = frame.f_back
    return False


def reject_discarded_inplace_call() -> None:
    """Raise if the calling function or layer was called as a bare statement."""
    frame = sys._getframe(1).f_back
    # `Module.__call__` and the wrapper of `composed` pass the result on.
    while frame is not None and frame.f_code.co_qualname.startswith(
        ("Module.__call__", "composed.")
    ):
        frame = frame.f_back
    if is_result_discarded(frame):
        raise TypeError(
            "inplace=True does not modify the input, so this call would have no effect. "
            "Use its result: x = relu(x)."
        )


def is_loading_method(frame: FrameType) -> bool:
    """Whether `frame` is reading an attribute in order to call it. This is on a hot path."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    return code[offset] == _LOAD_ATTR and code[offset + 1] % 2 == 1


def is_storing_item(frame: FrameType) -> bool:
    """Whether `frame` is executing `container[index] = item`."""
    instructions, index = _locate_instruction(frame)
    return instructions[index].opname in ("STORE_SUBSCR", "STORE_SLICE")


def is_result_used_as_pair(frame: FrameType) -> bool:
    """Whether the result that `frame` awaits is unpacked into two names, or indexed by 0 or 1."""
    instructions, index = _locate_instruction(frame)
    first, second = instructions[index + 1], instructions[min(index + 2, len(instructions) - 1)]
    if first.opname == "UNPACK_SEQUENCE":
        return first.arg == 2
    return first.opname == "LOAD_SMALL_INT" and first.arg in (0, 1) and second.argrepr == "[]"


@lru_cache(maxsize=256)
def _disassemble(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """Return the instructions, and the index of the one at each offset, inline caches included."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    return instructions, {
        offset: index
        for index, item in enumerate(instructions)
        for offset in range(item.start_offset, item.end_offset, 2)
    }


def _locate_instruction(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    instructions, indices = _disassemble(frame.f_code)
    return instructions, indices[frame.f_lasti]


def _get_span(instruction: dis.Instruction) -> tuple[Any, Any] | None:
    span = instruction.positions
    if span is None or span.col_offset is None:
        return None
    return (span.lineno, span.col_offset), (span.end_lineno, span.end_col_offset)


def _iterate_consumers(instructions: list[dis.Instruction], start: int) -> Iterator[int]:
    """Yield `start`, then the index of each enclosing expression, up to the end of a statement."""
    inner = _get_span(instructions[start])
    for index in range(start, len(instructions)):
        span = _get_span(instructions[index])
        if not (inner and span) or instructions[index].opname.startswith(_STATEMENT_OPCODES):
            return
        if span[0] <= inner[0] and inner[1] <= span[1]:
            yield index


def _resolve_callee(frame: FrameType, instructions: list[dis.Instruction], call_index: int) -> Any:
    """Return the function of a call written `name(...)` or `module.name(...)`, else None."""
    call_span = _get_span(instructions[call_index])
    callee_loads = []  # the instructions whose source text starts where the call's does
    for index in reversed(range(call_index)):
        instruction, span = instructions[index], _get_span(instructions[index])
        if not (span and call_span) or span[0] < call_span[0] or span[1] > call_span[1]:
            break
        if span[0] == call_span[0] and span != call_span and instruction.opname != "PUSH_NULL":
            callee_loads.append(instruction)
    if not callee_loads or not callee_loads[-1].opname.startswith(_NAME_OPCODES):
        return None
    name = callee_loads.pop().argval
    scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
    callee = next((scope[name] for scope in scopes if name in scope), None)
    for instruction in reversed(callee_loads):
        if instruction.opname != "LOAD_ATTR" or not isinstance(callee, ModuleType):
            return None
        callee = vars(callee).get(instruction.argval)
    return callee
