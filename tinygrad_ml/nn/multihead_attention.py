"""Attention with several heads and learned projections."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn import init
from tinygrad_ml.nn.attention import compute_attention_weights
from tinygrad_ml.nn.checks import validate_fraction, validate_integer
from tinygrad_ml.nn.dropout import dropout
from tinygrad_ml.nn.linear import Linear, linear
from tinygrad_ml.nn.module import Module, Parameter


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in each head, and projects the joined heads.

    Args:
        embed_dim: The number of features of the queries and of the output.
        num_heads: The number of heads, each of embed_dim / num_heads features.
        dropout: The dropout probability for the attention weights in train mode.
        bias: Whether the projections have biases.
        kdim: The number of features of the keys. By default `embed_dim`.
        vdim: The number of features of the values. By default `embed_dim`.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If `num_heads` does not divide `embed_dim`.
    """

    _repr_attributes = ("embed_dim", "num_heads", "batch_first")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.embed_dim = width = validate_integer("embed_dim", embed_dim)
        self.num_heads = validate_integer("num_heads", num_heads)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else validate_integer("kdim", kdim)
        self.vdim = width if vdim is None else validate_integer("vdim", vdim)
        self.dropout, self.batch_first = validate_fraction("dropout", dropout), batch_first

        def create_weight(*shape: int) -> Value:
            return init.xavier_uniform_(Parameter(np.zeros(shape), dtype=dtype))

        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = create_weight(3 * width, width) if is_packed else None
        if not is_packed:
            self.q_proj_weight = create_weight(width, width)
            self.k_proj_weight = create_weight(width, self.kdim)
            self.v_proj_weight = create_weight(width, self.vdim)
        self.in_proj_bias = Parameter(np.zeros(3 * width), dtype=dtype) if bias else None
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Any]:
        """Attend from L queries to S keys, in a batch of N sequences or without a batch axis.

        A boolean mask is true where attention is **not** allowed, unlike that of
        `scaled_dot_product_attention`. A float mask is added to the scores. A query whose keys
        are all masked has weights of zero.

        Args:
            query: Shape (L, N, embed_dim), or (N, L, embed_dim) if `batch_first`.
            key: Shape (S, N, kdim), or (N, S, kdim) if `batch_first`.
            value: Shape (S, N, vdim), or (N, S, vdim) if `batch_first`.
            key_padding_mask: Shape (N, S).
            need_weights: False returns None in place of the attention weights.
            attn_mask: Shape (L, S) or (N * num_heads, L, S).
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Whether to also mask, for query i, the keys after index i.

        Returns:
            The output, with the shape of `query`, and the weights, with shape (N, L, S) or
            (N, num_heads, L, S).

        Raises:
            TypeError: If a mask has an integer dtype.
            ValueError: If the shapes do not match.
        """
        # An array that is passed several times, as for self-attention, is converted once.
        arguments = {id(x): x for x in (query, key, value)}
        converted = {i: as_value(x, self.out_proj.weight.dtype) for i, x in arguments.items()}
        inputs = [converted[id(x)] for x in (query, key, value)]
        length_axis = 1 if self.batch_first and inputs[0].ndim == 3 else 0
        self._check_shapes(inputs, length_axis)
        queries, keys, values = (
            self._project_heads(x, index, length_axis) for index, x in enumerate(inputs)
        )
        mask = self._merge_masks(attn_mask, key_padding_mask, queries, keys.shape[-2])
        weights = compute_attention_weights(queries, keys, mask, is_causal)
        weights = dropout(weights, self.dropout, self.training)
        heads = ops.moveaxis(weights @ values, -2, length_axis)
        output = self.out_proj(heads.reshape(inputs[0].shape))
        results = {"output": output}
        if need_weights:  # the cast makes a node of its own, since `output` is computed from them
            results["weights"] = (
                weights.mean(-3) if average_attn_weights else p.cast(weights, weights.dtype)
            )
        parameters = [*self._get_projection_weights(), self.in_proj_bias]
        parameters += [self.out_proj.weight, self.out_proj.bias]
        inputs += [x for x in (attn_mask, key_padding_mask) if isinstance(x, Value)]
        self._mark_results("multi_head_attention", results, inputs, parameters)
        return output, results.get("weights")

    def _get_projection_weights(self) -> list[Value]:
        if self.in_proj_weight is None:
            return [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        return [self.in_proj_weight]

    def _check_shapes(self, inputs: list[Value], length_axis: int) -> None:
        query, key, value = shapes = [x.shape for x in inputs]
        if not (
            len(query) == len(key) == len(value) in (2, 3)
            and (query[-1], key[-1], value[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and key[:-1] == value[:-1]
            and (len(query) == 2 or query[1 - length_axis] == key[1 - length_axis])
        ):
            layout = "(N, {}, {})" if self.batch_first else "({}, N, {})"
            raise ValueError(
                f"MultiheadAttention with batch_first={self.batch_first} expects query "
                f"{layout.format('L', self.embed_dim)}, key {layout.format('S', self.kdim)} and "
                f"value {layout.format('S', self.vdim)}, but their shapes are {shapes}"
            )

    def _project_heads(self, x: Value, index: int, length_axis: int) -> Value:
        """Apply projection `index` of (query, key, value), giving (N, heads, length, head_dim)."""
        rows = slice(index * self.embed_dim, (index + 1) * self.embed_dim)
        if self.in_proj_weight is None:
            weight = self._get_projection_weights()[index]
        else:
            weight = self.in_proj_weight[rows]
        y = linear(x, weight, None if self.in_proj_bias is None else self.in_proj_bias[rows])
        return ops.moveaxis(
            y.reshape(*x.shape[:-1], self.num_heads, self.head_dim), length_axis, -2
        )

    def _merge_masks(
        self,
        attn_mask: ArrayLike | None,
        key_padding_mask: ArrayLike | None,
        queries: Value,
        key_count: int,
    ) -> Array | None:
        """Return one additive mask that broadcasts to (N, heads, L, S), or None."""
        batch_shape, shape = queries.shape[:-3], (queries.shape[-2], key_count)
        mask = None
        if attn_mask is not None:
            shapes = [shape, (math.prod(queries.shape[:-2]), *shape)]
            mask = _as_additive_mask("attn_mask", attn_mask, shapes, queries.dtype)
            if mask.ndim == 3:
                mask = p.reshape(mask, queries.shape[:-2] + shape)
        if key_padding_mask is not None:
            padding = _as_additive_mask(
                "key_padding_mask", key_padding_mask, [(*batch_shape, key_count)], queries.dtype
            )
            padding = p.reshape(padding, (*batch_shape, 1, 1, key_count))
            mask = padding if mask is None else mask + padding
        return mask


def _as_additive_mask(name: str, mask: ArrayLike, shapes: list[Shape], dtype: np.dtype) -> Array:
    mask = as_operand(mask)
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"{name} has dtype {mask.dtype}, which is ambiguous. Pass booleans that are true "
            "where attention is not allowed, or floats to add to the scores."
        )
    if mask.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, but has shape {mask.shape}. "
            "Check that batch_first matches the layout of the inputs."
        )
    mask = p.where(mask, -math.inf, 0.0) if mask.dtype == bool else mask
    return mask if mask.dtype == dtype else p.cast(mask, dtype)
