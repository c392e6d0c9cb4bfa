import gc
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    compute_accuracy,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim


@parametrize_jit
@pytest.mark.parametrize("row_count", [48, 50])
def test_fit_matches_manual_training_loop(jit, row_count):
    x, y = make_blobs(row_count)
    reference, expected = make_network(dropout=0.2), []
    optimizer = optim.Adam(reference.parameters(), lr=1e-3)
    for _ in range(5):
        total = 0.0
        for inputs, labels in tg.batches(x, y, batch_size=16):
            optimizer.zero_grad()
            loss = nn.cross_entropy(reference(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(labels)
        expected.append(total / row_count)

    model = make_network(dropout=0.2).eval()
    for parameter in model.parameters():
        parameter.grad = np.ones(parameter.shape)  # left over from earlier work
    history = train(model, x, y, epochs=5, jit=jit)
    assert_same_state(model, reference, 1e-12)
    assert history.loss == pytest.approx(expected, abs=1e-12)
    assert history.compiled is jit and history.val_loss == [] and history.metrics == {}
    assert not any(module.training for module in model.modules())


@parametrize_jit
def test_full_batch_descent_reaches_weighted_least_squares(jit):
    rng = np.random.default_rng(1)
    x, y, weights = rng.normal(size=(20, 2)), rng.normal(size=20), rng.uniform(0, 50, 20)
    model = nn.Linear(2, 1, bias=False, dtype=np.float64)
    options = {"loss": nn.mse_loss, "optimizer": optim.SGD(model.parameters(), 0.3), "jit": jit}
    history = tg.fit(model, x, y, sample_weight=weights, epochs=80, **options)
    sqrt_weights = np.sqrt(weights)
    solution, residual, *_ = np.linalg.lstsq(x * sqrt_weights[:, None], y * sqrt_weights)
    assert model.weight.data[0] == pytest.approx(solution, abs=1e-8)
    assert history.loss[-1] == pytest.approx(residual[0] / weights.sum())


@parametrize_jit
def test_callbacks_and_metrics_do_not_change_training(jit):
    reference = make_network(dropout=0.2)
    expected = train(reference, epochs=6, jit=jit)
    model = make_network(dropout=0.2)
    history = train(
        model, epochs=6, jit=jit, callbacks=[repr], metrics={"accuracy": compute_accuracy}
    )
    assert_same_state(reference, model)
    assert history.loss == expected.loss
    assert history.metrics["accuracy"][-1] == compute_accuracy(
        tg.predict(model, make_blobs()[0]), make_blobs()[1]
    )


@parametrize_jit
def test_validation_is_measured_in_eval_mode_on_its_own_rows(jit):
    (x, y), model = make_blobs(68), make_network(dropout=0.2)
    history = train(
        model,
        x[:50],
        y[:50],
        validation=(x[50:], y[50:]),
        metrics={"accuracy": compute_accuracy},
        jit=jit,
    )
    outputs = tg.predict(model, x[50:])
    assert len(history.val_loss) == len(history.metrics["accuracy"]) == 3
    assert history.val_loss[-1] == pytest.approx(nn.cross_entropy(outputs, y[50:]).item())
    assert history.metrics["accuracy"][-1] == compute_accuracy(outputs, y[50:])


def test_fraction_holds_out_the_same_random_rows_in_every_call():
    targets_by_mode = {True: set(), False: set()}
    model = nn.Linear(1, 1)

    def loss(prediction, target):
        targets_by_mode[model.training].update(target[:, 0])
        return nn.mse_loss(prediction, target)

    for _ in range(2):
        train(model, np.arange(100)[:, None], loss=loss, validation=0.2)
    assert (len(targets_by_mode[True]), len(targets_by_mode[False])) == (80, 20)
    assert targets_by_mode[True].isdisjoint(targets_by_mode[False]) and min(
        targets_by_mode[False]
    ) < 50 < max(targets_by_mode[False])


@parametrize_jit
def test_patience_stops_and_restores_the_best_weights(jit):
    (x, y), model, states = make_blobs(), make_network(), []
    noisy_labels = np.where(np.arange(50) < 15, (y + 1) % 3, y)
    history = train(
        model,
        optimizer=optim.Adam(model.parameters(), 0.02),
        validation=(x, noisy_labels),
        patience=3,
        epochs=100,
        callbacks=[lambda history: states.append(model.state_dict())],
        jit=jit,
    )
    assert 0 < history.best_epoch == np.argmin(history.val_loss) == history.epochs - 4
    assert_same_state(model, states[history.best_epoch])


def test_only_true_stops_training_and_every_callback_still_runs():
    calls = []
    callbacks = [lambda history: np.int64(history.epochs) == 2, calls.append, lambda history: 12]
    assert train(make_network(), epochs=9, callbacks=callbacks).epochs == len(calls) == 2


@parametrize_jit
def test_callback_can_change_the_learning_rate(jit):
    model = make_network()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer=optimizer, callbacks=[lambda _: setattr(optimizer, "lr", 0)], jit=jit)
    once = make_network()
    train(once, epochs=1, jit=jit)
    assert_same_state(model, once)


@parametrize_jit
def test_gradients_from_a_callback_are_discarded(jit):
    reference, model = make_network(), make_network()
    train(reference, shuffle=False, jit=jit)
    callbacks = [lambda history: model(make_blobs()[0]).sum().backward()]
    assert train(model, shuffle=False, callbacks=callbacks, jit=jit).compiled is jit
    assert_same_state(model, reference)


@parametrize_jit
def test_only_the_optimizers_parameters_change(jit):
    model = make_network()
    before = model.state_dict()
    train(model, optimizer=optim.SGD(model[2].parameters(), 0.1), jit=jit)
    changed = [
        name for name, current in model.state_dict().items() if (current != before[name]).any()
    ]
    assert changed == ["2.weight", "2.bias"]
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_without_y_the_target_is_x():
    x, models = make_blobs()[0], []
    for data in [(x,), (x, x)]:
        tg.seed(0)
        models.append(nn.MLP(4, [2, 4]))
        train(models[-1], *data, loss=nn.mse_loss)
    assert_same_state(*models)


def test_loss_per_row_is_averaged():
    mean, per_row = make_network(), make_network()
    train(mean, shuffle=False)
    train(per_row, shuffle=False, loss=lambda *pair: nn.cross_entropy(*pair, reduction="none"))
    assert_same_state(mean, per_row, 1e-12)


def test_uncompilable_step_trains_eagerly_with_one_warning():
    def branching_loss(outputs, labels):
        loss = nn.cross_entropy(outputs, labels)
        return loss if loss.item() > 0 else -loss

    model = make_network()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        history = train(model, loss=branching_loss, validation=0.2, jit=True)
    assert len(records) == 1 and "loss.item() > 0" in str(records[0].message)
    eager = make_network()
    assert not history.compiled and history.loss == train(eager, validation=0.2).loss
    assert_same_state(model, eager)


def save_and_memory_map(x, directory):
    np.save(directory / "x.npy", x)
    return np.load(directory / "x.npy", mmap_mode="r")


CONVERTERS = {
    "list": lambda x, directory: x.tolist(),
    "bytes": lambda x, directory: x.astype(np.uint8),
    "half": lambda x, directory: x.astype(np.float16),
    "big-endian": lambda x, directory: x.astype(">f8"),
    "objects": lambda x, directory: x.astype(object),
    "strided": lambda x, directory: np.asfortranarray(x[::-1].repeat(2, axis=1))[::-1, ::2],
    "frame": lambda x, directory: pd.DataFrame(x, index=np.arange(len(x))[::-1]),
    "mixed frame": lambda x, directory: pd.DataFrame(x).astype({0: "Int64", 1: "float32", 2: int}),
    "value": lambda x, directory: tg.Value(x),
    "mapped": save_and_memory_map,
}


@parametrize_jit
@pytest.mark.parametrize("converter", CONVERTERS)
def test_input_formats_match_contiguous_float_array(converter, jit, tmp_path):
    x, y = make_blobs(32)
    x = np.abs(x).round()
    clean = make_network()
    train(clean, x, y, epochs=1)
    model, converted = make_network(), CONVERTERS[converter](x, tmp_path)
    assert train(model, converted, y[:, None].tolist(), epochs=1, jit=jit).compiled is jit
    assert_same_state(model, clean, 1e-12)
    assert tg.predict(model, converted) == pytest.approx(tg.predict(clean, x))


@pytest.mark.parametrize("dtype", [np.float16, ">i4"])
def test_non_native_dtype_is_converted_in_chunks(dtype):
    x = np.random.default_rng(0).integers(0, 9, (20_003, 200))
    models, histories, peaks = [], [], []
    for converted in (x.astype(np.float32), x.astype(dtype)):
        tg.seed(0)
        models.append(nn.Linear(200, 3))
        train(nn.Linear(200, 3), converted[:53], x[:53, 0] % 3, batch_size=50, epochs=1, jit=True)
        tracemalloc.start()
        histories.append(
            train(models[-1], converted, x[:, 0] % 3, batch_size=50, epochs=2, jit=True)
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_same_state(*models, 1e-5)
    assert histories[1].compiled and histories[1].loss == pytest.approx(histories[0].loss)
    assert peaks[1] < x.size * 4 / 3


def test_data_is_not_copied_and_memory_is_constant(tmp_path):
    x = save_and_memory_map(np.ones((8000, 500), np.float32), tmp_path)
    model, sizes = nn.Linear(500, 3), []
    options = {"batch_size": 200, "validation": 0.1, "checkpoint": tmp_path / "run"}

    def record_memory(history):
        gc.collect(0)
        sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        train(model, x, np.zeros(len(x), int), epochs=5, callbacks=[record_memory], **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3
    assert sizes[-1] - sizes[1] < 50_000


def test_progress_bar_is_off_by_default_in_a_pipe(capsys):
    import ipykernel  # noqa: F401 (a script that has loaded it is still no notebook)

    train(make_network())
    assert capsys.readouterr() == ("", "")
    history = train(make_network(), progress=True, validation=0.2)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "epoch 3/3: 100%" in last and f"val_loss={history.val_loss[-1]:.4g}" in last


def test_plot_shows_each_curve(tmp_path):
    history = train(
        make_network(), validation=0.2, patience=5, metrics={r"$\hits$": compute_accuracy}
    )
    figure = history.plot().figure
    figure.savefig(tmp_path / "history.svg")
    losses, scores = ([list(line.get_ydata()) for line in axes.lines] for axes in figure.axes)
    assert losses[:2] == [history.loss, history.val_loss]
    assert scores[0] == history.metrics[r"$\hits$"]
