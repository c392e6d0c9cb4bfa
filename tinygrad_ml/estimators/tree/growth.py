"""Grow a tree, one depth at a time, until its leaves are pure or cannot be split."""

import math

import numpy as np

from tinygrad_ml.estimators.tree.columns import sort_columns
from tinygrad_ml.estimators.tree.nodes import LEAF, Tree
from tinygrad_ml.estimators.tree.partition import make_partition_scratch, partition_level
from tinygrad_ml.estimators.tree.records import ENTRY, NODE, SAMPLE, Level
from tinygrad_ml.estimators.tree.splits import choose_splits, make_split_search
from tinygrad_ml.estimators.tree.weighting import WeightedRows

# Missing values multiply the samples at every depth. Past this many per training row, a sample is
# divided only if its parts would average MIN_DIVIDED_FRACTION of a row.
MAX_SAMPLES_PER_ROW = 2
MIN_DIVIDED_FRACTION = 0.1
# The least weight that is worth a leaf, however light the lightest row is.
MIN_ROW_WEIGHT = 1e-3


def grow_tree(
    rows: WeightedRows,
    is_categorical: np.ndarray,
    *,
    class_count: int,
    max_depth: int | None,
    min_samples_leaf: int,
) -> Tree:
    """Return the unpruned tree for `rows`."""
    if np.isnan(rows.table).any():
        # Samples that are not divided go whole to one child, so each observation needs its own.
        rows = rows.expand_counts()
    column_count, row_count = rows.table.shape
    total_weight = float(rows.weights.sum())
    min_row_weight = min(max(float((rows.weights / rows.counts).min()), MIN_ROW_WEIGHT), 1.0)
    min_leaf_weight = int(min_samples_leaf) - 1 + min_row_weight
    search = make_split_search(rows.table.shape, class_count, min_row_weight, min_leaf_weight)
    # Splitting off a few rows at a time would take quadratic time, so deep splits are balanced.
    min_balanced_depth = 1.5 * math.log2(total_weight) + 4

    level = _make_root_level(rows, class_count)
    columns = sort_columns(rows.table, is_categorical, level)
    nodes, class_weights = [level.nodes], [level.class_weights]
    while (depth := len(nodes) - 1) != max_depth:
        child_count, capacity = choose_splits(columns, level, search, depth >= min_balanced_depth)
        if not child_count:
            break
        min_divided_weight = 0.0
        if capacity > MAX_SAMPLES_PER_ROW * row_count:
            min_divided_weight = MIN_DIVIDED_FRACTION * (total_weight / row_count)
            max_divided_count = math.ceil(row_count / MIN_DIVIDED_FRACTION)
            capacity = min(capacity, len(level.samples) + max_divided_count)
        next_level = _allocate_level(child_count, capacity, column_count, class_count)
        scratch = make_partition_scratch(row_count, child_count)
        sample_count = partition_level(columns, level, next_level, scratch, min_divided_weight)
        level = next_level._replace(samples=next_level.samples[:sample_count])
        nodes.append(level.nodes)
        class_weights.append(level.class_weights)
    return _assemble_tree(nodes, np.concatenate(class_weights))


def _allocate_level(
    node_count: int, sample_count: int, column_count: int, class_count: int
) -> Level:
    return Level(
        nodes=np.zeros(node_count, NODE),
        class_weights=np.zeros((node_count, class_count)),
        samples=np.empty(sample_count, SAMPLE),
        node_samples=np.empty(sample_count, np.int32),
        entries=np.empty((column_count, sample_count), ENTRY),
        entry_counts=np.zeros((node_count, column_count), np.int32),
    )


def _make_root_level(rows: WeightedRows, class_count: int) -> Level:
    """Return the root with its samples, but without entries."""
    column_count, row_count = rows.table.shape
    root = _allocate_level(1, row_count, column_count, class_count)
    root.nodes["stop"] = row_count
    root.class_weights[0] = np.bincount(rows.labels, rows.weights, class_count)
    root.samples["row"] = root.node_samples[:] = np.arange(row_count)
    root.samples["label"], root.samples["weight"] = rows.labels, rows.weights
    root.samples["node"] = 0
    return root


def _assemble_tree(nodes_by_depth: list[np.ndarray], class_weights: np.ndarray) -> Tree:
    # Joining the bytes avoids NumPy's field-by-field copy of records.
    nodes = np.concatenate([level.view(np.uint8) for level in nodes_by_depth]).view(NODE)
    sizes = np.array([len(level) for level in nodes_by_depth])
    depth = np.arange(len(sizes)).repeat(sizes)
    parent = nodes["parent"] + (sizes.cumsum() - sizes)[depth - 1]
    parent[0] = -1
    is_leaf = nodes["child_stop"] == 0
    return Tree(
        parent=parent,
        branch=nodes["branch"].copy(),
        depth=depth,
        counts=class_weights,
        column=np.where(is_leaf, LEAF, nodes["column"]),
        threshold=np.where(is_leaf, np.nan, _compute_thresholds(nodes["below"], nodes["above"])),
        candidates=nodes["candidate_count"].astype(float),
        tentative=nodes["is_tentative"].copy(),
    )


def _compute_thresholds(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return the midpoints, rounded within a twentieth of the gap so that rules print briefly."""
    midpoint = below / 2 + above / 2
    with np.errstate(all="ignore"):
        # As one expression, NumPy's overloads take mypy minutes to resolve.
        log_gap = np.log10(above - below)
        decimal_count = np.ceil(1 - log_gap)
        scale = 10**decimal_count
        rounded = np.round(midpoint * scale) / scale
    # Between adjacent floats there is no representable midpoint.
    return np.where((below <= rounded) & (rounded < above), rounded, below)
