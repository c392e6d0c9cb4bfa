import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from tinygrad_ml import stats


@pytest.mark.parametrize("errors, n, expected", [(12, 100, 0.0325), (3, 25, 0.0650)])
def test_standard_error(errors, n, expected):
    interval = stats.error_interval(errors, n)
    assert interval.estimate == errors / n
    assert interval.std_error == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"method": "normal"}, (0.157987, 0.442013)),
        ({"method": "normal", "side": "upper"}, (0, 0.419181)),
        ({"method": "normal", "side": "lower"}, (0.6 - 0.419181, 1)),
        ({}, (0.180748, 0.454300)),
        ({"method": "wilson"}, (0.180748, 0.454300)),
        ({"method": "exact"}, (0.165627, 0.465316)),
    ],
)
def test_twelve_errors_in_forty_rows(options, expected):
    interval = stats.error_interval(12, 40, **options)
    assert (interval.low, interval.high) == pytest.approx(expected, abs=1e-6)


@settings(derandomize=True, deadline=None, database=None)
@given(
    errors=st.integers(0, 300),
    correct_count=st.integers(0, 5000),
    confidence=st.floats(0.55, 0.999),
    method=st.sampled_from(["wilson", "exact"]),
    sides=st.sampled_from([("two-sided", "two-sided"), ("upper", "less"), ("lower", "greater")]),
)
def test_agrees_with_scipy(errors, correct_count, confidence, method, sides):
    n = max(errors + correct_count, 1)
    actual = stats.error_interval(errors, n, confidence=confidence, method=method, side=sides[0])
    expected = binomtest(errors, n, alternative=sides[1]).proportion_ci(confidence, method)
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=1e-9)
    assert 0 <= actual.low <= actual.estimate <= actual.high <= 1


@pytest.mark.parametrize(
    "method, minimum, maximum",
    [("normal", 0.785, 0.795), ("wilson", 0.94, 0.98), ("exact", 0.95, 1)],
)
def test_coverage_at_low_error_rate(method, minimum, maximum):
    intervals = [stats.error_interval(errors, 592, method=method) for errors in range(30)]
    covering = [errors for errors, i in enumerate(intervals) if i.low <= 0.005 <= i.high]
    assert minimum < binom.pmf(covering, 592, 0.005).sum() < maximum


@pytest.mark.parametrize("side", ["two-sided", "upper", "lower"])
@pytest.mark.parametrize("n", [30, 31, 40, 57, 100, 592])
def test_default_interval_covers_for_all_true_rates(n, side):
    def get_limits(method):
        intervals = [stats.error_interval(r, n, side=side, method=method) for r in range(n + 1)]
        return np.array([(interval.low, interval.high) for interval in intervals]).T

    low, high = get_limits("auto")
    # Coverage has its minima just outside the limits.
    rates = np.concatenate([low - 1e-9, high + 1e-9]).clip(0, 1)[:, None]
    coverages = (binom.pmf(np.arange(n + 1), n, rates) * ((low <= rates) & (rates <= high))).sum(1)
    assert coverages.min() >= 0.937
    wilson_low, wilson_high = get_limits("wilson")
    assert np.mean(high - low) < 1.03 * np.mean(wilson_high - wilson_low)


def test_sentences():
    assert str(stats.error_interval(160, 10_000, side="upper")) == (
        "The error is 1.60% (160 of 10,000 rows), with a 95% Wilson upper bound of 1.82%."
    )
    assert "too small to trust" in str(stats.error_interval(1, 100, method="normal"))
    assert "too small to trust" not in str(stats.error_interval(12, 40, method="normal"))


@pytest.mark.parametrize("convert", [np.uint8, np.int64, np.float32, np.array])
def test_counts_of_any_type(convert):
    assert stats.error_interval(convert(100), convert(250)) == stats.error_interval(100, 250)


@pytest.mark.parametrize(
    "errors, n, options, message",
    [
        (0.12, 100, {}, "not a rate"),
        (np.nan, 100, {}, "an integer"),
        ([True, False], 2, {}, r"\.sum\(\)"),
        ("3", 10, {}, "an integer"),
        (0, 0, {}, "at least 1"),
        (-1, 10, {}, "at least 0"),
        (40, 12, {}, "more errors than rows"),
        (1, 10, {"confidence": 95}, "0.95"),
        (1, 10, {"method": "wald"}, "'normal'"),
        (1, 10, {"side": "both"}, "'two-sided'"),
    ],
)
def test_invalid_input_raises(errors, n, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stats.error_interval(errors, n, **options)


def test_required_size_matches_published_values():
    sizes = [stats.required_test_size(margin, method="normal") for margin in (0.05, 0.03, 0.01)]
    assert sizes == [385, 1068, 9604]


@pytest.mark.parametrize("method", ["wilson", "normal", "exact"])
@pytest.mark.parametrize("tenths", [1, 5, 9])
def test_required_size_is_minimal(method, tenths):
    def compute_margin(tens):
        interval = stats.error_interval(tenths * tens, 10 * tens, method=method)
        return max(interval.high - interval.estimate, interval.estimate - interval.low)

    n = stats.required_test_size(0.02, error=tenths / 10, method=method)
    assert compute_margin((n + 9) // 10) <= 0.02 < compute_margin((n - 1) // 10)


@pytest.mark.parametrize("margin, message", [(3, "0.05"), (0, "between"), (1e-9, "wider")])
def test_invalid_margin_raises(margin, message):
    with pytest.raises(ValueError, match=message):
        stats.required_test_size(margin)
