"""The same tests for every operation, on its sample calls."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tests.engine.op_samples import CASES, NOT_IN_NUMPY, SCIPY_UFUNCS
from tinygrad_ml import Value
from tinygrad_ml.engine import ops
from tinygrad_ml.engine.array.numpy_only import NUMPY_ONLY

for_each_case = pytest.mark.parametrize("case", CASES, ids=str)
ALWAYS_FLOAT64 = ("cov", "corrcoef", "interp", "polyder", "polyfit", "vander", "geomspace")
ALWAYS_FLOAT64 += ("polyint", "bincount")
DTYPES = (np.float64, np.float32)
TOLERANCE = {np.float64: 1e-11, np.float32: 2e-5}


def to_numpy(x):
    return x.numpy() if isinstance(x, Value) else np.asarray(x)


def assert_results_close(results, expected, dtype, label=""):
    for result, expected_array in zip(map(to_numpy, results), map(to_numpy, expected), strict=True):
        assert (result.shape, result.dtype) == (expected_array.shape, expected_array.dtype), label
        np.testing.assert_allclose(
            result, expected_array, TOLERANCE[dtype], TOLERANCE[dtype], err_msg=label
        )


def compute_loss(case, *inputs):
    """Return a scalar that depends nonlinearly on every result."""
    total = Value(0.0, requires_grad=False)
    for result in case.call(case.get_function(tg), inputs):
        weights = np.cos(np.arange(np.size(result))).reshape(np.shape(result))
        total = total + tg.sum(tg.sin(result * 0.7) * weights)
    return total


def test_every_operation_has_a_case():
    listed = {*ops.__all__, *(f"linalg.{name}" for name in ops.linalg.__all__)} - {"linalg"}
    listed.remove("one_hot")  # it has no float operand: see test_updates.py
    assert listed == {case.name for case in CASES if not case.is_numpy_only} - {"index"}
    sampled = {case.get_function(np) for case in CASES if case.is_numpy_only}
    # Their shape depends on the data, or their order is undefined: see test_numpy_only.py.
    others = "partition argpartition trim_zeros unique unique_all unique_counts unique_inverse"
    assert {f.__name__ for f in set(NUMPY_ONLY) - sampled} == {*others.split(), "unique_values"}


@for_each_case
def test_result_matches_numpy(case):
    tg_function, numpy_function = case.get_function(tg), case.get_function(np)
    for dtype in DTYPES:
        arrays = case.make_inputs(dtype)
        values = [Value(x) for x in arrays]
        expected = case.call(numpy_function, arrays)
        if case.name in ALWAYS_FLOAT64:  # NumPy's is float64 whatever it is given
            expected = [x.astype(dtype) for x in expected]
        array_results = case.call(tg_function, arrays)
        assert not any(isinstance(result, Value) for result in array_results)
        assert_results_close(array_results, expected, dtype)

        functions = (
            [tg_function]
            if case.name in (*NOT_IN_NUMPY, "array") and case.name not in SCIPY_UFUNCS
            else [tg_function, numpy_function]
        )
        if hasattr(Value, case.name) and isinstance(case.args[0], type(CASES[0].args[0])):
            functions.append(lambda x, *args, **kwargs: getattr(x, case.name)(*args, **kwargs))
        for function in functions:
            results = case.call(function, values)
            assert_results_close(results, expected, dtype)
            assert all(isinstance(x, Value) == (x.dtype.kind == "f") for x in results)


@for_each_case
def test_first_and_second_derivatives(case):
    assert_derivatives_match(partial(compute_loss, case), case.make_inputs())


@for_each_case
def test_backward_matches_grad_in_both_dtypes_without_aliasing(case):
    arrays = case.make_inputs(np.float32)
    argnums = tuple(range(len(arrays)))
    expected = tg.grad(partial(compute_loss, case), argnums)(*[x.astype(float) for x in arrays])
    for dtype in DTYPES:
        values = [Value(x, dtype=dtype) for x in arrays]
        loss = compute_loss(case, *values)
        with tg.no_grad():
            constants = case.call(case.get_function(tg), values)
        results = case.call(case.get_function(tg), values) + constants
        before = [to_numpy(result).copy() for result in results]
        for value, array in zip(values, arrays, strict=True):
            np.testing.assert_array_equal(value.data, array)
            value.data *= np.nan
        assert_results_close(results, before, dtype)

        if loss.requires_grad:
            loss.backward()
        for value, expected_array in zip(values, expected, strict=True):
            assert np.result_type(value.grad) == dtype and np.shape(value.grad) == value.shape
            np.testing.assert_allclose(value.grad, expected_array, *[10 * TOLERANCE[dtype]] * 2)
            value.grad *= np.nan  # corrupts the next gradient if they share memory


COMPILABLE = [case for case in CASES if case.is_compilable]
BATCHES = [COMPILABLE[start : start + 20] for start in range(0, len(COMPILABLE), 20)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cases", BATCHES, ids=lambda cases: f"from {cases[0]}")
def test_compiled_results_and_gradients_match_eager(cases, dtype):
    """Many cases share a compiled function, since starting the compiler costs more than a case."""

    def run(all_inputs):
        outputs = []
        for case, inputs in zip(cases, all_inputs, strict=True):
            grads = tg.grad(lambda xs, case=case: compute_loss(case, *xs))(inputs)
            outputs.append([*case.call(case.get_function(tg), inputs), *grads])
        return outputs

    inputs = [[Value(x, requires_grad=False) for x in case.make_inputs(dtype)] for case in cases]
    for case, compiled, eager in zip(cases, tg.jit(run)(inputs), run(inputs), strict=True):
        assert_results_close(compiled, eager, dtype, str(case))


@pytest.mark.parametrize("case", [case for case in CASES if not case.is_compilable], ids=str)
def test_uncompilable_case_matches_eager_or_raises_compile_error(case):
    def run(*inputs):
        return case.call(case.get_function(tg), inputs)

    try:
        compiled = tg.jit(run)(*case.make_inputs())
    except tg.CompileError as error:
        assert "has no compiled form" in str(error)
    else:
        assert_results_close(compiled, run(*case.make_inputs()), np.float64)


def test_the_manual_lists_every_operation():
    page = (Path(__file__).parents[3] / "docs" / "operations.md").read_text(encoding="utf-8")
    assert [name for name in (*ops.__all__, *ops.linalg.__all__) if f"`{name}`" not in page] == []
