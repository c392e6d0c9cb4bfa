"""One compiled step trains 64 networks on XOR, to show how often a seed gets stuck."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

SEED_COUNT = 64
X = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
Y = np.array([[0.0], [1.0], [1.0], [0.0]])


def make_model(seed):
    tg.seed(seed)
    return nn.MLP(2, [2, 1], activation="tanh")


def compute_losses(stacked, template):
    return tg.vmap(lambda state: nn.mse_loss(tg.functional_call(template, state, X), Y))(stacked)


def compute_gradient_error(stacked, template, step_size=1e-6):
    """Compare each model's compiled gradient with a central difference along a random direction."""
    state = tg.tree_map(lambda weight: weight.numpy().astype(np.float64), stacked)
    direction = tg.tree_map(lambda weight: tg.randn(weight.shape).numpy(), state)

    def compute_losses_at(offset):
        moved = tg.tree_map(lambda weight, change: weight + offset * change, state, direction)
        return compute_losses(moved, template)

    differences = (compute_losses_at(step_size) - compute_losses_at(-step_size)) / (2 * step_size)
    return abs(tg.jit(tg.jacobian(compute_losses_at))(0.0) - differences.numpy()).max()


def make_step(stacked, template):
    optimizer = optim.Adam(stacked.values(), lr=0.03)

    @tg.jit
    def step():
        losses = compute_losses(stacked, template)
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        return losses

    return step


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    models = [make_model(seed) for seed in range(SEED_COUNT)]
    stacked = tg.stack_module_state(models)
    gradient_error = compute_gradient_error(stacked, models[0])
    print(f"Largest error of a gradient against finite differences: {gradient_error:.0e}")
    assert gradient_error < 1e-6

    step = make_step(stacked, models[0])
    losses = np.array([step().numpy() for _ in range(300 if args.quick else 1000)])
    print(f"{np.sum(losses[-1] < 0.01)} of {SEED_COUNT} seeds learn XOR with two hidden units")

    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(losses, color="tab:blue", alpha=0.3, linewidth=1)
    axes.set(title=f"XOR from {SEED_COUNT} seeds", xlabel="step", ylabel="loss", ylim=(-0.01, 0.35))
    figure.savefig(args.out / "many_seeds.png", dpi=80)
    print(f"The picture is {args.out / 'many_seeds.png'}")
