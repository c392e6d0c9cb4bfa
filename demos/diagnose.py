"""A deep sigmoid network that does not learn, and the cause that `diagnose` finds."""

import numpy as np
from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

args = parse_arguments(__doc__)
tg.seed(0)
x = np.random.default_rng(0).normal(size=(400, 2))
labels = (x[:, 0] * x[:, 1] > 0).astype(int)
model = nn.MLP(2, [16] * 7 + [2], activation="sigmoid")
optimizer = optim.SGD(model.parameters(), lr=5.0)

report = tg.diagnose(model, x, labels, loss=nn.cross_entropy, optimizer=optimizer)
print(report)
report.plot().figure.savefig(args.out / "diagnose.png", dpi=90)
print("Wrote", args.out / "diagnose.png")
