import numpy as np
import pytest
from scipy import special
from scipy.optimize import curve_fit

import tinygrad_ml as tg
from tinygrad_ml import Value, nn


def run_minimize(function, *starts, **options):
    params = [Value(start) for start in starts]
    result = tg.minimize(lambda: function(*params), params, **options)
    assert result.loss == function(*params).item()
    return result, np.hstack([param.numpy().ravel() for param in params])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_stopping_does_not_depend_on_the_scale_of_the_loss():
    scales = (1e-100, 1e-9, 1, 1e100)
    runs = [run_minimize(lambda x, s=s: s * (1 + rosenbrock(x)), [-1.2, 1.0]) for s in scales]
    for result, x in runs:
        assert result.converged and x == pytest.approx(1, abs=1e-6)
    assert np.ptp([result.iterations for result, _ in runs]) <= 3


def test_badly_scaled_curve_fit_matches_scipy():
    def curve(t, amplitude, rate):
        return amplitude * (1 - np.exp(-rate * t))

    t = np.linspace(5e4, 8e5, 20)
    y = curve(t, 2e5, 6e-7) + np.random.default_rng(0).normal(0, 100, 20)
    result, solution = run_minimize(lambda *p: ((curve(t, *p) - y) ** 2).sum(), 5e5, 1e-7)
    assert result.converged and solution == pytest.approx(
        curve_fit(curve, t, y, (2e5, 6e-7))[0], 1e-6
    )


def test_large_badly_scaled_least_squares():
    rng = np.random.default_rng(0)
    a, y = rng.normal(size=(200, 120)) * np.logspace(-4, 4, 120), rng.normal(size=200)
    result, w = run_minimize(lambda w: ((a @ w - y) ** 2).sum(), np.zeros(120))
    assert result.converged and a @ w == pytest.approx(a @ np.linalg.lstsq(a, y)[0], abs=1e-5)


@pytest.mark.parametrize("size", [3, 60])
def test_escapes_saddle_with_zero_gradient(size):
    a = np.random.default_rng(0).normal(size=(size, size))
    result, _ = run_minimize(lambda u, v: ((tg.outer(u, v) - a) ** 2).sum(), *np.zeros((2, size)))
    assert result.converged and result.loss == pytest.approx((np.linalg.svd(a)[1][1:] ** 2).sum())


@pytest.mark.parametrize(
    ("function", "start", "minimum"),
    [
        (lambda x: x * x, 3.0, 0),
        (lambda x: (x - 3) ** 2, 3.0, 3),
        (lambda x: 1e9 + (x - 2) ** 2, 0.0, 2),
        (lambda x: x * x.log(), 5.0, np.exp(-1)),  # trial points fall outside its domain
        (lambda x: x**3 - 0.03 * x, 0.2, 0.1),  # a shallow local minimum
        (lambda x: (x[0] - 3) ** 2 + 1, [1.0, 7.0], [3, 7]),  # one parameter is unused
    ],
)
def test_degenerate_minima_are_found(function, start, minimum):
    result, x = run_minimize(function, start)
    assert result.converged and x == pytest.approx(minimum, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda x: 2 * x, 1.0),
        (lambda x: x**3, 0.0),
        (lambda x: x**3 + 1, 1.0),
        (lambda x: 1 - x**4, 0.0),
        (lambda x: 1 + x.exp(), 1.0),
        (lambda x: -(-((x - 100) ** 2)).exp(), 1.0),
    ],
)
def test_no_convergence_is_claimed_where_there_is_no_minimum(function, start):
    result, _ = run_minimize(function, start, max_iter=80)
    assert not result.converged and "not converged" in result.message


def test_slow_progress_on_ill_conditioned_loss_is_not_convergence():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(120, 120)))[0]
    a, y = np.logspace(0, -6, 120)[:, None] * rotation, rng.normal(size=120)
    result, _ = run_minimize(
        lambda w: ((a @ w - y) ** 2).sum(), np.zeros(120), tol=1e-3, max_iter=300
    )
    assert result.loss > 1 and not result.converged  # the minimum is 0


def test_tol_stops_earlier_and_within_tolerance():
    exact, approximate = (
        run_minimize(lambda x: 1 + (x**4).sum(), [1.0, 2.0], tol=tol)[0] for tol in (None, 0.01)
    )
    assert (
        approximate.converged
        and approximate.loss < 1.02
        and approximate.iterations < exact.iterations
    )


def test_max_iter_and_callback_stop_the_search():
    losses = []
    result, _ = run_minimize(rosenbrock, [-1.2, 1.0], max_iter=5, callback=losses.append)
    assert "max_iter=5" in result.message and result.iterations == len(losses) == 5
    assert losses == sorted(losses, reverse=True)
    result, _ = run_minimize(rosenbrock, [-1.2, 1.0], callback=lambda loss: loss < 1)
    assert not result.converged and "callback" in result.message and 0.1 < result.loss < 1


def test_a_float32_model_keeps_its_dtype_gradients_and_frozen_weights():
    x, model = np.random.default_rng(0).normal(size=(30, 2)), nn.Linear(2, 1)
    model.bias.data, model.bias.requires_grad, model.weight.grad = 0.5, False, 7.0
    assert tg.minimize(
        lambda: nn.mse_loss(model(x), x @ [2, -3] + 0.5), model.parameters()
    ).converged
    assert model.weight.data.tolist() == [[2, -3]] and model.weight.dtype == np.float32
    assert model.bias.data == 0.5 and (model.weight.grad == 7).all()


def test_running_statistics_are_not_exposed_to_trial_points():
    x, model = np.random.default_rng(0).normal(size=(30, 1)), nn.BatchNorm1d(1)
    arguments = (lambda: nn.mse_loss(model(x), 2 * x), model.parameters())
    with pytest.raises(ValueError, match="batch normalisation"):
        tg.minimize(*arguments)
    assert model.running_mean.data == 0 and model.num_batches_tracked.data == 0
    model.eval()
    assert tg.minimize(*arguments).loss < 1e-9


def test_an_interruption_leaves_the_best_point():
    x, losses = Value([-1.2, 1.0]), []

    def loss():
        if len(losses) == 12:
            raise KeyboardInterrupt
        losses.append(rosenbrock(x))
        return losses[-1]

    with pytest.raises(KeyboardInterrupt):
        tg.minimize(loss, [x])
    assert rosenbrock(x).item() == min(value.item() for value in losses) < losses[0].item()


# `np.asarray` rejects a Value, so this rule cannot be differentiated again.
log_gamma = tg.primitive(special.gammaln, lambda grad, out, x: grad * special.psi(np.asarray(x)))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w: w.sum().item(), "must return a Value"),
        (lambda w: w * w, "must be a scalar"),
        (lambda w: w.detach().sum(), "not computed from any of params"),
        (lambda w: (w * np.nan).sum(), "not finite at the start"),
        (lambda w: (w * tg.rand(2)).sum(), "two results"),
        (lambda w: log_gamma(w).sum(), "needs second derivatives"),
    ],
)
def test_invalid_loss_raises(loss, message):
    w = Value([1.0, 2.0])
    with pytest.raises((TypeError, ValueError), match=message):
        tg.minimize(lambda: loss(w), [w])
    assert w.data.tolist() == [1, 2]
