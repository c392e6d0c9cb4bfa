"""The primitives: each operation and its VJP rules, written once.

A rule takes `grad`, the cotangent of the result `out`, and returns the cotangent of one operand.
Rules do not branch on data, so the same rule gives a gradient on arrays, a differentiable graph
on Values, and native code on tracers. Everything in `ops/` is composed from these primitives and
from those in `linalg_primitives.py` and `sort_primitives.py`.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import numpy_contraction, numpy_impls, numpy_reductions
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_operand, get_data
from tinygrad_ml.engine.core.primitive import Primitive, Tracked, VJPRule
from tinygrad_ml.engine.core.types import Array, Shape

REGISTRY: dict[str, Primitive] = {}


def define_primitive(
    name: str,
    forward: Callable[..., Any],
    *vjp_rules: VJPRule | None,
    symbol: str = "",
    **attributes: Any,
) -> Primitive:
    REGISTRY[name] = Primitive(name, symbol or name, forward, vjp_rules, **attributes)
    return REGISTRY[name]


def is_built_in(op: Primitive) -> bool:
    """Return False for a user's primitive, even if it has the name of a built-in one."""
    return op.is_internal or REGISTRY.get(op.name) is op


def define_elementwise(
    name: str,
    forward: Callable[..., Any],
    scalar_forward: Callable[..., float] | None,
    *vjp_rules: VJPRule | None,
    **attributes: Any,
) -> Primitive:
    return define_primitive(
        name, forward, *vjp_rules, elementwise=True, scalar_forward=scalar_forward, **attributes
    )


def chain(a: Any, b: Any) -> Any:
    """Return the chain rule's product: a * b, but zero wherever either factor is zero.

    So the infinite derivative of a branch that `where` discards cannot turn a gradient into NaN.
    `singularities.py` handles the points where that would hide a derivative.
    """
    if type(a) is float and type(b) is float:
        return a * b if a and b else 0.0
    return chain_product(a, b)


# Arithmetic

add = define_elementwise(
    "add",
    np.add,
    operator.add,
    lambda grad, out, a, b: grad,
    lambda grad, out, a, b: grad,
    symbol="+",
)
subtract = define_elementwise(
    "subtract",
    np.subtract,
    operator.sub,
    lambda grad, out, a, b: grad,
    lambda grad, out, a, b: -grad,
    symbol="-",
)
multiply = define_elementwise(
    "multiply",
    np.multiply,
    operator.mul,
    lambda grad, out, a, b: chain(grad, b),
    lambda grad, out, a, b: chain(grad, a),
    symbol="*",
)
chain_product = define_elementwise(
    "chain",
    numpy_impls.chain,
    chain,
    lambda grad, out, a, b: chain(grad, b),
    lambda grad, out, a, b: chain(grad, a),
    symbol="*",
)
divide = define_elementwise(
    "divide",
    np.divide,
    operator.truediv,
    lambda grad, out, a, b: chain(grad, 1.0 / b),
    lambda grad, out, a, b: chain(grad, -out / b),
    symbol="/",
)
power = define_elementwise(
    "power",
    lambda a, b: a**b,
    math.pow,
    lambda grad, out, a, b: chain(grad, chain(b, power(a, b - 1.0))),
    lambda grad, out, a, b: chain(grad, chain(out, log(a))),
    symbol="**",
    is_nondifferentiable=lambda out, a, b: (a == 0) & (b > 0) & (b < 1),
)
remainder = define_elementwise(
    "mod",
    np.remainder,
    operator.mod,
    lambda grad, out, a, b: grad,
    lambda grad, out, a, b: chain(grad, -floor_divide(a, b)),
    symbol="%",
    is_nondifferentiable=lambda out, a, b: out == 0,
)
negative = define_elementwise(
    "negative", np.negative, operator.neg, lambda grad, out, x: -grad, symbol="-"
)

# Smooth functions

exp = define_elementwise("exp", np.exp, math.exp, lambda grad, out, x: chain(grad, out))
expm1 = define_elementwise("expm1", np.expm1, math.expm1, lambda grad, out, x: chain(grad, exp(x)))
log = define_elementwise("log", np.log, math.log, lambda grad, out, x: chain(grad, 1.0 / x))
log1p = define_elementwise(
    "log1p", np.log1p, math.log1p, lambda grad, out, x: chain(grad, 1.0 / (1.0 + x))
)
sqrt = define_elementwise(
    "sqrt",
    np.sqrt,
    math.sqrt,
    lambda grad, out, x: chain(grad, 0.5 / out),
    is_nondifferentiable=lambda out, x: x == 0,
)
sin = define_elementwise("sin", np.sin, math.sin, lambda grad, out, x: chain(grad, cos(x)))
cos = define_elementwise("cos", np.cos, math.cos, lambda grad, out, x: chain(grad, -sin(x)))
tan = define_elementwise("tan", np.tan, math.tan, lambda grad, out, x: chain(grad, 1.0 + out * out))
arcsin = define_elementwise(
    "arcsin", np.arcsin, math.asin, lambda grad, out, x: chain(grad, 1.0 / _compute_cos_arcsin(x))
)
arccos = define_elementwise(
    "arccos", np.arccos, math.acos, lambda grad, out, x: chain(grad, -1.0 / _compute_cos_arcsin(x))
)
arctan = define_elementwise(
    "arctan", np.arctan, math.atan, lambda grad, out, x: chain(grad, 1.0 / (1.0 + x * x))
)
arctan2 = define_elementwise(
    "arctan2",
    np.arctan2,
    math.atan2,
    lambda grad, out, y, x: chain(grad, _divide_by_squared_radius(x, y)),
    lambda grad, out, y, x: chain(grad, -_divide_by_squared_radius(y, x)),
    is_nondifferentiable=lambda out, y, x: (x == 0) & (y == 0),
)
sinh = define_elementwise("sinh", np.sinh, math.sinh, lambda grad, out, x: chain(grad, cosh(x)))
cosh = define_elementwise("cosh", np.cosh, math.cosh, lambda grad, out, x: chain(grad, sinh(x)))
tanh = define_elementwise(
    "tanh", np.tanh, math.tanh, lambda grad, out, x: chain(grad, 1.0 - out * out)
)
sigmoid = define_elementwise(
    "sigmoid",
    numpy_impls.sigmoid,
    lambda x: 1.0 / (1.0 + math.exp(-x)),
    lambda grad, out, x: chain(grad, out * (1.0 - out)),
)
logaddexp = define_elementwise(
    "logaddexp",
    lambda a, b: maximum(a, b) + log1p(exp(-absolute(_subtract_or_zero(a, b)))),
    None,
    lambda grad, out, a, b: chain(grad, sigmoid(_subtract_or_zero(a, b))),
    lambda grad, out, a, b: chain(grad, sigmoid(_subtract_or_zero(b, a))),
    inlined=True,
)
normal_cdf = define_elementwise(
    "normal_cdf",
    numpy_impls.normal_cdf,
    lambda x: 0.5 * math.erfc(-x / math.sqrt(2.0)),
    lambda grad, out, x: chain(grad, exp(-0.5 * x * x) * (2.0 * math.pi) ** -0.5),
    symbol="Φ",
)


def _compute_cos_arcsin(x: Array) -> Array:
    return sqrt((1.0 - x) * (1.0 + x))  # 1 - x * x would cancel near |x| = 1


def choose_square_scale(magnitude: Array) -> Array | None:
    """Return a divisor after which sums of squares of numbers up to `magnitude` stay in range.

    It is 1 wherever no scaling is needed, and None if that is known to hold everywhere.
    """
    limit = 2.0 ** (np.finfo(magnitude.dtype).maxexp // 4)
    is_extreme = (magnitude > limit) | ((magnitude < 1.0 / limit) & (magnitude > 0))
    if not isinstance(is_extreme, Tracked) and not is_extreme.any():
        return None
    # The bounds keep the product of the gradient and the scale in range.
    return where(is_extreme, minimum(maximum(magnitude, limit**-3), limit**3), 1.0)


def _divide_by_squared_radius(a: Array, b: Array) -> Array:
    """Return a / (a² + b²) without overflow or underflow in the squares, and 0 at the origin."""
    scale = choose_square_scale(as_operand(maximum(abs(get_data(a)), abs(get_data(b)))))
    if scale is not None:
        a, b = a / scale, b / scale
    derivative = chain(a, 1.0 / (a * a + b * b))
    return derivative if scale is None else derivative / scale


def _subtract_or_zero(a: Array, b: Array) -> Array:
    """Return a - b, but 0 where both are the same infinity."""
    return where((a == b) & (abs(a) == math.inf), 0.0, a - b)


# Piecewise functions. At a nondifferentiable point the rules return the subgradient of minimum
# norm, so ties split the gradient evenly. The derivative at NaN is NaN.

step = define_elementwise(
    "step",
    numpy_impls.step,
    lambda x: 1.0 if x > 0 else 0.0 if x <= 0 else x,
    None,
    is_nondifferentiable=lambda out, x: x == 0,
)
sign = define_elementwise("sign", np.sign, None, None, is_nondifferentiable=lambda out, x: x == 0)
floor = define_elementwise(
    "floor", np.floor, None, None, is_nondifferentiable=lambda out, x: x == out
)
relu = define_elementwise(
    "relu",
    numpy_impls.relu,
    lambda x: 0.0 if x <= 0 else x,
    lambda grad, out, x: chain(grad, step(out)),
    is_nondifferentiable=lambda out, x: x == 0,
)
absolute = define_elementwise(
    "abs",
    np.abs,
    abs,
    lambda grad, out, x: chain(grad, sign(x)),
    is_nondifferentiable=lambda out, x: x == 0,
)
maximum = define_elementwise(
    "maximum",
    np.maximum,
    lambda a, b: a if a > b or math.isnan(a) else b,
    lambda grad, out, a, b: where(a == b, 0.5 * grad, chain(grad, step(a - b))),
    lambda grad, out, a, b: where(a == b, 0.5 * grad, chain(grad, step(b - a))),
    is_nondifferentiable=lambda out, a, b: a == b,
)
minimum = define_elementwise(
    "minimum",
    np.minimum,
    lambda a, b: a if a < b or math.isnan(a) else b,
    lambda grad, out, a, b: where(a == b, 0.5 * grad, chain(grad, step(b - a))),
    lambda grad, out, a, b: where(a == b, 0.5 * grad, chain(grad, step(a - b))),
    is_nondifferentiable=lambda out, a, b: a == b,
)
where = define_elementwise(
    "where",
    np.where,
    None,
    None,
    lambda grad, out, mask, a, b: where(mask, grad, 0.0),
    lambda grad, out, mask, a, b: where(mask, 0.0, grad),
)

# Reductions. `axes` is a sorted tuple of non-negative axes.


@lru_cache(maxsize=1024)
def get_keepdims_shape(shape: Shape, axes: Shape) -> Shape:
    """Return the shape of a reduction over `axes` with keepdims=True."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _max_vjp(grad: Array, out: Array, x: Array, axes: Shape, keepdims: bool) -> Array:
    keepdims_shape = get_keepdims_shape(x.shape, axes)
    largest = reshape(out, keepdims_shape)
    is_maximum = cast(~(x < largest), x.dtype)  # every element, if the result is NaN
    derivative = where(largest != largest, math.nan, 1.0 / reduce_sum(is_maximum, axes, True))
    return chain(chain(reshape(grad, keepdims_shape), derivative), is_maximum)


def _log_softmax(x: Array, axes: Shape) -> Array:
    shifted = x - reduce_max(x, axes, True)  # so that exp cannot overflow
    return shifted - log(reduce_sum(exp(shifted), axes, True))


reduce_sum = define_primitive(
    "sum",
    numpy_reductions.reduce_sum,
    lambda grad, out, x, axes, _: broadcast(
        reshape(grad, get_keepdims_shape(x.shape, axes)), x.shape
    ),
)
reduce_max = define_primitive(
    "max",
    partial(numpy_reductions.reduce, np.maximum),
    _max_vjp,
    is_nondifferentiable=lambda out, x, axes, _: (
        np.sum(x == np.max(x, axes, keepdims=True), axes) > 1
    ),
)
log_softmax = define_primitive(
    "log_softmax",
    _log_softmax,
    lambda grad, out, x, axes: grad - chain(reduce_sum(grad, axes, True), exp(out)),
    inlined=True,
)
cumsum = define_primitive(
    "cumsum",
    np.cumsum,
    lambda grad, out, x, axis: _reverse(accumulate(_reverse(grad, axis), axis), axis),
)


def accumulate(x: Array, axis: int) -> Array:
    """Return the cumulative sum along `axis`. A long float32 one is computed in float64."""
    if x.dtype != FLOAT32 or x.shape[axis] <= numpy_reductions.MAX_FLOAT32_TERM_COUNT:
        return cumsum(x, axis)
    return cast(cumsum(cast(x, FLOAT64), axis), FLOAT32)


# Products


def _stack_rows(x: Array, right: Array) -> Array:
    """Join a stack of matrices into one, if they all share the matrix `right`."""
    if right.ndim == 2 < x.ndim:
        return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return x


matmul = define_primitive(
    "matmul",  # of operands with two axes or more
    numpy_contraction.matmul,
    lambda grad, out, a, b: matmul(grad, b.mT),
    lambda grad, out, a, b: matmul(_stack_rows(a, b).mT, _stack_rows(grad, b)),
    symbol="@",
)
contract = define_primitive(
    "contract",  # einsum(f"{i},{j}->{k}", a, b), where each letter is in at least two of i, j, k
    numpy_contraction.contract,
    lambda grad, out, a, b, i, j, k: contract(grad, b, k, j, i),
    lambda grad, out, a, b, i, j, k: contract(grad, a, k, i, j),
)

# Data movement. These are linear, so each VJP rule is the transposed movement.

reshape = define_primitive(
    "reshape",
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda grad, out, x, shape: reshape(grad, x.shape),
)
transpose = define_primitive(
    "transpose",
    lambda x, order: x.transpose(order),
    lambda grad, out, x, order: transpose(grad, tuple(map(order.index, range(len(order))))),
)
# The backward loop undoes broadcasting and restores the dtype, so these two rules are the identity.
broadcast = define_primitive("broadcast", numpy_impls.broadcast, lambda grad, out, x, shape: grad)
cast = define_primitive(
    "cast", lambda x, dtype: np.asarray(x).astype(dtype), lambda grad, out, x, dtype: grad
)
slice_ = define_primitive(
    "slice",  # one slice for each axis
    operator.getitem,
    lambda grad, out, x, slices: unslice(grad, slices, x.shape),
)
unslice = define_primitive(
    "unslice",  # zeros of `shape`, with x at `slices`
    numpy_impls.unslice,
    lambda grad, out, x, slices, shape: slice_(grad, slices),
)
join = define_primitive(
    "join",
    lambda a, b, axis: np.concatenate((a, b), axis),
    lambda grad, out, a, b, axis: slice_along(grad, axis, slice(a.shape[axis])),
    lambda grad, out, a, b, axis: slice_along(grad, axis, slice(a.shape[axis], None)),
)
gather = define_primitive(
    "gather",  # x[rows], for integers that `check` has found to be in 0..len(x)-1
    lambda x, rows: x.take(rows, axis=0),
    lambda grad, out, x, rows: sum_into_rows(grad, rows, x.shape[0]),
    None,
)
scatter = define_primitive(
    "scatter",  # `length` rows of zeros, with x added at `rows`
    numpy_impls.scatter,
    lambda grad, out, x, rows, length: gather(grad, rows),
    None,
)
windows = define_primitive(
    "windows",  # slides over the last axes: (..., h, w) becomes (..., out_h, out_w, *size)
    numpy_impls.windows,
    lambda grad, out, x, size, stride: unwindows(grad, size, stride, x.shape),
)
unwindows = define_primitive(
    "unwindows",  # zeros of `shape`, with each window of x added at its offset
    numpy_impls.unwindows,
    lambda grad, out, x, size, stride, shape: windows(grad, size, stride),
)


def sum_into_rows(x: Array, rows: Array, length: int) -> Array:
    """Apply `scatter`, in float64 if the average row of a float32 result has very many terms."""
    if x.dtype != FLOAT32 or rows.size <= numpy_reductions.MAX_FLOAT32_TERM_COUNT * length:
        return scatter(x, rows, length)
    return cast(scatter(cast(x, FLOAT64), rows, length), FLOAT32)


def slice_along(x: Array, axis: int, axis_slice: slice) -> Array:
    return slice_(x, tuple([axis_slice if i == axis else slice(None) for i in range(x.ndim)]))


def _reverse(x: Array, axis: int) -> Array:
    return slice_along(x, axis, slice(None, None, -1))


# Run-time checks and the initial cotangent

check = define_primitive(
    # x if `is_valid` (of x's shape) is all true; else raises error_type(message.format(element))
    "check",
    numpy_impls.check,
    lambda grad, out, x, is_valid, error_type, message: grad,
    None,
)
ones_like = define_primitive(
    "ones_like",  # the initial cotangent, which connects a gradient's graph to its function's
    lambda x: broadcast(x.dtype.type(1), x.shape),
    None,
    symbol="1",
    inlined=True,
)

# Comparisons and integer arithmetic carry no gradient. They are here so that they can be traced.

less = define_elementwise("less", np.less, None, None, None, symbol="<")
less_equal = define_elementwise("less_equal", np.less_equal, None, None, None, symbol="<=")
equal = define_elementwise("equal", np.equal, None, None, None, symbol="==")
not_equal = define_elementwise("not_equal", np.not_equal, None, None, None, symbol="!=")
bitwise_and = define_elementwise("bitwise_and", np.bitwise_and, None, None, None, symbol="&")
bitwise_or = define_elementwise("bitwise_or", np.bitwise_or, None, None, None, symbol="|")
bitwise_xor = define_elementwise("bitwise_xor", np.bitwise_xor, None, None, None, symbol="^")
invert = define_elementwise("invert", np.invert, None, None, symbol="~")
right_shift = define_elementwise("right_shift", np.right_shift, None, None, None, symbol=">>")
floor_divide = define_elementwise("floor_divide", np.floor_divide, None, None, None, symbol="//")
