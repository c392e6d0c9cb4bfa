"""NumPy versions of scikit-learn's common metrics, without its per-call validation overhead.

Each has the name and a subset of the parameters of the original. For any input that it does not
handle, degenerate ones included, it raises, and the caller uses the original.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray


def _require(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _find_distinct(values: ndarray) -> ndarray:
    ordered = np.sort(values)
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    return ordered[is_first]


def _encode_labels(labels: ndarray) -> tuple[ndarray, ndarray]:
    """Return the sorted classes, and the class index of each label."""
    _require(labels.ndim == 1 and labels.dtype.kind in "biufU")
    if labels.dtype.kind in "bi" and labels.min() >= 0 and labels.max() < 1024:
        codes = labels.astype(np.intp, copy=False)
        is_present = np.bincount(codes) > 0
        return np.flatnonzero(is_present), (is_present.cumsum() - 1)[codes]
    if labels.dtype.kind == "U":
        # Sorting integer hashes is several times faster than sorting strings.
        characters = np.ascontiguousarray(labels).view(np.uint32).reshape(len(labels), -1)
        hashes = characters @ np.cumprod(
            np.full(characters.shape[1], 1_000_003, np.uint32), dtype=np.uint32
        )
        codes = np.searchsorted(_find_distinct(hashes), hashes)
        classes = np.empty(codes.max() + 1, labels.dtype)
        classes[codes] = labels
        _require(classes[codes].tobytes() == characters.tobytes())  # no hash collision
        return np.sort(classes), classes.argsort().argsort()[codes]
    classes = _find_distinct(labels)
    _require(classes.dtype.kind != "f" or (classes % 1 == 0).all())
    return classes, np.searchsorted(classes, labels)


def _count_outcomes(y: ndarray, predicted: ndarray) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Return the classes, and the number of correct, true and predicted rows in each."""
    _require(y.shape == predicted.shape and (y.dtype.kind == "U") == (predicted.dtype.kind == "U"))
    classes, codes = _encode_labels(np.concatenate([y, predicted]))
    true_codes, predicted_codes = codes.reshape(2, -1)
    count = partial(np.bincount, minlength=len(classes))
    correct_counts = count(true_codes[true_codes == predicted_codes])
    return classes, correct_counts, count(true_codes), count(predicted_codes)


def accuracy_score(y_true: ndarray, y_pred: ndarray) -> float:
    return _count_outcomes(y_true, y_pred)[1].sum() / len(y_true)


def balanced_accuracy_score(y_true: ndarray, y_pred: ndarray, *, adjusted: bool = False) -> float:
    _, correct_counts, true_counts, _ = _count_outcomes(y_true, y_pred)
    is_present = true_counts > 0
    recalls = correct_counts[is_present] / true_counts[is_present]
    chance_level = 1 / len(recalls) if adjusted else 0
    return (recalls.mean() - chance_level) / (1 - chance_level)


def _compute_f_measure(
    recall_weight: float,
    y_true: ndarray,
    y_pred: ndarray,
    *,
    pos_label: Any = 1,
    average: str = "binary",
    zero_division: Any = "warn",
) -> float:
    """Return the weighted harmonic mean of recall and precision."""
    classes, correct_counts, true_counts, predicted_counts = _count_outcomes(y_true, y_pred)
    denominators = recall_weight * true_counts + (1 - recall_weight) * predicted_counts
    if average == "micro":
        return correct_counts.sum() / len(y_true)
    scores = np.full(len(classes), 0.0 if zero_division == "warn" else float(zero_division))
    np.divide(correct_counts, denominators, out=scores, where=denominators > 0)
    if average == "binary":
        _require(len(classes) <= 2 and isinstance(pos_label, str) == (classes.dtype.kind == "U"))
        if len(classes) == 1 and pos_label not in classes.tolist():
            return 0.0 if zero_division == "warn" else float(zero_division)
        return scores[classes.tolist().index(pos_label)]
    _require(average in ("macro", "weighted"))
    weights = true_counts if average == "weighted" else np.ones(len(classes))
    is_defined = ~np.isnan(scores)
    return scores[is_defined] @ weights[is_defined] / weights[is_defined].sum()


def fbeta_score(y_true: ndarray, y_pred: ndarray, *, beta: float, **options: Any) -> float:
    _require(0 <= beta < np.inf)
    return _compute_f_measure(beta**2 / (1 + beta**2), y_true, y_pred, **options)


def matthews_corrcoef(y_true: ndarray, y_pred: ndarray) -> float:
    _, correct_counts, true_counts, predicted_counts = _count_outcomes(y_true, y_pred)
    n = len(y_true)
    covariance = float(n * correct_counts.sum() - true_counts @ predicted_counts)
    variances = [float(n**2 - counts @ counts) for counts in (true_counts, predicted_counts)]
    return covariance / np.sqrt(variances[0] * variances[1]) if all(variances) else 0.0


def _validate_probabilities(probabilities: ndarray) -> None:
    _require(probabilities.dtype in (np.float32, np.float64))
    _require(probabilities.min() >= 0 and probabilities.max() <= 1)


def _compute_binary_auc(is_positive: ndarray, scores: ndarray) -> float:
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    rank_sum = (
        negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    ).sum()
    return rank_sum / (2 * len(positives) * len(negatives))


def roc_auc_score(
    y_true: ndarray, y_score: ndarray, *, average: str = "macro", multi_class: str = "raise"
) -> float:
    classes, codes = _encode_labels(y_true)
    _require(np.isfinite(y_score).all() and average in ("macro", "weighted"))
    if y_score.ndim == 1:
        _require(len(classes) <= 2)
        return _compute_binary_auc(codes == 1, y_score) if len(classes) == 2 else np.nan
    _require(multi_class == "ovr" and len(classes) > 2 and y_score.shape[1:] == classes.shape)
    _require(np.abs(y_score @ np.ones(len(classes)) - 1).max() < 1e-5)
    aucs = [_compute_binary_auc(codes == code, column) for code, column in enumerate(y_score.T)]
    return np.average(aucs, weights=np.bincount(codes) if average == "weighted" else None)


def average_precision_score(y_true: ndarray, y_score: ndarray, *, pos_label: Any = 1) -> float:
    classes, codes = _encode_labels(y_true)
    _require(len(classes) <= 2 and y_score.ndim == 1 and np.isfinite(y_score).all())
    positives = np.sort(y_score[codes == classes.tolist().index(pos_label)])
    true_positive_counts = len(positives) - positives.searchsorted(positives)
    selected_counts = len(y_score) - np.sort(y_score).searchsorted(positives)
    return np.mean(true_positive_counts / selected_counts)


def _encode_probabilities(y: ndarray, probabilities: ndarray, labels: Any) -> tuple[ndarray, ...]:
    """Return each row's class index, and the probabilities with one column per class."""
    _validate_probabilities(probabilities)
    classes, codes = _encode_labels(y)
    if labels is not None:
        all_classes = np.unique(labels)
        _require(np.isin(classes, all_classes).all())
        classes, codes = all_classes, all_classes.searchsorted(classes)[codes]
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    _require(probabilities.shape == (len(y), len(classes)) and len(classes) > 1)
    return codes, probabilities


def log_loss(y_true: ndarray, y_proba: ndarray, *, labels: Any = None) -> float:
    codes, probabilities = _encode_probabilities(y_true, y_proba, labels)
    epsilon = np.finfo(probabilities.dtype).eps
    return -np.log(probabilities[np.arange(len(codes)), codes].clip(epsilon, 1 - epsilon)).mean()


def brier_score_loss(
    y_true: ndarray, y_proba: ndarray, *, pos_label: Any = None, labels: Any = None
) -> float:
    codes, probabilities = _encode_probabilities(y_true, y_proba, labels)
    if y_proba.ndim == 1:
        _require(labels is None and (pos_label is not None or y_true.dtype.kind != "U"))
        is_positive = codes == 1 if pos_label is None else y_true == pos_label
        return np.mean((is_positive - y_proba) ** 2)
    residuals = probabilities - (codes[:, None] == np.arange(probabilities.shape[1]))
    return np.sum(residuals**2) / len(codes) * (0.5 if probabilities.shape[1] == 2 else 1)


def _compute_residuals(y: ndarray, predicted: ndarray) -> ndarray:
    _require(y.shape == predicted.shape and y.ndim <= 2)
    residuals = np.subtract(y, predicted, dtype=float)
    _require(np.isfinite(residuals).all())
    return residuals


def mean_squared_error(y_true: ndarray, y_pred: ndarray) -> float:
    return np.mean(_compute_residuals(y_true, y_pred) ** 2)


def root_mean_squared_error(y_true: ndarray, y_pred: ndarray) -> float:
    return np.sqrt(np.mean(_compute_residuals(y_true, y_pred) ** 2, axis=0)).mean()


def mean_absolute_error(y_true: ndarray, y_pred: ndarray) -> float:
    return np.abs(_compute_residuals(y_true, y_pred)).mean()


def r2_score(y_true: ndarray, y_pred: ndarray) -> float:
    squared_errors = np.mean(_compute_residuals(y_true, y_pred) ** 2, axis=0)
    variances = y_true.var(axis=0, dtype=float)
    _require(np.all(variances > 0))
    return np.mean(1 - squared_errors / variances)


METRICS: frozendict[str, Callable[..., float]] = frozendict(
    accuracy_score=accuracy_score,
    balanced_accuracy_score=balanced_accuracy_score,
    precision_score=partial(_compute_f_measure, 0.0),
    f1_score=partial(_compute_f_measure, 0.5),
    recall_score=partial(_compute_f_measure, 1.0),
    fbeta_score=fbeta_score,
    matthews_corrcoef=matthews_corrcoef,
    roc_auc_score=roc_auc_score,
    average_precision_score=average_precision_score,
    log_loss=log_loss,
    brier_score_loss=brier_score_loss,
    mean_squared_error=mean_squared_error,
    root_mean_squared_error=root_mean_squared_error,
    mean_absolute_error=mean_absolute_error,
    r2_score=r2_score,
)
