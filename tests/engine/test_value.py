import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

scalar_and_array = pytest.mark.parametrize("data", [2.0, [2.0, 3.0]], ids=["scalar", "array"])


@pytest.mark.parametrize(
    "data, dtype",
    [
        (1, "float64"),
        (True, "float64"),
        ([[1, 2]], "float64"),
        (np.float32(1), "float32"),
        (np.ones(2, "float32"), "float32"),
        (np.ones(2, ">f4"), "float32"),
        (np.ones(2, "float16"), "float64"),
        (np.arange(6)[::-2], "float64"),
        (pd.DataFrame({"a": [1], "b": [True], "c": [0.5]}), "float64"),
    ],
)
def test_constructor_converts_data(data, dtype):
    x = Value(data)
    assert_array_equal(x.data, np.asarray(data, float))
    assert (x.dtype, x.shape) == (dtype, np.shape(data))
    assert (np.result_type(x.grad), np.shape(x.grad), np.any(x.grad)) == (dtype, x.shape, False)


@pytest.mark.parametrize(
    "data, message",
    [
        ("3", "got '3' of type str"),
        ([1, None], "got None"),
        (1j, "complex"),
        ([Value(1), Value(2)], "tg.stack"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked entries"),
    ],
)
def test_constructor_rejects_invalid_data(data, message):
    with pytest.raises(TypeError, match=message):
        Value(data)


def test_constructor_numpy_and_detach_copy_data():
    array = np.ones(2)
    x = Value(array)
    array[0] = x.numpy()[1] = x.detach().data[0] = 7
    assert x.tolist() == [1, 1]


def test_constants_adopt_the_dtype_and_values_promote():
    float32_value, float64_value = Value(np.ones(2, "float32")), Value([1.0, 1.0])
    assert (float32_value * np.ones(2)).dtype == (2.0**float32_value).dtype == np.float32
    assert (float32_value * float64_value).dtype == (float32_value * Value(1.0)).dtype == np.float64
    (float32_value * float64_value).sum().backward()
    assert (float32_value.grad.dtype, float64_value.grad.dtype) == (np.float32, np.float64)


@scalar_and_array
@pytest.mark.parametrize("zero", [0, 0.0, None])
def test_assigning_zero_clears_gradient(data, zero):
    x = Value(data)
    x.sum().backward()
    x.grad = zero
    assert_array_equal(x.grad, np.zeros(x.shape), strict=True)


@scalar_and_array
def test_manual_update_step(data):
    p = Value(data)
    (p * p).sum().backward()
    p.data -= 0.25 * p.grad
    assert_array_equal(p.data, np.divide(data, 2))
    with tg.no_grad():
        alias = p
        alias -= 0.25 * p.grad
    assert alias is p and not np.any(p.data)


@scalar_and_array
@pytest.mark.parametrize("cls", [Value, nn.Parameter])
def test_update_that_would_only_rebind_variable_raises(data, cls):
    p = cls(data)
    loss = (p * p).sum()
    with pytest.raises(RuntimeError, match=r"p\.data -="):
        p -= 0.1 * tg.gradients(loss, [p])[0]
    loss.backward()
    with pytest.raises(RuntimeError, match=r"p\.data -="):
        p -= 0.1 * p.grad


@scalar_and_array
def test_augmented_assignment_creates_new_node(data):
    x, start = Value(data), Value(np.zeros(np.shape(data)))
    total = start
    for _ in range(3):
        total += x * x
    total.sum().backward()
    assert_array_equal(x.grad, np.multiply(data, 6))
    assert not np.any(start.data)


def test_inner_nodes_are_immutable():
    y = Value([1.0, 2.0]) * 2
    with pytest.raises(AttributeError, match="result of 'multiply'"):
        y.data = [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        y.data[0] = 0
    with pytest.raises(TypeError, match="cannot be changed in place"):
        y[0] = 0
    assert y.tolist() == [2, 4]


def test_assignment_keeps_shape_and_dtype():
    x = Value(np.ones(2, "float32"))
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        x.data = [1, 2, 3]
    x.data = 5
    assert_array_equal(x.data, np.full(2, 5, "float32"), strict=True)


@scalar_and_array
def test_op_inputs_and_label_expose_graph(data):
    x = Value(data, label="x")
    y = 3 - x
    assert (x.op, x.inputs, x.label, y.op, y.label) == (None, (), "x", "subtract", None)
    constant, operand = y.inputs
    assert operand is x and constant.item() == 3 and not constant.requires_grad


def test_scalar_supports_python_number_protocols():
    x = Value(2.567)
    assert (f"{x:.1f}", float(x), int(x), round(x, 2), bool(x)) == ("2.6", 2.567, 2, 2.57, True)
    assert [part.item() for part in divmod(Value(7), 2)] == [3, 1]
    assert max(Value(1), x) is x
    assert repr(x) == "Value(data=2.567, grad=0.0)"
    with pytest.raises(ValueError, match="not one number"):
        bool(Value([1, 2]))


def test_comparisons_match_numpy_and_hash_is_by_identity():
    a, b = Value(1.0), Value(1.0)
    assert type(a == b) is np.bool_ and a == b and len({a, b, a}) == 2
    assert_array_equal(Value([1, 3]) > 2, np.array([False, True]), strict=True)
    assert a != "text"


@scalar_and_array
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_hold_data_but_no_graph(data, clone):
    x = nn.Parameter(data, label="x")
    y = (x * x).sum()
    y.backward()
    duplicate = clone(x)
    assert (type(duplicate), duplicate.label, duplicate.requires_grad) == (nn.Parameter, "x", True)
    assert_array_equal(duplicate.grad, x.grad)
    duplicate.data += 1
    assert_array_equal(x.data, data)
    assert (clone(y).op, clone(y).item()) == (None, y.item())


def test_a_graph_is_freed_without_the_cycle_collector():
    def build_graphs():
        x, s = Value(np.ones((2, 3))), Value(2.0)
        y = nn.MLP(3, [4, 1])(x).mean() + (s * s).tanh() + np.std(x[0])
        tg.gradients(y, [x])[0].sum().backward()
        tg.hessian(np.prod)(np.ones(2))

    build_graphs()
    gc.collect(1)
    gc.disable()
    try:
        build_graphs()
        assert gc.collect(0) == 0
    finally:
        gc.enable()
