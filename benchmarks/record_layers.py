"""What `record_layers=True` adds to the time of `fit`, for new models and a warm compile cache.

    python benchmarks/record_layers.py

Runs with and without recording alternate, and the best of each counts. The last column is the time
of the first read of the statistics, which measures the snapshots that `fit` left.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn

REPEAT_COUNT = 9


def make_cnn():
    convolution = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(72, 2))


# name: (model factory, shape of x, arguments of fit)
CASES = {
    "2-8-2, 4 rows, 10 epochs": (lambda: nn.MLP(2, [8, 2]), (4, 2), {"epochs": 10}),
    "2-8-2, 4 rows, 1,000 epochs": (lambda: nn.MLP(2, [8, 2]), (4, 2), {"epochs": 1000}),
    "2-8-2, 4 rows, 100,000 epochs": (lambda: nn.MLP(2, [8, 2]), (4, 2), {"epochs": 100_000}),
    "2-16-16-2, 200 rows, 500 epochs": (lambda: nn.MLP(2, [16, 16, 2]), (200, 2), {"epochs": 500}),
    "64-32-2, 1,347 rows, 100 epochs": (lambda: nn.MLP(64, [32, 2]), (1347, 64), {"epochs": 100}),
    "  with validation": (
        lambda: nn.MLP(64, [32, 2]),
        (1347, 64),
        {"epochs": 100, "validation": 0.2},
    ),
    "  eager, 10 epochs": (lambda: nn.MLP(64, [32, 2]), (1347, 64), {"epochs": 10, "jit": False}),
    "  with a checkpoint": (
        lambda: nn.MLP(64, [32, 2]),
        (1347, 64),
        {"epochs": 100, "checkpoint": True},
    ),
    "784-256-2, 2,000 rows, 10 epochs": (
        lambda: nn.MLP(784, [256, 2]),
        (2000, 784),
        {"epochs": 10},
    ),
    "CNN, 1,347 images, 20 epochs": (make_cnn, (1347, 1, 8, 8), {"epochs": 20}),
}


def time_fit(make_model, x, y, arguments, record_layers):
    """Return the seconds that one call of `fit` takes, and its history."""
    model = make_model()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.get("checkpoint"):
            arguments = arguments | {"checkpoint": Path(directory, "run.safetensors")}
        start = time.process_time()
        history = tg.fit(
            model,
            x,
            y,
            loss=nn.cross_entropy,
            progress=False,
            record_layers=record_layers,
            **arguments,
        )
        return time.process_time() - start, history


def main():
    print(f"{'':34}{'fit, ms':>9}{'recording':>11}{'records':>9}{'first read, ms':>16}")
    for name, (make_model, shape, arguments) in CASES.items():
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        y = np.arange(len(x)) % 2
        plain_seconds, recording_seconds = [], []
        for _ in range(REPEAT_COUNT):
            plain_seconds.append(time_fit(make_model, x, y, arguments, False)[0])
            seconds, history = time_fit(make_model, x, y, arguments, True)
            recording_seconds.append(seconds)
        start = time.process_time()
        record_count = len(history.layers.epochs)
        read_seconds = time.process_time() - start
        overhead = min(recording_seconds) / min(plain_seconds) - 1
        print(
            f"{name:34}{1e3 * min(plain_seconds):9.1f}{overhead:+11.1%}{record_count:9}"
            f"{1e3 * read_seconds:16.0f}"
        )


if __name__ == "__main__":
    main()
