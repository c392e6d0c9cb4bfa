"""How a model's step is timed and checked. The same for every library."""

import math
import time

import numpy as np
from workloads import LEARNING_RATE, get_peak_megabytes, time_call

SAMPLE_SECONDS = 0.15


def make_training_step(optim, workload, function, weights, **adam_options):
    """Return a step in PyTorch's style: a function of (inputs, targets) that returns a list."""
    if not workload.has_update:
        return lambda x, y: function(weights, x, y)
    if workload.optimizer == "adam":
        optimizer = optim.Adam(list(weights.values()), LEARNING_RATE, **adam_options)
    else:
        optimizer = optim.SGD(list(weights.values()), LEARNING_RATE, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        loss = function(weights, x, y)
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step


def measure_step(step, batches, to_numpy):
    """Yield the first call's milliseconds and a checksum; then microseconds a step and peak MB.

    The checksum covers three calls on one batch, so it depends on the gradients and the update.
    """

    def run_steps(count):
        for index in range(count):
            results = step(*batches[index % len(batches)])
        return [to_numpy(result) for result in results]

    start = time.perf_counter()
    results = run_steps(1)
    first_seconds = time.perf_counter() - start
    results += run_steps(1) + run_steps(1)
    yield first_seconds * 1e3, [float(np.abs(result).sum(dtype=float)) for result in results]
    count = 1
    while (elapsed := time_call(run_steps, count)) < SAMPLE_SECONDS / 2:
        count *= 3
    count = max(math.ceil(count * SAMPLE_SECONDS / elapsed), 3)
    while True:
        time.sleep(0.02)  # until the other library's threads have stopped spinning
        yield time_call(run_steps, count) / count * 1e6, get_peak_megabytes()
