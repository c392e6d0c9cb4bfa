"""The inputs of an exported function, and the names of its inputs, outputs and weights."""

import inspect
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from tinygrad_ml.compiler.frontend.guards.bytecode import iterate_nested_code
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.state.members import get_named_members, is_opaque_type
from tinygrad_ml.engine.tracing.inference import is_supported_dtype
from tinygrad_ml.engine.utils.location import is_user_file
from tinygrad_ml.engine.utils.trees import DICT_TYPES, get_children, get_keys, get_leaves
from tinygrad_ml.engine.value import Value, make_node
from tinygrad_ml.nn.module import Module
from tinygrad_ml.training.data import as_numeric_array
from tinygrad_ml.training.frames import is_frame
from tinygrad_ml.training.structures import Structure, call_model, flatten_data, unflatten_data

type BatchAxes = int | tuple[BatchAxes, ...] | dict[str, BatchAxes] | None


@dataclass(eq=False)
class Input:
    """One array of the example. `batch_axis` is None if its shape is fixed."""

    name: str
    example: NDArray[Any]
    batch_axis: int | None
    is_value: bool

    def get_shape(self, batch_size: Any) -> tuple[Any, ...]:
        sizes = enumerate(self.example.shape)
        return tuple([batch_size if axis == self.batch_axis else size for axis, size in sizes])


class Signature:
    """How `function` is called. A tuple `example` holds its arguments, and a dict its keywords.

    Attributes:
        inputs: The arrays of the example, depth first.
        batch_size: The example's, or None if no input has a batch axis.
    """

    def __init__(self, function: Callable[..., Any], example: Any, batch_axis: BatchAxes) -> None:
        self.function = function
        self.inputs: list[Input] = []
        self.batch_size: int | None = None
        self._structure, arrays = flatten_data(example, "example")
        axes = _expand_batch_axes(self._structure, batch_axis)
        for (path, key), axis in zip(_iterate_leaves(self._structure, ()), axes, strict=True):
            self._add_input(arrays[key], axis, _format_name("input", path))

    def _add_input(self, example: Any, batch_axis: int | None, name: str) -> None:
        array = (
            as_numeric_array(example, name) if is_frame(example) else as_operand(get_data(example))
        )
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if not is_supported_dtype(array.dtype):
            raise TypeError(f"{name} has dtype {array.dtype}. Convert it to float32 first.")
        if batch_axis is None or not array.ndim:
            batch_axis = None
        else:
            batch_axis = normalize_axis_index(operator.index(batch_axis), array.ndim, "batch_axis")
            size = array.shape[batch_axis]
            if size == 0:
                raise ValueError(f"{name} has shape {array.shape}, but needs at least one row")
            if self.batch_size not in (None, size):
                raise ValueError(
                    f"{name} has size {size} on axis {batch_axis}, but the batch size is "
                    f"{self.batch_size}. Pass a batch_axis for each input, with None for one "
                    "that has no batch axis, as in batch_axis=(0, None)."
                )
            self.batch_size = size
        self.inputs.append(Input(name, array, batch_axis, isinstance(example, Value)))

    def call(self, arrays: list[Any]) -> list[tuple[str, Any]]:
        """Call the function on an array or a tracer for each input. Return its named outputs."""
        pairs = zip(self.inputs, arrays, strict=True)
        arguments = [make_node(array) if each.is_value else array for each, array in pairs]
        result = call_model(self.function, unflatten_data(self._structure, arguments))
        return [(_format_name("output", path), leaf) for path, leaf in _iterate_leaves(result, ())]


def _expand_batch_axes(structure: Structure, batch_axis: Any) -> list[int | None]:
    """Return the batch axis of each array in `structure`."""
    if get_keys(batch_axis) is None:
        return [batch_axis] * len(get_leaves(structure))
    if get_keys(batch_axis) != get_keys(structure):
        raise ValueError(
            f"batch_axis={batch_axis!r} must be one axis, None, or have an entry for each entry "
            "of example"
        )
    keys = _list_keys(structure)
    return [axis for key in keys for axis in _expand_batch_axes(structure[key], batch_axis[key])]


def _list_keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, DICT_TYPES) else range(len(container)))


def _iterate_leaves(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    children = get_children(tree)
    if children is None:
        yield path, tree
    elif children:
        for key, child in zip(getattr(tree, "_fields", _list_keys(tree)), children, strict=True):
            yield from _iterate_leaves(child, (*path, key))


def _format_name(prefix: str, path: tuple[Any, ...]) -> str:
    is_named = path and isinstance(path[0], str) and path[0]
    return "_".join(map(str, path if is_named else (prefix, *path)))


def find_weight_names(function: Callable[..., Any], weights: Collection[Value]) -> dict[Value, str]:
    """Return the `state_dict` names of those `weights` that `function` visibly refers to.

    If they belong to several modules, each name starts with that of the module's variable.
    """
    names: dict[Value, str] = {}
    owned: list[tuple[str, dict[Value, str]]] = []
    unnamed = set(weights)
    variables = list(_iterate_variables(function))
    for variable, module in variables:
        if isinstance(module, Module) and unnamed:
            leaves = {leaf: name for name, leaf in module._find_leaves()[::-1] if leaf in unnamed}
            unnamed.difference_update(leaves)
            owned += [(variable, leaves)] if leaves else []
    for variable, leaves in owned:
        prefix = f"{variable}." if len(owned) > 1 else ""
        names |= {leaf: prefix + name for leaf, name in leaves.items()}
    return names | {x: name for name, x in variables if isinstance(x, Value) and x in unnamed}


def _iterate_variables(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `function` is bound to, wraps or refers to, nearest first."""
    queue: deque[tuple[str, Any]] = deque([("model", function)])
    visited: dict[int, Any] = {}
    while queue:
        name, item = queue.popleft()
        if id(item) in visited:
            continue
        visited[id(item)] = item
        if isinstance(item, Module | Value):
            yield name, item
        elif isinstance(item, MethodType):
            queue.append((name, item.__self__))
        elif isinstance(item, partial):
            queue += [(name, part) for part in (item.func, *item.args, *item.keywords.values())]
        elif callable(item) and (wrapped := inspect.getattr_static(item, "__wrapped__", None)):
            queue.append((name, wrapped))
        elif isinstance(item, FunctionType) and is_user_file(item.__code__.co_filename):
            codes = iterate_nested_code(item.__code__)
            names = [name for code in codes for name in code.co_names if name in item.__globals__]
            queue += [(name, item.__globals__[name]) for name in names]
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                with suppress(ValueError):  # the variable is not assigned yet
                    queue.append((name, cell.cell_contents))
        elif not is_opaque_type(type(item)):
            queue += [(f"{name}.{key}", member) for key, member in get_named_members(item)]
