"""A small classifier: its layers, the graph of one batch's loss, and the boundary it learns."""

import numpy as np
from _common import parse_arguments
from sklearn.datasets import make_moons

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

args = parse_arguments(__doc__)
tg.seed(0)
x, y = make_moons(200, noise=0.15, random_state=0)
model = nn.MLP(2, [16, 2])

batch = Value(x[:32], label="x", dtype=np.float32, requires_grad=False)
logits = model(batch)
loss = nn.cross_entropy(logits, y[:32])
logits.label, loss.label = "logits", "loss"
print("Wrote", tg.draw(loss).save(args.out / "mlp.svg"))

loss.backward()
print("Wrote", tg.draw(model).save(args.out / "mlp_layers.svg"))

optimizer = optim.Adam(model.parameters(), lr=0.01)
tg.fit(model, x, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=20 if args.quick else 200)
print(f"Right on {(tg.predict(model, x).argmax(axis=1) == y).mean():.1%} of its training rows")

path = args.out / "mlp_boundary.png"
tg.plot_boundary(model, x, y).figure.savefig(path, dpi=120)
print("Wrote", path)
