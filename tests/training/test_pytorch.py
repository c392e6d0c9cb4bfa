"""File exchange with PyTorch. make_pytorch_files.py wrote the fixtures."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tinygrad_ml as tg
from tests.training.common import assert_same_state

FILES = Path(__file__).parent / "files"
TOKENS = np.arange(4 * 2 * 4).reshape(4, 2, 4) ** 2 % 7


def build_model(nn):
    """Build the same model in either library, with each layer type that has weights."""
    return nn.Sequential(
        nn.Embedding(7, 5),
        nn.Conv2d(2, 3, (2, 3)),
        nn.Flatten(),
        nn.Sequential(nn.Linear(27, 6), nn.BatchNorm1d(6), nn.Tanh()),
        nn.LayerNorm(6),
        nn.Linear(6, 3),
    )


def test_pytorch_file_loads_and_saves_with_the_same_tensors(tmp_path):
    model = build_model(tg.nn)
    tg.load(FILES / "pytorch_model.safetensors", model)
    expected = load_file(FILES / "pytorch_outputs.safetensors")["outputs"]
    assert tg.predict(model, TOKENS) == pytest.approx(expected, abs=1e-5)
    tg.save(tmp_path / "saved", model)
    assert_same_state(load_file(tmp_path / "saved"), load_file(FILES / "pytorch_model.safetensors"))
