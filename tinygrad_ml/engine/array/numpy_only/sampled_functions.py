"""Integration, interpolation and other functions of a sampled signal."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_common_float_arrays,
    as_float_array,
    get_detached_array,
    resolve_axis,
)


def _integrate_trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    y = ops.moveaxis(y, axis, -1)
    if x is not None:
        x = as_array(x)
        dx = ops.diff(x if x.ndim == 1 else ops.moveaxis(x, axis, -1))
    return ops.sum(ops.multiply(dx, y[..., 1:] + y[..., :-1]) / 2.0, -1)


def _interpolate_linearly(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: float | None = None,
) -> Array:
    x, xp, fp = as_common_float_arrays(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp needs xp and fp as non-empty vectors of one length, but got shapes {xp.shape} "
            f"and {fp.shape}"
        )
    if period is not None:
        if period == 0:
            raise ValueError("period must not be 0")
        x, xp, period = x % abs(period), xp % abs(period), abs(period)
        order = ops.pad(ops.argsort(xp), 1, "wrap")
        shifts = np.pad(np.zeros(len(xp), xp.dtype), 1, constant_values=(-period, period))
        xp, fp = ops.take(xp, order) + shifts, ops.take(fp, order)
    counts = np.searchsorted(get_detached_array(xp), get_detached_array(x), "right")
    above = ops.minimum(ops.maximum(counts, 1), len(xp) - 1)
    below = ops.maximum(above - 1, 0)
    x0, x1, f0, f1 = (ops.take(array, index) for array in (xp, fp) for index in (below, above))
    has_width = x1 > x0
    weight = p.where(has_width, (x - x0) / p.where(has_width, x1 - x0, 1.0), 1.0)
    result = p.chain(f0, 1.0 - weight) + p.chain(f1, weight)
    result = ops.where(x < xp[0], fp[0] if left is None else left, result)
    return ops.where(x > xp[-1], fp[-1] if right is None else right, result)


def _make_logspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, base: float = 10.0
) -> Array:
    return ops.power(base, ops.linspace(start, stop, num, endpoint))


def _make_geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True
) -> Array:
    start, stop = as_common_float_arrays(start, stop)
    message = "a geometric sequence cannot include {}"
    for end in map(get_detached_array, (start, stop)):
        p.check(end, end != 0, ValueError, message)
    return start * ops.exp(ops.linspace(0.0, ops.log(stop / start), num, endpoint))


def _correlate_vectors(a: ArrayLike, v: ArrayLike, mode: Any = "valid") -> Array:
    a, v = as_array(a), as_array(v)
    if len(a) < len(v):  # NumPy swaps them, which moves the centre of mode="same"
        return ops.flip(ops.convolve(v, ops.flip(a), mode))
    return ops.convolve(a, ops.flip(v), mode)


def _unwrap_phase(
    phases: ArrayLike, discont: float | None = None, axis: int = -1, *, period: Any = math.tau
) -> Array:
    x, axis = resolve_axis(phases, axis)
    is_integer = x.dtype.kind != "f" and np.result_type(period).kind != "f"
    steps = ops.diff(get_detached_array(x), axis=axis) / period
    is_jump = abs(steps) >= (0.5 if discont is None else discont / period)
    # A step of exactly half a period keeps its sign.
    turns = ops.sign(steps) * ops.ceil(abs(steps) - 0.5)
    turns = ops.cumsum(p.where(is_jump | ops.isnan(steps), turns, 0.0), axis)
    widths = [(int(each == axis and x.size > 0), 0) for each in range(x.ndim)]
    result = x - period * ops.pad(turns, widths) if x.size else as_float_array(x)
    return ops.astype(result, x.dtype) if is_integer else result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "trapezoid": _integrate_trapezoid,
    "interp": _interpolate_linearly,
    "logspace": _make_logspace,
    "geomspace": _make_geomspace,
    "correlate": _correlate_vectors,
    "unwrap": _unwrap_phase,
}
