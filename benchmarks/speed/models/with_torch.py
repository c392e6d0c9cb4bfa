"""The models in PyTorch at its best: its own layers, fused Adam, and channels last."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from models import array_models, layer_models
from models.measurement import make_training_step, measure_step

LAYER_KINDS = "gpt", "lstm", "cnn", "ode"  # for the others, functional_call only adds overhead


def run_loop(function, carry, length):
    for _ in range(length):
        carry, _ = function(carry, None)
    return carry, None


xp = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sqrt", "exp", "log", "tanh", "relu", "clip")},
    **{name: getattr(torch, name) for name in ("diagonal", "eye", "zeros", "vmap")},
    grad=torch.func.grad,
    hessian=lambda function: torch.func.jacrev(torch.func.grad(function)),
    scan=run_loop,
    astype=torch.Tensor.to,
    softplus=nn.functional.softplus,
    log_softmax=partial(torch.log_softmax, dim=-1),
    one_hot=lambda labels, logits: labels[..., None] == torch.arange(logits.shape[-1]),
    cholesky=torch.linalg.cholesky,
    solve_lower=lambda a, b: torch.linalg.solve_triangular(a, b[:, None], upper=False),
    make_parameter=torch.from_numpy,
    make_causal_mask=nn.Transformer.generate_square_subsequent_mask,
    convert_module=lambda module: module.to(memory_format=torch.channels_last),
    get_dtype=partial(getattr, torch),
)


def measure_model(workload):
    torch.set_default_dtype(getattr(torch, workload.dtype))
    torch.set_flush_denormal(True)
    if workload.kind in LAYER_KINDS:
        function, weights = layer_models.bind_function(nn, xp, workload)
    else:
        function = array_models.bind_function(xp, workload)
        weights = array_models.transpose_matrices(workload, workload.make_weights())
        weights = {
            name: torch.tensor(array, requires_grad=workload.has_update)
            for name, array in weights.items()
        }
    step = make_training_step(torch.optim, workload, function, weights, fused=True)
    batches = [tuple(map(torch.from_numpy, batch)) for batch in workload.make_batches()]
    return measure_step(step, batches, torch.Tensor.numpy)
