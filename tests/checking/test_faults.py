"""Wrong gradients fail, and the report names the cause."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_ml as tg
from tests.checking.fault_injection import RULES, inject_rule_error, make_network_with_primitive
from tinygrad_ml import Value, nn


def make_square(derivative):
    return tg.primitive(np.square, lambda grad, out, x: grad * derivative(x), name="square")


@pytest.mark.parametrize(("name", "operand_index"), RULES)
def test_error_of_0_05_percent_in_any_rule_is_located(name, operand_index):
    f, inputs = make_network_with_primitive(name)
    with inject_rule_error(name, operand_index):
        report = tg.gradcheck(f, *inputs)
    assert not report
    assert report.culprit == name


def test_report_gives_source_line_element_and_error():
    wrong_square = make_square(lambda x: 2 * x * np.array([1, 1.0005, 1]))

    def f(weights):
        squares = wrong_square(weights)
        return squares.sum()

    report = tg.gradcheck(f, [1.0, 2.0, 3.0])
    assert report.max_error == pytest.approx(5e-4, rel=1e-2)
    assert report.line.endswith("squares = wrong_square(weights)")
    assert "∂f/∂weights[1]: backward gives 4.002 but the derivative is 4 (ratio 1.0005)" in str(
        report
    )


@pytest.mark.parametrize("size", [5, 100, 20_000])
def test_wrong_element_of_sparse_jacobian_is_found(size):
    factors = np.ones(size)
    factors[size - 2] = 1.0005
    report = tg.gradcheck(make_square(lambda x: 2 * x * factors), np.linspace(1, 2, size))
    assert report.culprit == "square"
    assert f"∂f[{size - 2}]/∂" in str(report)


def test_spurious_off_diagonal_element_is_found():
    off_diagonal = np.zeros((50, 50))
    off_diagonal[7, 31] = 1e-4
    twice = tg.primitive(
        lambda x: 2 * x, lambda grad, out, x: 2 * grad + grad @ off_diagonal, name="twice"
    )
    report = tg.gradcheck(lambda x: twice(x), np.ones(50))
    assert report.culprit == "twice"
    assert "∂f[7]/∂x[31]" in str(report)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(-12, 12), st.integers(-30, 30))
def test_error_is_found_at_any_input_and_output_scale(input_power, output_power):
    x = 1.3 * 10.0**input_power

    def f(x):
        return (x / 10.0**input_power).sin() * 10.0**output_power

    assert tg.gradcheck(f, x)
    with inject_rule_error("sin", 0):
        assert tg.gradcheck(f, x).culprit == "sin"


def test_error_below_rounding_of_large_offset_is_found():
    with inject_rule_error("exp", 0):
        assert tg.gradcheck(lambda x: 1e15 + x.exp(), 0.3).culprit == "exp"


@pytest.mark.parametrize("derivative", [np.nan, np.inf, 1e30, 0.0])
def test_non_finite_huge_or_zero_derivative_fails(derivative):
    assert tg.gradcheck(make_square(lambda x: derivative), 1.5).culprit == "square"


def test_rule_that_ignores_its_cotangent_fails():
    ignores_grad = tg.primitive(np.square, lambda grad, out, x: 2 * x, name="ignores_grad")
    assert tg.gradcheck(ignores_grad, 1.5).culprit == "ignores_grad"


def test_nonzero_derivative_of_constant_region_fails():
    leaky = tg.primitive(lambda x: np.maximum(x, 0), lambda grad, out, x: grad, name="leaky")
    assert tg.gradcheck(leaky, -0.5).culprit == "leaky"


def test_two_wrong_rules_are_both_named():
    with inject_rule_error("exp", 0, 1.01), inject_rule_error("sin", 0):
        report = tg.gradcheck(lambda x: x.exp().sin(), 0.3)
    assert report.culprit == "exp"
    assert "The rule of sin is wrong" in str(report)


@pytest.mark.parametrize(
    ("culprit", "detach_path"),
    [
        ("detach", lambda x: x.detach()),
        ("data", lambda x: x.data),
        ("item", lambda x: float(x)),
        ("numpy", lambda x: x.numpy()),
        ("no_grad", tg.no_grad()(lambda x: x + 0.0)),
    ],
)
def test_detached_path_fails(culprit, detach_path):
    assert tg.gradcheck(lambda x: x * detach_path(x.exp()), 0.7).culprit == culprit
    assert tg.gradcheck(detach_path, 0.7).culprit == culprit


def test_faulty_detach_is_distinguished_from_harmless_ones():
    def f(x):
        shifted = (x - x.max().detach()).exp()
        scale = x.sum().detach()
        assert np.isfinite(shifted.data).all()
        return shifted / shifted.sum() * scale

    assert tg.gradcheck(f, [1.0, 2.0, 3.0]).line.endswith("scale = x.sum().detach()")


def test_wrapping_a_value_again_fails_with_a_hint():
    report = tg.gradcheck(lambda x: Value(x * 2) * x, 0.7)
    assert not report
    assert "Value(x)" in str(report)


def test_a_loss_computed_beforehand_fails_with_a_hint():
    w = Value(2.0)
    loss = w * w
    assert "computed before f was called" in str(tg.gradcheck(lambda: loss, wrt=[w]))


def test_kink_masks_neither_wrong_rule_nor_detach():
    with inject_rule_error("relu", 0):
        assert tg.gradcheck(tg.relu, 0.0).culprit == "relu"
    with inject_rule_error("max", 0):
        assert tg.gradcheck(tg.max, np.ones(200)).culprit == "max"
    assert tg.gradcheck(lambda x: x.relu() + 0.1 * x.detach(), 0.0).culprit == "detach"


def test_derivative_at_kink_must_be_a_subgradient():
    steep = tg.primitive(np.abs, lambda grad, out, x: grad * np.where(x, np.sign(x), 7), name="v")
    assert tg.gradcheck(steep, 0.0).culprit == "v"


def test_rule_wrong_at_one_point_fails_despite_kink_elsewhere():
    def rule(grad, out, x):
        return grad * out / np.where(x == 0, 1, x)

    product = tg.primitive(np.prod, rule, name="product")
    assert tg.gradcheck(lambda x: product(x) + x.relu().sum(), [2.0, 0.0, 3.0]).culprit == "product"


def test_rule_correct_only_to_first_order_fails_at_second():
    first_order_only = make_square(lambda x: 2 * (x.detach() if isinstance(x, Value) else x))
    assert tg.gradcheck(first_order_only, [1.0, 2.0])
    report = tg.gradcheck(first_order_only, [1.0, 2.0], order=2)
    assert report.culprit == "square"
    assert "cannot be differentiated again" in str(report)


def test_error_in_rule_used_only_at_second_order_is_located():
    with inject_rule_error("cos", 0):
        assert tg.gradcheck(tg.sin, 0.4)
        report = tg.gradcheck(tg.sin, 0.4, order=2)
    assert report.culprit == "cos"
    assert "in the derivative of sin" in report.line


def test_a_wrong_rule_in_a_float32_model_is_named_with_the_parameter():
    tg.seed(0)
    model = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Dropout(0.2), nn.Linear(30, 3))
    x, labels = tg.randn(8, 20), np.arange(8) % 3
    with inject_rule_error("tanh", 0):
        report = tg.gradcheck(lambda: nn.cross_entropy(model(x), labels), wrt=model.parameters())
    assert report.culprit == "tanh"
    wrong_names = [line.split()[0] for line in str(report).splitlines() if line.endswith("WRONG")]
    assert wrong_names == ["0.weight", "0.bias"]
