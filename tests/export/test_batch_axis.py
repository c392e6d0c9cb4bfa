"""Uses of the batch size are right at every size, or are refused."""

import math

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.export.runtimes import BATCH_SIZES, draw_normal

LIMIT, SETTINGS = 20, {"batch_size": 37}
TABLE = tg.Value(draw_normal(300, 4))


def assign_column(x):
    y = x * 2
    y[:, 1] = x[:, 0]
    return y


SUPPORTED = {
    "size equal to the example's": lambda x: x.reshape(len(x), 4, 1) * np.arange(4) / 4,
    "flatten": lambda x: x.reshape(-1),
    "merge and split": lambda x: tg.tanh(x.reshape(-1, 2)).reshape(len(x), -1),
    "swap by reshaping": lambda x: x.reshape(4, -1),
    "mean": lambda x: x - x.mean(0),
    "mean of all": lambda x: x.mean(),
    "sample variance": lambda x: tg.var(tg.concatenate([x, x * x]), 0, ddof=1),
    "size as a factor": lambda x: x * x.shape[0] + (1 - 0.1 * len(x)),
    "reciprocal": lambda x: x * (1 / len(x)),
    "roots": lambda x: x * len(x) ** -0.5 + x / -math.sqrt(2 * len(x) + 1),
    "square": lambda x: x.sum() / (len(x) * (len(x) + 1)),
    "size as a result": lambda x: (len(x), x.size),
    "zeros": lambda x: tg.concatenate([x, np.zeros((len(x), 3), np.float32)], 1),
    "full": lambda x: tg.maximum(x, np.full(x.shape, -np.inf)) * np.full((len(x), 1), 1 / len(x)),
    "tiled row": lambda x: x + np.tile([1.0, 5.0, 2.0, 7.0], (len(x), 1)),
    "arange": lambda x: x * np.arange(len(x))[:, None],
    "scaled arange": lambda x: x[:, 0] * (np.arange(len(x), dtype=np.float32) / len(x)),
    "linspace": lambda x: x[:, 0] * np.linspace(0, 1, len(x)),
    "repeated arange": lambda x: x.ravel() * np.arange(len(x)).repeat(4),
    "tiled arange": lambda x: x.ravel() * np.tile(np.arange(len(x)), 4),
    "row indices": lambda x: x[np.arange(len(x)), x.argmax(1)],
    "take_along_axis": lambda x: tg.take_along_axis(x, tg.argsort(x), 1),
    "topk": lambda x: tg.topk(x, 2),
    "argmax over the batch": lambda x: x.argmax(0),
    "cumsum over the batch": lambda x: x.cumsum(0),
    "pairwise": lambda x: ((x[:, None] - x) ** 2).sum(-1).reshape(-1),
    "identity": lambda x: x @ x.T - 5 * np.eye(len(x)),
    "causal mask": lambda x: tg.softmax(tg.where(np.tri(len(x), dtype=bool), x @ x.T, -np.inf)),
    "slices": lambda x: (x[::-1], x[::2], x[:3], x[-1], x[len(x) - 1], x[-5::-1], x[4:0:-2]),
    "differences": lambda x: x[1:] - x[:-1],
    "padding": lambda x: tg.pad(x, 1),
    "prefix of a table": lambda x: x + TABLE[: len(x)],
    "assignment": assign_column,
    "gradient": tg.grad(lambda x: (x.mean(0) ** 2).sum() + x[:, 1:].max()),
    "equivalent branch": lambda x: x[0][None] * 2 if len(x) == 1 else x + x,
}


@pytest.mark.parametrize("example_size", [1, 4])
@pytest.mark.parametrize("name", SUPPORTED)
def test_use_of_the_batch_size_is_right_at_every_size(name, example_size, export):
    file = export(SUPPORTED[name], np.zeros((example_size, 4), np.float32))
    for size in (*BATCH_SIZES, 4, 50):
        file.assert_matches(SUPPORTED[name], draw_normal(size, 4))


REFUSED = {
    "branch on one row": lambda x: x * 2 if len(x) == 1 else x * 3,
    "other operation for one row": lambda x: tg.sin(x) if len(x) == 1 else tg.tanh(x),
    "branch on a small size": lambda x: x if len(x) < 3 else -x,
    "branch on a large size": lambda x: tg.tanh(x) if len(x) > 1000 else tg.sin(x),
    "branch on a setting": lambda x: x * (2 if SETTINGS["batch_size"] == len(x) else 3),
    "branch on the example's size": lambda x: x * (2 if len(x) == 4 else 3),
    "branch on one size": lambda x: x * (2 if len(x) == 77 else 3),
    "branch on a range": lambda x: x * (2 if 100 < x.shape[0] <= 128 else 3),
    "branch on a multiple": lambda x: x * (2 if len(x) % 48 else 3),
    "branch on a huge size": lambda x: x * (2 if len(x) > 50_000 else 3),
    "branch on a variable": lambda x: x * (2 if len(x) > LIMIT else 3) + TABLE[:100][: len(x)],
    "parity": lambda x: x + len(x) % 2,
    "clamped size": lambda x: x / min(len(x), 500),
    "logarithm": lambda x: x * math.log(len(x)),
    "half": lambda x: x[: len(x) // 2] * 2,
    "loop over rows": lambda x: tg.stack([row * 2 for row in x]),
    "list of rows": lambda x: [*x],
    "nonlinear constant": lambda x: x * np.sin(np.arange(len(x)))[:, None],
    "fixed size": lambda x: x.reshape(4, 2, 2),
    "NumPy's random numbers": lambda x: x + np.random.rand(4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_dependence_without_a_rule_is_refused(name, export):
    with pytest.raises(tg.CompileError, match=r"(?s)batch.*batch_axis=None.*\n  at ") as error:
        export(REFUSED[name], np.zeros((4, 4), np.float32))
    if name != "list of rows":
        assert f'"{name}": lambda' in str(error.value)


@pytest.mark.parametrize("name", ["loop over rows", "logarithm", "fixed size"])
def test_fixed_shapes_export_what_a_dynamic_axis_cannot(name, export):
    x = draw_normal(4, 4)
    file = export(REFUSED[name], x, batch_axis=None)
    assert [dim.dim_value for dim in file.model.graph.input[0].type.tensor_type.shape.dim] == [4, 4]
    file.assert_matches(REFUSED[name], x)


def test_squeeze_keeps_the_batch_axis_for_one_row(export):
    file = export(lambda x: x[:, :1].squeeze() * 2, draw_normal(1, 4))
    for size in BATCH_SIZES:
        x = draw_normal(size, 4)
        np.testing.assert_array_equal(file.run(x)[0], 2 * x[:, 0], strict=True)


def test_declared_shapes_name_only_the_batch_axis(export):
    file = export(lambda x: (x.T, x.ravel()), draw_normal(3, 3))
    graph = file.model.graph
    shapes = [
        [dim.dim_param or dim.dim_value or None for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.output)
    ]
    assert shapes == [["batch", 3], [3, "batch"], [None]]
