"""Generates varied healthy networks with their data, and injects each kind of fault into them."""

from dataclasses import dataclass

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
}
ROW_COUNT, TOKEN_COUNT, SEQUENCE_LENGTH = 192, 12, 6


class Network(nn.Module):
    """A stem for the kind of input, a stack of blocks, and a linear head."""

    input_kind = "table"

    def __init__(self, rng, feature_count, output_count, activation, depth):
        self.width = width = int(rng.choice([16, 24, 32, 64]))
        self.activation = ACTIVATIONS[activation]
        self.stem = self.make_stem(feature_count)
        self.blocks = [self.make_block(rng) for _ in range(depth)]
        self.head = nn.Linear(width, output_count)
        self.final = nn.Identity()

    def make_stem(self, feature_count):
        return nn.Linear(feature_count, self.width)

    def get_target(self):
        """Return a layer whose output goes straight into an activation."""
        return self.blocks[-1][0]

    def pool(self, hidden):
        return hidden

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = block(hidden)
        return self.final(self.head(self.pool(hidden)))


class Plain(Network):
    def make_block(self, rng):
        dropout = [nn.Dropout(0.2)] if rng.random() < 0.3 else []
        return nn.Sequential(nn.Linear(self.width, self.width), self.activation(), *dropout)


class BatchNormalized(Network):
    def make_block(self, rng):
        layers = nn.Linear(self.width, self.width), nn.BatchNorm1d(self.width), self.activation()
        return nn.Sequential(*layers)

    def get_target(self):
        return self.blocks[-1][1]


class Convolutional(Network):
    input_kind = "image"

    def make_stem(self, feature_count):
        self.channel_count = self.width // 4
        return nn.Conv2d(1, self.channel_count, 3, padding=1)

    def make_block(self, rng):
        count = self.channel_count
        return nn.Sequential(nn.Conv2d(count, count, 3, padding=1), self.activation())

    def pool(self, hidden):
        return (
            hidden.reshape(-1, self.channel_count, 2, 2, 2, 2).mean((3, 5)).reshape(-1, self.width)
        )


class Embedded(Plain):
    input_kind = "tokens"

    def make_stem(self, feature_count):
        linear = nn.Linear(4 * SEQUENCE_LENGTH, self.width)
        return nn.Sequential(nn.Embedding(TOKEN_COUNT, 4, padding_idx=0), nn.Flatten(), linear)


class ResidualBlock(nn.Module):
    def __init__(self, width, activation, is_normalized, is_zero_initialized):
        self.norm = nn.LayerNorm(width) if is_normalized else nn.Identity()
        self.inner, self.outer = nn.Linear(width, width), nn.Linear(width, width)
        self.activation = activation()
        if is_zero_initialized:
            self.outer.weight.data = 0.0

    def forward(self, x):
        return x + self.outer(self.activation(self.inner(self.norm(x))))


class Residual(Network):
    def make_block(self, rng):
        return ResidualBlock(self.width, self.activation, rng.random() < 0.5, rng.random() < 0.3)

    def get_target(self):
        return self.blocks[-1].inner


class AttentionBlock(ResidualBlock):
    def __init__(self, width, activation):
        super().__init__(width, activation, is_normalized=True, is_zero_initialized=False)
        self.projections = [nn.Linear(width, width) for _ in range(3)]
        self.attention_norm = nn.LayerNorm(width)

    def forward(self, x):
        operands = (projection(self.attention_norm(x)) for projection in self.projections)
        return super().forward(x + nn.scaled_dot_product_attention(*operands, is_causal=True))


class Attention(Residual):
    input_kind = "tokens"

    def make_stem(self, feature_count):
        embedding = nn.Embedding(TOKEN_COUNT, self.width)
        embedding.weight.data *= 0.02 if self.width > 24 else 1.0
        return embedding

    def make_block(self, rng):
        return AttentionBlock(self.width, self.activation)

    def pool(self, hidden):
        return hidden.mean(1)


class FunctionalBlock(nn.Module):
    """A user's layer, with bare parameters and an activation that is a function call."""

    def __init__(self, rng, width, activation):
        self.weight = nn.Parameter(rng.normal(size=(width, width)) / width**0.5)
        self.bias = nn.Parameter(np.zeros(width))
        functions = {nn.ReLU: lambda x: np.maximum(x, 0), nn.Tanh: np.tanh, nn.Sigmoid: tg.sigmoid}
        self.function = functions.get(activation, lambda x: x * x.sigmoid())

    def forward(self, x):
        return self.function(x @ self.weight + self.bias)


class Functional(Network):
    def make_block(self, rng):
        return FunctionalBlock(rng, self.width, self.activation)

    def get_target(self):
        return self.blocks[-1]


class RecurrentCell(nn.Module):
    def __init__(self, width, activation):
        self.input, self.state = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.activation = activation()

    def forward(self, x):
        states = [self.activation(self.input(x[:, 0]))]
        for index in range(1, x.shape[1]):
            states.append(self.activation(self.input(x[:, index]) + self.state(states[-1])))
        return tg.stack(states, axis=1)


class Recurrent(Network):
    input_kind = "sequence"

    def make_block(self, rng):
        return RecurrentCell(self.width, self.activation)

    def get_target(self):
        return self.blocks[-1].input

    def pool(self, hidden):
        return hidden[:, -1]


class GatedBlock(nn.Module):
    def __init__(self, width, activation):
        self.value, self.gate = nn.Linear(width, width), nn.Linear(width, width)
        self.activation = activation()

    def forward(self, x):
        return self.activation(self.value(x)) * self.gate(x).sigmoid()


class Gated(Network):
    def make_block(self, rng):
        return GatedBlock(self.width, self.activation)

    def get_target(self):
        return self.blocks[-1].value


class Bottleneck(Network):
    def make_block(self, rng):
        wide = 2 * self.width
        layers = nn.Linear(self.width, wide), self.activation(), nn.Linear(wide, self.width)
        return nn.Sequential(*layers)


class NormalizedConvolutional(Convolutional):
    def make_block(self, rng):
        convolution, activation = super().make_block(rng)
        return nn.Sequential(convolution, nn.BatchNorm2d(self.channel_count), activation)

    def get_target(self):
        return self.blocks[-1][1]


class PostNormalized(Network):
    def make_block(self, rng):
        layers = nn.Linear(self.width, self.width), self.activation(), nn.LayerNorm(self.width)
        return nn.Sequential(*layers)


# The thresholds of `diagnose` were chosen on the first list only.
DEVELOPMENT = [Plain, BatchNormalized, Convolutional, Embedded, Residual, Attention, Functional]
HELD_OUT = [Recurrent, Gated, Bottleneck, NormalizedConvolutional, PostNormalized]
# The architectures, with their subclasses, that get the vanishing and exploding faults.
GRADIENT_FAULT_BASES = (Plain, Convolutional, Functional, Recurrent, Gated, Bottleneck)


@dataclass
class Case:
    model: Network
    x: np.ndarray
    y: np.ndarray
    loss: object
    optimizer: optim.Optimizer
    description: str

    def diagnose(self):
        return tg.diagnose(self.model, self.x, self.y, loss=self.loss, optimizer=self.optimizer)


def _make_data(rng, input_kind, task):
    feature_count = int(rng.choice([2, 5, 20]))
    if input_kind == "tokens":
        x = rng.integers(TOKEN_COUNT, size=(ROW_COUNT, SEQUENCE_LENGTH))
        features = rng.normal(size=(TOKEN_COUNT, 4))[x].mean(1)
    else:
        shape = {"image": (1, 4, 4), "sequence": (4, feature_count)}.get(
            input_kind, (feature_count,)
        )
        draw = [rng.standard_normal, rng.random, lambda size: rng.laplace(size=size)][
            rng.integers(3)
        ]
        x = draw((ROW_COUNT, *shape)).astype(np.float32)
        features = x.reshape(ROW_COUNT, -1)
    features = (features - features.mean(0)) / features.std(0)
    hidden = np.tanh(features @ rng.normal(size=(features.shape[1], 6)) / features.shape[1] ** 0.5)
    class_count = int(rng.choice([2, 3, 10]))
    scores = hidden @ rng.normal(size=(6, class_count))
    scores += rng.choice([0, 0.3]) * rng.normal(size=scores.shape)
    if task == "classification":
        return x, scores.argmax(1), nn.cross_entropy, feature_count, class_count
    if task == "binary":
        y = (scores[:, 0] > 0).astype(float)
        return x, y, nn.binary_cross_entropy_with_logits, feature_count, 1
    loss = [nn.mse_loss, nn.huber_loss][rng.integers(2)]
    return x, scores[:, 0] / scores[:, 0].std(), loss, feature_count, 1


def is_applicable(code, architecture):
    if code in ("vanishing_gradient", "exploding_gradient"):
        return issubclass(architecture, GRADIENT_FAULT_BASES)
    return code != "unscaled_input" or architecture.input_kind != "tokens"


def make_case(architecture, seed, code=None, epoch_counts=(0, 0, 5, 40)):
    """Return a network with the fault `code`, or a healthy one. Some are trained first."""
    rng = np.random.default_rng([seed, *f"{architecture.__name__}{code}".encode()])
    tg.seed(int(rng.integers(1 << 30)))
    activations = {
        "dead_units": ["relu"],
        "saturated_units": ["tanh", "sigmoid"],
        "exploding_gradient": ["relu", "leaky_relu", "gelu"],
    }
    activation = str(rng.choice(activations.get(code, ["relu", *ACTIVATIONS])))
    tasks = ["classification", "binary", "regression"]
    task = str(rng.choice(tasks[:2] if code == "double_softmax" else tasks))
    depth = int(rng.integers(1, 3 if activation == "sigmoid" else 4))
    epoch_count = int(rng.choice(epoch_counts))
    if code == "vanishing_gradient" and rng.random() < 0.5:
        activation, depth, epoch_count = "sigmoid", int(rng.integers(7, 12)), 0
    elif code in ("vanishing_gradient", "exploding_gradient"):
        depth = int(rng.integers(4, 8))
    x, y, loss, feature_count, output_count = _make_data(rng, architecture.input_kind, task)
    model = architecture(rng, feature_count, output_count, activation, depth)
    optimizer = [
        lambda: optim.Adam(model.parameters(), lr=rng.choice([1e-3, 3e-3, 1e-2])),
        lambda: optim.SGD(model.parameters(), lr=rng.choice([0.01, 0.05])),
        lambda: optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        lambda: optim.AdamW(model.parameters(), lr=3e-3),
    ][rng.integers(4)]()
    if epoch_count:
        options = {"epochs": epoch_count, "batch_size": 64, "jit": False, "progress": False}
        tg.fit(model, x, y, loss=loss, optimizer=optimizer, **options)
    description = (
        f"{architecture.__name__} seed={seed} {activation} depth={depth} {task} "
        f"epochs={epoch_count} {type(optimizer).__name__}"
    )
    case = Case(model, x, y, loss, optimizer, description)
    if code is not None:
        _inject_fault(case, code, rng, is_deep_sigmoid=activation == "sigmoid" and depth > 6)
    return case


def _inject_fault(case, code, rng, is_deep_sigmoid):
    model, target = case.model, case.model.get_target()
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    match code:
        case "dead_units":
            count = int(np.ceil(target.bias.size * rng.choice([0.5, 0.8, 1.0])))
            target.bias.data[:count] = -rng.uniform(30, 100)
        case "saturated_units":
            target.weight.data *= rng.uniform(100, 300)
            target.bias.data *= 100
        case "vanishing_gradient" if not is_deep_sigmoid:
            for matrix in matrices:
                matrix.data *= rng.uniform(0.02, 0.1)
        case "exploding_gradient":
            for matrix in matrices:
                matrix.data = rng.normal(size=matrix.shape) * rng.uniform(1, 2)
        case "unused_parameter":
            if rng.random() < 0.5:
                model.extra = nn.Linear(3, 3)
            else:
                model.blocks.insert(0, nn.Sequential(lambda x: x.detach()))
        case "non_finite":
            variant = rng.integers(4)
            if variant == 0:
                target.weight.data.flat[0] = rng.choice([np.nan, np.inf])
            elif variant == 1:
                case.y = np.where(np.arange(ROW_COUNT) == 7, np.nan, case.y)
            elif variant == 2:
                model.blocks.insert(0, nn.Sequential(lambda x: (x - x.mean()).log()))
            else:
                model.final = nn.Sequential(lambda x: x + (x - x.detach()).sqrt())
        case "double_softmax":
            is_binary = model.head.out_features == 1
            model.final = nn.Sigmoid() if is_binary else nn.Sequential(tg.softmax)
        case "learning_rate_too_high":
            is_adam = isinstance(case.optimizer, optim.Adam)
            case.optimizer.lr = 10 ** (rng.uniform(0, 1) if is_adam else rng.uniform(1, 2))
        case "unscaled_input":
            one_column = np.where(np.arange(case.x.shape[-1]) == 1, 1000, 1)
            case.x = [case.x * 255, case.x + 100, case.x * one_column, case.x * 1e-3][
                rng.integers(4)
            ]
