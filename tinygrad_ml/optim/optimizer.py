"""The base class of optimisers.

Everything that a step changes is a leaf Value, so `tg.jit` compiles a step like any other code.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.packing import UpdateBlock, make_update_blocks
from tinygrad_ml.optim.param_groups import (
    DefaultsView,
    Options,
    ParamGroup,
    ReadOnlyList,
    make_option_property,
    parse_groups,
    read_option,
    reject_mutation,
    validate_user_key,
    write_option,
)
from tinygrad_ml.optim.parameters import make_state, validate_params
from tinygrad_ml.optim.state import StateEntry, Stateful, find_entries
from tinygrad_ml.optim.validators import Validator
from tinygrad_ml.pickling import StablePickle

type Params = Iterable[Value] | Iterable[Mapping[str, Any]]


class Optimizer(Stateful, StablePickle):
    """The optimiser base class. A subclass creates its state in `__init__` and defines `step`.

    Args:
        params: The leaf Values to update, as from `model.parameters()`; or parameter groups, which
            are dicts of "params" and the options that differ from the defaults.
        lr: The learning rate.
        **defaults: A subclass's further options, which each group may override.

    Attributes:
        params: The parameters of all groups, without duplicates.
        lr: The learning rate. A new one takes effect at once, in compiled code too. Assigning it
            sets every group's; reading it raises ValueError if theirs differ.
        defaults: The options of a group that does not give its own.
        schedules: The schedules attached to this optimiser.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, a Value is in two groups, or
            an option is unknown or out of range.

    >>> import numpy as np
    >>> from tinygrad_ml import Value, optim
    >>> class SignDescent(optim.Optimizer):
    ...     def step(self):
    ...         for p in self.params:
    ...             p.data -= self.lr * np.sign(p.grad)
    >>> w = Value([3.0, -3.0])
    >>> (w * w).sum().backward()
    >>> SignDescent([w], lr=0.5).step()
    >>> w.data
    array([ 2.5, -2.5])
    """

    _target_attribute = "params"
    _unsaved_attributes = ("_default_options", "_group_options", "_group_starts")
    # The options that the built-in update rules read. Each is also a property.
    _validators: Mapping[str, Validator] = frozendict(lr=validate_nonnegative)
    _buffer_names: tuple[str, ...] = ()  # attributes with one Value per parameter
    _counter_names: tuple[str, ...] = ()  # attributes with one element per parameter
    _group_options: tuple[Options, ...] = ()
    _group_starts: tuple[int, ...] = ()  # indices into `params`

    lr: float = make_option_property("lr")
    defaults = DefaultsView()

    def __init__(self, params: Params, lr: float, **defaults: Any) -> None:
        if isinstance(lr, Mapping):
            raise TypeError("lr must be a number: write super().__init__(params, **defaults)")
        self._default_options = {"lr": lr, **defaults}
        for key, validate in self._validators.items():
            self._default_options[key] = validate(key, self._default_options[key])
        self.params: list[Value] = []
        self.schedules: list[Stateful] = []
        self._group_options, self._group_starts = (), ()
        for name in self._buffer_names:
            setattr(self, name, [])
        for name in self._counter_names:
            setattr(self, name, make_state(np.zeros(0)))
        for group in parse_groups(params):
            self._append_group(group)
        if self.params and not any(param.requires_grad for param in self.params):
            raise ValueError(
                "none of the parameters requires a gradient, so nothing would be trained. Make "
                "them with Value(...) or nn.Parameter(...), or set requires_grad = True."
            )
        if len(self._group_options) == 1:  # a subclass may override the property
            self.lr = read_option(self._group_options[0]["lr"])

    @property
    def param_groups(self) -> list[ParamGroup]:
        """For each group, a dict-like view of its "params" and its options, which can be set."""
        return ReadOnlyList(ParamGroup(self, index) for index in range(len(self._group_options)))

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        reject_mutation()

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters, as when a layer is unfrozen. The state of the others is kept.

        Args:
            param_group: "params", and the options that differ from `defaults`.

        Raises:
            TypeError: If `param_group` is not a dict with Values under "params".
            ValueError: If a parameter is in another group, or an option is unknown or invalid.
            NotImplementedError: If a subclass has per-parameter state, and does not extend it.
        """
        if type(self).add_param_group is Optimizer.add_param_group:
            self._validate_no_custom_state()
        self._append_group(param_group)

    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient.

        Raises:
            NotImplementedError: If the subclass does not override it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self)")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient.

        Args:
            set_to_none: If False, a gradient that is set becomes zeros instead, so a step still
                applies momentum and weight decay to its parameter.
        """
        for param in self.params:
            if set_to_none or storage.read_unchecked(param, "_grad") is None:
                param.zero_grad()
            else:
                param.grad = 0.0

    def zeros(self) -> list[Value]:
        """Create per-parameter state, such as a moment estimate.

        Returns:
            For each parameter, a buffer of zeros with its shape and dtype.
        """
        return [make_state(np.zeros(param.shape, param.dtype)) for param in self.params]

    def _append_group(self, group: Mapping[str, Any]) -> None:
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(
                f"a parameter group must be a dict with the key 'params', but is {group!r:.60}. "
                "Write {'params': layer.parameters(), 'lr': 0.01}."
            )
        params = validate_params(group["params"], allow_empty=True)
        if not set(self.params).isdisjoint(params):
            raise ValueError(
                f"parameter group {len(self._group_options)} has a parameter of an earlier group, "
                "but each parameter must be in one group"
            )
        options = self._default_options | {key: group[key] for key in group if key != "params"}
        options = {key: self._validate_option(key, value) for key, value in options.items()}
        self._validate_group(options, params)
        self._extend_state(options, params)
        self._group_options += (options | {"lr": make_state(options["lr"])},)
        self._group_starts += (len(self.params),)
        self.params += params

    def _validate_option(self, key: str, value: Any) -> Any:
        if key in self._validators:
            return self._validators[key](key, value)
        if key not in self._default_options:
            validate_user_key(self, key)
        return value

    def _validate_group(self, options: Options, params: list[Value]) -> None:
        """Raise ValueError if the update rule cannot apply `options` to `params`."""

    def _extend_state(self, options: Options, params: list[Value]) -> None:
        for name in self._buffer_names:
            getattr(self, name).extend(make_state(np.zeros(p.shape, p.dtype)) for p in params)
        for name in self._counter_names:
            setattr(self, name, make_state(np.pad(getattr(self, name).numpy(), (0, len(params)))))

    def _validate_no_custom_state(self) -> None:
        """Raise if a subclass has state that may have one entry per parameter."""
        known = {*self._validators, *self._buffer_names, *self._counter_names}
        for name, entry in find_entries(self, require_names=False).items():
            attribute, _, key = name.partition(".")
            is_scalar = not key and not getattr(entry.member, "shape", ())
            if not is_scalar and attribute not in {*known, "schedules", "param_groups"}:
                raise NotImplementedError(
                    f"{type(self).__name__} keeps state in '{attribute}', which would not cover "
                    "the new parameters. Override add_param_group: call super(), then extend it."
                )

    def _get_param_indices(self, group_index: int) -> range:
        return range(*(*self._group_starts, len(self.params))[group_index : group_index + 2])

    def _list_group_blocks(self, can_pack: bool = True) -> list[tuple[Options, list[UpdateBlock]]]:
        """Return each group's stored options, with the blocks of parameters to update."""
        return [
            (options, make_update_blocks(self.params, self._get_param_indices(index), can_pack))
            for index, options in enumerate(self._group_options)
        ]

    def _set_option(
        self, group_index: int, key: str, value: Any, as_runtime_input: bool = False
    ) -> None:
        options = self._group_options[group_index]
        if key in self._validators:
            value = self._validators[key](key, value)
            options[key] = write_option(key, options[key], value, as_runtime_input)
        else:
            options[key] = value if key in options else self._validate_option(key, value)

    def _make_runtime_input(self, group_index: int, key: str) -> None:
        """Move an option, or the first element of a tuple, into a Value that a trace can write."""
        options = self._group_options[group_index]
        if key in self._validators:
            first, *rest = options[key] if type(options[key]) is tuple else [options[key]]
            first = first if type(first) is Value else make_state(first)
            options[key] = (first, *rest) if rest else first

    def _restore_option(self, group_index: int, key: str, value: Any) -> None:
        """Set an option from a state dict, whose other entries are consistent with it."""
        options = self._group_options[group_index]
        is_known = key in self._validators
        options[key] = write_option(key, options[key], value, False) if is_known else value

    def _list_entries(self) -> Iterator[tuple[str, StateEntry]]:
        """Yield the attributes and the options. The first group's options have plain names."""
        for index, options in enumerate(self._group_options):
            prefix = f"param_groups.{index}."
            for key, stored in options.items():
                is_known = key in self._validators
                member = read_option(stored) if is_known and key != "lr" else stored
                name = key if is_known and index == 0 else f"{prefix}{key}"
                yield name, StateEntry(member, partial(self._restore_option, index, key))
            if index:  # its shape makes loading raise for another partition of the parameters
                yield f"{prefix}params", StateEntry(np.array(self._get_param_indices(index)), None)
        yield from super()._list_entries()

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        for name, member in slots.items():
            setattr(self, name, member)
        if "_lr" in attributes and "_group_options" not in attributes:
            # Release 0.1.0 had one group, whose options were attributes.
            options = {"lr": vars(self).pop("_lr")}
            options |= {key: vars(self).pop(key) for key in self._validators if key != "lr"}
            self._default_options = {key: read_option(stored) for key, stored in options.items()}
            self._group_options, self._group_starts = (options,), (0,)

    def __repr__(self) -> str:
        shared = [f"{name}={getattr(self, name)!r}" for name in self._hyperparameter_names]
        groups = [
            ", ".join([*(f"{key}={group[key]!r}" for key in self._default_options), *shared])
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"
