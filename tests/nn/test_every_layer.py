"""Every layer works under `vmap` and `jit`, and draws as one box."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.nn.layer_cases import SAMPLERS, Case, call_layer, create_callable, draw_case
from tinygrad_ml import nn
from tinygrad_ml.viz.diagram_builder import build_diagram

# Layers that cannot be compared with PyTorch's: they draw random numbers, or it lacks them.
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 2, 2))
OTHER_CASES = {
    "Dropout": Case({}, [IMAGES]),
    "Dropout1d": Case({}, [IMAGES[0]]),
    "Dropout2d": Case({}, [IMAGES]),
    "Perceptron": Case({"nin": 2, "dtype": np.float64}, [IMAGES]),
}
LAYER_NAMES = [name for name in SAMPLERS if not name.islower()] + list(OTHER_CASES)


def create_layer(name):
    tg.seed(0)
    options, arrays, keywords = OTHER_CASES.get(name) or draw_case(name, 3)
    layer = create_callable(name, options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer, arrays, keywords


def test_no_layer_is_left_out():
    classes = [getattr(nn, name) for name in nn.__all__ if name[0].isupper()]
    names = {cls.__name__ for cls in classes if issubclass(cls, nn.Module)}
    containers = {"Module", "ModuleList", "ModuleDict", "Sequential", "MLP", "Identity"}
    containers |= {"ParameterList", "ParameterDict"}
    assert names - containers == set(LAYER_NAMES)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_compiled_vmap_equals_a_loop(name):
    layer, arrays, keywords = create_layer(name)
    layer.eval()  # a batched write to running statistics raises
    batches = [np.stack([x, np.roll(x, 1)]) for x in arrays]
    batches = [tg.Value(x) if x.dtype.kind == "f" else x for x in batches]
    leaves = [x for x in batches if isinstance(x, tg.Value)] + layer.parameters()

    def call(*inputs):
        return call_layer(layer, inputs, keywords)

    def append_gradients(outputs):
        return [*outputs, *tg.gradients(sum(tg.sin(y).sum() for y in outputs), leaves)]

    def run_batched():
        return append_gradients(tg.vmap(call)(*batches))

    rows = [call(*(x[index] for x in batches)) for index in range(2)]
    expected = append_gradients([tg.stack(column) for column in zip(*rows, strict=True)])
    for results in (run_batched(), tg.jit(run_batched)()):
        for actual, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), reference.numpy(), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_each_result_draws_as_one_box(name):
    layer, arrays, keywords = create_layer(name)
    inputs = [tg.Value(x) if x.dtype.kind == "f" else x for x in arrays]
    outputs = call_layer(layer, inputs, keywords)
    # An affine layer shows its product and its sum, unless modules are collapsed.
    detail = "modules" if name in ("Linear", "Perceptron") else "operations"
    diagram = build_diagram(outputs, None, detail, 1000)
    boxes = [box for box in diagram.boxes if box.definition]
    if name.startswith("Transformer"):  # a cluster of the layers that it contains
        assert len(boxes) <= 2 * len(layer.modules())
    else:
        assert len(boxes) == len(outputs)
    for box in boxes:
        assert not box.definition.endswith("…") and max(map(len, box.detail_lines or [""])) <= 64
