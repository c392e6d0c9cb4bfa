"""Proves by taint analysis of bytecode that the result of a call is only printed or logged.

Comparing two traces would prove nothing: `time.time() > deadline` is the same in both.
"""

import builtins
import datetime
import dis
import functools
import io
import time
from types import BuiltinFunctionType, CodeType, MethodDescriptorType
from typing import Any

from tinygrad_ml.compiler.frontend.guards.origins import INERT_PACKAGES

# With these names, code could read a local variable or its own output back.
_READ_BACK_NAMES = {"locals", "vars", "eval", "exec", "f_locals", "StringIO", "redirect_stdout"}
_PURE_FUNCTIONS = (builtins.round, abs, min, max, int, float, str, repr, format, time.strftime)
_IMMUTABLE_RECEIVERS = (str, float, datetime.date, datetime.datetime, datetime.timedelta)
# Each pops its operands and pushes one result, and stores them nowhere else.
# fmt: off
_EXPRESSION_OPCODES = {
    "BINARY_OP", "UNARY_NEGATIVE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE",
    "BUILD_STRING", "BUILD_TUPLE", "BUILD_MAP", "CALL", "CALL_KW",
}
# fmt: on


@functools.lru_cache(maxsize=256)
def find_consuming_calls(code: CodeType, call_offset: int) -> frozenset[int] | None:
    """Return the offsets of the calls that receive data derived from the call at `call_offset`.

    Returns:
        None if that data may reach a branch, a return value or anything but a local variable.
    """
    if not _READ_BACK_NAMES.isdisjoint(code.co_names):
        return None
    instructions = [*dis.get_instructions(code)]
    pending = [(i + 1, [True]) for i, each in enumerate(instructions) if each.offset == call_offset]
    calls: set[int] = set()
    variables: set[str] = set()
    while pending:
        start, stack = pending.pop()
        stored = _propagate_taint(instructions[start:], stack, calls)
        if stored is None:
            return None
        for variable in stored - variables:
            variables.add(variable)
            for index, instruction in enumerate(instructions):
                if variable in (loaded := _list_loaded_variables(instruction)):
                    pending.append((index + 1, [name == variable for name in loaded]))
    return frozenset(calls)


def is_logging_or_pure(function: Any) -> bool:
    """Return whether `function` only outputs its arguments, or computes its result from them."""
    if function is print or any(function is pure for pure in _PURE_FUNCTIONS):
        return True
    if type(function) is MethodDescriptorType:
        return function.__objclass__ in _IMMUTABLE_RECEIVERS or function is io.TextIOWrapper.write
    if type(function) is BuiltinFunctionType:
        return type(function.__self__) in _IMMUTABLE_RECEIVERS
    return str(getattr(function, "__module__", "")).partition(".")[0] in INERT_PACKAGES


def _propagate_taint(
    instructions: list[dis.Instruction], stack: list[bool], calls: set[int]
) -> set[str] | None:
    """Simulate `instructions` until the top of the stack, `stack`, has no tainted item.

    Add the calls with a tainted operand to `calls`. Return the local variables that become
    tainted, or None at an instruction that the analysis does not model.
    """
    stored = set()
    for instruction in instructions:
        if not any(stack):
            break
        opname, effect = instruction.opname, dis.stack_effect(instruction.opcode, instruction.arg)
        is_in_place = opname == "BINARY_OP" and instruction.argrepr.endswith("=")
        if opname in ("STORE_FAST", "STORE_FAST_LOAD_FAST"):
            is_fused = opname != "STORE_FAST"
            if stack.pop():
                stored.add(instruction.argval[0] if is_fused else instruction.argval)
            stack += [False] * is_fused  # each load of a tainted variable is simulated separately
        elif opname == "POP_TOP":
            stack.pop()
        elif opname == "LOAD_ATTR":
            stack += stack[-1:] * effect
        elif opname in _EXPRESSION_OPCODES and not is_in_place:
            first_operand = max(len(stack) + effect - 1, 0)
            stack[first_operand:] = [any(stack[first_operand:])]
            if stack[-1] and opname.startswith("CALL"):
                calls.add(instruction.offset)
        elif opname.startswith(("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF")) or (
            opname in ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "PUSH_NULL", "EXTENDED_ARG", "NOP")
        ):
            stack += [False] * effect
        else:
            return None
    return stored


def _list_loaded_variables(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return instruction.argval[1:]
    if not instruction.opname.startswith("LOAD_FAST"):
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
