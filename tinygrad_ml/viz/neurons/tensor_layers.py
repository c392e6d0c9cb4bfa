"""Extracts the layers of an MLP that is written with matrix products."""

import math
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.entry_terms import Entry
from tinygrad_ml.viz.neurons.network import (
    DenseLayer,
    Network,
    WeightIndex,
    make_structure_error,
    validate_example,
)
from tinygrad_ml.viz.neurons.source_graph import Activation, SourceGraph

_VIEW_OPS = (p.transpose, p.reshape, p.cast, p.slice_)
_PRODUCT_OPS = (p.matmul, p.contract)


@dataclass(eq=False)
class _AffineMap:
    """One application of a layer's weight and bias."""

    input: Value
    weight: Value  # a leaf, or a view of one
    result: Value
    input_axis: int  # the feature axis of `input`
    weight_axis: int  # the axis of `weight` that is summed over
    unit_axis: int | None  # of `result`; None if the weight is a vector
    bias: Value | None = None

    @property
    def example_count(self) -> int:
        return self.input.size // self.input.shape[self.input_axis]

    def to_weight_matrix(self, array: Any) -> Any:
        return np.atleast_2d(np.moveaxis(array, self.weight_axis, -1))

    def to_unit_vector(self, array: Any) -> Any:
        return np.broadcast_to(np.ravel(array), self.result.size // self.example_count)

    def get_units(self, array: Any, example: int) -> Any:
        """Return one example's row of an array that is laid out like `result`."""
        array = np.reshape(array, self.result.shape)
        if self.unit_axis is not None:
            array = np.moveaxis(array, self.unit_axis, -1)
        return array.reshape(self.example_count, -1)[example]


def extract_tensor_network(
    graph: SourceGraph, example: int, selection: Entry | None
) -> tuple[Network, int] | None:
    """Return the network and its example count, or None if no matrix product has a weight."""
    products = [value for value in graph.trace.order if value._op in _PRODUCT_OPS and value.size]
    maps = {m.result: m for product in products if (m := _match_affine_map(graph, product))}
    if not maps:
        return None
    activations = {m: graph.trace_activation(m.input, maps) for m in maps.values()}
    hidden = {source for activation in activations.values() for source in activation.sources}
    # There are several chains if the network was applied to one example at a time.
    chains = [_trace_chain(graph, m, maps, activations) for z, m in maps.items() if z not in hidden]
    if len({tuple(_get_base(m.weight) for m in chain) for chain in chains}) > 1:
        raise make_structure_error("this graph has several branches with different weights")

    example_count = sum(chain[0].example_count for chain in chains)
    example = validate_example(example, example_count)
    for chain in chains:
        if example < chain[0].example_count:
            break
        example -= chain[0].example_count
    outputs = [activations[m] for m in chain[1:]]
    outputs.append(graph.trace_output_activation(chain[-1].result))
    layers = [_make_layer(graph, m, a, example) for m, a in zip(chain, outputs, strict=True)]
    inputs = np.moveaxis(graph.trace.get_data(chain[0].input), chain[0].input_axis, -1)
    network = Network(layers, inputs.reshape(chain[0].example_count, -1)[example])
    if selection is not None:
        network.selection = _locate_entry(chain, selection)
    return network, example_count


def _match_affine_map(graph: SourceGraph, product: Value) -> _AffineMap | None:
    operands = graph.trace.operands[product]
    if operands[0] is None or operands[1] is None:
        return None
    if _get_base(operands[0]) is _get_base(operands[1]):
        return None  # a penalty such as w @ w
    candidates = [_match_operands(graph, product, position) for position in (1, 0)]
    matches = [match for match in candidates if match is not None]
    for match in matches:
        _attach_bias(graph, match)

    def rank_match(match: _AffineMap) -> tuple[bool, ...]:
        """Where both operands are trainable leaves, decide which is the weight."""
        weight = _get_base(match.weight)
        return (
            weight in graph.calls.parameter_names,
            (weight.label or "").startswith(("w", "W")),
            match.bias is not None and match.bias.size > 1,
            match.unit_axis is not None and _feeds_product_along(graph, match),
            match.weight.ndim > match.input.ndim and match.bias is None,
        )

    return max(matches, key=rank_match, default=None)


def _match_operands(graph: SourceGraph, product: Value, position: int) -> _AffineMap | None:
    """Interpret `product` with its operand at `position` as the weight."""
    operands = graph.trace.inputs[product]
    weight, x = operands[position], operands[1 - position]
    if weight.ndim not in (1, 2) or not graph.is_parameter(_get_base(weight)) or not weight.size:
        return None
    *operand_axes, result_axes = _get_subscripts(product)
    weight_axes, input_axes = operand_axes[position], operand_axes[1 - position]
    summed = [axis for axis in weight_axes if axis not in result_axes]
    if len(summed) != 1 or set(weight_axes) & set(input_axes) != set(summed):
        return None
    unit = weight_axes.replace(summed[0], "")
    if result_axes.replace(unit, "") != input_axes.replace(summed[0], ""):
        return None
    axes = input_axes.index(summed[0]), weight_axes.index(summed[0])
    match = _AffineMap(x, weight, product, *axes, result_axes.index(unit) if unit else None)
    # Look through the transposes of (weight @ x.T).T.
    if _is_matrix_transpose(x):
        match.input, match.input_axis = graph.trace.inputs[x][0], 1 - match.input_axis
    consumers = graph.consumers[product]
    if match.unit_axis is not None and len(consumers) == 1 and _is_matrix_transpose(consumers[0]):
        match.result, match.unit_axis = consumers[0], 1 - match.unit_axis
    return match


def _is_matrix_transpose(value: Value) -> bool:
    return value._op is p.transpose and value._saved[1] == (1, 0)


def _get_subscripts(product: Value) -> tuple[str, ...]:
    """Return the einsum subscripts of the two operands and the result."""
    if product._op is p.contract:
        return product._saved[2:]
    batch = ascii_uppercase[: product.ndim - 2]
    left, right = (batch[len(batch) + 2 - saved.ndim :] for saved in product._saved)
    return f"{left}ij", f"{right}jk", f"{batch}ik"


def _attach_bias(graph: SourceGraph, match: _AffineMap) -> None:
    product, consumers = match.result, graph.consumers[match.result]
    if len(consumers) != 1 or consumers[0]._op is not p.add or consumers[0].size != product.size:
        return
    bias = next((x for x in graph.trace.inputs[consumers[0]] if x is not product), None)
    if bias is None or _get_base(bias)._op is not None or consumers[0].ndim != product.ndim:
        return
    shape = (1,) * (product.ndim - bias.ndim) + bias.shape
    if all(length == 1 or axis == match.unit_axis for axis, length in enumerate(shape)):
        match.bias, match.result = bias, consumers[0]


def _feeds_product_along(graph: SourceGraph, match: _AffineMap) -> bool:
    """Return whether the next matrix product sums over the unit axis of `match`."""
    value = match.result
    while consumers := graph.consumers[value]:
        if consumers[0]._op in _PRODUCT_OPS and value.ndim == match.result.ndim:
            subscripts = _get_subscripts(consumers[0])
            axes = subscripts[graph.trace.operands[consumers[0]][0] is not value]
            return axes[match.unit_axis or 0] not in subscripts[2]
        value = consumers[0]
    return False


def _trace_chain(
    graph: SourceGraph,
    last: _AffineMap,
    maps: dict[Value, _AffineMap],
    activations: dict[_AffineMap, Activation],
) -> list[_AffineMap]:
    chain = [last]
    while (activation := activations[chain[-1]]).sources:
        if len(activation.sources) > 1:
            raise make_structure_error("a layer has a skip or a recurrent connection")
        previous = maps[activation.sources[0]]
        _validate_activation(previous, activation, chain[-1])
        if _has_bypass(graph, activations[previous], activation):
            raise make_structure_error("a layer has a skip connection")
        chain.append(previous)
    for value in activation.nodes:
        if value._op in _PRODUCT_OPS or value in graph.calls.parameter_names:
            raise make_structure_error("another type of layer comes before the first of them")
    return chain[::-1]


def _validate_activation(layer: _AffineMap, activation: Activation, next_layer: _AffineMap) -> None:
    for value in activation.nodes:
        is_permuted = value._op is p.transpose and list(value._saved[1]) != sorted(value._saved[1])
        if is_permuted or value._op in (*_PRODUCT_OPS, p.slice_, p.gather, p.join):
            raise make_structure_error(f"the operation {value.op} comes between two layers")
    z, a = layer.result, activation.result
    strides = (
        math.prod(z.shape[(layer.unit_axis or 0) + 1 :]),
        math.prod(a.shape[next_layer.input_axis + 1 :]),
    )
    is_aligned = z.size == layer.example_count or strides[0] == strides[1]
    if not (is_aligned and z.size == a.size and layer.example_count == next_layer.example_count):
        raise make_structure_error(f"an output of shape {z.shape} is rearranged for the next layer")


def _has_bypass(graph: SourceGraph, before: Activation, after: Activation) -> bool:
    """Return whether a layer's output `after` also reads its input `before` directly."""
    x, input_nodes = before.result, set(before.nodes)
    for value in after.nodes:
        if value.size == x.size and value._op is None and value not in graph.calls.parameter_names:
            # Each use of a plain array is a separate node, so compare the data.
            is_copy = not x.requires_grad and np.array_equal(value._data, x._data)
            if is_copy or value in input_nodes:
                return True
    return False


def _make_layer(
    graph: SourceGraph, affine: _AffineMap, activation: Activation, example: int
) -> DenseLayer:
    trace = graph.trace

    def get_units(array: Any) -> Any:
        return None if array is None else affine.get_units(array, example)

    layer = DenseLayer(
        affine.to_weight_matrix(trace.get_data(affine.weight)),
        activation=graph.get_activation_name(activation),
        pre_activations=get_units(affine.result._data),
        activations=get_units(activation.result._data),
        deltas=get_units(trace.get_grad(affine.result)),
        slopes=get_units(graph.compute_slopes(activation)),
    )
    if (grad := graph.get_grad(_get_base(affine.weight))) is not None:
        layer.weight_grad = affine.to_weight_matrix(_apply_views(affine.weight, grad))
    if affine.bias is not None:
        layer.bias = affine.to_unit_vector(trace.get_data(affine.bias))
        if (grad := graph.get_grad(_get_base(affine.bias))) is not None:
            layer.bias_grad = affine.to_unit_vector(_apply_views(affine.bias, grad))
    return layer


def _locate_entry(chain: list[_AffineMap], entry: Entry) -> WeightIndex | None:
    one_hot = np.zeros(entry.value.shape)
    one_hot[entry.indices] = 1
    for layer, affine in enumerate(chain):
        if _get_base(affine.weight) is entry.value:
            matrix = affine.to_weight_matrix(_apply_views(affine.weight, one_hot))
            for unit, input in np.argwhere(matrix).tolist():
                return WeightIndex(layer, unit, input)
        if affine.bias is not None and _get_base(affine.bias) is entry.value:
            for unit in np.flatnonzero(_apply_views(affine.bias, one_hot)).tolist():
                return WeightIndex(layer, unit, None)
    return None


def _list_views(value: Any) -> list[Any]:
    """Return `value`, the Value that it is a view of, and so on."""
    views = [value]
    while views[-1]._op in _VIEW_OPS:
        views.append(views[-1]._inputs[0])
    return views


def _get_base(value: Value) -> Value:
    return _list_views(value)[-1]


def _apply_views(value: Value, array: Any) -> Any:
    """Rearrange `array`, which is laid out like the base of `value`, as `value` is."""
    for view in reversed(_list_views(value)[:-1]):
        array = view._op.forward(np.asarray(array), *view._saved[1:])
    return array
