"""Minimise Rosenbrock's function with SciPy, from our gradient and Hessian."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from scipy import optimize

import tinygrad_ml as tg


def rosenbrock(x):
    """Plain NumPy. Its minimum is 0, where every x is 1."""
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2, axis=0)


args = parse_arguments(__doc__)
gradient, hessian = tg.grad(rosenbrock), tg.hessian(rosenbrock)
start = np.array([-1.2, 1.0])
METHODS = {
    "Nelder-Mead": ("no derivatives", {"tol": 1e-8}),
    "BFGS": ("gradient", {"jac": gradient}),
    "trust-exact": ("gradient and Hessian", {"jac": gradient, "hess": hessian, "tol": 1e-8}),
}

figure, ax = plt.subplots(figsize=(6.5, 4.5), layout="constrained")
grid = np.array(np.meshgrid(np.linspace(-1.5, 1.5, 200), np.linspace(-0.5, 1.6, 200)))
ax.contour(*grid, rosenbrock(grid), np.logspace(-1, 3, 9), colors="0.8", linewidths=0.7)

for method, (derivatives, options) in METHODS.items():
    path = [start]
    result = optimize.minimize(rosenbrock, start, method=method, callback=path.append, **options)
    distance = np.linalg.norm(result.x - 1)
    print(
        f"{method:12} {derivatives:21} {result.nit:3} steps, ends {distance:.0e} from the minimum"
    )
    ax.plot(*np.transpose(path), ".-", linewidth=1, label=f"{derivatives}: {result.nit} steps")

point = np.linspace(-2, 2, 10)
errors = gradient(point) - optimize.rosen_der(point), hessian(point) - optimize.rosen_hess(point)
max_error = max(np.abs(error).max() for error in errors)
print(f"In 10 dimensions, the largest difference from SciPy's own formulas is {max_error:.0e}")

ax.plot(1, 1, "k*", markersize=12, label="minimum")
ax.set(title="Three ways down Rosenbrock's valley", xlabel="x[0]", ylabel="x[1]")
ax.legend(loc="upper center")
figure.savefig(args.out / "rosenbrock.png", dpi=90)
print(f"Saved {args.out / 'rosenbrock.png'}")
