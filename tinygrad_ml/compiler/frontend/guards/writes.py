"""Attributes a failed guard to a thread, so that a rollback keeps other threads' writes."""

from collections.abc import Iterable
from types import CodeType

from tinygrad_ml.compiler.frontend.guards.bytecode import analyze_bytecode
from tinygrad_ml.compiler.frontend.guards.checks import (
    ArrayGuard,
    ContainerGuard,
    CopyGuard,
    Guard,
    list_entries,
)
from tinygrad_ml.compiler.frontend.guards.monitor import Monitor
from tinygrad_ml.compiler.frontend.guards.side_effects import contains_tracer


def is_own_write(guard: Guard, monitor: Monitor) -> bool:
    """Return whether the tracing thread changed the state of the failed `guard`."""
    subject_id = id(guard.get_subject())
    is_concurrent = monitor.foreign.is_active or (
        guard.is_internal and monitor.foreign.has_run_library
    )
    if not is_concurrent and subject_id not in monitor.foreign.mutated_ids:
        return True
    if subject_id in monitor.own.mutated_ids or contains_tracer(guard.get_current_content()):
        return True
    return subject_id not in monitor.foreign.mutated_ids and _may_assign(monitor.own.codes, guard)


def undo_own_write(guard: Guard, monitor: Monitor) -> None:
    """Restore the state of the failed `guard`, except for what another thread wrote."""
    if not is_own_write(guard, monitor):
        return
    subject, foreign_codes = guard.get_subject(), {*monitor.foreign.codes} - {*monitor.own.codes}
    is_shared = id(subject) in monitor.foreign.mutated_ids or _may_assign(foreign_codes, guard)
    if not is_shared:
        guard.restore()
    elif not isinstance(guard, ContainerGuard):
        if contains_tracer(guard.get_current_content()):
            guard.restore()
    elif type(subject) is list:
        for index, entry in reversed([*enumerate(list_entries(subject, list))]):
            if contains_tracer(entry):
                del subject[index]


def _may_assign(codes: Iterable[CodeType], guard: Guard) -> bool:
    names = guard.get_changed_path().list_names()[:1]
    for usage in map(analyze_bytecode, list(codes)):
        if isinstance(guard, ContainerGuard | ArrayGuard | CopyGuard):
            if usage.stores_items and any(_uses_any_name(code, names) for code in usage.read_sites):
                return True
        elif not usage.stored.isdisjoint(names):
            return True
    return False


def _uses_any_name(code: CodeType, names: list[str]) -> bool:
    return any(name in code.co_names or name in code.co_freevars for name in names)
