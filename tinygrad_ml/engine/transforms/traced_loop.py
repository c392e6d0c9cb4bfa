"""A traced loop as one differentiable operation. Its VJP is another such loop, in reverse.

The body of the reverse loop evaluates the traced body again from the saved carries, and
backpropagates through that. So the user's function is not called again.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.node import get_residuals
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.loop import UNBOUNDED_LENGTH, LoopGraph
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.gradients import (
    CompositePrimitive,
    create_variable,
    find_descendants,
    get_residual_values,
    has_differentiable_rules,
)
from tinygrad_ml.engine.transforms.loop_body import Body, is_differentiable, trace_derived_body
from tinygrad_ml.engine.transforms.loop_conditions import pull_back_conditions
from tinygrad_ml.engine.transforms.loop_tape import (
    LoopCall,
    OutputCotangents,
    make_joint_primitive,
    make_output_value,
)
from tinygrad_ml.engine.transforms.replay import Binding
from tinygrad_ml.engine.value import Value, as_value, make_node

_INT64 = np.dtype(np.int64)


class Loop:
    """A loop over `body`. `LoopGraph` describes the other arguments.

    With `has_exit_flag`, the second carry must count the iterations from 0.
    """

    def __init__(
        self, body: Body, length: int, reverse: bool = False, has_exit_flag: bool = False
    ) -> None:
        self.body = body
        inputs, outputs = ([slot.node for slot in slots] for slots in (body.inputs, body.outputs))
        rows = slice(body.carry_count, len(inputs) - len(body.constants))
        self.graph = LoopGraph(
            nodes=body.trace.nodes,
            carry_inputs=inputs[: rows.start],
            carry_outputs=outputs[: rows.start],
            row_inputs=inputs[rows],
            constant_inputs=inputs[rows.stop :],
            row_outputs=[] if length == UNBOUNDED_LENGTH else outputs[rows.start :],
            length=length,
            reverse=reverse,
            has_exit_flag=has_exit_flag,
            counter_index=1 if has_exit_flag else None,
        )

    @cached_property
    def has_differentiable_rules(self) -> bool:
        tape = self.body.list_tape(range(len(self.body.outputs)))
        return all(map(has_differentiable_rules, tape))

    def run(
        self, count: Any, init: Sequence[Any], rows: Sequence[Any], output_indices: Iterable[int]
    ) -> list[Any]:
        """Run the loop in the program that traced its body, and return some of its outputs."""
        indices = [*output_indices]
        outputs = self.apply([count, *init, *rows, *self.body.constants], indices)
        return [outputs[index] for index in indices]

    def apply(self, operands: Sequence[Any], output_indices: Sequence[int]) -> dict[int, Any]:
        """Return some outputs, by index, given the operands of a `loop` node."""
        if mode.trace is None:
            return self._iterate(operands, output_indices)
        trace: Any = mode.trace
        data = [trace.to_tracer(get_data(x)) for x in operands]
        args = (trace.cast(data[0].node, _INT64), *[x.node for x in data[1:]])
        node = trace.add_node(Node("loop", args, (self.graph,), (), _INT64))
        trace.loops[node] = self
        tracers = [
            Tracer(trace.add_node(self.graph.make_output(node, index)), trace)
            for index in range(len(self.graph.outputs))
        ]
        outputs: dict[int, Any] = {i: tracers[i].__copy__() for i in output_indices}
        if mode.recording:
            op = make_joint_primitive(
                LoopCall, "loop", len(operands), partial(self._compute_vjp, tracers)
            )
            op.loop, op.is_differentiable = self, self.has_differentiable_rules
            op.pull_back_condition = partial(pull_back_conditions, self, tracers)
            inputs = tuple([x if is_differentiable(x) else None for x in operands])
            joint = make_node(trace.to_tracer(Tracer(node, trace)), op, inputs, tuple(data))
            for index in filter(self.body.has_gradient, output_indices):
                outputs[index] = make_output_value(joint, tracers[index])
        return outputs

    def evaluate_body(self, operands: Sequence[Any], output_indices: Iterable[int]) -> list[Any]:
        bindings = self.body.evaluate([*map(Binding, operands)], output_indices, _apply_unbatched)
        return [binding.content for binding in bindings]

    def _iterate(self, operands: Sequence[Any], output_indices: Sequence[int]) -> dict[int, Any]:
        """Run the iterations in Python, on arrays and Values."""
        graph, carry_count = self.graph, self.body.carry_count
        carry, rows, constants = graph.split_operands(operands[1:])
        columns: dict[int, list[Any]] = {i: [] for i in output_indices if i >= carry_count}
        direction = -1 if graph.reverse else 1
        for index in range(int(operands[0]))[::direction]:
            if graph.has_exit_flag and not carry[0]:
                break
            inputs = [*carry, *[x[index] for x in rows], *constants]
            results = self.evaluate_body(inputs, (*range(carry_count), *columns))
            carry = results[:carry_count]
            for column, result in zip(columns.values(), results[carry_count:], strict=True):
                column.append(result)
        outputs = dict(enumerate(carry))
        for index, column in columns.items():
            node = graph.outputs[index]
            outputs[index] = np.zeros((graph.length - len(column), *node.shape), node.dtype)
            if column:
                outputs[index] = primitives.join(ops.stack(column[::direction]), outputs[index], 0)
        return outputs

    def make_reverse_loop(self, body: Body) -> Loop:
        return Loop(body, self.graph.length, not self.graph.reverse)

    def get_reverse_operands(
        self, outputs: Sequence[Tracer], operands: Sequence[Any], joint: Value | None = None
    ) -> tuple[Any, list[Any], list[Any]]:
        """Return the iteration count, the rows and the constants that repeat each iteration.

        The rows are the saved carries, which are children of `joint`, and then the loop's own.
        """
        if self.graph.length == UNBOUNDED_LENGTH:
            raise make_compile_error(
                "the gradient of while_loop needs memory for each iteration, but max_steps is "
                "None. Pass max_steps=, or run the loop under tg.no_grad()."
            )
        _, rows, constants = self.graph.split_operands(operands[1:])
        saved = [
            make_output_value(joint, outputs[index])
            if joint is not None and self.body.has_gradient(index)
            else outputs[index]
            for index in range(len(outputs) - self.body.carry_count, len(outputs))
        ]
        counter_index = self.graph.counter_index
        return (
            operands[0] if counter_index is None else outputs[counter_index],
            saved + rows,
            constants,
        )

    def find_active_inputs(self, output_indices: Iterable[int]) -> set[int]:
        """Return the inputs that receive a cotangent from some outputs, in some iteration."""
        indices = set(output_indices)
        while True:
            inputs = self.body.find_used_inputs(indices)
            carries = {index for index in inputs | indices if index < self.body.carry_count}
            if carries <= indices:
                return inputs | carries
            indices |= carries

    def _compute_vjp(
        self, outputs: list[Tracer], grad: OutputCotangents, joint: Any, *operands: Any
    ) -> list[Any]:
        """Record the reverse loop. Return each operand's cotangent, or None if it has none."""
        body, cotangents = self.body, grad.cotangents
        uses_values = isinstance(joint, Value)
        keeps_graph = uses_values and mode.recording
        if not keeps_graph:
            operands = tuple(map(get_data, operands))
            cotangents = {index: get_data(x) for index, x in cotangents.items()}
        count, rows, constants = self.get_reverse_operands(
            outputs, operands, joint if keeps_graph else None
        )
        active = sorted(self.find_active_inputs(cotangents))
        carry_indices = [index for index in active if index < body.carry_count]
        row_indices = [index for index in active if body.carry_count <= index < len(rows)]
        constant_indices = [index for index in active if index >= len(rows)]
        seeded_rows = [index for index in cotangents if index >= body.carry_count]

        def make_zeros(index: int) -> Any:
            return np.zeros(body.inputs[index].node.shape, body.inputs[index].node.dtype)

        def run_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            seeds = dict(zip(carry_indices, carry, strict=False))
            seeds |= zip(seeded_rows, row[len(rows) :], strict=False)
            inputs = [*row[: len(rows)], *constants]
            saved_results = row[len(rows) + len(seeded_rows) :]
            grads = self._backpropagate(inputs, active, seeds, saved_results, keeps_graph)
            totals = zip(constant_indices, carry[len(carry_indices) :], strict=True)
            next_carry, ys = (
                [grads[i] if i in grads else make_zeros(i) for i in indices]
                for indices in (carry_indices, row_indices)
            )
            return next_carry + [x + grads[i] if i in grads else x for i, x in totals], ys

        # The reverse loop carries the carries' cotangents, and a sum for each constant.
        init = [cotangents[i] if i in cotangents else make_zeros(i) for i in carry_indices]
        init += map(make_zeros, constant_indices)
        xs = [*rows, *[cotangents[index] for index in seeded_rows]]
        xs += [outputs[index] for index in body.checked_indices]
        with override_mode(recording=keeps_graph):
            loop = self.make_reverse_loop(trace_derived_body(run_step, init, xs, keeps_graph))
            results = loop.run(count, init, xs, range(len(active)))
        if uses_values:
            results = [*map(as_value, results)]
        grads = dict(zip((*carry_indices, *constant_indices, *row_indices), results, strict=True))
        return [grads.get(index) for index in range(-1, len(body.inputs))]

    def _backpropagate(
        self,
        inputs: list[Any],
        active_indices: list[int],
        seeds: dict[int, Any],
        saved_results: list[Any],
        keeps_graph: bool,
    ) -> dict[int, Any]:
        """Return the cotangents of one iteration's inputs, given the `seeds` of its outputs."""
        with override_mode(recording=True):
            for index in active_indices:
                inputs[index] = create_variable(inputs[index])
            results = self.evaluate_body(inputs, (*seeds, *self.body.checked_indices))
        for result, saved in zip(results[len(seeds) :], saved_results, strict=True):
            _check_repeated_call(result, saved)
        roots = tuple([x if is_differentiable(x) else None for x in results[: len(seeds)]])
        op = make_joint_primitive(
            CompositePrimitive, "outputs", len(roots), lambda *_: [*seeds.values()]
        )
        root = make_node(0.0, op, roots, tuple(map(get_data, results[: len(seeds)])))
        order = topological_order(root, filter(is_differentiable, inputs))
        active_nodes = find_descendants(order, [inputs[index] for index in active_indices])
        get_arguments = get_residual_values if keeps_graph else get_residuals
        grads = backpropagate(order, np.ones(()), active_nodes, get_arguments)
        return {index: grads[inputs[index]] for index in active_indices if inputs[index] in grads}


def _apply_unbatched(op: Any, operands: list[Binding], params: tuple[Any, ...], _: Any) -> Binding:
    contents = [operand.content for operand in operands]
    if isinstance(op, Loop):
        return Binding({index: Binding(x) for index, x in op.apply(contents, *params).items()})
    return Binding(op(*contents, *params))


def _check_repeated_call(result: Any, saved: Any) -> None:
    message = (
        "a user's primitive in scan, cond or while_loop returned another result, {}, when the "
        "gradient repeated the call. Pass random numbers and other state to it as inputs."
    )
    is_equal = (result == saved) | ((result != result) & (saved != saved))
    primitives.check(result, is_equal, RuntimeError, message)
