"""Wraps a NumPy function and its hand-written gradient as one primitive, which can be checked."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.arguments import (
    Arguments,
    classify_input,
    convert_to_leaves,
    get_parameter_names,
)
from tinygrad_ml.checking.sandbox import Sandbox
from tinygrad_ml.engine.core.operands import FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves
from tinygrad_ml.engine.value import Value, make_node


class HandwrittenFunction:
    """Evaluates `f` at the current data of its leaves, with `gradient` as the VJP rules.

    Attributes:
        arguments: The leaves, one for each array of `inputs` that `gradient` covers.
        gradients: What `gradient` returns for each leaf at `inputs`, in any shape.
        input_shapes: The shapes of all arrays in `inputs`, by name.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        inputs: tuple[Any, ...],
        gradient: Callable[..., Any] | Literal[True],
    ) -> None:
        self._f, self._gradient = f, gradient
        self._names = get_parameter_names(f, len(inputs))
        self._inputs = [map_leaves(get_data, argument) for argument in inputs]
        categories = [classify_input(argument) for argument in self._inputs]
        category = "real" if "real" in categories else "integer"
        self._candidate_indices = [i for i, each in enumerate(categories) if each == category]
        if not self._candidate_indices:
            raise ValueError(
                "there is nothing to check: pass the point at which to check the gradient, as in "
                "gradcheck(f, x, gradient=g)"
            )
        leaf_names: dict[Value, str] = {}
        self._trees = {
            index: convert_to_leaves(self._inputs[index], self._names[index], leaf_names)
            for index, each in enumerate(categories)
            if each != "other"
        }
        self.input_shapes = {name: leaf.shape for leaf, name in leaf_names.items()}
        # A Python int or an integer array may be a size or labels, until it gets a gradient.
        self._float_indices = {
            i for i in self._candidate_indices if not isinstance(inputs[i], int | np.integer)
        }
        self.gradients = self._compute_gradients()
        self._float_indices |= {
            index
            for index, tree in self._trees.items()
            if any(leaf in self.gradients for leaf in _get_values(tree))
        }
        if not self.gradients:
            raise ValueError("there is nothing to check: the gradient is None for every input")
        skipped_names = [name for leaf, name in leaf_names.items() if leaf not in self.gradients]
        notes = [
            f"Not checked: {', '.join(skipped_names)}. To check an input, pass it as floats and "
            "return a gradient for it."
        ]
        checked_names = {leaf: name for leaf, name in leaf_names.items() if leaf in self.gradients}
        self.arguments = Arguments([], checked_names, notes if skipped_names else [], [])

    def __call__(self) -> Value:
        leaves = tuple(self.arguments.leaf_names)
        point = [leaf._data for leaf in leaves]
        gradients: dict[Value, ndarray] = {}

        def compute_vjp(leaf: Value, cotangent: Any) -> ndarray:
            if not gradients:
                for each, data in zip(leaves, point, strict=True):
                    each._data = data  # the enclosing sandbox restores it
                gradients.update(self._compute_gradients())
            is_valid = gradients[leaf].shape == leaf.shape
            return cotangent * (gradients[leaf] if is_valid else np.full(leaf.shape, np.nan))

        rules = tuple(lambda grad, *_, leaf=leaf: compute_vjp(leaf, grad) for leaf in leaves)
        op = Primitive("f", "", self._f, rules)
        return make_node(self._evaluate()[0], op, leaves, tuple(map(np.asarray, point)))

    def _call(self, function: Callable[..., Any]) -> Any:
        """Call `function` on copies of the inputs, which it may overwrite."""
        args = [
            map_leaves(_copy_leaf, self._trees[index] if index in self._float_indices else argument)
            for index, argument in enumerate(self._inputs)
        ]
        for index in self._trees.keys() - self._float_indices:
            if isinstance(args[index], list | range):
                args[index] = np.array(args[index])
        with Sandbox().activate():
            return function(*args)

    def _evaluate(self) -> tuple[float, Any]:
        """Return the value of `f`, and with `gradient=True` the gradient that it returned."""
        value, gradient = self._call(self._f), None
        if self._gradient is True:
            if not isinstance(value, tuple | list) or len(value) < 2:
                raise TypeError(
                    f"with gradient=True, f must return (value, gradient), got {value!r:.60}"
                )
            value, gradient = value[0], value[1] if len(value) == 2 else tuple(value[1:])
        if value is None or isinstance(value, tuple):
            raise TypeError(
                f"f must return a scalar, got {value!r:.60}. If it returns (value, gradient), "
                "pass gradient=True."
            )
        array = np.asarray(as_operand(get_data(value)), FLOAT64)
        if array.size != 1:
            raise ValueError(
                f"f must return a scalar to have a gradient, but returned shape {array.shape}. For "
                "an elementwise function, check lambda x: f(x).sum(). For a layer with the "
                "upstream gradient dout, check lambda x: (f(x) * dout).sum()."
            )
        return array.item(), gradient

    def _compute_gradients(self) -> dict[Value, ndarray]:
        _, result = self._evaluate()  # first, since `gradient` may read what `f` has cached
        if self._gradient is not True:
            result = self._call(self._gradient)
        if result is None:
            raise TypeError("the gradient is None: is a `return` missing?")
        return {
            leaf: array
            for index, gradient in self._assign_to_inputs(result).items()
            for leaf, array in _pair_leaves(self._trees[index], gradient, self._names[index])
        }

    def _assign_to_inputs(self, result: Any) -> dict[int, Any]:
        """Return the part of `result` that belongs to each input, by the input's index."""
        indices = self._candidate_indices
        first_tree = self._trees[indices[0]]
        if isinstance(result, Mapping) and not isinstance(first_tree, Mapping):
            return {i: _get_entry(result, self._names[i], "the inputs") for i in indices}
        if not isinstance(result, tuple | list) or isinstance(result, list) and len(indices) == 1:
            is_wrapped = isinstance(result, list) and len(result) == len(self._inputs)
            if not (is_wrapped and _has_same_structure(first_tree, result[indices[0]])):
                is_first = _has_same_structure(self._trees.get(0), result)
                return {0 if is_first else indices[0]: result}
        if len(result) == len(self._inputs):
            return {index: result[index] for index in indices}
        if len(result) == len(indices):
            return dict(zip(indices, result, strict=True))
        if _has_same_structure(first_tree, result):
            return {indices[0]: result}
        raise ValueError(
            f"the gradient has {len(result)} arrays, but f has {len(self._inputs)} inputs "
            f"({', '.join(self._names)}). Return one for each, with None for an input that is "
            "not to be checked."
        )


def _get_values(tree: Any) -> list[Value]:
    return [leaf for leaf in get_leaves(tree) if isinstance(leaf, Value)]


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Value):
        return np.array(leaf._data)[()]
    return leaf.copy() if isinstance(leaf, ndarray) else leaf


def _has_same_structure(tree: Any, gradient: Any) -> bool:
    if isinstance(tree, list):
        return isinstance(gradient, list | tuple) and len(gradient) == len(tree)
    try:
        return isinstance(tree, Value) and np.shape(map_leaves(get_data, gradient)) == tree.shape
    except ValueError:  # a ragged list
        return False


def _get_entry(gradients: Mapping[Any, Any], key: Any, name: str) -> Any:
    for candidate in (key, f"d{key}"):
        if candidate in gradients:
            return gradients[candidate]
    raise ValueError(
        f"the gradient of {name} has the keys {list(gradients)}, but neither {key!r} nor "
        f"'d{key}'. Give an entry that is not to be checked the gradient None."
    )


def _pair_leaves(tree: Any, gradient: Any, name: str) -> Iterator[tuple[Value, ndarray]]:
    """Yield each leaf of `tree` with its array in `gradient`, which has the same nesting."""
    if gradient is None:
        return
    if isinstance(tree, Value):
        yield tree, np.array(as_operand(map_leaves(get_data, gradient)), FLOAT64)
    elif isinstance(tree, Mapping) and isinstance(gradient, Mapping):
        for key, item in tree.items():
            if _get_values(item):
                yield from _pair_leaves(item, _get_entry(gradient, key, name), f"{name}[{key!r}]")
    elif _has_same_structure(tree, gradient):
        for index, item in enumerate(tree):
            yield from _pair_leaves(item, gradient[index], f"{name}[{index}]")
    else:
        raise ValueError(
            f"{name} is a {type(tree).__name__} of {len(tree)} entries, so its gradient must be "
            f"one too, got {gradient!r:.60}"
        )
