"""Vectorised elementary functions for float and double, accurate to a few ulps.

Each function applies range reduction, evaluates a polynomial, and reconstructs the result. Lanes
may hold any bit pattern: no float is converted to an integer, and NaN propagates arithmetically.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tinygrad_ml.compiler.codegen import polynomials
from tinygrad_ml.compiler.codegen.builder import I1, Builder, Operand, Reg, Type, make_constant


class FloatFormat(NamedTuple):
    """The bit layout of an IEEE 754 type."""

    integer_type: str  # of the same width
    fraction_bits: int
    bias: int


_FORMATS = {"float": FloatFormat("i32", 23, 127), "double": FloatFormat("i64", 52, 1023)}
MAX_REDUCIBLE_ANGLE = 2.0**20  # above it, multiples of the parts of π / 2 are inexact


def emit_exp(b: Builder, x: Reg) -> Reg:
    limit = _get_exp_limit(x)
    return _emit_bounded_exp(b, _clamp_max(b, clamp_min(b, x, -limit), limit))


def emit_expm1(b: Builder, x: Reg) -> Reg:
    float_format = _FORMATS[x.type.element]
    overflow_limit = (float_format.bias + 1.25) * math.log(2)
    clamped = _clamp_max(b, clamp_min(b, x, -40.0), overflow_limit)
    # Work with half of the result, because 2^n may overflow where the result does not.
    exponent, residual = _decompose_exp(b, clamped, float_format.bias - 1)
    scale = _make_power_of_two(b, exponent, x.type)
    half = _multiply_add(b, scale, residual, b.op("fsub", scale, 0.5))
    is_tiny = b.compare("olt", b.intrinsic("fabs", x), 2.0**-60)
    return b.select(is_tiny, x, b.op("fadd", half, half))


def emit_tanh(b: Builder, x: Reg) -> Reg:
    """Compute e / (e + 2) with e = expm1(2|x|), which avoids cancellation."""
    magnitude = _clamp_max(b, b.intrinsic("fabs", x), 20.0)
    doubled = b.op("fadd", magnitude, magnitude)
    exponent, residual = _decompose_exp(b, doubled, _FORMATS[x.type.element].bias)
    scale = _make_power_of_two(b, exponent, x.type)
    expm1 = _multiply_add(b, scale, residual, b.op("fsub", scale, 1.0))
    return b.intrinsic("copysign", b.op("fdiv", expm1, b.op("fadd", expm1, 2.0)), x)


def emit_sigmoid(b: Builder, x: Reg) -> Reg:
    negative = clamp_min(b, b.intrinsic("copysign", x, -1.0), -_get_exp_limit(x))
    exp_negative = _emit_bounded_exp(b, negative)
    numerator = b.select(b.compare("olt", x, 0.0), exp_negative, 1.0)
    return b.op("fdiv", numerator, b.op("fadd", exp_negative, 1.0))


def emit_normal_cdf(b: Builder, x: Reg) -> Reg:
    tail = _emit_gaussian_tail(b, x, 0.5, 1.0)
    return b.select(b.compare("olt", x, 0.0), tail, b.op("fsub", 1.0, tail))


def emit_erfc(b: Builder, x: Reg) -> Reg:
    tail = _emit_gaussian_tail(b, x, 1.0, 2.0)
    return b.select(b.compare("olt", x, 0.0), b.op("fsub", 2.0, tail), tail)


def emit_erf(b: Builder, x: Reg) -> Reg:
    magnitude = b.intrinsic("fabs", x)
    series = evaluate_polynomial(b, polynomials.ERF, b.op("fmul", x, x))
    complement = b.op("fsub", 1.0, _emit_gaussian_tail(b, x, 1.0, 2.0))
    is_small = b.compare("olt", magnitude, 1.0)
    result = b.select(is_small, _multiply_add(b, series, magnitude, magnitude), complement)
    return b.intrinsic("copysign", result, x)


def _emit_gaussian_tail(b: Builder, x: Reg, rate: float, scale: float) -> Reg:
    """Return `scale` Φ(-a), where a² / 2 = `rate` x². Both numbers are powers of two.

    Φ(-a) is exp(-a² / 2) / (a + 1) times a slowly varying factor.
    """
    float_format, ratio = _FORMATS[x.type.element], math.sqrt(2 * rate)
    limit = (15.0 if x.type.element == "float" else 39.0) / ratio
    x = _clamp_max(b, b.intrinsic("fabs", x), limit)
    a = x if ratio == 1 else b.op("fmul", x, ratio)
    t = b.op("fdiv", a, b.op("fadd", a, 4.0))
    slope = evaluate_polynomial(b, polynomials.NORMAL_TAIL, b.op("fsub", t, 0.5))
    factor = _multiply_add(b, slope, t if scale == 1 else b.op("fmul", t, scale), 0.5 * scale)

    # exp would amplify the rounding error of x², so square the upper half of x's bits exactly.
    upper_bits = b.op("and", _bitcast_to_integer(b, x), -1 << (float_format.fraction_bits // 2 + 1))
    upper = b.convert("bitcast", upper_bits, x.type.element)
    square = b.op("fmul", upper, b.op("fmul", upper, -rate))
    remainder = b.op("fmul", b.op("fsub", upper, x), b.op("fmul", b.op("fadd", upper, x), rate))
    gaussian = _emit_bounded_exp(b, square, remainder)
    return b.op("fmul", gaussian, b.op("fdiv", factor, b.op("fadd", a, 1.0)))


def emit_log(b: Builder, x: Reg) -> Reg:
    float_format = _FORMATS[x.type.element]
    is_subnormal = b.compare("olt", x, 2.0 ** (1 - float_format.bias))
    normal = b.select(is_subnormal, b.op("fmul", x, 2.0**float_format.fraction_bits), x)
    exponent, residual = _decompose_log(b, normal)
    exponent = b.select(is_subnormal, b.op("fsub", exponent, float_format.fraction_bits), exponent)
    return _reconstruct_log(b, x, exponent, residual)


def emit_log1p(b: Builder, x: Reg) -> Reg:
    """Compute log(1 + x), with a first-order correction for the rounding error of 1 + x."""
    total = b.op("fadd", x, 1.0)
    rounding_error = b.op("fsub", x, b.op("fsub", total, 1.0))
    exponent, residual = _decompose_log(b, total)
    residual = b.op("fadd", residual, b.op("fdiv", rounding_error, total))
    result = _reconstruct_log(b, total, exponent, residual)
    return b.select(b.compare("oeq", x, 0.0), x, result)


def emit_sin(b: Builder, x: Reg) -> Reg:
    return _patch_large_angles(b, "sin", x, emit_shifted_sine(b, x, quarter_turns=0))


def emit_cos(b: Builder, x: Reg) -> Reg:
    return _patch_large_angles(b, "cos", x, emit_shifted_sine(b, x, quarter_turns=1))


def _emit_libm_call(function: str, b: Builder, *operands: Reg) -> Reg:
    """Call the C library's `function` on each lane."""
    type = operands[0].type
    scalar = Type(type.element)
    name = function + "f" if type.element == "float" else function
    if type.lane_count == 1:
        return b.call(scalar, name, *operands)
    buffers = [b.alloca(8 * type.lane_count) for _ in operands]
    for operand, buffer in zip(operands, buffers, strict=True):
        b.store(operand, buffer)
    with b.loop(0, type.lane_count) as lane:
        pointers = [b.gep(buffer, lane, type.element) for buffer in buffers]
        arguments = [b.load(scalar, pointer) for pointer in pointers]
        b.store(b.call(scalar, name, *arguments), pointers[0])
    return b.load(type, buffers[0])


MATH_EMITTERS: dict[str, Callable[..., Reg]] = {
    "exp": emit_exp,
    "expm1": emit_expm1,
    "log": emit_log,
    "log1p": emit_log1p,
    "tanh": emit_tanh,
    "sigmoid": emit_sigmoid,
    "normal_cdf": emit_normal_cdf,
    "erf": emit_erf,
    "erfc": emit_erfc,
    "sin": emit_sin,
    "cos": emit_cos,
    "power": partial(_emit_libm_call, "pow"),
    "tan": partial(_emit_libm_call, "tan"),
    "arcsin": partial(_emit_libm_call, "asin"),
    "arccos": partial(_emit_libm_call, "acos"),
    "arctan": partial(_emit_libm_call, "atan"),
    "arctan2": partial(_emit_libm_call, "atan2"),
    "sinh": partial(_emit_libm_call, "sinh"),
    "cosh": partial(_emit_libm_call, "cosh"),
}


def _get_exp_limit(x: Reg) -> float:
    """Return the largest |x| for `_emit_bounded_exp`. exp saturates well below it."""
    return 2 * _FORMATS[x.type.element].bias * math.log(2)


def _emit_bounded_exp(b: Builder, x: Reg, extra: Reg | None = None) -> Reg:
    """Compute exp(x + extra). 2^n is two factors, so overflow and underflow need no branch."""
    exponents, residual = _decompose_exp(b, x, 2 * _FORMATS[x.type.element].bias, extra)
    first = b.op("lshr", exponents, 1)
    second = b.op("sub", exponents, first)
    scale = _make_power_of_two(b, first, x.type)
    scaled = _multiply_add(b, residual, scale, scale)
    return b.op("fmul", scaled, _make_power_of_two(b, second, x.type))


def _decompose_exp(b: Builder, x: Reg, bias: int, extra: Reg | None = None) -> tuple[Reg, Reg]:
    """Factor exp(x + extra) as 2^n (1 + residual). Return n + bias (low bits) and residual."""
    total = x if extra is None else b.op("fadd", x, extra)
    n, exponent = round_to_integer(b, total, 1 / math.log(2), bias)
    high, low = polynomials.LN2[x.type.element]
    r = _multiply_add(b, n, -high, x)
    r = _multiply_add(b, n, -low, r if extra is None else b.op("fadd", r, extra))
    series = evaluate_polynomial(b, polynomials.EXP, r)
    return exponent, _multiply_add(b, series, b.op("fmul", r, r), r)


def _decompose_log(b: Builder, x: Reg) -> tuple[Reg, Reg]:
    """Factor a normal x as 2^n m, with m between √½ and √2. Return n and log(m)."""
    float_format = _FORMATS[x.type.element]
    sqrt_half_bits = int((float_format.bias - 2 + math.sqrt(2)) * 2**float_format.fraction_bits)
    offset_bits = b.op("sub", _bitcast_to_integer(b, x), sqrt_half_bits)
    n = b.op("ashr", offset_bits, float_format.fraction_bits)
    if float_format.integer_type != "i32":
        n = b.convert("trunc", n, "i32")  # few CPUs convert vectors of 64-bit integers
    fraction = b.op("and", offset_bits, 2**float_format.fraction_bits - 1)
    m_bits = b.op("add", fraction, sqrt_half_bits)
    f = b.op("fsub", b.convert("bitcast", m_bits, x.type.element), 1.0)

    # log(1 + f) = 2 atanh(s), and 2s = f - sf keeps the rounding of s out of the leading term.
    s = b.op("fdiv", f, b.op("fadd", f, 2.0))
    square = b.op("fmul", s, s)
    series = b.op("fmul", evaluate_polynomial(b, polynomials.LOG, square), square)
    return b.convert("sitofp", n, x.type.element), _multiply_add(b, s, b.op("fsub", series, f), f)


def _reconstruct_log(b: Builder, x: Reg, n: Reg, residual: Reg) -> Reg:
    """Return n ln 2 + residual where x is positive and finite, else the special value of log(x)."""
    high, low = polynomials.LN2[x.type.element]
    result = _multiply_add(b, n, high, _multiply_add(b, n, low, residual))
    result = b.select(b.compare("olt", x, math.inf), result, x)
    result = b.select(b.compare("olt", x, 0.0), math.nan, result)
    return b.select(b.compare("oeq", x, 0.0), -math.inf, result)


def emit_shifted_sine(b: Builder, x: Reg, quarter_turns: int) -> Reg:
    """Compute sin(x + quarter_turns π / 2), for |x| up to `MAX_REDUCIBLE_ANGLE`."""
    element = x.type.element
    # Range reduction uses double, because float cancels catastrophically near a zero of the sine.
    r = b.convert("fpext", x, "double") if element == "float" else x
    n, quadrant = round_to_integer(b, r, 2 / math.pi, quarter_turns)
    for part in polynomials.HALF_PI[element]:
        r = _multiply_add(b, n, -part, r)
    if element == "float":
        r, quadrant = b.convert("fptrunc", r, element), b.convert("trunc", quadrant, "i32")

    square = b.op("fmul", r, r)
    sinc = _multiply_add(b, evaluate_polynomial(b, polynomials.SIN, square), square, 1.0)
    cosine = _multiply_add(b, evaluate_polynomial(b, polynomials.COS, square), square, 1.0)
    is_even = b.compare("eq", b.op("and", quadrant, 1), 0)
    result = b.select(is_even, b.op("fmul", r, sinc), cosine)
    is_first_half = b.compare("eq", b.op("and", quadrant, 2), 0)
    return b.select(is_first_half, result, b.emit(x.type, f"fneg {result}"))


def _patch_large_angles(b: Builder, function: str, x: Reg, result: Reg) -> Reg:
    """Return `result`, with libm's value in the lanes where |x| exceeds `MAX_REDUCIBLE_ANGLE`."""
    magnitude = b.intrinsic("fabs", x)
    exceeds_limit = b.compare("ogt", magnitude, MAX_REDUCIBLE_ANGLE)
    is_large = b.op("and", exceeds_limit, b.compare("olt", magnitude, math.inf))
    any_large = is_large
    if x.type.lane_count > 1:
        any_large = b.call(I1, f"llvm.vector.reduce.or.{is_large.type.mangled_name}", is_large)
    entry_block = b.block
    with b.if_then(any_large):
        patched = b.select(is_large, _emit_libm_call(function, b, x), result)
        fallback_block = b.block
    incoming = f"[{result.name}, %{entry_block}], [{patched.name}, %{fallback_block}]"
    return b.emit(x.type, f"phi {x.type} {incoming}")


def round_to_integer(b: Builder, x: Reg, factor: float, bias: int) -> tuple[Reg, Reg]:
    """Round x * factor to n. Return n, and an integer whose low bits hold n + bias.

    Adding a constant whose ulp is 1 rounds to an integer on any CPU.
    """
    shift = 1.5 * 2 ** _FORMATS[x.type.element].fraction_bits + bias
    shifted = _multiply_add(b, x, factor, shift)
    return b.op("fsub", shifted, shift), _bitcast_to_integer(b, shifted)


def _make_power_of_two(b: Builder, biased_exponent: Reg, type: Type) -> Reg:
    bits = b.op("shl", biased_exponent, _FORMATS[type.element].fraction_bits)
    return b.convert("bitcast", bits, type.element)


def evaluate_polynomial(b: Builder, table: dict[str, tuple[float, ...]], x: Reg) -> Reg:
    leading, *others = table[x.type.element]
    result = make_constant(x.type, leading)
    for coefficient in others:
        result = _multiply_add(b, result, x, coefficient)
    return result


def _multiply_add(b: Builder, x: Reg, factor: Operand, term: Operand) -> Reg:
    return b.intrinsic("fmuladd", x, factor, term)


def _bitcast_to_integer(b: Builder, x: Reg) -> Reg:
    return b.convert("bitcast", x, _FORMATS[x.type.element].integer_type)


def clamp_min(b: Builder, x: Reg, bound: float) -> Reg:
    return b.select(b.compare("olt", x, bound), bound, x)


def _clamp_max(b: Builder, x: Reg, bound: float) -> Reg:
    return b.select(b.compare("ogt", x, bound), bound, x)
