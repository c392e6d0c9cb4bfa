"""Programs in plain NumPy give NumPy's result on Values, compiled and batched, with gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match

OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 2))


def run_kalman_filter(parameters):
    transition, noise = np.eye(2) + 0.1 * parameters[:2], np.diag(np.exp(parameters[2]))
    mean, covariance, log_likelihood = np.zeros(2), np.eye(2), 0
    for observation in OBSERVATIONS[:3]:
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + noise
        residual, innovation = observation - mean, covariance + np.eye(2)
        gain = np.linalg.solve(innovation, covariance.T).T
        log_likelihood -= residual @ np.linalg.solve(innovation, residual)
        log_likelihood -= np.linalg.slogdet(innovation)[1]
        mean += gain @ residual
        covariance -= gain @ innovation @ gain.T
    return log_likelihood


def compute_transport_cost(points):
    costs = np.sum((points[:, None] - OBSERVATIONS) ** 2, axis=-1)
    log_plan = -costs
    for axis in (0, 1, 0, 1):
        log_plan = log_plan - np.logaddexp.reduce(log_plan, axis=axis, keepdims=True)
    return np.vdot(np.exp(log_plan), costs) - special.entr(np.exp(log_plan)).sum()


def compute_portfolio_risk(weights):
    returns = 0.1 * OBSERVATIONS @ weights.mean(0)
    wealth = np.cumprod(1 + returns)
    drawdown = np.max(1 - wealth / np.maximum.accumulate(wealth), initial=0)
    shortfall = np.mean(returns, where=returns <= np.percentile(returns, 30))
    return drawdown - shortfall + np.cov(OBSERVATIONS.T, aweights=np.exp(returns)).sum()


def compute_matern_energy(points):
    distances = np.linalg.norm(points[:, None] - OBSERVATIONS, axis=-1)
    return np.sum(distances**1.3 * special.kv(1.3, distances))


@pytest.mark.parametrize(
    "program",
    [run_kalman_filter, compute_transport_cost, compute_portfolio_risk, compute_matern_energy],
)
def test_program_matches_numpy_under_each_transform(program):
    inputs = np.random.default_rng(1).normal(size=(2, 3, 2))
    expected = [program(x) for x in inputs]
    assert_allclose(program(tg.Value(inputs[0])).item(), expected[0])
    assert_allclose(tg.jit(tg.vmap(program))(inputs), expected)
    assert_derivatives_match(program, [inputs[0]])
