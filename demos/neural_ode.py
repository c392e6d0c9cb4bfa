"""A neural ODE learns a damped pendulum's vector field, through a compiled Runge-Kutta loop."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

TIME_STEP, TIME_STEP_COUNT = 0.05, 100


def compute_pendulum_field(state):
    angle, velocity = state[:, 0], state[:, 1]
    return np.stack([velocity, -np.sin(angle) - 0.3 * velocity], axis=1)


def integrate_field(field, initial_states, step_count=TIME_STEP_COUNT):
    """Return the trajectories, of shape (step_count, trajectory_count, 2)."""

    def advance_state(state, _):
        k1 = field(state)
        k2 = field(state + TIME_STEP / 2 * k1)
        k3 = field(state + TIME_STEP / 2 * k2)
        k4 = field(state + TIME_STEP * k3)
        state = state + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return tg.scan(advance_state, initial_states, length=step_count)[1]


def compute_network_field(weights, state):
    return tg.tanh(state @ weights[0] + weights[1]) @ weights[2]


def compute_loss(weights, initial_states, trajectories):
    field = partial(compute_network_field, weights)
    return nn.mse_loss(integrate_field(field, initial_states), trajectories)


def measure_gradient_error(weights, data, rng, epsilon=1e-6):
    """Compare the compiled gradient with a central difference, along a random direction."""
    arrays = [weight.numpy() for weight in weights]
    direction = [rng.normal(size=array.shape) for array in arrays]
    gradients = tg.jit(tg.grad(compute_loss))(arrays, *data)
    slope = sum(np.vdot(*pair) for pair in zip(gradients, direction, strict=True))
    above, below = (
        float(compute_loss([a + offset * d for a, d in zip(arrays, direction, strict=True)], *data))
        for offset in (epsilon, -epsilon)
    )
    return abs((above - below) / (2 * epsilon) / slope - 1)


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    rng = np.random.default_rng(0)
    initial_states = rng.uniform(-1.5, 1.5, (16, 2))
    data = initial_states, integrate_field(compute_pendulum_field, initial_states)
    weights = [tg.Value(rng.normal(0, 0.1, shape)) for shape in ((2, 32), (32,), (32, 2))]
    gradient_error = measure_gradient_error(weights, data, rng)
    print(f"Relative error of the gradient against finite differences: {gradient_error:.1e}")
    assert gradient_error < 1e-6

    step_count = 200 if args.quick else 2000
    optimizer = optim.Adam(weights, lr=0.02)
    schedule = optim.CosineAnnealingLR(optimizer, step_count)

    @tg.jit
    def run_training_step():
        loss = compute_loss(weights, *data)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    losses = [run_training_step().item() for _ in range(step_count)]
    test_states = rng.uniform(-1.2, 1.2, (4, 2))
    expected = integrate_field(compute_pendulum_field, test_states)
    print(f"Training loss: {losses[0]:.1e} at the start, {losses[-1]:.1e} at the end")
    print(f"Loss on new trajectories: {compute_loss(weights, test_states, expected).item():.1e}")

    actual = integrate_field(partial(compute_network_field, weights), test_states).numpy()
    figure, (phase, curve) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    phase.plot(expected[..., 0], expected[..., 1], color="lightgray", linewidth=6)
    phase.plot(actual[..., 0], actual[..., 1])
    phase.set(title="New trajectories, over the true ones", xlabel="angle", ylabel="velocity")
    curve.semilogy(losses)
    curve.set(title="Training loss", xlabel="step", ylabel="mean squared error")
    figure.savefig(args.out / "neural_ode.png", dpi=80)
    print(f"The picture is {args.out / 'neural_ode.png'}")
