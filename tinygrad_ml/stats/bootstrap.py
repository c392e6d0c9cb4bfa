"""Confidence intervals for any score, by resampling the test rows."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from tinygrad_ml.stats import _checks
from tinygrad_ml.stats._alignment import align_columns, validate_paired_rows
from tinygrad_ml.stats._pseudo_rows import Row, propose_pseudo_rows
from tinygrad_ml.stats._seeds import make_generator
from tinygrad_ml.stats._substitution import substitute_metrics
from tinygrad_ml.stats.results import Interval, format_percentage, format_values

type Score = Callable[[np.ndarray, np.ndarray], Any]

MIN_RESAMPLE_COUNT = 100


def score_interval(
    score: Score,
    y: ArrayLike,
    predicted: ArrayLike,
    *,
    confidence: float = 0.95,
    n_resamples: int = 2000,
    random_state: Any = None,
) -> Interval:
    """Return a bootstrap confidence interval for `score(y, predicted)`, such as F1, AUC or RMSE.

    A resample holds no error worse than the test set's, so the percentile bootstrap undercovers on
    small test sets. Each limit therefore comes from resampling the rows plus one pseudo-row that
    moves the score towards that limit. For accuracy, this is the Clopper-Pearson interval.

    Args:
        score: Function of `(y, predicted)` that returns one number. Resamples on which it is
            undefined (AUC with one class) are skipped.
        y: True labels or targets, shape (n, ...). pandas objects are aligned by index.
        predicted: Predicted labels, scores or targets, shape (n, ...).
        confidence: Nominal coverage, in (0, 1).
        n_resamples: Total number of resamples, at least 100.
        random_state: None, an int, a Generator or a RandomState.

    Returns:
        An `Interval` whose `estimate` is `score(y, predicted)`.

    Raises:
        TypeError: If `score` is not callable.
        ValueError: If the rows cannot be paired, a value is missing, or `score` is not a finite
            scalar, is undefined on most resamples, or holds per-row data such as `sample_weight`.

    Examples:
        >>> import numpy as np
        >>> from tinygrad_ml import stats
        >>> def rmse(y, predicted):
        ...     return np.sqrt(np.mean((y - predicted) ** 2))
        >>> noise = np.random.default_rng(0).normal(size=200)
        >>> interval = stats.score_interval(rmse, np.zeros(200), noise, random_state=0)
        >>> interval.low < 1 < interval.high
        True
    """
    if not callable(score):
        raise TypeError(
            f"score must be a function of (y, predicted), such as sklearn.metrics.f1_score, "
            f"but is {score!r}."
        )
    _checks.validate_fraction("confidence", confidence)
    n_resamples = _checks.validate_integer("n_resamples", n_resamples, minimum=MIN_RESAMPLE_COUNT)
    y, predicted = validate_paired_rows(y=y, predicted=align_columns(y, predicted))
    n = _checks.validate_integer("The number of test rows", len(y), minimum=2)
    estimate = score(y.copy(), predicted.copy())
    if np.ndim(estimate) != 0 or not np.isfinite(estimate):
        raise ValueError(f"score(y, predicted) must be one finite number, but is {estimate!r}.")
    estimate = float(estimate)

    generator = make_generator(random_state)
    with warnings.catch_warnings(action="ignore"):  # the first call has shown the relevant ones
        _validate_no_captured_rows(score, y, predicted, estimate)
        score = _select_implementation(score, y, predicted, estimate)
        # One third for the plain resamples, and one third for each limit.
        resample_count = max(n_resamples // 3, MIN_RESAMPLE_COUNT)
        scores, influences = _resample_rows(score, y, predicted, resample_count, generator)
        low_row, high_row = _select_pseudo_rows(score, y, predicted, influences)
        low, high = (
            _compute_limit(score, y, predicted, row, scores, probability, resample_count, generator)
            for row, probability in [
                (low_row, (1 - confidence) / 2),
                (high_row, (1 + confidence) / 2),
            ]
        )
    low, high = min(low, estimate), max(high, estimate)

    estimate_text, low_text, high_text = format_values(estimate, low, high, width=(high - low) / 2)
    sentence = (
        f"The score is {estimate_text} on {n:,} rows, "
        f"with a {format_percentage(confidence)} bootstrap interval of {low_text} to {high_text}."
    )
    std_error = float(scores.std(ddof=1))
    return Interval(
        estimate, std_error, low, high, confidence, "bootstrap", "two-sided", n, sentence
    )


def _evaluate_score(
    score: Score,
    y: np.ndarray,
    predicted: np.ndarray,
    undefined_errors: tuple[type[Exception], ...] = (ValueError, ZeroDivisionError),
) -> float:
    """Return the score, or NaN if it raises one of `undefined_errors`."""
    try:
        return float(score(y, predicted))
    except undefined_errors:
        return math.nan


def _validate_no_captured_rows(
    score: Score, y: np.ndarray, predicted: np.ndarray, estimate: float
) -> None:
    """Raise if `score` depends on the row order and count, as one that captured weights does."""
    row_indices = np.random.default_rng(0).permutation(len(y))
    permuted_score = _evaluate_score(score, y[row_indices], predicted[row_indices])
    if math.isclose(permuted_score, estimate, rel_tol=1e-5):
        return
    shorter = row_indices[1:]
    if math.isnan(_evaluate_score(score, y[shorter], predicted[shorter], (ValueError, IndexError))):
        raise ValueError(
            "score uses per-row data other than its arguments, such as sample_weight, which "
            "cannot be resampled with the rows. Pass y=np.column_stack([y, weights]) and split "
            "the columns inside score."
        )


def _select_implementation(
    score: Score, y: np.ndarray, predicted: np.ndarray, estimate: float
) -> Score:
    """Return `score` with NumPy versions of scikit-learn's metrics, if it reproduces `estimate`."""
    fast_score = substitute_metrics(score)
    actual = _evaluate_score(fast_score, y.copy(), predicted.copy(), (Exception,))
    return fast_score if math.isclose(actual, estimate, rel_tol=1e-5, abs_tol=1e-7) else score


def _generate_resamples(n: int, count: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield `count` vectors of `n` row indices, drawn in batches of bounded size."""
    batch_size = max(1, 2**16 // n)
    for start in range(0, count, batch_size):
        yield from generator.integers(n, size=(min(batch_size, count - start), n))


def _resample_rows(
    score: Score, y: np.ndarray, predicted: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the defined scores of `count` resamples, and each row's influence on the score.

    The influence is the covariance of the score with the row's multiplicity, up to a factor.
    """
    n = len(y)
    scores = []
    multiplicity_sums, product_sums = np.zeros((2, n))
    for row_indices in _generate_resamples(n, count, generator):
        value = _evaluate_score(score, y[row_indices], predicted[row_indices])
        if math.isfinite(value):
            scores.append(value)
            multiplicities = np.bincount(row_indices, minlength=n)
            multiplicity_sums += multiplicities
            product_sums += value * multiplicities
    if len(scores) < count / 2:
        raise ValueError(
            f"The score is undefined on {count - len(scores)} of {count} resamples, "
            "as happens when a class has only a row or two. Use a larger test set."
        )
    return np.array(scores), product_sums - np.mean(scores) * multiplicity_sums


def _append_row(y: np.ndarray, predicted: np.ndarray, row: Row) -> Row:
    return np.concatenate([y, row[0]]), np.concatenate([predicted, row[1]])


def _select_pseudo_rows(
    score: Score, y: np.ndarray, predicted: np.ndarray, influences: np.ndarray
) -> tuple[Row, Row]:
    """Return the candidate pseudo-rows that lower and raise the score most."""
    candidates = propose_pseudo_rows(y, predicted, influences)
    # A candidate replaces the least influential row, so that `score` always receives n rows.
    is_retained = np.arange(len(y)) != np.abs(influences).argmin()
    y, predicted = y[is_retained], predicted[is_retained]
    # A candidate may lie outside the score's domain, which it can report with any exception.
    scores = np.array(
        [_evaluate_score(score, *_append_row(y, predicted, r), (Exception,)) for r in candidates]
    )
    is_defined = np.isfinite(scores)
    return (
        candidates[np.where(is_defined, scores, np.inf).argmin()],
        candidates[np.where(is_defined, scores, -np.inf).argmax()],
    )


def _compute_limit(
    score: Score,
    y: np.ndarray,
    predicted: np.ndarray,
    pseudo_row: Row,
    plain_scores: np.ndarray,
    probability: float,
    count: int,
    generator: np.random.Generator,
) -> float:
    """Return a quantile of the score over resamples of the rows plus `pseudo_row`.

    The sampling is stratified by the pseudo-row's multiplicity, which is binomial. `plain_scores`
    are the stratum in which it is 0.
    """
    n = len(y)
    y, predicted = _append_row(y, predicted, pseudo_row)
    cdf = bdtr(np.arange(min(n, 20) + 1), n, 1 / (n + 1))
    multiplicities = np.searchsorted(cdf, cdf[0] + (1 - cdf[0]) * (np.arange(count) + 0.5) / count)
    scores = np.empty(count)
    for index, row_indices in enumerate(_generate_resamples(n, count, generator)):
        row_indices[: multiplicities[index]] = n
        scores[index] = _evaluate_score(score, y[row_indices], predicted[row_indices])
    scores = scores[np.isfinite(scores)]
    weights = np.repeat([cdf[0], 1 - cdf[0]], [len(plain_scores), len(scores)])
    all_scores = np.concatenate([plain_scores, scores])
    return float(np.quantile(all_scores, probability, weights=weights, method="inverted_cdf"))
