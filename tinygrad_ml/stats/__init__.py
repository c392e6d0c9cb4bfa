"""Confidence intervals for errors and scores, and hypothesis tests between two models."""

# `fit` uses `splitting`, and must not wait for SciPy's distributions to load.
lazy from tinygrad_ml.stats.bootstrap import score_interval
lazy from tinygrad_ml.stats.comparisons import compare_errors, mcnemar
lazy from tinygrad_ml.stats.cross_validation import cross_validation_interval
lazy from tinygrad_ml.stats.intervals import error_interval, required_test_size
lazy from tinygrad_ml.stats.learners import compare_learners
lazy from tinygrad_ml.stats.results import Comparison, Interval, LearnerComparison

__all__ = [
    "Comparison",
    "Interval",
    "LearnerComparison",
    "compare_errors",
    "compare_learners",
    "cross_validation_interval",
    "error_interval",
    "mcnemar",
    "required_test_size",
    "score_interval",
]
