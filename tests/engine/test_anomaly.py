"""`detect_anomaly` ignores masks and discarded branches, and reports other non-finite elements."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

MASK = np.tri(2, dtype=bool)
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda function: function, tg.jit])


def run_step(function, wrap):
    x = Value([[4.0, -1.0], [0.0, 1.0]])

    def step():
        with tg.detect_anomaly():
            function(x).sum().backward()

    wrap(step)()
    return x.grad


HARMLESS = {
    "causal": lambda x: nn.scaled_dot_product_attention(x, x, x, is_causal=True),
    "empty_row": lambda x: nn.scaled_dot_product_attention(x, x, x, np.tri(2, k=-1, dtype=bool)),
    "where_mask": lambda x: tg.where(MASK, x, -np.inf).softmax(-1) * x,
    "added_mask": lambda x: (x + np.where(MASK, 0, -np.inf)).logsumexp(-1),
    "masked_loss": lambda x: nn.cross_entropy(tg.where(MASK, x, -np.inf), [0, 1]),
    "branch": lambda x: tg.where(x > 0, tg.log(x) * 2, 0),
    "branch_and_mask": lambda x: tg.where(x > 0, tg.sqrt(x), -np.inf).softmax(-1) * x,
    "discarded_gradient": lambda x: tg.sqrt(tg.where(x > 0, x, 0)),
}


@eager_and_compiled
@pytest.mark.parametrize("function", HARMLESS.values(), ids=HARMLESS)
def test_harmless_non_finite_elements_pass(function, wrap):
    x = Value([[4.0, -1.0], [0.0, 1.0]])
    function(x).sum().backward()
    np.testing.assert_allclose(run_step(function, wrap), x.grad, atol=1e-12)


@eager_and_compiled
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tg.where(x < 2, tg.sqrt(x), 0), "'sqrt' gave nan"),
        (lambda x: tg.where(MASK, tg.exp(x * 1000), -np.inf).softmax(-1), "'exp' gave inf"),
        (lambda x: (x - np.inf).softmax(-1), "gave nan"),
        (lambda x: tg.where(MASK, x, -np.inf), "the loss is -inf"),
        (lambda x: tg.sqrt(x * x + x - x * x + 1), "backward, 'sqrt'"),
    ],
)
def test_anomaly_names_its_operation(function, message, wrap):
    with pytest.raises(FloatingPointError, match=message):
        run_step(function, wrap)


def test_discarded_branch_is_not_reported_for_later_anomaly():
    with pytest.raises(FloatingPointError, match="'divide' gave inf"):
        run_step(lambda x: 1 / tg.where(x > 0, tg.sqrt(x), 0), lambda function: function)


def test_anomaly_under_no_grad_raises_when_read():
    with tg.detect_anomaly(), tg.no_grad():
        result = Value(-1.0).log() + 1
        with pytest.raises(FloatingPointError, match="'log' gave nan from -1.0"):
            result.item()


def test_transform_reports_only_real_anomalies():
    with tg.detect_anomaly():
        assert tg.grad(lambda x: tg.where(x > 0, tg.sqrt(x), x))(-1.0) == 1
        with pytest.raises(FloatingPointError, match="backward, 'sqrt'"):
            tg.grad(tg.sqrt)(0.0)
