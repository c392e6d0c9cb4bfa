"""Scaled dot-product attention."""

import math

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape.metadata import composed
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import can_broadcast
from tinygrad_ml.nn.dropout import dropout


@composed
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Value:
    """Compute softmax(scale * query keyᵀ) value on the last two axes.

    Args:
        query: Shape (..., L, E), for L query positions and E features.
        key: Shape (..., S, E), for S key positions.
        value: Shape (..., S, V).
        attn_mask: Broadcasts to (..., L, S). A boolean mask is true where a query may attend to a
            key. A float mask is added to the scores.
        dropout_p: The dropout probability for the attention weights, in eval mode too.
        is_causal: Whether query i attends only to the keys up to index i.
        scale: The factor on the scores. By default 1 / sqrt(E).

    Returns:
        Shape (..., L, V). A query whose keys are all masked gives zeros.

    Raises:
        TypeError: If `attn_mask` has an integer dtype.
        ValueError: If the shapes do not match, or `dropout_p` is outside [0, 1].

    >>> from tinygrad_ml import nn
    >>> same, values = [[1.0], [1.0]], [[2.0], [4.0]]
    >>> nn.scaled_dot_product_attention(same, same, values, is_causal=True).numpy().ravel()
    array([2., 3.])
    """
    dtype = next((x.dtype for x in (query, key, value) if isinstance(x, Value)), None)
    query, key, value = (
        x if isinstance(x, Value) else as_value(x, dtype) for x in (query, key, value)
    )
    lacks_axes = min(query.ndim, key.ndim, value.ndim) < 2
    if lacks_axes or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            "attention needs query (..., L, E), key (..., S, E) and value (..., S, V), but their "
            f"shapes are {query.shape}, {key.shape} and {value.shape}"
        )
    weights = compute_attention_weights(query, key, attn_mask, is_causal, scale)
    return dropout(weights, dropout_p) @ value


def compute_attention_weights(
    query: Value, key: Value, mask: ArrayLike | None, is_causal: bool, scale: float | None = None
) -> Value:
    """Return the softmax of the masked scores, with shape (..., L, S)."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = ops.where(
            np.tri(scores.shape[-2], scores.shape[-1], dtype=np.bool), scores, -math.inf
        )
    return scores.softmax(-1) if mask is None else _compute_masked_softmax(scores, mask)


def _compute_masked_softmax(scores: Value, mask: ArrayLike) -> Value:
    mask = as_operand(mask)
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}, which is ambiguous. Pass booleans "
            "(mask == 1) to select the keys, or floats to add to the scores."
        )
    if not can_broadcast(mask.shape, scores.shape):
        raise ValueError(
            f"attn_mask of shape {mask.shape} does not broadcast to the scores' {scores.shape}"
        )
    scores = ops.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    is_fully_masked = ops.max(get_data(scores), -1, keepdims=True) == -math.inf
    return ops.where(is_fully_masked, 0.0, ops.where(is_fully_masked, 0.0, scores).softmax(-1))
