"""Result classes of `stats`. `str` formats each as one sentence."""

import math
from dataclasses import dataclass, field

from tinygrad_ml.pickling import StablePickle


@dataclass(frozen=True)
class Interval(StablePickle):
    """An estimate with its confidence interval, from one of the `*_interval` functions.

    Attributes:
        estimate: The point estimate.
        std_error: Its standard error.
        low: The lower limit.
        high: The upper limit.
        confidence: The nominal coverage.
        method: The name of the method that gave the limits.
        side: "two-sided", "upper" or "lower".
        n: The number of rows.
        sentence: The text that `str` returns.

    Examples:
        >>> from tinygrad_ml import stats
        >>> interval = stats.error_interval(12, 100)
        >>> interval.estimate, round(interval.std_error, 4)
        (0.12, 0.0325)
    """

    estimate: float
    std_error: float
    low: float
    high: float
    confidence: float
    method: str
    side: str
    n: int
    sentence: str = field(repr=False)

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class Comparison(StablePickle):
    """The first model's error rate minus the second's, from `compare_errors` or `mcnemar`.

    Attributes:
        difference: The difference in error rate.
        std_error: Its standard error.
        low: The lower limit of its confidence interval.
        high: The upper limit.
        p_value: The two-sided p-value for the null hypothesis of equal error rates.
        confidence: The nominal coverage.
        method: The name of the test.

    Examples:
        >>> from tinygrad_ml import stats
        >>> round(stats.compare_errors(30, 100, 20, 100).difference, 2)
        0.1
    """

    difference: float
    std_error: float
    low: float
    high: float
    p_value: float
    confidence: float
    method: str

    def __str__(self) -> str:
        percentages = (100 * value for value in (self.difference, self.low, self.high))
        difference, low, high = format_values(*percentages, width=100 * (self.high - self.low))
        return (
            f"The first model's error minus the second's is {difference} percentage points "
            f"({format_percentage(self.confidence)} interval {low} to {high}), "
            f"{_format_significance(self.p_value, self.confidence, self.method)}."
        )


@dataclass(frozen=True)
class LearnerComparison(StablePickle):
    """The first learner's mean score minus the second's, from `compare_learners`.

    Attributes:
        difference: The mean difference in score over the folds.
        p_value: The two-sided p-value for the null hypothesis of equal scores.
        scores_a: The first learner's score on each fold. Higher is better.
        scores_b: The second learner's score on each fold.
        confidence: One minus the significance level.
        method: The name of the test.
    """

    difference: float
    p_value: float
    scores_a: tuple[float, ...]
    scores_b: tuple[float, ...]
    confidence: float
    method: str

    def __str__(self) -> str:
        fold_count = len(self.scores_a)
        mean_a, mean_b = sum(self.scores_a) / fold_count, sum(self.scores_b) / fold_count
        return (
            f"Over {fold_count} folds the first learner scores {mean_a:.4g} and "
            f"the second {mean_b:.4g}, a difference of {self.difference:.3g}, "
            f"{_format_significance(self.p_value, self.confidence, self.method)}."
        )


def format_values(*values: float, width: float) -> list[str]:
    """Format `values` with enough decimals to resolve an interval of size `width`."""
    decimals = max(1, 1 - math.floor(math.log10(width))) if width > 0 else 3
    return [f"{value:.{decimals}f}" for value in values]


def format_percentage(probability: float) -> str:
    """Format 0.95 as 95%."""
    return f"{100 * probability:.8g}%"


def _format_significance(p_value: float, confidence: float, method: str) -> str:
    conclusion = "significant" if p_value < 1 - confidence else "not significant"
    p_text = f"p = {p_value:.3g}" if p_value >= 1e-12 else "p < 1e-12"
    significance = format_percentage(1 - confidence)
    return f"which is {conclusion} at the {significance} level ({method}, {p_text})"
