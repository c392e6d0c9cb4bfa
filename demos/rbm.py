"""A restricted Boltzmann machine learns digits by contrastive divergence, and samples new ones."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.datasets import load_digits

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

HIDDEN_COUNT = 16  # few enough to sum over every hidden state, which makes the likelihood exact
GIBBS_STEPS, BATCH_SIZE = 5, 50


def sample_bernoulli(logits):
    return (tg.rand(*logits.shape, dtype=logits.dtype) < logits.sigmoid()).astype(logits.dtype)


class BoltzmannMachine(nn.Module):
    def __init__(self):
        self.hidden_layer = nn.Linear(64, HIDDEN_COUNT)
        self.bias = nn.Parameter(np.zeros(64, np.float32))

    def compute_visible_logits(self, hidden):
        return hidden @ self.hidden_layer.weight + self.bias

    def compute_free_energy(self, pixels):
        return -(pixels @ self.bias) - self.hidden_layer(pixels).softplus().sum(-1)

    def run_gibbs_sampler(self, pixels, steps):
        for _ in range(steps):
            pixels = sample_bernoulli(
                self.compute_visible_logits(sample_bernoulli(self.hidden_layer(pixels)))
            )
        return pixels

    def compute_log_likelihood(self, pixels):
        states = np.arange(2**HIDDEN_COUNT)[:, None] >> np.arange(HIDDEN_COUNT) & 1
        log_partition = tg.logsumexp(
            states @ self.hidden_layer.bias + self.compute_visible_logits(states).softplus().sum(-1)
        )
        return -self.compute_free_energy(pixels).mean() - log_partition


def make_step(machine):
    optimizer = optim.Adam(machine.parameters(), lr=0.005)

    @tg.jit
    def step(pixels):
        model_samples = machine.run_gibbs_sampler(pixels, GIBBS_STEPS)  # a constant for backward
        loss = (
            machine.compute_free_energy(pixels) - machine.compute_free_energy(model_samples)
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    images = (load_digits().data > 7).astype(np.float32)
    train, test = images[:1500], images[1500:]
    machine = BoltzmannMachine()
    step = make_step(machine)
    for _ in range(10 if args.quick else 300):
        for pixels in tg.batches(train, batch_size=BATCH_SIZE):
            step(pixels)

    pixel_probabilities = (train.sum(0) + 1) / (len(train) + 2)
    independent = np.log(np.where(test, pixel_probabilities, 1 - pixel_probabilities)).sum(1).mean()
    print(f"Log-likelihood of a held-out digit: {machine.compute_log_likelihood(test):.1f} nats")
    print(f"With independent pixels it would be {independent:.1f}")

    samples = machine.run_gibbs_sampler(
        tg.rand(HIDDEN_COUNT, 64) < 0.3, 100 if args.quick else 1000
    )
    rows = {
        "Digits": test[:HIDDEN_COUNT],
        "The weights of each hidden unit": machine.hidden_layer.weight.numpy(),
        "Gibbs samples, from noise": machine.compute_visible_logits(
            sample_bernoulli(machine.hidden_layer(samples))
        )
        .sigmoid()
        .numpy(),
    }
    figure, panels = plt.subplots(3, figsize=(9, 2.9), layout="constrained")
    for (name, tiles), ax in zip(rows.items(), panels, strict=True):
        tiles = np.pad(tiles.reshape(-1, 8, 8), [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        ax.imshow(np.hstack(tiles), cmap="gray_r")
        ax.set_title(name)
        ax.axis("off")
    figure.savefig(args.out / "rbm.png", dpi=80)
    print(f"The picture is {args.out / 'rbm.png'}")
