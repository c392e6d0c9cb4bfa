import os

import joblib
import numpy as np
import pytest
from dask.distributed import Client
from scipy.stats import f, t, ttest_rel
from sklearn.datasets import load_diabetes, load_wine
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from tinygrad_ml import stats
from tinygrad_ml.estimators import DecisionTree, GaussianBayes, MeanSeparation, MLPClassifier

WINE = load_wine(return_X_y=True)


def compare_on_wine(**options):
    return stats.compare_learners(GaussianBayes(), MeanSeparation(), *WINE, **options)


def test_five_by_two():
    result = compare_on_wine(random_state=0)
    differences = np.subtract(result.scores_a, result.scores_b)
    variance_sum = sum((first - second) ** 2 / 2 for first, second in differences.reshape(5, 2))
    assert result.p_value == pytest.approx(f.sf(sum(differences**2) / (2 * variance_sum), 10, 5))
    assert result.difference == pytest.approx(differences.mean())
    assert result.difference > 0.2
    assert "is significant" in str(result)


def test_kfold_corrects_the_paired_t_test():
    uncorrected = compare_on_wine(method="kfold-uncorrected", folds=5, random_state=0)
    expected = ttest_rel(uncorrected.scores_a, uncorrected.scores_b)
    assert uncorrected.p_value == pytest.approx(expected.pvalue)
    corrected = compare_on_wine(method="kfold", folds=5, random_state=0)
    assert corrected.p_value == pytest.approx(2 * t.sf(expected.statistic / 1.5, 4))


def test_both_learners_get_the_same_folds_and_the_global_state_is_unchanged():
    learner = MeanSeparation()
    np.random.seed(0)
    result = stats.compare_learners(learner, learner, *WINE)
    assert (result.difference, result.p_value) == (0, 1)
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert not hasattr(learner, "coef_")


def test_folds_are_stratified():
    assert set(compare_on_wine(scoring=lambda _, x, y: np.sum(y == 2)).scores_a) == {24}


@pytest.mark.parametrize("method", ["5x2cv", "kfold"])
@pytest.mark.parametrize("noise", [0, 1e-3], ids=["duplicates", "groups"])
def test_memorising_related_rows_gains_nothing(method, noise):
    generator = np.random.default_rng(0)
    ids = np.tile(np.arange(60), 6)
    x = generator.normal(size=(60, 5))[ids] + noise * generator.normal(size=(360, 5))
    y = generator.integers(2, size=60)[ids]
    options = {"groups": ids if noise else None, "method": method, "random_state": 0}
    result = stats.compare_learners(KNeighborsClassifier(1), DummyClassifier(), x, y, **options)
    assert np.mean(result.scores_a) < 0.65
    assert result.p_value > 0.05


def test_equal_binary_rows_are_independent_draws():
    x = np.random.default_rng(0).integers(2, size=(400, 4))
    y = x.sum(axis=1) % 2
    result = stats.compare_learners(KNeighborsClassifier(1), DummyClassifier(), x, y)
    assert np.mean(result.scores_a) > 0.95


def test_regressors():
    x, y = load_diabetes(return_X_y=True)
    scoring = "neg_mean_absolute_error"
    result = stats.compare_learners(
        Ridge(), DummyRegressor(), x, y, scoring=scoring, random_state=0
    )
    assert result.difference > 5 and result.p_value < 0.01


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="'5x2cv'"):
        compare_on_wine(method="t")
    with pytest.raises(ValueError, match="undefined on some folds"):
        compare_on_wine(scoring=lambda *_: np.nan)
    with pytest.raises(ValueError, match="Only one of"):
        stats.compare_learners(Ridge(), GaussianBayes(), *WINE)
    with pytest.raises(ValueError, match="covariance must be"):
        stats.compare_learners(GaussianBayes("full"), GaussianBayes(), *WINE)


def test_dask_cluster_matches_serial_results():
    def run_search(n_jobs):
        grid = {"pruning": ["bound", "validation"]}
        search = GridSearchCV(DecisionTree(), grid, n_jobs=n_jobs).fit(*WINE)
        scores = search.cv_results_["mean_test_score"].tolist()
        network = MLPClassifier((8,), max_iter=20, tol=1, random_state=0)
        scores += cross_val_score(network, *WINE, scoring="neg_log_loss", n_jobs=n_jobs).tolist()
        return scores, compare_on_wine(random_state=0, n_jobs=n_jobs)

    local_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        Client(n_workers=2, threads_per_worker=1, **local_options) as client,
        joblib.parallel_config(backend="dask"),
    ):
        worker_pids = set(client.run(os.getpid).values())
        on_cluster = run_search(n_jobs=-1)
        scoring_pids = compare_on_wine(scoring=lambda *_: os.getpid(), n_jobs=-1).scores_a
    assert len(worker_pids - {os.getpid()}) == 2
    assert set(scoring_pids) <= worker_pids
    assert on_cluster == run_search(n_jobs=1)
