"""A fitted tree as flat arrays, and the routing of rows through it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from tinygrad_ml.pickling import StablePickle

LEAF = -1
# In prediction a smaller fraction of a row is not divided again, which bounds the work per row.
MIN_ROUTED_FRACTION = 1e-3


class FractionalSamples(NamedTuple):
    """Rows at nodes. A row with a missing value in a split column is divided among the children."""

    row: np.ndarray
    node: np.ndarray
    fraction: np.ndarray

    def select(self, mask: np.ndarray) -> FractionalSamples:
        indices = mask.nonzero()[0]
        if len(indices) == len(mask):
            return self
        return FractionalSamples(self.row[indices], self.node[indices], self.fraction[indices])

    def concatenate(self, other: FractionalSamples) -> FractionalSamples:
        return FractionalSamples(*map(np.concatenate, zip(self, other, strict=True)))

    def divide_among_children(self, tree: Tree) -> FractionalSamples:
        """Divide each sample among its node's children, in proportion to their training weight."""
        first_child = np.searchsorted(tree.parent, self.node)
        child_count = np.searchsorted(tree.parent, self.node, side="right") - first_child
        source = np.repeat(np.arange(len(first_child)), child_count)
        child = np.arange(len(source)) + (first_child + child_count - child_count.cumsum())[source]
        fraction = self.fraction[source] * tree.parent_fraction[child]
        return FractionalSamples(self.row[source], child, fraction)


@dataclass
class Tree(StablePickle):
    """One entry per node, breadth first, so that siblings are adjacent. Node 0 is the root.

    Pickled estimators store the names of this class, its module and its fields.
    """

    parent: np.ndarray  # -1 for the root
    branch: np.ndarray  # the outcome of the parent's split: 0 or 1, or a category code
    depth: np.ndarray
    counts: np.ndarray  # training weight of each class
    column: np.ndarray  # the split column, or LEAF
    threshold: np.ndarray  # NaN for a categorical split
    candidates: np.ndarray  # the number of splits that this one was selected from
    tentative: np.ndarray  # whether the split's gain is below its selection cost

    def __len__(self) -> int:
        return len(self.parent)

    @cached_property
    def total_weight(self) -> np.ndarray:
        """The training weight at each node."""
        return self.counts.sum(axis=1)

    @cached_property
    def error_weight(self) -> np.ndarray:
        """The training weight that each node would misclassify as a leaf."""
        return self.total_weight - self.counts.max(axis=1)

    @cached_property
    def information(self) -> np.ndarray:
        """The class entropy at each node in nats, multiplied by `total_weight`."""
        return entr(self.counts).sum(axis=1) - entr(self.total_weight)

    @cached_property
    def parent_fraction(self) -> np.ndarray:
        """Each node's weight divided by its parent's."""
        return self.total_weight / self.total_weight[np.maximum(self.parent, 0)]

    def get_children(self, node: int) -> range:
        return range(*np.searchsorted(self.parent, [node, node + 1]))

    def select_nodes(self, is_kept: np.ndarray, is_leaf: np.ndarray) -> Tree:
        """Return a copy with the nodes in `is_kept`, of which those in `is_leaf` have no split."""
        indices = is_kept.nonzero()[0]
        tree = Tree(*(getattr(self, field.name).take(indices, axis=0) for field in fields(self)))
        tree.parent[1:] = (is_kept.cumsum() - 1)[tree.parent[1:]]
        tree.column[is_leaf[indices]] = LEAF
        return tree

    def route_rows(self, table: np.ndarray) -> Iterator[tuple[FractionalSamples, np.ndarray]]:
        """Yield the samples at each depth, and a mask of those that stop there.

        `table` has shape (columns, rows).
        """
        max_branch_count = int(max(self.branch.max(), 1)) + 1
        edge_keys = self.parent * max_branch_count + self.branch
        samples = FractionalSamples(
            np.arange(table.shape[1]), np.zeros(table.shape[1], int), np.ones(table.shape[1])
        )
        while len(samples.row):
            row, node, fraction = samples
            is_leaf = self.column[node] == LEAF
            values = np.where(is_leaf, np.nan, table[self.column[node], row])
            branch = _select_branches(values, self.threshold[node])
            child = edge_keys.searchsorted(node * max_branch_count + branch).clip(max=len(self) - 1)
            # There is no such child for a missing value, or for a category unseen at this node.
            has_child = (self.parent[child] == node) & (self.branch[child] == branch)
            is_final = is_leaf | (~has_child & (fraction < MIN_ROUTED_FRACTION))
            yield samples, is_final
            divided = samples.select(~has_child & ~is_final).divide_among_children(self)
            samples = FractionalSamples(row, child, fraction).select(has_child).concatenate(divided)


def _select_branches(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return 0 or 1 at a threshold, the code at a categorical split, or -1 for a missing value."""
    branches = np.where(np.isnan(thresholds), values, values > thresholds)
    return np.where(np.isnan(values), -1, branches).astype(int)
