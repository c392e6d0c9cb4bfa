"""Guards the attributes of instances, classes and modules that reached code can read."""

import enum
import functools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.guards.checks import (
    CONTAINER_TYPES,
    MISSING,
    SCALAR_TYPES,
    AttributeGuard,
    Guard,
    NamespaceGuard,
    Path,
    is_identifier,
    is_same,
    is_slot_wrapper,
    iterate_leaves,
)
from tinygrad_ml.compiler.frontend.guards.imports import resolve_if_loaded
from tinygrad_ml.compiler.frontend.guards.objects import Reference
from tinygrad_ml.compiler.frontend.guards.origins import (
    INERT_PACKAGES,
    Origin,
    get_class_origin,
    get_module_origin,
)
from tinygrad_ml.compiler.frontend.guards.side_effects import NewAttributeCheck
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.state.members import get_named_members, is_opaque_type
from tinygrad_ml.engine.value import Value

# Special methods run without being named. These do not run as part of a computation.
# fmt: off
_IGNORED_SPECIAL_METHODS = {
    "__repr__", "__str__", "__format__", "__del__", "__dir__", "__reduce__", "__reduce_ex__",
    "__getstate__", "__setstate__", "__init_subclass__", "__set_name__", "__class_getitem__",
    "__annotate_func__", "__replace__",
}
# fmt: on
_COMPARISONS = {"__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}

# Base classes from these modules add behaviour, and no attributes that matter.
_MIXIN_MODULES = {"builtins", "abc", "collections.abc", "typing", "contextlib", "numbers", "enum"}
_NAMESPACE_TYPE_NAMES = {"SimpleNamespace", "Namespace", "function", "_local"}
_STANDARD_STREAMS = {"stdout", "stderr", "__stdout__", "__stderr__"}


@dataclass
class AttributeNames:
    """The attribute names that the code reached so far can access, on any object."""

    named: set[str] = field(default_factory=set)
    in_user_code: set[str] = field(default_factory=set)  # the subset that user code names
    optional: set[str] = field(default_factory=set)
    unmonitored: set[str] = field(default_factory=set)  # used where the monitor cannot see it
    unread: set[tuple[int, str]] = field(default_factory=set)  # (object id, name) not read
    searched_ids: set[int] = field(default_factory=set)  # plain objects that hold parameters
    uses_reflection: bool = False  # user code calls getattr or vars
    searches_parameters: bool = False  # this package searches attributes for parameters

    def count_names(self) -> int:
        sets: tuple[set[Any], ...] = (
            self.named,
            self.in_user_code,
            self.optional,
            self.searched_ids,
        )
        return sum(map(len, sets)) + self.uses_reflection + self.searches_parameters

    def includes(self, name: str) -> bool:
        return name in self.named or (self.uses_reflection and not name.startswith("__"))

    def filter_included(self, names: Iterable[Any]) -> list[str]:
        return [name for name in names if type(name) is str and self.includes(name)]


class AttributeScope:
    """An object with attributes. The walk expands it again whenever it finds new names."""

    def __init__(self, path: Path, namespace: Any) -> None:
        self.path, self.namespace = path, namespace
        self.visited_names: set[str] = set()

    def get_guarded_names(self, names: AttributeNames) -> Iterable[str]:
        raise NotImplementedError

    def resolve_attribute(self, path: Path, name: str) -> Iterator[Reference]:
        raise NotImplementedError

    def iterate_references(self, names: AttributeNames) -> Iterator[Reference]:
        for name in self.get_guarded_names(names):
            if name not in self.visited_names:
                self.visited_names.add(name)
                yield from self.resolve_attribute(Path(self.path, f".{name}"), name)

    def make_final_guards(self, names: AttributeNames) -> list[Guard]:
        """Return the guards that depend on the complete set of names."""
        return []

    def make_side_effect_checks(self, names: AttributeNames) -> list[Guard]:
        return []


class ModuleScope(AttributeScope):
    def __init__(self, path: Path, module: ModuleType) -> None:
        super().__init__(path, object.__getattribute__(module, "__dict__"))
        self.origin = get_module_origin(module)

    def get_guarded_names(self, names: AttributeNames) -> Iterable[str]:
        if self.origin is Origin.USER:
            hook = self.namespace.keys() & {"__getattr__"}
            return [*names.filter_included(self.namespace), *hook, *sorted(names.optional)]
        if self.origin is Origin.LIBRARY:
            return sorted(self.namespace.keys() & names.in_user_code - _STANDARD_STREAMS)
        return sorted(self.namespace.keys() & names.named)

    def resolve_attribute(self, path: Path, name: str) -> Iterator[Reference]:
        content = resolve_if_loaded(self.namespace, name)
        if self.origin is not Origin.LIBRARY:
            yield path, content, None
        elif not callable(content):  # such as `os.environ`, `sys.argv` or a submodule
            yield path._replace(is_internal=True), content, None

    def make_final_guards(self, names: AttributeNames) -> list[Guard]:
        guarded = (
            self.visited_names
            if self.origin is Origin.USER
            else self.visited_names & names.in_user_code
        )
        guards: list[Guard] = []
        for name in sorted(guarded):
            guards.append(NamespaceGuard(Path(self.path, f".{name}"), self.namespace, name))
            guards[-1].is_silent |= self.origin is Origin.LIBRARY
        if names.uses_reflection and self.origin is Origin.USER:
            guards.append(_make_size_guard(self.path, self.namespace))
        return guards

    def make_side_effect_checks(self, names: AttributeNames) -> list[Guard]:
        is_user_file = self.origin is Origin.USER
        return (
            [NewAttributeCheck(self.path, self.namespace, names.includes)] if is_user_file else []
        )


class ClassScope(AttributeScope):
    def __init__(self, cls: type) -> None:
        super().__init__(Path(None, cls.__name__), vars(cls))
        self.cls, self.may_be_called, self.has_instances = cls, False, False
        self.method_guards: list[Guard] = []
        origins = {base: get_class_origin(base) for base in cls.__mro__}
        self.bases = [base for base in origins if origins[base] in (Origin.USER, Origin.FRAMEWORK)]
        self.user_bases = [base for base in origins if origins[base] is Origin.USER]
        self.is_framework_class = Origin.FRAMEWORK in origins.values()
        self.members = {k: v for base in cls.__mro__[::-1] for k, v in vars(base).items()}
        self.slots = [k for k, v in self.members.items() if type(v) is MemberDescriptorType]
        self.member_names = [*dict.fromkeys(name for base in self.bases for name in vars(base))]
        self.special_methods = [
            name for name in self.member_names if _is_special(name, self.members[name])
        ]
        self.has_default_lookup = is_slot_wrapper(self.members["__getattribute__"])
        self.has_default_lookup &= "__getattr__" not in self.members
        # Library code reads its own objects' attributes, and its bytecode is not analysed.
        self.is_opaque = not self.bases or any(
            origins[base] is Origin.LIBRARY and base.__module__ not in _MIXIN_MODULES
            for base in origins
        )

    def get_guarded_names(self, names: AttributeNames) -> Iterable[str]:
        special_methods = [
            name for name in self.special_methods if self.may_be_called or name not in _CONSTRUCTORS
        ]
        return [
            *special_methods,
            *names.filter_included(self.member_names),
            *(sorted(names.optional) if self.bases else ()),
        ]

    def resolve_attribute(self, path: Path, name: str) -> Iterator[Reference]:
        member = self.members.get(name, MISSING)
        definers = [base for base in self.bases if name in vars(base)]
        if type(member) in (FunctionType, property) and definers and is_identifier(name):
            if self.is_replaceable(name):
                self.method_guards.append(AttributeGuard(path, self.cls, name, member))
            yield path, member, None
            guarded_bases = definers[1:]  # which `super()` may reach
        elif type(member) is MemberDescriptorType:
            guarded_bases = []
        else:  # any class before the last definition in the MRO could shadow it later
            guarded_bases = (
                self.bases[: self.bases.index(definers[-1]) + 1] if definers else self.bases
            )
        for base in guarded_bases:
            base_path, definition = (
                Path(Path(None, base.__name__), f".{name}"),
                vars(base).get(name),
            )
            is_fixed = base not in self.user_bases and (
                callable(definition) or name.startswith("_")
            )
            yield (
                base_path,
                definition,
                None if is_fixed else NamespaceGuard(base_path, vars(base), name, base),
            )

    def is_library_managed(self, name: str) -> bool:
        """Return whether a library, not the user, assigns the instance attribute `name`."""
        is_namespace = self.cls.__name__ in _NAMESPACE_TYPE_NAMES
        is_library_state = name.startswith("_") or not (self.bases or is_namespace)
        return self.is_opaque and not self.is_framework_class and is_library_state

    def is_replaceable(self, name: str) -> bool:
        """Return False for this package's private methods, whose guards would slow each call."""
        is_private = name.startswith("_") and name != "__call__"
        return not is_private or any(name in vars(base) for base in self.user_bases)

    def make_final_guards(self, names: AttributeNames) -> list[Guard]:
        """Omit the methods of a framework class that is only named, as in `isinstance`."""
        sizes = [
            _make_size_guard(self.path, vars(base))
            for base in self.user_bases
            if names.uses_reflection
        ]
        return self.method_guards + sizes if self.user_bases or self.has_instances else []

    def make_library_method_guards(self, names: AttributeNames) -> list[Guard]:
        """Return guards that detect a patch of a library's method that user code can call."""
        if not self.is_opaque or str(self.cls.__module__).partition(".")[0] in INERT_PACKAGES:
            return []
        return [
            AttributeGuard(Path(self.path, f".{name}", is_internal=True), self.cls, name, member)
            for name in sorted(self.members.keys() & {"__call__", *names.in_user_code})
            if type(member := self.members[name]) is FunctionType and name not in self.member_names
        ]

    def list_user_functions(self) -> Iterator[FunctionType]:
        """Yield every method that the user wrote, named by reached code or not."""
        for base in self.user_bases:
            for member in vars(base).values():
                if type(member) in (staticmethod, classmethod, property):
                    member = member.fget if type(member) is property else member.__func__
                while type(member) is FunctionType:
                    yield member
                    member = vars(member).get("__wrapped__")

    def make_side_effect_checks(self, names: AttributeNames) -> list[Guard]:
        return [NewAttributeCheck(self.path, self.namespace, names.includes, self.cls)]


def _make_size_guard(path: Path, namespace: Any) -> Guard:
    guard = Guard(path, f"len({{0}}) == {len(namespace)}", namespace)
    guard.is_silent = True  # `NewAttributeCheck` reports the relevant new attributes
    return guard


def _is_special(name: object, member: Any) -> bool:
    if type(name) is not str or not name.startswith("__") or name in _IGNORED_SPECIAL_METHODS:
        return False
    if type(member) is FunctionType:  # a data class's generated __eq__ names every field
        return name not in _COMPARISONS or member.__code__.co_filename != "<string>"
    return callable(member) and not issubclass(type(member), type)


class InstanceScope(AttributeScope):
    def __init__(self, path: Path, instance: Any, class_scope: ClassScope) -> None:
        super().__init__(path, _get_namespace(instance, class_scope))
        self.instance, self.class_scope = instance, class_scope
        self.absent: list[str] = []
        class_scope.has_instances = True

    def get_guarded_names(self, names: AttributeNames) -> Iterable[str]:
        class_scope, present = self.class_scope, [*self.namespace, *self.class_scope.slots]
        unread = () if names.uses_reflection else names.unread
        guarded_names = [
            name
            for name in names.filter_included(present)
            if (id(self.instance), name) not in unread
        ]
        if class_scope.is_opaque:
            guarded_names += [
                name for name in present if type(name) is str and self._is_state(name)
            ]
        elif issubclass(class_scope.cls, enum.Enum) and not isinstance(
            self.instance._value_, SCALAR_TYPES
        ):
            guarded_names.append("_value_")
        if self.is_searched(names):
            # A function's slots include `__globals__`, which the search for parameters skips.
            guarded_names += [
                name
                for name in (self.namespace if class_scope.cls is FunctionType else present)
                if name not in self.visited_names
                and _may_hold_parameters(self._get_content(name), names)
            ]
        if "__wrapped__" in self.namespace:
            guarded_names.append("__wrapped__")
        return [
            *guarded_names,
            *names.filter_included(class_scope.member_names),
            *sorted(names.optional),
        ]

    def resolve_attribute(self, path: Path, name: str) -> Iterator[Reference]:
        member = self.class_scope.members.get(name, MISSING)
        if self.class_scope.is_library_managed(name):
            path = path._replace(is_internal=True)
        is_direct = self.class_scope.has_default_lookup and is_identifier(name)
        if type(member) is MemberDescriptorType:
            try:
                content = member.__get__(self.instance)
            except AttributeError:
                content = MISSING
            yield path, content, AttributeGuard(path, self.instance, name, content)
        elif name in self.namespace and is_direct and not hasattr(type(member), "__get__"):
            content = self.namespace[name]
            yield path, content, AttributeGuard(path, self.instance, name, content)
        elif name in self.namespace:
            yield path, self.namespace[name], NamespaceGuard(path, self.namespace, name)
        elif member is MISSING or self.can_shadow(name, member):
            self.absent.append(name)

    def list_data_attributes(self, names: AttributeNames) -> list[str]:
        """Return the attributes that may be large, and are guarded for a `ReadSite` alone."""
        if self.class_scope.is_opaque or names.uses_reflection:
            return []
        candidates = (self.visited_names & names.in_user_code) - names.unmonitored - names.optional
        return [name for name in candidates if _may_be_large(self._get_content(name))]

    def _is_state(self, name: str) -> bool:
        """Return False for a library's private wrappers of the instance's own methods."""
        content = self.namespace.get(name)
        method = content.pyfunc if type(content) is np.vectorize else content
        is_own_method = type(method) is MethodType and method.__self__ is self.instance
        return not name.startswith("__") and not (is_own_method and name.startswith("_"))

    def _get_content(self, name: str) -> Any:
        is_slot = name in self.class_scope.slots
        return getattr(self.instance, name, None) if is_slot else self.namespace.get(name)

    def can_shadow(self, name: str, member: Any) -> bool:
        """Return whether an instance attribute `name` would shadow the class's `member`."""
        is_class_first = name.startswith("__") or hasattr(type(member), "__set__")
        return not is_class_first and (
            not callable(member) or self.class_scope.is_replaceable(name)
        )

    def is_searched(self, names: AttributeNames) -> bool:
        """Return whether reached code searches this object for parameters."""
        return names.searches_parameters and (
            self.class_scope.is_framework_class or id(self.instance) in names.searched_ids
        )

    def is_read_by_name_only(self, name: str, names: AttributeNames) -> bool:
        """Return whether only `LOAD_ATTR` instructions in user code read the attribute `name`."""
        is_searched = self.is_searched(names) and _may_hold_parameters(
            self._get_content(name), names
        )
        return name not in names.unmonitored and not is_searched

    def is_listed(self, names: AttributeNames) -> bool:
        is_library_object = self.class_scope.is_opaque and self.class_scope.cls is not FunctionType
        return names.uses_reflection or is_library_object or self.is_searched(names)

    def make_final_guards(self, names: AttributeNames) -> list[Guard]:
        guards: list[Guard]
        if self.namespace is _NO_NAMESPACE:
            guards = []
        elif issubclass(self.class_scope.cls, threading.local):  # each thread has its own namespace
            guards = [Guard(self.path, "vars({0}).keys() == {1}", self.instance, {*self.namespace})]
        elif self.is_listed(names):
            guards = [_make_size_guard(self.path, self.namespace)]
        else:
            guards = [
                NamespaceGuard(Path(self.path, f".{n}"), self.namespace, n) for n in self.absent
            ]
        for guard in guards:
            guard.is_silent = True  # `NewAttributeCheck` reports the relevant new attributes
        if self.class_scope.bases:
            path = Path(self.path, ".__class__")
            guards.append(Guard(path, "type({0}) is {1}", self.instance, self.class_scope.cls))
        return guards

    def make_side_effect_checks(self, names: AttributeNames) -> list[Guard]:
        is_listed = self.is_listed(names) and not self.class_scope.is_opaque
        namespace, members = self.namespace, self.class_scope.members

        def is_relevant(name: str) -> bool:
            shadowed, content = members.get(name, MISSING), namespace[name]
            if type(shadowed) is functools.cached_property:  # eager code recomputes it
                return any(issubclass(type(leaf), Tracked) for leaf in iterate_leaves(content))
            return (is_listed or names.includes(name)) and not is_same(shadowed, content)

        return [NewAttributeCheck(self.path, namespace, is_relevant)]


_NO_NAMESPACE: dict[str, Any] = {}


def _get_namespace(instance: Any, class_scope: ClassScope) -> Any:
    base = threading.local if issubclass(class_scope.cls, threading.local) else object
    try:
        namespace = base.__getattribute__(instance, "__dict__")
    except AttributeError:
        return _NO_NAMESPACE
    return namespace if issubclass(type(namespace), dict) else _NO_NAMESPACE


def _may_be_large(content: Any) -> bool:
    is_small = content is None or issubclass(type(content), (*SCALAR_TYPES, Value, enum.Enum))
    return not (is_small or callable(content))


def _may_hold_parameters(attribute: Any, names: AttributeNames) -> bool:
    """Return False for what a parameter search skips, such as a counter or a list of losses."""
    if attribute is None or (issubclass(type(attribute), CONTAINER_TYPES) and not attribute):
        return True  # parameters may be added later
    pending, visited, is_found = [attribute], {}, False
    while pending:
        for leaf in iterate_leaves(pending.pop()):
            cls = type(leaf)
            if issubclass(cls, Value):
                is_found |= leaf._op is None
            elif not is_opaque_type(cls):
                if id(leaf) not in visited and cls is not np.ndarray:
                    visited[id(leaf)] = leaf
                    pending += [member for _, member in get_named_members(leaf)]
            elif not (is_found or leaf is None or issubclass(cls, SCALAR_TYPES)):
                is_found = any(get_class_origin(base) is Origin.FRAMEWORK for base in cls.__mro__)
    if is_found:
        names.searched_ids.update(visited)
    return is_found
