import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import load_wine
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from tinygrad_ml.estimators import GaussianBayes

X, Y = load_wine(return_X_y=True)


@pytest.mark.parametrize("covariance, correct_count", [("shared", 176), ("per-class", 177)])
def test_wine_leave_one_out(covariance, correct_count):
    assert (
        cross_val_predict(GaussianBayes(covariance), X, Y, cv=LeaveOneOut()) == Y
    ).sum() == correct_count


@pytest.mark.parametrize("covariance", ["shared", "per-class"])
@pytest.mark.parametrize("priors", [[0.9, 0.1], [0.2, 0.3, 0.5]])
def test_probabilities_follow_bayes_rule(covariance, priors):
    classes = [X[label == Y, :4] for label in range(len(priors))]
    x, y = np.vstack(classes), Y[len(priors) > Y]
    pooled = sum((len(rows) - 1) * np.cov(rows.T) for rows in classes) / (len(x) - len(classes))
    joint = []
    for rows, prior in zip(classes, priors, strict=True):
        covariance_matrix = pooled if covariance == "shared" else np.cov(rows.T)
        joint.append(prior * multivariate_normal(rows.mean(axis=0), covariance_matrix).pdf(x))
    model = GaussianBayes(covariance, priors=priors).fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x).T, joint / np.sum(joint, axis=0), rtol=1e-8)


def test_only_shared_covariance_has_coefficients():
    model = GaussianBayes().fit(X, Y)
    np.testing.assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_)
    assert not hasattr(model.set_params(covariance="per-class").fit(X, Y), "coef_")


@pytest.mark.parametrize("priors", [[0.5, 0.5], [1, 1, 1], [1.5, -0.25, -0.25]])
def test_invalid_priors_raise(priors):
    with pytest.raises(ValueError, match="3 positive numbers that sum to 1"):
        GaussianBayes(priors=priors).fit(X, Y)
