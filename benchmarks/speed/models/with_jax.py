"""The models in JAX at its best: `lax.scan`, `vmap`, donated buffers, and channels last."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from with_jax import make_optimizer_state, make_training_step

from models import array_models
from models.measurement import measure_step

xp = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("sqrt", "exp", "log", "tanh", "where", "clip")},
    **{name: getattr(jnp, name) for name in ("split", "diagonal", "eye", "astype")},
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "softplus", "softmax")},
    **{name: getattr(jax, name) for name in ("grad", "hessian", "vmap")},
    scan=jax.lax.scan,
    gelu=partial(jax.nn.gelu, approximate=False),
    log_softmax=jax.nn.log_softmax,
    one_hot=lambda labels, logits: jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype),
    convolve=partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    ),
    is_channels_last=True,
    cholesky=partial(jnp.linalg.cholesky, symmetrize_input=False),
    solve_lower=partial(jax.scipy.linalg.solve_triangular, lower=True),
)


def measure_model(workload):
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    function, batches = array_models.bind_function(xp, workload), workload.make_batches()
    weights = array_models.transpose_matrices(workload, workload.make_weights())
    if workload.kind == "cnn":
        weights = {k: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for k, w in weights.items()}
        batches = [(x.transpose(0, 2, 3, 1), labels) for x, labels in batches]
    batches = jax.device_put(batches)
    if not workload.has_update:
        # A list keeps the order of the weights, which JAX would sort by name.
        compiled = jax.jit(
            lambda arrays, x, y: function(dict(zip(weights, arrays, strict=True)), x, y)
        )
        return measure_step(
            partial(compiled, jax.device_put([*weights.values()])), batches, np.asarray
        )
    state = make_optimizer_state(workload, weights)
    compiled = jax.jit(make_training_step(workload, function), donate_argnums=0)

    def step(*batch):
        nonlocal state
        state, loss = compiled(state, batch)
        return [loss]

    return measure_step(step, batches, np.asarray)
