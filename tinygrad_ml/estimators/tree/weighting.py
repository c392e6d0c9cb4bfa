"""Row weights, expressed as numbers of rows, and the operations that must respect them."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.estimators._sampling import split_validation_indices
from tinygrad_ml.stats.splitting import find_row_groups
from tinygrad_ml.training.examples import validate_sample_weight

# Integer weights with a larger sum are relative: float64 would lose single rows in their sums.
MAX_TOTAL_COUNT = 2**40
# Expanding counts into repeated rows adds at most about this many values to the table.
MAX_EXPANDED_SIZE = 2**21


class WeightedRows(NamedTuple):
    """Training rows with positive weights."""

    table: np.ndarray  # shape (columns, rows)
    labels: np.ndarray
    weights: np.ndarray
    counts: np.ndarray  # the number of observations that each row represents

    def select(self, indices: np.ndarray) -> WeightedRows:
        return WeightedRows(*(array.take(indices, axis=-1) for array in self))

    def scale(self, factors: np.ndarray) -> WeightedRows:
        """Multiply each row's weight by its factor, and drop the rows where that gives zero."""
        weights = self.weights * factors
        return self._replace(weights=weights).select(weights.nonzero()[0])

    def expand_counts(self) -> WeightedRows:
        """Repeat each row by its count, scaled down to fit the size limit. Weights are divided."""
        if self.counts.max() <= 1:
            return self
        max_row_count = len(self.counts) + MAX_EXPANDED_SIZE // len(self.table)
        repeats = np.ceil(self.counts * min(1, max_row_count / self.counts.sum())).astype(int)
        divided = self._replace(weights=self.weights / repeats, counts=self.counts / repeats)
        return divided.select(np.arange(len(repeats)).repeat(repeats))


def weigh_rows(
    table: np.ndarray,
    labels: np.ndarray,
    classes: np.ndarray,
    sample_weight: Any,
    class_weight: Any,
) -> WeightedRows:
    """Combine `sample_weight` and `class_weight`.

    Pruning treats a weight as a number of observations, so its scale matters. Integer weights are
    such numbers. Any others are relative, and are scaled to sum to the number of observations.
    """
    ones = np.ones(len(labels))
    rows = WeightedRows(table, labels, ones, ones)
    if sample_weight is not None:
        weights = validate_sample_weight(sample_weight, len(labels))
        rows = rows._replace(counts=weights) if _are_counts(weights) else rows
        rows = _apply_weights(rows, weights)
    if class_weight is not None:
        class_weights = _compute_class_weights(class_weight, classes, rows)
        if not class_weights[rows.labels].any():
            raise ValueError("class_weight is zero for every row, but one must be above zero.")
        rows = _apply_weights(rows, class_weights[rows.labels])
    return rows


def _are_counts(weights: np.ndarray) -> bool:
    is_bounded = weights.max() <= MAX_TOTAL_COUNT and weights.sum() <= MAX_TOTAL_COUNT
    return bool(is_bounded and (weights == weights.round()).all())


def _apply_weights(rows: WeightedRows, factors: np.ndarray) -> WeightedRows:
    if _are_counts(factors) and rows.weights @ factors <= MAX_TOTAL_COUNT:
        return rows.scale(factors)
    factors = factors / factors.max()  # prevents overflow
    return rows.scale(factors * (rows.counts[factors > 0].sum() / (rows.weights @ factors)))


def _compute_class_weights(
    class_weight: Any, classes: np.ndarray, rows: WeightedRows
) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(rows.labels, rows.weights, len(classes))
        with np.errstate(divide="ignore"):
            # Dividing the smallest total makes every factor a fraction, and so relative.
            return np.where(totals > 0, totals[totals > 0].min() / totals, 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            'class_weight must be None, "balanced" or a dict from class to weight, got '
            f"{class_weight!r}."
        )
    labels = classes.tolist()
    # An extra key is valid if no class lacks one: a cross-validation fold may omit a class.
    if not (set(class_weight) <= set(labels) or set(labels) <= set(class_weight)):
        raise ValueError(f"class_weight has keys {list(class_weight)}, but y has classes {labels}.")
    weights = [class_weight.get(label, 1) for label in labels]
    if not all(isinstance(weight, Real) and 0 <= float(weight) < np.inf for weight in weights):
        raise ValueError(f"class_weight values must be finite and at least 0, got {class_weight}.")
    return np.array(weights, float)


def _merge_equal_rows(rows: WeightedRows) -> WeightedRows:
    """Sum the weights and counts of rows with equal values and label, and sort by content."""
    keys = np.empty((len(rows.labels), len(rows.table) + 1))
    # Equal values need equal bytes: replace every NaN by infinity, and -0.0 by 0.0.
    np.fmin(rows.table.T, np.inf, out=keys[:, :-1])
    keys[:, -1] = rows.labels
    keys += 0.0
    _, first_indices, inverse = np.unique(
        keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    return rows.select(first_indices)._replace(
        weights=np.bincount(inverse, rows.weights), counts=np.bincount(inverse, rows.counts)
    )


def split_validation_rows(
    rows: WeightedRows, fraction: float, random_state: Any
) -> tuple[WeightedRows, WeightedRows]:
    """Return training and validation rows, with all copies of an observation on one side.

    A row with count k is split exactly as k equal rows are. Equal rows that `find_row_groups`
    takes for independent observations may be on both sides.
    """
    merged = _merge_equal_rows(rows)
    has_repeats = merged.counts.max() > 1
    rows = merged.expand_counts() if has_repeats else rows
    group_ids = find_row_groups(rows.table.T)
    training, validation = split_validation_indices(rows.labels, fraction, random_state, group_ids)
    return rows.select(training), rows.select(validation)
