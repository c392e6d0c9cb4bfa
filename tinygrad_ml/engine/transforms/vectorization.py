"""`tg.vmap`: traces a function on one example, and evaluates the trace with batching rules."""

import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

import numpy as np

from tinygrad_ml.engine import ops, random
from tinygrad_ml.engine.core.batching import add_batch_axis, get_batch_rule
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.primitive import Batch, Primitive
from tinygrad_ml.engine.core.primitives import cast, is_built_in
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.ops.arguments import as_array
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.loop import get_constant_signature
from tinygrad_ml.engine.tracing.nested import NestedTrace
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.foreign_randomness import SHARED_DRAW_MESSAGE, GeneratorWatcher
from tinygrad_ml.engine.transforms.loop_batching import LoopBatcher
from tinygrad_ml.engine.transforms.replay import Binding, Replay, Variable
from tinygrad_ml.engine.transforms.traced_loop import Loop
from tinygrad_ml.engine.utils.trees import (
    DICT_TYPES,
    get_children,
    get_keys,
    get_leaves,
    map_leaves,
    replace_children,
    replace_leaves,
)
from tinygrad_ml.engine.value import Value, as_value, make_node

# An axis, None for no axis, or a container of these that matches the top of a tree.
type AxisTree = int | None | tuple[Any, ...] | list[Any] | dict[Any, Any]


def vmap(
    f: Callable[..., Any],
    in_axes: AxisTree = 0,
    out_axes: AxisTree = 0,
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Make a function that applies `f` to every example of a batch, without a Python loop.

    The results and their gradients are those of a loop that stacks `f`'s results. The Python code
    of `f` runs once for each call, on tracers, so it cannot branch on data. Each example has its
    own random stream.

    Args:
        f: A function or a module, from trees of arrays to a tree of arrays.
        in_axes: The axis that indexes the examples, or None for an argument that they share. A
            tuple has one entry for each positional argument, and an entry may be a container that
            matches the argument. Keyword arguments are mapped over axis 0.
        out_axes: The axis of the results that indexes the examples, in the same format. None
            marks a result that does not depend on the example.
        chunk_size: The most examples to evaluate at once, which bounds the memory of intermediate
            results. By default, all of them.

    Returns:
        A function with the arguments of `f`. It raises ValueError if the axes do not match the
        arguments or differ in size, RuntimeError if `f` writes to a Value that the examples share
        or draws from `np.random` or `random`, and CompileError if `f` cannot be traced.

    Raises:
        TypeError: If `f` is not callable.
        ValueError: If `chunk_size` is less than 1.

    >>> import numpy as np
    >>> import tinygrad_ml as tg
    >>> tg.vmap(np.dot, in_axes=(0, None))(np.array([[1.0, 2.0], [3.0, 4.0]]), np.ones(2))
    array([3., 7.])
    """
    if not callable(f):
        raise TypeError(f"f must be a function or a module, got {f!r:.60}. Write tg.vmap(f)(x).")
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be None or at least 1, got {chunk_size}")

    @wraps(f, updated=())
    def call_vectorized(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(
                f"in_axes={in_axes} must have one entry for each positional argument, and the call "
                f"has {len(args)}"
            )
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        watcher = GeneratorWatcher(f, args, kwargs)
        call = _VectorizedCall(f, args, kwargs, axes)
        watcher.check_unchanged()
        if watcher.may_read_entropy and not call.has_same_trace(
            _VectorizedCall(f, args, kwargs, axes)
        ):
            raise RuntimeError(SHARED_DRAW_MESSAGE)
        return call.run(out_axes, chunk_size)

    return call_vectorized


def _reject_example_gradient(*args: Any) -> NoReturn:
    raise RuntimeError(
        "backward() or tg.gradients inside vmap cannot differentiate through a mapped argument to "
        "the Values that it was computed from. Differentiate outside vmap, or use tg.grad inside."
    )


# Connects an example to its batch, so that inner transforms see what the example depends on.
_EXAMPLE = Primitive("vmap", "vmap", _reject_example_gradient, (_reject_example_gradient,))


class _VectorizedCall:
    """One call of a vectorized function. Creating it traces `f` on one example."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], axes: Any
    ) -> None:
        self._trace = trace = NestedTrace()
        self._sizes: dict[int, str] = {}  # each batch size, and the first argument that has it
        self._inputs: dict[Variable, Array] = {}  # with the batch axis first
        self._buffers: list[tuple[Value, Node, Value, int]] = []  # example, input, batch, axis
        example_args = [
            self._map_argument(f"argument {index}", arg, axis)
            for index, (arg, axis) in enumerate(zip(args, axes, strict=True))
        ]
        example_kwargs = {
            name: self._map_argument(f"argument '{name}'", arg, 0) for name, arg in kwargs.items()
        }
        self._size = self._get_batch_size()
        self._stream_input = trace.add_input((3,), np.uint64)
        self._stream = make_node(trace.to_tracer(Tracer(self._stream_input, trace)))
        with trace.activate("vmap"), override_mode(random_state=self._stream):
            self._result = f(*example_args, **example_kwargs)
            self._outputs = [self._to_variable(leaf) for leaf in get_leaves(self._result)]
        _check_no_shared_writes(trace)
        trace.state_refs.clear()  # a reference cycle, which would keep the captured graphs alive

    def has_same_trace(self, other: _VectorizedCall) -> bool:
        first, second = (get_constant_signature(call._trace.nodes) for call in (self, other))
        return first == second

    def _map_argument(self, name: str, tree: Any, axes: AxisTree) -> Any:
        """Return `tree` with each mapped leaf replaced by one traced example."""
        if axes is None:
            return tree
        if get_children(axes) is None:
            return map_leaves(lambda leaf: self._map_leaf(name, leaf, axes), tree)
        _check_prefix("in_axes", axes, name, tree)
        return _map_children(partial(self._map_argument, name), tree, axes)

    def _map_leaf(self, name: str, leaf: Any, axis: Any) -> Value | Tracer:
        try:
            array = as_array(leaf)
        except TypeError as error:
            raise TypeError(
                f"vmap cannot map over {name}, which holds a {type(leaf).__name__} that is not a "
                "numeric array. Give it None in in_axes."
            ) from error
        axis = _validate_axis("in_axes", axis, name, array.ndim)
        self._sizes.setdefault(array.shape[axis], f"axis {axis} of {name}")
        batch = ops.moveaxis(array, axis, 0) if axis else array
        node = self._trace.add_input(batch.shape[1:], batch.dtype.newbyteorder("="))
        data = as_operand(get_data(batch))
        # The cast gives a tracer that the caller does not hold, which views may mark as aliased.
        is_ready = type(data) is np.ndarray and data.dtype.isnative
        self._inputs[node] = data = data if is_ready else cast(data, node.dtype)
        tracer = Tracer(node, self._trace)
        if not isinstance(array, Value):
            tracer.is_aliased = True
            return tracer
        if not (array.requires_grad and mode.recording):
            example = make_node(self._trace.to_tracer(tracer))
            self._buffers.append((example, node, array, axis))
            return example
        assert isinstance(batch, Value)
        example = make_node(self._trace.to_tracer(tracer), _EXAMPLE, (batch,), (data,))
        self._inputs[example] = batch
        return example

    def _get_batch_size(self) -> int:
        if not self._sizes:
            raise ValueError("vmap needs an array to map over, but in_axes selects none")
        if len(self._sizes) > 1:
            sizes = ", and ".join(f"{name} has size {size}" for size, name in self._sizes.items())
            raise ValueError(f"vmap needs mapped axes of one size, but {sizes}")
        return next(iter(self._sizes))

    def run(self, out_axes: AxisTree, chunk_size: int | None) -> Any:
        """Return the results for the whole batch."""
        size, trace, result = self._size, self._trace, self._result
        leaves, axes = get_leaves(result), _expand_out_axes(result, out_axes)
        written = [entry for entry in self._buffers if entry[0]._data.node is not entry[1]]
        outputs = self._outputs + [example._data.node for example, *_ in written]
        if self._stream._data.node is not self._stream_input:
            self._inputs[self._stream_input] = random.split_stream(size)

        parameters = [x for x in self._inputs if isinstance(x, Value)]
        bindings = self._evaluate(Replay(trace, parameters, outputs), size, chunk_size)
        trace.loops.clear()  # another reference cycle
        all_axes = axes + [axis for *_, axis in written]
        arrays = [*map(partial(_move_batch_axis, size), bindings, all_axes, strict=True)]
        for (_, _, batch, _), array in zip(written, arrays[len(leaves) :], strict=True):
            batch.data = array
        return replace_leaves(result, map(_convert_result, arrays, leaves, strict=False))

    def _to_variable(self, leaf: Any) -> Variable:
        if not isinstance(leaf, Value):
            return self._trace.to_node(leaf)
        return leaf if self._trace.is_local(leaf) else cast(leaf, leaf.dtype)

    def _evaluate(self, replay: Replay, size: int, chunk_size: int | None) -> list[Binding]:
        def run_chunk(inputs: dict[Variable, Array], example_count: int) -> list[Binding]:
            bindings = {variable: Binding(batch, True) for variable, batch in inputs.items()}
            return replay.run(bindings, partial(_apply_batched, example_count))

        if chunk_size is None or size <= chunk_size:
            return run_chunk(self._inputs, size)
        chunks = [
            run_chunk(
                {key: batch[start : start + chunk_size] for key, batch in self._inputs.items()},
                min(chunk_size, size - start),
            )
            for start in range(0, size, chunk_size)
        ]
        return [
            Binding(ops.concatenate([part.content for part in parts]), True)
            if parts[0].is_batched
            else parts[0]
            for parts in zip(*chunks, strict=True)
        ]


def _apply_batched(
    size: int, op: Any, operands: list[Binding], params: tuple[Any, ...], example: Variable
) -> Binding:
    """Apply `op` to `size` examples. `example` has the shape and dtype of one result."""
    if isinstance(op, Loop):
        interpret = partial(_apply_batched, size)
        return Binding(LoopBatcher(op, size, interpret, operands, *params).run())
    contents, is_batched = zip(*operands, strict=True)
    if not any(is_batched):
        return Binding(op(*contents, *params))
    if (rule := get_batch_rule(op)) is not None:
        return Binding(rule(op, Batch(size, is_batched), *contents, *params), True)
    if is_built_in(op):
        raise NotImplementedError(f"the primitive '{op.name}' has no batching rule")
    if not size:
        empty = np.zeros((0, *example.shape), example.dtype)
        return Binding(as_value(empty) if isinstance(example, Value) else empty, True)
    results = [
        op(*[x[index] if is_mapped else x for x, is_mapped in operands], *params)
        for index in range(size)
    ]
    return Binding(ops.stack(results), True)


def _check_no_shared_writes(trace: NestedTrace) -> None:
    for value, field in trace.list_writes():
        name = f"'{value.label}'" if value.label else f"a Value of shape {value.shape}"
        remedy = (
            "Use tg.grad or tg.gradients for per-example gradients, or call backward() outside."
            if field == "_grad"
            else "Return the new data instead, or pass the Value as a mapped argument. For "
            "BatchNorm, call eval() or use tg.functional_call with stacked buffers."
        )
        raise RuntimeError(
            f"f writes to .{field[1:]} of {name}, which all examples of vmap share. {remedy}"
        )


def _validate_axis(parameter: str, axis: Any, name: str, ndim: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"{parameter} must hold integers and None, got {axis!r:.60}")
    if not -ndim <= axis < ndim:
        hint = " A list is a tree of arguments: convert it with np.array, or give it None."
        raise ValueError(
            f"{parameter} selects axis {axis} of {name}, which has {ndim} axes."
            + ("" if ndim else hint)
        )
    return int(axis) % ndim


def _check_prefix(parameter: str, axes: Any, name: str, tree: Any) -> None:
    if get_keys(axes) != get_keys(tree):
        raise ValueError(
            f"{parameter} has {axes!r:.80} for {name}, which does not have that structure: "
            f"{tree!r:.80}"
        )


def _map_children(function: Callable[[Any, Any], Any], tree: Any, axes: Any) -> Any:
    """Return `tree` with each child replaced by `function(child, its entry in axes)`."""
    keys = tree if isinstance(tree, DICT_TYPES) else range(len(tree))
    return replace_children(tree, [function(tree[key], axes[key]) for key in keys])


def _expand_out_axes(tree: Any, axes: Any) -> list[Any]:
    """Return the entry of `axes` for each leaf of `tree`."""
    if axes is None or get_children(axes) is None:
        return [axes] * len(get_leaves(tree))
    _check_prefix("out_axes", axes, "the result", tree)
    keys = tree if isinstance(tree, DICT_TYPES) else range(len(tree))
    return [axis for key in keys for axis in _expand_out_axes(tree[key], axes[key])]


def _move_batch_axis(size: int, binding: Binding, axis: Any) -> Array:
    array, is_batched = binding
    if axis is None:
        if is_batched:
            raise ValueError("out_axes is None for a result that depends on the example")
        return array
    array = array if is_batched else add_batch_axis(array, size)
    axis = _validate_axis("out_axes", axis, "the batched result", array.ndim)
    return ops.moveaxis(array, 0, axis) if axis else array


def _convert_result(array: Any, example: Any) -> Any:
    """Return a Value if `example` is one, and else an array that shares no memory."""
    if isinstance(example, Value):
        return as_value(array)
    return array.copy() if array.shape else array[()]
