"""Candidate pseudo-rows for the bootstrap: plausible rows that the test set may have lacked."""

from itertools import product

import numpy as np

# A true value and a prediction, each with a leading axis of length 1.
type Row = tuple[np.ndarray, np.ndarray]

MAX_CLASS_COUNT = 6  # classes that candidates are built from
MAX_ORDINAL_VALUE_COUNT = 10


def propose_pseudo_rows(y: np.ndarray, predicted: np.ndarray, influences: np.ndarray) -> list[Row]:
    """Return the most influential observed rows, and rows that extrapolate the observed errors."""
    row_indices = _select_extremes(influences)
    candidates = [(y[[index]], predicted[[index]]) for index in row_indices]
    is_numeric = y.dtype.kind in "biuf" and predicted.dtype.kind in "biuf"
    if y.dtype == object or predicted.dtype == object:
        # Arbitrary objects cannot be sorted, so only the influential rows are recombined.
        return candidates + [(y[[i]], predicted[[j]]) for i, j in product(row_indices, repeat=2)]
    if y.shape == predicted.shape and _are_labels(y, predicted):
        return candidates + _propose_label_pairs(y, predicted)
    if is_numeric and y.shape == predicted.shape and len(np.unique(y)) != 2:
        return candidates + _propose_outliers(y, predicted, row_indices)
    return candidates + _propose_mislabelled_rows(y, predicted)


def _select_extremes(values: np.ndarray, count: int = 3) -> np.ndarray:
    order = np.argsort(values)
    return np.concatenate([order[:count], order[-count:]])


def _are_labels(y: np.ndarray, predicted: np.ndarray) -> bool:
    """Return whether `predicted` holds class labels, as opposed to scores or quantities."""
    if predicted.dtype.kind not in "iuf":
        return True
    if y.dtype.kind not in "biuf" or (y % 1).any() or (predicted % 1).any():
        return False
    value_count = len(np.union1d(y, predicted))
    return value_count <= MAX_ORDINAL_VALUE_COUNT or bool(np.mean(y == predicted) >= 0.5)


def _select_classes(y: np.ndarray) -> np.ndarray:
    """Return the rarest classes, in which one row matters most, and the most frequent class."""
    classes, counts = np.unique(y, axis=0, return_counts=True)
    order = np.argsort(counts, kind="stable")
    return classes[np.append(order[:-1][: MAX_CLASS_COUNT - 1], order[-1])]


def _propose_label_pairs(y: np.ndarray, predicted: np.ndarray) -> list[Row]:
    """Return a row for each cell of the confusion matrix."""
    classes = _select_classes(y)
    if len(classes) == 1:
        classes = _select_classes(np.concatenate([y, predicted]))
    if len(classes) == 1:
        other_class = classes + "'" if y.dtype.kind == "U" else (classes == 0).astype(y.dtype)
        classes = np.concatenate([classes, other_class])
    return list(product(classes[:, None], repeat=2))


def _propose_mislabelled_rows(y: np.ndarray, scores: np.ndarray) -> list[Row]:
    """Pair each class with the median score of the rows of the other classes."""
    candidates = []
    for label in _select_classes(y)[:, None]:
        other_scores = scores[(y != label).reshape(len(y), -1).any(axis=1)]
        if len(other_scores):
            keys = other_scores.reshape(len(other_scores), -1)
            order = np.argsort(keys.max(axis=1) if keys.shape[1] > 1 else keys[:, 0])
            candidates.append((label, other_scores[[order[len(order) // 2]]]))
    return candidates


def _propose_outliers(y: np.ndarray, predicted: np.ndarray, row_indices: np.ndarray) -> list[Row]:
    """Scale up the residuals of the rows in `row_indices` and of the rows with the largest ones."""
    residuals = np.subtract(y, predicted, dtype=float)
    if not residuals.any() or not np.isfinite(residuals).all():
        return []
    factor = _estimate_tail_factor(residuals.ravel(), len(y))
    largest_indices = _select_extremes(np.abs(residuals).reshape(len(y), -1).max(axis=1), 1)
    candidates = []
    for index in np.union1d(row_indices, largest_indices):
        target, prediction, residual = y[[index]], predicted[[index]], residuals[[index]]
        # Either side can move, because the score may be undefined for one (a negative count).
        candidates += [(target, target - factor * residual)]
        candidates += [(prediction + factor * residual, prediction)]
    return candidates


def _estimate_tail_factor(residuals: np.ndarray, row_count: int) -> float:
    """Return the ratio of a plausible unseen residual to the largest observed one.

    It runs from 1.1 for normal residuals to 2.1 for skewed or heavy-tailed ones at 30 rows, and
    decays with `row_count`. The constants are calibrated by simulation: benchmarks/coverage.py.
    """
    residuals = residuals / np.abs(residuals).max()
    centred = residuals - residuals.mean()
    skewness = abs(np.mean(centred**3)) / max(np.mean(centred**2) ** 1.5, 1e-30)
    rms_to_mean_ratio = np.sqrt(np.mean(residuals**2)) / np.abs(residuals).mean()  # normal: 1.25
    tail_weight = 0.1 + 4 * max(skewness - 0.3, 0) + 25 * max(rms_to_mean_ratio - 1.28, 0)
    return float(1 + min(tail_weight, 1.1) * (30 / row_count) ** 0.25)
