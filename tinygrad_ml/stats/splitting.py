"""Folds and hold-out splits that keep duplicate rows, and the rows of a group, on one side.

`find_row_groups` returns None when every row is independent, so a caller can keep its plain split:

    group_ids = find_row_groups(x)
    if group_ids is not None:
        train_indices, validation_indices = split_holdout(labels, group_ids, 0.1, random_state)
"""

from typing import Any

import numpy as np

from tinygrad_ml.stats._checks import is_missing
from tinygrad_ml.stats._duplicates import factorize, find_duplicates
from tinygrad_ml.stats._seeds import make_generator


def find_row_groups(x: Any, groups: Any = None) -> np.ndarray | None:
    """Find the sets of rows that a split must not separate.

    Copies of a row form a group. Equal rows that chance explains, as in a table of a few binary
    columns, do not: `_duplicates` has the rule. Groups that share a copy are merged.

    Args:
        x: Array, list of rows, pandas or Polars frame, sparse matrix, or sequence of documents.
        groups: Optional group label for each row, shape (row_count,), matched by position.

    Returns:
        Group ids from 0 to group_count - 1, shape (row_count,), or None if `groups` is None and
        no row is a copy. That answer costs at most one pass over `x` if no two rows are equal.

    Raises:
        ValueError: If `groups` has the wrong shape or a missing value.
    """
    duplicate_ids = find_duplicates(x)
    if groups is None:
        return duplicate_ids
    labels = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    row_count = x.shape[0] if hasattr(x, "shape") else len(x)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"groups must have one label per row of x, shape ({row_count},), got {labels.shape}."
        )
    labels = labels.ravel()
    if (missing := is_missing(labels)).any():
        raise ValueError(f"groups is missing in row {missing.argmax()}. Give every row a group.")
    group_ids = factorize(labels)
    return _merge_partitions(group_ids, group_ids if duplicate_ids is None else duplicate_ids)


def assign_folds(
    labels: np.ndarray | None, group_ids: np.ndarray, fold_count: int, random_state: Any
) -> np.ndarray:
    """Assign each group to a random fold, balancing classes and group sizes.

    Args:
        labels: Class of each row, shape (row_count,), or None for no stratification.
        group_ids: Result of `find_row_groups`, or `np.arange(row_count)` for independent rows.
        fold_count: Number of folds. None of them is empty.
        random_state: None, an int, a Generator or a RandomState.

    Returns:
        The fold index of each row, shape (row_count,).

    Raises:
        ValueError: If there are fewer groups than folds.
    """
    generator = make_generator(random_state)
    group_sizes = _count_group_sizes(group_ids, fold_count)
    group_folds = np.empty(len(group_sizes), np.intp)
    remainders = []
    for stratum in _shuffle_strata(labels, group_ids, generator):
        # Each run of `fold_count` groups of similar size gives one group to every fold.
        order = np.argsort(-group_sizes[stratum], kind="stable")
        stratum = stratum[order]
        run_count = len(stratum) // fold_count
        runs = np.tile(np.arange(fold_count), (run_count, 1))
        group_folds[stratum[: runs.size]] = generator.permuted(runs, axis=1).ravel()
        remainders.append(stratum[runs.size :])
    remainder = np.concatenate(remainders)
    group_folds[remainder] = np.resize(generator.permutation(fold_count), len(remainder))
    return group_folds[group_ids]


def make_splits(fold_indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and test row indices of each fold, in the form of scikit-learn's `cv`."""
    return [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in range(fold_indices.max() + 1)
    ]


def split_holdout(
    labels: np.ndarray | None, group_ids: np.ndarray, fraction: float, random_state: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out whole groups that amount to about `fraction` of each class.

    Args:
        labels: Class of each row, shape (row_count,), or None for no stratification.
        group_ids: Result of `find_row_groups`.
        fraction: Target fraction of held-out rows, in (0, 1).
        random_state: None, an int, a Generator or a RandomState.

    Returns:
        Training and validation row indices, each shuffled. Neither is empty.

    Raises:
        ValueError: If there are fewer than two groups.
    """
    generator = make_generator(random_state)
    group_sizes = _count_group_sizes(group_ids, 2)
    is_held_out = np.zeros(len(group_sizes), bool)
    strata = _shuffle_strata(labels, group_ids, generator)
    for stratum in strata:
        target_size = fraction * group_sizes[stratum].sum()
        # Oversized groups go last, and the last group always stays in the training set.
        order = np.argsort(group_sizes[stratum] > target_size, kind="stable")
        stratum = stratum[order[:-1]]
        midpoints = np.cumsum(group_sizes[stratum]) - group_sizes[stratum] / 2
        is_held_out[stratum[midpoints <= target_size]] = True
    if not is_held_out.any():
        largest_stratum = max(strata, key=len)
        is_held_out[largest_stratum[group_sizes[largest_stratum].argmin()]] = True
    row_indices = generator.permutation(len(group_ids))
    is_validation = is_held_out[group_ids[row_indices]]
    return row_indices[~is_validation], row_indices[is_validation]


def _merge_partitions(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return the connected components of rows linked by either id, numbered by first row."""
    row_count = len(first_ids)
    roots = np.arange(row_count)
    while True:
        previous_roots = roots.copy()
        for ids in (first_ids, second_ids):
            min_roots = np.full(row_count, row_count)
            np.minimum.at(min_roots, ids, roots)
            np.minimum.at(roots, roots.copy(), min_roots[ids])
            roots = roots[roots]
        if np.array_equal(roots, previous_roots):
            return np.unique(roots, return_inverse=True)[1]


def _count_group_sizes(group_ids: np.ndarray, min_group_count: int) -> np.ndarray:
    group_sizes = np.bincount(group_ids)
    if len(group_sizes) < min_group_count:
        raise ValueError(
            f"A split into {min_group_count} parts needs at least {min_group_count} independent "
            f"groups of rows, got {len(group_sizes)}. Duplicate rows count as one group, and so "
            "do groups that share a duplicate row."
        )
    return group_sizes


def _shuffle_strata(
    labels: np.ndarray | None, group_ids: np.ndarray, generator: np.random.Generator
) -> list[np.ndarray]:
    """Return shuffled group ids for each class. A group joins the class that it holds most of."""
    shuffled_ids = generator.permutation(group_ids.max() + 1)
    if labels is None:
        return [shuffled_ids]
    classes = factorize(np.asarray(labels))
    class_sizes = np.bincount(classes)
    pairs, counts = np.unique(group_ids * len(class_sizes) + classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, len(class_sizes))
    order = np.lexsort((-counts / class_sizes[pair_classes], pair_groups))
    group_classes = pair_classes[order][np.unique(pair_groups, return_index=True)[1]]
    ordered_ids = shuffled_ids[np.argsort(group_classes[shuffled_ids], kind="stable")]
    return np.split(ordered_ids, np.flatnonzero(np.diff(group_classes[ordered_ids])) + 1)
