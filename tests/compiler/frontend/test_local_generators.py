"""A generator that a function creates compiles only if it is seeded."""

import numpy as np
import pytest

import tinygrad_ml as tg


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("create", [np.random.RandomState, np.random.default_rng])
def test_seeded_generator_compiles(create):
    compiled = tg.jit(lambda x: x + create(1).normal(size=2))
    for _ in range(3):
        assert compiled(np.zeros(2)).tolist() == create(1).normal(size=2).tolist()
    assert "kernel" in compiled.kernels()


@pytest.mark.parametrize("seeds", [(None,), (1, None), (None, 1)])
def test_unseeded_generator_runs_eagerly(seeds):
    compiled = tg.jit(lambda x: x + sum([np.random.RandomState(seed).normal() for seed in seeds]))
    with pytest.warns(UserWarning, match="unseeded"):
        assert len({compiled(0.0) for _ in range(3)}) == 3
