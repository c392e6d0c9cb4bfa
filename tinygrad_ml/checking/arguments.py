"""Selects and names the arguments of gradcheck that are differentiated."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT64, as_operand
from tinygrad_ml.engine.value import Value

type InputCategory = Literal["real", "integer", "other"]


class SupportsNamedParameters(Protocol):
    """A module, which this package cannot import."""

    def named_parameters(self) -> Iterable[tuple[str, Value]]: ...


type ParameterSource = (
    Value | SupportsNamedParameters | Mapping[str, Value] | Iterable[Value | tuple[str, Value]]
)


class Arguments(NamedTuple):
    call_args: list[Any]
    leaf_names: dict[Value, str]  # the leaves that are perturbed
    notes: list[str]
    unnamed_leaves: list[Value]  # those whose name is only a label or an index into `wrt`


def parse_inputs(f: Callable[..., Any], inputs: tuple[Any, ...]) -> Arguments:
    """Convert each differentiable input to a leaf, and pass the others on unchanged."""
    categories = [classify_input(argument) for argument in inputs]
    # Beside a real input, an integer array holds labels or indices. Alone it cannot.
    checked_category = "real" if "real" in categories else "integer"
    result = Arguments([], {}, [], [])
    names = get_parameter_names(f, len(inputs))
    for argument, category, name in zip(inputs, categories, names, strict=True):
        if category == checked_category:
            argument = convert_to_leaves(argument, name, result.leaf_names)
        elif category == "integer":
            result.notes.append(
                f"{name} holds integers, so it was treated as labels or indices and not checked. "
                "To check it, pass floats."
            )
        result.call_args.append(argument)
    if not result.leaf_names:
        raise ValueError(
            "there is nothing to check: pass the point at which to check f, as in "
            "gradcheck(f, 2.0), or the parameters that it uses, as wrt=model.parameters()"
        )
    return result


def parse_wrt(inputs: tuple[Any, ...], wrt: ParameterSource) -> Arguments:
    """Select the trainable leaves in `wrt`, and pass `inputs` on unchanged."""
    items: Iterable[Any]
    if isinstance(wrt, Value):
        items = [wrt]
    elif hasattr(wrt, "named_parameters"):
        items = wrt.named_parameters()
    else:
        items = wrt.items() if isinstance(wrt, Mapping) else wrt
    leaf_names: dict[Value, str] = {}
    unnamed_leaves = []
    item: Any
    for index, item in enumerate(items):
        is_named = isinstance(item, tuple)
        name, leaf = item if is_named else (f"wrt[{index}]", item)
        if not isinstance(leaf, Value):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, but wrt takes the Values that f uses. "
                "Pass scalars and arrays as inputs: gradcheck(f, x)."
            )
        if leaf.op is not None:
            raise ValueError(
                f"{name} is the result of '{leaf.op}', so it cannot be perturbed independently. "
                "Pass the leaves that it was computed from."
            )
        if leaf.requires_grad and leaf not in leaf_names:
            leaf_names[leaf] = name if is_named else leaf.label or name
            unnamed_leaves += [] if is_named else [leaf]
    if not leaf_names:
        raise ValueError("there is nothing to check: wrt holds no Value that requires a gradient")
    return Arguments(list(inputs), leaf_names, [], unnamed_leaves)


def _contains_values(argument: Any) -> bool:
    if isinstance(argument, Mapping):
        return any(classify_input(item) == "real" for item in argument.values())
    return isinstance(argument, list | tuple) and any(
        isinstance(item, Value) or _contains_values(item) for item in argument
    )


def classify_input(argument: Any) -> InputCategory:
    if isinstance(argument, bool):
        return "other"
    if isinstance(argument, Value | Real) or _contains_values(argument):
        return "real"
    if not (isinstance(argument, list | tuple | range) or hasattr(argument, "__array__")):
        return "other"
    try:
        dtype_kind = as_operand(argument).dtype.kind
    except TypeError:
        return "other"  # strings
    except ValueError:
        return "real"  # a ragged list of arrays
    return "real" if dtype_kind == "f" else "other" if dtype_kind == "b" else "integer"


def convert_to_leaves(argument: Any, name: str, leaf_names: dict[Value, str]) -> Any:
    """Replace each scalar or array in `argument` with a leaf, and add it to `leaf_names`."""
    if isinstance(argument, Mapping):
        return {
            key: convert_to_leaves(item, f"{name}[{key!r}]", leaf_names)
            if classify_input(item) == "real"
            else item
            for key, item in argument.items()
        }
    if _contains_values(argument) or _is_list_of_arrays(argument):
        return [
            convert_to_leaves(item, f"{name}[{index}]", leaf_names)
            for index, item in enumerate(argument)
        ]
    if isinstance(argument, Value):
        name = argument.label or name
    if not (isinstance(argument, Value) and argument.op is None and argument.requires_grad):
        argument = Value(argument, dtype=FLOAT64)
    leaf_names.setdefault(argument, name)
    return argument


def _is_list_of_arrays(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(
        isinstance(item, np.ndarray) and item.ndim for item in argument
    )


def get_parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(f, "forward", f)).parameters.values())
    except TypeError, ValueError:  # some of NumPy's functions have no signature
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"input {index}" for index in range(count)]


def assign_parameter_names(
    arguments: Arguments, modules: Iterable[SupportsNamedParameters]
) -> None:
    """Give each unnamed leaf its name in the first of `modules` that owns it."""
    owners: dict[Value, tuple[int, str, str]] = {}
    for module in {id(module): module for module in modules}.values():
        for name, leaf in module.named_parameters():
            owners.setdefault(leaf, (id(module), type(module).__name__, name))
    owners = {leaf: owners[leaf] for leaf in arguments.unnamed_leaves if leaf in owners}
    module_ids = list(dict.fromkeys(module_id for module_id, _, _ in owners.values()))
    for leaf, (module_id, class_name, name) in owners.items():
        # Layers without a common parent each have a "weight".
        prefix = f"{class_name}{module_ids.index(module_id) + 1}." if module_ids[1:] else ""
        arguments.leaf_names[leaf] = prefix + name
