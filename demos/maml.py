"""MAML learns initial weights from which one gradient step fits a new sine wave."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

TASK_COUNT, SHOT_COUNT, INNER_LEARNING_RATE = 16, 10, 0.01


def sample_task(_):
    """Return the inputs and targets of a random wave: a support set, then a query set."""
    amplitude, phase = 0.1 + 4.9 * tg.rand(), np.pi * tg.rand()
    x = 10 * tg.rand(2, SHOT_COUNT, 1) - 5
    return x, amplitude * tg.sin(x + phase)


def compute_loss(state, model, x, y):
    return nn.mse_loss(tg.functional_call(model, state, x), y)


def adapt_state(state, model, x, y):
    grads = tg.grad(compute_loss)(state, model, x, y)
    return tg.tree_map(lambda weight, grad: weight - INNER_LEARNING_RATE * grad, state, grads)


def compute_meta_loss(state, model, tasks):
    def compute_query_loss(x, y):
        return compute_loss(adapt_state(state, model, x[0], y[0]), model, x[1], y[1])

    return tg.vmap(compute_query_loss)(*tasks).mean()


def compute_gradient_error(model, step_size=1e-6):
    """Compare the compiled meta-gradient with a central difference along a random direction."""
    tasks = tg.vmap(sample_task)(np.arange(TASK_COUNT))
    state = tg.tree_map(np.float64, model.state_dict())
    direction = tg.tree_map(lambda weight: tg.randn(weight.shape).numpy(), state)

    def compute_loss_at(offset):
        moved = tg.tree_map(lambda weight, change: weight + offset * change, state, direction)
        return compute_meta_loss(moved, model, tasks)

    difference = (compute_loss_at(step_size) - compute_loss_at(-step_size)).item() / (2 * step_size)
    return abs(tg.jit(tg.grad(compute_loss_at))(0.0) / difference - 1)


def make_step(model):
    optimizer = optim.Adam(model.parameters(), lr=0.003)

    @tg.jit
    def step():
        tasks = tg.vmap(sample_task)(np.arange(TASK_COUNT))
        loss = compute_meta_loss(dict(model.named_parameters()), model, tasks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    model = nn.MLP(1, [40, 40, 1], activation="tanh")
    gradient_error = compute_gradient_error(model)
    print(f"Relative error of the meta-gradient against finite differences: {gradient_error:.0e}")
    assert gradient_error < 1e-5

    step = make_step(model)
    losses = [step().item() for _ in range(500 if args.quick else 15000)]
    print(
        f"Loss after one step on a new wave: {np.mean(losses[:50]):.2f} before meta-training, "
        f"{np.mean(losses[-50:]):.2f} after"
    )

    grid, x = np.linspace(-5, 5, 200)[:, None], 10 * tg.rand(SHOT_COUNT, 1).numpy() - 5
    adapted = adapt_state(model.state_dict(), model, x, 4 * np.sin(x + 1))
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(grid, 4 * np.sin(grid + 1), color="lightgray", linewidth=6, label="a new wave")
    axes.plot(x, 4 * np.sin(x + 1), "k.", label="its samples")
    axes.plot(grid, tg.predict(model, grid), "--", label="initial weights")
    axes.plot(grid, tg.functional_call(model, adapted, grid).numpy(), label="after one step")
    axes.set(title="Model-agnostic meta-learning", xlabel="x", ylabel="y")
    axes.legend()
    figure.savefig(args.out / "maml.png", dpi=80)
    print(f"The picture is {args.out / 'maml.png'}")
