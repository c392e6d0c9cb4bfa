"""Why deep sigmoid networks learn slowly: each layer shrinks the gradient on its way back.

Two networks start from the same weights and see the same batch. One has sigmoids, whose slope is
at most 1/4, and the other has tanh, whose slope reaches 1.
"""

import math

from _common import parse_arguments

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

DEPTH, WIDTH = 8, 16

args = parse_arguments(__doc__)
tg.seed(0)
x = tg.randn(32, WIDTH)
target = Value(tg.randn(32, WIDTH), label="target", requires_grad=False)
weights = [tg.randn(WIDTH, WIDTH) / math.sqrt(WIDTH) for _ in range(DEPTH)]


class Layer(nn.Module):
    def __init__(self, weight, activation):
        self.W, self.activation = nn.Parameter(weight), activation

    def forward(self, h):
        return self.activation(h @ self.W)


for activation in (tg.sigmoid, tg.tanh):
    name = activation.__name__
    layers = [Layer(weight, activation) for weight in weights]
    h = Value(x, label="x")
    for depth, layer in enumerate(layers, 1):
        h = layer(h)
        h.label, layer.W.label = f"h{depth}", f"W{depth}"
    loss = nn.mse_loss(h, target)
    loss.label = "loss"
    drawing = tg.draw(loss, detail="modules", grids=False)
    print("Wrote", drawing.save(args.out / f"vanishing_{name}.svg"))
    loss.backward()
    first, last = (math.sqrt((layers[i].W.grad ** 2).mean()) for i in (0, -1))
    print(f"{name}: the first layer's gradient is {first / last:.2g} times the last layer's")
