"""The base class of the classifiers that compute one score per class."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from tinygrad_ml.estimators._validation import read_prediction_data
from tinygrad_ml.pickling import StablePickle


class LinearClassifier(StablePickle, ClassifierMixin, BaseEstimator):
    """Predicts the class with the highest score, `X @ coef_.T + intercept_`.

    As in scikit-learn, two classes share one score, which is positive for `classes_[1]`.
    """

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray

    def decision_function(self, X: Any) -> np.ndarray:
        """Return each row's score for each class.

        Args:
            X: Finite numbers with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes). For two classes shape (rows,), positive for `classes_[1]`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        scores = self._compute_scores(read_prediction_data(self, X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the highest score for each row.

        Args:
            X: Finite numbers with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Entries of `classes_`, shape (rows,).

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        scores = self.decision_function(X)
        best = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        return self.classes_[best]

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_


def reduce_binary_scores(per_class: np.ndarray) -> np.ndarray:
    """Reduce two classes' rows to their difference. More classes keep a row each."""
    return per_class[1:] - per_class[:1] if len(per_class) == 2 else per_class


def compute_nearest_mean_weights(
    means: np.ndarray, whitening: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and intercepts of x'S⁻¹m - ½ m'S⁻¹m for each class mean m.

    S⁻¹ is `whitening @ whitening.T`, or the identity.
    """
    # Centring the means keeps precision when the data is far from zero.
    centre = means.mean(axis=0)
    offsets = means - centre
    weights = offsets if whitening is None else offsets @ whitening @ whitening.T
    intercepts = -0.5 * (weights * offsets).sum(axis=1) - weights @ centre
    return reduce_binary_scores(weights), reduce_binary_scores(intercepts)
