"""The Bayes classifier for Gaussian classes."""

from typing import Any, Literal, Self

import numpy as np
from scipy.special import log_softmax

from tinygrad_ml.estimators._covariance import (
    compute_class_means,
    compute_class_whitening,
    compute_pooled_whitening,
)
from tinygrad_ml.estimators._linear import (
    LinearClassifier,
    compute_nearest_mean_weights,
    reduce_binary_scores,
)
from tinygrad_ml.estimators._validation import read_training_data, rollback_on_error
from tinygrad_ml.stats._checks import validate_choice


class GaussianBayes(LinearClassifier):
    """Models each class as a Gaussian, and predicts the most probable class.

    Covariances are unbiased, and singular ones are regularised.

    Args:
        covariance: "shared" gives linear boundaries, and "per-class" quadratic ones.
        priors: Each class's probability, in the order of `classes_`. None uses the class
            frequencies of the training rows.

    Attributes:
        means_: The class means, shape (classes, columns).
        priors_: The priors, shape (classes,).
        coef_, intercept_: The linear rule, for a shared covariance only.

    >>> from sklearn.datasets import load_iris
    >>> from tinygrad_ml.estimators import GaussianBayes
    >>> x, y = load_iris(return_X_y=True)
    >>> model = GaussianBayes().fit(x[::2], y[::2])
    >>> model.score(x[1::2], y[1::2])
    0.96
    """

    def __init__(
        self, covariance: Literal["shared", "per-class"] = "shared", *, priors: Any = None
    ) -> None:
        self.covariance = covariance
        self.priors = priors

    @rollback_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Estimate the means, covariances and priors.

        Args:
            X: Finite numbers, shape (rows, columns).
            y: Labels of at least two classes, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter, a cell or a label is invalid.
        """
        validate_choice("covariance", self.covariance, ("shared", "per-class"))
        X, labels = read_training_data(self, X, y)
        self.priors_ = self._validate_priors(labels)
        self.means_ = compute_class_means(X, labels)
        residuals = X - self.means_[labels]
        whitening = compute_pooled_whitening(residuals, self.means_)

        # For each class, a whitening matrix and the constant part of its log density.
        self._gaussians: list[tuple[np.ndarray, float]] = []
        if self.covariance == "shared":
            self.coef_, intercept = compute_nearest_mean_weights(self.means_, whitening)
            self.intercept_ = intercept + reduce_binary_scores(np.log(self.priors_))
            return self
        for name in ("coef_", "intercept_"):
            self.__dict__.pop(name, None)
        for label, prior in enumerate(self.priors_):
            class_whitening, log_determinant = compute_class_whitening(
                residuals[labels == label] @ whitening
            )
            self._gaussians.append(
                (whitening @ class_whitening, np.log(prior) - log_determinant / 2)
            )
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of each class's posterior probability.

        Args:
            X: Finite numbers with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        return log_softmax(scores, axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's posterior probability.

        Args:
            X: Finite numbers with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        return np.exp(self.predict_log_proba(X))

    def _compute_scores(self, X: np.ndarray) -> np.ndarray:
        if not self._gaussians:
            return super()._compute_scores(X)
        scores = []
        for mean, (whitening, constant) in zip(self.means_, self._gaussians, strict=True):
            whitened = (X - mean) @ whitening
            scores.append(constant - np.einsum("ij,ij->i", whitened, whitened) / 2)
        return reduce_binary_scores(np.array(scores)).T

    def _validate_priors(self, labels: np.ndarray) -> np.ndarray:
        if self.priors is None:
            return np.bincount(labels) / len(labels)
        priors = np.array(self.priors, dtype=float)
        has_valid_shape = priors.shape == self.classes_.shape
        if not (has_valid_shape and (priors > 0).all() and np.isclose(priors.sum(), 1)):
            raise ValueError(
                f"priors must be {len(self.classes_)} positive numbers that sum to 1, one for each "
                f"of the classes {self.classes_.tolist()}, but is {self.priors!r}."
            )
        return priors
