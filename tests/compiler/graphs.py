"""Builds graphs, programs and models for the tests of the compiler's passes."""

from unittest import mock

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn, optim
from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.ir.target import Target

AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+avx512f")


class _StopCompilation(BaseException):
    pass


def trace_graph(function, *args):
    """Return the graph of a call, before any pass."""
    with mock.patch.object(
        pipeline, "optimize_graph", side_effect=_StopCompilation
    ) as optimize_graph:
        try:
            tg.jit(function)(*args)
        except _StopCompilation:
            return optimize_graph.call_args.args[0]


def schedule_function(function, *args, target=AVX512):
    return pipeline.schedule_graph(pipeline.optimize_graph(trace_graph(function, *args)), target)


def list_ops(graph):
    return [node.op for node in graph.nodes if node.op not in ("input", "constant")]


def make_training_step(model, loss=nn.cross_entropy):
    optimizer = optim.Adam(model.parameters(), 0.01)

    def step(x, y):
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value

    return step


def make_random_network(seed, dtype=np.float64):
    """Return a dense or convolutional model of irregular sizes, and a batch for it."""
    rng = np.random.default_rng(seed)
    tg.seed(seed)

    def draw_size(maximum):
        return int(np.exp(rng.uniform(0, np.log(maximum))))

    batch_size, class_count = draw_size(70), 1 + draw_size(12)
    activation = str(rng.choice(["relu", "tanh", "sigmoid", "gelu"]))
    widths = [draw_size(150) for _ in range(rng.integers(1, 4))]
    shape, layers = (draw_size(150),), []
    if seed % 3 == 0:
        shape = (draw_size(5), 7 + draw_size(8), 7 + draw_size(8))
        pool = (nn.MaxPool2d, nn.AvgPool2d)[seed % 2](1 + draw_size(3), stride=draw_size(3))
        options = {"stride": draw_size(3), "padding": draw_size(3) - 1, "dtype": dtype}
        layers = [
            nn.Conv2d(shape[0], draw_size(20), draw_size(4), **options),
            nn.Tanh(),
            pool,
            nn.Flatten(),
        ]
    x = rng.normal(size=(batch_size, *shape)).astype(dtype)
    feature_count = nn.Sequential(*layers)(x).shape[1] if layers else shape[0]
    head = nn.MLP(feature_count, [*widths, class_count], activation=activation, dtype=dtype)
    return nn.Sequential(*layers, head), x, rng.integers(class_count, size=batch_size)
