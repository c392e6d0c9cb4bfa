import math
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import tinygrad_ml as tg
from tinygrad_ml import Value, grad

X = np.array([0.5, -1.0, 2.0])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("jit", [lambda f: f, tg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("x", [X, np.ones(3)])
def test_rosenbrock_against_scipys_formulas(jit, x):
    def compute_hvp(x):
        return tg.jvp(grad(rosenbrock), (x,), (X,))[1]

    assert_allclose(jit(grad(rosenbrock))(x), optimize.rosen_der(x))
    assert_allclose(jit(tg.hessian(rosenbrock))(x), optimize.rosen_hess(x))
    assert_allclose(jit(compute_hvp)(x), optimize.rosen_hess_prod(x, X))


def test_numpy_inputs_give_numpy_results():
    assert [type(x) for x in tg.value_and_grad(np.sin)(1)] == [float, float]
    assert type(grad(np.sin)(np.float32(1))) is np.float32
    result = grad(np.sum)(X.astype(np.float32))
    assert (type(result), result.dtype, result.flags.writeable) == (np.ndarray, np.float32, True)


def test_the_sixth_derivative():
    f = np.sin
    for _ in range(6):
        f = grad(f)
    assert f(0.7) == pytest.approx(-math.sin(0.7))


def test_nested_transforms_avoid_perturbation_confusion():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0) == 6
    assert grad(lambda x: grad(lambda y: y * y * x)(x))(3.0) == 12
    assert grad(lambda x: tg.jvp(lambda y: x * y, (x,), (x,))[1])(3.0) == 6
    assert grad(lambda x: tg.vjp(lambda y: y * y, 2.0)[1](x)[0])(3.0) == 4


def test_one_array_as_two_arguments():
    first, second = grad(lambda a, b: np.sum(a * b**2), (0, 1))(X, X)
    assert_array_equal([first, second], [X**2, 2 * X**2])


def test_python_control_flow():
    def compute_sqrt(a):
        x = a
        while abs(x * x - a) > 1e-12:
            x = (x + a / x) / 2
        return x

    assert grad(compute_sqrt)(4.0) == pytest.approx(0.25)


def test_lists_tuples_and_dicts():
    Pair = namedtuple("Pair", "w b")

    def f(tree):
        return np.sum(tree["layers"][0].w * X) * tree["layers"][0].b

    result = grad(f)({"layers": [Pair(np.ones(3), 2.0)], "unused": (np.ones(2), None)})
    np.testing.assert_equal(result, {"layers": [Pair(2 * X, 1.5)], "unused": (np.zeros(2), None)})
    assert type(result["layers"][0]) is Pair


def test_trees_through_the_other_transforms():
    def f(p):
        return {"sum": p["a"] + p["b"], "product": [p["a"] * p["b"]]}

    point = {"a": 2.0, "b": 3.0}
    assert tg.jacobian(f)(point) == {"sum": {"a": 1, "b": 1}, "product": [{"a": 3, "b": 2}]}
    assert tg.jvp(f, (point,), ({"b": 1.0, "a": 0.0},))[1] == {"sum": 1, "product": [2]}
    assert tg.vjp(f, point)[1]({"sum": 1.0, "product": [10.0]}) == ({"a": 31, "b": 21},)
    assert tg.hessian(lambda a, b: a * a * b, (0, 1))(1.0, 2.0) == ((4, 2), (2, 0))


@pytest.mark.parametrize(
    "output_shape", [(2,), (5, 8), (0,)], ids=["reverse mode", "forward mode", "empty"]
)
def test_jacobian_of_a_linear_map(output_shape):
    weights = np.random.default_rng(0).normal(size=(*output_shape, 2, 3))
    assert_allclose(tg.jacobian(lambda x: np.tensordot(weights, x))(np.ones((2, 3))), weights)


def test_other_arguments_and_aux_pass_through():
    def f(name, x, *, power):
        return x**power, {"name": name, "twice": 2 * x}

    result = tg.value_and_grad(f, -1, has_aux=True)("cube", 2.0, power=3)
    assert result == ((8, {"name": "cube", "twice": 4}), 12)


def test_gradient_is_differentiable_in_captured_parameters():
    w = Value(3.0)
    derivative = grad(lambda x: w * w * x)(1.0)
    assert w.grad == 0
    derivative.backward()
    assert (derivative.item(), w.grad) == (9, 6)


def test_transforms_differentiate_under_no_grad():
    w = Value(3.0)
    with tg.no_grad():
        assert grad(grad(lambda x: w * x * x))(1.0) == 6


def test_constant_function_has_zero_derivative():
    assert grad(lambda x: 3.0)(1.0) == 0
    assert_array_equal(tg.hessian(np.sum)(X), np.zeros((3, 3)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: grad(np.sin)(X), r"returned shape \(3,\)"),
        (lambda: grad(lambda x: None)(1.0), "`return` missing"),
        (lambda: grad(Value(2.0) * 3)(1.0), r"y.backward\(\)"),
        (lambda: grad(np.sin, 1)(1.0), "argnums=1"),
        (lambda: grad(np.sin, has_aux=True)(1.0), "must return a pair"),
        (lambda: grad(math.exp)(1.0), "np.exp for math.exp"),
        (lambda: grad(lambda x: np.asarray(x).sum())(X), "drop its gradient"),
        (lambda: tg.jvp(np.sin, X, X), "tuple of primals"),
        (lambda: tg.jvp(np.sin, (X,), (1.0,)), "tangent has shape"),
        (lambda: tg.vjp(lambda x: [x, x], 1.0)[1]([1.0]), "same nesting"),
    ],
)
def test_invalid_use_raises_with_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert float(Value(1.0)) == 1  # the thread's mode is restored
