"""Input checks that the estimators share, on top of scikit-learn's own."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from tinygrad_ml.estimators._table import (
    as_table,
    get_series,
    has_categorical_dtype,
    suggest_conversion,
    validate_columns,
)
from tinygrad_ml.estimators._text import is_number
from tinygrad_ml.estimators._times import get_time_kind
from tinygrad_ml.stats._checks import is_missing
from tinygrad_ml.training.frames import is_frame


def rollback_on_error[Fit: Callable[..., Any]](fit: Fit) -> Fit:
    """Decorate `fit` so that an exception restores the estimator's attributes."""

    @wraps(fit)
    def fit_with_rollback(self: Any, *args: Any, **kwargs: Any) -> Any:
        saved_attributes = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            vars(self).clear()
            vars(self).update(saved_attributes)
            raise

    return cast(Fit, fit_with_rollback)


def read_training_data(estimator: Any, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return finite float64 rows and their class indices, and record the columns and classes."""
    X = read_numeric_table(estimator, X, reset=True)
    estimator.classes_, labels = encode_labels(X, y)
    validate_class_count(estimator)
    return X, labels


def validate_class_count(estimator: Any) -> None:
    if len(estimator.classes_) < 2:
        raise ValueError(
            f"y holds one class only, {estimator.classes_.tolist()[0]!r}, so there is nothing to "
            f"separate. {type(estimator).__name__} needs rows of at least two classes."
        )


def read_prediction_data(estimator: Any, X: Any) -> np.ndarray:
    """Return finite float64 rows, if they have the columns that `estimator` was fitted on."""
    check_is_fitted(estimator)
    return read_numeric_table(estimator, X, reset=False)


def read_numeric_table(estimator: Any, X: Any, reset: bool, dtype: Any = np.float64) -> np.ndarray:
    """Return `X` as finite floats, after recording (if `reset`) or checking its columns."""
    validate_columns(estimator, X, reset)
    # scikit-learn would cast dates in the unit of their dtype, and the categories "1.1" and "1.10".
    if is_frame(X):
        if any(map(_is_time_or_categorical, set(X.dtypes))):
            _reject_non_numeric_columns(estimator, X)
    elif isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        _reject_non_numeric_columns(estimator, as_table(X))
    try:
        array = validate_data(estimator, X, dtype=dtype, ensure_all_finite=False, reset=reset)
    except (TypeError, ValueError) as error:
        if "could not convert" in str(error) or "float() argument" in str(error):
            _reject_non_numeric_columns(estimator, as_table(X))
        raise
    if not np.isfinite(array).all():
        row, index = np.argwhere(~np.isfinite(array))[0].tolist()
        cell = "NaN" if np.isnan(array[row, index]) else "infinity"
        raise ValueError(_format_non_numeric(estimator, X, index, f"{cell} in row {row}"))
    return array


def _is_time_or_categorical(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind in "mM"
    return str(dtype).lower().startswith(("date", "time", "duration", "categor", "enum"))


def _reject_non_numeric_columns(estimator: Any, table: Any) -> None:
    """Raise for the first cell of `table` that is no number."""
    for index, series in enumerate(get_series(table)):
        cells = np.asarray(series)
        if cells.dtype.kind in "biuf":
            continue
        if cells.dtype.kind in "mM":
            content = f"{get_time_kind(cells[0])} (dtype {series.dtype})"
            raise TypeError(_format_non_numeric(estimator, table, index, content))
        is_categorical = has_categorical_dtype(series)
        for row, (cell, is_na) in enumerate(zip(cells.tolist(), is_missing(cells), strict=True)):
            if is_na:
                raise ValueError(_format_non_numeric(estimator, table, index, f"NaN in row {row}"))
            if isinstance(cell, str | bytes) and (is_categorical or not is_number(cell)):
                content = f"{'the category' if is_categorical else 'text such as'} {cell!r}"
                message = _format_non_numeric(estimator, table, index, content)
                raise ValueError(message + suggest_conversion(table, index))
            try:
                float(cell)
            except TypeError as error:
                content = f"other objects ({error})"
                raise TypeError(_format_non_numeric(estimator, table, index, content)) from None


def _format_non_numeric(estimator: Any, table: Any, index: int, content: str) -> str:
    label = list(table.columns)[index] if is_frame(table) else index
    return (
        f"{type(estimator).__name__} takes finite numbers only, but column {label!r} holds "
        f"{content}. Put scikit-learn's SimpleImputer and OneHotEncoder in front, or use "
        'DecisionTree or a network with preprocess="auto", which take categories, dates and '
        "missing cells."
    )


def validate_targets_present(y: Any) -> None:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        raise ValueError(
            f"y is the text {y!r}, but must hold each row's target. For a column of a data frame, "
            f"write fit(frame.drop(columns={y!r}), frame[{y!r}])."
        )
    # NumPy would turn a NaN in a list of text into the label "nan".
    missing = np.argwhere(is_missing(np.asarray(y, object if isinstance(y, list) else None)))
    if missing.size:
        raise ValueError(f"y is missing (NaN or None) in row {missing[0, 0]}. Drop such rows.")


def encode_labels(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes in `y`, and for each row of `X` the index of its class."""
    validate_targets_present(y)
    # scikit-learn would turn pandas' nullable integers and booleans into floats.
    y = column_or_1d(y.to_numpy() if hasattr(y, "to_numpy") else y, warn=True)
    has_text = False
    if y.dtype == object:
        is_text = {isinstance(label, str) for label in set(y)}
        if len(is_text) > 1:
            raise ValueError(
                "y mixes text with other labels. Convert them to one type: y.astype(str)."
            )
        y = y if True in is_text else np.array(y.tolist())
        has_text = True in is_text
    check_consistent_length(X, y)
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError("y holds infinity, which is not a class label.")
    if has_text:  # objects sort slowly, so only the distinct labels are sorted
        indices = {label: index for index, label in enumerate(sorted(set(y)))}
        classes = np.array(list(indices), object)
        labels = np.fromiter(map(indices.__getitem__, y), np.intp, len(y))
    else:
        classes = np.unique(y)
        labels = np.searchsorted(classes, y)
    # This check takes as long as a small fit, and passes any integers or text that repeat.
    if not (has_text or y.dtype.kind in "biuU") or 2 * len(classes) > len(y):
        check_classification_targets(y)
    return classes, labels
