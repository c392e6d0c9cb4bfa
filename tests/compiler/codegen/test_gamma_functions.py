import numpy as np
import pytest
from scipy import special

import tinygrad_ml as tg
from tests.compiler.codegen.test_math_functions import compute_ulp_errors, draw_samples


@pytest.mark.parametrize("name", ["gammaln", "digamma"])
@np.errstate(all="ignore")
def test_float32_is_within_two_ulps_of_scipy(name):
    roots_and_poles = np.float32([1, 2, 1.4616321, -0.5040830, -2.4570247, -1, -7, 8])
    neighbors = roots_and_poles[:, None] + np.spacing(roots_and_poles)[:, None] * np.arange(-9, 9)
    x = np.concatenate([draw_samples(np.float32, 2000), neighbors.ravel()], dtype=np.float32)
    compiled = tg.jit(getattr(tg, name))
    errors = compute_ulp_errors(compiled(x), getattr(special, name)(x.astype(np.float64)))
    assert errors.max() <= 2, x[errors.argmax()]
    assert "callback" not in compiled.kernels()


def test_float64_keeps_its_accuracy_near_a_root():
    x = np.array([1 + 1e-12, 2 - 1e-12])
    np.testing.assert_array_equal(tg.jit(tg.gammaln)(x), special.gammaln(x))
