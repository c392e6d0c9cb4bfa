"""`scan`, `cond` and `while_loop` become `Loop` and `If`."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.export.runtimes import BATCH_SIZES, ONNXRUNTIME_PYTHON, draw_normal

WEIGHT = tg.Value(draw_normal(3, 3))
# At 0.01, a while_loop has no iterations, and the reference evaluator cannot stack zero rows.
SCALES = (3, -3, 0.01) if ONNXRUNTIME_PYTHON else (3, -3)


def scan_time(x, reverse=False):
    def run_step(carry, row):
        state = tg.tanh(carry @ WEIGHT + row)
        return state, {"state": state, "mean": state.mean()}

    return tg.scan(run_step, np.zeros((len(x), 3), np.float32), x.swapaxes(0, 1), reverse=reverse)


def halve_until_small(x, max_steps=None):
    def halve(carry):
        return carry[0] / 2, carry[1] + 1

    return tg.while_loop(lambda carry: abs(carry[0]).max() > 1, halve, (x, 0), max_steps=max_steps)


def branch(x):
    return tg.cond(x.sum() > 0, lambda x: (x @ WEIGHT, 1), lambda x: (tg.sin(x), 2), x)


PROGRAMS = {
    "scan": (scan_time, "Loop"),
    "reverse scan": (lambda x: scan_time(x, reverse=True), "Loop"),
    "scan over the batch": (lambda x: tg.scan(lambda c, r: (c + r, c * r), x[0], x), "Loop"),
    "scan without rows": (lambda x: tg.scan(lambda c, _: (tg.sin(c), c), x, length=3), "Loop"),
    "nested scan": (
        lambda x: tg.scan(lambda c, _: (c + scan_time(c)[0][:, None], None), x, length=2),
        "Loop",
    ),
    "gradient of scan": (tg.grad(lambda x: scan_time(x)[1]["state"].sum()), "Loop"),
    "while_loop": (halve_until_small, "Loop"),
    "gradient of while_loop": (tg.grad(lambda x: halve_until_small(x, 9)[0].sum()), "Loop"),
    "cond": (branch, "If"),
    "cond in scan": (lambda x: tg.scan(lambda c, _: (branch(c)[0], None), x, length=3), "Loop"),
    "gradient of cond": (tg.grad(lambda x: branch(x)[0].sum()), "Loop"),
    "cond in vmap": (tg.vmap(branch), "If"),
    "while_loop in vmap": (tg.vmap(halve_until_small), "Loop"),
    "scan in vmap": (tg.vmap(lambda x: scan_time(x[None])), "Loop"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_eager_code(name, export):
    function, op_type = PROGRAMS[name]
    file = export(function, draw_normal(4, 4, 3))
    assert op_type in file.op_types
    for size in BATCH_SIZES:
        for scale in SCALES:
            file.assert_matches(function, scale * draw_normal(size, 4, 3))


def test_node_count_does_not_grow_with_the_sequence(export):
    short, long = (export(scan_time, draw_normal(2, length, 3)) for length in (7, 700))
    assert short.op_types == long.op_types


def test_branch_that_is_not_taken_does_not_run(export):
    def function(index):
        return tg.cond(index[0] < 3, lambda: WEIGHT[index], lambda: WEIGHT[index * 0])

    export(function, np.array([0])).assert_matches(function, np.array([7, 9]))


def test_reaching_max_steps_fails(export):
    file = export(lambda x: halve_until_small(x, 3), draw_normal(1, 2))
    assert file.run(np.full((1, 2), 8, np.float32))[1] == 3
    with pytest.raises(RuntimeError, match="out of (data )?bounds"):
        file.run(np.full((1, 2), 9, np.float32))


def test_body_that_changes_python_state_is_refused(export):
    factors = [1.0]

    def run_step(carry, _):
        factors.append(2 * factors[-1])
        return carry * factors[-1], None

    with pytest.raises(tg.CompileError, match="cannot export to ONNX: the body .* Python state"):
        export(lambda x: tg.scan(run_step, x, length=3), draw_normal(1, 2))
    assert factors == [1.0]


def test_refusal_in_a_body_names_its_line(export):
    def run_step(carry, _):
        carry = tg.gammaln(carry)
        return carry + 1, None

    with pytest.raises(tg.CompileError, match=r"'gammaln'.*\n  at .*carry = tg.gammaln\(carry\)"):
        export(lambda x: tg.scan(run_step, x, length=3), draw_normal(1, 2))
