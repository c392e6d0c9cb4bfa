"""Finite differences, independent of `tg.gradcheck`."""

import numpy as np

import tinygrad_ml as tg


def estimate_directional_derivative(f, inputs, directions, step=1e-6):
    """Return the central difference of `f`, which returns an array or a list of arrays."""

    def evaluate_at(offset):
        perturbed = [x + offset * d for x, d in zip(inputs, directions, strict=True)]
        return flatten_arrays(f(*perturbed))

    return (evaluate_at(step) - evaluate_at(-step)) / (2 * step)


def flatten_arrays(arrays):
    arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
    return np.concatenate([np.ravel(x) for x in arrays])


def assert_derivatives_match(f, inputs, tolerance=1e-6):
    """Compare f's gradient, and its Hessian times a vector, with finite differences."""
    rng = np.random.default_rng(0)
    gradient = tg.grad(f, tuple(range(len(inputs))))
    tolerances = {"rtol": tolerance, "atol": tolerance}
    grads = gradient(*inputs)
    for _ in range(2):
        directions = [rng.normal(size=np.shape(x)) for x in inputs]
        numerical = estimate_directional_derivative(
            lambda *xs: f(*map(tg.Value, xs)).data, inputs, directions
        )
        np.testing.assert_allclose(
            flatten_arrays(grads) @ flatten_arrays(directions), numerical, **tolerances
        )
    _, hessian_product = tg.jvp(gradient, inputs, directions)
    np.testing.assert_allclose(
        flatten_arrays(hessian_product),
        estimate_directional_derivative(gradient, inputs, directions),
        **tolerances,
    )
