"""Layers, losses and initialisers, with PyTorch's names, arguments and weight shapes."""

from tinygrad_ml.nn import functional, init, scalar, utils
from tinygrad_ml.nn.activations import (
    ELU,
    GELU,
    Identity,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from tinygrad_ml.nn.attention import scaled_dot_product_attention
from tinygrad_ml.nn.containers import MLP, Flatten, Sequential, Unflatten
from tinygrad_ml.nn.convolutions import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from tinygrad_ml.nn.dropout import Dropout, Dropout2d, dropout
from tinygrad_ml.nn.embedding import Embedding, embedding
from tinygrad_ml.nn.linear import Linear, Perceptron, linear
from tinygrad_ml.nn.loss_modules import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from tinygrad_ml.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    hinge_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    perceptron_loss,
)
from tinygrad_ml.nn.module import Module, Parameter
from tinygrad_ml.nn.module_collections import ModuleDict, ModuleList
from tinygrad_ml.nn.multihead_attention import MultiheadAttention
from tinygrad_ml.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from tinygrad_ml.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    Upsample,
)
from tinygrad_ml.nn.recurrent import GRU, LSTM, RNN
from tinygrad_ml.nn.recurrent_cells import GRUCell, LSTMCell, RNNCell
from tinygrad_ml.nn.transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

# The functions `dropout`, `embedding` and `linear` hide the modules that define them, which old
# pickles import by name.
__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "ELU",
    "Embedding",
    "Flatten",
    "GELU",
    "GRU",
    "GRUCell",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LSTM",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MLP",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "Perceptron",
    "RMSNorm",
    "RNN",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "Upsample",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "embedding",
    "functional",
    "hinge_loss",
    "huber_loss",
    "init",
    "l1_loss",
    "linear",
    "mse_loss",
    "perceptron_loss",
    "scalar",
    "scaled_dot_product_attention",
    "utils",
]
