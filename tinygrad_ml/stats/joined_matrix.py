"""Several arrays of rows as one matrix, without a copy. They may be larger than memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


class JoinedMatrix:
    """The flattened rows of numeric `arrays`, side by side. It gives a row slice or one column."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._offsets = np.cumsum([0, *(math.prod(array.shape[1:]) for array in arrays)])
        self.shape = len(arrays[0]), int(self._offsets[-1])
        self.size = math.prod(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        """Return `matrix[start:stop]` or `matrix[:, column]`."""
        if isinstance(index, slice):
            blocks = [array[index] for array in self._arrays]
            return np.hstack([block.reshape(len(block), -1) for block in blocks])
        column = index[1] % self.shape[1]
        array_index = int(np.searchsorted(self._offsets, column, side="right")) - 1
        array = self._arrays[array_index]
        return array[:, *np.unravel_index(column - self._offsets[array_index], array.shape[1:])]
