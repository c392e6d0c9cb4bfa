import ctypes
from unittest import mock

import numpy as np
import pytest
import scipy.linalg

import tinygrad_ml as tg
from tests.compiler.fuzz import CPUS, get_named_target, make_strided_copy, override_conditions
from tests.compiler.graphs import trace_graph
from tests.compiler.threads import force_thread_count
from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.ir.kernels import CallbackSignature
from tinygrad_ml.compiler.passes.algebra.share_factors import lu
from tinygrad_ml.compiler.runtime import callbacks, routines
from tinygrad_ml.compiler.runtime.factorizations import record_routine


def make_matrices(rng, *shape):
    """Return well-conditioned matrices that need pivoting."""
    size = shape[-1]
    return (rng.normal(size=(*shape, size)) / size**0.5 + 3 * np.eye(size))[
        ..., rng.permutation(size), :
    ]


def compute_all(a, b, weights):
    """Use every routine. The triangle that an operation must not read holds other numbers."""
    gram = a @ a.mT + 7 * np.triu(a, 1)
    factor, compute_vjp = tg.vjp(tg.linalg.cholesky, gram)
    triangles = factor + factor.mT
    return [
        factor,
        *compute_vjp(weights),
        tg.solve_triangular(triangles + np.triu(a, 1), b, lower=True),
        tg.solve_triangular(triangles + np.tril(a, -1), b),
        tg.solve_triangular(triangles, b, "T"),
        tg.linalg.solve(a, b),
        tg.linalg.solve(a.mT, b),
        tg.linalg.inv(a),
        tg.linalg.inv(a.mT),
        *tg.linalg.slogdet(a),
        tg.linalg.det(a.mT / 3),
    ]


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype", "cpu"),
    [
        ((1,), (1, 1), np.float64, None),
        ((3,), (3, 2), np.float32, None),
        ((8,), (8, 4), np.float64, None),
        ((2, 1, 5), (3, 5, 7), np.float32, None),
        ((20, 2), (2, 1), np.float64, None),
        ((50,), (50, 61), np.float32, None),
        ((203,), (203, 3), np.float64, None),
        *[((29,), (29, 30), dtype, cpu) for cpu, dtype in zip(CPUS, "fd", strict=True)],
    ],
)
def test_routines_match_lapack_without_calling_python(a_shape, b_shape, dtype, cpu):
    rng = np.random.default_rng(a_shape)
    a = make_matrices(rng, *a_shape)
    arrays = [x.astype(dtype) for x in (a, rng.normal(size=b_shape), rng.normal(size=a.shape))]
    with (
        override_conditions(cpu and get_named_target(cpu)),
        mock.patch.object(callbacks, "_run_forward", side_effect=AssertionError),
    ):
        compiled = tg.jit(compute_all)
        compiled(arrays[0][..., ::-1].copy(), *arrays[1:])  # leaves data in the workspaces
        results = compiled(*[make_strided_copy(x, rng) for x in arrays])
    tolerance = 2000 * np.finfo(dtype).eps
    for actual, expected in zip(results, compute_all(*arrays), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 10)


def test_parallel_routines_give_the_same_bits_with_any_thread_count(monkeypatch):
    monkeypatch.setattr(routines, "MIN_PARALLEL_MULTIPLY_ADD_COUNT", 1)
    rng, compiled = np.random.default_rng(0), tg.jit(compute_all)
    arrays = [make_matrices(rng, 2, 150), *rng.normal(size=(2, 2, 150, 150))]
    results = []
    for thread_count in (1, 2, 5):
        with force_thread_count(thread_count):
            results.append(compiled(*arrays))
    np.testing.assert_equal(results[1:], [results[0]] * 2)
    for actual, expected in zip(results[0], compute_all(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-13)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        tg.jit(tg.linalg.inv)(np.ones((150, 150)))


def test_lu_routine_matches_scipy():
    a = make_matrices(np.random.default_rng(0), 2, 9)
    actual, expected = np.zeros((2, 9, 11)), lu.forward(a)
    signature = CallbackSignature(lu, (), (), actual.shape)
    builder = record_routine(signature, [a], actual)
    callback = callbacks.Callback(None, [], builder.build())
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(callbacks.get_callback_kernel().address)
    assert run(ctypes.addressof(callback)) == 0
    np.testing.assert_allclose(actual[..., :-1], expected[..., :-1], atol=1e-13)
    np.testing.assert_allclose(actual[..., -1].prod(-1), expected[..., -1].prod(-1))


def get_outcome(function, a):
    try:
        return function(a)
    except np.linalg.LinAlgError as error:
        return str(error)


@pytest.mark.parametrize(
    "function",
    [
        np.linalg.cholesky,
        np.linalg.inv,
        np.linalg.det,
        lambda a: np.stack(np.linalg.slogdet(a)),
        lambda a: np.linalg.solve(a.T, a[0]),
        lambda a: tg.solve_triangular(a, a[::-1], check_finite=False),
        tg.grad(lambda a: np.sum(np.linalg.cholesky(a) * a[0, -1])),
    ],
    ids=["cholesky", "inv", "det", "slogdet", "solve", "solve_triangular", "cholesky_vjp"],
)
def test_degenerate_matrices_give_the_eager_error_or_result(function):
    rng, compiled = np.random.default_rng(0), tg.jit(lambda a: function(a))
    regular, columns = scipy.linalg.toeplitz([9.0, 3, 2, 1, 1]), rng.normal(size=(5, 3))
    matrices = [np.zeros((5, 5)), np.ones((5, 5)), -regular, columns @ columns.T]
    for value in (np.nan, np.inf, -np.inf):
        for index in ((0, 0), (4, 4), (3, 1), (0, 4)):
            matrices.append(regular.copy())
            matrices[-1][index] = value
    for a in matrices:
        for matrix in (a, regular):  # a rejected matrix must leave nothing behind
            with np.errstate(all="ignore"):
                expected, actual = get_outcome(function, matrix), get_outcome(compiled, matrix)
            if isinstance(expected, str):
                assert actual == expected
            else:
                np.testing.assert_allclose(actual, expected, 1e-12, 1e-14, err_msg=str(matrix))


def test_matrix_is_factored_once_for_its_solves_and_determinant():
    def compute_loss(a, b):
        return b @ np.linalg.solve(a, b) + np.linalg.slogdet(a)[1]

    graph = trace_graph(tg.value_and_grad(compute_loss), np.eye(3), np.ones(3))
    nodes = pipeline.optimize_graph(graph).nodes
    assert [n.static_params[0].name for n in nodes if n.op == "callback"].count("lu") == 1


def test_cholesky_has_correct_second_derivatives():
    rng = np.random.default_rng(0)
    a = make_matrices(rng, 2, 3)
    assert tg.gradcheck(tg.grad(lambda a: tg.sin(tg.linalg.cholesky(a)).sum()), a @ a.mT)


@pytest.mark.parametrize("solve", [tg.linalg.solve, tg.solve_triangular])
@pytest.mark.parametrize(("a_shape", "b_shape"), [((3,), (5, 3)), ((2, 3), (5, 4, 1, 3, 2))])
def test_vmap_shares_the_factors_of_an_unbatched_matrix(solve, a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, examples = make_matrices(rng, *a_shape), rng.normal(size=b_shape)
    batched = tg.vmap(solve, in_axes=(None, 0))
    nodes = trace_graph(batched, a, examples).nodes
    assert [node.args[0].shape for node in nodes if node.op == "callback"] == [a.shape]
    np.testing.assert_allclose(batched(a, examples), [solve(a, b) for b in examples], 1e-9)
