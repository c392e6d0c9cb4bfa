"""Evaluates a `NestedTrace` in the enclosing program, through a caller's interpreter.

An operation on the traced function's tape is applied to Values, so the enclosing program can
differentiate it. Every other node is applied to raw data, and passes no gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.tape.metadata import get_metadata, mark_call_scope
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Node
from tinygrad_ml.engine.tracing.nested import BodyTrace, NestedTrace
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.gradients import make_alias, restore_operand
from tinygrad_ml.engine.transforms.loop_tape import LOOP_OUTPUT, LoopCall
from tinygrad_ml.engine.value import Value, as_value

# A node stands for raw data, and a Value of the trace for its differentiable counterpart.
type Variable = Node | Value


class Binding(NamedTuple):
    """The array, Value or tracer that a variable has in the enclosing program."""

    content: Any
    is_batched: bool = False  # it has a leading axis of examples, which the variable lacks


# Applies a primitive to operands and static parameters. The last argument is the traced result.
# For a `traced_loop.Loop`, the one parameter is a list of output indices, and the content of the
# result maps them to their bindings.
type Interpreter = Callable[[Any, list[Binding], tuple[Any, ...], Variable], Binding]


class Replay:
    """The steps that compute `outputs`, without unused ones. It can be run any number of times.

    Args:
        trace: A finished trace.
        parameters: The Values that `run` binds to other Values, which receive their gradients.
        outputs: Nodes and Values of the trace.
        written_values: The Values whose data the function assigns.
    """

    def __init__(
        self,
        trace: NestedTrace,
        parameters: Iterable[Value],
        outputs: Sequence[Variable],
        written_values: Collection[Value] = (),
    ) -> None:
        self._trace = trace
        self._differentiable = set(parameters)
        self._replayed = self._differentiable.difference(written_values)
        tape = self._collect_tape([y for y in outputs if isinstance(y, Value)])
        self._replayed.update(tape)
        self._outputs = [
            y._data.node if isinstance(y, Value) and y not in self._differentiable else y
            for y in outputs
        ]
        self._producers: dict[Node, Value] = {}  # nodes whose data a step on the tape computes
        self._steps = self._prune(self._schedule(tape))
        self._loop_outputs: dict[Node, list[int]] = defaultdict(list)  # the indices that are used
        for node in dict.fromkeys(_get_node(step) for step, _ in self._steps):
            if node.op == "loop_output":
                self._loop_outputs[node.args[0]] += node.static_params

    def _collect_tape(self, outputs: list[Value]) -> list[Value]:
        """List the operations between the enclosing program's Values and `outputs`, in order."""
        tape, visited = [], {None, *self._differentiable}
        stack: list[Any] = [(None, iter(outputs))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in visited:
                    visited.add(operand)
                    if self._trace.is_local(operand):
                        stack.append((operand, iter(operand._inputs)))
                        break
                    if operand.requires_grad:
                        self._differentiable.add(operand)
            else:
                value = stack.pop()[0]
                if value is not None and not self._differentiable.isdisjoint(value._inputs):
                    self._differentiable.add(value)
                    tape.append(value)
        return tape

    def _schedule(self, tape: list[Value]) -> list[Variable]:
        """Merge `tape` into the nodes, keeping their order: a check precedes what it protects."""
        times: dict[Any, float] = {node: index for index, node in enumerate(self._trace.nodes)}
        for value in tape:
            node = value._data.node
            ready_time = max([times.get(x, -1) for x in self._list_operands(value)], default=-1)
            if node.args and ready_time < times[node] and node not in self._producers:
                self._producers[node] = value
                times[value] = times[node] - 0.5
            else:
                times[value] = max(ready_time, times[node])
        return sorted(times, key=times.__getitem__)

    def _list_operands(self, step: Variable) -> list[Variable]:
        if isinstance(step, Node):
            return [self._producers[step]] if step in self._producers else [*step.args]
        operands: list[Variable] = []
        for operand, saved in zip(step._inputs, step._saved, strict=False):
            if operand is not None and operand in self._replayed:
                operands.append(operand)
            elif self._is_local_tracer(saved):
                operands.append(saved.node)
        return operands

    def _is_local_tracer(self, data: Any) -> bool:
        return type(data) is Tracer and data.recorder is self._trace

    def _prune(self, steps: list[Variable]) -> list[tuple[Variable, set[Variable]]]:
        """Return the required steps, each with the variables that no later step uses."""
        live, required = set(self._outputs), []
        for step in reversed(steps):
            if step in live or (isinstance(step, Node) and step.op in FALLIBLE_OPS):
                last_uses = set(self._list_operands(step)) - live
                live |= last_uses
                required.append((step, last_uses))
        return required[::-1]

    @np.errstate(all="ignore")
    def run(self, inputs: Mapping[Variable, Binding], interpret: Interpreter) -> list[Binding]:
        """Return the binding of each output, given those of the input nodes and parameters."""
        bindings = dict(inputs)
        replayed = {x: inputs[x].content for x in inputs if isinstance(x, Value)}
        for step, last_uses in self._steps:
            if not isinstance(step, Node):
                bindings[step] = self._evaluate_value(step, bindings, replayed, interpret)
                replayed[step] = bindings[step].content
                self._copy_metadata(step, replayed)
            elif step not in bindings:
                bindings[step] = self._evaluate_node(step, bindings, interpret)
            for variable in last_uses:
                del bindings[variable]
        return [bindings[output] for output in self._outputs]

    def _evaluate_node(
        self, node: Node, bindings: dict[Variable, Binding], interpret: Interpreter
    ) -> Binding:
        params = node.static_params
        if node.op == "loop":
            if node in self._producers:
                return bindings[self._producers[node]]
            operands = [bindings[arg] for arg in node.args]
            return interpret(self._trace.loops[node], operands, (self._loop_outputs[node],), node)
        if node in self._producers:
            return _detach(bindings[self._producers[node]])
        if node.op == "loop_output":
            return _detach(bindings[node.args[0]].content[params[0]])
        if not node.args:
            return Binding(
                defer(params[0] if node.op == "constant" else self._trace.captures[node])
            )
        if node.op == "callback":
            op, params = params[0], params[1:]
        else:
            op = primitives.REGISTRY[node.op]
        if op is primitives.cast:
            params = (node.dtype,)
        result, is_batched = interpret(op, [bindings[arg] for arg in node.args], params, node)
        return Binding(as_operand(result), is_batched)

    def _evaluate_value(
        self,
        value: Value,
        bindings: dict[Variable, Binding],
        replayed: dict[Value, Value],
        interpret: Interpreter,
    ) -> Binding:
        if value._op is LOOP_OUTPUT:
            joint: Any = value._inputs[0]
            output, is_batched = bindings[joint].content[value._saved[1]]
            return Binding(as_value(output), is_batched)
        operands = []
        for operand, saved in zip(value._inputs, value._saved, strict=False):
            if operand is not None and operand in self._replayed:
                content, is_batched = bindings[operand]
                if content.dtype != saved.dtype:
                    content = primitives.cast(content, saved.dtype)
            else:
                is_local = self._is_local_tracer(saved)
                content, is_batched = bindings[saved.node] if is_local else Binding(saved)
                if operand is not None and operand in replayed:
                    content = make_alias(replayed[operand], content)
                elif operand is not None and operand in self._differentiable:
                    content = restore_operand(operand, content)
            operands.append(Binding(content, is_batched))
        if isinstance(value._op, LoopCall):
            indices = self._loop_outputs[value._data.node]
            return interpret(value._op.loop, operands, (indices,), value)
        return interpret(value._op, operands, value._saved[len(operands) :], value)

    def _copy_metadata(self, value: Value, replayed: dict[Value, Value]) -> None:
        """Copy what drawings and error checks use from `value` to its counterpart."""
        if (source := value._metadata) is None:
            return
        target = get_metadata(replayed[value])
        target.label, target.is_gradient = source.label, source.is_gradient
        for scope in source.call_scopes:
            inputs = [replayed.get(x, x) for x in scope.inputs if isinstance(x, Value)]
            outer_inputs = [x for x in inputs if not self._trace.is_local(x)]
            mark_call_scope(replayed[value], scope.name, outer_inputs, scope.module)


def defer(data: Any) -> Any:
    """In a loop's body, return a tracer: an operation on an array would run even if it does not."""
    trace = mode.trace
    return Tracer(trace.to_node(data), trace) if isinstance(trace, BodyTrace) else data


def _get_node(variable: Variable) -> Node:
    return variable if isinstance(variable, Node) else variable._data.node


def _detach(binding: Binding) -> Binding:
    return Binding(as_operand(get_data(binding.content)), binding.is_batched)
