"""Traces one iteration of a loop into a closed function, which can be evaluated anywhere."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.nested import BodyTrace
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.gradients import CompositePrimitive
from tinygrad_ml.engine.transforms.loop_tape import make_joint_primitive
from tinygrad_ml.engine.transforms.replay import Binding, Interpreter, Replay, Variable, defer
from tinygrad_ml.engine.value import Value, as_value, make_node

# Takes the leaves of the carry and of one row, and returns those of the next carry and the output.
type Step = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


class InputType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    requires_grad: bool  # then the step receives a Value, and else a tracer


class Slot(NamedTuple):
    """An input or output of a body: its node, and its Value if that requires a gradient."""

    node: Node
    variable: Value | None = None


def is_differentiable(x: object) -> bool:
    return isinstance(x, Value) and x.requires_grad


class Body:
    """One traced call of `step`. What it captures or writes becomes further inputs and outputs.

    Args:
        step: The iteration.
        carry_types: The types of its first argument.
        row_types: The types of its second argument.
        sources: The Values that eager code may have computed those arguments from.

    Attributes:
        inputs: The carries, the rows and the constants. The data of `written_values` are the last
            carries.
        outputs: The carries, the outputs of `step`, the results of users' primitives, and the
            carry inputs. The gradient needs the last two groups.
        checked_indices: The indices of the results of users' primitives in `outputs`.
        written_values: The external Values whose data `step` assigns, such as the random stream.
        constants: The operand in the enclosing program of each constant input.
    """

    def __init__(
        self,
        step: Step,
        carry_types: Sequence[InputType],
        row_types: Sequence[InputType],
        sources: Sequence[Value] = (),
    ) -> None:
        self.trace = trace = BodyTrace()
        with trace.activate():
            carries, rows = (
                [self._add_input(each, sources) for each in types]
                for types in (carry_types, row_types)
            )
            results = step([*map(self._to_operand, carries)], [*map(self._to_operand, rows)])
            next_carries, ys = ([*map(self._to_slot, leaves)] for leaves in results)
        self.written_values = dict.fromkeys(value for value, _ in trace.list_writes())
        for value in self.written_values:
            ref = trace.state_refs[value, "_data"]
            assert ref.input_node is not None and ref.content is not None
            carries.append(Slot(ref.input_node))
            next_carries.append(Slot(ref.content.node))
        constants = self._list_constants()
        trace.state_refs.clear()  # a reference cycle

        checked = [Slot(node) for node in trace.nodes if _is_user_result(node)]
        self.carry_count, self.constants = len(carries), [*constants.values()]
        self.inputs = [*carries, *rows, *constants]
        self.outputs = [*next_carries, *ys, *checked, *carries]
        self.checked_indices = range(len(carries) + len(ys), len(self.outputs) - len(carries))
        self._replays: dict[tuple[int, ...], Replay] = {}

    def _add_input(self, input_type: InputType, sources: Sequence[Value]) -> Slot:
        trace = self.trace
        node = trace.add_input(input_type.shape, input_type.dtype)
        if not input_type.requires_grad:
            return Slot(node)
        op = make_joint_primitive(CompositePrimitive, "loop_input", len(sources))
        data, residuals = trace.to_tracer(Tracer(node, trace)), [x._data for x in sources]
        return Slot(node, make_node(data, op, tuple(sources), tuple(map(as_operand, residuals))))

    def _to_operand(self, slot: Slot) -> Any:
        return Tracer(slot.node, self.trace) if slot.variable is None else slot.variable

    def _to_slot(self, x: Any) -> Slot:
        if is_differentiable(x) and not self.trace.is_local(x):
            x = primitives.cast(x, x.dtype)
        return Slot(self.trace.to_node(get_data(x)), x if is_differentiable(x) else None)

    def _list_constants(self) -> dict[Slot, Any]:
        trace, constants = self.trace, dict[Slot, Any]()
        captures = dict(trace.captures)
        for (value, field), ref in trace.state_refs.items():
            if field != "_data" or (node := ref.input_node) is None:
                continue
            if value in self.written_values:  # its data is a carry, but its gradient is a sum
                del captures[node]
                node = trace.add_input(node.shape, node.dtype)
                captures[node] = np.zeros(node.shape, node.dtype)
            if value.requires_grad:
                del captures[node]
                constants[Slot(node, value)] = value
        return constants | {Slot(node): content for node, content in captures.items()}

    @property
    def variables(self) -> list[Value]:
        """The Values at which the body's tape starts."""
        return [slot.variable for slot in self.inputs if slot.variable is not None]

    def has_gradient(self, output_index: int) -> bool:
        slots = self.inputs if output_index < self.carry_count else self.outputs
        return slots[output_index].variable is not None

    def list_tape(self, output_indices: Iterable[int]) -> list[Value]:
        """Return the Values between `variables` and some outputs, and last a common root."""
        roots = tuple([self.outputs[index].variable for index in output_indices])
        return topological_order(make_node(0.0, None, roots), self.variables)

    def find_used_inputs(self, output_indices: Iterable[int]) -> set[int]:
        """Return the indices of the inputs that some outputs depend on differentiably."""
        operands = {x for value in self.list_tape(output_indices) for x in value._inputs} - {None}
        return {index for index, slot in enumerate(self.inputs) if slot.variable in operands}

    def evaluate(
        self, operands: Sequence[Binding], output_indices: Iterable[int], interpret: Interpreter
    ) -> list[Binding]:
        """Return some outputs in the current program, given an operand for each input."""
        key = tuple(output_indices)
        if key not in self._replays:
            slots = [self.outputs[index] for index in key]
            outputs = [node if variable is None else variable for node, variable in slots]
            self._replays[key] = Replay(self.trace, self.variables, outputs, self.written_values)
        inputs: dict[Variable, Binding] = {}
        for (node, variable), (content, is_batched) in zip(self.inputs, operands, strict=True):
            inputs[node] = Binding(defer(as_operand(get_data(content))), is_batched)
            if variable is not None:
                inputs[variable] = Binding(as_value(content), is_batched)
        return self._replays[key].run(inputs, interpret)


def trace_derived_body(step: Step, init: list[Any], xs: list[Any], has_gradient: bool) -> Body:
    """Trace a `step` that writes to no Value, and keeps the shapes and dtypes of its carries."""
    carry_types = [InputType(x.shape, x.dtype, has_gradient and x.dtype.kind == "f") for x in init]
    row_types = [InputType(x.shape[1:], x.dtype, has_gradient and is_differentiable(x)) for x in xs]
    return Body(step, carry_types, row_types)


def _is_user_result(node: Node) -> bool:
    """Return whether `node` is the result of a user's primitive, or a stack of such results."""
    if node.op == "loop_output":
        graph = node.args[0].static_params[0]
        return _is_user_result(graph.outputs[node.static_params[0]])
    return node.op == "callback" and node.calls_user_code
