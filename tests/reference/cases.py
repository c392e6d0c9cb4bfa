"""Small programs that run on either library. Each takes a `Library` and returns arrays by name."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

EXPECTED_PATH = Path(__file__).parent / "expected.safetensors"


class Library(NamedTuple):
    nn: Any
    functional: Any
    optim: Any
    clipping: Any
    float64: Any
    leaf: Callable  # converts an array to a leaf that requires a gradient
    constant: Callable
    array: Callable  # copies to NumPy
    compile: Callable


def draw_normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape)  # the stream that NumPy never changes


def draw_integers(high, *shape):
    return np.random.RandomState(0).randint(high, size=shape)


COTANGENT_DATA = draw_normal(1000, seed=99)  # drawn here, outside any compiled function


def load_fixed_weights(lib, model):
    state = {}
    for seed, (name, old) in enumerate(sorted(model.state_dict().items()), 1):
        data = 0.5 * np.asarray(draw_normal(*old.shape, seed=seed))
        if name.endswith(("running_var", "num_batches_tracked")):
            data = 2 + np.round(abs(data))
        state[name] = lib.constant(np.asarray(data))
    model.load_state_dict(state)
    return model


def get_state(lib, model):
    return {name: lib.array(array) for name, array in model.state_dict().items()}


def compute_output_and_gradients(lib, function, inputs, parameters=()):
    """Floats in `inputs` get a gradient, from a sum that weights each output differently."""
    inputs = [lib.leaf(x) if x.dtype == float else lib.constant(x) for x in inputs]

    def forward_and_backward():
        output = function(*inputs)
        cotangent = COTANGENT_DATA[: math.prod(output.shape)].reshape(tuple(output.shape))
        (output * lib.constant(cotangent)).sum().backward()
        return output

    results = {"output": lib.array(lib.compile(forward_and_backward)())}
    for name, leaf in [*enumerate(inputs), *parameters]:
        if getattr(leaf, "requires_grad", False):
            results[f"{name}.grad"] = lib.array(leaf.grad)
    return results


# Layers

LAYERS_WITH_DTYPE = ("Linear", "Conv2d", "Embedding", "LayerNorm", "BatchNorm1d", "BatchNorm2d")
ROWS, IMAGES = draw_normal(5, 3), draw_normal(2, 2, 6, 5)


def make_layer(lib, class_name, *args, **options):
    dtype = {"dtype": lib.float64} if class_name in LAYERS_WITH_DTYPE else {}
    return getattr(lib.nn, class_name)(*args, **options, **dtype)


def make_layer_case(x, class_name, *args, training=True, **options):
    def run(lib):
        model = load_fixed_weights(lib, make_layer(lib, class_name, *args, **options)).train(
            training
        )
        results = compute_output_and_gradients(lib, model, [x], model.named_parameters())
        buffers = get_state(lib, model) if class_name.startswith("BatchNorm") else {}
        return results | buffers

    return run


LAYERS = {
    "linear": make_layer_case(ROWS, "Linear", 3, 4),
    "linear, one row, no bias": make_layer_case(draw_normal(3), "Linear", 3, 2, False),
    "linear, three axes": make_layer_case(draw_normal(2, 4, 3), "Linear", 3, 2),
    **{
        class_name: make_layer_case(ROWS, class_name)
        for class_name in ("ReLU", "GELU", "Tanh", "Sigmoid", "Softplus")
    },
    "leaky relu": make_layer_case(ROWS, "LeakyReLU", 0.2),
    "gelu by tanh": make_layer_case(ROWS, "GELU", "tanh"),
    "flatten": make_layer_case(draw_normal(2, 3, 2, 2), "Flatten", 1, 2),
    "dropout in eval mode": make_layer_case(ROWS, "Dropout", training=False),
    "conv": make_layer_case(IMAGES, "Conv2d", 2, 3, 3),
    "conv, stride and padding": make_layer_case(IMAGES, "Conv2d", 2, 3, (3, 2), (2, 3), (1, 2)),
    "conv, same, even kernel": make_layer_case(IMAGES, "Conv2d", 2, 1, (2, 4), padding="same"),
    "conv, dilation, groups": make_layer_case(IMAGES, "Conv2d", 2, 4, 2, dilation=(2, 3), groups=2),
    "conv, one image, no bias": make_layer_case(IMAGES[0], "Conv2d", 2, 2, 1, 2, bias=False),
    "max pool": make_layer_case(IMAGES, "MaxPool2d", 2),
    "max pool, overlap and padding": make_layer_case(IMAGES - 3, "MaxPool2d", 3, 2, 1),
    "mean pool": make_layer_case(IMAGES, "AvgPool2d", (2, 3)),
    "mean pool, overlap and padding": make_layer_case(IMAGES, "AvgPool2d", 3, (1, 2), 1),
    "embedding": make_layer_case(draw_integers(5, 3, 4), "Embedding", 5, 3),
    "embedding with padding": make_layer_case(draw_integers(5, 3, 4), "Embedding", 5, 3, -2),
    "layer norm": make_layer_case(ROWS, "LayerNorm", 3),
    "layer norm, two axes, bare": make_layer_case(
        draw_normal(2, 3, 4), "LayerNorm", (3, 4), 0.1, False
    ),
    "batch norm": make_layer_case(ROWS, "BatchNorm1d", 3),
    "batch norm in eval mode": make_layer_case(ROWS, "BatchNorm1d", 3, training=False),
    "batch norm, plain mean": make_layer_case(
        draw_normal(2, 3, 4), "BatchNorm1d", 3, 0.1, None, False
    ),
    "batch norm, untracked": make_layer_case(
        ROWS, "BatchNorm1d", 3, track_running_stats=False, training=False
    ),
    "batch norm of images": make_layer_case(IMAGES, "BatchNorm2d", 2),
}


# Attention and losses


def make_function_case(name, *inputs, **options):
    def run(lib):
        converted = {
            k: lib.constant(v) if isinstance(v, np.ndarray) else v for k, v in options.items()
        }
        return compute_output_and_gradients(
            lib, partial(getattr(lib.functional, name), **converted), inputs
        )

    return run


make_attention_case = partial(
    make_function_case,
    "scaled_dot_product_attention",
    draw_normal(2, 2, 3, 4, seed=1),
    draw_normal(2, 2, 5, 4, seed=2),
    draw_normal(2, 2, 5, 2, seed=3),
)
TARGETS, LABELS, SIGNS = (
    draw_normal(5, 3, seed=1),
    draw_integers(3, 5),
    2 * draw_integers(2, 5, 3) - 1,
)
PROBABILITIES = np.exp(TARGETS) / np.exp(TARGETS).sum(1, keepdims=True)
WEIGHTS = np.array([0.5, 1.0, 3.0])
make_cross_entropy_case = partial(make_function_case, "cross_entropy", ROWS)
make_binary_case = partial(
    make_function_case, "binary_cross_entropy_with_logits", 3 * ROWS, PROBABILITIES
)

FUNCTIONS = {
    "attention": make_attention_case(),
    "attention, causal, scaled": make_attention_case(is_causal=True, scale=0.3),
    "attention, one query blind": make_attention_case(np.tri(3, 5, -1, bool)),
    "attention, added mask": make_attention_case(draw_normal(2, 1, 3, 5)),
    "cross-entropy": make_cross_entropy_case(LABELS),
    "cross-entropy, weighted": make_cross_entropy_case(LABELS, weight=WEIGHTS),
    "cross-entropy, smoothed": make_cross_entropy_case(LABELS, weight=WEIGHTS, label_smoothing=0.2),
    "cross-entropy, each row": make_cross_entropy_case(LABELS, weight=WEIGHTS, reduction="none"),
    "cross-entropy, soft": make_cross_entropy_case(
        PROBABILITIES, weight=WEIGHTS, label_smoothing=0.1
    ),
    "cross-entropy, summed": make_cross_entropy_case(LABELS, reduction="sum"),
    "binary cross-entropy": make_binary_case(),
    "binary cross-entropy, weighted": make_binary_case(pos_weight=WEIGHTS, reduction="none"),
    "squared error": make_function_case("mse_loss", ROWS, TARGETS),
    "absolute error": make_function_case("l1_loss", ROWS, TARGETS, reduction="sum"),
    "huber": make_function_case("huber_loss", ROWS, TARGETS, delta=0.7, reduction="none"),
    "hinge": make_function_case("hinge_loss", ROWS, SIGNS),
    "perceptron": make_function_case("perceptron_loss", ROWS, SIGNS),
}


# Optimisers, schedules and clipping


def make_optimizer_case(class_name, *, schedules=(), clip=None, frozen_step_count=0, **options):
    """Ten steps on a nonconvex loss. `unused` gets no gradient."""

    def run(lib):
        params = weight, initially_frozen, unused = [
            lib.leaf(draw_normal(*shape)) for shape in [(2, 3), (3,), (2,)]
        ]
        optimizer = getattr(lib.optim, class_name)(params, lr=0.1, **options)
        schedulers = [getattr(lib.optim, name)(optimizer, *args) for name, *args in schedules]

        @lib.compile
        def step(x):
            optimizer.zero_grad()
            ((weight * x + initially_frozen).sin() + 0.3 * weight * weight).sum().backward()
            norm = clip and getattr(lib.clipping, clip[0])(params, *clip[1:])
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
            return norm

        trajectory = []
        for step_index in range(10):
            initially_frozen.requires_grad = step_index >= frozen_step_count
            norm = step(lib.constant(draw_normal(2, 3, seed=step_index + 1)))
            extras = [scheduler.get_last_lr() for scheduler in schedulers[-1:]] + (
                [] if norm is None else [norm]
            )
            trajectory.append(np.concatenate([lib.array(part).ravel() for part in params + extras]))
        return {"path": np.array(trajectory)}

    return run


STEPS = {
    "sgd": make_optimizer_case("SGD"),
    "sgd, momentum, decay": make_optimizer_case(
        "SGD", momentum=0.9, weight_decay=0.1, frozen_step_count=3
    ),
    "sgd, nesterov": make_optimizer_case("SGD", momentum=0.8, nesterov=True),
    "adam": make_optimizer_case("Adam"),
    "adam, decay": make_optimizer_case(
        "Adam", betas=(0.5, 0.9), eps=0.01, weight_decay=0.1, frozen_step_count=3
    ),
    "adamw": make_optimizer_case("AdamW"),
    "rmsprop": make_optimizer_case("RMSprop"),
    "rmsprop, all options": make_optimizer_case(
        "RMSprop", alpha=0.9, eps=0.01, weight_decay=0.1, momentum=0.5, centered=True
    ),
    "step schedule": make_optimizer_case("SGD", schedules=[("StepLR", 3, 0.5)]),
    "cosine past its trough": make_optimizer_case(
        "AdamW", schedules=[("CosineAnnealingLR", 4, 0.01)]
    ),
    "two schedules": make_optimizer_case(
        "SGD", schedules=[("ExponentialLR", 0.9), ("CosineAnnealingLR", 12)]
    ),
    "clipped norm": make_optimizer_case("SGD", clip=("clip_grad_norm_", 2.5)),
    "clipped 1-norm": make_optimizer_case("SGD", clip=("clip_grad_norm_", 6.0, 1.0)),
    "clipped largest": make_optimizer_case("SGD", clip=("clip_grad_norm_", 1.5, np.inf)),
    "clipped values": make_optimizer_case("SGD", clip=("clip_grad_value_", 0.5)),
}


# Whole networks


class TrainingCase(NamedTuple):
    layers: list
    x: np.ndarray
    y: np.ndarray
    loss: str
    optimizer: str
    options: dict
    epochs: int = 10
    batch_size: int = 8

    def prepare(self, lib):
        model = lib.nn.Sequential(*[make_layer(lib, *description) for description in self.layers])
        load_fixed_weights(lib, model)
        optimizer = getattr(lib.optim, self.optimizer)(model.parameters(), **self.options)
        return model, getattr(lib.functional, self.loss), optimizer

    def make_batches(self):
        split_indices = range(self.batch_size, len(self.x), self.batch_size)
        return list(
            zip(np.split(self.x, split_indices), np.split(self.y, split_indices), strict=True)
        )

    def __call__(self, lib):
        model, loss_function, optimizer = self.prepare(lib)

        @lib.compile
        def step(x, y):
            optimizer.zero_grad()
            loss = loss_function(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        batches = [map(lib.constant, batch) for batch in self.make_batches() * self.epochs]
        losses = [lib.array(step(*batch)) for batch in batches]
        return {"losses": np.reshape(losses, (self.epochs, -1))} | get_state(lib, model)


TRAINING_CASES = {
    "classifier": TrainingCase(
        [("Linear", 5, 9), ("ReLU",), ("Linear", 9, 3)],
        *(draw_normal(27, 5), draw_integers(3, 27), "cross_entropy", "Adam", {"lr": 0.02}),
    ),
    "regression": TrainingCase(
        [("Linear", 2, 7), ("Tanh",), ("Linear", 7, 4), ("Sigmoid",), ("Linear", 4, 1)],
        *(
            draw_normal(24, 2),
            draw_normal(24, 1, seed=1),
            "mse_loss",
            "SGD",
            {"lr": 0.05, "momentum": 0.9},
        ),
    ),
    "images": TrainingCase(
        [("Conv2d", 1, 3, 3, 1, 1, 1, 1, False), ("BatchNorm2d", 3), ("ReLU",), ("MaxPool2d", 2)]
        + [("Conv2d", 3, 2, 2), ("AvgPool2d", 2, 1), ("Flatten",), ("Linear", 4, 3)],
        *(draw_normal(16, 1, 6, 8), draw_integers(3, 16), "cross_entropy", "AdamW", {"lr": 0.02}),
    ),
    "tokens": TrainingCase(
        [("Embedding", 6, 4), ("LayerNorm", 4), ("GELU",), ("Flatten",), ("Linear", 12, 2)],
        *(draw_integers(6, 16, 3), draw_normal(16, 2), "huber_loss", "RMSprop", {"lr": 0.01}),
    ),
}

CASES = LAYERS | FUNCTIONS | STEPS | TRAINING_CASES
