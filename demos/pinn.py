"""A network solves u'' + 4u' + 200u = 0 from u(0) = 1, u'(0) = 0, with no data but the equation."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

FRICTION, STIFFNESS = 4.0, 200.0


class Solution(nn.Module):
    def __init__(self):
        self.network = nn.MLP(1, [32, 32, 1], activation="tanh")

    def forward(self, t):
        return 1 + tg.tanh(8 * t) ** 2 * self.network(8 * t - 4)  # meets the initial conditions


def compute_exact_solution(t):
    decay = FRICTION / 2
    frequency = np.sqrt(STIFFNESS - decay**2)
    return np.exp(-decay * t) * (np.cos(frequency * t) + decay / frequency * np.sin(frequency * t))


def make_step(model, steps):
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    schedule = optim.CosineAnnealingLR(optimizer, steps)

    @tg.jit
    def step():
        t = tg.Value(tg.rand(128, 1, dtype=np.float32))
        u = model(t)
        (velocity,) = tg.gradients(u.sum(), [t])
        (acceleration,) = tg.gradients(velocity.sum(), [t])
        loss = nn.mse_loss((acceleration + FRICTION * velocity) / STIFFNESS + u, 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    return step


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    tg.seed(0)
    model, steps = Solution(), 2000 if args.quick else 20000
    step = make_step(model, steps)
    losses = [step().item() for _ in range(steps)]

    t = np.linspace(0, 1, 500)[:, None]
    u = tg.predict(model, t)
    print(
        f"Largest error against the exact solution: {abs(u - compute_exact_solution(t)).max():.1e}"
    )
    figure, (solution, curve) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    solution.plot(t, compute_exact_solution(t), color="lightgray", linewidth=6, label="exact")
    solution.plot(t, u, label="network")
    solution.set(title="A damped oscillator", xlabel="t", ylabel="u")
    solution.legend()
    curve.semilogy(losses, linewidth=0.5)
    curve.set(title="How far the equation is from holding", xlabel="step", ylabel="mean square")
    figure.savefig(args.out / "pinn.png", dpi=80)
    print(f"The picture is {args.out / 'pinn.png'}")
