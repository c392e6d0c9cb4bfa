import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tinygrad_ml as tg
from tinygrad_ml import Value

erf = tg.primitive(special.erf, lambda grad, out, x: grad * 2 / math.pi**0.5 * np.exp(-x * x))


def test_primitive_differentiates_to_any_order():
    derivative = 2 / math.pi**0.5 * math.exp(-0.25)
    x = Value(0.5)
    y = erf(x)
    y.backward()
    assert (y.op, y.item(), x.grad) == (
        "erf",
        pytest.approx(math.erf(0.5)),
        pytest.approx(derivative),
    )
    assert tg.grad(tg.grad(erf))(0.5) == pytest.approx(-derivative)


def test_gradients_are_unbroadcast_and_cast():
    multiply = tg.primitive(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a)
    a, b = Value([[1], [2]], dtype="float32"), Value([1, 2, 3], dtype="float32")
    multiply(a, b).sum().backward()
    assert_array_equal(a.grad, np.full((2, 1), 6, "float32"), strict=True)
    assert_array_equal(b.grad, np.full(3, 3, "float32"), strict=True)


def test_index_operand_and_static_argument():
    select = tg.primitive(
        lambda x, index, scale: scale * x[index],
        lambda grad, out, x, index, scale: scale * grad * (np.arange(len(x)) == index),
        None,
    )
    assert_allclose(tg.grad(lambda x: select(x, 1, 5))(np.ones(3)), [0, 5, 0])


def test_user_code_cannot_mutate_the_graph():
    buffer = np.zeros(2)
    double = tg.primitive(lambda x: np.multiply(x, 2, out=buffer), lambda grad, out, x: 2 * grad)
    first, _ = double(Value([1, 2])), double(Value([5, 5]))
    assert first.tolist() == [2, 4]
    in_place = tg.primitive(np.copy, lambda grad, out, x: np.negative(grad, out=grad))
    with pytest.raises(ValueError, match="read-only"):
        in_place(Value([1, 2])).sum().backward()


@pytest.mark.parametrize(
    "forward, rules, message",
    [
        (np.exp, [], "write primitive"),
        (lambda x: None, [np.exp], "must return one array"),
        (np.exp, [lambda grad, out, x: None], "`return` missing"),
        (np.exp, [lambda grad, out, x: grad.sum()], r"returned shape \(\) for an input of shape"),
        (np.exp, [np.exp, np.exp], "has 2 derivative rule"),
    ],
)
def test_invalid_definition_raises_with_cause(forward, rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.primitive(forward, *rules)(Value([1, 2])).sum().backward()


def test_a_rule_that_cannot_be_differentiated_raises_for_the_second_order():
    kelvin = tg.primitive(special.ber, lambda grad, out, x: grad * special.berp(x))
    assert tg.grad(kelvin)(1.0) == pytest.approx(-0.0624457522)
    with pytest.raises(TypeError, match="berp is not supported"):
        tg.grad(tg.grad(kelvin))(1.0)


@pytest.mark.parametrize("x", [[1.0, -2.0], -2.0])
def test_rule_that_writes_to_its_argument_gets_advice(x):
    def rule(grad, out, x):
        grad[x <= 0] = 0
        return grad

    relu = tg.primitive(lambda x: np.maximum(x, 0), rule, name="ramp")
    with pytest.raises((ValueError, TypeError), match=r"rule 0 of 'ramp'.*np\.where.*copy"):
        relu(Value(x)).sum().backward()


def test_backward_runs_once_for_all_inputs():
    calls = []

    def backward(grad, out, x, y):
        calls.append(1)
        return grad * x / out, grad * y / out

    hypot = tg.primitive(np.hypot, backward=backward)
    x, y = Value([3.0, 0.0]), Value(4.0)
    hypot(x, y).sum().backward()
    assert_allclose([*x.grad, y.grad], [0.6, 0, 1.8])
    assert len(calls) == 1
    assert tg.gradcheck(hypot, np.array([1.0, 2.0]), 3.0, order=2)


def test_backward_with_indices_static_arguments_and_none():
    take = tg.primitive(
        lambda x, rows, offset, mode: x.take(rows, mode=mode) + offset,
        backward=lambda g, out, x, rows, offset, mode: (np.bincount(rows % 3, g, 3), None, None),
    )
    x, offset = Value([1, 2, 3]), Value(1.0)
    take(x, np.array([0, 3, 1]), offset, "wrap").sum().backward()
    assert (x.grad.tolist(), offset.grad) == ([2, 1, 0], 0)


@pytest.mark.parametrize(
    "backward, message",
    [
        (lambda grad, out, a, b: grad, r"1 gradient\(s\) for 2 input"),
        (lambda grad, out, a, b: (grad, grad, grad), r"3 gradient\(s\) for 2 input"),
        (lambda grad, out, a, b: None, "`return` missing"),
        (lambda grad, out, a, b: (grad, grad.sum()), r"returned shape \(\)"),
        (3, "write primitive"),
    ],
)
def test_invalid_backward_raises_with_cause(backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.primitive(np.add, backward=backward)(Value([1, 2]), Value([3, 4])).sum().backward()
