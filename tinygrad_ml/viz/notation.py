"""The textual notation of each operation in a formula."""

import re
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.viz.formatting import MAX_LISTED_ELEMENTS, format_number

MAX_FORMULA_LENGTH = 56
SUM, MATMUL, PRODUCT, POWER, ATOM = range(5)  # operator precedence


class Term(NamedTuple):
    text: str
    precedence: int = ATOM
    is_constant: bool = False

    def format_operand(self, precedence: int) -> str:
        """Return the text, parenthesized if it binds less tightly than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    def format_right_operand(self, precedence: int) -> str:
        """Like `format_operand`, but also parenthesize a leading minus sign."""
        return f"({self.text})" if self.text.startswith("-") else self.format_operand(precedence)


ONE = Term("1", is_constant=True)


def make_symbol(name: str) -> Term:
    """Return the term for `name`, which is parenthesized if it is not identifier-like."""
    return Term(name, ATOM if re.fullmatch(r"[\w.#'′…]+(\[[\d,]+\][\w.#…]*)*", name) else SUM)


def is_uniform(array: Any) -> bool:
    return array.size == 1 or bool(array.size and (array == array.flat[0]).all())


def format_constant(data: Any) -> Term:
    """Format a constant as a scalar, a short index list, or a placeholder name."""
    array = np.asarray(data)
    if not array.size:
        text = "[]"
    elif array.dtype.kind in "iu" and array.size > 1:
        text = str(array.tolist()) if array.size <= MAX_LISTED_ELEMENTS else "indices"
    elif is_uniform(array):
        text = _format_scalar(float(array.flat[0]))
    else:
        text = "mask" if ((array == 0) | (array == 1)).all() else "array"
    return Term(text, PRODUCT if text.startswith("-") else ATOM, is_constant=True)


def format_call(name: str, *args: Term) -> Term:
    return truncate_term(Term(f"{name}({', '.join(arg.text for arg in args)})"))


def format_operation(op: Primitive, args: list[Term], saved: tuple[Any, ...]) -> Term:
    """Format `op` applied to `args`. `saved` holds its operand data and static parameters."""
    a, b = args[0], args[-1]
    match op:
        case p.add:
            term = Term(f"{a.text} + {b.format_right_operand(SUM)}", SUM)
        case p.subtract:
            term = Term(f"{a.text} − {b.format_right_operand(MATMUL)}", SUM)
        case p.multiply | p.chain_product:
            term = Term(f"{a.format_operand(PRODUCT)}·{b.format_right_operand(PRODUCT)}", PRODUCT)
        case p.divide:
            term = Term(f"{a.format_operand(PRODUCT)}/{b.format_right_operand(POWER)}", PRODUCT)
        case p.matmul:
            term = Term(f"{a.format_operand(POWER)} @ {b.format_operand(POWER)}", MATMUL)
        case p.contract:
            term = _format_contraction(a, b, *saved[2:])
        case p.negative:
            term = Term(f"-{a.format_right_operand(PRODUCT)}", PRODUCT)
        case p.power:
            exponent = {"2": "²", "3": "³"}.get(b.text, f"^{b.format_operand(ATOM)}")
            term = Term(a.format_operand(ATOM) + exponent, POWER)
        case p.transpose if _swaps_last_axes(saved[1]):
            term = _format_transpose(a)
        case p.gather:
            term = Term(f"{a.format_operand(ATOM)}[{b.text}]")
        case p.slice_:
            index = ", ".join(map(_format_slice, saved[1], saved[0].shape, strict=True))
            term = Term(f"{a.format_operand(ATOM)}[{index}]")
        case p.unslice:
            index = ", ".join(map(_format_slice, saved[1], saved[2], strict=True))
            term = Term(f"zeros with {a.format_operand(ATOM)} at [{index}]", SUM)
        case p.reduce_sum | p.reduce_max if 0 < len(saved[1]) < saved[0].ndim:
            axes = saved[1]
            term = format_call(op.name, a, Term(f"axis={axes[0] if len(axes) == 1 else axes}"))
        case _:
            term = format_call(op.symbol if op.symbol.isidentifier() else op.name, *args)
    return truncate_term(term)


def is_implicit(op: Primitive, saved: tuple[Any, ...]) -> bool:
    """Return whether formulas omit `op`: it changes only a dtype or axes of length 1."""
    if op is p.reshape:
        return np.squeeze(saved[0]).shape == tuple(n for n in saved[1] if n != 1)
    return op in (p.cast, p.check)


def _format_scalar(x: float) -> str:
    rounds_to_integer = float(format_number(x)).is_integer()
    return format_number(x, 7 if rounds_to_integer else 4)  # 1.0001·x must not read as x


def _swaps_last_axes(order: tuple[int, ...]) -> bool:
    ndim = len(order)
    return tuple(order) == (*range(ndim - 2), ndim - 1, ndim - 2)


def _format_transpose(a: Term) -> Term:
    if a.precedence == POWER and a.text.endswith("ᵀ"):
        return Term(a.text[:-1])
    return Term(f"{a.format_operand(ATOM)}ᵀ", POWER)


def _format_contraction(a: Term, b: Term, i: str, j: str, k: str) -> Term:
    """Format einsum(f"{i},{j}->{k}", a, b), as a matrix product where possible."""
    summed = "".join(axis for axis in i if axis not in k)
    if not (i and j):
        return format_operation(p.multiply, [a, b], ())
    for left, right, rows, columns in ((a, b, i, j), (b, a, j, i)):
        kept = rows.replace(summed, "") + columns.replace(summed, "")
        if kept != k or len(columns) > 2:
            continue
        if len(rows) == len(columns) == 1 and not summed:
            return format_call("outer", left, right)
        if len(summed) == 1 and (len(rows) == 2 or rows[-1] == summed):
            left = left if rows[-1] == summed else _format_transpose(left)
            right = right if columns[0] == summed else _format_transpose(right)
            return format_operation(p.matmul, [left, right], ())
    return format_call("einsum", Term(f"{i},{j}→{k}"), a, b)


def _format_slice(index_slice: slice, length: int) -> str:
    indices = range(length)[index_slice]
    if len(indices) == 1 and index_slice != slice(None):
        return str(indices[0])
    if indices == range(length):
        return ":"
    stop = "" if indices.stop < 0 else indices.stop
    return f"{indices.start}:{stop}" + ("" if indices.step == 1 else f":{indices.step}")


def truncate_term(term: Term) -> Term:
    """Bound exponential growth of shared terms. A truncated term stays too long to display."""
    return Term(term.text[: 2 * MAX_FORMULA_LENGTH], term.precedence)
