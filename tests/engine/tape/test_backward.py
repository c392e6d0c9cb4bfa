import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value
from tinygrad_ml.engine.tape.backward import topological_order

scalar_and_array = pytest.mark.parametrize("data", [3.0, [3.0]], ids=["scalar", "array"])


@scalar_and_array
def test_leaves_accumulate_and_inner_nodes_are_overwritten(data):
    x = Value(data)
    h = x * x
    (2 * h).backward()
    (5 * h).backward()
    assert (x.grad, h.grad) == (42, 5)


@scalar_and_array
def test_each_node_is_visited_once(data):
    x = y = Value(data)
    for _ in range(100):
        y = y + y
    y.backward()
    assert x.grad == 2.0**100 and len(topological_order(y)) == 101


@scalar_and_array
def test_constants_get_no_gradient(data):
    x, frozen = Value(data), Value(data, requires_grad=False)
    (x * frozen * x.detach()).backward()
    assert (x.grad, frozen.grad) == (9, 0)
    with pytest.raises(RuntimeError, match="called on a constant"):
        (frozen * 2).backward()


def test_backward_from_a_leaf():
    x = Value(3.0)
    x.backward()
    assert x.grad == 1


def test_array_root_requires_cotangent_of_its_shape():
    x, weights = Value([1.0, 2.0]), np.array([10.0, 1.0])
    with pytest.raises(ValueError, match=r"\.sum\(\)\.backward\(\)"):
        (x + 1).backward()
    with pytest.raises(ValueError, match=r"gradient has shape \(3,\)"):
        (x + 1).backward([1, 1, 1])
    (x + 1).backward(weights)
    weights[:] = 0
    assert_array_equal(x.grad, [10, 1])


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (1, 1, 4), (2, 1, 1), (2, 3, 4)])
def test_gradient_is_summed_over_broadcast_axes(shape):
    x = Value(np.ones(shape))
    (x + np.zeros((2, 3, 4))).sum().backward()
    assert_array_equal(x.grad, np.full(shape, 24 / x.size), strict=True)


def test_a_rule_that_raises_changes_no_gradient():
    x, singular = Value(2.0), Value(np.zeros((2, 2)))
    with pytest.raises(np.linalg.LinAlgError):
        (x * x + np.linalg.slogdet(singular).logabsdet + x).backward()
    assert x.grad == 0


def test_gradients_accepts_inner_nodes_and_leaves_grad_unchanged():
    x = Value(3.0, label="x")
    h = x * x
    y = h * h
    y.label = "y"
    x_grad, h_grad = tg.gradients(y, [x, h])
    assert (x_grad.item(), h_grad.item(), x_grad.label, x.grad, h.grad) == (108, 18, "∂y/∂x", 0, 0)
    x_grad.backward()
    assert x.grad == 108


@scalar_and_array
def test_gradients_uses_data_saved_by_forward_pass(data):
    x = Value(data)
    y = x**3
    x.data = 100
    (derivative,) = tg.gradients(y, [x])
    assert (derivative.item(), tg.gradients(derivative, [x])[0].item()) == (27, 18)


def test_gradients_rejects_unused_and_constant_inputs():
    x, unused, constant = Value(1.0), Value(1.0), Value(1.0, requires_grad=False)
    y = x * constant
    with pytest.raises(ValueError, match=r"never computed from xs\[1\]"):
        tg.gradients(y, [x, unused])
    with pytest.raises(ValueError, match="is a constant"):
        tg.gradients(y, [constant])
    with pytest.raises(ValueError, match="must have one element"):
        tg.gradients(x * [1, 2], [x])
    with pytest.raises(TypeError, match="must be a list of Values"):
        tg.gradients(y, x)
