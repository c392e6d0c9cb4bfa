"""The sorting and searching primitives. A compiled program runs them as callbacks."""

import math
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array


def _compute_ranks(x: Any, axis: int) -> Any:
    """Return each element's index in the sorted `x`. Equal elements share their lowest index."""
    x = np.moveaxis(x, axis, -1)
    order = x.argsort(-1, "stable")
    ordered = np.take_along_axis(x, order, -1)
    is_run_start = ordered != np.roll(ordered, 1, -1)
    run_starts = np.maximum.accumulate(np.where(is_run_start, np.arange(x.shape[-1]), 0), -1)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, run_starts, -1)
    return np.moveaxis(ranks, -1, axis)


def _sort_vjp(grad: Array, out: Array, x: Array, axis: int) -> Array:
    """Apply the inverse permutation to `grad`, averaged over each run of equal elements."""
    size, stride = math.prod(x.shape), math.prod(x.shape[axis:][1:])
    offsets = p.slice_along(np.arange(size).reshape(x.shape), axis % x.ndim, slice(1))
    # The id of a run is the flat index of its first element.
    output_run_ids, input_run_ids = (
        rank(as_operand(get_data(array)), axis) * stride + offsets for array in (out, x)
    )
    run_lengths = p.scatter(p.broadcast(x.dtype.type(1), x.shape), output_run_ids, size)
    run_sums = p.scatter(grad, output_run_ids, size)
    return p.gather(run_sums, input_run_ids) / p.gather(run_lengths, input_run_ids)


def _has_ties(out: Any, x: Any, axis: int) -> Any:
    return (out == np.roll(out, 1, axis)) & (out.shape[axis] > 1)


sort = p.define_primitive("sort", np.sort, _sort_vjp, is_nondifferentiable=_has_ties)
argsort = p.define_primitive("argsort", lambda x, axis: x.argsort(axis, "stable"), None)
rank = p.define_primitive("rank", _compute_ranks, None)
searchsorted = p.define_primitive("searchsorted", np.searchsorted, None, None)
