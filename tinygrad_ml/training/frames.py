"""Access to the columns of a pandas or Polars data frame, without importing either library."""

from collections.abc import Sequence
from typing import Any

type ColumnNames = tuple[str, ...]

_MAX_LISTED_NAME_COUNT = 12


def is_frame(data: Any) -> bool:
    """Return whether `data` is a data frame."""
    return hasattr(type(data), "columns") and hasattr(data, "shape")


def get_columns(frame: Any) -> list[Any]:
    """Return the series of `frame` in order, including those with duplicate names."""
    if hasattr(type(frame), "items"):
        return [series for _, series in frame.items()]
    return [frame[name] for name in frame.columns]


def get_column_names(data: Any) -> ColumnNames | None:
    """Return the column names as text, as a CSV file stores them, or None if `data` is no frame."""
    return tuple(map(str, list(data.columns))) if is_frame(data) else None


def validate_column_names(data: Any, expected: ColumnNames | None, argument: str) -> None:
    """Raise ValueError if `data` is a frame whose column names contradict `expected`.

    A frame with the default names 0, 1, 2, ... is read by position, like an array, unless the
    other side has one of those names at another index.
    """
    actual = None if expected is None else get_column_names(data)
    if actual is None or expected is None or actual == expected:
        return
    default_count = _has_default_names(actual) + _has_default_names(expected)
    if default_count == 2 or (default_count == 1 and set(actual).isdisjoint(expected)):
        return
    unexpected = sorted(set(actual).difference(expected))
    missing = sorted(set(expected).difference(actual))
    problems = [
        f"{problem} {_format_names(names)}"
        for problem, names in (("has the unexpected columns", unexpected), ("lacks", missing))
        if names
    ]
    selection = "training_frame.columns"
    if not missing and len(expected) <= _MAX_LISTED_NAME_COUNT:
        labels = dict(zip(actual, data.columns, strict=True))
        selection = repr([labels[name] for name in expected])
    raise ValueError(
        f"The feature names should match those that were passed during fit, but {argument} "
        f"{' and '.join(problems) or 'has its columns in another order'}. Expected "
        f"{_format_names(expected)}. Pass frame[{selection}], or frame.to_numpy() to match the "
        "columns by position."
    )


def _has_default_names(names: ColumnNames) -> bool:
    return all(name == str(index) for index, name in enumerate(names))


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    listed = repr(list(names[:_MAX_LISTED_NAME_COUNT]))
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
