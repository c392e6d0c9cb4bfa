"""The rows that `fit` trains and validates on."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tinygrad_ml.training.data import as_numeric_array, compute_fingerprint, validate_same_length
from tinygrad_ml.training.frames import get_column_names, validate_column_names
from tinygrad_ml.training.shuffling import make_row_indices, split_validation_rows
from tinygrad_ml.training.structures import BatchFormat, convert_data, flatten_data, match_structure
lazy from tinygrad_ml.stats.joined_matrix import JoinedMatrix
lazy from tinygrad_ml.stats.splitting import find_row_groups


@dataclass
class Examples:
    """The rows at `row_indices` of the arrays of x, y and any weights. x and y are not copied."""

    arrays: tuple[np.ndarray, ...]
    row_indices: np.ndarray
    batch_format: BatchFormat

    @property
    def is_weighted(self) -> bool:
        return self.batch_format.is_weighted

    @property
    def inputs(self) -> tuple[np.ndarray, ...]:
        return self.arrays[: self.batch_format.input_count]

    def select_rows(self, row_indices: np.ndarray) -> Examples:
        """Return a subset whose weights are scaled to a mean of 1, so only their ratios matter."""
        if not self.is_weighted:
            return Examples(self.arrays, row_indices, self.batch_format)
        *arrays, weights = self.arrays
        if not weights[row_indices].any():
            raise ValueError("sample_weight is zero for all the rows to train or validate on")
        arrays.append(weights / weights[row_indices].mean())
        return Examples(tuple(arrays), row_indices, self.batch_format)

    def compute_fingerprint(self) -> str:
        return compute_fingerprint(*self.arrays) + self.batch_format.describe_nesting()


def validate_examples(x: Any, y: Any = None, weights: Any = None, prefix: str = "") -> Examples:
    """Return all rows as `Examples`. Errors put `prefix` before the argument names."""
    x_structure, inputs = convert_data(x, f"{prefix}x")
    y_structure, targets = (x_structure, inputs) if y is None else convert_data(y, f"{prefix}y")
    arrays = [*inputs.values(), *targets.values()]
    validate_same_length(inputs | targets)
    if weights is not None:
        arrays.append(validate_sample_weight(weights, len(arrays[0]), f"{prefix}sample_weight"))
    row_indices = make_row_indices(len(arrays[0]))
    batch_format = BatchFormat(x_structure, y_structure, weights is not None)
    return Examples(tuple(arrays), row_indices, batch_format).select_rows(row_indices)


def validate_sample_weight(weights: Any, row_count: int, name: str = "sample_weight") -> np.ndarray:
    """Return `weights` as a non-negative float64 vector of length `row_count`."""
    weights = as_numeric_array(weights, name)
    if weights.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} has shape {weights.shape}, but needs one for each of {row_count} rows"
        )
    if not weights.any():
        raise ValueError(f"{name} is zero for every row, but some weight must be above zero")
    weights = weights.reshape(-1).astype(np.float64)
    if weights.min() < 0:
        raise ValueError(
            f"{name} is {weights.min()} in row {weights.argmin()}, but cannot be negative: "
            "training would maximise that row's loss"
        )
    return weights


def parse_validation(validation: Any, training_x: Any, training_y: Any) -> Examples | float | None:
    """Return the `validation` argument of `fit` as examples, a fraction or None."""
    if validation is None:
        return None
    if isinstance(validation, Real) and 0 < float(validation) < 1:
        return float(validation)
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        x, y, *weights = validation
        x = _match_training_data(x, training_x, "x")
        if y is not None:
            y = _match_training_data(y, training_x if training_y is None else training_y, "y")
        return validate_examples(x, y, weights[0] if weights else None, "validation ")
    raise ValueError(
        f"validation must be a pair (x, y) or a fraction between 0 and 1, got {validation!r:.60}. "
        "Without targets, pass (x, None)."
    )


def _match_training_data(data: Any, training_data: Any, name: str) -> Any:
    """Return `data` in the order of `training_data`, or raise if its nesting or columns differ."""
    structure, training_leaves = flatten_data(training_data, name)
    data = match_structure(data, structure, f"validation {name}")
    for leaf_name, leaf in flatten_data(data, name)[1].items():
        expected = get_column_names(training_leaves[leaf_name]) or ()
        if len(expected) > (1 if name == "y" else 0):  # a single target may have any name
            validate_column_names(leaf, expected, f"validation {leaf_name}")
    return data


def split_examples(
    examples: Examples, validation: Examples | float | None, groups_duplicates: bool = True
) -> tuple[Examples, Examples | None]:
    """Return the training examples and the validation examples."""
    if not isinstance(validation, float):
        return examples, validation
    group_ids = find_row_groups(JoinedMatrix(examples.inputs)) if groups_duplicates else None
    training_indices, validation_indices = split_validation_rows(
        len(examples.row_indices), validation, group_ids
    )
    return examples.select_rows(training_indices), examples.select_rows(validation_indices)
