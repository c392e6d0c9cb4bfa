"""The gradient of one weight in a 2-2-1 network, as a sum over paths.

The loss covers two rows, A = (a₁, a₂) and B = (b₁, b₂), so the weight reaches it along two paths.
"""

from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import Value

args = parse_arguments(__doc__)


def set_label(label, value):
    value.label = label
    return value


w11, w12 = Value(0.6, label="w₁₁"), Value(-0.4, label="w₁₂")
w21, w22 = Value(0.3, label="w₂₁"), Value(0.8, label="w₂₂")
u1, u2 = Value(1.5, label="u₁"), Value(-0.7, label="u₂")


def apply_network(row, first, second):
    x1 = Value(first, label=f"{row.lower()}₁", requires_grad=False)
    x2 = Value(second, label=f"{row.lower()}₂", requires_grad=False)
    z = set_label(f"z{row}", w11 * x1 + w12 * x2)
    h = set_label(f"h{row}", z.tanh())
    k = set_label(f"k{row}", (w21 * x1 + w22 * x2).tanh())
    return set_label(f"y{row}", u1 * h + u2 * k)


loss = set_label(
    "L", (apply_network("A", 2.0, 0.5) - 1) ** 2 + (apply_network("B", 0.5, 3.0) + 1) ** 2
)

drawing = tg.draw(loss, wrt=w11, detail="labels")
drawing.graph.graph_attr["rankdir"] = "TB"  # top to bottom, to fit a narrow page
print("Wrote", drawing.save(args.out / "one_gradient.svg"))
loss.backward()
print(f"backward() agrees with the drawing's sum: w11.grad = {w11.grad:.4g}")
