"""Algebraic simplification of traced VJP rules.

Every expression is normalized to constant × factors / divisors. That suffices to fold constants,
merge signs and extract a common factor, as in `g·(softmax(z) − onehot)/32`.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import notation
from tinygrad_ml.viz.formatting import format_number
from tinygrad_ml.viz.notation import ATOM, POWER, PRODUCT, Term

# Linear in their first operand, so a scalar factor commutes with them.
_LINEAR_OPS = (p.reshape, p.transpose, p.reduce_sum, p.slice_, p.gather, p.scatter)


@dataclass(eq=False)  # distinct factors can have equal text
class Factor:
    term: Term
    shape: tuple[int, ...]


@dataclass
class Product:
    constant: Any  # an array, with the shape of the whole product
    factors: tuple[Factor, ...] = ()
    divisors: tuple[Factor, ...] = ()

    @property
    def is_constant(self) -> bool:
        return not (self.factors or self.divisors)

    @property
    def implied_shape(self) -> tuple[int, ...]:
        """The shape implied by the formula, in which a uniform constant is a scalar."""
        shapes = [part.shape for part in self.factors + self.divisors]
        if not notation.is_uniform(self.constant):
            shapes.append(self.constant.shape)
        return np.broadcast_shapes(*shapes)

    def equals(self, x: float) -> bool:
        return (self.is_constant or x == 0) and bool((self.constant == x).all())

    def to_term(self) -> Term:
        """Return the formula for use as an operand that broadcasts."""
        if self.is_constant or self.equals(0):
            return notation.format_constant(self.constant)
        scale, factors = _split_coefficient(self)
        numerator, denominator = _to_fraction(abs(scale))
        numerator_factors = [Factor(notation.format_constant(numerator), ())] * (
            numerator != 1 or not factors
        ) + factors
        denominator_factors = [*self.divisors] + [
            Factor(notation.format_constant(denominator), ())
        ] * (denominator != 1)
        if len(numerator_factors) == 1 and not denominator_factors and not scale < 0:
            return numerator_factors[0].term
        parts = _merge_powers(numerator_factors)
        text = "·".join(part.format_right_operand(PRODUCT) for part in parts)
        text += "".join(
            f"/{part.format_right_operand(POWER)}" for part in _merge_powers(denominator_factors)
        )
        if scale < 0:
            return notation.truncate_term(Term(f"-{text}", PRODUCT))
        return (
            notation.truncate_term(Term(text, PRODUCT))
            if len(parts) > 1 or denominator_factors
            else parts[0]
        )

    def to_shaped_term(self) -> Term:
        """Return the formula with an explicit broadcast, for use where its shape matters."""
        if math.prod(self.implied_shape) == self.constant.size or self.equals(0):
            return self.to_term()
        return notation.format_call("broadcast", self.to_term())


def make_symbol(term: Term, data: Any) -> Product:
    """Return the symbolic form of one operand of a rule."""
    if term.is_constant and term.text != "array":  # folding into it would hide signs
        return Product(np.asarray(data))
    return _broadcast_product(Product(np.ones(()), (Factor(term, np.shape(data)),)), np.shape(data))


def make_constant(data: Any) -> Product:
    return make_symbol(notation.format_constant(data), data)


def apply_operation(value: Value, args: list[Product]) -> Product:
    """Return the simplified expression for `value`'s operation applied to `args`."""
    if all(arg.is_constant for arg in args):
        return make_constant(value._data)
    return _broadcast_product(
        _simplify(value, args) or _format_unsimplified(value, args), value.shape
    )


def _simplify(value: Value, args: list[Product]) -> Product | None:
    a, b, op, saved = args[0], args[-1], value._op, value._saved
    match op:
        case p.multiply | p.chain_product:
            constant = p.chain(a.constant * 1.0, b.constant * 1.0)
            return Product(constant, a.factors + b.factors, a.divisors + b.divisors)
        case p.divide:
            return Product(a.constant / b.constant, a.factors + b.divisors, a.divisors + b.factors)
        case p.negative:
            return _negate(a)
        case p.add | p.subtract:
            return _add_products(a, b if op is p.add else _negate(b))
        case p.power if b.equals(0) or b.equals(1):
            return a if b.equals(1) else Product(np.ones(()))
        case p.where if a.equals(0) or a.equals(1):  # every element took the same branch
            return args[1] if a.equals(1) else b
        case p.where if b.equals(0):
            return replace(args[1], constant=np.where(saved[0], args[1].constant, 0.0))
        case p.broadcast | p.cast | p.check:
            return a
    if op in _LINEAR_OPS and not any(part.shape for part in a.factors + a.divisors):
        return replace(a, constant=op(a.constant, *saved[1:]))
    return None


def _format_unsimplified(value: Value, args: list[Product]) -> Product:
    op = value._op
    assert op is not None
    terms = [arg.to_term() if op.elementwise else arg.to_shaped_term() for arg in args]
    shape = np.broadcast_shapes(*(a.implied_shape for a in args)) if op.elementwise else value.shape
    if op is p.exp and terms[0].precedence == ATOM and terms[0].text.startswith("log_softmax("):
        term = Term(terms[0].text.removeprefix("log_"))
    elif notation.is_implicit(op, value._saved):
        term = terms[0]
    else:
        term = notation.format_operation(op, terms, value._saved)
    return Product(np.ones(()), (Factor(term, shape),))


def _add_products(a: Product, b: Product) -> Product:
    if a.equals(0) or b.equals(0):
        return b if a.equals(0) else a
    if Counter(a.factors) == Counter(b.factors) and Counter(a.divisors) == Counter(b.divisors):
        return replace(a, constant=a.constant + b.constant)

    if _split_coefficient(a)[0] < 0 < _split_coefficient(b)[0]:
        a, b = b, a
    (first, factors_a), (second, factors_b) = _split_coefficient(a), _split_coefficient(b)
    scale = first if math.isclose(abs(first), abs(second), rel_tol=1e-6) else 1.0
    scale = scale if math.isfinite(scale) else 1.0
    common = Counter(factors_a) & Counter(factors_b)
    left, right = (
        Product(np.asarray(size), tuple((Counter(numerator) - common).elements()), part.divisors)
        for size, numerator, part in (
            (first / scale, factors_a, a),
            (abs(second / scale), factors_b, b),
        )
    )
    op = p.subtract if second / scale < 0 else p.add
    term = notation.format_operation(op, [left.to_term(), right.to_term()], ())
    sum_factor = Factor(term, np.broadcast_shapes(left.implied_shape, right.implied_shape))
    return Product(np.asarray(scale), (*common.elements(), sum_factor))


def _negate(a: Product) -> Product:
    return replace(a, constant=-1.0 * a.constant)


def _broadcast_product(a: Product, shape: tuple[int, ...]) -> Product:
    return replace(a, constant=np.broadcast_to(a.constant, shape))


def _split_coefficient(a: Product) -> tuple[float, list[Factor]]:
    """Return the scalar coefficient and the factors, including a non-uniform constant."""
    if notation.is_uniform(a.constant):
        return float(a.constant.flat[0]), list(a.factors)
    nonzero = a.constant[a.constant != 0]
    scale = float(nonzero[0]) if notation.is_uniform(nonzero) else 1.0
    return scale, [
        *a.factors,
        Factor(notation.format_constant(a.constant / scale), a.constant.shape),
    ]


def _to_fraction(x: float) -> tuple[float, float]:
    """Return `x` as (numerator, denominator): 1/32 or 2/15 for a mean, otherwise `x`/1."""
    if 1e-9 < x < 1 and not math.isclose(x, float(format_number(x, 2)), rel_tol=1e-6):
        for numerator in (1, 2):
            if abs(numerator / x - round(numerator / x)) < min(1e-6 / x, 0.01):
                return numerator, round(numerator / x)
    return (1.0 if math.isclose(x, 1, rel_tol=2e-7) else x), 1


def _merge_powers(factors: list[Factor]) -> list[Term]:
    return [
        notation.format_operation(p.power, [factor.term, Term(str(multiplicity))], ())
        if multiplicity > 1
        else factor.term
        for factor, multiplicity in Counter(factors).items()
    ]
