"""The textbook diagram of a 3-4-2 network, and both passes through it, one layer per step."""

from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn

args = parse_arguments(__doc__)
tg.seed(0)
model = nn.MLP(3, [4, 2], activation="tanh")
loss = nn.cross_entropy(model([[0.5, -1.0, 2.0]]), [1])
loss.label = "loss"
print("Wrote", tg.draw(loss, detail="neurons").save(args.out / "network.svg"))

steps = tg.explain(loss, detail="neurons", forward=True)
print(steps)
for suffix in ("html", "gif", "pdf", "tex"):
    print("Wrote", steps.save(args.out / f"network.{suffix}"))
