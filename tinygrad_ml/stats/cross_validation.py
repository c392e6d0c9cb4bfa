"""A confidence interval for the error rate of a model that is trained on every row."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from tinygrad_ml._extras import require
from tinygrad_ml.stats import _checks
from tinygrad_ml.stats._alignment import align_by_index, validate_paired_rows
from tinygrad_ml.stats._seeds import make_generator
from tinygrad_ml.stats.intervals import compute_upper_bound
from tinygrad_ml.stats.results import Interval, format_percentage, format_values
from tinygrad_ml.stats.splitting import assign_folds, find_row_groups, make_splits

FOLD_COUNT = 10
REPEAT_COUNT = 3


def cross_validation_interval(
    estimator: Any,
    x: Any,
    y: Any,
    *,
    groups: Any = None,
    confidence: float = 0.95,
    random_state: Any = None,
    n_jobs: int | None = None,
) -> Interval:
    """Return a confidence interval for the error rate of `estimator` trained on all rows.

    Runs stratified 10-fold cross-validation three times. The folds' models share training rows,
    which correlates their errors, so the binomial variance is inflated according to how much the
    predictions change between repeats.

    Args:
        estimator: A scikit-learn classifier, pipeline or search. It is cloned, not fitted.
        x: Features with n rows, in any form that `estimator` accepts. Duplicate rows stay in one
            fold. pandas objects are aligned by index.
        y: Class labels, shape (n,).
        groups: Optional group label for each row, shape (n,). A group stays in one fold, and the
            error rate is that on rows from new groups.
        confidence: Nominal coverage, in (0, 1).
        random_state: None, an int, a Generator or a RandomState. It seeds the folds.
        n_jobs: Number of folds to run in parallel, as in scikit-learn.

    Returns:
        An `Interval` whose `estimate` is the mean error rate on held-out rows.

    Raises:
        ImportError: If scikit-learn is not installed.
        ValueError: If `estimator` is not a classifier, the rows cannot be paired, a label or a
            group is missing, or there are fewer than two independent groups of rows.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> from tinygrad_ml import stats
        >>> from tinygrad_ml.estimators import GaussianBayes
        >>> x, y = load_wine(return_X_y=True)
        >>> interval = stats.cross_validation_interval(GaussianBayes(), x, y, random_state=0)
        >>> interval.low < interval.estimate < interval.high < 0.06
        True
    """
    selection = require("sklearn.model_selection", "sklearn")
    sklearn = require("sklearn", "sklearn")
    _checks.validate_fraction("confidence", confidence)
    if not sklearn.base.is_classifier(estimator):
        raise ValueError(
            f"estimator must be a classifier to have an error rate, got {type(estimator).__name__}."
            " For a regressor, hold out a test set and call score_interval."
        )
    x, y, groups = align_by_index(x=x, y=y, groups=groups)
    (y,) = validate_paired_rows(y=y)
    if y.ndim != 1:
        raise ValueError(f"y must hold one class label per row, but has shape {y.shape}.")
    sklearn.utils.check_consistent_length(x, y)
    group_ids = find_row_groups(x, groups)
    if group_ids is None:
        group_ids = np.arange(len(y))

    generator = make_generator(random_state)
    fold_count = int(np.clip(group_ids.max() + 1, 2, FOLD_COUNT))
    folds = np.array(
        [assign_folds(y, group_ids, fold_count, generator) for _ in range(REPEAT_COUNT)]
    )
    predictions = [
        selection.cross_val_predict(estimator, x, y, cv=make_splits(fold_indices), n_jobs=n_jobs)
        for fold_indices in folds
    ]
    is_error = np.reshape(predictions, folds.shape) != y
    return compute_fold_interval(is_error, folds, group_ids, confidence)


def compute_fold_interval(
    is_error: np.ndarray, folds: np.ndarray, group_ids: np.ndarray, confidence: float
) -> Interval:
    """Return Wilson's interval at the effective sample size of repeated cross-validation.

    `is_error` and `folds` have shape (repeat_count, n), and `group_ids` has shape (n,).
    """
    n, group_count = len(group_ids), int(group_ids.max()) + 1
    estimate = float(is_error.mean())
    # The floor only avoids 0 / 0: without errors, both numerators are 0.
    row_variance = max(estimate * (1 - estimate), 1e-12)
    # The fraction of a row's variance that is due to the training set: 0 for a stable learner.
    instability = is_error.var(axis=0, ddof=1).mean() / row_variance
    # Calibrated by simulation: benchmarks/coverage.py.
    variance_inflation = 1.1 + min(3 * instability, 0.6 + 15 / n)
    variance_inflation *= _estimate_design_effect(is_error, group_ids)
    variance_inflation += n * _estimate_model_variance(is_error, folds) / row_variance
    effective_n = n / variance_inflation
    std_error = math.sqrt(estimate * (1 - estimate) / effective_n)

    probability = (1 + confidence) / 2
    if group_count < n:  # the design effect is estimated, with group_count - 1 degrees of freedom
        effective_n *= (ndtri(probability) / stdtrit(group_count - 1, probability)) ** 2
    high = float(compute_upper_bound(estimate * effective_n, effective_n, probability, "wilson"))
    # A fold's model lacks a tenth of the rows, so an unstable learner's estimate is biased high.
    effective_n /= 1 + instability * math.sqrt(30 / n)
    low = 1 - float(
        compute_upper_bound((1 - estimate) * effective_n, effective_n, probability, "wilson")
    )

    estimate_text, low_text, high_text = format_values(
        100 * estimate, 100 * low, 100 * high, width=50 * (high - low)
    )
    groups_text = f" in {group_count:,} groups" if group_count < n else ""
    sentence = (
        f"The cross-validated error is {estimate_text}% ({n:,} rows{groups_text}), "
        f"with a {format_percentage(confidence)} interval of {low_text}% to {high_text}%."
    )
    return Interval(
        estimate, std_error, low, high, confidence, "cross-validation", "two-sided", n, sentence
    )


def _estimate_design_effect(is_error: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the factor by which correlation within groups multiplies the variance."""
    residuals = is_error.mean(axis=0) - is_error.mean()
    group_sizes = np.bincount(group_ids)
    # The effect if a group's rows always agree. With the weight of one error, it is the prior.
    max_effect = group_sizes @ group_sizes / len(group_ids)
    group_sum_of_squares = np.sum(np.bincount(group_ids, residuals) ** 2)
    return max(1.0, (group_sum_of_squares + max_effect) / (residuals @ residuals + 1))


def _estimate_model_variance(is_error: np.ndarray, folds: np.ndarray) -> float:
    """Return the variance of the true error rate between fits, which more rows do not reduce.

    It is the covariance of two rows that one model predicts, after removing each row's mean.
    """
    repeat_count = len(folds)
    residuals = (is_error - is_error.mean(axis=0)).ravel()
    model_ids = (folds + (folds.max() + 1) * np.arange(repeat_count)[:, None]).ravel()
    fold_sizes = np.bincount(model_ids)
    sum_of_squares = residuals @ residuals
    product_sum = np.sum(np.bincount(model_ids, residuals) ** 2) - sum_of_squares
    # Poor fits are rare and much worse than the rest, so a normal interval understates them.
    # The part of the sum that exceeds its own standard error therefore has extra weight.
    product_sum += 3 * max(0.0, product_sum - math.sqrt(2 / len(fold_sizes)) * sum_of_squares)
    pair_count = max(fold_sizes @ (fold_sizes - 1), 1)
    return max(0.0, product_sum / pair_count * repeat_count / (repeat_count - 1))
