"""Clipping, `drop_last` and schedules in `fit`. The reference is a hand-written eager loop."""

import math
import sys

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.training import updates


def warm_up(step):
    return step / 3 if step < 3 else math.exp(-step / 9)


def make_sequence(optimizer):
    phases = [
        optim.LinearLR(optimizer, total_iters=3),
        optim.LambdaLR(optimizer, lambda step: [1.0, 0.5, 0.7, 0.2, 0.9, 0.4][step]),
        optim.CosineAnnealingLR(optimizer, 4),
    ]
    return optim.SequentialLR(optimizer, phases, [3, 9])


SCHEDULES = {
    "lambda": lambda optimizer: optim.LambdaLR(optimizer, warm_up),
    "multi_step": lambda optimizer: optim.MultiStepLR(optimizer, [2, 11], 0.5),
    "sequential": make_sequence,
    "one_cycle": lambda optimizer: optim.OneCycleLR(optimizer, [0.1, 0.01], 16),
    "plateau": lambda optimizer: optim.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9),
}


def build_run(cls=optim.AdamW, schedule="lambda", **model_options):
    model = make_network(**model_options)
    first, second = ([p for p in model.parameters() if p.ndim == 2][i : i + 1] for i in (0, 1))
    optimizer = cls([{"params": first}, {"params": second, "lr": 0.02}], lr=0.05)
    callbacks = [SCHEDULES[schedule](optimizer)]
    return model, {"optimizer": optimizer, "callbacks": callbacks, "schedule_interval": "step"}


@parametrize_jit
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_fit_equals_a_custom_loop(schedule, jit, monkeypatch):
    monkeypatch.setattr(updates, "MAX_PREFETCH_COUNT", 5)
    expected_model, options = build_run(schedule=schedule)
    optimizer, expected_losses = options["optimizer"], []
    for _ in range(4):
        losses = []
        for x, y in list(tg.batches(*make_blobs(), batch_size=16))[:-1]:
            optimizer.zero_grad()
            (loss := nn.cross_entropy(expected_model(x), y)).backward()
            optim.clip_grad_norm_(optimizer.params, 0.4)
            optimizer.step()
            losses.append(loss.item())
            if schedule != "plateau":
                options["callbacks"][0].step()
        expected_losses.append(np.mean(losses))
        if schedule == "plateau":
            options["callbacks"][0].step(expected_losses[-1])

    model, options = build_run(schedule=schedule)
    history = train(model, epochs=4, jit=jit, max_grad_norm=0.4, drop_last=True, **options)
    assert history.compiled == jit and history.loss == pytest.approx(expected_losses)
    assert_same_state(model, expected_model, 1e-10)
    assert_same_state(options["optimizer"], optimizer, 1e-10)


@pytest.mark.parametrize("schedule", ["sequential", "one_cycle"])
def test_compiled_epoch_makes_no_python_call_per_batch(schedule):
    model, options = build_run(schedule="multi_step")
    optimizer = options["optimizer"]
    options["callbacks"] = [
        make_sequence(optimizer)
        if schedule == "sequential"
        else optim.OneCycleLR(optimizer, 0.1, 10**5)
    ]
    options |= {"jit": True, "epochs": 1, "batch_size": 1, "max_grad_norm": 1.0}
    data, events = make_blobs(20_000), []
    train(model, *data, **options)
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(event))
    try:
        train(model, *data, **options)
    finally:
        sys.setprofile(None)
    assert options["callbacks"][0].last_epoch == 40_000 and len(events) < 20_000


@pytest.mark.parametrize("first_read", [0, 7, 11])
def test_lambda_that_reads_a_value_is_not_evaluated_ahead(first_read, monkeypatch):
    monkeypatch.setattr(updates, "MAX_PREFETCH_COUNT", 5)
    model = make_network()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    schedule = optim.LambdaLR(optimizer, lambda n: optimizer.lr / 2 if n >= first_read else 1)
    options = {"optimizer": optimizer, "callbacks": [schedule], "schedule_interval": "step"}
    if first_read:
        with pytest.raises(RuntimeError, match="lr_lambda.* a Value"):
            train(model, jit=True, **options)
    else:
        with pytest.warns(UserWarning, match="training eagerly"):
            train(model, jit=True, **options)
        assert optimizer.lr == 0.5**13


RESUMED_RUNS = [
    (optim.Adam, "one_cycle"),
    (optim.SGD, "one_cycle"),
    (optim.Muon, "lambda"),
    (optim.Adagrad, "sequential"),
    (optim.Adadelta, "multi_step"),
    (optim.RMSprop, "plateau"),
]


@parametrize_jit
@pytest.mark.parametrize(("cls", "schedule"), RESUMED_RUNS)
def test_resumed_run_is_bit_identical(cls, schedule, jit, tmp_path):
    def run(epochs, path=None):
        model, options = build_run(cls, schedule, dtype=np.float32, dropout=0.2)
        options |= {"max_grad_norm": 0.5, "drop_last": True, "checkpoint": path}
        return model, options["optimizer"], train(model, epochs=epochs, jit=jit, **options)

    run(2, tmp_path / "run")
    (model, optimizer, history), expected = run(5, tmp_path / "run"), run(5)
    assert history == expected[2] and history.compiled == jit
    assert_same_state(model, expected[0])
    assert_same_state(optimizer, expected[1])


def test_options_that_a_callback_assigns_resume_bit_for_bit(tmp_path):
    def run(epochs, path=None):
        model = make_network(dtype=np.float32)
        optimizer = optim.Adam(model.parameters(), 0.05)

        def assign_options(history):
            count = history.epochs
            optimizer.param_groups[0].update(weight_decay=0.1 / count, betas=(0.9**count, 0.99))

        options = {"callbacks": [assign_options], "checkpoint": path, "drop_last": True}
        train(model, optimizer=optimizer, epochs=epochs, jit=True, **options)
        return model

    run(2, tmp_path / "run")
    assert_same_state(run(4, tmp_path / "run"), run(4))


def test_interrupted_epoch_resumes_with_the_same_optimizer(tmp_path):
    def interrupt(prediction, y):
        if next(call_counter) == 6:
            raise KeyboardInterrupt
        return nn.cross_entropy(prediction, y)

    expected, options = build_run(schedule="one_cycle")
    train(expected, **options)
    (model, options), call_counter = build_run(schedule="one_cycle"), iter(range(99))
    with pytest.raises(KeyboardInterrupt):
        train(model, loss=interrupt, checkpoint=tmp_path / "run", **options)
    train(model, checkpoint=tmp_path / "run", **options)
    assert_same_state(model, expected)


def test_changed_group_setting_raises_on_resuming(tmp_path):
    model, options = build_run(schedule="multi_step")
    train(model, epochs=1, checkpoint=tmp_path / "run", **options)
    model, options = build_run(schedule="multi_step")
    options["optimizer"].param_groups[1]["lr"] = 0.5
    with pytest.raises(ValueError, match="param_groups.1.lr = 0.02"):
        train(model, checkpoint=tmp_path / "run", **options)


def test_error_in_the_first_epoch_restores_the_schedule():
    (model, options), (x, y) = build_run(schedule="one_cycle"), make_blobs()
    expected = options["optimizer"].state_dict()
    with pytest.raises((ValueError, IndexError)):
        train(model, x, np.r_[y[:-1], 9], shuffle=False, **options)
    assert_same_state(options["optimizer"], expected)


def test_plateau_monitors_the_validation_loss():
    model, options = build_run(schedule="plateau")
    history = train(model, validation=0.2, **options)
    assert options["callbacks"][0].best == history.val_loss[0]


@parametrize_jit
def test_group_that_a_callback_adds_is_trained(jit):
    model = nn.Sequential(make_network(), nn.Identity())
    optimizer, head = optim.SGD(model.parameters(), 0.1), nn.Linear(3, 3, dtype=np.float64)
    initial_weight = head.weight.numpy()

    def add_head(history):
        if history.epochs == 1:
            model[1] = head
            optimizer.add_param_group({"params": head.parameters()})

    assert train(model, optimizer=optimizer, callbacks=[add_head], jit=jit).compiled == jit
    assert (head.weight.data != initial_weight).all()


def test_run_with_an_added_group_resumes_once_the_group_is_added(tmp_path):
    def run(epochs, path=None, has_second_group=False):
        model = make_network()
        optimizer = optim.Adam(model[2].parameters(), 0.1)

        def unfreeze(history=None):
            if len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": model[0].parameters()})

        callbacks = [optim.ExponentialLR(optimizer, 0.5), unfreeze]
        if has_second_group:
            unfreeze()
        train(model, optimizer=optimizer, callbacks=callbacks, epochs=epochs, checkpoint=path)
        return model

    run(2, tmp_path / "run")
    with pytest.raises(ValueError, match="parameter groups"):
        run(4, tmp_path / "run")
    assert_same_state(run(4, tmp_path / "run", has_second_group=True), run(4))


def test_drop_last_shuffles_a_single_batch():
    rows = set()

    def record_rows(prediction, y):
        rows.update(y.tolist())
        return prediction.sum()

    train(make_network(), make_blobs(20)[0], np.arange(20), loss=record_rows, drop_last=True)
    assert len(rows) > 16


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda o: {"max_grad_norm": 0}, "pass None"),
        (lambda o: {"max_grad_norm": -1}, "max_grad_norm must be at least 0"),
        (lambda o: {"drop_last": True, "batch_size": 51}, "leaves no batch"),
        (lambda o: {"schedule_interval": "batch"}, "'epoch', 'step'"),
        (lambda o: {"callbacks": []}, r"callbacks=\[schedule\]"),
        (lambda o: {"optimizer": None}, "another optimizer"),
        (lambda o: {"callbacks": [optim.ReduceLROnPlateau(o, "max")]}, "would maximise"),
        (
            lambda o: {
                "callbacks": [optim.OneCycleLR(o, 0.1, epochs=3, steps_per_epoch=4)],
                "schedule_interval": "epoch",
            },
            "schedule_interval='step'",
        ),
    ],
)
def test_invalid_option_raises_before_training(make_options, message):
    model, options = build_run()
    with pytest.raises(ValueError, match=message):
        train(model, **options | make_options(options["optimizer"]))
    assert_same_state(model, make_network())
