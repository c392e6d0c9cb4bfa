"""No line separates rings or XOR, but after a quadratic feature map a perceptron does."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tinygrad_ml as tg
from tinygrad_ml.estimators import Perceptron


def map_features(x):
    x1, x2 = x.T
    return np.column_stack([x1, x2, x1**2, x2**2, x1 * x2])


args = parse_arguments(__doc__)
warnings.simplefilter("ignore", ConvergenceWarning)  # the plain perceptron is meant to fail
generator = np.random.default_rng(0)
signs = generator.choice([-1, 1], size=(120, 2))
# Each problem lists the indices of two mapped features in which it is linearly separable.
problems = {
    "Rings": (*make_circles(120, noise=0.07, factor=0.45, random_state=0), [2, 3]),
    "XOR": (signs + generator.normal(0, 0.3, (120, 2)), (signs.prod(axis=1) < 0) * 1, [0, 4]),
}
FEATURES = ("x₁", "x₂", "x₁²", "x₂²", "x₁x₂")

figure, axes = plt.subplots(2, 3, figsize=(10.5, 6.2), layout="constrained")
for (name, (x, y, pair)), (plain_ax, feature_ax, mapped_ax) in zip(
    problems.items(), axes, strict=True
):
    plain = Perceptron(max_iter=100).fit(x, y)
    mapped = make_pipeline(FunctionTransformer(map_features), Perceptron()).fit(x, y)
    print(
        f"{name}: {plain.score(x, y):.0%} of the rows right without the map; "
        f"{mapped.score(x, y):.0%} with it, after {mapped[-1].n_iter_} passes"
    )
    for ax, model, features in ((plain_ax, plain, "x"), (mapped_ax, mapped, "Φ(x)")):
        tg.plot_boundary(model, x, y, ax=ax).get_legend().remove()
        title = f"{name} from {features}: {model.score(x, y):.0%} right"
        ax.set(title=title, xlabel=FEATURES[0], ylabel=FEATURES[1])
    feature_pair = map_features(x)[:, pair]
    tg.plot_boundary(
        Perceptron().fit(feature_pair, y), feature_pair, y, ax=feature_ax
    ).get_legend().remove()
    feature_ax.set(title="Two of Φ's features", xlabel=FEATURES[pair[0]], ylabel=FEATURES[pair[1]])
figure.savefig(args.out / "feature_map.png", dpi=80)
print(f"The picture is {args.out / 'feature_map.png'}")
