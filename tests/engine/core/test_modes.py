from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

scalar_and_array = pytest.mark.parametrize("data", [0.0, [1.0, 0.0]], ids=["scalar", "array"])


@scalar_and_array
def test_no_grad_builds_no_graph_and_ends_with_its_block(data):
    x = Value(data)
    with pytest.raises(KeyError), tg.no_grad():
        with tg.no_grad():
            pass
        assert ((x * 2).op, tg.exp(x).requires_grad) == (None, False)
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_as_a_decorator():
    double = tg.no_grad()(lambda x: x * 2)
    assert [double(Value(1.0)).requires_grad for _ in range(2)] == [False, False]


def test_modes_are_thread_local():
    def differentiate_log_at_zero():
        return tg.value_and_grad(tg.log)(0.0), (Value(1.0) * 2).requires_grad

    def run_in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(differentiate_log_at_zero).result()

    with tg.no_grad(), tg.detect_anomaly():
        assert run_in_another_thread() == ((-np.inf, np.inf), True)

    def add_one(x):
        assert run_in_another_thread() == ((-np.inf, np.inf), True)
        return x + 1

    assert float(tg.jit(add_one)(1.0)) == 2


@scalar_and_array
def test_forward_anomaly_raises(data):
    message = r"'divide' gave inf from 1.0 and 0.0.*test_modes.py, line \d+: 1 / Value\(data\)"
    with tg.detect_anomaly(), pytest.raises(FloatingPointError, match=message):
        1 / Value(data)


@scalar_and_array
def test_backward_anomaly_names_forward_line(data):
    x = Value(data)
    with tg.detect_anomaly():
        y = tg.sqrt(x)
        with pytest.raises(FloatingPointError, match=r"backward, 'sqrt'.*inf.*y = tg.sqrt\(x\)"):
            y.sum().backward()
    assert not np.any(x.grad)


def test_an_anomaly_in_compiled_code_is_found_at_each_call():
    @tg.jit
    def f(x):
        with tg.detect_anomaly():
            return tg.log(x)

    assert f(Value([1.0])).item() == 0
    with pytest.raises(FloatingPointError, match="'log' gave nan"):
        f(Value([-1.0]))


def test_no_anomaly_in_numerically_stable_code():
    model, x = nn.MLP(3, [4, 2]), Value([[0.0, 1000.0, -1000.0]])
    with tg.detect_anomaly():
        loss = nn.cross_entropy(model(x), [1]) + tg.logsumexp(x) + tg.softplus(x).sum()
        loss.backward()
    assert np.isfinite(x.grad).all()
