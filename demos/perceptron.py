"""The perceptron finds a line where there is one, and never converges on XOR."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.exceptions import ConvergenceWarning

import tinygrad_ml as tg
from tinygrad_ml.estimators import Perceptron

args = parse_arguments(__doc__)
warnings.simplefilter("ignore", ConvergenceWarning)  # non-convergence is intended
generator = np.random.default_rng(4)

points = generator.uniform(0, 2, size=(80, 2))
margins = points @ [1.0, 0.6] - 1.9
has_margin = np.abs(margins) > 0.08
corners = generator.choice([-1, 1], size=(60, 2))
problems = {
    "Separable": (points[has_margin], np.where(margins[has_margin] > 0, 1, -1)),
    "XOR": (corners + generator.normal(0, 0.25, (60, 2)), -corners.prod(axis=1)),
}

figure, axes = plt.subplots(2, 4, figsize=(12, 5.6), layout="constrained")
for (name, (x, y)), (*boundary_axes, mistakes_ax) in zip(problems.items(), axes, strict=True):
    model = Perceptron(max_iter=30).fit(x, y)
    outcome = "converged" if model.converged_ else "did not converge"
    print(f"{name}: {outcome} in {model.n_iter_} passes. Mistakes: {model.mistakes_.tolist()}")
    for ax, pass_count in zip(boundary_axes, (1, model.n_iter_ // 2, model.n_iter_), strict=True):
        partial_model = Perceptron(max_iter=pass_count).fit(x, y)
        tg.plot_boundary(partial_model, x, y, ax=ax).get_legend().remove()
        ax.set_title(f"{name}, after pass {pass_count}")
    mistakes_ax.plot(
        np.arange(model.n_iter_) + 1, model.mistakes_, ".-", color="black", clip_on=False
    )
    mistakes_ax.set(xlabel="pass", ylabel="mistakes", ylim=(0, 45), title=f"It {outcome}")
    mistakes_ax.locator_params(integer=True)
figure.savefig(args.out / "perceptron.png", dpi=80)
print(f"The picture is {args.out / 'perceptron.png'}")
