"""Record training by layer: why a deep sigmoid network starts slowly, and how a boundary forms."""

from _common import parse_arguments
from sklearn.datasets import load_digits, make_circles

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

args = parse_arguments(__doc__)
tg.seed(0)

pixels, digits = load_digits(return_X_y=True)
model = nn.MLP(64, [32, 32, 32, 32, 32, 10], activation="sigmoid")
history = tg.fit(
    model,
    pixels / 16,
    digits,
    loss=nn.cross_entropy,
    optimizer=optim.SGD(model.parameters(), lr=0.1),
    epochs=2 if args.quick else 30,
    record_layers=True,
)
history.plot_layers().figure.savefig(args.out / "layers.png", dpi=80)
first, *_, last = history.layers.gradient_rms.values()
print(
    f"Gradient RMS after training: {first[-1]:.1e} in the first layer, {last[-1]:.1e} in the last"
)

x, y = make_circles(120, noise=0.08, factor=0.45, random_state=0)
model = nn.MLP(2, [5, 2], activation="tanh")
history = tg.fit(
    model,
    x,
    y,
    loss=nn.cross_entropy,
    optimizer=optim.Adam(model.parameters(), lr=0.03),
    epochs=1 if args.quick else 200,
    batch_size=120,
    record_layers=True,
)
for name in ("training.html", "training.gif"):
    print(f"Wrote {history.save_animation(args.out / name)}")
