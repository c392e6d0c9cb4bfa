"""Graphs of arrays: one entry's gradient, a convolution, attention, a loop, and a NaN."""

import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

args = parse_arguments(__doc__)
tg.seed(0)


def save_drawing(name, loss, **options):
    loss.label = "loss"
    print("Wrote", tg.draw(loss, **options).save(args.out / f"{name}.svg"))


x = Value([[1.0, 2.0], [0.5, -1.0], [-2.0, 0.0]], label="x", requires_grad=False)
weight = Value([[0.2, -0.5, 0.1], [0.4, 0.3, -0.2]], label="W")
logits = x @ weight
logits.label = "z"
save_drawing("one_entry", nn.cross_entropy(logits, [0, 2, 1]), wrt=weight, index=(0, 1))

image = Value(np.tri(10)[None, None], label="image", dtype=np.float32, requires_grad=False)
features = nn.Conv2d(1, 1, 3, padding=1)(image)
features.label = "y"
save_drawing("convolution", (nn.MaxPool2d(2)(features) ** 2).sum())

query, key, value = (Value(tg.randn(3, 2), label=label) for label in "QKV")
save_drawing("attention", nn.scaled_dot_product_attention(query, key, value).sum())

w, u, h = Value(0.6, label="w"), Value(0.5, label="u"), Value(0.1, label="h0", requires_grad=False)
for step in range(1, 31):
    h = (w * h + u * Value(np.sin(step), label=f"x{step}", requires_grad=False)).tanh()
    h.label = f"h{step}"
save_drawing("loop", h**2)

save_drawing("nan", (Value([2.0, 0.5, 3.0], label="x") - 1).log().sum())
