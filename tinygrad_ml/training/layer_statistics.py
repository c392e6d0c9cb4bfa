"""Divides a model into layers, and computes each layer's statistics from one graph."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn import scalar
from tinygrad_ml.nn.activations import ACTIVATIONS_BY_NAME
from tinygrad_ml.nn.call_recording import ModuleCall
from tinygrad_ml.nn.module import Module
lazy from tinygrad_ml.viz.formatting import compute_rms

_ACTIVATION_NAMES = frozenset(ACTIVATIONS_BY_NAME).union(
    ["silu", "elu", "sin"], [cls.__name__ for cls in ACTIVATIONS_BY_NAME.values()]
)
_VIEW_OPS = (p.transpose, p.reshape, p.cast)


class Layer(NamedTuple):
    """A module that owns parameters, or one of several matrices that a module owns."""

    name: str
    label: str
    weights: list[Value]  # its matrices and kernels, or else all its parameters
    modules: list[Module]  # whose results are its output; empty for a single matrix


def find_layers(model: Module) -> list[Layer]:
    """Return the layers of `model`, in the order of its parameters."""
    modules = dict(model.named_modules())
    inner_names = {name for name, module in modules.items() if _is_scalar_layer(module)}
    parameters_by_owner: dict[str, dict[str, Value]] = {}
    for name, parameter in model.named_parameters():
        parts = name.split(".")
        owners = [x for n in range(len(parts)) if (x := ".".join(parts[:n])) in modules]
        owner = next((x for x in owners if x in inner_names), owners[-1])
        parameters_by_owner.setdefault(owner, {})[name] = parameter

    layers = []
    for owner, parameters in parameters_by_owner.items():
        module, class_name = modules[owner], type(modules[owner]).__name__
        matrices = {name: value for name, value in parameters.items() if value.ndim > 1}
        callees = module.modules()[1:] if isinstance(module, scalar.Layer) else [module]
        is_container = owner not in inner_names and any(
            x.parameters() for x in module.modules()[1:]
        )
        if len(matrices) > 1 or is_container:
            layers += [Layer(name, name, [x], []) for name, x in (matrices or parameters).items()]
        else:
            label = f"{owner} ({class_name})" if owner else class_name
            layers.append(Layer(owner, label, [*(matrices or parameters).values()], callees))
    return layers


def _is_scalar_layer(module: Module) -> bool:
    return isinstance(module, scalar.Layer | scalar.Neuron)


def compute_statistics(
    layers: list[Layer],
    calls: list[ModuleCall],
    prediction_nodes: list[Value],
    loss: Value,
    previous_data: Mapping[Value, Any] | None,
    frozen: set[Value],
) -> np.ndarray:
    """Return the activation RMS, gradient RMS and update ratio, in shape (3, len(layers)).

    `prediction_nodes` is the model's graph in topological order. `previous_data` has the weights
    before the last step.
    """
    order = topological_order(loss)
    gradients = backpropagate(order, np.ones(loss.shape, loss.dtype), set(order))
    graph = _GraphIndex(calls, prediction_nodes)
    statistics = np.full((3, len(layers)), math.nan)
    for index, layer in enumerate(layers):
        if outputs := graph.find_outputs(layer):
            statistics[0, index] = _compute_joint_rms(output._data for output in outputs)
        if not (weights := [weight for weight in layer.weights if weight not in frozen]):
            continue
        statistics[1, index] = _compute_joint_rms(
            gradients[weight] if weight in gradients else np.zeros(weight.shape)
            for weight in weights
        )
        if previous_data is not None and (size := _compute_joint_rms(w._data for w in weights)):
            update = _compute_joint_rms(w._data - previous_data[w] for w in weights)
            statistics[2, index] = update / size
    return statistics


def _compute_joint_rms(arrays: Iterable[Any]) -> float:
    return compute_rms(np.concatenate([np.ravel(array) for array in arrays]))


class _GraphIndex:
    """Finds the nodes that a layer returned, and the activation function applied to each."""

    def __init__(self, calls: list[ModuleCall], nodes: list[Value]) -> None:
        self._results: dict[int, list[Value]] = {}  # by the id of the module
        for call in calls:
            self._results.setdefault(id(call.module), []).extend(call.outputs)
        self._activated: dict[Value | None, Value] = {}
        self._first_consumer: dict[Value | None, Value] = {}
        for node in nodes:
            for operand in node._inputs:
                self._first_consumer.setdefault(operand, node)
            if node.op in _ACTIVATION_NAMES:
                self._activated[node._inputs[0]] = node
            for scope in node._metadata.call_scopes if node._metadata else ():
                if scope.name in _ACTIVATION_NAMES and scope.inputs:
                    self._activated[scope.inputs[0]] = node

    def find_outputs(self, layer: Layer) -> list[Value]:
        """Return the output of each call of `layer`, after its activation function."""
        results = [node for module in layer.modules for node in self._results.get(id(module), ())]
        results = results or self._find_affine_result(layer.weights[0])
        return [self._activated.get(result, result) for result in results]

    def _find_affine_result(self, weight: Value) -> list[Value]:
        """Return the first operation on `weight`, with the bias if one is added next."""
        node = self._first_consumer.get(weight)
        while node is not None and node._op in _VIEW_OPS:
            node = self._first_consumer.get(node)
        if node is None:
            return []
        total = self._first_consumer.get(node)
        if total is None or total._op is not p.add:
            return [node]
        has_bias = any(operand is not None and operand._op is None for operand in total._inputs)
        return [total if has_bias else node]
