"""NumPy's less common elementwise functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    as_mask,
    as_scalar_or_array,
    get_detached_array,
    is_traced,
)
from tinygrad_ml.engine.ops.updates import IndexUpdate


def _get_signs(x: Array) -> Array:
    """Return -1 where the sign bit is set, and 1 elsewhere."""
    data = get_detached_array(x)
    with np.errstate(divide="ignore", over="ignore"):
        return p.cast(p.where((data < 0) | (1.0 / data < 0), -1.0, 1.0), x.dtype)


def _compute_cube_root(x: ArrayLike) -> Array:
    signs = _get_signs(x := as_float_array(x))
    result = signs * (signs * x) ** (1.0 / 3.0)
    # 1 / 3 is inexact, so correct the result, but not its derivative, by a step of Newton's method.
    root = get_detached_array(result)
    is_regular = ops.isfinite(root) & (root != 0)
    root, cube = (p.where(is_regular, each, 1.0) for each in (root, get_detached_array(x)))
    return result + (cube / root / root - root) / 3.0


def _split_fraction(x: ArrayLike) -> tuple[Array, Array]:
    finite = p.where(ops.isinf(x), 0.0, x := as_float_array(x))
    return finite - _truncate(finite), _truncate(x)


def _copy_sign(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = as_common_float_arrays(a, b)
    return abs(a) * _get_signs(b) + p.chain(p.sign(b), 0.0)  # a Value if only `b` is one


def _truncate(x: ArrayLike) -> Array:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x))


def _compute_truncated_remainder(a: ArrayLike, b: ArrayLike) -> Array:
    signs = ops.where(ops.less(a, 0), np.int8(-1), np.int8(1))
    magnitude = abs(a) if isinstance(a, int | float) else ops.multiply(a, signs)  # slope 1 at 0
    return ops.mod(magnitude, abs(as_scalar_or_array(b))) * signs


def _compute_heaviside(x: ArrayLike, at_zero: ArrayLike) -> Array:
    x, at_zero = as_common_float_arrays(x, at_zero)
    return p.where(x == 0, at_zero, p.step(x))


def _compute_logaddexp2(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = as_common_float_arrays(a, b)
    return ops.logaddexp(a * math.log(2.0), b * math.log(2.0)) / math.log(2.0)


def _compute_ldexp(x: ArrayLike, exponents: ArrayLike) -> Array:
    x, exponents = as_float_array(x), as_array(exponents)
    if exponents.dtype.kind not in "biu":
        raise TypeError(f"ldexp needs integer exponents, not {exponents.dtype}: write x * 2.0**y")
    # 2**exponent can be out of range where the result is not, so apply it in three factors.
    limit = 3 * (np.finfo(x.dtype).maxexp - 1)
    total = ops.clip(p.cast(exponents, x.dtype), -limit, limit)
    third = _truncate(total / 3.0)
    factor = p.power(2.0, third)
    return x * p.power(2.0, total - 3.0 * third) * factor * factor * factor


def _evaluate_piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any
) -> Array:
    x = as_array(x)
    is_list = isinstance(condlist, list | tuple) and (not x.ndim or np.ndim(condlist[0]) > 0)
    is_stack = not is_list and as_array(condlist).ndim > x.ndim
    masks = [as_mask(condition) for condition in (condlist if is_list or is_stack else [condlist])]
    if len(funclist) == len(masks) + 1:
        masks.append(~ops.any(ops.stack(masks), 0))
    if len(funclist) != len(masks):
        raise ValueError(
            f"piecewise needs {len(masks)} or {len(masks) + 1} functions, but got {len(funclist)}"
        )
    result = ops.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result = p.where(mask, ops.astype(piece, x.dtype), result)
        elif is_traced(mask):
            values = _call_elementwise(piece, ops.ravel(x), *args, **kwargs)
            values = ops.reshape(ops.broadcast_to(values, (x.size,)), x.shape)
            result = p.where(mask, ops.astype(values, x.dtype), result)
        elif np.any(mask := np.asarray(mask)):
            values = ops.astype(piece(x[mask], *args, **kwargs), x.dtype)
            result = IndexUpdate(result, mask).set(values)
    return result


def _call_elementwise(function: Callable[..., Any], x: Array, /, *args: Any, **kwargs: Any) -> Any:
    """Trace `function` on all of `x`. Only an elementwise one may receive the excluded elements."""
    trace: Any = mode.trace
    x = x if isinstance(x, Tracked) else trace.to_tracer(x)
    x, first_index = ops.copy(x), len(trace.nodes)
    dependents = {get_detached_array(x).node}
    result = function(x, *args, **kwargs)
    for node in trace.nodes[first_index:]:
        if dependents.isdisjoint(node.args) or node.op == "check":
            continue
        op = node.static_params[0] if node.op == "callback" else p.REGISTRY.get(node.op)
        if node.op != "cast" and not (op and op.elementwise and node.shape == x.shape):
            raise TypeError(
                f"with a traced condition, the functions of piecewise must be elementwise, but one "
                f"applies '{node.op}' to its argument. Write tg.where(condition, a, b)."
            )
        dependents.add(node)
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cbrt": _compute_cube_root,
    "copysign": _copy_sign,
    "trunc": _truncate,
    "modf": _split_fraction,
    "fmod": _compute_truncated_remainder,
    "divmod": lambda a, b: (ops.floor_divide(a, b), ops.mod(a, b)),
    "heaviside": _compute_heaviside,
    "logaddexp2": _compute_logaddexp2,
    "radians": lambda x: x * (math.pi / 180.0),
    "degrees": lambda x: x * (180.0 / math.pi),
    "imag": ops.zeros_like,
    "fix": _truncate,
    "ldexp": _compute_ldexp,
    "piecewise": _evaluate_piecewise,
    "real_if_close": lambda a, tol=100: ops.copy(a),
}
