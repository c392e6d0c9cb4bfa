"""Lets a function compile that can reach an unguardable object, such as an iterator, but skips it.

The walk excludes the variable or attribute that leads to the object. The monitor aborts the trace
just before an instruction loads that name, so the object is intact for the eager fallback. A trace
that completes has not read the object, and neither has any later call that passes its guards.
"""

import argparse
import dis
import itertools
from collections.abc import Iterable
from types import CodeType, SimpleNamespace
from typing import Any

from tinygrad_ml.compiler.frontend.guards.checks import Path

# By the path step of a variable or attribute ("loader", ".config"): if it holds a record, the
# steps of the record's excluded fields ("['loader']", ".file").
type Exclusions = dict[str, set[str]]


def list_record_fields(path: Path, item: Any) -> list[tuple[Path, Any]] | None:
    """Return the fields of a plain namespace or of a dict with str keys, and else None."""
    if type(item) in (SimpleNamespace, argparse.Namespace):
        return [(Path(path, f".{name}"), content) for name, content in vars(item).items()]
    if type(item) is dict and all(type(key) is str for key in item):
        return [(path.append_key(key), content) for key, content in item.items()]
    return None


def find_excluded_loads(
    codes: Iterable[CodeType], readable_fields: dict[str, set[str]]
) -> set[tuple[CodeType, int]]:
    """Return the code and offset of each instruction that may load an excluded object.

    Args:
        codes: The user code that the walk reached.
        readable_fields: By excluded step, the fields that code may select directly after the load.
    """
    loads: set[tuple[CodeType, int]] = set()
    for code in codes if readable_fields else ():
        instructions = [*dis.get_instructions(code)]
        for index, instruction in enumerate(instructions):
            opname = instruction.opname
            is_named = instruction.opcode in dis.hasname or opname.endswith("DEREF")
            step = f".{instruction.argval}" if opname == "LOAD_ATTR" else instruction.argval
            if is_named and opname.startswith("LOAD") and step in readable_fields:
                following = instructions[index + 1 : index + 3]
                if _get_selected_field(following) not in readable_fields[step]:
                    # The monitor's event is at the instruction's first EXTENDED_ARG, if it has one.
                    offsets = (instruction.start_offset, instruction.offset)
                    loads.update(itertools.product([code], offsets))
    return loads


def _get_selected_field(following: list[dis.Instruction]) -> str | None:
    """Return the step that `following` applies to the top of the stack: `.name` or `['key']`."""
    first, second = following[0], following[-1]
    if first.opname == "LOAD_ATTR":
        return f".{first.argval}"
    is_subscript = second.opname == "BINARY_OP" and second.argrepr == "[]"
    return f"[{first.argval!r}]" if first.opname == "LOAD_CONST" and is_subscript else None
