"""A table of learned vectors, one for each token."""

from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.tape.metadata import mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_indices, validate_integer
from tinygrad_ml.nn.init import normal_
from tinygrad_ml.nn.module import Module, Parameter


class Embedding(Module):
    """Looks up a row of `weight` for each index.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of each row.
        padding_idx: The index of a row that starts at zero and receives no gradient.
        dtype: The dtype of `weight`, float32 or float64.

    Attributes:
        weight: Shape (num_embeddings, embedding_dim). Initially standard normal.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is below 1, or `padding_idx` is out of range.

    >>> from tinygrad_ml import nn
    >>> nn.Embedding(26, 4)([[0, 25, 3]]).shape
    (1, 3, 4)
    """

    _repr_attributes = ("num_embeddings", "embedding_dim")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_embeddings = row_count = validate_integer("num_embeddings", num_embeddings)
        self.embedding_dim = validate_integer("embedding_dim", embedding_dim)
        self.padding_idx = _validate_padding_index(padding_idx, row_count)
        self.weight = normal_(Parameter(np.zeros((row_count, embedding_dim)), dtype=dtype))
        if padding_idx is not None:
            self.weight.data[padding_idx] = 0.0

    @classmethod
    def from_pretrained(
        cls, embeddings: ArrayLike, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """Create a layer whose weight is a copy of `embeddings`.

        Args:
            embeddings: Shape (num_embeddings, embedding_dim). float32 stays float32, and all
                else becomes float64.
            freeze: Whether the weight requires no gradient.
            padding_idx: The index of a row that receives no gradient. It is not set to zero.

        Returns:
            The layer.

        Raises:
            ValueError: If `embeddings` is not a matrix.
        """
        weight = Parameter(get_data(embeddings), requires_grad=not freeze)
        if weight.ndim != 2:
            raise ValueError(f"embeddings must be a matrix, but has shape {weight.shape}")
        layer = cls(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def forward(self, x: ArrayLike) -> Value:
        """Gather the rows that `x` indexes.

        Args:
            x: Integers in [0, num_embeddings), of any shape.

        Returns:
            Shape (*x.shape, embedding_dim).

        Raises:
            IndexError: If an index is out of range or not an integer.
        """
        return embedding(x, self.weight, self.padding_idx)


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Value:
    """Look up a row of `weight` for each index.

    Args:
        input: Integers in [0, num_embeddings), of any shape.
        weight: Shape (num_embeddings, embedding_dim).
        padding_idx: The index of a row that receives no gradient.

    Returns:
        Shape (*input.shape, embedding_dim).

    Raises:
        IndexError: If an index is out of range or not an integer.
        ValueError: If `weight` is not a matrix, or `padding_idx` is out of range.
    """
    weight = as_value(weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix, but has shape {weight.shape}")
    row_count = weight.shape[0]
    padding_idx = _validate_padding_index(padding_idx, row_count)
    message = (
        f"index {{}} is not an integer from 0 to {row_count - 1}. Number the tokens "
        "from 0, and set num_embeddings to their count."
    )
    indices = validate_indices(input, row_count, IndexError, message)
    vectors = p.gather(weight, indices)
    if padding_idx is None:
        return vectors
    is_padding = p.reshape(indices, (*indices.shape, 1)) == padding_idx
    constant = get_data(vectors)
    if mode.observer is not None:
        reason = f"Row {padding_idx} of an Embedding is frozen on purpose by padding_idx"
        constant = mode.observer.on_stop_gradient(constant, reason)
    return mark_call_scope(p.where(is_padding, constant, vectors), "embedding", (weight,))


def one_hot(tensor: ArrayLike, num_classes: int = -1) -> Array:
    """Encode class indices as rows with a single 1.

    Args:
        tensor: Integers in [0, num_classes), of any shape.
        num_classes: The number of classes. -1, for the largest index plus 1, cannot be compiled.

    Returns:
        An int64 array of shape (*tensor.shape, num_classes).

    Raises:
        ValueError: If an index is out of range or not an integer.
    """
    if num_classes == -1:
        num_classes = int(as_operand(get_data(tensor)).max()) + 1
    count = validate_integer("num_classes", num_classes)
    message = f"index {{}} is not an integer from 0 to {count - 1}, as num_classes={count} requires"
    indices = validate_indices(tensor, count, ValueError, message)
    return p.cast(p.reshape(indices, (*indices.shape, 1)) == np.arange(count), np.dtype(np.int64))


def _validate_padding_index(index: int | None, row_count: int) -> int | None:
    if index is None:
        return None
    if validate_integer("padding_idx", index, -row_count) >= row_count:
        raise ValueError(f"padding_idx={index} is out of range for num_embeddings={row_count}")
    return index % row_count
