"""Parameter groups: consecutive parameters of an optimiser that share their hyperparameters.

The optimiser stores each group's options in a dict. A number in it is a constant of compiled code.
One that changes often is kept in a Value instead, which compiled code reads at each call.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from inspect import signature
from typing import Any, Never, Protocol
lazy from difflib import get_close_matches

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.parameters import make_state, validate_params
from tinygrad_ml.pickling import StablePickle
lazy from tinygrad_ml.engine.tracing.errors import make_compile_error

type Options = dict[str, Any]

# A group may hold a user's own keys, but these would be mistaken for options that take effect.
# fmt: off
_RESERVED_KEYS = frozenset({
    "adjust_lr_fn", "alpha", "amsgrad", "beta1", "beta2", "betas", "capturable", "centered",
    "dampening", "decoupled_weight_decay", "differentiable", "eps", "epsilon", "foreach", "fused",
    "initial_accumulator_value", "learning_rate", "lr_decay", "maximize", "momentum", "nesterov",
    "ns_coefficients", "ns_steps", "rho", "wd", "weight_decay",
})
# fmt: on
_MIN_TYPO_SIMILARITY = 0.85


class GroupOwner(Protocol):
    """The part of an optimiser that stores its groups."""

    params: list[Value]
    _default_options: Options
    _group_options: tuple[Options, ...]

    def _get_param_indices(self, group_index: int) -> range: ...

    def _set_option(
        self, group_index: int, key: str, value: Any, as_runtime_input: bool = False
    ) -> None: ...


class ParamGroup(StablePickle, MutableMapping[str, Any]):
    """One entry of `optimizer.param_groups`: a dict-like view of "params" and the options."""

    def __init__(self, optimizer: GroupOwner, group_index: int) -> None:
        self._optimizer, self._group_index = optimizer, group_index

    def __getitem__(self, key: str) -> Any:
        optimizer, index = self._optimizer, self._group_index
        if key == "params":
            return ReadOnlyList(optimizer.params[i] for i in optimizer._get_param_indices(index))
        return read_option(optimizer._group_options[index][key])

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            reject_mutation()
        self._optimizer._set_option(self._group_index, key, value, as_runtime_input=True)

    def __delitem__(self, key: str) -> None:
        if key == "params" or key in self._optimizer._default_options:
            raise TypeError(f"{key!r} cannot be deleted from a parameter group")
        del self._optimizer._group_options[self._group_index][key]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._optimizer._group_options[self._group_index]])

    def __len__(self) -> int:
        return 1 + len(self._optimizer._group_options[self._group_index])

    def __repr__(self) -> str:
        return repr(dict(self))


class DefaultsView:
    """`optimizer.defaults`. It has no setter, so a subclass may keep state under that name."""

    def __get__(self, optimizer: GroupOwner | None, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer._default_options


def reject_mutation(*args: Any, **kwargs: Any) -> Never:
    raise TypeError(
        "the parameter groups and their parameters cannot be changed in place. Call "
        "optimizer.add_param_group({'params': ...}), or freeze a parameter with "
        "requires_grad = False."
    )


class ReadOnlyList[T](list[T]):
    """A copy of one of the optimiser's lists. It raises where a write would be lost."""

    append = extend = insert = remove = pop = clear = sort = reverse = reject_mutation
    __setitem__ = __delitem__ = __iadd__ = __imul__ = reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def read_option(stored: Any) -> Any:
    """Return the number behind `stored`, which is a tracer in compiled code if it may change."""
    if type(stored) is Value:
        return storage.read(stored, "_data")
    return tuple(map(read_option, stored)) if type(stored) is tuple else stored


def write_option(key: str, stored: Any, value: Any, as_runtime_input: bool) -> Any:
    """Write `value` to any Value in `stored`, and return what to store.

    With `as_runtime_input`, a float that changes moves into a Value.
    """
    if type(stored) is Value:
        stored.data = value
        return stored
    if type(stored) is type(value) is tuple and len(stored) == len(value):
        pairs = zip(stored, value, strict=True)
        parts = tuple([write_option(key, old, new, as_runtime_input) for old, new in pairs])
        return stored if all(new is old for new, old in zip(parts, stored, strict=True)) else parts
    if not isinstance(value, Tracked) and type(value) is type(stored) and value == stored:
        return stored
    if mode.trace is not None:
        raise make_compile_error(
            f"the function changes the optimiser's {key}, which is a constant of the compiled "
            f"code. Assign group[{key!r}] outside the function."
        )
    return make_state(value) if as_runtime_input and type(value) is float else value


def get_shared_option(optimizer: GroupOwner, key: str) -> Any:
    """Return the option `key`, or raise ValueError if it differs between the groups."""
    first = read_option(optimizer._group_options[0][key])
    for options in optimizer._group_options[1:]:
        message = (
            f"the parameter groups differ in {key}, so optimizer.{key} is ambiguous. Read "
            f"group[{key!r}] for each group in optimizer.param_groups."
        )
        first = _check_equal(first, read_option(options[key]), message)
    return first


def _check_equal(first: Any, other: Any, message: str) -> Any:
    if type(first) is tuple:
        return tuple([_check_equal(*pair, message) for pair in zip(first, other, strict=True)])
    if isinstance(first, Tracked) or isinstance(other, Tracked):
        return primitives.check(first, first == other, ValueError, message)
    if first != other:
        raise ValueError(message)
    return first


def make_option_property(key: str) -> Any:
    """Return a property that reads the option that all groups share, and writes every group's."""

    def set_in_all_groups(optimizer: GroupOwner, value: Any) -> None:
        for group_index in range(len(optimizer._group_options)):
            optimizer._set_option(group_index, key, value)

    return property(lambda optimizer: get_shared_option(optimizer, key), set_in_all_groups)


def parse_groups(params: Any) -> list[Any]:
    """Return the `params` argument of an optimiser as a list of groups."""
    if isinstance(params, Mapping) and "params" in params:
        raise TypeError("params must be a list of parameter groups, not one group: write [group]")
    if not (isinstance(params, Value) or callable(params) or hasattr(params, "parameters")):
        params = list(params)
        if any(isinstance(item, Mapping) for item in params):
            return params
    return [{"params": validate_params(params)}]


def validate_user_key(optimizer: GroupOwner, key: str) -> None:
    """Raise ValueError if `key`, which is no option of `optimizer`, looks like one."""
    if key == "initial_lr":  # which schedules write
        return
    names, cls = list(optimizer._default_options), type(optimizer)
    if key in signature(cls).parameters:
        raise ValueError(
            f"{cls.__name__} has one {key} for all parameter groups. To make it an option of each, "
            f"call super().__init__(params, lr, {key}={key}) and read group[{key!r}] in step."
        )
    if key in _RESERVED_KEYS or get_close_matches(str(key).lower(), names, 1, _MIN_TYPO_SIMILARITY):
        raise ValueError(
            f"{cls.__name__} has no option {key!r} for a parameter group, so it would have no "
            f"effect. Its options are {', '.join(names)}."
        )
