"""One hidden layer can approximate a function: built from cosines and steps, and learned."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from scipy import fft

import tinygrad_ml as tg
from tinygrad_ml import nn, optim


def evaluate_target(x):
    return np.sin(12 * x**2) * (1 - 0.6 * x) + 0.8 * x


def construct_network(width):
    """A network of `width` threshold units, with closed-form weights."""
    # The function on [0, 1] is a sum of cosines a_k cos(kπx); keep the largest.
    samples = evaluate_target((np.arange(512) + 0.5) / 512)
    amplitudes = fft.dct(samples) / len(samples)
    frequencies = 1 + np.argsort(-np.abs(amplitudes[1:]))[: round(width**0.5 / 1.5)]
    # Each cosine is a sum of steps. A larger or faster one gets more of the units.
    cumulative_weights = np.cumsum((np.abs(amplitudes[frequencies]) * frequencies) ** (2 / 3))
    counts = np.diff(
        np.rint(width * cumulative_weights / cumulative_weights[-1]), prepend=0
    ).astype(int)
    slopes, thresholds, heights = [], [], []
    for k, count in zip(frequencies, counts, strict=True):
        angles = np.linspace(0, k * np.pi, count + 1)
        slopes += [k * np.pi] * count
        thresholds += list((angles[:-1] + angles[1:]) / 2)
        heights += list(amplitudes[k] * np.diff(np.cos(angles)))

    network = nn.MLP(1, [width, 1], activation=lambda z: tg.where(z > 0, 1.0, 0.0))
    network[0].weight.data = np.array(slopes)[:, None]
    network[0].bias.data = -np.array(thresholds)
    network[2].weight.data = [heights]
    network[2].bias.data = amplitudes[0] / 2 + amplitudes[frequencies].sum()
    return network


def train_network(width, x, epochs):
    """The same shape with tanh, a differentiable step."""
    network = nn.MLP(1, [width, 1], activation="tanh")
    network[0].weight.data = 10.0  # start as soft steps at random offsets
    nn.init.uniform_(network[0].bias, -10, 0)
    optimizer = optim.Adam(network.parameters(), lr=0.03)
    options = {"optimizer": optimizer, "callbacks": [optim.CosineAnnealingLR(optimizer, epochs)]}
    tg.fit(
        network, x, evaluate_target(x), loss=nn.mse_loss, epochs=epochs, progress=False, **options
    )
    return network


args = parse_arguments(__doc__)
tg.seed(0)
x = np.linspace(0, 1, 256)[:, None]
x_test = (np.arange(2000)[:, None] + 0.5) / 2000
epochs, learned_widths = (200, (2, 4, 8)) if args.quick else (3000, (1, 2, 4, 8, 16))
families = {
    "Built from steps": {width: construct_network(width) for width in (8, 32, 128, 512, 2048)},
    "Learned": {width: train_network(width, x, epochs) for width in learned_widths},
}

figure, (*panels, errors) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
for (name, networks), panel, marker in zip(families.items(), panels, "so", strict=True):
    outputs = {width: tg.predict(network, x_test) for width, network in networks.items()}
    rms = {
        width: np.sqrt(np.mean((y - evaluate_target(x_test)) ** 2)) for width, y in outputs.items()
    }
    print(f"{name}, RMS error by width:", ", ".join(f"{w}: {e:.4f}" for w, e in rms.items()))
    panel.plot(x_test, evaluate_target(x_test), color="lightgray", linewidth=5, label="target")
    for width in list(outputs)[1::2]:
        panel.plot(x_test, outputs[width], linewidth=1.2, label=f"{width} units")
    panel.set(title=name, xlabel="x")
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=3, frameon=False)
    errors.loglog(list(rms), list(rms.values()), color="black", marker=marker, label=name)
errors.set(title="Both errors fall with the width", xlabel="hidden units", ylabel="RMS error")
errors.legend()
figure.savefig(args.out / "universal_approximation.png", dpi=80)
print(f"The picture is {args.out / 'universal_approximation.png'}")
