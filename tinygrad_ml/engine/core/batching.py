"""The batching rule of each primitive: how one call computes it for many examples.

A rule is `rule(op, batch, *args)`. The operands that `batch.is_batched` marks have a leading axis
of `batch.size` examples, the others are shared, and the result has that leading axis. At least one
operand is batched. Rules use only primitives, so they run on arrays, Values and tracers.
"""

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core import sort_primitives as sorting
from tinygrad_ml.engine.core.matrix_ops import MATRIX_OPS, SOLVE_OPS
from tinygrad_ml.engine.core.primitive import Batch, BatchRule, Primitive
from tinygrad_ml.engine.core.types import Array, Shape

_INT64 = np.dtype(np.int64)


def _register(*ops: Primitive) -> Callable[[BatchRule], BatchRule]:
    def store_rule(rule: BatchRule) -> BatchRule:
        for op in ops:
            op.batch_rule = rule
        return rule

    return store_rule


def get_batch_rule(op: Primitive) -> BatchRule | None:
    """Return the rule of `op`. All elementwise primitives share one."""
    return op.batch_rule or (_batch_broadcasting if op.elementwise else None)


def add_batch_axis(x: Array, size: int) -> Array:
    """Repeat `x` for each of `size` examples."""
    return p.broadcast(x, (size, *x.shape))


def _batch_all(batch: Batch, *operands: Array) -> list[Array]:
    pairs = zip(operands, batch.is_batched, strict=True)
    return [x if is_batched else add_batch_axis(x, batch.size) for x, is_batched in pairs]


def _pad_example_axes(x: Array, ndim: int) -> Array:
    """Insert axes of size 1 after the batch axis, until each example has `ndim` axes."""
    missing_count = ndim + 1 - x.ndim
    return p.reshape(x, (x.shape[0], *[1] * missing_count, *x.shape[1:])) if missing_count else x


def _shift_axis(axis: int) -> int:
    return axis if axis < 0 else axis + 1


@_register(p.cast, p.ones_like, p.windows)
def _batch_broadcasting(op: Primitive, batch: Batch, *args: Any) -> Array:
    """Batch an operation that aligns its operands' last axes and broadcasts the leading ones."""
    pairs = [*zip(args, batch.is_batched, strict=False)]
    ndim = max(x.ndim - is_batched for x, is_batched in pairs)
    operands = [_pad_example_axes(x, ndim) if is_batched else x for x, is_batched in pairs]
    return op(*operands, *args[len(pairs) :])


@_register(p.check, *MATRIX_OPS)
def _batch_leading_axes(op: Primitive, batch: Batch, *args: Any) -> Array:
    """Batch an operation that accepts leading axes, provided that every operand has them."""
    count = len(batch.is_batched)
    operands = _batch_all(batch, *args[:count])
    return _batch_broadcasting(op, Batch(batch.size, (True,) * count), *operands, *args[count:])


@_register(*SOLVE_OPS)
def _batch_solve(op: Primitive, batch: Batch, a: Array, b: Array, *params: Any) -> Array:
    """A shared matrix is factored once: the examples become further columns of `b`."""
    if batch.is_batched[0]:
        return _batch_leading_axes(op, batch, a, b, *params)
    columns = p.transpose(b, (*range(1, b.ndim - 1), 0, b.ndim - 1))
    x = op(a, p.reshape(columns, (*b.shape[1:-1], batch.size * b.shape[-1])), *params)
    x = p.reshape(x, (*x.shape[:-1], batch.size, b.shape[-1]))
    return p.transpose(x, (x.ndim - 2, *range(x.ndim - 2), x.ndim - 1))


@_register(p.reduce_sum, p.reduce_max, p.log_softmax)
def _batch_reduction(op: Primitive, batch: Batch, x: Array, axes: Shape, *params: Any) -> Array:
    return op(x, tuple(map(_shift_axis, axes)), *params)


@_register(p.cumsum, p.join, sorting.sort, sorting.argsort, sorting.rank)
def _batch_along_axis(op: Primitive, batch: Batch, *args: Any) -> Array:
    return op(*_batch_all(batch, *args[:-1]), _shift_axis(args[-1]))


@_register(p.matmul)
def _batch_matmul(op: Primitive, batch: Batch, a: Array, b: Array) -> Array:
    """A shared matrix takes part in one large product, so its gradient is not held per example."""
    if not batch.is_batched[1] and b.ndim == 2:
        rows = p.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return p.reshape(op(rows, b), (*a.shape[:-1], b.shape[1]))
    if not batch.is_batched[0] and a.ndim == 2:
        leading = string.ascii_uppercase[: b.ndim - 2]
        return p.contract(a, b, "ij", f"{leading}jk", f"{leading}ik")
    return _batch_broadcasting(op, batch, a, b)


@_register(p.contract)
def _batch_contract(op: Primitive, batch: Batch, a: Array, b: Array, *labels: str) -> Array:
    label = chr(max(map(ord, "".join(labels) + "`")) + 1)  # one that is not in use
    pairs = zip(labels, (*batch.is_batched, True), strict=True)
    return op(a, b, *[label + axes if is_batched else axes for axes, is_batched in pairs])


@_register(p.reshape)
def _batch_reshape(op: Primitive, batch: Batch, x: Array, shape: Shape) -> Array:
    if -1 in shape:  # NumPy cannot infer it for an empty batch
        shape = np.broadcast_to(0, x.shape[1:]).reshape(shape).shape
    return op(x, (batch.size, *shape))


@_register(p.transpose)
def _batch_transpose(op: Primitive, batch: Batch, x: Array, order: Shape) -> Array:
    return op(x, (0, *map(_shift_axis, order)))


@_register(p.broadcast)
def _batch_broadcast(op: Primitive, batch: Batch, x: Array, shape: Shape) -> Array:
    return op(_pad_example_axes(x, len(shape)), (batch.size, *shape))


@_register(p.slice_)
def _batch_slice(op: Primitive, batch: Batch, x: Array, slices: tuple[slice, ...]) -> Array:
    return op(x, (slice(None), *slices))


@_register(p.unslice)
def _batch_unslice(
    op: Primitive, batch: Batch, x: Array, slices: tuple[slice, ...], shape: Shape
) -> Array:
    return op(x, (slice(None), *slices), (batch.size, *shape))


@_register(p.unwindows)
def _batch_unwindows(
    op: Primitive, batch: Batch, x: Array, size: Shape, stride: Shape, shape: Shape
) -> Array:
    return op(x, size, stride, (batch.size, *shape))


def _offset_rows(batch: Batch, rows: Array, length: int) -> Array:
    """Index the examples' rows after they have been concatenated, `length` for each example."""
    example_ndim = rows.ndim - batch.is_batched[1]
    offsets = np.arange(batch.size).reshape(batch.size, *[1] * example_ndim) * length
    return p.cast(rows, _INT64) + offsets


@_register(p.gather)
def _batch_gather(op: Primitive, batch: Batch, x: Array, rows: Array) -> Array:
    if not batch.is_batched[0]:
        return op(x, rows)
    length = x.shape[1]
    all_rows = p.reshape(x, (batch.size * length, *x.shape[2:]))
    return op(all_rows, _offset_rows(batch, rows, length))


@_register(p.scatter)
def _batch_scatter(op: Primitive, batch: Batch, x: Array, rows: Array, length: int) -> Array:
    x = x if batch.is_batched[0] else add_batch_axis(x, batch.size)
    all_rows = op(x, _offset_rows(batch, rows, length), batch.size * length)
    return p.reshape(all_rows, (batch.size, length, *all_rows.shape[1:]))


@_register(sorting.searchsorted)
def _batch_searchsorted(op: Primitive, batch: Batch, a: Array, keys: Array, side: str) -> Array:
    """Bisect all the examples' sorted vectors together."""
    if not batch.is_batched[0]:
        return op(a, keys, side)
    keys = keys if batch.is_batched[1] else add_batch_axis(keys, batch.size)
    length, all_batched = a.shape[1], Batch(batch.size, (True, True))
    counts = np.zeros(keys.shape, _INT64)
    for bit in reversed(range(length.bit_length())):
        candidates = p.minimum(counts + 2**bit, length)
        elements = _batch_gather(p.gather, all_batched, a, candidates - 1)
        is_before = _precedes(elements, keys) if side == "left" else ~_precedes(keys, elements)
        counts = p.where(is_before, candidates, counts)
    return counts


def _precedes(a: Array, b: Array) -> Any:
    """Compare in the order of `sort`, where NaN is last."""
    return (a < b) | ((a == a) & (b != b))
