"""A function that is called with many signatures compiles only those that repay it."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.compiler.frontend import budget
from tinygrad_ml.compiler.frontend.budget import CompileBudget, Cost
from tinygrad_ml.compiler.runtime.compile_cache import compilation_hook

pytestmark = pytest.mark.filterwarnings("error")
COST = Cost(10, kernel_compilation=1e6, node_compilation=0, eager_dispatch=1e5, eager_arithmetic=0)


@pytest.fixture
def no_credit(monkeypatch):
    monkeypatch.setattr(budget, "_INITIAL_CREDIT", 0)


@pytest.fixture
def compilations():
    graphs = []
    with compilation_hook.set(lambda graph, *_: graphs.append(graph)):
        yield graphs


def make_recurrent_step():
    tg.seed(0)
    read, carry = nn.Linear(3, 4), nn.Linear(4, 4)
    optimizer = optim.Adam(read.parameters() + carry.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        state = read(x[:, 0]).tanh()
        for index in range(1, x.shape[1]):
            state = (read(x[:, index]) + carry(nn.functional.dropout(state, 0.2))).tanh()
        optimizer.step()  # a write before the check of the labels
        read.bias.data += 0.01
        loss = nn.cross_entropy(state, y)
        loss.backward()
        optimizer.step()
        return {"loss": loss, "weight": read.weight.data}

    return step, optimizer


def make_batch(length):
    rng = np.random.default_rng(length)
    return rng.standard_normal((5, length, 3), np.float32), rng.integers(4, size=5)


def test_many_lengths_compile_once_and_match_eager_code(no_credit, compilations):
    batches = [make_batch(length) for length in [2, *range(3, 14), 2]]
    step = make_recurrent_step()[0]
    expected = [step(*batch)["loss"].item() for batch in batches]
    compiled = tg.jit(make_recurrent_step()[0])
    assert [compiled(*batch)["loss"].item() for batch in batches] == pytest.approx(expected, 1e-4)
    assert len(compilations) == 1


def test_a_recurring_shape_is_compiled(no_credit, compilations):
    double = tg.jit(lambda x: 2 * x)
    double(np.ones(2))
    x = np.ones(100_000)
    assert double(x).sum() == 200_000 and len(compilations) == 1
    for _ in range(200):
        double(x)
    assert len(compilations) == 2


def test_compiled_calls_pay_for_a_last_batch(no_credit, compilations):
    double, x = tg.jit(lambda x: 2 * x), np.ones(100_000)
    for _ in range(200):
        double(x)
    double(x[:7])
    assert len(compilations) == 2


def test_a_deferred_call_keeps_the_guarantees_of_a_compiled_one(no_credit, compilations):
    step, optimizer = make_recurrent_step()
    step = tg.jit(step)
    step(*make_batch(2))
    result = step(*make_batch(3))
    assert not np.shares_memory(result["weight"], optimizer.params[0].data)
    with pytest.raises(RuntimeError, match="cannot pass back"):
        result["loss"].backward()

    def read_state():
        values = [*optimizer.params, *optimizer.grad_sum, tg.engine.random.get_current_stream()]
        return [(np.array(v.data).tolist(), np.array(v.grad).tolist()) for v in values]

    before = read_state()
    with pytest.raises((IndexError, ValueError), match="9"):
        step(make_batch(4)[0], np.full(5, 9))
    assert read_state() == before and len(compilations) == 1


def test_a_deferred_call_returns_a_new_leaf_with_its_gradient(no_credit):
    @tg.jit
    def differentiate(x):
        leaf = Value(x, label="leaf")
        (leaf * leaf).sum().backward()
        return leaf

    for size in (1, 2):
        leaf = differentiate(np.full(size, 3.0))
        assert (leaf.op, leaf.label, leaf.requires_grad) == (None, "leaf", True)
        assert leaf.grad.tolist() == [6.0] * size


def test_the_body_of_a_scan_counts_once_for_compiling_and_each_time_for_running():
    def estimate(length):
        total = tg.jit(lambda xs: tg.scan(lambda c, x: (np.tanh(c + x), None), 0.0, xs)[0])
        total(np.ones(length))
        cost = total._specializations[0].cost
        return cost.estimate_compilation(length), cost.estimate_eager_call(length)

    short, long = estimate(100), estimate(1000)
    assert long[0] == short[0] and long[1] > 8 * short[1]


def count_compilations(signatures, capacity):
    account, compiled = CompileBudget(), []
    compilation_count = 0
    for signature in signatures:
        account.record_calls(signature in compiled)
        evicts = len(compiled) == capacity
        if signature not in compiled and account.request_compilation(signature, 10, evicts):
            account.record_compilation(COST)
            compiled = [signature, *compiled][:capacity]
            compilation_count += 1
    return compilation_count


@pytest.mark.parametrize(
    ("signatures", "minimum", "maximum"),
    [
        (range(1000), 1, 1),  # none recurs
        ([*range(12)] * 20, 12, 12),  # all recur and fit
        ([*range(100)] * 100, 32, 32 + 10_000 // 80),  # more than fit
    ],
    ids=["unique", "few", "many"],
)
def test_compile_time_is_bounded_by_eager_time(signatures, minimum, maximum):
    assert minimum <= count_compilations(signatures, 32) <= maximum


def test_a_call_on_other_values_is_compiled_so_that_an_error_changes_none(no_credit):
    @tg.jit
    def step(layer, labels):
        layer.bias.data += 1
        return nn.cross_entropy(layer(np.ones((len(labels), 2))), labels)

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    step(first, np.zeros(1, int))
    before = second.bias.numpy()
    with pytest.raises(ValueError, match="9"):
        step(second, np.full(2, 9))
    assert (second.bias.data == before).all()


def test_a_deferred_call_returns_scalars(no_credit, compilations):
    weight = Value(3.0)
    scale = tg.jit(lambda factor: (weight * factor, weight, factor))
    for factor in (1, 2):
        product, same, number = scale(factor)
        assert (product.data, same.data, number) == (3.0 * factor, 3.0, factor)
        assert same is not weight
    assert len(compilations) == 1
