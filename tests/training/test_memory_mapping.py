"""A memory-mapped data set that is ten times the memory that the process may allocate."""

import os
import subprocess
import sys
from pathlib import Path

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
from tinygrad_ml.training import loop, shuffling

# The limit is the process's data size after a small run, plus a tenth of the file's size.
SCRIPT = """
import re, resource, sys
import numpy as np
import tinygrad_ml as tg
from tinygrad_ml import nn

directory, row_count, file_size = sys.argv[1], 40_960, 160 << 20
file = np.memmap(f"{directory}/data", np.uint8, "w+", shape=file_size)
labels = np.arange(row_count) % 2
layouts = {
    "float32": file.view("f4").reshape(row_count, -1),
    "float16": file.view("f2").reshape(row_count, -1),
    "transposed": file.view("f4").reshape(row_count, 64, -1).transpose(0, 2, 1),
}
layouts["tuple"] = layouts["float32"][:, :9], layouts["float32"].view(">f4")[:, 9:]
# These bits are small numbers in either dtype. All rows differ, except the first two.
high, low = np.divmod(np.arange(row_count).clip(1), 251)
file.view("u2").reshape(row_count, -1)[:, :2] = np.c_[low, high + 0x3000]


class Model(nn.Linear):
    def forward(self, *inputs):
        return super().forward(inputs[0].reshape(len(inputs[0]), -1)[:, :4] + inputs[-1].mean())


def run(name, row_count):
    x, model = tg.tree_map(lambda array: array[:row_count], layouts[name]), Model(4, 2)
    path = f"{directory}/{row_count}" if name == "float32" else None
    options = {"validation": 0.1, "checkpoint": path, "epochs": 1}
    options["metrics"] = {"largest": lambda outputs, y: outputs.max()}
    assert tg.fit(model, x, labels[:row_count], loss=nn.cross_entropy, **options).compiled
    assert tg.predict(model, x).shape == (row_count, 2)


run("float32", 40)
data_size = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (data_size + file_size // 10,) * 2)
for name in layouts:
    run(name, row_count)
try:
    file[: file_size // 8].copy()
except MemoryError:
    print("the limit is enforced")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux applies RLIMIT_DATA to mmap")
def test_fit_and_predict_stay_within_a_tenth_of_the_file_size(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # a thread's stack counts as data
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=Path(tg.__file__).parents[1]
    )
    (tmp_path / "data").unlink()
    assert result.stdout == "the limit is enforced\n", result.stderr


@parametrize_jit
@pytest.mark.parametrize("validation", [None, 0.2])
def test_compact_row_indices_change_no_result(validation, jit, monkeypatch):
    def run():
        model = make_network()
        return model, train(model, *make_blobs(1100), validation=validation, epochs=2, jit=jit)

    expected_model, expected = run()
    monkeypatch.setattr(shuffling, "_BLOCK_ROW_COUNT", 100)
    monkeypatch.setattr(loop, "_ELEMENTS_PER_CONVERSION", 100)
    assert shuffling.make_row_indices(1100).dtype == np.int32
    model, history = run()
    assert history == expected
    assert_same_state(model, expected_model)
