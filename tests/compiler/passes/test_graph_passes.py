import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.graphs import list_ops, trace_graph
from tinygrad_ml import nn
from tinygrad_ml.compiler.passes.merge import merge_partial_writes
from tinygrad_ml.compiler.passes.scalar_bytecode import (
    MIN_BYTECODE_OP_COUNT,
    encode_scalar_bytecode,
)
from tinygrad_ml.compiler.passes.simplify import simplify_graph

X = np.linspace(0.5, 2, 12).reshape(4, 3)


@pytest.mark.parametrize(
    ("function", "expected_ops"),
    [
        (lambda x: tg.exp(x) + tg.exp(x), ["exp", "add"]),
        (lambda x: (tg.exp(x), tg.sin(x))[1], ["sin"]),
        (lambda x: tg.exp(x) * np.ones((4, 3)), ["exp"]),
        (lambda x: x**3, ["multiply", "multiply"]),
        (lambda x: x * 0.0, ["multiply"]),  # folding to 0 would lose NaN and infinity
    ],
)
def test_simplified_graph_has_expected_ops(function, expected_ops):
    assert list_ops(simplify_graph(trace_graph(function, X))) == expected_ops


def test_checks_precede_other_ops():
    order = list_ops(
        simplify_graph(trace_graph(lambda x, rows: tg.exp(x)[rows], X, np.array([0, 2])))
    )
    assert order.index("check") < order.index("exp")


def test_graph_formats_as_text():
    assert str(trace_graph(tg.exp, X)).splitlines() == [
        "v0: float64[4, 3] = input()",
        "v1: float64[4, 3] = exp(v0)",
        "port 1 <- v1",
    ]


def sum_over_rows(x, indices):
    rows = [tg.tanh(x[t]) * tg.sum(x[indices[t]]) for t in range(len(x))]
    return tg.sum(tg.stack(rows) ** 2)


def test_slice_gradients_merge_into_one_scatter_add():
    gradient, indices = tg.grad(sum_over_rows), np.array([[0, 0], [1, 3], [2, 1], [3, 3]])
    merged = list_ops(merge_partial_writes(simplify_graph(trace_graph(gradient, X, indices))))
    assert [merged.count(op) for op in ("join", "scatter")] == [1, 0]
    assert merged[-1] == "fused_scatter_add"
    np.testing.assert_allclose(tg.jit(gradient)(X, indices), gradient(X, indices), rtol=1e-12)


def test_join_with_other_uses_is_not_flattened():
    def join_twice(x):
        inner = tg.concatenate([x, 2 * x])
        return inner, tg.concatenate([inner, inner, x])

    for actual, expected in zip(tg.jit(join_twice)(X), join_twice(X), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_few_scalar_ops_are_not_encoded_as_bytecode():
    graph = trace_graph(lambda x: tg.tanh(x) * x, 0.5)
    assert encode_scalar_bytecode(graph) is graph


def test_many_scalar_ops_become_one_scalar_program():
    tg.seed(0)
    model = nn.scalar.MLP(2, [8, 8, 1], activation="tanh")

    def compute_gradients(x):
        loss = sum((model([x[0, 0], x[n, 1]]) - n) ** 2 for n in range(3))
        return tg.stack(tg.gradients(loss, model.parameters()))

    graph = simplify_graph(trace_graph(compute_gradients, X))
    assert list_ops(graph).count("multiply") > MIN_BYTECODE_OP_COUNT
    assert list_ops(encode_scalar_bytecode(graph)).count(
        "scalar_program"
    ) == 1 and "multiply" not in list_ops(encode_scalar_bytecode(graph))
    np.testing.assert_allclose(
        tg.jit(compute_gradients)(X).data, compute_gradients(X).data, rtol=1e-10
    )
