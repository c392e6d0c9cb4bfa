"""The primitives of the special functions. SciPy computes them, and loads on first use."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Primitive, VJPRule
from tinygrad_ml.engine.core.types import Array

_ERF_SLOPE = 2.0 / math.sqrt(math.pi)  # at 0


def _define_special(name: str, *vjp_rules: VJPRule) -> Primitive:
    return p.define_elementwise(name, lambda *args: getattr(special, name)(*args), None, *vjp_rules)


def _define_family(
    name: str, scipy_name: str, vjp_rule: VJPRule, parameter_count: int = 1
) -> Primitive:
    """Define `name(*parameters, x)`, which is differentiable only in `x` and keeps its dtype."""

    def forward(*args: Any) -> Any:
        return np.asarray(getattr(special, scipy_name)(*args), np.result_type(args[-1], 1.0))[()]

    return p.define_elementwise(name, forward, None, *[None] * parameter_count, vjp_rule)


def _define_by_slope(name: str, slope: Callable[..., Array], parameter_count: int = 1) -> Primitive:
    """Define SciPy's `name(*parameters, x)`, whose derivative is `slope(out, *parameters, x)`."""
    return _define_family(
        name, name, lambda grad, *args: p.chain(grad, slope(*args)), parameter_count
    )


erf = _define_special("erf", lambda grad, out, x: p.chain(grad, _ERF_SLOPE * p.exp(-x * x)))
erfc = _define_special("erfc", lambda grad, out, x: p.chain(grad, -_ERF_SLOPE * p.exp(-x * x)))
erfcx = _define_special("erfcx", lambda grad, out, x: p.chain(grad, 2.0 * x * out - _ERF_SLOPE))
erfinv = _define_special(
    "erfinv", lambda grad, out, x: p.chain(grad, p.exp(out * out) / _ERF_SLOPE)
)
ndtri = _define_special(
    "ndtri", lambda grad, out, x: p.chain(grad, math.sqrt(2.0 * math.pi) * p.exp(0.5 * out * out))
)
log_ndtr = _define_special(
    "log_ndtr",  # the density and the distribution function both underflow in the lower tail
    lambda grad, out, x: p.chain(grad, math.sqrt(2.0 / math.pi) / erfcx(-x / math.sqrt(2.0))),
)

gamma = _define_special("gamma", lambda grad, out, x: p.chain(grad, out * digamma(x)))
gammaln = _define_special("gammaln", lambda grad, out, x: p.chain(grad, digamma(x)))
digamma: Primitive = _define_special(
    "digamma", lambda grad, out, x: p.chain(grad, polygamma(1.0, x))
)
polygamma: Primitive = _define_family(
    "polygamma", "polygamma", lambda grad, out, order, x: p.chain(grad, polygamma(order + 1.0, x))
)
betaln = _define_special(
    "betaln",
    lambda grad, out, a, b: p.chain(grad, digamma(a) - digamma(a + b)),
    lambda grad, out, a, b: p.chain(grad, digamma(b) - digamma(a + b)),
)


def _differentiate_bessel_i(order: Any, x: Array) -> Array:
    return 0.5 * (bessel_i(order - 1.0, x) + bessel_i(order + 1.0, x))


i0 = _define_special("i0", lambda grad, out, x: p.chain(grad, i1(x)))
i1: Primitive = _define_special(
    "i1", lambda grad, out, x: p.chain(grad, _differentiate_bessel_i(1.0, x))
)
bessel_i: Primitive = _define_family(
    "bessel_i", "iv", lambda grad, out, order, x: p.chain(grad, _differentiate_bessel_i(order, x))
)
ive: Primitive = _define_by_slope(
    "ive", lambda out, v, x: 0.5 * (ive(v - 1.0, x) + ive(v + 1.0, x)) - p.sign(x) * out
)
i0e: Primitive = _define_by_slope("i0e", lambda out, x: i1e(x) - p.sign(x) * out, 0)
i1e: Primitive = _define_by_slope(
    "i1e", lambda out, x: 0.5 * (i0e(x) + ive(2.0, x)) - p.sign(x) * out, 0
)
jv: Primitive = _define_by_slope("jv", lambda out, v, x: 0.5 * (jv(v - 1.0, x) - jv(v + 1.0, x)))
yv: Primitive = _define_by_slope("yv", lambda out, v, x: 0.5 * (yv(v - 1.0, x) - yv(v + 1.0, x)))
kv: Primitive = _define_by_slope("kv", lambda out, v, x: -0.5 * (kv(v - 1.0, x) + kv(v + 1.0, x)))
kve: Primitive = _define_by_slope(
    "kve", lambda out, v, x: out - 0.5 * (kve(v - 1.0, x) + kve(v + 1.0, x))
)

exp1 = _define_by_slope("exp1", lambda out, x: -p.exp(-x) / x, 0)
expi = _define_by_slope("expi", lambda out, x: p.exp(x) / x, 0)
hyp1f1: Primitive = _define_by_slope(
    "hyp1f1", lambda out, a, b, x: p.chain(a / b, hyp1f1(a + 1.0, b + 1.0, x)), 2
)
hyp2f1: Primitive = _define_by_slope(
    "hyp2f1", lambda out, a, b, c, x: p.chain(a * b / c, hyp2f1(a + 1.0, b + 1.0, c + 1.0, x)), 3
)
# Written in terms of the two integrals, these derivatives would be 0 / 0 at m = 0.
ellipk = _define_by_slope("ellipk", lambda out, m: math.pi / 8 * hyp2f1(1.5, 1.5, 2.0, m), 0)
ellipe = _define_by_slope("ellipe", lambda out, m: -math.pi / 8 * hyp2f1(0.5, 1.5, 2.0, m), 0)


def _compute_gamma_density(out: Array, a: Any, x: Array) -> Array:
    return p.exp(xlogy(a - 1.0, x) - x - gammaln(a))


def _compute_beta_density(out: Array, a: Any, b: Any, x: Array) -> Array:
    return p.exp(xlogy(a - 1.0, x) + xlogy(b - 1.0, 1.0 - x) - betaln(a, b))


def _compute_student_density(out: Array, v: Any, x: Array) -> Array:
    return p.exp(-0.5 * (v + 1.0) * p.log1p(x * x / v) - betaln(0.5 * v, 0.5)) / p.sqrt(v)


gammainc = _define_by_slope("gammainc", _compute_gamma_density)
gammaincc = _define_by_slope("gammaincc", lambda *args: -_compute_gamma_density(*args))
betainc = _define_by_slope("betainc", _compute_beta_density, 2)
stdtr = _define_by_slope("stdtr", _compute_student_density)

# -1 or 1. No arithmetic can read the sign of NaN.
unit_sign = p.define_elementwise("unit_sign", lambda x: np.copysign(1.0, x), None, None)

xlogy = p.define_elementwise(
    "xlogy",
    lambda x, y: x * p.log(p.where((x == 0) & (y == y), x + 1.0, y)),  # x + 1 is 1 in x's dtype
    None,
    lambda grad, out, x, y: p.chain(grad, p.log(y)),
    lambda grad, out, x, y: p.chain(grad, p.chain(x, 1.0 / y)),
    inlined=True,
)
