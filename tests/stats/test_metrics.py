"""The NumPy metrics against scikit-learn's, and their substitution inside a user's score."""

from functools import partial

import numpy as np
import pytest
import sklearn.metrics
from sklearn import metrics
from sklearn.metrics import f1_score

from tinygrad_ml import stats
from tinygrad_ml.stats import _substitution
from tinygrad_ml.stats._metrics import METRICS

pytestmark = pytest.mark.filterwarnings("ignore")

AVERAGES = [{"average": average} for average in ("binary", "micro", "macro", "weighted")]
F_OPTIONS = [*AVERAGES, {"pos_label": "1"}, {"average": "macro", "zero_division": np.nan}]
LABEL_OPTIONS = {
    "accuracy_score": [{}],
    "balanced_accuracy_score": [{}, {"adjusted": True}],
    "matthews_corrcoef": [{}],
    "fbeta_score": [{"beta": 2}, {"beta": 0.5, "average": "macro"}],
    **dict.fromkeys(["f1_score", "precision_score", "recall_score"], F_OPTIONS),
}
SCORE_OPTIONS = {
    "roc_auc_score": [{}, {"multi_class": "ovr"}, {"multi_class": "ovr", "average": "weighted"}],
    "average_precision_score": [{}, {"pos_label": 0}],
    "log_loss": [{}, {"labels": [0, 1, 2]}],
    "brier_score_loss": [{}, {"pos_label": 0}, {"labels": [0, 1, 2]}],
}


def draw_sample(name, generator):
    """Return a few rows, so that ties, absent classes and zero denominators are common."""
    n, class_count = generator.integers(2, 12), generator.integers(2, 4)
    labels = generator.integers(class_count, size=(2, n))
    labels = [labels, labels, labels.astype(str), 2.0 * labels - 1][generator.integers(4)]
    if name in LABEL_OPTIONS:
        return labels
    if name in SCORE_OPTIONS:
        probabilities = generator.multinomial(4, np.ones(class_count) / class_count, size=n) / 4
        return labels[0], probabilities[:, 1] if generator.random() < 0.5 else probabilities
    return generator.integers(4, size=(2, n, 2)[:class_count]).astype(np.uint8)


@pytest.mark.parametrize("name", METRICS)
def test_metric_matches_scikit_learn_or_declines(name):
    generator = np.random.default_rng(0)
    for options in (LABEL_OPTIONS | SCORE_OPTIONS).get(name, [{}]):
        handled_count = 0
        for _ in range(40):
            sample = draw_sample(name, generator)
            try:
                actual = METRICS[name](*sample, **options)
            except NotImplementedError, ValueError, ZeroDivisionError:
                continue
            expected = getattr(metrics, name)(*sample, **options)
            assert actual == pytest.approx(expected, nan_ok=True), (sample, options)
            handled_count += 1
        assert handled_count > 0, options


def make_closure(metric):
    return lambda y, predicted: metric(y, predicted)


SCORES = {
    "direct": f1_score,
    "partial": partial(f1_score, average="macro"),
    "global": lambda y, predicted: 1 - f1_score(y, predicted > 0.5) ** 2,
    "module": lambda y, predicted: metrics.f1_score(y_true=y, y_pred=predicted),
    "package": lambda y, predicted: sklearn.metrics.f1_score(y, predicted),
    "closure": make_closure(partial(f1_score, pos_label=0)),
    "default": lambda y, predicted, metric=f1_score: metric(y, predicted),
    "partial of lambda": partial(lambda y, p, c: c * f1_score(y, p), c=100),
}
Y, PREDICTED = np.random.default_rng(0).integers(2, size=(2, 40))


@pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)
def test_wrapped_metric_is_substituted(score, monkeypatch):
    calls = []

    def record_call(*args, **kwargs):
        calls.append(args)
        return METRICS["f1_score"](*args, **kwargs)

    monkeypatch.setattr(_substitution, "METRICS", {"f1_score": record_call})
    actual = _substitution.substitute_metrics(score)(Y, PREDICTED)
    assert actual == pytest.approx(score(Y, PREDICTED))
    assert len(calls) == 1


def test_substitution_does_not_change_the_interval():
    class OpaqueScore:
        def __call__(self, y, predicted):
            return f1_score(y, predicted)

    actual, expected = (
        stats.score_interval(score, Y, PREDICTED, n_resamples=100, random_state=0)
        for score in (f1_score, OpaqueScore())
    )
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


def test_unsupported_parameter_uses_scikit_learn():
    score = partial(metrics.accuracy_score, normalize=False)
    assert _substitution.substitute_metrics(score)(Y, PREDICTED) == np.sum(Y == PREDICTED)


def test_user_function_with_a_metric_name_is_not_substituted():
    def accuracy_score(y, predicted):
        return 7

    assert _substitution.substitute_metrics(make_closure(accuracy_score))(Y, PREDICTED) == 7
