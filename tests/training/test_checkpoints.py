import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.training import resumable
from tests.training.common import (
    assert_same_state,
    compute_accuracy,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.training import files
from tinygrad_ml.training.shuffling import split_validation_rows

FILES = Path(__file__).parent / "files"


def start_python(*arguments):
    return subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)


@parametrize_jit
def test_repeatedly_killed_run_matches_uninterrupted_run(tmp_path, jit):
    path = tmp_path / "killed" / "run.safetensors"
    # Only the first process has the right seed, so the others must restore it from the file.
    for seed, delay in enumerate([0.0, 0.0007, 0.004]):
        with start_python(resumable.__file__, path, jit, seed) as process:
            try:
                printed_epochs = [int(process.stdout.readline()) for _ in range(3)]
                time.sleep(delay)  # an epoch is printed just before its checkpoint is written
            finally:
                process.kill()
        assert printed_epochs[0] > 2 * seed
    epochs = len(files.read(path)[0]["_fit/loss"]) + 5
    model, history = resumable.run(path, epochs, jit, seed=9)
    uninterrupted, expected = resumable.run(tmp_path / "uninterrupted", epochs, jit)
    assert history == expected and history.compiled is jit
    assert_same_state(model, uninterrupted)
    assert_same_state(files.read(path)[0], files.read(tmp_path / "uninterrupted")[0])
    assert os.listdir(path.parent) == [path.name]


INTERRUPTED_SCRIPT = """
import signal, sys, numpy as np, tinygrad_ml as tg
signal.signal(signal.SIGINT, signal.default_int_handler)
x, model = np.ones((3_000_000, 4), np.int8), tg.nn.MLP(4, [200, 200, 4])
options = {"loss": tg.nn.mse_loss, "batch_size": 1, "shuffle": False, "jit": sys.argv[1] == "True"}
tg.fit(model, x[:2], epochs=1, **options)
before = model.state_dict()["4.bias"]
try:
    print("training", flush=True)
    tg.fit(model, x, epochs=1000, **options)
except KeyboardInterrupt:
    trained = (model.state_dict()["4.bias"] != before).any()
    print(trained, model.training, np.isfinite(tg.predict(model, x[:2])).all(), end=" ")
    print(tg.fit(model, x[:2], epochs=1, **options).epochs)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
@parametrize_jit
def test_ctrl_c_within_a_long_epoch_leaves_a_usable_model(jit):
    with start_python("-c", INTERRUPTED_SCRIPT, jit) as process:
        try:
            process.stdout.readline()
            time.sleep(0.7)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0].split() == [b"True", b"False", b"True", b"1"]
        finally:
            process.kill()


def test_early_stopping_state_survives_resume(tmp_path):
    uninterrupted, expected = resumable.run(None, 200, False, patience=6)
    assert expected.epochs < 200
    path = tmp_path / "run"
    resumable.run(path, expected.epochs - 3, False, patience=6)
    for seed in (1, 2):
        model, history = resumable.run(path, 200, False, seed, patience=6)
        assert history == expected
        assert_same_state(model, uninterrupted)
    loaded, _ = resumable.run(None, 0, False, seed=3)
    tg.load(path, loaded)
    assert_same_state(loaded, uninterrupted)


def test_stopped_run_continues_once_the_callback_is_removed(tmp_path):
    stop = [lambda history: history.epochs == 2]
    assert resumable.run(tmp_path / "run", 4, False, callbacks=stop)[1].epochs == 2
    assert resumable.run(tmp_path / "run", 4, False)[1] == resumable.run(None, 4, False)[1]


def test_stale_temporary_file_is_removed(tmp_path):
    (tmp_path / f".run[1].{'a' * 32}.partial").write_bytes(b"half")
    (tmp_path / f".other.{'a' * 32}.partial").write_bytes(b"another run's")
    train(make_network(), checkpoint=tmp_path / "run[1]")
    assert sorted(os.listdir(tmp_path)) == [f".other.{'a' * 32}.partial", "run[1]"]


def make_perturbed_data():
    x, y = make_blobs()
    x[49, 3] += 1e-9
    return x, y


@pytest.mark.parametrize(
    ("make_model", "data", "options", "message"),
    [
        (lambda: make_network(1, activation="tanh"), (), {}, "other model layers.*ReLU.*Tanh"),
        (lambda: nn.MLP(4, [9, 3]), (), {}, "0.out_features is 8 and not 9"),
        (make_network, make_perturbed_data(), {}, "other data"),
        (make_network, (), {"sample_weight": range(50)}, "other data"),
        (make_network, (), {"validation": 0.5}, "other validation data"),
        (make_network, (), {"metrics": {"accuracy": compute_accuracy}}, "other metrics"),
    ],
)
def test_checkpoint_of_another_run_raises(tmp_path, make_model, data, options, message):
    path = tmp_path / "run"
    train(make_network(), checkpoint=path, epochs=1)
    model, content = make_model(), path.read_bytes()
    before = model.state_dict()
    with pytest.raises(ValueError, match=message):
        train(model, *data, checkpoint=path, **options)
    assert_same_state(model, before)
    assert path.read_bytes() == content


def test_saved_model_is_not_overwritten_as_a_checkpoint(tmp_path):
    model = make_network()
    tg.save(tmp_path / "model", model, optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="not written by fit"):
        train(model, checkpoint=tmp_path / "model")


def test_version_1_checkpoint_still_resumes(tmp_path):
    """The file is 3 epochs of `resumable.run`. Never write it again: users have such files."""
    path = shutil.copy(FILES / "version_1.safetensors", tmp_path)
    assert files.read(path)[1]["tinygrad_ml.version"] == "1"
    stored = files.read(path)[0]
    model, history = resumable.run(path, 3, False, seed=9)
    assert history.loss == stored["_fit/loss"].tolist() and history.epochs == 3
    # The weights and the split are restored if the validation rows give the recorded loss.
    validation_x = resumable.X[split_validation_rows(50, 0.2)[1]]
    loss = nn.cross_entropy(model(validation_x), validation_x[:, :3].argmax(axis=1))
    assert loss.item() == pytest.approx(min(history.val_loss), rel=1e-5)

    assert resumable.run(path, 9, False, seed=9)[1].loss[:3] == history.loss
    lr = files.read(path)[0]["_optimizer/main/lr"]
    assert lr == pytest.approx(0.05 * 0.9**2)  # the schedule stepped at epochs 4 and 8


class PerParameterOptimizer(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, 0.01)
        self.state = {
            p: {"mean": mean, "pair": (np.zeros(p.shape), tg.Value(0.0, requires_grad=False))}
            for p, mean in zip(self.params, self.zeros(), strict=True)
        }

    def step(self):
        for p, state in self.state.items():
            total, count = state["pair"]
            total += p.grad
            count.data += 1
            state["mean"].data = 0.9 * state["mean"].data + p.grad
            p.data -= self.lr * (state["mean"].data + total / count.data)


class NumPyOptimizer(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, 0.01)
        self.means, self.steps = [np.zeros(p.shape) for p in self.params], 0

    def step(self):
        self.steps += 1
        self.means = [0.9 * mean + p.grad for mean, p in zip(self.means, self.params, strict=True)]
        for p, mean in zip(self.params, self.means, strict=True):
            p.data -= self.lr * mean / (1 - 0.9**self.steps)


class WrapperOptimizer(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, 0.01)
        self.inner = optim.Adam(self.params)
        self.inner.outer = self

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "optimizer_class", [PerParameterOptimizer, NumPyOptimizer, WrapperOptimizer]
)
def test_custom_optimizer_state_survives_resume(tmp_path, optimizer_class):
    def run(epochs, checkpoint=None):
        model = make_network()
        train(
            model,
            optimizer=optimizer_class(model.parameters()),
            epochs=epochs,
            checkpoint=checkpoint,
        )
        return model

    run(2, tmp_path / "run")
    assert_same_state(run(4, tmp_path / "run"), run(4))


@pytest.mark.parametrize(
    ("create_layer", "setting"),
    [
        (lambda value: tg.nn.Conv1d(2, 2, 3, padding="same", dilation=value), "dilation"),
        (lambda value: tg.nn.LayerNorm(8, eps=value), "eps"),
        (lambda value: tg.nn.BatchNorm1d(2, momentum=value / 4), "momentum"),
    ],
)
def test_resume_rejects_a_changed_setting_that_is_not_printed(tmp_path, create_layer, setting):
    x = np.random.default_rng(0).normal(size=(4, 2, 8)).astype(np.float32)
    options = {"loss": tg.nn.mse_loss, "checkpoint": tmp_path / "run", "jit": False}
    tg.fit(create_layer(1), x, x, epochs=1, **options)
    assert tg.fit(create_layer(1), x, x, epochs=2, **options).epochs == 2
    with pytest.raises(ValueError, match=f"whose {setting} is"):
        tg.fit(create_layer(2), x, x, epochs=3, **options)
