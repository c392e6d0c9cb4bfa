"""Times each demo's step beside the same model in PyTorch eager: python benchmarks/demo_steps.py

The libraries alternate, and each one's best process counts. PyTorch gets fused Adam, and one thread
or two.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "demos"))

# ruff: noqa: E402
import char_model
import curve_fit
import gan
import hmm
import pinn
import rbm

import tinygrad_ml as tg
from tinygrad_ml import nn, optim

RNG = np.random.default_rng(0)
TOKENS = char_model.encode_lines(char_model.generate_sentences(32, RNG))
PIXELS = np.float32(RNG.random((rbm.BATCH_SIZE, 64)) < 0.3)
IMAGES, DIGITS = RNG.random((32, hmm.LENGTH, 64), np.float32), RNG.integers(0, 10, (32, hmm.LENGTH))


def make_supervised_step(model, loss_function, optimizer):
    """Return the step that `fit` compiles. It also works for PyTorch."""

    def step(x, y):
        optimizer.zero_grad()
        loss_function(model(x), y).backward()
        optimizer.step()

    return step


def generate_steps():
    """For each demo: its name, its parameters, its step, and the step's arguments."""
    model = pinn.Solution()
    yield "pinn", model.parameters(), pinn.make_step(model, 20000), ()

    params = [tg.Value(guess) for guess in curve_fit.INITIAL_GUESS]
    yield "curve_fit", params, lambda: curve_fit.compute_loss(params).backward(), ()

    model = char_model.CharacterModel()
    step = make_supervised_step(model, nn.cross_entropy, optim.AdamW(model.parameters()))
    yield "char_model", model.parameters(), tg.jit(step), (TOKENS[:, :-1], TOKENS[:, 1:])

    generator, discriminator = gan.build_networks()
    yield (
        "gan",
        generator.parameters() + discriminator.parameters(),
        gan.make_step(generator, discriminator),
        (),
    )

    model = rbm.BoltzmannMachine()
    yield "rbm", model.parameters(), rbm.make_step(model), (PIXELS,)

    model = hmm.SequenceClassifier()
    step = make_supervised_step(model, model.loss, optim.Adam(model.parameters()))
    yield "hmm", model.parameters(), tg.jit(step), (IMAGES, DIGITS)


def time_step(step, args):
    """The best of five runs of a fifth of a second."""
    step(*args)
    runs = []
    for _ in range(5):
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 0.2:
            step(*args)
            count += 1
        runs.append(1e6 * elapsed / count)
    return min(runs)


def measure_steps(steps):
    return {
        name: (sum(int(np.prod(param.shape)) for param in params), time_step(step, args))
        for name, params, step, args in steps
    }


def measure_in_subprocess(*side):
    return json.loads(subprocess.check_output([sys.executable, __file__, *side]))


def compare_libraries():
    ours, torch_runs = [], []
    for _ in range(3):
        ours.append(measure_in_subprocess("ours"))
        torch_runs += [measure_in_subprocess("torch", threads) for threads in "12"]
    print("| Demo | Parameters | Ours, µs | PyTorch eager, µs | Ratio |\n|---|---|---|---|---|")
    for name in ours[0]:
        size, our_time = min(run[name] for run in ours)
        torch_size, torch_time = min(run[name] for run in torch_runs)
        assert size == torch_size, f"the two models of {name} differ"
        times = f"{our_time:,.0f} | {torch_time:,.0f} | {torch_time / our_time:.1f}x"
        print(f"| {name} | {size:,} | {times} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["torch"]:
        from demo_steps_torch import generate_torch_steps

        print(json.dumps(measure_steps(generate_torch_steps(threads=int(sys.argv[2])))))
    elif sys.argv[1:] == ["ours"]:
        print(json.dumps(measure_steps(generate_steps())))
    else:
        compare_libraries()
