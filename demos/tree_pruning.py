"""A decision tree on noisy labels, before and after pruning."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from matplotlib.colors import ListedColormap

from tinygrad_ml import stats
from tinygrad_ml.estimators import DecisionTree

NAMES = {"feature_names": ["sun", "water"], "class_names": ["wilts", "grows"]}


def sample_plants(generator, n):
    """A plant grows given enough sun and enough water, but 15% of the labels are wrong."""
    x = generator.uniform(0, 10, size=(n, 2)).round(1)
    grows = (x[:, 0] > 3) & (x[:, 1] > 4)
    return x, (grows ^ (generator.random(n) < 0.15)).astype(int)


args = parse_arguments(__doc__)
generator = np.random.default_rng(0)
x, y = sample_plants(generator, 300)
x_test, y_test = sample_plants(generator, 5000)
ticks = np.linspace(0, 10, 50 if args.quick else 300)
grid = np.stack(np.meshgrid(ticks, ticks), axis=-1)

trees = {
    "Full tree": DecisionTree(pruning=None),
    "Error bound": DecisionTree(pruning="bound"),
    "Chi-squared": DecisionTree(pruning="chi-squared"),
    "Validation set": DecisionTree(pruning="validation"),
}
figure, axes = plt.subplots(1, 4, figsize=(12, 3.6), sharey=True, layout="constrained")
for (name, tree), ax in zip(trees.items(), axes, strict=True):
    tree.fit(x, y)
    error = stats.error_interval((tree.predict(x_test) != y_test).sum(), len(y_test))
    print(f"{name}, {tree.get_n_leaves()} leaves. {error}")
    regions = tree.predict(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    ax.pcolormesh(ticks, ticks, regions, cmap=ListedColormap(["#bfe0f5", "#fbd9a5"]))
    ax.scatter(*x[y == 0].T, color="#0072b2", marker="o", s=8)
    ax.scatter(*x[y == 1].T, color="#b87400", marker="^", s=10)
    ax.set_title(f"{name}\n{tree.get_n_leaves()} leaves, {error.estimate:.1%} test error")
    ax.set(xlabel="sun", aspect="equal")
axes[0].set_ylabel("water")
figure.savefig(args.out / "tree_pruning.png", dpi=80)

print(trees["Error bound"].rules(**NAMES))
trees["Full tree"].draw(**NAMES, max_nodes=200).save(args.out / "tree_full.svg")
trees["Error bound"].draw(**NAMES).save(args.out / "tree_pruned.svg")
print(f"The pictures are tree_pruning.png, tree_full.svg and tree_pruned.svg in {args.out}")
