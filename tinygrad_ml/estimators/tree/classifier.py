"""The decision tree as a scikit-learn estimator."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.estimators._table import describe_columns, encode, read_table
from tinygrad_ml.estimators._validation import encode_labels, rollback_on_error
from tinygrad_ml.estimators.tree.display import TreeFormatter
from tinygrad_ml.estimators.tree.nodes import LEAF, Tree
from tinygrad_ml.estimators.tree.weighting import WeightedRows, split_validation_rows, weigh_rows
from tinygrad_ml.pickling import StablePickle
from tinygrad_ml.stats._checks import validate_choice, validate_fraction, validate_integer
from tinygrad_ml.stats.intervals import METHODS

# Prediction needs neither LLVM nor Graphviz.
lazy from tinygrad_ml.estimators.tree import pruning
lazy from tinygrad_ml.estimators.tree.drawing import draw_tree
lazy from tinygrad_ml.estimators.tree.growth import grow_tree
lazy from tinygrad_ml.viz.drawing import Drawing

PREDICTION_BATCH_SIZE = 8192


class DecisionTree(StablePickle, ClassifierMixin, BaseEstimator):
    """A C4.5 tree: grown by gain ratio on numbers, categories and missing values, then pruned.

    Args:
        pruning: Make a leaf where its upper error bound is no worse than its children's
            ("bound"), where the split is not significant ("chi-squared"), where held-out rows do
            no worse ("validation"), or nowhere (None).
        confidence: The level of the one-sided error bound. A higher one prunes more.
        bound: The method of that bound: "exact", "wilson" or "normal".
        significance: The level of the chi-squared test.
        validation_fraction: The fraction of rows held out for "validation".
        random_state: The seed that selects those rows.
        max_depth: The maximum number of splits from the root to a leaf.
        min_samples_leaf: At least two branches of a split get this many rows, counted by weight.
        categorical_features: Names or indices of columns whose numbers are category codes.
            Text, boolean and pandas category columns need no mention.
        class_weight: None, "balanced" (every class gets the same total weight), or a dict from
            class to weight, which defaults to 1. It multiplies `sample_weight`.

    >>> from tinygrad_ml.estimators import DecisionTree
    >>> x = [["sun", 30], ["sun", 18], ["sun", None], ["rain", 25], ["rain", 12], ["rain", 17]]
    >>> tree = DecisionTree().fit(x, ["out", "out", "out", "in", "in", "in"])
    >>> print(tree.rules(feature_names=["sky", "degrees"]))
    if sky = rain then in  (0 of 3 wrong, error at most 37.0%)
    if sky = sun then out  (0 of 3 wrong, error at most 37.0%)
    >>> tree.predict([["sun", 21]]).tolist()
    ['out']
    """

    class_weight = None  # the default for pickles that lack the attribute

    def __init__(
        self,
        pruning: Literal["bound", "chi-squared", "validation"] | None = "bound",
        *,
        confidence: float = 0.75,
        bound: Literal["exact", "wilson", "normal"] = "exact",
        significance: float = 0.05,
        validation_fraction: float = 0.25,
        max_depth: int | None = None,
        min_samples_leaf: int = 1,
        categorical_features: Any = None,
        class_weight: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.pruning = pruning
        self.confidence = confidence
        self.bound = bound
        self.significance = significance
        self.validation_fraction = validation_fraction
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.random_state = random_state

    @rollback_on_error
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the full tree and prune it.

        Args:
            X: Data frame, array or list of rows, shape (rows, columns).
            y: Class labels, shape (rows,).
            sample_weight: Non-negative weights, shape (rows,). Integers count repeated rows. Other
                weights are relative, and are scaled so that the positive ones average 1.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter, a column, a label or a weight is invalid.
        """
        self._validate_parameters()
        X = read_table(self, X, reset=True)
        self.classes_, labels = encode_labels(X, y)
        self.columns_ = describe_columns(self, X)
        table = encode(X, self.columns_)
        rows = weigh_rows(table, labels, self.classes_, sample_weight, self.class_weight)
        self.tree_ = self._fit_tree(rows)
        self.error_bounds_ = pruning.compute_error_bounds(self.tree_, self.confidence, self.bound)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class proportions in each row's leaf.

        At a missing value or an unseen category the row follows every branch, in proportion to
        its training weight.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        check_is_fitted(self)
        X = read_table(self, X, reset=False)
        table, tree = encode(X, self.columns_), self.tree_
        probabilities = np.zeros((X.shape[0], len(self.classes_)))
        for start in range(0, X.shape[0], PREDICTION_BATCH_SIZE):
            batch = table[:, start : start + PREDICTION_BATCH_SIZE]
            for samples, is_final in tree.route_rows(batch):
                row, node, fraction = samples.select(is_final)
                votes = tree.counts[node] * (fraction / tree.total_weight[node])[:, None]
                np.add.at(probabilities, start + row, votes)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row.

        Args:
            X: A table with the columns seen by `fit`, shape (rows, columns).

        Returns:
            Entries of `classes_`, shape (rows,).

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns of `X` differ from those seen by `fit`, or a cell is invalid.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's fraction of the information that the splits gain on the training rows."""
        check_is_fitted(self)
        tree = self.tree_
        parent = tree.parent[1:]
        gains = tree.parent_fraction[1:] * tree.information[parent] - tree.information[1:]
        column_gains = np.bincount(tree.column[parent], gains, self.n_features_in_)
        return column_gains / (column_gains.sum() or 1.0)

    def get_n_leaves(self) -> int:
        """Count the leaves.

        Returns:
            The number of leaves, which is the number of rules.
        """
        check_is_fitted(self)
        return int((self.tree_.column == LEAF).sum())

    def get_depth(self) -> int:
        """Measure the tree's depth.

        Returns:
            The maximum number of splits from the root to a leaf.
        """
        check_is_fitted(self)
        return int(self.tree_.depth[-1])

    def rules(self, *, feature_names: Any = None, class_names: Any = None) -> str:
        """Return one if-then rule per leaf, with its training errors and its error bound.

        Args:
            feature_names: One name per column, in place of those seen by `fit`.
            class_names: One name per class, in the order of `classes_`.

        Returns:
            The rules, one per line.
        """
        return self._make_formatter(feature_names, class_names).format_rules()

    def draw(
        self, *, feature_names: Any = None, class_names: Any = None, max_nodes: int = 60
    ) -> Drawing:
        """Draw the tree with each node's error bound.

        Args:
            feature_names: One name per column, in place of those seen by `fit`.
            class_names: One name per class, in the order of `classes_`.
            max_nodes: The number of nodes to draw. Those with the least weight are folded.

        Returns:
            A drawing that displays in a notebook and has a `save` method.
        """
        max_nodes = validate_integer("max_nodes", max_nodes, minimum=1)
        return draw_tree(
            self._make_formatter(feature_names, class_names), max_nodes, self.confidence
        )

    def __str__(self) -> str:
        return make_printable(self.rules()) if hasattr(self, "tree_") else repr(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _fit_tree(self, rows: WeightedRows) -> Tree:
        if self.pruning == "validation":
            training, validation = split_validation_rows(
                rows, self.validation_fraction, self.random_state
            )
            return pruning.prune_by_validation(self._grow_tree(training), validation)
        tree = self._grow_tree(rows)
        if self.pruning == "bound":
            return pruning.prune_by_error_bound(tree, self.confidence, self.bound)
        if self.pruning == "chi-squared":
            return pruning.prune_by_significance(tree, self.significance)
        return tree

    def _grow_tree(self, rows: WeightedRows) -> Tree:
        return grow_tree(
            rows,
            np.array([column.categories is not None for column in self.columns_]),
            class_count=len(self.classes_),
            max_depth=self.max_depth,
            min_samples_leaf=self.min_samples_leaf,
        )

    def _make_formatter(self, feature_names: Any, class_names: Any) -> TreeFormatter:
        check_is_fitted(self)
        return TreeFormatter(
            self.tree_, self.error_bounds_, self.columns_, self.classes_, feature_names, class_names
        )

    def _validate_parameters(self) -> None:
        validate_choice("pruning", self.pruning, ("bound", "chi-squared", "validation", None))
        validate_choice("bound", self.bound, METHODS)
        for name in ("confidence", "significance", "validation_fraction"):
            validate_fraction(name, getattr(self, name))
        if self.confidence < 0.5:
            raise ValueError(
                f"confidence is {self.confidence}, but an upper bound needs at least 0.5. "
                "C4.5's confidence factor of 0.25 is confidence=0.75 here."
            )
        validate_integer("min_samples_leaf", self.min_samples_leaf, minimum=1)
        if self.max_depth is not None:
            validate_integer("max_depth", self.max_depth, minimum=1)
