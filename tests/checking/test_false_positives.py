"""Correct gradients pass, also for ill-conditioned functions and at nondifferentiable points."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.checking.fault_injection import RULES, make_network_with_primitive
from tinygrad_ml import Value, nn

ILL_CONDITIONED = {
    "neuron": (lambda x: (-3 * x + 6.9).tanh(), 2.0),
    "log of a tiny number": (tg.log, 1e-20),
    "log of mixed sizes": (tg.log, np.logspace(-25, 25, 200)),
    "exp of a tiny number": (tg.exp, 1e-300),
    "exp of a large number": (tg.exp, 300.0),
    "sine of a large number": (tg.sin, [1e4, 1e8, 1e11, 1e13, 1e17]),
    "high frequency": (lambda x: (1e7 * x).sin(), 0.3),
    "high frequency, low amplitude": (lambda x: x + 1e-6 * (1e6 * x).sin(), 0.3),
    "narrow peak": (lambda x: (-((1e6 * x) ** 2)).exp(), 1e-6),
    "next to a pole": (lambda x: 1 / (x - 1), 1 + 1e-9),
    "next to a kink": (lambda x: (x - 1).relu(), 1 + np.array([-1e-5, 1e-5, 1e-9, 1e-15])),
    "saturated": (tg.tanh, [10.0, 15.0, 19.0, 1000.0]),
    "confident softmax": (lambda x: 1e6 * x.log_softmax(), [0.0, -25.0, -40.0]),
    "masked logit": (lambda x: x.log_softmax(), [-np.inf, 0.0, 0.5]),
    "cancellation": (lambda x: (x + 1e12) - 1e12, 0.3),
    "constant": (lambda x: x.softmax().sum(), [0.1, 2.0, -1.0]),
    "minimum": (lambda x: x**4 + x.cos(), 0.0),
    "branch": (lambda x: x * x if x > 0 else -x, 0.5),
    "boolean mask": (lambda x: x[x > 0] ** 2, [1e-7, -1.0, 2.0]),
    "float32 inside": (lambda x: (x.astype(np.float32) * Value(np.float32(0.1))).exp(), 0.3),
    "harmless detach": (lambda x: (x - x.max().detach()).softmax(), [1.0, 2.0, 3.0]),
    "gradient inside": (lambda x: tg.gradients(x.sin() * x, [x])[0] ** 2, 0.3),
}

KINKS = {
    "relu": (tg.relu, 0.0, "relu"),
    "abs": (tg.abs, [1.0, 0.0], "abs"),
    "three-way tie": (lambda x: x.abs().max(), [9.0, 9.0, -9.0, 2.0], "max"),
    "many kinks": (lambda x: x.relu().sum(), np.zeros(500), "relu"),
    "tied median": (tg.median, [1.0, 1.0, 1.0], "sort"),
    "many ties": (tg.max, np.zeros(100), "max"),
    "slowly vanishing derivative": (lambda x: abs(x) ** 1.01, 0.0, "abs"),
    "squared norm": (lambda x: np.linalg.norm(x) ** 2, [0.0, 0.0], "sqrt"),
    "domain boundary": (lambda x: x.sqrt() ** 2, 0.0, "sqrt"),
    "infinite derivative": (lambda x: x.sqrt().sum(), np.zeros(200), "sqrt"),
    "guarded root": (lambda x: tg.where(x > 0, x.sqrt(), 0), [0.0, -1.0, 4.0], "sqrt"),
    "norm of zeros": (lambda x: (x * x).sum().sqrt(), [0.0, 0.0], "sqrt"),
    "discontinuity": (lambda x: tg.sign(x) + x, 0.0, "sign"),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", ILL_CONDITIONED)
def test_ill_conditioned_functions_pass(case, order):
    report = tg.gradcheck(*ILL_CONDITIONED[case], order=order)
    assert report, report
    assert report.culprit is None
    assert report.max_error < 2e-6


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", KINKS)
def test_a_kink_passes_and_is_named(case, order):
    f, x, name = KINKS[case]
    report = tg.gradcheck(f, x, order=order)
    assert report, report
    assert name in report.kinks
    assert f"  {name}, at " in str(report)


def test_a_kink_in_a_users_operation_is_named():
    ramp = tg.primitive(lambda x: np.maximum(x, 0), lambda g, out, x: g * (x >= 0), name="ramp")
    for x in (0.0, np.zeros(300)):
        report = tg.gradcheck(ramp, x)
        assert report, report
        assert report.kinks == ["ramp"]


def test_kink_from_branch_is_reported():
    report = tg.gradcheck(lambda x: tg.where(x > 0, x, 0.1 * x), 0.0)
    assert report
    assert "kink" in str(report)


def test_a_smooth_function_has_no_kink():
    report = tg.gradcheck(lambda x: x.relu() ** 4 + x.cos(), [0.5, -0.5], order=3)
    assert report
    assert "kink" not in str(report)


def test_an_operation_that_rounds_to_float32_passes():
    float32_sin = tg.primitive(lambda x: np.sin(np.float32(x)), lambda g, out, x: g * np.cos(x))
    assert tg.gradcheck(float32_sin, np.linspace(-3, 3, 20))


def test_function_that_raises_outside_its_domain_passes():
    def f(p):
        if p.item() > 1:
            raise ValueError("not a probability")
        return p.log()

    assert tg.gradcheck(f, 1 - 1e-7)
    assert tg.gradcheck(f, 1.0)


@pytest.mark.parametrize("name", sorted({name for name, _ in RULES})[::4])
def test_networks_pass_without_injected_error(name):
    f, inputs = make_network_with_primitive(name)
    assert tg.gradcheck(f, *inputs)


@pytest.mark.parametrize("order", [1, 2])
def test_a_float32_model_with_dropout_passes(order):
    tg.seed(0)
    model = nn.MLP(10, [16, 3], activation="tanh", dropout=0.5)
    x, labels = tg.randn(6, 10, dtype=np.float32), np.arange(6) % 3
    report = tg.gradcheck(
        lambda: nn.cross_entropy(model(x), labels), wrt=model.parameters(), order=order
    )
    assert report, report
    assert report.max_error < 1e-6
    assert "noisy" not in str(report)


def test_float32_layers_that_are_not_checked_cost_no_precision():
    tg.seed(0)
    model = nn.MLP(3, [4, 4, 1], activation="tanh")
    x = np.array([[0.3, -1.0, 2.0]], np.float32)
    for report in (tg.gradcheck(model, x), tg.gradcheck(model, x, wrt=model.parameters()[0])):
        assert report.max_error < 1e-8
        assert "noisy" not in str(report)


def test_model_of_100_000_parameters_needs_few_evaluations():
    tg.seed(0)
    model = nn.MLP(300, [256, 100, 10])
    x, labels, calls = tg.randn(16, 300), np.arange(16) % 10, []

    def compute_loss():
        calls.append(None)
        return nn.cross_entropy(model(x), labels)

    assert tg.gradcheck(compute_loss, wrt=model.parameters())
    assert len(calls) < 1000


def test_hundreds_of_scalar_weights_share_one_table_row():
    weights = [Value(w) for w in np.linspace(-1, 1, 200)]
    report = tg.gradcheck(lambda: sum(w.sin() for w in weights), wrt=weights)
    assert report
    assert "wrt[0] ... wrt[199]" in str(report)
