"""Converts user data to validated arrays. Numeric NumPy arrays are not copied."""

import hashlib
import math
from collections.abc import Iterator
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from tinygrad_ml.engine.value import Value
from tinygrad_ml.training.frames import get_columns, is_frame

_ELEMENTS_PER_BLOCK = 1 << 18  # bounds the temporary memory of a scan


def as_row_array(data: Any, name: str) -> np.ndarray:
    """Return `data` as an array with at least one row."""
    if isinstance(data, Value):
        array = data.numpy()
    elif isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        array = np.where(data.mask, np.nan, data.data)
    elif hasattr(data, "toarray"):
        raise TypeError(
            f"{name} is a sparse matrix, and networks take dense arrays: use .toarray()"
        )
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ValueError(
                f"the rows of {name} differ in length: pad them to equal length"
            ) from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array, list or data frame of rows, got {data!r:.60}")
    if len(array) == 0:
        raise ValueError(f"{name} is empty: it has shape {array.shape}, and so no rows")
    return array


def as_numeric_array(data: Any, name: str) -> np.ndarray:
    """Return `data` as an array of finite numbers with at least one row."""
    columns = data.columns if is_frame(data) else None
    if columns is not None and len(set(getattr(data, "dtypes", ()))) > 1:
        # For mixed dtypes pandas makes a Python object of each element, and Polars casts dates.
        pairs = zip(columns, get_columns(data), strict=True)
        arrays = [
            as_numeric_array(series, f"column {label!r} of {name}") for label, series in pairs
        ]
        return np.stack(arrays, axis=1)
    array = as_row_array(data, name)
    if array.dtype.kind not in "biuf":
        array = _convert_objects(array, name, columns)
    if array.dtype.kind == "f":
        _validate_finite(array, name, columns)
    return array


def _convert_objects(array: np.ndarray, name: str, columns: Any) -> np.ndarray:
    for flat_index, element in enumerate(array.flat):
        if not isinstance(element, Real | np.bool_ | Decimal) or isinstance(
            element, np.timedelta64
        ):
            displayed = str(element) if isinstance(element, str) else element
            raise TypeError(
                f"{name} must hold numbers, but has {displayed!r:.60} in "
                f"{_format_location(flat_index, array.shape, columns)}. Impute missing values and "
                "encode text as numbers (for labels: np.unique(y, return_inverse=True)), or use "
                "tinygrad_ml.estimators.MLPClassifier, which does both."
            )
    converted = np.array(array.tolist())
    return converted.astype(float) if converted.dtype == object else converted


def _validate_finite(array: np.ndarray, name: str, columns: Any) -> None:
    offset = 0
    for block in _iterate_blocks(array):
        finite = np.isfinite(block)
        if not finite.all():
            flat_index = offset + int(finite.argmin())
            element = array.flat[flat_index]
            raise ValueError(
                f"{name} has {'NaN' if math.isnan(element) else element} in "
                f"{_format_location(flat_index, array.shape, columns)}, which would propagate to "
                "every result. Impute or drop non-finite values first."
            )
        offset += block.size


def _format_location(flat_index: int, shape: tuple[int, ...], columns: Any) -> str:
    row, *inner_index = map(int, np.unravel_index(flat_index, shape))
    if not inner_index:
        return f"row {row}"
    if len(inner_index) > 1:
        return f"row {row}, position {tuple(inner_index)}"
    label = inner_index[0] if columns is None else columns[inner_index[0]]
    return f"row {row}, column {inner_index[0]}" + (
        "" if label == inner_index[0] else f" ({label!r})"
    )


def _iterate_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    row_count = 1 + _ELEMENTS_PER_BLOCK * len(array) // max(array.size, 1)
    return (array[start : start + row_count] for start in range(0, len(array), row_count))


def validate_same_length(arrays: dict[str, np.ndarray]) -> None:
    """Raise ValueError unless `arrays`, keyed by argument name, have equal row counts."""
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        message = f"rows are paired by position, but the row counts differ: {lengths:.300}"
        if any(name.endswith("[1]") for name in arrays):
            message += ". A tuple of arrays is several arguments: join rows with np.stack."
        raise ValueError(message)


def compute_fingerprint(*arrays: np.ndarray) -> str:
    """Return a digest of the arrays' shapes and values, independent of dtype and layout."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        for block in _iterate_blocks(array):
            digest.update(np.ascontiguousarray(block, "<f8").data)
    return digest.hexdigest()
