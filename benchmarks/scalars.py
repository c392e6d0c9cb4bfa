"""Scalar Values beside micrograd: forward and backward of a 2-16-16-1 network on 100 rows.

    python benchmarks/scalars.py

Both libraries run the same program from the same weights, in separate processes: once through
their `MLP`, and once with the neurons written out, using `+=`, `sum()` and a tanh function.

A step's time is the mean over a run, so it includes freeing and collecting the graphs; the best of
several processes counts. Memory is the peak that tracemalloc sees during one step.
"""

import gc
import json
import math
import subprocess
import sys
import time
import tracemalloc

import numpy as np

ROW_COUNT, PROCESS_COUNT = 100, 3
STEPS = {"micrograd": 5, "eager": 30, "compiled": 2000}


def micrograd_tanh(x):
    """micrograd has no tanh. This adds it as a single node, like its relu."""
    out = type(x)(math.tanh(x.data), (x,), "tanh")

    def backward():
        x.grad += (1 - out.data**2) * out.grad

    out._backward = backward
    return out


def make_explicit_forward(model, tanh):
    def neuron(unit, inputs):
        total = unit.b * 1.0
        for w, x in zip(unit.w, inputs, strict=True):
            total += w * x
        return tanh(total) if unit.nonlin else total

    def forward(x):
        for layer in model.layers:
            x = [neuron(unit, x) for unit in layer.neurons]
        return sum(x)

    return forward


def make_step(implementation, style):
    if implementation == "micrograd":
        from micrograd.engine import Value
        from micrograd.nn import MLP

        tanh = micrograd_tanh
    else:
        import tinygrad_ml as tg
        from tinygrad_ml import Value, tanh
        from tinygrad_ml.nn.scalar import MLP

    rng = np.random.default_rng(0)
    rows, targets = (
        rng.normal(size=(ROW_COUNT, 2)).tolist(),
        rng.choice([-1, 1], ROW_COUNT).tolist(),
    )
    model = MLP(2, [16, 16, 1])
    for parameter in model.parameters():
        parameter.data = float(rng.uniform(-1, 1))
    forward = model if style == "MLP" else make_explicit_forward(model, tanh)

    def step():
        scores = [forward([Value(x) for x in row]) for row in rows]
        losses = [(1 + -y * score).relu() for y, score in zip(targets, scores, strict=True)]
        loss = sum(losses) * (1.0 / ROW_COUNT)
        model.zero_grad()
        loss.backward()
        return loss

    return (tg.jit(step) if implementation == "compiled" else step), model


def measure_step(implementation, style):
    step, model = make_step(implementation, style)
    start = time.perf_counter()
    step()
    first_call = time.perf_counter() - start
    step()

    start = time.perf_counter()
    for _ in range(STEPS[implementation]):
        step()
    seconds = (time.perf_counter() - start) / STEPS[implementation]

    gc.collect()
    tracemalloc.start()
    loss = step()
    peak = tracemalloc.get_traced_memory()[1]
    results = [float(loss.data), *(float(parameter.grad) for parameter in model.parameters())]
    return {"seconds": seconds, "first_call": first_call, "bytes": peak, "results": results}


def measure_best_process(style):
    """Alternate the implementations, so that machine load affects them equally."""
    runs = {implementation: [] for implementation in STEPS}
    for implementation in [*STEPS] * PROCESS_COUNT:
        output = subprocess.check_output([sys.executable, __file__, implementation, style])
        runs[implementation].append(json.loads(output))
    return {
        implementation: {
            key: min(run[key] for run in runs[implementation]) for key in runs[implementation][0]
        }
        for implementation in runs
    }


def compare_implementations(style):
    print(f"{style:11}{'ms a step':>10} {'speed':>8} {'peak MB':>8} {'memory':>7} {'first, s':>9}")
    best = measure_best_process(style)
    peer = best["micrograd"]
    for implementation, run in best.items():
        np.testing.assert_allclose(run["results"], peer["results"], rtol=1e-9, atol=1e-12)
        print(
            f"{implementation:10} {run['seconds'] * 1e3:10.2f} "
            f"{peer['seconds'] / run['seconds']:7.1f}x "
            f"{run['bytes'] / 1e6:8.1f} {run['bytes'] / peer['bytes']:7.2f} "
            f"{run['first_call']:9.2f}"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure_step(*sys.argv[1:])))
    else:
        compare_implementations("MLP")
        compare_implementations("written out")
