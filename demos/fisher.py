"""Mean separation against Fisher's discriminant, and what one outlier does to each."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

from tinygrad_ml.estimators import FisherDiscriminant, MeanSeparation

COLOURS = ("#0072b2", "#e69f00")
OUTLIER = (-22.0, 24.0)


def sample_classes(generator, n):
    """Sample `n` rows from two Gaussian classes with a shared, correlated covariance."""
    y = np.arange(n) % 2
    x = generator.multivariate_normal([0, 0], [[2.0, 1.8], [1.8, 2.0]], size=n)
    return x + np.outer(2 * y - 1, [1.3, 0.0]), y


def plot_model(scatter_ax, histogram_ax, model, x, y):
    """Draw the rows and the boundary, and a histogram of the rows' projections."""
    w, b = model.coef_[0], model.intercept_[0]
    on_boundary = -b * w
    scatter_ax.axline(on_boundary, on_boundary + [-w[1], w[0]], color="black")
    scatter_ax.arrow(*on_boundary, *(2.5 * w), width=0.06, color="black", zorder=3)
    scatter_ax.text(*(on_boundary + 3.3 * w), "w", ha="center", va="center", weight="bold")
    scatter_ax.set(xlim=(-5.5, 5.5), ylim=(-4.5, 4.5), aspect="equal", xticks=[], yticks=[])
    for label, (colour, marker) in enumerate(zip(COLOURS, "o^", strict=True)):
        rows = x[y == label]
        scatter_ax.scatter(*rows.T, color=colour, marker=marker, s=18)
        histogram_ax.hist(
            model.decision_function(rows), np.arange(-5, 5.1, 0.25), color=colour, alpha=0.7
        )
    histogram_ax.axvline(0, color="black")
    histogram_ax.set(xlabel="projection on w", yticks=[])


args = parse_arguments(__doc__)
generator = np.random.default_rng(0)
x, y = sample_classes(generator, 100)
x_test, y_test = sample_classes(generator, 10_000)
data_with_outlier = np.vstack([x, OUTLIER]), np.append(y, 1)

cases = {
    "Mean separation": MeanSeparation().fit(x, y),
    "Fisher": FisherDiscriminant().fit(x, y),
    "Mean separation, one outlier": MeanSeparation().fit(*data_with_outlier),
    "Fisher, one outlier": FisherDiscriminant().fit(*data_with_outlier),
}
figure, axes = plt.subplots(2, 4, figsize=(12, 4.2), height_ratios=(3, 1), layout="constrained")
for (name, model), (scatter_ax, histogram_ax) in zip(cases.items(), axes.T, strict=True):
    error = 1 - model.score(x_test, y_test)
    print(f"{name}: {error:.1%} test error")
    plot_model(scatter_ax, histogram_ax, model, x, y)
    scatter_ax.set_title(f"{name}\n{error:.1%} test error")
for scatter_ax in axes[0, 2:]:
    note = f"outlier at\n({OUTLIER[0]:g}, {OUTLIER[1]:g})"
    scatter_ax.annotate(
        note, (-5.3, 4.3), (-5.2, 1.6), arrowprops={"color": COLOURS[1], "width": 1}
    )
figure.savefig(args.out / "fisher.png", dpi=80)
print(f"The picture is {args.out / 'fisher.png'}")
