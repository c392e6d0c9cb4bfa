"""`Module`: a callable that finds its parameters among its attributes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self

import numpy as np

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.state.members import get_slot_descriptors, get_slots
from tinygrad_ml.engine.state.search import Member, MemberSearch
from tinygrad_ml.engine.tape.metadata import mark_call_scope, mark_result_scopes
from tinygrad_ml.engine.utils.advice import install_advice
from tinygrad_ml.engine.utils.torch_spellings import MODULE_ADVICE
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.hooks import HookEntry, RemovableHandle, run_forward_hooks
from tinygrad_ml.nn.modes import TrainingModeMixin
from tinygrad_ml.nn.state import IncompatibleKeys, collect_state, prepare_load
from tinygrad_ml.nn.summary import format_summary
from tinygrad_ml.pickling import StablePickle


class Parameter(Value):
    """A leaf Value that is a module's weight. Setting `requires_grad = False` freezes it.

    Args:
        data: The initial data, of any shape. It is copied.
        label: The name that graph drawings show.
        requires_grad: Whether `backward()` computes its gradient.
        dtype: float32 or float64. By default float32 is preserved and all else becomes float64.

    >>> from tinygrad_ml import nn
    >>> nn.Parameter([1.0, 2.0]).shape
    (2,)
    """

    __slots__ = ()

    def _would_lose_update(self, step: Any) -> bool:
        return True


class _SupportsForward[**P, R](Protocol):
    """Gives `Module.__call__` the signature of the subclass's `forward`."""

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class _ModuleAdvice:
    """Filled by `install_advice`."""

    __slots__ = ()


class Module(TrainingModeMixin, StablePickle, _ModuleAdvice):
    """The base class of layers and models. A subclass stores its weights and defines `forward`.

    Weights and submodules are found in attributes, and in any container or object among them.

    >>> from tinygrad_ml import nn
    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         self.factor = nn.Parameter(2.0)
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale()(3.0).item(), list(Scale().state_dict())
    (6.0, ['factor'])
    """

    _repr_attributes: tuple[str, ...] = ()  # the attributes that `extra_repr` prints
    _forward_hooks: tuple[HookEntry, ...] = ()
    _buffer_persistence: frozendict[str, bool] = frozendict()  # by name, from `register_buffer`

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. A subclass overrides this, with any signature.

        Args:
            *args: The positional arguments with which the module was called.
            **kwargs: The keyword arguments with which the module was called.

        Returns:
            The result of calling the module.

        Raises:
            NotImplementedError: If the subclass does not override it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x)")

    def __call__[**P, R](self: _SupportsForward[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        result, inputs = self.forward(*args, **kwargs), (*args, *kwargs.values())
        if self._forward_hooks:  # type: ignore[attr-defined]
            result = run_forward_hooks(self, args, kwargs, result)
        if mode.module_call_hook is not None:
            mode.module_call_hook(self, inputs, result)
        return mark_call_scope(result, type(self).__name__, inputs, module=self)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each call of this module.

        Args:
            hook: A result other than None replaces the output.
            prepend: Whether it runs before the hooks that are already registered.
            with_kwargs: Whether to call it as `hook(module, args, kwargs, output)`.

        Returns:
            A handle whose `remove()` unregisters the hook.

        Raises:
            TypeError: If `hook` is not callable.
        """
        if not callable(hook):
            raise TypeError(
                f"hook must be a function of (module, args, output), but is {hook!r:.60}"
            )
        entry, entries = (hook, with_kwargs), self._forward_hooks
        object.__setattr__(
            self, "_forward_hooks", (entry, *entries) if prepend else (*entries, entry)
        )
        return RemovableHandle(self, entry)

    def register_buffer(self, name: str, tensor: ArrayLike | None, persistent: bool = True) -> None:
        """Store an attribute that is saved with the weights, but is not trained.

        Args:
            name: The attribute's name.
            tensor: Floats become a Value that requires no gradient. Integers and booleans become a
                NumPy array, so that they still work as indices and masks.
            persistent: False leaves the buffer out of `state_dict`.

        Raises:
            KeyError: If `name` is empty, contains a dot, or names another kind of attribute.
        """
        self._check_member_name(name, name in self._buffer_persistence)
        buffer = None
        if tensor is not None:
            data = as_operand(get_data(tensor))
            buffer = Value(data, requires_grad=False) if data.dtype.kind == "f" else np.array(data)
        object.__setattr__(self, name, buffer)
        object.__setattr__(
            self, "_buffer_persistence", self._buffer_persistence | {name: persistent}
        )

    def register_parameter(self, name: str, param: Value | None) -> None:
        """Store a parameter, as an assignment to the attribute does.

        Args:
            name: The attribute's name.
            param: The parameter, or None.

        Raises:
            KeyError: If `name` is empty, contains a dot, or names another kind of attribute.
            TypeError: If `param` is not a Value.
        """
        self._set_member(name, param, Value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Store a submodule, as an assignment to the attribute does.

        Args:
            name: The attribute's name.
            module: The submodule, or None.

        Raises:
            KeyError: If `name` is empty, contains a dot, or names another kind of attribute.
            TypeError: If `module` is not a module.
        """
        self._set_member(name, module, Module)

    def named_parameters(self) -> list[tuple[str, Value]]:
        """List the parameters with their names, including frozen `Parameter`s.

        Returns:
            `(dotted name, parameter)` pairs. A shared parameter has only its first name.

        Raises:
            TypeError: If a weight has no stable name, as in a set, or its owner is ambiguous.
        """
        pairs: dict[Value, tuple[str, Value]] = {}
        for name, item, _ in self._find_members():
            if isinstance(item, Value) and (item.requires_grad or isinstance(item, Parameter)):
                pairs.setdefault(item, (name, item))
        return list(pairs.values())

    def parameters(self) -> list[Value]:
        """List the parameters, as an optimiser takes them.

        Returns:
            Each parameter once, in the order of `named_parameters`.
        """
        return [parameter for _, parameter in self.named_parameters()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """List this module and its submodules with their names.

        Returns:
            `(dotted name, module)` for each module once, starting with `("", self)`.
        """
        pairs: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for name, member, _ in self._find_members():
            if isinstance(member, Module):
                pairs.setdefault(id(member), (name, member))
        return list(pairs.values())

    def modules(self) -> list[Module]:
        """List this module and its submodules.

        Returns:
            Each module once, in the order of `named_modules`.
        """
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """List the submodules that are in no other submodule, with their names.

        Returns:
            `(name, module)` for each of them once. The name of one in a plain list has a dot.
        """
        pairs: dict[int, tuple[str, Module]] = {}
        prefix = None  # of the members of the latest child, which directly follow it
        for name, member, _ in self._find_members():
            if isinstance(member, Module) and not (prefix and name.startswith(prefix)):
                prefix = f"{name}."
                pairs.setdefault(id(member), (name, member))
        return list(pairs.values())

    def children(self) -> list[Module]:
        """List the submodules that are in no other submodule.

        Returns:
            Each of them once, in the order of `named_children`.
        """
        return [module for _, module in self.named_children()]

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module, deepest first, for example to initialise weights.

        Args:
            function: Takes one module. Its result is ignored.

        Returns:
            This module.
        """
        for _, module in sorted(self.named_modules(), key=lambda pair: -_get_depth(pair[0])):
            function(module)
        return self

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        for _, member, _ in self._find_members():
            if isinstance(member, Value):
                member.zero_grad()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter.

        Args:
            requires_grad: False freezes the parameters.

        Returns:
            This module.
        """
        for parameter in self.parameters():
            if type(parameter) is Value:
                parameter.__class__ = Parameter  # a frozen Value would count as a buffer
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Copy the data of every parameter and buffer.

        Returns:
            The arrays, under PyTorch's dotted names.

        Raises:
            ValueError: If two Values have the same name, as under the dict keys 1 and "1".
        """
        return collect_state(self)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy the arrays in `state` into the module, or raise and change nothing.

        Args:
            state: Arrays by name, as from `state_dict`. A shared weight needs only one name.
            strict: False skips the names that only the module or only `state` has.

        Returns:
            The lists `missing_keys` and `unexpected_keys` of the skipped names.

        Raises:
            ValueError: If a shape differs, or if `strict` and a name is missing or unexpected.
        """
        return prepare_load(self, state, strict)()

    def _check_member_name(self, name: str, is_replaceable: bool) -> None:
        if not name or "." in name or (hasattr(self, name) and not is_replaceable):
            raise KeyError(f"the name {name!r} is empty, contains a dot or is an attribute already")

    def _set_member(self, name: str, member: Any, expected_type: type) -> None:
        if not (member is None or isinstance(member, expected_type)):
            raise TypeError(f"{name} must be a {expected_type.__name__}, but is {member!r:.60}")
        current = getattr(self, name, None)
        self._check_member_name(name, current is None or isinstance(current, expected_type))
        setattr(self, name, member)

    def _mark_results(
        self, operation: str, results: Mapping[str, Value], inputs: list[Any], weights: list[Any]
    ) -> None:
        """Make drawings show each of `results` as one box. `__call__` marks no scope on a tuple."""
        mark_result_scopes(results, operation, [*inputs, *weights])
        for result in results.values():
            mark_call_scope(result, type(self).__name__, inputs, module=self)

    def _list_members(self) -> Iterable[tuple[Any, Any]]:
        """Return the `(key, member)` pairs to search for weights and submodules."""
        members = get_slots(self) | vars(self) if get_slot_descriptors(type(self)) else vars(self)
        if not (self._forward_hooks or self._buffer_persistence):
            return members.items()
        # A Value that a hook has stored is not the module's state.
        return [
            (name, member)
            for name, member in members.items()
            if name not in ("_forward_hooks", "_buffer_persistence")
            and self._buffer_persistence.get(name, True)
        ]

    def _find_members(self) -> list[Member]:
        return MemberSearch(self, Module).find_members()

    def _find_leaves(self) -> list[tuple[str, Value]]:
        """Return `(name, Value)` pairs. A shared Value is listed under each of its names."""
        return [(name, item) for name, item, _ in self._find_members() if isinstance(item, Value)]

    def extra_repr(self) -> str:
        """Describe the module's hyperparameters. A subclass may override this.

        Returns:
            The text that `repr` prints between the parentheses.
        """
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._repr_attributes)

    def __repr__(self) -> str:
        return format_summary(self)


install_advice(Module, MODULE_ADVICE)


def _get_depth(name: str) -> int:
    return name.count(".") + bool(name)
