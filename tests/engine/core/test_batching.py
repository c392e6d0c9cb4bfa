"""Every operation under `vmap`, against a loop."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.op_samples import CASES
from tests.engine.transforms.loop_reference import assert_trees_close, loop_map
from tinygrad_ml.engine.core.batching import get_batch_rule
from tinygrad_ml.engine.core.primitives import REGISTRY


def test_every_primitive_has_a_batching_rule():
    assert [name for name, op in REGISTRY.items() if get_batch_rule(op) is None] == []


@pytest.mark.parametrize("case", [case for case in CASES if case.make_inputs()], ids=str)
def test_results_and_gradients_match_a_loop(case):
    def call(*inputs):
        return case.call(case.get_function(tg), inputs)

    def compute_loss(function, *inputs):
        return sum(tg.sum(tg.sin(0.7 * result)) for result in function(*inputs))

    examples = case.make_inputs()
    indices = tuple(range(len(examples)))
    for mapped in {indices, indices[:1], indices[-1:]}:
        axes = [0 if index in mapped else None for index in indices]
        inputs = [
            x if axis is None else np.stack([x, 0.9 * x, 1.05 * x])
            for x, axis in zip(examples, axes, strict=True)
        ]
        results = []
        for transform in (tg.vmap, loop_map):
            function = transform(call, axes)
            outer = tg.grad(lambda *xs, f=function: compute_loss(f, *xs), indices)
            inner = transform(tg.grad(lambda *xs: compute_loss(call, *xs), indices), axes)
            results.append([function(*inputs), outer(*inputs), inner(*inputs)])
        assert_trees_close(*results)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("length", [0, 1, 4, 7])
def test_searchsorted_matches_a_loop_at_ties_and_nan(side, axes, length):
    rng = np.random.default_rng(length)
    elements = [0.0, 1.0, 2.0, np.inf, np.nan]
    arrays = np.sort(rng.choice(elements, (5, length))), rng.choice(elements, (5, 2, 3))
    inputs = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]

    def search(a, keys):
        return np.searchsorted(a, keys, side)

    assert_trees_close(tg.vmap(search, axes)(*inputs), loop_map(search, axes)(*inputs))
