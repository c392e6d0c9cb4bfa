"""The per-layer record of a run, which `fit(record_layers=True)` keeps."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.pickling import StablePickle
lazy from tinygrad_ml.viz import animation, layer_plots
lazy from tinygrad_ml.viz.decision_boundary import GridPrediction
lazy from tinygrad_ml.viz.neurons.network import DenseLayer, Network

# The arrays of one epoch. These keys are stored in pickles and checkpoints:
#   epoch                   ()
#   statistics              (3, layer_count), in the order of `_STATISTIC_TITLES`
#   weight.<i>, bias.<i>    the drawn corner of each dense layer, if the model is an MLP
#   classes, margins        the prediction on a grid, for a classifier of two features
type Record = dict[str, np.ndarray]

_STATISTIC_TITLES = ("activation RMS", "gradient RMS", "update / weight")
_MAX_FRAME_COUNT = 48


class LayerHistory(StablePickle):
    """Statistics of each layer at a selection of epochs. `fit` creates it as `history.layers`.

    Each statistic maps a layer's name to an array with one entry per entry of `epochs`. NaN marks
    what is undefined, such as the update before the first step or a frozen layer's gradient.

    >>> import tinygrad_ml as tg
    >>> model, x = tg.nn.MLP(2, [4, 2]), [[0, 1], [1, 0]]
    >>> layers = tg.fit(model, x, loss=tg.nn.mse_loss, epochs=3, record_layers=True).layers
    >>> layers.epochs, list(layers.gradient_rms)
    (array([0, 1, 2, 3]), ['0', '2'])
    """

    _measure_pending: Callable[[], None] | None = None  # set while the recorder has snapshots

    def __init__(self) -> None:
        self._records: list[Record] = []
        # JSON data: "names", "labels", "dense layers", "points", "point labels", "feature names",
        # and the "error" of the last measurement.
        self._description: dict[str, Any] = {}

    @property
    def epochs(self) -> np.ndarray:
        """The recorded epochs. 0 stands for the initial weights."""
        return np.array([record["epoch"] for record in self._get_records()])

    @property
    def activation_rms(self) -> dict[str, np.ndarray]:
        """The root mean square of each layer's output, after its activation function."""
        return self._get_statistic(0)

    @property
    def gradient_rms(self) -> dict[str, np.ndarray]:
        """The root mean square of the loss's gradient with respect to each layer's weights."""
        return self._get_statistic(1)

    @property
    def update_ratio(self) -> dict[str, np.ndarray]:
        """The norm of the epoch's last update of each layer's weights, divided by their norm."""
        return self._get_statistic(2)

    def __getstate__(self) -> dict[str, Any]:
        self._flush_snapshots()
        return {"_records": self._records, "_description": self._description}

    def __repr__(self) -> str:
        return "<LayerHistory: epochs, activation_rms, gradient_rms, update_ratio>"

    def _flush_snapshots(self) -> None:
        if self._measure_pending is not None:
            self._measure_pending()

    def _get_records(self) -> list[Record]:
        self._flush_snapshots()
        if error := self._description.get("error"):
            raise RuntimeError(f"record_layers could not measure the layers: {error}")
        return self._records

    def _get_statistic(self, index: int) -> dict[str, np.ndarray]:
        table = np.array([record["statistics"][index] for record in self._get_records()])
        return dict(zip(self._description["names"], table.T, strict=True))

    def _export_tensors(self) -> tuple[dict[str, np.ndarray], str]:
        """Return the records, stacked by key, and the description as JSON."""
        self._flush_snapshots()
        keys = _find_common_keys(self._records)
        tensors = {key: np.array([record[key] for record in self._records]) for key in keys}
        return tensors, json.dumps(self._description)

    def _import_tensors(self, tensors: Mapping[str, np.ndarray], description: str) -> None:
        self._description = json.loads(description)
        self._records = [
            dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)
        ]

    def _plot_curves(self) -> Any:
        tables = np.stack([record["statistics"] for record in self._get_records()], axis=1)
        panels = dict(zip(_STATISTIC_TITLES, tables, strict=True))
        return layer_plots.plot_layer_curves(self.epochs, self._description["labels"], panels)

    def _make_animation(self, losses: Mapping[str, Sequence[float]]) -> animation.Animation:
        records, description = self._get_records(), self._description
        indices = np.linspace(0, len(records) - 1, min(len(records), _MAX_FRAME_COUNT))
        records = [records[index] for index in indices.round().astype(int)]
        keys = _find_common_keys(records)
        if "weight.0" in keys:
            diagrams = animation.draw_networks([self._make_network(record) for record in records])
        else:
            diagrams = [
                animation.draw_layer_table(
                    description["labels"],
                    dict(zip(_STATISTIC_TITLES, record["statistics"], strict=True)),
                )
                for record in records
            ]
        regions = None
        if "classes" in keys:
            regions = animation.Regions(
                np.array(description["points"]),
                np.array(description["point labels"]),
                description["feature names"],
                [GridPrediction(r["classes"], r["margins"].astype(float)) for r in records],
            )
        epochs = [int(record["epoch"]) for record in records]
        return animation.Animation(epochs, diagrams, losses, regions)

    def _make_network(self, record: Record) -> Network:
        layers = []
        for index, (shape, activation) in enumerate(self._description["dense layers"]):
            weight, corner = np.zeros(shape), record[f"weight.{index}"]
            weight[: corner.shape[0], : corner.shape[1]] = corner
            layers.append(DenseLayer(weight, record.get(f"bias.{index}"), activation))
        return Network(layers, input_labels=self._description["feature names"] or [])


def _find_common_keys(records: Sequence[Record]) -> set[str]:
    return set.intersection(*map(set, records)) if records else set()
