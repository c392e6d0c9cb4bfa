"""Matrix products, and two-operand einsums with as little copying as the strides allow."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core.types import Shape

_CHUNK_SIZE = 1 << 17  # elements of an operand's copy that stay in the L2 cache
_MIN_LOOPED_SIZE = 1 << 16  # a smaller operand is copied whole
_MIN_MATRIX_SIDE = 48  # BLAS is inefficient on a stack of narrower matrices


class _Operand(NamedTuple):
    """An operand's layout. `axes` has a letter for each axis."""

    axes: str
    shape: Shape
    strides: Shape

    def get_size(self, group: str) -> int:
        return math.prod([self.shape[self.axes.index(axis)] for axis in group])

    def select_axes(self, group: str) -> str:
        return "".join([axis for axis in group if axis in self.axes])

    def get_run_length(self, group: str) -> int:
        """Return how many consecutive elements of `group` are adjacent in memory."""
        sizes = zip(self.shape, self.strides, strict=True)
        unit = min([abs(stride) for size, stride in sizes if size > 1], default=0)
        length = 1
        for index in map(self.axes.index, reversed(group)):
            if self.shape[index] > 1 and self.strides[index] != unit * length:
                break
            length *= self.shape[index]
        return length

    def plan_matrices(self, stack: str, rows: str, columns: str) -> Callable[[Any], Any]:
        """Return a function from the array to a stack of matrices. It copies along long runs."""
        is_transposed = self.get_run_length(rows) > self.get_run_length(columns)
        groups = (columns, rows) if is_transposed else (rows, columns)
        order = [*map(self.axes.index, self.select_axes(stack) + "".join(groups))]
        shape = [self.get_size(self.select_axes(axis)) for axis in stack]
        shape += map(self.get_size, groups)
        if stack and stack[0] in self.axes and all(shape):
            shape[0] = -1  # so that it also takes a chunk of that axis
        if is_transposed:
            return lambda x: x.transpose(order).reshape(shape).mT
        return lambda x: x.transpose(order).reshape(shape)


def matmul(a: Any, b: Any, out: Any = None) -> Any:
    """Return a @ b for operands with two axes or more. With `out`, their ranks are equal."""
    if a.shape[-1] == 1 == b.shape[-2]:  # NumPy's loop for a stack of outer products is slow
        return np.multiply(a, b, out)
    if b.ndim == 2 < a.ndim and a.size and a.flags.c_contiguous:  # one product, not a stack of them
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b, out)


def contract(a: Any, b: Any, a_axes: str, b_axes: str, out_axes: str) -> Any:
    """Return einsum(f"{a_axes},{b_axes}->{out_axes}", a, b)."""
    return _plan(a_axes, b_axes, out_axes, a.shape, b.shape, a.strides, b.strides)(a, b)


@lru_cache(maxsize=1024)
def _plan(
    a_axes: str,
    b_axes: str,
    out: str,
    a_shape: Shape,
    b_shape: Shape,
    a_strides: Shape,
    b_strides: Shape,
) -> Callable[[Any, Any], Any]:
    a, b = _Operand(a_axes, a_shape, a_strides), _Operand(b_axes, b_shape, b_strides)
    sizes = dict(zip(a_axes + b_axes, a_shape + b_shape, strict=True))
    larger = max(a, b, key=lambda operand: math.prod(operand.shape))
    batch = a.select_axes(b.select_axes(out))
    summed = _remove_axes(larger.axes, out)
    rows, columns = _remove_axes(out, b_axes), _remove_axes(out, a_axes)
    loop_axis = _choose_loop_axis(larger, larger.select_axes(rows + columns), summed)
    stack = loop_axis + batch
    rows, columns, summed = (_remove_axes(group, loop_axis) for group in (rows, columns, summed))

    # The result is contiguous if it can be. Otherwise the loop's operand gives its inner axes.
    result_stack = "".join([axis for axis in stack if axis in out])
    is_swapped = result_stack + rows + columns != out and (
        result_stack + columns + rows == out or (bool(loop_axis) and larger is a)
    )
    # For matrices `dot` is fastest, but a 1 x 1 zero operand makes it drop NaN and infinity.
    are_matrices = not stack and len(rows) == len(summed) == len(columns) == 1
    if are_matrices and (1, 1) not in (a_shape, b_shape):
        transposes_a = (a_axes[0] == summed) != is_swapped
        transposes_b = (b_axes[1] == summed) != is_swapped
        if is_swapped:
            return lambda x, y: (y.T if transposes_b else y).dot(x.T if transposes_a else x)
        return lambda x, y: (x.T if transposes_a else x).dot(y.T if transposes_b else y)

    get_left, get_right = (
        a.plan_matrices(stack, rows, summed),
        b.plan_matrices(stack, summed, columns),
    )
    result = result_stack + (columns + rows if is_swapped else rows + columns)
    shape, order = [sizes[axis] for axis in result], [*map(result.index, out)]

    def multiply(x: Any, y: Any, out: Any = None) -> Any:
        left, right = get_left(x), get_right(y)
        return matmul(right.mT, left.mT, out) if is_swapped else matmul(left, right, out)

    compute: Callable[[Any, Any], Any] = multiply
    if loop_axis:
        chunk_length = max(1, _CHUNK_SIZE // math.prod(larger.shape[1:]))
        axes = a_axes.find(loop_axis), b_axes.find(loop_axis)
        compute = partial(_multiply_chunks, multiply, axes, sizes[loop_axis], chunk_length)
    return lambda x, y: compute(x, y).reshape(shape).transpose(order)


def _remove_axes(group: str, removed: str) -> str:
    return "".join([axis for axis in group if axis not in removed])


def _choose_loop_axis(operand: _Operand, free: str, summed: str) -> str:
    """Return the first axis of `operand` if a loop over it saves copying the operand whole.

    That is so for the images of a convolution, and for their windows.
    """
    axis = operand.axes[:1]
    group = free if axis in free else summed
    if math.prod(operand.shape) < _MIN_LOOPED_SIZE or axis not in group:
        return ""
    is_matrix = operand.axes.endswith((free + summed, summed + free))
    is_wide = operand.get_size(_remove_axes(group, axis)) >= _MIN_MATRIX_SIDE
    return axis if is_wide and not is_matrix else ""


def _multiply_chunks(
    multiply: Callable[..., Any],
    axes: tuple[int, int],
    length: int,
    chunk_length: int,
    *operands: Any,
) -> Any:
    """Multiply in chunks along `axes`: -1 if an operand lacks the axis. A shared one is summed."""
    result = None
    for start in range(0, length, chunk_length):
        chunk = slice(start, start + chunk_length)
        x, y = [
            operand if axis < 0 else operand[(*[slice(None)] * axis, chunk)]
            for operand, axis in zip(operands, axes, strict=True)
        ]
        if -1 not in axes:
            products = multiply(x, y)
            total = products.sum(0, products.dtype)
            result = total if result is None else result + total
        elif result is None:
            products = multiply(x, y)
            result = np.empty((length, *products.shape[1:]), products.dtype)
            result[chunk] = products
        else:
            multiply(x, y, result[chunk])
    return result
