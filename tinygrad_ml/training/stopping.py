"""Early stopping."""

from dataclasses import dataclass

import numpy as np

from tinygrad_ml.nn.module import Module
from tinygrad_ml.training.history import History


@dataclass
class EarlyStopping:
    """Tracks the weights of the best epoch. It does nothing if `patience` is None."""

    patience: int | None
    best_weights: dict[str, np.ndarray] | None = None

    def update_best(self, history: History, model: Module) -> None:
        """Store the weights if the last epoch has the lowest monitored loss."""
        if self.patience is None:
            return
        losses = history.val_loss or history.loss
        if history.best_epoch is None or losses[-1] < losses[history.best_epoch]:
            self.best_weights = model.state_dict()
            history.best_epoch = history.epochs - 1

    def should_stop(self, history: History) -> bool:
        """Return whether `patience` epochs have passed without improvement."""
        if self.patience is None or history.best_epoch is None:
            return False
        return history.epochs - 1 - history.best_epoch >= max(self.patience, 1)

    def restore_best(self, model: Module) -> None:
        """Load the weights of the best epoch into `model`."""
        if self.best_weights is not None:
            model.load_state_dict(self.best_weights)
