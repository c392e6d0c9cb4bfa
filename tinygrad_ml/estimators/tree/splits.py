"""Choose each node's split by gain ratio.

Information is in nats and summed over samples. With f(w) = w log w, a set of weight W whose classes
weigh w_c holds f(W) - Σ f(w_c), and a split's gain is the decrease in that amount. Samples with a
missing value add nothing to the gain, and count as one more branch in the split information.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call
from tinygrad_ml.estimators.tree.columns import SortedColumns
from tinygrad_ml.estimators.tree.records import MISSING_RANK, TOLERANCE, Level, make_record_dtype

# Some weight of one class at one value.
_POINT = make_record_dtype(weight=np.float64, label=np.int32, rank=np.int32)
_CLASS_STATE = make_record_dtype(
    total=np.float64,  # weight at the node
    at_mode=np.float64,  # weight at the column's most frequent value
    known=np.float64,  # weight of the samples whose value is not missing
    left=np.float64,  # weight below the threshold
    pending=np.float64,  # weight that the sweep has passed but not yet added to `left`
    term=np.float64,  # f(left) + f(known - left)
)
_THRESHOLD = make_record_dtype(gain=np.float64, left_weight=np.float64, point_index=np.int64)
_SPLIT = make_record_dtype(
    net_gain=np.float64,  # gain minus the cost of selecting the split; -inf if there is no split
    branch_terms=np.float64,  # Σ f(weight of a branch)
    score=np.float64,
    candidate_count=np.int64,
    branch_count=np.int64,
    below_rank=np.int64,
    above_rank=np.int64,
    has_missing_values=np.bool,
)

# Most weights are small integers, and a lookup is faster than a logarithm.
_XLOGX_TABLE = xlogy(np.arange(1024), np.arange(1024))


class SplitSearch(NamedTuple):
    """The settings and the scratch arrays of `choose_splits`."""

    min_error_weight: float  # a node with less misclassified weight is a leaf
    min_leaf_weight: float
    rows: np.ndarray  # by row: its weight and label at the current node
    points: np.ndarray  # the current column at the current node, sorted by rank
    classes: np.ndarray
    node_labels: np.ndarray  # the labels that occur at the current node
    pending_labels: np.ndarray  # the labels with pending weight
    thresholds: np.ndarray
    splits: np.ndarray  # the best split on each column


def make_split_search(
    table_shape: tuple[int, ...], class_count: int, min_error_weight: float, min_leaf_weight: float
) -> SplitSearch:
    column_count, row_count = table_shape
    return SplitSearch(
        min_error_weight - TOLERANCE,
        min_leaf_weight - TOLERANCE,
        rows=np.empty(row_count, _POINT),
        points=np.empty(row_count + class_count, _POINT),
        classes=np.zeros(class_count, _CLASS_STATE),
        node_labels=np.empty(class_count, np.int64),
        pending_labels=np.empty(class_count + 1, np.int64),
        thresholds=np.empty(row_count, _THRESHOLD),
        splits=np.empty(column_count, _SPLIT),
    )


@compile_on_first_call
def choose_splits(
    columns: SortedColumns, level: Level, search: SplitSearch, prefer_balanced: bool
) -> tuple[int, int]:
    """Store the best split in each node of `level` that has one.

    `prefer_balanced` prefers thresholds that leave a quarter of the weight on each side.
    Return the number of children, and their number of samples if every sample with a missing
    value goes to all children.
    """
    child_count, sample_count = 0, 0
    for node_index in range(len(level.nodes)):
        node, class_weights = level.nodes[node_index], level.class_weights[node_index]
        label_count, total_weight, majority_weight = 0, 0.0, 0.0
        for label in range(len(class_weights)):
            if class_weights[label] > 0:
                search.classes[label].total = class_weights[label]
                search.node_labels[label_count] = label
                label_count += 1
                total_weight += class_weights[label]
                majority_weight = max(majority_weight, class_weights[label])
        if total_weight - majority_weight < search.min_error_weight:
            continue

        labels, sample_indices = (
            search.node_labels[:label_count],
            level.node_samples[node.start : node.stop],
        )
        for sample_index in sample_indices:
            sample = level.samples[sample_index]
            row = search.rows[sample.row]
            row.weight, row.label = sample.weight, sample.label
        for column in range(len(search.splits)):
            split, entry_count = search.splits[column], level.entry_counts[node_index][column]
            split.net_gain, split.candidate_count = -math.inf, 0
            if entry_count > 0:
                entries = level.entries[column][node.start : node.start + entry_count]
                has_mode = entry_count < len(sample_indices)
                points = _gather_points(
                    entries, has_mode, columns.mode_ranks[column], labels, search
                )
                is_categorical = columns.is_categorical[column]
                _score_column(split, points, is_categorical, labels, search, prefer_balanced)
                node.candidate_count += split.candidate_count
                if split.candidate_count == 0:  # then no descendant can use the column either
                    level.entry_counts[node_index][column] = 0
        if node.candidate_count == 0:
            continue

        node.column = _select_column(search.splits, total_weight)
        best = search.splits[node.column]
        node.is_tentative = best.net_gain < TOLERANCE
        node.below, node.above = math.nan, math.nan
        if not columns.is_categorical[node.column]:
            node.below = columns.distinct_values[node.column][best.below_rank]
            node.above = columns.distinct_values[node.column][best.above_rank]
        node.child_start = child_count
        child_count += best.branch_count
        node.child_stop = child_count
        sample_count += len(sample_indices)
        if best.has_missing_values:
            for sample_index in sample_indices:
                if math.isnan(columns.table[node.column][level.samples[sample_index].row]):
                    sample_count += best.branch_count - 1
    return child_count, sample_count


def _gather_points(
    entries: np.ndarray, has_mode: bool, mode_rank: int, labels: np.ndarray, search: SplitSearch
) -> np.ndarray:
    """Return a point for each of the `entries`, and one for each class at the column's mode."""
    mode_point_count = len(labels) if has_mode else 0
    for label in labels:
        search.classes[label].at_mode = search.classes[label].total
    mode_start = 0
    for index in range(len(entries)):
        entry = entries[index]
        is_below_mode = int(entry.rank < mode_rank)
        mode_start += is_below_mode
        row = search.rows[entry.row]
        point = search.points[index + mode_point_count * (1 - is_below_mode)]
        point.weight, point.label, point.rank = row.weight, row.label, entry.rank
        if has_mode:
            search.classes[row.label].at_mode -= row.weight
    if has_mode:
        for index in range(len(labels)):
            point = search.points[mode_start + index]
            point.weight = max(search.classes[labels[index]].at_mode, 0.0)
            point.label, point.rank = labels[index], mode_rank
    return search.points[: len(entries) + mode_point_count]


def _score_column(
    split: Any,
    points: np.ndarray,
    is_categorical: bool,
    labels: np.ndarray,
    search: SplitSearch,
    prefer_balanced: bool,
) -> None:
    """Store the best split of `points` in `split`, if there is one."""
    for label in labels:
        search.classes[label].known = search.classes[label].total
    known_count, missing_weight = len(points), 0.0
    while known_count > 0 and points[known_count - 1].rank == MISSING_RANK:
        known_count -= 1
        search.classes[points[known_count].label].known -= points[known_count].weight
        missing_weight += points[known_count].weight

    if known_count > 0 and points[0].rank != points[known_count - 1].rank:
        known_weight, class_terms = 0.0, 0.0
        for label in labels:
            state = search.classes[label]
            state.left, state.pending, state.term = 0.0, 0.0, _xlogx(state.known)
            known_weight += state.known
            class_terms += state.term
        if is_categorical:
            _score_categories(split, points[:known_count], search, known_weight, class_terms)
        else:
            _score_thresholds(split, points[:known_count], search, known_weight, prefer_balanced)
        split.branch_terms += _xlogx(missing_weight)
        split.has_missing_values = known_count < len(points)


def _score_thresholds(
    split: Any, points: np.ndarray, search: SplitSearch, known_weight: float, prefer_balanced: bool
) -> None:
    """Sweep a threshold through `points`, and store the best one in `split`."""
    known_term, last_rank = _xlogx(known_weight), points[len(points) - 1].rank
    max_left_weight = known_weight - search.min_leaf_weight
    index, pending_count, candidate_count, scored_count = 0, 0, 0, 0
    left_weight, class_term_change = 0.0, 0.0
    while points[index].rank != last_rank:
        index, pending_count, run_weight = _accumulate_run(points, index, pending_count, search)
        left_weight += run_weight
        if left_weight < search.min_leaf_weight or left_weight > max_left_weight:
            continue
        candidate_count += 1
        # The gain is convex while a single class crosses the threshold, so its maximum over such a
        # stretch is at one end (Fayyad and Irani's boundary points).
        if (
            pending_count == 1
            and points[index].label == search.pending_labels[0]
            and points[index].rank != last_rank
            and points[index].rank != points[index + 1].rank
            and left_weight + points[index].weight <= max_left_weight
            and scored_count > 0
            and not prefer_balanced
        ):
            continue
        # Only the classes that crossed change their terms, so the time per point does not depend
        # on the number of classes.
        for label in search.pending_labels[:pending_count]:
            state = search.classes[label]
            state.left += state.pending
            term = _xlogx(state.left) + _xlogx(state.known - state.left)
            class_term_change += term - state.term
            state.pending, state.term = 0.0, term
        pending_count = 0
        threshold = search.thresholds[scored_count]
        branch_terms = _xlogx(left_weight) + _xlogx(known_weight - left_weight)
        threshold.gain = class_term_change + known_term - branch_terms
        threshold.left_weight, threshold.point_index = left_weight, index
        scored_count += 1

    if candidate_count > 0:
        best = _select_threshold(search.thresholds[:scored_count], known_weight, prefer_balanced)
        # C4.5 charges for selecting one threshold among many, or numeric columns would always win.
        split.net_gain = best.gain - math.log(candidate_count)
        split.branch_terms = _xlogx(best.left_weight) + _xlogx(known_weight - best.left_weight)
        split.candidate_count, split.branch_count = candidate_count, 2
        split.below_rank = points[best.point_index - 1].rank
        split.above_rank = points[best.point_index].rank


def _select_threshold(thresholds: np.ndarray, known_weight: float, prefer_balanced: bool) -> Any:
    """Return the first of the `thresholds` with the highest gain."""
    start, stop = 0, len(thresholds)
    if prefer_balanced:
        while start < stop and 4 * thresholds[start].left_weight < known_weight:
            start += 1
        while start < stop and 4 * thresholds[stop - 1].left_weight > 3 * known_weight:
            stop -= 1
        if start == stop:
            start, stop = 0, len(thresholds)
    max_gain = -math.inf
    for threshold in thresholds[start:stop]:
        max_gain = max(max_gain, threshold.gain)
    while thresholds[start].gain < max_gain - TOLERANCE:
        start += 1
    return thresholds[start]


def _score_categories(
    split: Any, points: np.ndarray, search: SplitSearch, known_weight: float, class_terms: float
) -> None:
    """Store in `split` the split with one branch for each category in `points`."""
    index, branch_count, large_branch_count = 0, 0, 0
    branch_terms, branch_class_terms, first_row_weight = 0.0, 0.0, 0.0
    while index < len(points):
        index, pending_count, branch_weight = _accumulate_run(points, index, 0, search)
        for label in search.pending_labels[:pending_count]:
            branch_class_terms += _xlogx(search.classes[label].pending)
            search.classes[label].pending = 0.0
        branch_count += 1
        large_branch_count += int(branch_weight >= search.min_leaf_weight)
        branch_terms += _xlogx(branch_weight)
        first_row_weight += min(branch_weight, 1.0)

    if large_branch_count >= 2:
        information = _xlogx(known_weight) - class_terms
        split.net_gain = information - (branch_terms - branch_class_terms)
        # An identifier column has a branch for nearly every row and fits any labels: rank it last.
        if 2 * first_row_weight > known_weight + TOLERANCE:
            split.net_gain -= information + known_weight
        split.branch_terms, split.branch_count = branch_terms, branch_count
        split.candidate_count = 1


def _accumulate_run(
    points: np.ndarray, index: int, pending_count: int, search: SplitSearch
) -> tuple[int, int, float]:
    """Add the points that share the rank of `points[index]` to their classes' pending weights.

    Return the index after them, the new length of `search.pending_labels`, and their weight.
    """
    rank, run_weight = points[index].rank, 0.0
    while index < len(points) and points[index].rank == rank:
        point = points[index]
        state = search.classes[point.label]
        # A branch would be mispredicted: always store the label, and count it only if it is new.
        search.pending_labels[pending_count] = point.label
        pending_count += int(state.pending == 0) * int(point.weight > 0)
        state.pending += point.weight
        run_weight += point.weight
        index += 1
    return index, pending_count, run_weight


def _select_column(splits: np.ndarray, total_weight: float) -> int:
    """Return the column with the highest gain ratio among those of at least average gain."""
    gain_sum, positive_count = 0.0, 0
    for split in splits:
        if split.net_gain > TOLERANCE:
            gain_sum += split.net_gain
            positive_count += 1
    total_term, max_score = _xlogx(total_weight), -math.inf
    for split in splits:
        split.score = -math.inf
        if positive_count == 0:
            # No split exceeds its cost. Split anyway: XOR shows no gain until the second split.
            split.score = split.net_gain
        elif split.net_gain > TOLERANCE and split.net_gain >= gain_sum / positive_count - TOLERANCE:
            split.score = split.net_gain / max(total_term - split.branch_terms, TOLERANCE)
        max_score = max(max_score, split.score)
    column = 0
    while splits[column].score < max_score - TOLERANCE:
        column += 1
    return column


def _xlogx(weight: float) -> float:
    """Return f(`weight`), which is 0 at 0 and for the negative residue of rounding."""
    index = int(weight)
    return (
        _XLOGX_TABLE[index]
        if index == weight and index >= 0 and index < len(_XLOGX_TABLE)
        else (weight * math.log(weight) if weight > 0 else 0.0)
    )
