"""scikit-learn's rules for learning-rate decay and stopping, as a callback of `fit`."""

import math
from collections.abc import Callable

import numpy as np

from tinygrad_ml import optim
from tinygrad_ml.estimators._parameters import NetworkParameters
from tinygrad_ml.training import History

_MIN_ADAPTIVE_LEARNING_RATE = 1e-6


class ConvergenceMonitor:
    """A callback that records the estimator's loss, decays its learning rate, and stops training.

    An improvement is a lower training loss, or a higher `validation_score()` if that is given.
    """

    def __init__(
        self,
        estimator: NetworkParameters,
        optimizer: optim.Optimizer,
        row_count: int,
        validation_score: Callable[[], float] | None,
    ) -> None:
        self.estimator, self.optimizer, self.row_count = estimator, optimizer, row_count
        self.validation_score = validation_score
        self.schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
        self.best_score = -math.inf
        self.best_weights: dict[str, np.ndarray] | None = None
        self.no_improvement_count = 0
        self.converged = False

    def __call__(self, history: History) -> bool:
        estimator = self.estimator
        estimator.loss_curve_.append(history.loss[-1])
        estimator.t_ += self.row_count
        if estimator.verbose:
            print(f"Iteration {len(estimator.loss_curve_)}, loss = {history.loss[-1]:.8f}")

        score = -history.loss[-1] if self.validation_score is None else self._validate()
        improved = score >= self.best_score + estimator.tol
        self.no_improvement_count = 0 if improved else self.no_improvement_count + 1
        self.best_score = max(self.best_score, score)

        if self.schedule == "invscaling":
            decay_factor = (estimator.t_ + 1) ** estimator.power_t
            self.optimizer.lr = estimator.learning_rate_init / decay_factor
        if self.no_improvement_count > estimator.n_iter_no_change:
            if self.schedule == "adaptive" and self.optimizer.lr > _MIN_ADAPTIVE_LEARNING_RATE:
                self.optimizer.lr /= 5
                self.no_improvement_count = 0
            else:
                self.converged = True
        return self.converged

    def _validate(self) -> float:
        assert self.validation_score is not None and self.estimator.validation_scores_ is not None
        score = self.validation_score()
        self.estimator.validation_scores_.append(score)
        if score > self.best_score:
            self.best_weights = self.estimator.network_.state_dict()
        return score
