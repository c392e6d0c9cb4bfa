"""The order in which rows are visited."""

import numpy as np

from tinygrad_ml.engine import random
lazy from tinygrad_ml.stats.splitting import split_holdout

_MAX_ROTATION_COUNT = 64
# A small data set gets several permutations per call of the generator, to amortise its overhead.
_MIN_PERMUTED_ROW_COUNT = 1024
_SHUFFLE_STREAM, _SPLIT_STREAM = range(2)  # independent random streams of one seed
_BLOCK_ROW_COUNT = 1 << 18  # NumPy converts indices to int64, so more are processed in blocks


def make_row_indices(row_count: int) -> np.ndarray:
    """Return `range(row_count)`. Many indices are int32, because they dominate the memory."""
    return np.arange(row_count, dtype=np.int32 if _BLOCK_ROW_COUNT < row_count < 1 << 30 else int)


class Shuffler:
    """Permutations of `row_indices`. Each is uniform, and depends only on the seed and its index.

    Drawing a permutation takes about as long as an epoch of a small network. So two are drawn for
    up to 64 epochs: one fills a circular buffer with the rows, the other gives the offsets at
    which the buffer is read, and the buffer is rotated by one element between epochs.
    """

    def __init__(self, row_indices: np.ndarray) -> None:
        self._row_indices = row_indices
        self._buffer_count = max(1, _MIN_PERMUTED_ROW_COUNT // len(row_indices))
        self._rotation_count = min(len(row_indices), _MAX_ROTATION_COUNT)
        self._generated_key: tuple[int, int] | None = None

    def generate_orders(self, epoch_count: int) -> np.ndarray:
        """Return the row order of each of the next epochs, in shape (epoch_count, row_count)."""
        seed, first_epoch = random.reserve_shuffles(epoch_count)
        buffer_count, row_count = self._buffer_count, len(self._row_indices)
        first_group, start = divmod(first_epoch, buffer_count)
        groups = range(first_group, (first_epoch + epoch_count - 1) // buffer_count + 1)
        orders = np.empty((len(groups), buffer_count, row_count), self._row_indices.dtype)
        for index, group in enumerate(groups):
            draw_index, rotation = divmod(group, self._rotation_count)
            if self._generated_key != (seed, draw_index):
                self._generate_permutations(seed, draw_index)
            if row_count <= _BLOCK_ROW_COUNT:
                self._buffers[rotation:].take(self._offsets, out=orders[index], mode="clip")
            else:
                _take_in_blocks(self._buffers[rotation:], self._offsets, orders[index])
        return orders.reshape(-1, row_count)[start : start + epoch_count]

    def _generate_permutations(self, seed: int, draw_index: int) -> None:
        generator = np.random.default_rng([_SHUFFLE_STREAM, draw_index, seed])
        row_count, rotation_count = len(self._row_indices), self._rotation_count
        # Each buffer repeats its first elements at its end, so that a rotation is a slice.
        buffers = np.empty(
            (self._buffer_count, row_count + rotation_count), self._row_indices.dtype
        )
        buffers[:, :row_count] = self._row_indices
        generator.permuted(buffers[:, :row_count], axis=1, out=buffers[:, :row_count])
        buffers[:, row_count:] = buffers[:, :rotation_count]
        self._buffers = buffers.ravel()
        offsets = np.arange(buffers.size, dtype=buffers.dtype).reshape(buffers.shape)
        offsets = np.ascontiguousarray(offsets[:, :row_count])
        self._offsets = generator.permuted(offsets, axis=1, out=offsets)
        self._generated_key = seed, draw_index


def _take_in_blocks(source: np.ndarray, offsets: np.ndarray, result: np.ndarray) -> None:
    for start in range(0, offsets.shape[1], _BLOCK_ROW_COUNT):
        block = np.s_[:, start : start + _BLOCK_ROW_COUNT]
        source.take(offsets[block], out=result[block], mode="clip")


def split_validation_rows(
    row_count: int, fraction: float, group_ids: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation row indices. Rows with equal `group_ids` stay together.

    The split depends on the seed alone, so a second `fit` never trains on the rows held out.
    """
    validation_count = max(1, round(fraction * row_count))
    if validation_count >= row_count:
        raise ValueError(
            f"validation={fraction} of {row_count} rows leaves none to train on: use a smaller "
            "fraction or more data"
        )
    # NumPy never changes what a RandomState draws, so an old checkpoint keeps its split.
    generator = np.random.RandomState(np.random.PCG64([_SPLIT_STREAM, random.get_state()[0]]))
    row_indices = make_row_indices(row_count)
    if group_ids is None:
        is_validation = generator.permutation(row_indices) < validation_count
    else:
        is_validation = np.zeros(row_count, bool)
        is_validation[split_holdout(None, group_ids, fraction, generator)[1]] = True
    return row_indices[~is_validation], row_indices[is_validation]
