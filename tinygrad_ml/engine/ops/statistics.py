"""Ranges, covariances, and operations that skip or replace NaN."""

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike, Axis
from tinygrad_ml.engine.ops import ordering, reductions
from tinygrad_ml.engine.ops.arguments import as_array, as_float_array, reject_torch_keywords
from tinygrad_ml.engine.ops.creation import astype, copy
from tinygrad_ml.engine.ops.joining import concatenate
from tinygrad_ml.engine.ops.logic import count_nonzero, isnan
from tinygrad_ml.engine.ops.products import matmul
from tinygrad_ml.engine.ops.shapes import atleast_2d, squeeze
from tinygrad_ml.engine.ops.signatures import unary_operation
from tinygrad_ml.engine.tape.metadata import composed


@unary_operation
@reject_torch_keywords
@composed
def ptp(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Return the maximum minus the minimum.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        ValueError: If a reduced axis is empty or out of range.
    """
    return ordering.max(x, axis, keepdims=keepdims) - ordering.min(x, axis, keepdims=keepdims)


@unary_operation
@composed
def cov(
    x: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
) -> Array:
    """Return the covariance matrix.

    Args:
        x: A vector of observations, or a matrix of variables and observations.
        y: Further variables in the same layout, or None.
        rowvar: Whether the variables are the rows. If False, they are the columns.
        bias: Whether to divide by the observation count n instead of n - 1.
        ddof: If given, the divisor is n - `ddof`, whatever `bias` is.
        fweights: How often each observation occurred, or None.
        aweights: The relative weight of each observation, or None.

    Returns:
        A square matrix with one row for each variable, or a scalar for one variable.

    Raises:
        ValueError: If `x` or `y` has more than two axes, the observation counts differ, or a
            weight is negative.

    >>> import tinygrad_ml as tg
    >>> tg.cov(tg.Value([1, 3]), [4, 0]).data.tolist()
    [[2.0, -4.0], [-4.0, 8.0]]
    """
    parts = [as_float_array(part) for part in (x, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ValueError(f"cov takes vectors and matrices, but got {[a.shape for a in parts]}")
    rows = concatenate([atleast_2d(part if rowvar else part.T) for part in parts])
    correction = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = rows - reductions.mean(rows, 1, keepdims=True)
        return squeeze(matmul(centred, centred.T) / max(float(rows.shape[1] - correction), 0.0))
    frequencies, importances = (_convert_weights(each, rows) for each in (fweights, aweights))
    weights = frequencies * importances
    total = reductions.sum(weights)
    centred = rows - matmul(rows, weights)[:, None] / total
    divisor = p.maximum(total - correction * matmul(weights, importances) / total, 0.0)
    return squeeze(matmul(centred * weights, centred.T) / divisor)


def _convert_weights(weights: ArrayLike | None, rows: Array) -> Array:
    weights = astype(np.ones(rows.shape[1]) if weights is None else weights, rows.dtype)
    if weights.shape != rows.shape[1:]:
        raise ValueError(f"cov needs weights of shape {rows.shape[1:]}, but got {weights.shape}")
    return p.check(weights, ~(weights < 0), ValueError, "a weight of cov is negative: {}")


@unary_operation
@composed
def nan_to_num(
    x: ArrayLike, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """Replace NaN and infinities with finite numbers.

    Args:
        x: The operand, of any shape.
        nan: The replacement for NaN.
        posinf: The replacement for inf. None is the largest finite number.
        neginf: The replacement for -inf. None is the most negative finite number.

    Returns:
        The elementwise result, of the shape of `x`.
    """
    x = as_array(x)
    if x.dtype.kind != "f":
        return copy(x)
    largest = float(np.finfo(x.dtype).max)
    result = p.where(isnan(x), float(nan), x)
    result = p.where(x == np.inf, largest if posinf is None else float(posinf), result)
    return p.where(x == -np.inf, -largest if neginf is None else float(neginf), result)


@unary_operation
@reject_torch_keywords
@composed
def nansum(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Return the sum of the elements that are not NaN.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.

    >>> import tinygrad_ml as tg
    >>> tg.nansum(tg.Value([1, float("nan"), 2])).item()
    3.0
    """
    x = as_array(x)
    return reductions.sum(p.where(isnan(x), 0, x), axis, keepdims=keepdims)


@unary_operation
@reject_torch_keywords
@composed
def nanmean(x: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Return the mean of the elements that are not NaN.

    Args:
        x: The operand, of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The result, of the shape of `x` without the reduced axes.

    Raises:
        AxisError: If an axis is out of range.
    """
    x = as_float_array(x)
    count = count_nonzero(~isnan(x), axis, keepdims=keepdims)
    return nansum(x, axis, keepdims=keepdims) / astype(count, x.dtype)
