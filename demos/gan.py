"""A GAN learns a ring of eight Gaussians. One compiled step trains both of its networks."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

ANGLES = np.arange(8) * np.pi / 4
CENTRES, MODE_STD = 2 * np.float32([np.cos(ANGLES), np.sin(ANGLES)]).T, 0.1
BATCH_SIZE, LATENT_SIZE, PENALTY = 128, 8, 0.05
log_loss = nn.binary_cross_entropy_with_logits


def sample_real_points(count):
    centres = tg.take(CENTRES, tg.randint(8, size=count), axis=0)
    return centres + MODE_STD * tg.randn(count, 2, dtype=np.float32)


def build_networks():
    return nn.MLP(LATENT_SIZE, [64, 64, 2]), nn.MLP(2, [64, 64, 1])


def make_step(generator, discriminator):
    generator_optimizer = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    discriminator_optimizer = optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))

    @tg.jit
    def step():
        fake = generator(tg.randn(BATCH_SIZE, LATENT_SIZE, dtype=np.float32))
        points = tg.Value(sample_real_points(BATCH_SIZE))
        logits = discriminator(points)
        (input_gradient,) = tg.gradients(logits.sum(), [points])
        gradient_penalty = (input_gradient * input_gradient).mean()  # prevents mode collapse
        discriminator_optimizer.zero_grad()
        (
            log_loss(logits, 1)
            + log_loss(discriminator(fake.detach()), 0)
            + PENALTY * gradient_penalty
        ).backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        loss = log_loss(discriminator(fake), 1)
        loss.backward()
        generator_optimizer.step()
        return loss

    return step


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    generator, discriminator = build_networks()
    step, completed_steps = make_step(generator, discriminator), 0
    samples = {"Real": sample_real_points(2000).numpy()}
    for steps in (100, 500) if args.quick else (200, 1000, 10000):
        for _ in range(steps - completed_steps):
            step()
        samples[f"After {steps:,} steps"] = generator(tg.randn(2000, LATENT_SIZE)).numpy()
        completed_steps = steps

    figure, panels = plt.subplots(1, len(samples), figsize=(10, 2.8), layout="constrained")
    for (name, points), ax in zip(samples.items(), panels, strict=True):
        mode_fractions = (np.linalg.norm(points[:, None] - CENTRES, axis=2) < 3 * MODE_STD).mean(0)
        print(
            f"{name}: {mode_fractions.sum():.0%} of points lie within 3 sigma of a centre, "
            f"from {mode_fractions.min():.0%} to {mode_fractions.max():.0%} at each of the eight"
        )
        ax.plot(*points.T, ".", markersize=1.5)
        ax.set(title=name, xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
    figure.savefig(args.out / "gan.png", dpi=80)
    print(f"The picture is {args.out / 'gan.png'}")
