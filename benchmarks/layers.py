"""Time each layer beside PyTorch's, forward and backward, at a small and a large size.

    python benchmarks/layers.py [NAME ...] [--size small|large]

A NAME selects the layers whose name contains it. "Backward" is a forward pass and the gradients of
the input and the parameters. Each figure is the fastest call, in microseconds. PyTorch runs
eagerly, with the better of one thread and all.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch

import tinygrad_ml as tg
from tinygrad_ml import nn

SECONDS_PER_FIGURE = 0.04
MIN_CALL_COUNT = 3
THREAD_COUNT = torch.get_num_threads()
# Batch size, feature count, sequence length, and the channel count and side of an image.
SIZES = {"small": (16, 32, 16, 8, 8), "large": (32, 256, 64, 32, 32)}


def define_cases(batch, width, length, channels, side):
    """Return, by layer name, a function from a library to the layer, and the input arrays."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.random(shape, np.float32)

    rows, tokens = draw(batch * length, width), draw(batch, length, width) - 0.5
    signals, images = draw(batch, channels, side * side), draw(batch, channels, side, side)
    labels, other_rows = rng.integers(width, size=len(rows)), draw(*rows.shape)
    cases = {}

    def add(names, inputs, *args, **options):
        def create(name, library):
            return getattr(library, name)(*args, **options)

        cases.update({name: (partial(create, name), inputs) for name in names.split()})

    add("Linear", [rows], width, width)
    add("Embedding", [labels], width, width)
    add("ReLU LeakyReLU PReLU ELU GELU SiLU Mish GLU Tanh Sigmoid Softplus Dropout", [tokens])
    add("Softmax LogSoftmax", [rows], -1)
    add("LayerNorm RMSNorm BatchNorm1d", [rows], width)
    add("BatchNorm2d InstanceNorm2d", [images], channels)
    add("InstanceNorm1d", [signals], channels)
    add("GroupNorm", [images], 4, channels)
    add("PixelShuffle", [images], 2)
    add("Upsample", [images], scale_factor=2)
    for rank, x in (("1d", signals), ("2d", images)):
        add(f"Conv{rank}", [x], channels, channels, 3, padding=1)
        add(f"ConvTranspose{rank}", [x], channels, channels, 4, 2, 1)
        add(f"MaxPool{rank} AvgPool{rank} ReflectionPad{rank}", [x], 2)
        add(f"AdaptiveAvgPool{rank} AdaptiveMaxPool{rank}", [x], 1)
        add(f"ConstantPad{rank}", [x], 2, 1.0)
        add(f"Dropout{rank}", [x])
    add("RNN GRU LSTM", [tokens], width, width, batch_first=True)
    add("RNNCell GRUCell LSTMCell", [tokens[:, 0].copy()], width, width)
    add("MultiheadAttention", [tokens] * 3, width, 4, batch_first=True)
    add("TransformerEncoderLayer", [tokens], width, 4, 2 * width, batch_first=True)
    add("TransformerDecoderLayer", [tokens] * 2, width, 4, 2 * width, batch_first=True)
    add("CrossEntropyLoss NLLLoss", [rows, labels])
    add("MSELoss L1Loss HuberLoss SmoothL1Loss BCELoss BCEWithLogitsLoss", [rows, other_rows])
    add("KLDivLoss", [rows, other_rows], reduction="batchmean")
    cases["Upsample bilinear"] = (lambda lib: lib.Upsample(None, 2, "bilinear"), [images])
    return cases


def measure_microseconds(function):
    function()  # compiles
    durations = []
    while len(durations) < MIN_CALL_COUNT or sum(durations) < SECONDS_PER_FIGURE:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1e6 * min(durations)


def make_steps(layer, inputs, no_grad, convert):
    """Return the forward step and the backward step, which are the same code in both libraries."""
    leaves = [x for x in (*inputs, *layer.parameters()) if getattr(x, "requires_grad", False)]

    def call():
        result = layer(*inputs)
        return result[0] if isinstance(result, tuple) else result

    def run_forward():
        with no_grad():
            return call()

    cotangent = convert(np.random.default_rng(1).random(tuple(run_forward().shape), np.float32))

    def run_backward():
        for leaf in leaves:
            leaf.grad = None
        output = call()
        output.backward(cotangent)
        return output.detach()  # otherwise a compiled step could skip the forward pass

    return run_forward, run_backward


def time_case(create, arrays):
    """Yield the compiled, eager and PyTorch times: for the forward step, then the backward one."""
    needs_grad = [index == 0 and x.dtype.kind == "f" for index, x in enumerate(arrays)]
    pairs = list(zip(arrays, needs_grad, strict=True))
    values = [tg.Value(x, requires_grad=flag) if x.dtype.kind == "f" else x for x, flag in pairs]
    tensors = [torch.tensor(x, requires_grad=flag) for x, flag in pairs]
    ours = make_steps(create(nn), values, tg.no_grad, partial(tg.Value, requires_grad=False))
    theirs = make_steps(create(torch.nn), tensors, torch.no_grad, torch.tensor)
    for step, reference in zip(ours, theirs, strict=True):
        times = [measure_microseconds(tg.jit(step)), measure_microseconds(step)]
        reference_times = []
        for thread_count in (THREAD_COUNT, 1):
            torch.set_num_threads(thread_count)
            reference_times.append(measure_microseconds(reference))
        yield *times, min(reference_times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=[""], metavar="NAME")
    parser.add_argument("--size", choices=SIZES)
    args = parser.parse_args()
    print("Microseconds. In parentheses: our time divided by PyTorch's.\n")
    columns = "compiled | eager | PyTorch"
    print(f"| Layer | Size | Forward: {columns} | Backward: {columns} |")
    print("|---" * 8 + "|")
    for size in [args.size] if args.size else SIZES:
        for name, case in define_cases(*SIZES[size]).items():
            if any(part in name for part in args.names):
                cells = [name, size]
                for *times, reference in time_case(*case):
                    cells += [f"{t:,.0f} ({t / reference:.1f})" for t in times]
                    cells.append(f"{reference:,.0f}")
                print("|", " | ".join(cells), "|", flush=True)
