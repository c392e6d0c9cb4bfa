"""Dates and durations, as numbers of seconds."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

from tinygrad_ml.estimators._text import is_na_text
from tinygrad_ml.stats._checks import is_missing

DATES, DURATIONS = "dates", "durations"
_DTYPES = {DATES: "datetime64[us]", DURATIONS: "timedelta64[us]"}


def get_time_kind(cell: Any) -> str | None:
    """Return DATES, DURATIONS (a time of day counts from midnight), or None for anything else."""
    if isinstance(cell, date | np.datetime64):
        return DATES
    return DURATIONS if isinstance(cell, timedelta | np.timedelta64 | time) else None


def convert_to_seconds(cells: np.ndarray, kind: str) -> np.ndarray:
    """Return seconds, since 1970 for dates, with NaN for a missing cell."""
    if cells.dtype.kind != np.dtype(_DTYPES[kind]).kind:
        cells_and_flags = zip(cells, ~is_missing(cells), strict=True)
        cells = np.array(
            [
                _normalize_time(cell, kind) if is_present else None
                for cell, is_present in cells_and_flags
            ],
            _DTYPES[kind],
        )
    return (cells - np.zeros((), cells.dtype)) / np.timedelta64(1, "s")


def format_seconds(seconds: float, kind: str) -> str:
    """Return `seconds` as the text of a date or a duration, according to `kind`."""
    elapsed = timedelta(seconds=seconds)
    return str(datetime(1970, 1, 1) + elapsed if kind == DATES else elapsed)


def _normalize_time(cell: Any, kind: str) -> Any:
    """Return `cell` in naive UTC. NumPy would accept any number, and has no time zones."""
    if is_na_text(cell):
        return None
    if get_time_kind(cell) != kind:
        raise ValueError(f"it holds {cell!r}")
    if isinstance(cell, time):
        return datetime.combine(date.min, cell, tzinfo=None) - datetime.min
    return to_naive_utc(cell)


def to_naive_utc(cell: Any) -> Any:
    return cell.astimezone(UTC).replace(tzinfo=None) if getattr(cell, "tzinfo", None) else cell
