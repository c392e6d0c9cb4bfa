"""Each model as a function of (weights, inputs, targets), from the array operations of `xp`.

`xp` is a namespace that each library fills with its own functions.
"""

import math
from functools import partial

import numpy as np

CLIP_NORM = 1.0


def transpose_matrices(workload, weights):
    """Store the matrices of linear layers as (inputs, outputs), for `x @ weight`."""
    matrix_rank = 3 if workload.kind == "ensemble" else 2
    return {
        name: np.ascontiguousarray(weight.mT)
        if weight.ndim == matrix_rank and name not in ("embedding.weight", "positions")
        else weight
        for name, weight in weights.items()
    }


def apply_linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def normalize(xp, x, axes):
    centered = x - x.mean(axis=axes, keepdims=True)
    return centered / xp.sqrt((centered * centered).mean(axis=axes, keepdims=True) + 1e-5)


def compute_cross_entropy(xp, logits, labels):
    return -(xp.log_softmax(logits) * xp.one_hot(labels, logits)).sum(axis=-1).mean()


def compute_gpt_loss(xp, shape, weights, tokens, targets):
    def apply_norm(name, x):
        return normalize(xp, x, -1) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["embedding.weight"][tokens] + weights["positions"]
    mask = np.tri(shape["tokens"], dtype=bool)
    for block in (f"blocks.{index}" for index in range(shape["blocks"])):
        projected = apply_norm(f"{block}.norm1", x) @ weights[f"{block}.self_attn.in_proj_weight"]
        projected = projected + weights[f"{block}.self_attn.in_proj_bias"]
        query, key, value = (
            part.reshape(*tokens.shape, shape["heads"], -1).swapaxes(1, 2)
            for part in xp.split(projected, 3, axis=-1)
        )
        scores = xp.where(mask, query @ key.mT / shape["head_width"] ** 0.5, -math.inf)
        attended = (xp.softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape)
        x = x + apply_linear(weights, f"{block}.self_attn.out_proj", attended)
        hidden = xp.gelu(apply_linear(weights, f"{block}.linear1", apply_norm(f"{block}.norm2", x)))
        x = x + apply_linear(weights, f"{block}.linear2", hidden)
    return compute_cross_entropy(xp, apply_linear(weights, "head", apply_norm("norm", x)), targets)


def compute_lstm_loss(xp, shape, weights, x, labels):
    bias = weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]

    def advance_state(state, row):
        hidden, cell = state
        gates = row @ weights["lstm.weight_ih_l0"] + hidden @ weights["lstm.weight_hh_l0"] + bias
        input_gate, forget_gate, candidate, output_gate = xp.split(gates, 4, axis=-1)
        cell = xp.sigmoid(forget_gate) * cell + xp.sigmoid(input_gate) * xp.tanh(candidate)
        return (xp.sigmoid(output_gate) * xp.tanh(cell), cell), None

    zeros = np.zeros((shape["batch"], shape["units"]), x.dtype)
    (hidden, _), _ = xp.scan(advance_state, (zeros, zeros), x.swapaxes(0, 1))
    return compute_cross_entropy(xp, apply_linear(weights, "head", hidden), labels)


def compute_cnn_loss(xp, shape, weights, x, labels):
    image_axes, channel_shape = ((1, 2), (-1,)) if xp.is_channels_last else ((2, 3), (-1, 1, 1))

    def apply_convolution(convolution, norm, x):
        x = normalize(xp, xp.convolve(x, weights[f"{convolution}.weight"]), (0, *image_axes))
        scale, shift = weights[f"{norm}.weight"], weights[f"{norm}.bias"]
        return x * scale.reshape(channel_shape) + shift.reshape(channel_shape)

    x = xp.relu(apply_convolution("stem", "norm", x))
    for block in (f"blocks.{index}" for index in range(shape["blocks"])):
        hidden = xp.relu(apply_convolution(f"{block}.conv1", f"{block}.norm1", x))
        x = xp.relu(x + apply_convolution(f"{block}.conv2", f"{block}.norm2", hidden))
    return compute_cross_entropy(xp, apply_linear(weights, "head", x.mean(axis=image_axes)), labels)


def compute_trajectory_loss(xp, shape, compute_velocity, x, targets):
    """Integrate over one unit of time with the classical Runge-Kutta method."""
    dt = 1 / shape["steps"]

    def advance_state(x, _):
        k1 = compute_velocity(x)
        k2 = compute_velocity(x + dt / 2 * k1)
        k3 = compute_velocity(x + dt / 2 * k2)
        k4 = compute_velocity(x + dt * k3)
        return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    x, _ = xp.scan(advance_state, x, length=shape["steps"])
    return ((x - targets) ** 2).mean()


def apply_mlp(activation, weights, x):
    for index in range(0, len(weights) - 2, 2):
        x = activation(apply_linear(weights, index, x))
    return apply_linear(weights, len(weights) - 2, x)


def compute_ode_loss(xp, shape, weights, x, targets):
    return compute_trajectory_loss(xp, shape, partial(apply_mlp, xp.tanh, weights), x, targets)


def compute_ensemble_loss(xp, shape, weights, x, labels):
    weights = {name: array[:, None] if "bias" in name else array for name, array in weights.items()}
    return compute_cross_entropy(xp, apply_mlp(xp.relu, weights, x), labels) * shape["networks"]


def average_clipped_gradients(xp, compute_row_loss, weights, x, labels):
    def compute_clipped_gradient(row, label):
        grads = xp.grad(compute_row_loss)(weights, row, label)
        norm = xp.sqrt(sum((grad * grad).sum() for grad in grads.values()))
        scale = CLIP_NORM / xp.clip(norm, CLIP_NORM, None)
        return {name: grad * scale for name, grad in grads.items()}

    grads = xp.vmap(compute_clipped_gradient)(x, labels)
    return [grads[name].mean(axis=0) for name in weights]


def compute_clipped_gradients(xp, shape, weights, x, labels):
    def compute_row_loss(weights, row, label):
        return compute_cross_entropy(xp, apply_mlp(xp.relu, weights, row), label)

    return average_clipped_gradients(xp, compute_row_loss, weights, x, labels)


def compute_logistic_hessian(xp, shape, weights, x, labels):
    def compute_loss(weight):
        logits = x @ weight
        return (xp.softplus(logits) - xp.astype(labels, x.dtype) * logits).mean()

    return [xp.hessian(compute_loss)(weights["weight"][:, 0])]


def compute_gp_loss(xp, shape, weights, x, targets):
    """The negative log marginal likelihood, with a squared-exponential kernel."""
    scaled = x / xp.exp(weights["log_lengths"])
    distances = ((scaled[:, None] - scaled[None]) ** 2).sum(axis=-1)
    noise = xp.exp(weights["log_noise"]) * xp.eye(shape["batch"], dtype=x.dtype)
    factor = xp.cholesky(xp.exp(weights["log_scale"] - distances / 2) + noise)
    whitened = xp.solve_lower(factor, targets)
    return (whitened * whitened).sum() / 2 + xp.log(xp.diagonal(factor)).sum()


FUNCTIONS = {
    "gpt": compute_gpt_loss,
    "lstm": compute_lstm_loss,
    "cnn": compute_cnn_loss,
    "ode": compute_ode_loss,
    "ensemble": compute_ensemble_loss,
    "per_sample": compute_clipped_gradients,
    "hessian": compute_logistic_hessian,
    "gp": compute_gp_loss,
}


def bind_function(xp, workload):
    """Return a function of (weights, inputs, targets): the loss, or a list of derivatives."""
    return partial(FUNCTIONS[workload.kind], xp, workload.shape)
