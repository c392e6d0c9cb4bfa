"""Trains, draws, checks and exports a network with the installed package. See check_install.py."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

import tinygrad_ml as tg
from tinygrad_ml import nn

assert Path(tg.__file__).resolve().is_relative_to(Path(sys.prefix).resolve()), tg.__file__

tg.seed(0)
x = np.random.default_rng(0).normal(size=(200, 2))
y = (x[:, 0] * x[:, 1] > 0).astype(int)
model = nn.MLP(2, [16, 2])
optimizer = tg.optim.Adam(model.parameters(), lr=0.02)
history = tg.fit(model, x, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=100, jit=True)
scores = tg.predict(model, x)
accuracy = np.mean(scores.argmax(axis=1) == y)
assert history.compiled and accuracy > 0.9, (history, accuracy)

report = tg.gradcheck(model, x[:3])
assert report, report

with tempfile.TemporaryDirectory() as directory_name:
    directory, loss = Path(directory_name), nn.cross_entropy(model(x[:3]), y[:3])
    assert tg.draw(loss).save(directory / "graph.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in tg.explain(loss).save(directory / "steps.html").read_text(encoding="utf-8")

    tg.export_onnx(model, x[:3], directory / "model.onnx")
    evaluator = ReferenceEvaluator(str(directory / "model.onnx"))
    (exported_scores,) = evaluator.run(None, {evaluator.input_names[0]: x})
    np.testing.assert_allclose(exported_scores, scores, atol=1e-5)

print(f"Trained to {accuracy:.0%} accuracy, checked, drew and exported a network")
