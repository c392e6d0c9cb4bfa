"""One forward and backward pass of a model, with each node attributed to a layer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.call_recording import record_module_calls
from tinygrad_ml.nn.module import Module
from tinygrad_ml.training.steps import Loss, make_batch_loss
from tinygrad_ml.training.structures import call_model

VIEW_OPS = frozenset({"reshape", "transpose", "broadcast", "cast", "slice"})
PRODUCT_OPS = frozenset({"contract", "matmul"})
# A model has learned if its loss is below this fraction of a constant prediction's.
_MAX_LEARNED_LOSS_RATIO = 0.7


@dataclass
class Problem:
    """A model, its loss, and a sample of the data. `x` and `y` are trees of arrays."""

    model: Module
    loss: Loss
    x: Any
    y: Any

    @property
    def row_count(self) -> int:
        return len(get_leaves(self.x)[0])

    def select_rows(self, row_indices: ndarray) -> Problem:
        x, y = map_leaves(lambda array: array[row_indices], (self.x, self.y))
        return replace(self, x=x, y=y)

    def compute_loss(self, prediction: Any) -> Value:
        y = map_leaves(np.copy, self.y)
        return make_batch_loss(self.loss, is_weighted=False)(prediction, y)

    @cached_property
    def parameter_names(self) -> dict[Value, str]:
        """The name of each trainable parameter."""
        return {value: name for name, value in self.model.named_parameters() if value.requires_grad}

    @cached_property
    def module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in self.model.named_modules()}

    def get_owner_name(self, member_name: str) -> str:
        """Return the name of the innermost module that holds the Value called `member_name`."""
        names = (name for name in self.module_names.values() if member_name.startswith(f"{name}."))
        return max(names, key=len, default="")


class Probe:
    """The graph and the cotangents of `problem`, at the model's current weights."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        with record_module_calls() as self.calls:
            self._prediction = call_model(problem.model, map_leaves(np.copy, problem.x))
        self.loss_node = problem.compute_loss(self._prediction)
        self.loss = float(np.sum(self.loss_node._data))
        self.order = topological_order(self.loss_node)
        active_nodes = {node for node in self.order if node.requires_grad}
        output_cotangent = np.ones(self.loss_node.shape, self.loss_node.dtype)
        self.cotangents: dict[Value, Any] = backpropagate(
            self.order, output_cotangent, active_nodes
        )
        outputs = [y for y in get_leaves(self._prediction) if isinstance(y, Value)]
        self.outputs = [y for y in outputs if y in self.cotangents] or [self.loss_node]
        ancestors = {node for output in self.outputs for node in topological_order(output)}
        self.model_nodes = [node for node in self.order if node in ancestors]

    @cached_property
    def baseline_loss(self) -> float:
        """The loss of predicting the mean output for every row."""

        def average_rows(output: Any) -> Any:
            if not isinstance(output, Value) or output.shape[:1] != (self.problem.row_count,):
                return output
            data = get_data(output)
            return as_value(np.broadcast_to(np.mean(data, axis=0), output.shape).copy())

        prediction = map_leaves(average_rows, self._prediction)
        return float(np.sum(self.problem.compute_loss(prediction)._data))

    @property
    def has_learned(self) -> bool:
        """Whether the loss is well below that of a constant prediction."""
        margin = (1 - _MAX_LEARNED_LOSS_RATIO) * abs(self.baseline_loss)
        return self.loss < self.baseline_loss - margin

    @cached_property
    def weight_uses(self) -> dict[Value, Value]:
        """The trainable weight that each matrix product, convolution or lookup applies."""
        weights = {parameter: parameter for parameter in self.problem.parameter_names}
        uses = {}
        for node in self.model_nodes:
            operands = [weights[operand] for operand in node._inputs if operand in weights]
            if not operands:
                continue
            if node.op in VIEW_OPS:
                weights[node] = operands[0]
            elif node.op in PRODUCT_OPS or node.op == "gather":
                uses[node] = operands[0]
        return uses

    @cached_property
    def upstream_weights(self) -> dict[Value, Value]:
        """For each node that depends on a node of `weight_uses`, the weight applied last."""
        indices = {node: index for index, node in enumerate(self.model_nodes)}
        last_uses: dict[Value, Value] = {}
        for node in self.model_nodes:
            if node in self.weight_uses:
                last_uses[node] = node
            elif uses := [last_uses[operand] for operand in node._inputs if operand in last_uses]:
                last_uses[node] = max(uses, key=indices.__getitem__)
        return {node: self.weight_uses[use] for node, use in last_uses.items()}

    @cached_property
    def first_uses(self) -> list[Value]:
        """The nodes of `weight_uses` that depend on no other."""
        upstream_nodes: set[Value | None] = set(self.upstream_weights)
        return [node for node in self.weight_uses if upstream_nodes.isdisjoint(node._inputs)]

    @cached_property
    def consumers(self) -> dict[Value, list[Value]]:
        consumers: dict[Value, list[Value]] = {node: [] for node in self.order}
        for node in self.order:
            for operand in node._inputs:
                if operand is not None:
                    consumers[operand].append(node)
        return consumers

    @cached_property
    def layer_names(self) -> dict[Value, str]:
        """The name of the innermost module whose call computed each node of the model."""
        names: dict[Value, str] = {}
        for call in self.calls:
            if (name := self.problem.module_names.get(id(call.module))) is None:
                continue
            inputs = {x for x in get_leaves(call.inputs) if isinstance(x, Value)}
            for output in set(call.outputs) - inputs:
                for node in topological_order(output, inputs):
                    names.setdefault(node, name)
        return names

    def get_weight_layer(self, weight: Value) -> str:
        return self.problem.get_owner_name(self.problem.parameter_names[weight])


def compute_norm(arrays: Iterable[Any]) -> float:
    """Return the Euclidean norm of all elements, in float64."""
    return float(np.sqrt(sum(np.sum(np.square(array, dtype=np.float64)) for array in arrays)))


def compute_rms(arrays: Iterable[Any]) -> float:
    arrays = list(arrays)
    return compute_norm(arrays) / max(sum(map(np.size, arrays)), 1) ** 0.5
