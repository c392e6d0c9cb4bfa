"""`scan`, `cond` and `while_loop`: Python control flow when eager, native loops when compiled."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape.float_conversions import clock
from tinygrad_ml.engine.tape.metadata import mark_call_scope, mark_result_scopes
from tinygrad_ml.engine.utils.trees import get_children, get_leaves, map_leaves, replace_leaves
from tinygrad_ml.engine.value import Value
lazy from tinygrad_ml.engine.tracing.loop import UNBOUNDED_LENGTH
lazy from tinygrad_ml.engine.transforms.loop_tracing import trace_loop


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs`, passing a carry from each iteration to the next.

    Under `jit` it is a native loop, whose compile time does not depend on the iteration count.

    Args:
        f: `f(carry, x)` returns `(next_carry, y)`. It may use parameters, modules and random
            draws. `y` is a tree with the same shapes in every iteration, or None.
        init: The first carry, a tree of Values, arrays and numbers. Every carry has its structure
            and shapes.
        xs: A tree of Values and arrays of shape (length, ...), or None. `x` has one row of each.
        length: The iteration count. Required if `xs` is None.
        reverse: Whether to start at the last row. Row `i` of `ys` still belongs to row `i` of `xs`.

    Returns:
        `(carry, ys)`: the last carry, and each leaf of `y` stacked to shape (length, ...). With
        no iterations, `(init, None)`.

    Raises:
        TypeError: If `f` does not return a pair.
        ValueError: If the lengths disagree or are missing, or the structure or a shape of the
            carry or of `y` changes.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> total, totals = tg.scan(lambda c, x: (c + x, c + x), 0.0, np.array([1.0, 2.0, 3.0]))
    >>> totals
    array([1., 3., 6.])
    """
    x_leaves = [*map(as_operand, get_leaves(xs))]
    length = _get_length(x_leaves, length)
    if length == 0:
        return init, None
    first_ys: list[Any] = []

    def run_step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        result = _call_body(f, replace_leaves(init, carry), replace_leaves(xs, x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"f must return a pair (carry, y), but returned {result!r:.60}. Write "
                "`return carry, None` if there is no y."
            )
        if not first_ys:
            first_ys.append(result[1])
        return (
            _match_leaves(init, result[0], "the carry that f returns", "init"),
            _match_leaves(first_ys[0], result[1], "y", "the first y"),
        )

    carry = get_leaves(init)
    if _is_compiling():
        carry, ys = trace_loop(run_step, carry, x_leaves, length, reverse=bool(reverse))
    else:
        clock[0] += 1
        start_time = clock[0]
        rows: list[Any] = [None] * length
        for index in reversed(range(length)) if reverse else range(length):
            x = [_copy_array(leaf[index]) for leaf in x_leaves]
            carry, y = run_step([*map(_copy_carry, carry)], x)
            rows[index] = [*map(_copy_output, y)]
        ys = [ops.stack(column) for column in zip(*rows, strict=True)]
        carry = _mark_scan_scopes(carry, ys, start_time)
    return replace_leaves(init, carry), replace_leaves(first_ys[0], ys)


def cond(
    predicate: ArrayLike,
    true_function: Callable[..., Any],
    false_function: Callable[..., Any],
    *operands: Any,
) -> Any:
    """Run one of two functions. Under `jit`, the predicate may depend on the data.

    Unlike with `where`, the other branch does not run, so it cannot raise or draw random numbers.
    Inside `vmap`, each example gets the result of its own branch.

    Args:
        predicate: One boolean or number.
        true_function: Called with `operands` if `predicate` is true.
        false_function: Called with `operands` otherwise. Both must return trees of the same
            structure and shapes.
        *operands: The arguments of the branch. It receives copies of lists and dicts.

    Returns:
        The result of the branch that ran.

    Raises:
        ValueError: If `predicate` does not have one element or, under `jit`, the results of the
            branches differ in structure or shape.

    >>> import tinygrad_ml as tg
    >>> tg.cond(2 > 1, lambda x: x + 1, lambda x: x - 1, 10)
    11
    """
    flag = _convert_predicate(predicate, "predicate")

    def call_branch(function: Callable[..., Any]) -> Any:
        # New containers, so that a branch that assigns to their items cannot affect the other.
        return _call_body(function, *replace_leaves(operands, get_leaves(operands)))

    if not _is_dynamic(flag):
        return call_branch(true_function if flag else false_function)
    results: list[Any] = []

    def match_latest_result() -> list[Any]:
        names = ("the result of false_function", "that of true_function")
        return _match_leaves(results[0], results[-1], *names)

    def run_branch(function: Callable[..., Any], *_: Any) -> tuple[list[Any], list[Any]]:
        results.append(call_branch(function))
        return [], match_latest_result()

    branches: list[Any] = []
    for function, is_taken in ((true_function, flag), (false_function, ~flag)):
        # Each branch is a loop of zero or one iterations.
        count = primitives.cast(is_taken, np.dtype(np.int64))
        _, rows = trace_loop(partial(run_branch, function), [], [], 1, count=count)
        branches.append(map(_unstack_result, rows, match_latest_result(), strict=True))
    return replace_leaves(results[0], map(partial(ops.where, flag), *branches, strict=True))


def while_loop(
    condition: Callable[[Any], ArrayLike],
    body: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """Replace the carry by `body(carry)` for as long as `condition(carry)` is true.

    Args:
        condition: Takes the carry, and returns one boolean.
        body: Takes the carry, and returns the next one, of the same structure and shapes.
        init: The first carry, a tree of Values, arrays and numbers.
        max_steps: The iteration limit. A gradient under `jit` or inside `vmap` requires it, and
            allocates memory for that many carries.

    Returns:
        The first carry for which `condition` is false.

    Raises:
        RuntimeError: If `condition` is still true after `max_steps` iterations.
        ValueError: If `max_steps` is negative, `condition` does not return one element, or the
            structure or a shape of the carry changes.

    >>> import tinygrad_ml as tg
    >>> tg.while_loop(lambda x: x < 100, lambda x: 2 * x, 1)
    128
    """
    if max_steps is not None and (max_steps := operator.index(max_steps)) < 0:
        raise ValueError(f"max_steps must be None or at least 0, got {max_steps}")

    def evaluate_condition(carry: list[Any]) -> Any:
        result = _call_body(condition, replace_leaves(init, carry))
        return _convert_predicate(result, "the result of condition")

    def run_step(state: list[Any], _: list[Any]) -> tuple[list[Any], list[Any]]:
        result = _call_body(body, replace_leaves(init, state[2:]))
        carry = _match_leaves(init, result, "the carry that body returns", "init")
        return [evaluate_condition(carry), state[1] + 1, *carry], []

    # The state is the condition, the number of completed iterations, and the carry.
    state = [evaluate_condition(get_leaves(init)), 0, *get_leaves(init)]
    while state[1] != max_steps:
        if _is_compiling() or _is_dynamic(state[0]):
            length = UNBOUNDED_LENGTH if max_steps is None else max_steps - state[1]
            state[1] = 0
            state, _ = trace_loop(run_step, state, [], length, has_exit_flag=True)
            break
        if not state[0]:
            break
        state, _ = run_step([*map(_copy_carry, state)], [])
    message = f"the condition of while_loop is still true after max_steps={max_steps} iterations"
    primitives.check(state[0], ~state[0], RuntimeError, message)
    return replace_leaves(init, state[2:])


def _mark_scan_scopes(carry: list[Any], ys: list[Any], start_time: int) -> list[Any]:
    """Make drawings fold the nodes that were created since `start_time`, and return `carry`."""

    def is_new(x: Any) -> bool:
        return isinstance(x, Value) and x._op is not None and x._created_at >= start_time

    if sum(map(is_new, (*carry, *ys))) > 1:  # no result may be computed from another
        carry = [primitives.cast(x, x.dtype) if is_new(x) else x for x in carry]
    results = {
        name if len(leaves) == 1 else f"{name}[{index}]": x
        for name, leaves in (("carry", carry), ("ys", ys))
        for index, x in enumerate(leaves)
        if is_new(x)
    }
    stack, inputs = [*results.values()], []
    visited: set[Value] = set()
    while stack:
        for operand in stack.pop()._inputs:
            if operand is not None and operand not in visited:
                visited.add(operand)
                if operand._created_at >= start_time:
                    stack.append(operand)
                elif operand._op is not None:  # drawings find the captured leaves themselves
                    inputs.append(operand)
    if len(results) == 1:
        mark_call_scope(next(iter(results.values())), "scan", inputs)
    else:
        mark_result_scopes(results, "scan", inputs)
    return carry


def _is_dynamic(flag: Any) -> bool:
    return mode.trace is not None and mode.trace.is_dynamic(flag)


def _is_compiling() -> bool:
    return getattr(mode.trace, "call_pure_function", None) is not None


def _call_body(function: Callable[..., Any], *args: Any) -> Any:
    if mode.loss_terms is not None:  # `fit` cannot see the losses in a compiled body, so in none
        with override_mode(loss_terms=None):
            return _call_body(function, *args)
    call_pure_function = getattr(mode.trace, "call_pure_function", None)
    return function(*args) if call_pure_function is None else call_pure_function(function, *args)


def _get_length(x_leaves: list[Any], length: int | None) -> int:
    if any(not leaf.shape for leaf in x_leaves):
        raise ValueError(
            "each leaf of xs must have an axis to loop over, but one is a scalar. A list is a "
            "tree of separate leaves: convert it with np.array or tg.stack."
        )
    lengths = [leaf.shape[0] for leaf in x_leaves]
    if length is None and not lengths:
        raise ValueError("scan needs xs or length, but both are None")
    expected = lengths[0] if length is None else operator.index(length)
    if expected < 0:
        raise ValueError(f"length must be at least 0, got {length}")
    if any(each != expected for each in lengths):
        raise ValueError(
            f"the leaves of xs must all have {expected} rows, but have {lengths} (length={length})"
        )
    return expected


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return as_operand(leaf).shape


def _match_leaves(expected: Any, actual: Any, name: str, expected_name: str) -> list[Any]:
    """Return the leaves of `actual` in the order of those of `expected`, whose shapes they have."""
    leaves: list[Any] = []

    def add_leaf(expected_leaf: Any, leaf: Any) -> None:
        if get_children(leaf) is None and _get_shape(leaf) == _get_shape(expected_leaf):
            leaves.append(leaf)

    with suppress(ValueError):  # the structures differ
        map_leaves(add_leaf, expected, actual)
        if len(leaves) == len(get_leaves(expected)) == len(get_leaves(actual)):
            return leaves
    raise ValueError(
        f"{name} must have the structure and shapes of {expected_name}, "
        f"{_format_shapes(expected)}, but has {_format_shapes(actual)}"
    )


def _format_shapes(tree: Any) -> str:
    return str(map_leaves(lambda leaf: f"shape {_get_shape(leaf)}", tree)).replace("'", "")


def _convert_predicate(predicate: Any, name: str) -> Any:
    """Return `predicate` as a boolean NumPy scalar or tracer."""
    data = as_operand(get_data(predicate))
    if data.size != 1:
        raise ValueError(
            f"{name} must have one element, but has shape {data.shape}. Reduce it with .any() or "
            ".all(), or choose elementwise with tg.where."
        )
    return primitives.cast(primitives.reshape(data, ()), np.dtype(bool))[()]


def _copy_array(leaf: Any) -> Any:
    """Copy a mutable array, so that `+=` in the body changes neither `init` nor `xs`."""
    is_tracer = getattr(leaf, "is_python_scalar", None) is False
    return leaf.copy() if is_tracer or isinstance(leaf, np.ndarray) else leaf


def _copy_carry(leaf: Any) -> Any:
    """Give each leaf its own node, so that a gradient with respect to it is a partial one."""
    if isinstance(leaf, Value) and leaf.requires_grad:
        return primitives.cast(leaf, leaf.dtype)
    return _copy_array(leaf)


def _copy_output(leaf: Any) -> Any:
    """Copy a leaf Value too, since a later iteration may write to it, as to a running mean."""
    if isinstance(leaf, Value) and leaf._op is None:
        return primitives.cast(leaf, leaf.dtype)
    return _copy_array(leaf)


def _unstack_result(rows: Any, traced_leaf: Any) -> Any:
    """Return the only row of `rows`. A Python number stays one, and adopts the other's dtype."""
    if type(traced_leaf) in (bool, int, float):
        return traced_leaf
    return primitives.reshape(rows, rows.shape[1:])
