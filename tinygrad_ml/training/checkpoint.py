"""The file from which `fit` resumes a run."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.nn.activations import Lambda
from tinygrad_ml.nn.module import Module
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.training import files
from tinygrad_ml.training.examples import Examples
from tinygrad_ml.training.history import History
from tinygrad_ml.training.layer_history import LayerHistory
from tinygrad_ml.training.saving import (
    FIT_PREFIX,
    OPTIMIZER_PREFIX,
    SavedState,
    add_prefix,
    get_weight_names,
    select_prefix,
    wrap_load_errors,
)
from tinygrad_ml.training.settings import OptimizerSettings
from tinygrad_ml.training.stopping import EarlyStopping

_FIT_KEY = "tinygrad_ml.fit"
_LAYERS_KEY = "tinygrad_ml.layers"
_LAYERS_PREFIX = f"{FIT_PREFIX}layers/"
_LATEST_PREFIX = f"{FIT_PREFIX}latest/"
_METRICS_PREFIX = f"{FIT_PREFIX}metrics/"


class Checkpoint:
    """The contents that `save` writes, plus the history and the identity of the run.

    The weights under the model's own names are those that `fit` would return, so `load` gets the
    best ones under early stopping. The latest weights, from which training resumes, are then
    stored under `_LATEST_PREFIX`.
    """

    def __init__(
        self,
        path: files.PathLike,
        model: Module,
        optimizer: Optimizer,
        examples: Examples,
        validation: Examples | float | None,
        history: History,
        early_stopping: EarlyStopping,
        callbacks: Sequence[Callable[..., Any]],
    ) -> None:
        self.callbacks = callbacks
        self.groups_duplicates = True  # False for a run whose validation split began without that
        self.is_stopped = False  # whether one of `callbacks` ended the run in the file
        self.path, self.model, self.history = path, model, history
        self.early_stopping = early_stopping
        self.state = SavedState(path, model, optimizer)
        self.optimizer_settings = OptimizerSettings(path, optimizer, callbacks)
        self.identity = {
            "model layers": [_get_layer_name(module) for module in model.modules()],
            "data": examples.compute_fingerprint(),
            "validation data": (
                validation.compute_fingerprint() if isinstance(validation, Examples) else validation
            ),
            "metrics": sorted(history.metrics),
        }
        self.settings = {
            f"{name}.{setting}".lstrip("."): repr(getattr(module, setting))
            for name, module in model.named_modules()
            for setting in _list_settings(module)
        }

    def write(self, stopped_by: Sequence[Callable[..., Any]] = ()) -> None:
        """Write the file. `stopped_by` has the callbacks that ended the run at this epoch."""
        history = self.history
        tensors, metadata = self.state.collect()
        best = self.early_stopping.best_weights
        if best is not None:
            latest = {name: tensors.pop(name) for name in get_weight_names(tensors)}
            tensors |= add_prefix(_LATEST_PREFIX, latest) | best
        curves = {"loss": history.loss, "val_loss": history.val_loss}
        curves |= {f"metrics/{name}": curve for name, curve in history.metrics.items()}
        tensors |= add_prefix(FIT_PREFIX, {name: np.array(curve) for name, curve in curves.items()})
        record: dict[str, Any] = {"best_epoch": history.best_epoch, "compiled": history.compiled}
        record |= self.identity | {"settings": self.settings}
        record["optimizer settings"] = self.optimizer_settings.initial
        record["groups duplicates"] = self.groups_duplicates
        record["stopped by"] = [_get_callback_name(callback) for callback in stopped_by]
        if history.layers is not None:
            layer_tensors, metadata[_LAYERS_KEY] = history.layers._export_tensors()
            tensors |= add_prefix(_LAYERS_PREFIX, layer_tensors)
        files.write(self.path, tensors, metadata | {_FIT_KEY: json.dumps(record)})

    def resume(self) -> None:
        """Restore the run from the file, if it exists."""
        if os.path.exists(self.path):
            self._restore(*files.read(self.path))
        files.remove_temporary_files(self.path)
        self.optimizer_settings.mark_used()

    def _restore(self, tensors: files.Tensors, metadata: dict[str, str]) -> None:
        history, latest = self.history, select_prefix(_LATEST_PREFIX, tensors)
        best = {name: tensors[name] for name in get_weight_names(tensors)}
        with wrap_load_errors(self.path):
            record = self._read_run_metadata(metadata)
            self.state.validate_optimizers(metadata)
            self.optimizer_settings.validate_unchanged(
                record.get("optimizer settings"), select_prefix(f"{OPTIMIZER_PREFIX}main/", tensors)
            )
            names = {_get_callback_name(callback) for callback in self.callbacks}
            self.is_stopped = not names.isdisjoint(record.get("stopped by", ()))
            self.groups_duplicates = record.get("groups duplicates", False)
            history.loss = tensors[f"{FIT_PREFIX}loss"].tolist()
            history.val_loss = tensors[f"{FIT_PREFIX}val_loss"].tolist()
            history.metrics = {
                name: tensors[_METRICS_PREFIX + name].tolist() for name in history.metrics
            }
            history.compiled = record["compiled"]
            if _LAYERS_KEY in metadata:
                history.layers = LayerHistory()
                history.layers._import_tensors(
                    select_prefix(_LAYERS_PREFIX, tensors), metadata[_LAYERS_KEY]
                )
            if latest and self.early_stopping.patience is not None:
                history.best_epoch = record["best_epoch"]
                self.early_stopping.best_weights = best
        if latest:
            tensors = {name: tensors[name] for name in tensors.keys() - best.keys()} | latest
        self.state.restore(tensors, metadata)

    def _read_run_metadata(self, metadata: dict[str, str]) -> dict[str, Any]:
        """Return the JSON record of the run, or raise ValueError if it is another run's."""
        advice = (
            "Pass another checkpoint path. To start from these weights, call "
            "tg.load(path, model) first."
        )
        if _FIT_KEY not in metadata:
            raise ValueError(f"it was not written by fit, so there is no run to resume. {advice}")
        record = json.loads(metadata[_FIT_KEY])
        identity = dict(self.identity)
        if files.is_version_1(metadata):  # it lists the direct modules only
            members = self.model._find_members()
            direct_ids = {id(item) for _, item, is_direct in members if is_direct}
            modules = [module for module in self.model.modules()[1:] if id(module) in direct_ids]
            identity["model layers"] = [
                _get_layer_name(module) for module in (self.model, *modules)
            ]
        for key, expected in identity.items():
            if record[key] != expected:
                detail = f" ({record[key]}, not {expected})" if type(expected) is list else ""
                raise ValueError(
                    f"it is a checkpoint of a run with other {key}{detail:.400}. {advice}"
                )
        for name, stored in record["settings"].items():
            if (current := self.settings.get(name, stored)) != stored:
                raise ValueError(
                    f"it is a checkpoint of another model, whose {name} is {stored:.60} and not "
                    f"{current:.60}. {advice}"
                )
        return record


def _list_settings(module: Module) -> list[str]:
    """Return the printed attributes, and the plain ones that a built-in constructor sets."""
    names = dict.fromkeys(module._repr_attributes)
    for cls in type(module).__mro__:
        if cls.__module__.startswith("tinygrad_ml.") and "__init__" in vars(cls):
            for name in vars(cls)["__init__"].__code__.co_varnames:
                value = vars(module).get(name, module)
                if name != "inplace" and isinstance(value, int | float | str | tuple | None):
                    names[name] = None
    return list(names)


def _get_callback_name(callback: Callable[..., Any]) -> str:
    return getattr(callback, "__qualname__", type(callback).__qualname__)


def _get_layer_name(module: Module) -> str:
    return module.extra_repr() if isinstance(module, Lambda) else type(module).__name__
