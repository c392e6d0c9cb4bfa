"""scan, cond and while_loop, eager and compiled, against Python loops and finite differences."""

import _thread
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tests.engine.transforms.loop_reference import assert_trees_close, loop_map, python_scan
from tinygrad_ml import nn, optim
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook
from tinygrad_ml.viz.diagram_builder import build_diagram

XS = np.random.default_rng(0).normal(size=(5, 3))
W = np.random.default_rng(1).normal(size=(3, 3)) / 2


@pytest.fixture(params=["eager", "compiled"])
def transform(request):
    return tg.jit if request.param == "compiled" else lambda function: function


def to_array(x):
    return x.numpy() if isinstance(x, tg.Value) else np.asarray(x)


def estimate_gradient(function, x, step=1e-6):
    offsets = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [to_array(function(x + e)) - to_array(function(x - e)) for e in offsets]
    return np.reshape(slopes, x.shape) / (2 * step)


def run_rnn(w, xs, reverse=False):
    def step(h, x):
        h = tg.tanh(h @ w + x)
        return h, h * x

    h, ys = tg.scan(step, np.zeros(3), xs, reverse=reverse)
    return h.sum() + (ys * XS).sum()


def run_nested_scans(w, xs):
    def step(h, x):
        h, ys = tg.scan(lambda c, row: (tg.sin(c * row + x), c.sum()), h, w)
        return h, ys

    return (tg.scan(step, xs[0], xs)[1] ** 2).sum()


def run_tree_carry(w, xs):
    def step(carry, x):
        a, b = carry["pair"]
        a = tg.logaddexp(a @ w, x["row"]) * w[carry["index"] % 3]
        return {"index": carry["index"] + 1, "pair": (b, tg.cos(a))}, None

    carry, _ = tg.scan(step, {"pair": (np.ones(3), xs[1]), "index": 0}, {"row": xs})
    return (carry["pair"][0] * carry["pair"][1]).sum()


def run_branches(w, xs):
    def step(h, x):
        return tg.cond(x[0] > 0, lambda h: tg.sin(h @ w) * tg.sqrt(x[0]), lambda h: h * x, h), None

    return (tg.scan(step, np.ones(3), xs)[0] ** 2).sum()


def run_until_large(w, xs):
    def grow(h):
        return h * 1.3 + tg.tanh(h @ w) ** 2

    return tg.while_loop(lambda h: h.sum() < 20, grow, xs[0] ** 2, max_steps=40).sum()


def run_inner_gradient(w, xs):
    def step(q, x):
        return q - 0.1 * tg.grad(lambda q: tg.tanh(q @ w + x).sum())(q), None

    return (tg.scan(step, xs[0], xs)[0] ** 2).sum()


PROGRAMS = [
    run_rnn,
    lambda w, xs: run_rnn(w, xs, reverse=True),
    run_nested_scans,
    run_tree_carry,
    run_branches,
    run_until_large,
    run_inner_gradient,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_match_finite_differences(program, transform):
    def compute_loss(pair):
        return program(*pair)

    loss, (w_grad, xs_grad) = transform(tg.value_and_grad(compute_loss))((W, XS))
    assert_allclose(to_array(loss), to_array(program(W, XS)))
    assert_allclose(w_grad, estimate_gradient(lambda w: program(w, XS), W), 1e-5, 1e-7)
    assert_allclose(xs_grad, estimate_gradient(lambda xs: program(W, xs), XS), 1e-5, 1e-7)


@pytest.mark.parametrize("program", PROGRAMS)
def test_second_derivatives_match_finite_differences(program, transform):
    def compute_slope(w):
        w_grad, xs_grad = tg.grad(lambda pair: program(*pair))((w, XS + w[0] / 100))
        return (w_grad * W).sum() + (xs_grad**2).sum()

    actual = transform(tg.grad(compute_slope))(W)
    assert_allclose(actual, estimate_gradient(compute_slope, W), 1e-5, 1e-6)


def test_compiled_jvp_and_hessian_match_eager_ones():
    def differentiate(w):
        return tg.jvp(lambda w: run_rnn(w, XS), (w,), (W,))[1], tg.hessian(
            lambda v: run_rnn(W * v, XS)
        )(w[0])

    for actual, expected in zip(tg.jit(differentiate)(W), differentiate(W), strict=True):
        assert_allclose(to_array(actual), to_array(expected))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_matches_a_python_loop(transform, reverse):
    def step(carry, x):
        return carry * 0.5 + x, carry

    actual = transform(lambda xs: tg.scan(step, np.ones(3), xs, reverse=reverse))(XS)
    expected = python_scan(step, np.ones(3), XS, reverse=reverse)
    assert_allclose(actual[0], expected[0])
    assert_allclose(actual[1], expected[1])


def test_outputs_keep_their_dtypes_and_shapes(transform):
    def step(count, x):
        return count + 1, (count, x[0] > 0, x.astype(np.float32), x[:0], 2.5)

    count, ys = transform(lambda xs: tg.scan(step, 0, xs))(XS)
    expected = (np.arange(5), XS[:, 0] > 0, XS.astype(np.float32), XS[:, :0], np.full(5, 2.5))
    assert count == 5
    for actual, column in zip(ys, expected, strict=True):
        assert_array_equal(actual, column, strict=True)


def test_an_in_place_update_of_the_carry_changes_neither_init_nor_ys(transform):
    def step(total, x):
        total += x
        return total, total

    init = np.zeros(3)
    assert_allclose(transform(lambda xs: tg.scan(step, init, xs)[1])(XS), XS.cumsum(0))
    assert not init.any()


def test_detach_stops_the_gradient(transform):
    def compute_loss(w):
        return tg.scan(lambda c, _: (c + w * w.detach(), None), 0.0, length=4)[0]

    assert transform(tg.grad(compute_loss))(3.0) == 12.0


def train_stateful_model(scan, transform):
    tg.seed(0)
    cell = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh())
    unused_head = nn.Linear(3, 1)
    parameters = [*cell.parameters(), *unused_head.parameters()]
    optimizer = optim.SGD(parameters, lr=0.1, weight_decay=0.1)

    @transform
    def run_step(xs):
        h, _ = scan(lambda h, x: (cell(h + x + tg.randn(3)), unused_head(h)), np.zeros((4, 3)), xs)
        optimizer.zero_grad()
        (h**2).mean().backward()
        optimizer.step()

    for _ in range(3):
        run_step(np.sin(np.arange(60.0)).reshape(5, 4, 3))
    return [*cell.state_dict().values(), *unused_head.state_dict().values(), tg.rand()]


def test_modules_buffers_and_random_draws_match_a_python_loop(transform):
    expected = train_stateful_model(python_scan, lambda function: function)
    for actual, array in zip(train_stateful_model(tg.scan, transform), expected, strict=True):
        assert_allclose(to_array(actual), to_array(array), 1e-4, 1e-5)


class Recurrent(nn.Module):
    def __init__(self, scan):
        self.scan, self.cell, self.head = scan, nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        def step(h, row):
            return tg.tanh(self.cell(h) + row), None

        return self.head(self.scan(step, np.zeros((len(x), 3)), x.transpose(1, 0, 2))[0])


@pytest.mark.filterwarnings("error")
def test_fit_matches_a_python_loop():
    x = np.random.default_rng(0).normal(size=(20, 4, 3))
    weights = []
    for scan, is_compiled in ((tg.scan, True), (python_scan, False)):
        tg.seed(0)
        model = Recurrent(scan)
        tg.fit(model, x, x[:, 0, :1], loss=nn.mse_loss, epochs=3, batch_size=8, jit=is_compiled)
        weights.append(model.cell.weight.numpy())
    assert_allclose(*weights, 1e-4, 1e-6)


@pytest.mark.parametrize("program", [run_rnn, run_branches, run_until_large])
def test_gradcheck_passes(program):
    assert tg.gradcheck(program, W, XS)


def test_the_program_size_does_not_depend_on_the_length():
    def compute_loss(w, xs):
        return tg.scan(lambda h, x: (tg.tanh(h @ w + x), None), np.zeros(3), xs)[0].sum()

    node_counts = []
    token = compilation_hook.set(lambda graph, *_: node_counts.append(len(graph.nodes)))
    try:
        for length in (10, 2000):
            xs = np.resize(XS, (length, 3))
            assert_allclose(tg.jit(tg.grad(compute_loss))(W, xs), tg.grad(compute_loss)(W, xs))
    finally:
        compilation_hook.reset(token)
    assert node_counts[0] == node_counts[-1]


def test_a_failed_iteration_changes_no_value():
    table, total = tg.Value(np.arange(3.0)), tg.Value(0.0, requires_grad=False)

    def step(carry, index):
        total.data = total.data + table[index].data + 0 * tg.rand().data
        return carry, None

    run_loop = tg.jit(lambda indices: tg.scan(step, None, indices))
    tg.seed(0)
    expected_draw = tg.rand().item()
    tg.seed(0)
    with pytest.raises(IndexError):
        run_loop(np.array([1, 2, 7, 1]))
    assert (total.item(), tg.rand().item()) == (0.0, expected_draw)
    run_loop(np.array([1, 2, 2, 1]))
    assert total.item() == 6.0


def test_cond_runs_one_branch_only(transform):
    table, count = tg.Value(np.arange(3.0)), tg.Value(0.0, requires_grad=False)

    def look_up(index):
        count.data = count.data + 1
        return table[index]

    run = transform(lambda index: tg.cond(index < 3, look_up, lambda _: -1.0, index))
    assert [float(to_array(run(np.array(index)))) for index in (2, 9, 1)] == [2.0, -1.0, 1.0]
    assert count.item() == 2


def test_while_loop_stops_before_an_invalid_iteration(transform):
    def add_rows(xs, count):
        def add_row(carry):
            return carry[0] + 1, carry[1] + xs[carry[0]]

        return tg.while_loop(lambda carry: carry[0] < count, add_row, (0, np.zeros(3)))[1]

    run = transform(add_rows)
    for count in (5, 0, 2):
        assert_allclose(run(XS, np.array(count)), XS[:count].sum(0))


def test_max_steps_raises_only_if_the_condition_is_still_true(transform):
    run = transform(lambda x: tg.while_loop(lambda x: x < 8, lambda x: 2 * x, x, max_steps=3))
    assert run(np.array(1.0)) == 8
    with pytest.raises(RuntimeError, match="max_steps=3"):
        run(np.array(0.5))


def test_a_keyboard_interrupt_ends_a_compiled_while_loop():
    run = tg.jit(lambda x: tg.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    assert run(np.array(-1.0)) == -1
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        run(np.array(1.0))
    timer.join()


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda x: tg.scan(lambda c, x: (c + x, None), 0.0, x), ValueError, r"init, shape \(\)"),
        (lambda x: tg.scan(lambda c, x: ((c, c), None), 0.0, x), ValueError, "structure"),
        (lambda x: tg.scan(lambda c, x: (None, None), 0.0, x), ValueError, "structure"),
        (lambda x: tg.scan(lambda c, x: (x, None), None, x), ValueError, "structure"),
        (lambda x: tg.scan(lambda c, x: c, 0.0, x), TypeError, "a pair"),
        (lambda x: tg.scan(lambda c, x: (c, x), 0.0, (x, x[1:])), ValueError, r"\[5, 4\]"),
        (lambda x: tg.scan(lambda c, x: (c, x), 0.0, [1, 2]), ValueError, "np.array"),
        (lambda x: tg.scan(lambda c, x: (c, x), 0.0), ValueError, "xs or length"),
        (lambda x: tg.cond(x > 0, abs, abs, x), ValueError, "one element"),
    ],
)
def test_invalid_arguments_raise(transform, function, error_type, message):
    with pytest.raises(error_type, match=message):
        transform(function)(XS)


def test_compiled_branches_must_agree():
    with pytest.raises(ValueError, match="false_function"):
        tg.jit(lambda x: tg.cond(x[0, 0] > 0, lambda: x, lambda: x[0]))(XS)


def count_in_python(xs):
    count = 0

    def step(carry, x):
        nonlocal count
        count += 1
        return carry + count, None

    return tg.scan(step, 0.0, xs)[0]


def append_to_list(xs):
    rows = []
    tg.scan(lambda carry, x: (carry, rows.append(x)), None, xs)
    return len(rows)


def advance_iterator(xs):
    numbers = iter(range(100))
    return tg.scan(lambda carry, x: (carry + next(numbers), None), 0.0, xs)[0]


def update_outer_array(xs):
    total = xs[0] * 2

    def step(carry, x):
        total[0] = total[0] + x[0]
        return carry + total[0], None

    return tg.scan(step, 0.0, xs)[0]


def differentiate_through_carry(xs):
    w = tg.Value(xs[0, 0])
    return tg.scan(lambda c, x: (c * w, tg.gradients(c * w, [w])[0]), 1.0, xs)[1]


def call_backward_in_body(xs):
    w = tg.Value(xs[0])
    return tg.scan(lambda c, x: (c, (w * x).sum().backward()), None, xs)


def differentiate_unbounded_loop(xs):
    return tg.grad(lambda x: tg.while_loop(lambda x: x < 9, lambda x: x * x + 1, x))(xs[0, 0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (count_in_python, "Python state"),
        (append_to_list, "Python state"),
        (advance_iterator, "cannot be checked"),
        (update_outer_array, "in place"),
        (differentiate_through_carry, "through the carry"),
        (call_backward_in_body, r"\.grad"),
        (differentiate_unbounded_loop, "max_steps"),
    ],
)
def test_a_body_that_would_differ_from_eager_code_is_rejected(function, message):
    function(XS)
    with pytest.raises(tg.CompileError, match=message):
        tg.jit(function)(XS)


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_gradient_repeats_only_a_deterministic_primitive(is_nested):
    def compute_gradient(forward):
        operation = tg.primitive(forward, lambda grad, out, x: grad * out, shape=lambda s: s)

        def step(c, x):
            return tg.cond(x > -9, operation, abs, c * x) if is_nested else operation(c * x), None

        return tg.grad(lambda c, xs: tg.scan(step, c, xs)[0])

    expected = compute_gradient(np.exp)(0.5, XS[:, 0])
    assert_allclose(tg.jit(compute_gradient(np.exp))(0.5, XS[:, 0]), expected)
    rng = np.random.default_rng(0)
    with pytest.raises(RuntimeError, match="another result"):
        tg.jit(compute_gradient(lambda x: np.exp(x) * rng.random()))(0.5, XS[:, 0])


def test_a_drawing_folds_a_scan_but_not_what_it_captures():
    rate = tg.Value(0.5, label="w").exp()
    svg = tg.draw(2 * tg.scan(lambda c, _: (tg.sin(c * rate), None), 1.0, length=6)[0]).svg()
    assert svg.count('class="node') == 4
    assert "exp(w)" in svg and "= scan(" in svg


@pytest.mark.parametrize("has_computed_input", [False, True])
def test_a_drawing_folds_each_result_of_a_scan(has_computed_input):
    w = tg.Value(0.5, label="w")
    rate = w.exp() if has_computed_input else w
    carry, ys = tg.scan(lambda c, _: (tg.sin(c * rate), c * rate), 1.0, length=6)
    loss = carry * ys.sum()
    svg = tg.draw(loss).svg()
    assert svg.count('class="node') == 5 + has_computed_input
    assert ").carry" in svg and ").ys" in svg
    (box,) = (box for box in build_diagram(loss, None, "operations", 100).boxes if box.name == "w")
    assert_allclose(box.grad, tg.gradients(loss, [w])[0].item())


@pytest.mark.parametrize("program", PROGRAMS)
def test_vmap_of_control_flow_matches_a_loop_over_examples(program, transform):
    batch = np.stack([XS, -1.5 * XS])

    def differentiate(batch):
        total = tg.grad(lambda w: tg.vmap(program, (None, 0))(w, batch).sum())(W)
        return tg.vmap(tg.grad(program), (None, 0))(W, batch), total

    expected = np.stack([tg.grad(program)(W, xs) for xs in batch])
    per_example, total = transform(differentiate)(batch)
    assert_allclose(per_example, expected, atol=1e-12)
    assert_allclose(total, expected.sum(0), atol=1e-12)


def test_vmap_in_a_body_matches_batched_code(transform):
    def compute_loss(w, vectorize):
        def step(h, x):
            return vectorize(lambda row: tg.tanh(row @ w + x))(h), None

        return tg.scan(step, XS, XS)[0].sum()

    actual = transform(lambda w: tg.grad(compute_loss)(w, tg.vmap))(W)
    assert_allclose(actual, tg.grad(compute_loss)(W, lambda function: function))


def test_cond_in_vmap_applies_the_writes_of_the_selected_branch(transform):
    counts = tg.Value(np.zeros(5), requires_grad=False)

    def count_positive(count, x):
        def increment():
            count.data = count.data + 1

        return tg.cond(x > 0, increment, lambda: None)

    transform(lambda xs: tg.vmap(count_positive)(counts, xs))(XS[:, 0])
    assert_array_equal(counts.data, XS[:, 0] > 0)


def count_collatz_steps(start):
    def advance(carry):
        n, step_count = carry
        return tg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), step_count + 1

    return tg.while_loop(lambda carry: carry[0] != 1, advance, (start, 0))[1]


def test_while_loop_in_vmap_runs_until_all_examples_have_finished(transform):
    step_counts = transform(tg.vmap(count_collatz_steps))(np.array([1, 6, 27, 2]))
    assert_array_equal(step_counts, [0, 8, 111, 1])
    assert transform(tg.vmap(count_collatz_steps))(np.zeros(0, int)).shape == (0,)


def test_max_steps_in_vmap_raises_if_one_example_needs_more(transform):
    def double(x):
        return tg.while_loop(lambda x: x < 8, lambda x: 2 * x, x, max_steps=3)

    run = transform(tg.vmap(double))
    assert_array_equal(run(np.array([1.0, 9.0, 3.0])), [8, 9, 12])
    with pytest.raises(RuntimeError, match="max_steps=3"):
        run(np.array([1.0, 9.0, 0.5]))


def test_an_inactive_example_fails_no_check(transform):
    table = tg.Value(np.arange(1.0, 4.0))

    def look_up(index, matrix):
        def add_row(carry):
            return carry[0] + 1, carry[1] + table[carry[0]]

        tail_sum = tg.while_loop(lambda carry: carry[0] < 3, add_row, (index, 0.0))[1]
        root = tg.cond(matrix[0, 0] > 0, np.linalg.cholesky, abs, matrix)
        return tg.cond(index < 3, lambda: table[index], lambda: -1.0), tail_sum, root

    run, matrices = transform(tg.vmap(look_up)), np.array([4.0, -1.0, 9.0]).reshape(3, 1, 1)
    for indices in (np.array([7, 0, 2]), np.array([5, 6, 7])):
        assert_trees_close(run(indices, matrices), loop_map(look_up)(indices, matrices))
    with pytest.raises(IndexError):
        run(np.array([7, -9, 2]), matrices)


def test_an_inactive_branch_puts_no_nan_in_a_gradient(transform):
    def compute_loss(w, x):
        return tg.cond(x[0] > 0, lambda: (tg.log(x) @ w).sum(), lambda: (x @ w).sum())

    def differentiate(vectorize, xs):
        total = tg.grad(lambda w, xs: vectorize(compute_loss, (None, 0))(w, xs).sum(), (0, 1))
        return total(W, xs), vectorize(tg.grad(compute_loss, (0, 1)), (None, 0))(W, xs)

    xs = abs(XS) * np.array([[1], [-1], [0], [1], [-1]])
    actual = transform(lambda xs: differentiate(tg.vmap, xs))(xs)
    assert_trees_close(actual, differentiate(loop_map, xs))
    assert np.isfinite(actual[0][0]).all()


def test_a_while_loop_in_vmap_may_not_depend_on_python_state():
    def add_counts(x):
        numbers = iter(range(1, 100))
        return tg.while_loop(lambda x: x < 9, lambda x: x + next(numbers), x)

    with pytest.raises(tg.CompileError, match="Python state"):
        tg.vmap(add_counts)(XS[0])


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: tg.vmap(tg.grad(f), (None, 0)),
        lambda f: tg.hessian(lambda w, xs: tg.vmap(f, (None, 0))(w, xs).sum()),
    ],
    ids=["vmap_of_grad", "hessian_of_vmap"],
)
def test_a_batched_scan_is_not_unrolled(differentiate):
    def compute_loss(w, xs):
        return tg.scan(lambda h, x: (tg.tanh(h @ w + x), None), np.zeros(3), xs)[0].sum()

    function, node_counts = differentiate(compute_loss), []
    token = compilation_hook.set(lambda graph, *_: node_counts.append(len(graph.nodes)))
    try:
        for length in (3, 20):
            batch = np.resize(XS, (2, length, 3))
            assert_allclose(tg.jit(function)(W, batch), function(W, batch), atol=1e-12)
    finally:
        compilation_hook.reset(token)
    assert node_counts[0] == node_counts[1]


def test_vmap_over_the_cotangents_of_a_compiled_loop(transform):
    def compute_rows(w):
        _, compute_vjp = tg.vjp(lambda w: tg.scan(lambda h, x: (h @ w, None), XS[0], XS)[0], w)
        return tg.vmap(compute_vjp)(np.eye(3))[0]

    expected = tg.jacobian(lambda w: XS[0] @ np.linalg.matrix_power(w, 5))(W)
    assert_allclose(transform(compute_rows)(W), expected)


def test_a_tall_jacobian_needs_no_loop_for_each_row():
    def compute_trajectory(rate, length):
        return tg.scan(lambda c, _: (tg.sin(c * rate), c), np.ones(2), length=length)[1]

    jacobian, node_counts = tg.jacobian(compute_trajectory), []
    token = compilation_hook.set(lambda graph, *_: node_counts.append(len(graph.nodes)))
    try:
        for length in (10, 30):
            assert_allclose(tg.jit(jacobian)(W[0, :2], length), jacobian(W[0, :2], length))
    finally:
        compilation_hook.reset(token)
    assert node_counts[0] == node_counts[-1]


def test_a_branch_may_assign_to_the_items_of_its_operands(transform):
    def double_item(state):
        state["x"] = 2 * state["x"]
        return state

    def double_if_positive(x):
        state = {"x": x}
        return tg.cond(x > 0, double_item, dict, state)["x"] + state["x"]

    xs = np.array([1.0, -1.0])
    assert [transform(double_if_positive)(x) for x in xs] == [3, -2]
    assert_array_equal(transform(tg.vmap(double_if_positive))(xs), [3, -2])


def test_a_compiled_branch_may_not_change_an_object_that_it_receives():
    def count_if_positive(x):
        counter = SimpleNamespace(count=0)

        def increment(counter):
            counter.count += 1

        tg.cond(x > 0, increment, lambda _: None, counter)
        return counter.count

    with pytest.raises(tg.CompileError, match="Python state"):
        tg.jit(count_if_positive)(-1.0)
