"""A write to a view of a parameter raises, because it would not reach the parameter."""

import pickle

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn
from tinygrad_ml.nn.scalar import MLP

VIEWS = {
    "row": lambda w: w[0],
    "slice": lambda w: w[0:1],
    "transpose": lambda w: w.T,
    "reshape": lambda w: w.reshape(-1),
    "iteration": lambda w: next(iter(w)),
    "nested": lambda w: w.T[1:].ravel()[::2],
    "split": lambda w: tg.split(w, 2)[0],
}
WRITES = {
    "multiply": lambda view: view.__imul__(0),
    "data": lambda view: setattr(view, "data", 5.0),
    "data_item": lambda view: view.data.__setitem__(..., 5.0),
    "constant": lambda view: nn.init.constant_(view, 5),
    "normal": nn.init.normal_,
}


@pytest.mark.parametrize("get_view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("wrap", [lambda function: function, tg.jit])
def test_write_to_view_raises(get_view, write, requires_grad, wrap):
    weight = nn.Parameter(np.ones((2, 3)), requires_grad=requires_grad)

    def write_view():
        with tg.no_grad():
            write(get_view(weight))

    errors = (AttributeError, RuntimeError, ValueError, tg.CompileError)
    with pytest.raises(errors, match="base.data|read-only|in place"):
        wrap(write_view)()
    assert (weight.data == 1).all()


def test_view_made_while_recording_raises_under_no_grad():
    row = Value(np.ones((2, 3)))[0]
    with tg.no_grad(), pytest.raises(RuntimeError, match="base.data"):
        row *= 0


def test_initialising_part_of_buffer_raises():
    with pytest.raises(AttributeError, match="base.data"):
        nn.init.zeros_(nn.BatchNorm1d(3).running_var[[0]])


def test_frozen_parameter_is_updated_under_no_grad():
    weight = alias = nn.Parameter([2.0], requires_grad=False)
    with tg.no_grad():
        alias *= 0.5
    assert weight.item() == 1


def test_computed_results_stay_writable():
    weight = Value(np.ones((2, 3)))
    with tg.no_grad():
        activations, rows, new_leaf = (weight * 2).reshape(-1), weight[[0, 1]], weight[0]
        activations.data[0] = 0
        activations += 1
        rows += 1
    new_leaf.requires_grad = True
    new_leaf.data -= 1
    assert [x.sum().item() for x in (activations, rows, new_leaf, weight)] == [16, 12, 0, 6]


def unpack_minimum(x):
    values, _ = x.min(1)
    return values


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.transpose(0, 1), "swapaxes"),
        (lambda x: x.transpose(-2, -1), "swapaxes"),
        (lambda x: x.repeat(2, 1), "tile"),
        (lambda x: x[0].repeat(2), "tile"),
        (lambda x: x.max(1)[0], "argmax"),
        (unpack_minimum, "argmin"),
    ],
)
def test_ambiguous_pytorch_spelling_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Value(np.ones((2, 3))))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.transpose(x, (0, 1)),
        lambda x: x.transpose((0, 1)),
        lambda x: x.transpose(1, 0),
        lambda x: x.repeat(2),
        lambda x: x.repeat(2, axis=1),
        lambda x: x.max(1)[:, None],
        lambda x: x.max(axis=1)[0],
    ],
)
def test_unambiguous_numpy_spelling_matches_numpy(call):
    array = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(call(Value(array)).data, call(array))


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "gelu"])
def test_scalar_network_can_be_pickled(activation):
    model = MLP(2, [3, 1], activation=activation)
    assert pickle.loads(pickle.dumps(model))([1.0, 2.0]).item() == model([1.0, 2.0]).item()
