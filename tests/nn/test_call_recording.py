"""`record_module_calls` gives each call's output and gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.nn.call_recording import record_module_calls


@pytest.mark.parametrize("jit", [lambda f: f, tg.jit], ids=["eager", "compiled"])
def test_outputs_and_gradients_are_recorded(jit):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())

    def measure_first_layer(x):
        with record_module_calls() as calls:
            model(x).sum().backward()
        assert [call.module for call in calls] == [model[0], model[1], model]
        return calls[0].outputs[0].data, calls[0].get_output_gradient()

    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
    output, gradient = jit(measure_first_layer)(x)
    assert_allclose(output, model[0](x).data, rtol=1e-5)
    assert_allclose(gradient, 1 - np.tanh(output) ** 2, rtol=1e-5)


def test_recordings_nest_and_end_with_their_block():
    layer = nn.Tanh()
    with record_module_calls() as outer_calls:
        layer(tg.Value(1.0))
        with record_module_calls() as inner_calls:
            layer(tg.Value(2.0))
    layer(tg.Value(3.0))
    assert [call.inputs[0].item() for call in outer_calls] == [1, 2]
    assert [call.get_output_gradient() for call in inner_calls] == [None]
