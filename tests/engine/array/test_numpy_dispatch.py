import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, special, stats

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value

M = np.array([[1.0, 2.0], [3.0, 0.5]])

NUMPY_CALLS = {
    "fliplr": np.fliplr,
    "flipud": np.flipud,
    "matrix_transpose": np.matrix_transpose,
    "real": lambda x: np.real(np.conj(+x)),
    "exp2": np.exp2,
    "reciprocal": np.reciprocal,
    "degrees": lambda x: np.deg2rad(x) + np.rad2deg(x),
    "float_power": lambda x: np.float_power(x, 2),
    "amax": lambda x: np.amax(x) - np.amin(np.fabs(x)),
    "outer of a ufunc": lambda x: np.subtract.outer(x, x[0]),
    "multi_dot": lambda x: np.linalg.multi_dot([x, M, np.linalg.matmul(x, x)]),
    "default keywords": lambda x: np.sum(np.sort(x, kind="stable"), 0, out=None),
    "array first": lambda x: M @ x + M * x - M / x + M**x,
}


@pytest.mark.parametrize("f", NUMPY_CALLS.values(), ids=NUMPY_CALLS)
def test_numpy_call_dispatches(f):
    assert_allclose(f(Value(M)).data, f(M))
    assert_derivatives_match(lambda x: np.sum(np.sin(0.01 * f(x))), [M])


@pytest.mark.parametrize("container_type", [list, tuple, np.array, pd.Series])
def test_any_container_on_the_left_is_a_constant(container_type):
    x = Value([1.0, 1.0])
    (container_type([2, 3]) * x).sum().backward()
    assert_array_equal(x.grad, [2, 3])


def test_nondifferentiable_functions_return_numpy_results():
    x = Value(M)
    assert np.allclose(x, M) and np.shape(x) == (2, 2) and np.argmax(x) == 2
    assert_array_equal(np.nonzero(x), np.nonzero(M))


@pytest.mark.parametrize(
    "f, message",
    [
        (np.linalg.eig, "np.linalg.eig is not supported.*no complex numbers"),
        (lambda x: x * 1j, "complex numbers are not supported"),
        (lambda x: x @ sparse.csr_array(M), "sparse arrays are not supported"),
        (lambda x: sparse.csr_array(M) @ x, "Sparse arrays are not supported"),
        (lambda x: Value(sparse.csr_array(M)), "sparse arrays are not supported"),
        (np.fft.fft, "fft is not supported.*no FFTs"),
        (special.dawsn, "dawsn is not supported"),
        (np.subtract.reduce, "subtract.reduce is not supported"),
        (lambda x: np.add.at(M.copy(), 0, x[0]), r"x.at\[indices\].add"),
        (lambda x: np.fill_diagonal(x, 0), "np.diag_indices"),
        (lambda x: special.jv(x, 1.0), "differentiable only in its last argument"),
        (lambda x: np.exp(x, where=True), "does not support where="),
        (lambda x: np.nansum(x, where=True), "where"),
        (lambda x: np.sum(x, out=np.zeros(())), "out"),
        (lambda x: np.add(M, x, out=M.copy()), "without dropping its gradient"),
        (lambda x: np.quantile(x, 0.5, weights=M), "np.quantile on Values got .* 'weights'"),
        (np.asarray, "would drop its gradient"),
        (lambda x: np.array([x, x]), "tg.array or tg.stack"),
        (lambda x: np.ma.array(M) * x, "masked array would drop"),
        (M.dot, "array @ value"),
        (lambda x: x.sum(dim=0), "write axis="),
        (lambda x: tg.mean(x, 0, keepdim=True), "write keepdims="),
        (lambda x: x.softmax(dim=0), "write axis="),
    ],
)
def test_unsupported_call_raises_with_its_name(f, message):
    with pytest.raises(TypeError, match=message):
        f(Value(M))


def test_a_value_becomes_an_array_where_no_gradient_is_lost():
    assert_array_equal(np.asarray(Value(M).detach()), M)
    total = np.zeros((2, 2))
    with tg.no_grad():
        total += Value(M)
    assert_array_equal(total, M, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.float_power(x, 2),
        lambda x: np.float_power(x, -x),
        lambda x: np.float_power(1e30, x),
        np.fabs,
        np.rint,
    ],
)
def test_compiled_float_ufunc_has_numpys_dtype(f, dtype):
    x = np.array([1, 2, 3], dtype)
    assert_allclose(tg.jit(f)(x), f(x), rtol=1e-12, strict=True)


def test_float_power_of_float32_value_is_float64_with_float32_gradient():
    x = Value(np.float32([1e30]))
    result = np.float_power(x, 2)
    result.sum().backward()
    assert_allclose(result.data, np.float_power(x.data, 2), strict=True)
    assert_allclose(x.grad, 2 * x.data, strict=True)


@pytest.mark.parametrize("transform", [tg.grad, tg.jit], ids=["grad", "jit"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (special.logsumexp, "use tg.logsumexp"),
        (linalg.expm, "use tg.expm"),
        (linalg.det, "use np.linalg.det"),
        (linalg.cho_factor, "np.linalg.cholesky"),
        (stats.norm.logpdf, "use tg.distributions"),
        (np.fft.fft, "no FFTs"),
    ],
    ids=["logsumexp", "expm", "det", "cho_factor", "logpdf", "fft"],
)
def test_untracked_library_function_raises_with_its_replacement(function, message, transform):
    with pytest.raises((TypeError, tg.CompileError), match=message):
        transform(lambda x: function(x))(M)
