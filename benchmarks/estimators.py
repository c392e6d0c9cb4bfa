"""Time the estimators beside scikit-learn's, on the same rows.

Run: python benchmarks/estimators.py [--only classical tree perceptron first_fit networks]
     [--rows 1000 100000]
"""

import argparse
import compileall
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from sklearn import linear_model, neural_network
from sklearn.datasets import (
    load_breast_cancer,
    load_digits,
    load_iris,
    make_classification,
    make_moons,
)
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import tinygrad_ml
from tinygrad_ml.estimators import (
    DecisionTree,
    FisherDiscriminant,
    GaussianBayes,
    MeanSeparation,
    MLPClassifier,
    Perceptron,
)

TEST_ROW_COUNT = 5000
MIN_SECONDS_PER_MODEL = 0.3
PROCESS_COUNT = 3

warnings.simplefilter("ignore", ConvergenceWarning)


def make_numeric(row_count, column_count=20, class_count=3):
    return make_classification(
        row_count,
        column_count,
        n_informative=8,
        n_redundant=0,
        n_classes=class_count,
        random_state=0,
    )


def make_missing(row_count):
    x, y = make_numeric(row_count)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    return x, y


def make_binary(row_count):
    x, y = make_numeric(row_count)
    return (x > 0).astype(float), y


def make_categorical(row_count):
    x, y = make_numeric(row_count)
    names = np.array(["lowest", "low", "middle", "high", "highest"])
    return pd.DataFrame(names[np.digitize(x, [-1.5, -0.5, 0.5, 1.5])]).add_prefix("x"), y


def make_two_columns(row_count):
    return make_moons(row_count, noise=0.3, random_state=0)


def generate_splits(make_table, row_counts):
    """Yield (x_train, y_train, x_test, y_test) for each of `row_counts`."""
    for row_count in row_counts:
        x, y = make_table(row_count + TEST_ROW_COUNT)
        yield x[TEST_ROW_COUNT:], y[TEST_ROW_COUNT:], x[:TEST_ROW_COUNT], y[:TEST_ROW_COUNT]


def generate_tables(table_makers, row_counts):
    """Yield a name and a split for the synthetic tables, a wide one, and three bundled ones."""
    for name, make_table in table_makers.items():
        for split in generate_splits(make_table, row_counts):
            yield name, split
    make_wide = partial(make_numeric, column_count=1000)
    for split in generate_splits(make_wide, [max(count // 25, 100) for count in row_counts]):
        yield "1,000 columns", split
    for load in (load_iris, load_breast_cancer, load_digits):
        x_train, x_test, y_train, y_test = train_test_split(*load(return_X_y=True), random_state=0)
        name = load.__name__.removeprefix("load_").replace("_", " ")
        yield name, (x_train, y_train, x_test, y_test)


def compare_models(model, peers, x_train, y_train, x_test, y_test):
    """Return the row count, then the best time and the accuracy of `model` and the fastest peer.

    The models alternate, because the machine's speed drifts.
    """
    models, rounds = [model, *peers], []
    while np.sum(rounds) < MIN_SECONDS_PER_MODEL * len(models):
        rounds.append([time_fit(candidate, x_train, y_train) for candidate in models])
    scores = [candidate.score(x_test, y_test) for candidate in models]
    result, *peer_results = zip(np.min(rounds, axis=0), scores, strict=True)
    return len(y_train), result, min(peer_results)


def time_fit(model, x, y):
    start = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - start


def fit_iris(model):
    x, y = load_iris(return_X_y=True)
    return time_fit(model, x, y), model.score(x, y)


def cross_validate(model, x, y):
    start = time.perf_counter()
    accuracy = cross_val_score(model, x, y, cv=5).mean()
    return time.perf_counter() - start, accuracy


def measure_in_new_processes(measure, models, *arguments):
    """Return each model's best result of `measure` in a new process, which must compile."""
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(measure, model, *arguments).result() for model in models]
            for _ in range(PROCESS_COUNT)
        ]
    return [min(results) for results in zip(*rounds, strict=True)]


def benchmark_classical(row_counts):
    linear = [LinearDiscriminantAnalysis(solver=solver) for solver in ("svd", "lsqr", "eigen")]
    for name, model, peers in [
        ("Bayes, shared", GaussianBayes(), linear),
        ("Bayes, per class", GaussianBayes("per-class"), [QuadraticDiscriminantAnalysis()]),
        ("Fisher", FisherDiscriminant(), linear),
        ("Mean separation", MeanSeparation(), [NearestCentroid()]),
    ]:
        for split in generate_splits(make_numeric, row_counts):
            yield name, *compare_models(model, peers, *split)


def benchmark_tree(row_counts):
    table_makers = {
        "numeric": make_numeric,
        "10% missing": make_missing,
        "0/1 columns": make_binary,
        "two columns": make_two_columns,
        "text categories": make_categorical,
        "30 classes": partial(make_numeric, class_count=30),
    }
    DecisionTree().fit([[0], [1]], [0, 1])  # compile
    for name, split in generate_tables(table_makers, row_counts):
        peers = [DecisionTreeClassifier(criterion=c, random_state=0) for c in ("gini", "entropy")]
        if isinstance(split[0], pd.DataFrame):
            peers = [make_pipeline(OrdinalEncoder(), peer) for peer in peers]
        yield f"Tree, {name}", *compare_models(DecisionTree(), peers, *split)


def benchmark_perceptron(row_counts):
    """Time whole fits of at most 50 passes. The peer makes the same number of passes."""
    table_makers = {
        "2 classes": partial(make_numeric, class_count=2),
        "3 classes": make_numeric,
        "two columns": make_two_columns,
    }
    for name, split in generate_tables(table_makers, row_counts):
        model = Perceptron(max_iter=50).fit(*split[:2])  # compile
        peer = linear_model.Perceptron(max_iter=model.n_iter_, shuffle=False, tol=None)
        yield f"Perceptron, {name}", *compare_models(model, [peer], *split)


def benchmark_first_fit(row_counts):
    """Time the first fit of a process, which includes compilation. Accuracy is on training rows."""
    peer_perceptron = linear_model.Perceptron(shuffle=False, tol=None)
    for name, models in [
        ("Tree", [DecisionTree(), DecisionTreeClassifier(random_state=0)]),
        ("Perceptron", [Perceptron(), peer_perceptron]),
    ]:
        yield f"{name}, first fit, iris", 150, *measure_in_new_processes(fit_iris, models)


def benchmark_networks(row_counts):
    """Each row is one program, run with either import."""
    compileall.compile_dir(tinygrad_ml.__path__[0], quiet=1)  # as pip does with what it installs
    x, y = load_digits(return_X_y=True)
    programs = [
        ("Digits, pixels from 0 to 1", [], {}, x / 16, y),
        ("Digits, after StandardScaler", [StandardScaler()], {}, x, y),
        ("Digits, raw pixels", [], {}, x, y),
    ]
    for row_count in row_counts:
        epochs = min(200, 1_000_000 // row_count)
        name = f"20 scaled columns, {epochs} epochs"
        programs.append((name, [StandardScaler()], {"max_iter": epochs}, *make_numeric(row_count)))
    for name, steps, settings, x, y in programs:
        classes = MLPClassifier, neural_network.MLPClassifier
        models = [make_pipeline(*steps, cls(random_state=0, **settings)) for cls in classes]
        yield name, len(x), *measure_in_new_processes(cross_validate, models, x, y)


def print_table(results):
    print("\n| Task | Rows | Ours, ms | scikit-learn, ms | Speed-up | Accuracy | scikit-learn's |")
    print("|---|---|---|---|---|---|---|")
    for name, row_count, (seconds, accuracy), (peer_seconds, peer_accuracy) in results:
        times = " | ".join(format_milliseconds(t) for t in (seconds, peer_seconds))
        scores = f"{accuracy:.3f} | {peer_accuracy:.3f}"
        speedup = peer_seconds / seconds
        print(f"| {name} | {row_count:,} | {times} | {speedup:.2f} | {scores} |", flush=True)


def format_milliseconds(seconds):
    return f"{1000 * seconds:,.0f}" if seconds >= 0.01 else f"{1000 * seconds:.2g}"


if __name__ == "__main__":
    benchmarks = {
        "classical": benchmark_classical,
        "tree": benchmark_tree,
        "perceptron": benchmark_perceptron,
        "first_fit": benchmark_first_fit,
        "networks": benchmark_networks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000])
    args = parser.parse_args()
    print_table(row for name in args.only for row in benchmarks[name](args.rows))
