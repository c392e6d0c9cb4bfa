"""The column names of the frame that a model was trained on.

A module holds them as one JSON string, so pickles and copies keep them and a search for weights
does not visit each name. It is a list, or for several inputs a dict of lists by input name.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_ml.nn.module import Module
from tinygrad_ml.training.frames import (
    ColumnNames,
    get_column_names,
    is_frame,
    validate_column_names,
)
from tinygrad_ml.training.history import History
from tinygrad_ml.training.structures import flatten_data

_ATTRIBUTE = "_training_column_names"
_METADATA_KEY = "tinygrad_ml.columns"


def validate_prediction_columns(model: Any, x: Any) -> None:
    """Raise ValueError if a frame in `x` contradicts the training columns of `model`."""
    function = inspect.unwrap(model)
    owner = getattr(function, "__self__", function)
    if type(x) is np.ndarray or not isinstance(owner, Module):
        return
    for name, frame, expected in _pair_frames(owner, x):
        # Another method, such as a decoder, may take other columns.
        is_forward = function in (owner, owner.forward, owner.__call__)
        if is_forward or set(expected) <= set(get_column_names(frame) or ()):
            validate_column_names(frame, expected, name)


def validate_training_columns(model: Module, x: Any) -> None:
    """Raise ValueError if a frame has as many columns as in the last `fit`, under other names.

    With another column count, the first layer has been replaced or rejects `x` itself.
    """
    for name, frame, expected in _pair_frames(model, x):
        if len(frame.columns) == len(expected):
            validate_column_names(frame, expected, name)


def _pair_frames(model: Module, x: Any) -> list[tuple[str, Any, ColumnNames]]:
    """Return the name, the frame and the training columns of each input that has both."""
    stored = _get_stored_names(model)
    leaves = flatten_data(x, "x")[1] if stored else {}
    return [(name, leaves[name], stored[name]) for name in stored if is_frame(leaves.get(name))]


@contextmanager
def record_training_columns(model: Module, x: Any, history: History) -> Iterator[None]:
    """Store the column names of `x` on `model`, unless the block raises in its first epoch."""
    previous, epoch_count = vars(model).get(_ATTRIBUTE), history.epochs
    stored = _get_stored_names(model)
    names: dict[str, Any] = {}
    for name, leaf in flatten_data(x, "x")[1].items():
        if is_frame(leaf):
            names[name] = get_column_names(leaf)
        elif name in stored and np.shape(leaf)[1:] == (len(stored[name]),):
            names[name] = stored[name]
    _store_names(model, json.dumps(names.get("x", names)) if names else None)
    try:
        yield
    except Exception:
        if history.epochs == epoch_count:
            _store_names(model, previous)
        raise


def collect_column_metadata(model: Module) -> dict[str, str]:
    """Return the file metadata for the training columns of `model` and of its submodules."""
    texts = {path: vars(module).get(_ATTRIBUTE) for path, module in model.named_modules()}
    stored = {path: json.loads(text) for path, text in texts.items() if text is not None}
    return {_METADATA_KEY: json.dumps(stored)} if stored else {}


def restore_column_metadata(model: Module, metadata: dict[str, str]) -> None:
    """Replace the training columns of `model` and of its submodules with those in `metadata`."""
    stored = json.loads(metadata.get(_METADATA_KEY, "{}"))
    for path, module in model.named_modules():
        _store_names(module, json.dumps(stored[path]) if path in stored else None)


def _get_stored_names(module: Module) -> dict[str, ColumnNames]:
    text = vars(module).get(_ATTRIBUTE)
    stored = {} if text is None else json.loads(text)
    by_input = stored if isinstance(stored, dict) else {"x": stored}
    return {name: tuple(columns) for name, columns in by_input.items()}


def _store_names(module: Module, stored: str | None) -> None:
    if stored is None:
        vars(module).pop(_ATTRIBUTE, None)
    else:
        vars(module)[_ATTRIBUTE] = stored  # also works on a frozen dataclass
