"""One neuron: its graph as a drawing, and its backward pass as text and as a page."""

from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import Value

args = parse_arguments(__doc__)

w, x, b = Value(-3.0, label="w"), Value(2.0, label="x"), Value(6.9, label="b")
z = w * x + b
y = z.tanh()
z.label, y.label = "z", "y"

steps = tg.explain(y)
print(steps)
print("Wrote", tg.draw(y).save(args.out / "neuron.svg"))
print("Wrote", steps[4].save(args.out / "neuron_step.svg"))
print("Wrote", steps.save(args.out / "neuron.html"))
