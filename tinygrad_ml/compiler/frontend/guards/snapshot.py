"""A record of the Python state that a function can read, taken before it is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

from tinygrad_ml.compiler.frontend.guards.attributes import InstanceScope
from tinygrad_ml.compiler.frontend.guards.bytecode import analyze_bytecode, find_mutating_line
from tinygrad_ml.compiler.frontend.guards.checks import Guard, Path, compile_guards
from tinygrad_ml.compiler.frontend.guards.environment import get_file_status
from tinygrad_ml.compiler.frontend.guards.exclusions import find_excluded_loads
from tinygrad_ml.compiler.frontend.guards.imports import is_lazy
from tinygrad_ml.compiler.frontend.guards.library_options import make_option_guards
from tinygrad_ml.compiler.frontend.guards.monitor import Monitor, TraceAborted
from tinygrad_ml.compiler.frontend.guards.side_effects import contains_tracer
from tinygrad_ml.compiler.frontend.guards.walk import Observations, Walk
from tinygrad_ml.compiler.frontend.guards.writes import is_own_write, undo_own_write
from tinygrad_ml.engine.tracing.errors import UnguardableError


class Snapshot:
    """The Python state that can be reached from `roots`: a function and its arguments, by name.

    `is_valid()` returns whether that state is unchanged. `values` is the set of Values reached,
    and `uses_ids` says whether the user's code may distinguish objects by `id`.

    >>> from tinygrad_ml.compiler.frontend.guards import Snapshot
    >>> settings = {"rate": 0.1}
    >>> snapshot = Snapshot({"settings": settings})
    >>> settings["rate"] = 0.2
    >>> snapshot.is_valid(), snapshot.list_changes()
    (False, ["settings['rate']"])
    >>> snapshot.restore()
    >>> snapshot.is_valid(), settings
    (True, {'rate': 0.1})
    """

    def __init__(self, roots: dict[str, object]) -> None:
        self._roots = roots
        self.has_output = False  # whether the trace printed, logged or used a file
        self._monitor = Monitor((), set())
        walk = Walk(roots, Observations(), {})
        self.unguardable = walk.unguardable
        while walk.unguardable and (exclusions := walk.extend_exclusions()) != walk.exclusions:
            walk = Walk(roots, Observations(), exclusions)
        self._use_walk(walk)

    def _use_walk(self, walk: Walk) -> None:
        self._walk: Walk = walk
        self.values, self.uses_ids = walk.values, walk.uses_ids
        self._guards, self._side_effect_checks = walk.guards, walk.side_effect_checks

    def is_valid(self) -> bool:
        """Test each guard. `finalize_guards` replaces this method by one flat function."""
        return all(guard.is_valid() for guard in self._guards)

    @contextmanager
    def monitor_trace(self) -> Iterator[None]:
        """Record what the block runs. If it raises, undo its changes.

        Raises:
            UnguardableError: Before the block can read state that no guard covers.
        """
        walk = self._walk
        if walk.unguardable or walk.can_bypass_exclusions():
            raise _make_unknown_state_error(self.unguardable)
        self._data_attributes = {
            (id(scope.instance), name)
            for scope in walk.scopes
            if isinstance(scope, InstanceScope)
            for name in scope.list_data_attributes(walk.names)
        }
        self._monitor = Monitor(walk.user_codes, {name for _, name in self._data_attributes})
        sites = [(code, analyze_bytecode(code).read_sites[code]) for code in walk.user_codes]
        self._monitor.excluded_loads = find_excluded_loads(walk.user_codes, walk.readable_fields)
        try:
            with self._monitor.record(sites):
                if self._monitor.has_other_threads and self.list_failed_guards():  # since the walk
                    self._use_walk(Walk(self._roots, Observations(), walk.exclusions))
                try:
                    yield
                    if self._monitor.is_aborted:  # a bare `except` caught it
                        raise TraceAborted
                except BaseException:
                    self.restore()
                    raise
        except TraceAborted, Exception:
            if self._monitor.is_aborted:
                raise _make_unknown_state_error(self.unguardable) from None
            raise

    def list_user_codes(self) -> list[CodeType]:
        """Return the code of the user's functions that the roots can call."""
        return list(self._walk.user_codes)

    def list_guarded_integers(self) -> list[int]:
        """Return the integers in the variables, attributes and containers that the roots read."""
        return [x for guard in self._guards for x in guard.operands if type(x) is int]

    def can_reach(self, item: object) -> bool:
        """Return whether the roots refer to `item`, or their code uses an attribute of its name."""
        return (
            id(item) in self._walk.seen or getattr(item, "__name__", "") in self._walk.names.named
        )

    def take_nested_snapshot(self, roots: dict[str, object]) -> Snapshot:
        """Return a snapshot of `roots` that attributes writes to threads by this one's monitor."""
        snapshot = Snapshot(roots)
        snapshot._monitor = self._monitor
        return snapshot

    @contextmanager
    def pause_monitor(self) -> Iterator[None]:
        """Exclude what the block reads from the record of `monitor_trace`."""
        was_paused, self._monitor.is_paused = self._monitor.is_paused, True
        try:
            yield
        finally:
            self._monitor.is_paused = was_paused

    def list_side_effects(self) -> list[Guard]:
        """Return the guards that the traced function invalidated, except for libraries' caches."""
        failed = self.list_failed_guards()
        self._monitor.update_foreign_activity()
        return [
            guard
            for guard in failed
            if is_own_write(guard, self._monitor)
            and (not guard.is_internal or contains_tracer(guard.get_current_content()))
        ]

    def locate_change(self, guard: Guard) -> str:
        """Return the user's line that most likely invalidated `guard`."""
        return find_mutating_line(list(self._walk.codes), guard.get_changed_path().list_names())

    def finalize_guards(self) -> UnguardableError | None:
        """Refine the guards with the monitor's record. Return the error that forbids reuse."""
        monitor, walk = self._monitor, self._walk
        self.has_output = monitor.has_output
        if monitor.volatile_read:
            return UnguardableError(
                f"it reads {monitor.volatile_read[0]}", monitor.volatile_read[1]
            )
        observations = self._collect_observations()
        # Tracing may harmlessly fill a cache or import a module.
        has_imported = not all(is_lazy(names.get(name)) for names, name in walk.lazy_imports)
        if observations != Observations() or walk.has_caches or has_imported or not self.is_valid():
            walk = Walk(self._roots, observations, walk.exclusions)
        # Checked after that walk, which would otherwise adopt another thread's latest change.
        if changes := self.list_changes():
            reason = f"{', '.join(changes[:3])} changed while it was traced"
            return UnguardableError(reason, is_transient=True)
        if monitor.has_imported_user_module:  # whose state had no guards during this trace
            return UnguardableError("it imports a module each time it runs", is_transient=True)
        if walk.unguardable:
            return _make_unknown_state_error(walk.unguardable)
        has_unprobed_reads = monitor.unwalked or monitor.format_attributes
        if walk.exclusions and (has_unprobed_reads or walk.can_bypass_exclusions()):
            return _make_unknown_state_error(self.unguardable)
        for code in monitor.unwalked.keys() - monitor.library_callbacks - {*walk.user_codes}:
            return UnguardableError(f"it calls `{code.co_qualname}`, whose state cannot be checked")

        for path, status in monitor.files.items():
            if get_file_status(path) == status:  # or else the function writes it, like `print`
                guard_path = Path(None, path, "file")
                walk.guards.append(
                    Guard(guard_path, "{0}({1}) == {2}", get_file_status, path, status)
                )
        walk.guards += make_option_guards(self._list_used_packages(walk))
        for guard in walk.guards if walk.weak_referent_ids else ():
            guard.weaken_operands(walk.weak_referent_ids)
        self._use_walk(walk)
        self.is_valid = compile_guards(walk.guards)  # type: ignore[method-assign]
        del self._walk, self._monitor, self._roots  # they refer to objects that may be freed
        return None

    def _list_used_packages(self, walk: Walk) -> set[str]:
        """Return the packages whose global options may have affected the trace."""
        modules = [str(scope.cls.__module__) for scope in walk.classes.values()]
        packages = self._monitor.library_packages | {name.partition(".")[0] for name in modules}
        # Every trace runs NumPy, and `np.seterr` changes a result only through a caught error.
        if any("FloatingPointError" in code.co_names for code in walk.user_codes):
            return packages | {"numpy"}
        return packages - {"numpy"}

    def _collect_observations(self) -> Observations:
        monitor, walk = self._monitor, self._walk
        observations = Observations(globals=monitor.global_reads)
        observations.attributes = monitor.format_attributes - walk.names.unmonitored
        classes = walk.classes.values() if monitor.unwalked else ()
        methods = {f.__code__: f for cls in classes for f in cls.list_user_functions()}
        for code, namespace in monitor.unwalked.items():
            if _is_generated_method(code):
                observations.codes.append((code, namespace))
            elif analyze_bytecode(code).stored:
                monitor.library_callbacks -= {code} & methods.keys()  # it ran with no guards
            elif code in methods:
                observations.functions.append(methods[code])
            elif code.co_name == "<module>":  # an expression given to `eval`
                observations.codes.append((code, namespace))
        unmonitored = monitor.format_attributes.union(
            *[analyze_bytecode(code).attributes for code in monitor.unwalked]
        )
        observations.unread = {
            (owner_id, name)
            for owner_id, name in self._data_attributes
            if name not in unmonitored and not monitor.was_read(owner_id, name)
        }
        return observations

    def estimate_compared_bytes(self) -> int:
        """Return the cost of `is_valid`, as the size of an equally slow comparison of arrays."""
        return sum(guard.estimate_compared_bytes() for guard in self._guards)

    def list_changes(self) -> list[str]:
        """Return the paths of the state that has changed, such as 'model.layers[1].p'."""
        return list(dict.fromkeys(guard.describe() for guard in self.list_failed_guards()))

    def restore(self) -> None:
        """Undo the changes that the tracing thread made."""
        for guard in self._guards + self._side_effect_checks:
            if not (guard.is_silent or guard.is_valid()):
                self._monitor.update_foreign_activity()
                undo_own_write(guard, self._monitor)

    def list_failed_guards(self) -> list[Guard]:
        # A side-effect check may fail harmlessly between calls, so guards take precedence.
        failed = [guard for guard in self._guards if not (guard.is_silent or guard.is_valid())]
        if all(guard.is_internal for guard in failed):
            failed += [check for check in self._side_effect_checks if not check.is_valid()]
        return failed


def _is_generated_method(code: CodeType) -> bool:
    """Return whether `dataclasses` wrote `code`, which then only reads and sets fields."""
    return "__create_fn__" in code.co_qualname or "__create_fn__" in code.co_names


def _make_unknown_state_error(descriptions: list[str]) -> UnguardableError:
    return UnguardableError(f"it can read {descriptions[0]}, whose state cannot be checked")
