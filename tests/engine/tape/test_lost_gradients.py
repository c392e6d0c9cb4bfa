"""A gradient that a conversion or a copy would drop is an error; logging is not."""

import copy
import math
import pickle
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

LOST_GRADIENT = pytest.raises((RuntimeError, TypeError, ValueError), match="gradient|sequence")


def assign_element(value):
    array = np.zeros(3)
    array[1] = value
    return array.sum()


def fill_array(value):
    array = np.zeros(3)
    array.fill(value)
    return array.sum()


def add_in_place(value):
    array = np.zeros(3)
    array += value
    return array.sum()


CONVERSIONS = {
    "float": float,
    "exp": math.exp,
    "complex": lambda value: complex(value).real,
    "fsum": lambda value: math.fsum([value, value]),
    "fmean": lambda value: statistics.fmean([value, value]),
    "float64": np.float64,
    "array": lambda value: np.array([value, value], float).sum(),
    "fromiter": lambda value: np.fromiter([value], float).sum(),
    "element": assign_element,
    "fill": fill_array,
    "in_place": add_in_place,
    "rewrapped": lambda value: Value(float(value)),
    "inner_node": lambda value: math.exp(value * 2),
    "shadowed_print": lambda value, print=abs: print(float(value)),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("previous_step_count", [0, 2])
def test_converted_float_in_loss_raises(convert, dtype, previous_step_count):
    weight = Value(1.0, dtype=dtype)
    for _ in range(previous_step_count):
        loss = weight * weight
        loss.backward()
        weight.data -= 0.001 * float(loss)
    with LOST_GRADIENT:
        (weight * convert(weight)).backward()


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda function: tg.grad(function)(1.0),
        lambda function: tg.gradients(function(x := Value(1.0)), [x]),
        lambda function: tg.minimize(lambda: function(x), [x]) if (x := Value(1.0)) else None,
        lambda function: tg.jit(lambda: function(Value(1.0)).backward())(),
    ],
)
def test_every_differentiation_entry_point_raises(differentiate):
    with LOST_GRADIENT:
        differentiate(lambda x: x * math.exp(x))


def test_error_names_line_and_rebuilt_graph_passes():
    x = Value(1.0)
    loss = x * math.exp(x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"loss = x \* math.exp\(x\)"):
            loss.backward()
    (x * np.exp(x) * 1.0).backward()
    assert x.grad == pytest.approx(2 * math.e)


@pytest.mark.parametrize("read", [lambda w: w.grad, lambda w: optim.SGD([w], lr=0.1).step()])
def test_leaf_reached_only_through_float_raises_when_gradient_is_read(read):
    weight, bias = Value(1.0), Value(2.0)
    (math.exp(weight) * bias).backward()
    with LOST_GRADIENT:
        read(weight)


def test_unrelated_backward_does_not_expire_conversion():
    x = Value(1.0)
    first = x * x
    factor = math.exp(x)
    first.backward()
    with LOST_GRADIENT:
        (x * factor).backward()


def test_differentiated_node_reused_with_its_float_raises():
    hidden = Value(1.0) * 2
    hidden.backward()
    with LOST_GRADIENT:
        (hidden * math.exp(hidden)).backward()


@pytest.mark.parametrize("shape", [(), (3,)])
def test_logging_in_training_loop_keeps_gradients(shape, capsys):
    weight, inactive = Value(np.full(shape, 2.0)), Value(-1.0)
    optimizer, log = optim.SGD([weight, inactive], lr=0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        for is_last_batch in (False, True):
            error = (weight * weight).sum() + inactive.relu()
            metric, later_metric = error * 3, (weight + inactive).sum()
            if math.isnan(error):
                pytest.fail("the error is NaN")
            loss = error / 2
            log += [float(loss), float(error), float(metric if is_last_batch else loss)]
            loss.backward()
            log += [float(loss), float(error), float(loss * 2)]
        np.testing.assert_allclose(weight.grad, 2 * weight.data)
        optimizer.step()
        log.append(float(later_metric))
        validation_loss = (weight * 3).sum()
        print("%.3f" % validation_loss, f"{float(inactive):.1f}")  # noqa: UP031
        print("perplexity", round(math.exp(validation_loss) * 2, 2), end="\n")
        if float(validation_loss) < 0 or not math.isfinite(validation_loss):
            break
        with tg.no_grad():
            log.append(float(inactive))
    assert float(weight.sum()) == pytest.approx(weight.size * 2 * 0.8**4)
    assert capsys.readouterr().out.count("perplexity") == 4


def test_conversion_does_not_affect_another_model():
    trained, other = Value(1.0), Value(2.0)
    history = [float(trained)]
    (other * 3).backward()
    assert (history, other.grad) == ([1.0], 3.0)


def assign_under_no_grad(layer, weight):
    with tg.no_grad():
        layer.weight.data = weight


def assign_item_under_no_grad(layer, weight):
    element = weight[0, 0]
    with tg.no_grad():
        layer.weight.data[0, 0] = element


def add_under_no_grad(layer, weight):
    with tg.no_grad():
        layer.weight += weight


COPIES = {
    "load": lambda layer, w: layer.load_state_dict({"weight": w, "bias": np.zeros(1)}),
    "data": lambda layer, w: setattr(layer.weight, "data", w * 2),
    "data_item": lambda layer, w: layer.weight.data.__setitem__(..., w),
    "data_no_grad": assign_under_no_grad,
    "item_no_grad": assign_item_under_no_grad,
    "add_no_grad": add_under_no_grad,
    "grad": lambda layer, w: setattr(layer.weight, "grad", w),
    "init": lambda layer, w: nn.init.constant_(layer.weight, w),
    "value": lambda layer, w: Value(w),
    "list": lambda layer, w: Value([w[0, 0], w[0, 1]]),
    "parameter": lambda layer, w: nn.Parameter(w + 1),
    "copy": lambda layer, w: copy.copy(w),
    "deepcopy": lambda layer, w: copy.deepcopy({"w": w}),
    "pickle": lambda layer, w: pickle.dumps(w),
    "backward": lambda layer, w: layer(w).sum().backward(),
    "scalar_backward": lambda layer, w: (w.sum() * 2).backward(),
    "learning_rate": lambda layer, w: optim.SGD(layer.parameters(), lr=w.sum()),
}


@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("transform", [tg.grad, tg.hessian, lambda f: tg.jit(tg.grad(f))])
def test_copy_of_variable_inside_transform_raises(make_copy, transform):
    layer = nn.Linear(2, 1)

    def compute_loss(weight):
        make_copy(layer, weight)
        return layer(np.ones(2)).sum()

    with pytest.raises((TypeError, ValueError, tg.CompileError)) as caught:
        transform(compute_loss)(np.ones((1, 2)))
    assert "gradient" in f"{caught.value} {caught.value.__cause__}"  # NumPy wraps some errors


def test_conversion_in_worker_thread_of_transform_raises():
    with ThreadPoolExecutor(1) as executor, LOST_GRADIENT:
        tg.grad(lambda x: x * executor.submit(math.exp, x).result())(1.0)


def test_independent_copies_inside_transform_work():
    layer = nn.Linear(2, 1)

    def compute_loss(x):
        copy.deepcopy(layer).weight.data = layer.weight * 2
        return tg.array([x, Value(x.detach()) * x]).sum()

    assert tg.grad(compute_loss)(3.0) == 4
