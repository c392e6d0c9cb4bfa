import numpy as np
import pytest

import tinygrad_ml as tg


@pytest.mark.parametrize("run", [lambda function: function, tg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shapes", [((2, 1), (1, 1)), ((1, 1), (1, 2)), ((2, 1), (1, 2))])
def test_zero_times_infinity_is_nan_in_a_product_of_any_size(shapes, run):
    product = run(lambda a, b: tg.tensordot(a, b, 1))
    for a, b in [(0.0, np.inf), (np.inf, 0.0)]:
        result = product(tg.Value(np.full(shapes[0], a)), tg.Value(np.full(shapes[1], b)))
        assert np.isnan(result.data).all()
