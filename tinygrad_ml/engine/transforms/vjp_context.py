"""One recorded call of a function, from which the transforms compute its derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape import float_conversions, storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.evaluation import convert_operand
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.transforms.gradients import (
    build_gradient_graph,
    create_variable,
    find_descendants,
)
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves, replace_leaves
from tinygrad_ml.engine.value import Value, as_value


class VJPContext:
    """Runs `function(inputs)` on new variables, which avoids perturbation confusion when nested.

    Results are detached unless they may be differentiated later: because they depend on a variable
    of an enclosing transform, or on a Value that requires a gradient.
    """

    def __init__(self, function: Callable[[Any], Any], inputs: Any, has_aux: bool = False) -> None:
        primals = get_leaves(inputs)
        self._enclosing_variables = mode.variables or frozenset()
        self.returns_values = any(isinstance(x, Value) for x in primals)
        self.variables = [create_variable(x) for x in primals]
        self.inputs = replace_leaves(inputs, self.variables)

        self._aux: Any
        with override_mode(
            recording=True, variables=self._enclosing_variables.union(self.variables)
        ):
            # `function` receives new containers, which it may mutate.
            result = function(replace_leaves(inputs, self.variables))
            result, self._aux = _split_aux(result) if has_aux else (result, None)
            self.outputs = map_leaves(as_value, result)
            self.root = as_value(concatenate_leaves(get_leaves(self.outputs)))
        float_conversions.check_variables(self.variables)
        self.order = topological_order(self.root, self.variables)
        self.active_nodes = find_descendants(self.order, self.variables)
        self._keeps_graph = self._needs_graph(self.order)

    def _needs_graph(self, order: list[Value]) -> bool:
        return mode.recording and (
            any(variable._inputs[0] is not None for variable in self.variables)
            or any(
                v in self._enclosing_variables or (v._op is None and v.requires_grad) for v in order
            )
        )

    def get_result(self) -> Any:
        return map_leaves(lambda y: self.convert_result(y, self._keeps_graph), self.outputs)

    def get_aux(self) -> Any:
        def convert_leaf(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            return self.convert_result(x, self._needs_graph(topological_order(x, self.variables)))

        return map_leaves(convert_leaf, self._aux)

    def compute_vjp(self, cotangent: Array) -> list[Any]:
        """Return the cotangent of each variable, given the `cotangent` of `root`."""
        dtype = self.root.dtype
        if mode.recording and (self._keeps_graph or getattr(cotangent, "requires_grad", False)):
            grads = build_gradient_graph(self.order, as_value(cotangent, dtype), self.variables)
            for grad in grads:
                get_metadata(grad).is_gradient = True
            return grads
        cotangent = convert_operand(cotangent, dtype, True)
        cotangents = backpropagate(self.order, cotangent, self.active_nodes)
        arrays = [
            cotangents[x] if x in cotangents else np.zeros(x.shape, x.dtype) for x in self.variables
        ]
        return [self.convert_result(array, keeps_graph=False) for array in arrays]

    def convert_result(self, x: Array, keeps_graph: bool) -> Array | float:
        if keeps_graph:
            return x
        data = get_data(x)
        if self.returns_values:
            return as_value(data)
        if mode.trace is not None:
            return mode.trace.to_tracer(data)
        result = storage.to_storage_format(np.array(data))
        return result if type(result) is float or result.ndim else result[()]


def _split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"with has_aux=True, f must return a pair (result, aux), not {result!r:.60}"
        )
    return result[0], result[1]


def concatenate_leaves(leaves: list[Any]) -> Array:
    """Return several arrays as one vector, and a single array unchanged."""
    if not leaves:
        raise TypeError("f returned nothing to differentiate: is a `return` missing?")
    return leaves[0] if len(leaves) == 1 else ops.concatenate(leaves, axis=None)
