import numpy as np

import tinygrad_ml as tg
from tests.compiler.graphs import (
    trace_graph,
)
from tinygrad_ml.compiler.passes.fuse import fuse_statements
from tinygrad_ml.compiler.passes.lower import lower_graph

X = np.ones((40, 24), np.float32)


def list_kernel_ops(function, *args):
    kernels = fuse_statements(*lower_graph(trace_graph(function, *args))).kernels
    return [[statement.op for statement in kernel.statements] for kernel in kernels]


def test_views_emit_no_statement():
    assert list_kernel_ops(lambda x: tg.exp(x.T[::2].reshape(3, 4, 40)), X) == [["exp"]]


def test_epilogue_fuses_into_matmul():
    assert list_kernel_ops(lambda x: tg.relu(x @ x.T + x[:, 0]), X) == [["dot", "add", "relu"]]


def test_producer_does_not_fuse_into_matmul():
    assert list_kernel_ops(lambda x: tg.exp(x) @ x.T, X) == [["exp"], ["dot"]]
