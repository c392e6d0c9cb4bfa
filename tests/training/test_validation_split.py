"""`fit(validation=fraction)` does not validate on copies of training rows."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.training.shuffling import split_validation_rows

X = np.random.default_rng(0).normal(size=(40, 2)).repeat(5, axis=0)
ROW_INDICES = np.arange(200)


def get_validation_rows(x=X, **arguments):
    validation_rows = []

    def record_rows(outputs, targets):
        validation_rows[:] = targets.astype(int).tolist()
        return 0.0

    tg.seed(0)
    arguments = {"loss": nn.mse_loss, "validation": 0.25, "epochs": 1, "jit": False} | arguments
    tg.fit(nn.Linear(2, 1), x, ROW_INDICES, metrics={"rows": record_rows}, **arguments)
    return validation_rows


def test_copies_of_a_row_stay_on_one_side():
    copy_counts = np.bincount(np.array(get_validation_rows()) // 5)
    assert set(copy_counts) == {0, 5} and copy_counts.sum() == 50


@pytest.mark.parametrize("x", [X + ROW_INDICES[:, None], X > 0], ids=["distinct", "binary"])
def test_independent_rows_are_split_one_by_one(x):
    assert get_validation_rows(x) == split_validation_rows(200, 0.25)[1].tolist()


def test_resumed_run_keeps_its_split(tmp_path):
    path = tmp_path / "run.safetensors"
    assert get_validation_rows(checkpoint=path) == get_validation_rows(checkpoint=path, epochs=2)


def test_checkpoint_without_the_grouping_flag_keeps_its_split(tmp_path):
    path = tmp_path / "run.safetensors"
    get_validation_rows(checkpoint=path)
    with safe_open(path, "numpy") as file:
        stored = file.metadata()
    record = json.loads(stored["tinygrad_ml.fit"])
    del record["groups duplicates"]
    metadata = {
        "tinygrad_ml.fit": json.dumps(record),
        "tinygrad_ml.training": stored["tinygrad_ml.training"],
    }
    save_file(
        {name: array.copy() for name, array in load_file(path).items()}, tmp_path / "old", metadata
    )
    for epochs in (2, 3):
        actual = get_validation_rows(checkpoint=tmp_path / "old", epochs=epochs)
        assert actual == split_validation_rows(200, 0.25)[1].tolist()


def test_split_imports_no_distribution_or_frame_library():
    script = """
import sys, tinygrad_ml as tg
tg.fit(tg.nn.Linear(1, 1), [[1], [2]], loss=tg.nn.mse_loss, validation=0.5, jit=False)
print(*{"scipy.stats", "sklearn", "pandas", "polars"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
