"""Derivatives of the decompositions at repeated eigenvalues and at deficient rank."""

import numpy as np
import pytest
from numpy.linalg import eigh, eigvalsh, lstsq, norm, pinv, qr, svd, svdvals
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value

RNG = np.random.default_rng(0)
ROTATION, WEIGHTS = qr(RNG.normal(size=(3, 3))).Q, RNG.normal(size=(3, 3))
DIRECTION = WEIGHTS + WEIGHTS.T
REPEATED = {
    "identity": np.eye(3),
    "zero": np.zeros((3, 3)),
    "diagonal": np.diag([1.0, 1.0, 2.0]),
    "rotated": ROTATION @ np.diag([1.0, 1.0, 2.0]) @ ROTATION.T,
    "rank one": np.diag([0.0, 0.0, 2.0]),
    "rotated rank one": ROTATION @ np.diag([0.0, 0.0, 2.0]) @ ROTATION.T,
}
for_each_matrix = pytest.mark.parametrize("a", REPEATED.values(), ids=REPEATED)


def compute_slopes(f, a):
    """Return the derivative along DIRECTION in reverse mode, forward mode and compiled."""
    reverse, compiled = (np.sum(g(a) * DIRECTION) for g in (tg.grad(f), tg.jit(tg.grad(f))))
    return np.array([reverse, tg.jvp(f, (a,), (DIRECTION,))[1], compiled])


def estimate_slope(f, a):
    return (f(a + 1e-6 * DIRECTION) - f(a - 1e-6 * DIRECTION)) / 2e-6


def reconstruct_from_eigh(a):
    values, vectors = eigh(a)
    return ((vectors * values) @ vectors.T)[0, 1]


def reconstruct_from_svd(a):
    u, s, vh = svd(a)
    return ((u * s) @ vh)[0, 1]


def sum_spectral_functions(a):
    return np.exp(eigh(a)[0]).sum() + np.prod(eigvalsh(a) + 1) + np.cos(svd(a).S).sum()


@for_each_matrix
def test_symmetric_function_of_repeated_values_has_its_derivative(a):
    expected = estimate_slope(sum_spectral_functions, a)
    assert_allclose(compute_slopes(sum_spectral_functions, a), expected, atol=1e-7)


@for_each_matrix
@pytest.mark.parametrize(
    "f",
    [
        lambda a: eigh(a).eigenvectors[:, 0] @ WEIGHTS[0],
        lambda a: eigvalsh(a)[0],
        lambda a: svdvals(a)[-1],
        reconstruct_from_eigh,
        reconstruct_from_svd,
    ],
)
def test_use_of_a_repeated_value_or_its_vectors_gives_nan(f, a):
    assert np.isnan(compute_slopes(f, a)).all()


@for_each_matrix
@pytest.mark.parametrize("spectrum", [eigvalsh, svdvals])
def test_second_derivative_at_repeated_values_is_right_or_nan(spectrum, a):
    gradient = tg.grad(lambda a: (spectrum(a) ** 2).sum())
    expected = estimate_slope(gradient, a)
    for result in (
        tg.jvp(gradient, (a,), (DIRECTION,))[1],
        tg.grad(lambda a: (gradient(a) * DIRECTION).sum())(a),
    ):
        assert (np.isnan(result) | np.isclose(result, expected, atol=1e-6)).all()


@pytest.mark.parametrize("name", ["rotated", "rank one", "rotated rank one"])
def test_vector_of_a_simple_value_has_its_derivative_beside_repeated_ones(name):
    def project(a):
        return (eigh(a)[1][:, -1] @ WEIGHTS[0]) ** 2 + (svd(a).Vh[0] @ WEIGHTS[1]) ** 2

    a = REPEATED[name]
    assert_allclose(compute_slopes(project, a), estimate_slope(project, a), atol=1e-7)


def test_a_repeated_eigenvalue_affects_only_its_own_matrix():
    grad = tg.grad(lambda a: (eigh(a)[1] * WEIGHTS).sum())(np.stack([np.eye(3), DIRECTION]))
    assert np.isnan(grad[0]).any() and np.isfinite(grad[1]).all()


def test_spectral_norms_have_minimum_norm_subgradients():
    assert_allclose(tg.grad(lambda a: norm(a, 2))(ROTATION), ROTATION / 3, atol=1e-12)
    grad = tg.grad(lambda a: norm(a, "nuc"))(REPEATED["rank one"])
    assert_allclose(grad, np.diag([0, 0, 1]), atol=1e-12)


@pytest.mark.parametrize("factor", [lambda a: svd(a), lambda a: qr(a, "complete")])
def test_completed_basis_matches_numpy_and_has_no_derivative(factor):
    a = np.random.default_rng(1).normal(size=(4, 2))
    for result, expected in zip(factor(Value(a)), factor(a), strict=True):
        assert_allclose(result.data, expected, atol=1e-12)
    assert_derivatives_match(lambda a: tg.sin(factor(a)[0][:, :2]).sum(), [a])
    assert np.isnan(tg.grad(lambda a: factor(a)[0][0, 3])(a)).all()
    assert np.isnan(tg.jvp(lambda a: factor(a)[0][0, 3], (a,), (a,))[1])


def test_qr_of_dependent_columns_has_no_derivative():
    assert np.isnan(compute_slopes(lambda a: qr(a).Q[0, 2], np.ones((3, 3)))).all()


def test_pinv_and_lstsq_need_no_distinct_singular_values():
    assert_derivatives_match(
        lambda a: (pinv(a) * WEIGHTS).sum() + lstsq(a, WEIGHTS[0])[0].sum(), [ROTATION]
    )


def test_pinv_at_constant_deficient_rank():
    assert_derivatives_match(
        lambda u, v: (pinv(u @ v, 1e-10) * WEIGHTS).sum(), [WEIGHTS[:, :2], ROTATION[:2]]
    )
    assert np.isnan(tg.grad(lambda a: pinv(a, 0.6).sum())(REPEATED["rotated"])).all()


def test_batched_lstsq_matches_each_system():
    a, b = np.random.default_rng(2).normal(size=(2, 2, 4, 2))
    for index, result in enumerate(lstsq(Value(a), b)):
        expected = [lstsq(*system)[index] for system in zip(a, b, strict=True)]
        assert_allclose(result.data if index != 2 else result, expected)


def test_expm_gradient_is_linear_in_a_large_cotangent():
    gradient = tg.grad(lambda a, scale: scale * (tg.expm(a) * WEIGHTS).sum())
    assert_allclose(gradient(ROTATION, 1e100) / 1e100, gradient(ROTATION, 1.0), 1e-12)


@pytest.mark.parametrize(
    "f, error_type, message",
    [
        (lambda a: eigh(a[:2]), np.linalg.LinAlgError, r"\(2, 3\)"),
        (lambda a: svd(a[0]), np.linalg.LinAlgError, r"\(3,\)"),
        (lambda a: lstsq(a, a[:2]), np.linalg.LinAlgError, "3 rows"),
        (lambda a: tg.solve_triangular(0 * a, a), np.linalg.LinAlgError, "singular"),
        (lambda a: tg.solve_triangular(a, a * np.inf), ValueError, "`b` contains"),
        (lambda a: tg.cho_solve(a, a), TypeError, "must be a pair"),
    ],
)
def test_invalid_operand_raises_with_cause(f, error_type, message):
    for function in (f, tg.jit(f)):
        with pytest.raises(error_type, match=message):
            function(Value(WEIGHTS))


@pytest.mark.parametrize("f", [sum_spectral_functions, reconstruct_from_eigh, reconstruct_from_svd])
def test_vmap_gives_the_derivatives_of_a_loop_at_repeated_values(f):
    matrices = np.stack([DIRECTION, *REPEATED.values()])
    expected = np.stack([tg.grad(f)(a) for a in matrices])
    assert_allclose(tg.vmap(tg.grad(f))(matrices), expected, atol=1e-10)
    assert_allclose(tg.grad(lambda a: tg.vmap(f)(a).sum())(matrices), expected, atol=1e-10)


def test_small_float32_eigenvalues_are_not_repeated():
    values = np.array([1e-4, 1.2e-4, 1e3], np.float32)
    grad = tg.grad(lambda a: np.log(eigvalsh(a)).sum())(np.diag(values))
    assert_allclose(grad, np.diag(1 / values), 1e-6)
