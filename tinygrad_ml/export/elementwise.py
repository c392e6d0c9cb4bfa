"""Translations of the elementwise primitives.

Each takes float32, float64 or int64 tensors, and uses only operators that ONNX Runtime's CPU
provider implements for that dtype. Other integers are computed in int64, and wrap when cast back.
"""

import math
import operator
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
lazy from scipy import special

from tinygrad_ml.engine.core.operands import FLOAT32
from tinygrad_ml.export.builder import BOOL, INT64, Tensor, select
from tinygrad_ml.export.errors import TranslationError

type Translation = Callable[..., Tensor]

_UINT64 = np.dtype(np.uint64)
_ERFCX_PIVOT = 3.75  # the argument that maps to the centre of the polynomial's interval


def _make_native(op_type: str, float64_translation: Translation | None = None) -> Translation:
    """Return the translation to `op_type`, and to `float64_translation` where that is given."""

    def translate(x: Tensor, *others: Tensor) -> Tensor:
        if float64_translation is None or x.dtype == FLOAT32:
            return x.apply(op_type, *others)
        return float64_translation(x, *others)

    return translate


_exp, _log, _sin, _cos, _sqrt = map(_make_native, ("Exp", "Log", "Sin", "Cos", "Sqrt"))


def _emit_expm1(x: Tensor) -> Tensor:
    """Near 0, the factor x / log(u) cancels the rounding error of u = exp(x)."""
    u = _exp(x)
    return select(u.equals(1), x, select(abs(x) < 1, (u - 1) * (x / _log(u)), u - 1))


def _emit_log1p(x: Tensor) -> Tensor:
    """Near 0, the factor x / (u - 1) cancels the rounding error of u = 1 + x."""
    u = x + 1
    return select(u.equals(1), x, select(abs(x) < 1, _log(u) * (x / (u - 1)), _log(u)))


def _emit_arctan(x: Tensor) -> Tensor:
    """In float64, add to the float32 angle the tangent of its error, which cubes the error."""
    angle = x.cast(FLOAT32).apply("Atan").cast(x.dtype)
    if x.dtype == FLOAT32:
        return angle
    x = x.apply("Clip", -1e150, 1e150)
    sine, cosine = _sin(angle), _cos(angle)
    return angle + (x * cosine - sine) / (cosine + x * sine)


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _emit_arctan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = select(abs(x).equals(abs(y)), y.apply("Sign") * x.apply("Sign"), y / x)
    angle = _emit_arctan(ratio)
    opposite = select(_has_sign_bit(y), angle - math.pi, angle + math.pi)
    return select(_has_sign_bit(x), opposite, angle)


def _emit_cos_arcsin(x: Tensor) -> Tensor:
    return _sqrt((1 - x) * (1 + x))


@cache
def _fit_erfcx_polynomial(degree: int) -> list[float]:
    """Return the coefficients of (1 + 2x) erfcx(x) in t = (x - pivot) / (x + pivot), for x >= 0."""

    def compute_target(t: np.ndarray) -> np.ndarray:
        x = _ERFCX_PIVOT * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_target, degree)).tolist()


def _emit_erfcx_of_magnitude(x: Tensor) -> Tensor:
    x = abs(x)
    t = 1 - 2 * _ERFCX_PIVOT / (x + _ERFCX_PIVOT)
    *coefficients, leading = _fit_erfcx_polynomial(11 if x.dtype == FLOAT32 else 22)
    result = t.convert_operand(leading)
    for coefficient in reversed(coefficients):
        result = result * t + coefficient
    return result / (1 + 2 * x)


def _emit_erfcx(x: Tensor) -> Tensor:
    result = _emit_erfcx_of_magnitude(x)
    return select(x < 0, 2 * _exp(x * x) - result, result)


def _emit_erfc(x: Tensor) -> Tensor:
    """`Erf` has no float64 kernel, and 1 - erf(x) cancels in the tail."""
    result = _exp(-(x * x)) * _emit_erfcx_of_magnitude(x)
    return select(x < 0, 2 - result, result)


def _emit_erf(x: Tensor) -> Tensor:
    square = x * x
    series = (((square * (-1 / 42) + 1 / 10) * square - 1 / 3) * square + 1) * x
    return select(abs(x) < 0.03, series * (2 / math.sqrt(math.pi)), 1 - _emit_erfc(x))


def _emit_log_ndtr(x: Tensor) -> Tensor:
    scaled_tail, exponent = 0.5 * _emit_erfcx_of_magnitude(x * math.sqrt(0.5)), x * x * -0.5
    return select(x < 0, _log(scaled_tail) + exponent, _emit_log1p(-scaled_tail * _exp(exponent)))


def _emit_mod(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == INT64:  # a zero divisor gives 0, as in NumPy, and must not reach the processor
        return a.apply("Mod", select(b.equals(0) | b.equals(-1), 1, b))
    remainder = a.apply("Mod", b, fmod=1)
    return select(_has_other_sign(remainder, b), remainder + b, remainder)


def _has_other_sign(remainder: Tensor, divisor: Tensor) -> Tensor:
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _emit_floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == INT64:
        is_special = b.equals(0) | b.equals(-1)
        return select(is_special, a * b, (a - _emit_mod(a, b)) / select(is_special, 1, b))
    remainder = a.apply("Mod", b, fmod=1)
    quotient = ((a - remainder) / b).apply("Round") - _has_other_sign(remainder, b).cast(a.dtype)
    return select(b.equals(0), a / b, quotient)


def _emit_right_shift(a: Tensor, b: Tensor) -> Tensor:
    """`BitShift` is unsigned, so a negative number is inverted before and after it."""
    sign = -(a < 0).cast(INT64) if a.dtype.kind == "i" else a.builder.add_constant(0, INT64)
    a, b = a.cast(INT64) ^ sign, b.cast(INT64)
    shifted = a.cast(_UINT64).apply("BitShift", (b & 63).cast(_UINT64), direction="RIGHT")
    return select((b < 0) | (b > 63), 0, shifted.cast(INT64)) ^ sign


def _emit_power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype != INT64:
        return base.apply("Pow", exponent)
    result = base.convert_operand(1)  # `Pow` computes in floats, which round large integers
    for bit in range(6):  # with a higher bit set, only a base of -1, 0 or 1 does not overflow
        result = select((exponent & (1 << bit)).equals(0), result, result * base)
        base = base * base
    return select(exponent > 63, result * base, result)


def _make_float_only(translation: Translation, integer_translation: Translation) -> Translation:
    return lambda x: (integer_translation if x.dtype == INT64 else translation)(x)


ELEMENTWISE_TRANSLATIONS: dict[str, Translation] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "chain": lambda a, b: select(a.equals(0) | b.equals(0), 0, a * b),
    "divide": operator.truediv,
    "power": _emit_power,
    "mod": _emit_mod,
    "floor_divide": _emit_floor_divide,
    "negative": operator.neg,
    "exp": _exp,
    "expm1": _emit_expm1,
    "log": _log,
    "log1p": _emit_log1p,
    "sqrt": _sqrt,
    "sin": _sin,
    "cos": _cos,
    "tan": _make_native("Tan", lambda x: _sin(x) / _cos(x)),
    "arcsin": _make_native("Asin", lambda x: _emit_arctan2(x, _emit_cos_arcsin(x))),
    "arccos": _make_native("Acos", lambda x: _emit_arctan2(_emit_cos_arcsin(x), x)),
    "arctan": _emit_arctan,
    "arctan2": _emit_arctan2,
    "sinh": _make_native("Sinh", lambda x: 0.5 * (_emit_expm1(x) - _emit_expm1(-x))),
    "cosh": _make_native("Cosh", lambda x: 0.5 * (_exp(x) + _exp(-x))),
    "tanh": _make_native("Tanh"),
    # ONNX Runtime's `Sigmoid` is 0 below about -18, where its logarithm would be infinite.
    "sigmoid": lambda x: (1 + _exp(-x)).apply("Reciprocal"),
    "normal_cdf": lambda x: 0.5 * _emit_erfc(x * -math.sqrt(0.5)),
    "erf": _make_native("Erf", _emit_erf),
    "erfc": _emit_erfc,
    "erfcx": _emit_erfcx,
    "log_ndtr": _emit_log_ndtr,
    "step": lambda x: select(x > 0, 1, select(x <= 0, 0, x)),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "unit_sign": lambda x: 1 - 2 * _has_sign_bit(x).cast(x.dtype),
    "floor": _make_float_only(_make_native("Floor"), lambda x: x),
    "relu": _make_float_only(_make_native("Relu"), lambda x: x.apply("Max", 0)),
    "abs": abs,
    "maximum": _make_native("Max"),
    "minimum": _make_native("Min"),
    "where": select,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Tensor.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "right_shift": _emit_right_shift,
}
_TAKES_ANY_DTYPE = ("where", "right_shift")
_TAKES_BOOLEANS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
# Their results are the same bits for uint64 and int64 operands.
_IGNORES_SIGN = (*_TAKES_BOOLEANS, "add", "subtract", "multiply", "negative", "equal", "not_equal")


def widen_ordered(x: Tensor) -> Tensor:
    """Widen the operand of an operation that depends on the order of numbers."""
    if x.dtype == _UINT64:
        raise TranslationError("has no translation for uint64. Cast its operands to int64.")
    return x.widen()


def translate_elementwise(op: str, operands: list[Tensor]) -> Tensor:
    """Return the result of the primitive `op`, which may be wider than the primitive's."""
    dtype = operands[0].dtype
    if op in _TAKES_ANY_DTYPE or (op in _TAKES_BOOLEANS and dtype == BOOL):
        pass
    elif op in ("less", "less_equal") and dtype == _UINT64:
        operands = [x.widen() ^ np.iinfo(INT64).min for x in operands]  # which keeps their order
    else:
        operands = [x.widen() if op in _IGNORES_SIGN else widen_ordered(x) for x in operands]
    return ELEMENTWISE_TRANSLATIONS[op](*operands)
