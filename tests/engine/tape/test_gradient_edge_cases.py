"""Edge cases that autograd libraries have differentiated incorrectly, each eager and compiled."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["eager", "compiled"])
def jit(request):
    return tg.jit if request.param == "compiled" else lambda f: f


@pytest.fixture(params=[(), (3,)], ids=["scalar", "array"])
def shape(request):
    return request.param


def compute_value_and_gradient(jit, f, data):
    x = Value(data)

    def run_step():
        y = f(x)
        y.sum().backward() if y.shape else y.backward()
        return y

    return jit(run_step)().data, x.grad


def compute_derivatives(jit, f, data, count):
    """Return the first `count` derivatives of the elementwise function `f`."""

    def run_step(data):
        x = Value(data)
        derivatives = [f(x)]
        for _ in range(count):
            derivatives += tg.gradients(derivatives[-1].sum(), [x])
        return derivatives[1:]

    return np.array([np.ravel(x.data) for x in jit(run_step)(np.asarray(data))]).T


@pytest.mark.parametrize("clear_between, expected", [(False, 54), (True, 27)])
def test_backward_twice(jit, shape, clear_between, expected):
    x = Value(np.full(shape, 3.0))

    def run_step():
        y = x * x * x
        y.backward(np.ones(shape) if shape else None)
        if clear_between:
            x.zero_grad()
        y.backward(np.ones(shape) if shape else None)

    jit(run_step)()
    assert_array_equal(x.grad, expected)


def make_repeated_sum(addition_count):
    def f(x):
        total = x
        for _ in range(addition_count):
            total = total + x
        return total

    return f


def test_graph_depth_of_one_million():
    assert compute_value_and_gradient(lambda f: f, make_repeated_sum(1_000_000), 1.0) == (
        1_000_001,
        1_000_001,
    )


def test_graph_deeper_than_recursion_limit(jit, shape):
    assert_array_equal(
        compute_value_and_gradient(jit, make_repeated_sum(1500), np.ones(shape)), 1501
    )


INF = math.inf
ELEMENTWISE = {
    "tanh(1000)": (tg.tanh, 1000, 1, 0),
    "sigmoid(-1000)": (tg.sigmoid, -1000, 0, 0),
    "softplus(0)": (tg.softplus, 0, math.log(2), 0.5),
    "softplus(1000)": (tg.softplus, 1000, 1000, 1),
    "powers at 0": (lambda x: x**0 + x**1 + x**2, 0, 1, 1),
    "sqrt not selected at 0": (lambda x: tg.where(x > 0, tg.sqrt(x), 0), 0, 0, 0),
    "sqrt not selected at -1": (lambda x: tg.where(x > 0, tg.sqrt(x), 0), -1, 0, 0),
    "x log x at 0": (lambda x: tg.where(x > 0, x * tg.log(x), 0), 0, 0, 0),
    "relu at 0": (tg.relu, 0, 0, 0),
    "abs at 0": (abs, 0, 0, 0),
    "a tie": (lambda x: tg.maximum(x, 2), 2, 2, 0.5),
    "1/0": (lambda x: 1 / x, 0, INF, -INF),
    "log(0)": (tg.log, 0, -INF, INF),
    "overflow": (tg.exp, 1000, INF, INF),
    "root of a negative": (lambda x: x**0.5, -4, math.nan, math.nan),
    "0 to a power": (lambda x: 0**x, 2, 0, 0),
    "cross-entropy at 0": (lambda z: binary_cross_entropy(z, 0), 0, math.log(2), 0.5),
    "cross-entropy at -50": (lambda z: binary_cross_entropy(z, 1), -50, 50, -1),
}


def binary_cross_entropy(z, target):
    return nn.binary_cross_entropy_with_logits(z, target, reduction="none")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(jit, shape, name):
    f, x, *expected = ELEMENTWISE[name]
    for actual, expected_part in zip(
        compute_value_and_gradient(jit, f, np.full(shape, x)), expected, strict=True
    ):
        assert_allclose(actual, expected_part, atol=1e-15)


REDUCTIONS = {
    "an index used shared_weight": (lambda x: x[[0, 0]].sum(), [5, 7], 10, [2, 0]),
    "max of abs": (lambda x: abs(x).max(), [9, 9, -9, 2], 9, [1 / 3, 1 / 3, -1 / 3, 0]),
    "a logit of -inf": (
        lambda x: nn.cross_entropy(x, 1),
        [-INF, 0, 0],
        math.log(2),
        [0, -0.5, 0.5],
    ),
    "max of NaNs": (np.max, [1, math.nan, 3, math.nan], math.nan, [math.nan] * 4),
    "min of NaNs": (np.min, [1, math.nan, 3], math.nan, [math.nan] * 3),
    "the angle of the origin": (lambda x: np.arctan2(*x), [0, 0], 0, [0, 0]),
    "product with a zero": (np.prod, [2, 0, 3], 0, [0, 6, 0]),
    "norm of zeros": (np.linalg.norm, [0, 0], 0, [0, 0]),
    "std of equal numbers": (np.std, [1, 1, 1], 0, [0, 0, 0]),
    "error against a column": (lambda x: nn.mse_loss(x, [[1], [2], [3]]), [1, 2, 3], 0, [0, 0, 0]),
    "mean with NaN": (np.nanmean, [1, math.nan, 3], 2, [0.5, 0, 0.5]),
    "NaN replaced": (lambda x: np.nan_to_num(x, posinf=5).sum(), [1, math.nan, INF], 6, [1, 0, 0]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(jit, name, dtype):
    f, x, *expected = REDUCTIONS[name]
    for actual, expected_part in zip(
        compute_value_and_gradient(jit, f, np.array(x, dtype)), expected, strict=True
    ):
        assert_allclose(actual, expected_part, atol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "f, x, expected",
    [
        (lambda z: binary_cross_entropy(z, 0), 0, [0.5, 0.25]),
        (lambda x: tg.exp(-(x**2)), 0, [0, -2, 0, 12]),
        (lambda x: 2 * x, 5, [2, 0, 0]),
        (lambda x: (x - 1) * (x - 1), 1, [0, 2]),
    ],
    ids=["cross-entropy", "exp(-x²)", "2x", "at a minimum"],
)
def test_higher_derivatives(jit, shape, f, x, expected):
    for actual in compute_derivatives(jit, f, np.full(shape, float(x)), len(expected)):
        assert_allclose(actual, expected, atol=1e-14)


@pytest.mark.parametrize("f", [lambda x: np.float64(2) * x, lambda x: x * np.float64(2)])
def test_numpy_scalar_preserves_float32(jit, shape, f):
    y, gradient = compute_value_and_gradient(jit, f, np.ones(shape, np.float32))
    assert y.dtype == gradient.dtype == np.float32
    assert_array_equal([y, gradient], 2)


def test_overwriting_a_leaf_before_backward(jit, shape):
    x = Value(np.full(shape, 3.0))

    def run_step():
        y = (x * x).sum()
        x.data *= 100
        y.backward()

    jit(run_step)()
    assert_array_equal(x.grad, 6)
    assert_array_equal(x.data, 300)


@pytest.mark.parametrize("f", [np.multiply, np.dot, lambda x, array: tg.where(True, array * x, 0)])
def test_overwriting_an_array_before_backward(f):
    x, array = Value([1.0, 1.0]), np.array([2.0, 3.0])
    y = f(x, array).sum()
    array[:] = 0
    y.backward()
    assert_array_equal(x.grad, [2, 3])


def test_overwriting_an_index_or_a_mask_before_backward():
    x, index, mask = Value([1.0, 1.0]), np.array([0, 0]), np.array([False, True])
    y = x[index].sum() + tg.where(mask, x, 0).sum()
    index[:], mask[:] = 1, False
    y.backward()
    assert_array_equal(x.grad, [2, 1])


def test_nested_and_shared_layers_count_once(jit):
    class Net(nn.Module):
        def __init__(self):
            shared = nn.Linear(1, 1, bias=False)
            self.blocks = [[shared], [nn.Linear(1, 1, bias=False), shared]]

        def forward(self, x):
            for block in self.blocks:
                for layer in block:
                    x = layer(x)
            return x

    net = Net()
    shared_weight, single_weight = net.parameters()
    shared_weight.data, single_weight.data = 3, 5
    jit(lambda: net(np.ones(1)).backward())()
    assert (shared_weight.grad.item(), single_weight.grad.item()) == (30, 9)
