"""A closure that holds parameters is guarded without the rest of its module's globals."""

import warnings

import numpy as np

import tinygrad_ml as tg

SCRIPT = """
import tinygrad_ml as tg

def make_layer():
    linear = tg.nn.Linear(2, 1)
    return lambda x: linear(x)

model = tg.nn.Sequential(make_layer())
unrelated_iterator = (index for index in range(3))

def step(x):
    model.zero_grad()
    model(x).sum().backward()
"""


def test_unrelated_globals_do_not_retrace_a_model_with_a_closure():
    namespace = {"__name__": "user_script"}
    exec(SCRIPT, namespace)
    step = tg.jit(namespace["step"])
    with warnings.catch_warnings(action="error"):
        for index in range(12):
            namespace["index"] = index
            step(np.ones((3, 2), np.float32))
    assert "kernel" in step.kernels()
    assert namespace["model"].parameters()[1].grad.tolist() == [3]
