"""Primitives that make a derivative NaN where it does not exist, in reverse and forward mode."""

import math

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Primitive

fill_nan: Primitive = p.define_elementwise(
    "fill_nan",  # unlike with `where`, the derivative is NaN too, so `jvp` keeps the NaN
    lambda mask, x: p.where(mask, math.nan, x),
    None,
    None,
    lambda grad, out, mask, x: fill_nan(mask, grad),
    inlined=True,
)
mark_undefined = p.define_elementwise(
    # x, without a derivative where `mask` is true. A masked element that is not used does no harm:
    # `singularities.py` tells it from one that is used with a cotangent of zero.
    "mark_undefined",
    lambda mask, x: p.where(mask, x, x),
    None,
    None,
    lambda grad, out, mask, x: fill_nan(mask & (grad != 0), grad),
    inlined=True,
)
