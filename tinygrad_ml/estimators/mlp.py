"""Multi-layer perceptrons with the interface of scikit-learn's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d

from tinygrad_ml import nn
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.value import Value
from tinygrad_ml.estimators._network import NetworkEstimator
from tinygrad_ml.estimators._scaling import ColumnMoments, update_scaling
from tinygrad_ml.estimators._validation import (
    encode_labels,
    validate_class_count,
    validate_targets_present,
)


def _supports_partial_fit(estimator: NetworkEstimator) -> bool:
    return estimator.solver != "lbfgs"


@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(ClassifierMixin, NetworkEstimator):
    """A network of fully connected layers, trained on cross-entropy.

    It has the arguments, methods and attributes of scikit-learn's MLPClassifier, and those from
    `dropout` on.

    Args:
        hidden_layer_sizes: The number of units in each hidden layer.
        activation: "relu", "tanh", "logistic" or "identity".
        solver: "adam", "sgd" or "lbfgs".
        alpha: The strength of the L2 penalty on the weights.
        batch_size: Rows per step. "auto" makes equal batches of at most 200 rows.
        learning_rate: The schedule for "sgd": "constant", "invscaling" or "adaptive".
        learning_rate_init: The initial learning rate.
        power_t: The exponent of "invscaling".
        max_iter: The maximum number of epochs, or of iterations for "lbfgs".
        shuffle: Whether each epoch visits the rows in a new order.
        random_state: The seed of the weights, shuffles, dropout and validation split.
        tol: The minimum change of the loss or validation score that counts as improvement.
        verbose: Whether to print each epoch's loss.
        warm_start: Whether `fit` continues from the previous fit.
        momentum: The momentum of "sgd".
        nesterovs_momentum: Whether "sgd" uses Nesterov's momentum.
        early_stopping: Whether a validation score, not the loss, decides when to stop.
        validation_fraction: The fraction of rows held out for `early_stopping`.
        beta_1: Adam's decay rate for the first moment.
        beta_2: Adam's decay rate for the second moment.
        epsilon: The term that Adam adds to its denominator.
        n_iter_no_change: The number of epochs without improvement after which training stops.
        max_fun: A second limit on the iterations of "lbfgs".
        dropout: The probability of dropping a hidden unit at each step.
        preprocess: "auto" imputes and scales numeric columns, and one-hot encodes the others.
            False passes the numbers to the network unchanged.
        categorical_features: Names or indices of columns to treat as categorical.
        dtype: "auto" is float32, or float64 for "lbfgs" and for at most 200 rows.
        class_weight: None, "balanced", or a dict from label to weight.

    Attributes:
        network_: The `nn.MLP`, which can be printed, drawn and saved.

    >>> from sklearn.datasets import load_iris
    >>> from tinygrad_ml.estimators import MLPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MLPClassifier(learning_rate_init=0.01, max_iter=500, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    class_weight: Any = None

    @available_if(_supports_partial_fit)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch.

        Args:
            X: Data frame, array, sparse matrix or list of rows, shape (rows, columns).
            y: Labels, shape (rows,) or (rows, outputs).
            classes: All labels that will occur. The first call requires it.
            sample_weight: Non-negative weights, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter, a column, a target or a weight is invalid.
            FloatingPointError: If the loss is not finite. No error changes the estimator.
        """
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        self._check_parameter(
            "class_weight", self.class_weight != "balanced", "a dict for partial_fit"
        )
        return self._train_one_epoch(
            X, y, sample_weight, partial(self._encode_targets, classes=classes)
        )

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of each class's probability.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        logits = self._compute_outputs(X)
        if self.out_activation_ == "softmax":
            return special.log_softmax(logits, axis=1)
        return special.log_expit(logits if self._multilabel else np.hstack([-logits, logits]))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Entries of `classes_`, shape (rows,). If multilabel, 0 or 1, shape (rows, labels).

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        class_indices = self._select_classes(self._compute_outputs(X))
        return class_indices if self._multilabel else self.classes_[class_indices]

    def _select_classes(self, logits: np.ndarray) -> np.ndarray:
        if self.out_activation_ == "softmax":
            return logits.argmax(axis=1)
        return (logits > 0 if self._multilabel else logits[:, 0] > 0).astype(int)

    def _encode_targets(
        self, X: Any, y: Any, weights: Any, is_first_fit: bool, classes: Any = None
    ) -> tuple[np.ndarray, Any]:
        y = y.toarray() if sparse.issparse(y) else y
        multilabel = _is_multilabel(y)
        if multilabel:
            check_consistent_length(X, y)
            targets = np.asarray(y, np.int8)
            batch_classes = np.arange(targets.shape[1])
        else:
            batch_classes, targets = encode_labels(X, y)
        if is_first_fit:
            self.classes_ = batch_classes if classes is None else np.unique(classes)
            validate_class_count(self)
            self._multilabel = multilabel
            binary = len(self.classes_) == 2 and not multilabel
            self.n_outputs_ = 1 if binary else len(self.classes_)
            self.out_activation_ = "logistic" if binary or multilabel else "softmax"
        self._check_labels(batch_classes, classes, multilabel)
        if self.class_weight is not None:
            class_weights = self._compute_class_weights(batch_classes, targets)
            weights = class_weights if weights is None else weights * class_weights
        return targets if multilabel else np.searchsorted(self.classes_, batch_classes)[
            targets
        ], weights

    def _check_labels(self, batch_classes: np.ndarray, classes: Any, multilabel: bool) -> None:
        known = self.classes_.tolist()
        if classes is not None and np.unique(classes).tolist() != known:
            raise ValueError(f"classes={classes} is not the same as at the first call, {known}.")
        if multilabel != self._multilabel or not set(batch_classes.tolist()) <= set(known):
            raise ValueError(
                f"y has the labels {batch_classes.tolist()}, but the network has the classes "
                f"{known}. Fit a new one, or name every class in the first call to partial_fit."
            )

    def _compute_class_weights(self, batch_classes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if not isinstance(self.class_weight, dict) or self._multilabel:
            return compute_sample_weight(self.class_weight, targets)
        known = set(self.class_weight) <= set(self.classes_.tolist())
        covered = set(self.classes_.tolist()) <= set(self.class_weight)
        self._check_parameter(
            "class_weight", known or covered, f"keyed by {self.classes_.tolist()}"
        )
        return np.array([self.class_weight.get(label, 1.0) for label in batch_classes.tolist()])[
            targets
        ]

    def _get_row_loss(self) -> Callable[[Value, Array], Value]:
        if self.out_activation_ == "softmax":
            return partial(nn.cross_entropy, reduction="none")
        return _compute_binary_loss

    def _score_outputs(self, outputs: np.ndarray, targets: np.ndarray, weights: Any) -> float:
        is_correct = (
            (self._select_classes(outputs) == targets).reshape(len(targets), -1).all(axis=1)
        )
        return np.average(is_correct, weights=weights)

    def _get_strata(self, targets: np.ndarray) -> np.ndarray:
        return super()._get_strata(targets) if self._multilabel else targets

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(RegressorMixin, NetworkEstimator):
    """A network of fully connected layers, trained on squared error or on the Poisson loss.

    Unless `preprocess` is False, the network learns a standardised target.

    Args:
        hidden_layer_sizes: The number of units in each hidden layer.
        activation: "relu", "tanh", "logistic" or "identity".
        solver: "adam", "sgd" or "lbfgs".
        alpha: The strength of the L2 penalty on the weights.
        batch_size: Rows per step. "auto" makes equal batches of at most 200 rows.
        learning_rate: The schedule for "sgd": "constant", "invscaling" or "adaptive".
        learning_rate_init: The initial learning rate.
        power_t: The exponent of "invscaling".
        max_iter: The maximum number of epochs, or of iterations for "lbfgs".
        shuffle: Whether each epoch visits the rows in a new order.
        random_state: The seed of the weights, shuffles, dropout and validation split.
        tol: The minimum change of the loss or validation score that counts as improvement.
        verbose: Whether to print each epoch's loss.
        warm_start: Whether `fit` continues from the previous fit.
        momentum: The momentum of "sgd".
        nesterovs_momentum: Whether "sgd" uses Nesterov's momentum.
        early_stopping: Whether a validation score, not the loss, decides when to stop.
        validation_fraction: The fraction of rows held out for `early_stopping`.
        beta_1: Adam's decay rate for the first moment.
        beta_2: Adam's decay rate for the second moment.
        epsilon: The term that Adam adds to its denominator.
        n_iter_no_change: The number of epochs without improvement after which training stops.
        max_fun: A second limit on the iterations of "lbfgs".
        dropout: The probability of dropping a hidden unit at each step.
        preprocess: "auto" imputes and scales numeric columns, and one-hot encodes the others.
            False passes the numbers to the network unchanged.
        categorical_features: Names or indices of columns to treat as categorical.
        dtype: "auto" is float32, or float64 for "lbfgs" and for at most 200 rows.
        loss: "squared_error" or "poisson".

    Attributes:
        network_: The `nn.MLP`, which can be printed, drawn and saved.

    >>> import numpy as np
    >>> from tinygrad_ml.estimators import MLPRegressor
    >>> X = np.linspace(-1, 1, 1000)[:, None]
    >>> model = MLPRegressor(random_state=0).fit(X, 1e6 * X[:, 0] ** 2)
    >>> model.score(X, 1e6 * X[:, 0] ** 2) > 0.99
    True
    """

    loss: str = "squared_error"

    @available_if(_supports_partial_fit)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch. Columns and targets are rescaled if their variance changes.

        Args:
            X: Data frame, array, sparse matrix or list of rows, shape (rows, columns).
            y: Targets, shape (rows,) or (rows, outputs).
            sample_weight: Non-negative weights, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter, a column, a target or a weight is invalid.
            FloatingPointError: If the loss is not finite. No error changes the estimator.
        """
        return self._train_one_epoch(X, y, sample_weight, self._encode_targets)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted targets, in the units of `y`.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows,), or (rows, targets) if `y` had several columns.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        predicted = (
            self._apply_output_activation(self._compute_outputs(X)) * self.target_scale_
            + self.target_mean_
        )
        return predicted[:, 0] if self.n_outputs_ == 1 else predicted

    def _get_layer_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        *hidden, (weights, biases) = super()._get_layer_weights()
        if self.out_activation_ == "exp":
            return [*hidden, (weights, biases + np.log(self.target_scale_))]
        scale = self.target_scale_
        return [*hidden, (weights * scale, biases * scale + self.target_mean_)]

    def _apply_output_activation(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs) if self.out_activation_ == "exp" else outputs

    def _encode_targets(
        self, X: Any, y: Any, weights: Any, is_first_fit: bool
    ) -> tuple[np.ndarray, Any]:
        self._check_parameter(
            "loss", self.loss in _REGRESSION_LOSSES, f"one of {(*_REGRESSION_LOSSES,)}"
        )
        validate_targets_present(y)
        try:
            y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        except ValueError as error:
            error.add_note("y must hold finite numbers. For labels, use MLPClassifier.")
            raise
        check_consistent_length(X, y)
        if y.ndim == 1 or y.shape[1] == 1:
            y = column_or_1d(y, warn=True)[:, None]
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"The Poisson loss requires y >= 0, but y holds {y.min()}.")
        activation = "exp" if self.loss == "poisson" else "identity"
        if is_first_fit:
            self.n_outputs_, self.out_activation_ = y.shape[1], activation
            self.target_mean_, self.target_scale_ = self._compute_target_scaling(y, weights)
            self._target_moments = ColumnMoments.from_batch(y, weights)
        self._check_parameter(
            "loss", activation == self.out_activation_, "unchanged to continue training"
        )
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} in `fit`.")
        if self.preprocessor_ is not None and not is_first_fit:
            self._update_target_scaling(y, weights)
        return (y - self.target_mean_) / self.target_scale_, weights

    def _compute_target_scaling(self, y: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        zeros = np.zeros(y.shape[1])
        if not self.preprocess:
            return zeros, zeros + 1
        scaler = StandardScaler().fit(y, sample_weight=weights)
        if self.loss == "poisson":  # counts must stay positive
            return zeros, np.where(scaler.mean_ > 0, scaler.mean_, 1.0)
        return scaler.mean_, scaler.scale_

    def _update_target_scaling(self, y: np.ndarray, weights: Any) -> None:
        # A pickle of release 0.1.0 has no moments.
        moments = getattr(self, "_target_moments", None) or ColumnMoments(
            np.full(self.n_outputs_, float(self.t_)),
            self.target_scale_ if self.loss == "poisson" else self.target_mean_,
            self.target_scale_**2,
        )
        self._target_moments, mean, scale = update_scaling(
            moments, self.target_mean_, self.target_scale_, y, weights
        )
        if self.loss == "poisson":  # counts are divided by their mean, and not centred
            mean, scale = self.target_mean_, np.where(mean > 0, mean, self.target_scale_)
        self.target_mean_, self.target_scale_ = mean, scale

    def _get_row_loss(self) -> Callable[[Value, Array], Value]:
        return _REGRESSION_LOSSES[self.loss]

    def _score_outputs(self, outputs: np.ndarray, targets: np.ndarray, weights: Any) -> float:
        if len(targets) < 2:
            raise ValueError("early_stopping needs two rows or more: raise validation_fraction.")
        return r2_score(targets, self._apply_output_activation(outputs), sample_weight=weights)


def _is_multilabel(y: Any) -> bool:
    table = np.asarray(y)
    if table.ndim != 2 or table.dtype.kind not in "biuf" or not np.isin(table, (0, 1)).all():
        return False
    return type_of_target(table) == "multilabel-indicator"


def _compute_binary_loss(logits: Value, targets: Array) -> Value:
    losses = nn.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return losses.reshape(len(losses), -1).sum(axis=1)


def _compute_half_squared_error(outputs: Value, targets: Array) -> Value:
    return 0.5 * nn.mse_loss(outputs, targets, reduction="none").mean(axis=1)


def _compute_half_poisson_deviance(log_rates: Value, counts: Array) -> Value:
    log_counts = ops.log(ops.where(counts > 0, counts, 1.0))
    return (log_rates.exp() - counts + counts * (log_counts - log_rates)).sum(axis=1)


_REGRESSION_LOSSES = {
    "squared_error": _compute_half_squared_error,
    "poisson": _compute_half_poisson_deviance,
}
