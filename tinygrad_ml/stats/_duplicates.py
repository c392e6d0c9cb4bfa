"""Detection of duplicate rows: equal rows that are copies of one observation.

Equal rows are not always copies. A table of five binary columns has 32 possible rows, so
independent draws repeat, and future rows repeat them too. Keeping those together would score a
model only on rows that it has never seen, which is not its job. The rule, for a whole table:

1. With fewer than `MIN_DISTINCT_ROW_COUNT` distinct rows, equal rows are independent draws.
2. Otherwise, if `x` is a sequence of documents or has a continuous column (measurements, amounts,
   timestamps, free text), they are copies.
3. Otherwise a permutation test decides. Shuffling each column on its own destroys copies and
   preserves chance repeats. If at least `MIN_CHANCE_FRACTION` of the repeats survive, equal rows
   are independent draws. A one-hot block is shuffled as one column.

Rows are compared by a 64-bit hash. A collision only keeps two unrelated rows in one fold.
"""

import pickle
from collections.abc import Hashable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from tinygrad_ml.stats._checks import is_missing
from tinygrad_ml.stats.joined_matrix import JoinedMatrix

MIN_DISTINCT_ROW_COUNT = 10
MIN_CHANCE_FRACTION = 0.6
MAX_DISCRETE_VALUE_COUNT = 20
MAX_CATEGORY_LENGTH = 20  # mean number of characters
_CHUNK_CELL_COUNT = 2**15


def find_duplicates(x: Any) -> np.ndarray | None:
    """Return one id per row of `x`, shared by copies, or None if no row is a copy."""
    matrix, is_documents = _convert_to_matrix(x)
    row_count = matrix.shape[0]
    if _has_unique_column(matrix):
        return None
    row_hashes = _hash_rows(matrix)
    repeat_count = _count_repeats(row_hashes)
    if repeat_count == 0 or row_count - repeat_count < MIN_DISTINCT_ROW_COUNT:
        return None
    if not is_documents and _repeats_by_chance(matrix, repeat_count):
        return None
    # Numbered by first occurrence, so that the ids do not depend on the container or the dtype.
    _, first_indices, inverse = np.unique(row_hashes, return_index=True, return_inverse=True)
    return np.unique(first_indices[inverse], return_inverse=True)[1]


def factorize(values: np.ndarray) -> np.ndarray:
    """Return an integer code for each entry of a vector. Missing values share one code."""
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    codes: dict[Hashable, int] = {}
    try:
        indices = np.array([codes.setdefault(value, len(codes)) for value in values], np.intp)
    except TypeError:  # unhashable cells, such as lists or dicts
        keys = (pickle.dumps(value) for value in values)
        return np.array([codes.setdefault(key, len(codes)) for key in keys], np.intp)
    missing = is_missing(np.fromiter(codes, object, len(codes)))
    merged_codes = np.where(missing, -1, np.arange(len(codes)))
    return np.unique(merged_codes, return_inverse=True)[1][indices]


def _convert_to_matrix(x: Any) -> tuple[Any, bool]:
    """Return `x` as a numeric dense or CSR matrix, and whether it is a sequence of documents."""
    if isinstance(x, JoinedMatrix):
        return x, False
    if hasattr(x, "tocsr"):
        matrix = x.tocsr(copy=True)
        matrix.sum_duplicates()
        return matrix, False
    if hasattr(x, "iter_columns"):  # Polars
        columns = [np.asarray(column) for column in x.iter_columns()]
    elif hasattr(x, "iloc") and x.ndim == 2:  # pandas
        columns = [np.asarray(column) for _, column in x.items()]
    else:
        is_sequence = isinstance(x, list | tuple)
        try:
            array = np.asarray(x, dtype=object if is_sequence else None)
        except ValueError:  # arrays of different shapes
            array = np.fromiter(x, object)
        if array.ndim == 0:
            raise TypeError(f"x must have one entry per row, got {type(x).__name__}.")
        matrix = array.reshape(len(array), np.prod(array.shape[1:], dtype=int))
        if array.dtype.kind in "biuf":
            return matrix, False
        if array.ndim == 1:
            return _encode_column(array)[:, None], not _is_numeric(array)
        columns = list(matrix.T)
    matrix = np.empty((len(x), len(columns)), order="F")
    for index, column in enumerate(columns):
        matrix[:, index] = _encode_column(column)
    return matrix, False


def _is_numeric(column: np.ndarray) -> bool:
    if column.dtype != object:
        return column.dtype.kind in "biuf"
    return all(cls is type(None) or issubclass(cls, Real) for cls in set(map(type, column)))


def _encode_column(column: np.ndarray) -> np.ndarray:
    if column.ndim > 1:  # a Polars struct or array column
        return _hash_rows(_convert_to_matrix(column)[0]) >> np.uint64(11)
    if _is_numeric(column):
        return column.astype(float)
    mean_length = np.mean([len(str(cell)) for cell in column[:100]] or 0)
    is_categorical = column.dtype.kind not in "mM" and mean_length <= MAX_CATEGORY_LENGTH
    # `_is_continuous` recognises timestamps and free text by their non-integer codes.
    return factorize(column) + (0 if is_categorical else 0.5)


def _has_unique_column(matrix: Any) -> bool:
    """Return whether the first, middle or last column alone proves that all rows differ."""
    if not isinstance(matrix, np.ndarray | JoinedMatrix) or matrix.size == 0:
        return False
    columns = (np.sort(matrix[:, index]) for index in (0, matrix.shape[1] // 2, -1))
    return any((column[1:] > column[:-1]).all() for column in columns)


def _count_repeats(hashes: np.ndarray) -> int:
    ordered = np.sort(hashes)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _hash_cells(values: np.ndarray, multipliers: Any) -> np.ndarray:
    """Hash each value with its column's multiplier. Both zeros hash to 0, and all NaNs alike."""
    canonical = np.add(values, 0.0, dtype=np.float64)
    canonical[np.isnan(canonical)] = np.nan
    bits = canonical.view(np.uint64)
    bits ^= bits >> np.uint64(32)
    bits *= multipliers
    bits ^= bits >> np.uint64(29)
    return bits


def _make_multipliers(column_count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(column_count) | np.uint64(1)


def _hash_rows(matrix: Any) -> np.ndarray:
    row_count, column_count = matrix.shape
    multipliers = _make_multipliers(column_count)
    hashes = np.zeros(row_count, np.uint64)
    if isinstance(matrix, np.ndarray | JoinedMatrix):
        step = max(1, _CHUNK_CELL_COUNT // max(1, column_count))
        for start in range(0, row_count, step):
            chunk = slice(start, start + step)
            hashes[chunk] = _hash_cells(matrix[chunk], multipliers).sum(axis=1)
    else:
        row_indices = np.repeat(np.arange(row_count), np.diff(matrix.indptr))
        np.add.at(hashes, row_indices, _hash_cells(matrix.data, multipliers[matrix.indices]))
    return hashes


def _iterate_columns(matrix: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices and values of the cells that differ from each column's baseline.

    The baseline is 0, or the minimum in a dense column without zeros (a scaled one-hot column).
    """
    if isinstance(matrix, np.ndarray | JoinedMatrix):
        for column in (matrix[:, index] for index in range(matrix.shape[1])):
            baseline = 0 if (column == 0).any() else np.fmin.reduce(column)
            row_indices = np.flatnonzero(column != baseline)
            yield row_indices, column[row_indices]
    else:
        matrix = matrix.tocsc()
        matrix.eliminate_zeros()
        for start, stop in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True):
            yield matrix.indices[start:stop], matrix.data[start:stop]


def _is_continuous(values: np.ndarray) -> bool:
    """Return whether there are many distinct values that are not a dense range of integers."""
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    if len(distinct) <= MAX_DISCRETE_VALUE_COUNT:
        return False
    return bool((distinct % 1).any() or np.median(np.diff(distinct)) > 1)


def _repeats_by_chance(matrix: Any, repeat_count: int) -> bool:
    """Return whether independent discrete columns would explain `repeat_count` repeated rows."""
    row_count, column_count = matrix.shape
    generator = np.random.default_rng(0)
    min_repeat_count = MIN_CHANCE_FRACTION * repeat_count
    shuffled_hashes = np.zeros(row_count, np.uint64)
    # Adjacent columns that are never set in the same row form a block, with one permutation.
    is_set_in_block = np.ones(row_count, bool)
    permutation = np.arange(row_count)
    columns = zip(_iterate_columns(matrix), _make_multipliers(column_count), strict=True)
    for (row_indices, values), multiplier in columns:
        if _is_continuous(values):
            return False
        if is_set_in_block[row_indices].any():
            if _count_repeats(shuffled_hashes) < min_repeat_count:
                return False  # further columns can only lower the count
            is_set_in_block[:] = False
            permutation = generator.permutation(row_count)
        is_set_in_block[row_indices] = True
        shuffled_hashes[permutation[row_indices]] += _hash_cells(values, multiplier)
    return _count_repeats(shuffled_hashes) >= min_repeat_count
