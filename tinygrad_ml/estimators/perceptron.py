"""Rosenblatt's perceptron."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from tinygrad_ml.engine.random import use_private_stream
from tinygrad_ml.estimators._linear import LinearClassifier
from tinygrad_ml.estimators._sampling import make_stream_seed
from tinygrad_ml.estimators._validation import read_training_data, rollback_on_error
from tinygrad_ml.training.shuffling import Shuffler
lazy from tinygrad_ml.estimators._perceptron_rule import run_passes  # prediction needs no LLVM

# Several passes run per native call. Their number doubles between these row counts, which bounds
# the memory of their orders and the wait for Ctrl-C.
_MIN_ROWS_PER_CALL, _MAX_ROWS_PER_CALL = 2**12, 2**16


class Perceptron(LinearClassifier):
    """Visits the rows in turn, and on a mistake adds `eta0` * target * row to the weights.

    That is SGD at batch size 1 on `nn.perceptron_loss`. It stops after a pass without
    mistakes; where no line separates the classes there is none, so it stops after `max_iter`
    passes and warns. More than two classes get one unit each, against the rest.

    Args:
        eta0: The learning rate. It scales the weights and changes no prediction.
        max_iter: The maximum number of passes over the rows.
        shuffle: Whether each pass visits the rows in a new order.
        random_state: The seed of those orders.

    Attributes:
        coef_, intercept_: The weights and biases.
        mistakes_: For each pass, the number of rows that changed the weights.
        n_iter_: The number of passes.
        converged_: Whether the last pass made no mistake.

    >>> from tinygrad_ml.estimators import Perceptron
    >>> rows = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> nand = Perceptron().fit(rows, [1, 1, 1, 0])
    >>> nand.predict(rows), nand.mistakes_
    (array([1, 1, 1, 0]), array([2, 3, 3, 2, 2, 3, 2, 1, 0]))
    """

    def __init__(
        self,
        *,
        eta0: float = 1.0,
        max_iter: int = 1000,
        shuffle: bool = False,
        random_state: Any = None,
    ) -> None:
        self.eta0 = eta0
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state

    @rollback_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Train from weights of zero.

        Args:
            X: Finite numbers, shape (rows, columns).
            y: Labels of at least two classes, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            FloatingPointError: If a score or a weight overflows.
        """
        check_scalar(self.eta0, "eta0", Real, min_val=0, include_boundaries="neither")
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        X, labels = read_training_data(self, X, y)
        is_binary = len(self.classes_) == 2  # then one unit stands for the second class
        unit_count = 1 if is_binary else len(self.classes_)
        self.coef_ = np.zeros((unit_count, X.shape[1]))
        self.intercept_ = np.zeros(unit_count)
        self.mistakes_ = self._train(
            np.require(X, requirements=["C", "A", "W"]), labels - is_binary
        )
        self.n_iter_, self.converged_ = len(self.mistakes_), bool(self.mistakes_[-1] == 0)
        if not self.converged_:
            warnings.warn(
                f"The perceptron did not converge: pass {self.n_iter_} still made "
                f"{self.mistakes_[-1]} mistakes. If a line separates the classes, raise max_iter "
                "or scale the columns. If none does, it never will: add features, or use "
                "MLPClassifier.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _train(self, X: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
        """Update `coef_` and `intercept_`, and return the number of mistakes in each pass."""
        row_indices, seed = np.arange(len(X)), make_stream_seed(self.random_state)
        shuffler = Shuffler(row_indices) if self.shuffle else None
        mistakes: list[int] = []
        while len(mistakes) < self.max_iter and mistakes[-1:] != [0]:
            row_budget = min(max(len(mistakes) * len(X), _MIN_ROWS_PER_CALL), _MAX_ROWS_PER_CALL)
            pass_count = min(max(row_budget // len(X), 1), self.max_iter - len(mistakes))
            if shuffler is None:
                orders = np.tile(row_indices, (pass_count, 1))
            else:
                with use_private_stream(seed, shuffles=len(mistakes)):
                    orders = np.array(shuffler.generate_orders(pass_count), np.int64, order="C")
            counts = np.empty(pass_count, np.int64)
            pass_count, overflow_count = run_passes(
                X, unit_indices, orders, float(self.eta0), self.coef_, self.intercept_, counts
            )
            is_finite = np.isfinite(self.coef_).all() and np.isfinite(self.intercept_).all()
            if overflow_count or not is_finite:
                raise FloatingPointError(
                    "The perceptron's scores or weights overflowed. Scale the columns of X, or "
                    "lower eta0."
                )
            mistakes += counts[:pass_count].tolist()
        return np.array(mistakes)
