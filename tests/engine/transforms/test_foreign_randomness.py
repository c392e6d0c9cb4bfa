"""`vmap` raises if its examples would share numbers from NumPy's or Python's generators."""

import random
from functools import partial

import numpy as np
import pytest
from numpy.random import normal
from numpy.testing import assert_array_equal
from scipy import stats

import tinygrad_ml as tg
from tinygrad_ml import nn

RNG = np.random.default_rng(0)


class Noise(nn.Module):
    def __init__(self):
        self.sources = {"noise": np.random.RandomState(0)}

    def forward(self, x):
        return x + self.sources["noise"].rand()


def add_noise(x, rng):
    return x + rng.normal()


DRAWS = {
    "numpy": lambda x: x + np.random.rand(),
    "imported": lambda x: x + normal(),
    "python": lambda x: x + random.gauss(),
    "scipy": lambda x: x + stats.norm.rvs(),
    "generator": lambda x: add_noise(x, RNG),
    "partial": partial(add_noise, rng=RNG),
    "module": nn.Sequential(nn.Tanh(), Noise()),
    "unseeded": lambda x: x + np.random.default_rng().normal(),
    "system": lambda x: x + random.SystemRandom().random(),
    "gradient": tg.grad(lambda x: x * RNG.normal()),
    "compiled": tg.jit(lambda x: x * RNG.normal()),
    "branch": lambda x: tg.cond(x > 0, lambda: x * RNG.normal(), lambda: x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_shared_draw_raises(name):
    with pytest.raises(RuntimeError, match="same numbers"):
        tg.vmap(DRAWS[name])(np.ones(3))


def test_a_generator_that_is_an_argument_raises_under_jit_too():
    @tg.jit
    def perturb(x):
        return tg.vmap(add_noise, (0, None))(x, np.random.default_rng(0))

    with pytest.raises(RuntimeError, match="same numbers"):
        perturb(np.ones(3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [tg.jit, lambda f: f], ids=["compiled", "eager"])
def test_a_generator_that_each_call_seeds_gives_the_results_of_a_loop(transform):
    def add_offset(x):
        return add_noise(x, np.random.default_rng(5))

    xs = np.arange(3.0)
    assert_array_equal(transform(tg.vmap(add_offset))(xs), [*map(add_offset, xs)])
