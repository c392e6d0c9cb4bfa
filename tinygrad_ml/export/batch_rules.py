"""Finds formulas for the sizes and constants that depend on the batch size, and emits them.

A formula is accepted only if it also reproduces a trace that it was not derived from.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.export.alignment import Size, Varying, merge_samples
from tinygrad_ml.export.builder import INT64, OnnxBuilder, Tensor, select
from tinygrad_ml.export.errors import FIXED_SHAPE_ADVICE, TranslationError

# The powers of the batch size n in a polynomial, simplest first.
_TERM_SETS = ((1,), (0, 1), (2,), (0, 1, 2))
# A float, raised to one of these, may be a polynomial: n, 1 / (n - 1), sqrt(n), n ** -0.5.
_OUTER_EXPONENTS = (1, -1, 2, -2)
_TOLERANCE_IN_ULPS = 16


class _NoRuleError(TranslationError):
    def __init__(self) -> None:
        super().__init__(
            "has a size or a constant that changes with the batch size, or between calls, by no "
            "formula that the exporter knows. Compute it from the input with tg's operations, or "
            f"pass it as an input. {FIXED_SHAPE_ADVICE}"
        )


def _check_has_batch_axis(builder: OnnxBuilder) -> None:
    if None in builder.batch_sizes:
        raise TranslationError(
            "differs between two calls, as NumPy's random numbers or a counter do. Pass what "
            "changes as an input."
        )


def emit_size(builder: OnnxBuilder, size: Size) -> Tensor:
    """Return `size` as an int64 scalar."""
    if not isinstance(size, Varying):
        return builder.add_constant(size, INT64)
    return _emit_formula(builder, builder.batch_sizes, [np.asarray(x, INT64) for x in size.samples])


def emit_sizes(builder: OnnxBuilder, sizes: Sequence[Size]) -> Tensor:
    """Return `sizes` as an int64 vector."""
    if not any(isinstance(size, Varying) for size in sizes):
        return builder.add_constant(sizes, INT64)
    columns = [
        x.samples if isinstance(x, Varying) else [x] * len(builder.batch_sizes) for x in sizes
    ]
    return _emit_formula(builder, builder.batch_sizes, list(np.array(columns, INT64).T))


def emit_reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    is_varying = [isinstance(size, Varying) for size in shape]
    if 0 in shape:
        return x.apply("Reshape", emit_sizes(x.builder, shape), allowzero=1)
    if any(is_varying):  # one size follows from the others, and so needs no formula
        index = is_varying.index(True)
        shape = (*shape[:index], -1, *shape[index + 1 :])
    return x.apply("Reshape", emit_sizes(x.builder, shape))


def emit_broadcast(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x.apply("Expand", emit_sizes(x.builder, shape))


def emit_zeros(builder: OnnxBuilder, shape: Sequence[Size], dtype: np.dtype[Any]) -> Tensor:
    return emit_broadcast(builder.add_constant(0, dtype), shape)


def emit_constant(builder: OnnxBuilder, content: NDArray[Any] | Varying) -> Tensor:
    """Return a constant, such as `np.zeros((n, 3))`, `np.arange(n)`, `np.eye(n)` or `1 / n`."""
    if not isinstance(content, Varying):
        return builder.add_constant(content)
    arrays = content.samples
    _check_has_batch_axis(builder)
    shape = merge_samples([array.shape for array in arrays])
    for factored_shape in _generate_factored_shapes(shape, builder.batch_sizes):
        factored = [
            array.reshape(
                [x.samples[index] if isinstance(x, Varying) else x for x in factored_shape]
            )
            for index, array in enumerate(arrays)
        ]
        for emit in (_emit_affine_array, _emit_triangular_array):
            try:
                with builder.collect_nodes() as nodes:
                    result = emit(builder, factored, factored_shape)
            except _NoRuleError:
                continue
            builder.nodes += nodes
            return result if factored_shape == shape else emit_reshape(result, shape)
    raise _NoRuleError


def _generate_factored_shapes(
    shape: tuple[Size, ...], batch_sizes: Sequence[Any]
) -> Iterator[tuple[Size, ...]]:
    """Yield `shape`, and its variants in which an axis of size k * n is (n, k) or (k, n)."""
    batch = Varying(tuple(batch_sizes))
    options: list[list[tuple[Size, ...]]] = []
    for size in shape:
        options.append([(size,)])
        if isinstance(size, Varying):
            factor = size.samples[0] // batch_sizes[0]
            if factor > 1 and size.samples == tuple([factor * n for n in batch_sizes]):
                options[-1] += [(batch, factor), (factor, batch)]
    for parts in itertools.product(*options):
        yield tuple(itertools.chain(*parts))


def _emit_indices(builder: OnnxBuilder, shape: Sequence[Size], axis: int) -> Tensor:
    """Return the indices along `axis`, in a shape that broadcasts to `shape`."""
    indices = builder.add_constant(0, INT64).apply("Range", emit_size(builder, shape[axis]), 1)
    trailing_count = len(shape) - 1 - axis
    return indices.apply("Reshape", [-1, *[1] * trailing_count]) if trailing_count else indices


def _emit_affine_array(
    builder: OnnxBuilder, arrays: list[NDArray[Any]], shape: tuple[Size, ...]
) -> Tensor:
    """Emit `origin + slope * index`, summed over the varying axes. Both may be formulas."""
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, Varying)]
    dtype, sizes = arrays[0].dtype, builder.batch_sizes

    def take_entries(array: NDArray[Any], indices: dict[int, int]) -> NDArray[Any]:
        key: Any = [slice(None)] * array.ndim
        for axis in axes:
            key[axis] = slice(indices.get(axis, 0), indices.get(axis, 0) + 1)
        return np.asarray(array[tuple(key)])

    if any(array.shape[axis] == 0 for array in arrays for axis in axes):
        raise _NoRuleError
    origins = [take_entries(array, {}) for array in arrays]
    pairs = list(zip(arrays, origins, strict=True))
    if all(np.array_equal(x, np.broadcast_to(y, x.shape), equal_nan=True) for x, y in pairs):
        origin = _emit_formula(builder, sizes, origins)
        return emit_broadcast(origin, shape) if axes else origin

    wide_dtype = FLOAT64 if dtype.kind == "f" else INT64
    slopes: dict[int, dict[Any, NDArray[Any]]] = {axis: {} for axis in axes}
    for size, (array, first) in zip(sizes, pairs, strict=True):
        predicted = first = first.astype(wide_dtype)
        for axis in axes:
            if (last_index := array.shape[axis] - 1) > 0:
                with np.errstate(all="ignore"):
                    rise = take_entries(array, {axis: last_index}).astype(wide_dtype) - first
                    slope = rise / last_index if dtype.kind == "f" else rise // last_index
                    indices: Any = np.indices(array.shape, sparse=True)[axis]
                    predicted, slopes[axis][size] = predicted + slope * indices, slope
        if not _is_close(predicted, array, dtype, np.abs(array).max()):
            raise _NoRuleError
    result = _emit_formula(builder, sizes, origins).cast(wide_dtype)
    for axis, samples in slopes.items():
        if any(slope.any() for slope in samples.values()):
            factor = _emit_formula(builder, [*samples], [*samples.values()], dtype)
            positions = _emit_indices(builder, shape, axis).cast(wide_dtype)
            offsets = factor * positions
            # An axis of size 1 has no slope, and there a formula such as 1 / (n - 1) is infinite.
            result += select(positions.equals(0), 0, offsets) if dtype.kind == "f" else offsets
    return emit_broadcast(result.cast(dtype), shape)


def _emit_triangular_array(
    builder: OnnxBuilder, arrays: list[NDArray[Any]], shape: tuple[Size, ...]
) -> Tensor:
    """Emit a matrix that has one value above, one on and one below its diagonal."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    largest = max(arrays, key=np.size)
    if len(axes) != 2 or min(largest.shape[axis] for axis in axes) < 2:
        raise _NoRuleError
    values = largest.squeeze()[[0, 0, 1], [1, 0, 0]]
    for array in arrays:
        grids = np.indices(array.shape, sparse=True)
        if not np.array_equal(array, values[np.sign(grids[axes[0]] - grids[axes[1]]) + 1]):
            raise _NoRuleError
    rows, columns = (_emit_indices(builder, shape, axis) for axis in axes)
    result = builder.add_constant(values).apply("Gather", (rows - columns).apply("Sign") + 1)
    return emit_broadcast(result, shape)


def _is_close(
    predicted: NDArray[Any], actual: NDArray[Any], dtype: np.dtype[Any], scale: Any
) -> bool:
    """Return whether the arrays differ only by the rounding of numbers of magnitude `scale`."""
    if dtype.kind != "f":
        return bool((predicted == actual).all())
    with np.errstate(all="ignore"):
        error = np.abs(predicted - actual)
        tolerance = _TOLERANCE_IN_ULPS * np.finfo(dtype).eps * scale
        return bool((np.isfinite(error) & (error <= tolerance)).all())


def _emit_formula(
    builder: OnnxBuilder,
    batch_sizes: Sequence[Any],
    arrays: list[NDArray[Any]],
    precision: np.dtype[Any] | None = None,
) -> Tensor:
    """Emit an elementwise function of the batch size that gives `arrays`, which have one shape.

    `precision` is the dtype to which the arrays were rounded, by default their own.
    """
    _check_has_batch_axis(builder)
    dtype, samples = arrays[0].dtype, np.stack(arrays)
    precision = precision or dtype
    largest = samples[np.argmax(batch_sizes)]
    is_fixed = np.array_equal(samples, np.broadcast_to(largest, samples.shape), equal_nan=True)
    if is_fixed or _is_close(largest, samples, precision, np.abs(largest)):
        return builder.add_constant(largest)
    is_float = dtype.kind == "f"
    sign = np.sign(largest).astype(FLOAT64) if is_float else 1
    for exponent, powers in itertools.product(_OUTER_EXPONENTS if is_float else (1,), _TERM_SETS):
        coefficients = _fit_polynomial(np.array(batch_sizes), samples, powers, exponent, precision)
        if coefficients is None or (abs(exponent) == 2 and (samples * sign < 0).any()):
            continue
        n = builder.get_batch_size().cast(coefficients.dtype)
        terms = [
            _emit_term(n, power, coefficient)
            for power, coefficient in zip(powers, coefficients, strict=True)
        ]
        result = sum(terms[1:], terms[0])
        if abs(exponent) == 2:
            result = result.apply("Sqrt") * sign
        return (1.0 / result if exponent < 0 else result).cast(dtype)
    raise _NoRuleError


def _emit_term(n: Tensor, power: int, coefficient: NDArray[Any]) -> Tensor:
    if power == 1 and not coefficient.shape and coefficient == 1:
        return n
    return math.prod([n] * power, start=n.builder.add_constant(coefficient))


@np.errstate(all="ignore")
def _fit_polynomial(
    batch_sizes: NDArray[Any],
    samples: NDArray[Any],
    powers: tuple[int, ...],
    exponent: int,
    precision: np.dtype[Any],
) -> NDArray[Any] | None:
    """Return the coefficients of `powers` that give `samples ** exponent`, or None if none do."""
    if len(batch_sizes) <= len(powers):  # no sample would be left to check the fit
        return None
    targets = samples.reshape(len(samples), -1).astype(FLOAT64) ** exponent
    terms = batch_sizes[:, None] ** np.array(powers)
    # The extreme batch sizes amplify rounding errors least.
    fitted = np.argsort(batch_sizes)[[-1, 0, -2][: len(powers)]]
    if not np.isfinite(targets).all():
        return None
    coefficients = np.linalg.solve(terms[fitted], targets[fitted])
    if samples.dtype.kind != "f":
        coefficients, targets = np.rint(coefficients).astype(INT64), samples.reshape(targets.shape)
    if not _is_close(terms @ coefficients, targets, precision, terms @ np.abs(coefficients)):
        return None
    return coefficients.reshape(len(powers), *samples.shape[1:])
