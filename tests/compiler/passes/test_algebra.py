import math

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.fuzz import check_products, override_conditions
from tests.compiler.graphs import list_ops, trace_graph
from tinygrad_ml.compiler import pipeline

RNG = np.random.default_rng(0)
U, V = RNG.normal(size=(2, 50, 40)).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_random_products_match_eager(seed):
    check_products(seed)


def get_largest_size(function, *args):
    graph = pipeline.optimize_graph(trace_graph(function, *args))
    return max(math.prod(node.shape) for node in graph.nodes)


def compute_outer_products(u, v):
    return tg.vmap(tg.outer)(u, v)


def compute_squared_norms(u, v):
    return (compute_outer_products(u, v) ** 2).sum((1, 2))


def compute_norms(u, v):
    return tg.linalg.norm(compute_outer_products(u, v).reshape(len(u), -1), axis=1)


def compute_weighted_mean(u, v):
    return (compute_outer_products(u, v) * v[:, :1, None]).mean(0)


def compute_clipped_concatenation(u, v):
    rows = np.concatenate([compute_outer_products(u, v).reshape(len(u), -1), v], axis=1)
    return (rows / np.maximum(np.sqrt((rows * rows).sum(1, keepdims=True)), 1)).sum(0)


FACTORED_FUNCTIONS = [
    compute_squared_norms,
    compute_norms,
    compute_weighted_mean,
    compute_clipped_concatenation,
    lambda u, v: (u[:, :, None] * v.T[None]).sum(1).sum(1),
]


@pytest.mark.parametrize("function", FACTORED_FUNCTIONS, ids=lambda function: function.__name__)
def test_outer_products_are_not_materialized(function):
    assert get_largest_size(function, U, V) <= 50 * 50
    compiled = tg.jit(function)
    for special_value in (1.0, 0.0, np.inf, np.nan):
        u, v = U.copy(), V.copy()
        u[3, 4], v[3, 5] = special_value, 0
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(compiled(u, v), function(u, v), 1e-4, 1e-4)


@pytest.mark.parametrize("function", [compute_squared_norms, compute_norms])
@pytest.mark.parametrize(("u_scale", "v_scale"), [(1e-25, 1e25), (1e-25, 1e10), (1e15, 1e15)])
def test_norms_of_outer_products_have_the_eager_range(function, u_scale, v_scale):
    u, v = U * u_scale, V * v_scale
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(tg.jit(function)(u, v), function(u, v), 1e-5)


def test_matrix_chain_is_applied_to_the_vector_first():
    a, b, vector = RNG.normal(size=(200, 30)), RNG.normal(size=(30, 200)), RNG.normal(size=200)

    def apply_chain(a, b, vector):
        return a @ b @ vector

    assert get_largest_size(apply_chain, a, b, vector) == a.size
    np.testing.assert_allclose(tg.jit(apply_chain)(a, b, vector), a @ b @ vector, 1e-10)


@pytest.mark.parametrize(
    "function",
    [lambda d, x, v: d @ x @ v, lambda d, x, v: (d @ x).mean(1), lambda d, x, v: v @ (x.T @ d.T)],
    ids=["vector", "mean", "transposed"],
)
def test_difference_operator_keeps_its_accuracy_on_offset_data(function):
    rng = np.random.default_rng(0)
    args = np.diff(np.eye(200), axis=0), rng.normal(1e4, size=(200, 300)), rng.random(300)
    args = [arg.astype(np.float32) for arg in args]
    expected = function(*[arg.astype(np.float64) for arg in args])
    assert abs(tg.jit(function)(*args) - expected).max() < 1e-5 * abs(expected).max()


def test_square_of_a_cancelling_sum_is_not_multiplied_out():
    a = np.repeat(RNG.normal(size=(500, 1)), 2, axis=1) * [1, -1 - 1e-9]
    b = np.repeat(RNG.normal(size=(1, 500)), 2, axis=0)
    actual = tg.jit(lambda a, b: ((a @ b) ** 2).sum())(a, b)
    np.testing.assert_allclose(actual, 1e-18 * (a[:, 0] ** 2).sum() * (b[0] ** 2).sum(), 1e-5)


@pytest.mark.parametrize("special_values", [(1, 1), (np.inf, 1), (np.inf, -np.inf), (np.nan, 1)])
def test_jacobian_needs_no_product_with_the_identity(special_values):
    def compute_jacobian(x, w):
        return tg.jacobian(lambda w: tg.sin(x @ w))(w)

    def multiply_identity(x):
        return np.eye(len(x), dtype=x.dtype) @ x

    graph = pipeline.optimize_graph(trace_graph(compute_jacobian, U, V[0]))
    assert sum(op in ("contract", "matmul") for op in list_ops(graph)) == 1  # x @ w
    x = U.copy()
    x[3:5, 7] = special_values
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tg.jit(multiply_identity)(x), multiply_identity(x))
        actual, expected = tg.jit(compute_jacobian)(x, V[0]), compute_jacobian(x, V[0])
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("variable_count", "partition_seed"), [(100, None), (131, 0)])
def test_hessian_of_a_linear_model_is_half_of_one_matrix_product(variable_count, partition_seed):
    x, w = RNG.normal(size=(200, variable_count)), RNG.normal(size=variable_count) / 10

    def compute_hessian(x, w):
        def compute_loss(w):
            return tg.nn.binary_cross_entropy_with_logits(x @ w, np.arange(200.0) % 2)

        return tg.hessian(compute_loss)(w)

    ops = list_ops(pipeline.optimize_graph(trace_graph(compute_hessian, x, w)))
    assert (ops.count("triangular_contract"), ops.count("callback")) == (1, 1)
    compiled, probabilities = tg.jit(compute_hessian), 1 / (1 + np.exp(-x @ w))
    with override_conditions(partition_seed=partition_seed), np.errstate(all="ignore"):
        expected = x.T * probabilities * (1 - probabilities) @ x / 200
        np.testing.assert_allclose(compiled(x, w).data, expected, atol=1e-14)
        x[3, 4] = np.inf
        np.testing.assert_allclose(compiled(x, w).data, compute_hessian(x, w).data, atol=1e-14)
