"""Pairing of the rows of several arguments."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tinygrad_ml.stats._checks import is_missing


def align_by_index(**arguments: Any) -> list[Any]:
    """Return the arguments, with pandas objects in the index order of the first one.

    Raise if the indices differ and reordering is impossible, or might not be what was meant.
    """
    indexed = {name: data for name, data in arguments.items() if hasattr(data, "iloc")}
    if len(indexed) < 2:
        return list(arguments.values())
    (first_name, first), *others = indexed.items()
    positional_names = [
        name for name, data in arguments.items() if name not in indexed and data is not None
    ]
    for name, data in others:
        if len(data) != len(first) or data.index.equals(first.index):
            continue  # the caller reports different lengths
        if not (first.index.is_unique and data.index.is_unique):
            reason = "labels repeat"
        elif ((row_indices := data.index.get_indexer(first.index)) < 0).any():
            reason = "they hold different labels"
        elif np.array_equal(row_indices, np.arange(len(data))):
            continue  # equal labels of different dtypes
        elif positional_names:
            reason = f"{positional_names[0]} has no index, so it could follow either order"
        elif any(index.tolist() == list(range(len(index))) for index in (first.index, data.index)):
            # `pd.Series(model.predict(x))` has this index whatever the order of `x`.
            reason = "one is the default index 0, 1, 2, ..., which may not identify the rows"
        else:
            arguments[name] = data.iloc[row_indices]
            continue
        raise ValueError(
            f"Cannot align {name} with {first_name}: their indices differ, and {reason}. Pass "
            f"{name}.loc[{first_name}.index] to pair rows by label, or {name}.to_numpy() to pair "
            "them by position."
        )
    return list(arguments.values())


def validate_paired_rows(**arguments: ArrayLike) -> list[np.ndarray]:
    """Return aligned arrays with one entry per test row. Shape (n, 1) becomes (n,)."""
    arrays = []
    for name, data in zip(arguments, align_by_index(**arguments), strict=True):
        array = np.asarray(data)
        if array.ndim == 0 or len(array) == 0:
            raise ValueError(f"{name} must hold one entry per test row, but is {data!r}.")
        if array.shape[1:] == (1,):
            array = array[:, 0]
        missing = np.argwhere(is_missing(array))
        if len(missing):
            raise ValueError(f"{name} is missing in row {missing[0, 0]}. Drop or fill such rows.")
        if array.dtype == object:
            cell_types = set(map(type, array.flat))
            if cell_types <= {str, np.str_} or cell_types <= {bool, int, float}:
                array = np.array(array.tolist())  # native dtypes sort and compare faster
        arrays.append(array)
    if len({len(array) for array in arrays}) > 1:
        lengths = (f"{name} has {len(a)}" for name, a in zip(arguments, arrays, strict=True))
        raise ValueError(
            f"All arguments must describe the same test rows, but {', '.join(lengths)}."
        )
    return arrays


def align_columns(y: Any, predicted: Any) -> Any:
    """Return `predicted` in the column order of `y`, if both are frames with the same columns."""
    expected, actual = (list(getattr(frame, "columns", ())) for frame in (y, predicted))
    return predicted[expected] if expected != actual and set(expected) == set(actual) else predicted
