"""The models under `tg.jit`, through the public interface and with its defaults."""

from functools import partial
from types import SimpleNamespace

import numpy as np

import tinygrad_ml as tg
from models import array_models, layer_models
from models.measurement import make_training_step, measure_step
from tinygrad_ml import nn, optim

xp = SimpleNamespace(
    **{name: getattr(tg, name) for name in ("sqrt", "exp", "log", "tanh", "sigmoid", "softplus")},
    **{name: getattr(tg, name) for name in ("relu", "gelu", "where", "clip", "split", "diagonal")},
    **{name: getattr(tg, name) for name in ("grad", "hessian", "vmap", "scan", "functional_call")},
    astype=tg.astype,
    eye=np.eye,
    zeros=np.zeros,
    softmax=partial(tg.softmax, axis=-1),
    log_softmax=partial(tg.log_softmax, axis=-1),
    one_hot=lambda labels, logits: labels[..., None] == np.arange(logits.shape[-1]),
    convolve=partial(nn.functional.conv2d, padding=1),
    is_channels_last=False,
    cholesky=tg.linalg.cholesky,
    solve_lower=partial(tg.solve_triangular, lower=True),
    make_parameter=nn.Parameter,
    make_causal_mask=lambda size: ~np.tri(size, dtype=bool),
    convert_module=lambda module: module,
    get_dtype=np.dtype,
)


def make_step(workload, style):
    """Return the uncompiled step. `style` is "arrays" or "layers"."""
    if style == "layers":
        function, weights = layer_models.bind_function(nn, xp, workload)
    else:
        function = array_models.bind_function(xp, workload)
        weights = array_models.transpose_matrices(workload, workload.make_weights())
        weights = {name: nn.Parameter(array) for name, array in weights.items()}
    return make_training_step(optim, workload, function, weights)


def measure_model(workload, style):
    step = tg.jit(make_step(workload, style))
    return measure_step(step, workload.make_batches(), lambda result: result.data)


def measure_eager_model(workload, style):
    step = make_step(workload, style)
    return measure_step(step, workload.make_batches(), lambda result: result.data)
