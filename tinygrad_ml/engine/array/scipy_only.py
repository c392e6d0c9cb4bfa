"""The ufuncs of `scipy.special` that have no `tg.` name, composed from `ops`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.array.numpy_only import NUMPY_ONLY
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core import special_primitives as special
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import as_common_float_arrays, get_detached_array

_SERIES_RADIUS = 0.1
# The Taylor coefficients of expm1(x) / x and log1p(x) / x, highest power first.
_EXPM1_RATIO_SERIES = [1.0 / math.factorial(k + 1) for k in reversed(range(12))]
_LOG1P_RATIO_SERIES = [(-1.0) ** k / (k + 1) for k in reversed(range(20))]


def _apply_scaled(function: Primitive, series: list[float], x: Any, scale: Any) -> Array:
    """Return function(scale * x) / scale, whose derivatives stay accurate as `scale` goes to 0."""
    product = p.chain(x, scale)
    is_small = abs(product) < _SERIES_RADIUS
    ratio = ops.polyval(np.array(series, product.dtype), p.where(is_small, product, 0.0))
    return p.where(is_small, x * ratio, function(product) / p.where(is_small, 1.0, scale))


_scale_expm1 = partial(_apply_scaled, p.expm1, _EXPM1_RATIO_SERIES)
_scale_log1p = partial(_apply_scaled, p.log1p, _LOG1P_RATIO_SERIES)


def _compute_relative_entropy(x: Array, y: Array) -> Array:
    return p.where((x < 0) | (y < 0), math.inf, ops.xlogy(x, x) - ops.xlogy(x, y))


def _compute_huber(delta: Array, r: Array) -> Array:
    result = p.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return p.where(delta < 0, math.inf, result)


def _compute_pseudo_huber(delta: Array, r: Array) -> Array:
    denominator = delta + ops.hypot(delta, r)
    return p.where(
        delta < 0, math.inf, delta * r * (r / p.where(denominator == 0, 1.0, denominator))
    )


def _compute_gamma_sign(x: Array) -> Array:
    return p.where((x < 0) & (ops.floor(x) % 2.0 == 1), -1.0, ops.ones_like(x))


def _compute_beta(a: Array, b: Array) -> Array:
    signs = _compute_gamma_sign(a) * _compute_gamma_sign(b) * _compute_gamma_sign(a + b)
    return signs * ops.exp(ops.betaln(a, b))


def _compute_gamma_ratio(numerator: Array, *denominators: Array) -> Array:
    """Return gamma(numerator) / prod(gamma(denominators)), which is 0 at a denominator's pole."""
    data = get_detached_array(numerator)
    message = "binom and poch are not supported on Values at a pole of gamma, here gamma({})"
    p.check(data, (data > 0) | (data != ops.floor(data)), ValueError, message)
    factor, logarithm = _compute_gamma_sign(numerator), ops.gammaln(numerator)
    for x in denominators:  # 1 / gamma(x) = gamma(1 - x) * sin(pi * x) / pi has no poles
        is_reflected, nearest = x < 0.5, ops.round(get_detached_array(x))
        sine = (1.0 - 2.0 * (nearest % 2.0)) * ops.sin(math.pi * (x - nearest)) / math.pi
        magnitude = ops.gammaln(p.where(is_reflected, 1.0 - x, x))
        factor = factor * p.where(is_reflected, sine, 1.0)
        logarithm = logarithm + p.where(is_reflected, magnitude, -magnitude)
    return factor * ops.exp(logarithm)


def _apply_family(op: Primitive, *args: Any) -> Array:
    """Apply `op`, which has a derivative only in its last argument."""
    if mode.recording and any(getattr(arg, "requires_grad", False) for arg in args[:-1]):
        raise TypeError(
            f"{op.name} is differentiable only in its last argument. Pass numbers or arrays for "
            "the others, or call .detach() on them."
        )
    return op(*args)


# Each takes float operands of one dtype.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cbrt": NUMPY_ONLY[np.cbrt],
    "exp2": lambda x: 2.0**x,
    "exp10": lambda x: 10.0**x,
    "expm1": ops.expm1,
    "log1p": ops.log1p,
    "cosm1": lambda x: -2.0 * ops.square(ops.sin(0.5 * x)),
    "exprel": lambda x: p.where(x == math.inf, x, _scale_expm1(1.0, x)),
    "log_expit": lambda x: -ops.softplus(-x),
    "xlog1py": lambda x, y: x * ops.log1p(p.where((x == 0) & (y <= -1), 0.0, y)),
    "entr": lambda x: p.where(x < 0, -math.inf, -ops.xlogy(x, x)),
    "rel_entr": _compute_relative_entropy,
    "kl_div": lambda x, y: _compute_relative_entropy(x, y) - x + y,
    "huber": _compute_huber,
    "pseudo_huber": _compute_pseudo_huber,
    "boxcox": lambda x, power: _scale_expm1(ops.log(x), power),
    "boxcox1p": lambda x, power: _scale_expm1(ops.log1p(x), power),
    "inv_boxcox": lambda y, power: ops.exp(_scale_log1p(y, power)),
    "inv_boxcox1p": lambda y, power: ops.expm1(_scale_log1p(y, power)),
    "erfcinv": lambda y: ops.ndtri(0.5 * y) / -math.sqrt(2.0),
    "beta": _compute_beta,
    "rgamma": lambda x: _compute_gamma_ratio(np.ones((), x.dtype), x),
    "poch": lambda z, m: _compute_gamma_ratio(z + m, z),
    "binom": lambda n, k: _compute_gamma_ratio(n + 1.0, k + 1.0, n - k + 1.0),
    "loggamma": lambda x: p.where(x < 0, math.nan, ops.gammaln(x)),
    "chdtr": lambda v, x: _apply_family(special.gammainc, 0.5 * v, 0.5 * x),
    "chdtrc": lambda v, x: _apply_family(special.gammaincc, 0.5 * v, 0.5 * x),
    "iv": partial(_apply_family, special.bessel_i),
    "yn": lambda n, x: _apply_family(special.yv, ops.floor(abs(n)) * ops.sign(n), x),
    "j0": partial(special.jv, 0.0),
    "j1": partial(special.jv, 1.0),
    "y0": partial(special.yv, 0.0),
    "y1": partial(special.yv, 1.0),
    "k0": partial(special.kv, 0.0),
    "k1": partial(special.kv, 1.0),
    "k0e": partial(special.kve, 0.0),
    "k1e": partial(special.kve, 1.0),
    **{name: getattr(special, name) for name in ["i0e", "i1e", "exp1", "expi", "ellipk", "ellipe"]},
    **{
        name: partial(_apply_family, getattr(special, name))
        for name in [
            "ive",
            "jv",
            "yv",
            "kv",
            "kve",
            "gammainc",
            "gammaincc",
            "betainc",
            "stdtr",
            "hyp1f1",
            "hyp2f1",
        ]
    },
}


def _call_on_floats(function: Callable[..., Array], *args: ArrayLike) -> Array:
    return function(*as_common_float_arrays(*args))


SCIPY_ONLY = {name: partial(_call_on_floats, function) for name, function in _FUNCTIONS.items()}
