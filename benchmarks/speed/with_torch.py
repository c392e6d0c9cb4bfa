"""PyTorch eager at its best: fused Adam, batches cut beforehand, and channels last."""

import torch
import workloads
from torch import nn
from workloads import LEARNING_RATE


def build_model(workload):
    """Covers the named workloads, which all use Adam in float32."""
    torch.manual_seed(0)
    sizes, layers = workload.sizes, []
    if workload.kind == "lenet":
        sizes = (400, 120, 84, 10)
        layers = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):
        layers += [
            nn.Linear(inputs, outputs),
            nn.ReLU() if workload.activation == "relu" else nn.Tanh(),
        ]
    return nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)


def make_step(workload):
    model = build_model(workload)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        if workload.kind == "pinn":
            x = x.clone().requires_grad_()
            (first_derivative,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(first_derivative.sum(), x, create_graph=True)
            loss = nn.functional.mse_loss(curvature, y)
        else:
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure_eager_step(workload):
    x, y = map(torch.from_numpy, workloads.split_batches(workload, *workload.make_data()))
    return workloads.time_steps(make_step(workload), list(zip(x, y, strict=True)))


measure_fit = measure_eager_step


def measure_predict(workload, rows):
    model = build_model(workload).eval()
    with torch.inference_mode():
        yield from workloads.time_prediction(
            lambda x: model(torch.from_numpy(x)).numpy(), workload, rows
        )


def measure_memory(workload):
    x, y = map(torch.from_numpy, workloads.make_mnist_sized_data())
    step = make_step(workload)
    for _ in range(3):
        for rows in torch.randperm(len(x)).split(workload.batch):
            step(x[rows], y[rows])
    yield workloads.get_peak_megabytes()


def measure_product_peak(workload):
    return workloads.time_product(torch.from_numpy)
