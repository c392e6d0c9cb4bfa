"""Differential tests of compiled against eager execution.

A scenario is a generator that takes `jit` and yields results. It runs once with `tg.jit` and once
with the identity function, and must yield the same results.
"""

import copy
import dataclasses
import fractions
import functools
import numbers
import os
import pickle
import sys
import types
import warnings

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
LABELS = np.array([0, 1, 1, 0])
SCALE = 2.0
pytestmark = pytest.mark.filterwarnings("error:.*(keeps being compiled|runs eagerly)")


def flatten_results(observed):
    """Return a flat copy of a scenario's result, as pairs (is a Value, array)."""
    if isinstance(observed, dict):
        return flatten_results([*observed.items()])
    if isinstance(observed, list | tuple):
        return [part for entry in observed for part in flatten_results(entry)]
    return [
        (
            isinstance(observed, Value),
            observed.numpy() if isinstance(observed, Value) else np.array(observed),
        )
    ]


def run_scenario(scenario, jit):
    tg.seed(0)
    return [flatten_results(observed) for observed in scenario(jit)]


def assert_matches_eager(scenario):
    def test():
        eager, compiled = (
            run_scenario(scenario, lambda function: function),
            run_scenario(scenario, tg.jit),
        )
        assert eager
        for step, (expected, actual) in enumerate(zip(eager, compiled, strict=True)):
            for (is_value, a), (is_also_value, b) in zip(expected, actual, strict=True):
                where = f"at yield number {step}"
                assert (is_value, a.shape, a.dtype) == (is_also_value, b.shape, b.dtype), where
                if a.dtype.kind == "f":
                    np.testing.assert_allclose(b, a, rtol=2e-4, atol=1e-6, err_msg=where)
                else:
                    np.testing.assert_array_equal(b, a, err_msg=where)

    return test


def make_training_setup(jit, dropout=0.0):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 2))
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    @jit
    def step(x=X, labels=LABELS):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


# Arguments and results.


def test_running_total_of_int_arguments():
    add, b = tg.jit(lambda a, b: a + b), Value(0.0)
    for i in range(5):
        b = add(b, i)
    assert b.item() == 10


@assert_matches_eager
def test_later_call_does_not_change_earlier_result(jit):
    w = Value(X)
    f = jit(lambda x: (w * x, x + 1, x, w))
    first = f(X)
    yield f(X + 5), first


@assert_matches_eager
def test_mutating_a_result_does_not_affect_later_calls(jit):
    f = jit(lambda x: (x * 2, np.ones(3), [1, 2]))
    for _ in range(2):
        doubled, ones, plain = f(X)
        yield doubled, ones, plain
        doubled[:], ones[:], plain[0] = 7, 7, 7


@assert_matches_eager
def test_arguments_that_are_equal_but_of_other_types(jit):
    f = jit(lambda a: (X * a, np.arange(3) * a, np.array([True]) + a))
    for a in (1, 1.0, True, np.float64(1), np.float32(1), np.int32(1), np.ones(())):
        yield f(a)


@assert_matches_eager
def test_floats_are_not_static(jit):
    f = jit(lambda a: 1 / Value(a))
    for a in (0.0, -0.0, np.nan, np.inf, *map(float, range(20))):
        yield f(a)


@assert_matches_eager
def test_integer_and_boolean_arrays_are_not_static(jit):
    f = jit(lambda rows, keep: tg.where(keep, Value(X)[rows], 0.0))
    for n in range(12):
        yield f(np.array([n % 4, -1]), np.arange(3) == n % 3)


@assert_matches_eager
def test_flags_strings_and_keywords(jit):
    f = jit(lambda x, name="exp", *, negate=False: getattr(tg, name)(-x if negate else x))
    yield f(X), f(X, "sin"), f(X, negate=True), f(name="cos", x=X), f(x=X, name="sin"), f(X)


@assert_matches_eager
def test_strided_empty_and_converted_arrays(jit):
    f = jit(lambda x: Value(x).sum(axis=0))
    for x in (X, X[::-1], np.asfortranarray(X), X.astype(int), pd.DataFrame(X), X[:0], X.tolist()):
        yield f(x)
    yield f(X.astype(">f4"))


@assert_matches_eager
def test_aliased_and_distinct_value_arguments(jit):
    a, b = Value(2.0), Value(3.0)
    f = jit(lambda p, q: (p * q * q).backward())
    for pair in [(a, a), (a, b), (b, a), (b, b)]:
        f(*pair)
        yield a.grad, b.grad


@assert_matches_eager
def test_an_argument_that_is_also_captured(jit):
    w, other = Value([1.0, 2.0]), Value([5.0, 6.0])

    @jit
    def f(v):
        v.data = v.data + 1
        return w * v

    for v in (other, w, other, w):
        yield f(v), w, other


@assert_matches_eager
def test_an_object_as_an_argument(jit):
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray
        weight: float

    f, batch = jit(lambda batch: Value(batch.x) * batch.weight), Batch(X.copy(), 1.0)
    yield f(batch)
    batch.weight = 2.0
    yield f(batch)
    batch.x[0] = 9
    yield f(batch), f(Batch(X, 3.0)), f(Batch(X, 4.0))


@assert_matches_eager
def test_a_function_as_an_argument(jit):
    f = jit(lambda g, x: g(x))
    for k in range(4):
        yield f(lambda x, k=k: x * k, X)


@assert_matches_eager
def test_equal_slices_and_methods_are_one_argument(jit):
    model = nn.Linear(3, 2)
    f = jit(lambda method, rows: method(X[rows]))
    for _ in range(12):
        yield f(model.forward, slice(0, 2))


@assert_matches_eager
def test_lists_of_floats_are_not_static(jit):
    model = nn.Linear(3, 2)
    f = jit(lambda rows, y: (nn.mse_loss(model(rows)[:, 0], y), rows[0][1], sum(y), Value(rows[1])))
    for n in range(12):
        yield f((X * n).tolist(), (X[:, 0] - n).tolist())
    yield f([[1, 2.5, 3], [4.0, 5.0, 6.0]], [1.0, 2]), f([[2, 2.5, 3], [4.0, 5.0, 6.0]], [1.0, 3])


@assert_matches_eager
def test_lists_made_of_traced_numbers(jit):
    w = Value([1.0, 2.0])
    f = jit(lambda a, x: (Value([[a, 1], [x.max(), 2]]), w * [a, 3], x[0] * [a, a, 1]))
    yield f(1.0, X), f(2.0, -2 * X)


@assert_matches_eager
def test_data_frames_go_into_layers_and_losses(jit):
    _, _, step = make_training_setup(jit)
    for n in range(12):
        frame = pd.DataFrame(X * n, columns=["a", "b", "c"]).astype({"a": int, "b": bool})
        yield step(frame, pd.Series(np.roll(LABELS, n)))
    f = jit(lambda d: (d.values * 2, d.to_numpy().sum(), len(d), d * Value(2.0), Value(2.0) - d))
    yield f(pd.DataFrame(X))


@assert_matches_eager
def test_dicts_in_and_out(jit):
    f = jit(lambda d: {"{0}'": d["a"] - d["b"], "first": next(iter(d))})
    yield f({"a": 1.0, "b": 2.0}), f({"b": 1.0, "a": 2.0})
    doubled = jit(lambda params: {p: p * 2 for p in params})
    yield [doubled([p])[p] for p in (Value(1.0), Value(2.0))]


@assert_matches_eager
def test_values_distinguished_by_id(jit):
    a, b = Value(1.0), Value(2.0)
    rates = {id(a): 5, id(b): 7}
    f = jit(lambda p: p * rates[id(p)])
    yield f(a), f(b)


@assert_matches_eager
def test_alternating_value_arguments(jit):
    a, b = Value([1.0, 2.0]), Value([3.0, 4.0])

    @jit
    def descend(p):
        p.zero_grad()
        (p * p).sum().backward()
        p.data -= 0.1 * p.grad

    total = jit(lambda p: p.sum())
    for p in (a, b, a, a, b):
        descend(p)
        yield a, b, a.grad, b.grad, total(p), total(p), total(p * 2)


@assert_matches_eager
def test_a_returned_value_has_its_gradient_and_a_new_leaf_is_a_leaf(jit):
    @jit
    def saliency(x):
        x = Value(x)
        hidden = x * x
        loss = hidden.sum() * 3
        loss.backward()
        return x, hidden, loss

    x, hidden, loss = saliency(X)
    yield x.grad, hidden.grad, loss.grad
    x.data -= 1
    x.sum().backward()
    yield x, x.grad


# A tracer behaves as an array does.


@assert_matches_eager
def test_isinstance(jit):
    classes = (float, np.ndarray, np.generic, numbers.Real, pd.DataFrame, Value)
    f = jit(lambda x: [np.isscalar(x), *[isinstance(x, cls) for cls in classes]])
    yield f(1.0), f(X), f(np.float32(1)), f(np.ones(())), f(pd.DataFrame(X)), f(Value(1.0))


@assert_matches_eager
def test_comparing_floats_gives_pythons_booleans(jit):
    f = jit(lambda a: ((a > 0) + (a > -9), -(a > 0), X * ((a > 0) * a), (a > 0) & (a < 9)))
    yield f(0.5), f(-0.5)


@pytest.mark.parametrize("data", [[1.0, 2.0], np.float32(3), 3.0], ids=["vector", "0-d", "float"])
@pytest.mark.parametrize(
    "take",
    [lambda w: w.data, Value.numpy, lambda w: +w.data, lambda w: copy.deepcopy(w.data)],
    ids=["data", "numpy", "plus", "copy"],
)
def test_in_place_update_has_eager_aliasing(take, data):
    def scenario(jit):
        w = Value(np.array(data))

        @jit
        def f():
            taken = take(w)
            taken += 1
            taken **= 2
            w.data -= 3
            return taken * 1

        yield f(), f(), w

    assert_matches_eager(scenario)()


@assert_matches_eager
def test_assigning_to_elements(jit):
    w = Value([1.0, 2.0, 3.0])

    @jit
    def f(x):
        (w * w).sum().backward()
        w.grad[w.grad > 5] = 0
        w.data[:] = x[0]
        table = x * 1
        table[1:3], table[[0, 0], [1, 2]], table[:, 0] = x[3], [7, 8], x[:, 1]
        table[X > 0.9] = x.max()
        return table, x[:3].trace()

    yield f(X), f(2 * X), w, w.grad


@assert_matches_eager
def test_copy_inside_function_has_current_data(jit):
    model = nn.Linear(3, 2)
    f = jit(lambda x: (copy.deepcopy(model)(x), copy.copy(model.bias), model.state_dict()))
    yield f(X)
    model.weight.data, model.bias.data = 1.0, 2.0
    yield f(X)


@assert_matches_eager
def test_optimizer_skips_parameter_after_reading_unset_grad(jit):
    number, vector = Value(2.0), Value([1.0, 2.0])
    optimizer = optim.SGD([number, vector], 0.1, weight_decay=0.5)
    step = jit(optimizer.step)

    @jit
    def read_grad_and_step():
        observed = number.grad + vector.grad
        held = vector.grad
        held *= 0.5
        optimizer.step()
        return observed

    yield read_grad_and_step(), read_grad_and_step(), optimizer.step() or 0, number, vector
    copied = Value([5.0, 6.0])
    jit(lambda: setattr(copied, "data", vector.grad))()
    yield copied
    for entry in (0, 1, 0):
        vector.zero_grad()
        vector.grad[0] = entry
        step()
        yield vector


# Derivatives.


@assert_matches_eager
def test_transforms_inside(jit):
    def g(x):
        return np.sum(np.tanh(x) ** 2) * x[0]

    f = jit(lambda x: (tg.value_and_grad(g)(x), tg.hessian(g)(x), tg.jvp(g, (x,), (x,))))
    yield f(X[0]), f(X[1]), jit(tg.jacobian(np.sin))(X[0])
    yield jit(lambda a: X * tg.grad(tg.grad(lambda z: z**3))(a))(2.0)


@assert_matches_eager
def test_transforms_outside(jit):
    f = jit(lambda x: (x**3).sum())
    yield f(X), tg.grad(f)(X), tg.hessian(f)(X[0]), bool(tg.gradcheck(f, X))


@assert_matches_eager
def test_gradient_with_respect_to_non_leaf_argument(jit):
    w = Value([1.0, 2.0])
    f = jit(lambda h: tg.gradients((h * h).sum(), [h]))
    yield f(w * w), f(w * 3)


# User-defined optimisers, losses and networks.


@assert_matches_eager
def test_user_defined_optimizer_and_loss(jit):
    class TrustRatioOptimizer(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, 0.1)
            self.means, self.count = self.zeros(), Value(0.0, requires_grad=False)

        def step(self):
            self.count.data += 1
            for p, mean in zip(self.params, self.means, strict=True):
                mean.data *= 0.9
                mean.data += 0.1 * p.grad
                trust = np.minimum(1, np.linalg.norm(p.data))
                p.data -= self.lr * trust * mean.data / (1 - 0.9**self.count.data)

    model = nn.MLP(3, [4, 2])
    optimizer = TrustRatioOptimizer(model.parameters())

    @jit
    def step(x, labels):
        optimizer.zero_grad()
        log_p = model(x).log_softmax(1)[np.arange(len(x)), labels]
        (-((1 - log_p.exp()) ** 2) * log_p).mean().backward()
        optimizer.step()

    for n in range(3):
        step(X, np.roll(LABELS, n))
        yield model.parameters()


@assert_matches_eager
def test_accumulating_gradients_with_clipping_and_a_schedule(jit):
    model, optimizer, _ = make_training_setup(jit)
    schedule = optim.CosineAnnealingLR(optimizer, 5)

    @jit
    def step(x, is_last):
        nn.cross_entropy(model(x), LABELS).backward()
        if is_last:
            optim.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad(), schedule.step()

    for n in range(18):
        step(X * n, n % 3 == 2)
        yield optimizer.lr, [(p, p.grad) for p in model.parameters()]


@assert_matches_eager
def test_a_scalar_network_on_rows_that_are_passed_in(jit):
    model = nn.scalar.MLP(2, [3, 1])

    @jit
    def step(rows, targets):
        model.zero_grad()
        sum((model(row) - y) ** 2 for row, y in zip(rows, targets, strict=True)).backward()
        for p in model.parameters():
            p.data -= 0.01 * p.grad

    for n in range(3):
        step([[1.0, n - 0.5], [3.0, -1.0]], [1.0, float(n)])
        yield model.parameters()


# Captured Python state.


@assert_matches_eager
def test_what_a_cached_function_returns(jit):
    @functools.cache
    def settings():
        return types.SimpleNamespace(k=1)

    f = jit(lambda x: x * settings().k)
    yield f(X)
    settings().k = 2
    yield f(X)


@assert_matches_eager
def test_environment_variable_and_patched_framework_function(jit):
    f = jit(lambda x: nn.mse_loss(x, 0) * int(os.environ.get("JIT_TEST_SCALE", 1)))
    yield f(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JIT_TEST_SCALE", "2")
        yield f(X)
        patch.setattr(nn, "mse_loss", nn.l1_loss)
        yield f(X)


@assert_matches_eager
def test_a_captured_number_attribute_entry_and_array(jit):
    number, config, table, array = 1.0, types.SimpleNamespace(k=1), {"k": [1]}, np.ones(3)
    f = jit(lambda x: x * number * config.k * table["k"][-1] * array / np.linalg.norm(array))
    yield f(X)
    number = 2.0
    yield f(X)
    config.k = 3
    yield f(X)
    table["k"].append(4)
    yield f(X)
    array[1] = 5
    yield f(X)


@assert_matches_eager
def test_a_global_and_a_default_of_a_function_that_is_reached(jit):
    def helper(x, shift=0.0):
        return x * SCALE + shift

    f = jit(lambda x: helper(x))
    yield f(X)
    helper.__defaults__ = (1.0,)
    yield f(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "SCALE", 3.0)
        yield f(X)
    yield f(X)


@assert_matches_eager
def test_state_behind_transforms_and_inner_compiled_functions(jit):
    k = 2.0
    inner = jit(lambda x: (k * x * x).sum())
    outer = jit(tg.grad(inner))
    yield outer(X), inner(Value(X))
    k = 3.0
    yield outer(X), inner(Value(X))


@assert_matches_eager
def test_a_cached_property(jit):
    class Table:
        @functools.cached_property
        def row(self):
            return np.arange(3.0)

    table = Table()
    f = jit(lambda x: x * table.row)
    yield f(X)
    table.row[0] = 7
    yield f(X)


def test_a_module_that_is_first_imported_while_tracing(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("rate = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    @tg.jit
    def f(x):
        import late_settings

        return x * late_settings.rate

    assert f(1.0) == 2
    sys.modules["late_settings"].rate = 3.0
    assert f(1.0) == 3
    del sys.modules["late_settings"]


# Values are state.


@assert_matches_eager
def test_a_captured_value_however_it_is_changed(jit):
    w, s = Value([1.0, 2.0]), Value(1.0)
    f = jit(lambda: w * s)
    yield f()
    w.data, s.data = [3.0, 4.0], 2.0
    yield f()
    held = w.data
    for n in range(12):
        held[0] = n
        yield f()
    w = Value([1.0, 2.0, 3.0])
    yield f()


@assert_matches_eager
def test_gradients_accumulate_until_cleared(jit):
    w, s, unused = Value([1.0, 2.0]), Value(3.0), Value(1.0)
    f = jit(lambda: (w * w * s).sum().backward())
    for change in (f, f, w.zero_grad, f, s.zero_grad, f, lambda: setattr(w, "grad", [5, 5]), f):
        change()
        yield w.grad, s.grad, unused.grad


@assert_matches_eager
def test_values_swap(jit):
    a, b = Value([1.0, 2.0]), Value([3.0, 4.0])

    @jit
    def swap():
        a.data, b.data = b.numpy(), a.numpy()

    for _ in range(3):
        swap()
        yield a, b


@assert_matches_eager
def test_values_assigned_one_array_do_not_alias(jit):
    a, b = Value([0.0, 0.0]), Value([0.0, 0.0])

    @jit
    def fill(x):
        a.data = b.data = x * 2

    @jit
    def increment():
        a.data += 1

    for x in (np.ones(2), np.zeros(2)):
        fill(x), increment()
        yield a, b


@assert_matches_eager
def test_later_steps_do_not_change_copies_or_views_of_a_parameter(jit):
    model, _, step = make_training_setup(jit)
    step(), step()
    w = model[0].weight
    with tg.no_grad():
        views = w.T, w[0], w.reshape(-1), +w
    taken = w.detach(), w.numpy(), copy.copy(w), model.state_dict(), w.T, views, w.grad
    step(), step()
    yield taken


@assert_matches_eager
def test_backward_after_a_compiled_step_uses_the_values_that_forward_saw(jit):
    model, _, step = make_training_setup(jit)
    step(), step()
    loss = (model(X) ** 2).sum()
    step()
    yield tg.gradients(loss, model.parameters())


@assert_matches_eager
def test_captured_non_leaf_propagates_its_gradient(jit):
    w = Value([1.0, 2.0])
    square = w * w
    f = jit(lambda x: (square * x).sum().backward())
    for x in (1.0, 2.0, 3.0):
        f(x)
        yield w.grad, square.grad


@assert_matches_eager
def test_the_learning_rate_and_a_schedule_need_no_new_trace(jit):
    model, optimizer, step = make_training_setup(jit)
    schedule = optim.StepLR(optimizer, 1, 0.9)
    for n in range(24):
        yield step()
        if n % 2:
            optimizer.lr = 0.01 * n
        else:
            schedule.step()
    optimizer.momentum = 0.9
    yield step(), step(), model.parameters()


@assert_matches_eager
def test_eager_and_compiled_steps_alternate(jit):
    model, optimizer, step = make_training_setup(jit)
    predict = jit(model)
    for _ in range(3):
        yield step(), predict(X), step(X[:3], LABELS[:3])
        model(X).sum().backward()
        optimizer.step()
        yield [(p, p.grad) for p in model.parameters()]


@assert_matches_eager
def test_freezing_and_unfreezing(jit):
    model, _, step = make_training_setup(jit)
    for is_trained in (True, False, True):
        model[0].requires_grad_(is_trained)
        yield step(), model.parameters()


# Modules.


@assert_matches_eager
def test_repeated_mode_switches(jit):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    f = jit(model)
    for n in range(24):
        model.train(n % 2 == 0)
        yield f(X), model.state_dict()


@assert_matches_eager
def test_mode_set_and_restored_inside_function(jit):
    model, _, _ = make_training_setup(jit, dropout=0.5)

    @jit
    def both(x):
        eval_output = model.eval()(x)
        return eval_output, model.train()(x)

    yield both(X), both(X)


@assert_matches_eager
def test_replacing_a_layer_or_a_weight(jit):
    model, _, step = make_training_setup(jit)
    yield step()
    model[1] = nn.ReLU()
    yield step()
    model[3] = nn.Linear(5, 2)
    yield step(), model[3].weight.grad
    model[0].weight = nn.Parameter(np.ones((5, 3), np.float32))
    yield step(), model.parameters()


def test_loading_a_checkpoint(tmp_path):
    model, optimizer, step = make_training_setup(tg.jit)
    step(), step()
    tg.save(tmp_path / "saved", model, optimizer)
    first = [step().item() for _ in range(3)]
    tg.load(tmp_path / "saved", model, optimizer)
    assert [step().item() for _ in range(3)] == first


@assert_matches_eager
def test_a_compiled_method_on_several_instances(jit):
    class Net(nn.Module):
        def __init__(self, scale):
            self.layer, self.scale = nn.Linear(3, 2), scale

        @jit
        def forward(self, x):
            return self.layer(x) * self.scale

    a, b = Net(1), Net(2)
    yield a(X), b(X), a(X), copy.deepcopy(b)(X)
    for scale in range(12):  # new objects, perhaps at the addresses of old ones
        yield Net(scale)(X)


@assert_matches_eager
def test_a_copy_of_a_compiled_model_has_its_own_weights(jit):
    model = nn.Linear(3, 2)
    f = jit(model)
    yield f(X)
    copies = copy.deepcopy(f), pickle.loads(pickle.dumps(f))
    model.weight.data = 0.0
    yield f(X), [g(X) for g in copies]


@assert_matches_eager
def test_loss_history_on_model_causes_no_retrace(jit):
    model = nn.Linear(3, 1)
    model.losses, model.steps = [], 0

    @jit
    def step(x):
        model.zero_grad()
        return model(x).sum()

    for _ in range(12):
        model.losses.append(step(X).item())
        model.steps += 1
    yield model.losses


@assert_matches_eager
def test_no_grad_outside(jit):
    w = Value(2.0)
    f = jit(lambda x: w * x)
    yield f(1.0).requires_grad
    with tg.no_grad():
        yield f(1.0).requires_grad
    yield f(1.0).requires_grad


# Random numbers.


def test_dropout_draws_the_ten_masks_that_eager_code_draws():
    def masks(f):
        tg.seed(3)
        return [f(np.ones(64)).numpy().tobytes() for _ in range(10)]

    layer = nn.Dropout(0.5)
    compiled = masks(tg.jit(layer))
    assert compiled == masks(layer) and len(set(compiled)) == 10


@assert_matches_eager
def test_draws_inside_and_outside_share_one_stream(jit):
    f = jit(lambda: (tg.rand(3), tg.randn(2)))
    yield f(), tg.rand(2), f()
    tg.seed(5)
    yield f(), tg.rand(2)


@assert_matches_eager
def test_seeding_inside(jit):
    @jit
    def f():
        tg.seed(7)
        return tg.rand(3)

    yield f(), tg.rand(2), f(), tg.rand(2)


@assert_matches_eager
def test_comparison_with_non_numeric_object(jit):
    f = jit(lambda x: [(x == other, x != other, other == x) for other in (None, "auto")])
    for x in (X, np.array(1.0), np.float32(1), 1.0, Value(X)):
        yield f(x)
    yield jit(lambda x: x == fractions.Fraction(1, 2))(np.array([0.5, 1.0]))


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@assert_matches_eager
def test_a_comparison_of_floats_is_a_python_bool(jit):
    yield jit(lambda a: (abs(a > 0), +(a > 0), np.add(a > 0, a > 0)))(1.0)
    f = jit(lambda a, b: (~(a > 0), ~((a > 0) & (b > 0)), ((a > 0) | (b > 0)) + (a > b)))
    yield f(1.0, -1.0), f(-1.0, 1.0), f(np.float64(1), -1.0), f(X, 1.0)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@assert_matches_eager
def test_floats_that_an_integer_dtype_cannot_hold(jit):
    small = [-70000.0, -300.0, -1.5, -0.5, 255.9, 300.0, 70000.0]
    large = [-np.inf, -1e19, -3e9, 3e9, 5e9, 1e19, np.inf, np.nan]
    f = jit(lambda x, classes: [x.astype(cls) for cls in classes.split()])
    for dtype in (np.float32, np.float64):
        yield f(np.array(small + large, dtype), "u1 i1 u2 i2 i4 u8 i8")
        yield f(
            np.array([*small, 3e9], dtype), "u4"
        )  # beyond, NumPy's answer depends on the length


@assert_matches_eager
def test_numpy_functions_of_integers(jit):
    x = np.array([3, 200, 1])
    yield jit(lambda x: (np.fabs(x), np.rint(x), np.reciprocal(x), np.square(x > 1)))(x)
    yield jit(lambda x: (np.float_power(x, 2), np.average(x, weights=x)))(x.astype(np.uint8))


@pytest.mark.parametrize("f", [lambda x: x**-1, lambda x: x ** (x - 3), lambda x: 2**-x])
def test_an_integer_has_no_negative_power(f):
    for run in (f, tg.jit(f)):
        with pytest.raises(ValueError, match="negative"):
            run(np.array([2, 5]))


@assert_matches_eager
def test_assigned_zero_gradient(jit):
    w = Value(1.0)
    optimizer = optim.Adam([w], lr=0.1)

    @jit
    def step(slope):
        w.grad = slope
        optimizer.step()

    for slope in (1.0, 0.0, 0, 1.0):
        step(slope)
        yield w


# Warnings and printed output.


def test_retrace_warning_names_int_argument():
    f = tg.jit(lambda x, *, epoch: x * epoch)
    with pytest.warns(UserWarning, match="argument `epoch`"):
        assert [f(1.0, epoch=n) for n in range(10)] == [*range(10)]


def test_the_kernels_of_the_latest_call_can_be_printed():
    f = tg.jit(lambda x, name: getattr(tg, name)(x))
    with pytest.raises(RuntimeError, match="call the function first"):
        f.kernels()
    for name, other in [("sin", "tanh"), ("tanh", "sin"), ("sin", "tanh")]:
        f(X, name)
        assert name in f.kernels() and other not in f.kernels()


def test_tracing_happens_once_and_so_does_a_print(capsys):
    f = tg.jit(lambda x: print("tracing") or x + 1)
    assert [f(1.0), f(2.0)] == [2, 3]
    assert capsys.readouterr().out == "tracing\n"


def test_retrace_warning_names_changed_state_once():
    settings = {"rate": 0}
    f = tg.jit(lambda x: x * settings["rate"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rate in range(14):
            settings["rate"] = rate
            assert f(2.0) == 2 * rate
            assert len(caught) == (rate > 8)
    assert "settings['rate']" in str(caught[0].message)
    assert caught[0].filename == __file__
