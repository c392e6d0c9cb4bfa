"""Move samples from nodes to their children, keeping every column sorted."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call
from tinygrad_ml.estimators.tree.columns import SortedColumns, bisect_left
from tinygrad_ml.estimators.tree.records import MISSING_RANK, Level

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
ALL_CHILDREN = -1


class PartitionScratch(NamedTuple):
    """The scratch arrays of `partition_level`."""

    row_children: np.ndarray  # by row: its child at the current node, or ALL_CHILDREN
    max_values: np.ndarray  # by child: the largest value that selects it
    cumulative_fractions: np.ndarray  # by child: its fraction plus those of its earlier siblings


def make_partition_scratch(row_count: int, child_count: int) -> PartitionScratch:
    return PartitionScratch(
        np.empty(row_count, np.int32), np.empty(child_count), np.empty(child_count)
    )


@compile_on_first_call
def partition_level(
    columns: SortedColumns,
    level: Level,
    next_level: Level,
    scratch: PartitionScratch,
    min_divided_weight: float,
) -> int:
    """Fill `next_level` with the children of the nodes of `level`, and return its sample count.

    A sample with a missing value is divided among all children if its parts average at least
    `min_divided_weight`, and otherwise goes to a single child.
    """
    for node_index in range(len(level.nodes)):
        if level.nodes[node_index].child_stop > 0:
            _describe_children(columns, level, node_index, next_level.nodes, scratch.max_values)
    sample_count, has_missing_values = _append_known_samples(columns, level, next_level, scratch)
    if has_missing_values:
        sample_count = _append_missing_samples(
            level, next_level, sample_count, scratch, min_divided_weight
        )
    _group_samples(next_level, sample_count)
    for node_index in range(len(level.nodes)):
        if level.nodes[node_index].child_stop > 0:
            _partition_entries(level, node_index, next_level, scratch.row_children)
    return sample_count


def _describe_children(
    columns: SortedColumns,
    level: Level,
    node_index: int,
    children: np.ndarray,
    max_values: np.ndarray,
) -> None:
    """Set the `parent`, the `branch` and the maximum value of each child of one node."""
    node = level.nodes[node_index]
    is_categorical = columns.is_categorical[node.column]
    if is_categorical:
        entry_count = level.entry_counts[node_index][node.column]
        entries = level.entries[node.column][node.start : node.start + entry_count]
        codes = max_values[node.child_start : node.child_stop]
        _list_categories(columns, node.column, entries, codes)
    else:
        max_values[node.child_start], max_values[node.child_start + 1] = node.below, math.inf
    for index in range(node.child_start, node.child_stop):
        child = children[index]
        child.parent = node_index
        child.branch = int(max_values[index]) if is_categorical else index - node.child_start


def _list_categories(
    columns: SortedColumns, column: int, entries: np.ndarray, codes: np.ndarray
) -> None:
    """Fill `codes` with the sorted category codes at a node, given its `entries` in `column`."""
    code_count, previous_rank = 0, -1
    for entry in entries:
        if entry.rank != previous_rank and entry.rank != MISSING_RANK:
            codes[code_count], previous_rank = (
                columns.distinct_values[column][entry.rank],
                entry.rank,
            )
            code_count += 1
    if code_count < len(codes):  # the mode has no entries: insert it
        mode = columns.distinct_values[column][columns.mode_ranks[column]]
        while code_count > 0 and codes[code_count - 1] > mode:
            codes[code_count] = codes[code_count - 1]
            code_count -= 1
        codes[code_count] = mode


def _append_known_samples(
    columns: SortedColumns, level: Level, next_level: Level, scratch: PartitionScratch
) -> tuple[int, bool]:
    """Send each sample that has a value in its node's split column to the matching child.

    Return their number, and whether any sample has a missing value there.
    """
    sample_count, has_missing_values = 0, False
    for sample in level.samples:
        node = level.nodes[sample.node]
        child_index = ALL_CHILDREN
        if node.child_stop > 0:
            value = columns.table[node.column][sample.row]
            if math.isnan(value):
                has_missing_values = True
            else:
                max_values = scratch.max_values[node.child_start : node.child_stop]
                child_index = node.child_start + bisect_left(max_values, value)
                _copy_sample(sample, next_level.samples[sample_count], child_index, 1.0)
                sample_count += 1
        sample.child = child_index
    return sample_count, has_missing_values


def _append_missing_samples(
    level: Level,
    next_level: Level,
    sample_count: int,
    scratch: PartitionScratch,
    min_divided_weight: float,
) -> int:
    """Append the divided samples, then those sent to a single child. Return the sample count."""
    for sample in next_level.samples[:sample_count]:
        next_level.nodes[sample.node].fraction += sample.weight
    for node in level.nodes:
        known_weight, cumulative_fraction = 0.0, 0.0
        for child in next_level.nodes[node.child_start : node.child_stop]:
            known_weight += child.fraction
        for child_index in range(node.child_start, node.child_stop):
            next_level.nodes[child_index].fraction /= known_weight
            cumulative_fraction += next_level.nodes[child_index].fraction
            scratch.cumulative_fractions[child_index] = cumulative_fraction

    for sample in level.samples:
        node = level.nodes[sample.node]
        if sample.child < 0 and _is_divided(sample, node, min_divided_weight):
            for child_index in range(node.child_start, node.child_stop):
                fraction = next_level.nodes[child_index].fraction
                _copy_sample(sample, next_level.samples[sample_count], child_index, fraction)
                sample_count += 1

    first_undivided = sample_count
    for sample in level.samples:
        node = level.nodes[sample.node]
        if sample.child < 0 and not _is_divided(sample, node, min_divided_weight):
            # Multiples of the golden ratio, modulo 1, are a low-discrepancy sequence, so each child
            # is selected in proportion to its fraction without random numbers.
            multiple = (sample_count - first_undivided) * GOLDEN_RATIO
            fractions = scratch.cumulative_fractions[node.child_start : node.child_stop]
            sample.child = node.child_start + bisect_left(fractions, multiple - int(multiple))
            _copy_sample(sample, next_level.samples[sample_count], sample.child, 1.0)
            sample_count += 1
    return sample_count


def _is_divided(sample: Any, node: Any, min_divided_weight: float) -> bool:
    """At a leaf this is true, and the sample is divided among no children."""
    return sample.weight >= min_divided_weight * (node.child_stop - node.child_start)


def _copy_sample(sample: Any, copy: Any, node_index: int, fraction: float) -> None:
    copy.row, copy.label = sample.row, sample.label
    copy.node, copy.weight = node_index, sample.weight * fraction


def _group_samples(level: Level, sample_count: int) -> None:
    """Sum each node's class weights, and list its samples with a counting sort."""
    for sample in level.samples[:sample_count]:
        level.class_weights[sample.node][sample.label] += sample.weight
        level.nodes[sample.node].stop += 1
    offset = 0
    for node in level.nodes:
        node.start, node.stop, offset = offset, offset, offset + node.stop
    for sample_index in range(sample_count):
        node = level.nodes[level.samples[sample_index].node]
        level.node_samples[node.stop] = sample_index
        node.stop += 1


def _partition_entries(
    level: Level, node_index: int, next_level: Level, row_children: np.ndarray
) -> None:
    """Copy the entries of one node to its children. The copy is stable, so they stay sorted."""
    node = level.nodes[node_index]
    for sample_index in level.node_samples[node.start : node.stop]:
        row_children[level.samples[sample_index].row] = level.samples[sample_index].child
    children = next_level.nodes[node.child_start : node.child_stop]
    for column in range(len(level.entries)):
        entry_count = level.entry_counts[node_index][column]
        if entry_count == 0:
            continue
        for child in children:
            child.next_entry = child.start
        next_entries = next_level.entries[column]
        for entry in level.entries[column][node.start : node.start + entry_count]:
            child_index = row_children[entry.row]
            if child_index != ALL_CHILDREN:
                _append_entry(next_entries, next_level.nodes[child_index], entry)
            else:
                for child in children:
                    _append_entry(next_entries, child, entry)
        for child_index in range(node.child_start, node.child_stop):
            child = next_level.nodes[child_index]
            next_level.entry_counts[child_index][column] = child.next_entry - child.start


def _append_entry(entries: np.ndarray, node: Any, entry: Any) -> None:
    copy = entries[node.next_entry]
    node.next_entry += 1
    copy.rank, copy.row = entry.rank, entry.row
