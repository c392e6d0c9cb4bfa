"""Measures the time and the SVG size of drawings of large models and graphs.

Run from the project directory: OMP_NUM_THREADS=1 python -m benchmarks.drawing
"""

import time
import timeit

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import nn


def measure_drawing(name, root, **options):
    def render():
        return tg.draw(root, **options).svg()

    seconds = min(timeit.repeat(render, "gc.enable()", time.process_time, repeat=3, number=1))
    print(f"| {name} | {seconds:.2f} s | {len(render().encode()) / 1000:.0f} kB |")


def compute_loss(model, input_shape):
    return nn.cross_entropy(model(tg.randn(*input_shape).numpy()), np.arange(input_shape[0]) % 10)


def main():
    tg.seed(0)
    mlp = nn.MLP(784, [1024, 256, 10])
    cnn = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 14 * 14, 80), nn.ReLU(), nn.Linear(80, 10)),
    )
    mlp_loss = compute_loss(mlp, (64, 784))
    print("| Drawing | CPU time | SVG |\n|---|---|---|")
    measure_drawing("The loss of an MLP with 1.07 million parameters, batch 64", mlp_loss)
    measure_drawing("The same with `index=`", mlp_loss, wrt=mlp[0].weight, index=(3, 5))
    measure_drawing('The same with `detail="neurons"`', mlp_loss, detail="neurons")
    cnn_loss = compute_loss(cnn, (32, 3, 32, 32))
    measure_drawing("The loss of a CNN with 1.02 million parameters, batch 32", cnn_loss)
    measure_drawing("A graph of 100,000 scalar nodes", sum([tg.Value(1.0)] * 99_999))


if __name__ == "__main__":
    main()
