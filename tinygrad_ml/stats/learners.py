"""Cross-validated hypothesis tests for the difference between two learning algorithms."""

from typing import Any

import numpy as np
from scipy.special import fdtrc, stdtr

from tinygrad_ml._extras import require
from tinygrad_ml.stats import _checks
from tinygrad_ml.stats._alignment import align_by_index
from tinygrad_ml.stats._seeds import draw_seed, make_generator
from tinygrad_ml.stats.results import LearnerComparison
from tinygrad_ml.stats.splitting import assign_folds, find_row_groups, make_splits

METHODS = {
    "5x2cv": "5x2 cross-validated F test",
    "kfold": "corrected k-fold t test",
    "kfold-uncorrected": "uncorrected k-fold t test",
}


def compare_learners(
    a: Any,
    b: Any,
    x: Any,
    y: Any,
    *,
    groups: Any = None,
    method: str = "5x2cv",
    scoring: Any = None,
    folds: int = 10,
    confidence: float = 0.95,
    random_state: Any = None,
    n_jobs: int | None = None,
) -> LearnerComparison:
    """Train and score copies of two scikit-learn estimators on the same folds, and compare them.

    Args:
        a: The first estimator. It is cloned, not fitted.
        b: The second estimator.
        x: Features with n rows, in any form that the estimators accept. Duplicate rows stay in one
            fold. pandas objects are aligned by index.
        y: Labels or targets with n rows. Folds are stratified for classifiers.
        groups: Optional group label for each row, shape (n,). A group stays in one fold.
        method: "5x2cv" (five repeats of 2 folds), "kfold" (with Nadeau and Bengio's correction for
            overlapping training sets) or "kfold-uncorrected" (the textbook's paired t test, whose
            false positive rate is too high).
        scoring: As in scikit-learn, so a higher score is better.
        folds: Number of folds for the k-fold methods.
        confidence: One minus the significance level that the result's text reports.
        random_state: None, an int, a Generator or a RandomState. It seeds the folds.
        n_jobs: Number of folds to run in parallel, as in scikit-learn.

    Returns:
        A `LearnerComparison` of the first mean score minus the second.

    Raises:
        ImportError: If scikit-learn is not installed.
        ValueError: If an option is invalid, the rows cannot be paired, there are fewer groups than
            folds, a fold's score is undefined, or only one estimator is a classifier and
            `scoring` is None.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> from tinygrad_ml import stats
        >>> from tinygrad_ml.estimators import FisherDiscriminant, MeanSeparation
        >>> x, y = load_wine(return_X_y=True)
        >>> a, b = FisherDiscriminant(), MeanSeparation()
        >>> result = stats.compare_learners(a, b, x, y, random_state=0)
        >>> result.difference > 0.2, result.p_value < 0.01
        (True, True)
    """
    selection = require("sklearn.model_selection", "sklearn")
    is_classifier = require("sklearn.base", "sklearn").is_classifier
    _checks.validate_choice("method", method, METHODS)
    _checks.validate_fraction("confidence", confidence)
    folds = _checks.validate_integer("folds", folds, minimum=2)
    if scoring is None and is_classifier(a) != is_classifier(b):
        raise ValueError(
            f"Only one of {type(a).__name__} and {type(b).__name__} is a classifier, so their own "
            "scores are different metrics. Pass scoring= to use one metric for both."
        )

    x, y, groups = align_by_index(x=x, y=y, groups=groups)
    require("sklearn.utils", "sklearn").check_consistent_length(x, y)
    is_stratified = is_classifier(a) or is_classifier(b)
    fold_count, repeat_count = (2, 5) if method == "5x2cv" else (folds, 1)
    group_ids = find_row_groups(x, groups)
    if group_ids is None:
        splitter = selection.RepeatedStratifiedKFold if is_stratified else selection.RepeatedKFold
        # An integer seed gives both learners the same folds.
        cv = splitter(
            n_splits=fold_count, n_repeats=repeat_count, random_state=draw_seed(random_state)
        )
    else:
        generator = make_generator(random_state)
        has_one_label_per_row = is_stratified and np.asarray(y).size == len(group_ids)
        labels = np.asarray(y).ravel() if has_one_label_per_row else None
        cv = [
            split
            for _ in range(repeat_count)
            for split in make_splits(assign_folds(labels, group_ids, fold_count, generator))
        ]
    scores_a, scores_b = (
        selection.cross_val_score(
            learner, x, y, cv=cv, scoring=scoring, n_jobs=n_jobs, error_score="raise"
        )
        for learner in (a, b)
    )
    if not np.isfinite([scores_a, scores_b]).all():
        raise ValueError(
            "The score is undefined on some folds, as happens when a fold lacks a class or has "
            "one row. Use fewer folds or another scoring."
        )

    differences = scores_a - scores_b
    return LearnerComparison(
        difference=float(differences.mean()),
        p_value=compute_p_value(differences, method, is_grouped=group_ids is not None),
        scores_a=tuple(scores_a.tolist()),
        scores_b=tuple(scores_b.tolist()),
        confidence=confidence,
        method=METHODS[method],
    )


def compute_p_value(differences: np.ndarray, method: str, is_grouped: bool = False) -> float:
    """Return the two-sided p-value for the differences in score, one per fold."""
    if not differences.any():
        return 1.0
    k = len(differences)
    # Folds that agree exactly on a difference give an infinite statistic, and p = 0.
    with np.errstate(divide="ignore"):
        if method == "5x2cv":
            # Alpaydin's form uses all ten differences; Dietterich's t depends on which is first.
            variance = differences.reshape(5, 2).var(axis=1, ddof=1).mean()
            if is_grouped:
                # Groups correlate a repeat's two folds, which hides variance within the repeat.
                variance = max(variance, differences.var(ddof=1))
            return float(fdtrc(10, 5, np.mean(differences**2) / variance))
        test_train_ratio = 1 / (k - 1) if method == "kfold" else 0
        std_error = np.sqrt((1 / k + test_train_ratio) * differences.var(ddof=1))
        return float(2 * stdtr(k - 1, -abs(differences.mean()) / std_error))
