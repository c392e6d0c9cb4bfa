"""Splits arrays into batches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.utils.trees import replace_leaves
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.training.data import as_row_array, validate_same_length
from tinygrad_ml.training.shuffling import Shuffler
from tinygrad_ml.training.structures import Data, flatten_data


def batches(*arrays: Data, batch_size: int, shuffle: bool = True) -> Iterator[Any]:
    """Iterate over one epoch of batches, for a custom training loop.

    Args:
        *arrays: One or more arrays, lists or data frames of shape (row_count, ...). A dict of
            arrays gives dicts of batches. A tuple is one array: write `*x` for several.
        batch_size: The number of rows in a batch. The last batch may be smaller.
        shuffle: Whether to permute the rows, in the order that `fit` would use.

    Returns:
        An iterator over tuples with one NumPy batch per array, whose rows stay paired. For a
        single array, it gives the batches without tuples.

    Raises:
        TypeError: If no array is given, or `batch_size` is not an integer.
        ValueError: If the arrays are empty or differ in length, or `batch_size` is below 1.

    >>> import tinygrad_ml as tg
    >>> for x, y in tg.batches([1, 2, 3], [10, 20, 30], batch_size=2, shuffle=False):
    ...     print(x, y)
    [1 2] [10 20]
    [3] [30]
    """
    if not arrays:
        raise TypeError("batches needs at least one array, as in batches(x, y, batch_size=32)")
    batch_size = validate_integer("batch_size", batch_size)
    structures = []
    named: dict[str, Any] = {}
    for index, data in enumerate(arrays):
        name = f"array {index}"
        is_nested = isinstance(data, Mapping)
        structure, leaves = flatten_data(data, name) if is_nested else (name, {name: data})
        structures.append(structure)
        named |= {key: as_row_array(leaf, key) for key, leaf in leaves.items()}
    validate_same_length(named)
    row_indices = np.arange(len(next(iter(named.values()))))
    if shuffle:
        row_indices = Shuffler(row_indices).generate_orders(1)[0]
    iterator = iterate_batches(tuple(named.values()), row_indices, batch_size)
    if structures == list(named):  # no argument is nested
        return iterator if len(arrays) > 1 else (batch for (batch,) in iterator)
    structure = tuple(structures) if len(arrays) > 1 else structures[0]
    return (replace_leaves(structure, batch) for batch in iterator)


def iterate_batches(
    arrays: tuple[np.ndarray, ...], row_indices: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield batches of `arrays`. A 2-D `row_indices` has one epoch per row, batched separately."""
    for batch_indices in split_indices(row_indices, batch_size):
        yield tuple([array[batch_indices] for array in arrays])


def split_indices(row_indices: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield consecutive parts of at most `size` indices, of each row of `row_indices`."""
    for order in np.atleast_2d(row_indices):
        for start in range(0, len(order), size):
            yield order[start : start + size]
