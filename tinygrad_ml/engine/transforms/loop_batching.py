"""The batching rule of a loop: one loop, whose body is the batched body.

If the examples need different numbers of iterations, the loop runs until all have finished. An
example that is not active repeats an iteration that some example really runs, and its result is
discarded. So the body never sees other data than in a loop over the examples: no check fails, no
inner loop diverges, and no NaN reaches a gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.batching import add_batch_axis
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.transforms.loop_body import Step, is_differentiable, trace_derived_body
from tinygrad_ml.engine.transforms.replay import Binding, Interpreter
from tinygrad_ml.engine.transforms.traced_loop import Loop

_INT64 = np.dtype(np.int64)


class LoopBatcher:
    """Applies `loop` to `size` examples. `interpret` applies an operation of its body to them."""

    def __init__(
        self,
        loop: Loop,
        size: int,
        interpret: Interpreter,
        operands: Sequence[Binding],
        output_indices: Sequence[int],
    ) -> None:
        self._loop, self._graph, self._size, self._interpret = loop, loop.graph, size, interpret
        self._count, *self._operands = operands
        self._has_gradient = mode.recording and any(is_differentiable(x) for x, _ in operands)
        self._carry_count = count = loop.body.carry_count
        self._indices = [*range(count), *[index for index in output_indices if index >= count]]

    def run(self) -> dict[int, Binding]:
        """Return the final carries and the requested stacked outputs, by index."""
        outputs = None if self._count.is_batched else self._run_unmasked(self._count.content)
        if outputs is None:
            outputs = [Binding(x, True) for x in self._run_masked()]
        return dict(zip(self._indices, outputs, strict=True))

    def _batch(self, binding: Binding) -> Array:
        content, is_batched = binding
        return content if is_batched else add_batch_axis(content, self._size)

    def _evaluate_body(self, operands: list[Binding]) -> list[Binding]:
        return self._loop.body.evaluate(operands, self._indices, self._interpret)

    def _make_loop(self, step: Step, init: list[Any], xs: list[Any]) -> Loop:
        body, graph = trace_derived_body(step, init, xs, self._has_gradient), self._graph
        return Loop(body, graph.length, graph.reverse, graph.has_exit_flag)

    def _run_unmasked(self, count: Array) -> list[Binding] | None:
        """Run `count` iterations for all examples. Return None if the exit flag is batched."""
        carries, rows, constants = self._graph.split_operands(self._operands)
        xs = [_swap_leading_axes(x) if is_batched else x for x, is_batched in rows]
        flags = [is_batched for _, is_batched in carries]  # of the carries, then of the ys

        def run_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            pairs = zip(carry + row, carries + rows, strict=True)
            inputs = [Binding(x, is_batched) for x, (_, is_batched) in pairs]
            results = self._evaluate_body(inputs + constants)
            padded_flags = flags[: len(carry)] + [False] * (len(results) - len(carry))
            flags[:] = [a or b for a, (_, b) in zip(padded_flags, results, strict=True)]
            arrays = [
                self._batch(x) if flag else x.content
                for x, flag in zip(results, flags, strict=True)
            ]
            return arrays[: len(carry)], arrays[len(carry) :]

        while not (self._graph.has_exit_flag and flags[0]):
            init = [content for content, _ in carries]
            loop = self._make_loop(run_step, init, xs)
            if flags[: len(init)] == [is_batched for _, is_batched in carries]:
                results = loop.run(count, init, xs, range(len(flags)))
                return [
                    Binding(_swap_leading_axes(x) if flag and index >= len(init) else x, flag)
                    for index, (x, flag) in enumerate(zip(results, flags, strict=True))
                ]
            # A carry that leaves an iteration batched must enter the next one so.
            carries = [
                Binding(self._batch(x), True) if flag else x
                for x, flag in zip(carries, flags, strict=False)
            ]
        return None

    def _run_masked(self) -> list[Array]:
        """Run the iterations of each example. One that has none becomes a copy of another."""
        graph, size = self._graph, self._size
        init = [*map(self._batch, self._operands[: self._carry_count])]
        counts = p.cast(self._batch(self._count), _INT64)
        if not size:
            nodes = [graph.outputs[index] for index in self._indices[len(init) :]]
            return init + [np.zeros((0, graph.length, *x.shape), x.dtype) for x in nodes]
        is_active = init[0] if graph.has_exit_flag else counts > 0
        donor = p.reduce_max(p.where(is_active, np.arange(size), 0), (0,), False)

        def replace_inactive(x: Array) -> Array:
            return _select(is_active, x, p.gather(as_operand(get_data(x)), donor))

        self._operands = [
            Binding(replace_inactive(x), True) if is_batched else Binding(x)
            for x, is_batched in self._operands
        ]
        if graph.has_exit_flag:
            results = self._run_until_all_exit()
        elif graph.length > 1:
            results = self._run_counted(replace_inactive(counts))
        else:
            results = [*map(self._batch, self._run_unmasked(p.gather(counts, donor)) or ())]
        defaults = init + [np.zeros((), y.dtype) for y in results[len(init) :]]
        return [
            _select(is_active, x, default) for x, default in zip(results, defaults, strict=True)
        ]

    def _run_masked_step(
        self, is_active: Array, results: list[Any], inputs: list[Any], row: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Return `results` with the active examples advanced from `inputs`, and their ys."""
        constants = self._graph.split_operands(self._operands)[2]
        outputs = self._evaluate_body([Binding(x, True) for x in inputs + row] + constants)
        arrays = [*map(self._batch, outputs)]
        ys = [_select(is_active, y, np.zeros((), y.dtype)) for y in arrays[len(results) :]]
        return _select_all(is_active, arrays[: len(results)], results), ys

    def _run_until_all_exit(self) -> list[Array]:
        """Carry each example's result, and the inputs of its latest iteration."""
        count = self._carry_count

        def run_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results, inputs = carry[2 : 2 + count], carry[2 + count :]
            results, ys = self._run_masked_step(results[0], results, inputs, row)
            inputs = _select_all(results[0], results, inputs)
            return [ops.any(results[0]), carry[1] + 1, *results, *inputs], ys

        carries = [*map(self._batch, self._operands[:count])]
        init = [as_operand(ops.any(carries[0])), np.zeros((), _INT64), *carries, *carries]
        indices = [*range(2, 2 + count), *self._list_row_indices(len(init))]
        results = self._make_loop(run_step, init, []).run(self._count.content, init, [], indices)
        return results[:count] + [*map(_swap_leading_axes, results[count:])]

    def _run_counted(self, counts: Array) -> list[Array]:
        """Run the rows below `counts`. In place of a later row, an example repeats its last one."""
        graph, count = self._graph, self._carry_count
        carries, rows, _ = graph.split_operands(self._operands)
        row_indices = np.arange(graph.length)
        clamped = p.maximum(p.minimum(row_indices[:, None], counts - 1), 0)
        offsets = np.arange(self._size) * graph.length
        xs = [
            p.gather(p.reshape(x, (self._size * graph.length, *x.shape[2:])), clamped + offsets)
            if is_batched
            else p.gather(x, clamped)
            for x, is_batched in rows
        ]

        def run_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            *row, index = row
            results = carry[:count]
            inputs = carry[count:] or results  # in reverse, the inactive iterations come first
            results, ys = self._run_masked_step(index < counts, results, inputs, row)
            if graph.reverse:
                return results, ys
            return results + _select_all(index + 1 < counts, results, inputs), ys

        init = [*map(self._batch, carries)] * (1 if graph.reverse else 2)
        xs.append(row_indices)
        indices = [*range(count), *self._list_row_indices(len(init))]
        max_count = p.reduce_max(counts, (0,), False)
        results = self._make_loop(run_step, init, xs).run(max_count, init, xs, indices)
        return results[:count] + [*map(_swap_leading_axes, results[count:])]

    def _list_row_indices(self, carry_count: int) -> range:
        """Return the indices of the ys among the outputs of a loop with `carry_count` carries."""
        return range(carry_count, carry_count + len(self._indices) - self._carry_count)


def _swap_leading_axes(x: Array) -> Array:
    return p.transpose(x, (1, 0, *range(2, x.ndim)))


def _select(mask: Array, a: Array, b: Array) -> Array:
    """Choose between the examples of `a` and `b`."""
    return p.where(p.reshape(mask, (*mask.shape, *[1] * (a.ndim - 1))), a, b)


def _select_all(mask: Array, first: list[Any], second: list[Any]) -> list[Any]:
    return [_select(mask, a, b) for a, b in zip(first, second, strict=True)]
