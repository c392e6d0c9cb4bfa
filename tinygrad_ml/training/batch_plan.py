"""How `fit` divides an epoch into batches, of which the last may need a call of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.normalization import BatchNorm1d
from tinygrad_ml.training.loop import ProgressCallback, ignore_progress
from tinygrad_ml.training.structures import concatenate_results

type Arrays = tuple[np.ndarray, ...]


class BatchPlan:
    """Batches of `batch_size` rows, and a smaller last one for the remainder.

    Batch normalisation cannot estimate a variance from one row. While `model` uses batch
    statistics, a remainder of one row is merged into the preceding batch.
    """

    def __init__(self, model: Module, row_count: int, batch_size: int) -> None:
        self._batch_size, self._row_count = batch_size, row_count
        self._fractions = np.minimum(np.arange(row_count, 0, -batch_size), batch_size) / row_count
        has_single_row = row_count > batch_size and row_count % batch_size == 1
        modules = model.modules() if has_single_row else []
        self._batch_norms = [module for module in modules if isinstance(module, BatchNorm1d)]

    def get_row_fractions(self) -> np.ndarray:
        """Return each batch's fraction of the rows, for the current modes of the layers."""
        if self._batch_norms and any(norm.uses_batch_statistics for norm in self._batch_norms):
            return np.append(self._fractions[:-2], (self._batch_size + 1) / self._row_count)
        return self._fractions

    def run(
        self,
        loop: Callable[..., Any],
        arrays: Arrays,
        row_indices: np.ndarray,
        on_progress: ProgressCallback = ignore_progress,
        last_arrays: Arrays | None = None,
    ) -> Any:
        """Return the concatenated results of `loop`, for one epoch per row of `row_indices`.

        The last batch of each epoch is taken from `last_arrays`, if they are given.
        """
        fractions, batch_size = self.get_row_fractions(), self._batch_size
        if last_arrays is None and fractions is self._fractions:
            return loop(arrays, row_indices, batch_size, on_progress)

        results, last_size = [], self._row_count - (len(fractions) - 1) * batch_size
        for epoch, order in enumerate(np.atleast_2d(row_indices)):

            def report_progress(count: int, offset: int = epoch * len(self._fractions)) -> None:
                on_progress(offset + count)

            if len(fractions) > 1:
                results.append(loop(arrays, order[:-last_size], batch_size, report_progress))
            results.append(loop(last_arrays or arrays, order[-last_size:], last_size))
        return concatenate_results(results)
