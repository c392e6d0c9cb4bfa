"""Reads from a function's bytecode which globals and attributes it can access."""

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from tinygrad_ml.engine.utils.location import describe_line, is_user_file

# fmt: off
# With these names, code accesses attributes that it does not name.
_REFLECTION_NAMES = {
    "vars", "__dict__", "dir", "__getattribute__", "attrgetter", "methodcaller", "eval", "asdict",
    "astuple", "deepcopy", "getmembers", "get_params", "getattr_static", "dumps", "Formatter",
    "__getstate__", "__reduce__", "__reduce_ex__",
}
MUTATORS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "add",
    "update", "setdefault", "next", "remove", "discard", "clear", "sort", "reverse", "rotate",
    "fill", "move_to_end", "heappush", "heappop", "insort", "shuffle", "copyto", "__setitem__",
})
# fmt: on
_DYNAMIC_ACCESSORS = {"getattr", "hasattr", "setattr", "delattr"}
_COPY_NAMES = {"copy", "dataclasses", "replace"}
_CATCHES_ATTRIBUTE_ERROR = {"AttributeError", "Exception", "BaseException"}
_IGNORED_OPCODES = {"EXTENDED_ARG", "PUSH_NULL", "NOP", "NOT_TAKEN"}
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")


class ReadSite(NamedTuple):
    """An instruction whose target is known only at run time.

    It reads `variable.attribute`, or `globals()[variable]` if `attribute` is None. `variable` is
    None if the receiver is any other expression than a local variable.
    """

    variable: str | None
    attribute: str | None


@dataclass
class NameUsage:
    """The names that one function and its nested functions use."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)  # attributes whose absence it can handle
    unmonitored: set[str] = field(default_factory=set)  # attributes used other than at a `ReadSite`
    stored: set[str] = field(default_factory=set)  # attributes, globals and cells that it assigns
    imports: set[tuple[str, int]] = field(
        default_factory=set
    )  # module name and relative import level
    read_sites: dict[CodeType, dict[int, ReadSite]] = field(default_factory=dict)  # by offset
    uses_reflection: bool = False  # whether it may access any attribute
    stores_items: bool = False  # whether it has `a[i] = b`, `del a[i]` or `a += b`
    reads_any_global: bool = False  # whether it uses `globals()` with a key that cannot be known


@functools.lru_cache(maxsize=4096)
def analyze_bytecode(function_code: CodeType) -> NameUsage:
    usage, strings, has_bare_except = NameUsage(), set(), False
    for code in iterate_nested_code(function_code):
        usage.read_sites[code] = {}
        instructions = [
            instruction
            for instruction in dis.get_instructions(code)
            if instruction.opname not in _IGNORED_OPCODES
        ]
        for index, instruction in enumerate(instructions):
            if instruction.opcode in dis.hasname:
                _record_name(usage, code, instructions, index)
            elif instruction.opname == "MATCH_CLASS":
                usage.uses_reflection = True
            elif (
                instruction.opname == "STORE_DEREF"
                and instruction.argval in function_code.co_freevars
            ):
                usage.stored.add(instruction.argval)
            elif instruction.opname == "PUSH_EXC_INFO":
                has_bare_except |= instructions[index + 1].opname == "POP_TOP"
            elif instruction.opname.endswith(("_SUBSCR", "STORE_SLICE")) or _is_in_place(
                instruction
            ):
                usage.stores_items = True
            elif isinstance(instruction.argval, str) and instruction.opcode in dis.hasconst:
                strings.add(instruction.argval)
    if has_bare_except or usage.globals & _CATCHES_ATTRIBUTE_ERROR:
        usage.optional |= usage.attributes
    if usage.globals & {"globals", "eval"}:
        usage.globals.update(word for text in strings for word in re.findall(r"\w+", text))
    usage.uses_reflection |= bool(usage.globals & _COPY_NAMES)
    return usage


def _is_in_place(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


def _record_name(
    usage: NameUsage, code: CodeType, instructions: list[dis.Instruction], index: int
) -> None:
    instruction = instructions[index]
    opname, name = instruction.opname, instruction.argval
    if opname == "IMPORT_NAME":
        usage.imports.add((name, instructions[index - 2].argval))
    elif opname.endswith(("GLOBAL", "NAME", "GLOBALS")):
        usage.globals.add(name)
    elif opname == "LOAD_ATTR":
        usage.attributes.add(name)
        variable = (
            None if instruction.is_jump_target else _get_loaded_variable(instructions[index - 1])
        )
        usage.read_sites[code][instruction.offset] = ReadSite(variable, name)
    elif not (opname == "STORE_ATTR" and code.co_name in ("__init__", "__post_init__")):
        usage.attributes.add(name)
        usage.unmonitored.add(name)
    if opname.startswith(("STORE", "DELETE")) and not opname.endswith("NAME"):
        usage.stored.add(name)

    if name in _DYNAMIC_ACCESSORS and (attribute := _get_literal_attribute(instructions, index)):
        for names in (usage.attributes, usage.optional, usage.unmonitored):
            names.add(attribute)
        if name in ("setattr", "delattr"):
            usage.stored.add(attribute)
    elif name in _DYNAMIC_ACCESSORS or name in _REFLECTION_NAMES:
        usage.uses_reflection = True
    elif name == "globals" and opname == "LOAD_GLOBAL":
        _record_globals_call(usage, code, instructions[index + 1 : index + 6])
    elif name in ("__globals__", "f_globals"):
        usage.reads_any_global = True


def _get_loaded_variable(instruction: dis.Instruction) -> str | None:
    """Return the local variable that `instruction` loads onto the top of the stack, if any."""
    if not instruction.opname.startswith(_LOCAL_LOADS):
        return None
    return instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval


def _get_literal_attribute(instructions: list[dis.Instruction], index: int) -> str | None:
    """Return 'name' for a call such as getattr(a.b, 'name', None), whose arguments are loads."""
    if instructions[index].opname != "LOAD_GLOBAL" or not (instructions[index].arg or 0) & 1:
        return None  # the function is passed on, not called
    stack: list[object] = []
    for instruction in instructions[index + 1 :]:
        if instruction.opname == "CALL" and instruction.arg == len(stack) >= 2:
            return stack[1] if type(stack[1]) is str else None
        if instruction.opname == "LOAD_CONST":
            stack.append(instruction.argval)
        elif instruction.opname.startswith("LOAD_"):
            if instruction.opname == "LOAD_ATTR":
                stack[-1:] = [None]
            stack += [None] * dis.stack_effect(instruction.opcode, instruction.arg)
        else:
            break
    return None


def _record_globals_call(
    usage: NameUsage, code: CodeType, following: list[dis.Instruction]
) -> None:
    """Accept `globals()[key]` and `globals().get(key)` where `key` is a constant or a local."""
    call, key, use, *rest = [*following, *following[-1:] * 4]
    is_lookup = use.argrepr == "[]" or use.opname == "STORE_SUBSCR"
    if key.opname == "LOAD_ATTR" and key.argval == "get":
        key, is_constant_default = use, "CONST" in rest[0].opname or "INT" in rest[0].opname
        last = rest[is_constant_default]
        is_lookup = last.opname == "CALL" and last.arg == 1 + is_constant_default
    if call.opname != "CALL" or not is_lookup:
        usage.reads_any_global = True
    elif isinstance(key.argval, str) and _get_loaded_variable(key) and use.opname != "STORE_SUBSCR":
        usage.read_sites[code][key.offset] = ReadSite(key.argval, None)
    elif key.opname != "LOAD_CONST":
        usage.reads_any_global = True


def iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    pending = [code]
    while pending:
        code = pending.pop()
        yield code
        pending.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))


def find_mutating_line(codes: list[CodeType], names: list[str]) -> str:
    """Return the user's line that most likely mutates the path `names` (innermost first)."""
    lines: dict[tuple[str, int], list[dis.Instruction]] = {}
    for outer in codes:
        if is_user_file(outer.co_filename) and outer.co_name != "__init__":
            for code in iterate_nested_code(outer):
                for instruction in dis.get_instructions(code):
                    if instruction.positions and instruction.positions.lineno:
                        lines.setdefault(
                            (code.co_filename, instruction.positions.lineno), []
                        ).append(instruction)

    def score_line(line: tuple[str, int]) -> tuple[list[bool], bool, bool]:
        named = [instruction for instruction in lines[line] if isinstance(instruction.argval, str)]
        mentioned = {instruction.argval for instruction in named}
        assigned = {
            instruction.argval
            for instruction in named
            if instruction.opname.startswith(("STORE", "DELETE"))
        }
        stores_entry = any(instruction.opname == "STORE_SUBSCR" for instruction in lines[line])
        mutates = stores_entry or bool(mentioned & MUTATORS)
        return [name in mentioned for name in names], bool(assigned & {*names[:1]}), mutates

    return describe_line(*max(lines, key=score_line)) if lines else "an unknown line"
