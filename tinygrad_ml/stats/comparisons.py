"""Hypothesis tests and confidence intervals for the difference between two trained models."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, ndtr, ndtri
lazy from scipy.stats import fisher_exact

from tinygrad_ml.stats import _checks
from tinygrad_ml.stats._alignment import validate_paired_rows
from tinygrad_ml.stats.intervals import error_interval, is_approximately_normal
from tinygrad_ml.stats.results import Comparison


def compare_errors(
    errors_a: int, n_a: int, errors_b: int, n_b: int, *, confidence: float = 0.95
) -> Comparison:
    """Compare two models that were tested on independent sets of rows.

    The difference has variance se_a² + se_b². The p-value is from the z test, or from Fisher's
    exact test if the counts are too small for the normal approximation.

    Args:
        errors_a: Number of rows that the first model misclassified.
        n_a: Number of rows in the first model's test set.
        errors_b: Number of rows that the second model misclassified.
        n_b: Number of rows in the second model's test set.
        confidence: Nominal coverage, in (0, 1).

    Returns:
        A `Comparison` of the first error rate minus the second.

    Raises:
        TypeError: If a count is not a number.
        ValueError: If a count is fractional or out of range, or `confidence` is out of range.

    Examples:
        >>> from tinygrad_ml import stats
        >>> result = stats.compare_errors(30, 100, 20, 100)
        >>> round(result.std_error, 4), round(result.p_value, 4)
        (0.0608, 0.1002)
    """
    errors_a, n_a = _checks.validate_error_count(errors_a, n_a, "_a")
    errors_b, n_b = _checks.validate_error_count(errors_b, n_b, "_b")
    a = error_interval(errors_a, n_a, confidence=confidence)
    b = error_interval(errors_b, n_b, confidence=confidence)
    difference = a.estimate - b.estimate
    std_error = math.hypot(a.std_error, b.std_error)

    if is_approximately_normal(errors_a, n_a) and is_approximately_normal(errors_b, n_b):
        method = "z test"
        p_value = 2 * ndtr(-abs(difference) / std_error)
    else:
        method = "Fisher's exact test"
        p_value = fisher_exact([[errors_a, n_a - errors_a], [errors_b, n_b - errors_b]]).pvalue

    # Agresti and Caffo's interval and Newcombe's undercover at different rates: take their union.
    rate_a, rate_b = (errors_a + 1) / (n_a + 2), (errors_b + 1) / (n_b + 2)
    variance = rate_a * (1 - rate_a) / (n_a + 2) + rate_b * (1 - rate_b) / (n_b + 2)
    low, high = _compute_normal_interval(rate_a - rate_b, math.sqrt(variance), confidence)
    low = min(low, difference - math.hypot(a.estimate - a.low, b.high - b.estimate))
    high = max(high, difference + math.hypot(a.high - a.estimate, b.estimate - b.low))
    return Comparison(difference, std_error, low, high, float(p_value), confidence, method)


def mcnemar(
    y: ArrayLike, predicted_a: ArrayLike, predicted_b: ArrayLike, *, confidence: float = 0.95
) -> Comparison:
    """Compare two classifiers on one shared test set, by McNemar's exact test.

    Only discordant rows, which exactly one model misclassifies, are evidence. Under the null
    hypothesis each of them counts against either model with probability 0.5.

    Args:
        y: True labels, shape (n,). pandas objects are aligned by index.
        predicted_a: The first model's predicted labels, shape (n,).
        predicted_b: The second model's predicted labels, shape (n,).
        confidence: Nominal coverage, in (0, 1).

    Returns:
        A `Comparison` of the first error rate minus the second.

    Raises:
        ValueError: If the lengths differ, the indices cannot be aligned, a value is missing, or
            the predictions are not labels with the encoding of `y`.

    Examples:
        >>> from tinygrad_ml import stats
        >>> y = ["cat"] * 10 + ["dog"] * 10
        >>> result = stats.mcnemar(y, ["cat"] * 18 + ["dog"] * 2, y)
        >>> result.difference, round(result.p_value, 4)
        (0.4, 0.0078)
    """
    _checks.validate_fraction("confidence", confidence)
    y, a, b = validate_paired_rows(y=y, predicted_a=predicted_a, predicted_b=predicted_b)
    is_error_a, is_error_b = _find_errors(y, a, "predicted_a"), _find_errors(y, b, "predicted_b")
    count_a, count_b = int((is_error_a & ~is_error_b).sum()), int((is_error_b & ~is_error_a).sum())

    # Twice the binomial probability of a split at least this uneven.
    p_value = min(1.0, 2 * float(betainc(max(count_a, count_b), min(count_a, count_b) + 1, 0.5)))
    difference, std_error = _compute_paired_difference(count_a, count_b, len(y))
    # Bonett and Price's pseudo-count for each model, and a continuity correction.
    centre, adjusted_std_error = _compute_paired_difference(count_a + 1, count_b + 1, len(y) + 2)
    low, high = _compute_normal_interval(centre, adjusted_std_error, confidence, 0.25 / len(y))
    return Comparison(difference, std_error, low, high, p_value, confidence, "McNemar's exact test")


def _compute_paired_difference(count_a: int, count_b: int, n: int) -> tuple[float, float]:
    """Return the difference in error rate and its standard error, from the discordant counts."""
    difference = (count_a - count_b) / n
    variance = (count_a + count_b) / n - difference**2
    return difference, math.sqrt(variance / n)


def _compute_normal_interval(
    centre: float, std_error: float, confidence: float, continuity_correction: float = 0.0
) -> tuple[float, float]:
    margin = float(ndtri((1 + confidence) / 2)) * std_error + continuity_correction
    return max(centre - margin, -1.0), min(centre + margin, 1.0)


def _find_errors(y: np.ndarray, predicted: np.ndarray, name: str) -> np.ndarray:
    """Return a mask of misclassified rows. Raise unless `predicted` has the encoding of `y`."""
    if y.ndim != 1 or predicted.ndim != 1:
        raise ValueError(
            f"y and {name} must hold one label per row, but have shapes {y.shape} and "
            f"{predicted.shape}. Convert scores or one-hot rows to labels with .argmax(axis=1)."
        )
    labels, predictions = set(y.tolist()), set(predicted.tolist())
    if any(isinstance(label, float) and not label.is_integer() for label in predictions - labels):
        raise ValueError(f"{name} holds fractions, not class labels. Pass predict()'s output.")
    label_is_text = {isinstance(label, str) for label in labels}
    if label_is_text.isdisjoint(isinstance(label, str) for label in predictions):
        raise ValueError(
            f"y holds labels such as {labels.pop()!r} but {name} holds {predictions.pop()!r}, "
            "so no row can match. Use text for both, or numbers for both."
        )
    if (labels, predictions) in (({0, 1}, {-1, 1}), ({-1, 1}, {0, 1})):
        raise ValueError(
            f"y holds {sorted(labels)} but {name} holds {sorted(predictions)}. "
            "Use the same encoding for both."
        )
    return y != predicted
