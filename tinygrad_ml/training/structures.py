"""Inputs and targets that are tuples or dicts of arrays. A loop sees only their flat leaves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.utils import trees
from tinygrad_ml.training.data import as_numeric_array, validate_same_length

type Data = ArrayLike | tuple[Any, ...] | Mapping[str, Any]
# The nesting of an argument, with each array replaced by its name: "x", or ("x[0]", "x[1]").
type Structure = Any


def flatten_data(data: Any, name: str) -> tuple[Structure, dict[str, Any]]:
    """Return the structure of the argument `name`, and its unconverted arrays by their names."""
    if type(data) is np.ndarray:
        return name, {name: data}
    if isinstance(data, Mapping):
        container: Any = dict(data)
    elif isinstance(data, tuple) and _holds_arrays(data):
        container = data
    else:
        return name, {name: data}
    children: list[Structure] = []
    leaves: dict[str, Any] = {}
    for key, child in container.items() if type(container) is dict else enumerate(container):
        if child is not None:  # None is passed on, as for an absent mask
            child, child_leaves = flatten_data(child, f"{name}[{key!r}]")
            leaves |= child_leaves
        children.append(child)
    if not leaves:
        raise ValueError(f"{name} is empty: it holds no array")
    return trees.replace_children(container, children), leaves


def _holds_arrays(items: tuple[Any, ...]) -> bool:
    """Return False for nested numbers and plain lists, which are the rows of one array."""
    return any(
        _holds_arrays(item)
        if isinstance(item, tuple)
        else isinstance(item, Mapping) or bool(getattr(item, "shape", ()))
        for item in items
    )


def convert_data(data: Any, name: str) -> tuple[Structure, dict[str, np.ndarray]]:
    """Like `flatten_data`, with numeric arrays of equal row counts."""
    structure, leaves = flatten_data(data, name)
    arrays = {leaf_name: as_numeric_array(leaf, leaf_name) for leaf_name, leaf in leaves.items()}
    if structure != name:
        validate_same_length(arrays)
    return structure, arrays


def match_structure(data: Any, structure: Structure, name: str) -> Any:
    """Return `data` with its dicts in the order of those in `structure`, or raise ValueError."""
    actual, leaves = flatten_data(data, name)
    if trees.map_leaves(bool, actual) != trees.map_leaves(bool, structure):
        raise ValueError(
            f"{name} must be nested like the training data, {structure!r:.200}, but is "
            f"{actual!r:.200}"
        )
    return trees.map_leaves(lambda _, leaf_name: leaves[leaf_name], structure, actual)


def unflatten_data(structure: Structure, arrays: Sequence[Any]) -> Any:
    """Invert `flatten_data`."""
    return arrays[0] if type(structure) is str else trees.replace_leaves(structure, arrays)


def call_model(model: Callable[..., Any], x: Any) -> Any:
    """Pass a tuple `x` as positional arguments, and a dict as keywords."""
    if isinstance(x, tuple):
        return model(*x)
    return model(**x) if type(x) is dict else model(x)


def explain_argument_error(error: TypeError, structure: Structure) -> None:
    """Add a note to `error` if it may come from a tuple of rows that was meant as one array."""
    if isinstance(structure, tuple) and "positional argument" in str(error):
        error.add_note(
            f"x is a tuple of arrays, which is passed to the model as {len(structure)} arguments. "
            "If they are the rows of one array, pass np.stack(x)."
        )


def concatenate_results(results: Sequence[Any]) -> Any:
    """Join the results of batches: scalars, arrays of rows, or tuples or dicts of such arrays."""
    return trees.map_leaves(_concatenate_arrays, *results)


def _concatenate_arrays(*arrays: Any) -> np.ndarray:
    return np.concatenate(arrays) if np.ndim(arrays[0]) else np.array(arrays)


class BatchFormat:
    """The meaning of a batch's arrays: the leaves of `x`, those of `y`, and any sample weights."""

    def __init__(
        self, x_structure: Structure = "x", y_structure: Structure = "y", is_weighted: bool = False
    ) -> None:
        self.x_structure, self.y_structure = x_structure, y_structure
        self.is_weighted = is_weighted
        self.input_count = len(trees.get_leaves(x_structure))
        self.weights_index = self.input_count + len(trees.get_leaves(y_structure))
        self.array_count = self.weights_index + is_weighted

    def unpack_batch(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return `x`, `y`, and the weights or None. Further arrays are ignored."""
        return (
            unflatten_data(self.x_structure, arrays),
            unflatten_data(self.y_structure, arrays[self.input_count :]),
            arrays[self.weights_index] if self.is_weighted else None,
        )

    def describe_nesting(self) -> str:
        """Return text that identifies the structures, and is empty for one array in each."""
        structures = (self.x_structure, self.y_structure)
        return "" if all(type(each) is str for each in structures) else repr(structures)
