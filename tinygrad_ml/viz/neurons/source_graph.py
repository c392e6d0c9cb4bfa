"""The queries on a traced graph that the scalar and the tensor extraction share."""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallNode, CallTree, iter_enclosing_calls

_OUTPUT_ACTIVATIONS = frozenset(
    ["tanh", "sigmoid", "relu", "leakyrelu", "gelu", "softplus", "softmax", "logsoftmax", "lambda"]
)


class Activation(NamedTuple):
    """The computation of a layer's output from the pre-activations that it depends on."""

    sources: list[Value]
    nodes: list[Value]  # in topological order, without `sources`
    result: Value


class SourceGraph:
    """`get_grad` gives the gradient to display for a weight."""

    def __init__(self, trace: BackwardTrace, get_grad: Callable[[Value], Any]) -> None:
        self.trace, self.calls, self.get_grad = trace, CallTree(trace), get_grad
        self.positions = {value: position for position, value in enumerate(trace.order)}
        self.evaluation_order: dict[Value, None] = {}  # operands from left to right
        for output in trace.outputs:
            self.evaluation_order |= dict.fromkeys(topological_order(output, self.evaluation_order))
        self.consumers: dict[Value, list[Value]] = defaultdict(list)
        for value in trace.order:
            for operand in trace.inputs[value]:
                self.consumers[operand].append(value)
        self.calls_by_input: dict[Value, list[CallNode]] = defaultdict(list)
        for call in self.calls.calls:
            if len(call.arguments) == 1:
                self.calls_by_input[call.arguments[0]].append(call)

    def is_parameter(self, value: Value | None) -> bool:
        """Return whether `value` is a leaf that could be a weight or a bias."""
        if value is None or value._op is not None:
            return False
        return value.requires_grad or value in self.calls.parameter_names

    def trace_activation(self, result: Value, pre_activations: Container[Value]) -> Activation:
        """Search the ancestors of `result`, and stop at each of `pre_activations`."""
        sources, nodes = [], []
        visited, stack = {result}, [result]
        while stack:
            value = stack.pop()
            if value in pre_activations:
                sources.append(value)
            elif value in self.positions:
                nodes.append(value)
                operands = set(self.trace.inputs[value]) - visited
                visited |= operands
                stack += operands
        return Activation(sources, sorted(nodes, key=self.positions.__getitem__), result)

    def trace_output_activation(self, z: Value) -> Activation:
        """Return the activation function that follows the last layer, as distinct from the loss."""
        candidates = [(call.name, call.result) for call in self.calls_by_input[z]]
        for consumer in self.consumers[z]:
            calls = iter_enclosing_calls(self.calls.enclosing_call[consumer])
            if all(call.module is not None for call in calls):
                candidates.append((str(consumer.op), consumer))
        for name, result in candidates:
            if name.lower().replace("_", "") in _OUTPUT_ACTIVATIONS and result.shape == z.shape:
                return self.trace_activation(result, {z})
        return Activation([z], [], z)

    def get_activation_name(self, activation: Activation) -> str:
        names: dict[str, None] = {}
        z_calls = set(iter_enclosing_calls(self.calls.enclosing_call[activation.sources[0]]))
        for value in activation.nodes:
            if value._op is not None and value.op not in ("cast", "reshape", "transpose"):
                calls = iter_enclosing_calls(self.calls.enclosing_call[value])
                own_calls = [
                    c for c in calls if c not in z_calls and c.height <= 1 and c.name != "Lambda"
                ]
                names[own_calls[-1].name if own_calls else str(value.op)] = None
        return ", ".join(names) if len(names) <= 3 else "f"

    def compute_slopes(self, activation: Activation) -> Any:
        """Return the elementwise derivative of `activation`, or None if it mixes units."""
        z, result = activation.sources[0], activation.result
        if not z.requires_grad or any(v._op and not v._op.elementwise for v in activation.nodes):
            return None
        ones = np.ones(result.shape, result.dtype)
        grads = backpropagate(activation.nodes or [z], ones, {z, *activation.nodes})
        return grads.get(z, 0 * ones)
