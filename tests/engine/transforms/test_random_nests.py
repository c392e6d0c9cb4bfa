"""Random programs under random nests of transforms, against loops and finite differences."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tests.engine.random_programs import generate_program
from tests.engine.transforms.loop_reference import assert_trees_close, loop_map

MAX_DERIVATIVE_ORDER = 2


def add_map(f, inputs, rng, transform):
    """Map over some of the inputs, along random axes. The others are passed or captured."""
    axes = [int(rng.integers(x.ndim + 1)) if rng.random() < 0.6 else None for x in inputs]
    axes[rng.integers(len(axes))] = 0
    # The offsets are too small to cross a nondifferentiable point.
    batches = [
        x if axis is None else np.stack([x, x + 1e-5 * rng.normal(size=x.shape)], axis)
        for x, axis in zip(inputs, axes, strict=True)
    ]
    mapped_indices = [index for index, axis in enumerate(axes) if axis is not None]
    is_captured = rng.random() < 0.5

    def call(*xs):
        def call_with_captures(*examples):
            replacements = dict(zip(mapped_indices, examples, strict=True))
            return f(*[replacements.get(index, x) for index, x in enumerate(xs)])

        if is_captured:
            mapped = transform(call_with_captures, [axes[index] for index in mapped_indices])
            return mapped(*[xs[index] for index in mapped_indices]) @ np.array([0.7, -0.4])
        return transform(f, axes)(*xs) @ np.array([0.7, -0.4])

    return call, batches


def add_grad(f, inputs, rng, transform):
    gradient = tg.grad(f, tuple(range(len(inputs))))
    return lambda *xs: sum(tg.sum(tg.sin(0.1 * grad)) for grad in gradient(*xs)), inputs


def add_jvp(f, inputs, rng, transform):
    tangents = [0.1 * rng.normal(size=x.shape) for x in inputs]
    return lambda *xs: tg.jvp(f, xs, tangents)[1], inputs


def add_jit(f, inputs, rng, transform):
    return (tg.jit(f) if transform is tg.vmap else f), inputs


def generate_nest(seed, transform):
    """Return a scalar function, its inputs, and the order of the derivatives that it takes."""
    rng = np.random.default_rng(seed)
    f, inputs = generate_program(seed)
    layers = [add_map, *rng.choice([add_map, add_grad, add_jvp, add_jit], 2)]
    for add_layer in rng.permutation(layers):
        f, inputs = add_layer(f, inputs, rng, transform)
    return f, inputs, layers.count(add_grad) + layers.count(add_jvp)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_nest_matches_loops_and_finite_differences(seed):
    f, inputs, order = generate_nest(seed, tg.vmap)
    reference, _, _ = generate_nest(seed, loop_map)
    indices = tuple(range(len(inputs)))
    expected, expected_grads = tg.value_and_grad(reference, indices)(*inputs)
    assert_trees_close(f(*inputs), expected)
    assert_trees_close(tg.grad(f, indices)(*inputs), expected_grads)
    if order < MAX_DERIVATIVE_ORDER:
        assert_derivatives_match(f, inputs, tolerance=1e-5)
    if seed % 4 == 0:
        values = [tg.Value(x) for x in inputs]
        tg.jit(lambda: f(*values).backward())()
        assert_trees_close([value.grad for value in values], expected_grads)
