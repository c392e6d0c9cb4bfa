"""NumPy's less common products, norms and solvers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    normalize_axes,
)
from tinygrad_ml.engine.ops.reductions import get_reduced_shape, merge_axes


def _compute_vecdot(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> Array:
    a, b = ops.moveaxis(a, axis, -1), ops.moveaxis(b, axis, -1)
    return ops.matmul(a[..., None, :], b[..., None])[..., 0, 0]


def _compute_vector_norm(
    x: ArrayLike, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> Array:
    axes = normalize_axes(x := as_array(x), axis)
    result = ops.linalg.norm(merge_axes(x, axes), ord, 0)
    return ops.reshape(result, get_reduced_shape(x, axes, keepdims))


def _compute_matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return ops.linalg.norm(x, ord, (-2, -1), keepdims)


def _compute_condition_number(x: ArrayLike, p: Any = None) -> Array:
    if p in (None, 2, -2):
        return _compute_matrix_norm(x, ord=p or 2) / _compute_matrix_norm(x, ord=-(p or 2))
    return _compute_matrix_norm(x, ord=p) * _compute_matrix_norm(ops.linalg.inv(x), ord=p)


def _as_square_matrix(x: Array, row_ndim: int) -> Array:
    """Merge the first `row_ndim` axes into rows, and the others into as many columns."""
    size = math.prod(x.shape[:row_ndim])
    if size != math.prod(x.shape[row_ndim:]):
        raise np.linalg.LinAlgError(
            f"the axes {x.shape[:row_ndim]} and {x.shape[row_ndim:]} must have the same product"
        )
    return ops.reshape(x, (size, size))


def _invert_tensor(a: ArrayLike, ind: int = 2) -> Array:
    if ind < 1:
        raise ValueError(f"ind must be positive, but is {ind}")
    x = as_array(a)
    return ops.reshape(ops.linalg.inv(_as_square_matrix(x, ind)), x.shape[ind:] + x.shape[:ind])


def _solve_tensor(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        a = ops.moveaxis(a, axes, range(-len(axes), 0))
    return ops.reshape(
        ops.linalg.solve(_as_square_matrix(a, b.ndim), ops.ravel(b)), a.shape[b.ndim :]
    )


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "vecdot": _compute_vecdot,
    "matvec": lambda a, x: ops.matmul(a, as_array(x)[..., None])[..., 0],
    "vecmat": lambda x, a: ops.matmul(as_array(x)[..., None, :], a)[..., 0, :],
    "linalg.vecdot": _compute_vecdot,
    "linalg.cross": ops.cross,
    "linalg.outer": ops.outer,
    "linalg.tensordot": ops.tensordot,
    "linalg.matrix_transpose": lambda x: x.mT,
    "linalg.diagonal": lambda x, offset=0: ops.diagonal(x, offset, -2, -1),
    "linalg.trace": lambda x, offset=0: ops.trace(x, offset, -2, -1),
    "linalg.vector_norm": _compute_vector_norm,
    "linalg.matrix_norm": _compute_matrix_norm,
    "linalg.cond": _compute_condition_number,
    "linalg.tensorinv": _invert_tensor,
    "linalg.tensorsolve": _solve_tensor,
}
