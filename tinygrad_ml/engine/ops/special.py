"""The special functions of `scipy.special`."""

import math
import operator

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core import special_primitives as special
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    get_detached_array,
)
from tinygrad_ml.engine.ops.elementwise import make_unary
from tinygrad_ml.engine.ops.signatures import binary_operation, unary_operation
from tinygrad_ml.engine.tape.metadata import composed

__all__ = [
    "betaln", "digamma", "erf", "erfc", "erfcx", "erfinv", "expit", "gamma", "gammaln", "i0", "i1",
    "log_ndtr", "logit", "multigammaln", "ndtr", "ndtri", "polygamma", "xlogy",
]  # fmt: skip

erf = make_unary(special.erf, "Return the error function.", 1, 0.843)
erfc = make_unary(special.erfc, "Return 1 - erf(x), accurate for large x.", 1, 0.157)
erfcx = make_unary(special.erfcx, "Return exp(x²) * erfc(x), without underflow.", 1, 0.428)
erfinv = make_unary(special.erfinv, "Return the inverse of erf.", 0.5, 0.477)
ndtr = make_unary(p.normal_cdf, "Return the standard normal CDF.", 1, 0.841, name="ndtr")
ndtri = make_unary(special.ndtri, "Return the standard normal quantile.", 0.975, 1.96)
log_ndtr = make_unary(special.log_ndtr, "Return log(ndtr(x)), without underflow.", -40, -804.608)
gamma = make_unary(special.gamma, "Return the gamma function.", 5, 24.0)
gammaln = make_unary(special.gammaln, "Return log(abs(gamma(x))), without overflow.", 5, 3.178)
digamma = make_unary(special.digamma, "Return the derivative of gammaln.", 1, -0.577)
i0 = make_unary(special.i0, "Return the modified Bessel function of order 0.", 1, 1.266)
i1 = make_unary(special.i1, "Return the modified Bessel function of order 1.", 1, 0.565)
expit = make_unary(p.sigmoid, "Return 1 / (1 + exp(-x)), as sigmoid does.", 0, 0.5, name="expit")


@unary_operation
@composed
def logit(x: ArrayLike) -> Array:
    """Return log(x / (1 - x)), the inverse of `expit`.

    Args:
        x: Probabilities, of any shape.

    Returns:
        The elementwise result, of the shape of `x`.
    """
    x = as_float_array(x)
    is_central = abs(x - 0.5) < 0.25  # where log(x) and log(1 - x) would cancel
    offset = p.where(is_central, 2.0 * x - 1.0, 0.0)
    return p.where(is_central, p.log1p(offset) - p.log1p(-offset), p.log(x) - p.log1p(-x))


@binary_operation
def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the logarithm of the absolute value of the beta function.

    Args:
        a: The first operand.
        b: The second operand, broadcastable with `a`.

    Returns:
        The elementwise result, of the broadcast shape.
    """
    return special.betaln(*as_common_float_arrays(a, b))


@binary_operation
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """Return x * log(y), but 0 where x is 0.

    Args:
        x: The factor.
        y: The argument of the logarithm, broadcastable with `x`.

    Returns:
        The elementwise result, of the broadcast shape.
    """
    return special.xlogy(*as_common_float_arrays(x, y))


@binary_operation
def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """Return a derivative of `digamma`.

    Args:
        n: The order of the derivative: integers that are not negative.
        x: The operand, broadcastable with `n`.

    Returns:
        The elementwise result, of the broadcast shape.

    Raises:
        TypeError: If `n` does not have an integer dtype.
    """
    orders, x = as_array(n), as_float_array(x)
    if orders.dtype.kind not in "iu":
        raise TypeError(f"polygamma needs integers for n, but got dtype {orders.dtype}")
    return special.polygamma(p.cast(orders, x.dtype), x)


@unary_operation
@composed
def multigammaln(a: ArrayLike, d: int) -> Array:
    """Return the logarithm of the multivariate gamma function.

    Args:
        a: The operand, of any shape.
        d: The dimension.

    Returns:
        The elementwise result, of the shape of `a`.

    Raises:
        ValueError: If an element of `a` does not exceed (d - 1) / 2.
    """
    a, offsets = as_float_array(a), np.arange(operator.index(d)) / 2
    message = f"multigammaln needs a > (d - 1) / 2 = {(d - 1) / 2}, but got {{}}"
    p.check(get_detached_array(a), ~(a <= (d - 1) / 2), ValueError, message)
    terms = special.gammaln(a[..., None] - offsets.astype(a.dtype))
    return p.reduce_sum(terms, (a.ndim,), False) + d * (d - 1) / 4 * math.log(math.pi)
