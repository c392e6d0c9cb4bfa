"""The function under test as a map from one vector to another, and its recorded graph."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.arguments import Arguments, SupportsNamedParameters
from tinygrad_ml.checking.differences import EPSILON
from tinygrad_ml.checking.jacobian import Jacobian, estimate_rounding_error, sample_weights
from tinygrad_ml.checking.sandbox import RecordingSandbox, Sandbox
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.singularities import is_at_nondifferentiable_point
from tinygrad_ml.engine.transforms.gradients import build_gradient_graph, find_descendants
from tinygrad_ml.engine.value import Value, as_value, make_node

_MAX_ROW_COUNT = 32  # each row of the Jacobian costs a backward pass


class FlatLayout:
    """The offsets of several named arrays in their concatenation."""

    def __init__(self, names: Iterable[str], shapes: Iterable[Shape]) -> None:
        self.names, self.shapes = list(names), list(shapes)
        self._offsets = np.cumsum([0] + [np.prod(shape, dtype=int) for shape in self.shapes])

    def get_indices(self, array_index: int) -> ndarray:
        return np.arange(self._offsets[array_index], self._offsets[array_index + 1])

    def extract_array(self, vector: ndarray, array_index: int) -> ndarray:
        start, stop = self._offsets[array_index : array_index + 2]
        return vector[start:stop].reshape(self.shapes[array_index])

    def get_array_index(self, flat_index: int) -> int:
        return int(np.searchsorted(self._offsets, flat_index, side="right")) - 1

    def describe_element(self, flat_index: int) -> str:
        array_index = self.get_array_index(flat_index)
        index = format_index(flat_index - self._offsets[array_index], self.shapes[array_index])
        return self.names[array_index] + index


def format_index(flat_index: int, shape: Shape) -> str:
    return str([int(i) for i in np.unravel_index(flat_index, shape)]) if shape else ""


def flatten_arrays(arrays: Iterable[ndarray]) -> ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=FLOAT64)


class FlatFunction:
    """`f` if `order` is 1, its gradient if `order` is 2, and so on.

    Evaluation overwrites the leaves, so it must run inside a sandbox that restores them.
    """

    def __init__(self, f: Callable[..., Any], arguments: Arguments, order: int) -> None:
        self._f, self._call_args, self.order = f, arguments.call_args, order
        self.leaves = list(arguments.leaf_names)
        self.constants: list[tuple[Any, str]] = []  # see `Sandbox`
        self.result_shapes: list[list[Shape]] = []  # of each item, if `f` returned a tuple
        shapes = (leaf.shape for leaf in self.leaves)
        self.input_layout = FlatLayout(arguments.leaf_names.values(), shapes)

    def evaluate(self, x: ndarray) -> ndarray:
        return self.build_graph(x, Sandbox())._data

    def build_graph(self, x: ndarray, sandbox: Sandbox) -> Value:
        """Return one node that holds all outputs at `x`."""
        for index, leaf in enumerate(self.leaves):
            storage.write(
                leaf, "_data", storage.copy_as_float(self.input_layout.extract_array(x, index))
            )
        sandbox.constants = self.constants
        with sandbox.activate():
            result = self._f(*self._call_args)
            root = _concatenate_outputs(_collect_outputs(result))
            if isinstance(result, tuple) and not self.result_shapes:
                self.result_shapes = [[y.shape for y in _collect_outputs(item)] for item in result]
            for _ in range(self.order - 1):
                sandbox.begin_vjp_rules()
                weights = sample_weights(np.random.default_rng(2), root.size)
                cotangent = as_value(weights if root.size > 1 else np.ones(1))
                gradients = build_gradient_graph(topological_order(root), cotangent, self.leaves)
                root = _concatenate_outputs(gradients)
        return root


def _collect_outputs(result: Any) -> list[Value]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple) and result:
        return [output for item in result for output in _collect_outputs(item)]
    if result is None:
        raise TypeError("f returned None, but must return the Value whose gradient is checked")
    return [as_value(result)]


def _concatenate_outputs(outputs: list[Value]) -> Value:
    """Concatenate `outputs` with a private primitive, since the built-in ones are under test."""
    layout = FlatLayout((), (output.shape for output in outputs))
    rules = tuple(
        lambda grad, *_, index=index: layout.extract_array(grad, index)
        for index in range(len(outputs))
    )
    residuals = tuple(np.asarray(output._data) for output in outputs)
    op = Primitive("outputs", "", flatten_arrays, rules)
    return make_node(flatten_arrays(residuals), op, tuple(outputs), residuals)


class RecordedRun:
    """The graph of one evaluation of `function`, at `x`."""

    def __init__(self, function: FlatFunction, x: ndarray) -> None:
        self.function, self.sandbox = function, RecordingSandbox()
        self._root = function.build_graph(x, self.sandbox)
        self._order = topological_order(self._root)
        self.active_nodes = find_descendants(self._order, function.leaves)
        self.op_nodes = [v for v in self._order[:-1] if v._op and v in self.active_nodes]
        y = self._root._data
        self.jacobian = Jacobian(function.evaluate, self._compute_vjp, x, y, _MAX_ROW_COUNT)

    @cached_property
    def used_leaves(self) -> set[Value]:
        """The leaves that the outputs were computed from."""
        return set(self.function.leaves).intersection(self._order)

    @cached_property
    def output_layout(self) -> FlatLayout:
        if self.function.order > 1:
            return self.function.input_layout
        shapes = [np.shape(output) for output in self._root._saved]
        names = ["f"] if len(shapes) == 1 else [f"f[{index}]" for index in range(len(shapes))]
        return FlatLayout(names, shapes)

    @cached_property
    def cotangents(self) -> dict[Value, Any]:
        """The cotangent of each node for a random projection of the outputs."""
        weights = sample_weights(np.random.default_rng(3), self._root.size)
        weights *= np.isfinite(self._root._data)
        return backpropagate(self._order, weights, self.active_nodes)

    @cached_property
    def kink_nodes(self) -> list[Value]:
        """The operations that are evaluated at a nondifferentiable point."""
        return [value for value in self.op_nodes if is_at_nondifferentiable_point(value)]

    def get_source_line(self, value: Value) -> str:
        """Return the user's line that computed `value`."""
        if value not in self.sandbox.call_sites:
            return "a line that ran before f was called"
        line, op_name = self.sandbox.resolve_call_site(self.sandbox.call_sites[value])
        return line if op_name is None else f"{line} (in the derivative of {op_name})"

    def iterate_modules(self) -> Iterable[SupportsNamedParameters]:
        """Yield the modules that were called, outermost first."""
        for value in reversed(self._order):
            for scope in reversed(value._metadata.call_scopes if value._metadata else ()):
                if scope.module is not None:
                    yield scope.module

    def _compute_vjp(self, cotangent: ndarray) -> tuple[ndarray, float]:
        grads: dict[Value, Any] = backpropagate(self._order, cotangent, self.active_nodes)
        gradient = flatten_arrays(
            grads[leaf] if leaf in grads else np.zeros(leaf.shape) for leaf in self.function.leaves
        )
        # Rounding a node changes the result by the node's cotangent times the rounding error.
        nodes = [value for value in self.op_nodes if value in grads]
        scalar_effects = np.array([grads[v] * v._data for v in nodes if not v.shape], float)
        errors = [estimate_rounding_error(grads[v], v._data) for v in nodes if v.shape]
        errors.append(estimate_rounding_error(1.0, scalar_effects))
        return gradient, estimate_rounding_error(1 / EPSILON, np.array(errors))
