"""Validation of scalar arguments, and detection of missing values."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np


def validate_integer(name: str, value: Any, *, minimum: int, hint: str = "") -> int:
    """Return `value` as an int. Raise unless it is an integer of at least `minimum`."""
    if np.ndim(value) != 0:
        raise TypeError(f"{name} must be one number, but has shape {np.shape(value)}.{hint}")
    scalar = np.asarray(value).item()
    if isinstance(scalar, bool) or not isinstance(scalar, int | float):
        raise TypeError(f"{name} must be an integer, but is {value!r}.{hint}")
    if not float(scalar).is_integer():
        raise ValueError(f"{name} must be an integer, but is {scalar}.{hint}")
    if scalar < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {scalar}.")
    return int(scalar)


def validate_error_count(errors: Any, n: Any, suffix: str = "") -> tuple[int, int]:
    """Return the error count and the row count as ints. `suffix` ends their names in messages."""
    hint = " Pass the count of misclassified rows, not a rate: (predicted != y).sum()."
    errors = validate_integer(f"errors{suffix}", errors, minimum=0, hint=hint)
    n = validate_integer(f"n{suffix}, the number of test rows,", n, minimum=1)
    if errors > n:
        raise ValueError(
            f"errors{suffix}={errors} exceeds n{suffix}={n}: there cannot be more errors than "
            "rows. Pass the error count first and the row count second."
        )
    return errors, n


def validate_fraction(name: str, value: Any) -> None:
    """Raise unless `value` is in the open interval (0, 1)."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must lie between 0 and 1, but is {value!r}. Write 5% as 0.05, 95% as 0.95."
        )


def validate_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Raise unless `value` is in `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def is_missing(cells: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that hold None, NaN, or pandas' NA or NaT."""
    if cells.dtype != object:
        return cells != cells
    # Comparing a NaN sets the floating-point invalid flag, which a ufunc would report.
    return np.fromiter(map(_is_missing_object, cells.flat), bool, cells.size).reshape(cells.shape)


def _is_missing_object(cell: Any) -> bool:
    # pandas' NA compares as NA, which has no truth value.
    equals_itself = cell == cell
    return cell is None or not (equals_itself is True or equals_itself is np.True_)
