"""Each measurement for tinygrad_ml, through the public interface and with its defaults."""

import workloads
from workloads import LEARNING_RATE

import tinygrad_ml as tg
from tinygrad_ml import nn, optim


class Recurrent(nn.Module):
    def __init__(self, inputs, hidden, outputs):
        self.read = nn.Linear(inputs, hidden)
        self.carry = nn.Linear(hidden, hidden)
        self.out = nn.Linear(hidden, outputs)

    def forward(self, x):
        state = self.read(x[:, 0]).tanh()
        for t in range(1, x.shape[1]):
            state = (self.read(x[:, t]) + self.carry(state)).tanh()
        return self.out(state)


def build_model(workload):
    tg.seed(0)
    if workload.kind == "rnn":
        model = Recurrent(*workload.sizes)
    elif workload.kind == "lenet":
        model = nn.Sequential(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.MLP(400, [120, 84, 10])),
        )
    else:
        model = nn.MLP(
            workload.sizes[0],
            workload.sizes[1:],
            activation=workload.activation,
            dtype=workload.dtype,
        )
    if workload.optimizer == "adam":
        optimizer = optim.Adam(model.parameters(), LEARNING_RATE)
    else:
        optimizer = optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    return model, optimizer, nn.cross_entropy if workload.loss == "cross_entropy" else nn.mse_loss


def compute_second_derivative(model, x):
    x = tg.Value(x)
    (first_derivative,) = tg.gradients(model(x).sum(), [x])
    return tg.gradients(first_derivative.sum(), [x])[0]


def make_step(workload):
    model, optimizer, loss_function = build_model(workload)
    is_pinn = workload.kind == "pinn"

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_function(compute_second_derivative(model, x) if is_pinn else model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def make_trainer(workload, x, y):
    model, optimizer, loss = build_model(workload)

    def train(epochs):
        history = tg.fit(
            model, x, y, loss=loss, optimizer=optimizer, epochs=epochs, batch_size=workload.batch
        )
        assert history.compiled
        return history.loss[-1]

    return train


def make_batches(workload):
    return list(zip(*workloads.split_batches(workload, *workload.make_data()), strict=True))


def measure_fit(workload):
    x, y = workload.make_data()
    return workloads.time_epochs(make_trainer(workload, x, y), len(x) // workload.batch)


def measure_long_fit(workload):
    """Long enough for two processes to overlap for nearly all of the time."""
    x, y = workload.make_data()
    return workloads.time_epochs(
        make_trainer(workload, x, y), len(x) // workload.batch, seconds=1.0
    )


def measure_late_fit(workload):
    """Some inputs become zero, so their weights' moments decay through the subnormal numbers."""
    x, y = workload.make_data()
    train = make_trainer(workload, x, y)
    train(1)
    x[:, ::2] = 0
    train(1000)
    return workloads.time_epochs(train, len(x) // workload.batch)


def measure_compiled_step(workload):
    return workloads.time_steps(tg.jit(make_step(workload)), make_batches(workload))


def measure_eager_step(workload):
    def step(x, y, inner=make_step(workload)):  # noqa: B008
        return inner(x, y).detach()  # or the list of losses would keep every graph

    return workloads.time_steps(step, make_batches(workload))


def measure_scalar_step(workload):
    """Microseconds for forward and backward on 20 rows, with one Value for each weight."""
    model, rows = (
        nn.scalar.MLP(workload.sizes[0], workload.sizes[1:]),
        workload.make_data()[0][:20].tolist(),
    )

    def run_step():
        model.zero_grad()
        sum(output * output for row in rows for output in model(row)).backward()

    while True:
        yield sum(workloads.time_call(run_step) for _ in range(5)) / 5 * 1e6


def measure_first_step(workload):
    step, (x, y) = tg.jit(make_step(workload)), make_batches(workload)[0]
    yield workloads.time_call(step, x, y) * 1e3


def measure_predict(workload, rows):
    model = build_model(workload)[0]
    return workloads.time_prediction(lambda x: tg.predict(model, x), workload, rows)


def measure_compiled_predict(workload, rows):
    compiled = tg.jit(build_model(workload)[0].eval())
    return workloads.time_prediction(lambda x: compiled(x).data, workload, rows)


def measure_memory(workload):
    peaks = []
    x, y = workloads.make_mnist_sized_data()

    def record_peak(history):
        peaks.append(workloads.get_peak_megabytes())

    model, _, loss = build_model(workload)
    tg.fit(model, x, y, loss=loss, epochs=10, batch_size=workload.batch, callbacks=[record_peak])
    yield peaks[-1], peaks[-1] - peaks[1]
