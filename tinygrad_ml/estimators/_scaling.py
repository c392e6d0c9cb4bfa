"""Keeps the scaling of columns valid while a network trains on further batches."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tinygrad_ml.pickling import StablePickle

# A column is rescaled once its spread differs from its scale by this factor. Rescaling changes
# what the network computes, so it is not done for smaller differences.
_MAX_SCALE_RATIO = 3
# Values beyond this many scales from the mean are clipped, while they are this rare.
_OUTLIER_DISTANCE = 10
_MAX_OUTLIER_FRACTION = 0.01


@dataclass(frozen=True)
class ColumnMoments(StablePickle):
    """The total weight, mean and variance of each column's values so far, NaN excluded."""

    weight: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_batch(cls, batch: np.ndarray, row_weights: np.ndarray | None) -> Self:
        weights = np.ones(len(batch)) if row_weights is None else row_weights
        is_missing = np.isnan(batch)
        weight = np.einsum("i,ij->j", weights, ~is_missing)
        divisor = np.where(weight > 0, weight, 1)
        deviations = np.where(is_missing, 0, batch)
        mean = weights @ deviations / divisor
        deviations -= mean
        deviations[is_missing] = 0
        return cls(weight, mean, weights @ np.square(deviations, out=deviations) / divisor)

    def merge(self, other: Self) -> Self:
        weight = self.weight + other.weight
        fraction = other.weight / np.where(weight > 0, weight, 1)
        shift = other.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * shift**2)
        variance += fraction * other.variance
        return replace(self, weight=weight, mean=self.mean + fraction * shift, variance=variance)


def update_scaling(
    moments: ColumnMoments,
    mean: np.ndarray,
    scale: np.ndarray,
    batch: np.ndarray,
    row_weights: np.ndarray | None,
) -> tuple[ColumnMoments, np.ndarray, np.ndarray]:
    """Return `moments` with `batch` merged in, and the `mean` and `scale` to use from here on.

    Args:
        mean: The mean in use, shape (columns,). NaN for a column that has had no value.
        scale: The scale in use, likewise.
        batch: New rows, shape (rows, columns), with NaN for missing cells.
    """
    low, high = mean - _OUTLIER_DISTANCE * scale, mean + _OUTLIER_DISTANCE * scale
    is_outlier = (batch < low) | (batch > high)
    if is_outlier.any():
        weights = np.ones(len(batch)) if row_weights is None else row_weights
        are_rare = weights @ is_outlier < _MAX_OUTLIER_FRACTION * moments.weight
        batch = np.where(
            is_outlier & are_rare & (moments.variance > 0), batch.clip(low, high), batch
        )
    moments = moments.merge(ColumnMoments.from_batch(batch, row_weights))
    deviation = np.sqrt(moments.variance)
    is_constant = deviation <= 1e-12 * np.abs(moments.mean)  # up to rounding
    new_scale = np.where(is_constant, 1.0, deviation)
    ratio = np.hypot(new_scale, moments.mean - mean) / scale
    is_kept = (moments.weight == 0) | ((ratio > 1 / _MAX_SCALE_RATIO) & (ratio < _MAX_SCALE_RATIO))
    return moments, np.where(is_kept, mean, moments.mean), np.where(is_kept, scale, new_scale)
