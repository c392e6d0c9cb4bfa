"""A hand-written derivative with a typo in it, and how `gradcheck` finds it inside a network."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn

args = parse_arguments(__doc__)


def make_swish(beta_in_rule):
    """x · sigmoid(1.702 x), a fast approximation of GELU, as a user-defined primitive."""

    def forward(x):
        return x / (1 + np.exp(-1.702 * x))

    def rule(grad, out, x):
        gate = 1 / (1 + np.exp(-1.702 * x))
        return grad * (gate + beta_in_rule * out * (1 - gate))

    return tg.primitive(forward, rule, name="swish")


def check_network(swish):
    tg.seed(0)
    hidden, output = nn.Linear(4, 8), nn.Linear(8, 3)
    x, labels = tg.randn(6, 4), [0, 1, 2, 0, 1, 2]

    def compute_loss():
        features = swish(hidden(x))
        return nn.cross_entropy(output(features), labels)

    return tg.gradcheck(
        compute_loss, wrt={"hidden.weight": hidden.weight, "output.weight": output.weight}
    )


wrong_report, correct_report = check_network(make_swish(1.7)), check_network(make_swish(1.702))
print(f"With 1.7 typed for 1.702 in the rule:\n\n{wrong_report}\n")
print(f"With the rule corrected:\n\n{correct_report}\n")

figure = plt.figure(figsize=(11, 6.2), layout="constrained")
text_figure, plot_figure = figure.subfigures(2, height_ratios=[2, 3])
text = str(wrong_report).replace(__file__, "caught_bug.py")
text_figure.text(0.01, 0.95, text, family="monospace", size=9, va="top")
left_ax, right_ax = plot_figure.subplots(1, 2, sharey=True)
wrong_report.plot(left_ax).set_title("With the typo: a plateau at every step size")
correct_report.plot(right_ax).set(
    title="Corrected: rounding error left, truncation error right", ylabel=""
)
figure.savefig(args.out / "caught_bug.png", dpi=90)
print("Wrote", args.out / "caught_bug.png")
if wrong_report.culprit != "swish" or not correct_report:
    raise SystemExit("gradcheck should have located the error in swish, and passed the correction.")
