"""The Python statements that `vmap`, `scan`, `cond` and `while_loop` must agree with."""

import numpy as np

import tinygrad_ml as tg


def loop_map(f, in_axes=0, out_axes=0):
    def call(*args):
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        pairs = list(zip(args, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = [
            f(*[x if axis is None else tg.moveaxis(x, axis, 0)[index] for x, axis in pairs])
            for index in range(size)
        ]
        return tg.tree_map(lambda *leaves: tg.stack(leaves, out_axes), *results)

    return call


def python_scan(f, carry, xs=None, length=None, reverse=False):
    indices = range(length or len(xs))
    ys = {}
    for index in reversed(indices) if reverse else indices:
        carry, ys[index] = f(carry, None if xs is None else xs[index])
    return carry, None if ys[0] is None else tg.stack([ys[index] for index in indices])


def python_cond(predicate, true_function, false_function, *operands):
    return true_function(*operands) if predicate else false_function(*operands)


def python_while_loop(condition, body, carry, max_steps=None):
    while condition(carry):
        carry = body(carry)
    return carry


def assert_trees_close(actual, expected, tolerance=1e-9):
    for result, reference in zip(tg.tree_leaves(actual), tg.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(
            to_numpy(result), to_numpy(reference), tolerance, tolerance, strict=True
        )


def to_numpy(x):
    return x.numpy() if isinstance(x, tg.Value) else np.asarray(x)
