"""The tree of module calls and composed operations that encloses each node."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.backward_trace import BackwardTrace


@dataclass(eq=False)
class CallNode:
    """One call. Only `result` is used outside it, so it can be collapsed into one box."""

    name: str
    module: Any  # None for a composed operation
    result: Value
    arguments: tuple[Value, ...]  # as they were passed
    inputs: dict[Value, None]  # ordered set of the arguments and captured Values
    parent: CallNode | None
    height: int = 0  # module levels in its subtree: 1 for a leaf module


def iter_enclosing_calls(call: CallNode | None) -> Iterator[CallNode]:
    """Yield `call`, then its ancestors from the innermost to the outermost."""
    while call is not None:
        yield call
        call = call.parent


class CallTree:
    """The calls in a graph, and the qualified names of their modules and parameters."""

    def __init__(self, trace: BackwardTrace) -> None:
        # The innermost call. An output is in none, so that it keeps a box of its own.
        self.enclosing_call: dict[Value, CallNode | None] = dict.fromkeys(trace.outputs)
        self.calls: list[CallNode] = []
        self.parameter_names: dict[Value, str] = {}
        self._paths: dict[int, str] = {}  # by the id of a module
        for value in reversed(trace.order):  # a node's scope depends on all its consumers
            call = self.enclosing_call[value] = self._enter_calls(
                value, self.enclosing_call.get(value)
            )
            for operand in trace.inputs[value]:
                scope = self._find_operand_scope(operand, call)
                self.enclosing_call[operand] = _find_common_ancestor(
                    scope, self.enclosing_call.get(operand, scope)
                )

    def get_path(self, call: CallNode) -> str:
        """Return the module's qualified name within the outermost module, such as `encoder.0`."""
        return self._paths.get(id(call.module), "")

    def get_title(self, call: CallNode) -> str:
        return f"{self.get_path(call)}: {call.name}".removeprefix(": ")

    def _enter_calls(self, value: Value, call: CallNode | None) -> CallNode | None:
        """Create the calls that returned `value`, and return the innermost."""
        for name, inputs, module in reversed(
            value._metadata.call_scopes if value._metadata else ()
        ):
            if name == "matmul" and module is None:
                continue  # one contraction, which prints as a @ b
            if module is not None:
                self._register_module_names(module)
                # A stateful module's previous call is a sibling, not a child.
                call = next(
                    (c.parent for c in iter_enclosing_calls(call) if c.module is module), call
                )
            call = CallNode(name, module, value, inputs, dict.fromkeys(inputs), call)
            self.calls.append(call)
            if module is not None:
                modules = (
                    outer for outer in iter_enclosing_calls(call) if outer.module is not None
                )
                for height, outer in enumerate(modules, 1):
                    outer.height = max(outer.height, height)
        return call

    def _find_operand_scope(
        self, operand: Value, consumer_call: CallNode | None
    ) -> CallNode | None:
        """Return the call that would enclose `operand` if only `consumer_call` used it."""
        scope = consumer_call
        for call in iter_enclosing_calls(consumer_call):
            if operand in call.inputs:
                scope = call.parent
        if operand._op is not None or scope is None:
            return scope
        if operand in self.parameter_names:
            return next(
                (call for call in iter_enclosing_calls(scope) if call.module is not None), None
            )
        is_internal_constant = scope.module is None and not (operand.requires_grad or operand.label)
        if is_internal_constant:
            return scope
        for call in iter_enclosing_calls(scope):
            call.inputs[operand] = None  # plain arrays and captured Values are inputs too
        return None

    def _register_module_names(self, module: Any) -> None:
        if id(module) in self._paths:
            return  # registered by an enclosing module
        for path, submodule in module.named_modules():
            self._paths.setdefault(id(submodule), path)
        for name, parameter in module.named_parameters():
            self.parameter_names.setdefault(parameter, name)


def _find_common_ancestor(a: CallNode | None, b: CallNode | None) -> CallNode | None:
    """Return the innermost call that encloses both `a` and `b`."""
    if a is b:
        return a
    ancestors_of_a = set(iter_enclosing_calls(a))
    return next((call for call in iter_enclosing_calls(b) if call in ancestors_of_a), None)
