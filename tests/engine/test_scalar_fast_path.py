"""The scalar fast path gives the general path's results, and leaves small examples to the core."""

import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tinygrad_ml import Value
from tinygrad_ml.engine import scalar_fast_path
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Observer, override_mode

SCALARS = [0.0, 1.0, -1.0, 0.3, -2.5, 800.0, -800.0, 1e200, math.inf, math.nan]
SCALAR_OPS = [op for op in primitives.REGISTRY.values() if op.scalar_forward]
MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "backprop.md"
CORE_FUNCTIONS = {"apply_primitive", "topological_order", "backpropagate"}

# Runs an example in a new process, and prints the functions that a breakpoint would stop in.
TRACING_SCRIPT = """
import json, sys
from tinygrad_ml import Value

called = {}
def record_call(frame, event, arg):
    called[frame.f_code.co_name] = frame.f_code.co_filename

for _ in range(int(sys.argv[2])):
    Value(1.0) * 2
w = Value(json.loads(sys.argv[1]))
sys.settrace(record_call)
y = (w * 2 + 1).tanh()
y.backward()
sys.settrace(None)
print(json.dumps(called))
"""


@pytest.fixture
def set_warmup_count(monkeypatch):
    return lambda count: monkeypatch.setattr(scalar_fast_path, "_remaining_warmup_count", count)


@pytest.fixture(params=[0, 10**9], ids=["fast path", "warm-up"])
def _each_phase(request, set_warmup_count):
    set_warmup_count(request.param)


def trace_example(data, previous_operation_count=0):
    command = [
        sys.executable,
        "-c",
        TRACING_SCRIPT,
        json.dumps(data),
        f"{previous_operation_count}",
    ]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("data", [0.5, [0.5]], ids=["scalar", "array"])
def test_small_example_runs_functions_that_manual_names(data):
    called = trace_example(data)
    rows = re.findall(r"`(\w+)` in `(tape/\w+\.py)`", MANUAL_PAGE.read_text(encoding="utf-8"))
    files = dict(rows)
    for name in CORE_FUNCTIONS:
        assert Path(called[name]).match(files[name])


def test_fast_path_starts_after_documented_operation_count():
    count = scalar_fast_path.WARMUP_OPERATION_COUNT
    assert f"first {count:,} scalar operations" in MANUAL_PAGE.read_text(encoding="utf-8")
    assert CORE_FUNCTIONS.isdisjoint(trace_example(0.5, count))


def compute_result_and_gradients(op, operands):
    values = [Value(x) for x in operands]
    result = op(*values)
    result.backward()
    return np.ravel([result.data, *[value.grad for value in values]])


@pytest.mark.usefixtures("_each_phase")
@pytest.mark.parametrize("op", SCALAR_OPS, ids=str)
def test_scalars_match_arrays(op):
    for operands in itertools.product(SCALARS, repeat=len(op.vjp_rules)):
        expected = compute_result_and_gradients(op, [[x] for x in operands])
        actual = compute_result_and_gradients(op, operands)
        assert_allclose(actual, expected, 1e-12, err_msg=str(operands))


@pytest.mark.parametrize("seed", range(30))
def test_results_do_not_depend_on_when_warmup_ends(seed, set_warmup_count):
    def run_random_program(warmup_count):
        set_warmup_count(warmup_count)
        generator = np.random.default_rng(seed)
        nodes = [Value(x) for x in generator.normal(size=4)]
        with np.errstate(all="ignore"):
            while len(nodes) < 30:
                op = generator.choice(SCALAR_OPS)
                node = op(
                    *[nodes[i] for i in generator.integers(len(nodes), size=len(op.vjp_rules))]
                )
                if math.isfinite(node.data):
                    nodes.append(node)
        sum(nodes[-10:]).backward()
        return [(node.data, node.grad) for node in nodes]

    expected = run_random_program(10**9)
    assert_array_equal(run_random_program(0), expected)
    assert_array_equal(run_random_program(10), expected)


@pytest.mark.usefixtures("_each_phase")
def test_every_operand_type_pair_matches_general_path():
    arrays = [np.full(shape, 3, dtype) for shape in [(), (2,)] for dtype in "fdi"]
    cases = [(x, wrap) for x in [2, 2.0, *arrays] for wrap in (Value, lambda x: x)]

    def divide_pair(pair):
        operands = [wrap(x) for x, wrap in pair]
        values = [x for x in operands if isinstance(x, Value)]
        if not values:
            return []
        result = operands[0] / operands[1]
        result.sum().backward()
        return [result.data, *[value.grad for value in values]]

    for pair in itertools.product(cases, repeat=2):
        with override_mode(observer=Observer()):
            general_results = divide_pair(pair)
        for actual, expected in zip(divide_pair(pair), general_results, strict=True):
            assert type(actual) is type(expected)
            assert_array_equal(actual, expected, strict=True)


@pytest.mark.usefixtures("_each_phase")
def test_graph_of_scalars_and_arrays():
    scalar, vector = Value(2.0), Value([1.0, 2.0])
    inner = scalar * scalar
    ((inner * vector).sum() * inner + scalar).backward()
    assert (scalar.grad, inner.grad, vector.grad.tolist()) == (97, 24, [16, 16])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_observer_does_not_change_array_results(dtype):
    def compute_gradient():
        x = Value(np.arange(6).reshape(2, 3), dtype=dtype)
        y = (tg.tanh(x * 2) @ x.T - np.ones(2, dtype) / x.sum(1)).max() ** 2
        y.backward()
        return np.append(x.grad, y.data)

    with override_mode(observer=Observer()):
        expected = compute_gradient()
    assert_array_equal(compute_gradient(), expected, strict=True)


@pytest.mark.parametrize("shape", [(40, 3), (40, 30), (2000, 2), (0, 3), (9, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_matrix_reductions_of_every_size_match_numpy(shape, dtype):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    assert_array_equal(tg.relu(x), np.maximum(x, 0.0), strict=True)
    for axis, keepdims in itertools.product([0, 1], [False, True]):
        for name in ["sum", "max"] if x.size else ["sum"]:
            actual, expected = (getattr(lib, name)(x, axis, keepdims=keepdims) for lib in (tg, np))
            assert_array_equal(actual, expected, strict=True)
