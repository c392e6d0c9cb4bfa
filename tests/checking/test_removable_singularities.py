"""A derivative that exists must be correct, even where an operation inside is at a kink."""

import numpy as np
import pytest

import tinygrad_ml as tg


def square_without_curvature(x):
    """x², with a first derivative of 2 |x| sign(x), whose own derivative at 0 is 0."""
    square = tg.primitive(np.square, lambda grad, out, x: grad * 2 * x * tg.sign(x) * tg.sign(x))
    return square(x).sum()


WRONG_CASES = {
    "relus that cancel": (lambda x: x.relu() - (-x).relu(), 0.0, 1),
    "beside a true kink": (lambda x: x[0].relu() - (-x[0]).relu() + abs(x[1]), [0.0, 0.0], 1),
    "many entries": (lambda x: (x.relu() - (-x).relu()).sum(), np.zeros(300), 1),
    "domain boundary": (lambda x: (x * x * x) ** (1 / 3), 0.0, 1),
    "second order": (lambda x: x.relu() ** 2 + (-x).relu() ** 2, 0.0, 2),
    "second order of a rule": (square_without_curvature, [0.0, 0.0], 2),
    "indeterminate derivative": (lambda x: x.sqrt().cos(), 0.0, 1),
    "indeterminate Hessian": (lambda x: np.linalg.norm(x).cos(), [0.0, 0.0], 2),
}


@pytest.mark.parametrize("case", WRONG_CASES)
def test_wrong_derivative_is_not_classified_as_kink(case):
    f, x, order = WRONG_CASES[case]
    report = tg.gradcheck(f, x, order=order)
    assert not report
    assert "WRONG" in str(report)
    assert order == 1 or tg.gradcheck(f, x)


def test_report_names_the_operation_at_the_kink():
    report = tg.gradcheck(*WRONG_CASES["relus that cancel"][:2])
    assert report.culprit == "relu"
    assert "backward gives 0 but the derivative is 1" in str(report)


def test_gaussian_kernel_passes_at_its_centre():
    centre = np.array([0.5, -1.0])
    assert tg.gradcheck(lambda x: tg.exp(-(np.linalg.norm(x - centre) ** 2) / 4), centre, order=2)
