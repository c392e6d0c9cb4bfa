"""Hidden layers learn a feature map of their own, and bend the boundary around two moons."""

import matplotlib.pyplot as plt
from _common import parse_arguments
from sklearn.datasets import make_moons

import tinygrad_ml as tg
from tinygrad_ml import stats
from tinygrad_ml.estimators import MLPClassifier

NETWORKS = {"No hidden layer": (), "4 hidden units": (4,), "16 + 16 hidden units": (16, 16)}
# The loss plateaus near that of the best linear model, so n_iter_no_change is large.
TRAINING = {"learning_rate_init": 0.05, "max_iter": 2000, "n_iter_no_change": 200}

args = parse_arguments(__doc__)
resolution = 60 if args.quick else 300
x, y = make_moons(200, noise=0.15, random_state=0)
x_test, y_test = make_moons(5000, noise=0.15, random_state=1)

figure, (*boundary_axes, loss_ax) = plt.subplots(1, 4, figsize=(12, 3.3), layout="constrained")
for (name, widths), ax in zip(NETWORKS.items(), boundary_axes, strict=True):
    model = MLPClassifier(widths, "tanh", **TRAINING, random_state=0)
    errors = (model.fit(x, y).predict(x_test) != y_test).sum()
    print(f"{name}: {stats.error_interval(errors, len(y_test))}")
    tg.plot_boundary(model, x, y, ax=ax, resolution=resolution).get_legend().remove()
    ax.set_title(f"{name}\n{errors / len(y_test):.1%} test error")
    loss_ax.semilogy(model.loss_curve_, label=name)
loss_ax.set(xlabel="epoch", ylabel="training loss", ylim=(None, 30))
loss_ax.legend(fontsize="small")
figure.savefig(args.out / "moons.png", dpi=80)
print(f"The picture is {args.out / 'moons.png'}")
