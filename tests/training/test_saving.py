import os
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tinygrad_ml as tg
from tests.training.common import assert_same_state, make_network, parametrize_jit, train
from tinygrad_ml import nn, optim
from tinygrad_ml.engine import random
from tinygrad_ml.training import files


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_models_file_holds_its_state_dict_and_nothing_else(path):
    model = make_network()
    model[0].weight.data = np.asfortranarray(model[0].weight.data)
    model.scale = nn.Parameter(2.5)
    tg.save(path, model)
    assert_same_state(load_file(path), model)
    assert os.listdir(path.parent) == [path.name]


def test_loading_without_optimizer_preserves_random_state(path):
    model = make_network()
    tg.save(path, model, optim.Adam(model.parameters()))
    other = make_network(seed=1)
    state = random.get_state()
    tg.load(str(path), other)
    assert_same_state(other, model)
    assert random.get_state() == state


def test_dicts_of_models_and_of_optimizers(path):
    def make_pair(seed):
        models = {"generator": make_network(seed), "critic": nn.Linear(4, 3)}
        return models, {name: optim.Adam(model.parameters()) for name, model in models.items()}

    saved, loaded = make_pair(0), make_pair(1)
    for name in saved[0]:
        train(saved[0][name], optimizer=saved[1][name])
    tg.save(path, *saved)
    tg.load(path, *loaded)
    assert {"generator.0.weight", "critic.bias"} < load_file(path).keys()
    for before, after in zip(saved, loaded, strict=True):
        for name in before:
            assert_same_state(before[name], after[name])


@parametrize_jit
def test_save_and_load_resume_matches_uninterrupted_run(path, jit):
    def run(seed, epochs, load=False):
        model = make_network(seed, dropout=0.2)
        optimizer = optim.Adam(model.parameters())
        schedule = optim.StepLR(optimizer, step_size=2, gamma=0.5)
        if load:
            tg.load(path, model, optimizer)
        train(model, optimizer=optimizer, epochs=epochs, callbacks=[schedule], jit=jit)
        tg.save(path, model, optimizer)
        return model

    uninterrupted = run(0, 6)
    run(0, 3)
    assert_same_state(run(1, 3, load=True), uninterrupted)


def make_file_editor(**changes):
    def corrupt(path):
        tensors, metadata = files.read(path)
        tensors |= changes.get("tensors", {})
        files.write(path, tensors, metadata | changes.get("metadata", {}))

    return corrupt


def write_float8_file(path):
    header = b'{"0.weight":{"dtype":"F8_E4M3","shape":[4],"data_offsets":[0,4]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


CORRUPTIONS = [
    (lambda path: path.write_bytes(b""), "is empty"),
    (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
    (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
    (lambda path: path.write_bytes(pickle.dumps({"0.weight": 1})), "not a safetensors file"),
    (lambda path: save_file({"other": np.zeros(2)}, path), "'0.weight' is missing"),
    (lambda path: tg.save(path, make_network(5)), "holds no optimizer"),
    (write_float8_file, "F8_E4M3"),
    (lambda path: save_file({}, path, {"tinygrad_ml.version": "3"}), "version 3, from a newer"),
    (make_file_editor(metadata={"tinygrad_ml.training": "[]"}), "damaged"),
    (
        make_file_editor(tensors={"2.bias": np.zeros(4)}),
        r"'2.bias' has shape \(4,\), expected \(3,\)",
    ),
    (make_file_editor(tensors={"_optimizer/main/lr": np.zeros(4)}), "'lr' has shape"),
]


@pytest.mark.parametrize(("corrupt", "message"), CORRUPTIONS, ids=[case[1] for case in CORRUPTIONS])
def test_corrupt_file_raises_and_leaves_state_unchanged(path, corrupt, message):
    model = make_network()
    tg.save(path, model, optim.Adam(model.parameters(), lr=0.5))
    corrupt(path)
    model = make_network(seed=1)
    optimizer = optim.Adam(model.parameters())
    before = model.state_dict(), optimizer.state_dict(), random.get_state()
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        tg.load(path, model, optimizer)
    assert_same_state(model, before[0])
    assert_same_state(optimizer, before[1])
    assert random.get_state() == before[2]


def test_load_requires_same_optimizer_class_and_parameter_order(path):
    model = make_network()
    tg.save(path, model, optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="is main: Adam on .* but this one is main: AdamW on"):
        tg.load(path, model, optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="this one is main: Adam on 2.bias"):
        tg.load(path, model, optim.Adam(model.parameters()[::-1]))
    with pytest.raises(ValueError, match="not in the model"):
        tg.save(path, model, optim.Adam([*model.parameters(), tg.Value(1.0)]))


def test_pytorch_argument_order_raises(path):
    with pytest.raises(TypeError, match="The path comes first"):
        tg.save(make_network(), path)
    with pytest.raises(TypeError, match="not its state_dict"):
        tg.save(path, make_network().state_dict())
    with pytest.raises(FileNotFoundError):
        tg.load(path, make_network())


def test_failed_write_preserves_existing_file(path):
    resource = pytest.importorskip("resource")
    tg.save(path, make_network())
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = nn.Linear(1000, 1000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))  # as if the disk were full
    try:
        with pytest.raises(OSError, match="too large"):
            tg.save(path, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name == "nt", reason="needs mode bits and symbolic links")
def test_saving_again_keeps_links_and_permissions(path):
    tg.save(path, make_network())
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    tg.save(link, make_network(seed=1))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_same_state(load_file(path), make_network(seed=1))


def test_load_without_strict_skips_and_returns_unmatched_names(tmp_path):
    source = nn.ModuleDict({"body": make_network(0), "old": nn.Linear(3, 1, bias=False)})
    target = nn.ModuleDict({"body": make_network(1), "new": nn.Linear(3, 2, bias=False)})
    expected_head = target["new"].state_dict()
    tg.save(tmp_path / "model", source, optim.Adam(source.parameters()))
    with pytest.raises(ValueError, match="'new.weight' is missing"):
        tg.load(tmp_path / "model", target)
    skipped = tg.load(tmp_path / "model", target, strict=False)
    assert (skipped.missing_keys, skipped.unexpected_keys) == (["new.weight"], ["old.weight"])
    assert_same_state(target["body"], source["body"])
    assert_same_state(target["new"], expected_head)
    assert tg.load(tmp_path / "model", source) == ([], [])


def test_load_without_strict_rejects_another_shape(tmp_path):
    tg.save(tmp_path / "model", nn.MLP(4, [8, 5]))
    model = make_network()
    with pytest.raises(ValueError, match="'2.weight' has shape"):
        tg.load(tmp_path / "model", model, strict=False)
    assert_same_state(model, make_network())
