"""Sort each column once, at the root. Partitioning keeps that order at every other node."""

import math
from typing import NamedTuple

import numpy as np

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call
from tinygrad_ml.estimators.tree.records import MISSING_RANK, Level


class SortedColumns(NamedTuple):
    """A training table and the ranks of its values. Every array is indexed by column first."""

    table: np.ndarray
    is_categorical: np.ndarray
    distinct_values: np.ndarray  # indexed by rank
    # The rank of the most frequent value. Rows with that value get no entry, and their class
    # weights follow by subtraction, so the time for a sparse column depends on its other rows only.
    mode_ranks: np.ndarray


def sort_columns(table: np.ndarray, is_categorical: np.ndarray, root: Level) -> SortedColumns:
    """Rank the values of `table`, and fill the entries of `root`."""
    table = np.require(table, requirements=["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])
    values = np.fmin(table, np.inf)  # infinity represents a missing value, and sorts last
    values.sort(axis=1)
    columns = SortedColumns(table, is_categorical, values, np.empty(len(table), np.int64))
    _fill_root_entries(columns, root, np.empty((2, table.shape[1] + 1), np.int64))
    return columns


@compile_on_first_call
def _fill_root_entries(columns: SortedColumns, root: Level, scratch: np.ndarray) -> None:
    offsets, ranks = scratch[0], scratch[1]
    for column in range(len(columns.table)):
        values, distinct = columns.table[column], columns.distinct_values[column]
        distinct_count = _remove_duplicates(distinct, offsets)
        mode_rank, mode_count = 0, 0
        for rank in range(distinct_count):
            if offsets[rank + 1] - offsets[rank] > mode_count:
                mode_rank, mode_count = rank, offsets[rank + 1] - offsets[rank]
        missing_rank = distinct_count - 1 if distinct[distinct_count - 1] == math.inf else -1
        columns.mode_ranks[column] = MISSING_RANK if mode_rank == missing_rank else mode_rank
        root.entry_counts[0][column] = len(values) - mode_count

        for row in range(len(values)):
            ranks[row] = bisect_left(distinct[:distinct_count], min(math.inf, values[row]))
        # A counting sort by rank, in which the mode occupies no positions.
        for rank in range(mode_rank + 1, distinct_count):
            offsets[rank] -= mode_count
        for row in range(len(values)):
            rank = ranks[row]
            if rank != mode_rank:
                entry = root.entries[column][offsets[rank]]
                offsets[rank] += 1
                entry.rank, entry.row = MISSING_RANK if rank == missing_rank else rank, row


def _remove_duplicates(values: np.ndarray, offsets: np.ndarray) -> int:
    """Move the distinct sorted `values` to the front, and return their number.

    `offsets` receives the original index of each, followed by `len(values)`.
    """
    distinct_count, previous = 0, math.nan
    for index in range(len(values)):
        if values[index] != previous:
            previous = values[index]
            values[distinct_count], offsets[distinct_count] = previous, index
            distinct_count += 1
    offsets[distinct_count] = len(values)
    return distinct_count


def bisect_left(values: np.ndarray, target: float) -> int:
    """Return the first index of the sorted `values` that holds at least `target`, or the last."""
    index, length = 0, len(values)
    while length > 1:
        half = length >> 1
        # Arithmetic instead of a branch, which the CPU would mispredict half of the time.
        index += half * int(values[index + half - 1] < target)
        length -= half
    return index
