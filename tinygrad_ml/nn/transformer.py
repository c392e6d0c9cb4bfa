"""The layers of a transformer, and stacks of them."""

import copy
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.activation_functions import gelu, relu
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.dropout import Dropout
from tinygrad_ml.nn.init import xavier_uniform_
from tinygrad_ml.nn.linear import Linear
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.module_collections import ModuleList
from tinygrad_ml.nn.multihead_attention import MultiheadAttention
from tinygrad_ml.nn.normalization import LayerNorm

type _Block = Callable[[Value], Value]


class _TransformerLayer(Module):
    _repr_attributes = ("norm_first",)
    _has_cross_attention = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Literal["relu", "gelu"] | _Block = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if not (callable(activation) or activation in ("relu", "gelu")):
            raise ValueError(
                f"activation must be 'relu', 'gelu' or a function, but is {activation!r}"
            )

        def create_attention() -> MultiheadAttention:
            return MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
            )

        def create_norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)

        self.self_attn = create_attention()
        if self._has_cross_attention:
            self.multihead_attn = create_attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = create_norm(), create_norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_cross_attention:
            self.norm3, self.dropout3 = create_norm(), Dropout(dropout)
        self.norm_first, self.activation = norm_first, activation

    def _apply_residual(
        self, x: ArrayLike, block: _Block, norm: LayerNorm, dropout: Dropout
    ) -> Value:
        x = as_value(x, self.linear1.weight.dtype)
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _apply_self_attention(
        self,
        x: ArrayLike,
        mask: ArrayLike | None,
        padding_mask: ArrayLike | None,
        is_causal: bool | None,
    ) -> Value:
        def attend(x: Value) -> Value:
            return self.self_attn(x, x, x, padding_mask, False, mask, is_causal=bool(is_causal))[0]

        return self._apply_residual(x, attend, self.norm1, self.dropout1)

    def _apply_feedforward(self, x: Value) -> Value:
        activation = self.activation
        if isinstance(activation, str):
            activation = relu if activation == "relu" else gelu
        return self.linear2(self.dropout(activation(self.linear1(x))))


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then a feedforward network, each with a residual connection and a norm.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads.
        dim_feedforward: The width of the feedforward network's hidden layer.
        dropout: The dropout probability.
        activation: "relu", "gelu", a function or a module.
        layer_norm_eps: The `eps` of the layer normalisations.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
        norm_first: Whether to normalise each block's input, not the sum after it.
        bias: Whether the linear and normalisation layers have biases.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    def forward(
        self,
        src: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool = False,
    ) -> Value:
        """Encode a batch of N sequences. Masks are as for `MultiheadAttention`.

        Args:
            src: Shape (S, N, d_model), (N, S, d_model) if `batch_first`, or (S, d_model).
            src_mask: Shape (S, S) or (N * nhead, S, S).
            src_key_padding_mask: Shape (N, S).
            is_causal: Whether to also mask, for position i, the positions after it.

        Returns:
            The output, with the shape of `src`.
        """
        x = self._apply_self_attention(src, src_mask, src_key_padding_mask, is_causal)
        return self._apply_residual(x, self._apply_feedforward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, attention to an encoder's output, then a feedforward network.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads.
        dim_feedforward: The width of the feedforward network's hidden layer.
        dropout: The dropout probability.
        activation: "relu", "gelu", a function or a module.
        layer_norm_eps: The `eps` of the layer normalisations.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
        norm_first: Whether to normalise each block's input, not the sum after it.
        bias: Whether the linear and normalisation layers have biases.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    _has_cross_attention = True

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        tgt_key_padding_mask: ArrayLike | None = None,
        memory_key_padding_mask: ArrayLike | None = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
    ) -> Value:
        """Decode a batch of N sequences. Masks are as for `MultiheadAttention`.

        Args:
            tgt: Shape (T, N, d_model), (N, T, d_model) if `batch_first`, or (T, d_model).
            memory: The encoder's output, in the same layout, of length S.
            tgt_mask: Shape (T, T) or (N * nhead, T, T).
            memory_mask: Shape (T, S) or (N * nhead, T, S).
            tgt_key_padding_mask: Shape (N, T).
            memory_key_padding_mask: Shape (N, S).
            tgt_is_causal: Whether to also mask, for position i, the positions after it.
            memory_is_causal: The same for the positions of `memory`.

        Returns:
            The output, with the shape of `tgt`.
        """

        def attend_to_memory(x: Value) -> Value:
            return self.multihead_attn(
                x,
                memory,
                memory,
                memory_key_padding_mask,
                False,
                memory_mask,
                is_causal=memory_is_causal,
            )[0]

        x = self._apply_self_attention(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._apply_residual(x, attend_to_memory, self.norm2, self.dropout2)
        return self._apply_residual(x, self._apply_feedforward, self.norm3, self.dropout3)


class TransformerEncoder(Module):
    """A stack of copies of one encoder layer.

    Args:
        encoder_layer: The layer to copy.
        num_layers: The number of copies, which start with equal weights.
        norm: A module to apply to the last layer's output.
        enable_nested_tensor: Has no effect: it selects a fast path in PyTorch.
        mask_check: Has no effect either.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self.layers = _copy_layers(encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: ArrayLike,
        mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool | None = None,
    ) -> Value:
        """Apply each layer in order. Masks are as for `MultiheadAttention`.

        Args:
            src: Shape (S, N, d_model), (N, S, d_model) if `batch_first`, or (S, d_model).
            mask: Shape (S, S) or (N * nhead, S, S).
            src_key_padding_mask: Shape (N, S).
            is_causal: Whether to also mask, for position i, the positions after it.

        Returns:
            The output, with the shape of `src`.
        """
        x = as_value(src)
        for layer in self.layers:
            x = layer(
                x,
                src_mask=mask,
                src_key_padding_mask=src_key_padding_mask,
                is_causal=bool(is_causal),
            )
        return x if self.norm is None else self.norm(x)


class TransformerDecoder(Module):
    """A stack of copies of one decoder layer.

    Args:
        decoder_layer: The layer to copy.
        num_layers: The number of copies, which start with equal weights.
        norm: A module to apply to the last layer's output.
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = _copy_layers(decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        tgt_key_padding_mask: ArrayLike | None = None,
        memory_key_padding_mask: ArrayLike | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Value:
        """Apply each layer in order. Masks are as for `MultiheadAttention`.

        Args:
            tgt: Shape (T, N, d_model), (N, T, d_model) if `batch_first`, or (T, d_model).
            memory: The encoder's output, in the same layout, of length S.
            tgt_mask: Shape (T, T) or (N * nhead, T, T).
            memory_mask: Shape (T, S) or (N * nhead, T, S).
            tgt_key_padding_mask: Shape (N, T).
            memory_key_padding_mask: Shape (N, S).
            tgt_is_causal: Whether to also mask, for position i, the positions after it.
            memory_is_causal: The same for the positions of `memory`.

        Returns:
            The output, with the shape of `tgt`.
        """
        x = as_value(tgt)
        for layer in self.layers:
            x = layer(
                x,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """An encoder and a decoder, each with a final norm. Weight matrices start Xavier-uniform.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads.
        num_encoder_layers: The number of layers of the encoder.
        num_decoder_layers: The number of layers of the decoder.
        dim_feedforward: The width of the feedforward networks' hidden layer.
        dropout: The dropout probability.
        activation: "relu", "gelu", a function or a module.
        custom_encoder: A module to use as the encoder.
        custom_decoder: A module to use as the decoder.
        layer_norm_eps: The `eps` of the layer normalisations.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
        norm_first: Whether to normalise each block's input, not the sum after it.
        bias: Whether the linear and normalisation layers have biases.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Literal["relu", "gelu"] | _Block = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        sizes, flags = (d_model, nhead, dim_feedforward), (batch_first, norm_first, bias)

        def create_stack(stack_class: type, layer_class: type, count: int) -> Module:
            layer = layer_class(*sizes, dropout, activation, layer_norm_eps, *flags, dtype=dtype)
            return stack_class(
                layer, count, LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            )

        if (encoder := custom_encoder) is None:
            encoder = create_stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if (decoder := custom_decoder) is None:
            decoder = create_stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = encoder, decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                xavier_uniform_(parameter)

    def forward(
        self,
        src: ArrayLike,
        tgt: ArrayLike,
        src_mask: ArrayLike | None = None,
        tgt_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        tgt_key_padding_mask: ArrayLike | None = None,
        memory_key_padding_mask: ArrayLike | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Value:
        """Encode `src`, and decode `tgt` with the result. Masks are as for `MultiheadAttention`.

        Args:
            src: Shape (S, N, d_model), (N, S, d_model) if `batch_first`, or (S, d_model).
            tgt: In the same layout, of length T.
            src_mask: Shape (S, S) or (N * nhead, S, S).
            tgt_mask: Shape (T, T) or (N * nhead, T, T).
            memory_mask: Shape (T, S) or (N * nhead, T, S).
            src_key_padding_mask: Shape (N, S).
            tgt_key_padding_mask: Shape (N, T).
            memory_key_padding_mask: Shape (N, S).
            src_is_causal: Whether to also mask, for position i of `src`, the positions after it.
            tgt_is_causal: The same for `tgt`.
            memory_is_causal: The same for the encoder's output.

        Returns:
            The output, with the shape of `tgt`.
        """
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Create the additive mask that lets no position attend to a later one.

        Args:
            sz: The sequence length.
            dtype: The dtype of the mask.

        Returns:
            Shape (sz, sz): -inf above the diagonal, and 0 elsewhere.
        """
        return np.triu(np.full((sz, sz), -np.inf, dtype), 1)


def _copy_layers(layer: Module, count: int) -> ModuleList:
    return ModuleList(copy.deepcopy(layer) for _ in range(validate_integer("num_layers", count)))
