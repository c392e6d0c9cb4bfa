"""Trainable Values outside `model.parameters()`."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import Value, nn, optim

X, Y = make_blobs()
HEADS = {}  # a global is no part of a model


class ScaledLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.scale = 0.1 * nn.Parameter(np.ones(3))

    def forward(self, x):
        return super().forward(x) * self.scale


class GlobalHeadModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        HEADS[self] = nn.Linear(4, 3)

    def forward(self, x):
        return HEADS[self](super().forward(x))


class LazyHeadModel(nn.Linear):
    head = None

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        self.head = self.head or nn.Linear(4, 3)
        return self.head(super().forward(x))


class TemperatureLoss(nn.Module):
    def __init__(self):
        self.temperature = nn.Parameter(1.0)

    def forward(self, logits, labels):
        return nn.cross_entropy(logits / self.temperature, labels)


@pytest.mark.filterwarnings("ignore:fit is training eagerly")
@parametrize_jit
@pytest.mark.parametrize("model_class", [ScaledLinear, GlobalHeadModel, LazyHeadModel])
def test_unregistered_model_parameter_raises(model_class, jit):
    model = model_class()
    before = model.weight.numpy()
    with pytest.raises(ValueError, match="neither trained nor saved"):
        train(model, jit=jit)
    assert np.array_equal(model.weight.data, before)


@parametrize_jit
def test_unregistered_parameter_may_be_frozen_or_passed_to_optimizer(jit):
    model = GlobalHeadModel()
    head = HEADS[model]
    before = head.weight.numpy()
    train(model, optimizer=optim.Adam(model.parameters() + head.parameters()), jit=jit)
    assert not np.array_equal(head.weight.data, before)
    head.requires_grad_(False)
    assert train(model, jit=jit).compiled is jit


def test_teacher_in_loss_compiles_and_is_unchanged():
    def run(jit):
        model, teacher = make_network(0), make_network(1)
        history = train(model, X, loss=lambda out, x: nn.mse_loss(out, teacher(x)), jit=jit)
        assert history.compiled is jit
        assert_same_state(teacher, make_network(1))
        assert not any(param.grad.any() for param in teacher.parameters())
        return model

    assert_same_state(run(True), run(False), 1e-12)


@parametrize_jit
def test_leaf_created_in_each_step_is_allowed(jit):
    class ForceModel(nn.MLP):
        def forward(self, x):
            x = Value(x)
            return tg.gradients(super().forward(x).sum(), [x])[0]

    model = ForceModel(4, [8, 1], activation="tanh")
    assert train(model, X, loss=nn.mse_loss, jit=jit).compiled is jit


def test_loss_with_parameters_needs_an_optimiser():
    model, loss = make_network(), TemperatureLoss()
    with pytest.raises(ValueError, match="loss has parameters of its own"):
        train(model, loss=loss)
    train(model, loss=loss, optimizer=optim.Adam(model.parameters() + loss.parameters()))
    assert loss.temperature.item() != 1


@parametrize_jit
def test_invalid_data_leaves_loss_parameters_unchanged(jit):
    model, loss = make_network(), TemperatureLoss()
    optimizer = optim.Adam(model.parameters() + loss.parameters())
    with pytest.raises(ValueError, match="label 7"):
        train(model, X, [*Y[:-1], 7], loss=loss, optimizer=optimizer, shuffle=False, jit=jit)
    assert loss.temperature.item() == 1
