"""Training loops, predictions and checkpoints."""

from tinygrad_ml.training.batching import batches
from tinygrad_ml.training.fitting import fit
from tinygrad_ml.training.history import History
from tinygrad_ml.training.layer_history import LayerHistory
from tinygrad_ml.training.prediction import predict
from tinygrad_ml.training.saving import load, save

__all__ = ["History", "LayerHistory", "batches", "fit", "load", "predict", "save"]
