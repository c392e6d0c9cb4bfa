"""A Gaussian process learns its kernel in a compiled step that contains a Cholesky factor."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import optim

NOISE = 0.2


def compute_kernel(a, b, length_scale, amplitude):
    return amplitude**2 * np.exp(-0.5 * ((a[:, None] - b) / length_scale) ** 2)


def compute_covariance(x, length_scale, amplitude, noise):
    return compute_kernel(x, x, length_scale, amplitude) + noise**2 * np.eye(len(x))


def compute_loss(log_params, x, y):
    """Return the negative log marginal likelihood of `y`."""
    factor = np.linalg.cholesky(compute_covariance(x, *np.exp(log_params)))
    whitened = np.linalg.solve(factor, y)
    return 0.5 * (whitened @ whitened + len(x) * np.log(2 * np.pi)) + np.log(np.diag(factor)).sum()


def compute_gradient_error(log_params, x, y, step_size=1e-5):
    """Return the relative error of the compiled gradient against central differences in NumPy."""
    gradient = tg.jit(tg.grad(compute_loss))(log_params, x, y)
    differences = [
        compute_loss(log_params + offset, x, y) - compute_loss(log_params - offset, x, y)
        for offset in step_size * np.eye(len(log_params))
    ]
    expected = np.array(differences) / (2 * step_size)
    return np.linalg.norm(gradient - expected) / np.linalg.norm(expected)


def train(x, y, step_count):
    """Return the length scale, the amplitude and the noise, and the loss at each step."""
    log_params = tg.Value(np.zeros(3))
    optimizer = optim.Adam([log_params], lr=0.05)

    @tg.jit
    def run_step():
        loss = compute_loss(log_params, x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    losses = [run_step().item() for _ in range(step_count)]
    return np.exp(log_params.data), losses


def predict(grid, x, y, length_scale, amplitude, noise):
    """Return the posterior mean and standard deviation at the points `grid`."""
    cross = compute_kernel(x, grid, length_scale, amplitude)
    weights = np.linalg.solve(compute_covariance(x, length_scale, amplitude, noise), cross)
    return y @ weights, np.sqrt(amplitude**2 - (cross * weights).sum(0))


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    generator = np.random.default_rng(0)
    x = generator.uniform(-3, 3, 60)
    y = np.sin(2 * x) + NOISE * generator.normal(size=len(x))

    error = compute_gradient_error(np.zeros(3), x, y)
    print(f"Relative error of the compiled gradient against finite differences: {error:.1e}")
    assert error < 1e-6
    params, losses = train(x, y, 100 if args.quick else 500)
    print(f"Negative log marginal likelihood: {losses[0]:.1f} before, {losses[-1]:.1f} after")
    print("Length scale {:.2f}, amplitude {:.2f}, noise {:.2f}".format(*params), f"(true: {NOISE})")

    grid = np.linspace(-4.5, 4.5, 300)
    mean, deviation = predict(grid, x, y, *params)
    figure, (posterior, curve) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    posterior.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2)
    posterior.plot(grid, mean)
    posterior.plot(x, y, "k.")
    posterior.set(title="Posterior mean ± 2 standard deviations", xlabel="x", ylabel="y")
    curve.plot(losses)
    curve.set(title="Negative log marginal likelihood", xlabel="step")
    figure.savefig(args.out / "gaussian_process.png", dpi=80)
    print(f"The picture is {args.out / 'gaussian_process.png'}")
