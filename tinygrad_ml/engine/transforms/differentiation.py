"""Transforms that turn a function into its derivative, as in JAX. They nest to any order.

Arguments and results are trees: scalars, arrays, or lists, tuples and dicts of them. A result is a
Value only if the function received Values, as arguments or by capture.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import as_array
from tinygrad_ml.engine.transforms.gradients import has_differentiable_rules
from tinygrad_ml.engine.transforms.loop_tape import LOOP_OUTPUT
from tinygrad_ml.engine.transforms.vectorization import vmap
from tinygrad_ml.engine.transforms.vjp_context import VJPContext, concatenate_leaves
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves, replace_leaves
from tinygrad_ml.engine.value import Value

# The returned functions do not copy the signature of `f`: they accept arrays where it takes Values.
type Function = Callable[..., Any]
type Argnums = int | Sequence[int]

_MIN_BATCHED_ROW_COUNT = 16  # for fewer rows of a Jacobian, tracing costs more than a loop
_MAX_CHUNK_ELEMENT_COUNT = 2**17  # of one intermediate array, so that it stays in the cache


def value_and_grad(
    f: Function, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that computes both `f` and its gradient.

    Args:
        f: A function that returns a scalar, or `(scalar, aux)` if `has_aux` is set.
        argnums: The index or indices of the positional arguments to differentiate.
        has_aux: Whether `f` also returns auxiliary data, which is not differentiated.

    Returns:
        A function with the arguments of `f` that returns `(f(...), gradient)`. The gradient has
        the structure and shapes of the argument, or is a tuple if `argnums` is a sequence.

    Raises:
        TypeError: From that function, if the result of `f` is not a scalar or `argnums` is invalid.

    >>> import tinygrad_ml as tg
    >>> tg.value_and_grad(lambda x: x**3)(2.0)
    (8.0, 12.0)
    """

    @wraps(f, updated=())
    def compute_value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        context = _record_call(f, argnums, args, kwargs, has_aux)
        output = context.outputs
        if not isinstance(output, Value) or output.size != 1:
            actual = f"shape {output.shape}" if isinstance(output, Value) else type(output).__name__
            raise TypeError(
                f"grad needs f to return a scalar, but it returned {actual}. "
                "Sum the result, use tg.jacobian, or pass has_aux=True for a pair."
            )
        grads = replace_leaves(context.inputs, context.compute_vjp(np.ones(output.shape)))
        result = context.get_result()
        return ((result, context.get_aux()) if has_aux else result), grads

    return compute_value_and_grad


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Make a function that computes the gradient of `f`.

    Args:
        f: A function that returns a scalar, or `(scalar, aux)` if `has_aux` is set.
        argnums: The index or indices of the positional arguments to differentiate.
        has_aux: Whether `f` also returns auxiliary data, which is not differentiated.

    Returns:
        A function with the arguments of `f` that returns the gradient, or `(gradient, aux)`. The
        gradient has the structure and shapes of the argument, or is a tuple if `argnums` is a
        sequence. The function raises TypeError if the result of `f` is not a scalar or `argnums`
        is invalid.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> tg.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    array([2., 4.])
    >>> tg.grad(tg.grad(lambda x: x**3))(2.0)
    12.0
    """
    compute_value_and_grad = value_and_grad(f, argnums, has_aux)

    @wraps(f, updated=())
    def compute_grad(*args: Any, **kwargs: Any) -> Any:
        result, grads = compute_value_and_grad(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return compute_grad


def vjp(f: Function, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Evaluate `f`, and make a function that computes its vector-Jacobian products.

    Args:
        f: A function from trees of arrays to a tree of arrays.
        *primals: The arguments of `f`.

    Returns:
        `f(*primals)`, and a function that maps a cotangent with the structure and shapes of that
        result to a tuple with one cotangent per primal. It raises ValueError for other shapes.

    Raises:
        TypeError: If `f` returns no array.

    >>> import tinygrad_ml as tg
    >>> product, compute_vjp = tg.vjp(lambda x, y: x * y, 2.0, 3.0)
    >>> product, compute_vjp(10.0)
    (6.0, (30.0, 20.0))
    """
    context = VJPContext(lambda inputs: f(*inputs), primals)

    def compute_vjp(cotangent: Any) -> tuple[Any, ...]:
        vector = _flatten_like(context.outputs, cotangent, "cotangent")
        return replace_leaves(context.inputs, context.compute_vjp(vector))

    return context.get_result(), compute_vjp


def jvp(
    f: Function, primals: tuple[Any, ...] | list[Any], tangents: tuple[Any, ...] | list[Any]
) -> tuple[Any, Any]:
    """Evaluate `f` and its Jacobian-vector product: the derivative along `tangents`.

    Args:
        f: A function from trees of arrays to a tree of arrays.
        primals: The arguments of `f`.
        tangents: One tangent per primal, with the same structure and shapes.

    Returns:
        `f(*primals)`, and its tangent, with the same structure and shapes.

    Raises:
        TypeError: If `primals` or `tangents` is not a tuple or a list, or `f` returns no array.
        ValueError: If `tangents` differs from `primals` in structure or shape.

    >>> import tinygrad_ml as tg
    >>> tg.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))
    (6.0, 3.0)
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"jvp takes a tuple of primals and a tuple of tangents, got {type(primals).__name__} "
            f"and {type(tangents).__name__}. Write jvp(f, (x,), (v,))."
        )
    context = VJPContext(lambda inputs: f(*inputs), tuple(primals))
    vector = _flatten_like(context.inputs, tangents, "tangent")
    result = context.get_result()
    return result, replace_leaves(context.outputs, _transpose_context(context).compute_vjp(vector))


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Make a function that computes the Jacobian of `f`.

    Args:
        f: A function that returns an array, or a tree of arrays.
        argnums: The index or indices of the positional arguments to differentiate.

    Returns:
        A function with the arguments of `f`. For each output `y` and each input `x`, nested in
        that order, it returns an array of shape `y.shape + x.shape`. It raises TypeError if
        `argnums` is invalid.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> tg.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @wraps(f, updated=())
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        context = _record_call(f, argnums, args, kwargs)
        blocks: list[list[Array]]
        if _should_use_forward_mode(context):
            transposed_blocks = _compute_jacobian_blocks(_transpose_context(context))
            blocks = [
                [
                    ops.moveaxis(transposed_blocks[j][i], range(x.ndim), range(-x.ndim, 0))
                    if x.ndim
                    else transposed_blocks[j][i]
                    for j, x in enumerate(context.variables)
                ]
                for i in range(len(get_leaves(context.outputs)))
            ]
        else:
            blocks = _compute_jacobian_blocks(context)
        return replace_leaves(
            context.outputs, [replace_leaves(context.inputs, row) for row in blocks]
        )

    return compute_jacobian


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Make a function that computes the second derivatives of `f`.

    Args:
        f: A function that returns an array, usually a scalar, or a tree of arrays.
        argnums: The index or indices of the positional arguments to differentiate.

    Returns:
        A function with the arguments of `f`. For an output `y` and an input `x`, it returns an
        array of shape `y.shape + x.shape + x.shape`. It raises TypeError if `argnums` is invalid.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> tg.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    return jacobian(jacobian(f, argnums), argnums)


def _record_call(
    f: Function,
    argnums: Argnums,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    has_aux: bool = False,
) -> VJPContext:
    """Call `f` with variables substituted for the arguments at `argnums`."""
    if not callable(f):
        raise TypeError(
            f"f must be a function to differentiate, got {f!r:.60}. Write "
            "tg.grad(lambda x: x * x)(3.0), or for a Value y call y.backward() and read x.grad."
        )
    index_tree = map_leaves(int, argnums if np.ndim(argnums) == 0 else tuple(argnums))  # type: ignore[arg-type]
    indices = [i % len(args) for i in get_leaves(index_tree) if -len(args) <= i < len(args)]
    if not indices or len(set(indices)) != len(get_leaves(index_tree)):
        raise TypeError(
            f"argnums={argnums} must index distinct positional arguments, and the call has "
            f"{len(args)}. Pass the differentiated arguments by position, not by keyword."
        )

    def call_with_variables(inputs: Any) -> Any:
        inputs = [inputs] if isinstance(index_tree, int) else inputs
        variables = dict(zip(indices, inputs, strict=True))
        return f(*[variables.get(index, arg) for index, arg in enumerate(args)], **kwargs)

    return VJPContext(call_with_variables, map_leaves(args.__getitem__, index_tree), has_aux)


def _flatten_like(reference: Any, tree: Any, argument_name: str) -> Array:
    """Concatenate the leaves of `tree`, which must match `reference` in structure and shapes."""

    def validate_leaf(expected: Value, leaf: ArrayLike) -> Array:
        array = as_array(leaf)
        if array.shape != expected.shape:
            raise ValueError(
                f"a {argument_name} has shape {array.shape}, but must have {expected.shape}"
            )
        return array

    return concatenate_leaves(get_leaves(map_leaves(validate_leaf, reference, tree)))


def _transpose_context(context: VJPContext) -> VJPContext:
    """Record the VJP itself. It is linear in the cotangent, so its own VJP is the JVP."""
    cotangents = [
        ops.ones_like(y) if context.returns_values else np.ones(y.shape, y.dtype)
        for y in get_leaves(context.outputs)
    ]
    return VJPContext(lambda leaves: context.compute_vjp(concatenate_leaves(leaves)), cotangents)


def _should_use_forward_mode(context: VJPContext) -> bool:
    """A row costs one pass and a column about two. A user's VJP rule may not be differentiable."""
    is_tall = context.root.size > 2 * sum(x.size for x in context.variables) + 2
    return is_tall and all(map(has_differentiable_rules, context.active_nodes))


def _compute_jacobian_blocks(context: VJPContext) -> list[list[Array]]:
    """Return the Jacobian of each output with respect to each variable."""
    outputs, root = get_leaves(context.outputs), context.root
    row_indices = np.arange(root.size)

    def compute_row(row_index: Any) -> list[Any]:
        return context.compute_vjp((row_indices == row_index).reshape(root.shape))

    chunk_size = _choose_chunk_size(context)
    if chunk_size is None:
        columns: list[Any] = [[] for _ in context.variables]
        for row in map(compute_row, row_indices):
            for column, gradient in zip(columns, row, strict=True):
                column.append(gradient)
    else:
        columns = vmap(compute_row, chunk_size=chunk_size)(row_indices)
    stops = accumulate(y.size for y in outputs)
    return [
        [
            _make_block(context, column[stop - y.size : stop], y, x)
            for column, x in zip(columns, context.variables, strict=True)
        ]
        for y, stop in zip(outputs, stops, strict=True)
    ]


def _choose_chunk_size(context: VJPContext) -> int | None:
    """Return how many rows of the Jacobian `vmap` should compute at once, or None for a loop.

    A user's VJP rule may not be traceable, and an observer expects to see each backward pass.
    """
    has_loop = any(node._op is LOOP_OUTPUT for node in context.active_nodes)
    min_row_count = 2 if has_loop else _MIN_BATCHED_ROW_COUNT  # each row would compile a loop
    if context.root.size < min_row_count or mode.observer is not None:
        return None
    if not all(map(has_differentiable_rules, context.active_nodes)):
        return None
    if mode.trace is not None:  # a loop would be unrolled
        return context.root.size
    largest_size = max(node.size for node in context.active_nodes)
    chunk_size = _MAX_CHUNK_ELEMENT_COUNT // max(largest_size, 1)
    return chunk_size if chunk_size >= _MIN_BATCHED_ROW_COUNT else None


def _make_block(context: VJPContext, rows: Any, y: Value, x: Value) -> Any:
    """Return the derivative of `y` with respect to `x`, given a list or an array of its rows."""
    if not y.size:
        return np.zeros(y.shape + x.shape, x.dtype)
    if y.shape:
        return ops.reshape(ops.stack(rows) if type(rows) is list else rows, y.shape + x.shape)
    row = rows[0]
    return row if type(rows) is list else context.convert_result(row, isinstance(row, Value))
