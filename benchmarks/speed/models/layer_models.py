"""Each model from the layers of `nn`, which is tinygrad_ml's or PyTorch's."""

from functools import partial
from types import SimpleNamespace

from models import array_models

WEIGHTED_LAYERS = (
    "Linear",
    "Embedding",
    "LayerNorm",
    "TransformerEncoderLayer",
    "LSTM",
    "Conv2d",
    "BatchNorm2d",
)


def build_gpt(nn, xp, blocks, heads, head_width, tokens, symbols, batch):
    width, mask = heads * head_width, xp.make_causal_mask(tokens)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(symbols, width)
            self.positions = nn.Parameter(
                xp.zeros((tokens, width), dtype=self.embedding.weight.dtype)
            )
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(
                    width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(blocks)
            )
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, symbols)

        def forward(self, x):
            x = self.embedding(x) + self.positions
            for block in self.blocks:
                x = block(x, mask, is_causal=True)
            return self.head(self.norm(x)).reshape(-1, symbols)

    return GPT()


def build_lstm(nn, xp, inputs, units, steps, classes, batch):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(inputs, units, batch_first=True)
            self.head = nn.Linear(units, classes)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    return Classifier()


def build_cnn(nn, xp, blocks, channels, side, classes, batch):
    make_convolution = partial(nn.Conv2d, kernel_size=3, padding=1, bias=False)

    class ResidualBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.norm1 = make_convolution(channels, channels), nn.BatchNorm2d(channels)
            self.conv2, self.norm2 = make_convolution(channels, channels), nn.BatchNorm2d(channels)

        def forward(self, x):
            return (x + self.norm2(self.conv2(self.norm1(self.conv1(x)).relu()))).relu()

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = make_convolution(1, channels), nn.BatchNorm2d(channels)
            self.blocks = nn.Sequential(*(ResidualBlock() for _ in range(blocks)))
            self.head = nn.Linear(channels, classes)

        def forward(self, x):
            return self.head(self.blocks(self.norm(self.stem(x)).relu()).mean((2, 3)))

    return ResNet()


def build_ode(nn, xp, inputs, units, steps, batch):
    return nn.Sequential(nn.Linear(inputs, units), nn.Tanh(), nn.Linear(units, inputs))


def build_ensemble_member(nn, xp, networks, inputs, units, classes, batch):
    hidden_layers = nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU()
    return nn.Sequential(*hidden_layers, nn.Linear(units, classes))


def build_classifier(nn, xp, inputs, units, classes, batch):
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, classes))


def build_logistic_model(nn, xp, inputs, batch):
    return nn.Linear(inputs, 1, bias=False)


BUILDERS = {
    "gpt": build_gpt,
    "lstm": build_lstm,
    "cnn": build_cnn,
    "ode": build_ode,
    "ensemble": build_ensemble_member,
    "per_sample": build_classifier,
    "hessian": build_logistic_model,
}


def bind_function(nn, xp, workload):
    """Return a function as `array_models.bind_function` does, and the weights to pass to it."""
    dtype = xp.get_dtype(workload.dtype)
    typed_layers = {name: partial(getattr(nn, name), dtype=dtype) for name in WEIGHTED_LAYERS}
    model = BUILDERS[workload.kind](SimpleNamespace(vars(nn) | typed_layers), xp, **workload.shape)
    model, functional = xp.convert_module(model), nn.functional
    weights = {name: xp.make_parameter(array) for name, array in workload.make_weights().items()}
    if workload.kind != "ensemble":
        model.load_state_dict(weights, strict=False)  # buffers keep their initial values
        weights = dict(model.named_parameters())

    def compute_classifier_loss(weights, x, labels):
        return functional.cross_entropy(model(x), labels.reshape(-1))

    def compute_ode_loss(weights, x, targets):
        return array_models.compute_trajectory_loss(xp, workload.shape, model, x, targets)

    def compute_functional_loss(weights, x, labels):
        return functional.cross_entropy(xp.functional_call(model, weights, x), labels)

    def compute_ensemble_loss(weights, x, labels):
        return xp.vmap(lambda member: compute_functional_loss(member, x, labels))(weights).sum()

    def compute_clipped_gradients(weights, x, labels):
        return array_models.average_clipped_gradients(
            xp, compute_functional_loss, weights, x[:, None], labels[:, None]
        )

    def compute_hessian(weights, x, labels):
        def compute_loss(weight):
            logits = xp.functional_call(model, {"weight": weight}, x)[:, 0]
            return functional.binary_cross_entropy_with_logits(logits, xp.astype(labels, x.dtype))

        return [xp.hessian(compute_loss)(weights["weight"])]

    functions = {
        "ode": compute_ode_loss,
        "ensemble": compute_ensemble_loss,
        "per_sample": compute_clipped_gradients,
        "hessian": compute_hessian,
    }
    return functions.get(workload.kind, compute_classifier_loss), weights
