"""What is trained, on which data, and how it is timed. The same for every library."""

import math
import statistics
import sys
import time
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple  # of the input and of each layer
    batch: int
    kind: str = "mlp"  # or "pinn", "lenet", "rnn"
    activation: str = "relu"
    loss: str = "cross_entropy"  # or "mse"
    optimizer: str = "adam"  # or "sgd", which has momentum 0.9
    dtype: str = "float32"
    time_steps: int = 0  # of an "rnn"

    def __str__(self):
        layers = "-".join(map(str, self.sizes))
        traits = f"{self.activation}, {self.loss}, {self.optimizer}, {self.dtype}"
        return f"{layers}, batch {self.batch}, {traits}"

    @property
    def multiply_adds(self):
        """Of one step of an MLP: three products a layer, but two for the first."""
        weights = [a * b for a, b in zip(self.sizes, self.sizes[1:], strict=False)]
        return self.batch * (3 * sum(weights) - weights[0])

    def make_data(self):
        """Up to 200 batches that a network can learn: the targets come from a linear teacher."""
        rng = np.random.default_rng(0)
        shape = {"lenet": (1, 28, 28), "rnn": (self.time_steps, self.sizes[0])}
        shape = shape.get(self.kind, self.sizes[:1])
        batches = min(200, max(20, 5_000_000 // (self.batch * math.prod(shape))))
        x = rng.normal(size=(batches * self.batch, *shape)).astype(self.dtype)
        features = x.reshape(len(x), -1)[:, -self.sizes[0] :]
        scores = features @ rng.normal(size=(self.sizes[0], self.sizes[-1])) / self.sizes[0] ** 0.5
        is_class = self.loss == "cross_entropy"
        return x, scores.argmax(axis=1) if is_class else scores.astype(self.dtype)


SMALL = [
    Workload("xor", (2, 8, 2), 4),
    Workload("moons", (2, 16, 16, 2), 100),
    Workload("digits", (64, 64, 10), 32),
    Workload("tabular", (30, 128, 64, 2), 64),
]
STANDARD = [
    *SMALL,
    Workload("mnist", (784, 128, 10), 64),
    Workload("wide", (784, 512, 512, 10), 256),
]
PINN = Workload("pinn", (1, 32, 32, 1), 128, "pinn", "tanh", "mse")
LENET = Workload("lenet", (784, 10), 64, "lenet")


def make_unrolled_workload(time_steps):
    return Workload(f"{time_steps} steps", (8, 32, 4), 16, "rnn", "tanh", time_steps=time_steps)


def sample_workload(rng):
    """1 to 6 layers, widths 1 to 600 and batches 1 to 512, the last two uniform in their logs."""

    def sample_size(maximum):
        return round(math.exp(rng.uniform(0, math.log(maximum))))

    sizes = tuple(sample_size(600) for _ in range(rng.integers(2, 8)))
    return Workload(
        "random",
        sizes,
        sample_size(512),
        activation=str(rng.choice(["relu", "tanh", "sigmoid", "gelu"])),
        loss=str(rng.choice(["cross_entropy", "mse"])) if sizes[-1] > 1 else "mse",
        optimizer=str(rng.choice(["adam", "sgd"])),
        dtype=str(rng.choice(["float32", "float64"])),
    )


def time_epochs(train, batches, seconds=0.2):
    """Microseconds a step in one warm run after another. `train(epochs)` returns the loss."""
    first_loss, epochs = train(1), 1
    while (elapsed := time_call(train, epochs)) < seconds / 3:
        epochs *= 3
    epochs = math.ceil(epochs * seconds / elapsed)
    if not train(1) < first_loss:
        print("(the loss of the next row did not fall)", file=sys.stderr)
    while True:
        time.sleep(0.02)  # until the other library's threads have stopped spinning
        yield time_call(train, epochs) / (epochs * batches) * 1e6


def time_call(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def time_steps(step, batches):
    """As `time_epochs`, for a loop in Python that calls `step(x, y)`."""

    def train(epochs):
        for _ in range(epochs):
            losses = [step(x, y) for x, y in batches]
        return sum(loss.item() for loss in losses[-5:])

    return time_epochs(train, len(batches))


def split_batches(workload, *arrays):
    """Each array as (batches, rows of a batch, ...)."""
    return [array.reshape(-1, workload.batch, *array.shape[1:]) for array in arrays]


def time_prediction(predict, workload, rows):
    x = np.random.default_rng(0).normal(size=(rows, workload.sizes[0])).astype(workload.dtype)
    predict(x)
    repeats = 1000 if rows == 1 else 1
    while True:
        yield statistics.median(time_call(predict, x) for _ in range(repeats)) * 1e6


def time_product(convert):
    """GFLOP/s of the best of several large float32 matrix products, on arrays from `convert`."""
    size = 1536
    matrix = convert(np.ones((size, size), np.float32))
    yield 2 * size**3 / min(time_call(lambda: matrix @ matrix) for _ in range(8)) / 1e9


def get_peak_megabytes():
    """Of this process. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def make_mnist_sized_data():
    rng = np.random.default_rng(0)
    return rng.random((60_000, 784), np.float32), rng.integers(0, 10, 60_000)
