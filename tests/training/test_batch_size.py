"""What `fit` reports does not depend on the batch size, and any last batch trains."""

from functools import partial

import numpy as np
import pytest
from scipy.special import log_softmax

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim

WEIGHTS = np.array([1.0, 9.0, 0.0])


def mix_terms(outputs, y):
    weighted = nn.cross_entropy(outputs, y, weight=WEIGHTS)
    ignoring = nn.cross_entropy(outputs, y, ignore_index=0)
    return 0.3 * weighted + ignoring / 2 + (outputs**2).mean()


LOSSES = {
    "partial": partial(nn.cross_entropy, weight=WEIGHTS),
    "lambda": lambda outputs, y: nn.cross_entropy(outputs, y, weight=WEIGHTS),
    "smoothed": partial(nn.cross_entropy, weight=WEIGHTS, label_smoothing=0.2),
    "ignore_index": partial(nn.cross_entropy, ignore_index=1),
    "several_terms": mix_terms,
    "sum": partial(nn.cross_entropy, weight=WEIGHTS, reduction="sum"),
    "two_sums": lambda outputs, y: sum(
        [nn.cross_entropy(outputs, y, reduction="sum"), nn.l1_loss(outputs, 0, reduction="sum")]
    ),
    "sum_over_row_count": lambda outputs, y: nn.mse_loss(outputs, 0, reduction="sum") / len(y),
}


def evaluate_fixed_model(model, x, y, **options):
    optimizer = optim.SGD(model.parameters(), lr=0.0)
    return train(model, x, y, optimizer=optimizer, **options)


@parametrize_jit
@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_equal_those_of_one_batch(name, batch_size, jit):
    (x, y), model, loss = make_blobs(23), make_network(), LOSSES[name]
    expected = loss(model(x), y).item()
    options = {"loss": loss, "batch_size": batch_size, "jit": jit}
    history = evaluate_fixed_model(model, x, y, validation=(x, y), epochs=1, **options)
    assert history.compiled is jit
    assert history.loss + history.val_loss == pytest.approx([expected] * 2)
    history = evaluate_fixed_model(model, x, y, epochs=4, **options)
    assert history.loss == pytest.approx([expected] * 4)


@pytest.mark.parametrize("seed", range(10))
def test_weighted_losses_and_metrics_match_numpy_for_random_batches(seed):
    rng = np.random.default_rng(seed)
    (x, y), model = make_blobs(rng.integers(3, 40)), make_network(seed)
    class_weights, row_weights = rng.uniform(0, 5, 3), rng.uniform(0, 5, len(x))
    losses = -log_softmax(tg.predict(model, x), axis=1)[np.arange(len(x)), y]
    options = {
        "loss": partial(nn.cross_entropy, weight=class_weights),
        "batch_size": rng.integers(1, 45),
        "metrics": {"spread": lambda outputs, y: outputs.std()},
    }
    history = evaluate_fixed_model(model, x, y, validation=(x, y), **options)
    assert history.val_loss[-1] == pytest.approx(np.average(losses, weights=class_weights[y]))
    assert history.metrics["spread"][-1] == pytest.approx(model(x).data.std())
    options |= {"validation": (x, y, row_weights), "sample_weight": row_weights}
    history = evaluate_fixed_model(model, x, y, **options)
    expected = np.average(losses * class_weights[y], weights=row_weights)
    assert history.loss + history.val_loss == pytest.approx([expected] * 6)


@parametrize_jit
def test_weighted_losses_of_epochs_that_run_together_stay_separate(jit):
    combined = train(make_network(), loss=mix_terms, epochs=8, jit=jit)
    separate = train(make_network(), loss=mix_terms, epochs=8, jit=jit, patience=8)
    assert combined.loss == pytest.approx(separate.loss, abs=1e-12)


def test_loss_may_have_a_weighted_term_in_some_batches_only():
    def loss(outputs, y):
        return nn.cross_entropy(outputs, y, weight=WEIGHTS if y[0] else None)

    (x, y), model = make_blobs(2), make_network()
    history = evaluate_fixed_model(model, x, y, loss=loss, batch_size=1)
    assert history.loss[-1] == pytest.approx(nn.cross_entropy(model(x), y).item())


@parametrize_jit
def test_batch_of_zero_weight_labels_changes_nothing(jit):
    x, y = make_blobs(12)[0], np.repeat([0, 2, 1], 4)
    models, losses = [make_network(), make_network()], []
    for model, rows in zip(models, [y >= 0, y != 2], strict=True):
        options = {"optimizer": optim.SGD(model.parameters(), 0.1), "shuffle": False, "jit": jit}
        history = train(model, x[rows], y[rows], loss=LOSSES["lambda"], batch_size=4, **options)
        losses.append(history.loss)
    assert_same_state(*models, 1e-12)
    assert losses[0] == pytest.approx(losses[1])


@parametrize_jit
def test_validation_without_any_weight_raises(jit):
    with pytest.raises(ValueError, match="every label has class weight 0"):
        train(
            make_network(), loss=LOSSES["lambda"], validation=(make_blobs(4)[0], [2] * 4), jit=jit
        )


@parametrize_jit
@pytest.mark.parametrize("row_count", [33, 65])
def test_single_last_row_joins_the_previous_batch_for_batch_norm(row_count, jit):
    def make_model():
        return nn.Sequential(nn.BatchNorm1d(4, dtype=np.float64), make_network())

    (x, y), expected = make_blobs(row_count), make_model()
    optimizer, expected_losses = optim.Adam(expected.parameters()), []
    for _ in range(3):
        total = 0.0
        for rows in np.split(np.arange(row_count), range(32, row_count - 1, 32)):
            optimizer.zero_grad()
            loss = nn.cross_entropy(expected(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        expected_losses.append(total / row_count)
    model = make_model()
    history = train(model, x, y, batch_size=32, shuffle=False, jit=jit)
    assert history.compiled is jit and history.loss == pytest.approx(expected_losses)
    assert_same_state(model, expected, 1e-9)


def test_batch_norm_without_running_statistics_evaluates_a_single_last_row():
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), make_network())
    metrics = {"row_count": lambda outputs, y: len(outputs)}
    history = train(model, validation=make_blobs(257), metrics=metrics, epochs=1)
    assert history.metrics["row_count"] == [257]
