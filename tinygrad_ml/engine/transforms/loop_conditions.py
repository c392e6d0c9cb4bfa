"""Finds the operands of a loop that eager code would pass a gradient to.

`tracing/gradient_conditions.py` describes the conditions. For most loops they follow from the tape
of the body. Where the data decides what runs, a reverse loop over booleans computes them.
"""

from collections.abc import Sequence
from typing import Any

from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.tracing.gradient_conditions import (
    NEVER,
    Condition,
    evaluate_condition,
    find_conditions,
    make_condition,
    merge_conditions,
)
from tinygrad_ml.engine.tracing.tracer import Tracer
from tinygrad_ml.engine.transforms.gradients import create_variable
from tinygrad_ml.engine.transforms.loop_body import Body, is_differentiable, trace_derived_body
from tinygrad_ml.engine.transforms.loop_tape import LoopCall
from tinygrad_ml.engine.value import make_node


def pull_back_conditions(
    loop: Any, outputs: list[Tracer], seeds: dict[int, Condition], *operands: Tracer
) -> list[Condition]:
    """Return the condition of each operand of the `Loop` `loop`, given those of its outputs."""
    body: Body = loop.body
    if _is_static(loop, operands[0]):
        return [NEVER, *_iterate_conditions(body, seeds, loop.graph.length)]
    if loop.graph.length == 1 and not body.carry_count and _has_static_loops(body):  # a branch
        flags = map(evaluate_condition, _iterate_conditions(body, seeds, 1))
        is_taken = operands[0] > 0
        return [NEVER, *[make_condition(flag & is_taken) for flag in flags]]
    return [NEVER, *_record_condition_loop(loop, outputs, seeds, operands)]


def _is_static(loop: Any, count: Tracer) -> bool:
    """Return whether every run of `loop` performs the same operations."""
    is_full = count.node.op == "constant" and count.node.static_params[0] == loop.graph.length
    return is_full and not loop.graph.has_exit_flag and _has_static_loops(loop.body)


def _has_static_loops(body: Body) -> bool:
    tape = body.list_tape(range(len(body.outputs)))
    return all(_is_static(x._op.loop, x._saved[0]) for x in tape if isinstance(x._op, LoopCall))


def _pull_back_once(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Condition]
) -> list[Condition]:
    """Return the conditions of the `inputs` of one iteration, given the `seeds` of `outputs`."""
    roots: dict[Any, Condition] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        if is_differentiable(output):
            roots[output] = merge_conditions(roots.get(output, NEVER), seed)
    order = topological_order(make_node(0.0, None, (*roots,)), filter(is_differentiable, inputs))
    conditions = find_conditions(order, roots)
    return [conditions.get(x, NEVER) if is_differentiable(x) else NEVER for x in inputs]


def _iterate_conditions(body: Body, seeds: dict[int, Condition], length: int) -> list[Condition]:
    """Pull `seeds` back through `length` iterations. The carries' conditions soon repeat."""
    inputs, outputs = ([slot.variable for slot in slots] for slots in (body.inputs, body.outputs))
    count, all_seeds = body.carry_count, [seeds.get(index, NEVER) for index in range(len(outputs))]
    states, totals = [all_seeds[:count]], [NEVER] * (len(inputs) - count)
    while len(states) <= length:
        conditions = _pull_back_once(inputs, outputs, states[-1] + all_seeds[count:])
        totals = [*map(merge_conditions, totals, conditions[count:], strict=True)]
        if conditions[:count] in states:
            start = states.index(conditions[:count])
            return states[start + (length - start) % (len(states) - start)] + totals
        states.append(conditions[:count])
    return states[-1] + totals


def _record_condition_loop(
    loop: Any, outputs: list[Tracer], seeds: dict[int, Condition], operands: Sequence[Tracer]
) -> list[Condition]:
    body: Body = loop.body
    count, rows, constants = loop.get_reverse_operands(outputs, operands)
    active = sorted(loop.find_active_inputs(seeds))
    carry_indices = [index for index in active if index < body.carry_count]
    row_seeds = {i: evaluate_condition(x) for i, x in seeds.items() if i >= body.carry_count}

    def run_step(flags: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        inputs, carry_count = [*row, *constants], len(carry_indices)
        with override_mode(recording=True):
            for index in active:
                inputs[index] = create_variable(inputs[index])
            results = loop.evaluate_body(inputs, (*carry_indices, *row_seeds))
        step_seeds = [*map(make_condition, (*flags[:carry_count], *row_seeds.values()))]
        conditions = _pull_back_once(inputs, results, step_seeds)
        new_flags = [evaluate_condition(conditions[index]) for index in active]
        totals = zip(flags[carry_count:], new_flags[carry_count:], strict=True)
        return new_flags[:carry_count] + [total | flag for total, flag in totals], []

    init = [
        evaluate_condition(seeds.get(i, NEVER) if i in carry_indices else NEVER) for i in active
    ]
    reverse_loop = loop.make_reverse_loop(trace_derived_body(run_step, init, rows, False))
    flags = dict(zip(active, reverse_loop.run(count, init, rows, range(len(init))), strict=True))
    return [make_condition(flags.get(index, False)) for index in range(len(body.inputs))]
