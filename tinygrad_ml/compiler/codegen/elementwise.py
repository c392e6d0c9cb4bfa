"""The instructions for each elementwise primitive, on a vector of any width."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.compiler.codegen.builder import Builder, Reg, Type, get_element_type, make_constant
from tinygrad_ml.compiler.codegen.gamma_functions import FLOAT32_EMITTERS
from tinygrad_ml.compiler.codegen.math_functions import MATH_EMITTERS

type Emitter = Callable[..., Reg]


def _make_binary_emitter(opcode: str) -> Emitter:
    return lambda b, x, y: b.op(opcode, x, y)


def _make_compare_emitter(predicate: str) -> Emitter:
    return lambda b, x, y: b.compare(predicate, x, y)


def _make_intrinsic_emitter(name: str) -> Emitter:
    return lambda b, *operands: b.intrinsic(name, *operands)


def _emit_identity(b: Builder, x: Reg) -> Reg:
    return x


def _emit_chain(b: Builder, x: Reg, y: Reg) -> Reg:
    both_nonzero = b.op("and", b.compare("une", x, 0), b.compare("une", y, 0))
    return b.select(both_nonzero, b.op("fmul", x, y), 0)


def _emit_chain_step(b: Builder, grad: Reg, x: Reg) -> Reg:
    """Emit `chain(grad, step(x))` without the multiplication."""
    is_nan = b.op("and", b.compare("uno", x, x), b.compare("une", grad, 0))
    return b.select(is_nan, x, b.select(b.compare("ogt", x, 0), grad, 0))


def _make_extremum_emitter(predicate: str) -> Emitter:
    """Return an emitter of the float maximum or minimum that propagates NaN."""
    return lambda b, x, y: b.select(
        b.compare("uno", x, x), x, b.select(b.compare(predicate, x, y), x, y)
    )


def _make_sign_emitter(less: str, greater: str) -> Emitter:
    return lambda b, x: b.select(
        b.compare(greater, x, 0), 1, b.select(b.compare(less, x, 0), -1, x)
    )


def _emit_truncated_remainder(b: Builder, x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """Return the exact remainder with the sign of `x`, and where `y` has the other sign."""
    remainder = b.op("frem", x, y)
    signs_differ = b.op("xor", b.compare("olt", remainder, 0), b.compare("olt", y, 0))
    return remainder, b.op("and", b.compare("une", remainder, 0), signs_differ)


def _emit_remainder(b: Builder, x: Reg, y: Reg) -> Reg:
    remainder, has_wrong_sign = _emit_truncated_remainder(b, x, y)
    remainder = b.select(has_wrong_sign, b.op("fadd", remainder, y), remainder)
    return b.intrinsic("copysign", remainder, y)


def _make_integer_remainder_emitter(floor_divide: Emitter) -> Emitter:
    """x % 0 is 0, as in NumPy."""
    return lambda b, x, y: b.select(
        b.compare("eq", y, 0), 0, b.op("sub", x, b.op("mul", floor_divide(b, x, y), y))
    )


def _emit_floor_divide(b: Builder, x: Reg, y: Reg) -> Reg:
    """Use the exact remainder, because x / y can round up to an integer."""
    remainder, needs_decrement = _emit_truncated_remainder(b, x, y)
    quotient = b.op("fdiv", b.op("fsub", x, remainder), y)
    quotient = b.select(needs_decrement, b.op("fsub", quotient, 1), quotient)
    rounded = b.intrinsic("floor", quotient)  # NumPy rounds ties down
    rounded = b.select(
        b.compare("ogt", b.op("fsub", quotient, rounded), 0.5), b.op("fadd", rounded, 1), rounded
    )
    return b.select(b.compare("oeq", y, 0), b.op("fdiv", x, y), rounded)


def _emit_signed_floor_divide(b: Builder, x: Reg, y: Reg) -> Reg:
    """x // 0 is 0, as in NumPy. Both that and INT_MIN // -1 would trap in `sdiv`."""
    by_zero, by_minus_one = b.compare("eq", y, 0), b.compare("eq", y, -1)
    y = b.select(b.op("or", by_zero, by_minus_one), 1, y)
    quotient = b.op("sdiv", x, y)
    inexact = b.compare("ne", b.op("mul", quotient, y), x)
    needs_decrement = b.op("and", inexact, b.compare("slt", b.op("xor", x, y), 0))
    quotient = b.select(needs_decrement, b.op("sub", quotient, 1), quotient)
    return b.select(by_zero, 0, b.select(by_minus_one, b.op("sub", 0, x), quotient))


def _emit_unsigned_floor_divide(b: Builder, x: Reg, y: Reg) -> Reg:
    return b.select(b.compare("eq", y, 0), 0, b.op("udiv", x, b.intrinsic("umax", y, 1)))


def _make_shift_emitter(signed: bool) -> Emitter:
    """A shift by the bit width or more is undefined in LLVM; NumPy shifts out all bits."""

    def emit_shift(b: Builder, x: Reg, shift: Reg) -> Reg:
        max_shift = int(x.type.element[1:]) - 1
        shifted = b.op("ashr" if signed else "lshr", x, b.intrinsic("umin", shift, max_shift))
        return shifted if signed else b.select(b.compare("ugt", shift, max_shift), 0, shifted)

    return emit_shift


def _emit_integer_power(b: Builder, base: Reg, exponent: Reg) -> Reg:
    carried = [make_constant(base.type, 1), base, exponent]
    with b.loop(0, int(base.type.element[1:]), carried=carried):
        result, square, bits = carried
        result = b.select(b.convert("trunc", bits, "i1"), b.op("mul", result, square), result)
        carried[:] = result, b.op("mul", square, square), b.op("lshr", bits, 1)
    return carried[0]


_COMMON_EMITTERS: dict[str, Emitter] = {
    "copy": _emit_identity,
    "where": lambda b, mask, x, y: b.select(mask, x, y),
}
_FLOAT_EMITTERS: dict[str, Emitter] = {
    **_COMMON_EMITTERS,
    **MATH_EMITTERS,
    **FLOAT32_EMITTERS,
    # Never contracted into a multiply-add: a * a - a * a must cancel exactly.
    "add": _make_binary_emitter("fadd"),
    "subtract": _make_binary_emitter("fsub"),
    "multiply": _make_binary_emitter("fmul"),
    "divide": _make_binary_emitter("fdiv"),
    "floor_divide": _emit_floor_divide,
    "mod": _emit_remainder,
    "chain": _emit_chain,
    "chain_step": _emit_chain_step,
    "negative": lambda b, x: b.emit(x.type, f"fneg {x}"),
    "sqrt": _make_intrinsic_emitter("sqrt"),
    "abs": _make_intrinsic_emitter("fabs"),
    "floor": _make_intrinsic_emitter("floor"),
    "sign": _make_sign_emitter("olt", "ogt"),
    "step": lambda b, x: b.select(
        b.compare("ogt", x, 0), 1, b.select(b.compare("uno", x, x), x, 0)
    ),
    "relu": lambda b, x: b.select(b.compare("olt", x, 0), 0, x),
    "maximum": _make_extremum_emitter("ogt"),
    "minimum": _make_extremum_emitter("olt"),
    "less": _make_compare_emitter("olt"),
    "less_equal": _make_compare_emitter("ole"),
    "equal": _make_compare_emitter("oeq"),
    "not_equal": _make_compare_emitter("une"),
}
_BITWISE_EMITTERS: dict[str, Emitter] = {
    **_COMMON_EMITTERS,
    "bitwise_and": _make_binary_emitter("and"),
    "bitwise_or": _make_binary_emitter("or"),
    "bitwise_xor": _make_binary_emitter("xor"),
    "invert": lambda b, x: b.op("xor", x, -1),
    "multiply": _make_binary_emitter("mul"),
    "chain": _make_binary_emitter("mul"),
    "floor": _emit_identity,
    "abs": _emit_identity,
    "maximum": _make_intrinsic_emitter("umax"),
    "minimum": _make_intrinsic_emitter("umin"),
    "less": _make_compare_emitter("ult"),
    "less_equal": _make_compare_emitter("ule"),
    "equal": _make_compare_emitter("eq"),
    "not_equal": _make_compare_emitter("ne"),
}
_BOOL_EMITTERS = {
    **_BITWISE_EMITTERS,
    "add": _make_binary_emitter("or"),
    "maximum": _make_binary_emitter("or"),
    "minimum": _make_binary_emitter("and"),
}
_UNSIGNED_EMITTERS: dict[str, Emitter] = {
    **_BITWISE_EMITTERS,
    "add": _make_binary_emitter("add"),
    "subtract": _make_binary_emitter("sub"),
    "negative": lambda b, x: b.op("sub", 0, x),
    "sign": _make_sign_emitter("ult", "ugt"),
    "step": lambda b, x: b.intrinsic("umin", x, 1),
    "power": _emit_integer_power,
    "right_shift": _make_shift_emitter(signed=False),
    "floor_divide": _emit_unsigned_floor_divide,
    "mod": _make_integer_remainder_emitter(_emit_unsigned_floor_divide),
}
_SIGNED_EMITTERS: dict[str, Emitter] = {
    **_UNSIGNED_EMITTERS,
    "abs": lambda b, x: b.intrinsic("smax", x, b.op("sub", 0, x)),
    "sign": _make_sign_emitter("slt", "sgt"),
    "step": lambda b, x: b.intrinsic("smin", b.intrinsic("smax", x, 0), 1),
    "maximum": _make_intrinsic_emitter("smax"),
    "minimum": _make_intrinsic_emitter("smin"),
    "less": _make_compare_emitter("slt"),
    "less_equal": _make_compare_emitter("sle"),
    "right_shift": _make_shift_emitter(signed=True),
    "floor_divide": _emit_signed_floor_divide,
    "mod": _make_integer_remainder_emitter(_emit_signed_floor_divide),
}
_EMITTERS_BY_KIND = {
    "f": _FLOAT_EMITTERS,
    "i": _SIGNED_EMITTERS,
    "u": _UNSIGNED_EMITTERS,
    "b": _BOOL_EMITTERS,
}


def can_emit(op: str, dtype: np.dtype[Any]) -> bool:
    if op in FLOAT32_EMITTERS:
        return dtype.char == "f"
    return op in _EMITTERS_BY_KIND.get(dtype.kind, ())


def emit_op(b: Builder, op: str, dtype: np.dtype[Any], *operands: Reg) -> Reg:
    """Emit `op`. `dtype` is that of the last operand."""
    return _EMITTERS_BY_KIND[dtype.kind][op](b, *operands)


def emit_typed_op(
    b: Builder, op: str, operand_dtype: np.dtype[Any], dtype: np.dtype[Any], operands: list[Reg]
) -> Reg:
    """Emit `op`, which may be a cast, from the last operand's `operand_dtype` to `dtype`."""
    if op == "cast":
        return emit_cast(b, operands[0], operand_dtype, dtype)
    return emit_op(b, op, operand_dtype, *operands)


def emit_cast(b: Builder, x: Reg, source_dtype: np.dtype[Any], dtype: np.dtype[Any]) -> Reg:
    element = get_element_type(dtype)
    if element == x.type.element:
        return x
    if dtype.kind == "b":
        return b.compare("une" if source_dtype.kind == "f" else "ne", x, 0)
    widens = source_dtype.kind == "b" or dtype.itemsize > source_dtype.itemsize
    if source_dtype.kind == "f" and dtype.kind == "f":
        return b.convert("fpext" if widens else "fptrunc", x, element)
    if (
        source_dtype.kind == "f"
    ):  # saturating, because the non-saturating conversion of a NaN is undefined
        type = Type(element, x.type.lane_count)
        name = "fptosi" if dtype.kind == "i" else "fptoui"
        return b.call(type, f"llvm.{name}.sat.{type.mangled_name}.{x.type.mangled_name}", x)
    if dtype.kind == "f":
        return b.convert("sitofp" if source_dtype.kind == "i" else "uitofp", x, element)
    return b.convert(
        ("sext" if source_dtype.kind == "i" else "zext") if widens else "trunc", x, element
    )
