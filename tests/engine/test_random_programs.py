import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match, flatten_arrays
from tests.engine.random_programs import generate_program


@pytest.mark.parametrize("seed", range(80))
def test_random_program_gradients_match_finite_differences(seed):
    function, inputs = generate_program(seed)
    assert_derivatives_match(function, inputs, tolerance=1e-5)

    values = [tg.Value(x) for x in inputs]
    result = function(*values)
    assert result.item() == pytest.approx(function(*inputs), abs=1e-12)
    result.backward()
    graph_gradients = [grad.data for grad in tg.gradients(result, values)]
    np.testing.assert_allclose(
        flatten_arrays([value.grad for value in values]),
        flatten_arrays(graph_gradients),
        atol=1e-12,
    )
