"""NumPy's functions that return booleans or indices, and so have no gradient to lose."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives, sort_primitives, special_primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    contains_tracked,
    get_concrete_data,
    is_traced,
)


def _compute_isclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    # A Python scalar adopts the other operand's dtype, so it is not converted.
    a, b, rtol, atol = (x if type(x) in (int, float) else as_operand(x) for x in (a, b, rtol, atol))
    b = b * 1.0
    is_within_tolerance = abs(primitives.subtract(a, b)) <= atol + rtol * abs(b)
    result = (is_within_tolerance & (abs(b) < math.inf)) | (a == b)
    return result | ((a != a) & (b != b)) if equal_nan else result


def _compute_array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_operand(a1), as_operand(a2)
    if a.shape != b.shape:
        return False
    return ops.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)


def _search_sorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    ordered = as_operand(a) if sorter is None else ops.take(a, sorter)
    return sort_primitives.searchsorted(ordered, as_operand(v), side)


def _test_membership(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    x, candidates = as_operand(element), ops.sort(as_operand(test_elements), None)
    if not candidates.size:
        return np.full(x.shape, bool(invert))
    indices = ops.minimum(_search_sorted(candidates, x), candidates.size - 1)
    is_member = ops.equal(ops.take(candidates, indices), x)
    return ~is_member if invert else is_member


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = as_operand(bins), "left" if right else "right"
    if edges.ndim != 1:
        raise ValueError(f"bins must be a vector, but has shape {edges.shape}")
    if not edges.size:
        return np.zeros(np.shape(x), np.int64)
    is_decreasing = edges[-1] < edges[0]
    edges = primitives.where(is_decreasing, edges[::-1], edges)
    message = "bins must increase or decrease monotonically, but do not at {}"
    primitives.check(edges[1:], ~(edges[1:] < edges[:-1]), ValueError, message)
    counts = _search_sorted(edges, x, side)
    return primitives.where(is_decreasing, len(edges) - counts, counts)


def _find_extremum_without_nan(
    find: Callable[..., Any],
    fill: float,
    a: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
) -> Any:
    if a.dtype.kind == "f":
        count = ops.count_nonzero(~ops.isnan(a), axis)
        primitives.check(count, count > 0, ValueError, "a slice has {} elements that are not NaN")
        a = primitives.where(ops.isnan(a), fill, a)
    return find(a, axis, keepdims=keepdims)


def _unravel_index(indices: Any, shape: Shape, order: str = "C") -> tuple[Any, ...]:
    sizes = np.broadcast_shapes(shape)
    if order == "F":
        return _unravel_index(indices, sizes[::-1])[::-1]
    np.unravel_index(np.zeros(0, indices.dtype), sizes, order)  # type: ignore[call-overload]
    indices = primitives.cast(indices, np.dtype(np.int64))
    message = f"index {{}} is out of bounds for shape {sizes}"
    primitives.check(indices, (indices >= 0) & (indices < math.prod(sizes)), ValueError, message)
    return tuple([indices // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)])


def _sort_by_keys(keys: Any, axis: int = -1) -> Any:
    order = ops.argsort(keys[0], axis)
    for key in keys[1:]:  # each stable sort keeps the earlier order among its ties
        order = ops.take_along_axis(
            order, ops.argsort(ops.take_along_axis(key, order, axis), axis), axis
        )
    return order


def _compute_matrix_rank(
    A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but got both")
    if A.ndim < 2:
        return ops.astype(ops.any(A), np.int64)
    values = abs(ops.linalg.eigvalsh(A)) if hermitian else ops.linalg.svdvals(A)
    if tol is None:
        default = max(A.shape[-2:]) * np.finfo(values.dtype).eps
        tol = ops.max(values, -1) * (default if rtol is None else rtol)
    return ops.count_nonzero(values > as_operand(tol)[..., None], -1)


def _find_nonzero(name: str, a: Any) -> Any:
    return getattr(np, name)(get_concrete_data(a, f"np.{name}"))


# For each function, its form for operands of which at least one is traced.
_TRACED_FORMS: dict[str, Callable[..., Any]] = {
    "isclose": _compute_isclose,
    "allclose": lambda *args, **kwargs: ops.all(_compute_isclose(*args, **kwargs)),
    "array_equal": _compute_array_equal,
    "isin": _test_membership,
    "isneginf": lambda x: ops.equal(x, -math.inf),
    "isposinf": lambda x: ops.equal(x, math.inf),
    "signbit": lambda x: special_primitives.unit_sign(as_float_array(x)) < 0,
    "searchsorted": _search_sorted,
    "digitize": _digitize,
    "lexsort": _sort_by_keys,
    "nanargmax": partial(_find_extremum_without_nan, ops.argmax, -math.inf),
    "nanargmin": partial(_find_extremum_without_nan, ops.argmin, math.inf),
    "unravel_index": _unravel_index,
    "linalg.matrix_rank": _compute_matrix_rank,
    **{name: partial(_find_nonzero, name) for name in ("nonzero", "flatnonzero", "argwhere")},
}


def _get_argument_data(arg: Any) -> Any:
    """Return `arg` without a graph. Only a tracer whose data is unknown stays one."""
    if isinstance(arg, list | tuple) and contains_tracked(arg):
        arg = as_array(arg)
    if not isinstance(arg, Tracked):
        return arg
    return get_data(arg) if is_traced(arg) else np.asarray(get_data(arg))


def _run_query(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    operands = [*map(_get_argument_data, args)]
    keywords = {keyword: _get_argument_data(arg) for keyword, arg in kwargs.items()}
    if mode.trace is not None and any(map(is_traced, [*operands, *keywords.values()])):
        return _TRACED_FORMS[name](*operands, **keywords)
    return function(*operands, **keywords)


def _run_shape_query(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a function that reads only the shape and the dtype of `x`."""
    return function(np.broadcast_to(x.dtype.type(0), x.shape), *args, **kwargs)


_SHAPE_QUERY_NAMES = (
    "iscomplexobj isrealobj iscomplex isreal diag_indices_from tril_indices_from triu_indices_from"
)
QUERIES: dict[Any, Callable[..., Any]] = {
    **{
        attrgetter(name)(np): partial(_run_query, name, attrgetter(name)(np))
        for name in _TRACED_FORMS
    },
    **{
        getattr(np, name): partial(_run_shape_query, getattr(np, name))
        for name in _SHAPE_QUERY_NAMES.split()
    },
}
