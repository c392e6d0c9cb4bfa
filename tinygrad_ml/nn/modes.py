"""Train and eval mode: a flag on each module, which `fit` and `predict` override per thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from tinygrad_ml.engine.core.modes import mode, override_mode

# What put a module in eval mode: a call on the module, a call on a module that contains it, or
# `fit`. "partial" marks a model in eval mode of which `fit` trained only some submodules.
type ModeSource = Literal["self", "parent", "fit", "partial"]


class TrainingModeMixin:
    """The `training` flag of `Module`, and the methods that set it."""

    _training_flag = True  # private, so that compiled functions guard it on no built-in class
    _mode_source: ModeSource | None = None

    def modules(self) -> list[Any]:
        raise NotImplementedError

    @property
    def training(self) -> bool:
        """Whether the module is in train mode, as the current thread sees it."""
        overrides = mode.module_modes
        if overrides is None:
            return self._training_flag
        return overrides.get(id(self), overrides.get(None, self._training_flag))

    @training.setter
    def training(self, is_training: bool) -> None:
        if isinstance(is_training, property):  # a dataclass field named `training`, at its default
            return
        overrides = mode.module_modes
        if overrides is None or not (id(self) in overrides or None in overrides):
            _store_flag(self, is_training)
            if not is_training:
                _record_source(self, "self")
        elif self.training != is_training:
            overrides[id(self)] = is_training

    def train(self, mode: bool = True) -> Self:
        """Switch this module and its submodules to train mode.

        In train mode, dropout is active and batch normalisation updates its running statistics.

        Args:
            mode: False switches to eval mode instead.

        Returns:
            This module.
        """
        for module in self.modules():
            is_pinned = _is_pinned(module)
            object.__setattr__(module, "training", mode)  # it may be a frozen dataclass
            if not (mode or is_pinned or module is self):
                _record_source(module, "parent")
        return self

    def eval(self) -> Self:
        """Switch this module and its submodules to eval mode.

        Called on a submodule, it also keeps that submodule in eval mode during `fit`, until
        `train()` is called on the submodule or on the model.

        Returns:
            This module.
        """
        return self.train(False)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(default := vars(cls).get("training"), bool):  # it would hide the property
            cls._training_flag = default
            del cls.training

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, content in slots.items():
            object.__setattr__(self, name, content)
        if "training" in vars(self):  # where pickles of release 0.1.0 have the flag
            _store_flag(self, vars(self).pop("training"))


@contextmanager
def training_mode(model: TrainingModeMixin, modules: list[Any] | None = None) -> Iterator[None]:
    """Put `model` in train mode for the current thread, and in eval mode for others and afterwards.

    The submodules on which the user has called `eval()` stay in eval mode. `modules` is
    `model.modules()`, if the caller already has it.
    """
    modules = modules or model.modules()
    frozen_ids = _find_frozen_ids(modules)
    for module in modules:
        _store_flag(module, False)
        if id(module) not in frozen_ids:
            _record_source(module, "fit")
    if id(model) in frozen_ids:
        _record_source(model, "partial")

    # Calling the inherited methods would only traverse the model again, in every epoch.
    is_customized = any(
        getattr(getattr(model, name), "__func__", None) is not getattr(TrainingModeMixin, name)
        for name in ("train", "eval")
    )
    overrides: dict[int | None, bool] = dict.fromkeys(map(id, modules), not is_customized)
    with override_mode(module_modes=overrides):
        if is_customized:
            model.train()
        overrides.update(dict.fromkeys(frozen_ids, False))
        try:
            yield
        finally:
            if is_customized:
                model.eval()
                for module in modules:
                    _store_flag(module, overrides[id(module)])


def _find_frozen_ids(modules: list[Any]) -> set[int]:
    """Return the ids of those `modules` that stay in eval mode. The first is the root."""
    model, *submodules = modules
    pinned = [submodule for submodule in submodules if _is_pinned(submodule)]
    if _is_pinned(model):
        if len(pinned) == len(submodules):  # a loop has called eval() on every module
            return set()
        if any(_was_set_to_train(submodule) for submodule in submodules):
            pinned = [model]  # as after model.eval() and model.head.train()
    elif model._mode_source == "partial":
        pinned = [model]
    return {
        id(module)
        for root in pinned
        for module in root.modules()
        if not module._training_flag and module._mode_source != "fit"
    }


def _is_pinned(module: TrainingModeMixin) -> bool:
    """Return whether the user put `module` itself, not an ancestor, in eval mode."""
    return not module._training_flag and module._mode_source == "self"


def _was_set_to_train(module: TrainingModeMixin) -> bool:
    """Return whether the user put `module` in train mode explicitly, not by default."""
    return vars(module).get("_training_flag", False) and module._mode_source != "fit"


def _store_flag(module: TrainingModeMixin, is_training: bool) -> None:
    object.__setattr__(module, "_training_flag", is_training)


def _record_source(module: TrainingModeMixin, source: ModeSource) -> None:
    # A traced function may switch modes and switch back, but must leave no other change.
    if mode.trace is None and mode.module_modes is None:
        object.__setattr__(module, "_mode_source", source)
