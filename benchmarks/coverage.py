"""Measure the coverage and width of each 95% interval, and each 5% test's false positive rate.

Run: python benchmarks/coverage.py [--only STUDY ...]

A cell "96.0% (1.10)" is the coverage and the relative width. For simulated intervals, the width is
relative to an oracle's, which knows the sampling distribution of the estimate.
"""

import argparse
import time
from functools import partial

import numpy as np
import sklearn
from scipy.special import expit
from scipy.stats import binom, multinomial
from sklearn import metrics
from sklearn.tree import DecisionTreeClassifier

from tinygrad_ml import stats
from tinygrad_ml.stats._metrics import METRICS
from tinygrad_ml.stats.cross_validation import FOLD_COUNT, REPEAT_COUNT, compute_fold_interval
from tinygrad_ml.stats.learners import compute_p_value
from tinygrad_ml.stats.splitting import assign_folds, find_row_groups, make_splits

TRUE_RATES = np.concatenate([np.geomspace(1e-4, 0.02, 100), np.linspace(0.02, 0.5, 400)])


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_row(*cells):
    texts = (f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def get_limits(results):
    return np.array([(result.low, result.high) for result in results]).T


def summarize_intervals(results, true_values, is_scale=False):
    """Format the coverage, and the median width relative to the oracle's."""
    low, high = get_limits(results)
    estimates = np.array([result.estimate for result in results])
    if is_scale:
        corrections = true_values / estimates * np.median(estimates)
    else:
        corrections = true_values - estimates
    oracle_width = np.ptp(np.quantile(corrections, [0.025, 0.975]))
    coverage = np.mean((low <= true_values) & (true_values <= high))
    return f"{coverage:.1%} ({np.median(high - low) / oracle_width:.2f})"


def measure_intervals(_):
    """Exact minimum coverage over true rates up to 0.5, and mean width relative to Wilson's."""
    methods = ("auto", "wilson", "normal", "exact")
    print_header("Rows", "Side", *methods)
    for n, side in [(n, "two-sided") for n in (30, 100, 1000)] + [(100, "upper"), (100, "lower")]:
        rates = TRUE_RATES[:, None]
        probabilities = binom.pmf(np.arange(n + 1), n, rates)
        coverages, widths = {}, {}
        for method in methods:
            options = {"method": method, "side": side}
            low, high = get_limits(stats.error_interval(r, n, **options) for r in range(n + 1))
            coverages[method] = (probabilities * ((low <= rates) & (rates <= high))).sum(axis=1)
            widths[method] = np.mean(high - low)
        cells = (f"{coverages[m].min():.1%} ({widths[m] / widths['wilson']:.2f})" for m in methods)
        print_row(n, side, *cells)


def measure_models(_):
    """Exact coverage and false positive rates, over a grid of pairs of true rates."""
    print_header("Test", "Rows", "Minimum coverage", "Mean coverage", "Maximum false positive rate")
    rates = np.concatenate([TRUE_RATES[::12], 1 - TRUE_RATES[::12]])

    def print_summary(name, size, results, rate_pairs, compute_probabilities):
        low, high = get_limits(results)
        is_significant = np.array([result.p_value < 0.05 for result in results])
        coverages, false_positive_rates = [], []
        for a, b in rate_pairs:
            probabilities = compute_probabilities(a, b)
            coverages.append(probabilities @ ((low <= a - b) & (a - b <= high)))
            false_positive_rates.append(probabilities @ is_significant if a == b else 0.0)
        print_row(f"`{name}`", size, min(coverages), np.mean(coverages), max(false_positive_rates))

    for n_a, n_b in ((30, 30), (30, 200), (100, 100)):
        a, b = np.indices((n_a + 1, n_b + 1)).reshape(2, -1)
        print_summary(
            "compare_errors",
            f"{n_a} and {n_b}",
            [stats.compare_errors(i, n_a, j, n_b) for i, j in zip(a, b, strict=True)],
            [(p, q) for p in rates for q in rates],
            lambda p, q, n_a=n_a, n_b=n_b: np.outer(
                binom.pmf(range(n_a + 1), n_a, p), binom.pmf(range(n_b + 1), n_b, q)
            ).ravel(),
        )
    for n in (30, 100):
        counts = [(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)]
        print_summary(
            "mcnemar",
            n,
            [stats.mcnemar([0] * n, *np.repeat(np.eye(2, 3), row, axis=1)) for row in counts],
            [(p, q) for p in rates for q in rates if q <= p and p + q < 1],
            partial(
                lambda c, n, p, q: multinomial.pmf(c, n, [p, q, 1 - p - q]), np.array(counts), n
            ),
        )


def draw_scores(generator, n, separation=1.5, prevalence=0.5):
    """Return binary labels, at least two of each class, and calibrated logits."""
    y = (generator.random(n) < prevalence).astype(int)
    if not 2 <= y.sum() <= n - 2:
        return draw_scores(generator, n, separation, prevalence)
    return y, separation * (separation * (y - 0.5) + generator.normal(size=n))


def draw_labels(generator, n, **options):
    y, logits = draw_scores(generator, n, **options)
    return y, (logits > 0).astype(int)


def draw_probabilities(generator, n, overconfidence=1, **options):
    y, logits = draw_scores(generator, n, **options)
    return y, expit(overconfidence * logits)


def draw_five_classes(generator, n):
    y, random_labels = generator.integers(5, size=(2, n))
    return y, np.where(generator.random(n) < 0.75, y, random_labels)


def draw_targets(generator, n, distribution):
    noise = {
        "normal": lambda: generator.normal(size=n),
        "Laplace": lambda: generator.laplace(size=n),
        "centred exponential": lambda: generator.exponential(size=n) - 1,
        "lognormal": lambda: generator.lognormal(size=n),
        "Student's t(5)": lambda: generator.standard_t(5, size=n),
        "5% outlier": lambda: generator.normal(size=n) * (1 + 4 * (generator.random(n) < 0.05)),
    }[distribution]()
    predicted = 2 * generator.normal(size=n)
    return predicted + noise, predicted


def measure_bootstrap(generator, trial_count=200):
    """The true value of each score is its value on 500,000 rows."""
    sizes = (30, 200)
    print_header("Score", *(f"{n} rows" for n in sizes))
    rare = {"prevalence": 0.2}
    cases = [
        ("F1", METRICS["f1_score"], draw_labels),
        ("F1 near 1", METRICS["f1_score"], partial(draw_labels, separation=4)),
        ("Recall, 20% positives", METRICS["recall_score"], partial(draw_labels, **rare)),
        ("MCC", METRICS["matthews_corrcoef"], draw_labels),
        ("Macro F1, 5 classes", partial(METRICS["f1_score"], average="macro"), draw_five_classes),
        ("AUC", METRICS["roc_auc_score"], draw_scores),
        ("AUC near 1", METRICS["roc_auc_score"], partial(draw_scores, separation=2.8)),
        ("Average precision", METRICS["average_precision_score"], partial(draw_scores, **rare)),
        ("Brier score", METRICS["brier_score_loss"], draw_probabilities),
        ("Log loss", METRICS["log_loss"], partial(draw_probabilities, overconfidence=3)),
    ]
    for name, metric, distributions in (
        ("R²", "r2_score", ["normal", "centred exponential"]),
        ("MAE", "mean_absolute_error", ["normal", "lognormal"]),
        ("RMSE", "root_mean_squared_error", ["normal", "Laplace", "Student's t(5)"]),
        ("RMSE", "root_mean_squared_error", ["centred exponential", "lognormal", "5% outlier"]),
    ):
        for noise in distributions:
            draw = partial(draw_targets, distribution=noise)
            cases.append((f"{name}, {noise} errors", METRICS[metric], draw))
    for name, metric, draw in cases:

        def score(y, predicted, metric=metric):
            try:
                return metric(y, predicted)
            except NotImplementedError:  # a resample with one class
                return np.nan

        true_value = score(*draw(generator, 500_000))
        options = {"n_resamples": 300, "random_state": generator}
        cells = []
        for n in sizes:
            samples = (draw(generator, n) for _ in range(trial_count))
            results = [stats.score_interval(score, *sample, **options) for sample in samples]
            cells.append(summarize_intervals(results, true_value, name.startswith(("RMSE", "MAE"))))
        print_row(name, *cells)


def predict_nearest_mean(x, y, x_test):
    mean_0, mean_1 = x[y == 0].mean(axis=0), x[y == 1].mean(axis=0)
    return (x_test - (mean_0 + mean_1) / 2) @ (mean_1 - mean_0) > 0


def predict_least_squares(x, y, x_test):
    weights = np.linalg.lstsq(np.c_[x, np.ones(len(x))], 2.0 * y - 1)[0]
    return x_test @ weights[:-1] + weights[-1] > 0


def predict_nearest_neighbour(x, y, x_test):
    return y[((x * x).sum(axis=1) - 2 * x_test @ x.T).argmin(axis=1)]


def predict_tree(x, y, x_test):
    tree = DecisionTreeClassifier(random_state=0).fit(x.astype("f4"), y, check_input=False)
    return tree.predict(x_test.astype("f4"), check_input=False)


def predict_random_columns(x, y, x_test):
    """A learner whose quality varies between fits, like a network that finds poor local minima."""
    columns = np.random.default_rng(hash(x.sum()) % 2**32).random(x.shape[1]) < 0.7
    return predict_nearest_mean(x[:, columns], y, x_test[:, columns])


def draw_classes(generator, n, column_count=6, shift=0.7, group_size=1):
    """Return features, labels and group ids. A group shares its label and 80% of the variance."""
    group_ids = np.arange(n) // group_size
    group_labels = generator.integers(2, size=group_ids[-1] + 1)
    if np.bincount(group_labels, minlength=2).min() < 4:
        return draw_classes(generator, n, column_count, shift, group_size)
    row_noise, group_noise = generator.normal(size=(2, n, column_count))
    y = group_labels[group_ids]
    return (
        0.2**0.5 * row_noise + 0.8**0.5 * group_noise[group_ids] + shift * y[:, None],
        y,
        group_ids,
    )


def cross_validate(predict, x, y, fold_indices):
    is_error = np.empty(len(y), bool)
    for train, test in make_splits(fold_indices):
        is_error[test] = predict(x[train], y[train], x[test]) != y[test]
    return is_error


def measure_folds(generator, trial_count=400):
    """The true value is the error of the model trained on all rows, on 3,000 new rows."""
    print_header("Learner", "Rows", "`cross_validation_interval`", "`error_interval` on 10 folds")
    for name, predict, n, options in (
        ("Nearest mean", predict_nearest_mean, 30, {}),
        ("Nearest mean", predict_nearest_mean, 500, {}),
        ("Nearest mean, 3% error", predict_nearest_mean, 100, {"shift": 1.6}),
        ("Nearest mean, no signal", predict_nearest_mean, 60, {"shift": 0}),
        ("Nearest mean, groups of 5", predict_nearest_mean, 150, {"group_size": 5}),
        ("Nearest mean, random columns", predict_random_columns, 1000, {}),
        ("Least squares, 20 columns", predict_least_squares, 30, {"column_count": 20}),
        ("Nearest neighbour", predict_nearest_neighbour, 200, {}),
        ("Unpruned tree", predict_tree, 30, {}),
        ("Unpruned tree", predict_tree, 100, {}),
    ):
        results, naive_results, true_errors = [], [], []
        for _ in range(trial_count):
            x, y, group_ids = draw_classes(generator, n, **options)
            x_test, y_test, _ = draw_classes(generator, 3000, **options | {"group_size": 1})
            folds = [assign_folds(y, group_ids, FOLD_COUNT, generator) for _ in range(REPEAT_COUNT)]
            is_error = np.array([cross_validate(predict, x, y, indices) for indices in folds])
            results.append(compute_fold_interval(is_error, np.array(folds), group_ids, 0.95))
            naive_results.append(stats.error_interval(is_error[0].sum(), n))
            true_errors.append(np.mean(predict(x, y, x_test) != y_test))
        cells = (summarize_intervals(r, np.array(true_errors)) for r in (results, naive_results))
        print_row(name, n, *cells)


def compute_fold_differences(predict, x, y, group_ids, fold_count, generator):
    """Compare a learner on the first three columns with itself on the last three."""
    folds = assign_folds(y, group_ids, fold_count, generator)
    a, b = (cross_validate(predict, columns, y, folds) for columns in np.hsplit(x, 2))
    return np.bincount(folds, 1.0 * a - b) / np.bincount(folds)


def measure_learners(generator, trial_count=300):
    """Both learners see equally informative columns, so every significant result is false."""
    print_header("Learner", "Rows", "5x2cv", "kfold", "kfold-uncorrected")
    for name, predict, n, group_size in (
        ("Nearest mean", predict_nearest_mean, 100, 1),
        ("Nearest neighbour", predict_nearest_neighbour, 300, 1),
        ("Nearest neighbour, groups of 5", predict_nearest_neighbour, 300, 5),
        ("Unpruned tree", predict_tree, 100, 1),
    ):
        p_values = []
        for _ in range(trial_count):
            data = draw_classes(generator, n, group_size=group_size)
            two_fold = [compute_fold_differences(predict, *data, 2, generator) for _ in range(5)]
            ten_fold = compute_fold_differences(predict, *data, 10, generator)
            p_values.append(
                [compute_p_value(np.ravel(two_fold), "5x2cv", is_grouped=group_size > 1)]
                + [compute_p_value(ten_fold, method) for method in ("kfold", "kfold-uncorrected")]
            )
        print_row(name, n, *np.mean(np.array(p_values) < 0.05, axis=0))


def measure_duplicates(generator, trial_count=40):
    """A tree's cross-validated error under each way of treating equal rows, and its true error."""
    print_header("Table", "True error", "Our rule", "Never grouped", "Always grouped")

    def draw_binary(n, column_count, correlation=0.0):
        shared, own = generator.normal(size=(n, 1)), generator.normal(size=(n, column_count))
        x = 1.0 * (correlation**0.5 * shared + (1 - correlation) ** 0.5 * own > 0)
        return x, (x[:, :3].sum(axis=1) + (generator.random(n) < 0.1)).astype(int) % 2

    def draw_noise(n, column_count, is_binary):
        x = generator.normal(size=(n, column_count))
        return 1.0 * (x > 0) if is_binary else x, generator.integers(2, size=n)

    for name, draw, copy_count in (
        ("360 draws of 4 binary columns", partial(draw_binary, column_count=4), 1),
        ("360 draws of 8 binary columns", partial(draw_binary, column_count=8), 1),
        (
            "360 draws of 10 correlated ones",
            partial(draw_binary, column_count=10, correlation=0.6),
            1,
        ),
        ("6 copies of 60 continuous rows", partial(draw_noise, column_count=4, is_binary=False), 6),
        ("6 copies of 60 rows, 12 binary", partial(draw_noise, column_count=12, is_binary=True), 6),
    ):
        errors = []
        for _ in range(trial_count):
            x, y = (np.repeat(array, copy_count, axis=0) for array in draw(360 // copy_count))
            x_test, y_test = draw(2000)
            errors.append([np.mean(predict_tree(x, y, x_test) != y_test)])
            for group_ids in (
                find_row_groups(x),
                None,
                np.unique(x, axis=0, return_inverse=True)[1],
            ):
                group_ids = np.arange(360) if group_ids is None else group_ids
                folds = assign_folds(y, group_ids, FOLD_COUNT, generator)
                errors[-1].append(cross_validate(predict_tree, x, y, folds).mean())
        print_row(name, *np.mean(errors, axis=0))


def measure_speed(generator):
    """CPU time of `score_interval` on 1,000 rows, with the default number of resamples."""
    print_header("Score", "Seconds")
    y, probabilities = draw_probabilities(generator, 1000)
    labels = (probabilities > 0.5).astype(int)
    names = np.array(["negative", "positive"])
    cases = {
        "lambda, text labels": (
            lambda a, b: metrics.f1_score(a, b, average="macro"),
            names[y],
            names[labels],
        )
    }
    for name in METRICS.keys() - {"fbeta_score"}:
        takes_labels = name.startswith(("accuracy", "balanced", "f1", "precision", "recall", "mat"))
        cases[name] = (getattr(metrics, name), y, labels if takes_labels else probabilities)
    for name, arguments in sorted(cases.items()):
        start = time.process_time()
        stats.score_interval(*arguments, random_state=0)
        print_row(name, f"{time.process_time() - start:.2f}")


if __name__ == "__main__":
    studies = {
        name.removeprefix("measure_"): function
        for name, function in dict(globals()).items()
        if name.startswith("measure_")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=studies, default=list(studies))
    sklearn.set_config(skip_parameter_validation=True)
    for name in parser.parse_args().only:
        studies[name](np.random.default_rng(0))
