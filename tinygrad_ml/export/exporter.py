"""`export_onnx`."""

import os
from collections.abc import Callable
from typing import Any

from tinygrad_ml._extras import require
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.tracing.errors import make_unsupported_error
from tinygrad_ml.export.probing import convert_function
from tinygrad_ml.export.signature import BatchAxes, Signature
from tinygrad_ml.training.files import PathLike, write_atomically
from tinygrad_ml.training.model_columns import validate_prediction_columns


def export_onnx(
    model: Callable[..., Any], example: Any, path: PathLike, *, batch_axis: BatchAxes = 0
) -> None:
    """Write `model` in eval mode to an ONNX file that takes any batch size.

    The model keeps its weights, attributes and mode. If the export fails, `path` is unchanged.

    Args:
        model: A module, a module's method, or any function that `jit` can trace. It may return
            tuples, lists and dicts.
        example: An input array, a tuple of positional arguments or a dict of keyword arguments.
            It sets the dtypes and all sizes but the batch size.
        path: The file to write.
        batch_axis: The axis of the inputs whose size may vary, or None to fix their shapes. A
            tuple or a dict like `example` gives each input its own.

    Raises:
        CompileError: If an operation has no ONNX form, the result depends on random numbers or
            changing state, or no one graph fits every batch size. It names the user's line.
        TypeError: If `model` is not callable or returns no arrays, or `example` is not numeric.
        ValueError: If the inputs differ in batch size, or `batch_axis` does not fit them.
        ImportError: If the `onnx` extra is not installed.

    >>> import tempfile
    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> model, example = tg.nn.MLP(2, [8, 3]), np.zeros((1, 2), np.float32)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tg.export_onnx(model, example, f"{directory}/mlp.onnx")
    """
    require("onnx", "onnx")
    path = os.fspath(path)
    if not callable(model):
        raise TypeError(f"model must be a module or a function, but is a {type(model).__name__}")
    if mode.trace is not None:
        raise make_unsupported_error("export_onnx")
    validate_prediction_columns(model, example)
    signature, snapshot = Signature(model, example, batch_axis), Snapshot({"model": model})
    try:
        onnx_model = convert_function(signature, snapshot)
    finally:
        snapshot.restore()  # a forward may store tracers, as in `self.attention = weights`
    write_atomically(path, onnx_model.SerializeToString())
