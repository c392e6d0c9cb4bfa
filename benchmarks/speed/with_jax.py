"""JAX at its best: donated buffers, batches already on the device, and no shuffling."""

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from workloads import LEARNING_RATE

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
}


def make_initial_state(workload):
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    rng = np.random.default_rng(0)
    shapes = list(zip(workload.sizes, workload.sizes[1:], strict=False))
    if workload.kind == "lenet":
        shapes = [(5, 5, 1, 6), (5, 5, 6, 16), (400, 120), (120, 84), (84, 10)]
    if workload.kind == "rnn":
        shapes.insert(1, (workload.sizes[1], workload.sizes[1]))
    params = [
        [rng.uniform(-1, 1, s) / np.prod(shape[:-1]) ** 0.5 for s in (shape, shape[-1])]
        for shape in shapes
    ]
    return make_optimizer_state(workload, params)


def make_optimizer_state(workload, params):
    zeros = jax.tree.map(np.zeros_like, params)
    state = (params, zeros, zeros if workload.optimizer == "adam" else (), np.zeros(()))
    return jax.device_put(jax.tree.map(lambda array: array.astype(workload.dtype), state))


def forward(workload, params, x):
    if workload.kind == "rnn":
        (read, read_bias), (carry, carry_bias), (out, out_bias) = params
        state = jnp.tanh(x[:, 0] @ read + read_bias)
        for t in range(1, x.shape[1]):
            state = jnp.tanh(x[:, t] @ read + read_bias + state @ carry + carry_bias)
        return state @ out + out_bias
    if workload.kind == "lenet":
        x = x.transpose(0, 2, 3, 1)
        for (weight, bias), padding in zip(params[:2], ("SAME", "VALID"), strict=True):
            axes = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), padding, dimension_numbers=axes)
            n, height, width, channels = x.shape
            x = jax.nn.relu(x + bias).reshape(n, height // 2, 2, width // 2, 2, channels)
            x = x.max(axis=(2, 4))
        x, params = x.reshape(len(x), -1), params[2:]
    for weight, bias in params[:-1]:
        x = ACTIVATIONS[workload.activation](x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def make_step(workload):
    def loss_function(params, x, y):
        if workload.kind == "pinn":
            first_derivative = jax.grad(lambda x: forward(workload, params, x).sum())
            out = jax.grad(lambda x: first_derivative(x).sum())(x)
        else:
            out = forward(workload, params, x)
        if workload.loss == "mse":
            return jnp.mean((out - y) ** 2)
        return -jnp.mean(jnp.sum(jax.nn.log_softmax(out) * jax.nn.one_hot(y, out.shape[1]), 1))

    return make_training_step(workload, loss_function)


def make_training_step(workload, loss_function):
    def step(state, batch):
        params, first_moment, second_moment, t = state
        loss, grads = jax.value_and_grad(loss_function)(params, *batch)
        if workload.optimizer == "sgd":
            first_moment = jax.tree.map(lambda m, g: 0.9 * m + g, first_moment, grads)
            params = jax.tree.map(lambda p, m: p - LEARNING_RATE * m, params, first_moment)
            return (params, first_moment, second_moment, t), loss
        t = t + 1
        first_moment = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, grads)
        second_moment = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moment, grads)
        correction = jnp.sqrt(1 - 0.999**t)
        rate, epsilon = LEARNING_RATE * correction / (1 - 0.9**t), 1e-8 * correction
        params = jax.tree.map(
            lambda p, m, v: p - rate * m / (jnp.sqrt(v) + epsilon),
            params,
            first_moment,
            second_moment,
        )
        return (params, first_moment, second_moment, t), loss

    return step


def measure_fit(workload):
    state, step = make_initial_state(workload), make_step(workload)
    data = jax.device_put(tuple(workloads.split_batches(workload, *workload.make_data())))
    epoch = jax.jit(lambda state, data: jax.lax.scan(step, state, data), donate_argnums=0)

    def train(epochs):
        nonlocal state
        for _ in range(epochs):
            state, losses = epoch(state, data)
        return np.asarray(losses).mean()

    return workloads.time_epochs(train, len(data[0]))


def make_stateful_step(workload):
    state, step = make_initial_state(workload), jax.jit(make_step(workload), donate_argnums=0)

    def call(x, y):
        nonlocal state
        state, loss = step(state, (x, y))
        return loss

    return call, jax.device_put(
        list(zip(*workloads.split_batches(workload, *workload.make_data()), strict=True))
    )


def measure_compiled_step(workload):
    return workloads.time_steps(*make_stateful_step(workload))


def measure_first_step(workload):
    step, batches = make_stateful_step(workload)
    yield workloads.time_call(lambda: step(*batches[0]).item()) * 1e3


def measure_predict(workload, rows):
    params, compiled = (
        make_initial_state(workload)[0],
        jax.jit(lambda params, x: forward(workload, params, x)),
    )
    return workloads.time_prediction(lambda x: np.asarray(compiled(params, x)), workload, rows)
