import numpy as np
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

from tinygrad_ml import Value
from tinygrad_ml.estimators import FisherDiscriminant, MeanSeparation

X, Y = (array[:100] for array in load_iris(return_X_y=True))
FIRST, SECOND = X[:50], X[50:]


def test_iris_direction_matches_fisher_1936():
    w = FisherDiscriminant().fit(X, Y).coef_[0]
    assert w / w[0] == pytest.approx([1, 5.904, -7.130, -10.104], abs=5e-4)


def compute_mean_distance(w):
    return (SECOND @ w).mean() - (FIRST @ w).mean()


def compute_mean_separation(w):
    return compute_mean_distance(w) / (w * w).sum().sqrt()


def compute_log_fisher_ratio(w):
    scatter = sum((((rows - rows.mean(axis=0)) @ w) ** 2).sum() for rows in (FIRST, SECOND))
    return (compute_mean_distance(w) ** 2 / scatter).log()


@pytest.mark.parametrize(
    "model, objective",
    [(MeanSeparation(), compute_mean_separation), (FisherDiscriminant(), compute_log_fisher_ratio)],
)
def test_gradient_ascent_reaches_the_closed_form(model, objective):
    direction = np.full(4, 0.5)
    for _ in range(1000):
        w = Value(direction)
        objective(w).backward()
        direction = direction + 0.03 * w.grad
        direction /= np.linalg.norm(direction)
    assert direction == pytest.approx(model.fit(X, Y).coef_[0], abs=1e-5)


@pytest.mark.parametrize("model", [MeanSeparation(), FisherDiscriminant()])
def test_the_boundary_is_halfway_whatever_the_class_sizes(model):
    halfway = (FIRST.mean(axis=0) + SECOND[:10].mean(axis=0)) / 2
    assert model.fit(X[:60], Y[:60]).decision_function([halfway]) == pytest.approx(0, abs=1e-12)


def test_three_classes_agree_with_scikit_learn():
    x, y = load_wine(return_X_y=True)
    assert (MeanSeparation().fit(x, y).predict(x) == NearestCentroid().fit(x, y).predict(x)).all()
    ours = FisherDiscriminant().fit(x[:, :3], y)
    equal_priors = LinearDiscriminantAnalysis(priors=np.ones(3) / 3).fit(x[:, :3], y)
    assert (ours.predict(x[:, :3]) == equal_priors.predict(x[:, :3])).all()
    projected = LinearDiscriminantAnalysis().fit_transform(x[:, :3], y)
    for our_axis, their_axis in zip(ours.transform(x[:, :3]).T, projected.T, strict=True):
        assert abs(np.corrcoef(our_axis, their_axis)[0, 1]) == pytest.approx(1)


def test_fisher_beats_mean_separation_except_with_outlier():
    y = np.arange(100) % 2
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 1.9], [1.9, 2]], size=100)
    x[:, 0] += 3 * y
    assert MeanSeparation().fit(x, y).score(x, y) < 0.9
    assert FisherDiscriminant().fit(x, y).score(x, y) == 1
    assert FisherDiscriminant().fit([*x, (-30, 30)], [*y, 1]).score(x, y) < 0.9
