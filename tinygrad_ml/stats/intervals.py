"""Confidence intervals for an error rate: r errors in n independent rows are binomial."""

import math
from bisect import bisect_left
from typing import Any

import numpy as np
from scipy.special import betainc, betaincinv, ndtri

from tinygrad_ml.stats import _checks
from tinygrad_ml.stats.results import Interval, format_percentage, format_values

METHODS = frozendict(wilson="Wilson", normal="normal", exact="exact")
SIDES = ("two-sided", "upper", "lower")
MAX_ROW_COUNT = 10**12
# The default interval misses at most this multiple of 1 - confidence: 6.25% at a nominal 5%.
MAX_MISS_RATIO = 1.25


def error_interval(
    errors: int,
    n: int,
    *,
    confidence: float = 0.95,
    method: str = "auto",
    side: str = "two-sided",
) -> Interval:
    """Return a confidence interval for a model's true error rate.

    Args:
        errors: Number of misclassified test rows. A count on training rows is biased low.
        n: Number of test rows.
        confidence: Nominal coverage, in (0, 1).
        method: "auto" (Wilson's interval, widened at the counts where a nominal 95% would cover
            less than 93.75%), "wilson", "normal" (the textbook's, unreliable when errors are few)
            or "exact" (Clopper-Pearson, never below the nominal coverage).
        side: "two-sided", "upper" (`low` is 0) or "lower" (`high` is 1).

    Returns:
        An `Interval` whose `estimate` is `errors / n`.

    Raises:
        TypeError: If `errors` or `n` is not a number.
        ValueError: If a count is fractional, `errors` is outside [0, n], or an option is invalid.

    Examples:
        >>> from tinygrad_ml import stats
        >>> print(stats.error_interval(12, 40))
        The error is 30.0% (12 of 40 rows), with a 95% Wilson interval of 18.1% to 45.4%.
        >>> round(stats.error_interval(0, 300, method="exact", side="upper").high, 4)
        0.0099
    """
    errors, n = _checks.validate_error_count(errors, n)
    _checks.validate_fraction("confidence", confidence)
    _checks.validate_choice("method", method, ("auto", *METHODS))
    _checks.validate_choice("side", side, SIDES)

    is_two_sided = side == "two-sided"
    one_sided_confidence = (1 + confidence) / 2 if is_two_sided else confidence
    is_auto, method = method == "auto", "wilson" if method == "auto" else method
    method_name = METHODS[method]
    # The error is at least p if the accuracy is at most 1 - p, so both limits are upper bounds.
    counts = (n if side == "upper" else n - errors, n if side == "lower" else errors)
    bounds = [
        float(compute_upper_bound(count, n, one_sided_confidence, method)) for count in counts
    ]
    if is_auto:
        widened = [_widen_wilson_bound(count, n, confidence, is_two_sided) for count in counts]
        if widened != bounds:
            bounds, method, method_name = widened, "widened wilson", "widened Wilson"
    low, high = 1 - bounds[0], bounds[1]
    estimate = errors / n
    std_error = math.sqrt(estimate * (1 - estimate) / n)

    width = {"two-sided": (high - low) / 2, "upper": high - estimate, "lower": estimate - low}[side]
    estimate_text, low_text, high_text = format_values(
        100 * estimate, 100 * low, 100 * high, width=100 * width
    )
    limits_text = {
        "two-sided": f"interval of {low_text}% to {high_text}%",
        "upper": f"upper bound of {high_text}%",
        "lower": f"lower bound of {low_text}%",
    }[side]
    if method == "normal" and not is_approximately_normal(errors, n):
        limits_text += ", though the counts are too small to trust the normal approximation"
    sentence = (
        f"The error is {estimate_text}% ({errors:,} of {n:,} rows), "
        f"with a {format_percentage(confidence)} {method_name} {limits_text}."
    )
    return Interval(estimate, std_error, low, high, confidence, method, side, n, sentence)


def required_test_size(
    margin: float, *, error: float = 0.5, confidence: float = 0.95, method: str = "wilson"
) -> int:
    """Return the minimum test set size that puts both limits within `margin` of `error`.

    Args:
        margin: Maximum distance from the estimate to either limit, in (0, 1).
        error: Expected error rate. The default is the worst case.
        confidence: Nominal coverage, in (0, 1).
        method: "wilson", "normal" or "exact", as in `error_interval`.

    Returns:
        The number of test rows.

    Raises:
        ValueError: If an argument is out of range, or `margin` needs more than 10¹² rows.

    Examples:
        >>> from tinygrad_ml import stats
        >>> stats.required_test_size(0.03, method="normal")
        1068
        >>> stats.required_test_size(0.01, error=0.05)
        2167
    """
    for name, value in (("margin", margin), ("error", error), ("confidence", confidence)):
        _checks.validate_fraction(name, value)
    _checks.validate_choice("method", method, METHODS)
    # Intervals are symmetric about 0.5, and the limit on the side of 0.5 is the more distant.
    rate = min(error, 1 - error)

    def is_sufficient(n: int) -> bool:
        return bool(compute_upper_bound(rate * n, n, (1 + confidence) / 2, method) - rate <= margin)

    # Search upwards, because SciPy's beta quantile is least accurate for very large counts.
    search_limit = 1
    while not is_sufficient(search_limit):
        if search_limit >= MAX_ROW_COUNT:
            raise ValueError(
                f"margin={margin} needs over {MAX_ROW_COUNT:,} rows. Pass a wider margin."
            )
        search_limit *= 10
    return bisect_left(range(search_limit), True, lo=1, key=is_sufficient)


def is_approximately_normal(errors: int, n: int) -> bool:
    """Apply the textbook's rule for the normal approximation: n >= 30 and n e (1 - e) >= 5."""
    return n >= 30 and errors * (n - errors) >= 5 * n


def compute_upper_bound(errors: Any, n: Any, confidence: float, method: str) -> np.ndarray:
    """Return one-sided upper bounds on error rates. Counts may be arrays, and fractional."""
    rate = errors / n
    z = ndtri(confidence)  # the normal quantile
    if method == "exact":
        bound = betaincinv(errors + 1, n - errors, confidence)  # the beta quantile
    elif method == "normal":
        bound = rate + z * np.sqrt(rate * (1 - rate) / n)
    else:
        # Wilson: the rate p for which the observed rate is z of p's standard errors below p.
        margin = z * np.sqrt(errors * (1 - rate) + z**2 / 4)
        bound = (errors + z**2 / 2 + margin) / (n + z**2)
    return np.where(errors >= n, 1.0, np.clip(bound, 0, 1))


def _widen_wilson_bound(errors: int, n: int, confidence: float, is_two_sided: bool) -> float:
    """Return Wilson's upper limit, raised past any true rates at which it would undercover.

    Coverage has its minima just outside the limits, where one more count stops covering.
    """
    one_sided_confidence = (1 + confidence) / 2 if is_two_sided else confidence
    z = ndtri(one_sided_confidence)

    def is_undercovered(rate: float) -> bool:
        miss_probability = 1 - betainc(errors + 1, n - errors, rate)  # P(count <= errors)
        max_covering_count = math.floor(n * rate + z * math.sqrt(n * rate * (1 - rate)))
        if is_two_sided and max_covering_count < n:
            miss_probability += betainc(max_covering_count + 1, n - max_covering_count, rate)
        return bool(miss_probability > MAX_MISS_RATIO * (1 - confidence))

    low = float(compute_upper_bound(errors, n, one_sided_confidence, "wilson"))
    if errors == n or not is_undercovered(low):
        return low
    step = 0.01 / n
    while low + step < 1 and is_undercovered(low + step):
        step *= 2
    high = min(low + step, 1.0)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if is_undercovered(middle) else (low, middle)
    return high
