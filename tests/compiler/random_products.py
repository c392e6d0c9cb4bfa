"""Seeded random programs of products, views, joins and one-hot constants, for `passes/algebra`."""

import numpy as np

import tinygrad_ml as tg


def make_product_program(seed):
    """Return a function of a list of arrays, and the shapes of those arrays."""
    shapes = []

    def run_program(arrays=None):
        rng, inputs = np.random.default_rng(seed), iter(arrays or ())

        def draw_input(*shape):
            if arrays is not None:
                return next(inputs)
            shapes.append(shape)
            return np.ones(shape)

        def draw_size():
            return int(rng.choice([1, 2, 3, 4, 6]))

        def draw_factor(x):
            shape = [size if rng.random() < 0.5 else 1 for size in x.shape]
            return draw_input(*shape[rng.integers(x.ndim) :])

        def draw_one_hot(x):
            size = x.shape[-1]
            matrix = np.eye(size + 1, size, dtype=x.dtype)
            matrix = matrix[rng.integers(size + 1, size=5)] if rng.random() < 0.5 else matrix[:-1]
            return (matrix * int(rng.choice([1, -2]))).T

        def reduce_axis(function, x):
            return function(x, int(rng.integers(x.ndim)), keepdims=x.ndim < 3 or rng.random() < 0.3)

        def join_scaled(x):
            axis = int(rng.integers(x.ndim))
            return tg.concatenate([x, x * draw_factor(x), -x], axis)

        def compute_gram_matrix(x):
            rows = x.reshape(x.shape[0], -1) * draw_input(x.shape[0], 1)
            rows = rows @ draw_input(rows.shape[1], int(rng.integers(2, 45)))
            return rows.T @ (rows * draw_input(len(rows), 1))

        def scale_twice(x):
            return tg.where(draw_factor(x) > 0, x * draw_factor(x), 0) - x / (
                2 + draw_factor(x) ** 2
            )

        steps = [
            lambda x: x * draw_factor(x),
            lambda x: x / (2 + draw_factor(x) ** 2),
            lambda x: x[..., None] * draw_input(draw_size()),
            lambda x: tg.einsum("...i,...j->...ij", x, draw_input(*x.shape[:-1], draw_size())),
            lambda x: x @ draw_input(x.shape[-1], draw_size()),
            lambda x: draw_input(*[1] * (x.ndim - 2), draw_size(), x.shape[-2]) @ x,
            lambda x: x @ draw_one_hot(x),
            lambda x: tg.jacobian(lambda v: tg.tanh(v @ draw_input(2, 16)))(x.ravel()[[0, -1]]),
            lambda x: x * x,
            lambda x: -x,
            abs,
            lambda x: tg.transpose(x, rng.permutation(x.ndim).tolist()),
            lambda x: x.reshape(x.shape[0], -1),
            lambda x: x.reshape(x.shape[::-1]),
            lambda x: tg.broadcast_to(x, (draw_size(), *x.shape)),
            lambda x: reduce_axis(tg.sum, x),
            lambda x: reduce_axis(tg.max, abs(x)),
            join_scaled,
            compute_gram_matrix,
            scale_twice,
        ]
        x = draw_input(draw_size(), 4, 1) * draw_input(1, 6)
        results = []
        for _ in range(rng.integers(2, 7)):
            x = steps[rng.integers(len(steps))](x) if x.size < 2000 else reduce_axis(tg.sum, x)
            if rng.random() < 0.2:
                results.append(reduce_axis(tg.sum, x))
        return [*results, reduce_axis(tg.sum, x)]

    run_program()
    return run_program, shapes
