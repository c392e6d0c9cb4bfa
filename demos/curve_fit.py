"""`minimize` fits a peak on a decaying background, and the Hessian gives the standard errors."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from scipy.optimize import curve_fit

import tinygrad_ml as tg

NAMES = ("background", "rate", "height", "centre", "width")
TRUE_PARAMETERS, INITIAL_GUESS = (
    np.array([900, 0.004, 250, 420, 35]),
    np.array([500, 0.01, 100, 380, 80]),
)
NOISE = 20.0


def evaluate_curve(x, background, rate, height, centre, width):
    return background * np.exp(-rate * x) + height * np.exp(-0.5 * ((x - centre) / width) ** 2)


x = np.linspace(0, 800, 200)
y = evaluate_curve(x, *TRUE_PARAMETERS) + np.random.default_rng(0).normal(0, NOISE, len(x))


def compute_loss(params):
    """Return the negative log-likelihood, up to a constant."""
    return 0.5 * (((evaluate_curve(x, *params) - y) / NOISE) ** 2).sum()


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    params = [tg.Value(guess) for guess in INITIAL_GUESS]
    print(tg.minimize(lambda: compute_loss(params), params))
    fitted = np.array([param.item() for param in params])
    errors = np.sqrt(np.diag(np.linalg.inv(tg.hessian(compute_loss)(fitted))))
    scipy_estimates, _ = curve_fit(evaluate_curve, x, y, INITIAL_GUESS)
    for name, value, error, truth, reference in zip(
        NAMES, fitted, errors, TRUE_PARAMETERS, scipy_estimates, strict=True
    ):
        print(
            f"{name:>10} = {value:<10.5g} +/- {error:<8.2g} truth {truth:<6g} SciPy {reference:.5g}"
        )

    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    ax.plot(x, y, ".", color="gray", label="data")
    ax.plot(x, evaluate_curve(x, *INITIAL_GUESS), "--", label="first guess")
    ax.plot(x, evaluate_curve(x, *fitted), linewidth=2, label="fit")
    ax.set(title="A peak on a decaying background", xlabel="x", ylabel="y")
    ax.legend()
    figure.savefig(args.out / "curve_fit.png", dpi=80)
    print(f"The picture is {args.out / 'curve_fit.png'}")
