from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, multinomial

from tinygrad_ml import stats


def test_independent_test_sets():
    result = stats.compare_errors(30, 100, 20, 100)
    assert result.difference == pytest.approx(0.1)
    assert result.std_error == pytest.approx(0.060828, abs=1e-6)
    assert result.p_value == pytest.approx(0.1002, abs=5e-5)
    assert str(result) == (
        "The first model's error minus the second's is 10.0 percentage points (95% interval "
        "-2.1 to 21.7), which is not significant at the 5% level (z test, p = 0.1)."
    )


def test_small_test_sets_use_fisher_exact_test():
    # The standard error is 0 in both, so a z statistic would be infinite.
    assert stats.compare_errors(0, 2, 2, 2).p_value == pytest.approx(1 / 3)
    result = stats.compare_errors(0, 10, 0, 20)
    assert result.p_value == 1
    # Newcombe's published interval is (-0.1611, 0.2775).
    assert result.low == pytest.approx(-0.1611, abs=1e-4)
    assert 0.2775 <= result.high < 0.32


def test_difference_interval_covers_for_all_true_rates():
    results = [[stats.compare_errors(a, 30, b, 30) for b in range(31)] for a in range(31)]
    low, high = np.moveaxis([[(r.low, r.high) for r in row] for row in results], 2, 0)
    rates = np.linspace(0.005, 0.995, 60)
    probabilities = binom.pmf(np.arange(31), 30, rates[:, None])
    for (a, row_a), (b, row_b) in product(zip(rates, probabilities, strict=True), repeat=2):
        assert row_a @ ((low <= a - b) & (a - b <= high)) @ row_b >= 0.935


def test_mcnemar_interval_covers_for_all_true_rates():
    counts = np.array([(a, b, 30 - a - b) for a in range(31) for b in range(31 - a)])
    results = [stats.mcnemar([0] * 30, *np.repeat(np.eye(2, 3), row, axis=1)) for row in counts]
    low, high = np.array([(result.low, result.high) for result in results]).T
    for a, b in product(np.linspace(0.001, 0.49, 30), repeat=2):
        probabilities = multinomial.pmf(counts, 30, [a, b, 1 - a - b])
        assert probabilities @ ((low <= a - b) & (a - b <= high)) >= 0.935


def test_false_positive_rate_is_below_nominal_for_small_counts():
    probabilities = binom.pmf(np.arange(11), 12, 0.3)
    rejections = [
        [stats.compare_errors(a, 12, b, 12).p_value < 0.05 for a in range(11)] for b in range(11)
    ]
    assert 0 < probabilities @ rejections @ probabilities < 0.05


def test_invalid_count_message_names_the_parameter():
    with pytest.raises(ValueError, match="errors_b.*not a rate"):
        stats.compare_errors(30, 100, 0.2, 100)


def test_mcnemar():
    a, b = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [121, 59, 20, 800], axis=1)
    result = stats.mcnemar(np.zeros(1000), a, b)
    assert result.p_value == pytest.approx(4.43445e-6, rel=1e-5)
    assert result.difference == pytest.approx(0.062)
    assert result.std_error == pytest.approx((a - b).std() / np.sqrt(1000))
    assert (result.low, result.high) == pytest.approx((0.036, 0.088), abs=1e-3)
    swapped = stats.mcnemar(np.zeros(1000), b, a)
    assert (swapped.difference, swapped.p_value) == (-result.difference, result.p_value)


def test_mcnemar_without_discordant_rows():
    result = stats.mcnemar([0, 1, 1], [0, 1, 0], [0, 1, 0])
    assert result.p_value == 1
    assert result.low < result.difference == 0 < result.high


def test_mcnemar_accepts_text_series_and_columns():
    y = pd.Series(list("abab"), index=[3, 2, 1, 0], dtype="category")
    result = stats.mcnemar(y, pd.DataFrame({"label": list("aaaa")}, index=y.index), list("abab"))
    assert result == stats.mcnemar([0, 1, 0, 1], [0, 0, 0, 0], [False, True, False, True])


@pytest.mark.parametrize(
    "predicted, message",
    [
        ([0.2, 0.9], "fractions"),
        ([[0.8, 0.2], [0.1, 0.9]], "argmax"),
        (["0", "1"], "text for both"),
        ([-1, 1], "same encoding"),
        ([0, None], "missing in row 1"),
        ([0, 1, 1], "same test rows"),
    ],
)
def test_mcnemar_rejects_invalid_labels(predicted, message):
    with pytest.raises(ValueError, match=message):
        stats.mcnemar([0, 1], [0, 1], predicted)
