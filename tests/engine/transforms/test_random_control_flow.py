"""Random nests of control flow and transforms, against Python statements and finite differences.

Set the environment variable NEST_SEEDS, as in `NEST_SEEDS=100:400`, to run other seeds.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.transforms.loop_reference import (
    assert_trees_close,
    loop_map,
    python_cond,
    python_scan,
    python_while_loop,
    to_numpy,
)

SEEDS = range(*map(int, os.environ.get("NEST_SEEDS", "0:10").split(":")))
ZERO = tg.Value(0.0, requires_grad=False)  # a tracer cannot index a plain array
MAX_DEPTH = 3
MAX_INNER_DERIVATIVE_ORDER = 2
LIBRARY = SimpleNamespace(
    scan=tg.scan, cond=tg.cond, while_loop=tg.while_loop, vmap=tg.vmap, jit=tg.jit
)
PYTHON = SimpleNamespace(
    scan=python_scan, cond=python_cond, while_loop=python_while_loop, vmap=loop_map, jit=lambda f: f
)
# Each maps two vectors of 3 elements and a 3 x 3 matrix to a vector.
LEAVES = [
    lambda h, x, w: tg.tanh(h @ w + x),
    lambda h, x, w: tg.sin(w @ x) * tg.cos(h),
    lambda h, x, w: tg.sigmoid(h * x) - 0.5 + 0.3 * w[1],
    lambda h, x, w: tg.tanh(w.T @ tg.tanh(w @ h)) + 0.2 * x,
    lambda h, x, w: tg.sin((w + ZERO)[tg.argmax(x)] + h),
    lambda h, x, w: 0.5 * h + 0.3 * tg.sin(tg.sort(x)),
    lambda h, x, w: tg.cos(w[0] * w[2]),
    lambda h, x, w: x,
]


class NestGenerator:
    """Generates functions with the signature of `LEAVES`, from the operations of `library`."""

    def __init__(self, seed, library):
        self.rng, self.library = np.random.default_rng(seed), library

    def generate(self, depth=MAX_DEPTH, order=0):
        if not depth:
            return LEAVES[self.rng.integers(len(LEAVES))]
        layers = [self.add_scan, self.add_cond, self.add_while_loop, self.add_vmap] * 2
        layers += [self.add_jit] + [self.add_grad, self.add_jvp, self.add_jacobian] * (
            order < MAX_INNER_DERIVATIVE_ORDER
        )
        add_layer = layers[self.rng.integers(len(layers))]
        order += add_layer in (self.add_grad, self.add_jvp, self.add_jacobian)
        return add_layer(self.generate(depth - 1, order), self.generate(0))

    def add_scan(self, f, leaf):
        length, reverse, uses_ys = self.rng.integers(1, 4), *self.rng.integers(2, size=2)
        offsets, starts_at_zero = self.rng.normal(size=(length, 3)), self.rng.random() < 0.3

        def call(h, x, w):
            def step(carry, row):
                a, b = carry
                return (b, f(a, row, w)), leaf(b, x, w)

            init = (np.zeros(3) if starts_at_zero else h, h * 0.5)
            (a, b), ys = self.library.scan(step, init, offsets + x, reverse=reverse)
            return b + 0.3 * (ys * offsets).sum(0) if uses_ys else 0.5 * (a + b)

        return call

    def add_cond(self, f, leaf):
        threshold, uses_weights = self.rng.normal() / 3, self.rng.random() < 0.3

        def call(h, x, w):
            margin = (w[0, 0] if uses_weights else h[0]) - threshold
            return self.library.cond(
                margin > 0,
                lambda h: f(h, x, w) * tg.tanh(margin**1.5),  # each is NaN in the other's domain
                lambda h: leaf(h, x, w) + margin * tg.sqrt(-margin) / 3,
                h,
            )

        return call

    def add_while_loop(self, f, leaf):
        threshold = self.rng.uniform(0.2, 1.0)

        def call(h, x, w):
            def advance(carry):
                total, h = carry
                return total + 0.5 + 0.3 * tg.sin(h[1]), f(h, x, w) * tg.sqrt(2 + threshold - total)

            init = (tg.sin(3 * h[0]), leaf(h, x, w))
            total, h = self.library.while_loop(
                lambda carry: carry[0] < threshold, advance, init, max_steps=12
            )
            return 0.5 * tg.sin(h + total)

        return call

    def add_vmap(self, f, leaf):
        axes = [0 if self.rng.random() < 0.5 else None for _ in range(3)]
        axes[self.rng.integers(2)] = 0
        offsets = [self.rng.normal(size=shape) / 2 for shape in ((3, 3), (3, 3), (3, 3, 3))]

        def call(*args):
            pairs = zip(args, offsets, axes, strict=True)
            batches = [x if axis is None else x + offset for x, offset, axis in pairs]
            return np.array([0.5, -0.3, 0.4]) @ self.library.vmap(f, axes)(*batches)

        return call

    def add_jit(self, f, leaf):
        def call(h, x, w):  # a gradient cannot pass through the result of a compiled function
            return self.library.jit(f)(*[to_data(arg) for arg in (h, x, w)]) + leaf(h, x, w)

        self.has_jit = True
        return call

    def add_grad(self, f, leaf):
        def call(h, x, w):
            grads = tg.grad(lambda *args: tg.sin(f(*args)).sum(), (0, 1, 2))(h, x, w)
            return tg.tanh(0.3 * (grads[0] + grads[1] + grads[2].sum(0)))

        return call

    def add_jvp(self, f, leaf):
        def call(h, x, w):
            return tg.tanh(0.3 * tg.jvp(lambda h, w: f(h, x, w), (h, w), (x, w.T))[1])

        return call

    def add_jacobian(self, f, leaf):
        return lambda h, x, w: tg.tanh(0.3 * tg.jacobian(f)(h, x, w) @ x)


def to_data(x):
    return x.detach() if isinstance(x, tg.Value) else x


def generate_loss(seed, library):
    """Return a scalar function, and whether its gradient is that of its value."""
    generator = NestGenerator(seed, library)
    f = generator.generate()
    return lambda *args: tg.sin(f(*args)).sum(), not hasattr(generator, "has_jit")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_nest_matches_python_statements_and_finite_differences(seed):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=shape) / 2 for shape in (3, 3, (3, 3))]
    (f, is_smooth), (reference, _) = (generate_loss(seed, x) for x in (LIBRARY, PYTHON))
    expected = tg.value_and_grad(reference, (0, 1, 2))(*inputs)
    differentiate = tg.value_and_grad(f, (0, 1, 2))
    assert_trees_close(differentiate(*inputs), expected, 1e-8)
    assert_trees_close(tg.jit(differentiate)(*inputs), expected, 1e-8)
    if is_smooth:
        directions = [1e-6 * rng.normal(size=x.shape) for x in inputs]
        after, before = (
            to_numpy(f(*[x + sign * step for x, step in zip(inputs, directions, strict=True)]))
            for sign in (1, -1)
        )
        slope = sum(np.sum(a * b) for a, b in zip(expected[1], directions, strict=True))
        np.testing.assert_allclose((after - before) / 2, slope, 1e-4, 1e-12)
