"""Each layer and function, against finite differences and compiled against eager."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.nn.layer_cases import SAMPLERS, call_layer, create_callable, draw_case
from tinygrad_ml import nn


@pytest.mark.parametrize("name", SAMPLERS)
def test_gradients_match_finite_differences_eager_and_compiled(name):
    tg.seed(0)
    options, arrays, keywords = draw_case(name, 3)
    layer = create_callable(name, options)
    inputs = [tg.Value(x) if x.dtype.kind == "f" else x for x in arrays]
    leaves = [x for x in inputs if isinstance(x, tg.Value)]
    leaves += layer.parameters() if isinstance(layer, nn.Module) else []

    def compute_loss():
        return sum(tg.sin(y + 0.5).sum() for y in call_layer(layer, inputs, keywords))

    def compute_loss_and_gradients():
        loss = compute_loss()
        return loss, *tg.gradients(loss, leaves)

    eager = [x.numpy() for x in compute_loss_and_gradients()]
    for result, expected in zip(tg.jit(compute_loss_and_gradients)(), eager, strict=True):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-7, atol=1e-9)

    generator = np.random.default_rng(0)
    for leaf, gradient in zip(leaves, eager[1:], strict=True):
        data, direction, losses = leaf.numpy(), generator.normal(size=leaf.shape), []
        for step in (1e-6, -1e-6):
            leaf.data = data + step * direction
            losses.append(compute_loss().item())
        leaf.data = data
        estimate = (losses[0] - losses[1]) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(estimate, rel=1e-4, abs=1e-6)
