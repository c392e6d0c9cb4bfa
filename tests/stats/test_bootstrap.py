from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score

from tinygrad_ml import stats


def rmse(y, predicted):
    return np.sqrt(np.mean((y - predicted) ** 2))


def accuracy(y, predicted):
    return np.mean(y == predicted)


@pytest.fixture
def rows():
    y, noise = np.random.default_rng(0).normal(size=(2, 200))
    return y, y + noise


def test_large_sample_matches_scipy_percentile_interval():
    y, noise = np.random.default_rng(0).normal(size=(2, 3000))
    actual = stats.score_interval(rmse, y, y + noise, confidence=0.9, random_state=0)
    options = {"confidence_level": 0.9, "method": "percentile", "n_resamples": 1000}
    expected = bootstrap((y, y + noise), rmse, paired=True, rng=1, **options)
    assert actual.estimate == rmse(y, y + noise)
    assert (actual.low, actual.high) == pytest.approx(expected.confidence_interval, abs=0.004)
    assert actual.std_error == pytest.approx(expected.standard_error, rel=0.08)


@pytest.mark.parametrize(
    "draw_errors, true_rmse, max_width",
    [
        (lambda generator: generator.normal(size=30), 1, 0.8),
        (lambda generator: generator.exponential(size=30) - 1, 1, 1.8),
    ],
    ids=["normal", "skewed"],
)
def test_rmse_interval_covers_on_thirty_rows(draw_errors, true_rmse, max_width):
    generator = np.random.default_rng(0)
    options = {"n_resamples": 300, "random_state": generator}
    intervals = [
        stats.score_interval(rmse, np.zeros(30), draw_errors(generator), **options)
        for _ in range(250)
    ]
    assert np.mean([i.low <= true_rmse <= i.high for i in intervals]) >= 0.935
    assert np.median([i.high - i.low for i in intervals]) < max_width


@pytest.mark.parametrize("label", [0, 1, True, "cat"])
def test_single_class_without_errors_has_positive_width(label):
    interval = stats.score_interval(accuracy, [label] * 30, [label] * 30, random_state=0)
    assert (interval.low, interval.high) == pytest.approx((0.884, 1), abs=0.02)


def test_integer_targets_are_not_treated_as_classes():
    generator = np.random.default_rng(0)
    y = generator.integers(1000, size=200)
    predicted = y + generator.integers(-10, 11, size=200)
    assert stats.score_interval(rmse, y, predicted, random_state=0).high < 7


@pytest.mark.parametrize("convert", [np.asarray, np.vectorize(str), np.vectorize(float)])
def test_probabilities_accept_any_label_type(convert):
    generator = np.random.default_rng(0)
    y, probabilities = generator.integers(3, size=60), generator.dirichlet([1, 1, 1], 60)
    actual, expected = (
        stats.score_interval(log_loss, labels, probabilities, n_resamples=100, random_state=0)
        for labels in (convert(y), y)
    )
    assert actual == expected
    assert actual.low < log_loss(y, probabilities) < actual.high


def test_captured_sample_weights_raise(rows):
    weights = np.random.default_rng(1).random(200)
    with pytest.raises(ValueError, match="sample_weight"):
        stats.score_interval(partial(mean_absolute_error, sample_weight=weights), *rows)

    def weighted_error(y, predicted):
        return mean_absolute_error(y[:, 0], predicted, sample_weight=y[:, 1])

    y = np.column_stack([rows[0], weights])
    interval = stats.score_interval(weighted_error, y, rows[1], n_resamples=100, random_state=0)
    assert interval.low < weighted_error(y, rows[1]) < interval.high


def test_series_lists_and_columns_give_the_same_interval(rows):
    y, predicted = rows
    expected = stats.score_interval(rmse, y, predicted, n_resamples=100, random_state=0)
    containers = pd.Series(y, index=np.arange(200)[::-1]), predicted[:, None].tolist()
    assert stats.score_interval(rmse, *containers, n_resamples=100, random_state=0) == expected


def test_resamples_with_one_class_are_skipped():
    y, scores = [0] * 8 + [1, 1], [1, 2, 3, 4, 5, 6, 7, 9, 8, 10]
    interval = stats.score_interval(roc_auc_score, y, scores, n_resamples=100, random_state=0)
    assert 0 < interval.low < interval.estimate <= interval.high == 1


@pytest.mark.parametrize("errors", [0, 1, 2, 5, 9])
def test_accuracy_interval_matches_clopper_pearson(errors):
    y = np.array(["cat", "dog"] * 50)
    predicted = np.where(np.arange(100) < errors, "fox", y)
    interval = stats.score_interval(accuracy, y, predicted, random_state=0)
    exact = stats.error_interval(errors, 100, method="exact")
    assert (interval.low, interval.high) == pytest.approx(
        (1 - exact.high, 1 - exact.low), abs=0.011
    )
    assert y.tolist() == ["cat", "dog"] * 50


@pytest.mark.parametrize(
    "score, y, predicted, message",
    [
        ("f1", [0, 1], [0, 1], "must be a function"),
        (rmse, [], [], "one entry per test row"),
        (rmse, [1], [1], "at least 2"),
        (rmse, [0, 1, 1], [0, 1], "y has 3, predicted has 2"),
        (rmse, [0, 1], [0, np.nan], "predicted is missing in row 1"),
        (np.subtract, [0, 1], [0, 1], "one finite number"),
        (lambda y, _: 1 / (len(set(y)) // 9), range(9), range(9), "undefined on"),
    ],
)
def test_invalid_input_raises(score, y, predicted, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stats.score_interval(score, y, predicted, random_state=0)
