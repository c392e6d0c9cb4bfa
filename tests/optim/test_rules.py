"""Adagrad, Adadelta and Muon against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_ml import Value, optim


def apply_gradients(cls, gradients, **options):
    w = Value(np.zeros(gradients.shape[1:]))
    optimizer = cls([w], **options)
    for w.grad in gradients:
        optimizer.step()
    return w.data


def test_adagrad_equals_its_closed_form():
    gradients = np.random.default_rng(0).normal(size=(6, 3))
    rates = 0.5 / (1 + 0.1 * np.arange(6))
    expected = -rates @ (gradients / np.sqrt(2 + np.cumsum(gradients**2, axis=0)))
    options = {"lr": 0.5, "lr_decay": 0.1, "initial_accumulator_value": 2}
    assert_allclose(apply_gradients(optim.Adagrad, gradients, **options), expected)


def test_adadelta_takes_two_steps_as_computed_by_hand():
    # The mean squares of the gradients are 8 and 12, and that of the first update is 8/9.
    first, second = 4 * (1 / 9) ** 0.5, 4 * ((8 / 9 + 1) / 13) ** 0.5
    actual = apply_gradients(optim.Adadelta, np.array([4.0, 4.0]), lr=2, rho=0.5, eps=1)
    assert actual == pytest.approx(-2 * (first + second))


@pytest.mark.parametrize("shape", [(2, 5), (8, 2), (1, 1)])
def test_converged_muon_update_is_the_polar_factor(shape):
    gradients = np.random.default_rng(0).normal(size=(2, *shape))
    left, _, right = np.linalg.svd([gradients[0], gradients[0] + 6 * gradients[1]], False)
    expected = -(max(1, shape[0] / shape[1]) ** 0.5) * np.tensordot([0.9, 1], left @ right, 1)
    options = {"lr": 1, "momentum": 0.5, "ns_coefficients": (1.5, -0.5, 0), "ns_steps": 40}
    assert_allclose(apply_gradients(optim.Muon, gradients, **options), expected)
