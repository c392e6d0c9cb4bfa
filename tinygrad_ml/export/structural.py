"""Translations of reductions, products, data movement and sorting.

Each takes the node and a tensor for each of its operands.
"""

import math
import operator
from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.export.alignment import AlignedNode, Size, Varying, map_samples
from tinygrad_ml.export.batch_rules import (
    emit_broadcast,
    emit_constant,
    emit_reshape,
    emit_size,
    emit_sizes,
    emit_zeros,
)
from tinygrad_ml.export.builder import BOOL, INT64, Tensor, select
from tinygrad_ml.export.elementwise import widen_ordered
from tinygrad_ml.export.errors import TranslationError

_MIN_INDEX, _MAX_INDEX = np.iinfo(INT64).min, np.iinfo(INT64).max


def multiply_sizes(sizes: Sequence[Size]) -> Size:
    return map_samples(lambda *factors: math.prod(factors), 1, *sizes)


def _reduce(op_type: str, node: AlignedNode, x: Tensor) -> Tensor:
    axes, keepdims = node.params
    return x.apply(op_type, list(axes), keepdims=int(keepdims)) if axes else x


def _translate_sum(node: AlignedNode, x: Tensor) -> Tensor:
    operand = node.args[0]
    is_count = operand.op == "cast" and operand.args[0].dtype == BOOL
    if x.dtype.kind == "f" or is_count:
        return _reduce("ReduceSum", node, x.widen())
    # ONNX Runtime adds integers in float64, which is exact for each half of their bits.
    x, base = x.widen(), 1 << 32
    high = x / base
    low = x - high * base
    return _reduce("ReduceSum", node, high) * base + _reduce("ReduceSum", node, low)


def _translate_max(node: AlignedNode, x: Tensor) -> Tensor:
    result = _reduce("ReduceMax", node, widen_ordered(x))
    if x.dtype.kind != "f":
        return result
    has_nan = _reduce("ReduceMax", node, x.is_nan().cast(x.dtype)) > 0  # which `ReduceMax` may skip
    return select(has_nan, math.nan, result)


def _translate_cumsum(node: AlignedNode, x: Tensor) -> Tensor:
    return x.widen().apply("CumSum", x.builder.add_constant(node.params[0], INT64))


def _translate_contract(node: AlignedNode, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.widen(), b.widen()
    a_axes, b_axes, out_axes = node.params
    if 0 in node.args[0].shape:
        return emit_zeros(a.builder, node.shape, node.dtype)
    if a_axes and (summed := a_axes[-1]) in b_axes and len(b_axes) <= 2:
        kept = b_axes.replace(summed, "")
        if out_axes == a_axes[:-1] + kept and not set(kept) & set(a_axes):
            return a.apply("MatMul", b.transpose([*map(b_axes.index, summed + kept)]))
    letters = dict(zip(dict.fromkeys(a_axes + b_axes), ascii_lowercase, strict=False))
    if len(letters) < len({*a_axes, *b_axes}):
        raise TranslationError(f"has more than {len(letters)} axes, the limit of Einsum.")
    if not a_axes or not b_axes:
        return (a * b).transpose([*map((a_axes + b_axes).index, out_axes)])
    equation = f"{a_axes},{b_axes}->{out_axes}".translate(str.maketrans(letters))
    return a.apply("Einsum", b, equation=equation)


def _translate_reshape(node: AlignedNode, x: Tensor) -> Tensor:
    return x if node.shape == node.args[0].shape else emit_reshape(x, node.shape)


def _resolve_slice(part: slice, size: Size) -> tuple[Size, Size, Size]:
    """Return the start, stop and step of the indices that `part` selects from `size`."""
    return map_samples(
        lambda start, stop, step, size: slice(start, stop, step).indices(size),
        *(part.start, part.stop, part.step, size),
    )


def emit_slice(x: Tensor, slices: Sequence[slice], shape: Sequence[Size]) -> Tensor:
    for axis, (part, size) in enumerate(zip(slices, shape, strict=False)):
        start, stop, step = part.start, part.stop, part.step or 1
        if isinstance(step, Varying):
            raise TranslationError("has a step that depends on the batch size.")
        if step < 0:  # reversed first, because ONNX clamps such a start differently from Python
            x = x.apply("Slice", [-1], [_MIN_INDEX], [axis], [-1])
            start, stop = (
                n if n is None else map_samples(operator.invert, n) for n in (start, stop)
            )
        stop = _MAX_INDEX if stop is None else stop
        if start or stop not in (size, _MAX_INDEX) or abs(step) != 1:
            starts, stops = emit_sizes(x.builder, [start or 0]), emit_sizes(x.builder, [stop])
            x = x.apply("Slice", starts, stops, [axis], [abs(step)])
    return x


def list_pad_widths(node: AlignedNode) -> list[tuple[Size, Size] | None]:
    """Return the widths before and after each axis of an `unslice`, or None if it has a step."""
    widths: list[tuple[Size, Size] | None] = []
    for part, size, inner_size in zip(node.params[0], node.shape, node.args[0].shape, strict=True):
        start, _, step = _resolve_slice(part, size)
        after = map_samples(lambda a, b, c: a - b - c, size, start, inner_size)
        widths.append((start, after) if step == 1 else None)
    return widths


def _emit_pad(x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
    if all(pair == (0, 0) for pair in widths):
        return x
    before, after = zip(*widths, strict=True)
    return x.widen().apply("Pad", emit_sizes(x.builder, before + after)).cast(x.dtype)


def _translate_unslice(node: AlignedNode, x: Tensor) -> Tensor:
    """Pad, or on an axis with another step, gather from `x` with a zero prepended."""
    if 0 in node.args[0].shape:
        return emit_zeros(x.builder, node.shape, node.dtype)

    def list_sources(start: Any, stop: Any, step: Any, size: int) -> np.ndarray:
        sources = np.zeros(size, INT64)
        sources[start:stop:step] = np.arange(1, len(sources[start:stop:step]) + 1)
        return sources

    widths = list_pad_widths(node)
    x = _emit_pad(x, [pair or (1, 0) for pair in widths])
    for axis, (part, size) in enumerate(zip(node.params[0], node.shape, strict=True)):
        if widths[axis] is None:
            sources = map_samples(list_sources, part.start, part.stop, part.step, size)
            x = x.apply("Gather", emit_constant(x.builder, sources), axis=axis)
    return x


def _emit_scatter_add(updates: Tensor, indices: Tensor, shape: Sequence[Size], axis: int) -> Tensor:
    """Return a zero matrix of `shape`, with the matrix `updates` added at `indices` of `axis`."""
    updates = updates.widen()
    indices = indices.apply("Reshape", [1, -1] if axis else [-1, 1])
    indices = indices.apply("Expand", updates.apply("Shape", dtype=INT64))
    zeros = emit_zeros(updates.builder, shape, updates.dtype)
    return zeros.apply("ScatterElements", indices, updates, axis=axis, reduction="add")


def _translate_scatter(node: AlignedNode, x: Tensor, rows: Tensor) -> Tensor:
    if 0 in node.args[0].shape:
        return emit_zeros(x.builder, node.shape, node.dtype)
    row_size = multiply_sizes(node.shape[1:])
    updates = emit_reshape(x, (multiply_sizes(node.args[1].shape), row_size))
    result = _emit_scatter_add(updates, rows.cast(INT64), (node.shape[0], row_size), 0)
    return emit_reshape(result, node.shape)


def _list_window_indices(count: int, size: int, step: int) -> np.ndarray:
    return np.arange(count, dtype=INT64)[:, None] * step + np.arange(size)


def _emit_window_indices(x: Tensor, counts: Sequence[Size], node: AlignedNode) -> list[Tensor]:
    """Return for each windowed axis its indices, of shape (window count, window size)."""
    return [
        emit_constant(x.builder, map_samples(_list_window_indices, *sizes))
        for sizes in zip(counts, *node.params[:2], strict=True)
    ]


def _translate_windows(node: AlignedNode, x: Tensor) -> Tensor:
    rank = len(node.params[0])
    first_axis = len(node.shape) - 2 * rank
    for index, indices in enumerate(_emit_window_indices(x, node.shape[first_axis:-rank], node)):
        x = x.apply("Gather", indices, axis=first_axis + 2 * index)
    pairs = range(first_axis, len(node.shape))
    return x.transpose([*range(first_axis), *pairs[::2], *pairs[1::2]])


def _translate_unwindows(node: AlignedNode, x: Tensor) -> Tensor:
    rank, shape = len(node.params[0]), node.args[0].shape
    flat_indices = x.builder.add_constant(0, INT64)
    for index, indices in enumerate(_emit_window_indices(x, shape[-2 * rank : -rank], node)):
        other_axes = [axis for axis in range(2 * rank) if axis % rank != index]
        indices = indices.apply("Unsqueeze", other_axes) if other_axes else indices
        flat_indices = flat_indices * emit_size(x.builder, node.shape[index - rank]) + indices
    row_count = multiply_sizes(node.shape[:-rank])
    updates = emit_reshape(x, (row_count, multiply_sizes(shape[-2 * rank :])))
    flat_shape = (row_count, multiply_sizes(node.shape[-rank:]))
    return emit_reshape(_emit_scatter_add(updates, flat_indices, flat_shape, 1), node.shape)


def _emit_sort_key(x: Tensor) -> Tensor:
    """Return numbers in the order of `x`, in which NaN is the largest, as it is for NumPy."""
    if x.dtype.kind != "f":
        return widen_ordered(x)
    return select(x.is_nan(), math.inf, x.cast(FLOAT64).apply("Min", np.finfo(FLOAT64).max))


def _translate_argsort(node: AlignedNode, x: Tensor) -> Tensor:
    key, axis = _emit_sort_key(x), node.params[0] % len(node.shape)
    count = x.apply("Shape", dtype=INT64, start=axis, end=axis + 1)
    return x.builder.add_node("TopK", [key, count], [key.dtype, INT64], axis=axis, largest=0)[1]


def _translate_sort(node: AlignedNode, x: Tensor) -> Tensor:
    return x.apply("GatherElements", _translate_argsort(node, x), axis=node.params[0])


def _translate_searchsorted(node: AlignedNode, table: Tensor, values: Tensor) -> Tensor:
    """Search in binary: set each bit of the result unless the entry before it is too large."""
    length, dtype = node.args[0].shape[0], np.result_type(table.dtype, values.dtype)
    if isinstance(length, Varying):
        raise TranslationError("searches an array whose length depends on the batch size.")
    table, values = (_emit_sort_key(x.cast(dtype)) for x in (table, values))
    result = emit_zeros(table.builder, node.shape, INT64)
    for bit in reversed(range(length.bit_length())):
        candidate = (result + (1 << bit)).apply("Min", length)
        entry = table.apply("Gather", candidate - 1)
        result = select(
            entry <= values if "right" in node.params else entry < values, candidate, result
        )
    return result


def _translate_check(node: AlignedNode, is_valid: Tensor) -> Tensor:
    """Return true, or make the run fail: ONNX has no assertion, but `Gather` checks its index.

    The runtime's error message quotes the node's name, so that is the check's message.
    """
    invalid_count = (~is_valid.cast(BOOL)).cast(INT64).apply("ReduceSum", keepdims=0)
    inputs = [is_valid.builder.add_constant([True]), invalid_count]
    name = f"check failed: {node.params[0].format('...')}"
    return is_valid.builder.add_node("Gather", inputs, [BOOL], name)[0]


STRUCTURAL_TRANSLATIONS: dict[str, Callable[..., Tensor]] = {
    "sum": _translate_sum,
    "max": _translate_max,
    "log_softmax": lambda node, x: x.apply("LogSoftmax", axis=node.params[0][0]),
    "cumsum": _translate_cumsum,
    "matmul": lambda node, a, b: a.widen().apply("MatMul", b.widen()),
    "contract": _translate_contract,
    "reshape": _translate_reshape,
    "transpose": lambda node, x: x.transpose([axis % len(node.shape) for axis in node.params[0]]),
    "broadcast": lambda node, x: emit_broadcast(x, node.shape),
    "cast": lambda node, x: x,  # every result is cast to its node's dtype
    "slice": lambda node, x: emit_slice(x, node.params[0], node.args[0].shape),
    "unslice": _translate_unslice,
    "join": lambda node, a, b: a.apply("Concat", b, axis=node.params[0]),
    "gather": lambda node, x, rows: x.apply("Gather", rows.cast(INT64)),
    "scatter": _translate_scatter,
    "windows": _translate_windows,
    "unwindows": _translate_unwindows,
    "check": _translate_check,
    "sort": _translate_sort,
    "argsort": _translate_argsort,
    "searchsorted": _translate_searchsorted,
}
