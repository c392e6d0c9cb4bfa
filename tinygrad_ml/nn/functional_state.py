"""Treats a module as a function of its parameters and buffers, for `grad` and `vmap`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.ops.arguments import as_array
from tinygrad_ml.engine.state.substitution import Substitution
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.module import Module, Parameter


def functional_call(
    module: Module, state: Mapping[str, ArrayLike], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a module with other parameters and buffers, differentiably.

    The call runs on a temporary copy of `module` that holds the entries of `state`, so attributes
    that `forward` sets are discarded, and other threads may use `module` meanwhile.

    Args:
        module: The module to call.
        state: Values or arrays, keyed as in `state_dict()`. The module's own Value stands in for a
            missing name. A shared weight needs only one of its names. A buffer update, such as
            BatchNorm's, is written to an entry that is a Value, and discarded for an array.
        *args: The positional arguments of the module.
        **kwargs: The keyword arguments of the module.

    Returns:
        The module's result.

    Raises:
        TypeError: If `module` is no module, `state` is no mapping, or a Value cannot be replaced.
        ValueError: If a name is unknown, a shape differs, or a shared weight has two entries.

    >>> import tinygrad_ml as tg
    >>> layer = tg.nn.Linear(2, 1, bias=False)
    >>> tg.functional_call(layer, {"weight": [[1.0, 10.0]]}, [2.0, 3.0]).item()
    32.0
    """
    _check_module("module", module)
    replacements = _match_state(module, state)
    substitution = Substitution(replacements, Module)
    substitute = substitution.apply(module)
    retained = replacements.keys() - replacements.values()
    for name, leaf in substitute._find_leaves():
        if leaf in retained:
            raise TypeError(
                f"functional_call cannot replace '{name}'. Keep it in an attribute, a list or a "
                "dict of the module."
            )
    modes = mode.module_modes
    if modes is not None:
        copies = substitution.copies
        modes = modes | {id(copies[key]): modes[key] for key in modes if key and key in copies}
    with override_mode(module_modes=modes):
        return substitute(*args, **kwargs)


def _check_module(name: str, module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{name} must be an nn.Module, but has type {type(module).__name__}")


def _match_state(module: Module, state: Mapping[str, ArrayLike]) -> dict[Value, Value]:
    """Return the replacement of each Value of `module` that `state` names."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict keyed as in state_dict(), but has type {type(state).__name__}"
        )
    leaves = dict(module._find_leaves())
    first_names: dict[Value, str] = {}
    replacements = {}
    for name, entry in state.items():
        if name not in leaves:
            raise ValueError(
                f"state has the key {name!r}, but the keys of this {type(module).__name__} are "
                f"{[*leaves]!r:.200}"
            )
        leaf, replacement = leaves[name], as_value(as_array(entry))
        if replacement.shape != leaf.shape:
            raise ValueError(
                f"state['{name}'] has shape {replacement.shape}, expected {leaf.shape}. For "
                "stacked state, call functional_call inside tg.vmap."
            )
        first_name = first_names.setdefault(leaf, name)
        if not _is_same_entry(state[first_name], entry):
            raise ValueError(
                f"'{first_name}' and '{name}' are one shared weight, but state has a separate "
                "entry for each. Keep one of them, as dict(module.named_parameters()) does."
            )
        replacements[leaf] = replacement
    return replacements


def _is_same_entry(first: Any, second: Any) -> bool:
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return first is second or (are_arrays and np.array_equal(first, second, equal_nan=True))


def stack_module_state(modules: Iterable[Module]) -> dict[str, Value]:
    """Stack the parameters and buffers of several modules, for `vmap` over `functional_call`.

    Args:
        modules: Modules of the same architecture. Their data is copied.

    Returns:
        New leaves of shape (len(modules), ...), keyed as in `state_dict()`. A shared weight has
        only its first name. Each requires a gradient if the modules' Values do.

    Raises:
        TypeError: If an element of `modules` is no module.
        ValueError: If `modules` is empty, or they differ in their class, or in the names, shapes,
            dtypes, sharing or `requires_grad` of their Values.

    >>> import tinygrad_ml as tg
    >>> tg.stack_module_state([tg.nn.Linear(3, 2) for _ in range(5)])["weight"].shape
    (5, 2, 3)
    """
    if isinstance(modules, Module) and not isinstance(modules, Iterable):
        raise TypeError(f"modules must be a list of modules, got one {type(modules).__name__}")
    modules = list(modules)
    if not modules:
        raise ValueError("modules must hold at least one module, but is empty")
    states = [_get_distinct_leaves(index, module) for index, module in enumerate(modules)]
    for index, state in enumerate(states):
        if type(modules[index]) is not type(modules[0]):
            raise ValueError(
                f"modules[{index}] is a {type(modules[index]).__name__}, but modules[0] is a "
                f"{type(modules[0]).__name__}"
            )
        for name in states[0] | state:
            expected, actual = _describe_leaf(states[0].get(name)), _describe_leaf(state.get(name))
            if actual != expected:
                raise ValueError(
                    f"'{name}' is {actual} in modules[{index}], but {expected} in modules[0]"
                )
    return {
        name: (Parameter if isinstance(leaf, Parameter) else Value)(
            np.stack([state[name].numpy() for state in states]),
            label=name,
            requires_grad=leaf.requires_grad,
        )
        for name, leaf in states[0].items()
    }


def _get_distinct_leaves(index: int, module: Module) -> dict[str, Value]:
    _check_module(f"modules[{index}]", module)
    first_names: dict[Value, str] = {}
    for name, leaf in module._find_leaves():
        first_names.setdefault(leaf, name)
    return {name: leaf for leaf, name in first_names.items()}


def _describe_leaf(leaf: Value | None) -> str:
    if leaf is None:
        return "missing or shared"
    return f"{leaf.dtype}{list(leaf.shape)} with requires_grad={leaf.requires_grad}"
