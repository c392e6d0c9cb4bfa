"""`minimize` compiles a long search's objective, and otherwise evaluates it eagerly."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml.optim import compilation

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def compiled_results(monkeypatch):
    """Compile at the third evaluation, and list whether each compiled call gave a result."""
    monkeypatch.setattr(compilation, "_FIXED_COST", 0)
    monkeypatch.setattr(compilation, "_COST_PER_NODE", 3)
    results, call = [], compilation.CompiledLoss.__call__

    def record_call(self):
        result = call(self)
        results.append(result is not None)
        return result

    monkeypatch.setattr(compilation.CompiledLoss, "__call__", record_call)
    return results


def compute_rosenbrock(x, y):
    return ((1 - x) ** 2 + 100 * (y - x * x) ** 2).sum()


def test_compiled_search_finds_the_minimum_and_keeps_gradients(compiled_results):
    x, y, unused = tg.Value([-1.2, 2.0], dtype="float32"), tg.Value(1.0), tg.Value([5.0])
    y.grad = 7.0
    with tg.no_grad():
        result = tg.minimize(lambda: compute_rosenbrock(x, y), [x, y, unused])
    assert result.loss < 1e-12 and len(compiled_results) > 10 and all(compiled_results)
    np.testing.assert_allclose([*x.data, y.data], 1, atol=1e-6)
    assert (x.dtype, y.grad, unused.tolist()) == (np.float32, 7.0, [5.0])


@pytest.mark.parametrize("cause", ["branch", "side effect", "changed state"])
def test_search_continues_eagerly(compiled_results, cause):
    x, y, log, settings = tg.Value(-1.2), tg.Value(1.0), [], {"scale": 1.0}

    def compute_loss():
        if cause == "side effect":
            log.append(1)
        loss = settings["scale"] * compute_rosenbrock(x, y)
        return -loss if cause == "branch" and loss < 0 else loss

    def change_state(loss):
        if cause == "changed state" and loss < 1:
            settings["scale"] = 0.5

    assert tg.minimize(compute_loss, [x, y], callback=change_state).converged
    assert x.data == pytest.approx(1)
    assert compiled_results.count(False) == 1 and not compiled_results[-1]
