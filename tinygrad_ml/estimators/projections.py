"""Classifiers that project the rows, and pick the class whose projected mean is nearest."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from tinygrad_ml.estimators._covariance import compute_class_means, compute_pooled_whitening
from tinygrad_ml.estimators._linear import LinearClassifier, compute_nearest_mean_weights
from tinygrad_ml.estimators._validation import (
    read_prediction_data,
    read_training_data,
    rollback_on_error,
)


class MeanSeparation(LinearClassifier):
    """Project on the unit vector that puts the class means furthest apart: w ∝ m₂ - m₁.

    The boundary lies halfway between the means. With more classes, the nearest mean wins.
    A fitted model has `coef_`, `intercept_` and `means_`.

    >>> from tinygrad_ml.estimators import MeanSeparation
    >>> model = MeanSeparation().fit([[0, 0], [3, 4]], ["near", "far"])
    >>> model.coef_, model.predict([[1, 1]]).tolist()
    (array([[-0.6, -0.8]]), ['near'])
    """

    @rollback_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Compute the class means.

        Args:
            X: Finite numbers, shape (rows, columns).
            y: Labels of at least two classes, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a cell or a label is invalid. The estimator is then unchanged.
        """
        X, labels = read_training_data(self, X, y)
        self.means_ = compute_class_means(X, labels)
        self.coef_, self.intercept_ = _normalize_weights(*compute_nearest_mean_weights(self.means_))
        return self


class FisherDiscriminant(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LinearClassifier):
    """Project so that the means are far apart for the scatter around them: w ∝ S_W⁻¹(m₂ - m₁).

    For two classes `coef_` is that unit vector, and the boundary lies halfway between the
    projected means, whatever the class sizes. With more classes there are several directions,
    the columns of `scalings_`, and the nearest projected mean wins. `transform` projects on them.

    >>> from sklearn.datasets import load_iris
    >>> from tinygrad_ml.estimators import FisherDiscriminant
    >>> x, y = load_iris(return_X_y=True)
    >>> w = FisherDiscriminant().fit(x[:100], y[:100]).coef_[0]
    >>> (w / w[0]).round(3).tolist()
    [1.0, 5.904, -7.13, -10.104]
    >>> FisherDiscriminant().fit_transform(x, y).shape
    (150, 2)
    """

    @rollback_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Compute the discriminant directions.

        Args:
            X: Finite numbers, shape (rows, columns).
            y: Labels of at least two classes, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a cell or a label is invalid. The estimator is then unchanged.
        """
        X, labels = read_training_data(self, X, y)
        self.means_ = compute_class_means(X, labels)
        whitening = compute_pooled_whitening(X - self.means_[labels], self.means_)
        self.coef_, self.intercept_ = _normalize_weights(
            *compute_nearest_mean_weights(self.means_, whitening)
        )

        # After whitening, the discriminant directions are the principal axes of the means.
        class_fractions = np.bincount(labels) / len(labels)
        self._centre = class_fractions @ self.means_
        offsets = (self.means_ - self._centre) @ whitening
        _, _, axes = np.linalg.svd(np.sqrt(class_fractions)[:, None] * offsets, full_matrices=False)
        axes = axes[: len(class_fractions) - 1].T
        signs = np.where(offsets[-1] @ axes < 0, -1, 1)
        self.scalings_ = whitening @ axes * signs
        self._n_features_out = self.scalings_.shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Project rows on the discriminant directions, the most discriminative first.

        Args:
            X: Finite numbers with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, directions), in units of the within-class standard deviation.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        return (read_prediction_data(self, X) - self._centre) @ self.scalings_


def _normalize_weights(
    weights: np.ndarray, intercepts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale a rule so that its longest weight vector has length 1. No prediction changes."""
    length = np.linalg.norm(weights, axis=1).max() or 1.0
    return weights / length, intercepts / length
