"""Runs a model eagerly on a fixed sample of rows, with the weights of a snapshot."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core.modes import evaluation_mode, mode, override_mode
from tinygrad_ml.engine.random import use_private_stream
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value, make_node
from tinygrad_ml.nn.call_recording import record_module_calls
from tinygrad_ml.nn.module import Module, Parameter
from tinygrad_ml.training.examples import Examples
from tinygrad_ml.training.frames import ColumnNames
from tinygrad_ml.training.history import History
from tinygrad_ml.training.layer_history import Record
from tinygrad_ml.training.layer_statistics import compute_statistics, find_layers
from tinygrad_ml.training.loop import to_native_dtype
from tinygrad_ml.training.steps import Loss, make_batch_loss
from tinygrad_ml.training.structures import call_model
lazy from tinygrad_ml.checking.sandbox import RollbackObserver
lazy from tinygrad_ml.compiler.frontend import guards
lazy from tinygrad_ml.viz.decision_boundary import classify_grid, make_grid
lazy from tinygrad_ml.viz.neurons.extraction import extract_network
lazy from tinygrad_ml.viz.neurons.render import MAX_UNIT_COUNT

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 32, 256
_MAX_POINT_COUNT, _MAX_CLASS_COUNT = 400, 10  # of the plot of the decision regions
_RESOLUTION, _SCALAR_RESOLUTION = 48, 14  # of the grid; a scalar network takes one row at a time
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Snapshot(NamedTuple):
    """The data of `LayerProbe.leaves` after an epoch, and before that epoch's last step."""

    epoch: int
    data: list[Any]
    previous_data: list[Any] | None
    requires_grad: list[bool]


class LayerProbe:
    """Measures snapshots of `model`, and leaves every Value and random generator unchanged."""

    def __init__(
        self,
        model: Module,
        loss: Loss,
        trained: Sequence[Value],
        examples: Examples,
        batch_size: int,
        feature_names: ColumnNames | None,
        history: History,
    ) -> None:
        self._model, self._loss, self._format = model, loss, examples.batch_format
        self._feature_names, self._history = feature_names, history
        self.leaves = [*dict.fromkeys([*(leaf for _, leaf in model._find_leaves()), *trained])]
        self._module_modes: dict[int | None, bool] = {}
        sample_size = min(max(batch_size, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
        self._batch = _sample_rows(examples, sample_size)
        has_two_features = (
            examples.arrays[0].shape[1:] == (2,) and not self._format.describe_nesting()
        )
        self._points = _sample_rows(examples, _MAX_POINT_COUNT) if has_two_features else None

    def store_modes(self) -> None:
        """Store which modules `fit` has put in train mode."""
        self._module_modes = mode.module_modes or {}

    def copy_data(self) -> list[Any]:
        """Return a copy of the data of each leaf."""
        return [x if type(x := leaf._data) is float else x.copy("K") for leaf in self.leaves]

    def take_snapshot(self, epoch: int, previous_data: list[Any] | None) -> Snapshot:
        """Return a snapshot of the current weights."""
        requires_grad = [leaf.requires_grad for leaf in self.leaves]
        return Snapshot(epoch, self.copy_data(), previous_data, requires_grad)

    def copy_modules(self) -> bool:
        """Continue with copies of the model and the loss, which share the leaves.

        Returns:
            Whether the copies are self-contained. They are not if copying failed, as it does for
            a lock, or if they call a user's function, whose closure and globals are not copied.
        """
        memo: dict[int, Any] = {id(leaf): leaf for leaf in self.leaves}
        try:
            self._model, self._loss = copy.deepcopy((self._model, self._loss), memo)
        except Exception:
            return False
        modes = self._module_modes
        self._module_modes = modes | {id(memo[key]): modes[key] for key in modes if key in memo}
        return not self._has_user_code()

    def _has_user_code(self) -> bool:
        parts = [self._loss, *self._model.modules()]
        parts += [
            x for part in parts for x in getattr(part, "__dict__", {}).values() if callable(x)
        ]
        return not all(str(getattr(x, "__module__", "")).startswith("tinygrad_ml.") for x in parts)

    def compute_loss(self, snapshot: Snapshot) -> float:
        """Return the loss on the sample, or infinity if that fails or is not finite."""
        with suppress(Exception), self._load_snapshot(snapshot):  # `measure` reports the error
            return min(math.inf, self._run_forward()[1].item())
        return math.inf

    def measure(self, snapshots: Sequence[Snapshot]) -> tuple[list[Record], dict[str, Any]]:
        """Return a record of each snapshot, and the entries of the `LayerHistory` description."""
        description: dict[str, Any] = {"feature names": self._feature_names, "error": None}
        try:
            records = [self._measure_snapshot(snapshot, description) for snapshot in snapshots]
        except Exception as error:  # it must not end the training run
            return [], {"error": f"{type(error).__name__}: {error}"}
        return records, description

    def _measure_snapshot(self, snapshot: Snapshot, description: dict[str, Any]) -> Record:
        with self._load_snapshot(snapshot):
            layers = find_layers(self._model)
            description["names"] = [layer.name for layer in layers]
            description["labels"] = [layer.label for layer in layers]
            with record_module_calls() as calls:
                prediction, loss = self._run_forward()
            roots = tuple([x for x in get_leaves(prediction) if isinstance(x, Value)])
            nodes = topological_order(make_node(0.0, None, roots))[:-1]
            previous_data = None
            if snapshot.previous_data is not None:
                previous_data = dict(zip(self.leaves, snapshot.previous_data, strict=True))
            flags = zip(self.leaves, snapshot.requires_grad, strict=True)
            frozen = {leaf for leaf, requires_grad in flags if not requires_grad}
            statistics = compute_statistics(layers, calls, nodes, loss, previous_data, frozen)
            record = {"epoch": np.array(snapshot.epoch), "statistics": statistics}
        # The forward pass has updated buffers, such as running means.
        with self._load_snapshot(snapshot), evaluation_mode():
            with suppress(ValueError):  # the model is not a chain of dense layers
                record |= self._extract_dense_layers(description)
            # It may reject the grid, as an embedding does, or its outputs may not be class scores.
            with suppress(ValueError, IndexError, TypeError):
                record |= self._predict_regions(nodes, description)
        return record

    def _run_forward(self) -> tuple[Any, Value]:
        x, y, weights = self._format.unpack_batch(self._batch)
        prediction = call_model(self._model, x)
        return prediction, make_batch_loss(self._loss, weights is not None)(prediction, y, weights)

    def _extract_dense_layers(self, description: dict[str, Any]) -> Record:
        x = self._format.unpack_batch([array[:2] for array in self._batch])[0]
        if not isinstance(prediction := call_model(self._model, x), Value):
            return {}
        layers, record = extract_network(prediction, None, None, 0).layers, {}
        description["dense layers"] = [(layer.weight.shape, layer.activation) for layer in layers]
        for index, layer in enumerate(layers):
            record[f"weight.{index}"] = np.array(layer.weight[:MAX_UNIT_COUNT, :MAX_UNIT_COUNT])
            if layer.bias is not None:
                record[f"bias.{index}"] = np.array(layer.bias[:MAX_UNIT_COUNT])
        return record

    def _predict_regions(self, nodes: list[Value], description: dict[str, Any]) -> Record:
        if self._points is None or (labels := _get_class_labels(self._points[1])) is None:
            return {}
        points = self._points[0].astype(float)
        is_scalar = 2 * sum(not node.shape for node in nodes) > len(nodes)
        grid = make_grid(points, _SCALAR_RESOLUTION if is_scalar else _RESOLUTION)
        # As a function, a module that contains scalar neurons still gets whole batches.
        prediction = classify_grid(lambda x: self._model(x), grid, np.unique(labels), None)
        description["points"], description["point labels"] = points.tolist(), labels.tolist()
        margins = np.broadcast_to(prediction.margin, len(grid))
        return {
            "classes": prediction.predicted.astype(np.int8),
            "margins": (margins / margins.max()).clip(1e-7).astype(np.float16),
        }

    @contextmanager
    def _load_snapshot(self, snapshot: Snapshot) -> Iterator[None]:
        """Give the leaves the data of `snapshot`, and undo every side effect of the block."""
        with ExitStack() as stack:
            if not self._history.compiled:  # only an eager step can mutate Python objects
                stack.callback(guards.Snapshot({"model": self._model, "loss": self._loss}).restore)
            stack.enter_context(RollbackObserver().activate())
            stack.enter_context(use_private_stream(0))
            stack.enter_context(override_mode(module_modes=dict(self._module_modes)))
            stack.enter_context(np.errstate(all="ignore"))
            for leaf, data, requires_grad in zip(
                self.leaves, snapshot.data, snapshot.requires_grad, strict=True
            ):
                storage.write(leaf, "_data", storage.copy_as_float(data, np.result_type(data)))
                # A frozen layer needs a graph too, in which its activation function is found.
                if leaf.requires_grad != (
                    needs_graph := requires_grad or isinstance(leaf, Parameter)
                ):
                    stack.callback(setattr, leaf, "requires_grad", leaf.requires_grad)
                    leaf.requires_grad = needs_graph
            yield


def _sample_rows(examples: Examples, count: int) -> list[np.ndarray]:
    """Return about `count` rows of each array, spread so that no period in the data aliases."""
    indices = examples.row_indices
    if len(indices) > count:
        offsets = np.arange(count) + np.arange(count) * _GOLDEN_RATIO % 1
        indices = indices[(offsets * len(indices) / count).astype(int)]
    return [to_native_dtype(array[indices]) for array in examples.arrays]


def _get_class_labels(targets: np.ndarray) -> np.ndarray | None:
    """Return `targets` as a vector of small integers, or None if they are not class labels."""
    if (
        targets.ndim > 2
        or (targets != np.round(targets.astype(float))).any()
        or np.abs(targets.astype(float)).max() > 127
    ):
        return None
    if targets.size > len(targets):
        is_one_hot = (targets.sum(axis=1) == 1).all() and targets.min() == 0
        return targets.argmax(axis=1) if is_one_hot else None
    labels = targets.ravel().astype(int)
    return labels if 1 < len(np.unique(labels)) <= _MAX_CLASS_COUNT else None
