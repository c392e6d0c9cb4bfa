"""Turn a table of numbers, dates, categories and missing cells into one array of floats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from tinygrad_ml.estimators._categories import (
    count_values,
    find_distinct_values,
    get_cells,
    make_categories,
    match_categories,
    merge_spellings,
)
from tinygrad_ml.estimators._conversions import format_conversion
from tinygrad_ml.estimators._text import (
    find_quantities,
    has_zero_padding,
    is_na_text,
    is_number,
    to_text,
)
from tinygrad_ml.estimators._times import convert_to_seconds, get_time_kind
from tinygrad_ml.pickling import StablePickle
from tinygrad_ml.stats._checks import is_missing
from tinygrad_ml.training.frames import (
    get_column_names,
    get_columns,
    is_frame,
    validate_column_names,
)

# Fewer rows than this can all hold new categories by chance.
_MIN_UNSEEN_ROW_COUNT = 20


@dataclass
class Column(StablePickle):
    """A column's name, and its categories in order of their codes (None if it is numeric)."""

    name: str
    categories: list[Any] | None
    times: str | None = None  # whether its numbers are the seconds of dates, or of durations
    has_repeated_categories: bool = False  # False for identifiers, where new values are normal
    is_inferred_from_text: bool = False

    def encode(self, series: Any) -> np.ndarray:
        """Return numbers or category codes, with NaN for a missing cell or an unseen category."""
        if self.categories is not None:
            return self._encode_categories(series, self.categories)
        cells = np.asarray(series)
        try:
            numbers = convert_to_seconds(cells, self.times) if self.times else _as_numbers(cells)
        except (TypeError, ValueError) as error:
            raise _ColumnTypeError(
                f"Column {self.name!r} held {self.times or 'numbers'} at fit time, but now does "
                f"not ({error}). Convert it likewise, with NaN for missing cells."
            ) from None
        if np.isinf(numbers).any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in row {np.isinf(numbers).argmax()}. "
                "Write NaN for a missing cell."
            )
        return numbers

    def _encode_categories(self, series: Any, categories: list[Any]) -> np.ndarray:
        cells = get_cells(series)
        if categories and type(categories[0]) is int and str(series.dtype).endswith("64[ns]"):
            cells = np.asarray(series).tolist()  # release 0.1.0 pickled these as nanoseconds
        codes = match_categories(find_distinct_values(cells), categories, self.name)
        if self.has_repeated_categories and all(map(is_na_text, codes)):
            counts = count_values(cells)
            unseen = [value for value in counts if not is_na_text(value)]
            if (row_count := sum(counts[value] for value in unseen)) >= _MIN_UNSEEN_ROW_COUNT:
                raise ValueError(
                    f"Column {self.name!r} has none of its training categories, such as "
                    f"{categories[:5]}, in any of {row_count} rows: it holds {unseen[:5]}. Spell "
                    "them as at fit time. To predict without the column, set its cells to None."
                )
        return np.fromiter(map(codes.get, cells, repeat(np.nan)), float, len(cells))


class _ColumnTypeError(ValueError):
    """A column of numbers or dates holds something else."""


def as_table(X: Any) -> Any:
    """Return a data frame as it is, and anything else as a 2-D array, converting no cell."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "biuf"
    if (is_matrix or is_frame(X)) and 0 not in X.shape:
        return X
    if hasattr(type(X), "collect"):
        raise ValueError(f"X is a {type(X).__name__}, which has no rows yet. Pass X.collect().")
    first_row = X[0] if isinstance(X, list | tuple) and X else X
    if type(first_row) is dict or (isinstance(X, np.ndarray) and X.dtype.names):
        raise ValueError("X holds dicts or records, not rows of cells. Pass pandas.DataFrame(X).")
    dtype = object if isinstance(X, list | tuple) else None
    return check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")


def validate_columns(estimator: Any, X: Any, reset: bool) -> None:
    """Record the column names of `X` on `estimator` if `reset`, else compare them with those.

    scikit-learn's `feature_names_in_` covers string names only.
    """
    if reset:
        estimator._column_names = get_column_names(X)
    else:
        validate_column_names(X, getattr(estimator, "_column_names", None), "X")


def read_table(estimator: Any, X: Any, reset: bool) -> Any:
    """Return `as_table(X)`, after recording (if `reset`) or checking its columns."""
    table = as_table(X)
    validate_columns(estimator, table, reset)
    return validate_data(estimator, table, skip_check_array=True, reset=reset)


def describe_columns(estimator: Any, table: Any) -> list[Column]:
    """Decide which columns hold categories, beside the estimator's `categorical_features`."""
    default_names = (f"x{index}" for index in range(table.shape[1]))
    names = list(getattr(estimator, "feature_names_in_", default_names))
    declared = _find_categorical_indices(estimator.categorical_features, names)
    if _is_numeric_matrix(table) and not declared:
        return [Column(name, None) for name in names]
    columns = []
    for index, (name, series) in enumerate(zip(names, get_series(table), strict=True)):
        cells = np.asarray(series)
        dtype = str(series.dtype).lower()
        if cells.ndim > 1 or dtype.startswith(("complex", "period")):
            raise ValueError(f"Column {name!r} has dtype {dtype}. Convert it to numbers or dates.")
        if index in declared or has_categorical_dtype(series) or dtype.startswith("bool"):
            columns.append(_make_categorical(name, count_values(get_cells(series)), len(cells)))
        elif cells.dtype.kind in "mM":
            columns.append(Column(name, None, get_time_kind(cells[0])))
        elif cells.dtype.kind in "iuf":
            columns.append(Column(name, None))
        else:
            columns.append(_infer_column(name, series, table, index))
    return columns


def add_categories(table: Any, columns: list[Column], max_count: int) -> list[Column]:
    """Return `columns` with the new categories in `table` appended, up to `max_count` in all."""
    extended = []
    for index, (column, series) in enumerate(zip(columns, get_series(table), strict=True)):
        if column.categories is not None and len(column.categories) < max_count:
            counts = count_values(get_cells(series))
            codes = match_categories(counts, column.categories, column.name)
            if new := make_categories(value for value in counts if value not in codes):
                categories = column.categories + new
                if column.is_inferred_from_text:
                    _reject_quantities(column.name, _get_texts(categories), math.inf, table, index)
                column = replace(column, categories=categories[:max_count])
        extended.append(column)
    return extended


def encode(table: Any, columns: list[Column]) -> np.ndarray:
    """Return the table as floats, transposed: one row for each column."""
    are_numeric = all(column.categories is None and not column.times for column in columns)
    if are_numeric and _is_numeric_matrix(table) and not np.isinf(table).any():
        return np.array(table.T, float, order="C")
    encoded = np.empty((len(columns), table.shape[0]))
    for index, (column, series) in enumerate(zip(columns, get_series(table), strict=True)):
        try:
            encoded[index] = column.encode(series)
        except _ColumnTypeError as error:
            raise ValueError(f"{error}{suggest_conversion(table, index)}") from None
    return encoded


def _is_numeric_matrix(table: Any) -> bool:
    """Return whether one dtype check covers all columns, which saves a Python step for each."""
    return type(table) is np.ndarray and np.can_cast(table.dtype, float) and table.dtype != bool


def get_series(table: Any) -> list[Any]:
    """Return the columns of a frame or of a 2-D array."""
    return get_columns(table) if is_frame(table) else list(table.T)


def has_categorical_dtype(series: Any) -> bool:
    return type(series.dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")


def suggest_conversion(table: Any, index: int) -> str:
    """Return a sentence with the code that converts a column, or "" unless it is numeric text."""
    values = count_values(get_cells(get_series(table)[index]))
    texts = _get_texts(values)
    has_text = any(isinstance(value, str) for value in values)
    if not has_text or 2 * sum(any(map(str.isdecimal, text)) for text in texts) <= len(texts):
        return ""
    return f" If it holds numbers or dates, write:\n{format_conversion(table, index, texts)}"


def _make_categorical(name: str, counts: dict[Any, int], row_count: int) -> Column:
    present_count = sum(counts.values())
    is_constant = len(counts) + (present_count < row_count) < 2
    # The share of rows with a unique value estimates how often a new row has an unseen one.
    unique_count = sum(count == 1 for count in counts.values())
    is_repeated = not is_constant and 2 * unique_count < present_count
    return Column(name, make_categories(counts), has_repeated_categories=is_repeated)


def _infer_column(name: str, series: Any, table: Any, index: int) -> Column:
    """Return the description of a column of text or other objects."""
    counts = count_values(get_cells(series))
    values = [value for value in counts if not is_na_text(value)]
    time_kinds = set(map(get_time_kind, {type(value): value for value in values}.values()))
    if len(time_kinds) == 1 and None not in time_kinds:
        return Column(name, None, time_kinds.pop())
    has_text = any(isinstance(value, str | bytes | bool) for value in counts)
    has_text = has_text or str(series.dtype).lower().startswith("str")
    are_numbers = all(map(is_number, values))
    if are_numbers and not has_text:
        return Column(name, None)
    texts = _get_texts(values)
    if are_numbers and not has_zero_padding(texts):
        # Every cell of a NumPy text array is text, and one "?" makes a reader keep a column so.
        is_text_array = isinstance(table, np.ndarray) and table.dtype.kind in "SUT"
        if is_text_array or len(values) < len(counts) or any("." in text for text in texts):
            _reject_versions(name, texts, table, index)
            return Column(name, None)
    _reject_quantities(name, texts, sum(counts[value] for value in values), table, index)
    column = _make_categorical(name, merge_spellings(counts), len(series))
    return replace(column, is_inferred_from_text=True)


def _get_texts(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(to_text(value) for value in values if not is_na_text(value)))


def _reject_quantities(
    name: str, texts: list[str], row_count: float, table: Any, index: int
) -> None:
    if quantities := find_quantities(texts, row_count):
        example = repr(next((text for text in quantities if not is_number(text)), quantities[0]))
        if others := set(texts).difference(quantities):
            example += f", beside {min(others)!r}"
        problem = f"looks like numbers or dates but holds text, such as {example}"
        raise _make_text_error(name, problem, texts, table, index)


def _reject_versions(name: str, texts: list[str], table: Any, index: int) -> None:
    """Raise for "1.1" beside "1.10", which are two versions or one number."""
    shortened = {text[:-1] for text in texts if text.endswith("0") and "." in text[:-2]}
    if merged := {text for text in shortened.intersection(texts) if not text.endswith("0")}:
        problem = f"holds {min(merged)!r} and {min(merged) + '0'!r}, which are equal as numbers"
        raise _make_text_error(name, problem, texts, table, index)


def _make_text_error(
    name: str, problem: str, texts: list[str], table: Any, index: int
) -> ValueError:
    label = list(table.columns)[index] if is_frame(table) else index
    declaration = label if isinstance(label, str) else index
    return ValueError(
        f"Column {label if is_frame(table) else name!r} {problem}. "
        "Convert it, before fit and before predict:\n"
        f"{format_conversion(table, index, texts)}\n"
        f"If its values are categories, pass categorical_features=[{declaration!r}]."
    )


def _find_categorical_indices(categorical: Any, names: list[str]) -> set[int]:
    if categorical is None:
        return set()
    requested = np.atleast_1d(np.asarray(categorical, dtype=object)).tolist()
    if len(requested) == len(names) and all(
        isinstance(flag, bool | np.bool_) for flag in requested
    ):
        return set(np.flatnonzero(requested).tolist())
    for column in requested:
        if column not in names and column not in range(len(names)):
            raise ValueError(
                f"categorical_features holds {column!r}, which is neither a column's name nor an "
                f"index from 0 to {len(names) - 1}."
            )
    return {names.index(column) if column in names else column for column in requested}


def _as_numbers(cells: np.ndarray) -> np.ndarray:
    if cells.dtype.kind in "mM":
        if not is_missing(cells).all():
            raise TypeError(f"its dtype is {cells.dtype}")
        return np.full(len(cells), np.nan)
    if cells.dtype.kind in "OSUT":
        is_na = is_missing(cells) | np.fromiter(map(is_na_text, cells), dtype=bool)
        cells = np.where(is_na, np.nan, cells.astype(object))
    return cells.astype(float, copy=False)
