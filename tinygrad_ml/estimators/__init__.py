"""The classical classifiers and the networks, as scikit-learn estimators."""

from tinygrad_ml._extras import require

require("sklearn", "sklearn")

from tinygrad_ml.estimators.bayes import GaussianBayes  # noqa: E402
from tinygrad_ml.estimators.mlp import MLPClassifier, MLPRegressor  # noqa: E402
from tinygrad_ml.estimators.perceptron import Perceptron  # noqa: E402
from tinygrad_ml.estimators.projections import FisherDiscriminant, MeanSeparation  # noqa: E402
from tinygrad_ml.estimators.tree.classifier import DecisionTree  # noqa: E402

__all__ = [
    "DecisionTree",
    "FisherDiscriminant",
    "GaussianBayes",
    "MLPClassifier",
    "MLPRegressor",
    "MeanSeparation",
    "Perceptron",
]
