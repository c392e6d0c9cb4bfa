import math

import numpy as np
import pytest

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call
from tinygrad_ml.estimators import DecisionTree
from tinygrad_ml.estimators.tree import columns, growth, pruning

COMPILED_FUNCTIONS = [
    (columns, "_fill_root_entries"),
    (growth, "choose_splits"),
    (growth, "partition_level"),
    (pruning, "_add_child_costs"),
    (pruning, "_clear_descendants"),
]


@compile_on_first_call
def sum_positive_logarithms(values, start, stop, output):
    count = 0
    for value in values[start:stop]:
        if not value > 0 or math.isnan(value):
            continue
        output[count] = math.log(value) + (output[count - 1] if count > 0 else 0.0)
        count += 1
    return count, stop - start


@compile_on_first_call
def change_variable_type(values):
    total = 0
    total += values[0]


@compile_on_first_call
def read_conditional_variable(values):
    if values[0] > 0:
        total = 1.0
    values[0] = total


@compile_on_first_call
def rebind_array(values):
    for _ in range(2):
        values = values[1:2]


@compile_on_first_call
def return_early(values):
    if values[0] > 0:
        return 1
    return 0


@pytest.mark.parametrize("seed", range(6))
def test_interpreter_grows_the_same_tree(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(60, 4)).round(1)
    x[:, :2] = np.floor(x[:, :2])
    y = np.digitize(x.sum(axis=1) + generator.normal(size=60), [-1, 1])
    x[generator.random(x.shape) < 0.2 * (seed % 3)] = np.nan
    model = DecisionTree([None, "bound"][seed % 2], categorical_features=[0])
    expected = model.fit(x, y).rules()
    for module, name in COMPILED_FUNCTIONS:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    assert model.fit(x, y).rules() == expected


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_compiled_loop_matches_numpy(dtype):
    output = np.zeros(2)
    assert sum_positive_logarithms(np.array([9, 2, -1, 5], dtype), 1, 4, output) == (2, 3)
    np.testing.assert_allclose(output, np.log([2, 10]))


@pytest.mark.parametrize("start, stop", [(0, 3), (0, 5), (-1, 2), (2, 1)])
def test_out_of_bounds_access_raises(start, stop):
    buffer = np.zeros(3)
    with pytest.raises(IndexError, match="sum_positive_logarithms"):
        sum_positive_logarithms(np.full(4, 2.0), start, stop, buffer[:2])
    assert buffer[2] == 0


def test_strided_array_raises():
    with pytest.raises(ValueError, match="C-contiguous"):
        sum_positive_logarithms(np.ones(4)[::2], 0, 2, np.zeros(2))


@pytest.mark.parametrize(
    "function, error, message",
    [
        (change_variable_type, TypeError, "Cannot assign"),
        (read_conditional_variable, NameError, "total is not assigned"),
        (rebind_array, TypeError, "cannot be reassigned"),
        (return_early, SyntaxError, "return 1"),
    ],
)
def test_unsupported_code_raises(function, error, message):
    with pytest.raises(error, match=message):
        function(np.ones(2))
