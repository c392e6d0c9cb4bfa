from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tinygrad_ml as tg
from tests.training.common import make_blobs, make_network
from tinygrad_ml import nn
from tinygrad_ml.training import loop, prediction
from tinygrad_ml.training.shuffling import Shuffler


def generate_shuffles(row_count, epochs):
    return Shuffler(np.arange(row_count)).generate_orders(epochs)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(0, 2**64 - 1))
def test_epoch_has_each_row_once_and_keeps_pairs(row_count, batch_size, seed):
    tg.seed(seed)
    first, second = zip(*tg.batches(range(row_count), -np.arange(row_count), batch_size=batch_size))  # noqa: B905
    assert all(len(batch) == batch_size for batch in first[:-1])
    assert sorted(np.concatenate(first)) == list(range(row_count))
    assert (np.concatenate(first) == -np.concatenate(second)).all()


def test_every_order_is_equally_likely():
    counts = Counter()
    for seed in range(600):
        tg.seed(seed)
        counts[tuple(generate_shuffles(4, 1 + 3 * seed)[-1])] += 1
    assert len(counts) == 24 and stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("row_count", [200, 1100])
def test_batch_cooccurrence_matches_independent_shuffles(row_count):
    tg.seed(0)
    orders = generate_shuffles(row_count, 130)
    assert (np.sort(orders) == np.arange(row_count)).all() and len(np.unique(orders, axis=0)) == 130
    batch = orders.argsort(axis=1)[:, :200] // 20
    cooccurrence_counts = (batch[:, :, None] == batch[:, None]).sum(axis=0)[np.triu_indices(200, 1)]
    distribution = stats.binom(130, 19 / (row_count - 1))
    assert cooccurrence_counts.mean() == pytest.approx(distribution.mean(), rel=0.05)
    assert cooccurrence_counts.std() == pytest.approx(distribution.std(), rel=0.1)


@pytest.mark.parametrize("row_count", [30, 400, 2000])
def test_shuffle_depends_on_the_seed_and_the_epoch_alone(row_count):
    tg.seed(5)
    orders = generate_shuffles(row_count, 140)
    tg.seed(5)
    for expected in orders:
        tg.rand(7)
        assert (next(tg.batches(np.arange(row_count), batch_size=row_count)) == expected).all()
    tg.seed(6)
    assert len({*map(tuple, orders), *map(tuple, generate_shuffles(row_count, 3))}) == 143


def test_batches_validates_before_iteration():
    with pytest.raises(ValueError, match="array 0 has 2, array 1 has 1"):
        tg.batches([1, 2], [1], batch_size=1)


@pytest.mark.parametrize("row_count", [1, 256, 257, 700])
def test_predict_uses_eval_mode_and_preserves_module_modes(row_count):
    x, model = make_blobs(row_count)[0], make_network(dropout=0.5)
    model[0].eval()
    outputs = tg.predict(model, x)
    assert [layer.training for layer in model] == [False, True, True, True]
    weights = model.state_dict()
    hidden = np.maximum(x @ weights["0.weight"].T + weights["0.bias"], 0)
    assert outputs == pytest.approx(hidden @ weights["3.weight"].T + weights["3.bias"])
    assert type(outputs) is np.ndarray and outputs.flags.writeable


def test_predict_uses_eval_mode_for_methods_and_compiled_functions():
    x, model = make_blobs()[0], make_network(dropout=0.5)
    for function in (model.forward, tg.jit(model), tg.jit(model.forward)):
        assert tg.predict(function, x) == pytest.approx(tg.predict(model, x))


def test_predict_compiles_above_work_threshold_and_falls_back_without_warning(monkeypatch, recwarn):
    x, model = make_blobs(700)[0], make_network()
    loops, batch_loop = [], loop.BatchLoop
    monkeypatch.setattr(loop, "BatchLoop", lambda step: loops.append(step) or batch_loop(step))
    expected = tg.predict(model, x)
    assert not loops
    monkeypatch.setattr(prediction, "_MIN_WORK_TO_COMPILE", 1000)
    assert tg.predict(model, x) == pytest.approx(expected)
    assert tg.predict(lambda x: model(x) if x.max() > 0 else x, x) == pytest.approx(expected)
    assert len(loops) == 2 and not recwarn


def test_predict_rejects_invalid_inputs_and_outputs():
    with pytest.raises(ValueError, match=r"pass x\[None\]"):
        tg.predict(make_network(), [1, 2, 3, 4])
    with pytest.raises(ValueError, match="NaN in row 0, column 1"):
        tg.predict(make_network(), [[1, np.nan, 3, 4]])
    with pytest.raises(TypeError, match="returned a list"):
        tg.predict(lambda x: [x, x], np.ones((2, 4)))
    with pytest.raises(ValueError, match="Select the outputs"):
        tg.predict(lambda x: (x, x.sum()), np.ones((2, 4)))


def test_batches_keep_the_nesting_of_dicts():
    rows = np.arange(5)
    batches = list(tg.batches({"a": rows, "b": (-rows, None)}, 2 * rows, batch_size=3))
    assert sorted(np.concatenate([x["a"] for x, _ in batches])) == list(rows)
    for x, y in batches:
        assert (x["b"][0] == -x["a"]).all() and x["b"][1] is None and (y == 2 * x["a"]).all()
    assert next(tg.batches({"a": rows}, batch_size=2))["a"].shape == (2,)
    assert next(tg.batches((rows, rows, rows), batch_size=2)).shape == (2, 5)


@pytest.mark.parametrize(("batch_first", "shape"), [(False, (600, 2, 4)), (True, (600, 4))])
@pytest.mark.parametrize("kind", ["recurrent", "attention"])
def test_predict_does_not_cut_a_sequence_along_axis_0(kind, batch_first, shape):
    gru = nn.GRU(4, 3, batch_first=batch_first)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first).eval()
    model = encoder if kind == "attention" else lambda x: gru(x)[0]
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(tg.predict(model, x), model(x).data, atol=1e-6)
