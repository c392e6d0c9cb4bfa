"""An in-place change to a traced array gives NumPy's result, or raises while a view exists."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tests.engine.op_samples import CASES, NOT_IN_NUMPY

X = np.arange(9.0).reshape(3, 3)


def change_operands_of_views(function, *inputs):
    copies = [x * 1.0 for x in inputs]
    results = function(copies)
    for copy in copies:
        copy += 1
    return results


def assert_matches_eager_or_raises(label, function, *inputs):
    try:
        actual = tg.vmap(function)(*[x[None] for x in inputs])
    except tg.CompileError as error:
        assert "shares its memory" in str(error)
    else:
        for a, b in zip(tg.tree_leaves(actual), tg.tree_leaves(function(*inputs)), strict=True):
            assert_allclose(1.0 * a[0], 1.0 * b, atol=1e-9, err_msg=label)


def test_every_numpy_result_sees_a_change_as_in_eager_code_or_raises():
    for case in CASES:
        if case.name in {*NOT_IN_NUMPY, "array"} - {"index"} or not case.is_compilable:
            continue
        assert_matches_eager_or_raises(
            str(case),
            lambda *inputs, case=case: change_operands_of_views(
                lambda copies: case.call(case.get_function(np), copies), *inputs
            ),
            *case.make_inputs(),
        )


@pytest.mark.parametrize(
    "make_view",
    [
        lambda x: x.T[0][None],
        lambda x: x.diagonal(),
        lambda x: x.real,
        np.real,
        lambda x: np.linalg.matrix_power(x, 1),
        lambda x: np.meshgrid(x[0], x[1], copy=False)[0],
    ],
)
def test_further_views_see_a_change_or_raise(make_view):
    assert_matches_eager_or_raises(
        "", lambda x: change_operands_of_views(lambda copies: make_view(*copies), x), X
    )


def test_array_can_be_changed_once_its_views_are_gone():
    def integrate(x):
        position, velocity = x.copy(), x @ x[0]
        for _ in range(2):
            velocity += (position[:, None] - position).sum((1, 2))
            position -= 0.1 * position.T @ np.diag(velocity)
        return position

    assert_allclose(tg.jit(integrate)(X), integrate(X))


@pytest.mark.parametrize("transform", [tg.jit, tg.vmap], ids=["jit", "vmap"])
def test_view_of_an_argument_cannot_be_changed(transform):
    def change_row(x):
        x = x[None][0]
        x += 1
        return x

    with pytest.raises(tg.CompileError, match="is an argument"):
        transform(change_row)(X)
