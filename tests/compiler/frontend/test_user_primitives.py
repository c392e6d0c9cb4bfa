"""A user's primitive and its rules run as callbacks, and give the eager result."""

import ctypes
import gc
import math
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

pytestmark = pytest.mark.filterwarnings("error")  # an eager fallback warns

X = np.array([0.5, 1.0, 2.0])


def make_identity(forward, **options):
    return tg.primitive(forward, lambda grad, out, x, *static: grad, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rules_may_be_any_numpy_code(dtype):
    def compute_rule(grad, out, x, order):
        return np.asarray(grad) * special.jvp(order, np.asarray(x)) if x.sum() > 0 else 0 * x

    bessel = tg.primitive(lambda x, order: special.jv(order, x), compute_rule)
    gradient = tg.jit(tg.grad(lambda x: (bessel(x, 0) + bessel(x, 1)).sum()))
    x = X.astype(dtype)
    assert_allclose(gradient(x), special.jvp(0, X) + special.jvp(1, X), rtol=1e-5)
    assert gradient(x).dtype == dtype and not gradient(-x).any()


def test_derivatives_of_any_order_read_current_globals():
    settings = {"rate": 2.0}
    exp = tg.primitive(
        lambda x: np.exp(settings["rate"] * x), lambda g, out, x: g * settings["rate"] * out
    )
    function = exp
    for order in range(4):
        compiled = tg.jit(function)
        for rate in [2.0, *np.linspace(0.1, 1, 12).tolist()]:  # a retrace for each would warn
            settings["rate"] = rate
            assert compiled(0.5) == pytest.approx(rate**order * math.exp(rate / 2))
        function = tg.grad(function)


def test_backward_is_one_callback_and_unbroadcasts():
    calls = []

    def backward(grad, out, x, y):
        calls.append(1)
        return grad * x / out, grad * y / out

    hypot = tg.primitive(np.hypot, backward=backward)
    gradient = tg.jit(tg.grad(lambda x, y: hypot(x, y).sum(), (0, 1)))
    y = np.array([[1.0], [3.0]])
    x_grad, y_grad = gradient(X, y)
    assert_allclose(x_grad, (X / np.hypot(X, y)).sum(0))
    assert_allclose(y_grad, (y / np.hypot(X, y)).sum(1, keepdims=True))
    assert len(calls) == 1


def test_traced_static_arguments():
    def forward(x, rows, text, scale):
        assert type(scale) is float and text == "text"
        return scale * x[rows]

    take = tg.primitive(forward, lambda g, out, x, rows, _, s: s * np.bincount(rows, g, len(x)))
    gradient = tg.jit(tg.grad(lambda x, rows, scale: take(x, rows, "text", scale).sum()))
    assert gradient(X, np.array([0, 0, 2]), 2.0).tolist() == [4, 0, 2]
    assert gradient(X, np.array([1, 1, 1]), 1.0).tolist() == [0, 3, 0]


def test_constant_inputs_are_not_folded():
    scale = [1.0]
    scaled = make_identity(lambda x: scale[0] * x)
    function = tg.jit(lambda x: x + scaled(np.ones(3)))
    function(X)
    scale[0] = 5.0
    assert_array_equal(function(X), X + 5)


def test_primitives_with_equal_names_and_arguments_are_distinct():
    for factor in (2, 3):
        op = make_identity(lambda x, factor=factor: factor * x, name="exp")
        assert_array_equal(tg.jit(lambda x, op=op: op(x) + np.exp(0 * x))(X), factor * X + 1)
    describe = make_identity(lambda x, arg: x * len(repr(arg)))
    function = tg.jit(lambda x: [describe(x, arg) for arg in (1, 1.0, True, {1: 2}, [1], (1,))])
    assert [y[1] for y in function(X)] == [1, 3, 4, 6, 3, 4]


def test_forward_may_keep_and_mutate_its_inputs():
    kept, thread_ids = [], set()

    def forward(x):
        kept.append(x)
        thread_ids.add(threading.get_ident())
        x.setflags(write=True)
        x += 1
        return x

    increment = make_identity(forward)
    function = tg.jit(lambda x: increment(x) + increment(x) + x)
    assert_array_equal(function(X), 3 * X + 2)
    function(2 * X)
    assert_array_equal(kept, [X + 1, X + 1, 2 * X + 1, 2 * X + 1])  # and no sample input
    assert thread_ids == {threading.get_ident()}


def test_sampling_consumes_no_random_numbers():
    def run(transform):
        generator = np.random.default_rng(0)
        np.random.seed(0)
        tg.seed(0)
        add_noise = make_identity(
            lambda x: x + generator.random() + np.random.rand() + tg.rand(3).data
        )
        function = transform(lambda x: add_noise(x) - 2 * add_noise(x))
        return [function(X), function(X)]

    assert_allclose(run(tg.jit), run(lambda function: function))


def test_sampling_is_undone_while_another_thread_runs():
    log, count, generator = [], 0, np.random.default_rng(0)

    def forward(x):
        nonlocal count
        count += 1
        log.append(generator.random())
        time.sleep(0.02)
        return x

    def spin():
        while not stop.wait(0.001):
            pass

    stop, thread = threading.Event(), threading.Thread(target=spin)
    thread.start()
    try:
        tg.jit(make_identity(forward))(X)
    finally:
        stop.set()
        thread.join()
    assert (count, log) == (1, [np.random.default_rng(0).random()])


def test_empty_inputs_and_results():
    total, nothing = make_identity(np.sum), make_identity(lambda x: x[:0])
    assert tg.jit(lambda x: total(nothing(x)) + x.sum())(X) == 3.5


def test_shape_function_replaces_sampling():
    def forward(x):
        if x.max() < 1.5:
            raise ValueError("too small")
        return x[1:]

    with pytest.raises(tg.CompileError, match=r"too small.*shape="):
        tg.jit(make_identity(forward))(X)
    op = make_identity(forward, shape=lambda shape: (shape[0] - 1,))
    assert tg.jit(op)(X).tolist() == [1, 2]


def test_result_of_another_shape_raises():
    function = tg.jit(make_identity(lambda x: x[x > 0], name="positive"))
    assert_array_equal(function(X), X)
    with pytest.raises(ValueError, match=r"'positive' returned float64\[1\].*float64\[3\]"):
        function(X - 1.5)


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_exception_in_a_rule_leaves_every_value_unchanged(error_type):
    errors = []

    def compute_rule(grad, out, x):
        if errors:
            raise errors.pop()
        return grad

    identity = tg.primitive(np.copy, compute_rule)
    weights, count = Value(X), Value(0.0)

    @tg.jit
    def step():
        count.data += 1
        weights.zero_grad()
        (identity(weights) ** 2).sum().backward()
        weights.data -= 0.25 * weights.grad

    step()
    errors.append(error_type())
    with pytest.raises(error_type):
        step()
    assert_array_equal([weights.data, weights.grad], [X / 2, 2 * X])
    step()
    assert_array_equal(weights.data, X / 4)
    assert count.data == 2


def test_interrupt_that_is_pending_when_a_callback_starts():
    """A native kernel sets the interrupt, as if SIGINT arrived in the kernel before a callback."""
    count = Value(0.0)

    @tg.jit
    def step(x):
        count.data += 1
        return np.sort(x + 1)

    step(X)
    executable = step._specializations[0].compiled.executable
    assert not executable.program.kernels[0].is_callback
    set_interrupt = ctypes.cast(ctypes.pythonapi.PyErr_SetInterruptEx, ctypes.c_void_p).value
    first_call = (ctypes.c_int64 * 2).from_address(executable.task_tables._calls_address)
    first_call[:] = [set_interrupt, signal.SIGINT]
    with pytest.raises(KeyboardInterrupt):
        step(X)
    assert count.data == 1


def test_callbacks_keep_their_order_around_scalar_bytecode():
    log = []
    record = make_identity(lambda x, label: log.append(label) or x)

    def function(x):
        y = x
        for _ in range(200):
            y = np.sin(y)
        return record(y, "first") + record(x, "second")

    tg.jit(function)(1.0)
    assert log == ["first", "second"]


def test_state_shared_with_the_traced_function_is_rejected():
    weights, saved = Value(X), {"total": 0.0}
    read_weights = make_identity(lambda x: x * weights.data)
    save_total = make_identity(lambda x: saved.update(total=x.sum()) or x)
    add_noise = make_identity(lambda x: x + tg.rand(3).data)

    noisy_rule = tg.primitive(np.copy, lambda g, out, x: g + tg.rand(3).data)

    def capture_loop_variable(x):
        for factor in (2, 3):
            x = make_identity(lambda x: factor * x)(x)  # noqa: B023
        return x

    for function, message in [
        (read_weights, "captures a Value"),
        (lambda x: add_noise(x) + tg.rand(3), "random stream"),
        (tg.grad(lambda x: (noisy_rule(x) * tg.rand(3)).sum()), "random stream"),
        (lambda x: save_total(x) / saved["total"], r"changes saved\['total'\]"),
        (capture_loop_variable, "reads .*factor"),
    ]:
        with pytest.raises(tg.CompileError, match=message):
            tg.jit(function)(X)
    assert saved == {"total": 0.0}


@pytest.mark.parametrize(
    "read_value",
    [lambda v: v.data, float, np.asarray, lambda v: v > 0, lambda v: (v * 2).item(), Value.numpy],
)
def test_method_of_a_module_compiles_but_never_reads_a_parameter(read_value):
    class Scale(nn.Module):
        def __init__(self):
            self.weight, self.factor = Value(3.0), 2.0
            self.scale = tg.primitive(self.multiply, lambda g, out, x: g * self.factor)

        def multiply(self, x):
            return x * (self.factor if x.max() < 100 else read_value(self.weight))

        def forward(self, x):
            return self.scale(x * self.weight).sum()

    gradient = tg.jit(tg.grad(Scale()))
    with tg.no_grad():
        assert gradient(X).tolist() == [6, 6, 6]
        with pytest.raises(RuntimeError, match="captures a Value"):
            gradient(100 * X)


def test_forward_may_call_another_compiled_function_but_not_its_caller():
    double = tg.jit(lambda x: 2 * x)
    op = make_identity(lambda x: function(x - 1) if x.max() > 5 else double(x))
    function = tg.jit(lambda x: op(x) + x)
    assert_array_equal(function(X), 3 * X)
    with pytest.raises(RecursionError, match="is running it"):
        function(3 * X)
    assert_array_equal(function(X), 3 * X)


def test_no_cache_retains_the_forward():
    def forward(x):
        return x

    reference = weakref.ref(forward)
    tg.jit(make_identity(forward))(X)
    del forward
    gc.collect()
    assert reference() is None


def test_fit_stays_compiled():
    erf = tg.primitive(special.erf, lambda g, out, x: g * 2 / math.pi**0.5 * np.exp(-x * x))

    class Model(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(3, 4)

        def forward(self, x):
            return tg.median(erf(self.layer(x)), axis=1)

    def train(jit):
        tg.seed(0)
        model, x = Model(), np.random.default_rng(0).normal(size=(50, 3))
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        tg.fit(
            model,
            x,
            x[:, 0],
            loss=nn.mse_loss,
            optimizer=optimizer,
            epochs=3,
            batch_size=8,
            jit=jit,
        )
        return model.layer.weight.data

    assert_allclose(train(True), train(False), atol=1e-5)
