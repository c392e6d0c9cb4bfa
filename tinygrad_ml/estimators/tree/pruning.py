"""Three ways to keep a tree from fitting noise. Each returns a pruned copy of the tree."""

import numpy as np
from scipy.special import chdtrc

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call
from tinygrad_ml.estimators.tree.nodes import LEAF, Tree
from tinygrad_ml.estimators.tree.records import TOLERANCE
from tinygrad_ml.estimators.tree.weighting import WeightedRows
from tinygrad_ml.stats.intervals import compute_upper_bound


def compute_error_bounds(tree: Tree, confidence: float, method: str) -> np.ndarray:
    """Return the one-sided upper bound on each node's error rate as a leaf."""
    # The beta quantile is slow, and most nodes are small and share their two weights with others.
    pairs, inverse = np.unique(tree.error_weight + 1j * tree.total_weight, return_inverse=True)
    return compute_upper_bound(pairs.real, pairs.imag, confidence, method)[inverse]


def prune_by_error_bound(tree: Tree, confidence: float, method: str) -> Tree:
    """Make a leaf where its error bound is no greater than its children's weighted mean."""
    tree = _prune_tentative_splits(tree)
    leaf_costs = tree.total_weight * compute_error_bounds(tree, confidence, method)
    return _collapse_nodes(tree, _find_cheaper_leaves(tree, leaf_costs, np.zeros(len(tree))))


def prune_by_validation(tree: Tree, validation: WeightedRows) -> Tree:
    """Make a leaf where it misclassifies no more `validation` weight than the subtree does."""
    predicted = tree.counts.argmax(axis=1)
    leaf_costs, split_costs = np.zeros((2, len(tree)))
    for (row, node, fraction), is_final in tree.route_rows(validation.table):
        errors = fraction * validation.weights[row] * (validation.labels[row] != predicted[node])
        np.add.at(leaf_costs, node, errors)
        np.add.at(split_costs, node, errors * is_final)
    return _collapse_nodes(tree, _find_cheaper_leaves(tree, leaf_costs, split_costs))


def prune_by_significance(tree: Tree, significance: float) -> Tree:
    """Stop at the first split whose branches may be independent of the class (chi-squared)."""
    parent = tree.parent[1:]
    expected = tree.counts[parent] * tree.parent_fraction[1:, None]
    terms = (tree.counts[1:] - expected) ** 2 / np.where(expected > 0, expected, 1)
    statistic = np.bincount(parent, terms.sum(axis=1), len(tree))
    branch_counts = np.bincount(parent, minlength=len(tree))
    degrees_of_freedom = (branch_counts - 1) * (np.count_nonzero(tree.counts, axis=1) - 1)
    # Bonferroni correction: the best of many splits looks significant even on noise.
    p_values = chdtrc(np.maximum(degrees_of_freedom, 1), statistic) * tree.candidates
    return _collapse_nodes(tree, p_values > significance)


def _prune_tentative_splits(tree: Tree) -> Tree:
    """Remove the tentative splits whose subtrees gain less information than they cost to select.

    C4.5 makes no such splits, and the error bound is too lenient to remove them: thresholds can
    divide any noise into pure leaves. Those with a net gain, as on XOR, stay.
    """
    split_costs = np.log(np.maximum(tree.candidates, 1))
    is_cheaper = _find_cheaper_leaves(tree, tree.information, split_costs)
    return _collapse_nodes(tree, tree.tentative & is_cheaper)


def _find_cheaper_leaves(tree: Tree, leaf_costs: np.ndarray, split_costs: np.ndarray) -> np.ndarray:
    """Return a mask of the nodes that cost no more as a leaf than as an optimal subtree."""
    subtree_costs = np.where(tree.column == LEAF, np.inf, split_costs)
    _add_child_costs(tree.parent, leaf_costs, subtree_costs)
    return leaf_costs <= subtree_costs + TOLERANCE


def _collapse_nodes(tree: Tree, is_leaf: np.ndarray) -> Tree:
    """Return a copy of `tree` in which the nodes in the mask `is_leaf` are leaves."""
    is_kept = np.ones(len(tree), bool)
    _clear_descendants(tree.parent, is_leaf, is_kept)
    return tree.select_nodes(is_kept, is_leaf)


@compile_on_first_call
def _add_child_costs(parent: np.ndarray, leaf_costs: np.ndarray, subtree_costs: np.ndarray) -> None:
    for offset in range(1, len(parent)):
        node = len(parent) - offset  # children before parents
        parent_node = parent[node]
        subtree_costs[parent_node] += min(leaf_costs[node], subtree_costs[node])


@compile_on_first_call
def _clear_descendants(parent: np.ndarray, is_leaf: np.ndarray, is_kept: np.ndarray) -> None:
    for node in range(1, len(parent)):
        parent_node = parent[node]
        is_kept[node] = is_kept[parent_node] and not is_leaf[parent_node]
