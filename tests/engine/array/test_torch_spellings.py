"""A PyTorch spelling that is missing raises with the line to write, and that line runs."""

import inspect
import re

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.array.spelling_operands import evaluate_expression
from tinygrad_ml import Value, nn
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.utils import torch_spellings as spellings
from tinygrad_ml.engine.utils.advice import METHOD_ADVICE

EXPRESSIONS = spellings.TENSOR_EXPRESSIONS | spellings.IN_PLACE_EXPRESSIONS


@pytest.mark.parametrize("theirs", EXPRESSIONS)
def test_error_gives_a_line_that_runs(theirs):
    ours = EXPRESSIONS[theirs]
    assert evaluate_expression(ours) is not None
    with pytest.raises(AttributeError) as error:
        evaluate_expression(theirs, Value, torch=tg)
    names = spellings.TENSOR_ADVICE | spellings.PACKAGE_ADVICE
    assert ours in str(error.value) or any(text in str(error.value) for text in names.values())


@pytest.mark.parametrize("transform", [lambda f: f, tg.jit, tg.vmap], ids=["eager", "jit", "vmap"])
@pytest.mark.parametrize(
    ("call", "line"),
    [
        (lambda x: x.view(2, -1), "x.reshape(*shape)"),
        (lambda x: x.size(0), "x.shape[axis]"),
        (lambda x: x.unsqueeze(0), "tg.expand_dims(x, axis)"),
        (lambda x: x.to("cpu"), "write x: everything runs on the CPU"),
        (lambda x: x.float(), "x.astype(np.float32)"),
        (lambda x: x.erf(), "tg.erf(x, ...)"),
        (lambda x: x.add_(1), "write x = x + y"),
        (lambda x: x.transpose(1, -1), "x.swapaxes(1, -1)"),
        (lambda x: tg.transpose(x, 0, 1), "tg.swapaxes(x, 0, 1)"),
        (lambda x: x.flatten(1), "x.reshape(*x.shape[:1], -1)"),
        (lambda x: x.flatten(start_dim=2), "x.reshape(*x.shape[:2], -1)"),
        (lambda x: x.sum(dim=(0, 1)), "write axis=(0, 1)"),
        (lambda x: x.mean(0, keepdim=True), "write keepdims=True"),
        (lambda x: x.sum(1, True), "x.sum(1, keepdims=True)"),
        (lambda x: x.var(unbiased=False), "write ddof=0"),
        (lambda x: tg.triu(x, diagonal=1), "write k=1"),
        (lambda x: tg.max(x, x), "tg.maximum(a, b)"),
        (lambda x: tg.cat([x, x]), "tg.concatenate([x, y], axis)"),
        (lambda x: tg.clamp(x, 0, 1), "tg.clip(x, low, high)"),
        (lambda x: tg.randn(3, device="cpu"), "leave it out"),
        (lambda x: nn.Linear(1, 1).double(), "dtype=np.float64"),
    ],
)
def test_spelling_raises_on_values_and_tracers(call, line, transform):
    x = np.ones((2, 2, 2, 2))
    for operand in [Value(x)] if transform not in (tg.jit, tg.vmap) else [Value(x), x]:
        with pytest.raises(Exception, match=re.escape(line)):
            transform(call)(operand)


def test_advised_names_stay_undefined():
    x, model = Value([1.0]), nn.Linear(1, 1)
    assert [name for name in METHOD_ADVICE if hasattr(x, name) or name in dir(x)] == []
    assert not any(hasattr(tg, name) for name in spellings.PACKAGE_ADVICE)
    assert not hasattr(model, "cuda") and "cuda" not in dir(model) and "weight" in dir(model)


@pytest.mark.parametrize("cls", [Value, Tracer, nn.Module])
def test_advised_names_shadow_no_annotation(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        assert "Undefined" not in str(inspect.signature(method)), name


def test_a_module_or_its_mixin_may_define_an_advised_name():
    class Mixin:
        def compile(self):
            return "compiled"

    class Model(nn.Module, Mixin):
        def __init__(self):
            self.double = nn.Linear(1, 2)

    model = Model()
    assert model.compile() == "compiled" and "double" in dir(model)
    assert list(model.state_dict()) == ["double.weight", "double.bias"]


def test_recommended_parameter_update_works():
    x = nn.Parameter([1.0, 2.0])
    with tg.no_grad():
        x.data = tg.clip(x, 0, 1.5)
    assert x.tolist() == [1.0, 1.5]
