"""The arrays that describe one depth of a growing tree."""

from typing import NamedTuple

import numpy as np

# Sums that differ by less than this are equal, so that rounding never decides between splits.
TOLERANCE = 1e-6
MISSING_RANK = 2**31 - 1


def make_record_dtype(**fields: type) -> np.dtype:
    """Return a structured dtype whose elements expose `fields` as attributes."""
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))


# A training row at a node. A row with a missing value in a split column becomes several samples.
SAMPLE = make_record_dtype(
    weight=np.float64,
    label=np.int32,
    row=np.int32,
    node=np.int32,
    child=np.int32,  # the only child node that it goes to, or -1
)
# A row's value in one column, as its rank among the column's distinct values.
ENTRY = make_record_dtype(rank=np.int32, row=np.int32)
NODE = make_record_dtype(
    parent=np.int64,  # index within the previous depth
    branch=np.int64,
    fraction=np.float64,  # of the parent's weight
    next_entry=np.int64,  # where `partition_level` writes its next entry
    start=np.int64,  # the range of its samples in `Level.node_samples`
    stop=np.int64,
    child_start=np.int64,  # the range of its children, which is empty for a leaf
    child_stop=np.int64,
    column=np.int64,
    below=np.float64,  # the values on either side of the threshold, or NaN
    above=np.float64,
    candidate_count=np.int64,
    is_tentative=np.bool,
)


class Level(NamedTuple):
    """The nodes at one depth and their samples."""

    nodes: np.ndarray
    class_weights: np.ndarray  # shape (nodes, classes)
    samples: np.ndarray
    node_samples: np.ndarray  # indices into `samples`, grouped by node
    entries: np.ndarray  # shape (columns, samples); a node's begin at its `start`, sorted by rank
    entry_counts: np.ndarray  # shape (nodes, columns)
