"""`save` and `load`.

The model's tensors have PyTorch's names, so a file without other tensors loads there unchanged.
All other tensors have names that begin with "_optimizer/" or "_fit/".
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tinygrad_ml.engine import random
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.state import IncompatibleKeys, prepare_load
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.state import StateEntry, find_entries
from tinygrad_ml.training import files
from tinygrad_ml.training.files import PathLike, Tensors
from tinygrad_ml.training.model_columns import collect_column_metadata, restore_column_metadata

FIT_PREFIX = "_fit/"
OPTIMIZER_PREFIX = "_optimizer/"
_TRAINING_KEY = "tinygrad_ml.training"

type Models = Module | Mapping[str, Module]
type Optimizers = Optimizer | Mapping[str, Optimizer] | None


def save(path: PathLike, model: Models, optimizer: Optimizers = None) -> None:
    """Write the model's weights and buffers to a safetensors file, atomically.

    With `optimizer`, the file also holds its state, its schedules and the random state, which is
    enough to resume training.

    Args:
        path: The file to write. Missing directories are created.
        model: A module, or a dict of modules.
        optimizer: An optimiser, or a dict of them.

    Raises:
        TypeError: If an argument has the wrong type, as when `path` is not first.
        ValueError: If two weights have one name, or `optimizer` trains a Value outside `model`.

    >>> import tempfile
    >>> import tinygrad_ml as tg
    >>> trained, fresh = tg.nn.Linear(2, 1), tg.nn.Linear(2, 1)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tg.save(f"{directory}/model.safetensors", trained)
    ...     skipped = tg.load(f"{directory}/model.safetensors", fresh)
    >>> bool((fresh.weight.data == trained.weight.data).all())
    True
    """
    files.write(path, *SavedState(path, model, optimizer).collect())


def load(
    path: PathLike, model: Models, optimizer: Optimizers = None, *, strict: bool = True
) -> IncompatibleKeys:
    """Load `model` from a file written by `save`, by `fit`, or from PyTorch by safetensors.

    See `save` for an example.

    Args:
        path: The file to read.
        model: A module, or a dict of modules.
        optimizer: An optimiser, or a dict of them. Its state and its settings are restored, and
            so is the random state.
        strict: Whether a weight or buffer that only the file or only the model has is an error.
            Shapes must match in either case, and so must `optimizer`.

    Returns:
        The named tuple `(missing_keys, unexpected_keys)` of the names that were skipped.

    Raises:
        FileNotFoundError: If `path` does not exist.
        TypeError: If an argument has the wrong type, as when `path` is not first.
        ValueError: If the file is damaged or does not match. Nothing is changed.
    """
    return SavedState(path, model, optimizer).restore(*files.read(path), strict)


class _ModuleDict(Module):
    """A dict of modules as one, named as in PyTorch's ModuleDict."""

    def __init__(self, models: dict[str, Module]) -> None:
        self.models = models

    def _list_members(self) -> Iterable[tuple[Any, Any]]:
        return self.models.items()


class SavedState:
    """A model and its optimisers, converted to and from the contents of the file at `path`."""

    def __init__(self, path: PathLike, model: Models, optimizer: Optimizers) -> None:
        if not isinstance(path, str | os.PathLike):
            hint = " The path comes first: tg.save(path, model), tg.load(path, model)."
            raise TypeError(
                f"path must be a str or os.PathLike, got a {type(path).__name__}."
                + (hint if isinstance(path, Module | Mapping) else "")
            )
        self.path = path
        models = _as_named_dict(model, Module, "model")
        self.model = _ModuleDict(models) if isinstance(model, Mapping) else model
        self.optimizers = (
            {} if optimizer is None else _as_named_dict(optimizer, Optimizer, "optimizer")
        )
        self._describe_optimizers()  # raises before any training

    def _describe_optimizers(self) -> dict[str, str]:
        return {name: self._describe_optimizer(item) for name, item in self.optimizers.items()}

    def _describe_optimizer(self, optimizer: Optimizer) -> str:
        """Return the class, schedules and parameter order of `optimizer`: its state is by index."""
        names = {leaf: name for name, leaf in self.model._find_leaves()}
        if not all(param in names for param in optimizer.params):
            raise ValueError(
                "the optimizer trains a Value that is not in the model, so a file could not "
                "restore it. Keep it in an attribute of the model."
            )
        class_names = [type(part).__name__ for part in (optimizer, *optimizer.schedules)]
        groups = [", ".join(map(names.__getitem__, g["params"])) for g in optimizer.param_groups]
        return f"{' with '.join(class_names)} on {' | '.join(groups)}"

    def collect(self) -> tuple[Tensors, dict[str, str]]:
        """Return the tensors and the metadata to write."""
        tensors = self.model.state_dict()
        for name in tensors:
            if name.startswith((OPTIMIZER_PREFIX, FIT_PREFIX)) or name == "__metadata__":
                raise ValueError(f"the weight's name '{name}' is reserved in a file: rename it")
        metadata = collect_column_metadata(self.model)
        if not self.optimizers:
            return tensors, metadata
        for name, optimizer in self.optimizers.items():
            tensors |= add_prefix(f"{OPTIMIZER_PREFIX}{name}/", optimizer.state_dict())
        training = {"optimizers": self._describe_optimizers(), "random": random.get_state()}
        return tensors, metadata | {_TRAINING_KEY: json.dumps(training)}

    def restore(
        self, tensors: Tensors, metadata: dict[str, str], strict: bool = True
    ) -> IncompatibleKeys:
        """Load `tensors` and `metadata`, or raise ValueError and change nothing."""
        weights = {name: tensors[name] for name in get_weight_names(tensors)}
        with rollback_on_error(self.model, *self.optimizers.values()), wrap_load_errors(self.path):
            for name, _ in self.model._find_leaves():
                if name not in weights and metadata.get(name) in weights:
                    weights[name] = weights[metadata[name]]  # how `save_model` records a tie
            try:
                if self.optimizers:  # first, as an entry that loading adds to a model is not undone
                    self._restore_training(tensors, metadata)
            except ValueError:
                prepare_load(self.model, weights, strict)  # if the model differs, that is the cause
                raise
            skipped = IncompatibleKeys([], [])
            if strict:  # a subclass's method may lack the parameter and the result
                self.model.load_state_dict(weights)
            else:
                skipped = self.model.load_state_dict(weights, strict=False)
            restore_column_metadata(self.model, metadata)
        return skipped

    def validate_optimizers(self, metadata: dict[str, str]) -> None:
        """Raise ValueError unless the file has these optimisers, schedules and parameters."""
        if _TRAINING_KEY not in metadata:
            raise ValueError("it holds no optimizer. Load the model alone.")
        training = json.loads(metadata[_TRAINING_KEY])
        if training["optimizers"] != (descriptions := self._describe_optimizers()):
            raise ValueError(
                f"its optimizer is {_format_descriptions(training['optimizers'])}, but this one is "
                f"{_format_descriptions(descriptions)}. Create the same optimizer, "
                "parameter groups and schedules before loading."
            )

    def _restore_training(self, tensors: Tensors, metadata: dict[str, str]) -> None:
        self.validate_optimizers(metadata)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(select_prefix(f"{OPTIMIZER_PREFIX}{name}/", tensors))
        random.set_state(tuple(json.loads(metadata[_TRAINING_KEY])["random"]))


@contextmanager
def rollback_on_error(model: Module, *optimizers: Optimizer) -> Iterator[None]:
    """If the block raises an error, restore `model`, `optimizers` and the random state."""
    weights = {leaf for _, leaf in model._find_leaves()}.union(
        *[optimizer.params for optimizer in optimizers]
    )
    entries = [StateEntry(weight, None) for weight in weights]
    for optimizer in optimizers:
        entries += find_entries(optimizer, require_names=False).values()
    snapshot = [(entry, entry.read()) for entry in entries]
    random_state = random.get_state()
    try:
        yield
    except Exception:
        for entry, array in snapshot:
            entry.write(array)
        random.set_state(random_state)
        raise


@contextmanager
def wrap_load_errors(path: PathLike) -> Iterator[None]:
    """Convert any error about the contents of a file to a ValueError that names `path`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load {path}: it is damaged ({error!r})") from error


def get_weight_names(tensors: Tensors) -> list[str]:
    """Return the names in `tensors` that are the model's own."""
    return [name for name in tensors if not name.startswith((OPTIMIZER_PREFIX, FIT_PREFIX))]


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with `prefix`, with it removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _as_named_dict(parts: object, cls: type, argument: str) -> dict[str, Any]:
    named = dict(parts) if isinstance(parts, Mapping) else {"main": parts}
    for part in named.values():
        if not isinstance(part, cls):
            raise TypeError(
                f"{argument} must be of type {cls.__name__}, or a dict of them, but holds a "
                f"{type(part).__name__}. Pass the {argument} itself, not its state_dict()."
            )
    return {str(name): part for name, part in named.items()}


def _format_descriptions(descriptions: dict[str, str]) -> str:
    return "; ".join(f"{name}: {text:.200}" for name, text in descriptions.items())
