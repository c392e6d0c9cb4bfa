"""Random calls of each layer and function, written so that they are valid in PyTorch too."""

from random import Random
from typing import NamedTuple

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn


class Case(NamedTuple):
    options: dict  # for a layer's constructor, or a function's keywords
    inputs: list  # the float arrays among these are differentiated
    keywords: dict = {}  # for a layer's call


class Sampler(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = np.random.default_rng(seed)

    def draw_array(self, *shape):
        return self.generator.normal(size=shape)

    def draw_sizes(self, rank, low, high):
        return tuple(self.randint(low, high) for _ in range(rank))

    def draw_flags(self, *names):
        return {name: self.random() < 0.5 for name in names}

    def draw_mask(self, *shape):
        """Return None, a boolean mask or an additive one. Rows may be fully masked."""
        mask = self.generator.random(shape) < 0.4
        return self.choice([None, mask, np.where(mask, -np.inf, self.draw_array(*shape))])


def draw_elementwise(r, name):
    options = {
        "ELU": {"alpha": r.uniform(0.5, 2), "inplace": False},
        "Softplus": {"beta": r.uniform(0.5, 2), "threshold": r.choice([1, 20])},
        "Softmax": {"dim": r.randint(-2, 1)},
        "LogSoftmax": {"dim": r.randint(-2, 1)},
        "Unflatten": {"dim": r.choice([1, -1]), "unflattened_size": (2, -1)},
        "LeakyReLU": {"negative_slope": r.uniform(0, 1)},
        "GELU": {"approximate": r.choice(["none", "tanh"])},
        "PReLU": {"num_parameters": r.choice([1, 4])},
        "Flatten": {"start_dim": 0},
        "normalize": {"p": r.choice([1, 2, 3.0]), "dim": r.randint(0, 1)},
    }
    return Case(options.get(name, {}), [r.draw_array(r.randint(1, 3), 4)])


def draw_convolution(r, name):
    rank, groups = int(name[-2]), r.randint(1, 2)
    kernel, stride, dilation = (r.draw_sizes(rank, 1, high) for high in (3, 3, 2))
    in_channels, out_channels = (groups * size for size in r.draw_sizes(2, 1, 2))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = r.draw_sizes(rank, 0, 1)
    sizes = [(k - 1) * d + r.randint(1, 3) for k, d in zip(kernel, dilation, strict=True)]
    channels = (out_channels, in_channels // groups)
    if "transpose" in name.lower():
        channels = (in_channels, out_channels // groups)
        options["output_padding"] = tuple(
            r.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)
        )
        sizes = [r.randint(1, 2) + 2 * width for width in options["padding"]]
    elif r.random() < 0.3:
        options |= {"padding": "same", "stride": 1}
    x = r.draw_array(*r.draw_sizes(r.randint(0, 1), 1, 2), in_channels, *sizes)
    if name.islower():
        return Case(options, [x, r.draw_array(*channels, *kernel), r.draw_array(out_channels)])
    if "Transpose" not in name and min(sizes) > 2:
        options["padding_mode"] = r.choice(["zeros", "reflect", "replicate", "circular"])
    options |= {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": kernel}
    keywords = {}
    if "Transpose" in name and r.random() < 0.5:
        columns = zip(sizes, stride, options["padding"], kernel, dilation, strict=True)
        keywords["output_size"] = [
            (n - 1) * s - 2 * width + (k - 1) * d + r.randint(1, s) for n, s, width, k, d in columns
        ]
    return Case(options | r.draw_flags("bias"), [x], keywords)


def draw_pooling(r, name):
    rank = int(name[-2])
    kernel = r.draw_sizes(rank, 1, 3)
    options = {"kernel_size": kernel, "stride": r.draw_sizes(rank, 1, 3)}
    options |= {"padding": tuple(r.randint(0, k // 2) for k in kernel)} | r.draw_flags("ceil_mode")
    sizes = [2 * k - 1 + r.randint(0, 3) for k in kernel]
    if name.lower().startswith("max"):
        options["dilation"] = r.draw_sizes(rank, 1, 2)
    elif name.lower().startswith("avg"):
        options |= r.draw_flags("count_include_pad")
    else:
        options = {"output_size": r.draw_sizes(rank, 1, 5)}
    return Case(options, [r.draw_array(*r.draw_sizes(r.randint(1, 2), 1, 2), *sizes)])


def draw_upsampling(r, name):
    rank = r.randint(1, 2)
    options = r.choice(
        [{"size": r.draw_sizes(rank, 1, 9)}, {"scale_factor": r.choice([1.5, 2, 2.6, 3])}]
    )
    if r.random() < 0.6:
        options |= {"mode": ["linear", "bilinear"][rank - 1]} | r.draw_flags("align_corners")
    return Case(options, [r.draw_array(2, 1, *r.draw_sizes(rank, 1, 5))])


def draw_padding(r, name):
    count, minimum = 2 * int(name[-2]), 0 if "Reflection" in name else -1
    options = {"padding": r.choice([2, (1, *r.draw_sizes(count - 1, minimum, 2))])}
    return Case(options | ({"value": 1.5} if "Constant" in name else {}), [r.draw_array(2, 3, 4)])


def draw_normalization(r, name):
    x = r.draw_array(2, 6, *r.draw_sizes(r.randint(0, 2), 1, 3))
    if name == "GroupNorm":
        return Case(
            {"num_groups": r.randint(1, 2), "num_channels": 6} | r.draw_flags("affine"), [x]
        )
    if name.startswith("InstanceNorm"):
        x = r.draw_array(*r.choice([(), (1,), (2,)]), 2, *r.draw_sizes(int(name[-2]), 2, 3))
        return Case({"num_features": 2} | r.draw_flags("affine", "bias"), [x])
    if name.startswith("BatchNorm"):
        options = {"num_features": 6, "momentum": r.choice([None, 0.3])}
        x = r.draw_array(3, 6, *r.draw_sizes(2 if "2d" in name else r.randint(0, 1), 1, 2))
        return Case(options | r.draw_flags("affine", "bias", "track_running_stats"), [x])
    shape = x.shape[r.randint(1, x.ndim - 1) :]
    return Case({"normalized_shape": shape, "eps": 1e-2} | r.draw_flags("elementwise_affine"), [x])


def draw_other(r, name):
    x = r.draw_array(2, 3, 4)
    if name == "Linear":
        return Case({"in_features": 4, "out_features": 2} | r.draw_flags("bias"), [x])
    if name == "Embedding":
        options = {"num_embeddings": 3, "embedding_dim": 2}
        return Case(options, [r.generator.integers(3, size=(2, 4))])
    if name == "PixelShuffle":
        return Case({"upscale_factor": 2}, [r.draw_array(*r.choice([(), (2,)]), 8, 2, 3)])
    if name == "cosine_similarity":
        shape = r.choice([(2, 3, 4), (3, 1), (4,)])
        return Case({"dim": r.randint(-1, 1)}, [x, r.draw_array(*shape)])
    if name == "linear":
        return Case({}, [x, r.draw_array(5, 4), r.draw_array(5)])
    if name == "embedding":
        return Case({}, [r.generator.integers(3, size=(2, 4)), x[0]])
    mode = r.choice(["constant", "reflect", "replicate", "circular"])
    if mode == "constant":
        return Case({"pad": r.draw_sizes(4, -1, 2), "value": 1.5}, [x])
    return Case({"pad": r.draw_sizes(2, 0, 3), "mode": mode}, [x])


def draw_loss(r, name):
    x = r.draw_array(r.randint(1, 3), 3, *r.draw_sizes(r.randint(0, 1), 1, 3))
    options = {"reduction": r.choice(["mean", "sum", "none"])}
    target = r.generator.uniform(0.1, 0.9, x.shape)
    if name.startswith(("BCE", "Cross", "NLL")) and r.random() < 0.5:
        options["weight"] = r.generator.uniform(0.5, 2, x.shape[-1] if "BCE" in name else 3)
    if name in ("CrossEntropyLoss", "NLLLoss"):
        target = r.generator.choice([0, 1, 2, -100], x.shape[:1] + x.shape[2:])
        target.flat[0] = 1
    if name == "CrossEntropyLoss":
        options["label_smoothing"] = r.choice([0.0, 0.2])
    elif name == "BCELoss":
        x = r.generator.uniform(0.1, 0.9, x.shape)
    elif name == "BCEWithLogitsLoss":
        options["pos_weight"] = r.generator.uniform(0.5, 2, x.shape[-1])
    elif name == "SmoothL1Loss":
        options["beta"] = r.choice([0.0, 0.5, 2.0])
    elif name == "KLDivLoss":
        options = {"reduction": r.choice(["batchmean", "none"])} | r.draw_flags("log_target")
    return Case(options, [x, target])


def draw_attention(r, name):
    batch_shape, (length, key_count) = r.choice([(), (1,), (3,)]), r.draw_sizes(2, 1, 3)
    options = r.draw_flags("batch_first", "bias") | {"dropout": 0.0}

    def draw_sequences(count, width=4):
        shape = (*batch_shape, count) if options["batch_first"] else (count, *batch_shape)
        return r.draw_array(*shape, width)

    def draw_masks(mask_name, padding_name, count):
        heads = r.choice([(), (2 * int(np.prod(batch_shape)),)])
        return {
            mask_name: r.draw_mask(*heads, length, count),
            padding_name: r.draw_mask(*batch_shape, count),
        }

    if name == "MultiheadAttention":
        kdim, vdim = r.choice([(4, 4), (3, 5)])
        inputs = [
            draw_sequences(length),
            draw_sequences(key_count, kdim),
            draw_sequences(key_count, vdim),
        ]
        # PyTorch's weights are NaN in a fully masked row, so masks are compared without them.
        keywords = r.choice(
            [
                r.draw_flags("average_attn_weights"),
                draw_masks("attn_mask", "key_padding_mask", key_count) | {"need_weights": False},
            ]
        )
        return Case(
            options | {"embed_dim": 4, "num_heads": 2, "kdim": kdim, "vdim": vdim}, inputs, keywords
        )
    options |= {"d_model": 4, "nhead": 2, "dim_feedforward": 3} | r.draw_flags("norm_first")
    options["activation"] = r.choice(["relu", "gelu"])
    if "Encoder" in name:
        mask_name = "src_mask" if "Layer" in name else "mask"
        return Case(
            options, [draw_sequences(length)], draw_masks(mask_name, "src_key_padding_mask", length)
        )
    keywords = draw_masks("tgt_mask", "tgt_key_padding_mask", length)
    keywords |= draw_masks("memory_mask", "memory_key_padding_mask", key_count)
    inputs = [draw_sequences(length), draw_sequences(key_count)]
    if name == "Transformer":
        options |= {"num_encoder_layers": 1, "num_decoder_layers": 1}
        keywords["src_mask"] = r.draw_mask(key_count, key_count)
        inputs.reverse()
    return Case(options, inputs, keywords)


def draw_recurrent(r, name):
    batch_shape, length = r.choice([(), (1,), (3,)]), r.randint(1, 4)
    options = {"input_size": 2, "hidden_size": 3} | r.draw_flags("bias")
    if name.startswith("RNN"):
        options["nonlinearity"] = r.choice(["tanh", "relu"])
    keywords, x_shape, state_shape = {}, batch_shape, batch_shape
    if not name.endswith("Cell"):
        options |= {"num_layers": r.randint(1, 2)} | r.draw_flags("batch_first", "bidirectional")
        x_shape = (*batch_shape, length) if options["batch_first"] else (length, *batch_shape)
        state_shape = (options["num_layers"] * (1 + options["bidirectional"]), *batch_shape)
        if batch_shape and r.random() < 0.7:
            keywords["lengths"] = r.generator.integers(1, length + 1, batch_shape)
    if name == "LSTM":
        options["proj_size"] = r.choice([0, 2])
    state = [r.draw_array(*state_shape, options.get("proj_size") or 3)]
    state += [r.draw_array(*state_shape, 3)] if name.startswith("LSTM") else []
    return Case(options, [r.draw_array(*x_shape, 2), *r.choice([[], state, state])], keywords)


SAMPLERS = {
    name: sampler
    for sampler, names in [
        (draw_elementwise, "ELU SiLU Softplus Softmax LogSoftmax Unflatten logsigmoid normalize"),
        (draw_elementwise, "ReLU LeakyReLU GELU Tanh Sigmoid Flatten PReLU Mish GLU"),
        (draw_convolution, "Conv1d Conv2d ConvTranspose1d ConvTranspose2d"),
        (draw_convolution, "conv1d conv2d conv_transpose1d conv_transpose2d"),
        (draw_pooling, "MaxPool1d MaxPool2d AvgPool1d AvgPool2d max_pool1d max_pool2d"),
        (draw_pooling, "avg_pool1d avg_pool2d AdaptiveAvgPool1d AdaptiveAvgPool2d"),
        (draw_pooling, "AdaptiveMaxPool1d AdaptiveMaxPool2d"),
        (draw_padding, "ConstantPad1d ConstantPad2d ZeroPad2d ReflectionPad1d ReflectionPad2d"),
        (draw_normalization, "InstanceNorm1d InstanceNorm2d"),
        (draw_upsampling, "Upsample"),
        (draw_normalization, "GroupNorm RMSNorm LayerNorm BatchNorm1d BatchNorm2d"),
        (draw_other, "Linear Embedding PixelShuffle linear embedding pad cosine_similarity"),
        (draw_loss, "MSELoss L1Loss HuberLoss SmoothL1Loss CrossEntropyLoss NLLLoss"),
        (draw_loss, "BCELoss BCEWithLogitsLoss KLDivLoss"),
        (draw_attention, "MultiheadAttention TransformerEncoderLayer TransformerDecoderLayer"),
        (draw_attention, "TransformerEncoder TransformerDecoder Transformer"),
        (draw_recurrent, "RNN LSTM GRU RNNCell LSTMCell GRUCell"),
    ]
    for name in names.split()
}
_PREFIXES_WITH_DTYPE = ("Conv", "Group", "RMS", "Layer", "Batch", "Multihead", "Transformer")
_PREFIXES_WITH_DTYPE += ("RNN", "LSTM", "GRU", "Linear", "Embedding", "Instance", "PReLU")


def draw_case(name, seed):
    return SAMPLERS[name](Sampler(seed), name)


def create_callable(name, options, library=nn, dtype=np.float64):
    """Return the layer or the function `name` of `library`, with `options` bound."""
    if name.islower():
        return lambda *inputs: getattr(library.functional, name)(*inputs, **options)
    if name in ("TransformerEncoder", "TransformerDecoder"):
        layer = create_callable(f"{name}Layer", options, library, dtype)
        return getattr(library, name)(layer, 2, library.LayerNorm(4, dtype=dtype))
    extra = {"dtype": dtype} if name.startswith(_PREFIXES_WITH_DTYPE) else {}
    return getattr(library, name)(**options, **extra)


def call_layer(layer, inputs, keywords):
    """Return the flat list of outputs. The inputs of an LSTM are x, h and c."""
    if type(layer).__name__.startswith("LSTM") and len(inputs) == 3:
        inputs = [inputs[0], tuple(inputs[1:])]
    return tg.tree_leaves(layer(*inputs, **keywords))
