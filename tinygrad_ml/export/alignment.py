"""Merges the traces of one function at several batch sizes into one graph.

The traces are walked in lockstep from their outputs. A size, a static parameter or a constant that
differs between them becomes a `Varying`, for which `batch_rules.py` finds a formula. So a size that
merely equals the example's batch size stays fixed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_ml.engine.random import get_current_stream
from tinygrad_ml.engine.tracing.errors import CompileError
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.export.errors import FIXED_SHAPE_ADVICE, make_export_error
from tinygrad_ml.export.tracing import TracedCall


@dataclass(frozen=True)
class Varying:
    """An integer or an array that differs between the traces. `samples` has one for each."""

    samples: tuple[Any, ...]


type Size = int | Varying
type _NodeGroup = tuple[Node, ...]  # the corresponding node of each trace


@dataclass(eq=False)
class AlignedNode:
    """A `Node` of every trace. Beside the primitives, `op` may be:

    - `input`: the graph's input at index `params[0]`.
    - `weight`: the field `params[1]` of the Value `params[0]`.
    - `user_primitive`: a user's primitive named `params[0]`.
    - `loop`: `params[0]` is an `AlignedLoop`. `loop_output` selects its output `params[0]`.
    - The name of an ONNX operator, with the attributes `params[0]`; see `patterns.py`.
    """

    op: str
    args: tuple[AlignedNode, ...]
    params: tuple[Any, ...]
    shape: tuple[Size, ...]
    dtype: np.dtype[Any]
    line: str


@dataclass
class AlignedGraph:
    outputs: list[AlignedNode]
    checks: list[AlignedNode]

    def list_nodes(self) -> list[AlignedNode]:
        """Return the nodes that the outputs and checks need, in topological order."""
        return _sort_topologically([*self.checks, *self.outputs], lambda node: node.args)


@dataclass
class AlignedLoop:
    """A `LoopGraph` of every trace. The body takes carries, rows and constants, in that order.

    It returns the outputs at `output_indices`: the carries, and those rows that are used.
    """

    body: AlignedGraph
    output_indices: list[int]
    carry_count: int
    row_count: int
    length: Size
    reverse: bool
    has_exit_flag: bool


class _MismatchError(Exception):
    pass


def merge_samples(samples: Sequence[Any]) -> Any:
    """Return the common structure of `samples`, with a `Varying` for each part that differs."""
    first = samples[0]
    if isinstance(first, np.ndarray):
        content = first.tobytes()
        is_fixed = all(x.shape == first.shape and x.tobytes() == content for x in samples[1:])
        return first if is_fixed else Varying(tuple(samples))
    if all(sample == first for sample in samples):
        return first
    if all(isinstance(x, int | np.integer) for x in samples):
        return Varying(tuple(map(int, samples)))
    if all(isinstance(x, slice) for x in samples):
        return slice(*merge_samples([(x.start, x.stop, x.step) for x in samples]))
    if all(isinstance(x, tuple | list) and len(x) == len(first) for x in samples):
        return tuple([merge_samples(parts) for parts in zip(*samples, strict=True)])
    raise _MismatchError


def map_samples(function: Callable[..., Any], *args: Any) -> Any:
    """Apply `function` to `args` as they are in each trace, and merge the results."""
    count = next((len(arg.samples) for arg in args if isinstance(arg, Varying)), 1)
    columns = [arg.samples if isinstance(arg, Varying) else [arg] * count for arg in args]
    return merge_samples([function(*row) for row in zip(*columns, strict=True)])


def _sort_topologically[T](roots: Iterable[T], get_args: Callable[[T], Iterable[T]]) -> list[T]:
    order: list[T] = []
    visited: set[T] = set()
    stack: list[Any] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg not in visited:
                visited.add(arg)
                stack.append((arg, iter(get_args(arg))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def align_calls(calls: list[TracedCall]) -> AlignedGraph:
    """Return the graph that `calls` have in common.

    Raises:
        CompileError: If they apply different operations, or the outputs depend on changing state.
    """
    aligner = _Aligner(calls)
    if any(call.output_names != calls[0].output_names for call in calls):
        outputs = [str(call.output_names) for call in calls]
        raise aligner.make_mismatch_error(outputs, describe_user_line())
    return aligner.align([(call.nodes, call.inputs, call.outputs) for call in calls])


class _Aligner:
    def __init__(self, calls: list[TracedCall]) -> None:
        self._calls = calls
        self._used_outputs: defaultdict[_NodeGroup, set[int]] = defaultdict(set)  # of each loop

    def align(self, graphs: list[tuple[list[Node], list[Node], list[Node]]]) -> AlignedGraph:
        """Align graphs that are each given as their nodes, inputs and outputs."""
        input_indices = [{node: i for i, node in enumerate(inputs)} for _, inputs, _ in graphs]
        checks = [[node for node in nodes if node.op == "check"] for nodes, _, _ in graphs]
        output_groups = self._zip_nodes([outputs for _, _, outputs in graphs], "outputs")
        check_groups = self._zip_nodes(checks, "index checks")
        groups = _sort_topologically([*output_groups, *check_groups], self._list_args)
        for group in groups:
            if group[0].op == "loop_output":
                self._used_outputs[self._list_args(group)[0]].add(group[0].static_params[0])
        aligned: dict[_NodeGroup, AlignedNode] = {}
        for group in groups:
            args = tuple([aligned[arg] for arg in self._list_args(group)])
            aligned[group] = self._merge_nodes(group, args, input_indices)
        return AlignedGraph([aligned[x] for x in output_groups], [aligned[x] for x in check_groups])

    def _zip_nodes(self, lists: list[list[Node]], description: str) -> list[_NodeGroup]:
        if len({*map(len, lists)}) > 1:
            call, longest = max(zip(self._calls, lists, strict=True), key=lambda x: len(x[1]))
            counts = [f"{len(nodes)} {description}" for nodes in lists]
            raise self.make_mismatch_error(counts, call.recorder.get_line(longest[-1]))
        return [*zip(*lists, strict=True)]

    def _list_args(self, group: _NodeGroup) -> list[_NodeGroup]:
        operands = [_get_operands(node) for node in group]
        types = [
            (node.op, len(args), len(node.shape), node.dtype)
            for node, args in zip(group, operands, strict=True)
        ]
        if any(each != types[0] for each in types):
            raise self._make_node_mismatch_error(group)
        return [*zip(*operands, strict=True)]

    def _merge_nodes(
        self, group: _NodeGroup, args: tuple[AlignedNode, ...], input_indices: list[dict[Node, int]]
    ) -> AlignedNode:
        first = group[0]
        op = first.op
        try:
            params: tuple[Any, ...]
            if op == "input":
                op, params = self._merge_inputs(group, input_indices)
            elif op == "check":
                messages = {node.static_params[1] for node in group}  # which may state a size
                params = (messages.pop() if len(messages) == 1 else "an index is out of bounds",)
            elif op == "callback":
                op, params = "user_primitive", (first.static_params[0].name,)
            elif op == "loop":
                params = (self._merge_loops(group),)
            elif op == "cast":
                params = ()
            else:
                columns = zip(*[node.static_params for node in group], strict=True)
                params = tuple(map(merge_samples, columns))
            if op == "loop_output" and isinstance(params[0], Varying):
                raise _MismatchError
        except _MismatchError:
            raise self._make_node_mismatch_error(group) from None
        shape = merge_samples([node.shape for node in group])
        return AlignedNode(
            op, args, params, shape, first.dtype, self._calls[0].recorder.get_line(first)
        )

    def _merge_inputs(
        self, group: _NodeGroup, input_indices: list[dict[Node, int]]
    ) -> tuple[str, tuple[Any, ...]]:
        keys = {
            indices[node] if node in indices else call.weights[node]
            for node, indices, call in zip(group, input_indices, self._calls, strict=True)
        }
        if len(keys) > 1:
            raise _MismatchError
        if isinstance(key := keys.pop(), int):
            return "input", (key,)
        for node, call in zip(group, self._calls, strict=True):
            if node in call.write_lines:
                reason = (
                    "the result depends on random numbers. Pass them as an input, or draw them "
                    "only `if self.training`."
                    if key[0] is get_current_stream()
                    else "the result depends on a Value that each call changes, but an ONNX file "
                    "has no state. Pass the state as an input, and return the new state."
                )
                raise make_export_error(reason, call.write_lines[node])
        return "weight", key

    def _merge_loops(self, group: _NodeGroup) -> AlignedLoop:
        loops = [node.static_params[0] for node in group]
        layouts = {
            (len(x.carry_inputs), len(x.row_inputs), len(x.outputs), x.reverse, x.has_exit_flag)
            for x in loops
        }
        if len(layouts) > 1:
            raise _MismatchError
        carry_count, row_count, _, reverse, has_exit_flag = layouts.pop()
        indices = sorted({*range(carry_count), *self._used_outputs[group]})
        body = self.align([(x.nodes, x.inputs, [x.outputs[i] for i in indices]) for x in loops])
        length = merge_samples([x.length for x in loops])
        return AlignedLoop(body, indices, carry_count, row_count, length, reverse, has_exit_flag)

    def _make_node_mismatch_error(self, group: _NodeGroup) -> CompileError:
        descriptions = [f"'{x.op}' of shape {x.shape}" for x in group]
        pairs = [pair for pair in zip(self._calls, group, strict=True) if pair[1].args]
        call, node = pairs[-1] if pairs else (self._calls[0], group[0])
        names = [(x.op, len(x.shape), x.dtype) for x in group]
        return self.make_mismatch_error(descriptions, call.recorder.get_line(node), names)

    def make_mismatch_error(
        self, descriptions: list[str], line: str, keys: list[Any] | None = None
    ) -> CompileError:
        """Describe the first trace, and the first whose entry in `keys` differs from it."""
        keys = keys or descriptions
        other = next((index for index, key in enumerate(keys) if key != keys[0]), -1)
        sizes = [call.batch_size for call in self._calls]
        if sizes[0] is None:
            return make_export_error(
                f"the operations change between calls: {descriptions[0]}, then "
                f"{descriptions[other]}. Pass the state that changes as an input.",
                line,
            )
        return make_export_error(
            f"the operations depend on the batch size: {descriptions[0]} at batch size "
            f"{sizes[0]}, but {descriptions[other]} at {sizes[other]}. Replace a Python loop over "
            f"the batch by tg.vmap or tg.scan, and remove branches on its size. "
            f"{FIXED_SHAPE_ADVICE}",
            line,
        )


def _get_operands(node: Node) -> tuple[Node, ...]:
    return node.args[1:] if node.op == "check" else node.args  # a check needs only its mask
