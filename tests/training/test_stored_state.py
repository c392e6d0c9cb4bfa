"""Checksums, other libraries' files, computed Values, and resuming with a changed script."""

import collections
import json
import os
import random
import shutil
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import tinygrad_ml as tg
from tests.nn.test_member_search import FrozenRecord, Pair
from tests.nn.test_module import AttributeModule
from tests.training import resumable
from tests.training.common import (
    assert_same_state,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.training import files

FILES = Path(__file__).parent / "files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_every_flipped_bit_raises_or_is_harmless(path):
    model = nn.Linear(2, 1)
    tg.save(path, model, optim.SGD(model.parameters()))
    content, (expected, expected_metadata) = path.read_bytes(), files.read(path)
    with open(path, "r+b", buffering=0) as file:
        for index, byte in enumerate(content):
            for bit in range(8):
                file.seek(index)
                file.write(bytes([byte ^ 1 << bit]))
                try:
                    actual, metadata = files.read(path)
                except ValueError:
                    continue
                assert_same_state(actual, expected)
                assert metadata == expected_metadata
            file.seek(index)
            file.write(bytes([byte]))


@pytest.mark.parametrize("failure_count", [2, 100])
def test_rename_is_retried_a_bounded_number_of_times(path, monkeypatch, failure_count):
    tg.save(path, make_network(0))
    delays, replace = [], os.replace

    def replace_when_unlocked(source, target):
        if len(delays) < failure_count:
            raise PermissionError("the file is open in another process")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_when_unlocked)
    monkeypatch.setattr(files.time, "sleep", delays.append)
    if failure_count == 2:
        tg.save(path, make_network(1))
    else:
        with pytest.raises(PermissionError):
            tg.save(path, make_network(1))
    assert sum(delays) < 10 and os.listdir(path.parent) == [path.name]
    assert_same_state(files.read(path)[0], make_network(int(failure_count == 2)))


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a directory")
def test_directory_is_synced_after_the_rename(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    tg.save(path, make_network())
    assert synced[-1] == (path.parent.stat().st_ino, True)


@pytest.mark.parametrize(("dtype", "bits"), [("BF16", [0x3FC0, 0xC120]), ("F16", [0x3E00, 0xC900])])
def test_16_bit_floats_load(path, dtype, bits):
    header = json.dumps({"weight": {"dtype": dtype, "shape": [1, 2], "data_offsets": [0, 4]}})
    data = np.array(bits, "<u2").tobytes()
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    model = nn.Linear(2, 1, bias=False)
    tg.load(path, model)
    assert model.weight.tolist() == [[1.5, -10.0]] and model.weight.dtype == np.float32


@pytest.mark.parametrize("is_tied", [False, True])
def test_tied_weights_from_save_model_load(path, is_tied):
    save_file({"embedding.weight": np.eye(2)}, path, {"head.weight": "embedding.weight"})
    model = AttributeModule(head=nn.Linear(2, 2, bias=False), embedding=nn.Embedding(2, 2))
    if is_tied:
        model.head.weight = model.embedding.weight
    tg.load(path, model)
    assert model.head.weight.tolist() == model.embedding.weight.tolist() == [[1, 0], [0, 1]]


def test_version_1_file_may_lack_a_captured_constant_but_no_weight(path):
    def build(captured):
        return nn.Sequential(nn.Linear(1, 1, bias=False), lambda x: x * captured)

    save_file({"0.weight": np.full((1, 1), 3.0)}, path, {"tinygrad_ml.version": "1"})
    model = build(Value(2.0, requires_grad=False))
    tg.load(path, model)
    assert model([1.0]).item() == 6
    with pytest.raises(ValueError, match="'1.function.captured' is missing"):
        tg.load(path, build(Value(2.0)))


class Recorder(nn.Linear):
    def __init__(self, placeholder, store):
        super().__init__(4, 3)
        vars(self).update(placeholder())
        self.store = store

    def forward(self, x):
        output = super().forward(x)
        self.store(self, output)
        return output


RECORDERS = {
    "new attribute": (dict, lambda self, y: setattr(self, "last", y)),
    "None": (lambda: {"last": None}, lambda self, y: setattr(self, "last", y.detach())),
    "other shape": (
        lambda: {"last": Value(0.0).detach()},
        lambda self, y: setattr(self, "last", y),
    ),
    "tuple": (lambda: {"last": None}, lambda self, y: setattr(self, "last", (y, y * 2))),
    "list": (lambda: {"last": []}, lambda self, y: self.last.append(y)),
    "dict": (lambda: {"last": {}}, lambda self, y: self.last.update(output=y)),
    "deque": (lambda: {"last": collections.deque(maxlen=1)}, lambda self, y: self.last.append(y)),
}


@pytest.mark.parametrize("name", RECORDERS)
def test_value_computed_under_no_grad_loads_into_a_new_model(path, name):
    source, target, copy = (Recorder(*RECORDERS[name]) for _ in range(3))
    with tg.no_grad():
        source(np.ones((5, 4)))
        source(np.ones((2, 4)))
    tg.save(path, source)
    tg.load(path, target)
    copy.load_state_dict(source.state_dict())
    assert len(source.state_dict()) > 2
    assert_same_state(target, source)
    assert_same_state(copy, source)


def test_file_without_the_activation_loads_after_predict(path):
    model = Recorder(*RECORDERS["new attribute"])
    tg.save(path, model)
    expected = tg.predict(model, np.ones((5, 4)))
    model.weight.data = 0.0
    tg.load(path, model)
    assert np.array_equal(tg.predict(model, np.ones((5, 4))), expected)


def test_declared_buffer_must_be_on_both_sides():
    tracked, untracked = nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False)
    with tg.no_grad():
        tracked(np.eye(2))
    with pytest.raises(ValueError, match="'running_mean' is unexpected"):
        untracked.load_state_dict(tracked.state_dict())
    with pytest.raises(ValueError, match="'running_mean' is missing"):
        tracked.load_state_dict(untracked.state_dict())


def test_run_that_keeps_activations_resumes(path):
    def run(epochs, checkpoint=None):
        tg.seed(0)
        model = Recorder(*RECORDERS["new attribute"])
        train(model, epochs=epochs, validation=0.2, patience=5, checkpoint=checkpoint)
        return model

    run(2, path)
    assert_same_state(run(4, path), run(4))


def run_with_schedule(path, epochs, gamma=0.5, callbacks=(), jit=False, **settings):
    model = make_network()
    optimizer = optim.Adam(model.parameters(), **{"lr": 0.01} | settings)
    callbacks = [optim.ExponentialLR(optimizer, gamma), *callbacks]
    options = {"optimizer": optimizer, "callbacks": callbacks, "checkpoint": path, "jit": jit}
    return model, train(model, epochs=epochs, **options), options


def convert_to_version_1(path):
    tensors, metadata = files.read(path)
    record = json.loads(metadata["tinygrad_ml.fit"])
    del record["optimizer settings"], record["stopped by"]
    del metadata["tinygrad_ml.crc32"], metadata["tinygrad_ml.computed"]
    metadata |= {"tinygrad_ml.version": "1", "tinygrad_ml.fit": json.dumps(record)}
    save_file(tensors, path, metadata)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("change", [{"lr": 0.1}, {"gamma": 0.9}, {"betas": (0.5, 0.999)}])
def test_changed_setting_raises_and_unchanged_script_resumes(path, change, version):
    run_with_schedule(path, 1)
    run_with_schedule(path, 2)
    if version == 1:
        convert_to_version_1(path)
    with pytest.raises(ValueError, match=f"{next(iter(change))} = .*new checkpoint path"):
        run_with_schedule(path, 4, **change)
    assert_same_state(run_with_schedule(path, 4)[0], run_with_schedule(None, 4)[0])


def test_version_1_file_warns_if_a_callback_may_have_changed_the_rate(path):
    run_with_schedule(path, 2)
    convert_to_version_1(path)
    with pytest.warns(UserWarning, match="checkpoint's lr = 0.0025, not with 0.1"):
        run_with_schedule(path, 3, callbacks=[lambda history: None], lr=0.1)


def test_same_optimizer_resumes_unless_its_rate_was_reset(path):
    model, _, options = run_with_schedule(path, 2)
    train(model, epochs=4, **options)
    assert_same_state(model, run_with_schedule(None, 4)[0])
    options["optimizer"].lr = 0.01
    with pytest.raises(ValueError, match="lr = 0.01"):
        train(model, epochs=6, **options)


def test_script_with_two_stages_and_one_optimizer_resumes(path):
    def run(epochs, first=None, second=None):
        model, _, options = run_with_schedule(first, 2)
        train(model, epochs=epochs, **options | {"checkpoint": second})
        return model

    run(1, path, path.with_name("second"))
    assert_same_state(run(3, path, path.with_name("second")), run(3))


@parametrize_jit
def test_run_stopped_by_a_callback_stays_stopped(path, jit):
    options = {"callbacks": [lambda history: history.epochs == 1], "jit": jit}
    expected_model, expected, _ = run_with_schedule(path, 5, **options)
    for epochs in (5, 9):
        model, history, _ = run_with_schedule(path, epochs, **options)
        assert history == expected and history.epochs == 1
        assert_same_state(model, expected_model)


def test_column_names_survive_saving_and_resuming(path):
    x, y = make_blobs()
    frame = pd.DataFrame(x, columns=list("abcd"))
    trained, loaded, from_checkpoint, resumed = (make_network() for _ in range(4))
    train(trained, frame, y, checkpoint=path)
    tg.save(path.with_name("model"), trained)
    tg.load(path.with_name("model"), loaded)
    tg.load(path, from_checkpoint)
    train(resumed, frame, y, checkpoint=path)
    for model in (loaded, from_checkpoint, resumed):
        assert np.array_equal(tg.predict(model, frame), tg.predict(trained, frame))
        with pytest.raises(ValueError, match="another order"):
            tg.predict(model, frame[list("bacd")])


def test_version_2_checkpoint_resumes(tmp_path):
    """The file is 3 epochs of `resumable.run`. Never write it again: users have such files."""
    path = shutil.copy(FILES / "version_2.safetensors", tmp_path)
    stored, metadata = files.read(path)
    assert metadata["tinygrad_ml.version"] == "2"
    history = resumable.run(path, 9, False, seed=9)[1]
    assert history.loss[:3] == stored["_fit/loss"].tolist()
    assert history.loss == pytest.approx(resumable.run(None, 9, False)[1].loss, rel=1e-3)


def test_version_2_checkpoint_with_optional_entries_resumes(tmp_path):
    """The file is 2 epochs of `resumable.run_with_groups`. Never write it again."""
    path = shutil.copy(FILES / "version_2_groups.safetensors", tmp_path)
    stored = files.read(path)[0]
    optimizer, history = resumable.run_with_groups(path, 2, seed=9)
    assert optimizer.phase == "after epoch 2" and optimizer.param_groups[0]["name"] == "body"
    assert optimizer.log.tolist() == sorted(optimizer.phases) == ["after epoch 1", "after epoch 2"]
    assert history.loss == stored["_fit/loss"].tolist() and list(history.layers.epochs) == [0, 1, 2]

    optimizer, history = resumable.run_with_groups(path, 6, seed=9)
    expected_optimizer, expected = resumable.run_with_groups(None, 6)
    assert_same_state(optimizer, expected_optimizer, 1e-9)
    assert history.loss == pytest.approx(expected.loss)
    assert history.layers.gradient_rms["0"] == pytest.approx(expected.layers.gradient_rms["0"])


def make_closure_state(content):
    def access(*new):
        nonlocal content
        content = new[0] if new else content
        return content

    return access


# For each holder: a function that builds it, and one that reads its content.
STATE_HOLDERS = {
    "deque": (lambda x: collections.deque([x]), lambda holder: holder[0]),
    "frozendict": (lambda x: frozendict(key=x), lambda holder: holder["key"]),
    "namedtuple": (lambda x: Pair(1, x), lambda holder: holder.content),
    "mixed tuple": (lambda x: ("name", (None, x)), lambda holder: holder[1][1]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda holder: holder.x),
    "frozen dataclass": (FrozenRecord, lambda holder: holder.content),
    "closure": (make_closure_state, lambda holder: holder()),
}


@pytest.mark.parametrize("make_state", [float, np.array, Value])
@pytest.mark.parametrize("holder", STATE_HOLDERS)
def test_optimizer_state_is_found_in_each_holder(path, holder, make_state):
    wrap, unwrap = STATE_HOLDERS[holder]
    model = make_network()
    source, target = (optim.SGD(model.parameters()) for _ in range(2))
    source.extra, target.extra = wrap(make_state(5.0)), wrap(make_state(0.0))
    source.model = target.model = model
    tg.save(path, model, source)
    tg.load(path, model, target)
    actual = unwrap(target.extra)
    assert actual == 5 and type(actual) is type(make_state(0.0))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_random_generator_of_an_optimizer_is_restored(path, make):
    model = make_network()
    source, target = (optim.SGD(model.parameters()) for _ in range(2))
    source.generator, target.generator = make(1), make(2)
    source.generator.random()
    tg.save(path, model, source)
    tg.load(path, model, target)
    assert target.generator.random() == source.generator.random()


def test_optimizer_state_with_colliding_names_is_kept_apart():
    source, target = (optim.SGD([Value(1.0)]) for _ in range(2))
    source.count, source._count, target.count, target._count = 1, 2, 0, 0
    target.load_state_dict(source.state_dict())
    assert (target.count, target._count) == (1, 2)


def test_optimizer_state_in_a_set_raises():
    optimizer = optim.SGD(make_network().parameters())
    optimizer.frozen = set(optimizer.params)
    optimizer.state_dict()
    optimizer.moments = set(optimizer.zeros())
    with pytest.raises(TypeError, match="'moments' of SGD keeps a Value"):
        optimizer.state_dict()
