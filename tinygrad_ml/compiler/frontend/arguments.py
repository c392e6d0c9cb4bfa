"""Replaces each argument by a tracer or a proxy, and emits the guards for later calls."""

import math
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.frontend.gradient_barrier import make_argument_proxy
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.compiler.frontend.guards.checks import (
    get_container_base,
    has_same_entries,
    list_entries,
)
from tinygrad_ml.compiler.frontend.guards.origins import Origin, get_class_origin
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder, GuardFailure, join_with_commas
from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.dataframes import DataFrameProxy, is_dataframe_type
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.trace import Trace
from tinygrad_ml.engine.tracing.tracer import ESCAPED_TRACER_MESSAGE, Tracer
from tinygrad_ml.engine.utils import trees
from tinygrad_ml.engine.value import Value

_ARRAY_TYPES = (np.ndarray, np.memmap)


class Arguments:
    """The arguments of the traced call. The code in `builder` names them `args` and `kwargs`."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], builder: CodeBuilder
    ) -> None:
        self._args, self._kwargs, self._builder = args, kwargs, builder
        self._descriptions = [f"argument {n + 1}" for n in range(len(args))]
        self._descriptions += [f"argument `{name}`" for name in kwargs]
        roots = {"self": function}  # the name under which a module's methods refer to it
        values: dict[Value, None] = {}
        for description, tree in zip(self._descriptions, [*args, *kwargs.values()], strict=True):
            leaves = trees.get_leaves(tree, strict=True)
            values.update({leaf: None for leaf in leaves if isinstance(leaf, Value)})
            if static_leaves := [leaf for leaf in leaves if _is_static(leaf)]:
                roots[description] = tree if static_leaves[0] is tree else tuple(static_leaves)
        self.snapshot = snapshot = Snapshot(roots)

        # A Value that the function can also reach by name or by id is guarded by identity.
        self._substitutable = {v for v in values if not (v in snapshot.values or snapshot.uses_ids)}
        leaves = [v for v in (*snapshot.values, *values) if v._op is None and v.requires_grad]
        self.proxies = {
            value: make_argument_proxy(value, leaves)
            if value._op and value in self._substitutable
            else value
            for value in values
        }
        self.variables: dict[Value, str] = {}  # each proxy's variable in the generated code
        self._inputs: dict[Node, str] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._variable_count = 0

    def call(self, function: Callable[..., Any], trace: Trace) -> Any:
        """Emit the arguments' guards, and return the result of `function` on their tracers."""
        self._trace, builder = trace, self._builder
        test = f"[*kwargs] == {[*self._kwargs]!r}" if self._kwargs else "not kwargs"
        failure = GuardFailure("which arguments are given", True)
        builder.add_guard(f"len(args) == {len(self._args)} and {test}", failure)
        arguments = [*self._args, *self._kwargs.values()]
        names = self._emit_unpacking(
            "*args, *kwargs.values()" if self._kwargs else "args", len(arguments)
        )
        failures = [GuardFailure(description, True) for description in self._descriptions]
        traced = [*map(self._trace_argument, arguments, names, failures, strict=True)]

        keywords = dict(zip(self._kwargs, traced[len(self._args) :], strict=True))
        flags = {value: value.requires_grad for value in self.variables}
        result = function(*traced[: len(self._args)], **keywords)
        if any(value.requires_grad != flag for value, flag in flags.items()):
            for value, flag in flags.items():
                value.requires_grad = flag
            raise make_compile_error(
                "the function sets .requires_grad of an argument. Do that outside it."
            )
        if not all(
            has_same_entries(container, get_container_base(container), before)
            for container, before in self._containers
        ):
            raise make_compile_error(
                "the function changes a list or dict that was passed in. Return it instead."
            )
        return result

    def get_used_inputs(self, results: list[Node]) -> dict[Node, str]:
        """Return the input nodes that the graph uses, and the variable that supplies each."""
        if not self._trace.packed_arguments:
            return self._inputs
        used = {*results, *(arg for node in self._trace.nodes for arg in node.args)}
        stored = [ref.content for ref in self._trace.state_refs.values()]
        used.update(content.node for content in stored if content is not None)
        return {node: name for node, name in self._inputs.items() if node in used}

    def emit_aliasing_guard(self, captured: list[Value]) -> None:
        """Emit a guard that Values that were distinct in the trace are distinct objects."""
        if names := [self.variables[self.proxies[value]] for value in self._substitutable]:
            others = self._builder.bind_object({*self.snapshot.values, *captured})
            test = f"len({{{join_with_commas(names)}}} - {others}) == {len(names)}"
            self._builder.add_guard(test, GuardFailure("which Values are passed", True))

    def _emit_unpacking(self, expression: str, count: int) -> list[str]:
        names = [f"a{self._variable_count + n}" for n in range(count)]
        self._variable_count += count
        if names:
            self._builder.add_lines(f"{join_with_commas(names)}= {expression}")
        return names

    def _trace_argument(self, argument: Any, name: str, failure: GuardFailure) -> Any:
        builder, cls = self._builder, type(argument)
        if cls is Tracer:
            raise make_compile_error(ESCAPED_TRACER_MESSAGE)
        builder.add_guard(f"type({name}) is {builder.bind_object(cls)}", failure)
        if (children := trees.get_children(argument, strict=True)) is not None:
            return self._trace_container(argument, children, name, failure)
        if isinstance(argument, Value):
            return self._trace_value(argument, name, failure)
        if _is_static(argument):
            self._emit_equality_guard(argument, name, failure)
            return argument
        if cls is float:
            return self._add_input(argument, name)
        if is_dataframe_type(cls) or argument.dtype == object:
            argument = as_operand(argument)
            builder.add_lines(f"{name} = {builder.bind_object(as_operand)}({name})")
        builder.add_guard(self._format_shape_and_dtype_test(argument, name), failure)
        array = self._add_input(argument, name)
        return DataFrameProxy(array, cls, failure.reason) if is_dataframe_type(cls) else array

    def _trace_container(
        self, argument: Any, children: list[Any], name: str, failure: GuardFailure
    ) -> Any:
        self._builder.add_guard(f"len({name}) == {len(argument)}", failure)
        is_dict = type(argument) in trees.DICT_TYPES
        if is_dict:
            for key, key_name in zip(
                argument, self._emit_unpacking(name, len(argument)), strict=True
            ):
                self._emit_equality_guard(key, key_name, failure)
        names = self._emit_unpacking(f"{name}.values()" if is_dict else name, len(argument))
        parts = [self._trace_argument(*pair, failure) for pair in zip(children, names, strict=True)]
        container = trees.replace_children(argument, parts)
        self._containers.append((container, list_entries(container, get_container_base(container))))
        if not is_dict and all(
            type(leaf) in (float, int) for leaf in trees.get_leaves(argument, strict=True)
        ):
            # One input for the whole list is much faster than one per element.
            get_packed = cache(partial(self._add_input, argument, name))
            self._trace.packed_arguments[id(container)] = get_packed
        return container

    def _trace_value(self, argument: Value, name: str, failure: GuardFailure) -> Value:
        proxy = self.proxies[argument]
        first = self.variables.setdefault(proxy, name)
        if first != name or argument not in self._substitutable:
            expected = first if first != name else self._builder.bind_object(argument)
            self._builder.add_guard(f"{name} is {expected}", failure)
        op_test = f"{name}._op is {'not ' if argument._op else ''}None"
        flag = f"{name}.requires_grad == {bool(argument.requires_grad)}"
        self._builder.add_guard(
            f"{self._format_shape_and_dtype_test(argument, name)} and {op_test} and {flag}", failure
        )
        return proxy

    def _format_shape_and_dtype_test(self, argument: Any, name: str) -> str:
        dtype = self._builder.bind_object(argument.dtype)  # `is` is nearly always true, and faster
        same_dtype = f"({name}.dtype is {dtype} or {name}.dtype == {dtype})"
        return f"{name}.shape == {argument.shape} and {same_dtype}"

    def _emit_equality_guard(self, argument: Any, name: str, failure: GuardFailure) -> None:
        expected, key = map(self._builder.bind_object, (argument, _get_static_key))
        self._builder.add_guard(
            f"{name} is {expected} or {key}({name}) == {key}({expected})", failure
        )

    def _add_input(self, argument: Any, name: str) -> Tracer:
        array = np.asarray(argument)
        node = self._trace.add_input(array.shape, array.dtype.newbyteorder("="))
        self._inputs[node] = name
        tracer = Tracer(
            node, self._trace, type(argument) is float, isinstance(argument, np.ndarray)
        )
        tracer.is_aliased = True
        return tracer


class Signature(NamedTuple):
    """A summary of a call's arguments. Unlike the guards, it need not distinguish all calls."""

    shapes: tuple[Shape, ...]
    static_keys: tuple[Any, ...]

    @property
    def input_size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def object_keys(self) -> list[Any]:
        """The keys of the static arguments that may hold Values, such as a model."""
        return [key for key in self.static_keys if type(key) is int or key[0] is MethodType]


def describe_signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    shapes, static_keys = [], []
    for leaf in trees.get_leaves((args, kwargs), strict=True):
        if _is_static(leaf) and not isinstance(leaf, Value):
            static_keys.append(_get_static_key(leaf))
        else:
            shapes.append(getattr(leaf, "shape", ()))
    return Signature(tuple(shapes), tuple(static_keys))


def _is_static(leaf: Any) -> bool:
    """Return whether `leaf` is a compile-time constant, and not data read at each call."""
    cls = type(leaf)
    if issubclass(cls, Value):  # a user-defined subclass may have attributes
        return get_class_origin(cls) is Origin.USER
    if cls in _ARRAY_TYPES or issubclass(cls, np.generic):
        return leaf.dtype.kind in "SUMmV"
    return not (cls is float or is_dataframe_type(cls))


def _get_static_key(leaf: Any) -> Any:
    """Return a key that is equal for static arguments that only `is` can distinguish."""
    cls = type(leaf)
    if cls in (int, str, bytes):
        return cls, leaf
    if cls in (float, complex, range) or issubclass(cls, np.generic):
        return cls, repr(leaf)
    if cls is slice:
        return cls, _get_static_key((leaf.start, leaf.stop, leaf.step))
    if cls is MethodType:
        return cls, id(leaf.__self__), id(leaf.__func__)
    return (cls, *map(_get_static_key, leaf)) if cls is tuple else id(leaf)
