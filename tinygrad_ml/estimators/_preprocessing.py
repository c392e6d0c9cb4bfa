"""Converts a raw table to a network's scaled inputs."""

import copy
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tinygrad_ml.estimators._scaling import ColumnMoments, update_scaling
from tinygrad_ml.estimators._table import Column, add_categories, encode
from tinygrad_ml.pickling import StablePickle

# The rarest categories beyond these share one input, or a column of names would need n² cells.
MAX_CATEGORY_COUNT = 100


class TablePreprocessor(StablePickle):
    """The inputs are the scaled numbers, a flag for each that was ever missing, and the one-hots.

    A missing number counts as the column's mean, and an unseen category as a missing one.
    The one-hots of categories that first occur after the first batch come last.
    """

    moments: ColumnMoments | None = None  # None until the second batch
    added_codes: tuple[tuple[int, int], ...] = ()  # (column index, category code)

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        self.is_numeric = np.array([column.categories is None for column in self.columns])
        self.scaler = StandardScaler()
        self.indicator_indices = np.empty(0, np.intp)  # numeric columns with a missing-value flag
        self.one_hot = OneHotEncoder(
            handle_unknown="ignore", max_categories=MAX_CATEGORY_COUNT, sparse_output=False
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        imputer = vars(self).pop("imputer", None)  # in pickles of release 0.1.0
        if hasattr(imputer, "indicator_"):
            self.indicator_indices = imputer.indicator_.features_

    def fit_transform(self, table: Any, weights: Any) -> np.ndarray:
        """Learn the scaling and the one-hots from the first batch, and return its inputs."""
        return self._make_inputs(encode(table, self.columns), fit=True, weights=weights)

    def transform(self, table: Any) -> np.ndarray:
        """Return the network's inputs for the rows of `table`."""
        return self._make_inputs(encode(table, self.columns))

    def extend(self, table: Any, weights: Any) -> tuple[Self, np.ndarray]:
        """Return a copy that has also learned from a further batch, and that batch's inputs."""
        extended = copy.copy(self)
        extended.columns = add_categories(table, self.columns, MAX_CATEGORY_COUNT)
        for index, (old, new) in enumerate(zip(self.columns, extended.columns, strict=True)):
            codes = range(len(old.categories or ()), len(new.categories or ()))
            extended.added_codes += tuple((index, code) for code in codes)
        cells = encode(table, extended.columns)
        if self.is_numeric.any():
            scaler = extended.scaler = copy.copy(self.scaler)
            moments = self.moments or ColumnMoments(
                *map(np.nan_to_num, (scaler.n_samples_seen_, scaler.mean_, scaler.var_))
            )
            extended.moments, scaler.mean_, scaler.scale_ = update_scaling(
                moments, scaler.mean_, scaler.scale_, self._select_numbers(cells), weights
            )
        return extended, extended._make_inputs(cells)

    @config_context(transform_output="default")
    def _make_inputs(self, cells: np.ndarray, fit: bool = False, weights: Any = None) -> np.ndarray:
        parts = []
        if self.is_numeric.any():
            numbers = self._select_numbers(cells)
            if fit:
                self._fit_numbers(numbers, weights)
            # SimpleImputer would import pandas, which takes longer than a small fit.
            numbers -= self.scaler.mean_
            numbers /= self.scaler.scale_
            is_missing = np.isnan(numbers)
            numbers[is_missing] = 0
            parts.append(numbers)
            if len(self.indicator_indices):
                parts.append(is_missing[:, self.indicator_indices])
        if not self.is_numeric.all():
            codes = cells[~self.is_numeric].T
            parts.append((self.one_hot.fit(codes) if fit else self.one_hot).transform(codes))
        parts += [cells[index, :, None] == code for index, code in self.added_codes]
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def _select_numbers(self, cells: np.ndarray) -> np.ndarray:
        return (cells if self.is_numeric.all() else cells[self.is_numeric]).T

    def _fit_numbers(self, numbers: np.ndarray, weights: Any) -> None:
        with np.errstate(invalid="ignore", divide="ignore"):  # a column may be missing throughout
            self.scaler.fit(numbers, sample_weight=weights)
        self.indicator_indices = np.flatnonzero(np.isnan(numbers).any(axis=0))

    def unscale_first_layer(
        self, weights: np.ndarray, biases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the equivalent first layer for numeric inputs in their original units."""
        if not self.is_numeric.any():
            return weights, biases
        scales = np.nan_to_num(self.scaler.scale_, nan=np.inf)
        numeric_weights = weights[: len(scales)] / scales[:, None]
        shift = np.nan_to_num(self.scaler.mean_) @ numeric_weights
        return np.vstack([numeric_weights, weights[len(scales) :]]), biases - shift
