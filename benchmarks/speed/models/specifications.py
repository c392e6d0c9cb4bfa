"""The shapes, data, initial weights and arithmetic cost of each model, for every library.

Weights have PyTorch's names and layouts.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

STANDARD_SHAPES = {
    "gpt": {"blocks": 4, "heads": 4, "head_width": 32, "tokens": 64, "symbols": 65, "batch": 12},
    "gpt_small": {
        "blocks": 4,
        "heads": 4,
        "head_width": 16,
        "tokens": 16,
        "symbols": 27,
        "batch": 32,
    },
    "lstm": {"inputs": 8, "units": 64, "steps": 200, "classes": 4, "batch": 32},
    "cnn": {"blocks": 2, "channels": 16, "side": 28, "classes": 10, "batch": 64},
    "ode": {"inputs": 2, "units": 32, "steps": 250, "batch": 16},
    "ensemble": {"networks": 64, "inputs": 2, "units": 16, "classes": 2, "batch": 32},
    "per_sample": {"inputs": 64, "units": 64, "classes": 10, "batch": 128},
    "hessian": {"inputs": 100, "batch": 200},
    "gp": {"inputs": 2, "batch": 100},
}
BATCH_COUNT = 4


@dataclass(frozen=True)
class ModelWorkload:
    name: str
    shape: dict
    optimizer: str = "adam"  # or "sgd", which has momentum 0.9
    dtype: str = "float32"

    def __str__(self):
        sizes = " ".join(f"{key}={size}" for key, size in self.shape.items())
        return f"{self.name} {sizes} optimizer={self.optimizer} dtype={self.dtype}"

    @property
    def kind(self):
        return self.name.removesuffix("_small")

    @property
    def has_update(self):
        return self.kind not in ("per_sample", "hessian")

    @property
    def has_layers(self):
        return self.kind != "gp"

    def make_weights(self):
        rng, weights = np.random.default_rng(0), {}
        shapes = SPECIFICATIONS[self.kind](**self.shape).weight_shapes
        for name, shape in shapes.items():
            fan_in = math.prod(shape[1:]) if len(shape) == 4 else shape[-1]
            if "norm" in name:
                weights[name] = np.full(shape, name.endswith("weight"), self.dtype)
            else:
                weights[name] = (rng.uniform(-1, 1, shape) / fan_in**0.5).astype(self.dtype)
        return weights

    def make_batches(self):
        """Return a list of (inputs, targets)."""
        rng, specification = np.random.default_rng(1), SPECIFICATIONS[self.kind](**self.shape)

        def sample_array(shape, class_count=None):
            if class_count is not None:
                return rng.integers(0, class_count, shape)
            return rng.normal(size=shape).astype(self.dtype)

        return [
            (sample_array(*specification.inputs), sample_array(*specification.targets))
            for _ in range(BATCH_COUNT)
        ]

    def count_flops(self):
        """Of one call's matrix products, by the cheapest method."""
        return 2 * SPECIFICATIONS[self.kind](**self.shape).multiply_adds


@dataclass(frozen=True)
class Specification:
    weight_shapes: dict
    inputs: tuple  # the shape and, for integers, their upper bound
    targets: tuple
    multiply_adds: int


def get_layer_shapes(name, *weight_shape):
    return {f"{name}.weight": weight_shape, f"{name}.bias": weight_shape[:1]}


def get_mlp_shapes(*sizes):
    """Of a Sequential with an activation between its linear layers."""
    shapes = {}
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        shapes |= get_layer_shapes(2 * index, outputs, inputs)
    return shapes


def specify_gpt(blocks, heads, head_width, tokens, symbols, batch):
    width = heads * head_width
    shapes = {"embedding.weight": (symbols, width), "positions": (tokens, width)}
    for block in (f"blocks.{index}" for index in range(blocks)):
        shapes[f"{block}.self_attn.in_proj_weight"] = (3 * width, width)
        shapes[f"{block}.self_attn.in_proj_bias"] = (3 * width,)
        shapes |= get_layer_shapes(f"{block}.self_attn.out_proj", width, width)
        shapes |= get_layer_shapes(f"{block}.linear1", 4 * width, width)
        shapes |= get_layer_shapes(f"{block}.linear2", width, 4 * width)
        shapes |= get_layer_shapes(f"{block}.norm1", width)
        shapes |= get_layer_shapes(f"{block}.norm2", width)
    shapes |= get_layer_shapes("norm", width) | get_layer_shapes("head", symbols, width)
    count = 3 * batch * tokens * width * (blocks * (12 * width + 2 * tokens) + symbols)
    return Specification(shapes, ((batch, tokens), symbols), ((batch, tokens), symbols), count)


def specify_lstm(inputs, units, steps, classes, batch):
    shapes = {
        "lstm.weight_ih_l0": (4 * units, inputs),
        "lstm.weight_hh_l0": (4 * units, units),
        "lstm.bias_ih_l0": (4 * units,),
        "lstm.bias_hh_l0": (4 * units,),
    } | get_layer_shapes("head", classes, units)
    count = batch * units * (4 * steps * (2 * inputs + 3 * units) + 3 * classes)
    return Specification(shapes, ((batch, steps, inputs),), ((batch,), classes), count)


def specify_cnn(blocks, channels, side, classes, batch):
    shapes = {"stem.weight": (channels, 1, 3, 3)} | get_layer_shapes("norm", channels)
    for index in range(blocks):
        for layer in (1, 2):
            shapes[f"blocks.{index}.conv{layer}.weight"] = (channels, channels, 3, 3)
            shapes |= get_layer_shapes(f"blocks.{index}.norm{layer}", channels)
    shapes |= get_layer_shapes("head", classes, channels)
    count = batch * channels * (9 * side * side * (2 + 6 * blocks * channels) + 3 * classes)
    return Specification(shapes, ((batch, 1, side, side),), ((batch,), classes), count)


def specify_ode(inputs, units, steps, batch):
    count = 3 * 4 * steps * batch * 2 * inputs * units
    states = ((batch, inputs),)
    return Specification(get_mlp_shapes(inputs, units, inputs), states, states, count)


def specify_ensemble(networks, inputs, units, classes, batch):
    shapes = get_mlp_shapes(inputs, units, units, classes)
    shapes = {name: (networks, *shape) for name, shape in shapes.items()}
    count = networks * batch * units * (2 * inputs + 3 * units + 3 * classes)
    return Specification(shapes, ((batch, inputs),), ((batch,), classes), count)


def specify_per_sample(inputs, units, classes, batch):
    shapes, count = (
        get_mlp_shapes(inputs, units, classes),
        batch * units * (2 * inputs + 3 * classes),
    )
    return Specification(shapes, ((batch, inputs),), ((batch,), classes), count)


def specify_hessian(inputs, batch):
    count = batch * inputs * (inputs + 1)
    return Specification({"weight": (1, inputs)}, ((batch, inputs),), ((batch,), 2), count)


def specify_gp(inputs, batch):
    shapes = {"log_lengths": (inputs,), "log_scale": (1,), "log_noise": (1,)}
    return Specification(shapes, ((batch, inputs),), ((batch,),), batch**3 // 2)


SPECIFICATIONS = {
    "gpt": specify_gpt,
    "lstm": specify_lstm,
    "cnn": specify_cnn,
    "ode": specify_ode,
    "ensemble": specify_ensemble,
    "per_sample": specify_per_sample,
    "hessian": specify_hessian,
    "gp": specify_gp,
}


def make_model_workload(name, optimizer="adam", dtype="float32", **sizes):
    """Return the standard workload `name`, with `sizes` in place of its own."""
    return ModelWorkload(name, STANDARD_SHAPES[name] | sizes, optimizer, dtype)


def sample_model_workload(name, rng):
    """Scale each size by 0.4 to 1.6, uniformly in the log. One batch in eight has a single row."""
    sizes = {
        key: max(round(size * math.exp(rng.uniform(math.log(0.4), math.log(1.6)))), min(size, 2))
        for key, size in STANDARD_SHAPES[name].items()
    }
    if rng.random() < 1 / 8:
        sizes["batch"] = 1
    optimizer = str(rng.choice(["adam", "sgd"], p=[0.75, 0.25]))
    dtype = str(rng.choice(["float32", "float64"], p=[0.75, 0.25]))
    return make_model_workload(name, optimizer, dtype, **sizes)
