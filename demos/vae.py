"""A variational autoencoder maps handwritten digits to a plane, and decodes the plane to images."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.datasets import load_digits

import tinygrad_ml as tg
from tinygrad_ml import nn, optim
from tinygrad_ml.distributions import Bernoulli, Independent, Normal, kl_divergence

LATENT_SIZE, GRID_SIZE = 2, 10


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        self.encoder = nn.MLP(64, [128, 128, 2 * LATENT_SIZE])
        self.decoder = nn.MLP(LATENT_SIZE, [128, 128, 64])

    def encode(self, images):
        loc, log_scale = tg.split(self.encoder(images), 2, axis=-1)
        return Normal(loc, log_scale.exp())

    def decode(self, codes):
        return Independent(Bernoulli(logits=self.decoder(codes)), 1)

    def forward(self, images):
        """Return the negative evidence lower bound of each binary image, in nats."""
        posterior = self.encode(images)
        log_likelihood = self.decode(posterior.rsample()).log_prob(images)
        return kl_divergence(posterior, Normal(0, 1)).sum(axis=-1) - log_likelihood


def plot_latent_plane(model, images, labels):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    codes = model.encode(images).mean.numpy()
    points = left.scatter(*codes.T, c=labels, cmap="tab10", s=8, vmin=-0.5, vmax=9.5)
    left.set(title="Posterior means of held-out images", xlabel="$z_1$", ylabel="$z_2$")
    figure.colorbar(points, ticks=range(10), label="Label, which training does not use")

    quantiles = Normal(0, 1).icdf(np.linspace(0.04, 0.96, GRID_SIZE)).numpy()
    grid = np.stack(np.meshgrid(quantiles, quantiles[::-1]), axis=-1)
    tiles = model.decode(grid).mean.numpy().reshape(GRID_SIZE, GRID_SIZE, 8, 8)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)])
    right.imshow(np.hstack(np.hstack(tiles)), cmap="gray_r", interpolation="nearest")
    right.set(title="Decoded at quantiles of the prior", xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    pixels, labels = load_digits(return_X_y=True)
    images, order = np.float32(pixels >= 8), tg.randperm(len(pixels))
    train_rows, test_rows = order[:1280], order[1280:]
    model = VariationalAutoencoder()
    optimizer = optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)

    @tg.jit
    def step(batch):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()

    print(f"Held-out loss before training: {model(images[test_rows]).mean():.1f} nats")
    for _ in range(5 if args.quick else 200):
        for rows in train_rows[tg.randperm(len(train_rows))].reshape(-1, 64):
            step(images[rows])
    print(f"Held-out loss after training: {model(images[test_rows]).mean():.1f} nats")
    baseline = Independent(Bernoulli(images[train_rows].mean(0)), 1).log_prob(images[test_rows])
    print(f"Independent pixels: {-baseline.mean():.1f} nats")

    plot_latent_plane(model, images[test_rows], labels[test_rows]).savefig(
        args.out / "vae.png", dpi=80
    )
    print(f"The picture is {args.out / 'vae.png'}")
