"""Finds every object that a function can read, without running any of its code.

Which attributes matter depends on the code that has been reached, and which code is reached
depends on those attributes. So the walk iterates to a fixed point of objects and names.
"""

import builtins
import enum
import functools
import operator
import os
import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tinygrad_ml.compiler.frontend.guards import checks, objects, side_effects
from tinygrad_ml.compiler.frontend.guards.attributes import (
    AttributeNames,
    AttributeScope,
    ClassScope,
    InstanceScope,
    ModuleScope,
)
from tinygrad_ml.compiler.frontend.guards.bytecode import analyze_bytecode, iterate_nested_code
from tinygrad_ml.compiler.frontend.guards.checks import (
    CONTAINER_TYPES,
    MISSING,
    SCALAR_TYPES,
    Guard,
    Path,
)
from tinygrad_ml.compiler.frontend.guards.exclusions import Exclusions, list_record_fields
from tinygrad_ml.compiler.frontend.guards.imports import is_lazy, resolve_if_loaded
from tinygrad_ml.compiler.frontend.guards.origins import (
    Origin,
    get_class_origin,
    get_module_origin,
    get_namespace_origin,
)
from tinygrad_ml.engine.state.search import MemberSearch
from tinygrad_ml.engine.value import Value

_CACHED_FUNCTION = type(functools.cache(abs))
_LEAF_TYPES = {type(None), bool, int, float, complex, str, bytes, object}
_REFLECTIVE_IDS = {*map(id, (getattr, hasattr, vars, dir, operator.attrgetter))}
_GENERATOR_STATE_READERS = {"getstate", "get_state", "bit_generator", "deepcopy", "jumped"}
_ENVIRONMENT_READERS = {"environ", "getenv", "expandvars"}
_VARIABLE_READERS = {"globals", "locals", "eval", "exec"}
_LOG_LEVEL_READERS = {"isEnabledFor", "getEffectiveLevel"}


@dataclass
class Observations:
    """The accesses that the monitor saw and the bytecode analysis did not predict."""

    functions: list[FunctionType] = field(default_factory=list)  # such as a data class's `__eq__`
    codes: list[tuple[CodeType, dict[str, Any]]] = field(default_factory=list)  # as `eval` ran
    globals: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    unread: set[tuple[int, str]] = field(default_factory=set)  # object id and attribute


class Walk:
    """The guards and side-effect checks for all the state that is reachable from `roots`."""

    def __init__(
        self, roots: dict[str, object], observations: Observations, exclusions: Exclusions
    ) -> None:
        self.exclusions = exclusions
        self.readable_fields: dict[str, set[str]] = {}  # by excluded step
        self.excluded_attributes: list[tuple[InstanceScope, str]] = []
        self.excludable_paths: dict[int, Path] = {}  # by id
        self.unguardable_paths: list[Path] = []
        self.guards: list[Guard] = []
        self.side_effect_checks: list[Guard] = []
        self.values: set[Value] = set()
        self.codes: dict[CodeType, None] = {}
        self.user_codes: list[CodeType] = []  # with the code nested in them
        self.unguardable: list[str] = []  # descriptions of state that no guard covers
        self.names = AttributeNames({*observations.attributes}, unread=observations.unread)
        self.scopes: list[AttributeScope] = []
        self.classes: dict[int, ClassScope] = {}
        self.seen: dict[int, object] = {}
        self.bindings: set[tuple[int, str]] = set()
        self.pending: deque[tuple[Path, Any]] = deque()
        self.random_state_checks: list[Guard] = []
        self.inert_objects: list[tuple[Path, Any]] = []
        self.lazy_imports: list[tuple[dict[str, Any], str]] = []
        self.weak_referent_ids: set[int] = set()
        self.uses_ids = self.has_caches = False

        for name, root in roots.items():
            self.enqueue(Path(None, name), root)
        for function in observations.functions:
            self.enqueue(Path(None, function.__name__), function)
        for code, namespace in observations.codes:
            self.visit_code(code, namespace, Origin.USER)
        for namespace, name in observations.globals:
            self.visit_global(namespace, name, is_user_code=True)
        name_count = 0
        while self.pending:
            while self.pending:
                self.visit(*self.pending.popleft())
            if self.names.count_names() > name_count:
                name_count = self.names.count_names()
                for scope in list(self.scopes):
                    self.expand_scope(scope)
        for scope in self.scopes:
            self.guards += scope.make_final_guards(self.names)
            self.side_effect_checks += scope.make_side_effect_checks(self.names)
        for class_scope in self.classes.values():
            self.guards += class_scope.make_library_method_guards(self.names)
        for path, item in self.inert_objects:
            self.guard_inert_object(path, item)
        if self.user_codes:
            self.random_state_checks += [
                check
                for check in side_effects.make_global_random_checks()
                if id(check.get_subject()) not in self.seen
            ]
        reads_state = not self.names.in_user_code.isdisjoint(_GENERATOR_STATE_READERS)
        (self.guards if reads_state else self.side_effect_checks).extend(self.random_state_checks)

    def enqueue(self, path: Path, item: Any) -> None:
        if type(item) not in _LEAF_TYPES and id(item) not in self.seen:
            self.seen[id(item)] = item
            self.pending.append((path, item))

    def enqueue_binding(self, path: Path, item: Any) -> None:
        """Enqueue the content of a name that only user code loads, except for what is excluded."""
        self.excludable_paths[id(path)] = path
        if path.step not in self.exclusions:
            return self.enqueue(path, item)
        fields = list_record_fields(path, item)
        if fields is not None:
            self.guards.append(checks.ContainerGuard(path, getattr(item, "__dict__", item)))
        readable = set()
        for field_path, content in fields or ():
            if field_path.step not in self.exclusions[path.step]:
                readable.add(field_path.step)
                self.enqueue(field_path, content)
        self.readable_fields.setdefault(path.step, readable).intersection_update(readable)

    def extend_exclusions(self) -> Exclusions:
        """Return the exclusions, with the innermost name in each path to unguardable state."""
        exclusions = {step: {*fields} for step, fields in self.exclusions.items()}
        for path in self.unguardable_paths:
            field_step = ""
            for prefix in path.iterate_prefixes():
                if id(prefix) in self.excludable_paths:
                    exclusions.setdefault(prefix.step, set()).add(field_step)
                    break
                field_step = prefix.step
        return exclusions

    def can_bypass_exclusions(self) -> bool:
        """Return whether reached code can read an excluded name without a load instruction."""
        return bool(self.exclusions) and (
            self.names.uses_reflection
            or any(_VARIABLE_READERS.intersection(code.co_names) for code in self.user_codes)
            or not all(
                scope.is_read_by_name_only(name, self.names)
                for scope, name in self.excluded_attributes
            )
        )

    def claim_binding(self, owner: object, name: str) -> bool:
        count = len(self.bindings)
        self.bindings.add((id(owner), name))
        return len(self.bindings) > count

    def expand_scope(self, scope: AttributeScope) -> None:
        for path, item, guard in scope.iterate_references(self.names):
            owner = getattr(guard, "owner", None)  # classes share their bases
            if guard and (owner is None or self.claim_binding(owner, path.step)):
                self.guards.append(guard)
            if type(scope) is not InstanceScope or scope.class_scope.is_opaque:
                self.enqueue(path, item)
                continue
            self.enqueue_binding(path, item)
            if path.step in self.exclusions:
                self.excluded_attributes.append((scope, path.step[1:]))

    def add_scope(self, scope: AttributeScope) -> None:
        self.scopes.append(scope)
        self.expand_scope(scope)

    def visit(self, path: Path, item: Any) -> None:
        cls = type(item)
        if issubclass(cls, Value):
            self.values.add(item)
            flag_path = Path(path, ".requires_grad")
            self.guards.append(
                checks.AttributeGuard(flag_path, item, "requires_grad", item.requires_grad)
            )
            if self.get_class_scope(cls).user_bases:
                self.visit_instance(path, item)
        elif item is sys.modules:
            self.record_unguardable(path, "`sys.modules`")
        elif cls in CONTAINER_TYPES:
            self.visit_container(path, item)
        elif cls is FunctionType:
            self.visit_function(path, item)
        elif id(item) in _REFLECTIVE_IDS:
            self.names.uses_reflection = True
        elif item is MemberSearch:  # it lists the attributes that `_list_members` gives
            self.names.searches_parameters = True
            self.names.named.add("_list_members")
        elif issubclass(cls, type):
            self.get_class_scope(item).may_be_called = True
            self.expand_scope(self.get_class_scope(item))  # for its constructors
            if issubclass(item, enum.Enum) and self.get_class_scope(item).user_bases:
                self.visit_enum_members(item)
        elif issubclass(cls, ModuleType):
            if get_module_origin(item) is not Origin.CORE:
                self.add_scope(ModuleScope(path, item))
        elif get_class_origin(cls) is Origin.CORE:  # such as a compiled function
            self.enqueue(path, getattr(item, "__dict__", {}).get("__wrapped__"))
        elif not self.get_class_scope(cls).bases and objects.is_inert(item):
            self.inert_objects.append((path, item))
        elif not self.visit_contents(path, item) or self.get_class_scope(cls).bases:
            self.visit_instance(path, item)

    def visit_contents(self, path: Path, item: Any) -> bool:
        """Guard a library object's state outside attributes. Return whether it has no other."""
        cls = type(item)
        self.names.uses_reflection |= cls in (operator.attrgetter, operator.methodcaller)
        if issubclass(cls, CONTAINER_TYPES):
            self.visit_container(path, item)
            return False
        if cls is _CACHED_FUNCTION:
            self.visit_cache(path, item)
            return False
        if (referent := objects.get_weak_referent(item)) is not MISSING:
            if referent is not None:
                self.weak_referent_ids.add(id(referent))
                self.guards.append(Guard(path, "{0}() is not None", weakref.ref(referent)))
                self.enqueue(path, referent)
        elif check := side_effects.make_random_state_check(path, item):
            self.random_state_checks.append(check)
        elif check := objects.make_iterator_check(path, item):
            self.side_effect_checks.append(check)
        else:
            try:
                references = objects.inspect_native_state(path, item)
            except objects.UnknownStateError:
                self.record_unguardable(path, f"{path} (of type {cls.__name__})")
                return True
            for inner_path, content, guard in references or ():
                self.guards += [guard] if guard else []
                if not (callable(item) and _is_library_module(content)):  # a native function's
                    self.enqueue(inner_path, content)
            return references is not None
        return True

    def visit_enum_members(self, cls: type[enum.Enum]) -> None:
        """Members can be found by name, by value and by iteration. Skip those with no state."""
        for name, member in cls.__members__.items():
            has_attributes = any(not key.startswith("_") for key in vars(member))
            if has_attributes or type(member._value_) not in _LEAF_TYPES:
                self.enqueue(Path(Path(None, cls.__name__), f".{name}"), member)

    def record_unguardable(self, path: Path, description: str) -> None:
        if not any(prefix.is_trusted for prefix in path.iterate_prefixes()):
            self.unguardable.append(description)
            self.unguardable_paths.append(path)

    def guard_inert_object(self, path: Path, item: Any) -> None:
        """Guard the scalars that the user's code reads from a logger or a progress bar."""
        namespace, names = getattr(item, "__dict__", {}), self.names.in_user_code
        for name in sorted(namespace.keys() & names):
            if issubclass(type(namespace[name]), SCALAR_TYPES):
                attribute_path = Path(path, f".{name}", is_internal=True)
                self.guards.append(checks.NamespaceGuard(attribute_path, namespace, name))
        if names & _LOG_LEVEL_READERS and hasattr(type(item), "getEffectiveLevel"):
            path, level = Path(path, ".level", is_internal=True), item.getEffectiveLevel()
            self.guards.append(Guard(path, "{0}.getEffectiveLevel() == {1}", item, level))

    def visit_cache(self, path: Path, function: Any) -> None:
        """Guard the results that a `functools.cache` holds. New results are allowed."""
        wrapped = function.__wrapped__
        if (
            type(wrapped) is FunctionType
            and get_namespace_origin(wrapped.__globals__) is Origin.USER
        ):
            self.has_caches = True
            self.side_effect_checks.append(side_effects.CacheCheck(path, function))
            for result in side_effects.list_cached_results(function):
                self.enqueue(Path(path, "()"), result)

    def visit_container(self, path: Path, container: Any) -> None:
        base = checks.get_container_base(container)
        if base not in (tuple, frozenset, frozendict):
            self.guards.append(checks.ContainerGuard(path, container))
        entries = (
            base.items(container)
            if base in checks.MAPPING_TYPES
            else enumerate(base.__iter__(container))
        )
        for key, entry in entries:
            self.enqueue(path, key)
            if type(entry) not in _LEAF_TYPES:
                self.enqueue(path.append_key(key), entry)

    def get_class_scope(self, cls: type) -> ClassScope:
        if id(cls) not in self.classes:
            self.classes[id(cls)] = scope = ClassScope(cls)
            if scope.bases:
                self.add_scope(scope)
                self.get_class_scope(type(cls))
        return self.classes[id(cls)]

    def visit_instance(self, path: Path, item: Any) -> None:
        self.add_scope(InstanceScope(path, item, self.get_class_scope(type(item))))

    def visit_function(self, path: Path, function: FunctionType) -> None:
        code = function.__code__
        origin = get_namespace_origin(function.__globals__)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if origin in (Origin.CORE, Origin.LIBRARY):
            # It may wrap a user function, as the result of `grad` does.
            captured = [checks.get_cell_content(cell) for _, cell in cells]
            for item in [*captured, *function.__dict__.get("registry", {}).values()]:
                if callable(item) or issubclass(type(item), Value):
                    self.enqueue(path, item)
            return

        self.visit_code(code, function.__globals__, origin)
        for name, cell in cells:
            if name != "__class__" and self.claim_binding(cell, ""):
                guard = checks.CellGuard(Path(None, name, "variable"), cell)
                self.guards.append(guard)
                enqueue = self.enqueue_binding if origin is Origin.USER else self.enqueue
                enqueue(guard.path, guard.content)
        function_path = Path(None, function.__name__)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            content = getattr(function, name)
            if origin is Origin.USER and content is not None:
                self.guards.append(
                    checks.AttributeGuard(Path(function_path, f".{name}"), function, name, content)
                )
        parameters = code.co_varnames[: code.co_argcount]
        for name, default in zip(
            parameters[::-1], (function.__defaults__ or ())[::-1], strict=False
        ):
            self.enqueue(Path(None, name, "default of"), default)
        if origin is Origin.USER:
            self.enqueue(Path(function_path, ".__kwdefaults__"), function.__kwdefaults__)
            self.add_scope(
                InstanceScope(function_path, function, self.get_class_scope(FunctionType))
            )

    def visit_code(self, code: CodeType, namespace: dict[str, Any], origin: Origin) -> None:
        names, usage, is_user_code = self.names, analyze_bytecode(code), origin is Origin.USER
        self.codes[code] = None
        # In this package, `data` and `grad` are fields of a Value, not a user object's data set.
        names.named |= usage.attributes if is_user_code else usage.attributes - {"data", "grad"}
        names.unmonitored |= (
            usage.unmonitored if is_user_code else usage.attributes - {"data", "grad"}
        )
        names.in_user_code |= usage.attributes if is_user_code else set()
        names.optional |= usage.optional
        names.uses_reflection |= usage.uses_reflection and is_user_code
        names.searches_parameters |= usage.uses_reflection
        if is_user_code:
            self.user_codes += iterate_nested_code(code)
            self.uses_ids |= "id" in usage.globals
            names.in_user_code |= usage.globals & _GENERATOR_STATE_READERS
            if (usage.attributes | usage.globals) & _ENVIRONMENT_READERS:
                self.enqueue(Path(None, "os.environ"), vars(os.environ).get("_data"))
            if usage.reads_any_global:
                self.unguardable.append(f"all the globals of `{code.co_qualname}`")
        for name in sorted(usage.globals):
            self.visit_global(namespace, name, is_user_code)
        for name, level in sorted(usage.imports):
            name = resolve_name("." * level + name, namespace.get("__package__"))
            if is_user_code and name not in sys.modules:  # once it is imported, walk it too
                self.guards.append(Guard(Path(None, name), "{0} not in {1}", name, sys.modules))
                self.guards[-1].is_silent = True
            for imported in (name, name.partition(".")[0]):
                if is_user_code or not _is_library_module(sys.modules.get(imported)):
                    self.enqueue(Path(None, imported), sys.modules.get(imported))

    def visit_global(self, namespace: dict[str, Any], name: str, is_user_code: bool) -> None:
        if not self.claim_binding(namespace, name):
            return
        path = Path(None, name, "global", is_trusted=not is_user_code)
        item = resolve_if_loaded(namespace, name)
        if is_lazy(item):
            self.lazy_imports.append((namespace, name))
        if is_user_code:
            self.guards.append(checks.NamespaceGuard(path, namespace, name))
            if item is MISSING and not callable(vars(builtins).get(name, callable)):
                self.guards.append(checks.NamespaceGuard(path, vars(builtins), name))
                item = vars(builtins)[name]
            self.enqueue_binding(path, item)
        elif not _is_library_module(item):
            self.enqueue(path, item)


def _is_library_module(item: Any) -> bool:
    return issubclass(type(item), ModuleType) and get_module_origin(item) is Origin.LIBRARY
