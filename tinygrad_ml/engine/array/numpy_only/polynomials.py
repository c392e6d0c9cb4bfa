"""Polynomials, with the highest power first.

Leading zeros are kept, so that no shape depends on the data and every coefficient has a gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    get_detached_array,
)


def _combine_polynomials(function: Callable[..., Array], a1: ArrayLike, a2: ArrayLike) -> Array:
    operands = [ops.atleast_1d(x) for x in (a1, a2)]
    length = max(map(len, operands))
    return function(*[ops.pad(x, (length - len(x), 0)) for x in operands])


def _differentiate_polynomial(coefficients: ArrayLike, m: int = 1) -> Array:
    x = as_array(coefficients)
    factors = np.polyder(np.ones(len(x)), m).astype(x.dtype)
    return x[: len(factors)] * factors


def _make_vandermonde(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    x = as_array(x)
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, but got shape {x.shape}")
    exponents = np.arange(len(x) if N is None else N, dtype=x.dtype)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


def _fit_polynomial(x: ArrayLike, y: ArrayLike, deg: int) -> Array:
    design = _make_vandermonde(as_float_array(x), deg + 1)
    scales = ops.linalg.norm(get_detached_array(design), axis=0)  # to reduce the condition number
    return (ops.linalg.lstsq(design / scales, y)[0].T / scales).T


def _integrate_polynomial(coefficients: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    x, constants = as_float_array(coefficients), ops.atleast_1d(0 if k is None else k)
    if m < 0 or len(constants) != 1 and len(constants) < m:
        raise ValueError(
            f"polyint needs m >= 0 and 1 or m constants, but got {m} and {len(constants)}"
        )
    for index in range(m):
        constant = ops.astype(constants[index % len(constants)], x.dtype)
        x = ops.append(x / np.arange(len(x), 0, -1, dtype=x.dtype), constant)
    return x


def _divide_polynomials(u: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    remainder, divisor = map(ops.atleast_1d, as_common_float_arrays(u, v))
    if len(remainder) < len(divisor):
        return ops.zeros_like(remainder[:1] * divisor[:1]), ops.copy(remainder)
    quotient, degree = [], len(divisor) - 1
    window = remainder[:degree]  # the terms that the next subtraction changes
    for index in range(degree, len(remainder)):
        window = ops.append(window, remainder[index])
        quotient.append(window[0] / divisor[0])
        window = window[1:] - quotient[-1] * divisor[1:]
    return ops.stack(quotient), window if degree else ops.zeros_like(quotient[0])[None]


def _expand_roots(seq_of_zeros: ArrayLike) -> Array:
    roots = ops.atleast_1d(as_float_array(seq_of_zeros))
    if roots.ndim != 1:
        raise TypeError(
            f"poly needs a vector of roots, but got shape {roots.shape}: the eigenvalues of a "
            "matrix are complex in general. For a symmetric one, pass np.linalg.eigvalsh(a)."
        )
    coefficients = np.ones(1, roots.dtype)
    for root in roots:
        coefficients = ops.pad(coefficients, (0, 1)) - root * ops.pad(coefficients, (1, 0))
    return coefficients


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "polyadd": partial(_combine_polynomials, ops.add),
    "polysub": partial(_combine_polynomials, ops.subtract),
    "polyder": _differentiate_polynomial,
    "polyfit": _fit_polynomial,
    "vander": _make_vandermonde,
    "polymul": lambda a1, a2: ops.convolve(a1, a2),
    "polydiv": _divide_polynomials,
    "polyint": _integrate_polynomial,
    "poly": _expand_roots,
}
