"""Vector code for gammaln and digamma of float32.

Both compute in double, because their terms cancel near a root. For the same reason a float64
operand takes a callback. They reflect a negative operand, shift a small one up by the recurrence
Γ(z + 1) = z Γ(z), and sum an asymptotic series.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_ml.compiler.codegen.builder import Builder, Reg, make_constant
from tinygrad_ml.compiler.codegen.math_functions import (
    clamp_min,
    emit_log,
    emit_shifted_sine,
    evaluate_polynomial,
    round_to_integer,
)

_SHIFT = 8  # from here on, the first omitted term of each series is below 1e-15
_BERNOULLI_NUMBERS = {
    14: 7 / 6,
    12: -691 / 2730,
    10: 5 / 66,
    8: -1 / 30,
    6: 1 / 42,
    4: -1 / 30,
    2: 1 / 6,
}
_GAMMALN_SERIES = {"double": tuple([x / (n * (n - 1)) for n, x in _BERNOULLI_NUMBERS.items()])}
_DIGAMMA_SERIES = {"double": tuple([x / n for n, x in _BERNOULLI_NUMBERS.items()])}


class _ReducedOperand(NamedTuple):
    """With z = 1 - x if `is_negative`, else x: Γ(z) = Γ(shifted) / product."""

    is_negative: Reg
    angle: Reg  # π x, less the nearest multiple of π
    shifted: Reg
    product: Reg
    product_derivative: Reg


def _reduce_operand(b: Builder, x: Reg) -> _ReducedOperand:
    x = b.convert("fpext", x, "double")
    is_negative = b.compare("olt", x, 0.0)
    z = b.select(is_negative, b.op("fsub", 1.0, x), x)
    clamped = clamp_min(b, x, -(2.0**24))  # every float32 below it is an integer too
    fraction = b.op("fsub", clamped, round_to_integer(b, clamped, 1.0, 0)[0])
    product, derivative = z, make_constant(x.type, 1.0)
    for offset in range(1, _SHIFT):
        factor = b.op("fadd", z, offset)
        derivative = b.intrinsic("fmuladd", derivative, factor, product)
        product = b.op("fmul", product, factor)
    is_small = b.compare("olt", z, _SHIFT)
    return _ReducedOperand(
        is_negative,
        b.op("fmul", fraction, math.pi),
        b.select(is_small, b.op("fadd", z, _SHIFT), z),
        b.select(is_small, product, 1.0),
        b.select(is_small, derivative, 0.0),
    )


def emit_gammaln(b: Builder, x: Reg) -> Reg:
    """For a negative x, |Γ(x)| = π / |sin(π x) Γ(1 - x)|."""
    is_negative, angle, w, product, _ = _reduce_operand(b, x)
    reciprocal = b.op("fdiv", 1.0, w)
    series = evaluate_polynomial(b, _GAMMALN_SERIES, b.op("fmul", reciprocal, reciprocal))
    stirling = b.intrinsic("fmuladd", series, reciprocal, math.log(2 * math.pi) / 2)
    stirling = b.intrinsic(
        "fmuladd", b.op("fsub", w, 0.5), emit_log(b, w), b.op("fsub", stirling, w)
    )
    sine = b.op("fmul", b.intrinsic("fabs", emit_shifted_sine(b, angle, 0)), 1 / math.pi)
    divisor = b.select(is_negative, b.op("fdiv", product, sine), product)
    result = b.convert("fptrunc", b.op("fsub", stirling, emit_log(b, divisor)), "float")
    result = b.select(is_negative, b.emit(x.type, f"fneg {result}"), result)
    is_root = b.op("or", b.compare("oeq", x, 1.0), b.compare("oeq", x, 2.0))
    is_infinite = b.compare("oeq", b.intrinsic("fabs", x), math.inf)
    return b.select(is_infinite, x, b.select(is_root, 0.0, result))


def emit_digamma(b: Builder, x: Reg) -> Reg:
    """For a negative x, ψ(x) = ψ(1 - x) - π cot(π x)."""
    is_negative, angle, w, product, derivative = _reduce_operand(b, x)
    reciprocal = b.op("fdiv", 1.0, w)
    series = evaluate_polynomial(b, _DIGAMMA_SERIES, b.op("fmul", reciprocal, reciprocal))
    series = b.op("fmul", b.intrinsic("fmuladd", series, reciprocal, 0.5), reciprocal)
    result = b.op("fsub", b.op("fsub", emit_log(b, w), series), b.op("fdiv", derivative, product))
    cotangent = b.op("fdiv", emit_shifted_sine(b, angle, 1), emit_shifted_sine(b, angle, 0))
    reflected = b.intrinsic("fmuladd", cotangent, -math.pi, result)
    reflected = b.select(b.compare("oeq", angle, 0.0), math.nan, reflected)
    return b.convert("fptrunc", b.select(is_negative, reflected, result), "float")


FLOAT32_EMITTERS: dict[str, Callable[..., Reg]] = {"gammaln": emit_gammaln, "digamma": emit_digamma}
