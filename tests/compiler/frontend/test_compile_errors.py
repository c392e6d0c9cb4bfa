"""What cannot be compiled raises an error with the user's line, and changes no state."""

import decimal
import functools
import logging
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

X = np.linspace(-1, 1, 12).reshape(4, 3)


def get_error_message(function, *args):
    """Return the `CompileError` message, whose last line must quote this file."""
    with pytest.raises(tg.CompileError) as caught:
        tg.jit(function)(*args)
    assert __file__ in str(caught.value).splitlines()[-1]
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x if x.sum() > 0 else -x, "if x.sum() > 0"),
        (lambda x: float(x.sum()), "float(x"),
        (lambda x: int(x.sum()), "int(x"),
        (lambda x: x.sum().item(), ".item()"),
        (lambda x: x[x > 0], "x[x > 0]"),
        (lambda x: max(x.sum(), 0), "max(x"),
    ],
)
@pytest.mark.parametrize("x", [X, Value(X)], ids=["array", "Value"])
def test_concretization_error_quotes_the_line(function, text, x):
    message = get_error_message(function, x)
    assert "tg.where" in message and text in message.splitlines()[-1]


def test_a_branch_on_a_float_or_on_a_parameter():
    w = Value(1.0)
    assert "tg.where" in get_error_message(lambda x: 1 if x > 0 else 2, 1.0)
    assert "tg.where" in get_error_message(lambda: 1 if w.data > 0 else 2)
    assert "tg.where" in get_error_message(lambda: 1 if w.grad == 0 else 2)


def test_counter_list_and_attribute_are_restored():
    calls, log, holder = 0, [], types.SimpleNamespace()

    def count_call(x):
        nonlocal calls
        calls += 1
        return x * calls

    def store_argument(x):
        holder.last = x

    assert "calls += 1" in get_error_message(count_call, X)
    assert "log.append(x)" in get_error_message(lambda x: log.append(x), X)
    assert "holder.last = x" in get_error_message(store_argument, X)
    assert (calls, log, vars(holder)) == (0, [], {})


def test_other_random_generators_raise_and_are_restored():
    rng = np.random.default_rng(0)
    np.random.seed(0)
    assert "rng" in get_error_message(lambda x: x + rng.normal(), X)
    assert "tg.rand" in get_error_message(lambda x: x + np.random.rand(), X)
    assert "random" in get_error_message(lambda x: x + random.random(), X)
    assert rng.normal() == np.random.default_rng(0).normal()
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_comparison_implemented_by_other_operand():
    assert "with a Decimal" in get_error_message(lambda x: x == decimal.Decimal(1), 1.0)


def test_an_iterator():
    steps = iter([1, 2, 3])
    assert "next(steps)" in get_error_message(lambda x: x * next(steps), X)


def test_a_captured_array_that_is_changed_in_place():
    total = np.zeros(3)
    get_error_message(lambda x: np.add(total, 1, out=total) * x, X)
    get_error_message(lambda x: np.add(total, x[0], out=total), X)
    assert not total.any()


def test_an_argument_that_is_changed_in_place():
    def double_in_place(x):
        x *= 2

    def clear_first_row(x):
        x[0] = 0

    x, log = X.copy(), []
    get_error_message(double_in_place, np.ones(()))
    (
        get_error_message(double_in_place, x),
        get_error_message(clear_first_row, x),
        get_error_message(lambda log: log.append(1), log),
    )
    assert np.array_equal(x, X) and log == []


def test_a_cached_property_that_would_keep_a_traced_array():
    class Net(nn.Linear):
        @functools.cached_property
        def size(self):
            return (self.weight**2).sum()

    net = Net(3, 2)
    assert "net.size" in get_error_message(lambda: net.size)
    assert net.size.item() > 0


def test_escaped_tracer_cannot_be_used():
    log_filter = logging.Filter()  # logging objects are not guarded
    tg.jit(lambda x: setattr(log_filter, "kept", x * 2))(X)
    for use in (np.asarray, lambda kept: kept + 1, tg.jit(lambda kept: kept + 1)):
        with pytest.raises(tg.CompileError, match="kept and used afterwards"):
            use(log_filter.kept)


def test_gradient_across_compiled_function_raises():
    w = Value(2.0)
    with pytest.raises(RuntimeError, match="compiled function"):
        (tg.jit(lambda: w * w)() + w).backward()
    with pytest.raises(RuntimeError, match="compiled function"):
        (tg.jit(lambda: Value(3.0) ** 2)() + w).backward()
    assert ".detach()" in get_error_message(lambda h: h.backward(), w * w)
    assert ".detach()" in get_error_message(lambda h: tg.gradients(h * w, [w]), w * w)
    assert w.grad == 0


def test_caught_compile_error_is_raised_again():
    def catch_error(x):
        try:
            return float(x.sum())
        except RuntimeError:
            return 0.0

    assert "float(x.sum())" in get_error_message(catch_error, X)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: X[x.argmax(axis=1)], "Value(array)[rows]"),
        (lambda x: np.array([x.sum(), 1]), "tg.stack"),
        (lambda x: [1, 2, 3][x.argmax()], "Python int"),
        (lambda x: np.bincount(x.argmax(axis=1)), "np.bincount"),
        (lambda x: x.flat, "`flat`"),
        (lambda x: {1.0: 2}.get(x.sum()), "not known"),
        (lambda x: pickle.dumps(Value(x)), "pickling"),
    ],
)
def test_unsupported_array_operation_is_named(function, text):
    assert text in get_error_message(function, X)


@pytest.mark.parametrize(
    "use", [lambda d: d.mean(), lambda d: d["a"], lambda d: d.a, lambda d: d - 1, lambda d: d]
)
def test_data_frame_is_not_treated_as_array(use):
    assert "DataFrame" in get_error_message(use, pd.DataFrame(X, columns=["a", "b", "c"]))


def test_masked_array_is_rejected():
    with pytest.raises(TypeError, match="mask"):
        tg.jit(lambda x: x.sum())(np.ma.masked_less(X, 0))


def test_unsupported_result_types():
    w = Value(1.0)
    assert "SimpleNamespace" in get_error_message(lambda x: types.SimpleNamespace(x=x), X)
    assert "text" in get_error_message(lambda x: f"{x.sum():.2f}", X)
    assert "text" in get_error_message(lambda: repr(w))


def test_freezing_an_argument_raises_and_is_undone():
    w = Value(1.0)
    assert "requires_grad" in get_error_message(lambda p: setattr(p, "requires_grad", False), w)
    assert w.requires_grad


def test_a_result_from_another_thread():
    w = Value(1.0)
    with ThreadPoolExecutor(1) as pool:
        assert "thread" in get_error_message(lambda: pool.submit(lambda: w * 2).result() + 1)


def test_a_cache_that_would_keep_a_traced_value_is_emptied():
    @functools.cache
    def scale():
        return Value(2.0)

    assert "scale" in get_error_message(lambda x: x * scale(), X)
    assert scale().data == 2


def test_error_while_tracing_restores_all_state():
    w, log = Value([1.0, 2.0]), []

    def raise_after_writes():
        (w * tg.rand(2)).sum().backward()
        w.data -= 1
        log.append(1)
        raise KeyError("mine")

    tg.seed(0)
    with pytest.raises(KeyError, match="mine"):
        tg.jit(raise_after_writes)()
    drawn = tg.rand(2).numpy()
    tg.seed(0)
    assert np.array_equal(drawn, tg.rand(2).numpy())
    assert (w.data.tolist(), w.grad.tolist(), log) == ([1, 2], [0, 0], [])


@pytest.mark.parametrize(
    ("rows", "labels", "invalid_index"), [([0, 1], [0, 7], 7), ([0, 99], [0, 1], 99)]
)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_out_of_range_index_is_named_and_changes_no_state(
    rows, labels, invalid_index, steps_before
):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.1)

    @tg.jit
    def step(rows, labels):
        optimizer.zero_grad()
        nn.cross_entropy(model(rows), labels).backward()
        optimizer.step()

    def get_state():
        arrays = model.state_dict() | optimizer.state_dict()
        return [a.tolist() for a in [*arrays.values(), *(p.grad for p in model.parameters())]]

    for _ in range(steps_before):
        step(np.array([0, 1]), np.array([0, 1]))
    before = get_state()
    with pytest.raises((IndexError, ValueError), match=str(invalid_index)):
        step(np.array(rows), np.array(labels))
    assert get_state() == before
    step(np.array([0, 1]), np.array([0, 1]))
    assert get_state() != before


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + np.random.rand()


@pytest.mark.parametrize("model_class", [Branching, Counting, Noisy])
def test_fit_falls_back_to_eager_with_one_warning(model_class):
    def fit(jit):
        tg.seed(0), np.random.seed(0)
        return tg.fit(
            model_class(3, 1), X, X[:, 0], loss=nn.mse_loss, epochs=3, batch_size=3, jit=jit
        )

    with pytest.warns(UserWarning, match="test_compile_errors.py") as caught:
        history = fit(jit=True)
    assert len(caught) == 1 and not history.compiled
    assert list(history.loss) == list(fit(jit=False).loss)
